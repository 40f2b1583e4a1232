"""Estimates the harm to every layer from one backward pass.

To first order, rounding an operand by `e` moves the result by `sum(d * e)`, where `d` is the
result's gradient with respect to that operand. Rounding errors are close to independent, so the
square of that sum is close to `sum((d * e)^2)`, which has far less variance. It needs only dgrad
and wgrad, so it adds no product to a train step.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.numerics.recipes import AnyRecipe
from fp8debug.planning import causes, passes, sums
from fp8debug.planning.calls import Calls
from fp8debug.planning.measurement import Options, product
from fp8debug.planning.sums import Forward, Moments
from fp8debug.program.derivative import Passing
from fp8debug.watch.probes import only_grouped_rows
from fp8debug.watch.remedies.fitted import FittedRecipes
from fp8debug.watch.stages import GemmCall


class Figures(NamedTuple):
    """Means over the batches, as `[recipe, layer, ...]`. What was not asked for is zero."""

    forward: np.ndarray  # those of `causes.figures`
    backward: np.ndarray  # for dgrad and wgrad, the `sums.Moments`


def estimator(
    recipes: Sequence[AnyRecipe], forward: bool = True, backward: bool = False
) -> Callable[[Calls, int], Figures]:
    """A function of the calls and a seed. It compiles once for each shape of batch."""
    of_forward = [passes.by_site(functools.partial(sums.forward, r)) for r in recipes if forward]
    of_backward = [passes.by_site(functools.partial(sums.backward, r)) for r in recipes if backward]

    def look(call: GemmCall, has: Passing) -> tuple[list[Forward], list[tuple[Moments, ...]]]:
        # Outside the sums' jit, the roundings share their compilations with `Quantize`.
        pairs = zip(of_forward, recipes, strict=False)
        ahead = [summed(call, has, sums.rounded(call, recipe)) for summed, recipe in pairs]
        return ahead, [summed(call, has) for summed in of_backward]

    measured = passes.backward(lambda _: look)

    def over_batches(calls: Calls, seed: int) -> Figures:
        shape, count = (len(recipes), len(calls.layers.names)), len(calls.batches)
        total = Figures(np.zeros((*shape, causes.FIGURES)), np.zeros((*shape, 2, 3)))
        with np.errstate(all="ignore"):  # An overflow shows in the figures.
            for layer, (ahead, behind) in measured(calls, seed):
                total.forward[:, layer] += list(map(causes.figures, ahead, recipes)) or 0
                total.backward[:, layer] += behind or 0
        return Figures(total.forward / count, total.backward / count)

    return over_batches


def fitted_scores(calls: Calls, options: Options, seed: int = 0) -> np.ndarray:
    """`[option, layer]`, with the remedies in place, in the units of the plain estimate.

    GPTQ's errors cancel each other on purpose, so they cannot be counted element by element. Here
    each product is run, and the first-order change that it causes is squared for each of its rows.
    """
    moved = passes.by_site(_moved)

    def look_at(numbers: np.ndarray) -> Callable[[GemmCall, Passing], jax.Array]:
        own = [FittedRecipes.of([option[layer] for layer in numbers.flat]) for option in options]
        return lambda call, has: jnp.stack([moved(call, has.output, has.gradient, f) for f in own])

    total = np.zeros((len(options), len(options[0])))
    with np.errstate(all="ignore"):  # An overflow shows in the scores.
        for layer, changes in passes.backward(look_at)(calls, seed):
            total[:, layer] += [r.sum() * causes.trimmed_share(r) for r in np.square(changes)]
    return np.where(np.isfinite(total), total / len(calls.batches), np.inf)


def _moved(call: GemmCall, y: jax.Array, dy: jax.Array, fitted: FittedRecipes) -> jax.Array:
    output, gradient = (call.gemm.tensors[name] for name in ("output", "gradient"))
    error = output.completed(product(call, fitted).astype(jnp.float32) - y)
    terms = only_grouped_rows(error * gradient.completed(dy), output, call)
    return sums.of_each_row(terms, output.view)
