"""The statistics that take a second run of the whole step. Probes only relay them."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug import compat
from fp8debug.compat import Arrays
from fp8debug.config.rules import Config, Quantize
from fp8debug.names import LayerId
from fp8debug.numerics import recipes, shards, statistics
from fp8debug.numerics.statistics import LOST_UPDATE
from fp8debug.numerics.tensors import DEFAULT_RECIPE
from fp8debug.program import states
from fp8debug.program.call import Call
from fp8debug.program.derivative import Passing, tapped
from fp8debug.program.gradients import silenced
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import varying
from fp8debug.program.matmuls.gemm import Gemm
from fp8debug.program.matmuls.inventory import Matmuls
from fp8debug.program.matmuls.matmul import loops_around
from fp8debug.program.rewrite import Replacing, Step, rewrite
from fp8debug.watch import gradient_error
from fp8debug.watch.gradient_error import FOLDS
from fp8debug.watch.instrumentation import Figures, Instrumentation, Lane, lane_of, treated
from fp8debug.watch.probes import Relay
from fp8debug.watch.scaling import Scaling
from fp8debug.watch.stages import GemmCall
from fp8debug.watch.steps import Gates, any_open, low_bits
from pallas_kernels.compat import usual_promotion


class _Rerun(NamedTuple):
    """A step, to be run again with nothing logged."""

    watched: Instrumentation
    call: Call
    step: jax.Array | None
    gates: Gates
    scaling: Scaling | None
    layers: list[LayerId]  # in the order of every table of figures


@usual_promotion()
def figures(
    watched: Instrumentation,
    call: Call,
    step: jax.Array | None,
    gates: Gates,
    scaling: Scaling | None = None,
) -> Figures:
    """For each relay of a program. `call` is the whole of it."""
    wanted, relays = collections.defaultdict(dict), collections.defaultdict(dict)
    for each in watched.of_pass(call.at):
        for probe in (probe for t in each.treatments for probe in t.measuring.probes):
            if type(probe) is Relay and gates[probe.schedule] is not False:
                request = statistics.parse(probe.name)
                kind = probe.name.removesuffix("%") if request.needs_recipe else probe.name
                wanted[kind][probe.schedule] = gates[probe.schedule]
                relays[each.gemm][probe.name] = None
    if not wanted:
        return {}
    layers = [*dict.fromkeys(g.id(i) for g in watched.matmuls.watchable for i in g.iterations())]
    call = call.with_values(lax.stop_gradient(call.inputs))
    rerun = _Rerun(watched, call, step, dict.fromkeys(gates, False), scaling, layers)
    tables = {}
    for kind, own in wanted.items():
        if kind == LOST_UPDATE:
            tables[kind] = _if(any_open(own), functools.partial(_lost_updates, rerun), len(layers))
        else:
            estimate = functools.partial(_squared_errors, rerun, statistics.parse(kind).prefix)
            squares = _if(any_open(own), estimate, len(layers))
            shares = jnp.where(squares.sum() == 0, 0, 100 * squares / squares.sum())
            tables |= {kind: jnp.sqrt(squares), f"{kind}%": shares}
    return {
        gemm.path: {name: tables[name][_numbers(gemm, layers)] for name in names}
        for gemm, names in relays.items()
    }


def _if(gate: bool | jax.Array, compute: Callable[[], jax.Array], size: int) -> jax.Array:
    table = lambda: varying(compute())
    blank = lambda: varying(jnp.zeros(size, jnp.float32))
    return table() if gate is True else lax.cond(gate, table, blank)


def _numbers(gemm: Gemm, layers: Sequence[LayerId]) -> np.ndarray:
    """The layer that a GEMM is at each iteration of its loops."""
    places = {layer: i for i, layer in enumerate(layers)}
    found = np.array([places[gemm.id(i)] for i in gemm.iterations()], np.int32)
    return found.reshape([loop.length for loop in gemm.loops])


def _squared_errors(rerun: _Rerun, prefix: str | None) -> jax.Array:
    """What each layer's three GEMMs add to the squared relative error of the whole gradient."""
    config, step = rerun.watched.config, rerun.step
    rules = [rule for rule in config.rules if isinstance(rule, Quantize)]
    if prefix:  # A what-if has no stored scale.
        own = config.recipe if config.recipe and not recipes.is_delayed(config.recipe) else None
        rules = [
            Quantize(
                recipes.what_if(prefix, "gradient", own or recipes.recipe(DEFAULT_RECIPE), False)
            )
        ]
    seed = np.int32(0) if step is None else low_bits(step)
    assert seed is not None
    call = gradient_error.projected(rerun.call, rerun.watched.matmuls, seed)
    matmuls = Matmuls.of(call.jaxpr, call.parameters, config.attention, config.kernels)
    every = Config(Quantize(None), *rules)  # `tapped` differentiates GEMMs that JAX cannot.
    rounded = Instrumentation.of(matmuls, every, lambda _: None)  # It has all been said.
    gemms = {each.gemm.path: each for each in rounded.treated}

    def look(path: Path, has: Passing, lane: Lane) -> jax.Array:
        gemm = gemms[path].gemm
        (result, *_), _ = treated(gemms[path], has.inputs, lane, step, rerun.gates, {})
        error = result.astype(jnp.float32) - has.output.astype(jnp.float32)
        sums = gradient_error.folded(GemmCall(gemm, has.inputs), gemm.result, error, has.gradient)
        return sums[:FOLDS]

    phase = rounded.phase(step)
    lanes = {path: lane_of(each, rerun.scaling, step, phase, {}) for path, each in gemms.items()}
    blanks = {at: jnp.zeros((*each.shape, FOLDS), jnp.float32) for at, each in gemms.items()}
    with gradient_error.differentiating_twice():
        norm, pull = tapped(call, look, lanes, varying(blanks))
        found = pull(jnp.ones_like(norm))
    squares = jnp.zeros(len(rerun.layers), jnp.float32)
    for path, each in gemms.items():
        gemm, sums = each.gemm, shards.replicated(found[path]).reshape(-1, FOLDS)
        first = np.flatnonzero([gemm.is_first_shard(i) for i in gemm.iterations()])
        own, runs = np.unique(_numbers(gemm, rerun.layers).ravel()[first], return_inverse=True)
        by_layer = jax.ops.segment_sum(sums[first], runs, len(own))
        relative = jnp.where(by_layer == 0, 0, by_layer / norm)
        squares += jnp.zeros_like(squares).at[own].set(jnp.square(relative).sum(1))
    return squares


