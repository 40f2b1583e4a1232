"""A watched step on a CPU reads its tensors where they lie."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference import mxfp8, normal

import fp8debug as fd

pytestmark = pytest.mark.jax_internals
WATCH = fd.Watch(["cur_amax", "mxfp8_mse"], tensors=["activation", "weight"])
W, X = normal(0, 512, 256) * np.exp(normal(1, 512, 1)), normal(2, 4, 64, 256)


def train_step(w, x):
    """As a tied embedding is used."""
    return w - 0.1 * jax.grad(lambda w: jnp.tanh((x + 1) @ w.T).sum())(w)


def large_results(step):
    """What the compiled step writes out, of an eighth of the weight's size or more."""
    main = step.lower(W, X).compile().as_text().split("ENTRY")[1]
    shapes = re.findall(r"= f32\[([\d,]+)\]\S* (?:fusion|copy|transpose)\(", main)
    sizes = (np.prod([*map(int, shape.split(","))]) for shape in shapes)
    return sorted(size for size in sizes if size >= W.size / 8)


def test_no_donated_or_transposed_weight_and_no_activation_is_written_again():
    step = jax.jit(train_step, donate_argnums=0)
    assert large_results(fd.collect(step, WATCH)) == large_results(step)


def test_a_donated_transposed_weight_is_measured_before_its_update():
    step = jax.jit(train_step, donate_argnums=0)
    updated, snapshot = fd.collect(step, WATCH)(jnp.array(W), X)
    assert_array_equal(updated, step(jnp.array(W), X))
    (weight,) = (record.stats for record in snapshot.records() if record.tensor == "weight")
    want = {"cur_amax": np.abs(W).max(), "mxfp8_mse": np.mean(np.float64(mxfp8(W) - W) ** 2)}
    assert weight == pytest.approx(want, rel=1e-5)


@pytest.mark.parametrize("outer", [jax.vmap, lambda f: jax.grad(lambda w: f(w).sum())])
def test_a_donating_step_can_still_be_mapped_and_differentiated(outer):
    step, w = jax.jit(train_step, donate_argnums=0), W[:32] / 20
    w = np.stack([w, -w]) if outer is jax.vmap else w
    watched = fd.collect(step, WATCH)
    got, want = (jax.jit(outer(f))(w) for f in (lambda w: watched(w, X)[0], lambda w: step(w, X)))
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Some donated buffers")  # JAX has no use for a donated ref.
def test_a_ref_among_the_donated_arguments():
    def step(w, shift, x):
        updated = train_step(w, x + shift[...])
        shift[...] += 1
        return updated

    step, shift = jax.jit(step, donate_argnums=(0, 1)), jax.new_ref(jnp.zeros(256))
    updated, _ = fd.collect(step, WATCH)(jnp.array(W), shift, X)
    assert_array_equal(updated, step(jnp.array(W), jax.new_ref(jnp.zeros(256)), X))
    assert_array_equal(shift[...], np.ones(256))
