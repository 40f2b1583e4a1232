"""A tile of a Mosaic kernel: in plain Pallas, and with the faster ways that need the compiler."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import floats, formats
from pallas_kernels.floats import choose
from pallas_kernels.formats import E4M3, E5M2, Format
from pallas_kernels.mosaic_layout import Layout, Owner, Place, Walk
from pallas_kernels.mosaic_memory import Window
from pallas_kernels.mosaic_registers import name_of, on_words, ptx
from pallas_kernels.tile import ELEMENT, REDUCE, Block, Fold, Reduction, Shape, Tile, blocked

HARDWARE_FORMATS = (E4M3, E5M2)


@dataclasses.dataclass
class PallasTile(Tile):
    """What the interpreter can run. Its arrays are padded to whole tiles."""

    layout: Layout
    shape: Shape  # says only which edges are ragged
    walk: Walk
    place: Place

    def __post_init__(self) -> None:
        self.whole, self.own = self.layout.whole, self.layout.own

    @functools.cached_property
    def _left(self) -> list[jax.Array]:
        """How many of the tile's rows and columns lie inside the array."""
        sides = zip(self.place[1:], self.walk[:2], self.whole, strict=True)
        return [jnp.minimum(extent - at * side, side) for at, extent, side in sides]

    def _window(self, block: Block) -> tuple[jax.Array, pl.Slice, pl.Slice]:
        matrix, down, across = self.place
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

    def quotient(self, numerator: float, x: jax.Array) -> jax.Array:
        """Correctly rounded, for one number that the whole tile shares."""
        return floats.divide(numerator, x)

    @functools.cached_property
    def _offsets(self) -> list[jax.Array]:
        """Each element's row and column within the tile."""
        offsets = [self.spread(jnp.int32(0), self.whole)] * 2
        for i, axis in enumerate(self.layout.axes):
            iota = lax.broadcasted_iota(jnp.int32, self.layout.shape_of(ELEMENT), i)
            offsets[axis.dimension] += self._laid_out(iota, ELEMENT) * axis.stride
        return offsets

    def position(self) -> tuple[jax.Array, jax.Array]:
        (matrix, down, across), (row, column) = self.place, self._offsets
        top = matrix * self.walk.rows + down * self.whole[0]  # It only feeds a hash, and may wrap.
        return row + top, column + across * self.whole[1]

    def inside(self) -> jax.Array | None:
        if self.shape[1] % self.whole[0] == 0 and self.shape[2] % self.whole[1] == 0:
            return None
        return (self._offsets[0] < self._left[0]) & (self._offsets[1] < self._left[1])


class CompiledTile(PallasTile):
    """Takes its arrays as they are, and uses the GPU's own casts and reciprocal."""

    def _in_memory(self, ref: jax.Ref, block: Block) -> Window:
        sides = zip(self.walk[:2], block, strict=True)
        extent = [jnp.int32(n if side == 1 else -(-n // side)) for n, side in sides]
        return Window(ref, self.layout, block, self.place, self._left, extent)

    def load(self, ref: jax.Ref, block: Block) -> jax.Array:
        return self._in_memory(ref, block).load()

    def store(self, ref: jax.Ref, values: jax.Array, block: Block) -> None:
        self._in_memory(ref, block).store(values)

    def _laid_out(self, values: jax.Array, block: Block) -> jax.Array:
        return plgpu.layout_cast(values, name_of(self.layout, block))

    def reciprocal(self, x: jax.Array) -> jax.Array:
        blocks = [block for block in self.layout.blocks if self.layout.shape_of(block) == x.shape]
        if len(blocks) != 1:  # The shape does not tell which threads hold `x`.
            return super().reciprocal(x)
        exact = lambda words: [ptx("rcp.rn.f32 $0, $1;", word) for word in words]
        return on_words(exact, self.layout, [(x, blocks[0])], (blocks[0], jnp.float32))

    def quotient(self, numerator: float, x: jax.Array) -> jax.Array:
        code = f"div.rn.f32 $0, 0f{floats.constant_bits(numerator):08X}, $1;"
        exact = lambda words: [ptx(code, *words)]
        return on_words(exact, self.layout, [(x, self.whole)], (self.whole, jnp.float32))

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
