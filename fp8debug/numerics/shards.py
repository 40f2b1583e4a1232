"""Runs a pass on each shard of a tensor, where the program says how that is split.

Under a `shard_map` the view says so, and with explicit sharding the tensor's type. The rest is
left to `pallas_kernels.sharded`. An axis is gathered only if its shards cut a block.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from fp8debug import compat
from fp8debug.numerics.view import View
from pallas_kernels.partitioner import cut_axes
from pallas_kernels.tile import Block, Stack

Axes = tuple[str, ...]
# (this shard, an int32 vector of settings, the mesh axes that split the tensor)
Local = Callable[[Stack, jax.Array, Axes], jax.Array]


def replicated(x: jax.Array) -> jax.Array:
    """`x` on every device, if its type says that it is sharded."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


def logical_shape(view: View, shape: Sequence[int], sizes: dict[str, int]) -> tuple[int, int, int]:
    """The `[batch, rows, columns]` of the whole tensor, of which `shape` is one shard's."""
    shards = lambda axes: math.prod(sizes[axis] for axis in axes)
    batch, rows, columns = view.shape(shape)
    return (
        batch * shards(view.batch_mesh),
        rows * shards(view.row_mesh),
        columns * shards(view.column_mesh),
    )


def _in_runs(matrices: jax.Array, group: int, run: int) -> jax.Array:
    return matrices.reshape(*matrices.shape[:group], -1, run, *matrices.shape[group + 1 :])


def _joined(runs: jax.Array, group: int) -> jax.Array:
    return lax.collapse(runs, group, group + 2)


def gather(matrices: jax.Array, view: View, groups: Sequence[int] = (0, 1, 2)) -> jax.Array:
    """Joins a `shard_map`'s shards of `[batch, rows, columns]` along these of its axes."""
    shape = matrices.shape
    for group in groups:
        grown = 1
        for name, run in view.splits(group, shape):
            runs = _in_runs(matrices, group, run * grown)
            matrices = _joined(lax.all_gather(runs, name, axis=group + 1, tiled=True), group)
            grown *= lax.axis_size(name)
    return matrices


def own_part(matrices: jax.Array, view: View, shape: Sequence[int]) -> jax.Array:
    """The inverse of `gather`, for a shard of this `[batch, rows, columns]` shape."""
    for group in (group for group in range(3) if matrices.shape[group] != shape[group]):
        grown = lax.axis_size(view.meshes[group])
        for name, run in reversed(view.splits(group, shape)):
            runs = _in_runs(matrices, group, run * grown)
            grown //= lax.axis_size(name)
            start = lax.axis_index(name) * (run * grown)
            matrices = _joined(lax.dynamic_slice_in_dim(runs, start, run * grown, group + 1), group)
    return matrices


@dataclasses.dataclass(frozen=True)
class OnShards:
    """Applies `local`, whose result is one vector for all shards or, if `elementwise`, a tensor."""

    local: Local
    view: View
    block: Block
    elementwise: bool = False

    def __call__(self, x: jax.Array, settings: jax.Array) -> jax.Array:
        x, settings = lax.stop_gradient((x, settings))
        sharding = jax.typeof(x).sharding
        if not sharding.mesh.explicit_axes:
            return self._manual(x, settings)
        result = sharding if self.elementwise else sharding.update(spec=jax.P())
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            if compat.manual_axes():
                automatic: Any = jax.sharding.auto_axes(self._manual, out_sharding=result)
                return automatic(x, settings)
            return jax.sharding.reshard(self._explicit(x, settings, sharding), result)

    def _on_shard(self, x: jax.Array, settings: jax.Array, axes: Axes) -> jax.Array:
        result = self.local(self.view.stack(x), settings, axes)
        return self.view.restore(result, x.shape) if self.elementwise else result

    def _manual(self, x: jax.Array, settings: jax.Array) -> jax.Array:
        view, shape = self.view, self.view.shape(x.shape)
        cut = [g for g in (1, 2) if view.cuts(g, x.shape, self.block[g - 1])]
        axes = tuple(axis for g, mesh in enumerate(view.meshes) if g not in cut for axis in mesh)
        if not cut:
            return self._on_shard(x, settings, axes)
        result = self.local(Stack(gather(view.matrices(x), view, cut)), settings, axes)
        return view.restore(own_part(result, view, shape), x.shape) if self.elementwise else result

    def _explicit(
        self, x: jax.Array, settings: jax.Array, sharding: jax.NamedSharding
    ) -> jax.Array:
        mesh, order = sharding.mesh, self.view.order
        spec = [tuple(jax.tree.leaves(entry)) for entry in sharding.spec]
        shards = [math.prod(mesh.shape[name] for name in spec[axis]) for axis in order]
        for cut in cut_axes([x.shape[i] for i in order], shards, self.view.ranks, self.block):
            spec[order[cut]] = ()
        specs = jax.P(*(entry or None for entry in spec)), jax.P()
        mapped = jax.shard_map(
            lambda x, settings: self._on_shard(x, settings, sum(spec, ())),
            mesh=mesh,
            in_specs=specs,
            out_specs=specs[0 if self.elementwise else 1],
            axis_names=set(mesh.explicit_axes),
            check_vma=False,
        )
        return mapped(*jax.sharding.reshard((x, settings), specs))
