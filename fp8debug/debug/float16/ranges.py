"""`check_range`: would each value of a call, forward and backward, fit a narrower dtype?"""

import collections
import dataclasses
import warnings
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fp8debug.compat import Arrays
from fp8debug.debug import arrays
from fp8debug.debug.calls import checked
from fp8debug.debug.float16 import roles
from fp8debug.debug.float16.range_report import OpRange, RangeReport
from fp8debug.messages import RangeWarning
from fp8debug.numerics import measures
from fp8debug.numerics.arguments import float_dtype
from fp8debug.numerics.measures import Array, RangeCounts, finite, range_counts
from fp8debug.program.call import Call, Function
from fp8debug.program.ir.dtypes import is_float
from fp8debug.program.ir.graph import ARGUMENT
from fp8debug.program.ir.primitives import MATMULS, Nature, named
from fp8debug.program.matmuls.parameters import Argnums
from fp8debug.program.processes import on_host
from fp8debug.program.rewrite import Rule
from fp8debug.program.stepping import HostStep, Replay

_LEAST = -1074  # the exponent of the smallest float64
_ARITHMETIC = named(Nature.ADD, Nature.SCALE)
_CHOSEN = "the function chose float32 for it"


def check_range(
    fn: Function,
    *args: object,
    dtype: DTypeLike = jnp.float16,
    params_argnum: Argnums | None = 0,
    params: object = None,
) -> RangeReport:
    """Runs a function in its own precision, and holds every value against a dtype's range.

    An argument or a closed-over array that is out of range shows as the primitive `argument` or
    `constant`, where it is used. A scalar constant shows if it would become Inf or zero. Underflow
    is reported without a warning.

    These values are excused, since they are harmless while they are computed in float32:

    - Squares and sums that lead only to a square root or to a batch norm's running average, and the
      sum inside a mean. Not the squares of a mean squared error, or a plain sum.
    - What leads only into `tanh`, a sigmoid or `erf`, as inside gelu. Not a matmul's result.
    - Large negative values that lead only into `exp`, as a mask's do.
    - Float32 values in a function whose matmuls all have 16-bit operands already.

    Args:
        fn: The function. Pass `jax.grad` of a loss to see the backward pass and the safe loss
            scales.
        *args: Its arguments.
        dtype: Any float dtype.
        params_argnum: Which arguments hold the weights, after which layers are named, as in
            `fd.sites`.
        params: The weights themselves, if the function closes over them.

    Returns:
        A `RangeReport`, which `autocast` takes as `keep=`.

    Warns:
        RangeWarning: If a value that matters does not fit, or an output is not finite as it is.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> found = fd.check_range(lambda x: 100 * x, jnp.array([1.0, 500.0]))
        >>> found.first, found.peak.primitive, found.peak.amax
        (None, 'mul', 50000.0)
    """
    dtype = float_dtype(dtype)
    call = checked(Call.of(fn, args), params_argnum, params, "check_range")
    ranges = _Ranges(call, dtype)
    nonfinite = arrays.not_finite(call.outputs, Replay(call, ranges).run())
    if not ranges.rows:
        raise ValueError("The function computes no float, so there is no range to check.")
    report = RangeReport(dtype, tuple(ranges.rows), nonfinite, census(ranges.tags.values()))
    if report.first or nonfinite:
        warnings.warn(report.verdict, RangeWarning, stacklevel=2)
    return report


def census(tags: Iterable[roles.Tag]) -> tuple[tuple[tuple[str, str], int], ...]:
    """Counts the operations whose number no change of batch alters."""
    kinds = (tag[:2] for tag in tags if tag[0] in {*MATMULS, "exp", "log", "tanh", "rsqrt", "scan"})
    return tuple(sorted(collections.Counter(kinds).items()))


