"""Runs a tile body on a whole tensor, as reshapes and reductions that XLA partitions by itself.

There is no loop and no slice, so a shard never leaves its device and a size may be symbolic. Axes
are merged only where a block lies across them, since the compiler gathers an inner one to merge it.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.basis import Basis
from pallas_kernels.summary import Summarize
from pallas_kernels.tile import (
    ELEMENT,
    Block,
    Body,
    Fold,
    Reduction,
    Stack,
    Tile,
    covering,
    is_symbolic,
    round_up,
)

LARGEST_COUNT = 2**31 - 1


@dataclasses.dataclass
class PlainTile(Tile):
    """A value is `[..., rows, columns]`, and every leading axis counts matrices."""

    size: Sequence[int]
    shape: Sequence[int]  # without the padding
    unit: Block  # which every block divides
    counter: type = jnp.int32

    def __post_init__(self) -> None:
        self.whole = self.own = 2 * self.unit[0], 2 * self.unit[1]  # only a name for all of it

    def _split(self, small: Block, large: Block) -> tuple[list[int], list[int]]:
        """The shape of the small blocks in the large ones, and its axes within a large one."""
        shape, within = list(self.size[:-2]), []
        for extent, part, side in zip(self.size[-2:], small, large, strict=True):
            shape.append(extent // side)
            if side > part:  # A TPU would pad an axis of one.
                within.append(len(shape))
                shape.append(side // part)
        return shape, within

    def _shape(self, block: Block) -> list[int]:
        return [] if block == self.whole else self._split(block, block)[0]

    def fold(self, how: Reduction, values: jax.Array, start: Block, end: Block) -> jax.Array:
        values = values.astype(self.counter) if values.dtype == bool else values
        total = functools.partial(jnp.sum, dtype=values.dtype)
        reduce = {"max": jnp.max, "min": jnp.min, "sum": total}[how]
        if end == self.whole:
            return reduce(values)
        shape, within = self._split(start, end)
        return reduce(values.reshape(shape), axis=within)

    def fold_together(
        self, folds: Sequence[Fold], start: Block, end: Block, grain: Block | None = None
    ) -> list[jax.Array]:
        # One by one: the compiler gathers the parts of a variadic reduction.
        return [self.fold(how, values, start, end) for how, values in folds]

    def spread(self, values: jax.Array, start: Block, end: Block = ELEMENT) -> jax.Array:
        if start == self.whole:
            return jnp.broadcast_to(values, self._shape(end))
        shape, within = self._split(end, start)
        held = [axis for axis in range(len(shape)) if axis not in within]
        return lax.broadcast_in_dim(values, shape, held).reshape(self._shape(end))

    def _index(self, axis: int) -> jax.Array:
        return lax.broadcasted_iota(jnp.int32, self.size, axis)

    def position(self) -> tuple[jax.Array, jax.Array]:
        row = self._index(0)
        for axis in range(1, len(self.size) - 1):
            row = row * self.shape[axis] + self._index(axis)
        return row, self._index(len(self.size) - 1)

    def inside(self) -> jax.Array | None:
        ragged = [axis for axis, size in enumerate(self.size) if size != self.shape[axis]]
        tests = [self._index(axis) < self.shape[axis] for axis in ragged]
        return functools.reduce(jnp.logical_and, tests) if tests else None

    def count(self, block: Block) -> jax.Array:
        return math.prod(jnp.asarray(extent, jnp.float32) for extent in self.shape)  # pyright: ignore


def _merged(group: range, shape: Sequence[int], side: int) -> list[int]:
    """As few of a group's innermost axes as hold whole blocks."""
    inner = (group[-count:] for count in range(1, len(group)))
    return list(next((a for a in inner if math.prod(shape[i] for i in a) % side == 0), group))


def _resized(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    ends = [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)]
    return x if x.shape == tuple(shape) else lax.pad(x, np.zeros((), x.dtype), ends)


def run(body: Body, stack: Stack, scalars: Any, basis: Basis) -> jax.Array:
    """The body's one output in the tensor's own shape, or else its pooled totals."""
    x, unit = stack.array, covering([*body.blocks, basis.block])
    rows, columns = (_merged(g, x.shape, s) for g, s in zip(stack.groups[1:], unit, strict=True))
    outer = [axis for axis in range(x.ndim) if axis not in rows + columns]
    # The barrier stops XLA from undoing the cast that made a 16-bit input.
    x = (lax.optimization_barrier(x) if x.dtype.itemsize == 2 else x).transpose(
        order := outer + rows + columns
    )
    sides = (math.prod(stack.array.shape[axis] for axis in axes) for axes in (rows, columns))
    matrices = x.reshape(*x.shape[: len(outer)], *sides)
    seen = basis.enter(matrices)
    size = *seen.shape[:-2], *map(round_up, seen.shape[-2:], unit)
    inputs = [_resized(seen, size)]

    def visit(counter: type) -> tuple[Sequence[jax.Array], Sequence[jax.Array]]:
        tile = PlainTile(size, seen.shape, unit, counter)
        outputs, state = body.step(tile, inputs, scalars, body.start(tile, lambda: inputs))
        return outputs, body.finish(tile, state)

    outputs, totals = visit(jnp.int32)
    if not isinstance(body, Summarize):
        result = _resized(basis.leave(outputs[0].astype(body.outputs[0][1])), matrices.shape)
        return result.reshape(x.shape).transpose(np.argsort(order).tolist())
    may_wrap = is_symbolic(size) or math.prod(size) > LARGEST_COUNT
    return body.packed(totals, visit(jnp.float32)[1] if may_wrap else None)
