"""A GEMM's tensors: their shapes, their matrix views, and how shards divide them."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.typing import DTypeLike

from fp8debug import compat
from fp8debug.numerics import shards
from fp8debug.numerics.view import View
from fp8debug.program.ir import containers
from fp8debug.program.ir.containers import Control
from fp8debug.program.matmuls.matmul import Matmul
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

    def held_as(self, shape: Sequence[int], dtype: DTypeLike, view: View) -> "Tensor":
        """The same tensor where the program has it in another layout."""
        axes = {"batch": view.batch, "rows": view.rows, "columns": view.columns}
        view = dataclasses.replace(self.view, **axes)
        # A gradient for each example has the vmapped axis in its batch, with what splits that axis.
        _, rows, _ = view.shape(shape)
        runs = ((name, run) for name, run in view.runs if name in view.row_mesh)
        outer = {name: run // rows for name, run in runs if run > rows}
        if outer and view.batch:
            view = dataclasses.replace(
                view,
                batch_mesh=(*view.batch_mesh, *outer),
                row_mesh=tuple(name for name in view.row_mesh if name not in outer),
                runs=tuple((dict(view.runs) | outer).items()),
            )
        return dataclasses.replace(self, type=jax.ShapeDtypeStruct(shape, dtype), view=view)

    def completed(self, x: jax.Array) -> jax.Array:
        """This shard's part of the logical tensor."""
        return lax.psum(x.astype(jnp.float32), self.addends).astype(x.dtype) if self.addends else x

    def as_addend(self, x: jax.Array) -> jax.Array:
        """The inverse of `completed`: the first shard holds all of the sum."""
        return jnp.where(lax.axis_index(self.addends) == 0, x, 0) if self.addends else x

    def _grown(self) -> tuple[list[int], list[str]]:
        """The shape of all shards, and the mesh axes that split a group with no axis."""
        view, shape, leading = self.view, list(self.type.shape), []
        for group, axes in enumerate((view.batch, view.rows, view.columns)):
            for name, run in view.splits(group, view.shape(self.type.shape)):
                suffixes = {
                    a: math.prod(self.type.shape[i] for i in axes[n:]) for n, a in enumerate(axes)
                }
                if holding := [axis for axis in axes if suffixes[axis] >= run]:
                    shape[min(holding, key=suffixes.__getitem__)] *= dict(self.mesh)[name]
                else:
                    leading.append(name)
        return shape, leading

    def gathered(self, x: jax.Array) -> jax.Array:
        """The whole tensor, from `completed`."""
        view, (shape, leading) = self.view, self._grown()
        if groups := [g for g, rank in enumerate(view.ranks) if rank and view.meshes[g]]:
            x = view.restore(shards.gather(view.matrices(x), view, groups), shape)
        return functools.reduce(lax.all_gather, leading, x)

    @property
    def gathered_type(self) -> jax.ShapeDtypeStruct:
        shape, leading = self._grown()
        sizes = (dict(self.mesh)[name] for name in reversed(leading))
        return jax.ShapeDtypeStruct((*sizes, *shape), self.type.dtype)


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
    avals = [atom.aval for atom in (*atoms, site.eqn.outvars[0])]
    experts = avals[1].shape[site.views.second.batch[0]] if site.form.offsets else 0
    by_expert = _expert_axes(site) if experts else frozenset()
    m, n, k = (
        in_order(x - w),
        in_order(w - x - by_expert),
        in_order(_contracted_axes(site) - by_expert),
    )
    batch = in_order((x & w | by_expert) - set(k))
    unchecked, runs = _unchecked_axes(site), _runs(site, (batch, m, k), (batch, n, k))

    def pair(
        aval: ShapedArray,
        view: View,
        rows: tuple[str, ...],
        columns: tuple[str, ...],
        differs: frozenset[str],
    ) -> list[Tensor]:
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
    known: dict[str, int] = {}
    unknown: dict[str, int] = {}
    operands = zip((1 - site.side, site.side), site.views, meshes, strict=False)
    for side, view, groups in operands:
        shape, splits = site.operand(side).aval.shape, site.splits[side]
        for axes, names in zip((view.batch, view.rows, view.columns), groups, strict=True):
            suffix = {axis: math.prod(shape[i] for i in axes[n:]) for n, axis in enumerate(axes)}
            own = reversed([item for item in splits.items() if item[1].axis in axes])
            runs = {key: suffix[at.axis] // at.repeats for key, at in own}
            known = {str(key): run for key, run in runs.items() if key in names} | known
            possible = {suffix[axis] for axis in axes if shape[axis] != 1}
            possible |= {run for key, run in runs.items() if not isinstance(key, str)}
            if names and len(possible) > 1:
                unknown |= dict.fromkeys(names, -math.gcd(*possible))
    told = {*known, *compat.pmap_axes()}  # Those of a pmap lie outside all axes.
    placed = sorted(known.items(), key=lambda pair: pair[1])
    return *placed, *(pair for pair in unknown.items() if pair[0] not in told)


def _contracted_axes(site: Matmul) -> frozenset[str]:
    """The mesh axes that the product is summed over, if they may split its contraction."""
    operands = zip((1 - site.side, site.side), site.views, strict=False)
    splits = ((item, view) for side, view in operands for item in site.splits[side].items())
    return site.summed_over - {key for (key, at), view in splits if at.axis not in view.columns}


def _expert_axes(site: Matmul) -> frozenset[str]:
    """The mesh axes whose shards hold different experts."""
    weight = site.origins[site.side].weight
    split = weight and weight.axes[site.views.second.batch[0]].split
    return frozenset(split.mesh_axes if split else ())


def _unchecked_axes(site: Matmul) -> frozenset[str]:
    """Those of `shard_map(check_vma=False)`, where every value counts as varying."""
    around = () if compat.tracks_varying_axes() else compat.manual_axes()
    maps = (f.eqn for f in site.scope.within(Control.SHARDS) if not f.eqn.params["check_vma"])
    return frozenset(around).union(*map(containers.shard_axes, maps))
