"""A run seen as one series in time for each tensor of each layer, in forward order."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable
from typing import Self, overload

import numpy as np

from fp8debug.names import LayerId
from fp8debug.numerics import statistics
from fp8debug.numerics.recipes import TENSORS
from fp8debug.numerics.record import Where, listed
from fp8debug.runs.rows import NO_STEP, groups
from fp8debug.runs.run import Run, rows_of

COUNT_NONFINITE = ("nan_count", "inf_count")
SHOW_NONFINITE = ("cur_amax", "max", "min", "mean", "l1_norm", "l2_norm")


@dataclasses.dataclass(frozen=True, eq=False)
class Series:
    """One tensor of one layer. If its recipe changed, `recipe` is the latest."""

    layer: str
    tensor: str
    recipe: str
    quantized: bool
    depth: int  # the layer's position in the forward pass
    rows: np.ndarray  # its records, in order of time
    prefix: str = ""  # what `fd.prefixed` put before the layer's own name

    def __str__(self) -> str:
        return f"{self.layer} {self.tensor}"

    @property
    def place(self) -> Where:
        return self.layer, self.tensor

    @property
    def is_backward(self) -> bool:
        return self.tensor in ("gradient", "dgrad", "wgrad")

    @property
    def turn(self) -> tuple[int, int, int]:
        """Sorts tensors as one step makes them: weights, the forward pass, the backward pass."""
        if self.is_backward:
            return 2, -self.depth, TENSORS.index(self.tensor)
        return self.tensor != "weight", self.depth, self.tensor != "activation"


@dataclasses.dataclass(frozen=True)
class Track:
    """A statistic of a series: the records that have it, and its values there."""

    timeline: "Timeline"
    series: Series
    stat: str
    rows: np.ndarray
    values: np.ndarray

    def when(self, i: int) -> str:
        return self.timeline.when(int(self.rows[i]))


class Timeline:
    """A moment is a logged step. Records without a step come after those, one moment a call."""

    def __init__(self, run: Run):
        self.run, self.rows = run, (rows := rows_of(run))
        self.stats, self.column = rows.stats, functools.cache(rows.column)
        self.counts = rows.index["count"]
        step, place = rows.index["step"], rows.index["place"]
        self.abandoned = np.isin(step, rows.abandoned)
        stepped = np.searchsorted(step, NO_STEP)
        self.steps, moments = np.unique(step[:stepped], return_inverse=True)
        self.moment = np.concatenate([moments, np.zeros(len(step) - stepped, int)])
        for _, calls in groups(place[stepped:]):
            self.moment[stepped + calls] = len(self.steps) + np.arange(len(calls))
        self.moments = int(self.moment.max(initial=-1)) + 1
        # Each moment's step. Calls count on from the last step.
        first_call = self.steps[-1] + 1 if len(self.steps) else 0
        self.times = np.append(self.steps, first_call + np.arange(self.moments - len(self.steps)))

        self.sites = list(dict.fromkeys(_layers_of_sites(run)))  # watched or not
        logged = dict.fromkeys(layer for layer, _ in rows.places)
        order = {layer: i for i, layer in enumerate(self.sites)}
        self.layers = sorted(logged, key=lambda layer: order.get(site_of(layer), len(order)))
        self._depths = {layer: depth for depth, layer in enumerate(self.layers)}
        uses = [(layout.recipe, layout.quantized) for layout in rows.layouts]
        self._uses = list(dict.fromkeys(uses))
        self._use = np.array([self._uses.index(use) for use in uses], int)[rows.index["layout"]]
        self.series = [self._series(found) for _, found in groups(place)]
        position = {tensor: i for i, tensor in enumerate(TENSORS)}
        self.series.sort(key=lambda s: (s.depth, position.get(s.tensor, len(position))))

    def without(self, left_out: np.ndarray) -> Self:
        """The same run, whose series lack the records of this mask."""
        if not left_out.any():
            return self
        view = copy.copy(self)
        kept = (series.rows[~left_out[series.rows]] for series in self.series)
        view.series = [self._series(rows) for rows in kept if len(rows)]
        return view

    def spells(self, series: Series) -> list[Series]:
        """The records of a series under each recipe that it had, the latest recipe last."""
        uses = self._use[series.rows]
        if (uses == uses[0]).all():
            return [series]
        found = [self._series(series.rows[positions]) for _, positions in groups(uses)]
        return sorted(found, key=lambda spell: spell.rows[-1])

    def _series(self, rows: np.ndarray) -> Series:
        """Of these records of one tensor. The last says what its recipe is."""
        _, place, layout, *_ = self.rows.index[rows[-1]].item()
        (layer, tensor), layout = self.rows.places[int(place)], self.rows.layouts[int(layout)]
        context = {} if layout.context is None else self.rows.contexts[layout.context]
        prefix = f"{context['prefix']}/" if context.get("prefix") else ""
        use = layout.recipe, layout.quantized
        return Series(layer, tensor, *use, self._depths[layer], rows, prefix)

    def mask(self, series: Iterable[Series]) -> np.ndarray:
        """Which records are of these series."""
        found = np.zeros(len(self.run), bool)
        for each in series:
            found[each.rows] = True
        return found

    @property
    def numbers(self) -> list[str]:
        """The statistics whose value is one number."""
        return [name for name, is_number in self.stats.items() if is_number]

    @functools.cached_property
    def known(self) -> dict[str, statistics.Request]:
        """Those of `numbers` that are fp8debug's, and not the user's own."""
        found = {}
        for name in self.numbers:
            with contextlib.suppress(ValueError):
                found[name] = statistics.parse(name)
        return found

    def requests(self, base: str) -> list[statistics.Request]:
        """The run's statistics of this base, under any recipe and in either orientation."""
        return [request for request in self.known.values() if request.base == base]

    @overload
    def at(self, stat: str, rows: int) -> float: ...
    @overload
    def at(self, stat: str, rows: np.ndarray) -> np.ndarray: ...
    def at(self, stat: str, rows: int | np.ndarray) -> float | np.ndarray:
        """A statistic of these records: NaN where it was not logged."""
        return self.column(stat).values[rows]

    def has(self, series: Series, *stats: str) -> np.ndarray:
        """Which of its records have any of these statistics."""
        return np.any([self.column(stat).logged[series.rows] for stat in stats], axis=0)

    def step(self, moment: int) -> int | None:
        return int(self.steps[moment]) if moment < len(self.steps) else None

    def label(self, moment: int) -> str:
        step = self.step(moment)
        return f"call {moment - len(self.steps)}" if step is None else f"step {step}"

    def when(self, row: int) -> str:
        return self.label(self.moment[row])

    def time(self, row: int) -> int:
        return int(self.times[self.moment[row]])

    @functools.cached_property
    def nonfinite(self) -> np.ndarray:
        """Which records are of a tensor that holds a NaN or an Inf."""
        found = np.zeros(len(self.run), bool)
        for name in COUNT_NONFINITE:
            found |= self.column(name).values > 0
        for name in SHOW_NONFINITE:
            values, logged = self.column(name)
            found |= logged & ~np.isfinite(values)
        return found

    @functools.cached_property
    def is_float16(self) -> bool:
        """Whether a matmul computes in float16, or emulates it. Then a loss scale is likely."""
        sites = (site for context in self.run.contexts for site in listed(context, "sites"))
        is_emulated = any(recipe.endswith(":fp16") and is_used for recipe, is_used in self._uses)
        return is_emulated or any(site.get("activation_dtype") == "float16" for site in sites)

    def track(self, series: Series, stat: str) -> Track:
        """Leaves out empty tensors and those with a NaN or Inf, whose other figures mean little."""
        values, logged = self.column(stat)
        rows = series.rows[logged[series.rows]]
        rows = rows[~self.nonfinite[rows] & (self.counts[rows] > 0) & ~np.isnan(values[rows])]
        return Track(self, series, stat, rows, values[rows])


def site_of(layer: str) -> str:
    """The layer as sites and rules name it, which is without an expert."""
    identity = LayerId.parse(layer)
    return layer if identity.expert is None else str(dataclasses.replace(identity, expert=None))


def attention_product(layer: str) -> str | None:
    """Which of attention's two products a layer is, "scores" or "values", if it is one."""
    found = re.search(r"(?:^|/)bmm(\d+)$", LayerId.parse(layer).path)
    return ("scores", "values")[int(found[1]) % 2] if found else None


def _layers_of_sites(run: Run) -> Iterable[str]:
    """Neighbouring sites of one scan take turns: up@0, down@0, up@1, down@1."""
    for context in run.contexts:
        stacks = [site.get("layers") or [site.get("name")] for site in listed(context, "sites")]
        for _, together in itertools.groupby(stacks, len):
            yield from (str(layer) for turn in zip(*together, strict=True) for layer in turn)
