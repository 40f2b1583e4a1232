"""Runs a function under any assignment of recipes to layers, from one compilation.

The assignment is an array: for each layer, 0 for full precision or 1 + the index of a recipe.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug.analysis.sensitivity.subject import Call, Traced, check_finite
from fp8debug.numerics.recipes import OPERANDS, AnyRecipe
from fp8debug.transform import stages
from fp8debug.transform.quantizing import Quantizing
from fp8debug.transform.stages import GemmCall

T = TypeVar("T")
Runner = Callable[[Call, np.ndarray], jax.Array]


def runner(recipes: Sequence[AnyRecipe]) -> Runner:
    """A function from a call and an assignment to the call's result."""

    options = [Quantizing.of("fprop", dict.fromkeys(OPERANDS, r)) for r in (None, *recipes)]

    def multiply(call: GemmCall, choice: jax.Array) -> jax.Array:
        def under(stage: Quantizing) -> jax.Array:
            return stages.run([stage], call).outputs[0]

        return lax.switch(choice, [functools.partial(under, stage) for stage in options])

    @functools.partial(jax.jit, static_argnums=0)
    def run(traced: Traced, inputs: list[Any], choices: list[Any]) -> jax.Array:
        return traced.run(inputs, choices, multiply)

    def call(call: Call, assignment: np.ndarray) -> jax.Array:
        choices = [assignment.astype(np.int32)[site.layers] for site in call.traced.sites]
        return run(call.traced, call.inputs, choices)

    return call


@jax.jit
def divergence(logits: jax.Array, changed: jax.Array) -> jax.Array:
    """The mean of KL(softmax(logits), softmax(changed)) over all axes but the last, in nats."""
    log_p, log_q = (jax.nn.log_softmax(z.astype(jnp.float32)) for z in (logits, changed))
    p, shift = jnp.exp(log_p), log_q - log_p
    # Adding q - p, which sums to zero, makes each term positive, so that nothing cancels.
    terms = jnp.where(shift < 1, p * (jnp.expm1(shift) - shift), jnp.exp(log_q) - p * (1 + shift))
    return jnp.where(log_p == -jnp.inf, jnp.exp(log_q), terms).sum(-1).mean()


def each_alone(calls: Sequence[Call], recipes: Sequence[AnyRecipe], progress: bool) -> np.ndarray:
    """`[recipe, layer]`: the KL of logits, or the rise of a loss, with one layer quantized."""
    run, count = runner(recipes), len(calls[0].traced.layers)
    is_loss = not calls[0].traced.program.result.shape
    compare = (lambda before, after: float(after) - float(before)) if is_loss else divergence

    @functools.lru_cache(maxsize=1)
    def reference(batch: int) -> jax.Array:
        result = run(calls[batch], np.zeros(count))
        probe = result if is_loss else divergence(result, result)
        check_finite(probe, "The loss" if is_loss else "A logit", batch)
        return result

    harm = np.zeros((len(recipes), count))
    trials = list(itertools.product(range(len(calls)), range(len(recipes)), range(count)))
    for batch, recipe, layer in _tracked(trials) if progress else trials:
        assignment = (np.arange(count) == layer) * (recipe + 1)
        harm[recipe, layer] += float(compare(reference(batch), run(calls[batch], assignment)))
    return harm / len(calls)


def _tracked(items: Sequence[T]) -> Iterable[T]:
    from rich.console import Console
    from rich.progress import track

    return track(items, "Measuring each layer", console=Console(stderr=True))
