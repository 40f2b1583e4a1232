"""A kernel gets the dtypes that it was traced with, forward and backward, in every analysis."""

import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir
from reference import normal

import fp8debug as fd

pytestmark = pytest.mark.jax_internals
PARAMS, X = {"q": normal(0, 64, 64, scale=1 / 16)}, normal(1, 1, 16, 2, 64)


@pytest.fixture
def given(monkeypatch):
    """Plain JAX runs in place of cuDNN's attention, and notes the dtypes that it gets."""
    dtypes = {"forward": set(), "backward": set()}

    def forward(q, k, v, *_, is_training, **__):
        dtypes["forward"] |= {x.dtype.name for x in (q, k, v)}
        sums = jnp.zeros((q.shape[0], q.shape[2], q.shape[1]))
        return [jax.nn.dot_product_attention(q, k, v), *[sums] * is_training]

    def backward(q, k, v, *rest, **_):
        dtypes["backward"] |= {x.dtype.name for x in (q, k, v, rest[-1])}
        return list(jax.vjp(jax.nn.dot_product_attention, q, k, v)[1](rest[-1]))

    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91500)
    for check in ("check_compute_capability", "is_cuda_compute_capability_equal"):
        monkeypatch.setattr(cudnn, check, lambda _: True)
    for primitive, run in (
        (cudnn._dot_product_attention_fwd_p_wrapper, forward),
        (cudnn._dot_product_attention_bwd_p_wrapper, backward),
    ):
        mlir.register_lowering(primitive, mlir.lower_fun(run), platform="cpu")
        monkeypatch.setattr(primitive, "impl", run)
    return dtypes


def loss(params, x):
    q = x.astype(jnp.bfloat16) @ params["q"].astype(jnp.bfloat16)
    return jnp.float32(jax.nn.dot_product_attention(q, q, q, implementation="cudnn")).var()


ANALYSES = {
    "diagnose": fd.diagnose,
    "check_accuracy": fd.check_accuracy,
    "check_range": fd.check_range,
    "autocast": lambda fn, *args: fd.autocast(fn)(*args),
}


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="The stand-in is for CPUs.")
@pytest.mark.parametrize("name", ANALYSES)
def test_cudnns_attention_is_never_widened_or_narrowed(given, name):
    ANALYSES[name](jax.grad(loss), PARAMS, X)
    assert given == {"forward": {"bfloat16"}, "backward": {"bfloat16"}}
