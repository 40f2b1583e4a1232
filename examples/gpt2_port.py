"""Checks a Flax port of distilgpt2 against transformers, finds its fault, and checks the cure.

It needs `pip install "fp8debug[examples,torch]" transformers`.
"""

import gpt2_model
import jax.numpy as jnp
import numpy as np
import torch
import transformers

import fp8debug as fd

ids = np.array([[464, 3139, 286, 4881, 318, 6342, 13, 383]])  # The capital of France is Paris. The
original = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
reference = torch.no_grad()(lambda: original(torch.tensor(ids)).logits)

model, variables = gpt2_model.load()

# A slip in the conversion: one square matrix is transposed, and no shape says so.
block = variables["params"]["h"]["3"]["attn"]["c_proj"]
right = block["kernel"]
block["kernel"] = jnp.transpose(right)
print(fd.compare(reference, lambda: model.apply(variables, ids)))

block["kernel"] = right
print(fd.compare(reference, lambda: model.apply(variables, ids)))
