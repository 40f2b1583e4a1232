"""Runs a tile body as plain XLA operations, on any backend.

On a CPU the tiles fit the cache and a loop visits them, so no temporary is as large as the
input. An accelerator fuses the body, so there a tile is as large as an int32 count allows.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.floats import bits
from pallas_kernels.tile import (
    COMBINE,
    ELEMENT,
    Block,
    Body,
    Fold,
    Reduction,
    Shape,
    Tile,
    blocked,
    covering,
    identity,
    round_up,
)

CPU_TILE = 2**18
ACCELERATOR_TILE = 2**30


def _reduce(
    hows: list[Reduction], arrays: list[jax.Array], shape: Shape, axes: tuple[int, ...]
) -> list[jax.Array]:
    """One variadic reduction, which XLA:CPU fuses with its inputs into a single vectorized loop.

    It would write out the input of a lone reduction of more than 32 numbers, so that gets a twin.
    """
    length = math.prod(shape[axis] for axis in axes)
    if length == 1:
        return arrays
    if len(arrays) == 1 and length > 32:
        return [jnp.minimum(*_reduce(hows * 2, arrays * 2, shape, axes))]
    kept = [axis for axis, size in enumerate(shape) if size > 1]
    arrays = [array.reshape([shape[axis] for axis in kept]) for array in arrays]
    axes = tuple(i for i, axis in enumerate(kept) if axis in axes)
    starts = [identity(how, array.dtype) for how, array in zip(hows, arrays, strict=True)]
    combine = lambda a, b: [COMBINE[how](p, q) for how, p, q in zip(hows, a, b, strict=True)]
    return lax.reduce(arrays, starts, combine, axes)


@dataclasses.dataclass
class XlaTile(Tile):
    """The tile's matrices are stacked along its rows, so a value is a plain 2-D array."""

    size: Shape
    corner: Sequence[Any]
    shape: Shape
    on_cpu: bool

    def __post_init__(self) -> None:
        self.whole = self.own = (self.size[0] * self.size[1], self.size[2])

    def _count(self, block: Block) -> tuple[int, int]:
        return self.whole[0] // block[0], self.whole[1] // block[1]

    def _shaped(self, values: jax.Array, block: Block) -> jax.Array:
        return values.reshape(() if block == self.whole else self._count(block))

    def fold(self, how: Reduction, values: jax.Array, start: Block, end: Block) -> jax.Array:
        return self.fold_together([(how, values)], start, end)[0]

    def fold_together(
        self, folds: Sequence[Fold], start: Block, end: Block, grain: Block | None = None
    ) -> list[jax.Array]:
        hows: list[Reduction] = [how for how, _ in folds]
        arrays = [v.astype(jnp.int32) if v.dtype == bool else v for _, v in folds]
        if start == end:
            return arrays
        rows, columns = self._count(end)
        height, width = end[0] // start[0], end[1] // start[1]
        # The innermost loop stays within one block, where its scale is constant.
        inner = grain[1] if grain and grain[1] > 1 and start == ELEMENT else width
        lines, sums = rows * height * columns, sum(a.dtype == jnp.float32 for a in arrays)
        if inner == width and width % 64 == 0 and (sums > 1 or sums == len(arrays)):
            # LLVM vectorizes along a reduction only with one float sum, but across 8 with any.
            for _ in range(2):
                inner = width = width // 8
                arrays = _reduce(hows, arrays, (lines, 8, width), (1,))
        arrays = _reduce(hows, arrays, (lines, width // inner, inner), (1, 2))
        arrays = _reduce(hows, arrays, (rows, height, columns), (1,))
        return [self._shaped(array, end) for array in arrays]

    def spread(self, values: jax.Array, start: Block, end: Block = ELEMENT) -> jax.Array:
        rows, columns = self._count(start)
        shape = rows, start[0] // end[0], columns, start[1] // end[1]
        return self._shaped(lax.broadcast_in_dim(values.reshape(rows, columns), shape, (0, 2)), end)

    def reciprocal(self, x: jax.Array) -> jax.Array:
        return 1 / x if self.on_cpu else super().reciprocal(x)  # A CPU divides exactly.

    def _indices(self) -> list[jax.Array]:
        iota = lambda axis: lax.broadcasted_iota(jnp.int32, self.size, axis)
        return [self._shaped(iota(axis) + at, ELEMENT) for axis, at in enumerate(self.corner)]

    def position(self) -> tuple[jax.Array, jax.Array]:
        matrix, row, column = self._indices()
        return matrix * self.shape[1] + row, column

    def inside(self) -> jax.Array | None:
        tests = [
            index < extent
            for index, extent, size in zip(self._indices(), self.shape, self.size, strict=True)
            if extent % size
        ]
        return math.prod(tests[1:], start=tests[0]) if tests else None


def _tile_size(shape: Shape, block: Block, elements: int) -> Shape:
    """Whole rows where they fit, and a size that divides the array where a good one does."""
    size, units = [1, *block], (1, *block)
    for axis in (2, 1, 0):
        needed = round_up(shape[axis], units[axis]) // units[axis]
        most = min(max(elements // math.prod(size), 1), needed)
        dividing = (n for n in range(most, most // 2, -1) if needed % n == 0)
        size[axis] = units[axis] * next(dividing, most)
    return size[0], size[1], size[2]


def _window(x: jax.Array, corner: Sequence[Any], size: Shape) -> jax.Array:
    """A slice that may run past the edges, where it holds zeros."""
    held = [min(s, extent) for s, extent in zip(size, x.shape, strict=True)]
    start = [jnp.minimum(c, n - h) for c, n, h in zip(corner, x.shape, held, strict=True)]
    part = lax.dynamic_slice(x, start, held)
    if not any(extent % s for extent, s in zip(x.shape, size, strict=True)):
        return part
    padded = jnp.pad(part, [(0, -extent % s) for extent, s in zip(x.shape, size, strict=True)])
    return lax.dynamic_slice(padded, [c - s for c, s in zip(corner, start, strict=True)], size)


def run(
    body: Body, shape: Shape, arrays: Sequence[jax.Array], scalars: Any, on_cpu: bool
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Returns the body's outputs, and each of its totals for every tile."""
    # The barrier stops XLA from undoing the cast that made a 16-bit input.
    arrays = lax.optimization_barrier(list(arrays))
    size = _tile_size(shape, covering(body.blocks), CPU_TILE if on_cpu else ACCELERATOR_TILE)
    grid = [round_up(extent, s) // s for extent, s in zip(shape, size, strict=True)]

    def visit(outputs: list[jax.Array], index: Any) -> tuple[list[jax.Array], Any]:
        strides = grid[1] * grid[2], grid[2], 1
        place = [
            lax.rem(lax.div(index, jnp.int32(stride)), jnp.int32(n)) if n > 1 else jnp.int32(0)
            for stride, n in zip(strides, grid, strict=True)
        ]
        corner = lambda block: [p * s for p, s in zip(place, blocked(size, block), strict=True)]
        tile = XlaTile(size, corner(ELEMENT), shape, on_cpu)
        inputs = [
            tile._shaped(_window(x, corner(block), blocked(size, block)), block)
            for x, block in zip(arrays, body.inputs, strict=True)
        ]
        parts, state = body.step(tile, inputs, scalars, body.start(tile, lambda: inputs))
        outputs = [
            lax.dynamic_update_slice(
                output, part.astype(dtype).reshape(blocked(size, block)), corner(block)
            )
            for output, part, (block, dtype) in zip(outputs, parts, body.outputs, strict=True)
        ]
        totals = [bits(total) for total in body.finish(tile, state)]
        return outputs, jnp.stack(totals) if totals else jnp.zeros(0, jnp.int32)

    padded = (grid[0] * size[0], grid[1] * size[1], grid[2] * size[2])
    outputs = [jnp.zeros(blocked(padded, block), dtype) for block, dtype in body.outputs]
    if math.prod(grid) == 1:
        outputs, totals = visit(outputs, jnp.int32(0))
        totals = totals[None]
    else:
        outputs, totals = lax.scan(visit, outputs, jnp.arange(math.prod(grid), dtype=jnp.int32))
    totals = [totals[:, i].view(dtype) for i, dtype in enumerate(body.totals)]
    cut = lambda output, block: lax.slice(output, (0, 0, 0), blocked(shape, block))
    return [cut(o, block) for o, (block, _) in zip(outputs, body.outputs, strict=True)], totals
