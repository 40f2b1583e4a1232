"""Runs a tile body as a Mosaic GPU kernel, for NVIDIA GPUs from Hopper on.

Each CTA walks a span of tiles, and writes its totals to a slot of its own.
There are no atomics, so results repeat exactly.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import compat
from pallas_kernels.floats import choose
from pallas_kernels.formats import E4M3, E5M2, Format
from pallas_kernels.mosaic_layout import Axis, Layout, Owner, choose_layout
from pallas_kernels.tile import (
    ELEMENT,
    Block,
    Body,
    Fold,
    Reduction,
    Shape,
    Tile,
    blocked,
    round_up,
)

_REDUCE = {"max": lax.reduce_max, "min": lax.reduce_min, "sum": lax.reduce_sum}
_HARDWARE_FORMATS = (E4M3, E5M2)
CTAS = 4096  # enough waves that the last one's idle multiprocessors do not matter


@functools.cache
def _registers(layout: Layout, dropped: tuple[Axis, ...]) -> Any:
    """Mosaic's name for the layout, once these axes have been reduced."""
    dims = lambda owner: tuple(
        i - len(layout.axes) for i, axis in enumerate(layout.axes) if axis.owner == owner
    )
    tiling = plgpu.Tiling((layout.shape_of(ELEMENT),))
    full = plgpu.Layout.TILED(tiling, dims("warp"), dims("lane"), vector_dim=-1)
    return full.reduce(tuple(map(layout.axes.index, dropped))) if dropped else full


