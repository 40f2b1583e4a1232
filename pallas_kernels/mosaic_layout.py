"""Which of a CTA's 128 threads holds which elements of a tile.

Mosaic cannot reshape in registers. So a tile has an axis for each stretch between one block size
and the next: a fold over a block is then a reduction of whole axes, and any set of blocks shares
one load. Each axis belongs to warps, to lanes, to a thread's registers or to the vector within a
register.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.floats import choose
from pallas_kernels.tile import Block, Shape, covering, round_up

Owner = Literal["vector", "register", "lane", "warp"]  # from the cheapest to reduce
Size = int | jax.Array
Place = tuple[jax.Array, ...]  # the matrix, and how many tiles down and across
BLOCK_SIDES = (1, 8, 16, 32, 64, 128)
LANES, WARPS = 32, 4
COLUMN_ROWS = 8  # that one thread holds where blocks run down the columns


class LayoutAxis(NamedTuple):
    dimension: int  # 0 for rows, 1 for columns
    stride: int  # in elements of that dimension
    size: int
    owner: Owner


class Walk(NamedTuple):
    """How the CTAs cover a tensor. These are constants, or int32s that the kernel has read."""

    rows: Size
    columns: Size
    down: Size  # tiles in one matrix
    across: Size
    tiles: Size  # in all
    steps: Size  # tiles for each CTA

    def place(self, index: jax.Array, axes: Sequence[int]) -> Place:
        """Of the tile with this number. Only along these `axes` is there more than one."""
        place = [jnp.int32(0)] * 3
        for axis in axes[:0:-1]:
            count = jnp.int32(self.across if axis == 2 else self.down)
            index, place[axis] = lax.div(index, count), lax.rem(index, count)
        return tuple(index if axis == axes[0] else at for axis, at in enumerate(place))

    def after(self, place: Place, axes: Sequence[int]) -> Place:
        """The next tile's. To divide by a size that is no constant takes twenty instructions."""
        moved = [at if axis in axes else jnp.int32(0) for axis, at in enumerate(place)]
        moved[axes[-1]] += 1
        for outer, axis in reversed(list(itertools.pairwise(axes))):
            wraps = moved[axis] == (self.across if axis == 2 else self.down)
            moved[outer] = choose(wraps, moved[outer] + 1, moved[outer])
            moved[axis] = choose(wraps, 0, moved[axis])
        return tuple(moved)


@dataclasses.dataclass(frozen=True)
class Layout:
    axes: tuple[LayoutAxis, ...]  # in the order of memory
    whole: Block
    own: Block
    blocks: frozenset[Block]  # those that it was made for

    def axes_of(self, block: Block) -> list[LayoutAxis]:
        """The axes of a value that has one number for each block."""
        return [axis for axis in self.axes if axis.stride >= block[axis.dimension]]

    def shape_of(self, block: Block) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes_of(block))

    def held(self, block: Block) -> Block:
        """How many rows and columns of such a value one thread holds."""
        return max(self.own[0] // block[0], 1), max(self.own[1] // block[1], 1)

    def thread_axes(self) -> Iterator[tuple[LayoutAxis, int]]:
        """The axes that lie across threads, each with the threads from one step to the next."""
        spacing = 1
        for owner in ("lane", "warp"):
            for axis in (axis for axis in reversed(self.axes) if axis.owner == owner):
                yield axis, spacing
                spacing *= axis.size


def supports(blocks: Collection[Block]) -> bool:
    return all(side in BLOCK_SIDES for block in blocks for side in block)


def choose_layout(blocks: Collection[Block], shape: Shape, run: int) -> Layout:
    """`run` is how many neighbours a thread holds where all blocks lie along the rows."""
    height, width = covering(blocks)
    if height == 1:
        own = (1, run)
        area = own[1] * LANES * WARPS
        # Threads follow one another through memory. Take the widest of those that waste least.
        widths = [w for w in (2**n for n in range(12, 2, -1)) if max(width, own[1]) <= w <= area]
        columns = min(widths, key=lambda w: round_up(shape[1], area // w) * round_up(shape[2], w))
        lane_columns = min(columns // own[1], LANES)
        warp_columns = columns // own[1] // lane_columns
    else:
        # A column block stays inside one warp, whose lanes still read whole 32-byte sectors.
        rows = min(COLUMN_ROWS, height // 2)
        lane_columns, warp_columns = LANES // (height // rows), WARPS
        own = (rows, max(8, width // (lane_columns * WARPS)))
    vector = min([own[1], *(block[1] for block in blocks if block[1] > 1)])
    owners: tuple[list[tuple[Owner, int]], ...] = (
        [("register", own[0]), ("lane", LANES // lane_columns), ("warp", WARPS // warp_columns)],
        [
            ("vector", vector),
            ("register", own[1] // vector),
            ("lane", lane_columns),
            ("warp", warp_columns),
        ],
    )
    axes = [_split(d, owners[d], {block[d] for block in blocks}) for d in (0, 1)]
    rows, columns = (math.prod(axis.size for axis in side) for side in axes)
    return Layout((*axes[0], *axes[1]), (rows, columns), own, frozenset(blocks))


def _split(dimension: int, owners: list[tuple[Owner, int]], sides: set[int]) -> list[LayoutAxis]:
    axes, start = [], 1
    for owner, size in owners:
        cuts = sorted({start, start * size, *(s for s in sides if start < s < start * size)})
        axes += [LayoutAxis(dimension, a, b // a, owner) for a, b in itertools.pairwise(cuts)]
        start *= size
    return axes[::-1]
