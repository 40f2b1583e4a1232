"""Where two runs part."""

import dataclasses
import itertools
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
        lead = [self.unshared] if self.unshared else []
        if not (first := self.first):
            subject = "At those steps, the runs" if lead else "The runs"
            agree = f"{subject} agree within {self.rtol:g} on all {self.compared:,} shared records."
            return [*lead, agree, *notes]
        show = lambda value: "(array)" if np.ndim(value) else f"{value:.7g}"
        size = lambda d: f"{100 * d.relative:.3g}%" if d.relative < math.inf else "not finite"
        rows = [(*d[1:5], show(d.a), show(d.b), size(d)) for d in self.milestones]
        verdict = [
            *lead,
            f"The runs part at {first.when}, in {first.layer} {first.tensor}.",
            f"{self.differing:,} of {self.compared:,} shared records differ by more than "
            f"{self.rtol:g}. The first difference, and the first of each larger size:",
        ]
        header = ("when", "layer", "tensor", "statistic", "A", "B", "apart")
        return spaced([verdict, [Table(header, rows, text_columns=4)], notes])


def diff_runs(a: Iterable[Record], b: Iterable[Record], *, rtol: float = 1e-4) -> Comparison:
    """Says at which step, layer and tensor two runs part.

    Records and statistics that only one run has are listed in a note, and are no difference.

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
    both = Timeline(as_run(a)), Timeline(as_run(b))
    left, right = _pairs(*both)
    names = [name for name in both[0].stats if name in both[1].stats]
    apart, blamed = np.full(len(left), -1.0), np.zeros(len(left), int)
    is_telling = np.zeros(len(left), bool)
    for i, name in enumerate(names):
        distance = _distance(both, name, left, right)
        blamed[distance > apart], apart = i, np.maximum(apart, distance)
        is_telling |= (distance >= 0) & ~_counts_nothing(both[0], name, left)
    if not (compared := int((apart >= 0).sum())):
        raise ValueError(
            f"The runs have no statistic of the same step, layer and tensor. {_why_apart(*both)}"
        )
    if not (apart > rtol).any():
        _check_overlap(both, (left, right), is_telling)

    turn = np.zeros(len(both[0].run), int)
    for rank, series in enumerate(sorted(both[0].series, key=lambda s: s.turn)):
        turn[series.rows] = rank
    order = np.lexsort((turn[left], both[0].moment[left]))
    levels = [rtol, *(level for level in (1e-3, 0.01, 0.1, 0.5, 2) if level > rtol)]
    firsts = [int(order[over.argmax()]) for level in levels if (over := apart[order] > level).any()]

    def difference(pair: int) -> Difference:
        x, y, name = both[0].run[left[pair]], both[1].run[right[pair]], names[blamed[pair]]
        where = x.step, both[0].when(left[pair]), x.layer, x.tensor, name
        return Difference(*where, x.stats[name], y.stats[name], float(apart[pair]))

    milestones = tuple(map(difference, dict.fromkeys(firsts)))
    notes = tuple(_notes(both, (left[apart >= 0], right[apart >= 0]), names))
    return Comparison(
        milestones, compared, int((apart > rtol).sum()), rtol, notes, _unshared(*both)
    )


def _counts_nothing(side: Timeline, name: str, rows: np.ndarray) -> np.ndarray | np.bool_:
    """Any two healthy tensors have no NaN and no overflow, so that shows no likeness."""
    is_count = side.stats[name] and ("%" in name or name in COUNT_NONFINITE)
    return side.at(name, rows) == 0 if is_count else np.False_


def _check_overlap(
    both: tuple[Timeline, Timeline], pairs: tuple[np.ndarray, np.ndarray], is_telling: np.ndarray
) -> None:
    too_little = "The runs have too little in common to say whether they agree."
    logged = [_labels(side) for side in both]
    shared = set(logged[0]) & set(logged[1])
    if len(shared) < limits.LEAST_STEPS * min(map(len, logged)):
        raise ValueError(f"{too_little} {_unshared(*both)} Log both at the same steps.")
    for label, side, rows in zip("AB", both, pairs, strict=True):
        moments = [moment for moment in range(side.moments) if side.label(moment) in shared]
        due = np.flatnonzero(np.isin(side.moment, moments) & ~side.abandoned)
        if is_telling.sum() < limits.LEAST_RECORDS * len(due):
            row = np.setdiff1d(due, rows[is_telling])[0]
            lacks = "no statistic, or only counts of 0" if row in rows else "no record"
            raise ValueError(
                f"{too_little} At the steps that both logged, {is_telling.sum():,} of {label}'s "
                f"{len(due):,} records can be compared. For {side.run[row].layer} "
                f"{side.run[row].tensor}, they share {lacks}. Watch the same layers in both, with "
                "a statistic such as cur_amax."
            )


def _labels(side: Timeline) -> list[str]:
    """The steps and calls that count: not those that the run went back from."""
    return [side.label(moment) for moment in np.unique(side.moment[~side.abandoned])]


def _why_apart(a: Timeline, b: Timeline) -> str:
    if not (a.moments and b.moments):
        return f"{'B' if a.moments else 'A'} has no records."
    if not set(a.layers) & set(b.layers):
        return f"Their layers have other names, such as {a.layers[0]!r} and {b.layers[0]!r}."
    return f"{_unshared(a, b)} Log both at the same steps, with the same Watch rules.".strip()


def _unshared(a: Timeline, b: Timeline) -> str:
    logged = [_labels(a), _labels(b)]
    if logged[0] == logged[1]:
        return ""
    shared, either = set(logged[0]) & set(logged[1]), set(logged[0]) | set(logged[1])
    extent = f"Only {len(shared):,} of {len(either):,} logged steps can be compared."
    for (short, ours), (long, theirs) in itertools.permutations(zip("AB", logged, strict=True)):
        if ours[-1] in theirs[:-1]:
            return f"{short} stopped after {ours[-1]}, and {long} went on to {theirs[-1]}. {extent}"
    spans = [f"{len(steps):,} from {steps[0]} to {steps[-1]}" for steps in logged]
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


def _distance(
    both: tuple[Timeline, Timeline], name: str, left: np.ndarray, right: np.ndarray
) -> np.ndarray:
    """For each pair of records, and -1 where either lacks the statistic."""
    a, b = both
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


def _notes(
    both: tuple[Timeline, Timeline], shared: tuple[np.ndarray, np.ndarray], names: list[str]
) -> Iterator[str]:
    for label, side, rows in zip("AB", both, shared, strict=True):
        yield from (f"{label}: {note}" for note in side.run.notes)
        if len(alone := np.setdiff1d(np.arange(len(side.run)), rows)):
            first = side.run[alone[0]]
            yield (
                f"{len(alone):,} records of {label} have nothing to compare with. The first is "
                f"{first.layer} {first.tensor} at {side.when(alone[0])}."
            )
        if own := [name for name in side.stats if name not in names]:
            yield f"Only {label} has {', '.join(own)}."
