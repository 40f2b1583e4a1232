"""A GEMM's tensors: their shapes, their matrix views, and how shards divide them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fp8debug import compat
from fp8debug.ir import walker
from fp8debug.ir.walker import Control
from fp8debug.matmuls.matmul import Matmul
from fp8debug.numerics import shards
from fp8debug.numerics.view import View
from pallas_kernels.tile import Shape

FORWARD = ("activation", "weight", "output")
BACKWARD = ("gradient", "dgrad", "wgrad")


@dataclasses.dataclass(frozen=True)
class Tensor:
    type: jax.ShapeDtypeStruct  # of one shard
    view: View
    mesh: tuple[tuple[str, int], ...] = ()  # the shard_map axes around it, with their sizes
    addends: tuple[str, ...] = ()  # mesh axes over which each shard holds only a term of a sum
    experts: int = 0  # on one shard, in a grouped product

    @property
    def shape(self) -> Shape:
        """Of the whole, as `[batch, rows, columns]`."""
        return shards.logical_shape(self.view, self.type.shape, dict(self.mesh))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def held_as(self, shape: Sequence[int], dtype: Any, view: View) -> "Tensor":
        """The same tensor where the program has it in another layout."""
        axes = {"batch": view.batch, "rows": view.rows, "columns": view.columns}
        type = jax.ShapeDtypeStruct(shape, dtype)
        return dataclasses.replace(self, type=type, view=dataclasses.replace(self.view, **axes))

    def completed(self, x: jax.Array) -> jax.Array:
        """This shard's part of the logical tensor."""
        return lax.psum(x.astype(jnp.float32), self.addends).astype(x.dtype) if self.addends else x

    def as_addend(self, x: jax.Array) -> jax.Array:
        """The inverse of `completed`: the first shard holds all of the sum."""
        return jnp.where(lax.axis_index(self.addends) == 0, x, 0) if self.addends else x

    @property
    def _growth(self) -> list[tuple[str, int | None]]:
        """Each mesh axis that splits the tensor with the axis that it splits, innermost first."""
        view, shape, found = self.view, self.type.shape, []
        for group, axes in enumerate((view.batch, view.rows, view.columns)):
            runs = {math.prod(shape[i] for i in axes[n:]): axes[n] for n in range(len(axes))[::-1]}
            found += [(name, runs.get(run)) for name, run in view.splits(group, view.shape(shape))]
        return sorted(found, key=lambda pair: pair[1] is None)

    def gathered(self, x: jax.Array) -> jax.Array:
        """The whole tensor, from `completed`. Shards of a group with no axis get a leading one."""
        for name, axis in self._growth:
            x = lax.all_gather(x, name, axis=axis or 0, tiled=axis is not None)
        return x

    @property
    def gathered_type(self) -> jax.ShapeDtypeStruct:
        shape, sizes = list(self.type.shape), dict(self.mesh)
        for name, axis in self._growth:
            if axis is None:
                shape.insert(0, sizes[name])
            else:
                shape[axis] *= sizes[name]
        return jax.ShapeDtypeStruct(shape, self.type.dtype)


def tensors_of(site: Matmul) -> dict[str, Tensor]:
    """All six, laid out as the forward product has them."""
    assert site.form
    ambient = jax.sharding.get_abstract_mesh()
    sizes = {axis: ambient.shape[axis] for axis in ambient.manual_axes}
    sizes |= {axis: size for loop in site.loops for axis, size in loop.mesh}
    sizes = {axis: size for axis, size in sizes.items() if axis not in site.stage_axes}
    in_order = lambda axes: tuple(axis for axis in sizes if axis in axes)
    x, w = (site.origins[side].varies for side in (1 - site.side, site.side))
    atoms = [site.operand(side) for side in (1 - site.side, site.side)]
    avals: list[Any] = [atom.aval for atom in (*atoms, site.eqn.outvars[0])]
    experts = avals[1].shape[site.views.second.batch[0]] if site.form.offsets else 0
    by_expert = _expert_axes(site) if experts else frozenset()
    m, n, k = in_order(x - w), in_order(w - x - by_expert), in_order(site.summed_over - by_expert)
    batch = in_order((x & w | by_expert) - set(k))
    unchecked, runs = _unchecked_axes(site), _runs(site, (batch, m, k), (batch, n, k))

    def pair(aval: Any, view: View, rows: Any, columns: Any, differs: Any) -> list[Tensor]:
        """A tensor and its cotangent. Copies of a value each get a term of its cotangent."""
        view = dataclasses.replace(
            view, batch_mesh=batch, row_mesh=rows, column_mesh=columns, runs=runs
        )
        type = jax.ShapeDtypeStruct(aval.shape, aval.dtype)
        value = Tensor(type, view, tuple(sizes.items()), experts=experts)
        copies = (compat.varying_axes(aval) | unchecked) - differs - by_expert
        return [value, dataclasses.replace(value, addends=in_order(copies))]

    activation, dgrad = pair(avals[0], site.views.first, m, k, x)
    weight, wgrad = pair(avals[1], site.views.second, n, k, w)
    output, gradient = pair(avals[2], site.views.result, m, n, x | w)
    tensors = activation, weight, dataclasses.replace(output, addends=k), gradient, dgrad, wgrad
    return dict(zip(FORWARD + BACKWARD, tensors, strict=True))


def _runs(site: Matmul, *meshes: Sequence[Sequence[str]]) -> tuple[tuple[str, int], ...]:
    """For `View.runs`, from the mesh axes of each group of the activation and of the weight."""
    known: dict[str, int] = dict.fromkeys(compat.pmap_axes(), -1)  # Those lie outside all axes.
    unknown: set[str] = set()
    operands = zip((1 - site.side, site.side), site.views, meshes, strict=False)
    for side, view, groups in operands:
        shape, splits = site.operand(side).aval.shape, site.splits[side]
        for axes, names in zip((view.batch, view.rows, view.columns), groups, strict=True):
            for name, axis in reversed([*splits.items()]):
                if name in names and axis in axes:
                    known.setdefault(name, math.prod(shape[i] for i in axes[axes.index(axis) :]))
            if sum(shape[axis] != 1 for axis in axes) > 1:
                unknown.update(names)
    placed = sorted(((name, run) for name, run in known.items() if run > 0), key=lambda p: p[1])
    return *placed, *((name, 0) for name in sorted(unknown - known.keys()))


def _expert_axes(site: Matmul) -> frozenset[str]:
    """The mesh axes whose shards hold different experts."""
    weight = site.origins[site.side].weight
    split = weight and weight.axes[site.views.second.batch[0]].split
    return frozenset(split.mesh_axes if split else ())


def _unchecked_axes(site: Matmul) -> frozenset[str]:
    """Those of `shard_map(check_vma=False)`, where every value counts as varying."""
    around = () if compat.tracks_varying_axes() else compat.manual_axes()
    maps = (f.eqn for f in site.scope.within(Control.SHARDS) if not f.eqn.params["check_vma"])
    return frozenset(around).union(*map(walker.shard_axes, maps))
