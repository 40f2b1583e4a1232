"""What rounding does to training: the error of the whole gradient, and updates that are lost."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Self

import numpy as np

from fp8debug.findings import Finding
from fp8debug.messages import percent
from fp8debug.numerics.statistics import ERROR_SHARE, GRADIENT_ERROR, LOST_UPDATE, Request
from fp8debug.report import limits, remedies
from fp8debug.report.checks.signs import Sign, Signs, number, placed
from fp8debug.report.timeline import Series, Timeline, Track


@dataclasses.dataclass(frozen=True)
class ErrorCourse:
    """The gradient's error under one recipe, since a gradient's own recipe last changed."""

    request: Request
    tracks: list[Track]  # of each layer's own part
    moments: np.ndarray
    totals: np.ndarray  # at each of those; of all layers, watched or not

    @classmethod
    def of(cls, timeline: Timeline, request: Request) -> Self | None:
        tracks = [t for s in timeline.series if len((t := timeline.track(s, request.name)).rows)]
        totals = np.full(timeline.moments, np.nan)
        for track in tracks:
            with np.errstate(all="ignore"):
                whole = track.values * np.sqrt(100 / timeline.at(f"{request.name}%", track.rows))
            np.fmax.at(totals, timeline.moment[track.rows], np.where(track.values, whole, 0))
        since = (timeline.moment[timeline.spells(track.series)[-1].rows[0]] for track in tracks)
        totals[: 0 if request.prefix else max(since, default=0)] = np.nan
        has_begun = np.logical_or.accumulate(totals > 0)  # A schedule may start late.
        moments = np.flatnonzero(np.isfinite(totals) & has_begun)
        return cls(request, tracks, moments, totals[moments]) if len(moments) else None

    @property
    def quarter(self) -> int:
        return len(self.moments) // 4 or 1

    def squares(self, moments: np.ndarray) -> dict[Series, float]:
        """Each layer's mean at these moments, which add up over the layers."""
        own = lambda t: t.values[np.isin(t.timeline.moment[t.rows], moments)]
        return {t.series: float(np.square(x).mean()) for t in self.tracks if len(x := own(t))}

    def shares(self) -> dict[Series, float]:
        """In percent, over the last quarter of the run, the largest first."""
        late, whole = self.moments[-self.quarter :], np.square(self.totals[-self.quarter :]).mean()
        found = sorted(self.squares(late).items(), key=lambda item: -item[1])
        return {series: min(100 * square / (whole or 1), 100) for series, square in found}


def courses(timeline: Timeline) -> Iterator[ErrorCourse]:
    """That of the recipe in use first."""
    requests = sorted(timeline.requests(GRADIENT_ERROR), key=lambda request: bool(request.prefix))
    return filter(None, (ErrorCourse.of(timeline, request) for request in requests))


def check(timeline: Timeline) -> Signs:
    for course in itertools.islice(courses(timeline), 1):  # Beside it, a what-if is no news.
        yield from _growth(course) or _size(course)
    for request in timeline.requests(GRADIENT_ERROR):
        yield from itertools.islice(_unbounded(timeline, request), 1)
    for series in timeline.series if LOST_UPDATE in timeline.known else ():
        yield from _lost_update(timeline.track(series, LOST_UPDATE))


def _unbounded(timeline: Timeline, request: Request) -> Signs:
    """An error that is no number is in no course. One step of it may be a loss scale's search."""
    for series in timeline.series:
        rows = series.rows[timeline.has(series, request.name) & ~timeline.nonfinite[series.rows]]
        bad = ~np.isfinite(values := timeline.at(request.name, rows))
        if 100 * bad.sum() > limits.SKIPPED_SHARE * len(bad):
            watch = f"{request.prefix}_" * bool(request.prefix) + "overflows%"
            finding = Finding(
                kind="gradient_error",
                title="The gradient's error is NaN or Inf",
                detail=(
                    f"Under {request.prefix or 'the recipes in use'} it is, at {bad.sum():,} of "
                    f"{len(bad):,} logged steps. A value overflows, or the gradient is not finite."
                ),
                remedy=f"Watch `cur_amax` and `{watch}` to find the tensor.",
                is_what_if=bool(request.prefix),
            )
            track = Track(timeline, series, request.name, rows, values)
            yield placed(track, int(bad.argmax()), finding, "NaN or Inf", np.inf)


