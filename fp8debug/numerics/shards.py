"""Runs a kernel on each device's own shard, however the tensor is sharded.

Under a `shard_map` the view says how the tensor is split, and with explicit sharding its type
does. Otherwise only the compiler knows, and it asks through `custom_partitioning`. In each case
an axis is gathered only if its shards would cut a block in two.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning

from fp8debug import compat
from fp8debug.numerics.view import View
from pallas_kernels.dispatch import Implementation
from pallas_kernels.tile import Block

Axes = tuple[str, ...]
# (this shard as [batch, rows, columns], an int32 vector of settings, the mesh axes that split it)
Local = Callable[[jax.Array, jax.Array, Axes], jax.Array]


def stack_shards(vector: jax.Array, axes: Axes) -> jax.Array:
    """Every shard's vector, as rows. A sum, unlike a gather, is typed as equal on all shards."""
    rows = jnp.arange(lax.axis_size(axes))[:, None]
    return lax.psum(jnp.where(rows == lax.axis_index(axes), vector[None], 0), axes)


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


def gather(matrices: jax.Array, view: View, groups: Sequence[int] = (0, 1, 2)) -> jax.Array:
    """Joins a `shard_map`'s shards of `[batch, rows, columns]` along these of its axes."""
    for group in groups:
        if axes := view.meshes[group]:
            matrices = lax.all_gather(matrices, axes, axis=group, tiled=True)
    return matrices


def own_part(matrices: jax.Array, view: View, shape: Sequence[int]) -> jax.Array:
    """The inverse of `gather`, for a shard of this `[batch, rows, columns]` shape."""
    for group, (axes, size) in enumerate(zip(view.meshes, shape, strict=True)):
        if matrices.shape[group] != size:
            matrices = lax.dynamic_slice_in_dim(matrices, lax.axis_index(axes) * size, size, group)
    return matrices


@dataclasses.dataclass(frozen=True)
class OnShards:
    """Applies `local`, whose result is one vector for all shards or, if `elementwise`, a tensor."""

    local: Local
    view: View
    block: Block
    elementwise: bool = False
    impl: Implementation = "auto"

    def __call__(self, x: jax.Array, settings: jax.Array) -> jax.Array:
        x, settings = lax.stop_gradient((x, settings))
        sharding = jax.typeof(x).sharding
        if not (explicit := sharding.mesh.explicit_axes):
            return self._automatic(x, settings)
        result = sharding if self.elementwise else sharding.update(spec=jax.P())
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            if compat.manual_axes():
                automatic: Any = jax.sharding.auto_axes(self._manual, out_sharding=result)
                return automatic(x, settings)
            mesh, on_shard, out, ins = self._partition(sharding.mesh, [jax.typeof(x)], None)
            specs = {"in_specs": tuple(s.spec for s in ins), "out_specs": out.spec}
            mapped = jax.shard_map(
                on_shard, mesh=mesh, axis_names=set(explicit), check_vma=False, **specs
            )
            return jax.sharding.reshard(mapped(*jax.sharding.reshard((x, settings), ins)), result)

    def _automatic(self, x: jax.Array, settings: jax.Array) -> jax.Array:
        if compat.manual_axes():
            return self._manual(x, settings)
        one_device = jax.device_count() == 1 and jax.typeof(x).sharding.mesh.size <= 1
        if one_device or self.impl == "interpret":  # The interpreter's callbacks cannot be split.
            return self._on_shard(x, settings, ())
        partitioned = custom_partitioning(lambda x, settings: self._on_shard(x, settings, ()))
        factors = " ".join(f"x{axis}" for axis in range(x.ndim))
        rule = f"{factors}, settings -> {factors if self.elementwise else 'summary'}"
        partitioned.def_partition(
            self._partition,
            infer_sharding_from_operands=lambda *shapes: self._partition(*shapes)[2],
            sharding_rule=rule,
        )
        return jax.custom_batching.sequential_vmap(partitioned)(x, settings)

    def _on_shard(self, x: jax.Array, settings: jax.Array, axes: Axes) -> jax.Array:
        result = self.local(self.view.matrices(x), settings, axes)
        return self.view.restore(result, x.shape) if self.elementwise else result

    def _manual(self, x: jax.Array, settings: jax.Array) -> jax.Array:
        view, shape = self.view, self.view.shape(x.shape)
        cut = [group for group in (1, 2) if shape[group] % self.block[group - 1]]
        axes = tuple(axis for g, mesh in enumerate(view.meshes) if g not in cut for axis in mesh)
        result = self.local(gather(view.matrices(x), view, cut), settings, axes)
        return view.restore(own_part(result, view, shape), x.shape) if self.elementwise else result

    def _partition(self, mesh: Any, operands: Sequence[Any], _: Any) -> Any:
        x = operands[0]
        spec = [tuple(jax.tree.leaves(entry)) for entry in x.sharding.spec]
        spec += [()] * (x.ndim - len(spec))
        shards = lambda axis: math.prod(mesh.shape[name] for name in spec[axis])
        groups = self.view.batch, self.view.rows, self.view.columns
        for group, side in zip(groups, (1, *self.block), strict=True):
            run = 1  # how many neighbours in the matrix are also neighbours in a shard
            for axis in reversed(group):
                if x.shape[axis] % shards(axis) or run * x.shape[axis] // shards(axis) % side:
                    spec[axis] = ()
                run *= x.shape[axis] // shards(axis)
        axes = tuple(name for entry in spec for name in entry)
        split = jax.NamedSharding(mesh, jax.P(*(entry or None for entry in spec)))
        whole = jax.NamedSharding(mesh, jax.P())
        on_shard = lambda x, settings: self._on_shard(x, settings, axes)
        return mesh, on_shard, split if self.elementwise else whole, (split, whole)
