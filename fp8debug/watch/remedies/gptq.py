"""GPTQ: rounds the weight one channel at a time, and makes up for each error in the later ones.

Where the gradients show that errors of two outputs cancel, it does so along the outputs too.

Its state is a nudge for each element, which takes it to the value that it should round to. So the
stage still follows the weight that it is given, and its state is one byte an element.
"""

import dataclasses
import functools
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jax.tree_util import Partial

from fp8debug.numerics import grids, recipes
from fp8debug.numerics.grids import Grid
from fp8debug.numerics.measures import Array
from fp8debug.program.matmuls.gemm import Operands
from fp8debug.watch.remedies.remedy import Fitting, changed_weight
from fp8debug.watch.remedies.scale_search import Scales, block_of, weight_grid
from fp8debug.watch.stages import GemmCall, Proceed, Product

DAMPING = 0.1  # of the mean power. The usual 0.01 fits the noise of a few thousand tokens.
_OUTPUT_DAMPING = 1.0  # The gradients of a few tokens outweigh the rest, so they tell less.
_SHARES = 8  # of the outputs. Each makes up for the errors of the earlier ones.
_RUN = 32  # channels that take the errors of all earlier ones from one product
_COLUMNS = 4096  # at a time, which bounds the memory
_Factored = tuple[jax.Array, jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Gptq:
    """The stage goes before the one that rounds with the `Fitting`'s scales."""

    nudges: Array  # int8, as [batch, K, N]
    unit: Array  # [batch, 1, N]

    name: ClassVar[str] = "gptq"
    cost: ClassVar[str] = "none"
    in_qwix: ClassVar[str | None] = "qwix.contrib.gptq"

    @classmethod
    def fit(cls, fitting: Fitting) -> tuple[Self, Fitting]:
        assert fitting.recipe and fitting.weight is not None and fitting.scales is not None
        w, grid = fitting.weight, weight_grid(fitting.recipe)
        spread = lambda each: grids.spread(each, block_of(grid, w), w.shape)
        arrays = w, jax.tree.map(spread, (fitting.scales, fitting.zero_points))
        order, feed = _factored(fitting.evidence.moment, DAMPING * (1 + fitting.is_weighed))
        of_outputs = fitting.evidence.gradient_moment
        if of_outputs is not None and not recipes.quantizes(fitting.recipe, "activation"):
            across = _factored(of_outputs, _OUTPUT_DAMPING)
            return cls(*_nudges_both_ways(*arrays, (order, feed), across, grid)), fitting
        runs = (slice(start, start + _COLUMNS) for start in range(0, w.shape[2], _COLUMNS))
        columns = lambda run: jax.tree.map(lambda each: each[..., run], arrays)
        parts = [_nudges(*columns(run), order, feed, grid) for run in runs]
        return cls(*(jnp.concatenate(part, axis=2) for part in zip(*parts, strict=True))), fitting

    def __call__(self, call: GemmCall, operands: Operands, proceed: Proceed) -> Product:
        return proceed(changed_weight(call, operands, Partial(Gptq.nudged, self)))

    def nudged(self, w: jax.Array) -> jax.Array:
        return w + self.nudges.astype(jnp.float32) * self.unit


@jax.jit
def _factored(moment: Array, damping: float) -> tuple[jax.Array, jax.Array]:
    """The channels, the strongest first, and how much of each earlier one's error each takes."""
    power, eye = jnp.diag(moment), jnp.eye(len(moment), dtype=jnp.float32)
    order = jnp.argsort(-power)
    damped = moment[order][:, order] / power.mean() + damping * eye
    upper = jnp.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    feed = (upper / jnp.diag(upper)[None]).T - eye
    return order, jnp.where(jnp.isfinite(feed).all(), feed, 0)  # A constant input teaches nothing.


@functools.partial(jax.jit, static_argnums=4)
def _nudges(
    w: jax.Array, scales: Scales, order: jax.Array, feed: jax.Array, grid: Grid
) -> tuple[jax.Array, jax.Array]:
    return _narrowed(-_errors(w, scales, order, feed, grid))


@functools.partial(jax.jit, static_argnums=4)
def _nudges_both_ways(
    w: jax.Array, scales: Scales, along: _Factored, across: _Factored, grid: Grid
) -> tuple[jax.Array, jax.Array]:
    """Rounds a share of the outputs at a time, and makes up for its errors in the later ones."""
    (order, feed), size = across, -(-w.shape[2] // _SHARES)
    spare = size * _SHARES - w.shape[2]
    feed = jnp.pad(feed, (0, spare))
    in_order = lambda a: jnp.pad(a[..., order], ((0, 0), (0, 0), (0, spare)))
    arrays = jax.tree.map(in_order, (w, scales))

    def share(index: jax.Array, errors: jax.Array) -> jax.Array:
        part = lambda a, axis=2: lax.dynamic_slice_in_dim(a, index * size, size, axis)
        (own, scale), taken = jax.tree.map(part, arrays), part(feed, 0)
        # Within a share no output can wait for another, so the feed among them is solved for.
        taken = solve_triangular(part(taken, 1), taken, lower=True, unit_diagonal=True)
        shift = errors @ taken.T
        new = _errors(own + shift, scale, *along, grid) - shift
        return lax.dynamic_update_slice_in_dim(errors, new, index * size, 2)

    errors = lax.fori_loop(0, _SHARES, share, jnp.zeros_like(arrays[0]))
    return _narrowed(-errors[..., jnp.argsort(order)])


def _errors(
    w: jax.Array, scales: Scales, order: jax.Array, feed: jax.Array, grid: Grid
) -> jax.Array:
    """The weight, less what it is rounded to."""
    batch, depth, width = w.shape
    spare = -depth % _RUN
    feed = jnp.pad(feed, (0, spare))
    in_order = lambda a: jnp.pad(a.swapaxes(0, 1).reshape(depth, -1)[order], ((0, spare), (0, 0)))
    rows, row_scales = jax.tree.map(in_order, (w, scales))

    def run(index: jax.Array, errors: jax.Array) -> jax.Array:
        start = index * _RUN
        part = lambda a: lax.dynamic_slice_in_dim(a, start, _RUN)
        taken, own, scale = jax.tree.map(part, (feed, rows, row_scales))
        aim, near = own + taken @ errors, lax.dynamic_slice_in_dim(taken, start, _RUN, 1)

        def channel(i: jax.Array, new: jax.Array) -> jax.Array:
            rounded = grid.rounded(aim[i] + near[i] @ new, *jax.tree.map(lambda a: a[i], scale))
            return new.at[i].set(own[i] - rounded)

        new = lax.fori_loop(0, _RUN, channel, jnp.zeros_like(own))
        return lax.dynamic_update_slice_in_dim(errors, new, start, 0)

    errors = lax.fori_loop(0, len(rows) // _RUN, run, jnp.zeros_like(rows))
    return errors[jnp.argsort(order)].reshape(depth, batch, width).swapaxes(0, 1)


def _narrowed(nudges: jax.Array) -> tuple[jax.Array, jax.Array]:
    unit = jnp.abs(nudges).max(1, keepdims=True) / 127
    return jnp.round(nudges / jnp.where(unit > 0, unit, 1)).astype(jnp.int8), unit
