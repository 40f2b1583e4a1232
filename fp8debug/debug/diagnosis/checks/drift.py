"""State whose rounding is small in one call, and adds up when each call feeds the next."""

import collections
import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug.debug import chains
from fp8debug.debug.chains import AFFINE, Chain, Seen, source_of
from fp8debug.debug.diagnosis import limits
from fp8debug.debug.diagnosis.call import DiagnosedCall
from fp8debug.debug.diagnosis.checks import Check, Diagnosis, Explained, Verdict, worst_of
from fp8debug.debug.diagnosis.proposals import Meter, Metered
from fp8debug.debug.diagnosis.readings import ChainGauge, Readings
from fp8debug.debug.rounding.reruns import as_written, bits
from fp8debug.findings import Finding
from fp8debug.messages import percent
from fp8debug.numerics.measures import rms
from fp8debug.program.ir.dtypes import is_float
from fp8debug.program.ir.graph import ARGUMENT, Node
from fp8debug.program.ir.primitives import SAME_NUMBERS

_LINEAR = SAME_NUMBERS | AFFINE | {"neg", "select_n"}


class Recurrence(NamedTuple):
    """`new = decay * old + input`, where neither depends on `old`, however it is spelt."""

    argument: int
    output: int
    chain: Chain

    @property
    def calls(self) -> int:
        return int(
            np.clip(limits.ITERATED // self.chain[-1].aval.size, limits.FEWEST_CALLS, limits.CALLS)
        )

    @property
    def narrow(self) -> list[Node]:
        return [node for node in self.chain if bits(node.aval) < 32]

    def gauge(self) -> ChainGauge:
        return ChainGauge(self.chain, functools.partial(_read, self))


def check(call: DiagnosedCall) -> Check:
    found = [(each, each.gauge()) for each in _recurrences(call) if each.narrow]

    def judge(readings: Readings, earlier: Diagnosis) -> Iterator[Verdict]:
        by_line = collections.defaultdict[str, list[tuple[Recurrence, Finding]]](list)
        for each, gauge in found if earlier.is_finite else ():
            once, often = max(map(tuple, readings[gauge]), key=lambda r: r[1], default=(0, 0))
            is_new = earlier.explained.isdisjoint(node.path for node in each.chain)
            if is_new and often > limits.DRIFT:
                by_line[each.narrow[-1].source].append((each, _finding(call, each, once, often)))
                yield Explained({node.path for node in each.chain})
        for alike in by_line.values():
            alike.sort(key=lambda pair: -(pair[1].size or 0))
            pairs = {each.argument: each.output for each, _ in alike}
            worst = worst_of(finding for _, finding in alike)
            yield Metered(worst, "the drift", functools.partial(_meter, pairs), pairs)

    return Check(judge, [gauge for _, gauge in found], order=32)


def _meter(pairs: Mapping[int, int], call: DiagnosedCall) -> Meter:
    gauges = [
        each.gauge() for each in _recurrences(call) if pairs.get(each.argument) == each.output
    ]

    def size(readings: Readings) -> float:
        drifts = (float(often) for gauge in gauges for _, often in readings[gauge])
        return max(drifts, default=0) if len(gauges) == len(pairs) else np.inf

    return Meter(gauges, size)


def _recurrences(call: DiagnosedCall) -> Iterator[Recurrence]:
    """An optimizer's state is left out: no gradient stays the same for long."""
    graph, jaxpr = call.graph, call.jaxpr
    linear = (
        graph.where(lambda node: node.name in _LINEAR or node.overwrites)
        - graph.transposed
        - graph.optimizer
    )
    outputs = {min(sources): j for j, sources in enumerate(graph.results) if len(sources) == 1}
    for i, old in enumerate(jaxpr.in_avals):
        reached = graph.after([(ARGUMENT, i)], linear) if is_float(old) and old.size else set()
        for end in sorted(reached & outputs.keys()):
            new, chain = (
                graph.nodes[end].aval,
                chains.chain_of(graph, graph.upstream([end], reached)),
            )
            is_alike = (new.shape, new.dtype) == (old.shape, old.dtype) and outputs[
                end
            ] in call.watched
            if is_alike and _is_recurrence(call, i, chain):
                yield Recurrence(i, outputs[end], chain)


def _is_recurrence(call: DiagnosedCall, argument: int, chain: Chain) -> bool:
    own = {(ARGUMENT, argument), *(node.path for node in chain)}
    dependent = call.graph.after([(ARGUMENT, argument)])

    def is_linear(node: Node) -> bool:
        uses = [i for i in range(len(node.operands)) if source_of(node, i) in own]
        is_plain = {"mul": len(uses) == 1, "div": uses == [0]}.get(node.name, bool(uses))
        return is_plain and not (node.sources & dependent) - own

    names = {node.name for node in chain}
    is_together = len(set(map(chains.trace_of, chain))) == 1
    return (
        is_together
        and bool(names & {"mul", "div"})
        and bool(names & {"add", "sub"})
        and all(map(is_linear, chain))
    )


def _read(recurrence: Recurrence, seen: Seen) -> jax.Array:
    """The state's error after one call and after many. It is 0 unless the state decays."""
    chain, argument = recurrence.chain, (ARGUMENT, recurrence.argument)
    place = [source_of(chain[0], i) for i in range(len(chain[0].operands))].index(argument)
    start = seen[chain[0].path].inputs[place] + jnp.zeros_like(seen[chain[-1].path].outputs[0])
    narrow = lambda old: chains.rerun(chain, seen, {argument: old}, as_written)[chain[-1].path]
    wide = lambda old: chains.rerun(chain, seen, {argument: old}, chains.in_float32)[chain[-1].path]
    first = start.astype(jnp.float32)

    def error(got: jax.Array, exact: jax.Array) -> jax.Array:
        return rms(got.astype(jnp.float32) - exact) / jnp.maximum(rms(exact), rms(first))

    both = lambda _, pair: (narrow(pair[0]), wide(pair[1]))
    errors = [
        error(narrow(start), wide(first)),
        error(*lax.fori_loop(0, recurrence.calls, both, (start, first))),
    ]
    _, decay = jax.jvp(wide, [first], [jnp.ones_like(first)])
    return jnp.where(((decay >= 0) & (decay <= 1)).all(), jnp.nan_to_num(jnp.stack(errors)), 0)


def _finding(call: DiagnosedCall, each: Recurrence, once: float, often: float) -> Finding:
    store = each.narrow[-1]
    return Finding(
        kind="drift",
        title=f"State in {store.aval.dtype} drifts from call to call",
        detail=f"It is off by {percent(once)} after this call. Fed back {each.calls:,} times with "
        f"the same other inputs, it is off by {percent(often)}, as its slow changes are dropped.",
        remedy="Keep the state in float32 between calls, and cast it only where it is used.",
        source=store.source,
        argument=call.arguments[each.argument],
        layer=call.layer(store.path),
        stat="relative error",
        size=float(often),
        limit=limits.DRIFT,
    )
