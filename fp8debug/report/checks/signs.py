"""What a check yields, and the wording that the checks share."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fp8debug.report.limits import Use
from fp8debug.report.timeline import Series, Timeline


@dataclasses.dataclass(frozen=True, kw_only=True)
class Symptom:
    """A fault as one tensor shows it. Like symptoms make one finding."""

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
    is_past: bool = False  # under a recipe that the tensor no longer has

    @property
    def is_what_if(self) -> bool:
        return self.use is not None and not self.use.is_real


class Excuse(NamedTuple):
    """Something that looks like a fault, and is what healthy training does. It becomes a note."""

    reason: str
    series: Series
    row: int


Signs = Iterator[Symptom | Excuse]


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
