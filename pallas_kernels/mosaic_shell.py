"""Runs a tile body as a Mosaic GPU kernel, for NVIDIA GPUs from Hopper on.

Each CTA walks a span of tiles, and writes its totals to a slot of its own.
There are no atomics, so results repeat exactly.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import compat
from pallas_kernels.body import Body, Given, Step
from pallas_kernels.limits import MOST_TILES
from pallas_kernels.mosaic_layout import choose_layout
from pallas_kernels.mosaic_memory import WIDEST_ACCESS
from pallas_kernels.mosaic_pairs import PairsTile
from pallas_kernels.mosaic_tile import CompiledTile, PallasTile
from pallas_kernels.tile import ELEMENT, Arrays, Shape, blocked, padded, resized

CTAS = 4096  # enough waves that the last one's idle multiprocessors do not matter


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


def run(body: Body, shape: Shape, arrays: Arrays, given: Sequence[Given], interpret: bool) -> Step:
    """Returns the body's outputs, and each of its totals for every CTA."""
    run_length, most_steps = _tuning(body, arrays[0])
    layout = choose_layout(body.blocks, shape, run_length)
    tiles = math.prod(blocked(shape, layout.whole))
    if tiles > MOST_TILES:
        raise ValueError(
            f"Matrices of shape {shape} make {tiles:,} tiles of {layout.whole}, and a GPU kernel "
            f"takes at most {MOST_TILES:,}. Split the tensor, or reshape it to larger matrices."
        )
    steps = min(-(-tiles // CTAS), most_steps)
    ctas = -(-tiles // steps)
    numbers, tree = jax.tree.flatten(given)
    has_pairs = arrays[0].dtype in (jnp.bfloat16, jnp.float16)
    tile_type = PallasTile if interpret else PairsTile if has_pairs else CompiledTile

    def kernel(*refs: jax.Ref) -> None:
        refs_left = iter(refs)
        take = lambda items: [next(refs_left) for _ in items]
        input_refs, number_refs = take(arrays), take(numbers)
        output_refs, total_refs = take(body.outputs), take(body.totals)
        given = tree.unflatten([ref[0] for ref in number_refs])
        cta = lax.axis_index("cta")
        first = cta * steps
        end = jnp.minimum(first + steps, tiles)

        def load(tile: PallasTile) -> list[jax.Array]:
            return list(map(tile.load, input_refs, body.inputs))

        def step(index: jax.Array, state: Arrays) -> Arrays:
            tile = tile_type(layout, shape, index)
            parts, state = body.step(tile, load(tile), given, state)
            for ref, part, (block, dtype) in zip(output_refs, parts, body.outputs, strict=True):
                tile.store(ref, part.astype(dtype), block)
            return state

        tile = tile_type(layout, shape, first)
        state = body.start(tile, lambda: load(tile))
        state = step(first, state) if steps == 1 else lax.fori_loop(first, end, step, state)
        for ref, total in zip(total_refs, body.finish(tile, state), strict=True):
            ref[cta] = total

    kernel.__name__ = f"fp8debug_{type(body).__name__.lower()}"
    # The interpreter has no masked access, so its arrays are padded to whole tiles.
    held = padded(shape, layout.whole) if interpret else shape
    inputs = [resized(x, blocked(held, b)) for x, b in zip(arrays, body.inputs, strict=True)]
    types = [jax.ShapeDtypeStruct(blocked(held, block), dtype) for block, dtype in body.outputs]
    types += [jax.ShapeDtypeStruct((ctas,), dtype) for dtype in body.totals]
    results = compat.kernel(kernel, types, ctas, interpret)(*inputs, *(n[None] for n in numbers))
    stored = zip(results, body.outputs, strict=False)
    outputs = [resized(y, blocked(shape, block)) for y, (block, _) in stored]
    return outputs, results[len(outputs) :]
