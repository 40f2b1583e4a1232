"""Runs a kernel on each device's own shard, however the tensor is sharded.

Under a `shard_map` the view says how the tensor is split, and with explicit sharding its type
does. Otherwise only the compiler knows, and it asks through `custom_partitioning`. In each case
an axis is gathered only if its shards would cut a block in two.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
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


def _named(sharding: jax.sharding.Sharding, ndim: int) -> jax.NamedSharding:
    """The compiler's sharding, on a mesh made for it.

    The user's mesh may not do: the compiler can split one of its axes over two of the tensor's.
    Devices in no regular order get some other sharding, to which the compiler then moves the data.
    """
    slices = sharding.devices_indices_map((sharding.num_devices,) * ndim)
    starts = np.array([[part.start or 0 for part in parts or ()] for parts in slices.values()])
    sizes, steps = {}, {}  # of each mesh axis, from the innermost: how far a neighbour's shard lies
    while len(starts) > 1:
        moves, name = starts - starts[0], f"axis{len(sizes)}"
        is_even = (moves == np.outer(range(len(starts)), moves[1])).all(1)
        fitting = (n for n in range(len(starts), 1, -1) if is_even[:n].all())
        sizes[name] = next((n for n in fitting if len(starts) % n == 0), len(starts))
        steps[name] = moves[1] * (np.count_nonzero(moves[1]) == 1)
        starts = starts[:: sizes[name]]
    names = tuple(reversed(sizes))
    mesh = jax.sharding.Mesh(np.reshape(list(slices), [sizes[name] for name in names]), names)

    def splitting(axis: int) -> Axes:
        found = sorted((step[axis], name) for name, step in steps.items() if step[axis])
        return tuple(name for _, name in reversed(found))

    return jax.NamedSharding(mesh, jax.P(*(splitting(axis) or None for axis in range(ndim))))


@dataclasses.dataclass(frozen=True)
class OnShards:
    """Applies `local`, whose result is one vector for all shards or, if `elementwise`, a tensor."""

    local: Local
    view: View
    block: Block
    elementwise: bool = False
    impl: Implementation = "auto"
    mapped: int = 0  # leading axes that `vmap` added: each member is a tensor of its own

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
            mesh, on_shard, out, ins = self._partition(x.shape, sharding)
            specs = {"in_specs": tuple(s.spec for s in ins), "out_specs": out.spec}
            mapped = jax.shard_map(
                on_shard, mesh=mesh, axis_names=set(explicit), check_vma=False, **specs
            )
            return jax.sharding.reshard(mapped(*jax.sharding.reshard((x, settings), ins)), result)

    def _automatic(self, x: jax.Array, settings: jax.Array) -> jax.Array:
        if compat.manual_axes():
            return self._manual(x, settings)
        if self.impl == "interpret":  # The interpreter's callbacks cannot be split.
            return self._on_shard(x, settings, ())
        return self._partitioned(x, settings)

    def _partitioned(self, x: jax.Array, settings: jax.Array) -> jax.Array:
        """Only lowering knows how many devices a program is for. For one, this is a plain call."""
        partitioned = custom_partitioning(lambda x, settings: self._on_shard(x, settings, ()))
        factors = [f"x{axis}" for axis in range(x.ndim)]
        tensor, leading = " ".join(factors), " ".join(factors[: self.mapped])
        result = tensor if self.elementwise else f"{leading} summary"

        def partition(_mesh: Any, operands: Sequence[Any], _result: Any) -> Any:
            sharding = _named(operands[0].sharding, len(factors))
            mesh, on_shard, *shardings = self._partition(operands[0].shape, sharding)

            def without_mesh(x: jax.Array, settings: jax.Array) -> jax.Array:
                # The compiler traces this: under an explicit mesh it would gain constraints.
                with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                    return on_shard(x, settings)

            return mesh, without_mesh, *shardings

        partitioned.def_partition(
            partition,
            infer_sharding_from_operands=lambda *types: partition(*types)[2],
            decode_shardings=False,
            sharding_rule=f"{tensor}, {leading} settings -> {result}",
        )
        batchable = jax.custom_batching.custom_vmap(partitioned)
        batchable.def_vmap(self._batched)
        return batchable(x, settings)

    def _batched(self, size: int, batched: Sequence[bool], *operands: jax.Array) -> Any:
        x, settings = (
            operand if has_axis else lax.broadcast(operand, (size,))
            for operand, has_axis in zip(operands, batched, strict=True)
        )
        return dataclasses.replace(self, mapped=self.mapped + 1)._partitioned(x, settings), True

    def _on_shard(self, x: jax.Array, settings: jax.Array, axes: Axes) -> jax.Array:
        if self.mapped:
            member = dataclasses.replace(self, mapped=self.mapped - 1)
            return jax.vmap(functools.partial(member._on_shard, axes=axes))(x, settings)
        result = self.local(self.view.matrices(x), settings, axes)
        return self.view.restore(result, x.shape) if self.elementwise else result

    def _manual(self, x: jax.Array, settings: jax.Array) -> jax.Array:
        view, shape = self.view, self.view.shape(x.shape)
        cut = [group for group in (1, 2) if shape[group] % self.block[group - 1]]
        axes = tuple(axis for g, mesh in enumerate(view.meshes) if g not in cut for axis in mesh)
        result = self.local(gather(view.matrices(x), view, cut), settings, axes)
        return view.restore(own_part(result, view, shape), x.shape) if self.elementwise else result

    def _partition(self, shape: Sequence[int], sharding: jax.NamedSharding) -> Any:
        mesh, spec = sharding.mesh, [tuple(jax.tree.leaves(entry)) for entry in sharding.spec]
        spec += [()] * (len(shape) - len(spec))
        shards = lambda axis: math.prod(mesh.shape[name] for name in spec[axis])
        groups = [range(-self.mapped, 0), self.view.batch, self.view.rows, self.view.columns]
        for group, side in zip(groups, (1, 1, *self.block), strict=True):
            run = 1  # how many neighbours in the matrix are also neighbours in a shard
            for axis in (self.mapped + axis for axis in reversed(group)):
                if shape[axis] % shards(axis) or run * shape[axis] // shards(axis) % side:
                    spec[axis] = ()
                run *= shape[axis] // shards(axis)
        axes = tuple(name for entry in spec[self.mapped :] for name in entry)
        split = jax.NamedSharding(mesh, jax.P(*(entry or None for entry in spec)))
        whole = jax.NamedSharding(mesh, jax.P(*split.spec[: self.mapped]))
        on_shard = lambda x, settings: self._on_shard(x, settings, axes)
        return mesh, on_shard, split if self.elementwise else whole, (split, whole)
