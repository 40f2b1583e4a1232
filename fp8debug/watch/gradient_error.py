"""Estimates how far each rounding of a step moves its whole gradient, all from one pass.

A small error `e` in some tensor moves the gradient by `J e`. For random signs `v`, the mean of
`(v . J e)^2` is `|J e|^2`, and differentiating `v . gradient` once gives `d = v . J` for every
tensor. So the figure is `sum(d * e)^2`. That is one sample, so the sum is split by feature, and the
parts are squared apart. What a feature's errors have in common over the tokens still adds up, as a
bias does. What different features have in common is missed, so a large bias is underestimated.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug import compat
from fp8debug.compat import Arrays
from fp8debug.numerics import shards
from fp8debug.numerics.rounding import straight_through
from fp8debug.program.call import Call
from fp8debug.program.gradients import gradient_of
from fp8debug.program.ir.containers import BACKWARD_PASS, Control
from fp8debug.program.matmuls.gemm import Gemm
from fp8debug.program.matmuls.inventory import Matmuls
from fp8debug.watch.probes import only_grouped_rows
from fp8debug.watch.stages import GemmCall
from pallas_kernels import floats

FOLDS = 512  # Features share this many sums, which leaves a sampling error of 6%.
_SIGN = 2.0**-6  # the size of a sign: about that of a weight, so that float16 holds what follows


def is_opaque(gemm: Gemm) -> bool:
    """Whether it keeps errors from being followed: no second derivative passes through it."""
    is_apart = gemm.path[0] == BACKWARD_PASS or gemm.matmul.scope.within(Control.WHILE)
    return bool(is_apart or gemm.is_kernel or (gemm.audit and gemm.audit.is_quantized))


def projected(
    call: Call, matmuls: Matmuls, seed: jax.Array | np.int32, floor: float | None = None
) -> Call:
    """The call with the seed as its last input. It gives a scalar, and then the gradient's arrays.

    The scalar's value is the gradient's norm, and its derivative is that of `v . gradient`. With a
    `floor`, `v` is divided by each array's RMS, as Adam's update is, down to that share of
    the whole gradient's.
    """

    def project(both: Call) -> Arrays:
        *inputs, seed = both.inputs
        arrays = gradient_of(call.with_values(inputs), matmuls.expressions)
        wide = [_summed(x.astype(jnp.float32), compat.manual_axes()) for x in arrays]
        along = jnp.stack([_signed_sum(x, floats.mix(seed) + i) for i, x in enumerate(wide)])
        squares = jnp.stack([jnp.square(x).sum() for x in lax.stop_gradient(wide)])
        if not compat.tracks_varying_axes():  # Each shard's copy of the sum is then differentiated.
            along /= math.prod(map(lax.axis_size, compat.manual_axes()))
        if floor:
            sizes = np.array([max(x.size, 1) for x in wide], np.float32)
            ratios = squares / sizes / (squares.sum() / sizes.sum())
            along *= lax.rsqrt(jnp.maximum(ratios, floor**2))
        return [straight_through(along.sum(), jnp.sqrt(squares.sum())), *arrays]

    inputs = [*call.inputs, jnp.asarray(seed)]
    return dataclasses.replace(call, inputs=inputs, parameters=matmuls.parameters).retraced(project)


def folded(call: GemmCall, name: str, error: jax.Array, weight: jax.Array) -> jax.Array:
    """The `FOLDS` sums of `d * e` for one of a GEMM's tensors, and then the sum of its squares.

    Every shard returns the same vector.
    """
    tensor = call.gemm.tensors[name]
    terms = only_grouped_rows(error * weight.astype(jnp.float32) / _SIGN, tensor, call)
    sums = shards.replicated(terms.sum(tensor.view.batch + tensor.view.rows)).ravel()
    sums = jnp.pad(sums, (0, -len(sums) % FOLDS)).reshape(-1, FOLDS).sum(0)
    return _summed(jnp.append(sums, jnp.square(terms).sum()), [axis for axis, _ in tensor.mesh])


@contextlib.contextmanager
def differentiating_twice() -> Iterator[None]:
    try:
        yield
    except (NotImplementedError, ValueError) as error:
        raise ValueError(
            "The gradient's error takes a derivative of the backward pass, and that failed: "
            f"{str(error).rstrip('.')}. If a fused kernel such as flash attention is the cause, "
            "use its plain JAX form for this."
        ) from error


def _summed(x: jax.Array, axes: tuple[str, ...] | list[str]) -> jax.Array:
    """Over the shards that each hold a term of it."""
    if compat.tracks_varying_axes():
        axes = [axis for axis in axes if axis in compat.varying_axes(jax.typeof(x))]
    return lax.psum(x, tuple(axes)) if axes else x


@jax.jit
def _signed_sum(x: jax.Array, seed: jax.Array) -> jax.Array:
    """A hash of the position compiles far sooner than `jax.random` does."""
    noise = floats.mix(seed).reshape([1] * x.ndim)
    for positions in jnp.indices(x.shape, jnp.int32, sparse=True):
        noise = floats.mix(noise + positions)
    return (x * jnp.where(noise < 0, jnp.float32(-_SIGN), jnp.float32(_SIGN))).sum()
