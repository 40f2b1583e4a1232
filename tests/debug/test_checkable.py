"""An all-clear needs something to have been checked."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fp8debug as fd
from fp8debug import testing

X = np.ones((2, 2), np.float16)
CHECKS = {
    **{f.__name__: f for f in (fd.diagnose, fd.find_nonfinite, fd.trace_ops, fd.check_range)},
    **{f.__name__: f for f in (fd.check_accuracy, testing.assert_healthy, testing.assert_finite)},
    **{f.__name__: f for f in (testing.assert_fits, testing.assert_jit_agrees)},
    "guard": lambda fn, *args: fd.guard(fn, None)(*args),
    "autocast": lambda fn, *args: fd.autocast(fn)(*args),
}
OUTSIDE = [
    lambda x: X @ X,
    lambda x: float((X @ X).sum()),
    jax.jit(lambda x: jnp.asarray(X @ X).astype(jnp.float32).reshape(-1)),
    lambda x: jax.pure_callback(lambda x: x @ x, jax.ShapeDtypeStruct(x.shape, x.dtype), x),
    lambda x: (jnp.sin(x), X @ X)[1],
]


@pytest.mark.parametrize("check", CHECKS)
def test_work_that_is_done_outside_jax_is_an_error(check):
    for fn in OUTSIDE:
        with pytest.raises(ValueError, match="No JAX operation computes"):
            CHECKS[check](fn, X)
    for fn in (lambda x: None, lambda x: x[:0] + 1):
        with pytest.raises(ValueError, match="returns no array"):
            CHECKS[check](fn, X)


@pytest.mark.parametrize("check", [fd.sensitivity, lambda *args: fd.plan(*args, max_bits=8)])
def test_a_loss_outside_jax_has_no_layers(check):
    with pytest.raises(ValueError, match="Found no matmul"):
        check(lambda w: (X @ X).sum(), X)


@pytest.mark.parametrize("check", [fd.diagnose, fd.find_nonfinite, fd.check_accuracy])
def test_ignoring_every_output_is_an_error(check):
    with pytest.raises(ValueError, match="do not ignore= them all"):
        check(jnp.log, 0 * X, ignore="output")


def test_integers_have_no_float_range():
    with pytest.raises(ValueError, match="computes no float"):
        testing.assert_fits(lambda n: n * n, np.arange(1000))


def test_closed_over_arrays_and_plain_arguments_are_checked():
    assert fd.find_nonfinite(lambda: jnp.matmul(X, X)) is None
    assert fd.find_nonfinite(lambda: jnp.matmul(300 * X, 300 * X)).primitive == "dot_general"
    assert fd.find_nonfinite(lambda x: x, X) is None
