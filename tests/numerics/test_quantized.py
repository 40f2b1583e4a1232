"""QuantizedArray, stochastic rounding, and schemes of the user's own."""

import copy
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from reference import current, hadamard, mxfp8, normal, nvfp4

import fp8debug as fd

X = normal(0, 32, 44)


def test_it_behaves_as_the_array_that_it_approximates():
    q, want = fd.quantize(X, "mxfp8"), mxfp8(X).astype(np.float32)
    assert (q.shape, q.dtype, q.ndim, len(q), q.data.dtype) == (
        X.shape,
        X.dtype,
        2,
        32,
        "float8_e4m3fn",
    )
    assert repr(q) == "QuantizedArray(float32[32, 44], recipe('mxfp8'), rowwise, 1,472 bytes)"
    assert q.astype(jnp.bfloat16).dtype == jnp.bfloat16
    for use in (
        lambda a: (2 - a) * a / 3 + X,
        lambda a: X.T @ a,
        lambda a: -abs(a)[3:5, ::2] > -1,
        lambda a: jnp.tanh(a).sum() + a.reshape(-1).max(),
        np.asarray,
    ):
        assert_allclose(use(q), use(jnp.asarray(want)), rtol=1e-6)
    assert_array_equal(jax.jit(lambda q: q * 1)(pickle.loads(pickle.dumps(q))), want)


def test_it_serves_as_a_flax_parameter():
    q, x = fd.quantize(X, "mxfp8"), normal(1, 2, 32)
    linear = nnx.Linear(32, 44, use_bias=False, rngs=nnx.Rngs(0))
    linear.kernel = nnx.Param(q)
    for out in (nn.Dense(44, use_bias=False).apply({"params": {"kernel": q}}, x), linear(x)):
        assert_allclose(out, x @ mxfp8(X), atol=1e-4)


@pytest.mark.parametrize(
    ("recipe", "by_hand"), [("nvfp4", nvfp4), ("fp8_current_scaling", current), ("mxfp8", mxfp8)]
)
def test_vmap_and_scan_stack_it_and_slice_it(recipe, by_hand):
    xs = np.stack([X, 100 * X[::-1]])
    stacked = jax.vmap(lambda x: fd.quantize(x, recipe))(xs)
    assert stacked.shape == xs.shape and stacked.scale_inv.shape[0] == 2
    assert_array_equal(stacked, [by_hand(x) for x in xs])
    sliced = jax.lax.map(lambda q: q.dequantize(), fd.quantize(xs, recipe))
    assert_array_equal(sliced, by_hand(xs.reshape(64, 44)).reshape(xs.shape))


def test_both_copies_survive_transposing_copying_and_updating():
    q = fd.quantize(X, "mxfp8", "both")
    for kept in (q, copy.deepcopy(q), q.copy(), jax.lax.stop_gradient(q), q.T.T):
        assert_array_equal(kept, mxfp8(X))
        assert_array_equal(kept.T, mxfp8(X.T))
    assert "fp8debug_kernel" not in str(jax.make_jaxpr(lambda q: q.T)(q))
    assert str(jax.make_jaxpr(q.update)(X)).count("fp8debug_kernel") == 1
    fresh = q.update(X**3)
    assert_array_equal(fresh.T, mxfp8(X.T**3))
    assert_array_equal(q.T.update(X.T**3).T, fresh)


def test_nvfp4_is_packed_and_dequantize_undoes_its_rotation():
    q = fd.quantize(X[:, :32], "nvfp4")
    assert q.nbytes == 32 * 32 * (1 / 2 + 1 / 16) + 4
    assert (q.data.shape, q.data.dtype) == ((32, 32), "float4_e2m1fn")
    turned = fd.quantize(X, "nvfp4", "both").T
    assert_allclose(hadamard(np.asarray(turned)), nvfp4(hadamard(X.T)), atol=1e-4)
    assert_allclose(fd.fake_quantize(X, "nvfp4", "columnwise"), np.asarray(turned).T, atol=1e-6)


