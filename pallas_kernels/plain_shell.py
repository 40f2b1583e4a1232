"""Runs a tile body on a whole tensor, as reshapes and reductions that XLA partitions by itself.

There is no loop and no slice, so a shard never leaves its device and a size may be symbolic. Axes
are merged only where a block lies across them, since the compiler gathers an inner one to merge it.
"""

import collections
import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import quotient
from pallas_kernels.basis import Basis
from pallas_kernels.body import Body, Given, Step
from pallas_kernels.limits import LARGEST_COUNT
from pallas_kernels.summary import Summarize
from pallas_kernels.tile import (
    ELEMENT,
    REDUCE,
    Block,
    Fold,
    Stack,
    covering,
    is_symbolic,
    resized,
    round_up,
)
from pallas_kernels.xla_tile import XlaTile

PART = 32  # the longest side of what is added up in one run, which keeps a sum accurate
SMALLEST_PART = 16  # elements, for each of which the totals are written out


@dataclasses.dataclass
class PlainTile(XlaTile):
    """A value is `[..., rows, columns]`, and every leading axis counts matrices."""

    unit: Block  # which every block divides
    counter: type

    def __post_init__(self) -> None:
        self.whole = 2 * self.unit[0], 2 * self.unit[1]  # only a name for all of it
        # Within a block, which no shard cuts, nothing waits for another device.
        part = math.gcd(self.unit[0], PART), math.gcd(self.unit[1], PART)
        self.own = part if math.prod(part) >= SMALLEST_PART else self.whole
        self.stacked = self.size

    def fold_together(
        self, folds: Sequence[Fold], start: Block, end: Block, grain: Block | None = None
    ) -> list[jax.Array]:
        folds = [(how, v.astype(self.counter) if v.dtype == bool else v) for how, v in folds]
        if start == end:
            return [values for _, values in folds]
        if end != self.whole:
            return super().fold_together(folds, start, end)
        # The compiler would gather the parts of a variadic reduction.
        if start == ELEMENT:
            return [REDUCE[how](values, range(values.ndim)) for how, values in folds]
        alike, found = collections.defaultdict(dict), {}
        for i, (how, values) in enumerate(folds):
            alike[how, values.dtype][i] = values
        for (how, _), group in alike.items():
            stack = jnp.stack(list(group.values()))
            found.update(zip(group, REDUCE[how](stack, range(1, stack.ndim)), strict=True))
        return [found[i] for i in range(len(folds))]

    def spread(self, values: jax.Array, start: Block, end: Block = ELEMENT) -> jax.Array:
        if start == self.whole:
            return jnp.broadcast_to(values, self.shape_of(end))
        return super().spread(values, start, end)

    def count(self, block: Block) -> jax.Array | np.float32:
        if block != self.whole:
            return super().count(block)
        first, *others = (jnp.asarray(extent, jnp.float32) for extent in self.shape)
        return math.prod(others, start=first)


def _merged(group: range, shape: Sequence[int], side: int) -> list[int]:
    """As few of a group's innermost axes as hold whole blocks."""
    inner = (group[-count:] for count in range(1, len(group)))
    return list(next((a for a in inner if math.prod(shape[i] for i in a) % side == 0), group))


def run(body: Body, stack: Stack, given: Sequence[Given], basis: Basis) -> jax.Array:
    """The body's one output in the tensor's own shape, or else its pooled totals."""
    x, unit = stack.array, covering([*body.blocks, basis.block])
    rows, columns = (_merged(g, x.shape, s) for g, s in zip(stack.groups[1:], unit, strict=True))
    outer = [axis for axis in range(x.ndim) if axis not in rows + columns]
    order = outer + rows + columns
    # The barrier stops XLA from undoing the cast that made a 16-bit input.
    x = (lax.optimization_barrier(x) if x.dtype.itemsize == 2 else x).transpose(order)
    sides = (math.prod(stack.array.shape[axis] for axis in axes) for axes in (rows, columns))
    matrices = x.reshape(*x.shape[: len(outer)], *sides)
    seen = basis.enter(matrices)
    size = *seen.shape[:-2], *map(round_up, seen.shape[-2:], unit)
    inputs, given = [resized(seen, size)], body.prepared(given, quotient.of)

    def visit(counter: type) -> Step:
        tile = PlainTile(size, [0] * len(size), seen.shape, unit, counter)
        return body.visit(tile, inputs, given)

    outputs, totals = visit(jnp.int32)
    if not isinstance(body, Summarize):
        result = resized(basis.leave(outputs[0].astype(body.outputs[0][1])), matrices.shape)
        return result.reshape(x.shape).transpose(np.argsort(order).tolist())
    may_wrap = is_symbolic(size) or math.prod(size) > LARGEST_COUNT
    return body.packed(totals, visit(jnp.float32)[1] if may_wrap else None)
