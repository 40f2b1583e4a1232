"""Estimates the harm to every layer from one backward pass.

To first order, rounding an operand by `e` moves the result by `sum(d * e)`, where `d` is the
result's gradient with respect to that operand. Rounding errors are close to independent, so the
square of that sum is close to `sum((d * e)^2)`, which has far less variance. It needs only dgrad
and wgrad, so it adds no product to a train step.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from fp8debug.numerics.recipes import AnyRecipe
from fp8debug.planning.sensitivity import backward, causes, compiling, sums
from fp8debug.planning.sensitivity.backward import Passing
from fp8debug.planning.sensitivity.subject import TracedBatch
from fp8debug.program.matmuls.gemm import Gemm
from fp8debug.watch.stages import GemmCall, State


@dataclasses.dataclass(frozen=True)
class Question:
    recipes: tuple[AnyRecipe, ...]
    forward: bool
    backward: bool


@dataclasses.dataclass(frozen=True)
class Figures:
    """Means over the batches, as `[recipe, layer, ...]`. What was not asked for is zero."""

    forward: np.ndarray  # those of `causes.figures`
    backward: np.ndarray  # for dgrad and wgrad, the `sums.Moments`


def estimator(question: Question) -> Callable[[Sequence[TracedBatch], int], Figures]:
    """A function of the calls and a seed. It compiles once for each shape of batch."""

    def zeros(gemm: Gemm) -> list[Any]:
        forward = sums.forward_zeros(gemm) if question.forward else None
        one = forward, sums.backward_zeros() if question.backward else None
        return [one] * len(question.recipes)

    def measure(call: GemmCall, has: Passing, _: None, __: jax.Array, seed: jax.Array) -> Any:
        return summed(call, has.gradient, (has.dgrad, has.wgrad), seed)

    @compiling.by_site
    def summed(call: GemmCall, dy: jax.Array, gradients: Any, seed: jax.Array) -> Any:
        call = dataclasses.replace(call, state=State(seed=seed))
        exact = sums.completed(call.gemm, *gradients)
        return [
            (
                sums.forward(call, recipe, *exact) if question.forward else None,
                sums.backward(call, recipe, dy, exact) if question.backward else None,
            )
            for recipe in question.recipes
        ]

    measured = backward.tapped(backward.Tap(zeros, measure))

    def over_batches(calls: Sequence[TracedBatch], seed: int) -> Figures:
        shape = len(question.recipes), len(calls[0].traced.layers)
        total = Figures(np.zeros((*shape, causes.FIGURES)), np.zeros((*shape, 2, 3)))
        with np.errstate(all="ignore"):  # An overflow shows in the figures.
            for layer, found in measured(calls, seed):
                for i, (ahead, behind) in enumerate(found):
                    if ahead:
                        total.forward[i, layer] += causes.figures(ahead, question.recipes[i])
                    if behind:
                        total.backward[i, layer] += behind
        return Figures(total.forward / len(calls), total.backward / len(calls))

    return over_batches
