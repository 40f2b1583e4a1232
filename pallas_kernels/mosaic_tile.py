"""A tile of a Mosaic kernel: in plain Pallas, and with the faster ways that need the compiler."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import formats, mosaic_pairs, mosaic_registers
from pallas_kernels.floats import choose
from pallas_kernels.formats import E4M3, E5M2, Format
from pallas_kernels.mosaic_layout import Layout, Owner
from pallas_kernels.mosaic_memory import Window
from pallas_kernels.mosaic_registers import Value
from pallas_kernels.tile import ELEMENT, Block, Fold, Kind, Reduction, Shape, Tile, blocked

_REDUCE = {"max": lax.reduce_max, "min": lax.reduce_min, "sum": lax.reduce_sum}
_HARDWARE_FORMATS = (E4M3, E5M2)


@dataclasses.dataclass
class PallasTile(Tile):
    """What the interpreter can run. Its arrays are padded to whole tiles, and have their axes."""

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

    def _window(self, block: Block) -> tuple[Any, ...]:
        axes = self.layout.axes_of(block)
        rows = sum(axis.dimension == 0 for axis in axes)
        everything = [slice(None)] * len(axes)
        return *self._place[:2], *everything[:rows], self._place[2], *everything[rows:]

    def load(self, ref: Any, block: Block) -> jax.Array:
        return ref[self._window(block)]

    def store(self, ref: Any, values: jax.Array, block: Block) -> None:
        ref[self._window(block)] = values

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
            values = _REDUCE[how](values, (axes.index(axis),))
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
    """Takes its arrays as they are, and uses the GPU's own casts and its work on pairs."""

    def load(self, ref: Any, block: Block) -> jax.Array:
        return Window(self.layout, block, self._place, self._left).load(ref)

    def store(self, ref: Any, values: jax.Array, block: Block) -> None:
        Window(self.layout, block, self._place, self._left).store(ref, values)

    def _laid_out(self, values: jax.Array, block: Block) -> jax.Array:
        return plgpu.layout_cast(values, mosaic_registers.name_of(self.layout, block))

    def widen(self, x: jax.Array) -> jax.Array:
        return x if x.dtype == jnp.float32 else mosaic_pairs.widen(self.layout, x)

    def amax(self, x: jax.Array, block: Block) -> jax.Array:
        if x.dtype == jnp.float32:
            return super().amax(x, block)
        part = min(block[0], self.own[0]), min(block[1], self.own[1])
        return self.fold("max", mosaic_pairs.amax(self.layout, x, part), part, block)

    def magnitudes(self, x: jax.Array) -> jax.Array:
        if x.dtype == jnp.float32:
            return super().magnitudes(x)
        return mosaic_pairs.amax(self.layout, x, self.own, keep_nan=True)

    def which(self, x: jax.Array, kind: Kind) -> jax.Array:
        if x.dtype == jnp.float32:
            return super().which(x, kind)
        return mosaic_pairs.count(self.layout, x, kind)

    def lost(self, x: jax.Array, v: jax.Array, fmt: Format, dead: jax.Array | None) -> jax.Array:
        if x.dtype == jnp.float32:
            return super().lost(x, v, fmt, dead)
        if fmt in _HARDWARE_FORMATS and dead is None:
            rounded = v.astype(fmt.dtype).astype(jnp.float16)  # as `nearest` has it on its way
        else:
            wide = self.nearest(v, fmt) if dead is None else choose(dead, 0.0, self.nearest(v, fmt))
            rounded = mosaic_pairs.upper_halves(self.layout, wide)
        return mosaic_pairs.count_zeroed(self.layout, x, rounded)

    def reciprocal(self, x: jax.Array) -> jax.Array:
        def emit(vectors: list[Value]) -> list[Value]:
            exact = functools.partial(mosaic_registers.ptx, "rcp.rn.f32 $0, $1;")
            found = [exact(word) for word in mosaic_registers.words(vectors)]
            return mosaic_registers.from_words(found, jnp.float32)

        blocks = [block for block in self.layout.blocks if self.layout.shape_of(block) == x.shape]
        if len(blocks) != 1:  # The shape does not tell which threads hold `x`.
            return super().reciprocal(x)
        result = blocks[0], jnp.float32
        return mosaic_registers.in_each_thread(emit, self.layout, [(x, blocks[0])], result)

    # The GPU's casts to FP8 saturate.

    def nearest(self, v: jax.Array, fmt: Format) -> jax.Array:
        if fmt not in _HARDWARE_FORMATS:
            return super().nearest(v, fmt)
        return jnp.abs(v.astype(fmt.dtype).astype(jnp.float16).astype(jnp.float32))

    def encode(self, v: jax.Array, fmt: Format) -> jax.Array:
        if fmt not in _HARDWARE_FORMATS:
            return super().encode(v, fmt)
        return lax.bitcast_convert_type(v.astype(fmt.dtype), jnp.uint8)

    def decode(self, codes: jax.Array, fmt: Format) -> jax.Array:
        if not fmt.has_nan:
            return formats.decode_by_scaling(codes, fmt)
        if fmt not in _HARDWARE_FORMATS:
            return super().decode(codes, fmt)
        return lax.bitcast_convert_type(codes, fmt.dtype).astype(jnp.float32)


def _divmod(index: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    return lax.div(index, jnp.int32(count)), lax.rem(index, jnp.int32(count))
