"""One backward pass, in which each site is measured against the gradient of its output.

It starts from the loss, or else from logits with a random cotangent whose covariance is their
Fisher matrix. Then a squared first-order change estimates the KL divergence, in nats. What a site
measures leaves as the cotangent of a zero slot, so JAX stacks it over the layers of a scan.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.numerics import rounding
from fp8debug.planning.sensitivity import compiling, sums
from fp8debug.planning.sensitivity.subject import Traced, TracedBatch, check_finite
from fp8debug.program.ir.dtypes import varying
from fp8debug.program.matmuls.gemm import Gemm
from fp8debug.program.processes import on_host
from fp8debug.watch import stages
from fp8debug.watch.stages import GemmCall


class Passing(NamedTuple):
    output: jax.Array
    gradient: jax.Array
    dgrad: jax.Array
    wgrad: jax.Array


@dataclasses.dataclass(frozen=True)
class Tap:
    zeros: Callable[[Gemm], Any]  # of the type that `measure` returns
    # (call, what the pass has of it, what the site was given, its iteration's number, a seed)
    measure: Callable[[GemmCall, Passing, Any, jax.Array, jax.Array], Any]


Given = Callable[[Traced], list[Any]]  # arrays for each site
Pass = Callable[[Sequence[TracedBatch], int], Iterator[tuple[int, Any]]]


def tapped(tap: Tap, given: Given = lambda traced: [None] * len(traced.sites)) -> Pass:
    """From the batches and a seed, `(layer, what was measured)` for each run of a layer."""
    given = functools.cache(given)

    @compiling.by_model
    def one_batch(traced: Traced, inputs: list[Any], held: list[Any], seed: Any, batch: Any) -> Any:
        key = jax.random.fold_in(jax.random.key(seed), batch)
        first = rounding.seed_of(key)

        def multiply(site: int, call: GemmCall, lane: Any) -> tuple[jax.Array, Any]:
            slot, number, seed = lane
            return _tapped(
                call.gemm, tap, slot, list(call.inputs), (held[site], number, seed)
            ), lane

        def run(slots: list[Any]) -> jax.Array:
            sites = zip(slots, traced.sites, strict=True)
            lanes = [(slot, site.numbers, first + site.layers) for slot, site in sites]
            return traced.run(inputs, lanes, multiply)[0]

        result, pull = jax.vjp(run, [site.stacked(tap.zeros(site.gemm)) for site in traced.sites])
        cotangent = _fisher_sample(result, key) if result.ndim else jnp.ones_like(result)
        return jnp.abs(cotangent).max() if result.ndim else result, pull(cotangent)[0]

    def over_batches(calls: Sequence[TracedBatch], seed: int) -> Iterator[tuple[int, Any]]:
        for batch, call in enumerate(calls):
            traced = call.traced
            check, found = on_host(one_batch(traced, call.inputs, given(traced), seed, batch))
            check_finite(
                check,
                "A logit" if traced.call.jaxpr.out_avals[0].shape else "The loss",
                call.number,
            )
            for site, slot in zip(traced.sites, found, strict=True):
                for at, layer in site.runs():
                    yield layer, jax.tree.map(lambda a, at=at: np.asarray(a[at], float), slot)

    return over_batches


@jax.jit
def _fisher_sample(logits: jax.Array, key: jax.Array) -> jax.Array:
    """A vector `v` for which the mean of `sum(v * dz)^2` is the KL that a small `dz` causes.

    It mixes every class, so it varies far less than the gradient at one sampled label.
    """
    p = jax.nn.softmax(logits.astype(jnp.float32))
    v = jnp.sqrt(p) * jax.random.rademacher(key, p.shape, jnp.float32)
    v = (v - p * v.sum(-1, keepdims=True)) / math.sqrt(2 * math.prod(p.shape[:-1]))
    return v.astype(logits.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _tapped(gemm: Gemm, tap: Tap, slot: Any, inputs: list[Any], more: Any) -> jax.Array:
    return stages.run([], GemmCall(gemm, inputs)).outputs[0]


def _forward(gemm: Gemm, tap: Tap, slot: Any, *saved: Any) -> tuple[jax.Array, Any]:
    y = stages.run([], GemmCall(gemm, saved[0])).outputs[0]
    return y, (*saved, y)


def _backward(gemm: Gemm, tap: Tap, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    call = GemmCall(gemm, saved[0])
    gradients = sums.derivatives(call, dy, None)
    slot = tap.measure(call, Passing(saved[2], dy, *gradients), *saved[1])
    ordered = gradients if gemm.side else gradients[::-1]
    return varying(slot), [*ordered, *[None] * (len(call.inputs) - 2)], None


_tapped.defvjp(_forward, _backward)
