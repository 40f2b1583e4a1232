"""Tensors that are all zeros. What the model's own dtype has flushed shows no underflow."""

import numpy as np

from fp8debug.findings import Finding
from fp8debug.report import limits, remedies
from fp8debug.report.checks.signs import Excuse, Sign, Signs, number, placed
from fp8debug.report.timeline import Timeline, Track

_TOO_SOON = (
    "A tensor is all zeros so far, but the run is too short to tell a dead layer from a slow start."
)


def check(timeline: Timeline) -> Signs:
    for series in timeline.series:
        track = timeline.track(series, "cur_amax")
        if series.tensor in ("activation", "gradient") and len(track.rows):
            yield from _vanished(track) if track.values.any() else [_dead(track)]


def _dead(track: Track) -> Sign | Excuse:
    timeline, series, rows = track.timeline, track.series, track.rows
    patience = limits.DEAD_STEPS
    if series.is_backward and limits.use_of(series, None).may_lag:
        patience += len(timeline.sites)  # Each delayed scale on its way may hold it up a step.
    if len(rows) < limits.LASTING or timeline.time(rows[-1]) < patience:
        return Excuse(_TOO_SOON, series, rows[0])
    effect = "learns nothing" if series.is_backward else "adds nothing, and its weight cannot learn"
    detail = f"It is all zeros at each of {len(rows):,} logged steps, so the layer {effect}."
    return _sign(track, 0, "dead", "A layer is dead", detail)


def _vanished(track: Track) -> Signs:
    amax, last = track.values, int(np.flatnonzero(track.values)[-1])
    is_usually_zero = 2 * np.count_nonzero(amax) <= last  # as a rarely chosen expert's is
    if len(amax) - last > limits.LASTING and not is_usually_zero:
        title = f"{track.series.tensor.capitalize()}s have vanished"
        since, before = track.when(last + 1), number(amax[last])
        detail = f"It has been all zeros since {since}. Just before, its amax was {before}."
        yield _sign(track, last + 1, "vanished", title, detail)


def _sign(track: Track, first: int, kind: str, title: str, detail: str) -> Sign:
    remedy = remedies.for_zeros(track.series, track.timeline.is_float16)
    finding = Finding(kind=kind, title=title, detail=detail, remedy=remedy)
    return placed(track, first, finding, "all zeros", len(track.rows) - first)
