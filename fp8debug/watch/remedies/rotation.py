"""Turns each 16 channels of both operands by a Hadamard matrix, which spreads an outlier out.

It can do harm: small blocks had confined the outlier already. Channels past the last whole group
stay as they are.
"""

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax
from jax.tree_util import Partial

from fp8debug.program.matmuls.gemm import Operands
from fp8debug.watch.remedies.remedy import (
    Array,
    Evidence,
    Fitting,
    changed_activation,
    changed_weight,
)
from fp8debug.watch.stages import GemmCall, Proceed, Product

GROUP = 16
_MATRIX = (scipy.linalg.hadamard(GROUP) / GROUP**0.5).astype(np.float32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Rotation:
    name: ClassVar[str] = "rotation"
    cost: ClassVar[str] = "a Hadamard transform of the activation"
    in_qwix: ClassVar[str | None] = "qwix.contrib.hadamard_rot"

    @classmethod
    def fit(cls, fitting: Fitting) -> tuple[Self, Fitting]:
        seen = fitting.evidence

        def turned(a: np.ndarray, matrix: np.ndarray = _MATRIX) -> np.ndarray:
            return np.asarray(_turned(a.reshape(1, len(a), -1), matrix)).reshape(a.shape)

        bound = turned(np.maximum(-seen.low, seen.high), np.abs(_MATRIX))
        moment, power = turned(turned(seen.moment).T), turned(seen.weight_power, _MATRIX**2)
        rotated = Evidence(turned(seen.mean), moment, -bound, bound, power, seen.gradient_moment)
        return cls(), fitting.changed(rotated, _turned)

    def __call__(self, call: GemmCall, operands: Operands, proceed: Proceed) -> Product:
        depth = call.gemm.tensors["weight"].shape[2]  # of one of a convolution's groups

        def of_rows(x: jax.Array) -> jax.Array:
            return _turned(x.reshape(-1, depth, 1)).reshape(x.shape)

        x = changed_activation(call, operands["activation"], of_rows)
        return proceed(changed_weight(call, {**operands, "activation": x}, Partial(_turned)))


@jax.jit
def _turned(x: Array, matrix: Array = _MATRIX) -> jax.Array:
    """Along the middle axis of three."""
    batch, depth, width = x.shape
    whole = depth - depth % GROUP
    groups = x[:, :whole].reshape(batch, whole // GROUP, GROUP, width)
    turned = jnp.einsum("bgin,ij->bgjn", groups, matrix, precision=lax.Precision.HIGHEST)
    return jnp.concatenate([turned.reshape(batch, whole, width), x[:, whole:]], axis=1)
