"""What `check_range` measured, how measurements merge, and what follows from them."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping

import jax.numpy as jnp
import numpy as np

from fp8debug.debug.float16.limits import LOST, SHOWN
from fp8debug.debug.float16.roles import Tag
from fp8debug.display import Displayed, Parts, Table
from fp8debug.messages import plural, printable
from fp8debug.program.stepping import Operation


@dataclasses.dataclass(frozen=True)
class OpRange(Operation):
    """The results of one operation. A `primitive` of `argument` or `constant` is its operand."""

    amax: float  # the largest finite magnitude
    size: int
    overflows: int  # elements too large to round to the dtype's largest
    flushed: int  # nonzero elements that would round to zero
    excuse: str | None  # why its range does not matter, provided that it stays in float32
    is_gradient: bool  # so a loss scale multiplies it
    key: tuple[Tag, tuple[int, ...], int] = dataclasses.field(repr=False)  # loop indices, operand
    # Of a gradient: (e, how many elements have a magnitude in [2**e, 2**(e+1))).
    binades: tuple[tuple[int, int], ...] = dataclasses.field(repr=False)
    argument: str | None = None  # the path of an `argument`, such as `args[0]['w']`

    @property
    def place(self) -> str:
        named = f"argument {self.argument}" if self.argument else self.primitive
        return printable(named) + super().place.removeprefix(self.primitive)

    def __repr__(self) -> str:
        counts = f"of {self.size} elements, {self.overflows} overflow and {self.flushed} flush"
        excuse = f" (excused: {self.excuse})" if self.excuse else ""
        return f"{self.place}: up to {self.amax:.6g}; {counts}{excuse}"


@dataclasses.dataclass(frozen=True)
class LayerRange:
    """The values that matter in one layer, and how many of them would round to zero."""

    amax: float
    headroom: float  # the dtype's largest over `amax`: under 1 it overflows
    flushed: int
    size: int


@dataclasses.dataclass(frozen=True, repr=False)
class RangeReport(Displayed):
    """What `check_range` measured. It prints the verdict, and the layers with least headroom.

    A value "matters" unless it is harmless while it stays in float32, as a norm's sum of squares
    is. Those others are `excused`.

    Attributes:
        dtype: The dtype that the values were held against.
        ops: A row for each operation, with its `primitive`, `layer`, `direction`, `iteration`,
            `source`, `amax`, `size`, `overflows`, `flushed` and `excuse`.
        nonfinite: The outputs that hold a NaN or an Inf in the function's own precision.
        census: How many operations of each primitive and direction there are. `merge` and
            `autocast` recognize the function by it.
        batches: How many calls were merged into the report.
    """

    dtype: np.dtype
    ops: tuple[OpRange, ...]
    nonfinite: tuple[str, ...]
    census: tuple[tuple[tuple[str, str], int], ...]
    batches: int = 1

    @property
    def limit(self) -> float:
        """The dtype's largest finite value."""
        return float(jnp.finfo(self.dtype).max)

    @property
    def _mattering(self) -> list[OpRange]:
        return [op for op in self.ops if not op.excuse]

    @property
    def first(self) -> OpRange | None:
        """The first operation with a value that matters beyond the range; None when all fit."""
        return next((op for op in self._mattering if op.overflows), None)

    @property
    def peak(self) -> OpRange | None:
        """The first operation with the largest value that matters."""
        return max(self._mattering, key=lambda op: op.amax, default=None)

    @property
    def excused(self) -> tuple[OpRange, ...]:
        """Operations beyond the range that are harmless as long as they stay in float32."""
        return tuple(op for op in self.ops if op.excuse and op.overflows)

    @property
    def flushes(self) -> tuple[OpRange, ...]:
        """Operations with values that would flush to zero, those with the most first."""
        found = (op for op in self._mattering if op.flushed)
        return tuple(sorted(found, key=lambda op: -op.flushed))

    @property
    def layers(self) -> Mapping[str | None, LayerRange]:
        """Each layer's `amax`, `headroom`, `flushed` and `size`, in the order of running.

        The key None stands for what comes before any layer.
        """
        groups = collections.defaultdict(list)
        for op in self._mattering:
            groups[op.layer].append(op)
        return {layer: self._layer(ops) for layer, ops in groups.items()}

    def _layer(self, ops: list[OpRange]) -> LayerRange:
        amax = max(op.amax for op in ops)
        counts = sum(op.flushed for op in ops), sum(op.size for op in ops)
        return LayerRange(amax, self.limit / amax if amax else math.inf, *counts)

    @functools.cached_property
    def loss_scales(self) -> tuple[float, float] | None:
        """The least and the greatest safe power of two to multiply the loss by.

        Above the greatest a gradient overflows; below the least, underflow costs one of them over
        1% of its summed magnitude. If the least is the greater, no scale does both. None when the
        function has no backward pass, or its gradients are all zero.
        """
        gradients = [op for op in self._mattering if op.is_gradient and op.amax]
        if not gradients:
            return None
        amax = max(op.amax for op in gradients)
        high = 2.0 ** math.floor(math.log2(self.limit / amax))
        lows = (_least_scale(op.binades, self.dtype) for op in gradients if op.binades)
        return max(lows, default=high), high

    def merge(self, *others: "RangeReport") -> "RangeReport":
        """Joins the reports of several batches.

        Args:
            *others: Reports of the same function and dtype. The batches' sizes may differ.

        Returns:
            The report that one call on all of the batches would have given.
        """
        return functools.reduce(_merge, others, self)

    @property
    def verdict(self) -> str:
        """One sentence: whether the values fit, and where the first does not."""
        if first := self.first:
            return (
                f"{self.dtype} overflows, first at {first.place}: {first.overflows} of "
                f"{first.size} elements are beyond {self.limit:.6g}, up to {first.amax:.6g}."
            )
        if self.nonfinite:
            return printable(
                f"{self.nonfinite[0]} is not finite in the function's own precision, so the ranges "
                "leave values out. fd.find_nonfinite says why."
            )
        return f"Every value that matters fits {self.dtype}."

    def _parts(self) -> Parts:
        yield self.verdict
        if peak := self.peak:
            yield f"Peak: {peak.amax:.6g} at {peak.place}"
        if excused := self.excused:
            count = f"{len(excused)} {plural('operation', len(excused))}"
            yield (
                f"Harmless only while in float32: {count} beyond the range, "
                f"first {excused[0].place} ({excused[0].excuse})"
            )
        for op in self.flushes[:1]:
            yield f"Most flushed to zero: {op.flushed} of {op.size} elements at {op.place}"
        if scales := self.loss_scales:
            low, high = (f"2^{math.log2(scale):.0f}" for scale in scales)
            yield (
                f"Safe loss scales: {low} to {high}"
                if scales[0] <= scales[1]
                else f"No loss scale is safe: underflow needs {low}, and overflow allows {high}"
            )
        layers = sorted(self.layers.items(), key=lambda item: item[1].headroom)
        rows = [
            (name or "(before any layer)", at.amax, at.headroom, 100 * at.flushed / max(at.size, 1))
            for name, at in layers[:SHOWN]
        ]
        yield Table(("layer", "amax", "headroom", "flushed%"), rows)
        if len(layers) > SHOWN:
            yield f"... and {len(layers) - SHOWN} layers with more headroom; see .layers"


