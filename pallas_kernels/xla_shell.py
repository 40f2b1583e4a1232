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

from pallas_kernels.tile import (
    ELEMENT,
    Block,
    Body,
    Reduction,
    Shape,
    Tile,
    blocked,
    covering,
    round_up,
)

CPU_TILE = 2**17
ACCELERATOR_TILE = 2**30
_REDUCE = {"max": lax.reduce_max, "min": lax.reduce_min, "sum": lax.reduce_sum}


@dataclasses.dataclass
class XlaTile(Tile):
    """The tile's matrices are stacked along its rows, so a value is a plain 2-D array."""

    size: Shape
    corner: Sequence[Any]
    shape: Shape

    def __post_init__(self) -> None:
        self.whole = self.own = (self.size[0] * self.size[1], self.size[2])

    def _count(self, block: Block) -> tuple[int, int]:
        return self.whole[0] // block[0], self.whole[1] // block[1]

    def _shaped(self, values: jax.Array, block: Block) -> jax.Array:
        return values.reshape(() if block == self.whole else self._count(block))

    def fold(self, how: Reduction, values: jax.Array, start: Block, end: Block) -> jax.Array:
        rows, columns = self._count(end)
        grouped = values.reshape(rows, end[0] // start[0], columns, end[1] // start[1])
        return self._shaped(_REDUCE[how](grouped, (1, 3)), end)

    def spread(self, values: jax.Array, start: Block, end: Block = ELEMENT) -> jax.Array:
        rows, columns = self._count(start)
        shape = rows, start[0] // end[0], columns, start[1] // end[1]
        return self._shaped(lax.broadcast_in_dim(values.reshape(rows, columns), shape, (0, 2)), end)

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
    body: Body, shape: Shape, arrays: Sequence[jax.Array], scalars: Any, elements: int
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Returns the body's outputs, and each of its totals for every tile."""
    # The barrier stops XLA from undoing the cast that made a 16-bit input.
    arrays = lax.optimization_barrier(list(arrays))
    size = _tile_size(shape, covering(body.blocks), elements)
    grid = [round_up(extent, s) // s for extent, s in zip(shape, size, strict=True)]

    def visit(outputs: list[jax.Array], index: Any) -> tuple[list[jax.Array], Any]:
        strides = grid[1] * grid[2], grid[2], 1
        place = [
            lax.rem(lax.div(index, jnp.int32(stride)), jnp.int32(n)) if n > 1 else jnp.int32(0)
            for stride, n in zip(strides, grid, strict=True)
        ]
        corner = lambda block: [p * s for p, s in zip(place, blocked(size, block), strict=True)]
        tile = XlaTile(size, corner(ELEMENT), shape)
        inputs = [
            tile._shaped(_window(x, corner(block), blocked(size, block)), block)
            for x, block in zip(arrays, body.inputs, strict=True)
        ]
        parts, state = body.step(tile, inputs, scalars, body.start(tile, inputs))
        outputs = [
            lax.dynamic_update_slice(
                output, part.astype(dtype).reshape(blocked(size, block)), corner(block)
            )
            for output, part, (block, dtype) in zip(outputs, parts, body.outputs, strict=True)
        ]
        return outputs, list(body.finish(tile, state))

    padded = (grid[0] * size[0], grid[1] * size[1], grid[2] * size[2])
    outputs = [lax.empty(blocked(padded, block), dtype) for block, dtype in body.outputs]
    if math.prod(grid) == 1:
        outputs, totals = visit(outputs, jnp.int32(0))
        totals = [total[None] for total in totals]
    else:
        outputs, totals = lax.scan(visit, outputs, jnp.arange(math.prod(grid), dtype=jnp.int32))
    cut = lambda output, block: lax.slice(output, (0, 0, 0), blocked(shape, block))
    return [cut(o, block) for o, (block, _) in zip(outputs, body.outputs, strict=True)], totals
