"""Puts a kernel on each device's own shard, once the compiler has decided how to split a tensor.

JAX's `custom_partitioning` would do it, but it lowers the kernel again for every tensor, and names
each call by an address, which keeps a program out of the compilation cache. Here a call is named by
what it computes, and lowered once for each way in which it is split.
"""

import dataclasses
import functools
import hashlib
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import compat, dispatch
from pallas_kernels.basis import Basis
from pallas_kernels.casting import Given
from pallas_kernels.dispatch import Implementation
from pallas_kernels.summary import Summarize, over_mesh
from pallas_kernels.tile import Block, Body, Ranks, Stack, covering, groups_of

_DEVICES = "devices"


@dataclasses.dataclass(frozen=True)
class TensorPass:
    """A body that reads one tensor, and gives either a summary or a tensor of the same shape."""

    body: Body
    ranks: Ranks
    basis: Basis
    tree: Any  # of the body's scalars, which follow the tensor as operands
    impl: Implementation
    mapped: int = 0  # leading axes that `vmap` added: each member is a tensor of its own

    def on_one_device(self, x: jax.Array, *numbers: jax.Array) -> jax.Array:
        shape, scalars = Stack(x, self.ranks).shape, self.tree.unflatten(numbers)
        (result,) = dispatch.run(
            self.body, self.basis.padded(shape), [x.reshape(shape)], scalars, self.impl, self.basis
        )
        return result if self.body.totals else lax.slice(result, (0, 0, 0), shape).reshape(x.shape)

    def for_each_member(self, function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return functools.reduce(lambda f, _: jax.vmap(f), range(self.mapped), function)


def cut_axes(shape: Sequence[int], shards: Sequence[int], ranks: Ranks, block: Block) -> list[int]:
    """The axes that must be gathered: their shards differ in size, or cut a block in two."""
    cut = []
    for group, side in zip(groups_of(ranks), (1, *block), strict=True):
        run = 1  # how many neighbours in the matrix are also neighbours in a shard
        for axis in reversed(group):
            if shape[axis] % shards[axis] or run * shape[axis] // shards[axis] % side:
                cut.append(axis)
            run *= shape[axis] if axis in cut else shape[axis] // shards[axis]
    return cut


@functools.cache
def _source_digest() -> bytes:
    """Another version of the kernels must not find this one's programs in the cache."""
    files = sorted(pathlib.Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


@dataclasses.dataclass(frozen=True, eq=False)
class _Unpartitioned:
    work: TensorPass
    types: tuple[jax.ShapeDtypeStruct, ...]
    platform: str
    backend: Any
    devices: int


_CALLS: dict[bytes, _Unpartitioned] = {}


def lower(work: TensorPass, platform: str, ctx: Any, operands: Sequence[Any]) -> Any:
    types = tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in ctx.avals_in)
    module = ctx.module_context
    devices = module.axis_context.num_devices
    described = repr((work, types, platform, devices, jax.config.jax_enable_x64))  # pyright: ignore
    name = hashlib.sha256(_source_digest() + described.encode()).hexdigest()
    _CALLS[name.encode()] = _Unpartitioned(work, types, platform, module.backend, devices)
    axes = [f"x{axis}" for axis in range(types[0].ndim)]
    members = axes[: work.mapped]
    result = [*members, "summary"] if work.body.totals else axes
    given = ", ".join(map(" ".join, [axes, *[members] * len(types[1:])]))
    return compat.partitioned_call(ctx, operands, name, f"{given} -> {' '.join(result)}")


@functools.lru_cache(1024)
def _partition(name: bytes, sharding: Any) -> tuple[bytes, list[Any], Any]:
    """The program of one device, and how its operands and its result are split."""
    call = _CALLS[name]
    work, (x, *numbers) = call.work, call.types
    grid = compat.device_grid(sharding, x.ndim, call.devices)
    ranks = work.mapped + work.ranks[0], *work.ranks[1:]
    cut = cut_axes(x.shape, grid.shape, ranks, covering([*work.body.blocks, work.basis.block]))
    shards = [1 if axis in cut else count for axis, count in enumerate(grid.shape[:-1])]
    grid = np.moveaxis(grid, cut, range(-len(cut), 0)).reshape(*shards, -1)
    shard = x.update(shape=[extent // count for extent, count in zip(x.shape, shards, strict=True)])
    members = [number.update(shape=shard.shape[: work.mapped]) for number in numbers]
    # For each member and copy, the devices that hold the tensor's parts.
    by_member = grid.reshape(*shards[: work.mapped], -1, grid.shape[-1])
    groups = by_member.swapaxes(-1, -2).reshape(-1, by_member.shape[-2])
    module = compat.device_program(
        work.for_each_member(functools.partial(_on_shard, work, groups)),
        [shard, *members],
        _DEVICES,
        call.devices,
        call.platform,
        call.backend,
    )
    split = lambda *sizes: compat.grid_sharding(grid.reshape(*sizes, -1))
    leading = shards[: work.mapped]
    result = split(*leading, 1) if work.body.totals else split(*shards)
    return module, [split(*shards), *[split(*leading)] * len(numbers)], result


def _on_shard(work: TensorPass, groups: np.ndarray, x: jax.Array, *numbers: jax.Array) -> jax.Array:
    if groups.shape[1] == 1:
        return work.on_one_device(x, *numbers)
    parts = np.argsort(groups, axis=None).astype(np.int32) % groups.shape[1]
    part = jnp.asarray(parts)[lax.axis_index(_DEVICES)]
    is_given = lambda node: isinstance(node, Given)
    given = jax.tree.map(lambda g: g.on_shard(part), work.tree.unflatten(numbers), is_leaf=is_given)
    result = work.on_one_device(x, *jax.tree.leaves(given))
    if not isinstance(work.body, Summarize):
        return result
    return work.body.merge(result[None], over_mesh(_DEVICES, groups.tolist()))


compat.register_partitioner(_partition)
