"""Takes each channel's mean out of the activation, and adds its product back in full precision."""

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.numerics.measures import Array
from fp8debug.program.matmuls.gemm import Operands
from fp8debug.watch.remedies.remedy import Fitting, changed_activation, for_rows
from fp8debug.watch.stages import GemmCall, Proceed, Product


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Centering:
    mean: Array

    name: ClassVar[str] = "centering"
    cost: ClassVar[str] = "a subtraction before the product, and a bias after it"
    in_qwix: ClassVar[str | None] = None

    @classmethod
    def fit(cls, fitting: Fitting) -> tuple[Self, Fitting]:
        seen, mean = fitting.evidence, fitting.evidence.mean
        moment, low, high = seen.moment - np.outer(mean, mean), seen.low - mean, seen.high - mean
        centred = seen._replace(mean=0 * mean, moment=moment, low=low, high=high)
        return cls(mean), dataclasses.replace(fitting, evidence=centred)

    def __call__(self, call: GemmCall, operands: Operands, proceed: Proceed) -> Product:
        x = operands["activation"]
        centred = changed_activation(call, x, lambda x: x - for_rows(self.mean, x))
        (y, *others), words = proceed({**operands, "activation": centred})
        zeros = _one_row(call, jnp.zeros_like(x))
        mean = changed_activation(call, zeros, lambda x: x + for_rows(self.mean, x))
        bias = call.gemm.multiply({**operands, "activation": mean}, call.inputs)[0]
        return Product([(y + bias).astype(y.dtype), *others], words)


def _one_row(call: GemmCall, x: jax.Array) -> jax.Array:
    """Enough to stand for all, unless padding, experts or a sharding tell the rows apart."""
    eqn, rows = call.gemm.matmul.eqn, call.gemm.tensors["activation"].view.rows
    if eqn.primitive.name != "dot_general" or jax.typeof(x).sharding.mesh.explicit_axes:
        return x
    return x[tuple(slice(1 if axis in rows else None) for axis in range(x.ndim))]