@dataclasses.dataclass
class MosaicTile(Tile):
    layout: Layout
    shape: Shape
    index: jax.Array
    interpret: bool

    def __post_init__(self) -> None:
        self.whole, self.own = self.layout.whole, self.layout.own
        _, self._down, across = blocked(self.shape, self.whole)
        self._place = lax.div(self.index, jnp.int32(across)), lax.rem(self.index, jnp.int32(across))

    def _registers(self, block: Block) -> Any:
        kept = self.layout.axes_of(block)
        return _registers(self.layout, tuple(a for a in self.layout.axes if a not in kept))

    def _window(self, block: Block) -> tuple[Any, ...]:
        axes = self.layout.axes_of(block)
        rows = sum(axis.dimension == 0 for axis in axes)
        everything = [slice(None)] * len(axes)
        return self._place[0], *everything[:rows], self._place[1], *everything[rows:]

    def load(self, ref: Any, block: Block) -> jax.Array:
        if block == self.whole or self.interpret:
            return ref[self._window(block)]
        return compat.load(ref.at[self._window(block)], self._registers(block))

    def store(self, ref: Any, values: jax.Array, block: Block) -> None:
        if block == self.whole or self.interpret:
            ref[self._window(block)] = values
        else:
            compat.store(ref.at[self._window(block)], values)

    def fold(self, how: Reduction, values: jax.Array, start: Block, end: Block) -> jax.Array:
        axes, kept = self.layout.axes_of(start), self.layout.axes_of(end)
        cheapest_first = lambda axis: get_args(Owner).index(axis.owner)
        for axis in sorted((a for a in axes if a not in kept), key=cheapest_first):
            values = _REDUCE[how](values, (axes.index(axis),))
            axes.remove(axis)
        return values

    def fold_together(
        self, folds: Sequence[Fold], start: Block, end: Block, grain: Block | None = None
    ) -> list[jax.Array]:
        # Floats add at twice the rate of integers, but in a large tile they spill registers.
        one = 1.0 if math.prod(self.own) <= 16 else 1
        count = lambda mask: self.fold("sum", choose(mask, one, 0 * one), start, end).astype(
            jnp.int32
        )
        return [count(v) if v.dtype == bool else self.fold(how, v, start, end) for how, v in folds]

    def spread(self, values: jax.Array, start: Block, end: Block = ELEMENT) -> jax.Array:
        if start == end:
            return values
        axes = self.layout.axes_of(end)
        dims = [axes.index(axis) for axis in self.layout.axes_of(start)]
        values = lax.broadcast_in_dim(values, self.layout.shape_of(end), dims)
        return values if self.interpret else plgpu.layout_cast(values, self._registers(end))

    def _offset(self, dimension: int) -> jax.Array:
        shape, offset = self.layout.shape_of(ELEMENT), self.spread(jnp.int32(0), self.whole)
        for i, axis in enumerate(self.layout.axes):
            if axis.dimension == dimension:
                iota = lax.broadcasted_iota(jnp.int32, shape, i)
                if not self.interpret:
                    iota = plgpu.layout_cast(iota, self._registers(ELEMENT))
                offset += iota * axis.stride
        return offset

    @functools.cached_property
    def _indices(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        down = jnp.int32(self._down)
        row = self._offset(0) + lax.rem(self._place[0], down) * self.whole[0]
        return lax.div(self._place[0], down), row, self._offset(1) + self._place[1] * self.whole[1]

    def position(self) -> tuple[jax.Array, jax.Array]:
        matrix, row, column = self._indices
        return row + matrix * self.shape[1], column

    def inside(self) -> jax.Array | None:
        if self.shape[1] % self.whole[0] == 0 and self.shape[2] % self.whole[1] == 0:
            return None
        _, row, column = self._indices
        return (row < self.shape[1]) & (column < self.shape[2])

    def _narrow(self, v: jax.Array, fmt: Format) -> jax.Array:
        # The GPU's cast saturates. The interpreter's is the CPU's, which does not.
        return (jnp.clip(v, -fmt.max, fmt.max) if self.interpret else v).astype(fmt.dtype)

    def nearest(self, v: jax.Array, fmt: Format) -> jax.Array:
        if fmt not in _HARDWARE_FORMATS:
            return super().nearest(v, fmt)
        narrow = self._narrow(v, fmt)
        narrow = lax.optimization_barrier(narrow) if self.interpret else narrow
        return jnp.abs(narrow.astype(jnp.float32))

    def encode(self, v: jax.Array, fmt: Format) -> jax.Array:
        if fmt not in _HARDWARE_FORMATS:
            return super().encode(v, fmt)
        return lax.bitcast_convert_type(self._narrow(v, fmt), jnp.uint8)

    def decode(self, codes: jax.Array, fmt: Format) -> jax.Array:
        if fmt not in _HARDWARE_FORMATS:
            return super().decode(codes, fmt)
        return lax.bitcast_convert_type(codes, fmt.dtype).astype(jnp.float32)


def _tuning(body: Body) -> tuple[int, int]:
    """How many neighbouring elements a thread holds, and the most tiles that a CTA visits.

    Measured on Hopper. A thread that stores more than 16 adjacent bytes nearly halves the
    bandwidth, and loading a tile ahead costs more in registers than it hides.
    """
    if body.totals:
        return 16, 64
    block, dtype = body.outputs[0]
    itemsize = jnp.dtype(dtype).itemsize if block == ELEMENT else 1
    return 16 // itemsize, 4 if itemsize == 1 else 1


def run(
    body: Body, shape: Shape, arrays: Sequence[jax.Array], scalars: Any, interpret: bool
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Returns the body's outputs, and each of its totals for every CTA."""
    run_length, most_steps = _tuning(body)
    layout = choose_layout(body.blocks, shape, run_length)
    padded = (shape[0], round_up(shape[1], layout.whole[0]), round_up(shape[2], layout.whole[1]))
    _, down, across = blocked(padded, layout.whole)
    tiles = shape[0] * down * across
    steps = min(-(-tiles // CTAS), most_steps)
    ctas = -(-tiles // steps)
    numbers, tree = jax.tree.flatten(scalars)

    def tiled_shape(block: Block) -> tuple[int, ...]:
        rows, columns = (
            [a.size for a in layout.axes_of(block) if a.dimension == d] for d in (0, 1)
        )
        return shape[0] * down, *rows, across, *columns

    def kernel(*refs: Any) -> None:
        refs_left = iter(refs)
        take = lambda items: [next(refs_left) for _ in items]
        input_refs, number_refs = take(arrays), take(numbers)
        output_refs, total_refs = take(body.outputs), take(body.totals)
        given = tree.unflatten([ref[0] for ref in number_refs])
        cta = lax.axis_index("cta")
        first = cta * steps
        end = jnp.minimum(first + steps, tiles)
        tile_at = lambda index: MosaicTile(layout, shape, index, interpret)

        def load(index: jax.Array) -> list[jax.Array]:
            return list(map(tile_at(index).load, input_refs, body.inputs))

        def step(index: jax.Array, state: Any) -> Any:
            tile = tile_at(index)
            parts, state = body.step(tile, load(index), given, state)
            for ref, part, (block, dtype) in zip(output_refs, parts, body.outputs, strict=True):
                tile.store(ref, part.astype(dtype), block)
            return state

        state = body.start(tile_at(first), lambda: load(first))
        state = step(first, state) if steps == 1 else lax.fori_loop(first, end, step, state)
        for ref, total in zip(total_refs, body.finish(tile_at(first), state), strict=True):
            ref[cta] = total

    def tiled(x: jax.Array, block: Block) -> jax.Array:
        widths = [
            (0, full - held) for full, held in zip(blocked(padded, block), x.shape, strict=True)
        ]
        return jnp.pad(x, widths).reshape(tiled_shape(block))

    out_type = [jax.ShapeDtypeStruct(tiled_shape(block), dtype) for block, dtype in body.outputs]
    out_type += [jax.ShapeDtypeStruct((ctas,), dtype) for dtype in body.totals]
    kernel.__name__ = body.name
    results = compat.kernel(kernel, out_type, ctas, interpret)(
        *map(tiled, arrays, body.inputs), *(number[None] for number in numbers)
    )
    outputs = [
        lax.slice(output.reshape(blocked(padded, block)), (0, 0, 0), blocked(shape, block))
        for output, (block, _) in zip(results, body.outputs, strict=False)
    ]
    return outputs, list(results[len(outputs) :])
