"""Statistics before they are finished: the few numbers that let two parts merge exactly.

A `Partial` is self-contained, so a stored run merges with no recipe and no user code at hand.
The names of the kinds and the order of their values are part of the run format.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from pallas_kernels.pooling import recentre

TOP_CHANNELS = 8
_Values = Sequence[np.ndarray]
_Merge = Callable[[_Values, _Values], _Values]


class Partial(NamedTuple):
    """`values` are floats, or NumPy arrays for the kinds "histogram" and "top_channel*"."""

    kind: str
    values: tuple[Any, ...] = ()

    def merge(self, other: "Partial") -> "Partial":
        if self.kind == "empty" or other.kind == "empty":
            return other if self.kind == "empty" else self
        if self.kind != other.kind:
            raise ValueError(f"Cannot merge a {self.kind!r} statistic with a {other.kind!r} one.")
        with np.errstate(all="ignore"):
            return Partial(self.kind, tuple(KINDS[self.kind].merge(self.values, other.values)))

    def value(self) -> Any:
        """The finished statistic, on the host: a float, or a NumPy array."""
        with np.errstate(all="ignore"):
            result = KINDS[self.kind].finish(np, *map(np.float64, self.values))
        return result if np.ndim(result) else float(result)


@dataclasses.dataclass(frozen=True)
class Kind:
    merge: _Merge
    finish: Callable[..., Any] = lambda xp, value: value  # xp is numpy or jax.numpy


def _each(*combine: Callable[..., np.ndarray]) -> _Merge:
    return lambda a, b: [f(x, y) for f, x, y in zip(combine, a, b, strict=True)]


def _merge_means(a: _Values, b: _Values) -> _Values:
    count = a[1] + b[1]
    return (a[0] * a[1] + b[0] * b[1]) / count, count


def _merge_moments(a: _Values, b: _Values) -> _Values:
    """Each side is (centre, unit, n, sum of d, sum of d^2, ...), where d = (x - centre) / unit."""
    centre = a[0] + (b[0] - a[0]) * b[2] / (a[2] + b[2])
    unit = np.maximum(a[1], b[1])
    rebase = lambda part: recentre(
        [total * (part[1] / unit) ** k for k, total in enumerate(part[2:])],
        np.float64(part[0] - centre) / unit,
    )
    return centre, unit, *map(np.add, rebase(a), rebase(b))


def _std(xp: ModuleType, *moments: np.ndarray) -> np.ndarray:
    _, unit, n, first, second = moments
    spread = xp.maximum(second - first * first / n, 0)
    return xp.where(n > 1, xp.sqrt(spread / (n - 1)) * unit, math.nan)


def _kurtosis(xp: ModuleType, *moments: np.ndarray) -> np.ndarray:
    _, _, *sums = moments
    n, _, second, _, fourth = recentre(sums, -sums[1] / sums[0])
    return xp.where(second <= 0, 0, fourth / second * n / second)


def _top_channels(xp: ModuleType, amax: np.ndarray) -> np.ndarray:
    return xp.argsort(xp.where(xp.isnan(amax), -math.inf, -amax), stable=True)[:TOP_CHANNELS]


def _channel_ratios(xp: ModuleType, amax: np.ndarray) -> np.ndarray:
    top = amax[_top_channels(xp, amax)]
    return xp.where(top == 0, 1, top / xp.median(amax))


def _merge_channels(a: _Values, b: _Values) -> _Values:
    width = max(len(a[0]), len(b[0]))  # Attention's channels are positions, whose number varies.
    return [np.maximum(*(np.pad(side[0], (0, width - len(side[0]))) for side in (a, b)))]


_channels = functools.partial(Kind, _merge_channels)
KINDS: dict[str, Kind] = {
    "empty": Kind(_each(), lambda xp: xp.float32(0)),
    "max": Kind(_each(np.maximum)),
    "min": Kind(_each(np.minimum)),
    "sum": Kind(_each(np.add)),
    "norm": Kind(_each(lambda a, b: np.sqrt(np.square(a) + np.square(b)))),
    "positive_min": Kind(_each(lambda a, b: min(a, b) if a and b else a or b)),
    "mean": Kind(_merge_means, lambda xp, mean, n: mean),
    "ratio": Kind(_each(np.add, np.add), lambda xp, top, bottom: top / bottom),
    "percent": Kind(_each(np.add, np.add), lambda xp, count, n: 100 * count / n),
    "std": Kind(_merge_moments, _std),
    "kurtosis": Kind(_merge_moments, _kurtosis),
    "range": Kind(  # log2 of the largest and of the smallest non-zero magnitude
        _each(np.maximum, np.minimum), lambda xp, top, low: xp.where(top == -math.inf, 0, top - low)
    ),
    "decibels": Kind(  # the norms of the signal and of the noise
        _each(np.hypot, np.hypot),
        lambda xp, signal, noise: xp.where(noise == 0, math.inf, 20 * xp.log10(signal / noise)),
    ),
    "histogram": Kind(_each(np.add)),
    "top_channels": _channels(_top_channels),
    "top_channel_ratios": _channels(_channel_ratios),
    "top_channel": _channels(lambda xp, amax: _top_channels(xp, amax)[0]),
    "top_channel_ratio": _channels(lambda xp, amax: _channel_ratios(xp, amax)[0]),
}
