"""Passes over the batches that look at each layer, on the way forward or on the way back.

A deep, unrolled model is compiled in pieces. As one program, each of its hundreds of sites would be
compiled anew, which takes minutes and gigabytes. Run an equation at a time, sites of one shape
share one compilation.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Concatenate, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug import compat
from fp8debug.compat import Arrays
from fp8debug.numerics import rounding
from fp8debug.planning import limits
from fp8debug.planning.calls import Calls, Numbering
from fp8debug.program.call import Call
from fp8debug.program.derivative import Passing, tapped
from fp8debug.program.ir.containers import Control, Path
from fp8debug.program.ir.dtypes import varying
from fp8debug.program.matmuls.gemm import Gemm
from fp8debug.program.processes import on_host
from fp8debug.program.rewrite import Replacing, Step, rewrite
from fp8debug.watch.stages import GemmCall, State

A = TypeVar("A")
T = TypeVar("T")
P = ParamSpec("P")


def by_site(fn: Callable[Concatenate[GemmCall, P], T]) -> Callable[Concatenate[GemmCall, P], T]:
    """`fn(call, *arrays)` under a `jit` that sites of one kind share."""

    def site(kind: _SiteKind, inputs: Arrays, state: State, *args: P.args, **kw: P.kwargs) -> T:
        return fn(GemmCall(kind.gemm, inputs, state), *args, **kw)

    def shared(call: GemmCall, *args: P.args, **kw: P.kwargs) -> T:
        gemm, eqn = call.gemm, call.gemm.matmul.eqn
        key = eqn.primitive, repr(eqn.params), gemm.side, *gemm.tensors.values()
        return jitted(_SiteKind(key, gemm), list(call.inputs), call.state, *args, **kw)

    jitted = jax.jit(site, static_argnums=0)
    return shared


@dataclasses.dataclass(frozen=True)
class _SiteKind:
    key: Hashable
    gemm: Gemm = dataclasses.field(compare=False)


def by_model(fn: Callable[[Call, Numbering, A], T]) -> Callable[[Calls, str, A], T]:
    """`fn(call, its layers, arrays)` on a batch, compiled once for each shape of batch."""
    programs: dict[Numbering, Callable[[Arrays], T]] = {}

    def program(call: Call, layers: Numbering, given: A) -> Callable[[Arrays], T]:
        on_values = lambda inputs, given: fn(call.with_values(inputs), layers, given)
        jaxpr, result = compat.traced(on_values, call.inputs, given)
        jaxpr, unflatten = compat.pruned(jaxpr), jax.tree.structure(result).unflatten
        is_mapped = any(gemm.site.scope.within(Control.SHARDS) for gemm in layers.gemms.values())
        if len(layers.gemms) > limits.FEW_SITES and not is_mapped:
            return lambda inputs: unflatten(Call(jaxpr, inputs).execute())

        @jax.jit
        def run(consts: Arrays, inputs: Arrays) -> Arrays:  # Fitted state is too large to inline.
            return compat.evaluate(compat.closed(jaxpr, consts), inputs)

        return lambda inputs: unflatten(run(jaxpr.consts, inputs))

    def on_batch(calls: Calls, batch: str, given: A) -> T:
        call, layers = calls.batches[batch], calls.numbering(batch)
        if layers not in programs:
            programs[layers] = program(call, layers, given)
        return programs[layers]([*call.inputs, *jax.tree.leaves(given)])

    return on_batch


def forward(calls: Calls, look: Callable[[GemmCall, np.ndarray], T]) -> Iterator[tuple[int, T]]:
    """`(layer, what was seen)` for each run of a layer. `look` gets a site and its `numbers`."""

    @by_model
    def one_batch(call: Call, layers: Numbering, _: None) -> dict[Path, tuple[jax.Array, T]]:
        def seen(path: Path, inputs: Arrays) -> tuple[jax.Array, T]:
            return jnp.float32(1), look(GemmCall(layers.gemms[path], inputs), layers.numbers[path])

        def replace(step: Step[tuple[jax.Array, T]], inputs: Arrays) -> Arrays:
            step.lane = varying(seen(step.path, inputs))
            return step.run(inputs)

        blanks = _blanks(call, layers, layers.numbers, lambda step, x: seen(step.path, x))
        return rewrite(call, Replacing(replace, blanks), blanks)[1]

    for batch in calls.batches:
        for layer, (ran, seen) in _by_layer(one_batch(calls, batch, None), calls.numbering(batch)):
            if ran:  # A branch may not have.
                yield layer, seen


def backward(
    look_at: Callable[[np.ndarray], Callable[[GemmCall, Passing], T]],
    dtype: type = float,
) -> Callable[[Calls, int], Iterator[tuple[int, T]]]:
    """The same against the gradient of each site's output, as a function of calls and a seed.

    The pass starts from the loss, or else from logits with a random cotangent whose covariance is
    their Fisher matrix. Then a squared first-order change estimates the KL divergence, in nats.
    """

    @by_model
    def one_batch(
        call: Call, layers: Numbering, seeds: tuple[int, int]
    ) -> tuple[jax.Array, dict[Path, T]]:
        key = jax.random.fold_in(jax.random.key(seeds[0]), seeds[1])
        first, sites = rounding.seed_of(key), layers.numbers.items()
        states = {path: State(seed=first + k, fitted_index=iterations(k)) for path, k in sites}
        looks = {path: look_at(numbers) for path, numbers in sites}

        def seen(path: Path, has: Passing, state: State) -> T:
            return looks[path](GemmCall(layers.gemms[path], has.inputs, state), has)

        def alike(step: Step[State], inputs: Arrays) -> T:
            (y,) = step.run(inputs)
            return seen(step.path, Passing(inputs, y, y, inputs[:2]), step.lane)

        result, pull = tapped(call, seen, states, _blanks(call, layers, states, alike))
        cotangent = _fisher_sample(result, key) if result.ndim else jnp.ones_like(result)
        return jnp.abs(cotangent).max() if result.ndim else result, pull(cotangent)

    def over_batches(calls: Calls, seed: int) -> Iterator[tuple[int, T]]:
        for number, batch in enumerate(calls.batches):
            check, found = one_batch(calls, batch, (seed, number))
            calls.check_finite(on_host(check), batch)
            for layer, seen in _by_layer(found, calls.numbering(batch)):
                yield layer, jax.tree.map(lambda array: np.asarray(array, dtype), seen)

    return over_batches


def iterations(numbers: np.ndarray) -> np.ndarray:
    """Those of a site, counted."""
    return np.arange(numbers.size, dtype=np.int32).reshape(numbers.shape)


def _blanks(
    call: Call, layers: Numbering, lanes: Mapping[Path, A], look: Callable[[Step[A], Arrays], T]
) -> dict[Path, T]:
    """Zeros like what `look` gives at each site, for every iteration. Nothing is computed."""
    types: dict[Path, T] = {}

    def replace(step: Step[A], inputs: Arrays) -> Arrays:
        types[step.path] = jax.tree.map(jax.typeof, look(step, inputs))
        return step.run(inputs)

    compat.traced(lambda: rewrite(call, Replacing(replace, lanes), lanes)[0])
    zeros = lambda at: lambda aval: jnp.zeros(layers.numbers[at].shape + aval.shape, aval.dtype)
    return {path: jax.tree.map(zeros(path), own) for path, own in types.items()}


def _by_layer(found: dict[Path, T], layers: Numbering) -> Iterator[tuple[int, T]]:
    """It empties `found`, so that each site's arrays leave the device in turn."""
    for path in layers.gemms:
        stacked = on_host(found.pop(path))
        for at, layer in layers.runs(path):
            yield layer, jax.tree.map(lambda array, at=at: array[at], stacked)


@jax.jit
def _fisher_sample(logits: jax.Array, key: jax.Array) -> jax.Array:
    """A vector `v` for which the mean of `sum(v * dz)^2` is the KL that a small `dz` causes.

    It mixes every class, so it varies far less than the gradient at one sampled label.
    """
    p = jax.nn.softmax(logits.astype(jnp.float32))
    v = jnp.sqrt(p) * jax.random.rademacher(key, p.shape, jnp.float32)
    v = (v - p * v.sum(-1, keepdims=True)) / math.sqrt(2 * math.prod(p.shape[:-1]))
    return v.astype(logits.dtype)
