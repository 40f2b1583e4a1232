"""What newer versions of JAX and Flax express in other ways, and modules of other libraries."""

import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from reference import normal

import fp8debug as fd

pytestmark = pytest.mark.jax_internals
X, PARAMS = jnp.asarray(normal(0, 4, 8)), {"w": jnp.asarray(normal(1, 8, 8))}


def high_level(x):
    """In JAX 0.12 each of these is a primitive that is expanded late."""
    edges, key = jnp.arange(3.0), jax.random.key(0)
    results = [
        *(jnp.searchsorted(edges, x), jnp.histogram(x, 2)[0], jnp.digitize(x, edges)),
        *(jnp.nonzero(x, size=2)[0], jnp.unique(x, size=2), jnp.interp(x, edges, edges)),
        *(jnp.ldexp(x, 2), jnp.frexp(x)[0], jax.random.choice(key, 4, p=jax.nn.softmax(x))),
    ]
    return sum(result.sum() for result in results)


def loss(params, x):
    return (y := x @ params["w"]).var() * high_level(y[:, 0])


def test_every_way_in_takes_high_level_primitives():
    want = jax.jit(jax.value_and_grad(loss))(PARAMS, X)
    got, snapshot = fd.value_and_grad(jax.jit(loss), fd.Config(strict=True))(PARAMS, X)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5), got, want)
    assert len(snapshot.records()) == 3
    assert fd.sensitivity(loss, PARAMS, X, recipes="mxfp8").ranking("mxfp8") == ["w"]
    assert fd.find_nonfinite(loss, PARAMS, X) is None
    assert fd.check_range(loss, PARAMS, X, dtype=jnp.bfloat16).first is None
    assert fd.autocast(loss, jnp.bfloat16)(PARAMS, X) == pytest.approx(float(want[0]), 0.1)


class Shared(nnx.Module):
    def __init__(self):
        self.first = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
        self.again, self.calls = self.first, nnx.Variable(jnp.zeros(()))

    def __call__(self, x):
        self.calls[...] += 1
        return self.again(self.first(x)).sum()


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="hijax variables need JAX 0.12")
def test_hijax_variables_are_read_shared_and_written():
    with nnx.var_defaults(hijax=True):
        model = Shared()
    y, snapshot = fd.collect(model, fd.Watch("cur_amax", tensors="weight"))(X)
    assert [record.layer for record in snapshot.records()] == ["again", "again#1"]
    assert y == pytest.approx(float(Shared()(X)), 1e-5) and model.calls[...] == 1


def test_a_diff_state_chooses_the_gradients():
    model, fn = Shared(), lambda model, x: model(x)
    only = nnx.DiffState(0, nnx.PathContains("bias"))
    (_, got), snapshot = fd.value_and_grad(fn, argnums=only)(model, X)
    jax.tree.map(np.testing.assert_allclose, got, nnx.grad(fn, argnums=only)(model, X))
    assert len(snapshot.records()) == 6


def test_an_equinox_model_with_functions_among_its_leaves():
    model = eqx.nn.MLP(8, 2, 8, 1, key=jax.random.key(0))
    fn = lambda model, x: jax.vmap(model)(x).var()
    (_, got), snapshot = fd.value_and_grad(eqx.filter_jit(fn))(model, X)
    assert eqx.tree_equal(got, eqx.filter_grad(fn)(model, X), atol=1e-6)
    layers = {"layers/0/weight", "layers/1/weight"}
    assert {record.layer for record in snapshot.records()} == layers
    assert set(fd.sensitivity(fn, model, X, recipes="mxfp8").ranking("mxfp8")) == layers


def test_a_newer_jax_than_any_tested_gives_one_warning():
    code = "import jax; jax.__version_info__ = (9, 0, 0); import fp8debug as fd; fd.sites; fd.plan"
    done = subprocess.run([sys.executable, "-W", "always", "-c", code], capture_output=True)
    assert done.returncode == 0 and done.stderr.count(b"was tested up to JAX") == 1
