"""Gives each block of the weight the best of a few scales, where a recipe takes the amax's.

An error counts by the mean square of the channel that it meets. With only the first two targets,
this is Transformer Engine's "4 over 6".
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from fp8debug.numerics import grids, recipes
from fp8debug.numerics.grids import INTEGERS, Grid
from fp8debug.numerics.measures import Array
from fp8debug.numerics.recipes import Recipe
from fp8debug.program.matmuls.gemm import Operands
from fp8debug.watch.remedies.remedy import MOST_DIVIDED, STATIC, Fitting, changed_weight
from fp8debug.watch.stages import GemmCall, Proceed, Product
from pallas_kernels.scaling import TwoLevel
from pallas_kernels.tile import Block

# Where a block's amax may land, in sixths of the format's largest value.
TARGETS = (6, 4, 4.5, 5, 5.5, 6.5, 7)
INTEGER_TARGETS = (6, 6.25, 6.5, 6.8, 7.1, 7.5, 8, 8.5)  # Even steps gain only by clipping.
_LEAST_SCALE = 2.0**-9  # of E4M3

Scales = tuple[jax.Array, jax.Array | None]  # inverse ones, and zero points


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ScaleSearch:
    """The stage rounds the weight itself."""

    scales: Array  # inverse ones, as [batch, blocks of K, blocks of N]
    recipe: Recipe = dataclasses.field(metadata=STATIC)
    zero_points: Array | None = None  # likewise
    tensor_scale: Array | None = None  # which the scales of a two-level grid include

    name: ClassVar[str] = "scale_search"
    cost: ClassVar[str] = "none"
    in_qwix: ClassVar[str | None] = None

    @classmethod
    def fit(cls, fitting: Fitting, searches: bool = True) -> tuple[Self, Fitting]:
        """Unless it `searches`, it only fixes the scales that the recipe gives."""
        assert fitting.recipe and fitting.weight is not None
        w, grid = fitting.weight, weight_grid(fitting.recipe)
        power = np.diag(fitting.evidence.moment)
        every = INTEGER_TARGETS if grid.format in INTEGERS else TARGETS
        targets = every if searches and grid.block else every[:1]
        # The tensor's scale leaves room for the largest block scale that any sharer may choose.
        room = 6 / min(every if fitting.fused else targets)
        if fitting.per_expert:
            whole = jnp.abs(w).max((1, 2)) * room
        else:
            whole = functools.reduce(jnp.maximum, map(_amax, fitting.fused or [w])) * room
        scales, points = _best(w, power, whole, grid, targets, fitting.is_divided)
        unit = grid.tensor_scale(whole) if isinstance(grid.scaling, TwoLevel) else None
        chosen = dataclasses.replace(fitting, scales=scales, zero_points=points)
        return cls(scales, fitting.recipe, points, unit), chosen

    def __call__(self, call: GemmCall, operands: Operands, proceed: Proceed) -> Product:
        return proceed(changed_weight(call, operands, Partial(ScaleSearch._rounded, self)))

    def _rounded(self, w: jax.Array) -> jax.Array:
        return self._by_block(Grid.rounded, w)

    @jax.jit
    def codes(self, w: jax.Array) -> jax.Array:
        return self._by_block(Grid.nearest, w)

    def _by_block(self, method: Callable[..., jax.Array], w: jax.Array) -> jax.Array:
        grid, inside = weight_grid(self.recipe), lambda x: jnp.asarray(x)[:, :, None, :, None]
        blocks = grids.in_blocks(w, block_of(grid, w))
        values = method(grid, blocks, *jax.tree.map(inside, (self.scales, self.zero_points)))
        values = values.reshape(len(w), blocks.shape[1] * blocks.shape[2], -1)
        return values[:, : w.shape[1], : w.shape[2]]


def weight_grid(recipe: Recipe) -> Grid:
    grid = recipes.grid(recipe, "weight")
    assert grid
    return grid


def block_of(grid: Grid, w: jax.Array) -> Block:
    """For a weight that is `[batch, K, N]`."""
    return (grid.block[1], grid.block[0]) if grid.block else (w.shape[1], w.shape[2])


_amax = jax.jit(lambda w: jnp.abs(w).max())


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _best(
    w: jax.Array,
    power: Array,
    whole: jax.Array,
    grid: Grid,
    targets: tuple[float, ...],
    is_divided: bool,
) -> Scales:
    block, whole = block_of(grid, w), whole.reshape(-1, 1, 1, 1, 1)
    blocks = grids.in_blocks(w, block)
    amax = jnp.abs(blocks).max((2, 4), keepdims=True)
    amax = amax if grid.block else jnp.broadcast_to(whole, amax.shape)

    def candidate(factor: float) -> Scales:
        if grid.asymmetric:
            ends = (end(blocks, (2, 4), keepdims=True, initial=0) for end in (jnp.min, jnp.max))
            return grid.spanning(*(end * factor for end in ends))
        scale = grid.scale_inv(amax * factor, whole)
        if is_divided and isinstance(grid.scaling, TwoLevel):  # It must stay one of E4M3's values.
            step = grid.tensor_scale(whole) * (_LEAST_SCALE * MOST_DIVIDED)
            scale = jnp.where(scale < 8 * step, jnp.round(scale / step) * step, scale)
        return scale, None

    def error(scales: Scales) -> jax.Array:
        counts = grids.in_blocks(power[None, :, None], block)
        # XLA's CPU reductions are slow, so a short block is summed term by term.
        parts = blocks.shape[2] if blocks.shape[2] <= 32 else 1
        pairs = zip(jnp.split(counts, parts, 2), jnp.split(blocks, parts, 2), strict=True)
        terms = [count * (grid.rounded(part, *scales) - part) ** 2 for count, part in pairs]
        return functools.reduce(jnp.add, terms).sum((2, 4), keepdims=True)

    tried = jax.tree.map(lambda *each: jnp.stack(each), *(candidate(6 / t) for t in targets))
    if targets[1:]:
        best = lax.map(error, tried).argmin(0, keepdims=True)
        tried = jax.tree.map(lambda each: jnp.take_along_axis(each, best, 0), tried)
    return jax.tree.map(lambda each: each[0, :, :, 0, :, 0], tried)
