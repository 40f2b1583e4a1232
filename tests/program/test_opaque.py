"""Matmuls that are kernels or foreign calls, and the count of what is not seen."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from reference import TENSORS, assert_records, current, mxfp8, normal, tanh_net

import fp8debug as fd

pytestmark = pytest.mark.jax_internals
X, PARAMS = normal(0, 8, 32), {"a": normal(1, 32, 32, scale=0.2), "b": normal(2, 32, 16, scale=0.2)}


def pallas_dot(a, b):
    def kernel(a, b, out):
        out[...] = a[...] @ b[...]

    shape = jax.ShapeDtypeStruct((len(a), b.shape[1]), a.dtype)
    return pl.pallas_call(kernel, shape, interpret=True, name="my_gemm")(a, b)


def loss_with(product):
    dot = jax.custom_vjp(product)
    backward = lambda saved, g: (product(g, saved[1].T), product(saved[0].T, g))
    dot.defvjp(lambda x, w: (product(x, w), (x, w)), backward)
    return lambda p, x: (jnp.tanh(dot(jnp.tanh(x @ p["a"]), p["b"])) ** 2).sum() / 2


def test_a_declared_kernel_is_watched_and_quantized_at_its_boundary():
    kernels = [fd.Kernel("my_gemm", "mk,kn->mn")]
    settings, loss = fd.Config(kernels=kernels, strict=True), jax.jit(loss_with(pallas_dot))
    watch = fd.Config(settings, fd.Watch(["cur_amax", "l1_norm"], tensors=TENSORS))
    layers = dict(zip("ab", tanh_net(list(PARAMS.values()), X), strict=True))
    assert_records(fd.value_and_grad(loss, watch)(PARAMS, X)[1].records(), layers)
    quantize = fd.Config(settings, fd.Quantize("mxfp8", layers="b", gemms="wgrad"))
    (_, grads), _ = fd.value_and_grad(loss, quantize)(PARAMS, X)
    want = mxfp8(layers["b"]["activation"].T) @ mxfp8(layers["b"]["gradient"].T).T
    np.testing.assert_allclose(grads["b"], want, atol=1e-5)


def test_a_declared_kernel_that_is_given_the_scale_has_its_cast_audited():
    def kernel(x, codes, scale, out):
        out[...] = x[...] @ codes[...].astype(jnp.float32) * scale[0]

    def fn(w, x):
        scale = abs(w).max() / 448
        call = pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)
        return call(x, (w / scale).astype(jnp.float8_e4m3fn), scale[None])

    watch, w = fd.Watch("mse", tensors="weight"), PARAMS["a"]
    config = fd.Config(watch, kernels=[fd.Kernel("kernel", "mk,kn->mn")])
    (record,) = fd.collect(fn, config)(w, X)[1].records()
    assert record.stats["mse"] == pytest.approx(np.mean((current(w) - w) ** 2), 1e-4)


ffi_dot = lambda x, w: jax.ffi.ffi_call("my_gemm", jax.ShapeDtypeStruct((8, 16), x.dtype))(x, w)


@pytest.mark.parametrize("product", [pallas_dot, ffi_dot])
def test_an_unknown_call_that_a_weight_enters_lowers_the_coverage(product):
    fn = lambda p, x: product(x @ p["a"], p["b"]) + product(x, p["b"])
    found = fd.sites(fn, PARAMS, X)
    assert [skipped.name for skipped in found.skipped] == ["b", "b"]
    assert found.coverage == 32 / (32 + 2 * 16)
    with warnings.catch_warnings(record=True, action="always") as said:
        jax.eval_shape(fd.collect(fn), PARAMS, X)
    (message,) = (str(warning.message) for warning in said)
    assert "2 matmuls" in message and "50%" in message and "fd.Kernel('my_gemm'" in message
    with pytest.raises(ValueError, match="drop strict=True"):
        jax.eval_shape(fd.collect(fn, fd.Config(strict=True)), PARAMS, X)


@pytest.mark.parametrize(
    ("subscripts", "message"), [("mk,nk->mn", "does not fit"), ("mk,kn", "Write it as")]
)
def test_a_wrong_declaration_is_refused(subscripts, message):
    with pytest.raises(ValueError, match=message):
        config = fd.Config(kernels=[fd.Kernel("my_gemm", subscripts)])
        fd.sites(lambda p, x: ffi_dot(x, p["b"]), PARAMS, X, config=config)


def test_the_settings_survive_yaml(tmp_path):
    kernel = fd.Kernel("my_gemm", "mk,kn->mn", (2, 0))
    config = fd.Config(fd.Watch("cur_amax", per_expert=True), strict=True, kernels=[kernel])
    (tmp_path / "config.yaml").write_text(fd.to_yaml(config))
    assert fd.load_config(tmp_path / "config.yaml") == config
