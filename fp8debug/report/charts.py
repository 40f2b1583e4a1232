"""The numbers behind the page's charts, cut down so that any run fits in a few megabytes."""

import base64
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fp8debug.numerics.distribution import BINS
from fp8debug.report import limits
from fp8debug.report.findings import Findings
from fp8debug.report.timeline import Series, Timeline
from fp8debug.runs import run as runs
from pallas_kernels.formats import FORMATS

MAX_COLUMNS = 200
MAX_CELLS = 900_000  # series x statistics x columns, at four bytes each
MAX_TRACKS = 60_000  # series x statistics
MAX_SERIES = 10_000
MAX_HISTOGRAMS = 2_000
_NOT_LOGGED = 0x7FC00001  # a NaN that no statistic is
_COMPARED = ("underflows%", "overflows%", "sqnr_db", "mse")


def is_worse_low(stat: str) -> bool:
    return "sqnr_db" in stat or stat == "min" or "scale_inv_min" in stat


def data(timeline: Timeline, findings: Findings) -> tuple[dict[str, Any], list[str]]:
    """What the page's script draws from, and a note on whatever had to be left out."""
    stats = timeline.numbers
    room = max(min(MAX_SERIES, MAX_TRACKS // max(len(stats), 1)), 1)
    urgent = _most_urgent(timeline.series, findings)
    chosen = set(urgent[:room])
    shown = [series for series in timeline.series if series in chosen]
    index = {series: i for i, series in enumerate(shown)}
    columns = min(timeline.moments, MAX_COLUMNS, MAX_CELLS // (len(shown) * len(stats) or 1) or 1)
    width = -(-timeline.moments // columns)  # Equal columns, but for the last.
    starts = range(0, timeline.moments, width)

    rows = np.concatenate([series.rows for series in shown])
    owner = np.repeat(np.arange(len(shown)), [len(series.rows) for series in shown])
    cell = owner * len(starts) + timeline.moment[rows] // width
    has_histogram = runs.rows_with_array(timeline.run, "exponent_histogram")
    drawn = [series for series in urgent[:room] if has_histogram[series.rows].any()]

    def stat(name: str) -> dict[str, Any]:
        values, logged = (part[rows] for part in timeline.column(name))
        values, worst = values[logged], np.minimum if is_worse_low(name) else np.maximum
        return {
            "name": name,
            "low": is_worse_low(name),
            "cells": _reduced(values, cell[logged], len(shown) * len(starts), worst),
            "last": _reduced(values, owner[logged], len(shown), None),
        }

    def focus(finding: Any) -> dict[str, Any]:
        same = [s for s in shown if (s.layer, s.tensor) == (finding.layer, finding.tensor)]
        times = [(timeline.moment[s.rows], s) for s in same]
        steps = np.flatnonzero(timeline.steps == finding.step)
        moment = steps[0] if len(steps) else len(timeline.steps) + int(finding.since.split()[1])
        series = next((s for moments, s in times if moment in moments), None)
        column = int(moment) // width
        return {
            "series": series and index[series],
            "stat": finding.stat,
            "limit": finding.limit,
            "column": column,
        }

    omitted = []
    if len(shown) < len(timeline.series):
        omitted.append(
            f"The charts and the table show {len(shown):,} of {len(timeline.series):,} tensors. "
            "The findings cover all of them."
        )
    if len(drawn) > MAX_HISTOGRAMS:
        omitted.append(f"Histograms are kept for {MAX_HISTOGRAMS:,} of {len(drawn):,} tensors.")
    return {
        "series": [[s.layer, s.tensor, _recipe(s)] for s in shown],
        "columns": [
            [timeline.label(start), timeline.label(min(start + width, timeline.moments) - 1)]
            for start in starts
        ],
        "stats": list(map(stat, stats)),
        "findings": list(map(focus, findings)),
        "histograms": [
            {"series": index[s], **_histogram(timeline, s, s.rows[has_histogram[s.rows]])}
            for s in drawn[:MAX_HISTOGRAMS]
        ],
        "formats": {
            name: [math.log2(x) for x in (f.info.smallest_subnormal, f.smallest_normal, f.max)]
            for name, f in FORMATS.items()
        },
    }, omitted


def _recipe(series: Series) -> str:
    is_what_if = series.recipe and not series.quantized
    return f"{series.recipe} (what-if)" if is_what_if else series.recipe


def _most_urgent(series: Sequence[Series], findings: Findings) -> list[Series]:
    named = [(f.layer, f.tensor) for f in findings]
    named += [(place.layer, place.tensor) for f in findings for place in f.others]
    ranks = {place: rank for rank, place in enumerate(dict.fromkeys(named))}
    return sorted(series, key=lambda s: ranks.get((s.layer, s.tensor), len(ranks)))


def _reduced(values: np.ndarray, cells: np.ndarray, size: int, worst: np.ufunc | None) -> str:
    """As float32 in base64: each cell's worst value, or with None its last. `cells` is sorted."""
    words = np.full(size, _NOT_LOGGED, "<u4")
    if len(values):
        starts = np.flatnonzero(np.diff(cells, prepend=-1))
        with np.errstate(all="ignore"):
            kept = worst.reduceat(values, starts) if worst else values[np.append(starts[1:], 0) - 1]
            largest = np.finfo(np.float32).max  # Clipped, so that no finite value shows as Inf.
            kept = np.where(np.isfinite(kept), kept.clip(-largest, largest), kept)
        words[cells[starts]] = np.where(np.isnan(kept), np.nan, kept).astype("<f4").view("<u4")
    return base64.b64encode(words.tobytes()).decode()


def _histogram(timeline: Timeline, series: Series, rows: np.ndarray) -> dict[str, Any]:
    """The first and the latest histogram. Once all is NaN, the latest that still shows values."""
    finite = rows[~timeline.nonfinite[rows]]
    first, last = (finite if len(finite) else rows)[[0, -1]]

    def shares(row: int) -> dict[str, Any]:
        [counts] = runs.arrays(timeline.run, "exponent_histogram", [row])
        share = [float(f"{x:.3g}") for x in 100 * counts / max(counts.sum(), 1)]
        filled = np.flatnonzero(counts[1 : BINS - 1]) + 1
        low, high = (int(filled[0]), int(filled[-1]) + 1) if len(filled) else (128, 128)
        return {
            "when": timeline.when(row),
            "from": low - 128,
            "shares": share[low:high],
            "zeros": share[0],
            "nonfinite": share[-1],
        }

    use = limits.use_of(series, None)
    amax, scale_inv = (timeline.column(name).values[last] for name in ("cur_amax", "scale_inv_max"))
    stored = scale_inv * FORMATS[use.format].max if use.may_lag and use.format else math.nan
    log2 = lambda x: math.log2(x) if 0 < x < math.inf else None
    return {
        "last": shares(last),
        "first": shares(first) if first != last else None,
        "format": use.format,
        "amax": log2(amax),
        "stored": log2(stored),
    }


class Spread(NamedTuple):
    """A statistic's median over layers and steps, its worst value, and the layer that had that."""

    typical: float
    worst: float
    layer: str


class Contender(NamedTuple):
    use: limits.Use
    columnwise: bool
    layers: int
    over_limit: int
    spreads: dict[str, Spread]


def recipes(timeline: Timeline) -> dict[str, Any]:
    """One row for each recipe on each kind of tensor."""
    found: dict[tuple[limits.Use, bool], dict[str, dict[str, Spread]]] = {}
    for base in _COMPARED:
        for request in limits.requests(timeline, base):
            for series in timeline.series:
                if len(values := timeline.track(series, request.name).values):
                    key = limits.use_of(series, request.prefix), request.columnwise
                    layers = found.setdefault(key, {}).setdefault(base, {})
                    worst = values.min() if is_worse_low(base) else values.max()
                    layers[series.layer] = Spread(_middle(values), float(worst), series.layer)

    def spread(base: str, layers: dict[str, Spread]) -> Spread:
        worst = (min if is_worse_low(base) else max)(layers.values(), key=lambda s: s.worst)
        return worst._replace(typical=_middle(np.array([s.typical for s in layers.values()])))

    rows = [
        Contender(
            *(use, columnwise, max(map(len, stats.values()))),
            sum(s.worst > use.underflow_limit for s in stats.get("underflows%", {}).values()),
            {base: spread(base, layers) for base, layers in stats.items()},
        )
        for (use, columnwise), stats in found.items()
    ]
    tensors = list(dict.fromkeys(series.tensor for series in timeline.series))
    rows.sort(key=lambda row: (tensors.index(row.use.tensor), not row.use.is_real, -row.use.bits))
    return {"rows": rows, "stats": [b for b in _COMPARED if any(b in row.spreads for row in rows)]}


def _middle(values: np.ndarray) -> float:
    """A median that is one of the values, and so survives an infinite SQNR."""
    return float(np.sort(values)[len(values) // 2])
