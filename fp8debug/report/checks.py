"""The checks that turn one tensor's numbers into a symptom in words. A new one is one entry."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fp8debug.report import limits, remedies
from fp8debug.report.limits import Use
from fp8debug.report.timeline import Series, Timeline, Track
from fp8debug.runs.run import Column
from pallas_kernels.formats import FORMATS


@dataclasses.dataclass(frozen=True)
class Symptom:
    kind: str
    series: Series
    row: int  # the record in which it first shows
    size: float  # how far past the limit, to rank the symptoms of one kind
    title: str
    detail: str
    remedy: str
    stat: str  # the statistic that shows it best
    figure: str  # a few words, for when it is listed under another
    limit: float | None = None
    use: Use | None = None


def number(value: float) -> str:
    """Three significant digits, without an exponent where a reader would not use one."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


class Checks:
    def __init__(self, timeline: Timeline):
        self.timeline, self.track, self.when = timeline, timeline.track, timeline.when
        self._requests = functools.cache(functools.partial(limits.requests, timeline))
        self.warmed_up: list[Series] = []  # those whose first step was excused
        self.blips: dict[Series, int] = {}  # those briefly past a limit, and in which record

    def of(self, series: Series) -> Iterator[Symptom]:
        checks: list[Callable[[Series], Iterator[Symptom]]]
        checks = [self._growth, self._clipping, self._underflow, self._vanishing]
        found = [symptom for check in checks for symptom in check(series)]
        yield from found or self._noise(series)

    def _at(self, stat: str, rows: Any) -> Any:
        return self.timeline.column(stat).values[rows]

    def _quantized(self, series: Series, base: str) -> Iterator[tuple[str, Use, Track]]:
        """Each statistic of this base that the series has, with the recipe in use first."""
        found = [(r.name, limits.use_of(series, r.prefix)) for r in self._requests(base)]
        for name, use in sorted(found, key=lambda pair: not pair[1].is_real):
            if len((track := self.track(series, name)).rows):
                yield name, use, track

    def _judged(self, series: Series, base: str) -> list[tuple[str, Use, Track]]:
        """Where a tensor's own recipe was measured, the faults of other recipes are no news."""
        found = list(self._quantized(series, base))
        return [each for each in found if each[1].is_real] or found

    def _lasting(self, series: Series, use: Use, track: Track, bad: Any, grave: Any) -> Any:
        """`bad`, or nowhere if it is a blip: it must be grave once, or be seen three times."""
        is_first = self.timeline.step(self.timeline.moment[track.rows[0]]) == 0
        if use.may_lag and is_first and len(bad) > 1 and not bad[1]:
            self.warmed_up += [series] if bad[0] else []  # A delayed scale starts at 1.
            bad = np.append(False, bad[1:])
        if not bad.any():
            return bad
        if (firm := bad & (grave | (np.convolve(bad, [1, 1, 1])[2:] == 3))).any():
            # Blips long before the fault must not date it.
            start = np.flatnonzero(np.append(True, ~bad[: firm.argmax()]))[-1]
            return bad if bad[:start].sum() >= 3 else bad & (np.arange(len(bad)) >= start)
        if bad.sum() >= min(3, len(bad)):
            return bad
        self.blips.setdefault(series, track.rows[bad.argmax()])
        return np.zeros_like(bad)

    def _span(self, track: Track, bad: np.ndarray) -> str:
        first, last = (self.when(row) for row in track.rows[bad][[0, -1]])
        if first == last:
            return f"at {first}"
        if bad[bad.argmax() :].all():
            return f"ever since {first}"
        return f"at {bad.sum():,} of {len(bad):,} logged steps, from {first} to {last}"

    def _clipping(self, series: Series) -> Iterator[Symptom]:
        for stat, use, track in self._judged(series, "overflows%"):
            share, limit = track.values, use.overflow_limit
            sqnr = self._at(stat.replace("overflows%", "sqnr_db"), track.rows)
            # A delayed scale clips a little whenever the amax sets a record. Ask what it cost.
            grave = (share > 0) & ((sqnr < 3) | (share > 10 * limit))
            costly = (share > limit) & ~(sqnr > use.ordinary_sqnr - 9)
            bad = grave | costly | ((share > 0) & (sqnr < 10))
            if not (bad := self._lasting(series, use, track, bad, grave)).any():
                continue
            first, worst = bad.argmax(), np.where(bad, share, -1).argmax()
            verb = "overflow to Inf" if not limit else "are clipped"
            verb = verb if use.is_real else f"would {verb.replace('are', 'be')}"
            detail = f"Up to {number(share[worst])}% of its values {verb} under {use}"
            detail += f", {self._span(track, bad)}."
            if limit and np.isfinite(sqnr[worst]) and use.format:
                detail += (
                    f" That leaves a signal-to-noise ratio of {sqnr[worst]:.1f} dB, where "
                    f"{use.ordinary_sqnr:.0f} is ordinary."
                )
            before, after = self._at("cur_amax", track.rows[[max(first - 1, 0), first]])
            if use.may_lag and after > 1.2 * before:
                detail += f" Its amax rose from {number(before)} to {number(after)}"
                detail += ", and the scale was still made for the old one."
            kind, title = ("overflow", "Values beyond the format's range")
            if use.may_lag:
                kind, title = "stale_scale", "A stale scale clips values"
            figure = f"{number(share[worst])}% overflow"
            yield Symptom(
                *(kind, series, track.rows[first], share[worst] / max(limit, 1), title, detail),
                *(remedies.for_clipping(series, use), stat, figure, limit, use),
            )
            return

    def _underflow(self, series: Series) -> Iterator[Symptom]:
        tracks = list(self._quantized(series, "underflows%"))
        is_last = series.tensor == "gradient" and 0 < series.depth == len(self.timeline.layers) - 1
        for stat, use, track in self._judged(series, "underflows%"):
            share, limit = track.values, use.underflow_limit
            limit = limits.LOGITS_IN_4_BITS if is_last and use.bits == 4 else limit
            # A few elements of a small tensor are chance, whatever their percentage.
            bad = (share > limit) & (share * self.timeline.counts[track.rows] > 250)
            if not (bad := self._lasting(series, use, track, bad, share > 2 * limit)).any():
                continue
            worst = np.where(bad, share, -1).argmax()
            row = track.rows[worst]
            detail = (
                f"Up to {number(share[worst])}% of its values "
                f"{'are' if use.is_real else 'would be'} rounded to zero under {use}, "
                f"{self._span(track, bad)}. Under {limit:g}% is ordinary there."
            )
            better = [
                (float(self._at(name, row)), other)
                for name, other, _ in tracks
                if other.recipe != use.recipe
                and self._at(name, row) <= min(other.underflow_limit, share[worst] / 2)
            ]
            kind, title = "underflow", f"{series.tensor.capitalize()}s underflow"
            remedy = remedies.for_underflow(
                series, use, min(better, key=lambda b: b[0], default=None)
            )
            if use.may_lag and (slack := self._slack(series, use, row)):
                kind, title = "stale_scale", "A stale scale flushes values to zero"
                detail, remedy = f"{detail} {slack}", remedies.for_slack(use)
            elif self._at("top_channel_ratio", row) > 100:
                detail += f" {self._channel(row)}, and sets the scale."
            elif is_last:
                detail += " This is the last layer, where a softmax makes most gradients tiny."
            figure = f"{number(share[worst])}% underflow"
            yield Symptom(
                *(kind, series, track.rows[bad.argmax()], share[worst] / limit, title, detail),
                *(remedy, stat, figure, limit, use),
            )
            return

    def _slack(self, series: Series, use: Use, row: int) -> str:
        """A sentence, if the scale is known to be made for far larger values than these."""
        amax, (rows, earlier) = self._at("cur_amax", row), self.track(series, "cur_amax")
        made_for = self._at("scale_inv_max", row) * FORMATS[use.format].max
        if made_for > 64 * amax:
            return f"The scale is made for an amax of {number(made_for)}, not {number(amax)}."
        earlier = earlier[rows < row]
        if np.isnan(made_for) and len(earlier) and earlier.max() > 64 * amax:
            return (
                f"Its amax is {number(amax)}, but the scale can still remember the "
                f"{number(earlier.max())} of {self.when(rows[earlier.argmax()])}."
            )
        # A scale that fits always keeps the largest values, and with them the SQNR.
        if (sqnr := self._at("sqnr_db", row)) < use.ordinary_sqnr - 9:
            return f"Even its largest values suffer ({sqnr:.1f} dB), so the scale does not fit."
        return ""

    def _channel(self, row: int) -> str:
        channel, ratio = self._at("top_channel", row), self._at("top_channel_ratio", row)
        name = "One channel" if np.isnan(channel) else f"Channel {channel:.0f}"
        if not np.isfinite(ratio):
            return f"{name} holds the largest values"
        return f"{name} is {number(float(ratio))} times the median channel"

    @functools.cached_property
    def _amax(self) -> tuple[str, Column]:
        name = "cur_amax" if "cur_amax" in self.timeline.stats else "max"
        return name, self.timeline.column(name)

    @functools.cached_property
    def _crest(self) -> np.ndarray:
        """The amax over the root mean square. An SQNR's partial holds the norm, for free."""
        norm = self.timeline.column("l2_norm").values
        for request in self._requests("sqnr_db"):
            if not request.columnwise:
                norm = np.where(np.isnan(norm), self.timeline.column(request.name, 0).values, norm)
        with np.errstate(all="ignore"):
            rms = norm / np.sqrt(self.timeline.counts)
            return self._amax[1].values / np.where(np.isnan(rms), self._at("std", slice(None)), rms)

    def _growth(self, series: Series) -> Iterator[Symptom]:
        stat, column = self._amax
        rows, amax = self.track(series, column)
        if len(rows) < 2 or amax.max() < 4 * amax.min():
            return
        steady = _median_of_three(amax)  # A spike is not growth.
        # Of the steps that share the highest median, the one that has that value or more.
        peak = np.where(steady == steady.max(), amax, -math.inf).argmax()
        quarter = max(len(rows) // 4, 1)
        found = []
        # Healthy activations grow tenfold from their initialization, so more is asked from there.
        for early, enough in ((quarter, 4), (1, 20)):
            start = np.median(amax[:early])
            if start > 0 and peak >= early and (growth := steady[peak] / start) >= enough:
                sign = self._outlier_sign(series, rows, early, peak, growth)
                found += [(sign, start)] if sign or (growth >= 100 and early == quarter) else []
        if not found:
            return
        sign, start = max(found, key=lambda each: bool(each[0]))
        growth, quiet = amax[peak] / start, np.flatnonzero(steady[:peak] <= 2 * start)
        onset = rows[quiet[-1] + 1 if len(quiet) else 1]
        detail = (
            f"Its amax had doubled by {self.when(onset)}, and by {self.when(rows[peak])} had grown "
            f"{number(growth)}-fold, from {number(start)} to {number(amax[peak])}. {sign}"
        ).strip()
        kind, title, remedy = "growth", "Values keep growing", remedies.FOR_GROWTH
        if sign:
            is_channel = self._at("top_channel_ratio", rows[peak]) >= 10
            kind, title = "outlier", "An outlier channel grows" if is_channel else "Outliers grow"
            is_named = self._at("top_channel", rows[peak]) >= 0
            remedy = remedies.for_outliers(series, limits.use_of(series, None), is_named)
        figure = f"amax up {number(growth)}-fold"
        yield Symptom(kind, series, onset, growth, title, detail, remedy, stat, figure)

    def _outlier_sign(self, series: Series, rows: Any, early: int, peak: Any, growth: float) -> str:
        """A sentence, if a few values have grown and the rest have not."""
        if series.turn[0] == 2:  # Gradients get spikier as fewer examples are still wrong.
            return ""

        def rise(values: np.ndarray) -> tuple[Any, Any]:
            return np.median(values[rows[:early]]), _median_of_three(values[rows])[peak]

        before, now = rise(self.timeline.column("top_channel_ratio").values)
        if max(10, 4 * before) <= now < math.inf and not np.isnan(before):
            return f"{self._channel(rows[peak])}."
        if growth < 8 or now < 10:
            return ""
        before, now = rise(self._crest)
        if now >= 2 * before:
            return (
                f"The largest value is now {number(now)} times the root mean square, up from "
                f"{number(before)}."
            )
        before, now = rise(self.timeline.column("kurtosis").values)
        is_spikier = now >= 4 * before > 0
        return f"Its kurtosis rose from {number(before)} to {number(now)}." if is_spikier else ""

    def _vanishing(self, series: Series) -> Iterator[Symptom]:
        """A gradient that the model's own dtype has flushed shows no underflow: it is just zero."""
        rows, amax = self.track(series, "cur_amax")
        if series.tensor != "gradient" or len(rows) < 4 or amax[-3:].any() or not amax.any():
            return
        last = np.flatnonzero(amax)[-1]
        if 2 * np.count_nonzero(amax) <= last:
            return  # It is usually zero, as that of a rarely chosen expert is.
        detail = (
            f"It has been all zeros since {self.when(rows[last + 1])}. Just before, its amax "
            f"was {number(amax[last])}."
        )
        yield Symptom(
            *("vanished", series, rows[last + 1], len(rows) - last, "Gradients have vanished"),
            *(detail, remedies.FOR_VANISHING, "cur_amax", "all zeros"),
        )

    def _noise(self, series: Series) -> Iterator[Symptom]:
        for stat, use, track in self._judged(series, "sqnr_db"):
            limit = use.ordinary_sqnr - 12
            bad = self._lasting(series, use, track, track.values < limit, np.False_)
            if bad.any():
                worst = track.values[bad].min()
                detail = (
                    f"Its signal-to-noise ratio {'falls' if use.is_real else 'would fall'} to "
                    f"{worst:.1f} dB under {use}, {self._span(track, bad)}. About "
                    f"{use.ordinary_sqnr:.0f} dB is ordinary there."
                )
                yield Symptom(
                    *("noise", series, track.rows[bad.argmax()], limit - worst),
                    *("Rounding error is large", detail, remedies.for_noise(series), stat),
                    *(f"{worst:.1f} dB", limit, use),
                )
                return


def _median_of_three(values: np.ndarray) -> np.ndarray:
    """Of each value and its neighbours. A series too short for that is left as it is."""
    if len(values) < 4:
        return values
    middle = np.median([values[:-2], values[1:-1], values[2:]], axis=0)
    return np.concatenate([middle[:1], middle, middle[-1:]])
