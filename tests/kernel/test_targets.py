"""What a program is compiled for decides its shell and its sharding, and sizes have limits."""

import functools
import os
import pathlib
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from numpy.testing import assert_allclose, assert_array_equal
from reference import current, mxfp8, normal

import fp8debug as fd
from pallas_kernels import limits, xla_shell
from pallas_kernels.summary import Summarize
from pallas_kernels.terms import Term

pytestmark = pytest.mark.jax_internals
tensor_of = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)


def lowered(fn, x, platform):
    return jax.jit(fn).trace(x).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    ("capability", "shell"),
    [("8.9", "xla"), ("9.0", "mosaic"), ("12.0", "mosaic"), ("gfx942", "xla")],
)
def test_the_shell_for_a_device_that_is_not_the_default(capability, shell):
    gpu = types.SimpleNamespace(platform="gpu", compute_capability=capability)
    assert fd.implementation_for("mxfp8", device=gpu) == shell
    assert fd.implementation_for("mxfp8", device=jax.devices("cpu")[0]) == "xla"


FOR_DESCRIBED_GPUS = """
import jax, fp8debug as fd
from kernel import offline

def mse(x):
    return fd.stats(x, ["mxfp8_mse"])

def lowered(arch):
    split = jax.NamedSharding(jax.sharding.Mesh(offline.gpus(arch, 2), "gpu"), jax.P("gpu"))
    return jax.jit(mse, in_shardings=split).lower(offline.BIG)

assert jax.device_count() == 1
assert "mosaic_gpu" not in lowered(80).as_text()
text = lowered(90).compile().as_text()
assert "mosaic_gpu" in text and "all-gather" not in text
"""


@pytest.mark.offline_gpu
def test_one_cpu_compiles_for_two_gpus_of_either_generation():
    tests = pathlib.Path(__file__).parents[1]
    path = os.pathsep.join(map(str, [tests, tests.parent]))
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "", "PYTHONPATH": path}
    command = [sys.executable, "-c", FOR_DESCRIBED_GPUS]
    done = subprocess.run(command, env=environment, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr


def test_vmap_keeps_each_member_and_each_shard_where_it_is():
    mesh = make_mesh((2, 2), ("members", "rows"), (jax.sharding.AxisType.Auto,) * 2)
    xs = normal(0, 4, 3, 8, 32) * np.float32(10) ** np.arange(12.0).reshape(4, 3, 1, 1)
    xs = xs.astype(np.float32)

    def both(x):
        return fd.fake_quantize(x, "fp8_current_scaling"), fd.stats(x, ["l1_norm"])["l1_norm"]

    split = jax.device_put(xs, jax.NamedSharding(mesh, jax.P("members", None, "rows")))
    compiled = jax.jit(jax.vmap(jax.vmap(both))).lower(split).compile()
    rounded, norms = compiled(split)
    assert_array_equal(rounded, [[current(x) for x in row] for row in xs])
    assert_allclose(norms, np.abs(xs.astype(np.float64)).sum((2, 3)), rtol=1e-5)
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("split", [(2, 64), (2, 2, 32), (2, 1, 64)], ids=str)
def test_one_mesh_axis_that_the_compiler_splits_over_two_tensor_axes(split):
    """As when 2 heads lie on 4 devices. No `PartitionSpec` on the user's mesh can say so."""
    mesh = make_mesh((4,), ("model",), (jax.sharding.AxisType.Auto,))
    x = normal(0, 8, 128) * np.arange(1, 129, dtype=np.float32)

    def both(x):
        heads = x.reshape(8, *split)
        return fd.fake_quantize(heads, "mxfp8").reshape(x.shape), fd.stats(heads, ["l1_norm"])

    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P(None, "model")))
    compiled = jax.jit(both).lower(sharded).compile()
    rounded, found = compiled(sharded)
    assert_array_equal(rounded, mxfp8(x))
    assert found["l1_norm"] == pytest.approx(np.abs(x.astype(np.float64)).sum(), rel=1e-5)
    assert "all-gather" not in compiled.as_text()


def everything(x):
    key, names = jax.random.key(0), ["std", "nvfp4_underflows%", "exponent_histogram"]
    return fd.stats(x, names), fd.quantize(x, "nvfp4", key=key).dequantize()


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_a_tensor_past_2_to_the_32_elements_lowers(platform):
    assert "1048592x8192" in lowered(everything, tensor_of((2**20 + 16, 8192)), platform)


def test_the_longest_axis_lowers_with_positions_that_fit_an_int32():
    for platform in ("cpu", "tpu", "rocm"):
        for length in (limits.LONGEST_AXIS, limits.LONGEST_AXIS - 1):
            shape = 1, 1, length
            elements = xla_shell._tile_elements(platform, shape)
            *_, side = xla_shell._tile_size(shape, (1, 24), elements)
            assert -(-length // side) * side < 2**31
    assert str(length) in lowered(everything, tensor_of((length,)), "tpu")


@pytest.mark.parametrize(
    ("fn", "shape", "message"),
    [
        (functools.partial(fd.stats, stats=["max"]), (2**31,), "2,147,483,648 columns"),
        (functools.partial(fd.stats, stats=["top_channel"]), (2**31,), "2,147,483,648 columns"),
        (functools.partial(fd.quantize, recipe="mxfp8"), (2**16, 2**16, 32), "4,294,967,296 rows"),
        (functools.partial(fd.fake_quantize, recipe="nvfp4"), (2**31, 1), "reshape the tensor"),
        (
            functools.partial(
                fd.stats, stats=["max_blockwise_dynamic_range_block_size_65536_dims_2"]
            ),
            (2**16, 2**16),
            "smaller block_size",
        ),
    ],
)
def test_what_an_int32_cannot_index_is_refused(fn, shape, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(fn, tensor_of(shape))


def test_counts_past_32_bits_merge_exactly():
    counts = np.random.default_rng(0).integers(limits.LARGEST_TILE, size=1000, dtype=np.int32)
    body = Summarize((Term("nans"),))
    high, low = body.read(np.asarray(body.merge(body.packed([counts]))))[Term("nans")]
    assert int(high) * 2**24 + int(low) == counts.sum(dtype=np.int64) > 2**37


def test_nothing_is_left_to_a_matmuls_default_precision():
    """TF32 and a TPU's bfloat16 passes change only dots and convolutions."""

    def rotated(x):
        q, names = fd.quantize(x, "nvfp4", "both"), ["nvfp4_mse_columnwise", "top_channels"]
        return q.T.dequantize(), fd.fake_quantize(x, "nvfp4", "columnwise"), fd.stats(x, names)

    text = lowered(rotated, jax.ShapeDtypeStruct((32, 48), jnp.float32), "tpu")
    assert "stablehlo.multiply" in text
    assert "stablehlo.dot" not in text and "stablehlo.convolution" not in text
