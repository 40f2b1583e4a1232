"""Estimates the harm to every layer from one backward pass.

To first order, rounding an operand by `e` moves the result by `sum(d * e)`, where `d` is the
result's gradient with respect to that operand. Rounding errors are close to independent, so the
square of that sum is close to `sum((d * e)^2)`, which has far less variance. It needs only dgrad
and wgrad, so it adds no product to a train step.

The result is the loss, or else logits with a random cotangent whose covariance is their Fisher
matrix. Then the square estimates the KL divergence, in nats. A site's sums leave as the
cotangent of a zero slot, so JAX stacks them over the layers of a scan.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.analysis.sensitivity import causes, sums
from fp8debug.analysis.sensitivity.subject import Call, Numbered, Traced, check_finite
from fp8debug.ir.rewrite import varying
from fp8debug.matmuls.gemm import Gemm
from fp8debug.numerics import rounding
from fp8debug.numerics.recipes import AnyRecipe
from fp8debug.transform import stages
from fp8debug.transform.stages import GemmCall, State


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


def estimator(question: Question) -> Callable[[Sequence[Call], int], Figures]:
    """A function of the calls and a seed. It compiles once for each shape of batch."""

    @functools.partial(jax.jit, static_argnums=0)
    def one_batch(traced: Traced, inputs: list[Any], seed: Any, batch: Any) -> tuple[Any, Any]:
        def multiply(call: GemmCall, lane: Any) -> jax.Array:
            return _tapped(call.gemm, question, lane[0], list(call.inputs), lane[1])

        key = jax.random.fold_in(jax.random.key(seed), batch)
        first = rounding.seed_of(key)
        seeds = [first + site.layers for site in traced.sites]
        run = lambda slots: traced.run(inputs, list(zip(slots, seeds, strict=True)), multiply)
        result, pull = jax.vjp(run, [_slot(site, question) for site in traced.sites])
        cotangent = _fisher_sample(result, key) if result.ndim else jnp.ones_like(result)
        return jnp.abs(cotangent).max() if result.ndim else result, pull(cotangent)[0]

    def over_batches(calls: Sequence[Call], seed: int) -> Figures:
        shape = len(question.recipes), len(calls[0].traced.layers)
        total = Figures(np.zeros((*shape, causes.FIGURES)), np.zeros((*shape, 2, 3)))
        for batch, call in enumerate(calls):
            check, found = jax.device_get(one_batch(call.traced, call.inputs, seed, batch))
            check_finite(
                check, "A logit" if call.traced.program.result.shape else "The loss", batch
            )
            for site, slot in zip(call.traced.sites, found, strict=True):
                with np.errstate(all="ignore"):  # An overflow shows in the figures.
                    _add(total, site, question, slot)
        return Figures(total.forward / len(calls), total.backward / len(calls))

    return over_batches


def _slot(site: Numbered, question: Question) -> Any:
    one = (
        sums.forward_zeros(site.gemm) if question.forward else None,
        sums.backward_zeros() if question.backward else None,
    )
    stacked = lambda zero: jnp.zeros(site.layers.shape + zero.shape, zero.dtype)
    return [jax.tree.map(stacked, one)] * len(question.recipes)


def _add(total: Figures, site: Numbered, question: Question, slot: Any) -> None:
    for iteration, layer in np.ndenumerate(site.layers):
        if not site.gemm.is_first_shard(iteration):
            continue  # Shards agree.
        found = jax.tree.map(lambda array, at=iteration: np.asarray(array[at], float), slot)
        for i, (forward, backward) in enumerate(found):
            if forward:
                total.forward[i, layer] += causes.figures(forward, question.recipes[i])
            if backward:
                total.backward[i, layer] += backward


def _fisher_sample(logits: jax.Array, key: jax.Array) -> jax.Array:
    """A vector `v` for which the mean of `sum(v * dz)^2` is the KL that a small `dz` causes.

    It mixes every class, so it varies far less than the gradient at one sampled label.
    """
    p = jax.nn.softmax(logits.astype(jnp.float32))
    v = jnp.sqrt(p) * jax.random.rademacher(key, p.shape, jnp.float32)
    v = (v - p * v.sum(-1, keepdims=True)) / math.sqrt(2 * math.prod(p.shape[:-1]))
    return v.astype(logits.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _tapped(gemm: Gemm, question: Question, slot: Any, inputs: list[Any], seed: Any) -> jax.Array:
    return stages.run([], GemmCall(gemm, inputs)).outputs[0]


def _forward(gemm: Gemm, question: Question, slot: Any, *saved: Any) -> tuple[jax.Array, Any]:
    return stages.run([], GemmCall(gemm, saved[0])).outputs[0], saved


def _backward(gemm: Gemm, question: Question, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    call = GemmCall(gemm, saved[0], State(seed=saved[1]))
    gradients = sums.derivatives(call, dy, None)
    exact = sums.completed(gemm, *gradients)
    slot = [
        (
            sums.forward(call, recipe, *exact) if question.forward else None,
            sums.backward(call, recipe, dy, exact) if question.backward else None,
        )
        for recipe in question.recipes
    ]
    ordered = gradients if gemm.side else gradients[::-1]
    return varying(slot), [*ordered, *[None] * (len(call.inputs) - 2)], None


_tapped.defvjp(_forward, _backward)
