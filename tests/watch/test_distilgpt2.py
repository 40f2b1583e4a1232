"""Quantizing one layer of distilgpt2 at a time, against plain JAX quantizers' figures."""

import json
import pathlib

import jax
import jax.numpy as jnp
import pytest

import fp8debug as fd
from examples import gpt2_model

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"
REFERENCE = json.loads((EXAMPLES / "real_models.json").read_text())["gpt2"]


@pytest.mark.network
@pytest.mark.parametrize("recipe", ["fp8_current_scaling", "mxfp8", "nvfp4"])
def test_each_layer_alone_has_the_reference_kl(recipe):
    (model, variables), ids = gpt2_model.load(), jnp.array([REFERENCE["ids"]])
    with jax.default_matmul_precision("highest"):
        exact = jax.nn.log_softmax(model.apply(variables, ids))
        for layer, figures in REFERENCE["layers"].items():
            rule = fd.Quantize(recipe, layers="wte" if layer == "lm_head" else f"^{layer}$")
            logits, _ = fd.collect(model.apply, rule)(variables, ids)
            kl = (jnp.exp(exact) * (exact - jax.nn.log_softmax(logits))).sum(-1).mean()
            assert float(kl) == pytest.approx(figures[recipe]["kl"], rel=0.02), layer
