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
from fp8debug.report.ranking import is_worse_low
from fp8debug.report.timeline import Timeline

COMPARED = ("underflows%", "overflows%", "sqnr_db", "mse")


class Spread(NamedTuple):
    """A statistic's median over layers and steps, its worst value, and the layer that had that."""

    typical: float
    worst: float
    layer: str


class Contender(NamedTuple):
    """One recipe on one kind of tensor."""

    use: Use
    columnwise: bool
    layers: int
    over_limit: int  # the layers whose underflow under it would be a finding
    has_finding: bool  # which a what-if beside the recipe in use never has
    spreads: dict[str, Spread]


def contenders(timeline: Timeline, findings: Findings) -> list[Contender]:
    found = collections.defaultdict(lambda: collections.defaultdict(list))
    for spell in (spell for series in timeline.series for spell in timeline.spells(series)):
        for base in COMPARED:
            for reading in quantization.readings(timeline, spell, base):
                found[reading.use, timeline.known[reading.stat].columnwise][base].append(reading)
    named = {(at.layer, at.tensor, f.stat) for f in findings for at in (f, *f.others)}
    rows = []
    for (use, columnwise), bases in found.items():
        over = [reading for reading in bases.get("underflows%", ()) if _is_over(reading)]
        rows.append(
            Contender(
                use=use,
                columnwise=columnwise,
                layers=len({r.series.layer for readings in bases.values() for r in readings}),
                over_limit=len({reading.series.layer for reading in over}),
                has_finding=any((r.series.layer, use.tensor, r.stat) in named for r in over),
                spreads={base: _spread(bases[base]) for base in COMPARED if base in bases},
            )
        )
    tensors = list(dict.fromkeys(series.tensor for series in timeline.series))
    return sorted(rows, key=lambda r: (tensors.index(r.use.tensor), not r.use.is_real, -r.use.bits))


def _is_over(reading: StatReading) -> bool:
    return any(isinstance(sign, Sign) for sign in quantization.underflow(reading))


def _spread(readings: Sequence[StatReading]) -> Spread:
    worst_of = np.argmin if is_worse_low(readings[0].stat) else np.argmax
    worsts = [reading.values[worst_of(reading.values)] for reading in readings]
    typical = _middle(np.array([_middle(reading.values) for reading in readings]))
    worst = int(worst_of(worsts))
    return Spread(typical, float(worsts[worst]), readings[worst].series.layer)


def _middle(values: np.ndarray) -> float:
    """A median that is one of the values, and so survives an infinite SQNR."""
    return float(np.sort(values)[len(values) // 2])
