"""What a check yields, and the wording that the checks share."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fp8debug.findings import Finding
from fp8debug.report.timeline import Series, Timeline, Track


class Sign(NamedTuple):
    """One tensor's finding, and what ranks it. Like signs make one finding of the run."""

    finding: Finding
    figure: str  # a few words, for when it is listed under another
    series: Series
    moment: int  # at which it first shows
    severity: float  # how far past the limit, among the signs of its kind
    is_past: bool = False  # under a recipe that the tensor no longer has
    share: float = 0  # its layer's, of the gradient's error, where that says how much it matters


class Excuse(NamedTuple):
    """Something that looks like a fault, and is what healthy training does. It becomes a note."""

    reason: str
    series: Series
    row: int


Signs = Iterator[Sign | Excuse]


def placed(track: Track, first: int, finding: Finding, figure: str, severity: float = 0) -> Sign:
    """Of a fault that shows from this entry of the track on. It gives the finding its place."""
    timeline, series = track.timeline, track.series
    moment = int(timeline.moment[track.rows[first]])
    place = {"layer": series.layer, "tensor": series.tensor, "stat": track.stat}
    since = {"step": timeline.step(moment), "since": timeline.label(moment)}
    return Sign(dataclasses.replace(finding, **place, **since), figure, series, moment, severity)


def number(value: float) -> str:
    """Three significant digits, without an exponent where a reader would not use one."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"


def top_channel(timeline: Timeline, row: int) -> str:
    channel, ratio = timeline.at("top_channel", row), timeline.at("top_channel_ratio", row)
    name = "One channel" if np.isnan(channel) else f"Channel {channel:.0f}"
    if not np.isfinite(ratio):
        return f"{name} holds the largest values"
    return f"{name} is {number(float(ratio))} times the median channel"


def stretches(mask: np.ndarray) -> list[tuple[int, int]]:
    """The start and the end of each run of consecutive True values."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
