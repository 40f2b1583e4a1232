from pathlib import Path

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import fp8debug as fd
from examples.gpt2_model import load, next_token_loss

NAME = "distilbert/distilgpt2"
model, variables = load(NAME)
tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json")).compile()
paragraphs = Path("examples/paragraphs.txt").read_text().splitlines()
ids = np.int32([tokenizer.encode(paragraph).ids[:64] for paragraph in paragraphs])
batches, unseen = [(pair,) for pair in np.split(ids[:8], 4)], ids[8:]


def loss(variables, ids):
    return next_token_loss(model.apply(variables, ids), ids)


print(f"float32: perplexity {np.exp(jax.jit(loss)(variables, unseen)):.1f}")

def perplexity(config):
    value, _ = jax.jit(fd.collect(loss, config))(variables, unseen)
    return np.exp(value)


nvfp4 = fd.Quantize("nvfp4_serving")
print(f"NVFP4: perplexity {perplexity(nvfp4):.0f}")

options = {"batches": batches, "logits_fn": model.apply, "recipes": ["nvfp4_serving"]}
harm = fd.sensitivity(loss, variables, **options)
print(harm.report(top=3))

head_kept = fd.Config(nvfp4, fd.Quantize(None, layers="wte/embedding"))
print(f"NVFP4 but for the head: perplexity {perplexity(head_kept):.1f}")

plan = fd.plan(loss, variables, max_bits=4, remedies=["centering", "smoothing"], **options)
print(f"FLOPs in NVFP4: {plan.flops_share['nvfp4_serving']:.0%}")
print(f"With the plan: perplexity {perplexity(plan.config):.1f}")
plan.save("plan.safetensors")
