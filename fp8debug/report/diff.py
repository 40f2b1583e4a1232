"""Where two runs part."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fp8debug.display import Displayed, Parts, Table, spaced
from fp8debug.numerics.record import Record
from fp8debug.report import limits
from fp8debug.report.timeline import COUNT_NONFINITE, Timeline
from fp8debug.runs.rows import NO_STEP
from fp8debug.runs.run import as_run


class Difference(NamedTuple):
    step: int | None
    when: str
    layer: str
    tensor: str
    stat: str
    a: float | np.ndarray
    b: float | np.ndarray
    relative: float  # |a - b| over the larger magnitude; Inf where only one of them is finite


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(Displayed):
    """Where two runs part, as `diff_runs` returns it. Print it to read it.

    Attributes:
        milestones: The first difference beyond `rtol`, and the first of each larger size. Each has
            a `step`, `layer`, `tensor` and `stat`, the values `a` and `b`, and how far apart they
            are, `relative` to the larger.
        compared: How many records both runs have.
        differing: How many of those differ.
        rtol: The difference that was allowed.
        notes: The records and statistics that only one run has, and each run's own notes.
        unshared: A sentence on the steps that only one run has. Empty if both have the same.
    """

    milestones: tuple[Difference, ...]
    compared: int  # records
    differing: int
    rtol: float
    notes: tuple[str, ...]
    unshared: str = ""

    @property
    def first(self) -> Difference | None:
        """The earliest difference, in the order that a step computes its tensors, or None."""
        return self.milestones[0] if self.milestones else None

    def _parts(self) -> Parts:
        notes = [f"Note: {note}" for note in self.notes]
        unshared = [self.unshared] if self.unshared else []
        if not (first := self.first):
            agree = f"The runs agree within {self.rtol:g} on all {self.compared:,} shared records"
            return [agree + (", but their steps differ." if unshared else "."), *unshared, *notes]
        show = lambda value: "(array)" if np.ndim(value) else f"{value:.7g}"
        size = lambda d: f"{100 * d.relative:.3g}%" if d.relative < math.inf else "not finite"
        rows = [(*d[1:5], show(d.a), show(d.b), size(d)) for d in self.milestones]
        verdict = [
            f"The runs part at {first.when}, in {first.layer} {first.tensor}.",
            *unshared,
            f"{self.differing:,} of {self.compared:,} shared records differ by more than "
            f"{self.rtol:g}. The first difference, and the first of each larger size:",
        ]
        header = ("when", "layer", "tensor", "statistic", "A", "B", "apart")
        return spaced([verdict, [Table(header, rows, text_columns=4)], notes])


class _Side(Timeline):
    """One of the two runs."""

    paired: np.ndarray  # its record in each pair

    def __init__(self, name: str, records: Iterable[Record]):
        super().__init__(as_run(records))
        self.name = name
        # The steps and calls that count: not those that the run went back from.
        self.labels = list(map(self.label, np.unique(self.moment[~self.abandoned])))


def diff_runs(a: Iterable[Record], b: Iterable[Record], *, rtol: float = 1e-4) -> Comparison:
    """Says at which step, layer and tensor two runs part.

    Records and statistics that only one run has are listed in a note, and are no difference.

    To agree, the runs must share a tenth of the shorter one's steps, and there half of each one's
    records. A record counts only if both have more of it than counts of 0, such as a `nan_count`.
    Steps that a run went back from are left out.

    Args:
        a: A run from `load_run`, or any records.
        b: Another, logged with the same rules.
        rtol: Two values differ when they are further apart than this times the larger, so 0 asks
            for equality. Percentages are compared as shares of all elements: 0% and 1% are 0.01
            apart. NaN equals NaN.

    Returns:
        The comparison. Its `first` is the earliest difference, or None.

    Raises:
        ValueError: If nothing differs, but the runs have too little in common to say they agree.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> model = fd.collect(lambda p, x: x @ p["proj"], fd.Watch(["cur_amax"]))
        >>> def records(value):
        ...     return model({"proj": jnp.eye(4)}, jnp.full((2, 4), value), step=0)[1].records()
        >>> first = fd.diff_runs(records(1.0), records(2.0)).first
        >>> first.layer, first.tensor, first.a, first.b
        ('proj', 'activation', 1.0, 2.0)
    """
    if not 0 <= rtol < 2:
        raise ValueError(f"rtol must be at least 0 and less than 2, such as 1e-3, not {rtol!r}.")
    return _compare(_Side("A", a), _Side("B", b), rtol)


def _compare(a: _Side, b: _Side, rtol: float) -> Comparison:
    a.paired, b.paired = left, right = _pairs(a, b)
    names = [name for name in a.stats if name in b.stats]
    apart, blamed = np.full(len(left), -1.0), np.zeros(len(left), int)
    is_telling = np.zeros(len(left), bool)
    for i, name in enumerate(names):
        distance = _distance(a, b, name)
        blamed[distance > apart], apart = i, np.maximum(apart, distance)
        # Any two healthy tensors have no NaN and no overflow, so that shows no likeness.
        is_count = a.stats[name] and ("%" in name or name in COUNT_NONFINITE)
        is_telling |= (distance >= 0) & (a.at(name, left) != 0 if is_count else True)
    if not (compared := int((apart >= 0).sum())):
        raise ValueError(
            f"The runs have no statistic of the same step, layer and tensor. {_why_apart(a, b)}"
        )
    if not (differing := int((apart > rtol).sum())):
        _check_overlap(a, b, is_telling)

    turn = np.zeros(len(a.run), int)
    for rank, series in enumerate(sorted(a.series, key=lambda s: s.turn)):
        turn[series.rows] = rank
    order = np.lexsort((turn[left], a.moment[left]))
    levels = [rtol, *(level for level in (1e-3, 0.01, 0.1, 0.5, 2) if level > rtol)]
    firsts = [int(order[over.argmax()]) for level in levels if (over := apart[order] > level).any()]

    def difference(pair: int) -> Difference:
        x, y, name = a.run[left[pair]], b.run[right[pair]], names[blamed[pair]]
        where = x.step, a.when(left[pair]), x.layer, x.tensor, name
        return Difference(*where, x.stats[name], y.stats[name], float(apart[pair]))

    milestones = tuple(map(difference, dict.fromkeys(firsts)))
    notes = tuple(note for side in (a, b) for note in _notes(side, apart >= 0, names))
    return Comparison(milestones, compared, differing, rtol, notes, _unshared(a, b))


def _check_overlap(a: _Side, b: _Side, is_telling: np.ndarray) -> None:
    too_little = "The runs have too little in common to say whether they agree."
    shared = set(a.labels) & set(b.labels)
    if len(shared) < limits.LEAST_STEPS * min(len(a.labels), len(b.labels)):
        raise ValueError(f"{too_little} {_unshared(a, b)} Log both at the same steps.")
    for side in a, b:
        moments = [moment for moment in range(side.moments) if side.label(moment) in shared]
        due = np.flatnonzero(np.isin(side.moment, moments) & ~side.abandoned)
        if is_telling.sum() < limits.LEAST_RECORDS * len(due):
            row = np.setdiff1d(due, side.paired[is_telling])[0]
            lacks = "no statistic, or only counts of 0" if row in side.paired else "no record"
            raise ValueError(
                f"{too_little} At the steps that both logged, {is_telling.sum():,} of "
                f"{side.name}'s {len(due):,} records can be compared. For {side.run[row].layer} "
                f"{side.run[row].tensor}, they share {lacks}. Watch the same layers in both, with "
                "a statistic such as cur_amax."
            )


def _why_apart(a: _Side, b: _Side) -> str:
    if not (a.moments and b.moments):
        return f"{'B' if a.moments else 'A'} has no records."
    if not set(a.layers) & set(b.layers):
        return f"Their layers have other names, such as {a.layers[0]!r} and {b.layers[0]!r}."
    return f"{_unshared(a, b)} Log both at the same steps, with the same Watch rules.".strip()


def _unshared(a: _Side, b: _Side) -> str:
    if a.labels == b.labels:
        return ""
    shared, either = set(a.labels) & set(b.labels), set(a.labels) | set(b.labels)
    extent = f"Only {len(shared):,} of {len(either):,} logged steps can be compared."
    for short, long in (a, b), (b, a):
        if (end := short.labels[-1]) in long.labels[:-1]:
            went_on = f"{long.name} went on to {long.labels[-1]}"
            return f"{short.name} stopped after {end}, and {went_on}. {extent}"
    spans = [f"{len(s.labels):,} from {s.labels[0]} to {s.labels[-1]}" for s in (a, b)]
    return f"The runs logged different steps: A {spans[0]}, and B {spans[1]}. {extent}"


def _pairs(a: Timeline, b: Timeline) -> tuple[np.ndarray, np.ndarray]:
    """The records of each that have the same step, layer and tensor. Calls pair off in order."""
    steps = np.union1d(a.steps, b.steps)
    numbered = {place: i for i, place in enumerate(dict.fromkeys([*a.rows.places, *b.rows.places]))}

    def keys(side: Timeline) -> np.ndarray:
        rows = side.rows
        step, call = rows.index["step"], side.moment - len(side.steps)
        moment = np.where(step == NO_STEP, len(steps) + call, np.searchsorted(steps, step))
        place = np.array([numbered[place] for place in rows.places], int)[rows.index["place"]]
        return moment * len(numbered) + place

    _, left, right = np.intersect1d(keys(a), keys(b), assume_unique=True, return_indices=True)
    is_current = ~(a.abandoned[left] | b.abandoned[right])
    return left[is_current], right[is_current]


def _distance(a: _Side, b: _Side, name: str) -> np.ndarray:
    """For each pair of records, and -1 where either lacks the statistic."""
    left, right = a.paired, b.paired
    if a.stats[name] and b.stats[name]:
        x, y = a.rows.column(name), b.rows.column(name)
        # Between 0% and 0.01% lies one value in 10,000, and not everything.
        distance = _relative(x.values[left], y.values[right], least=100 if "%" in name else 0)
        return np.where(x.logged[left] & y.logged[right], distance, -1)
    pairs = zip(a.rows.arrays(name, left), b.rows.arrays(name, right), strict=True)
    return np.array([-1 if x is None or y is None else _of_arrays(x, y) for x, y in pairs], float)


def _relative(x: np.ndarray, y: np.ndarray, least: float = 0) -> np.ndarray:
    with np.errstate(all="ignore"):
        distance = np.nan_to_num(
            abs(x - y) / np.maximum(abs(x), abs(y)).clip(least), nan=math.inf, posinf=math.inf
        )
    return np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, distance)


def _of_arrays(x: np.ndarray, y: np.ndarray) -> float:
    """Weighted by size, so that one value in a rare bin of a histogram counts for little."""
    if np.shape(x) != np.shape(y):
        return 1
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        return float(_relative(x, y).max())
    return float(abs(x - y).sum() / (np.maximum(abs(x), abs(y)).sum() or 1))


def _notes(side: _Side, is_compared: np.ndarray, names: list[str]) -> Iterator[str]:
    yield from (f"{side.name}: {note}" for note in side.run.notes)
    if len(alone := np.setdiff1d(np.arange(len(side.run)), side.paired[is_compared])):
        first = side.run[alone[0]]
        yield (
            f"{len(alone):,} records of {side.name} have nothing to compare with. The first is "
            f"{first.layer} {first.tensor} at {side.when(alone[0])}."
        )
    if own := [name for name in side.stats if name not in names]:
        yield f"Only {side.name} has {', '.join(own)}."
