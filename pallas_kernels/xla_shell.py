"""Runs a tile body as plain XLA operations, on any backend.

A loop visits the tiles, so a temporary is the size of a tile and not of the input.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.basis import UNCHANGED, Basis
from pallas_kernels.body import Body, Given, Step
from pallas_kernels.floats import bits
from pallas_kernels.limits import LARGEST_TILE
from pallas_kernels.tile import ELEMENT, Arrays, Block, Shape, blocked, covering, round_up
from pallas_kernels.xla_tile import CpuTile, XlaTile

CPU_TILE = 2**18  # fits the cache
COMMON_SIDE = 256  # divides the widths of most models
TPU_TILES, SMALLEST_TPU_TILE = 128, 2**16


def _tile_elements(platform: str, shape: Shape) -> int:
    if platform == "cpu":
        return CPU_TILE
    if platform == "tpu":
        # A TPU pads an array's last axis to 128, so one value in blocks of 8 can take 32 times
        # the bytes of a bfloat16 tile, and a body holds several.
        return min(max(math.prod(shape) // TPU_TILES, SMALLEST_TPU_TILE), LARGEST_TILE)
    return LARGEST_TILE  # A GPU fuses the body, and pays for each turn of a loop.


def _tile_size(shape: Shape, block: Block, elements: int) -> Shape:
    """Whole rows where they fit, and a size that divides the array, or one that pads little."""
    size, units = [1, *block], (1, *block)
    for axis in (2, 1, 0):
        needed = round_up(shape[axis], units[axis]) // units[axis]
        most = min(max(elements // math.prod(size), 1), needed)
        dividing = (n for n in range(most, most // 2, -1) if needed % n == 0)
        size[axis] = units[axis] * next(dividing, math.ceil(needed / math.ceil(needed / most)))
    return size[0], size[1], size[2]


def _common_size(shape: Shape, block: Block) -> Shape | None:
    """A size that a model's smaller tensors share, so that XLA:CPU compiles a summary once."""
    rows, columns = (math.gcd(extent, COMMON_SIDE) for extent in shape[1:])
    fits = rows * columns >= COMMON_SIDE**2 // 4 and not (rows % block[0] or columns % block[1])
    return (1, rows, columns) if fits and math.prod(shape) <= 16 * CPU_TILE else None


def _padded(x: jax.Array, corner: Arrays, size: Shape) -> jax.Array:
    """A slice that may run past the edges, where it holds zeros."""
    held = [min(s, extent) for s, extent in zip(size, x.shape, strict=True)]
    start = [jnp.minimum(c, n - h) for c, n, h in zip(corner, x.shape, held, strict=True)]
    part = lax.dynamic_slice(x, start, held)
    padded = jnp.pad(part, [(0, -extent % s) for extent, s in zip(x.shape, size, strict=True)])
    return lax.dynamic_slice(padded, [c - s for c, s in zip(corner, start, strict=True)], size)


def _window(
    x: jax.Array, corner: Arrays, size: Shape, basis: Basis, on_cpu: bool, is_common: bool
) -> jax.Array:
    """One tile of an input, in the basis."""

    def inner() -> jax.Array:
        return basis.enter(lax.dynamic_slice(x, corner, size))

    def edge() -> jax.Array:
        return basis.enter(_padded(x, corner, size))

    ragged = any(extent % s for extent, s in zip(x.shape, size, strict=True))
    read = edge if ragged else inner
    if not on_cpu or not (ragged or is_common or x.dtype.itemsize == 2 or basis != UNCHANGED):
        return read()
    # XLA:CPU writes out the result of a branch. Otherwise it pads and rotates again in each loop
    # that reads the tile, compiles that loop again for each shape of array, and widens the whole
    # of a 16-bit array before it takes the first tile.
    room = [extent - s for extent, s in zip(x.shape, size, strict=True)]
    if ragged and min(room) >= 0:
        return lax.cond(jnp.all(jnp.stack(corner) <= jnp.array(room)), inner, edge)
    always = lax.optimization_barrier(corner[1]) >= 0
    return lax.cond(always, read, lambda: jnp.zeros(size, x.dtype))


