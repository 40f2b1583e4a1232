"""Runs a function under any assignment of recipes to layers, from one compilation.

The assignment is an array: for each layer, 0 for full precision or 1 + the index of an option.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.numerics.recipes import AnyRecipe
from fp8debug.planning.sensitivity import compiling
from fp8debug.planning.sensitivity.subject import Options, Traced, TracedBatch, check_finite
from fp8debug.watch import stages
from fp8debug.watch.remedies.fitted import FittedRecipe, FittedRecipes
from fp8debug.watch.stages import GemmCall, State

T = TypeVar("T")
Runner = Callable[[TracedBatch, np.ndarray], jax.Array]


def plain(recipes: Sequence[AnyRecipe], layers: int) -> list[list[FittedRecipe]]:
    return [[FittedRecipe(recipe)] * layers for recipe in recipes]


def runner(options: Options) -> Runner:
    """A function from a call and an assignment to the call's result. Layers go by their number."""
    table = [[FittedRecipe(None)] * len(options[0]), *options]
    product = compiling.by_site(cured)

    @compiling.by_model
    def run(
        traced: Traced, inputs: list[Any], held: list[FittedRecipes], choices: list[Any]
    ) -> jax.Array:
        def multiply(site: int, call: GemmCall, choice: jax.Array) -> tuple[jax.Array, Any]:
            return product(call, held[site], choice), choice

        return traced.run(inputs, choices, multiply)[0]

    @functools.cache
    def cures(traced: Traced) -> list[FittedRecipes]:
        return [site.cures(table) for site in traced.sites]

    def call(call: TracedBatch, assignment: np.ndarray) -> jax.Array:
        chosen = assignment.astype(np.int32)
        choices = [site.numbers * len(table) + chosen[site.layers] for site in call.traced.sites]
        return run(call.traced, call.inputs, cures(call.traced), choices)

    return call


def cured(call: GemmCall, cures: FittedRecipes, number: jax.Array) -> jax.Array:
    return stages.run([cures], dataclasses.replace(call, state=State(fitted_index=number))).outputs[
        0
    ]


@jax.jit
def divergence(logits: jax.Array, changed: jax.Array) -> jax.Array:
    """The mean of KL(softmax(logits), softmax(changed)) over all axes but the last, in nats."""
    log_p, log_q = (jax.nn.log_softmax(z.astype(jnp.float32)) for z in (logits, changed))
    p, shift = jnp.exp(log_p), log_q - log_p
    # Adding q - p, which sums to zero, makes each term positive, so that nothing cancels.
    terms = jnp.where(shift < 1, p * (jnp.expm1(shift) - shift), jnp.exp(log_q) - p * (1 + shift))
    return jnp.where(log_p == -jnp.inf, jnp.exp(log_q), terms).sum(-1).mean()


def each_alone(calls: Sequence[TracedBatch], options: Options, progress: bool) -> np.ndarray:
    """`[option, layer]`: the KL of logits, or the rise of a loss, with one layer quantized."""
    return by_batch(calls, options, range(len(options[0])), progress).mean(0)


def by_batch(
    calls: Sequence[TracedBatch], options: Options, layers: Sequence[int], progress: bool
) -> np.ndarray:
    """The same as `[batch, option, layer]`, for some of the layers."""
    run, count = runner(options), len(calls[0].traced.layers)
    is_loss = not calls[0].traced.call.jaxpr.out_avals[0].shape
    compare = (lambda before, after: float(after) - float(before)) if is_loss else divergence

    @functools.lru_cache(maxsize=1)
    def reference(batch: int) -> jax.Array:
        result = run(calls[batch], np.zeros(count))
        probe = result if is_loss else divergence(result, result)
        check_finite(probe, "The loss" if is_loss else "A logit", calls[batch].number)
        return result

    harm = np.zeros((len(calls), len(options), len(layers)))
    trials = list(np.ndindex(harm.shape))
    for batch, option, i in _tracked(trials) if progress else trials:
        assignment = (np.arange(count) == layers[i]) * (option + 1)
        harm[batch, option, i] = compare(reference(batch), run(calls[batch], assignment))
    return harm


def _tracked(items: Sequence[T]) -> Iterable[T]:
    from rich.console import Console
    from rich.progress import track

    return track(items, "Measuring each layer", console=Console(stderr=True))