def _size(course: ErrorCourse) -> Signs:
    total, shares = float(np.median(course.totals[-course.quarter :])), course.shares()
    if 100 * total <= limits.GRADIENT_ERROR:
        return
    moves = f"{course.request.prefix} would move" if course.request.prefix else "Rounding moves"
    start = course.moments[np.argmax(100 * course.totals > limits.GRADIENT_ERROR)]
    for series in remedies.most_of(shares):
        detail = (
            f"{moves} the whole gradient by {percent(total)} of its norm, and this layer holds "
            f"{number(shares[series])}% of that error."
        )
        finding = Finding(
            kind="gradient_error",
            title="The gradient's error is large",
            detail=detail,
            remedy=remedies.by_share(series, shares, course.request.prefix),
            size=shares[series],
        )
        figure = f"{number(shares[series])}% of the error"
        yield _sign(course, series, ERROR_SHARE, start, finding, figure, shares[series])


def _growth(course: ErrorCourse) -> list[Sign]:
    ends = slice(course.quarter), slice(-course.quarter, None)
    before, now = (float(np.median(course.totals[end])) for end in ends)
    is_large = 100 * now > limits.GROWN_ERROR and now > limits.ERROR_GROWTH * before > 0
    if len(course.moments) < limits.LASTING or not is_large:
        return []
    early, late = (course.squares(course.moments[end]) for end in ends)
    series, shares = max(late, key=lambda s: late[s] - early.get(s, 0)), course.shares()
    start = course.moments[np.flatnonzero(course.totals <= limits.ERROR_GROWTH * before)[-1] + 1 :]
    under = f"Under {course.request.prefix}, the" if course.request.prefix else "The"
    finding = Finding(
        kind="error_growth",
        title="The gradient's error grows",
        detail=(
            f"{under} error of the whole gradient rose from {percent(before)} of its norm to "
            f"{percent(now)}. This layer added most, and now holds {number(shares[series])}% of it."
        ),
        remedy=remedies.by_share(series, shares, course.request.prefix),
        size=late[series] ** 0.5,
    )
    figure, first = f"error up {number(now / before)}-fold", [*start, course.moments[-1]][0]
    return [_sign(course, series, GRADIENT_ERROR, first, finding, figure, now / before)]


def _sign(
    course: ErrorCourse,
    series: Series,
    base: str,
    moment: int,
    finding: Finding,
    figure: str,
    severity: float,
) -> Sign:
    track = next(track for track in course.tracks if track.series is series)
    track = dataclasses.replace(track, stat=track.stat.replace(GRADIENT_ERROR, base))
    first = np.searchsorted(track.timeline.moment[track.rows], moment)
    finding = dataclasses.replace(finding, is_what_if=bool(course.request.prefix))
    return placed(track, min(int(first), len(track.rows) - 1), finding, figure, severity)


def _lost_update(track: Track) -> Signs:
    bad = track.values > limits.LOST_UPDATE
    if (
        not bad.any()
        or bad.sum() < min(limits.LASTING, len(bad))
        or 100 * bad.mean() < limits.LOST_STEPS
    ):
        return
    size, first = float(np.median(track.values[bad])), int(bad.argmax())
    finding = Finding(
        kind="lost_update",
        title="Updates are rounded away",
        detail=(
            f"About {number(size)}% of its update falls on elements that keep their old value, at "
            f"{bad.sum():,} of {len(bad):,} logged steps."
        ),
        remedy=remedies.FOR_LOST_UPDATE,
        size=size,
        limit=limits.LOST_UPDATE,
    )
    yield placed(track, first, finding, f"{number(size)}% lost", size)
