"""What remedies gain on pretrained models, as the KL divergence on texts that no plan saw.

    python benchmarks/remedies.py MODEL [CASE ...] [--tokens FILE]

The texts are topics of Python's own documentation: 32 to calibrate on and 8 to test on, of 128
tokens each. `--tokens` names a JSON file of others: {model: {"calibration": ids, "heldout": ids}}.
Each plan is run through its `.config`, as a user would. Times and memory are those of `fd.plan`;
the memory is the process's peak so far, so give one case to measure it.
"""

import argparse
import dataclasses
import json
import resource
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pretrained

import fp8debug as fd
from fp8debug.planning.measurement import divergence

HEADS = {"distilgpt2": "wte", "distilbert": "word_embeddings", "smollm2": "embed_tokens"}
SERVED, TEXTS_IN_A_BATCH = "nvfp4_serving", 2
FOUR_BITS = {"recipes": [SERVED], "max_bits": 4}
MIXED = {"recipes": ["mxfp8", SERVED], "max_bits": 5.6}  # 60% of the FLOPs at 4 bits
PEERS = ("qwix", "qwix_smoothquant")  # for distilgpt2, which is a Flax module
PLAIN = {"training": "nvfp4", "serving": SERVED}  # with no plan
CASES = {
    **{
        name: FOUR_BITS | {"remedies": [name]}
        for name in ("centering", "smoothing", "rotation", "scale_search", "gptq")
    },
    "auto": FOUR_BITS | {"remedies": "auto"},
    "mixed": MIXED,
    "mixed_auto": MIXED | {"remedies": "auto"},
}


def texts(model, file):
    if file:
        given = json.loads(file.read_text())[model]
        return np.int32(given["calibration"]), np.int32(given["heldout"])
    return np.split(pretrained.documentation(model, 40), [32])


def batched(ids):
    return [(part,) for part in np.split(ids, len(ids) // TEXTS_IN_A_BATCH)]


def judged(changed, logits, loss_of, params, held_out):
    """The KL with its standard error, and the perplexity, over the texts."""
    kl, losses = [], []
    for (ids,) in batched(held_out):
        exact, found = logits(params, ids), changed(params, ids)
        kl += [float(divergence(*pair)) for pair in zip(exact, found, strict=True)]
        losses.append([float(loss_of(z, ids)) for z in (exact, found)])
    before, after = np.exp(np.mean(losses, axis=0))
    error = np.std(kl, ddof=1) / len(kl) ** 0.5
    return f"KL {np.mean(kl):.3f} ± {error:.3f}, perplexity {before:.1f} to {after:.1f}"


def with_qwix(params, calibration, smooth):
    """distilgpt2 in qwix's NVFP4, with or without its SmoothQuant. It cannot reach the head.

    Its GPTQ does not take that format.
    """
    import qwix
    from qwix.contrib import smooth_quant

    model, ids = pretrained.gpt2_model.GPT2(), calibration[:TEXTS_IN_A_BATCH]
    types = {"weight_qtype": "nvfp4", "act_qtype": "nvfp4", "tile_size": 16}
    rules = [smooth_quant.SqRule(module_path=".*/c_(attn|proj|fc)", **types)]
    served = qwix.quantize_model(model, qwix.PtqProvider(rules))
    shapes = jax.eval_shape(served.init, jax.random.key(0), ids)["params"]
    if smooth:
        # Its statistics are per channel, which its NVFP4 cannot be; a float scale cancels out.
        plain = {"weight_qtype": jnp.float4_e2m1fn, "act_qtype": jnp.float4_e2m1fn}
        watched = [dataclasses.replace(rules[0], **plain)]
        watching = qwix.quantize_model(model, smooth_quant.SqCalibrationProvider(watched))
        seen = jax.jit(lambda p: watching.apply(p, calibration, mutable="quant_stats")[1])(params)
        weights = smooth_quant.quantize_params(params["params"], shapes, seen["quant_stats"])
        served = qwix.quantize_model(model, smooth_quant.SqInferenceProvider(rules))
    else:
        weights = qwix.quantize_params(params["params"], shapes)
    apply = jax.jit(served.apply)
    return lambda _, ids: apply({"params": weights}, ids)


def planned(logits, loss, params, calibration, options, show):
    start, busy = time.perf_counter(), time.process_time()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The calibration set is noisy")
        plan = fd.plan(loss, params, batches=batched(calibration), logits_fn=logits, **options)
    print(
        f"  {plan.flops_share[SERVED]:.1%} of FLOPs in 4 bits;",
        f"{time.perf_counter() - start:.0f} s, {time.process_time() - busy:.0f} CPU s,",
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB",
        *[f"\n{plan}"] * show,
    )
    return plan.config


def emulated(logits, config):
    run = fd.collect(logits, config)
    return lambda params, ids: run(params, ids)[0]


def main(model, cases, file, show):
    logits, loss, params, _ = getattr(pretrained, model)()
    calibration, held_out = texts(model, file)
    loss_of = pretrained.masked_loss if model == "distilbert" else pretrained.next_token_loss
    for case in cases:
        print(model, case, flush=True)
        if case in PEERS:
            changed = {"head kept": with_qwix(params, calibration, case == "qwix_smoothquant")}
        else:
            if case in PLAIN:
                config = fd.Quantize(PLAIN[case])
            else:
                config = planned(logits, loss, params, calibration, CASES[case], show)
            changed = {"as planned": emulated(logits, config)}
            if not case.startswith("mixed"):
                kept = fd.Config(config, fd.Quantize(None, layers=HEADS[model]))
                changed["head kept"] = emulated(logits, kept)
        for label, run in changed.items():
            print(f"  {label:11}{judged(run, logits, loss_of, params, held_out)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=list(HEADS))
    parser.add_argument("cases", nargs="*", default=["training", "serving", "auto"])
    parser.add_argument("--tokens", type=Path)
    parser.add_argument("--show", action="store_true", help="print each plan")
    given = parser.parse_args()
    main(given.model, given.cases, given.tokens, given.show)
