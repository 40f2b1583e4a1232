"""Values that grow: all of a tensor, a few outliers in it, or attention's scores."""

import collections
import dataclasses
import functools
import math

import numpy as np

from fp8debug.findings import Finding
from fp8debug.report import limits, remedies
from fp8debug.report.checks.signs import Excuse, Sign, Signs, number, placed, top_channel
from fp8debug.report.timeline import Series, Timeline, Track, attention_product

_SPIKE = "An amax spiked at one logged step, and came back."
_CAUGHT_UP = "An amax grew from a small start to the size of its kind, as in a warm-up."
_LOSS_SCALE = "A float16 gradient grew steadily, as it does when a loss scale is raised."


@dataclasses.dataclass(frozen=True)
class _Rise(Track):
    """A tensor's amax from where it is first above zero. Arrays have an entry for each record."""

    steady: np.ndarray  # the amax without its spikes
    early: int  # how many records count as the start

    @property
    def start(self) -> float:
        return float(np.median(self.values[: self.early]))

    @property
    def peak(self) -> int:
        """Of the records that share the highest steady value, the one that has that or more."""
        return int(np.where(self.steady == self.steady.max(), self.values, -math.inf).argmax())

    @property
    def factor(self) -> float:
        has_risen = self.start > 0 and self.peak >= self.early
        return float(self.steady[self.peak]) / self.start if has_risen else 0

    @property
    def onset(self) -> int:
        quiet = np.flatnonzero(self.steady[: self.peak] <= 2 * self.start)
        return int(quiet[-1] + 1 if len(quiet) else 1)

    @property
    def is_sudden(self) -> bool:
        jumps = self.steady[1:] / limits.GROWTH >= np.maximum.accumulate(self.values)[:-1]
        return bool(jumps[limits.SUDDEN_AFTER - 1 :].any())

    def change(self, column: np.ndarray) -> tuple[float, float, int]:
        """Another statistic at the start and near the peak, and the record of the latter.

        It may be logged less often than the amax. Both are NaN unless it saw the rise.
        """
        values = column[self.rows]
        known = np.flatnonzero(~np.isnan(values))
        before, after = known[known < self.early], known[known >= max(self.onset, self.early)]
        if not len(before) or not len(after):
            return math.nan, math.nan, 0
        near = after[np.abs(after - self.peak).argmin()]
        is_inside = known[0] < near < known[-1]
        now = _median_of_three(values[known])[known == near][0] if is_inside else values[near]
        return float(np.median(values[before])), float(now), int(self.rows[near])


def check(timeline: Timeline) -> Signs:
    with np.errstate(all="ignore"):
        peers, crest = _peers(timeline), _crest(timeline)
        found = [_judge(timeline, s, peers[s.tensor], crest) for s in timeline.series]
    yield from filter(None, found)


def _judge(
    timeline: Timeline, series: Series, peers: float, crest: np.ndarray
) -> Sign | Excuse | None:
    if not (rises := _rises(timeline, series)):
        return None
    if series.tensor == "output" and attention_product(series.layer) == "scores":
        peers = max(peers, limits.ATTENTION_SCORE / limits.PAST_PEERS)
        for rise, enough in zip(rises, limits.ATTENTION_GROWTH, strict=True):
            if rise.factor >= enough and rise.values.max() >= limits.ATTENTION_SCORE:
                sign = "Scores this large make the softmax one-hot, and lose much when rounded."
                title, remedy = "Attention scores grow", remedies.FOR_ATTENTION
                return _sign(rise, "attention", title, remedy, sign)
    for rise, enough in zip(rises, limits.OUTLIER_GROWTH, strict=True):
        if rise.factor >= enough and (found := _outlier_sign(rise, crest)):
            title, sign = found
            is_named = bool(timeline.has(series, "top_channel").any())
            remedy = remedies.for_outliers(is_named)
            return _sign(rise, "outlier", title, remedy, sign)
    if rise := next((rise for rise in rises if rise.factor >= limits.GROWTH), None):
        if not rise.is_sudden and rise.steady.max() < limits.PAST_PEERS * peers:
            return Excuse(_CAUGHT_UP, series, rise.rows[rise.onset])
        if not rise.is_sudden and series.is_backward and timeline.is_float16:
            return Excuse(_LOSS_SCALE, series, rise.rows[rise.onset])
        title = "Values jump" if rise.is_sudden else "Values keep growing"
        return _sign(rise, "growth", title, remedies.for_growth(series))
    rise = rises[0]
    if (spikes := rise.values > limits.GROWTH * rise.steady.max()).any():
        return Excuse(_SPIKE, series, int(rise.rows[spikes.argmax()]))
    return None


