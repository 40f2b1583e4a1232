"""The kernels on a GPU, beside a device copy and the XLA shell: python benchmarks/gpu_kernels.py

Times are the sums of the GPU's own kernel times (CUPTI) for one call, so they include the small
kernels around the main one and leave out Python's dispatch. Bandwidth counts the bytes that the
operation must move: each input once, twice where a whole-tensor amax comes first, each output once.
"""

import functools
import math
import statistics
import sys

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import profiler

import fp8debug as fd
from fp8debug.config.rules import DEFAULT_STATS
from fp8debug.display import Table
from pallas_kernels import dispatch
from pallas_kernels.body import Body
from pallas_kernels.tile import ELEMENT

SHAPE, RAGGED = (8192, 8192), (50257, 768)
RECIPES = ["fp8_current_scaling", "fp8_delayed_scaling", "fp8_block_scaling", "mxfp8", "nvfp4"]
TWO_PASSES = ("fp8_current_scaling", "nvfp4")
MANY = ["cur_amax", "mean", "std", "max_blockwise_dynamic_range_block_size_32_dims_1"]
MANY += [f"{r}_{stat}" for r in (*TWO_PASSES, "mxfp8") for stat in ("underflows%", "mse")]


class Copy(Body):
    outputs = ((ELEMENT, jnp.bfloat16),)

    def step(self, tile, arrays, given, state):
        return arrays, state


def mosaic_copy(x):
    """XLA's own elementwise kernels can be slower than this, and would flatter the others."""
    return dispatch.run(Copy(), (1, *SHAPE), [x[None]], [], "mosaic")


def microseconds(fn, argument):
    _, milliseconds = profiler.measure(fn, iterations=15)(argument)
    return 1000 * statistics.median(milliseconds)


def cases(x):
    """(name, bytes to move, function of (argument, implementation), implementation -> argument)."""
    same = lambda implementation: x

    def quantizing(label, name, **options):
        make = functools.partial(fd.quantize, recipe=name, **options)
        moved = x.nbytes * (1 + (name in TWO_PASSES)) + jax.eval_shape(make, x).nbytes
        return f"quantize {name}{label}", moved, make, same

    for name in RECIPES:
        options = {"scale": 64.0} if "delayed" in name else {}
        _, _, make, _ = case = quantizing("", name, **options)
        yield case
        stored = lambda implementation, make=make: make(x, implementation=implementation)
        moved = x.nbytes + jax.eval_shape(make, x).nbytes
        yield f"dequantize {name}", moved, lambda q, implementation: q.dequantize(), stored
        stats = functools.partial(fd.stats, stats=["underflows%", "mse"], recipe=name, **options)
        yield f"underflows%, mse {name}", x.nbytes * (1 + (name in TWO_PASSES)), stats, same
    yield quantizing(" columnwise", "mxfp8", orientation="columnwise")
    yield quantizing(" both", "mxfp8", orientation="both")
    yield quantizing(" 128x128", "fp8_block_scaling", tensor="weight")
    yield quantizing(" 16x16", "nvfp4", tensor="weight")
    yield (
        "fake_quantize mxfp8",
        2 * x.nbytes,
        functools.partial(fd.fake_quantize, recipe="mxfp8"),
        same,
    )
    yield "cur_amax", x.nbytes, functools.partial(fd.stats, stats=["cur_amax"]), same
    yield (
        "ten statistics, three recipes",
        2 * x.nbytes,
        functools.partial(fd.stats, stats=MANY),
        same,
    )
    yield "default statistics", 2 * x.nbytes, functools.partial(fd.stats, stats=DEFAULT_STATS), same
    ragged = x.reshape(-1)[: math.prod(RAGGED)].reshape(RAGGED)
    stats = functools.partial(fd.stats, stats=["mxfp8_underflows%", "mxfp8_mse"])
    yield "underflows%, mse mxfp8 50257x768", ragged.nbytes, stats, lambda implementation: ragged


def main():
    if fd.implementation_for("mxfp8") != "mosaic":
        sys.exit("This benchmark needs an NVIDIA GPU, Hopper or newer, and the cuda extra.")
    x = jax.random.normal(jax.random.key(0), SHAPE, jnp.bfloat16)
    copy = 2 * x.nbytes / min(microseconds(fn, x) for fn in (jnp.negative, mosaic_copy))
    rows = []
    for name, moved, fn, argument in cases(x):
        ours, xla = (
            microseconds(functools.partial(fn, implementation=shell), argument(shell))
            for shell in ("mosaic", "xla")
        )
        rows.append((name, ours, f"{moved / ours / copy:.0%}", f"{xla / ours:.2f}x"))
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}; copy: {copy / 1e6:.2f} TB/s")
    print(Table(("bfloat16 8192x8192", "Mosaic, us", "of copy", "XLA shell's time"), rows))


if __name__ == "__main__":
    main()