class _Ranges(Rule[jax.Array, HostStep]):
    def __init__(self, call: Call, dtype: np.dtype) -> None:
        self.graph = graph = call.graph
        self.dtype, self.arguments = dtype, call.arguments
        self.flushes, self.overflows = measures.limits(dtype)
        self.roles, self.tags = roles.roles(graph), roles.tags(graph)
        self.stand_ins = roles.stand_ins(graph)
        # Some sums of gradients are zero but for rounding, so their underflow means nothing.
        self.summed = roles.summed(graph) & graph.transposed
        products = (graph.nodes[path] for path in graph.named(MATMULS))
        sizes = {aval.dtype.itemsize for node in products for aval in node.in_avals[:2]}
        self.is_mixed = bool(sizes) and max(sizes) <= 2
        self.rows: list[OpRange] = []

    def apply(self, step: HostStep, inputs: Arrays) -> Arrays:
        outputs = step.run(inputs)
        if step.path in self.graph.nodes and step.path not in self.graph.live:
            return outputs
        if step.path in self.stand_ins and _is_own_limit(outputs[0]):
            return outputs
        for i, (array, sources) in enumerate(zip(inputs, step.node.operands, strict=True)):
            if is_float(array) and sources and all(source[0] < 0 for source in sources):
                kind = "argument" if max(sources)[0] == ARGUMENT else "constant"
                self.measure(step, [array], array.dtype, kind, i)
            elif not sources and step.node.name in _ARITHMETIC and self.is_beyond(array):
                self.measure(step, [array], array.dtype, "constant", i)
        if floats := [array for array in outputs if is_float(array)]:
            own = floats[0].dtype
            is_finite = lambda each: all(map(arrays.all_finite, each))
            if own.itemsize < 4 and not is_finite(floats) and is_finite(inputs):
                # It has overflowed already. Learn how large it should have been.
                floats = [x for x in step.run(inputs, np.dtype(np.float32)) if is_float(x)]
            self.measure(step, floats, own, step.node.name, -1)
        return outputs

    def is_beyond(self, scalar: jax.Array) -> bool:
        """Whether a constant would become Inf or zero, which no result of this run shows."""
        size = abs(float(np.ravel(on_host(scalar))[0])) if is_float(scalar) and scalar.size else 0
        return size >= self.overflows or 0 < size <= self.flushes

    def measure(
        self, step: HostStep, tensors: Arrays, own: np.dtype, primitive: str, operand: int
    ) -> None:
        excuse = self.roles.get(step.path)
        numerators = step.node.operands[0] if (step.node.name, operand) == ("div", 1) else ()
        if primitive == "constant" and roles.STATISTIC in map(self.roles.get, numerators):
            excuse = roles.STATISTIC  # the count of a mean
        if self.is_mixed and own.itemsize > 2:
            excuse = _CHOSEN
        is_recomputed = step.node.is_under("rematted_computation")
        is_gradient = operand < 0 and step.node.is_transposed and not is_recomputed
        counts = RangeCounts.merged(range_counts(arrays.local(x), self.dtype) for x in tensors)
        amax, binades = counts.amax, collections.Counter[int]()
        for array in tensors if is_gradient and step.path not in self.summed else ():
            binades.update(_binades(finite(arrays.local(array)) if counts.nonfinite else array))
        # A mask may be as negative as it likes, but a score must not be too large.
        if excuse == roles.EXPONENT and counts.clipped:
            positive = max(float(finite(arrays.local(x)).max(initial=0)) for x in tensors)
            if positive >= self.overflows:
                excuse, amax = None, positive
        key = self.tags[step.path], step.iterations, operand
        measured = amax, counts.size, counts.clipped, counts.flushed, excuse, is_gradient
        row = OpRange(*step.fields(), *measured, key, tuple(sorted(binades.items())))
        # After a branch or in a loop, an operand may be any of several arguments.
        sources = list(step.node.operands[operand]) if primitive == "argument" else []
        argument = self.arguments[sources[0][1]] if len(sources) == 1 else None
        self.rows.append(dataclasses.replace(row, primitive=primitive, argument=argument))


def _is_own_limit(array: jax.Array) -> bool:
    """As in `nan_to_num`: in a narrower dtype, the code would ask for that one's limit."""
    if not is_float(array):
        return False
    return bool((abs(arrays.wide(array)) == float(jnp.finfo(array.dtype).max)).all())


def _binades(array: Array) -> dict[int, int]:
    counts = arrays.summary(_by_exponent, array)
    return {_LEAST + int(i) - 1: int(counts[i]) for i in np.flatnonzero(counts) if i}


def _by_exponent(array: Array) -> Array:
    """Zeros get the first bin: to pick the others out, a device's mask would go to the host."""
    xp, array = measures.namespace(array), measures.widened(array)
    bins = xp.where(array != 0, xp.frexp(array)[1] - _LEAST, 0).ravel()
    return np.bincount(bins) if xp is np else jnp.bincount(bins, length=-2 * _LEAST)
