"""Runs a tile body as a Mosaic GPU kernel, for NVIDIA GPUs from Hopper on.

Each CTA walks a span of tiles, and writes its totals to a slot of its own.
There are no atomics, so results repeat exactly.

A kernel takes a quarter of a second to compile, and a model has a dozen shapes. So the kernel of a
summary is told the tensor's sizes when it runs, and serves all whose edges and alignment agree.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import compat
from pallas_kernels.body import Body, Given, outline_of
from pallas_kernels.limits import LONGEST_AXIS, MOST_TILES
from pallas_kernels.mosaic_layout import Layout, Place, Walk, choose_layout
from pallas_kernels.mosaic_memory import WIDEST_ACCESS
from pallas_kernels.mosaic_pairs import PairsTile
from pallas_kernels.mosaic_tile import CompiledTile, PallasTile
from pallas_kernels.summary import Summarize
from pallas_kernels.tile import (
    ELEMENT,
    Arrays,
    Block,
    Shape,
    blocked,
    covering,
    padded,
    resized,
    round_up,
)

How = Literal["any shape", "this shape", "interpret"]  # `vmap` needs to know the shape
CTAS = 4096  # enough waves that the last one's idle multiprocessors do not matter


def _tuning(body: Body, itemsize: int, columns: int) -> tuple[int, int]:
    """How many neighbouring elements a thread holds, and the most tiles that a CTA visits.

    Measured on Hopper: a thread that stores more than 16 adjacent bytes nearly halves the
    bandwidth, and loading a tile ahead costs more in registers than it hides.
    """
    if body.totals:
        # Work on scales and totals is done once for all that a thread holds. But with many totals,
        # a longer run takes so many registers that few CTAs fit on a multiprocessor.
        is_light = itemsize == 2 and len(body.totals) <= 5
        run_length, most_steps = 32 if is_light else 16, 64
    else:
        block, dtype = body.outputs[0]
        stored = jnp.dtype(dtype).itemsize if block == ELEMENT else 1
        run_length, most_steps = WIDEST_ACCESS // stored, 4 if stored == 1 else 1
    if columns * itemsize % WIDEST_ACCESS:
        run_length = min(run_length, 8)  # Accesses are narrow, so keep a warp's close together.
    return run_length, most_steps


@dataclasses.dataclass(frozen=True)
class MosaicKernel:
    """All that a kernel's code depends on."""

    body: Body
    layout: Layout
    shape: Shape
    ctas: int
    outline: tuple[Given, ...]  # with a zero where each number goes
    interpret: bool
    # Without one, it comes as the first operand, and `shape` only stands for the tensor's.
    walk: Walk | None

    def __call__(self, *operands: jax.Array) -> Arrays:
        """The body's outputs, or else each CTA's totals in an array for each kind that it has."""
        body = self.body
        types = [jax.ShapeDtypeStruct(blocked(self.held, b), dtype) for b, dtype in body.outputs]
        if isinstance(body, Summarize):
            types = [jax.ShapeDtypeStruct((self.ctas, len(k)), jnp.int32) for k in body.kinds if k]
        code = lambda *refs: self._code(iter(refs))
        code.__name__ = f"fp8debug_{type(body).__name__.lower()}"
        return compat.kernel(code, types, self.ctas, self.interpret)(*operands)

    @property
    def held(self) -> Shape:
        """The interpreter has no masked access, so its arrays are padded to whole tiles."""
        return padded(self.shape, self.layout.whole) if self.interpret else self.shape

    def _code(self, refs: Iterator[jax.Ref]) -> None:
        body, walk = self.body, self.walk
        if walk is None:
            sizes = next(refs)
            walk = Walk(*(sizes[i] for i in range(len(Walk._fields))))
        inputs = [next(refs) for _ in body.inputs]
        given = jax.tree.map(lambda _: next(refs)[0], self.outline)
        outputs = list(refs)
        has_pairs = inputs[0].dtype in (jnp.bfloat16, jnp.float16)
        tile_type = PallasTile if self.interpret else PairsTile if has_pairs else CompiledTile
        tile_at = functools.partial(tile_type, self.layout, self.shape, walk)
        axes = [i for i, n in enumerate(blocked(self.shape, self.layout.whole)) if n > 1] or [0]

        def load(tile: PallasTile) -> list[jax.Array]:
            return list(map(tile.load, inputs, body.inputs))

        def step(_: jax.Array, carried: tuple[Place, Arrays]) -> tuple[Place, Arrays]:
            tile = tile_at(carried[0])
            parts, state = body.step(tile, load(tile), given, carried[1])
            for ref, part, (block, dtype) in zip(outputs, parts, body.outputs, strict=False):
                tile.store(ref, part.astype(dtype), block)
            return walk.after(tile.place, axes), state

        cta = lax.axis_index("cta")
        first = cta * walk.steps
        end = jnp.minimum(first + walk.steps, walk.tiles)
        # A spare CTA starts on the last tile, and takes no step.
        tile = tile_at(walk.place(first if self.walk else jnp.minimum(first, walk.tiles - 1), axes))
        given = body.prepared(given, tile.quotient)
        start = tile.place, body.start(tile, lambda: load(tile), given)
        is_one_step = self.walk and walk.steps == 1
        _, state = step(first, start) if is_one_step else lax.fori_loop(first, end, step, start)
        if isinstance(body, Summarize):
            extremes, *others = body.words(body.finish(tile, state))
            flipped = [word ^ flip for word, flip in zip(extremes, body.flips, strict=True)]
            for ref, words in zip(outputs, filter(None, [flipped, *others]), strict=True):
                for i, word in enumerate(words):
                    ref[cta, i] = word


