"""Writes one file of each stored format: python tests/released/stored.py FOLDER

Run it with a release, and keep the folder: `test_released.py` holds every later one to it.
"""

import contextlib
import os
import pathlib
import pickle
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import fp8debug as fd
from fp8debug import testing

STATS = ["cur_amax", "std", "l2_norm", "mxfp8_underflows%", "exponent_histogram", "top_channels"]
STEPS = (0, 10, 20)
DUMPS = """
dumps:
  enabled: true
  layers: {layer_types: [head]}
  transformer_engine:
    DumpTensors:
      {enabled: true, tensors: [weight], high_precision_tensor: true, quantized_tensor: true}
"""
REMEDIES = ("centering", "smoothing", "rotation", "scale_search", "gptq")


def arguments():
    rng = np.random.default_rng(0)
    normal = lambda *shape: rng.standard_normal(shape, np.float32) / 4
    return {"blocks": normal(2, 32, 32), "head": normal(32, 32)}, normal(16, 32)


def loss(params, x):
    x, _ = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, params["blocks"])
    return jnp.mean((x @ params["head"] @ params["head"]) ** 2)


def records(step):
    params, x = arguments()
    return fd.value_and_grad(loss, fd.Watch(STATS))(params, x * (1 + step), step=step)[1].records()


def plan_with_remedies():
    """Its validation is the batch of `arguments`."""
    params, x = arguments()
    batches = [(np.roll(x, shift, axis=1),) for shift in range(1, 5)]
    options = {"batches": batches, "validation": [(x,)], "remedies": REMEDIES}
    return fd.plan(loss, params, recipes=["nvfp4_serving"], max_bits=4, **options)


def quantized_arrays(**integers):
    head = arguments()[0]["head"]
    names = ("mxfp8", "nvfp4", "int4_groups", "fp8_per_channel", "int4_weights")
    recipes = (fd.recipe(name, **integers if "int" in name else {}) for name in names)
    return {recipe.name: jax.device_get(fd.quantize(head, recipe)) for recipe in recipes}


def store():
    pathlib.Path("quantized.pickle").write_bytes(pickle.dumps(quantized_arrays()))
    params, x = arguments()
    with fd.RunWriter("run") as writer:
        for step in STEPS:
            writer(records(step))
    testing.assert_no_drift(records(0), "baseline.json", update=True)
    pin = {"blocks@1": "nvfp4", "blocks@0": "mxfp8", "^head$": "mxfp8", "head#1": None}
    plan = fd.plan(loss, params, x, max_bits=32, pin=pin)
    plan.save("plan.json")
    plan_with_remedies().save("plan.safetensors")
    pathlib.Path("plan.yaml").write_text(plan.to_yaml())
    pathlib.Path("dumps.yaml").write_text(DUMPS)
    config = fd.Config(fd.load_config("dumps.yaml"), recipe="mxfp8")
    fd.collect(lambda p, x: x @ p["head"], config)(params, x, step=3)[1].records()
    with contextlib.suppress(fd.NonFiniteError):
        fd.guard(lambda p, x, k: loss(p, x) / k, "inputs")(params, x, 0.0)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.chdir(sys.argv[1])
    store()
