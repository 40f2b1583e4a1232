"""tokamax's operations, whose matmuls lie inside custom derivatives and batching rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import TENSORS, normal

import fp8debug as fd

pytestmark = pytest.mark.maxtext  # which installs it
X, SIZES, LABELS = normal(0, 128, 128), jnp.array([50, 78]), jnp.arange(128)
OPERATIONS = {
    "ragged_dot": ((2, 128, 128), lambda op, x, w: op(x, w, SIZES)),
    "gated_linear_unit": ((128, 2, 128), lambda op, x, w: op(x, w, activation=jax.nn.silu)),
    "linear_softmax_cross_entropy_loss": ((128, 256), lambda op, x, w: op(x, LABELS, w)),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_all_six_tensors_are_watched_and_the_gemms_quantized(name):
    import tokamax

    shape, apply = OPERATIONS[name]
    # The loss's rule applies an outer gradient only after its GEMMs, so it is given none.
    power = 1 if "loss" in name else 2
    loss = jax.jit(lambda w, x: (apply(getattr(tokamax, name), x, w) ** power).sum())
    w = normal(1, *shape, scale=0.1)
    dw, dx = jax.grad(loss, (0, 1))(w, X)
    config = fd.Config(fd.Watch("cur_amax", tensors=TENSORS), strict=True)
    (_, got), snapshot = fd.value_and_grad(loss, config)(w, X)
    np.testing.assert_allclose(got, dw, atol=1e-6 * abs(dw).max())
    amaxes = {record.tensor: record.stats["cur_amax"] for record in snapshot.records()}
    assert tuple(amaxes) == TENSORS
    for tensor, want in {"activation": X, "weight": w, "dgrad": dx, "wgrad": dw}.items():
        assert amaxes[tensor] == pytest.approx(float(abs(want).max()), 1e-5)
    (_, rounded), _ = fd.value_and_grad(loss, fd.Quantize("mxfp8"))(w, X)
    assert 0.01 < np.linalg.norm(rounded - dw) / np.linalg.norm(dw) < 0.1