def run(
    body: Body, shape: Shape, arrays: Arrays, given: Sequence[Given], how: How = "any shape"
) -> Arrays:
    """The body's outputs, or else what `MosaicKernel` gives."""
    is_shared = how == "any shape" and isinstance(body, Summarize)
    shape = _as_one_row(body, shape, given) if is_shared else shape
    itemsize = arrays[0].dtype.itemsize
    run_length, most_steps = _tuning(body, itemsize, blocked(shape, body.inputs[0])[2])
    layout = choose_layout(body.blocks, shape, run_length)
    batch, down, across = blocked(shape, layout.whole)
    if (tiles := batch * down * across) > MOST_TILES:
        raise ValueError(
            f"Matrices of shape {shape} make {tiles:,} tiles of {layout.whole}, and a GPU kernel "
            f"takes at most {MOST_TILES:,}. Split the tensor, or reshape it to larger matrices."
        )
    steps = min(-(-tiles // CTAS), most_steps)
    ctas, walk = -(-tiles // steps), Walk(*shape[1:], down, across, tiles, steps)
    numbers, outline = [n[None] for n in jax.tree.leaves(given)], outline_of(given)
    if is_shared:
        (x,), like = arrays, _stand_in(shape, layout.whole, itemsize)
        few = min(next(16**k for k in itertools.count() if 16**k >= ctas), CTAS)
        kernel = MosaicKernel(body, layout, like, round_up(ctas, few), outline, False, None)
        operands = [jnp.array(walk, jnp.int32), x, *numbers]
        types = [jax.ShapeDtypeStruct(like if y is x else y.shape, y.dtype) for y in operands]
        return compat.on_addresses(kernel, *types)(*operands)
    kernel = MosaicKernel(body, layout, shape, ctas, outline, how == "interpret", walk)
    inputs = [resized(x, blocked(kernel.held, b)) for x, b in zip(arrays, body.inputs, strict=True)]
    results = kernel(*inputs, *numbers)
    stored = zip(results, body.outputs, strict=False)
    return [resized(y, blocked(shape, block)) for y, (block, _) in stored] or results


def _as_one_row(body: Body, shape: Shape, given: Sequence[Given]) -> Shape:
    """If that leaves every block whole, and no position seeds a noise."""
    (height, width), size = covering(body.blocks), math.prod(shape)
    is_free = height == 1 and all(own.seed is None for own in given)
    return (1, 1, size) if is_free and shape[2] % width == 0 and size <= LONGEST_AXIS else shape


def _stand_in(shape: Shape, tile: Block, itemsize: int) -> Shape:
    """A shape of at most two tiles each way, with the same ragged edges and alignment."""
    batch, down, across = (min(count, 2) for count in blocked(shape, tile))
    rows, columns = shape[1] % tile[0], shape[2] % tile[1]
    last = math.gcd(columns, WIDEST_ACCESS // itemsize) if columns else tile[1]
    return batch, down * tile[0] - bool(rows), (across - 1) * tile[1] + last
