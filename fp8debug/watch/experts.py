"""Takes the tensors of a grouped product one expert at a time.

So no block or scale spans two experts, and rows past the groups count for nothing. An expert's rows
are copied into a buffer of a fixed size, whose spare rows hold what cannot change the answer.
"""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from fp8debug.numerics import shards
from fp8debug.numerics.view import View
from fp8debug.program.ir.dtypes import varying
from fp8debug.program.matmuls.geometry import Tensor
from pallas_kernels.tile import round_up

# What the spare rows hold: zeros, the mean, or the expert's rows again in blocks of this many.
Fill = Literal["zeros", "mean"] | int
_ROWS = 128  # Every block's height divides it.
_USUAL_SHARE = 4  # An expert with up to this many times its share of the rows gets a small buffer.


def one_expert(tensor: Tensor) -> Tensor:
    """One expert's matrix, or the largest buffer of its rows."""
    _, rows, columns = tensor.view.shape(tensor.type.shape)
    shape = (rows if tensor.view.batch else round_up(rows, _ROWS), columns)
    view = View((), (0,), (1,), (), tensor.view.row_mesh, tensor.view.column_mesh)
    type = jax.ShapeDtypeStruct(shape, tensor.type.dtype)
    return dataclasses.replace(tensor, type=type, view=view, experts=0)


def transformed(
    fn: Callable[[jax.Array, View], jax.Array],
    x: jax.Array,
    tensor: Tensor,
    offsets: jax.Array,
    dtype: DTypeLike,
) -> jax.Array:
    """`x` with each expert's part replaced by `fn` of it."""
    view, matrices = one_expert(tensor).view, _matrices(x, tensor)
    if tensor.view.batch:
        result = lax.map(lambda matrix: fn(matrix, view), matrices)
    else:

        def replace(done: jax.Array, bounds: jax.Array) -> tuple[jax.Array, None]:
            def within(size: int) -> jax.Array:
                rows = jnp.arange(size)
                places = jnp.where(rows < bounds[1] - bounds[0], bounds[0] + rows, len(done))
                part = fn(_buffer(matrices[0], bounds, size, "zeros"), view)
                return done.at[places].set(part, mode="drop")

            return _sized(within, bounds, tensor), None

        result, _ = lax.scan(replace, _like(matrices[0].astype(dtype), offsets), _bounds(offsets))
    result = tensor.view.restore(result, x.shape)
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(result, sharding) if any(sharding.spec) else result


def measured(
    fn: Callable[[jax.Array], jax.Array],
    x: jax.Array,
    tensor: Tensor,
    offsets: jax.Array,
    fill: Fill,
) -> jax.Array:
    """A row for each expert of any shard: its tokens, the rows that `fn` saw, and `fn`'s vector."""
    matrices, rows_mesh = _matrices(x, tensor), tensor.view.row_mesh

    def row(part: jax.Array, tokens: jax.Array | int) -> jax.Array:
        counts = varying(jnp.stack([tokens, len(part)]).astype(jnp.int32))
        counts = lax.psum(counts, rows_mesh) if rows_mesh else counts
        return jnp.concatenate(varying([counts, fn(part)]))

    def of_rows(bounds: jax.Array) -> jax.Array:
        within = lambda size: row(_buffer(matrices[0], bounds, size, fill), bounds[1] - bounds[0])
        return _sized(within, bounds, tensor)

    if tensor.view.batch:
        rows = lax.map(lambda matrix: row(matrix, len(matrix)), matrices)
    else:
        rows = lax.map(of_rows, _bounds(offsets))
    return lax.all_gather(rows, mesh, tiled=True) if (mesh := tensor.view.batch_mesh) else rows


def count(tensor: Tensor) -> int:
    """The experts of all shards."""
    return tensor.experts * int(np.prod([dict(tensor.mesh)[a] for a in tensor.view.batch_mesh]))


def without_spare_rows(x: jax.Array, tensor: Tensor, offsets: jax.Array) -> jax.Array:
    """`x` with zeros in the rows that belong to no expert."""
    if tensor.view.batch:
        return x
    rows = lax.broadcasted_iota(jnp.int32, x.shape, tensor.view.rows[0])
    return jnp.where((offsets[0] <= rows) & (rows < offsets[-1]), x, 0)


def _matrices(x: jax.Array, tensor: Tensor) -> jax.Array:
    return tensor.view.matrices(shards.replicated(jnp.asarray(x)))


def _bounds(offsets: jax.Array) -> jax.Array:
    offsets = shards.replicated(offsets).astype(jnp.int32)
    return jnp.stack([offsets[:-1], offsets[1:]], axis=1)


def _like(x: jax.Array, other: jax.Array) -> jax.Array:
    """Typed as varying over the `shard_map` axes of both."""
    return jnp.where(other[0] == other[0], x, x)


def _sized(fn: Callable[[int], jax.Array], bounds: jax.Array, tensor: Tensor) -> jax.Array:
    """`fn` of a buffer's size that is enough for these rows."""
    largest = one_expert(tensor).type.shape[0]
    usual = round_up(-(-_USUAL_SHARE * largest // tensor.experts), _ROWS)
    if usual >= largest:
        return fn(largest)
    tokens = varying(bounds[1] - bounds[0])
    if mesh := tuple(axis for axis, _ in tensor.mesh):  # Shards must take the same branch.
        tokens = lax.pmax(tokens, mesh)
    return lax.cond(tokens <= usual, lambda: fn(usual), lambda: fn(largest))


def _buffer(matrix: jax.Array, bounds: jax.Array, size: int, fill: Fill) -> jax.Array:
    tokens, rows = bounds[1] - bounds[0], jnp.arange(size)
    if isinstance(fill, int):
        rows %= jnp.maximum(-(-tokens // fill) * fill, 1)
    is_real = (rows < tokens)[:, None]
    part = jnp.where(is_real, matrix.at[bounds[0] + rows].get(mode="clip"), 0)
    if fill != "mean":
        return part
    part = part.astype(jnp.float32)
    return jnp.where(is_real, part, (part / jnp.maximum(tokens * part.shape[1], 1)).sum())
