"""The two summaries that are arrays: a histogram of exponents, and each channel's amax.

Both are plain XLA on every backend, since a Mosaic tile body can neither scatter nor keep a
total for each column.
"""

import dataclasses
import functools
from types import ModuleType

import jax
import jax.numpy as jnp
from jax import lax

from fp8debug.numerics import shards
from fp8debug.numerics.measures import Array
from fp8debug.numerics.view import View
from pallas_kernels import dispatch, floats
from pallas_kernels.pooling import WORD
from pallas_kernels.terms import Term
from pallas_kernels.tile import ELEMENT, Shape, Stack

# Bin 0 counts zeros, 1 subnormals, 256 Inf and NaN, and i those in [2^(i-128), 2^(i-127)).
BINS = 257
_LANES = 256  # copies of the histogram, so that neighbours do not contend for one counter


def _magnitudes(x: jax.Array) -> jax.Array:
    return floats.bits(x.astype(jnp.float32)) & floats.MAGNITUDE


@dataclasses.dataclass(frozen=True)
class Histogram:
    view: View
    shape: Shape
    pooled_size = 2 * BINS

    def measure(self, x: jax.Array) -> jax.Array:
        stored = dataclasses.replace(View.of(x.ndim), row_mesh=sum(self.view.meshes, ()))
        return shards.OnShards(self._count, stored, ELEMENT)(x, jnp.zeros(1, jnp.int32))

    def _count(self, x: Stack, _: jax.Array, axes: shards.Axes) -> jax.Array:
        magnitude = _magnitudes(x.array)
        bins = (magnitude >> 23) + (magnitude != 0)
        places = (lax.broadcasted_iota(jnp.int32, bins.shape, i) for i in range(bins.ndim))
        lane = functools.reduce(lambda outer, inner: 17 * outer + inner, places, 0) % _LANES
        counts = (
            jnp.zeros(_LANES * BINS, jnp.int32)
            .at[lane * BINS + bins]
            .add(1, mode="promise_in_bounds")
        )
        counts = counts.reshape(_LANES, BINS)
        high, low = (part.sum(0, dtype=jnp.int32) for part in (counts >> 12, counts & 0xFFF))
        high, low = lax.psum((high, low), axes) if axes else (high, low)
        low += (high & 0xFFF) << 12
        return jnp.concatenate([(high >> 12) + low // WORD, low % WORD])

    def merge(self, summaries: jax.Array) -> jax.Array:
        high, low = jnp.split(summaries.sum(0), 2)
        return jnp.concatenate([high + low // WORD, low % WORD])

    def read(self, summary: Array, xp: ModuleType) -> dict[Term, tuple[Array, Array]]:
        return {Term("histogram"): (summary[:BINS], summary[BINS:])}


@dataclasses.dataclass(frozen=True)
class Channels:
    view: View
    shape: Shape

    @property
    def pooled_size(self) -> int:
        return self.shape[2]

    def measure(self, x: jax.Array) -> jax.Array:
        view = self.view
        dispatch.check_axes(self.shape)
        amax = _magnitudes(x).transpose(view.order).max(range(len(view.batch + view.rows)))
        amax = shards.replicated(amax)
        if others := view.batch_mesh + view.row_mesh:
            amax = lax.pmax(amax, others)
        if view.column_mesh:
            every = jnp.arange(self.shape[2]).reshape(1, 1, -1)
            own = shards.own_part(every, view, (1, 1, amax.size)).reshape(-1)
            placed = jnp.zeros(every.size, jnp.int32).at[own].set(amax.reshape(-1))
            amax = lax.pmax(placed, view.column_mesh)
        return amax.reshape(-1)

    def merge(self, summaries: jax.Array) -> jax.Array:
        return summaries.max(0)

    def read(self, summary: Array, xp: ModuleType) -> dict[Term, Array]:
        return {Term("channels"): summary.view(jnp.float32)}


ARRAYS: dict[object, type[Histogram | Channels]] = {"histogram": Histogram, "channels": Channels}
