"""Measures what an assignment does on each of some batches, and bounds what it does on the next."""

import functools
import math
from collections.abc import Sequence

import jax
import numpy as np
import scipy.special

from fp8debug.planning.sensitivity import exact
from fp8debug.planning.sensitivity.subject import TracedBatch, check_finite

_KEPT_BYTES = 2**29  # of the exact logits. Those of further batches are computed again.


class Meter:
    """The rise of a loss, or the KL divergence of logits. Each assignment is run once.

    Messages give the result its `name`, and count batches from the number `first`.
    """

    def __init__(self, run: exact.Runner, calls: Sequence[TracedBatch], name: str, first: int):
        self._run, self._calls, self._kept = run, calls, {}
        self._nothing = np.zeros(len(calls[0].traced.layers), int)
        self._measured = functools.cache(self._measure)
        room = _KEPT_BYTES
        for batch, call in enumerate(calls):
            result = run(call, self._nothing)
            check_finite(
                exact.divergence(result, result) if result.ndim else result,
                name,
                call.number - first,
            )
            if (room := room - result.nbytes) >= 0:
                self._kept[batch] = result

    @property
    def loss(self) -> float:
        return float(np.mean([float(self._exact(batch)) for batch in range(len(self._calls))]))

    def __call__(self, assignment: np.ndarray) -> np.ndarray:
        """For each batch. What is not finite counts as infinite."""
        return self._measured(tuple(assignment.tolist()))

    def _exact(self, batch: int) -> jax.Array:
        return (
            self._kept[batch]
            if batch in self._kept
            else self._run(self._calls[batch], self._nothing)
        )

    def _measure(self, assignment: tuple[int, ...]) -> np.ndarray:
        values = np.zeros(len(self._calls))
        for batch, call in enumerate(self._calls if any(assignment) else ()):
            before, after = self._exact(batch), self._run(call, np.array(assignment))
            values[batch] = (
                exact.divergence(before, after) if after.ndim else float(after) - float(before)
            )
        return np.where(np.isfinite(values), values, np.inf)


def standard_error(values: np.ndarray) -> float | None:
    if len(values) < 2 or not np.isfinite(values).all():
        return None
    return float(values.std(ddof=1) / math.sqrt(len(values)))


def bound(values: np.ndarray, confidence: float) -> float:
    """What one more batch stays under with this probability, if such values are normal."""
    margin = (standard_error(values) or 0) * math.sqrt(len(values) + 1)
    quantile = scipy.special.stdtrit(max(len(values) - 1, 1), confidence)
    return float(values.mean() + (quantile * margin if confidence > 0.5 else 0))
