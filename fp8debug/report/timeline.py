"""A run seen as one series in time for each tensor of each layer, in forward order."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fp8debug.numerics.recipes import TENSORS
from fp8debug.runs import run as runs
from fp8debug.runs.rows import NO_STEP, groups
from fp8debug.runs.run import Column, Run


@dataclasses.dataclass(frozen=True, eq=False)
class Series:
    """One tensor of one layer, for as long as it keeps one recipe."""

    layer: str
    tensor: str
    recipe: str
    quantized: bool
    depth: int  # the layer's position in the forward pass
    rows: np.ndarray  # its records, in order of time

    @property
    def turn(self) -> tuple[int, int, int]:
        """Sorts tensors as one step makes them: weights, the forward pass, the backward pass."""
        if self.tensor in ("gradient", "dgrad", "wgrad"):
            return 2, -self.depth, TENSORS.index(self.tensor)
        return self.tensor != "weight", self.depth, self.tensor != "activation"


class Track(NamedTuple):
    """A statistic of a series: the records that have it, and its values there."""

    rows: Any  # Both are NumPy arrays, whose stubs take every element for another array.
    values: Any


class Timeline:
    """A moment is a logged step. Records without a step come after those, one moment a call."""

    def __init__(self, run: Run):
        self.run, self.stats = run, runs.stats(run)
        self.column = functools.cache(functools.partial(runs.column, run))
        rows = runs.rows_of(run)
        self.counts = rows.index["count"]
        step, place = rows.index["step"], rows.index["place"]
        stepped = np.searchsorted(step, NO_STEP)
        self.steps, moments = np.unique(step[:stepped], return_inverse=True)
        self.moment: Any = np.concatenate([moments, np.zeros(len(step) - stepped, int)])
        for _, calls in groups(place[stepped:]):
            self.moment[stepped + calls] = len(self.steps) + np.arange(len(calls))
        self.moments = int(self.moment.max(initial=-1)) + 1

        self.layers = _in_forward_order(run, [layer for layer, _ in rows.places])
        depths = {layer: depth for depth, layer in enumerate(self.layers)}
        uses = [(layout.recipe, layout.quantized) for layout in rows.layouts]
        numbered = {use: i for i, use in enumerate(dict.fromkeys(uses))}
        use = np.array([numbered[use] for use in uses], int)[rows.index["layout"]]
        self.series: list[Series] = []
        for _, found in groups(place * len(numbered) + use):
            layer, tensor = rows.places[place[found[0]]]
            recipe, quantized = uses[rows.index["layout"][found[0]]]
            self.series.append(Series(layer, tensor, recipe, quantized, depths[layer], found))
        position = {tensor: i for i, tensor in enumerate(TENSORS)}
        self.series.sort(key=lambda s: (s.depth, position.get(s.tensor, len(position))))

    @property
    def numbers(self) -> list[str]:
        """The statistics whose value is one number."""
        return [name for name, is_number in self.stats.items() if is_number]

    def step(self, moment: int) -> int | None:
        return int(self.steps[moment]) if moment < len(self.steps) else None

    def label(self, moment: int) -> str:
        step = self.step(moment)
        return f"call {moment - len(self.steps)}" if step is None else f"step {step}"

    def when(self, row: int) -> str:
        return self.label(self.moment[row])

    @functools.cached_property
    def nonfinite(self) -> np.ndarray:
        """Which records are of a tensor that holds a NaN or an Inf."""
        found = np.zeros(len(self.run), bool)
        for name in ("nan_count", "inf_count"):
            found |= self.column(name).values > 0
        for name in SHOW_NONFINITE[2:]:
            values, logged = self.column(name)
            found |= logged & ~np.isfinite(values)
        return found

    def track(self, series: Series, stat: str | Column) -> Track:
        """Leaves out empty tensors and those with a NaN or Inf, whose other figures mean little."""
        values, logged = self.column(stat) if isinstance(stat, str) else stat
        rows = series.rows[logged[series.rows]]
        rows = rows[~self.nonfinite[rows] & (self.counts[rows] > 0) & ~np.isnan(values[rows])]
        return Track(rows, values[rows])


SHOW_NONFINITE = ("nan_count", "inf_count", "cur_amax", "max", "min", "mean", "l1_norm", "l2_norm")


def _in_forward_order(run: Run, seen: Sequence[str]) -> list[str]:
    """By the stored sites, and failing that as the records came."""
    listed: list[str] = []
    for context in run.contexts:
        sites = context.get("sites")
        sites = [s for s in sites if isinstance(s, dict)] if isinstance(sites, list) else []
        listed += _interleaved([site.get("layers") or [site.get("name")] for site in sites])
    known = set(seen)
    return [layer for layer in dict.fromkeys([*map(str, listed), *seen]) if layer in known]


def _interleaved(stacks: Sequence[Sequence[Any]]) -> Iterable[str]:
    """Neighbouring sites of one scan take turns: up@0, down@0, up@1, down@1."""
    for _, together in itertools.groupby(stacks, len):
        yield from itertools.chain.from_iterable(zip(*together, strict=True))
