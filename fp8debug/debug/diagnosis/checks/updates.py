"""Updates of parameters, averages and counters that rounding throws away."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.compat import Arrays
from fp8debug.debug.diagnosis import limits
from fp8debug.debug.diagnosis.call import DiagnosedCall
from fp8debug.debug.diagnosis.checks import Check, Diagnosis, Explained, Verdict, worst_of
from fp8debug.debug.diagnosis.proposals import Meter, Metered
from fp8debug.debug.diagnosis.readings import Gauge, OutputGauge, Readings
from fp8debug.debug.rounding.reruns import Rerun, as_written
from fp8debug.findings import Finding
from fp8debug.messages import percent
from fp8debug.program.call import Call
from fp8debug.program.ir.graph import Graph
from fp8debug.program.rewrite import Step, rewrite
from fp8debug.program.states import (
    ADDITIONS,
    Carry,
    constant_factor,
    is_compensated,
    narrowest,
    store_of,
)

_FLOAT32 = np.dtype(np.float32)


def check(call: DiagnosedCall) -> Check:
    graph = call.graph
    narrow = [state for state in call.states if _may_lose_updates(call, state)]
    unchanged = OutputGauge(functools.partial(_read_unchanged, narrow))
    totals = (state for state in call.states if _is_total(call, state))
    absorbed = {state: Gauge(store_of(graph, state).path, _read_absorbed) for state in totals}

    def judge(readings: Readings, earlier: Diagnosis) -> Iterator[Verdict]:
        if not earlier.is_finite:
            return
        counts = dict(zip(narrow, readings[unchanged], strict=True))
        counts |= {s: sum(readings[gauge], np.zeros(2, int)) for s, gauge in absorbed.items()}
        by_line = collections.defaultdict[tuple[bool, tuple[str, ...]], list[Carry]](list)
        for state, (due, lost) in counts.items():
            share, never_decays = lost / max(due, 1), _never_decays(graph, state)
            is_many = lost >= limits.UNLUCKY or share >= limits.MOST
            if never_decays or (share >= limits.LOST and is_many):
                by_line[never_decays, store_of(graph, state).stack].append(state)
        for _, states in sorted(by_line.items(), key=lambda item: item[0][0]):
            states.sort(key=lambda state: -int(counts[state][1]))
            worst = worst_of(_finding(call, state, *counts[state].tolist()) for state in states)
            pairs = {state.argument: state.output for state in states}
            meter = functools.partial(_meter, pairs)
            yield (
                worst
                if states[0] in absorbed
                else Metered(worst, "the share that is lost", meter, pairs)
            )
            yield Explained({path for state in states for path in state.chain})

    return Check(judge, [unchanged, *absorbed.values()], order=30)


def _meter(pairs: Mapping[int, int], call: DiagnosedCall) -> Meter:
    states = [state for state in call.states if pairs.get(state.argument) == state.output]
    gauge = OutputGauge(functools.partial(_read_unchanged, states))

    def size(readings: Readings) -> float:
        if len(states) < len(pairs) or any(_never_decays(call.graph, state) for state in states):
            return 1.0
        return max(lost / max(due, 1) for due, lost in readings[gauge])

    return Meter([gauge], size)


def _read_unchanged(states: Sequence[Carry], call: Call, outputs: Arrays) -> Arrays:
    """For each state, how many elements should change, and how many of those do not."""
    if not states:
        return []
    chains = {path for state in states for path in state.chain}

    def with_exact_updates(step: Step[None], inputs: Arrays) -> Arrays:
        return step.run(inputs, _FLOAT32) if step.path in chains else as_written(step.eqn, inputs)

    # The compiler computes what the two runs share only once.
    exact, _ = rewrite(call, Rerun(with_exact_updates, _FLOAT32))

    def count(state: Carry) -> jax.Array:
        old = call.inputs[state.argument].astype(_FLOAT32)
        is_due = abs(exact[state.output] - old) > limits.DUE * abs(old)
        is_lost = is_due & (outputs[state.output].astype(_FLOAT32) == old)
        return jnp.stack([is_due.sum(dtype=jnp.uint32), is_lost.sum(dtype=jnp.uint32)])

    return list(map(count, states))


def _read_absorbed(inputs: Arrays, outputs: Arrays) -> jax.Array:
    """Whether both terms count, and whether the sum is one of them all the same."""
    first, second = inputs
    is_due = (first != 0) & (second != 0)
    is_lost = is_due & ((outputs[0] == first) | (outputs[0] == second))
    return jnp.stack([is_due.sum(), is_lost.sum()])


def _may_lose_updates(call: Call, state: Carry) -> bool:
    is_narrow = narrowest(call.graph, state).itemsize < 4
    is_quick = state.decay is not None and state.decay <= limits.QUICK_DECAY
    return is_narrow and not is_quick and not is_compensated(call, state)


def _is_total(call: Call, state: Carry) -> bool:
    """Float32 counters and totals too stop growing, at about 2**24 times what is added."""
    store, aval = store_of(call.graph, state), call.jaxpr.in_avals[state.argument]
    is_total = aval.size == 1 and state.decay is None and store.name == "add"
    is_wide = narrowest(call.graph, state).itemsize >= 4
    is_trained = store.path in call.graph.optimizer
    return is_total and is_wide and not is_trained and not is_compensated(call, state)


def _never_decays(graph: Graph, state: Carry) -> bool:
    """`d * old + (1 - d) * new` with a `d` of exactly 1, once it is rounded."""
    store = store_of(graph, state)
    if state.decay != 1 or store.name not in ADDITIONS:
        return False
    factors = [
        constant_factor(graph, graph.nodes[path]) for path in store.sources if path in graph.nodes
    ]
    eps = max(float(jnp.finfo(dtype).eps) for dtype in store.floats)
    return any(factor and 0 < factor < eps / 2 for factor in factors)


def _finding(call: Call, state: Carry, due: int, lost: int) -> Finding:
    dtype, share = narrowest(call.graph, state), lost / max(due, 1)
    title = "An update is rounded away"
    detail = (
        f"{percent(share)} of the elements that should change ({lost:,} of {due:,}) keep their "
        f"old value, because the change is under half a step of {dtype}."
    )
    remedy = (
        f"Store it and update it in float32, and cast it to {dtype} only where it is used. In "
        f"Flax that is param_dtype=jnp.float32 with dtype=jnp.{dtype}."
    )
    if dtype.itemsize >= 4:
        remedy = "Count in an integer, or keep a second number for what the sum drops."
    if _never_decays(call.graph, state):
        title, share = "A running average never decays", 1.0
        detail = f"Its decay rate rounds to 1 in {dtype}, so 100% of its elements never decay."
        if lost:
            detail += f" In this call {lost:,} of the {due:,} that should change do not."
        remedy = (
            "Keep running averages in float32. An optimizer's moments take the dtype of the "
            "parameters that it is initialized with."
        )
    return Finding(
        kind="lost_update",
        title=title,
        detail=detail,
        remedy=remedy,
        source=store_of(call.graph, state).source,
        argument=call.arguments[state.argument],
        stat="share of elements",
        size=share,
        limit=limits.LOST,
    )
