"""NaN and Inf, and the overflows that dynamic loss scaling causes on purpose."""

import numpy as np

from fp8debug.findings import Finding
from fp8debug.report import limits, remedies
from fp8debug.report.checks.signs import Excuse, Sign, Signs, placed, stretches
from fp8debug.report.timeline import COUNT_NONFINITE, SHOW_NONFINITE, Series, Timeline, Track

_LOSS_SCALING = (
    "The float16 backward pass overflowed and recovered while the forward pass stayed finite, as "
    "under dynamic loss scaling. The gradients of those steps were not judged."
)


def routine_overflows(timeline: Timeline) -> np.ndarray:
    """The backward pass's records at each step that a healthy dynamic loss scale skips."""
    backward = timeline.mask(s for s in timeline.series if s.is_backward)
    if not timeline.is_float16 or not backward.any():
        return np.zeros_like(backward)
    forward = timeline.mask(timeline.series) & ~backward
    bad, amax = timeline.nonfinite, timeline.column("cur_amax").values
    moments = np.unique(timeline.moment[backward])

    def at_any(rows: np.ndarray) -> np.ndarray:
        return np.isin(moments, timeline.moment[rows])

    overflowed = at_any(backward & (bad | _overflows_in_fp16(timeline)))
    has_spread = at_any(forward & bad)
    is_scaled = at_any(backward & ~bad & (amax >= limits.SCALED_GRADIENT)) & ~overflowed
    routine = np.zeros_like(overflowed)
    search_end = 0
    for start, end in stretches(overflowed):
        span = timeline.times[moments[end - 1]] - timeline.times[moments[start]]
        is_search = start == 0 and span < limits.SCALE_SEARCH
        search_end = end if is_search else search_end
        is_short = is_search or end - start <= limits.SKIPPED_IN_A_ROW
        # An overflow at the very end has had no time to pass. Earlier ones speak for it.
        has_passed = end < len(moments) or routine.any()
        is_scale = is_scaled[max(start - 1, 0) : end + 1].any()
        routine[start:end] = (
            is_short and has_passed and is_scale and not has_spread[start:end].any()
        )
    if 100 * routine[search_end:].sum() > limits.SKIPPED_SHARE * len(moments):
        return np.zeros_like(backward)
    return backward & np.isin(timeline.moment, moments[routine])


def _overflows_in_fp16(timeline: Timeline) -> np.ndarray:
    spells = (spell for series in timeline.series for spell in timeline.spells(series))
    in_fp16 = timeline.mask(s for s in spells if s.quantized and s.recipe.endswith(":fp16"))
    return in_fp16 & (timeline.column("overflows%").values > 0)


def excuse(timeline: Timeline, routine: np.ndarray) -> Signs:
    for series in timeline.series:
        if (skipped := routine[series.rows]).any():
            yield Excuse(_LOSS_SCALING, series, int(series.rows[skipped.argmax()]))


def check(timeline: Timeline) -> Signs:
    rows = timeline.mask(timeline.series)
    if not (rows & timeline.nonfinite).any():
        return
    logged, bad = (np.unique(timeline.moment[r]) for r in (rows, rows & timeline.nonfinite))
    course = "The run never recovers." if len(bad) > 1 else "The run ends there."
    if bad[-1] < logged[-1]:
        course = f"All is finite again from {timeline.label(logged[logged > bad[-1]][0])}."
    elif len(bad) < (logged >= bad[0]).sum():
        course = f"It comes and goes, at {len(bad):,} logged steps."
    for series in timeline.series:
        if (found := timeline.nonfinite[series.rows]).any():
            yield _sign(timeline, series, int(series.rows[found.argmax()]), course)


def _sign(timeline: Timeline, series: Series, row: int, course: str) -> Sign:
    names = [name for name in COUNT_NONFINITE + SHOW_NONFINITE if timeline.column(name).logged[row]]
    values = {name: timeline.at(name, row) for name in names}
    counts = {"NaN": values.get("nan_count", 0), "Inf": values.get("inf_count", 0)}
    held = " and ".join(f"{n:,.0f} {what}" for what, n in counts.items() if n > 0)
    what = "NaN" if counts["NaN"] > 0 or np.isnan(list(values.values())).any() else "Inf"
    shown = [name for name in names if not np.isfinite(values[name])]
    finding = Finding(
        kind="nonfinite",
        title=f"{what} appears",
        detail=(
            f"It is the first watched tensor that is not finite: at {timeline.when(row)} it holds "
            f"{held or what} among {timeline.counts[row]:,} values. {course}"
        ),
        remedy=remedies.for_nonfinite(series, timeline.is_float16),
    )
    stat, rows = (shown or [name for name in names if values[name] > 0])[0], np.array([row])
    return placed(Track(timeline, series, stat, rows, timeline.at(stat, rows)), 0, finding, what)
