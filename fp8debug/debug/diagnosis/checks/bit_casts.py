"""A cast that is written with shifts and masks, and drops a float's low bits without rounding."""

import collections
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from fp8debug.debug.chains import Chain, Seen, chain_of
from fp8debug.debug.cures.edits import RoundBits
from fp8debug.debug.cures.ladders import Candidate
from fp8debug.debug.cures.positions import positions_of
from fp8debug.debug.diagnosis import limits
from fp8debug.debug.diagnosis.call import DiagnosedCall
from fp8debug.debug.diagnosis.checks import Check, Diagnosis, worst_of
from fp8debug.debug.diagnosis.proposals import Meter, Metered
from fp8debug.debug.diagnosis.readings import ChainGauge, Readings
from fp8debug.debug.quantizers import find_bit_casts
from fp8debug.findings import Finding
from fp8debug.messages import percent
from fp8debug.numerics.measures import finite
from fp8debug.program.ir.containers import Path


def check(call: DiagnosedCall) -> Check:
    gauges = [
        ChainGauge(chain, functools.partial(_read, chain)) for chain in find_bit_casts(call.graph)
    ]

    def judge(readings: Readings, earlier: Diagnosis) -> Iterator[Metered]:
        by_line = collections.defaultdict[str, dict[Path, Finding]](dict)
        for gauge in gauges if earlier.is_finite else ():
            last = gauge.chain[-1]
            for smaller, larger, shrinkage in readings[gauge]:
                if smaller >= limits.FEWEST_CODES and not larger and shrinkage < limits.LOST:
                    by_line[last.source][last.path] = _finding(call, last.path, float(shrinkage))
        for faults in by_line.values():
            candidate = Candidate(
                "Round to nearest.", (RoundBits(positions_of(call.graph, faults)),)
            )
            meter = functools.partial(_meter, call.graph.nodes[min(faults)].source)
            yield Metered(worst_of(faults.values()), "the shrinkage", meter, candidate=candidate)

    return Check(judge, gauges, order=39)


def _read(chain: Chain, seen: Seen) -> jax.Array:
    """How many magnitudes fall and rise, and by what share they fall in all."""
    before = abs(finite(seen[chain[0].path].inputs[0]))
    after = abs(finite(seen[chain[-1].path].outputs[0]))
    return jnp.stack(
        [(after < before).sum(), (after > before).sum(), (before - after).sum() / before.sum()]
    )


def _meter(source: str, call: DiagnosedCall) -> Meter:
    """The cure casts a second time, what it has and what the first cast drops: `x + dropped`."""
    graph = call.graph
    casts = [chain for chain in find_bit_casts(graph) if chain[-1].source == source]
    with_sums = [
        [*chain_of(graph, chain[0].sources & graph.named({"add"})), *chain] for chain in casts
    ]
    gauges = [ChainGauge(c, functools.partial(_read, c)) for c in with_sums if c[0].name == "add"]
    shrinkages = lambda readings: (abs(float(r[2])) for gauge in gauges for r in readings[gauge])
    return Meter(gauges, lambda readings: max(shrinkages(readings), default=1))


def _finding(call: DiagnosedCall, path: Path, shrinkage: float) -> Finding:
    return Finding(
        kind="truncation",
        title="A cast drops its low bits without rounding",
        detail=f"No value grows, so the tensor shrinks by {percent(shrinkage)}. Such errors add up "
        "in a sum, and from layer to layer.",
        remedy="Use astype or lax.reduce_precision, or add half a step to the bits first.",
        source=call.graph.nodes[path].source,
        layer=call.layer(path),
        stat="relative bias",
        size=shrinkage,
    )
