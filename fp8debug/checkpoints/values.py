"""The values that a stored weight stands for, decoded a few rows at a time, and by NumPy."""

import dataclasses
import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from fp8debug.checkpoints import layouts
from fp8debug.checkpoints.layouts import Packing
from fp8debug.checkpoints.pairing import StoredWeight
from fp8debug.numerics import grids
from fp8debug.numerics.host_copy import HostCopy
from fp8debug.numerics.quantized import QuantizedArray, on_host
from pallas_kernels.tile import Block

_SLAB = 2**17  # values, so that each pass over them stays in the cache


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

    @cached_property
    def multipliers(self) -> np.ndarray:
        return (self.scales * self.factors).astype(np.float32, copy=False)

    def __getitem__(self, rows: slice) -> QuantizedArray:
        """These rows, with a row of scales for each."""
        numbers, down = range(math.prod(self.shape[:-1]))[rows], self.packing.block[0]
        words = self.words[numbers.start // down : -(-numbers.stop // down)]
        codes = self.packing.unpack(words)[numbers.start % down :][: len(numbers)]
        matrix, row = np.divmod(np.arange(numbers.start, numbers.stop), self.shape[-2])
        blocks = matrix, row // self.block[0]
        points = None if self.zero_points is None else self.zero_points[blocks]
        copy = HostCopy(codes, self.multipliers[blocks], points, block=(1, self.block[1]))
        return on_host(copy, self.packing.name)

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


Loaded = np.ndarray | Scaled


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), math.prod(shape[-1:])


def slabs(shape: tuple[int, ...]) -> Iterator[slice]:
    rows, columns = matrix_shape(shape)
    step = max(_SLAB // max(columns, 1), 1)
    return (slice(start, start + step) for start in range(0, rows, step))


def in_blocks(rows: np.ndarray, width: int) -> np.ndarray:
    """As `[rows, blocks across, columns of a block]`."""
    return grids.in_blocks(rows, (1, width))[:, 0]


def load(weight: StoredWeight) -> Loaded | None:
    """None if a scale is missing or misshapen, so that the weight has no values."""
    if weight.layout is None:
        return weight.stored.read()
    if not (weight.scale and (block := weight.block) and weight.has_its_tensor_scale):
        return None
    shape, outer = weight.shape, weight.tensor_scale
    grid = math.prod(shape[:-2]), *layouts.grid(block, shape)[-2:]
    on_grid = lambda x: np.broadcast_to(x.reshape(-1, *grid[1:]), grid)
    points = _zero_points(weight, block)
    factors = layouts.scale_values(outer.read()) if outer else np.ones(1)
    factors = factors.astype(np.float32).reshape(-1, 1, 1)
    return Scaled(
        shape=shape,
        block=grids.sides(block, shape),
        packing=weight.packing,
        words=weight.stored.read().reshape(math.prod(shape[:-1]) // weight.packing.block[0], -1),
        scales=on_grid(layouts.scale_values(weight.scale.read())),
        zero_points=None if points is None else on_grid(points),
        factors=1 / factors if weight.layout.divides else factors,
    )


def _zero_points(weight: StoredWeight, block: Block) -> np.ndarray | None:
    if not (weight.layout and (stored := weight.zero_point)):
        return None
    if not (packing := layouts.packing_of(stored.dtype, weight.layout.zero_point_packings)):
        if stored.is_float and not stored.read().astype(np.float32).any():
            return None  # Some writers store zeros beside symmetric codes.
        raise ZeroPointError("it has zero points, which are not applied")
    words, (*_, down, across) = stored.read(), layouts.grid(block, weight.shape)
    # Their last word may be padded.
    points = packing.unpack(words if words.ndim > 1 else words.reshape(-1, 1))[..., :down, :across]
    if not layouts.fits(points.shape, block, weight.shape):
        raise ZeroPointError(f"its zero points, of shape {list(stored.shape)}, fit no block")
    return points