def test_update_keeps_the_delayed_scale_unless_given_another():
    q = fd.quantize(X, "fp8_delayed_scaling", scale=4.0)
    assert [p.scale_inv.item() for p in (q.update(2 * X), q.update(X, scale=8.0))] == [0.25, 0.125]


@pytest.mark.parametrize("shape", [(), (0,), (0, 32), (3, 0), (5,), (2, 0, 4)])
@pytest.mark.parametrize("recipe", ["fp8_current_scaling", "nvfp4", "fp8_per_channel"])
def test_degenerate_shapes(shape, recipe):
    x = jnp.full(shape, 3.0, jnp.bfloat16)
    q = fd.quantize(x, recipe)
    assert q.shape == q.data.shape == shape and q.scale_inv.ndim == 2
    assert_array_equal(q, x)


def test_fp6_codes_come_as_a_numpy_array():
    q = fd.quantize(jnp.array([7.5, -0.13, 1.07]), fd.recipe("mxfp8", format="e2m3"))
    assert (q.data.dtype, q.data.astype(float).tolist()) == ("float6_e2m3fn", [7.5, -0.125, 1.125])


def test_fake_quantize_passes_the_gradient_straight_through():
    value, gradient = jax.value_and_grad(lambda x: (fd.fake_quantize(x, "mxfp8") ** 2).sum())(X)
    assert_allclose(value, (mxfp8(X) ** 2).sum(), rtol=1e-5)
    assert_array_equal(gradient, 2 * mxfp8(X))


@pytest.mark.parametrize("implementation", ["auto", "interpret"])
def test_stochastic_rounding_picks_a_neighbour_without_bias_and_repeats(implementation):
    x = np.tile(np.float32([6, 2.25, -0.1, 4.5] * 4), (512, 1))
    draw = lambda seed, how: fd.quantize(x, "nvfp4", key=jax.random.key(seed), implementation=how)
    codes = np.asarray(draw(0, implementation).data).astype(np.float32).reshape(-1, 4)
    assert [set(column) for column in codes.T] == [{6}, {2, 3}, {0, -0.5}, {4, 6}]
    assert_allclose(codes.mean(0), x[0, :4], atol=0.06)  # three standard errors of the widest gap
    assert abs(np.corrcoef(codes[:, 1], codes[:, 3])[0, 1]) < 0.07
    assert_array_equal(draw(0, "xla"), draw(0, implementation))
    assert (draw(1, "xla") != draw(0, "xla")).any()


class Int8PerChannel(fd.Scheme):
    def quantize(self, x):
        scale_inv = jnp.maximum(jnp.abs(x).max(1, keepdims=True), 1e-30) / 127
        return jnp.round(x / scale_inv).astype(jnp.int8), scale_inv


def int8(x):
    step = np.abs(x).max(1, keepdims=True) / 127
    return np.round(x / step) * step


def test_a_scheme_of_ones_own_works_everywhere():
    scheme, w = Int8PerChannel(), normal(1, 44, 8)
    q = fd.quantize(X, scheme, "both")
    assert (q.data.dtype, q.scale_inv.shape) == (jnp.int8, (32, 1))
    assert_allclose(q.T, int8(X.T), rtol=1e-5)
    want = {
        "mse": np.mean((int8(X) - X) ** 2),
        "underflows%": 100 * np.mean(int8(X) == 0),
        "scale_inv_min": np.abs(X).max(1).min() / 127,
    }
    assert fd.stats(X, list(want), scheme) == pytest.approx(want, rel=1e-4)
    config = fd.Config(fd.Quantize(scheme), fd.Watch(list(want), tensors="activation"))
    out, snapshot = fd.collect(lambda w, x: x @ w, config)(w, X)
    assert_allclose(out, int8(X) @ int8(w.T).T, atol=1e-4)
    assert snapshot.records()[0].stats == pytest.approx(want, rel=1e-4)


