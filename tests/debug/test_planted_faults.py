"""Faults at seeded random places of a transformer's train step, among decoys that do no harm."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fp8debug as fd
from examples.gpt2_model import GPT2, next_token_loss

MODEL = GPT2(layers=2, width=8, heads=2, vocabulary=16, positions=4)
WIDTHS = {"attn/c_attn": 24, "attn/c_proj": 8, "mlp/c_fc": 32, "mlp/c_proj": 8}
SITES = {f"h/{i}/{name}": width for i in range(2) for name, width in WIDTHS.items()}
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3))
# The knob's value that sets it off, and the right answer.
FAULTS = {
    "log": (-1, "log", "forward"),
    "exp": (200, "exp", "forward"),
    "cast": (1e6, "convert_element_type", "forward"),
    "root": (0, "div", "backward"),
}


def sabotage(y, knobs):
    zero = y - jax.lax.stop_gradient(y)
    y = y + jnp.where(knobs["decoy"] > 0, jnp.sqrt(knobs["decoy"]), 0)
    y = y + jnp.log(knobs["log"] + zero) + jnp.exp(knobs["exp"] + zero)
    y = y + (knobs["cast"] + zero).astype(jnp.float16)
    return y + jnp.sqrt(knobs["root"] + zero * zero)


@jax.jit
def train_step(params, moments, ids, knobs):
    def intercept(method, args, kwargs, context):
        y, name = method(*args, **kwargs), "/".join(context.module.path)
        return sabotage(y, knobs[name]) if name in knobs else y

    def loss(params):
        with nn.intercept_methods(intercept):
            return next_token_loss(MODEL.apply(params, ids), ids)

    updates, moments = OPTIMIZER.update(jax.grad(loss)(params), moments)
    return optax.apply_updates(params, updates), moments


@pytest.fixture(scope="module")
def arguments():
    ids = np.array([[3, 1, 4, 1], [5, 9, 2, 6]], np.int32)
    shapes = jax.eval_shape(MODEL.init, jax.random.key(0), ids)
    params = jax.tree.map(lambda x: 0.1 * np.asarray(x), fd.random_inputs(shapes))
    zeros = lambda like: np.zeros(like.shape, like.dtype)
    return params, jax.tree.map(zeros, jax.eval_shape(OPTIMIZER.init, params)), ids


def harmless_knobs(rng):
    return {
        site: {kind: np.ones((2, 4, width), np.float32) for kind in FAULTS}
        | {"decoy": rng.standard_normal((2, 4, width), np.float32)}
        for site, width in SITES.items()
    }


@pytest.mark.slow
def test_decoys_alone_are_no_finding(arguments):
    knobs = harmless_knobs(np.random.default_rng(0))
    assert fd.find_nonfinite(train_step, *arguments, knobs) is None


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_every_planted_fault_is_found(arguments, seed):
    rng = np.random.default_rng(seed)
    knobs, site, kind = harmless_knobs(rng), rng.choice(list(SITES)), list(FAULTS)[seed % 4]
    index = tuple(int(rng.integers(size)) for size in (2, 3, SITES[site]))
    knobs[site][kind][index], primitive, direction = FAULTS[kind]
    origin = fd.find_nonfinite(train_step, *arguments, knobs)
    assert (origin.primitive, origin.direction, origin.layer) == (primitive, direction, site)
    assert (origin.index, origin.count) == (index, 1)
    assert origin.source.startswith(__file__)


@pytest.mark.slow
def test_a_fault_in_the_optimizer_is_shown_at_the_users_line(arguments):
    params, moments, ids = arguments
    moments = jax.tree.map(np.copy, moments)
    moments[1][0].nu["params"]["h"]["1"]["mlp"]["c_fc"]["bias"][5] = -1
    origin = fd.find_nonfinite(
        train_step, params, moments, ids, harmless_knobs(np.random.default_rng(0))
    )
    assert (origin.primitive, origin.index) == ("sqrt", (5,))
    assert origin.output == "output[0]['params']['h']['1']['mlp']['c_fc']['bias']"
    assert origin.source.startswith(__file__) and "optax" in origin.stack[0]
