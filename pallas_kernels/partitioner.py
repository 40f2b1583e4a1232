"""Puts a kernel on each device's own shard, once the compiler has decided how to split a tensor.

JAX's `custom_partitioning` would do it, but it lowers the kernel again for every tensor, and names
each call by an address, which keeps a program out of the compilation cache. Here a call is named by
what it computes, and lowered once for each way in which it is split.
"""

import dataclasses
import functools
import hashlib
import pathlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import compat, dispatch
from pallas_kernels.body import Given
from pallas_kernels.compat import Lowering, Partition, Results, Value
from pallas_kernels.pooling import ALONE, Across
from pallas_kernels.summary import AMAX, NOT_AMAX, Summarize
from pallas_kernels.tile import Arrays, Block, Ranks, Stack, covering, groups_of


@dataclasses.dataclass(frozen=True)
class TensorPass(dispatch.Work):
    """A body that reads one tensor, and gives either a summary or a tensor of the same shape."""

    ranks: Ranks
    # AMAX or NOT_AMAX, if a summary needs the tensor's amax, and is left to find it.
    first: Summarize | None

    def output_shape(self, block: Block, first: Sequence[int]) -> Sequence[int]:
        return first

    def with_amax(self, given: Sequence[Given], amax: jax.Array) -> Sequence[Given]:
        assert isinstance(self.body, Summarize)
        pairs = zip(given, self.body.quantizers, strict=True)
        return [own._replace(amax=amax) if q.needs_tensor_amax else own for own, q in pairs]

    def on_one_device(
        self,
        x: jax.Array,
        *numbers: jax.Array,
        shard: jax.Array | None = None,
        across: Across = ALONE,
    ) -> Arrays:
        shape, given = Stack(x, self.ranks).shape, self.given(numbers)
        given = given if shard is None else [own.on_shard(shard) for own in given]
        # As a matmul has it. For a reshape of our own, XLA:CPU would compute the tensor again.
        arrays = [x.reshape(shape[1:] if shape[0] == 1 else shape)]
        run = functools.partial(
            dispatch.run,
            shape=self.basis.padded(shape),
            arrays=arrays,
            impl=self.impl,
            basis=self.basis,
        )
        if self.first:
            ((amax,),) = run(AMAX, given=[])
            given = self.with_amax(given, across.amax(amax, self.first == NOT_AMAX))
        (y,) = run(self.body, given=given, across=across)
        return [y if self.body.totals else lax.slice(y, (0, 0, 0), shape).reshape(x.shape)]

    def on_shard(self, groups: np.ndarray, *operands: jax.Array) -> Arrays:
        """Each row of `groups` names the devices that hold the parts of one tensor."""
        if groups.shape[1] == 1:
            return self.on_one_device(*operands)
        parts = np.argsort(groups, axis=None).astype(np.int32) % groups.shape[1]
        part = jnp.asarray(parts)[lax.axis_index(compat.DEVICES)]
        across = Across((compat.DEVICES,), tuple(map(tuple, groups.tolist())))
        return self.on_one_device(*operands, shard=part, across=across)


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


_CALLS: dict[bytes, tuple[TensorPass, list[jax.ShapeDtypeStruct], compat.Compiler]] = {}


def lower(work: TensorPass, platform: str, ctx: Lowering, operands: Sequence[Value]) -> Results:
    types, compiler = compat.operand_types(ctx), compat.Compiler.of(ctx, platform)
    described = repr((work, types, platform, compiler.devices, jnp.result_type(float)))
    name = hashlib.sha256(_source_digest() + described.encode()).hexdigest()
    _CALLS[name.encode()] = work, types, compiler
    axes = [f"x{axis}" for axis in range(types[0].ndim)]
    members = axes[: work.mapped]
    result = [*members, "summary"] if work.body.totals else axes
    given = ", ".join(map(" ".join, [axes, *[members] * len(types[1:])]))
    rule = f"{given} -> {' '.join(result)}"
    return compat.partitioned_call(ctx, operands, name, rule, early=bool(work.body.totals))


@functools.lru_cache(1024)
def _partition(name: bytes, sharding: compat.XlaSharding) -> Partition:
    work, (x, *numbers), compiler = _CALLS[name]
    grid = compat.device_grid(sharding, x.ndim, compiler.devices)
    ranks = work.mapped + work.ranks[0], *work.ranks[1:]
    cut = cut_axes(x.shape, grid.shape, ranks, covering([*work.body.blocks, work.basis.block]))
    shards = [1 if axis in cut else count for axis, count in enumerate(grid.shape[:-1])]
    grid = np.moveaxis(grid, cut, range(-len(cut), 0)).reshape(*shards, -1)
    shard = x.update(shape=[extent // count for extent, count in zip(x.shape, shards, strict=True)])
    members = [number.update(shape=shard.shape[: work.mapped]) for number in numbers]
    leading = shards[: work.mapped]
    # For each member and copy, the devices that hold the tensor's parts.
    by_member = grid.reshape(*leading, -1, grid.shape[-1])
    groups = by_member.swapaxes(-1, -2).reshape(-1, by_member.shape[-2])
    on_shard = work.for_each_member(functools.partial(work.on_shard, groups))
    module = compiler.device_program(on_shard, [shard, *members])
    split = lambda *sizes: compat.grid_sharding(grid.reshape(*sizes, -1))
    result = split(*leading, 1) if work.body.totals else split(*shards)
    return module, [split(*shards), *[split(*leading)] * len(numbers)], result


compat.register_partitioner(_partition)
