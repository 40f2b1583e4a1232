"""Gives each block of the weight the best of a few scales, where a recipe takes the amax's.

An error counts by the mean square of the channel that it meets. With only the first two targets,
this is Transformer Engine's "4 over 6".
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from fp8debug.numerics import grids, recipes
from fp8debug.numerics.grids import Grid
from fp8debug.numerics.measures import Array
from fp8debug.numerics.recipes import Recipe
from fp8debug.program.matmuls.gemm import Operands
from fp8debug.watch.remedies.remedy import STATIC, Fitting, changed_weight
from fp8debug.watch.stages import GemmCall, Proceed, Product
from pallas_kernels.tile import Block

# Where a block's amax may land, in sixths of the format's largest value.
TARGETS = (6, 4, 4.5, 5, 5.5, 6.5, 7)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ScaleSearch:
    """The stage rounds the weight itself."""

    scales: Array  # inverse ones, as [batch, blocks of K, blocks of N]
    recipe: Recipe = dataclasses.field(metadata=STATIC)

    name: ClassVar[str] = "scale_search"
    cost: ClassVar[str] = "none"
    in_qwix: ClassVar[str | None] = None

    @classmethod
    def fit(cls, fitting: Fitting, targets: Sequence[float] = TARGETS) -> tuple[Self, Fitting]:
        assert fitting.recipe and fitting.weight is not None
        grid, power = weight_grid(fitting.recipe), np.diag(fitting.evidence.moment)
        tried = tuple(targets if grid.block else targets[:1])
        scales = _best(fitting.weight, power, grid, tried, fitting.per_expert)
        return cls(scales, fitting.recipe), dataclasses.replace(fitting, scales=scales)

    def __call__(self, call: GemmCall, operands: Operands, proceed: Proceed) -> Product:
        return proceed(changed_weight(call, operands, Partial(ScaleSearch._rounded, self)))

    def _rounded(self, w: jax.Array) -> jax.Array:
        grid = weight_grid(self.recipe)
        blocks = grids.in_blocks(w, block_of(grid, w))
        values = grid.rounded(blocks, jnp.asarray(self.scales)[:, :, None, :, None])
        values = values.reshape(len(w), blocks.shape[1] * blocks.shape[2], -1)
        return values[:, : w.shape[1], : w.shape[2]]


def weight_grid(recipe: Recipe) -> Grid:
    grid = recipes.grid(recipe, "weight")
    assert grid
    return grid


def block_of(grid: Grid, w: jax.Array) -> Block:
    """For a weight that is `[batch, K, N]`."""
    return (grid.block[1], grid.block[0]) if grid.block else (w.shape[1], w.shape[2])


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _best(
    w: jax.Array, power: Array, grid: Grid, targets: tuple[float, ...], per_expert: bool
) -> jax.Array:
    block = block_of(grid, w)
    blocks = grids.in_blocks(w, block)
    counts = grids.in_blocks(power[None, :, None], block)
    amax = jnp.abs(blocks).max((2, 4), keepdims=True)
    whole = amax.max((1, 3) if per_expert else None, keepdims=True)
    amax = amax if grid.block else jnp.broadcast_to(whole, amax.shape)
    # The tensor's scale leaves room for the largest block scale that may be chosen.
    scales = jnp.stack(
        [grid.scale_inv(amax * (6 / t), whole * (6 / min(targets))) for t in targets]
    )

    def error(scale: jax.Array) -> jax.Array:
        # XLA's CPU reductions are slow, so a short block is summed term by term.
        parts = blocks.shape[2] if blocks.shape[2] <= 32 else 1
        pairs = zip(jnp.split(counts, parts, 2), jnp.split(blocks, parts, 2), strict=True)
        terms = [count * (grid.rounded(part, scale) - part) ** 2 for count, part in pairs]
        return functools.reduce(jnp.add, terms).sum((2, 4), keepdims=True)

    best = lax.map(error, scales).argmin(0, keepdims=True)
    return jnp.take_along_axis(scales, best, 0)[0, :, :, 0, :, 0]
