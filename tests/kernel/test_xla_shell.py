"""The XLA shell over many tiles, as each platform cuts them: its values and its temporaries."""

import functools
import os
import pathlib
import runpy
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import block_amax, hadamard, mxfp8, normal, nvfp4

import fp8debug as fd
from fp8debug.config.rules import DEFAULT_STATS
from pallas_kernels import xla_shell

pytestmark = pytest.mark.jax_internals
BENCHMARKS = pathlib.Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def tiled_for(monkeypatch):
    """Runs here the program that a platform would get, with tiles of 4096 elements.

    JAX keeps what it has lowered, so no two tests that use this share a shape.
    """
    run = xla_shell.run
    monkeypatch.setattr(xla_shell, "_tile_elements", lambda platform, shape: 2**12)
    return lambda platform: monkeypatch.setattr(
        xla_shell, "run", lambda *arguments: run(*arguments[:-1], platform)
    )


def spread_out(shape, dtype):
    rng = np.random.default_rng(0)
    x = normal(0, *shape) * np.exp2(rng.integers(-20, 4, shape)) * (rng.random(shape) > 0.1)
    return x.astype(dtype)


@pytest.mark.parametrize(
    ("platform", "shape", "dtype"),
    [
        ("cpu", (96, 256), jnp.float32),
        ("cpu", (192, 512), jnp.float32),  # in tiles of the common size
        ("cpu", (67, 250), jnp.bfloat16),
        pytest.param("cpu", (3, 9001), jnp.float16, marks=pytest.mark.slow),
        ("tpu", (69, 250), jnp.bfloat16),
    ],
)
def test_statistics_over_many_tiles(platform, shape, dtype, tiled_for):
    tiled_for(platform)
    x = spread_out(shape, dtype)
    exact = x.astype(np.float64)
    inverse = np.divide(1, exact, out=np.zeros(shape), where=exact != 0)
    ratios = block_amax(exact, 1, 32) * block_amax(inverse, 1, 32)
    want = {
        "min": exact.min(),
        "std": exact.std(ddof=1),
        "l1_norm": np.abs(exact).sum(),
        "max_blockwise_dynamic_range_block_size_32_dims_1": np.log2(ratios.max()),
        "mxfp8_mse": np.mean((mxfp8(exact) - exact) ** 2),
        "nvfp4_underflows%": 100 * np.mean((nvfp4(exact) == 0) & (exact != 0)),
    }
    assert fd.stats(x, list(want)) == pytest.approx(want, rel=1e-5)


@pytest.mark.parametrize(
    ("platform", "shape", "orientation"),
    [
        ("cpu", (71, 250), "rowwise"),  # The last tile passes the bottom edge,
        ("cpu", (70, 251), "columnwise"),  # or both edges, in the middle of a block.
        ("tpu", (70, 253), "columnwise"),
    ],
)
def test_tiles_that_pass_an_edge_are_written_in_place(platform, shape, orientation, tiled_for):
    tiled_for(platform)
    x = spread_out(shape, np.float32)
    want = mxfp8(x) if orientation == "rowwise" else mxfp8(x.T).T
    assert_array_equal(fd.quantize(x, "mxfp8", orientation).dequantize(), want)


@pytest.mark.parametrize("shape", [(50257, 768), (768, 50257)], ids=str)
def test_a_cpu_makes_no_padded_copy_of_a_result(shape):
    x = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    compiled = jax.jit(functools.partial(fd.fake_quantize, recipe="mxfp8")).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.1 * 2 * x.size


@pytest.mark.slow
@pytest.mark.parametrize(("platform", "columns"), [("cpu", 300), ("tpu", 301)])
def test_rotating_tile_by_tile_equals_rotating_the_whole(platform, columns, tiled_for):
    tiled_for(platform)
    x = normal(0, 48, columns).astype(jnp.bfloat16)
    rotated = hadamard(x.astype(np.float64).T).astype(jnp.bfloat16).astype(np.float32)
    q = fd.quantize(x, "nvfp4", "columnwise")
    restored = np.asarray(q.dequantize(jnp.float32))
    assert_allclose(hadamard(restored.T), nvfp4(rotated), atol=1e-5)
    assert_array_equal(fd.fake_quantize(x, "nvfp4", "columnwise"), restored.astype(x.dtype))
    (mse,) = fd.stats(x, ["nvfp4_mse_columnwise"]).values()
    assert mse == pytest.approx(np.mean((nvfp4(rotated) - rotated) ** 2), rel=1e-5)


@pytest.mark.parametrize("shape", [(2**18,), (2**18, 1)])
def test_a_long_sum_of_equal_values_does_not_drift(shape):
    assert fd.stats(np.full(shape, 0.1, np.float32), ["mean"])["mean"] == pytest.approx(0.1, 1e-4)


@pytest.mark.parametrize(
    "names", [DEFAULT_STATS, ["nvfp4_mse_columnwise"]], ids=["plain", "rotated"]
)
def test_a_cpu_makes_no_copy_of_a_bfloat16_tensor(names):
    x = jax.ShapeDtypeStruct((8192, 8192), jnp.bfloat16)
    compiled = jax.jit(functools.partial(fd.stats, stats=names)).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.1 * 2 * x.size


def test_a_tpus_loop_holds_less_than_the_tensor_even_if_nothing_fuses():
    with mock.patch.dict(os.environ):
        benchmark = runpy.run_path(str(BENCHMARKS / "tpu_memory.py"))
    for name, fn, argument in benchmark["cases"]():
        assert 0 < benchmark["unfused_bytes"](fn, argument) < 2 * benchmark["X"].size, name


@pytest.mark.parametrize("width", [8, 16, 24, 32, 128])
def test_blocks_of_every_width_keep_their_own_elements(width):
    x = np.ones((8, 768), np.float32) * np.exp2(np.arange(768) // width % 2 * 10, dtype=np.float32)
    x[5, width + 3], x[5, 2 * width - 2] = 2.0**13, 2.0**9
    name = f"max_blockwise_dynamic_range_block_size_{width}_dims_1"
    assert fd.stats(x, name, implementation="xla")[name] == 4
