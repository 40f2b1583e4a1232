"""Divides each channel of the activation by a factor, and multiplies the weight's by the same.

This is SmoothQuant with an exponent of one half, from RMS values, which one token cannot sway.
"""

import dataclasses
from typing import ClassVar, Self

import jax
import numpy as np
from jax.tree_util import Partial

from fp8debug.numerics import recipes
from fp8debug.program.matmuls.gemm import Operands
from fp8debug.watch.remedies.remedy import (
    MOST_DIVIDED,
    Array,
    Evidence,
    Fitting,
    Folding,
    changed_activation,
    changed_weight,
    for_rows,
)
from fp8debug.watch.stages import GemmCall, Proceed, Product

_FLOOR = 1e-4  # of the mean power, so that a silent channel gets a finite factor
_MIDDLE = 4  # among powers of two. Channels stand out upwards more often than downwards.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Smoothing:
    factors: Array

    name: ClassVar[str] = "smoothing"
    cost: ClassVar[str] = "none where it folds into a norm or a linear layer; else a multiplication"
    in_qwix: ClassVar[str | None] = "qwix.contrib.smooth_quant"

    @classmethod
    def fit(cls, fitting: Fitting) -> tuple[Self, Fitting]:
        seen, folding = fitting.evidence, fitting.folding
        powers = _floored(np.diag(seen.moment)), _floored(seen.weight_power)
        if folding:  # Where only the weight is rounded, GPTQ does better with half as much.
            exponent = 0.25 if recipes.quantizes(fitting.recipe, "activation") else 0.125
            s = _foldable(*powers, folding, exponent)
        else:
            s = (powers[0] / powers[1]) ** 0.25
        moment, power = seen.moment / np.outer(s, s), seen.weight_power * s**2
        ends = seen.low / s, seen.high / s
        smoothed = Evidence(seen.mean / s, moment, *ends, power, seen.gradient_moment)
        return cls(s), fitting.changed(smoothed, cls(s)._of_weight)

    def _of_weight(self, w: jax.Array) -> jax.Array:
        return w * self.factors[None, :, None]

    def __call__(self, call: GemmCall, operands: Operands, proceed: Proceed) -> Product:
        operands = changed_weight(call, operands, Partial(Smoothing._of_weight, self))
        divided = lambda x: x / for_rows(self.factors, x)
        x = changed_activation(call, operands["activation"], divided)
        return proceed({**operands, "activation": x})


def _foldable(
    of_input: np.ndarray, of_weight: np.ndarray, folding: Folding, exponent: float
) -> np.ndarray:
    """Around 1, so that what they divide stays in its range."""
    s = (np.bincount(folding.rows, of_input) / np.bincount(folding.rows, of_weight)) ** exponent
    s /= np.median(s)
    if folding.in_powers_of_two:  # No scale may grow, so the quiet channels get their room below.
        s = np.exp2(np.round(np.log2(s * _MIDDLE))).clip(1, MOST_DIVIDED)
    return s.astype(np.float32)[folding.rows]


def _floored(power: np.ndarray) -> np.ndarray:
    power = np.maximum(power, 0)
    return power + (_FLOOR * power.mean() or 1)