def _write(output: jax.Array, part: jax.Array, corner: Arrays, on_cpu: bool) -> jax.Array:
    """Puts a tile in its place. One that runs past an edge is moved back, behind zeros.

    The zeros land on earlier tiles, so those must be written later.
    """
    held = [min(s, extent) for s, extent in zip(part.shape, output.shape, strict=True)]
    part = lax.slice(part, (0, 0, 0), held)
    excess = [-extent % h for extent, h in zip(output.shape, held, strict=True)]
    if not any(excess):
        return lax.dynamic_update_slice(output, part, corner)
    start = [jnp.minimum(c, n - h) for c, n, h in zip(corner, output.shape, held, strict=True)]

    def moved(part: jax.Array) -> jax.Array:
        first = [e - (c - s) for e, c, s in zip(excess, corner, start, strict=True)]
        return lax.dynamic_slice(jnp.pad(part, [(e, 0) for e in excess]), first, held)

    if on_cpu:  # Fused with the move, the body would not be vectorized.
        part = lax.cond(jnp.any(jnp.stack(corner) > jnp.stack(start)), moved, lambda p: p, part)
    else:
        part = moved(part)
    return lax.dynamic_update_slice(output, part, start)


def run(
    body: Body, shape: Shape, arrays: Arrays, given: Sequence[Given], basis: Basis, platform: str
) -> Step:
    """Returns the body's outputs, and each of its totals for every tile."""
    # The barrier stops XLA from undoing the cast that made a 16-bit input.
    arrays = lax.optimization_barrier(list(arrays))
    on_cpu = platform == "cpu"
    unit = covering([*body.blocks, basis.block])
    common = _common_size(shape, unit) if on_cpu and not body.outputs else None
    size = common or _tile_size(shape, unit, _tile_elements(platform, shape))
    grid = [round_up(extent, s) // s for extent, s in zip(shape, size, strict=True)]

    def visit(outputs: Arrays, index: jax.Array) -> tuple[Arrays, jax.Array]:
        strides = grid[1] * grid[2], grid[2], 1
        place = [
            lax.rem(lax.div(index, jnp.int32(stride)), jnp.int32(n)) if n > 1 else jnp.int32(0)
            for stride, n in zip(strides, grid, strict=True)
        ]

        def corner(block: Block) -> list[jax.Array]:
            return [p * s for p, s in zip(place, blocked(size, block), strict=True)]

        tile = (CpuTile if on_cpu else XlaTile)(size, corner(ELEMENT), shape)
        inputs = [
            tile.shaped(
                _window(x, corner(block), blocked(size, block), basis, on_cpu, bool(common)), block
            )
            for x, block in zip(arrays, body.inputs, strict=True)
        ]
        parts, totals = body.visit(tile, inputs, given)
        parts = [
            basis.leave(part.astype(dtype).reshape(blocked(size, block)))
            for part, (block, dtype) in zip(parts, body.outputs, strict=True)
        ]
        outputs = [
            _write(output, part, corner(block), on_cpu)
            for output, part, (block, _) in zip(outputs, parts, body.outputs, strict=True)
        ]
        words = [bits(total) for total in totals]
        return outputs, jnp.stack(words) if words else jnp.zeros(0, jnp.int32)

    outputs = [
        jnp.zeros(blocked(shape, block), basis.dtype_after(dtype)) for block, dtype in body.outputs
    ]
    if math.prod(grid) == 1:
        outputs, totals = visit(outputs, jnp.int32(0))
        totals = totals[None]
    else:
        tiles = jnp.arange(math.prod(grid), dtype=jnp.int32)
        outputs, totals = lax.scan(visit, outputs, tiles, reverse=True)  # as `_write` needs
    return outputs, [totals[:, i].view(dtype) for i, dtype in enumerate(body.totals)]
