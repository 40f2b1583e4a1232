"""Numerical tests of a small model. Copy this file, and put your own model in.

pytest examples/test_numerics.py                     # check
pytest examples/test_numerics.py --fp8debug-update   # store new baselines
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fp8debug as fd
from fp8debug import testing


def loss(params, x):
    return jnp.mean((jax.nn.gelu(x @ params["up"]) @ params["down"] - x) ** 2)


@pytest.fixture
def inputs():
    # NumPy's legacy generator never changes its numbers, so the baseline holds across versions.
    rng = np.random.RandomState(0)
    normal = lambda *shape: np.float32(rng.randn(*shape))
    return {"up": normal(32, 64) / 6, "down": normal(64, 32) / 8}, normal(16, 32)


def test_the_gradients_are_finite(inputs):
    testing.assert_finite(jax.grad(loss), *inputs)


def test_the_model_fits_float16_with_room_to_spare(inputs):
    testing.assert_fits(loss, *inputs, dtype=jnp.float16, headroom=8)


def test_compiling_changes_nothing(inputs):
    testing.assert_jit_agrees(loss, *inputs)


def test_mxfp8_keeps_the_signal(fp8_stats, inputs):
    config = fd.Config(fd.Watch(["underflows%", "sqnr_db"]), recipe="mxfp8")
    jax.jit(jax.grad(fp8_stats.instrument(loss, config)))(*inputs, step=0)
    fp8_stats.assert_within(at_most={"underflows%": 2}, at_least={"sqnr_db": 25})


def test_training_has_not_drifted(fp8_stats, inputs):
    params, x = inputs
    watched = jax.jit(fd.value_and_grad(loss, fd.Watch(["cur_amax", "l2_norm"], freq=5)))
    for step in range(6):
        (_, grads), snapshot = watched(params, x, step=step)
        params = jax.tree.map(lambda p, g: p - 0.5 * g, params, grads)
        fp8_stats(snapshot.records())
    fp8_stats.assert_no_drift(rtol=0.01)