def _lost_updates(rerun: _Rerun) -> jax.Array:
    """For each layer, the percentage of its update that falls on elements which do not change."""
    watched = rerun.watched

    def run(*inputs: jax.Array) -> Arrays:
        call = rerun.call.with_values(inputs)
        return watched.run(call, rerun.step, rerun.gates, rerun.scaling)[0]

    call = Call.of(run, rerun.call.inputs)
    graph, skipped = call.graph, silenced(call)
    weights = [(g, g.site.weight) for g in watched.matmuls.sites if g.site.weight]
    stacks = {i: [level.axis.leaf for level in w.levels] for _, w in weights for i in w.inputs}
    found = (state for state in states.find_states(call) if state.argument in stacks)
    descents = {own: state for state in found if (own := states.descent_of(graph, state))}
    stores, sides = {path: state for (path, _), state in descents.items()}, dict([*descents])
    if not stores:
        raise ValueError(
            f"{LOST_UPDATE} is about the update of a weight, and this function returns none. Wrap "
            "the whole train step, or drop the statistic."
        )

    def kept_axes(path: Path) -> list[int]:
        """Those that count the layers of a stack, if the addition has them."""
        axes, shape = stacks[stores[path].argument], graph.nodes[path].aval.shape
        is_whole = shape == call.jaxpr.in_avals[stores[path].argument].shape and None not in axes
        return [axis for axis in axes if axis is not None and is_whole]

    def replace(step: Step[jax.Array], inputs: Arrays) -> Arrays:
        if step.path in skipped:
            return []
        (new,), state = step.run(inputs), stores[step.path]
        old, update = inputs[::-1] if sides[step.path] else inputs
        info = jnp.finfo(states.narrowest(graph, state))
        # A cast and its inverse may be deleted, and this may not.
        held = lambda x: lax.reduce_precision(lax.optimization_barrier(x), info.nexp, info.nmant)
        size = jnp.broadcast_to(jnp.abs(update.astype(jnp.float32)), new.shape)
        lost = jnp.where(held(new) == held(old), size, 0)
        others = [axis for axis in range(new.ndim) if axis not in kept_axes(step.path)]
        step.lane = varying(jnp.stack([shards.replicated(x.sum(others)) for x in (lost, size)], -1))
        return [new]

    def blank(path: Path) -> jax.Array:
        node = graph.nodes[path]
        loops = [loop.length for loop in loops_around(node)]
        shape = *loops, *(node.aval.shape[axis] for axis in kept_axes(path)), 2
        return varying(jnp.zeros(shape, jnp.float32))

    _, lanes = rewrite(call, Replacing(replace, {*stores, *skipped}), {p: blank(p) for p in stores})
    sums = {}
    for path, state in stores.items():
        if not states.is_compensated(call, state):  # What such a sum drops is not lost.
            loops = range(len(loops_around(graph.nodes[path])))
            sums[state.argument] = shards.replicated(lanes[path].sum(tuple(loops)))
    totals = dict.fromkeys(rerun.layers, jnp.zeros(2, jnp.float32))
    for gemm, weight in weights:
        for layer in gemm.site.layers:
            parts = (sums[i] for i in weight.inputs if i in sums)
            own = (part[layer.index[: part.ndim - 1]].reshape(-1, 2).sum(0) for part in parts)
            totals[layer] = sum(own, totals[layer])
    table = jnp.stack(list(totals.values()))
    lost, size = (lax.psum(varying(table), axes) if (axes := compat.manual_axes()) else table).T
    return jnp.where(size == 0, -1, 100 * lost / size)
