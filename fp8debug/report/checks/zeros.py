"""Tensors that are all zeros. What the model's own dtype has flushed shows no underflow."""

import numpy as np

from fp8debug.report import limits, remedies
from fp8debug.report.checks.signs import Excuse, Signs, Symptom, number
from fp8debug.report.timeline import Series, Timeline, Track

_TOO_SOON = (
    "A tensor is all zeros so far, but the run is too short to tell a dead layer from a slow start."
)


def check(timeline: Timeline) -> Signs:
    for series in timeline.series:
        track = timeline.track(series, "cur_amax")
        if series.tensor not in ("activation", "gradient") or not len(track.rows):
            continue
        if not track.values.any():
            yield _dead(timeline, series, track.rows)
        else:
            yield from _vanished(timeline, series, track)


def _dead(timeline: Timeline, series: Series, rows: np.ndarray) -> Symptom | Excuse:
    patience = limits.DEAD_STEPS
    if series.is_backward and limits.use_of(series, None).may_lag:
        patience += len(timeline.sites)  # Each delayed scale on its way may hold it up a step.
    if len(rows) < limits.LASTING or timeline.time(rows[-1]) < patience:
        return Excuse(_TOO_SOON, series, rows[0])
    effect = "learns nothing" if series.is_backward else "adds nothing, and its weight cannot learn"
    return Symptom(
        kind="dead",
        series=series,
        row=rows[0],
        size=len(rows),
        title="A layer is dead",
        detail=f"It is all zeros at each of {len(rows):,} logged steps, so the layer {effect}.",
        remedy=remedies.for_zeros(series, timeline.is_float16),
        stat="cur_amax",
        figure="all zeros",
    )


def _vanished(timeline: Timeline, series: Series, track: Track) -> Signs:
    rows, amax = track
    last = np.flatnonzero(amax)[-1]
    is_usually_zero = 2 * np.count_nonzero(amax) <= last  # as a rarely chosen expert's is
    if len(rows) - last > limits.LASTING and not is_usually_zero:
        yield Symptom(
            kind="vanished",
            series=series,
            row=rows[last + 1],
            size=len(rows) - last,
            title=f"{series.tensor.capitalize()}s have vanished",
            detail=(
                f"It has been all zeros since {timeline.when(rows[last + 1])}. Just before, its "
                f"amax was {number(amax[last])}."
            ),
            remedy=remedies.for_zeros(series, timeline.is_float16),
            stat="cur_amax",
            figure="all zeros",
        )
