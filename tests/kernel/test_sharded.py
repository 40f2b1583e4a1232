"""The two ways over a tensor that the compiler splits. A CPU runs both, with its own kernels."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from numpy.testing import assert_allclose, assert_array_equal
from reference import block_amax, current, hadamard, mxfp8, normal, nvfp4

import fp8debug as fd
from pallas_kernels import plain_shell, sharded

pytestmark = pytest.mark.jax_internals


@pytest.fixture(params=["plain", "partitioner"])
def split(request, monkeypatch):
    monkeypatch.setattr(sharded, "_has_kernel_for_shards", lambda *_: request.param != "plain")
    mesh = make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)
    jax.clear_caches()
    yield lambda x, spec: jax.device_put(x, jax.NamedSharding(mesh, spec))
    jax.clear_caches()


def spread_out(*shape):
    return normal(0, *shape) * np.exp(normal(1, *shape, scale=3)) + np.float32(0.01)


def expected(x):
    rows = x.reshape(-1, x.shape[-1]).astype(np.float64)
    turned = hadamard(rows.T)
    ranges = block_amax(rows, 1, 32) * block_amax(1 / rows, 1, 32)
    return {
        "min": rows.min(),
        "std": rows.std(ddof=1),
        "mse": np.mean((current(rows) - rows) ** 2),
        "mxfp8_underflows%": 100 * np.mean(mxfp8(rows) == 0),
        "nvfp4_mse_columnwise": np.mean((nvfp4(turned) - turned) ** 2),
        "max_blockwise_dynamic_range_block_size_32_dims_1": np.log2(ranges.max()),
    }


@pytest.mark.parametrize(
    ("shape", "spec", "cuts"),
    [
        ((2, 32, 64), jax.P(None, "a", "b"), False),  # an inner axis of the rows
        pytest.param((4, 16, 32), jax.P("b"), False, marks=pytest.mark.slow),  # with copies
        pytest.param((2, 8, 40), jax.P("b", None, "a"), True, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_statistics_and_rounding_are_those_of_the_whole(shape, spec, cuts, split):
    want = expected(x := spread_out(*shape))
    both = jax.jit(lambda x: (fd.stats(x, list(want)), fd.fake_quantize(x, "mxfp8")))
    compiled = both.lower(split(x, spec)).compile()
    found, rounded = compiled(split(x, spec))
    assert found == pytest.approx(want, rel=1e-4)
    assert_array_equal(rounded, mxfp8(x.reshape(-1, shape[-1])).reshape(shape))
    assert cuts or not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())


def test_members_of_a_vmap_stay_apart_and_shards_draw_their_own_noise(split):
    x = normal(0, 2, 8, 32) * np.float32([[[1]], [[1000]]])
    x, key = np.tile(x, (1, 2, 1)), jax.random.key(0)
    both = lambda x: (fd.stats(x, "mse")["mse"], fd.fake_quantize(x, "mxfp8", key=key))
    errors, rounded = jax.jit(jax.vmap(both))(split(x, jax.P("a", "b")))
    assert_allclose(errors, [np.mean((current(member) - member) ** 2) for member in x], 1e-4)
    assert_allclose(rounded, x, rtol=1 / 8)
    assert 0.2 < np.mean(np.asarray(rounded)[:, :8] != np.asarray(rounded)[:, 8:]) < 0.5


def test_a_count_that_may_wrap_is_taken_twice(monkeypatch):
    monkeypatch.setattr(plain_shell, "LARGEST_COUNT", 0)
    mesh = make_mesh((4,), ("a",), (jax.sharding.AxisType.Auto,))
    x = jax.device_put(jnp.full((12, 7), jnp.nan), jax.NamedSharding(mesh, jax.P("a")))
    assert fd.stats(x, "nan_count")["nan_count"] == 84


def test_terms_that_share_a_pass_are_not_each_written_out():
    mesh = make_mesh((4,), ("a",), (jax.sharding.AxisType.Auto,))
    x = jax.ShapeDtypeStruct((512, 256), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P("a")))
    names = ["nan_count", "inf_count", "l1_norm", "mxfp8_underflows%", "mxfp8_mse"]
    compiled = jax.jit(lambda x: fd.stats(x, names)).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.size  # a shard's bytes
