"""A decay of the weights that rounding drops, although the rest of their update lands."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fp8debug.compat import Arrays
from fp8debug.debug import chains
from fp8debug.debug.chains import Chain, Seen, source_of
from fp8debug.debug.cures.edits import Widen
from fp8debug.debug.cures.ladders import Candidate
from fp8debug.debug.diagnosis import limits
from fp8debug.debug.diagnosis.call import DiagnosedCall
from fp8debug.debug.diagnosis.checks import Check, Diagnosis, Explained, Verdict, worst_of
from fp8debug.debug.diagnosis.proposals import Meter, Metered
from fp8debug.debug.diagnosis.readings import ChainGauge, Gauge, Readings
from fp8debug.debug.rounding.reruns import bits
from fp8debug.debug.rounding.suspects import Lineage
from fp8debug.findings import Finding
from fp8debug.messages import percent
from fp8debug.program.ir.graph import ARGUMENT, Node
from fp8debug.program.ir.primitives import MATMULS, SAME_NUMBERS


class Decay(NamedTuple):
    """`old * factor`, and the sum that takes it if the factor is small."""

    argument: int
    product: Node
    operand: int  # the product's, that is the old value
    chain: Chain  # the factor's own operations, the product, and that sum


def check(call: DiagnosedCall) -> Check:
    found = [
        (decay, ChainGauge(decay.chain, functools.partial(_read, decay))) for decay in _decays(call)
    ]

    def judge(readings: Readings, earlier: Diagnosis) -> Iterator[Verdict]:
        told = {place.argument for f in earlier.findings for place in (f, *f.others)}
        new = [
            (d, g) for d, g in found if earlier.is_finite and call.arguments[d.argument] not in told
        ]
        alike = collections.defaultdict[str, dict[Node, Finding]](dict)
        for decay, gauge in new:
            for factor, in_product, in_sum in readings[gauge][:1]:
                is_term = abs(factor) < limits.SMALL_TERM
                node, share = (decay.chain[-1], in_sum) if is_term else (decay.product, in_product)
                if factor not in (0, 1) and share >= (1 if node is decay.product else limits.MOST):
                    finding = _finding(call, decay, node, float(factor), float(share))
                    alike[node.source][node] = finding
                    yield Explained({each.path for each in decay.chain if each.path <= node.path})
        for faults in alike.values():
            yield _with_cure(call, list(faults), worst_of(faults.values()))

    return Check(judge, [gauge for _, gauge in found], order=34)


def _decays(call: DiagnosedCall) -> Iterator[Decay]:
    graph, jaxpr = call.graph, call.jaxpr
    is_direct = lambda path: graph.nodes[path].name not in MATMULS and path not in graph.transposed
    for i, old in enumerate(jaxpr.in_avals):
        if bits(old) != 16 or old.size < limits.UNLUCKY:
            continue
        views = {(ARGUMENT, i)} | graph.after([(ARGUMENT, i)], graph.named(SAME_NUMBERS))
        ends = [
            s
            for s, new in zip(graph.results, jaxpr.out_avals, strict=True)
            if (new.shape, new.dtype) == (old.shape, old.dtype)
        ]
        for node in chains.chain_of(graph, graph.users_of(views) & graph.named({"mul"})):
            operand = int(source_of(node, 0) not in views)
            if bits(node.aval) != 16 or node.in_avals[1 - operand].size != 1:
                continue
            if not (reached := graph.downstream([node.path], is_direct) & frozenset().union(*ends)):
                continue
            is_lone = chains.beside(graph, node, lambda n: n.aval.size == 1 and bits(n.aval) == 16)
            is_sum = chains.beside(graph, node, lambda n: n.name in ("add", "sub"))
            # A small multiple is a decay only if the old value is also kept, by another way.
            kept = graph.after(views, lambda p, node=node: p != node.path and is_direct(p))
            sums = sorted(filter(is_sum, graph.users[node.path]))[: bool(kept & reached)]
            paths = {node.path, *sums, *graph.upstream(node.operands[1 - operand], is_lone)}
            yield Decay(i, node, operand, chains.chain_of(graph, paths))


def _read(decay: Decay, seen: Seen) -> jax.Array:
    """The factor with no rounding; and the shares that the product and the sum leave unchanged."""
    product, last = decay.product, decay.chain[-1]
    exact = chains.rerun(decay.chain, seen, {}, chains.in_float32)
    own = seen[product.path].inputs[1 - decay.operand]
    factor = jnp.asarray(exact.get(source_of(product, 1 - decay.operand) or (), own), jnp.float32)
    in_sum = (
        0
        if last is product
        else _unchanged(int(source_of(last, 0) == product.path), *seen[last.path])
    )
    return jnp.stack([factor.reshape(()), _unchanged(decay.operand, *seen[product.path]), in_sum])


def _unchanged(operand: int, inputs: Arrays, outputs: Arrays) -> jax.Array:
    """Among the elements that should change, the share that is still that operand."""
    is_due = (inputs[0] != 0) & (inputs[1] != 0)
    is_lost = is_due & (abs(outputs[0]) == abs(inputs[operand]))
    return is_lost.sum(dtype=jnp.float32) / jnp.maximum(is_due.sum(dtype=jnp.float32), 1)


def _with_cure(call: DiagnosedCall, nodes: Sequence[Node], finding: Finding) -> Metered:
    graph, paths = call.graph, [node.path for node in nodes]
    factors = graph.upstream(paths, lambda p: p in paths or graph.nodes[p].aval.size == 1)
    edit = Widen.of(graph, Lineage(graph).heirs(paths) | factors)
    candidate = Candidate("Apply the decay in float32.", (edit,))

    def meter(changed: DiagnosedCall) -> Meter:
        is_it = lambda n: (
            (n.name, n.source) == (nodes[0].name, nodes[0].source)
            and n.aval.shape == nodes[0].aval.shape
        )
        either = lambda *ran: jnp.maximum(_unchanged(0, *ran), _unchanged(1, *ran))
        gauges = [Gauge(path, either) for path in sorted(changed.graph.where(is_it))]
        return Meter(
            gauges, lambda readings: min((float(r) for g in gauges for r in readings[g]), default=1)
        )

    # A plain cast of the new value would drop the decay all the same.
    between = graph.downstream(paths, graph.other_than({"bitcast_convert_type"} | MATMULS))
    is_rounded_again = any(between & sources for sources in graph.results)
    if not is_rounded_again:
        return Metered(finding, "the share that is lost", meter, candidate=candidate)
    names = {finding.argument, *(other.argument for other in finding.others)}
    states = {s.argument: s.output for s in call.states if call.arguments[s.argument] in names}
    return Metered(finding, "the share that is lost", meter, states)


def _finding(call: DiagnosedCall, decay: Decay, node: Node, factor: float, share: float) -> Finding:
    dtype = node.aval.dtype
    detail = f"The old value is to be multiplied by {factor:.7g}, which changes nothing in {dtype}."
    if node is not decay.product:
        detail = (
            f"The old value times {factor:.3g} is too small beside the other term to change their "
            f"sum in {dtype}, for {percent(share)} of the elements."
        )
    return Finding(
        kind="lost_update",
        title="A decay is rounded away",
        detail=detail,
        remedy="Form the whole new value in float32, and store it so or round it stochastically.",
        source=node.source,
        argument=call.arguments[decay.argument],
        stat="share of elements",
        size=share,
        limit=limits.MOST,
    )
