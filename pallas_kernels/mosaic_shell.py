"""Runs a tile body as a Mosaic GPU kernel, for NVIDIA GPUs from Hopper on.

Each CTA walks a span of tiles, and writes its totals to a slot of its own.
There are no atomics, so results repeat exactly.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import compat
from pallas_kernels.mosaic_layout import Layout, choose_layout
from pallas_kernels.mosaic_memory import WIDEST_ACCESS
from pallas_kernels.mosaic_tile import CompiledTile, PallasTile
from pallas_kernels.tile import ELEMENT, Block, Body, Shape, blocked

CTAS = 4096  # enough waves that the last one's idle multiprocessors do not matter
MOST_TILES = 2**31 - 2**8  # They are numbered in int32, up to the end of the last CTA's span.


def _tuning(body: Body, first_input: jax.Array) -> tuple[int, int]:
    """How many neighbouring elements a thread holds, and the most tiles that a CTA visits.

    Measured on Hopper: a thread that stores more than 16 adjacent bytes nearly halves the
    bandwidth, and loading a tile ahead costs more in registers than it hides.
    """
    if body.totals:
        # Work on scales and totals is done once for all that a thread holds. But with many totals,
        # a longer run takes so many registers that few CTAs fit on a multiprocessor.
        is_light = first_input.dtype.itemsize == 2 and len(body.totals) <= 5
        run_length, most_steps = 32 if is_light else 16, 64
    else:
        block, dtype = body.outputs[0]
        itemsize = jnp.dtype(dtype).itemsize if block == ELEMENT else 1
        run_length, most_steps = WIDEST_ACCESS // itemsize, 4 if itemsize == 1 else 1
    if first_input.shape[2] * first_input.dtype.itemsize % WIDEST_ACCESS:
        run_length = min(run_length, 8)  # Accesses are narrow, so keep a warp's close together.
    return run_length, most_steps


def run(
    body: Body, shape: Shape, arrays: Sequence[jax.Array], scalars: Any, interpret: bool
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Returns the body's outputs, and each of its totals for every CTA."""
    run_length, most_steps = _tuning(body, arrays[0])
    layout = choose_layout(body.blocks, shape, run_length)
    grid = blocked(shape, layout.whole)
    tiles = grid[0] * grid[1] * grid[2]
    if tiles > MOST_TILES:
        raise ValueError(
            f"Matrices of shape {shape} make {tiles:,} tiles of {layout.whole}, and a GPU kernel "
            f"takes at most {MOST_TILES:,}. Split the tensor, or reshape it to larger matrices."
        )
    steps = min(-(-tiles // CTAS), most_steps)
    ctas = -(-tiles // steps)
    numbers, tree = jax.tree.flatten(scalars)

    def kernel(*refs: Any) -> None:
        refs_left = iter(refs)
        take = lambda items: [next(refs_left) for _ in items]
        input_refs, number_refs = take(arrays), take(numbers)
        output_refs, total_refs = take(body.outputs), take(body.totals)
        given = tree.unflatten([ref[0] for ref in number_refs])
        cta = lax.axis_index("cta")
        first = cta * steps
        end = jnp.minimum(first + steps, tiles)

        def tile_at(index: jax.Array) -> PallasTile:
            return (PallasTile if interpret else CompiledTile)(layout, shape, index)

        def load(tile: PallasTile) -> list[jax.Array]:
            return list(map(tile.load, input_refs, body.inputs))

        def step(index: jax.Array, state: Any) -> Any:
            tile = tile_at(index)
            parts, state = body.step(tile, load(tile), given, state)
            for ref, part, (block, dtype) in zip(output_refs, parts, body.outputs, strict=True):
                tile.store(ref, part.astype(dtype), block)
            return state

        tile = tile_at(first)
        state = body.start(tile, lambda: load(tile))
        state = step(first, state) if steps == 1 else lax.fori_loop(first, end, step, state)
        for ref, total in zip(total_refs, body.finish(tile, state), strict=True):
            ref[cta] = total

    kernel.__name__ = body.name
    stored = [jax.ShapeDtypeStruct(blocked(shape, block), dtype) for block, dtype in body.outputs]
    blocks = [block for block, _ in body.outputs]
    if interpret:
        arrays = [_in_tiles(x, b, layout, grid) for x, b in zip(arrays, body.inputs, strict=True)]
        stored = [
            s.update(shape=_tiled_shape(b, layout, grid))
            for s, b in zip(stored, blocks, strict=True)
        ]
    totals = [jax.ShapeDtypeStruct((ctas,), dtype) for dtype in body.totals]
    launch = compat.kernel(kernel, [*stored, *totals], ctas, interpret)
    results = list(launch(*arrays, *(number[None] for number in numbers)))
    outputs = results[: len(stored)]
    if interpret:
        outputs = [_from_tiles(x, b, layout, shape) for x, b in zip(outputs, blocks, strict=True)]
    return outputs, results[len(stored) :]


# The interpreter has no masked access, so its arrays are padded, and given the tile's axes.


def _tiled_shape(block: Block, layout: Layout, grid: Shape) -> tuple[int, ...]:
    rows, columns = ([a.size for a in layout.axes_of(block) if a.dimension == d] for d in (0, 1))
    return grid[0], grid[1], *rows, grid[2], *columns


def _padded_shape(block: Block, layout: Layout, grid: Shape) -> Shape:
    return blocked((grid[0], grid[1] * layout.whole[0], grid[2] * layout.whole[1]), block)


def _in_tiles(x: jax.Array, block: Block, layout: Layout, grid: Shape) -> jax.Array:
    sizes = zip(_padded_shape(block, layout, grid), x.shape, strict=True)
    padded = jnp.pad(x, [(0, full - held) for full, held in sizes])
    return padded.reshape(_tiled_shape(block, layout, grid))


def _from_tiles(x: jax.Array, block: Block, layout: Layout, shape: Shape) -> jax.Array:
    padded = x.reshape(_padded_shape(block, layout, blocked(shape, layout.whole)))
    return lax.slice(padded, (0, 0, 0), blocked(shape, block))
