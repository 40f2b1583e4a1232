"""Measures what each cast to 8 bits or fewer clips and flushes."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.compat import Arrays
from fp8debug.debug.diagnosis import limits
from fp8debug.debug.diagnosis.readings import Gauge, Readings
from fp8debug.numerics.measures import finite, relative_error, rms
from fp8debug.program.call import Call
from fp8debug.program.casts.recognizer import Cast
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.primitives import CLIPS, MATMULS
from fp8debug.program.matmuls import te_gemms

_TINY = float(np.finfo(np.float32).tiny)


@dataclasses.dataclass(frozen=True)
class ValueGrid:
    """The values that a narrow dtype can hold."""

    dtype: np.dtype
    lowest: float
    largest: float
    coarse: float  # below this, few significant bits are left
    ordinary: float  # the relative L2 error of a well-scaled cast
    flush_limit: float  # the share of values that a healthy cast may flush

    @classmethod
    def of(cls, dtype: np.dtype) -> "ValueGrid | None":
        if jnp.issubdtype(dtype, jnp.integer) and (info := jnp.iinfo(dtype)).bits <= 8:
            return cls.of_integers(dtype, info.min, info.max)
        if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize > 1:
            return None
        if not (real := jnp.finfo(dtype)).nmant:  # a format for scales, which are powers of two
            return None
        largest = float(real.max)
        limit = limits.FLUSHED if real.bits == 8 else limits.FLUSHED_IF_UNIFORM
        return cls(dtype, -largest, largest, float(real.tiny), 0.21 * float(real.eps), limit)

    @classmethod
    def of_integers(cls, dtype: np.dtype, lowest: float, largest: float) -> "ValueGrid":
        ordinary = 0.027 if largest > 64 else max(0.12, 0.5 / largest)
        return cls(dtype, lowest, largest, 4.0, ordinary, limits.FLUSHED_IF_UNIFORM)

    @property
    def is_integer(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.integer)


class Clipping(NamedTuple):
    share: float = 0
    error: float = 0  # relative L2, of the tensor
    amax: float = 0  # of what was clipped
    rms: float = 0  # of the tensor
    bound: float = 0  # the upper one, if this is the operation that sets it


class Flushing(NamedTuple):
    share: float = 0  # of the nonzero elements
    error: float = 0
    coarse_share: float = 0
    amax: float = 0
    loud_rows: float = 0  # how many; then the first and the last, with leading axes flattened
    first_loud: float = 0
    last_loud: float = 0


@dataclasses.dataclass(frozen=True)
class NarrowCast:
    path: Path
    dtype_grid: ValueGrid
    clips: tuple[Gauge, ...]  # at the cast itself, and at each clip just before it
    flush: Gauge  # at the operation that rounds
    scaled: Path  # where its operand comes from, before it is clipped and rounded

    def grid(self, readings: Readings) -> ValueGrid:
        """An int8 often holds codes of fewer bits, which its bound or its largest code shows."""
        own, bound = self.dtype_grid, self.clipping(readings).bound
        if not bound and math.isclose(self.flushing(readings).amax, 7, rel_tol=0.005):
            bound = 7
        is_narrower = own.is_integer and 1 <= bound < own.largest
        return ValueGrid.of_integers(own.dtype, own.lowest, bound) if is_narrower else own

    def clipping(self, readings: Readings) -> Clipping:
        """At its worst iteration. The two sides of a clip add up."""
        sides = [[Clipping(*map(float, r)) for r in readings[g]] for g in self.clips]
        worst = [max(side, key=lambda c: c.error, default=Clipping()) for side in sides]
        shares, errors, peaks, sizes, bounds = zip(*worst, strict=True)
        # The second side meets a tensor that the first has made smaller.
        error = math.hypot(*np.multiply(errors, sizes)) / (max(sizes) or 1)
        return Clipping(
            sum(shares), error, max(peaks), max(sizes), min(filter(None, bounds), default=0)
        )

    def flushing(self, readings: Readings) -> Flushing:
        runs = [Flushing(*map(float, reading)) for reading in readings[self.flush]]
        return max(runs, key=lambda run: run.share + run.error, default=Flushing())


def find_casts(call: Call) -> Iterator[NarrowCast]:
    for cast in call.casts:
        grid = ValueGrid.of(cast.codes.aval.dtype)
        if grid and cast.codes.path in call.graph.live and cast.codes.aval.size:
            yield (_in_kernel if cast.is_kernel else _gauged)(cast, grid)


def _gauged(cast: Cast, grid: ValueGrid) -> NarrowCast:
    read = functools.partial(_read_clipping, grid, cast.has_zero_point)
    clips = tuple(
        Gauge(step.path, functools.partial(read, step.primitive, step.inputs.index(earlier)))
        for step, earlier in itertools.pairwise(cast.steps)
        if step.primitive in CLIPS or step is cast.codes
    )
    flush = Gauge(cast.rounding.path, functools.partial(_read_flushing, grid))
    return NarrowCast(cast.codes.path, grid, clips, flush, cast.scaled.path)


def _in_kernel(cast: Cast, grid: ValueGrid) -> NarrowCast:
    path, eqn = cast.codes.path, cast.codes.eqn
    assert eqn

    def gauge(read: Callable[[Arrays, Arrays], jax.Array]) -> Gauge:
        def read_scaled(inputs: Arrays, outputs: Arrays) -> jax.Array:
            scaled = te_gemms.scaled(eqn, inputs, outputs)
            return read([scaled], [outputs[0].reshape(scaled.shape)])

        return Gauge(path, read_scaled)

    clip = gauge(functools.partial(_read_clipping, grid, False, "", 0))
    flush = gauge(functools.partial(_read_flushing, grid))
    return NarrowCast(path, grid, (clip,), flush, path)


def _finite(array: jax.Array) -> jax.Array:
    return finite(jnp.asarray(array, jnp.float32))


def _read_clipping(
    grid: ValueGrid, has_zero_point: bool, name: str, operand: int, inputs: Arrays, outputs: Arrays
) -> jax.Array:
    array = _finite(inputs[operand])
    if name in CLIPS:
        kept = _finite(outputs[0])
    else:  # An integer cast drops the fraction first.
        kept = jnp.clip(array, grid.lowest - grid.is_integer, grid.largest + grid.is_integer)
    # A bound near zero is the model's own, as a ReLU's is.
    least = 0 if has_zero_point else 7 if grid.is_integer else grid.largest / 2
    cut = jnp.where(abs(kept) >= min(least, grid.largest / 2), abs(array - kept), 0)
    tensor = array - array.mean() if has_zero_point else array
    upper = {"min": 1 - operand, "clamp": 2}.get(name)
    bound = 0 if upper is None else _finite(inputs[upper]).max()
    amax = jnp.where(cut > 0, abs(array), 0).max()
    error = relative_error(cut, tensor, _TINY)
    return jnp.stack([(cut > 0).mean(), error, amax, rms(tensor), bound])


def _read_flushing(grid: ValueGrid, inputs: Arrays, outputs: Arrays) -> jax.Array:
    array, kept = _finite(inputs[0]), _finite(outputs[0])
    size, nonzero = abs(array), jnp.maximum((array != 0).sum(dtype=jnp.float32), 1)
    is_coarse = (size > 0) & (size < grid.coarse)
    flushed, coarse = (mask.sum(dtype=jnp.float32) for mask in (is_coarse & (kept == 0), is_coarse))
    error = relative_error(jnp.where(is_coarse, array - kept, 0), array)
    loud = _loud_rows(array)[..., 0]
    rows = jnp.arange(loud.size).reshape(loud.shape)
    first, last = jnp.where(loud, rows, loud.size).min(), jnp.where(loud, rows, 0).max()
    shares = flushed / nonzero, error, coarse / nonzero
    return jnp.stack([*shares, size.max(), loud.sum(), first, last])


def _loud_rows(array: jax.Array) -> jax.Array:
    size = abs(jnp.atleast_1d(array))
    return size.max(-1, keepdims=True) > limits.LOUD * size.max()


def without_loud_rows(array: jax.Array) -> jax.Array:
    return jnp.where(_loud_rows(array), 0, array)


def may_be_padded(cast: NarrowCast, readings: Readings) -> bool:
    """Whether some rows set a scale, taken from the tensor itself, that is too coarse."""
    graph, seen = readings.call.graph, cast.flushing(readings)
    rows = math.prod(graph.nodes[cast.flush.path].in_avals[0].shape[:-1])
    if seen.coarse_share < limits.COARSE or not 0 < seen.loud_rows < limits.LOUD_ROWS * rows:
        return False
    before = graph.upstream([cast.path], graph.other_than(MATMULS))
    return not before.isdisjoint(graph.named({"reduce_max"}))
