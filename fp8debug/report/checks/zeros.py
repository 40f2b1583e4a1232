"""Tensors that are all zeros. What the model's own dtype has flushed shows no underflow."""

import numpy as np

from fp8debug.findings import Finding
from fp8debug.report import limits, remedies
from fp8debug.report.checks.signs import Excuse, Sign, Signs, number, placed
from fp8debug.report.timeline import Series, Timeline

_TOO_SOON = (
    "A tensor is all zeros so far, but the run is too short to tell a dead layer from a slow start."
)


def check(timeline: Timeline) -> Signs:
    for series in timeline.series:
        rows, amax = timeline.track(series, "cur_amax")
        if series.tensor in ("activation", "gradient") and len(rows):
            judge = _vanished if amax.any() else _dead
            yield from judge(timeline, series, rows)


def _dead(timeline: Timeline, series: Series, rows: np.ndarray) -> Signs:
    patience = limits.DEAD_STEPS
    if series.is_backward and limits.use_of(series, None).may_lag:
        patience += len(timeline.sites)  # Each delayed scale on its way may hold it up a step.
    if len(rows) < limits.LASTING or timeline.time(rows[-1]) < patience:
        yield Excuse(_TOO_SOON, series, rows[0])
        return
    effect = "learns nothing" if series.is_backward else "adds nothing, and its weight cannot learn"
    detail = f"It is all zeros at each of {len(rows):,} logged steps, so the layer {effect}."
    yield _sign(timeline, series, rows, "dead", "A layer is dead", detail)


def _vanished(timeline: Timeline, series: Series, rows: np.ndarray) -> Signs:
    amax = timeline.at("cur_amax", rows)
    last = np.flatnonzero(amax)[-1]
    is_usually_zero = 2 * np.count_nonzero(amax) <= last  # as a rarely chosen expert's is
    if len(zeros := rows[last + 1 :]) >= limits.LASTING and not is_usually_zero:
        title = f"{series.tensor.capitalize()}s have vanished"
        detail = (
            f"It has been all zeros since {timeline.when(zeros[0])}. Just before, its amax was "
            f"{number(float(amax[last]))}."
        )
        yield _sign(timeline, series, zeros, "vanished", title, detail)


def _sign(
    timeline: Timeline, series: Series, zeros: np.ndarray, kind: str, title: str, detail: str
) -> Sign:
    remedy = remedies.for_zeros(series, timeline.is_float16)
    finding = Finding(kind=kind, title=title, detail=detail, remedy=remedy, stat="cur_amax")
    return placed(timeline, series, zeros[0], finding, "all zeros", len(zeros))
