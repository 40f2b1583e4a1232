"""Divides each channel of the activation by a factor, and multiplies the weight's by the same.

This is SmoothQuant with an exponent of one half, from RMS values, which one token cannot sway.
"""

import dataclasses
from typing import ClassVar, Self

import jax
import numpy as np
from jax.tree_util import Partial

from fp8debug.program.matmuls.gemm import Operands
from fp8debug.watch.remedies.remedy import (
    Array,
    Evidence,
    Fitting,
    changed_activation,
    changed_weight,
    for_rows,
)
from fp8debug.watch.stages import GemmCall, Proceed, Product

_FLOOR = 1e-4  # of the mean power, so that a silent channel gets a finite factor


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Smoothing:
    factors: Array

    name: ClassVar[str] = "smoothing"
    cost: ClassVar[str] = "none where it folds into a norm or a linear layer; else a multiplication"
    in_qwix: ClassVar[str | None] = "qwix.contrib.smooth_quant"

    @classmethod
    def fit(cls, fitting: Fitting) -> tuple[Self, Fitting]:
        seen = fitting.evidence
        s = (_floored(np.diag(seen.moment)) / _floored(seen.weight_power)) ** 0.25
        moment, power = seen.moment / np.outer(s, s), seen.weight_power * s**2
        smoothed = Evidence(seen.mean / s, moment, seen.low / s, seen.high / s, power)
        return cls(s), fitting.changed(smoothed, cls(s)._of_weight)

    def _of_weight(self, w: jax.Array) -> jax.Array:
        return w * self.factors[None, :, None]

    def __call__(self, call: GemmCall, operands: Operands, proceed: Proceed) -> Product:
        operands = changed_weight(call, operands, Partial(Smoothing._of_weight, self))
        divided = lambda x: x / for_rows(self.factors, x)
        x = changed_activation(call, operands["activation"], divided)
        return proceed({**operands, "activation": x})


def _floored(power: np.ndarray) -> np.ndarray:
    power = np.maximum(power, 0)
    return power + (_FLOOR * power.mean() or 1)