def _least_scale(binades: Iterable[tuple[int, int]], dtype: np.dtype) -> float:
    (exponents, counts), info = np.array(list(binades), float).T, jnp.finfo(dtype)
    step, normal = float(info.smallest_subnormal), float(info.smallest_normal)
    shifts = np.arange(-320.0, 320.0)
    sizes = 1.5 * 2.0 ** (np.clip(exponents, -600, 600) + shifts[:, None])
    # Among the subnormals, rounding costs a quarter of a step on average.
    errors = np.where(sizes < step / 2, sizes, step / 4 * (sizes < normal))
    too_small = shifts[errors @ counts > LOST * (sizes @ counts)]
    return float(2.0 ** (too_small.max(initial=shifts[0]) + 1))


def _merge(left: RangeReport, right: RangeReport) -> RangeReport:
    if left.dtype != right.dtype:
        raise ValueError(f"Cannot merge a report for {left.dtype} with one for {right.dtype}.")
    if left.census != right.census:
        raise ValueError("Cannot merge reports of different functions: their operations differ.")
    merged = {op.key: op for op in left.ops}
    for op in right.ops:
        if known := merged.get(op.key):
            binades = collections.Counter(dict(known.binades))
            binades.update(dict(op.binades))
            op = dataclasses.replace(
                known,
                amax=max(known.amax, op.amax),
                size=known.size + op.size,
                overflows=known.overflows + op.overflows,
                flushed=known.flushed + op.flushed,
                binades=tuple(sorted(binades.items())),
            )
        merged[op.key] = op
    ops = tuple(sorted(merged.values(), key=lambda op: op.number))
    nonfinite = tuple(dict.fromkeys(left.nonfinite + right.nonfinite))
    return RangeReport(left.dtype, ops, nonfinite, left.census, left.batches + right.batches)
