"""Runs a tile body as plain XLA operations, on any backend.

A loop visits the tiles, so a temporary is the size of a tile and not of the input.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import quotient
from pallas_kernels.basis import UNCHANGED, Basis
from pallas_kernels.body import Body, Given, Step
from pallas_kernels.limits import LARGEST_TILE
from pallas_kernels.summary import Summarize
from pallas_kernels.tile import ELEMENT, Arrays, Block, Shape, blocked, covering, padded, round_up
from pallas_kernels.xla_tile import CpuTile, XlaTile

CPU_TILE = 2**18  # fits the cache
COMMON_SIDE = 256  # divides the widths of most models
RAGGED_WIDTH = 2**11  # of a tile, where rows end in a part of a block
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
    """A size that a model's tensors share, so that XLA:CPU compiles a summary once.

    Each tile is copied. A large tensor is spared that, unless its ragged edge needs it anyway.
    """
    rows, columns = map(_common_side, shape[1:], block)
    fits = rows * columns >= COMMON_SIDE**2 // 4 and not (rows % block[0] or columns % block[1])
    is_ragged = shape[1] % rows or shape[2] % columns
    is_small = math.prod(shape) <= 16 * CPU_TILE
    return (1, rows, columns) if fits and (is_ragged or is_small) else None


def _common_side(extent: int, block: int) -> int:
    """One that divides the axis, unless that is long and ends in a part of a block."""
    is_ragged = extent >= 4 * COMMON_SIDE and extent % block
    return COMMON_SIDE if is_ragged else math.gcd(extent, COMMON_SIDE)


def _own_size(shape: Shape, block: Block, platform: str) -> Shape:
    batch, rows, columns = shape
    if platform == "cpu" and columns % block[1]:  # Shorter tiles spare most of them the padding.
        columns = min(columns, round_up(RAGGED_WIDTH, block[1]))
    return _tile_size((batch, rows, columns), block, _tile_elements(platform, shape))


def _corner(index: jax.Array, grid: Sequence[int], size: Shape) -> Arrays:
    """Where the tile with this number starts."""
    strides = grid[1] * grid[2], grid[2], 1
    return [
        lax.rem(lax.div(index, jnp.int32(stride)), jnp.int32(n)) * s if n > 1 else jnp.int32(0)
        for stride, n, s in zip(strides, grid, size, strict=True)
    ]


def _padded(x: jax.Array, corner: Arrays, size: Shape) -> jax.Array:
    """A slice that may run past the edges, where it holds zeros."""
    held = [min(s, extent) for s, extent in zip(size, x.shape, strict=True)]
    start = [jnp.minimum(c, n - h) for c, n, h in zip(corner, x.shape, held, strict=True)]
    part = lax.dynamic_slice(x, start, held)
    padded = jnp.pad(part, [(0, -extent % s) for extent, s in zip(x.shape, size, strict=True)])
    return lax.dynamic_slice(padded, [c - s for c, s in zip(corner, start, strict=True)], size)


def _window(
    x: jax.Array,
    index: jax.Array,
    grid: Sequence[int],
    size: Shape,
    basis: Basis,
    on_cpu: bool,
    is_common: bool,
) -> jax.Array:
    """One tile of an input, in the basis."""
    corner = functools.partial(_corner, index, grid, size)

    def inner() -> jax.Array:
        return basis.enter(lax.dynamic_slice(x, corner(), size))

    def edge() -> jax.Array:
        return basis.enter(_padded(x, corner(), size))

    ragged = any(extent % s for extent, s in zip(x.shape, size, strict=True))
    read = edge if ragged else inner
    if not on_cpu or not (ragged or is_common or x.dtype.itemsize == 2 or basis != UNCHANGED):
        return read()
    # XLA:CPU writes out the result of a branch. Otherwise it pads and rotates again in each loop
    # that reads the tile, compiles that loop again for each shape of array, and widens the whole
    # of a 16-bit array before it takes the first tile.
    room = [extent - s for extent, s in zip(x.shape, size, strict=True)]
    if ragged and min(room) >= 0:
        return lax.cond(jnp.all(jnp.stack(corner()) <= jnp.array(room)), inner, edge)
    always = lax.optimization_barrier(index) >= 0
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


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))  # It is traced once for all shapes.
def _visit(
    body: Body,
    on_cpu: bool,
    size: Shape,
    shape: Shape,
    corner: Arrays,
    windows: Arrays,
    given: Sequence[Given],
) -> Step:
    tile = (CpuTile if on_cpu else XlaTile)(size, corner, shape)
    return body.visit(tile, list(map(tile.shaped, windows, body.inputs)), given)


_added = jax.jit(Summarize.added, static_argnums=0)


def run(
    body: Body, shape: Shape, arrays: Arrays, given: Sequence[Given], basis: Basis, platform: str
) -> Arrays:
    """The body's outputs, or else its pooled totals.

    XLA:CPU compiles each distinct loop once. So little but the reading of a tile depends on the
    shape: a tile's corner is found where it is read, and its totals are merged at once.
    """
    # The barrier stops XLA from undoing the cast that made a 16-bit input.
    arrays = lax.optimization_barrier(list(arrays))
    given, on_cpu = body.prepared(given, quotient.of), platform == "cpu"
    unit = covering([*body.blocks, basis.block])
    common = _common_size(shape, unit) if on_cpu and not body.outputs else None
    size = common or _own_size(shape, unit, platform)
    grid = [round_up(extent, s) // s for extent, s in zip(shape, size, strict=True)]
    tiles = math.prod(grid)
    # A tile needs the shape only for its ragged edges, and for the positions that seed a noise.
    is_plain = padded(shape, size[1:]) == shape and all(own.seed is None for own in given)
    seen = size if common and is_plain else shape

    def visit(turn: jax.Array, results: Arrays) -> Arrays:
        turn = turn.astype(jnp.int32)  # Under `jax_enable_x64` the loop counts in 64 bits.
        index = tiles - 1 - turn if body.outputs else turn  # as `_write` needs
        corner = lambda block: _corner(index, grid, blocked(size, block))
        inputs = [
            _window(x, index, grid, blocked(size, block), basis, on_cpu, bool(common))
            for x, block in zip(arrays, body.inputs, strict=True)
        ]
        parts, totals = _visit(body, on_cpu, size, seen, corner(ELEMENT), inputs, given)
        if isinstance(body, Summarize):
            return [
                _added(body, results[0], totals, turn == 0) if tiles > 1 else body.packed(totals)
            ]
        parts = [
            basis.leave(part.astype(dtype).reshape(blocked(size, block)))
            for part, (block, dtype) in zip(parts, body.outputs, strict=True)
        ]
        return [
            _write(output, part, corner(block), on_cpu)
            for output, part, (block, _) in zip(results, parts, body.outputs, strict=True)
        ]

    results = [
        jnp.zeros(blocked(shape, block), basis.dtype_after(dtype)) for block, dtype in body.outputs
    ]
    if isinstance(body, Summarize):
        results = [jnp.zeros(body.pooled_size, jnp.int32)]
    if tiles == 1:
        return visit(jnp.int32(0), results)
    return lax.fori_loop(np.int32(0), np.int32(tiles), visit, results)
