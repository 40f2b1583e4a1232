"""The page's table of recipes side by side."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fp8debug.findings import Findings
from fp8debug.report.checks import quantization
from fp8debug.report.checks.quantization import StatReading
from fp8debug.report.checks.signs import Sign
from fp8debug.report.limits import Use
from fp8debug.report.ranking import OF_A_LAYER, WORST_BY, is_worse_low
from fp8debug.report.timeline import Timeline

COMPARED = ("underflows%", "overflows%", "sqnr_db", "mse")


class Spread(NamedTuple):
    """A statistic's median over layers and steps, and its worst value."""

    typical: float
    worst: float


class Contender(NamedTuple):
    """One recipe on one kind of tensor."""

    use: Use
    columnwise: bool
    layers: int
    over_limit: int  # the layers whose underflow under it would be a finding
    has_finding: bool  # which a what-if beside the recipe in use never has
    spreads: dict[str, Spread]
    worst: StatReading | None  # of the worst layer, by the best measure that tells layers apart


def contenders(timeline: Timeline, findings: Findings) -> list[Contender]:
    found = collections.defaultdict(lambda: collections.defaultdict(list))
    harms = collections.defaultdict(list)  # A layer's harm is logged on its gradient alone.
    for spell in (spell for series in timeline.series for spell in timeline.spells(series)):
        for base in OF_A_LAYER:
            for reading in quantization.readings(timeline, spell, base):
                harms[reading.use.recipe, reading.use.is_real, base].append(reading)
        for base in COMPARED:
            for reading in quantization.readings(timeline, spell, base):
                found[reading.use, timeline.known[reading.stat].columnwise][base].append(reading)
    named = {(at.layer, at.tensor, f.stat) for f in findings for at in (f, *f.others)}
    rows = []
    for (use, columnwise), bases in found.items():
        over = [reading for reading in bases.get("underflows%", ()) if _is_over(reading)]
        layers = {r.series.layer for readings in bases.values() for r in readings}
        measures = {
            base: [r for r in harms[use.recipe, use.is_real, base] if r.series.layer in layers]
            for base in OF_A_LAYER
        } | bases
        worsts = (_worst(measures.get(base, ()), base in OF_A_LAYER) for base in WORST_BY)
        rows.append(
            Contender(
                use=use,
                columnwise=columnwise,
                layers=len(layers),
                over_limit=len({reading.series.layer for reading in over}),
                has_finding=any((r.series.layer, use.tensor, r.stat) in named for r in over),
                spreads={base: _spread(bases[base]) for base in COMPARED if base in bases},
                worst=next(filter(None, worsts), None),
            )
        )
    tensors = list(dict.fromkeys(series.tensor for series in timeline.series))
    return sorted(rows, key=lambda r: (tensors.index(r.use.tensor), not r.use.is_real, -r.use.bits))


def _is_over(reading: StatReading) -> bool:
    return any(isinstance(sign, Sign) for sign in quantization.underflow(reading))


def _spread(readings: Sequence[StatReading]) -> Spread:
    worst_of = np.min if is_worse_low(readings[0].stat) else np.max
    typical = _middle(np.array([_middle(reading.values) for reading in readings]))
    return Spread(typical, float(worst_of([worst_of(reading.values) for reading in readings])))


def _worst(readings: Sequence[StatReading], by_mean: bool) -> StatReading | None:
    """Harm counts by its mean, as in its own section, and an error by its worst step."""
    badness = lambda reading: -reading.values if is_worse_low(reading.stat) else reading.values
    scores = [sum(x.tolist()) / len(x) if by_mean else x.max() for x in map(badness, readings)]
    return readings[int(np.argmax(scores))] if len(set(scores)) > 1 else None


def _middle(values: np.ndarray) -> float:
    """A median that is one of the values, and so survives an infinite SQNR."""
    return float(np.sort(values)[len(values) // 2])
