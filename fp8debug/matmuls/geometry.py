"""The six tensors of a site: their shapes, their matrix views, and how shards divide them."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fp8debug.matmuls.sites import Matmul
from fp8debug.numerics import shards
from fp8debug.numerics.view import View
from pallas_kernels.tile import Shape

FORWARD = ("activation", "weight", "output")
# Each backward tensor is the cotangent of a forward one.
COTANGENT = {"output": "gradient", "activation": "dgrad", "weight": "wgrad"}


@dataclasses.dataclass(frozen=True)
class Tensor:
    type: jax.ShapeDtypeStruct  # of one shard
    view: View
    shape: Shape  # of the whole, as [batch, rows, columns]
    addends: tuple[str, ...] = ()  # mesh axes over which each shard holds only a term of a sum

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def completed(self, x: jax.Array) -> jax.Array:
        """This shard's part of the logical tensor, in a dtype that the kernels take."""
        x = x.astype(self.type.dtype)
        return lax.psum(x.astype(jnp.float32), self.addends).astype(x.dtype) if self.addends else x

    def gathered(self, x: jax.Array) -> jax.Array:
        """The whole tensor, from `completed`. The outermost axis of each group grows."""
        groups = self.view.batch, self.view.rows, self.view.columns
        for axes, mesh in zip(groups, self.view.meshes, strict=True):
            if mesh:
                x = lax.all_gather(x, mesh, axis=axes[0] if axes else 0, tiled=bool(axes))
        return x

    @property
    def gathered_type(self) -> jax.ShapeDtypeStruct:
        shape, groups = list(self.type.shape), (self.view.batch, self.view.rows, self.view.columns)
        leading = []
        for axes, whole, part in zip(groups, self.shape, self.view.shape(shape), strict=True):
            if axes and part:
                shape[axes[0]] *= whole // part
            elif whole != part:
                leading.insert(0, whole)
        return jax.ShapeDtypeStruct((*leading, *shape), self.type.dtype)


def tensors_of(matmul: Matmul) -> dict[str, Tensor]:
    ambient = jax.sharding.get_abstract_mesh()
    sizes = {axis: ambient.shape[axis] for axis in ambient.manual_axes}
    for loop in matmul.loops:
        sizes |= dict(zip(loop.mesh_axes, loop.mesh_sizes, strict=True))
    in_order = lambda axes: tuple(axis for axis in sizes if axis in axes)
    x, w = (matmul.operands[side].varies for side in (1 - matmul.side, matmul.side))
    m, n, k = in_order(x - w), in_order(w - x), in_order(matmul.summed_over)
    batch = in_order((x & w) - matmul.summed_over)

    def tensor(atom: Any, view: View, rows: Any, columns: Any, addends: Any = ()) -> Tensor:
        view = dataclasses.replace(view, batch_mesh=batch, row_mesh=rows, column_mesh=columns)
        shape, dtype = atom.aval.shape, jnp.float32 if matmul.audit else atom.aval.dtype
        whole = shards.logical_shape(view, shape, sizes)
        return Tensor(jax.ShapeDtypeStruct(shape, dtype), view, whole, addends)

    eqn, views = matmul.eqn, matmul.views
    activation = eqn.invars[1 - matmul.side], views.activation, m, k
    weight = eqn.invars[matmul.side], views.weight, n, k
    output: Any = eqn.outvars[0], views.output, m, n
    result: Any = (matmul.audit.eqn if matmul.audit else eqn).outvars[0]
    if result.aval.shape != output[0].aval.shape:
        output = result, View.of(result.aval.ndim), m, n  # The product is a sum over tiles.
    return {
        "activation": tensor(*activation),
        "weight": tensor(*weight),
        "output": dataclasses.replace(tensor(*output), addends=k),
        "gradient": tensor(*output),
        "dgrad": tensor(*activation, n),
        "wgrad": tensor(*weight, m),
    }