def _amax(timeline: Timeline, series: Series) -> Track:
    return timeline.track(series, "cur_amax" if timeline.has(series, "cur_amax").any() else "max")


def _rises(timeline: Timeline, series: Series) -> tuple[_Rise, ...]:
    """From the run's first quarter, and from its first step; none if the amax hardly moves."""
    track = _amax(timeline, series)
    has_begun = np.logical_or.accumulate(track.values > 0)
    rows, amax = track.rows[has_begun], track.values[has_begun]
    if len(rows) < 2 or amax.max() < min(limits.OUTLIER_GROWTH) * amax.min():
        return ()
    steady, quarter = _median_of_three(amax), len(rows) // 4 or 1
    if amax[-1] >= max(limits.GROWTH * np.median(amax[:quarter]), steady[-1]):
        steady = np.append(steady[:-1], amax[-1])  # Nothing says that this one will come back.
    return tuple(_Rise(timeline, series, track.stat, rows, amax, steady, n) for n in (quarter, 1))


def _peers(timeline: Timeline) -> dict[str, float]:
    """For each kind of tensor, an amax that was ordinary when the run began."""
    starts = collections.defaultdict(list)
    for series in timeline.series:
        amax = _amax(timeline, series).values[:1]
        starts[series.tensor, series.is_backward] += amax[amax > 0].tolist()
    peers = {}
    for (tensor, is_backward), found in starts.items():
        # Gradients are largest at the loss, and the rest follow. Forward, one layer may stand out.
        ordinary = max(float(np.median(found or [0])), limits.LEAST_PEER)
        peers[tensor] = max(found, default=0) if is_backward else ordinary
    # Small weights make every output small at first. They grow to the size of the activations.
    return peers | {"output": max(peers.get("output", 0), peers.get("activation", 0))}


def _crest(timeline: Timeline) -> np.ndarray:
    """Each record's amax over its root mean square. An SQNR's partial holds the norm, for free."""
    first_known = lambda *each: functools.reduce(lambda a, b: np.where(np.isnan(a), b, a), each)
    amax, largest, norm, std = (
        timeline.column(name).values for name in ("cur_amax", "max", "l2_norm", "std")
    )
    rowwise = [request for request in timeline.requests("sqnr_db") if not request.columnwise]
    norm = first_known(norm, *(timeline.column(request.name, 0).values for request in rowwise))
    return first_known(amax, largest) / first_known(norm / np.sqrt(timeline.counts), std)


def _outlier_sign(rise: _Rise, crest: np.ndarray) -> tuple[str, str] | None:
    """A title and a sentence, if a few values have grown and the rest have not."""
    if rise.series.is_backward:  # Gradients get spikier as fewer examples are still wrong.
        return None
    timeline = rise.timeline
    before, now, row = rise.change(timeline.column("top_channel_ratio").values)
    if limits.CHANNEL_RATIO <= now < math.inf and now >= limits.CHANNEL_RISE * before:
        return "An outlier channel grows", f"{top_channel(timeline, row)}."
    if rise.factor < limits.SPIKY_GROWTH or now < limits.CHANNEL_RATIO:
        return None
    before, now, _ = rise.change(crest)
    if now < limits.CREST:
        return None
    if now >= limits.CREST_RISE * before:
        return "Outliers grow", (
            f"The largest value is now {number(now)} times the root mean square, up from "
            f"{number(before)}."
        )
    before, now, _ = rise.change(timeline.column("kurtosis").values)
    if now >= limits.KURTOSIS_RISE * before > 0:
        return "Outliers grow", f"Its kurtosis rose from {number(before)} to {number(now)}."
    return None


def _sign(rise: _Rise, kind: str, title: str, remedy: str, sign: str = "") -> Sign:
    onset, peak = rise.when(rise.onset), rise.when(rise.peak)
    size = float(rise.values[rise.peak])
    factor = size / rise.start
    grown = f"{number(factor)}-fold, from {number(rise.start)} to {number(size)}."
    detail = f"Its amax had doubled by {onset}, and by {peak} had grown {grown}"
    if onset == peak:
        detail = f"At {peak} its amax grew {grown}"
    if rise.onset == len(rise.rows) - 1:
        detail += " That is its last finite record, so it may be a spike or the start of a blow-up."
    detail = f"{detail} {sign}".strip()
    finding = Finding(kind=kind, title=title, detail=detail, remedy=remedy, size=size)
    return placed(rise, rise.onset, finding, f"amax up {number(factor)}-fold", factor)


def _median_of_three(values: np.ndarray) -> np.ndarray:
    """Of each value and its neighbours. A series too short for that is left as it is."""
    if len(values) < 4:
        return values
    middle = np.median([values[:-2], values[1:-1], values[2:]], axis=0)
    return np.concatenate([middle[:1], middle, middle[-1:]])
