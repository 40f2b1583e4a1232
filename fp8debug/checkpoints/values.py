"""The values that a stored weight stands for, decoded a few rows at a time, and by NumPy."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from fp8debug.checkpoints import layouts
from fp8debug.checkpoints.packing import Packing
from fp8debug.checkpoints.stored_weight import StoredWeight
from fp8debug.numerics import grids
from pallas_kernels.tile import Block

_SLAB = 2**17  # values, so that each pass over them stays in the cache
Rows = slice | np.ndarray


class ZeroPointError(Exception):
    """A weight has zero points that its layout cannot apply."""


@dataclasses.dataclass(frozen=True)
class Scaled:
    """A stack of matrices, seen as one tall matrix. No block crosses from one to the next."""

    shape: tuple[int, ...]
    block: Block
    packing: Packing
    words: np.ndarray  # `[rows, columns]`, as they are stored
    scales: np.ndarray  # `[matrices, blocks down, blocks across]`
    zero_points: np.ndarray | None  # likewise
    factors: np.ndarray  # `[matrices or 1, 1, 1]`: what the tensor scale multiplies by
    order: np.ndarray | None = None  # of the columns in which each block's lie together

    @cached_property
    def multipliers(self) -> np.ndarray:
        return (self.scales * self.factors).astype(np.float32, copy=False)

    @cached_property
    def block_rows(self) -> np.ndarray:
        """For each row, its row of a `flat` array."""
        matrix, row = np.divmod(np.arange(math.prod(self.shape[:-1])), self.shape[-2])
        return matrix * self.scales.shape[1] + row // self.block[0]

    def flat(self, by_block: np.ndarray) -> np.ndarray:
        """From the shape of `scales` to `[rows of blocks, blocks across]`."""
        return by_block.reshape(-1, by_block.shape[-1])

    def codes(self, rows: Rows) -> np.ndarray:
        """In float32, with their columns in `order`."""
        if (down := self.packing.block[0]) == 1:
            codes = self.packing.unpack(self.words[rows])
        else:
            word, field = np.divmod(np.arange(len(self.block_rows))[rows], down)
            needed, place = np.unique(word, return_inverse=True)
            codes = self.packing.unpack(self.words[needed])[place * down + field]
        return self.ordered(codes[:, : self.shape[-1]])

    def ordered(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.order is None else rows.take(self.order, axis=1)

    def steps(self, rows: Rows) -> np.ndarray:
        """The codes less their zero points, `in_blocks`."""
        return in_blocks(self._times(rows, np.ones_like), self.block[1])

    def grouped(self, rows: Rows) -> np.ndarray:
        """The float32 values, with their columns in `order`."""
        return self._times(rows, np.asarray)

    def _times(self, rows: Rows, of: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        blocks = np.divmod(self.block_rows[rows], self.scales.shape[1])
        points = None if self.zero_points is None else self.zero_points[blocks]
        factors = of(self.multipliers[blocks])
        return grids.dequantize(self.codes(rows), factors, points, (1, self.block[1]))

    def __getitem__(self, rows: Rows) -> np.ndarray:
        """The float32 values of these rows."""
        values = self.grouped(rows)
        return values if self.order is None else values.take(np.argsort(self.order), axis=1)

    def reduce_down(self, combine: np.ufunc, by_row: np.ndarray) -> np.ndarray:
        """From `[rows, blocks across]` to the shape of `scales`."""
        matrices = by_row.reshape(len(self.scales), self.shape[-2], -1)
        if self.block[0] == 1:
            return matrices
        return combine.reduceat(matrices, range(0, self.shape[-2], self.block[0]), axis=1)

    @cached_property
    def block_sizes(self) -> np.ndarray:
        """It broadcasts to `[blocks down, blocks across]`. The last of each may be short."""
        heights, widths = (
            np.minimum(side, length - np.arange(0, length, side)) if length % side else [side]
            for side, length in zip(self.block, self.shape[-2:], strict=True)
        )
        return np.outer(heights, widths).astype(np.float32)


Loaded = np.ndarray | Scaled


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), math.prod(shape[-1:])


def slabs(shape: tuple[int, ...], multiple: int = 1) -> Iterator[slice]:
    rows, columns = matrix_shape(shape)
    step = max(_SLAB // max(columns, 1) // multiple, 1) * multiple
    return (slice(start, start + step) for start in range(0, rows, step))


def in_blocks(rows: np.ndarray, width: int) -> np.ndarray:
    """As `[rows, blocks across, columns of a block]`."""
    return grids.in_blocks(rows, (1, width))[:, 0]


def load(weight: StoredWeight) -> Loaded | None:
    """None if a scale is missing or misshapen, so that the weight has no values."""
    if weight.layout is None:
        return weight.stored.read()
    if not (weight.is_well_formed and weight.has_its_groups):
        return None
    shape, block, outer = weight.blocked_shape, weight.block, weight.tensor_scale
    assert block and weight.scale
    groups = weight.groups.read().ravel() if weight.groups else np.zeros(0)
    grid = math.prod(shape[:-2]), *layouts.grid(block, shape)[-2:]
    on_grid = lambda x: np.broadcast_to(x.reshape(-1, *grid[1:]), grid)
    points = _zero_points(weight, block)
    factors = layouts.scale_values(outer.read()) if outer else np.ones(1)
    factors = factors.astype(np.float32).reshape(-1, 1, 1)
    return Scaled(
        shape=shape,
        block=grids.sides(block, shape),
        packing=weight.packing,
        words=weight.stored.read().reshape(matrix_shape(weight.packing.words(shape))),
        scales=on_grid(layouts.scale_values(weight.scale.read())),
        zero_points=None if points is None else on_grid(points),
        factors=1 / factors if weight.layout.divides else factors,
        order=np.argsort(groups, stable=True) if np.any(groups[1:] < groups[:-1]) else None,
    )


def _zero_points(weight: StoredWeight, block: Block) -> np.ndarray | None:
    if not (stored := weight.zero_point):
        return None
    if not (packing := weight.zero_point_packing):
        if not stored.read().astype(np.float32).any():
            return None  # Some writers store zeros beside symmetric codes.
        raise ZeroPointError("it has zero points, which are not applied")
    *_, down, across = grid = layouts.grid(block, weight.shape)
    words = stored.read().reshape(-1, *packing.words(grid)[-2:])
    return packing.unpack(words)[..., :down, :across]  # Their last word may be padded.
