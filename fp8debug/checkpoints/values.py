"""The values that a stored weight stands for, decoded a few rows at a time.

This is NumPy because XLA on a CPU takes a subnormal for zero, and would compile for each shape.
"""

import dataclasses
import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from fp8debug.checkpoints import layouts
from fp8debug.checkpoints.layouts import ALL, BlockShape
from fp8debug.checkpoints.pairing import StoredWeight

_SLAB = 2**16  # values, so that each pass over them stays in the cache


@dataclasses.dataclass(frozen=True)
class Plain:
    array: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @cached_property
    def _rows(self) -> np.ndarray:
        return self.array.reshape(matrix_shape(self.shape))

    def values(self, rows: slice) -> np.ndarray:
        return self._rows[rows]


@dataclasses.dataclass(frozen=True)
class Scaled:
    """A stack of matrices, seen as one tall matrix. No block crosses from one to the next."""

    shape: tuple[int, ...]
    block: BlockShape
    data: np.ndarray  # uint8 `[rows, bytes]`
    table: np.ndarray  # from `layouts.code_values`
    scales: np.ndarray  # `[matrices, blocks down, blocks across]`
    factors: np.ndarray  # `[matrices, 1, 1]`: what the tensor scale multiplies by

    @property
    def largest_code(self) -> float:
        return float(self.table[np.isfinite(self.table)].max())

    @cached_property
    def multipliers(self) -> np.ndarray:
        return (self.scales * self.factors).astype(np.float32, copy=False)

    @cached_property
    def _block_rows(self) -> np.ndarray:
        """For each row, its row of blocks."""
        matrix, row = np.divmod(np.arange(len(self.data)), self.shape[-2])
        return matrix * self.scales.shape[1] + row // self.block[0]

    def codes(self, rows: slice) -> np.ndarray:
        """As `[rows, blocks across, columns of a block]`."""
        words = self.table.view(f"u{self.table[0].nbytes}").ravel()  # one look-up for each byte
        return in_blocks(words.take(self.data[rows]).view(np.float32), self.block[1])

    def scale(self, codes: np.ndarray, rows: slice) -> np.ndarray:
        across = self.multipliers.reshape(-1, codes.shape[1])[self._block_rows[rows]]
        return (codes * across[..., None]).reshape(len(codes), -1)[:, : self.shape[-1]]

    def values(self, rows: slice) -> np.ndarray:
        return self.scale(self.codes(rows), rows)

    def sum_down(self, by_row: np.ndarray) -> np.ndarray:
        """From `[rows, blocks across]` to the shape of `scales`."""
        matrices = by_row.reshape(len(self.scales), self.shape[-2], -1)
        if self.block[0] == 1:
            return matrices
        return np.add.reduceat(matrices, range(0, self.shape[-2], self.block[0]), axis=1)

    @property
    def block_sizes(self) -> np.ndarray:
        """`[blocks down, blocks across]`, since the last of each may be short."""
        heights, widths = (
            np.minimum(side, length - np.arange(0, length, side))
            for side, length in zip(self.block, self.shape[-2:], strict=True)
        )
        return np.outer(heights, widths).astype(np.float32)


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), math.prod(shape[-1:])


def slabs(shape: tuple[int, ...]) -> Iterator[slice]:
    rows, columns = matrix_shape(shape)
    step = max(_SLAB // max(columns, 1), 1)
    return (slice(start, start + step) for start in range(0, rows, step))


def in_blocks(rows: np.ndarray, width: int) -> np.ndarray:
    if short := -rows.shape[1] % width:
        rows = np.pad(rows, [(0, 0), (0, short)])
    return rows.reshape(len(rows), -1, width)


def blocks_to_try(weight: StoredWeight) -> tuple[BlockShape, ...]:
    assert weight.layout is not None
    return (weight.declared.block,) if weight.declared.block else weight.layout.blocks


def block_of(weight: StoredWeight) -> BlockShape | None:
    """None if the scales are missing, or fit no block."""
    scale, shape = weight.scale, weight.shape
    fitting = (b for b in blocks_to_try(weight) if scale and layouts.fits(scale.shape, b, shape))
    return next(fitting, None)


def has_its_tensor_scale(weight: StoredWeight) -> bool:
    assert weight.layout is not None
    if weight.tensor_scale is None:
        return weight.layout.tensor_scale is None
    return layouts.fits(weight.tensor_scale.shape, (ALL, ALL), weight.shape)


def load(weight: StoredWeight) -> Plain | Scaled | None:
    """None if a scale is missing or misshapen, so that the weight has no values."""
    if weight.layout is None:
        return Plain(weight.stored.read())
    if not (weight.scale and (block := block_of(weight)) and has_its_tensor_scale(weight)):
        return None
    shape, matrices = weight.shape, math.prod(weight.shape[:-2])
    down, across = layouts.grid(block, shape)[-2:]
    scales = layouts.scale_values(weight.scale.read()).reshape(-1, down, across)
    factors = (
        layouts.scale_values(weight.tensor_scale.read()) if weight.tensor_scale else np.ones(1)
    )
    factors = factors.astype(np.float32).reshape(-1, 1, 1)
    return Scaled(
        shape=shape,
        block=layouts.sides(block, shape),
        data=weight.stored.read().view(np.uint8).reshape(matrix_shape(shape)[0], -1),
        table=layouts.code_values(weight.stored.dtype),
        scales=np.broadcast_to(scales, (matrices, down, across)),
        factors=np.broadcast_to(
            1 / factors if weight.layout.divides else factors, (matrices, 1, 1)
        ),
    )
