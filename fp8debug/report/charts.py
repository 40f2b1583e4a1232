"""The numbers behind the page's charts, cut down only where a browser could not hold them all."""

import base64
import itertools
import math
import zlib
from collections.abc import Sequence

import numpy as np

from fp8debug.numerics.distribution import BINS
from fp8debug.numerics.record import Where
from fp8debug.report import limits
from fp8debug.report.checks.signs import Sign
from fp8debug.report.findings import harm_ranking
from fp8debug.report.ranking import is_worse_low, shown_values
from fp8debug.report.timeline import Series, Timeline
from fp8debug.runs.rows import Column
from pallas_kernels.formats import FORMATS

_NOT_LOGGED = 0x7FC00001  # a NaN that no statistic is
_RATIO = "top_channel_ratio"


def data(
    timeline: Timeline, faults: Sequence[Sequence[Sign]]
) -> tuple[dict[str, object], list[str]]:
    """What the page's script draws from, and a note on whatever had to be left out."""
    flagged: dict[Where, int] = {}  # from which moment; the tensors that lead a finding come first
    for sign in (*(lead for lead, *_ in faults), *itertools.chain(*faults)):
        flagged[sign.series.place] = min(flagged.get(sign.series.place, sign.moment), sign.moment)
    ranks = {place: rank for rank, place in enumerate(flagged)}
    room = max(min(limits.MAX_SERIES, limits.MAX_TRACKS // max(len(timeline.numbers), 1)), 1)
    urgent = sorted(timeline.series, key=lambda s: ranks.get(s.place, len(ranks)))
    chosen = set(urgent := urgent[:room])
    shown = [series for series in timeline.series if series in chosen]
    index = {series.place: i for i, series in enumerate(shown)}
    has_histogram = timeline.rows.has_array("exponent_histogram")
    drawn = [series for series in urgent if has_histogram[series.rows].any()]

    def focus(sign: Sign) -> dict[str, object]:
        series, stat, limit = index.get(sign.series.place), sign.finding.stat, sign.finding.limit
        return {"series": series, "stat": stat, "limit": limit, "moment": sign.moment}

    def ranked(scores: Sequence[tuple[str, float]]) -> list[tuple[int, str]]:
        # As text, since JSON has no Inf.
        return [(index[at], str(x)) for layer, x in scores if (at := (layer, "gradient")) in index]

    omitted = []
    if len(shown) < len(timeline.series):
        omitted.append(
            f"The charts and the table show {len(shown):,} of {len(timeline.series):,} tensors. "
            "The findings cover all of them."
        )
    if len(drawn) > limits.MAX_HISTOGRAMS:
        omitted.append(
            f"Histograms are kept for {limits.MAX_HISTOGRAMS:,} of {len(drawn):,} tensors."
        )
    return {
        "series": [[*s.place, _recipes(timeline, s), flagged.get(s.place)] for s in shown],
        "steps": len(timeline.steps),
        "times": _packed(timeline.times.astype("<f8")),
        **_over_time(timeline, shown),
        "findings": [focus(lead) for lead, *_ in faults],
        "harm": [
            {"stat": stat, "unit": timeline.known[stat].base, "ranking": ranked(scores)}
            for stat, scores in harm_ranking(timeline).items()
        ],
        "histograms": [
            {"series": index[s.place], **_histogram(timeline, s, s.rows[has_histogram[s.rows]])}
            for s in drawn[: limits.MAX_HISTOGRAMS]
        ],
        "formats": {
            name: [math.log2(x) for x in (f.info.smallest_subnormal, f.smallest_normal, f.max)]
            for name, f in FORMATS.items()
        },
    }, omitted


def _recipes(timeline: Timeline, series: Series) -> str:
    """The recipes that a tensor had. One that it only might have is named if it was measured."""
    bare = [r.name for r in timeline.known.values() if r.needs_recipe and not r.prefix]

    def described(spell: Series) -> str:
        if spell.quantized or not spell.recipe:
            return spell.recipe
        is_measured = timeline.has(spell, *bare).any()
        return f"none (what if {spell.recipe})" if is_measured else "none"

    first, *later = timeline.spells(series)
    changes = (f"{described(spell)} from {timeline.when(spell.rows[0])}" for spell in later)
    return ", then ".join([described(first), *changes])


def _over_time(timeline: Timeline, shown: Sequence[Series]) -> dict[str, object]:
    """Every logged value if they fit, and else the worst of each `width` moments."""
    rows = np.concatenate([series.rows for series in shown])
    owners = np.repeat(np.arange(len(shown)), [len(series.rows) for series in shown])
    found = {
        name: Column(shown_values(timeline, name, rows), timeline.column(name).logged[rows])
        for name in timeline.numbers
    }
    rankers = {name: name for name in found}
    if "top_channel" in found:  # A channel's index is no measure of it.
        found[_RATIO] = _channel_ratios(timeline, rows)
        rankers |= {"top_channel": _RATIO, _RATIO: _RATIO}
    most = min(limits.MAX_COLUMNS, limits.MAX_CELLS // (len(shown) * len(found) or 1) or 1)
    width = -(-timeline.moments // most)
    columns = -(-timeline.moments // width)

    def stat(name: str) -> dict[str, object]:
        logged = found[name].logged
        values, owner = found[name].values[logged], owners[logged]
        badness = found[rankers[name]].values[logged] * (-1 if is_worse_low(name) else 1)
        column, offset = np.divmod(timeline.moment[rows[logged]], width)
        cell = owner * columns + column
        worst, last = _worst_of_each(cell, badness), np.flatnonzero(np.diff(owner, append=-1))
        offsets = np.zeros(len(shown) * columns if width > 1 else 0, "<u4")
        if width > 1:
            offsets[cell[worst]] = offset[worst]
        return {
            "name": name,
            "low": is_worse_low(name),
            "by": rankers[name],
            "cells": _packed(_cells(values[worst], cell[worst], len(shown) * columns)),
            "offsets": _packed(offsets),
            "last": _packed(_cells(values[last], owner[last], len(shown))),
        }

    return {"width": width, "stats": list(map(stat, found))}


def _channel_ratios(timeline: Timeline, rows: np.ndarray) -> Column:
    """Where only `top_channel` was watched, its partial holds what the ratio needs."""
    values, logged = (part[rows] for part in timeline.column(_RATIO))
    for i in np.flatnonzero(timeline.rows.has_array("top_channel")[rows] & ~logged):
        channels = timeline.rows.record(int(rows[i])).partials["top_channel"]
        values[i], logged[i] = channels._replace(kind=_RATIO).value(), True
    return Column(values, logged)


def _worst_of_each(cells: np.ndarray, badness: np.ndarray) -> np.ndarray:
    """The position of each cell's worst value, which is NaN if it has one. `cells` is sorted."""
    if not len(cells):
        return cells
    starts = np.flatnonzero(np.diff(cells, prepend=-1))
    worst = np.repeat(np.maximum.reduceat(badness, starts), np.diff(starts, append=len(cells)))
    found = np.flatnonzero((badness == worst) | np.isnan(badness))
    return found[np.diff(cells[found], prepend=-1) > 0]


def _cells(values: np.ndarray, positions: np.ndarray, size: int) -> np.ndarray:
    largest = np.finfo(np.float32).max  # Clipped, so that no finite value shows as Inf.
    values = np.where(np.isinf(values), values, values.clip(-largest, largest))
    words = np.full(size, _NOT_LOGGED, "<u4")
    words[positions] = np.where(np.isnan(values), np.nan, values).astype("<f4").view("<u4")
    return words


def _packed(array: np.ndarray) -> str:
    """All first bytes, then all second bytes and so on, which compresses well; in base64."""
    planes = array.view(np.uint8).reshape(-1, array.itemsize).T
    return base64.b64encode(zlib.compress(planes.tobytes(), 4)).decode()


def _histogram(timeline: Timeline, series: Series, rows: np.ndarray) -> dict[str, object]:
    """The first and the latest histogram. Once all is NaN, the latest that still shows values."""
    finite = rows[~timeline.nonfinite[rows]]
    first, last = (finite if len(finite) else rows)[[0, -1]]

    def shares(row: int) -> dict[str, object]:
        [counts] = timeline.rows.arrays("exponent_histogram", [row])
        assert counts is not None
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

    spell = next(spell for spell in timeline.spells(series) if last in spell.rows)
    use = limits.use_of(spell, None)
    amax, scale_inv = (timeline.at(name, int(last)) for name in ("cur_amax", "scale_inv_max"))
    stored = scale_inv * FORMATS[use.format].max if use.may_lag and use.format else math.nan
    return {
        "last": shares(last),
        "first": shares(first) if first != last else None,
        "format": use.format if use.is_real else "",
        "amax": _log2(amax),
        "stored": _log2(stored),
    }


def _log2(x: float) -> float | None:
    return math.log2(x) if 0 < x < math.inf else None
