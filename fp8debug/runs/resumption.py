"""Which of a run's stored parts count, once it has been resumed or rolled back.

In older files a `process` may not be below `processes`, and the number of ranks is then inferred.
If a launch has ranks 0 to n - 1, a higher rank's parts do not count in the records that it logged
again, unless that rank's last step is nearer to the new launch's last than to the old one's.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fp8debug.messages import plural
from fp8debug.runs.rows import NO_STEP, keys_of


class Stretch(NamedTuple):
    """Consecutive parts, from `start` on, that one process logged without going back."""

    start: int
    attempt: int
    inner: int  # which attempt within that one, by `Rollbacks`
    rollbacks: int  # as its records say
    process: int
    processes: int

    @property
    def age(self) -> tuple[int, int, int]:
        return self.attempt, self.inner, self.rollbacks


def current(index: np.ndarray, stretches: Sequence[Stretch]) -> tuple[np.ndarray, list[str]]:
    """Which parts count, and notes on the rest: for each record, what each process logged last.

    Where the number of processes changed, so did their shares, and all older parts are replaced.
    """
    ages = {age: i for i, age in enumerate(sorted({s.age for s in stretches}))}
    if len(ages) < 2 or not len(index):
        return np.ones(len(index), bool), []
    launches = _launches(stretches, index["step"])
    lengths = np.diff([s.start for s in stretches], append=len(index))
    facts = [(ages[s.age], s.process, s.processes, *launches[s.attempt]) for s in stretches]
    age, process, processes, launch, ranks = np.repeat(facts, lengths, axis=0).T

    keys = keys_of(index)
    keep = processes == _largest(np.where(age == _largest(age, keys), processes, -1), keys)
    shares = np.unique(keys * (process.max() + 1) + process, return_inverse=True)[1]
    keep &= age == _largest(np.where(keep, age, -1), shares)
    if keep.all():
        return keep, []
    replaced = np.unique(keys[~keep]).size
    notes = [f"The run was resumed: {replaced:,} records were logged again, and the later count."]

    # Older writers took `process` alone, and then stored too small a `processes`.
    ranks = _largest(np.where(launch == _largest(launch, keys), ranks, -1), keys)
    is_gone = keep & (process >= np.maximum(processes, ranks)) & (_largest(~keep, keys) > 0)
    if gone := np.unique(process[is_gone]).tolist():
        notes.append(
            f"It seems to have resumed without {plural('rank', len(gone))} "
            f"{', '.join(map(str, gone))}, whose older parts of those records are left out."
        )
    return keep & ~is_gone, notes


def abandoned(index: np.ndarray, stretches: Sequence[Stretch], keep: np.ndarray) -> list[int]:
    """The steps that the run went back from, and has not logged again."""
    steps, places = index["step"], index["place"]
    is_left = np.zeros(len(index), bool)
    resumed_at: dict[int, np.ndarray] = {}  # for each process and place, over its later stretches
    ends = [s.start for s in stretches[1:]] + [len(index)]
    latest_first = sorted(zip(stretches, ends, strict=False), key=lambda pair: pair[0][1:3])[::-1]
    for _, group in itertools.groupby(latest_first, lambda pair: pair[0][1:3]):
        own = [(stretch.process, slice(stretch.start, end)) for stretch, end in group]
        for process, parts in own:
            first = resumed_at.setdefault(process, np.full(places.max(initial=0) + 1, NO_STEP))
            is_left[parts] = steps[parts] > first[places[parts]]
        for process, parts in own:
            np.minimum.at(resumed_at[process], places[parts], steps[parts])
    return np.setdiff1d(
        steps[keep & is_left], [NO_STEP, *np.unique(steps[keep & ~is_left])]
    ).tolist()


def _largest(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    found = np.full(labels.max() + 1, -1)
    np.maximum.at(found, labels, values)
    return found[labels]


class _Start(NamedTuple):
    """One attempt of one rank, and the steps at which it began and ended."""

    attempt: int
    rank: int
    first: float
    last: float


def _launches(stretches: Sequence[Stretch], steps: np.ndarray) -> dict[int, tuple[int, int]]:
    """For each attempt, which launch of the job it belongs to, and how many ranks that had.

    Ranks start one by one, each with a later attempt, so a launch ends where a rank starts again.
    """
    launches: list[list[_Start]] = [[]]
    for _, group in itertools.groupby(_starts(stretches, steps), lambda start: start.attempt):
        new, old = list(group), launches[-1]
        if {start.rank for start in new} & {start.rank for start in old}:
            launches.append([])
            while old[-1].first == new[0].first != old[0].first:  # An added rank came early.
                launches[-1].append(old.pop())
        launches[-1] += new
    ends = ({start.rank: start.last for start in launch} for launch in launches)
    ranks = [max(running) + 1 for running in itertools.accumulate(ends, _running)]
    return {start.attempt: (i, ranks[i]) for i, launch in enumerate(launches) for start in launch}


def _starts(stretches: Sequence[Stretch], steps: np.ndarray) -> Iterator[_Start]:
    logged: dict[tuple[int, int], list[int]] = {}
    for stretch, own in zip(
        stretches, np.split(steps, [s.start for s in stretches[1:]]), strict=True
    ):
        stepped = np.unique(own[own != NO_STEP]).tolist()
        logged.setdefault((stretch.attempt, stretch.process), []).extend(stepped)
    for key, own in sorted(logged.items()):
        yield _Start(*key, min(own, default=math.inf), max(own, default=-math.inf))


def _running(before: dict[int, float], started: dict[int, float]) -> dict[int, float]:
    """The ranks at work once these have `started`, each with its last step."""
    if max(started) >= len(started):  # A whole job's ranks have no gap, so this is part of one.
        return before | started
    stopped = max((last for rank, last in before.items() if rank in started), default=math.inf)
    halfway = (stopped + max(started.values())) / 2
    # A rank that ended nearer to the new end than to the old one went on beside them.
    return {rank: last for rank, last in before.items() if last > halfway > stopped} | started
