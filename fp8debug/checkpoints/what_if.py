"""What each recipe would do to a stored weight, with one compilation for all shapes.

The weight is cut into tiles that hold whole blocks, and those go to the device a fixed number at a
time. A scale that spans more than a tile needs only the extremes of its row or tensor, so these
travel beside the tiles, and count in no sum.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.numerics import grids, recipes, rounding
from fp8debug.numerics.recipes import Method
from fp8debug.numerics.view import View

_SIDE = 128  # a multiple of the block of every recipe that has a name
_TILES = 7  # and the one of extremes: few enough for the cache, and to waste little on padding


def measure(
    x: np.ndarray, view: View, amax: float, names: Sequence[str]
) -> dict[str, dict[str, float]]:
    """For a finite tensor with this largest magnitude: `sqnr_db`, `mse` and `underflows%`."""
    methods = tuple(recipes.method(recipes.recipe(name), "weight") for name in names)
    by_row = any(method.block == grids.ROW for method in methods)
    tiles = _tiles(x.transpose(view.order).reshape(view.shape(x.shape)), by_row)
    # Sums are taken in units of a power of two near the amax, so that no square overflows.
    unit = 2.0 ** min(max(math.frexp(amax)[1], -126), 126)
    totals, pending = np.zeros((len(names), 3)), 0.0
    while batch := list(itertools.islice(tiles, _TILES)):
        stack, ends = (np.zeros((_TILES + 1, _SIDE, n), np.float32) for n in (_SIDE, 2))
        stack[-1, 0, :2] = -amax, amax
        for i, (tile, extremes) in enumerate(batch):
            stack[i, : tile.shape[0], : tile.shape[1]], ends[i, : len(tile)] = tile, extremes
        totals += np.asarray(pending)  # which ran while this batch was laid out
        pending = _sums(stack, ends, np.float32(1 / unit), methods)
    totals += np.asarray(pending)
    return {
        name: {
            "sqnr_db": 10 * math.log10(signal / noise) if noise else math.inf,
            "mse": noise / x.size * unit * unit,
            "underflows%": 100 * lost / x.size,
        }
        for name, (signal, noise, lost) in zip(names, totals.tolist(), strict=True)
    }


def _tiles(matrices: np.ndarray, by_row: bool) -> Iterator[tuple[np.ndarray, np.ndarray | float]]:
    """Each with the least and the greatest of its whole rows, if those are wanted."""
    _, rows, columns = matrices.shape
    for matrix, top in itertools.product(matrices, range(0, rows, _SIDE)):
        strip = matrix[top : top + _SIDE].astype(np.float32, copy=False)
        extremes = np.stack([strip.min(1), strip.max(1)], axis=1) if by_row else 0.0
        yield from ((strip[:, i : i + _SIDE], extremes) for i in range(0, columns, _SIDE))


@functools.partial(jax.jit, static_argnums=3)
def _sums(
    stack: jax.Array, ends: jax.Array, factor: jax.Array, methods: tuple[Method, ...]
) -> jax.Array:
    """For each method: the squares of the values, those of their errors, and how many are lost."""
    matrix, count = stack.reshape(-1, _SIDE), _TILES * _SIDE
    x, found = matrix[:count], []
    for method in methods:
        given = matrix
        if method.block == grids.ROW:
            given = jnp.concatenate([matrix, ends.reshape(-1, 2)], axis=1)
        else:
            assert not any(_SIDE % side for side in method.block or ()), method
        back = rounding.round_trip(given, rounding.settings(), method, View.of(2))[:count, :_SIDE]
        # Magnitudes, so that the subtraction cannot fuse with the scaling and skip its rounding.
        error = jnp.abs(back) - jnp.abs(x)
        terms = jnp.square(x * factor), jnp.square(error * factor), (x != 0) & (back == 0)
        found.append([term.astype(jnp.float32).sum(0).sum() for term in terms])
    return jnp.array(found)