def test_errors_of_a_quantized_array_are_unavailable():
    q = fd.quantize(X, "mxfp8")
    assert fd.stats(q, ["max"])["max"] == mxfp8(X).max()
    with pytest.raises(ValueError, match="unavailable"):
        fd.stats(q, ["mxfp8_mse"])


def test_slicing_across_blocks_is_refused():
    q = fd.quantize(jnp.ones((2, 24, 32)), "mxfp8", "columnwise")
    with pytest.raises(ValueError, match="blocks cross"):
        jax.vmap(lambda q: q.dequantize())(q)


def test_each_member_of_a_stack_is_updated_with_its_own_scale():
    xs = np.stack([X, 1e-9 * X])
    stacked = jax.vmap(lambda x: fd.quantize(x, "fp8_current_scaling"))(xs)
    assert_array_equal(stacked.update(xs[::-1]), [current(x) for x in xs[::-1]])


@pytest.mark.parametrize(("name", "bits"), [("int8_per_channel", 8), ("int4_groups", 4)])
def test_an_asymmetric_recipe_has_zero_points(name, bits):
    x = np.concatenate([X + 2, abs(X[:1]), -abs(X[:1]), 0 * X[:1]])
    low, high = x.min(1, keepdims=True, initial=0), x.max(1, keepdims=True, initial=0)
    step = (high.astype(float) - low) / (2**bits - 1)
    recipe = fd.recipe(name, asymmetric=True)
    q = fd.quantize(x, recipe)
    assert_allclose(q.scale_inv, step, rtol=1e-6)
    assert (q.data.min(), q.data.max()) == (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    assert_array_equal(q, (np.float32(q.data) - q.zero_point) * q.scale_inv)
    assert (abs(q - x) <= 0.5001 * step).all()
    for same in (fd.fake_quantize(x, recipe), fd.quantize(x.T, recipe, "columnwise").T, q.T.T):
        assert_allclose(same, q, rtol=1e-6)
    errors = [fd.stats(x, "mse", r)["mse"] for r in (recipe, name)]
    assert (
        errors[0] == pytest.approx(np.mean((q - x) ** 2).item(), rel=1e-4) and errors[0] < errors[1]
    )
    assert fd.quantize(x, name).zero_point is None


@pytest.mark.parametrize("orientation", ["rowwise", "columnwise"])
def test_integer_arrays_are_stacked_and_sliced_too(orientation):
    recipe, xs = fd.recipe("int4_groups", block=(1, 16), asymmetric=True), np.stack([X, 9 - X])
    quantize = lambda x: fd.quantize(x, recipe, orientation)
    want = [np.asarray(quantize(x)) for x in xs]
    assert_allclose(jax.vmap(quantize)(xs), want, rtol=1e-6)
    assert_allclose(jax.lax.map(lambda q: q.dequantize(), quantize(xs)), want, rtol=1e-6)


@pytest.mark.parametrize(
    "recipe",
    ["nvfp4", fd.recipe("mxfp8", format="e2m3"), fd.recipe("int4_groups", asymmetric=True)],
    ids=str,
)
def test_a_hook_on_the_host_gets_the_same_array_in_numpy(recipe):
    seen = []
    hook = lambda rowwise_quantized_tensor: seen.append(rowwise_quantized_tensor)
    config = fd.Config(fd.Inspect(hook, tensors="activation", on_host=True), recipe=recipe)
    fd.collect(lambda w, x: x @ w, config)(normal(1, 44, 8), X)[1].records()
    (got,), want = seen, fd.quantize(X, recipe)
    assert isinstance(got, fd.QuantizedArray) and got.recipe == want.recipe
    for read in (lambda q: q.data, lambda q: q.scale_inv, lambda q: q - X, lambda q: q.T):
        assert type(read(got)) is np.ndarray
        assert_allclose(np.float32(read(got)), np.float32(read(want)), atol=1e-6)
    assert_array_equal(got.zero_point, want.zero_point)
    with pytest.raises(ValueError, match="on the host"):
        got.update(X)
