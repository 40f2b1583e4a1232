"""The pictures that a page can have, as frozen data, and where their values fall.

    Bars("Error of each layer", (Bar("up", (0.2,), is_marked=True), Bar("down", (0.01,))))
    plans = Line("plans", (Dot(4, 0.9), Dot(6, 0.1), Dot(8, 0.02)))
    Lines("Loss against size", (plans,), marks=(Dot(6, 0.1, "chosen"),), is_log_y=True)

No value is dropped. NaN and Inf lie at an axis's end in a colour of their own, and zero on a log
scale lies at its start, a gap before the smallest value.
"""

import dataclasses
import math
from collections.abc import Iterable

_LOG_GAP = 0.08  # the share of a log axis that lies between zero and the smallest value
_TICKS = 4  # about as many as a phone has room for


@dataclasses.dataclass(frozen=True)
class Bar:
    """One row.

    Attributes:
        label: What was measured, such as a layer's name.
        values: One for each of the picture's `series`, or None where there is none.
        is_marked: Whether it is drawn as a fault.
        note: A few words under the label.
    """

    label: str
    values: tuple[float | None, ...]
    is_marked: bool = False
    note: str = ""


@dataclasses.dataclass(frozen=True)
class Bars:
    """Labelled rows of bars on one scale, in the order given. Many rows scroll.

    Attributes:
        title: What the values are.
        bars: The rows.
        series: A name for each of a row's values, if it has several.
        is_log: Whether the scale is logarithmic.
        is_percent: Whether the values are fractions, which read as percentages.
        limit: A threshold, drawn as a dashed line.
        caption: How to read the picture.
    """

    title: str
    bars: tuple[Bar, ...]
    series: tuple[str, ...] = ()
    is_log: bool = False
    is_percent: bool = False
    limit: float | None = None
    caption: str = ""

    @property
    def scale(self) -> "AxisScale":
        """Bars show no ticks, so the longest fills its row. A short one would look harmless."""
        values = [0.0, self.limit, *(value for bar in self.bars for value in bar.values)]
        scale = AxisScale.of(values, self.is_log, self.is_percent)
        end = max(x for x in values if x is not None and math.isfinite(x))
        return dataclasses.replace(scale, ticks=(*scale.ticks[:-1], end)) if end else scale


@dataclasses.dataclass(frozen=True)
class Dot:
    """Its `label` shows under the pointer, and in the legend if the point is a mark."""

    x: float
    y: float
    label: str = ""


@dataclasses.dataclass(frozen=True)
class Line:
    """Points joined in the order given, or with `is_joined=False` only scattered."""

    name: str
    points: tuple[Dot, ...]
    is_joined: bool = True


@dataclasses.dataclass(frozen=True)
class Lines:
    """Lines along an axis.

    Attributes:
        title: What the picture shows.
        lines: Up to five have colours of their own.
        marks: The points that matter. They are ringed, numbered, and listed with their labels.
        x_label: What lies along the picture.
        y_label: What lies up it.
        is_log_x: Whether that axis is logarithmic.
        is_log_y: Likewise.
        is_percent: Whether the values of y are fractions, which read as percentages.
        limit: A threshold of y, drawn as a dashed line.
        caption: How to read the picture.
    """

    title: str
    lines: tuple[Line, ...]
    marks: tuple[Dot, ...] = ()
    x_label: str = ""
    y_label: str = ""
    is_log_x: bool = False
    is_log_y: bool = False
    is_percent: bool = False
    limit: float | None = None
    caption: str = ""

    @property
    def scales(self) -> tuple["AxisScale", "AxisScale"]:
        points = [*self.marks, *(point for line in self.lines for point in line.points)]
        return (
            AxisScale.of([point.x for point in points], self.is_log_x),
            AxisScale.of([self.limit, *(p.y for p in points)], self.is_log_y, self.is_percent),
        )


Picture = Bars | Lines


@dataclasses.dataclass(frozen=True)
class AxisScale:
    """An axis from its first tick to its last."""

    ticks: tuple[float, ...]
    is_log: bool
    is_percent: bool

    @classmethod
    def of(
        cls, values: Iterable[float | None], is_log: bool, is_percent: bool = False
    ) -> "AxisScale":
        finite = [float(x) for x in values if x is not None and math.isfinite(x)] or [0.0]
        low, high = min(finite), max(finite)
        if is_log and low >= 0 and high > 0:  # A negative value has no place on a log scale.
            first = math.floor(math.log10(min(x for x in finite if x > 0)))
            decades = max(math.ceil(math.log10(high)) - first, 1)
            stride = math.ceil(decades / _TICKS)
            powers = (
                min(max(p, -323), 308) for p in range(first, first + decades + stride, stride)
            )
            return cls((*[0.0] * (low == 0), *(10.0**p for p in powers)), True, is_percent)
        if high - low <= 1e-3 * max(abs(low), abs(high)):  # Nearly constant is drawn as flat.
            low, high = min(low, 0), max(high, 0) if low else max(high, 0) or 1
        least = high / _TICKS - low / _TICKS
        step = min(
            s for n in (1, 2, 5, 10) if (s := n * 10 ** math.floor(math.log10(least))) >= least
        )
        if all(x.is_integer() for x in finite) and not is_percent:
            step = max(step, 1)
        counts = range(math.floor(low / step), math.ceil(high / step) + 1)
        return cls(tuple(n * step for n in counts), False, is_percent)

    def at(self, value: float) -> float:
        """How far along the axis the value lies, in percent."""
        low, high = self.ticks[0], self.ticks[-1]
        if not low < value < high:
            return 0.0 if value <= low else 100.0
        if not self.is_log:
            return round(100 * (value - low) / (high - low), 2)
        gap, first = (0, math.log(low)) if low else (_LOG_GAP, math.log(self.ticks[1]))
        share = (math.log(value) - first) / (math.log(high) - first)
        return round(100 * (gap + (1 - gap) * share), 2)

    def text(self, value: float, digits: int = 3) -> str:
        if not math.isfinite(value):
            return "NaN" if math.isnan(value) else "Inf" if value > 0 else "-Inf"
        value, unit = (100 * value, "%") if self.is_percent else (value, "")
        is_whole = 10 ** (digits - 1) <= abs(value) < 1e7
        return (f"{value:,.0f}" if is_whole else f"{value:.{digits}g}") + unit
