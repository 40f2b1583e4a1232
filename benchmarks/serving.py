"""Checkpoints of SmolLM2-135M-Instruct from `plan.export` and from llm-compressor, side by side.

    python benchmarks/serving.py FOLDER [CASE ...]

Each case is written to FOLDER/CASE unless it is there, loaded by transformers, and judged by its KL
divergence from the source in float32. Both tools get the same 32 topics of Python's documentation,
and 16 others judge, of 128 tokens each. The tied head stays in bfloat16. The cases with a `+` are
llm-compressor's, which pins its own transformers, so run them in an environment of their own.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pretrained
import torch
import transformers
from huggingface_hub import snapshot_download

import fp8debug as fd
from fp8debug.checkpoints.folders import open_checkpoint
from fp8debug.planning.measurement import divergence

GROUP = 64  # The model is 576 wide, which 128 does not divide.
RECIPES = {"W4A16": fd.recipe("int4_weights", block=(1, GROUP)), "NVFP4": "nvfp4_serving"}
# llm-compressor's own are made for a GPU: 20 for AWQ, and 200 for NVFP4's scales.
AWQ_TRIES, NVFP4_TRIES = 6, 20


def source():
    files = ["*.json", "model.safetensors"]
    return snapshot_download(pretrained.HUB_NAMES["smollm2"], allow_patterns=files)


def texts(count, length=128):
    encode = transformers.AutoTokenizer.from_pretrained(source()).encode
    return pretrained.encoded_topics(encode, count, length)


def served(folder):
    """transformers' model of a folder, as a function from tokens to float32 logits."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def widen(layer, _):  # The first call decompresses some formats to bfloat16.
        layer.weight.data = layer.weight.data.float()

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(widen)
    return torch.no_grad()(lambda ids: model(torch.tensor(ids).long()).logits.float().numpy())


def by_fp8debug(scheme, calibration, unseen, folder):
    logits, loss, params, _ = pretrained.smollm2()
    batched = lambda ids: [(part,) for part in np.split(ids, len(ids) // 4)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The calibration set is noisy")
        plan = fd.plan(
            loss,
            params,
            batches=batched(calibration),
            validation=batched(unseen),
            logits_fn=logits,
            recipes=[RECIPES[scheme]],
            pin={".": RECIPES[scheme], "embed_tokens": None},
            max_bits=32,
            remedies="auto",
            target=source(),
        )
    plan.export(params, source(), folder)
    return plan


def by_llm_compressor(scheme, steps, calibration, folder):
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier

    torch.Tensor.pin_memory = lambda x: x  # Its AWQ pins memory, which needs an accelerator.
    group = preset_name_to_scheme(scheme, ["Linear"])
    group.weights.group_size = GROUP if scheme == "W4A16" else 16
    if "imatrix" in steps:
        group.weights.observer = "imatrix_mse" if scheme == "W4A16" else "nvfp4_expanded_imatrix"
        group.weights.observer_kwargs = {} if scheme == "W4A16" else {"grid": NVFP4_TRIES}
    options = {"config_groups": {"all": group}, "ignore": ["lm_head"]}
    recipe = [
        *[AWQModifier(n_grid=AWQ_TRIES)] * ("awq" in steps),
        *[SmoothQuantModifier(smoothing_strength=0.5)] * ("smoothquant" in steps),
        GPTQModifier(dampening_frac=0.1, **options)  # as ours, since the tokens are few
        if "gptq" in steps
        else QuantizationModifier(**options),
    ]
    model = transformers.AutoModelForCausalLM.from_pretrained(source(), dtype=torch.float32)
    rows = [{"input_ids": ids} for ids in torch.tensor(calibration).long()]
    data = torch.utils.data.DataLoader(rows, batch_size=8)
    oneshot(model=model, processor=source(), dataset=data, recipe=recipe)
    model.save_pretrained(folder, save_compressed=True)


def megabytes(folder):
    """With float32 counted as the bfloat16 that it is served in."""
    (model,) = open_checkpoint(folder).models
    width = lambda dtype: 2 if dtype == "float32" else np.dtype(dtype).itemsize
    return sum(t.size * width(t.dtype) for t in model.tensors.values() if t.load) / 1e6


def main(root, cases):
    calibration, unseen = np.split(texts(48), [32])
    for case in cases:
        (scheme, *steps), folder, start = case.split("+"), root / case, time.process_time()
        if steps and not folder.exists():
            by_llm_compressor(scheme, steps, calibration, folder)
        elif not folder.exists():
            plan = by_fp8debug(scheme, calibration, unseen, folder)
            print(f"{case}: the plan's KL is {plan.validation_kl:.4f}")
        busy, exact, model = time.process_time() - start, served(source()), served(folder)
        pairs = (
            pair for ids in np.split(unseen, 4) for pair in zip(exact(ids), model(ids), strict=True)
        )
        kl = [float(divergence(*pair)) for pair in pairs]
        print(
            f"{case}: KL {np.mean(kl):.4f} ± {np.std(kl, ddof=1) / len(kl) ** 0.5:.4f},",
            f"{megabytes(folder):.1f} MB, made in {busy:.0f} CPU s",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "cases",
        nargs="*",
        default=list(RECIPES),
        help="W4A16 or NVFP4; for llm-compressor add +plain +awq +smoothquant +imatrix +gptq",
    )
    given = parser.parse_args()
    main(given.folder, given.cases)
