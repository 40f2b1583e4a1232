"""A tile of a Mosaic kernel: in plain Pallas, and with the faster ways that need the compiler."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import formats
from pallas_kernels.floats import choose
from pallas_kernels.formats import E4M3, E5M2, Format
from pallas_kernels.mosaic_layout import Layout, Owner
from pallas_kernels.mosaic_memory import Window
from pallas_kernels.mosaic_registers import name_of, on_words, ptx
from pallas_kernels.tile import ELEMENT, REDUCE, Block, Fold, Reduction, Shape, Tile, blocked

HARDWARE_FORMATS = (E4M3, E5M2)


@dataclasses.dataclass
class PallasTile(Tile):
    """What the interpreter can run. Its arrays are padded to whole tiles."""

    layout: Layout
    shape: Shape
    index: jax.Array

    def __post_init__(self) -> None:
        self.whole, self.own = self.layout.whole, self.layout.own
        _, down, across = self._grid = blocked(self.shape, self.whole)
        band, column = _divmod(self.index, across)
        matrix, row = _divmod(band, down) if self.shape[0] > 1 else (jnp.int32(0), band)
        self._place = matrix, row, column

    @functools.cached_property
    def _left(self) -> list[jax.Array]:
        """How many of the tile's rows and columns lie inside the array."""
        sides = zip(self._place[1:], self._grid[1:], self.shape[1:], self.whole, strict=True)
        return [
            choose(at == count - 1, (extent - 1) % side + 1, side)
            for at, count, extent, side in sides
        ]

    def _window(self, block: Block) -> tuple[jax.Array, pl.Slice, pl.Slice]:
        matrix, down, across = self._place
        _, height, width = blocked((1, *self.whole), block)
        return matrix, pl.Slice(down * height, height), pl.Slice(across * width, width)

    def load(self, ref: jax.Ref, block: Block) -> jax.Array:
        return ref[self._window(block)].reshape(self.layout.shape_of(block))

    def store(self, ref: jax.Ref, values: jax.Array, block: Block) -> None:
        ref[self._window(block)] = values.reshape(blocked((1, *self.whole), block)[1:])

    def _laid_out(self, values: jax.Array, block: Block) -> jax.Array:
        return values

    def fold(self, how: Reduction, values: jax.Array, start: Block, end: Block) -> jax.Array:
        axes, kept = self.layout.axes_of(start), self.layout.axes_of(end)
        if how == "sum" and values.dtype == jnp.float32 and start == self.own:
            # This rounds a product before lanes exchange it. Fused with their first addition, it
            # would leave each lane a slightly different total, and they all store theirs.
            values += 0.0
        cheapest_first = lambda axis: get_args(Owner).index(axis.owner)
        for axis in sorted((a for a in axes if a not in kept), key=cheapest_first):
            values = REDUCE[how](values, (axes.index(axis),))
            axes.remove(axis)
        return values

    def fold_together(
        self, folds: Sequence[Fold], start: Block, end: Block, grain: Block | None = None
    ) -> list[jax.Array]:
        # Floats add at twice the rate of integers, but in a large tile they spill registers.
        one = 1.0 if math.prod(self.own) <= 32 else 1

        def fold(how: Reduction, values: jax.Array) -> jax.Array:
            if values.dtype == bool:
                return self.fold(how, choose(values, one, 0 * one), start, end).astype(jnp.int32)
            folded_already = values.shape == self.layout.shape_of(end)
            return values if folded_already else self.fold(how, values, start, end)

        return [fold(how, values) for how, values in folds]

    def spread(self, values: jax.Array, start: Block, end: Block = ELEMENT) -> jax.Array:
        if start == end:
            return values
        axes = self.layout.axes_of(end)
        dims = [axes.index(axis) for axis in self.layout.axes_of(start)]
        return self._laid_out(lax.broadcast_in_dim(values, self.layout.shape_of(end), dims), end)

    @functools.cached_property
    def _offsets(self) -> list[jax.Array]:
        """Each element's row and column within the tile."""
        offsets = [self.spread(jnp.int32(0), self.whole)] * 2
        for i, axis in enumerate(self.layout.axes):
            iota = lax.broadcasted_iota(jnp.int32, self.layout.shape_of(ELEMENT), i)
            offsets[axis.dimension] += self._laid_out(iota, ELEMENT) * axis.stride
        return offsets

    def position(self) -> tuple[jax.Array, jax.Array]:
        (matrix, down, across), (row, column) = self._place, self._offsets
        rows = np.int64(self.shape[1]).astype(np.int32)  # Positions only feed a hash, and may wrap.
        return row + (matrix * rows + down * self.whole[0]), column + across * self.whole[1]

    def inside(self) -> jax.Array | None:
        if self.shape[1] % self.whole[0] == 0 and self.shape[2] % self.whole[1] == 0:
            return None
        return (self._offsets[0] < self._left[0]) & (self._offsets[1] < self._left[1])


class CompiledTile(PallasTile):
    """Takes its arrays as they are, and uses the GPU's own casts and reciprocal."""

    def load(self, ref: jax.Ref, block: Block) -> jax.Array:
        return Window(ref, self.layout, block, self._place, self._left).load()

    def store(self, ref: jax.Ref, values: jax.Array, block: Block) -> None:
        Window(ref, self.layout, block, self._place, self._left).store(values)

    def _laid_out(self, values: jax.Array, block: Block) -> jax.Array:
        return plgpu.layout_cast(values, name_of(self.layout, block))

    def reciprocal(self, x: jax.Array) -> jax.Array:
        blocks = [block for block in self.layout.blocks if self.layout.shape_of(block) == x.shape]
        if len(blocks) != 1:  # The shape does not tell which threads hold `x`.
            return super().reciprocal(x)
        exact = lambda words: [ptx("rcp.rn.f32 $0, $1;", word) for word in words]
        return on_words(exact, self.layout, [(x, blocks[0])], (blocks[0], jnp.float32))

    def times_power_of_two(self, x: jax.Array, power: jax.Array) -> jax.Array:
        return x * power  # The GPU keeps subnormals.

    # The GPU's casts to FP8 saturate.

    def nearest(self, v: jax.Array, fmt: Format) -> jax.Array:
        if fmt not in HARDWARE_FORMATS:
            return super().nearest(v, fmt)
        return jnp.abs(v.astype(fmt.dtype).astype(jnp.float16).astype(jnp.float32))

    def encode(self, v: jax.Array, fmt: Format) -> jax.Array:
        if fmt not in HARDWARE_FORMATS:
            return super().encode(v, fmt)
        return lax.bitcast_convert_type(v.astype(fmt.dtype), jnp.uint8)

    def decode(self, codes: jax.Array, fmt: Format) -> jax.Array:
        if not fmt.has_nan:
            return formats.decode_by_scaling(codes, fmt)
        if fmt not in HARDWARE_FORMATS:
            return super().decode(codes, fmt)
        return lax.bitcast_convert_type(codes, fmt.dtype).astype(jnp.float32)


def _divmod(index: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    return lax.div(index, jnp.int32(count)), lax.rem(index, jnp.int32(count))
