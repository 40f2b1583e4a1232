"""Integer arithmetic that wraps around, on its way to a float, a clip or a division."""

import collections
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from fp8debug.debug import chains
from fp8debug.debug.chains import CASTS, Chain, Seen
from fp8debug.debug.cures.edits import WidenIntegers
from fp8debug.debug.cures.ladders import Candidate
from fp8debug.debug.cures.positions import positions_of
from fp8debug.debug.diagnosis.checks import Check, Diagnosis, Explained, Verdict, worst_of
from fp8debug.debug.diagnosis.proposals import Curable
from fp8debug.debug.diagnosis.readings import ChainGauge, Readings
from fp8debug.findings import Finding
from fp8debug.messages import percent
from fp8debug.program.call import Call
from fp8debug.program.ir.dtypes import is_float
from fp8debug.program.ir.graph import Graph, Node
from fp8debug.program.ir.primitives import CLIPS, PARTS

_BY_SIZE = CLIPS | {"div"}  # What they make of a wrapped number is never meant.


def check(call: Call) -> Check:
    graph = call.graph
    gauges = [ChainGauge(chain, functools.partial(_read, chain)) for chain in _chains(graph)]

    def judge(readings: Readings, earlier: Diagnosis) -> Iterator[Verdict]:
        by_line = collections.defaultdict[str, dict[Node, Finding]](dict)
        for gauge in gauges:
            shares, peaks = np.max(readings[gauge] or [np.zeros((2, 1))], axis=0)
            if shares[-1]:  # A later operation may wrap back.
                first = int(np.flatnonzero(shares)[0])
                node = gauge.chain[first]
                by_line[node.source][node] = _finding(call, node, shares[first], peaks[first])
                yield Explained({node.path for node in gauge.chain})
        for faults in by_line.values():
            at = positions_of(graph, (node.path for node in faults))
            dtypes = [np.dtype(np.int32)] * all(n.aval.dtype.itemsize < 4 for n in faults)
            ladder = [
                Candidate(f"Compute this in {d}.", (WidenIntegers(at, d),))
                for d in (*dtypes, chains.FLOAT32)
            ]
            yield Curable(worst_of(faults.values()), ladder, ladder[-1].edits)

    return Check(judge, gauges, order=36)


def _is_whole(aval: object) -> bool:
    return jnp.issubdtype(getattr(aval, "dtype", bool), jnp.integer)


def _chains(graph: Graph) -> Iterator[Chain]:
    """Hashes, random bits and packed codes wrap on purpose, but never reach either this way."""

    def is_arithmetic(node: Node) -> bool:
        if (
            not chains.is_arithmetic(node)
            or not _is_whole(node.aval)
            or not _is_whole(node.in_avals[0])
        ):
            return False
        if node.name not in CASTS or _width(node.aval) > _width(node.in_avals[0]):
            return True
        # A cast of stored or unpacked bytes picks some of their bits.
        makers = [graph.nodes.get(source) for source in node.sources]
        is_narrowing = _width(node.aval) < _width(node.in_avals[0])
        return all(
            chains.is_arithmetic(maker) and (is_narrowing or maker.name not in PARTS)
            if maker
            else is_narrowing
            for maker in makers
        )

    for end in chains.chain_of(graph, graph.named(CASTS | _BY_SIZE) & graph.live):
        for operand in end.operands if is_float(end.aval) or end.name in _BY_SIZE else ():
            paths = graph.upstream(operand, chains.beside(graph, end, is_arithmetic))
            if any(map(_may_wrap, chain := chains.chain_of(graph, paths - graph.fixed))):
                yield chain


def _width(aval: ShapedArray) -> int:
    return jnp.iinfo(aval.dtype).bits


def _may_wrap(node: Node) -> bool:
    if node.name in PARTS:
        return _width(node.aval) < min(_width(node.in_avals[0]), 32)
    is_counting = node.name in ("add", "sub", "neg") or node.aval.dtype.kind == "u"
    return _width(node.aval) < 32 or (_width(node.aval) == 32 and not is_counting)


def _read(chain: Chain, seen: Seen) -> jax.Array:
    """For each operation, the share of its results that are not the true ones, and their peak."""
    exact = chains.rerun(chain, seen, {}, chains.as_numbers)

    def read(node: Node) -> jax.Array:
        true, got = exact[node.path], seen[node.path].outputs[0].astype(jnp.float32)
        is_wrong = abs(got - true) > 2.0 ** (min(_width(n.aval) for n in chain) - 1) + 1e-3 * abs(
            true
        )
        return jnp.stack([is_wrong.sum() / max(true.size, 1), abs(true).max(initial=0)])

    return jnp.stack(list(map(read, chain)), 1)


def _finding(call: Call, node: Node, share: float, peak: float) -> Finding:
    dtype, name = node.aval.dtype, "a cast" if node.name in CASTS else node.name
    info = jnp.iinfo(dtype)
    return Finding(
        kind="wraparound",
        title=f"Arithmetic in {dtype} wraps around",
        detail=f"{percent(share)} of the results of {name} lie outside {info.min} to {info.max}, "
        f"and come out as quite other numbers. Their magnitudes reach {peak:.6g}.",
        remedy=f"Cast its operands to {'int32' if info.bits < 32 else 'float32'} first.",
        source=node.source,
        layer=call.layer(node.path),
        stat="share of elements",
        size=float(share),
    )
