"""Finds the few roundings that cost a program its accuracy, in a few runs each.

Independent errors add in squares. So the suspects are halved, one half is run, and the search goes
on wherever enough error is left. Each culprit is then confirmed by a run without it.
"""

import dataclasses
import heapq
import itertools
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from fp8debug.debug.rounding import limits
from fp8debug.debug.rounding.reruns import work
from fp8debug.debug.rounding.suspects import Lineage, Suspect, Switch, likely
from fp8debug.debug.rounding.trials import Span, Trials

_BFLOAT16_EPS = 2.0**-7

Lack = Literal["digits", "large values", "small values"]  # what the format is short of
_FLOAT16_ENDS: dict[Lack, Span] = {"large values": (0, 65504), "small values": (2**-14, np.inf)}


@dataclasses.dataclass(frozen=True)
class Culprit:
    suspect: Suspect
    target: int  # the index of what it harms most, among the trials' `names`
    error: float  # with it and the other roundings, but for `rivals` that cost as much or more
    error_without: float
    limit: float  # that `error` passes
    rivals: int
    heirs: tuple[Suspect, ...]  # narrow only because it is, and so removed with it
    layer: str | None  # None where several layers share the error
    lack: Lack
    partners: tuple[Suspect, ...] = ()  # if no one line is to blame: the others that are


class Search:
    """Among suspects of one sort. It looks no further once `trials` has made `runs` runs."""

    def __init__(self, trials: Trials, among: Sequence[Suspect], runs: int) -> None:
        self.trials, self.runs, self.layer_of = trials, runs, trials.call.layer
        self.likely, self.lineage = likely(trials.call.graph), Lineage(trials.call.graph)
        self.suspects = sorted(among, key=lambda suspect: -self._weight(suspect))
        self.limits = trials.limits * (1 if trials.metric else limits.LENIENCE[among[0].sort])
        self.everything = _switches(among)
        self.is_cut_short = False

    @property
    def excess(self) -> float:
        """The worst error of all the suspects together, as a multiple of its limit."""
        return float((self.trials.errors(self.everything) / self.limits).max())

    def culprits(self) -> list[Culprit]:
        cures: dict[Suspect, frozenset[Switch]] = {}  # each with its heirs' switches
        while suspect := self._next(frozenset().union(*cures.values())):
            suspect = self._first_narrowing(suspect, cures)
            cure = self._with_heirs(suspect)
            cures = {other: its for other, its in cures.items() if not its <= cure}
            cures[suspect] = cure
        return [culprit for suspect in cures if (culprit := self._confirm(suspect, cures))]

    def few(self, off: frozenset[Switch], allowed: np.ndarray) -> Culprit | None:
        """Where errors magnify each other, none stands out. These are the few that must go."""
        total, found, cured = self.trials.errors(self.everything - off), list[Suspect](), off
        target = int((total / allowed).argmax())
        left = lambda: self._error(self.everything - cured, target)
        while len(found) < limits.FEW and left() > self.limits[target]:
            if not (suspect := self._next(cured, dominant=0)):
                break
            found.append(suspect)
            cured |= self._with_heirs(suspect)
        if not found or not left() < limits.DOMINANT * total[target]:
            return None
        first, *partners = found
        figures = target, float(total[target]), left(), float(allowed[target]), 0
        layer, lack = self._layer(first.switches, self._target(first)), self._lack(first, target)
        return Culprit(first, *figures, (), layer, lack, tuple(partners))

    def _error(self, on: Iterable[Switch], target: int) -> float:
        return float(self.trials.errors(on)[target])

    def _target(self, suspect: Suspect) -> int:
        """What it harms most."""
        return int((self.trials.errors(suspect.switches) / self.limits).argmax())

    def _weight(self, suspect: Suspect) -> int:
        return limits.LIKELY if self.likely.intersection(suspect.paths) else 1

    def _next(self, off: frozenset[Switch], dominant: float = limits.DOMINANT) -> Suspect | None:
        """The worst suspect, with those that were found switched `off`."""
        total = self.trials.errors(self.everything - off)
        bars, order = (
            np.maximum(self.limits, dominant * total if dominant else 0),
            itertools.count(),
        )
        pending: list[tuple[float, int, Sequence[Suspect], np.ndarray]] = []

        def consider(part: Sequence[Suspect], errors: np.ndarray) -> None:
            if _switches(part) - off and (over := errors >= bars).any():
                worst = (errors / self.limits)[over].max()
                heapq.heappush(pending, (-worst, next(order), part, errors))

        consider(self.suspects, total)
        while pending:
            *_, part, errors = heapq.heappop(pending)
            first, second = self._halves(part)
            on = _switches(first) - off
            if on not in self.trials.known and len(self.trials.known) >= self.runs:
                self.is_cut_short = True
                return None
            measured = self.trials.errors(on)
            if not second and (measured >= bars).any():
                return first[0]
            consider(first, measured)
            with np.errstate(invalid="ignore"):
                consider(second, np.sqrt(np.fmax(errors**2 - measured**2, 0)))
        return None

    def _halves(self, part: Sequence[Suspect]) -> tuple[Sequence[Suspect], Sequence[Suspect]]:
        weights = np.cumsum([self._weight(suspect) for suspect in part])
        middle = max(1, int(np.searchsorted(weights, weights[-1] / 2, "right")))
        return part[:middle], part[middle:]

    def _first_narrowing(self, suspect: Suspect, found: Iterable[Suspect]) -> Suspect:
        """The matmul or cast that made the suspect narrow, if that does like harm by itself."""
        if suspect.sort != "result":
            return suspect
        target = self._target(suspect)
        least = limits.INHERITED * self._error(suspect.switches, target)
        before = self.lineage.forebears(suspect.paths) - set(suspect.paths)
        earlier = [s for s in self.suspects if before.intersection(s.paths) and s not in found]
        for other in sorted(earlier, key=lambda s: s.paths[-1], reverse=True)[:2]:
            is_heir = self._with_heirs(other).issuperset(suspect.switches)
            if is_heir and self._error(other.switches, target) >= least:
                return other
        return suspect

    def _with_heirs(self, suspect: Suspect) -> frozenset[Switch]:
        if suspect.sort != "result":
            return frozenset(suspect.switches)
        return self.everything.intersection(map(Switch, self.lineage.heirs(suspect.paths)))

    def _confirm(self, suspect: Suspect, cures: dict[Suspect, frozenset[Switch]]) -> Culprit | None:
        target = self._target(suspect)
        alone = {other: self._error(other.switches, target) for other in cures}
        rivals = [s for s in cures if s != suspect and alone[s] > limits.RIVAL * alone[suspect]]
        on = self.everything.difference(*(cures[rival] for rival in rivals)) | {*suspect.switches}
        error, without = self._error(on, target), self._error(on - cures[suspect], target)
        if error < self.limits[target] or not without < limits.CURED * error:
            return None
        if suspect.sort == "stored":
            error = max(error, float(self.trials.errors_leaning(suspect.switches)[target]))
        heirs = (s for s in self.suspects if s != suspect and cures[suspect].issuperset(s.switches))
        figures = target, error, without, float(self.limits[target]), len(rivals)
        layer, lack = self._layer(suspect.switches, target), self._lack(suspect, target)
        return Culprit(suspect, *figures, tuple(heirs), layer, lack)

    def _lack(self, suspect: Suspect, target: int) -> Lack:
        """Whether the harm goes with the values beyond one end of float16's range."""
        if (suspect.sort, suspect.dtype) != ("result", np.float16):
            return "digits"
        whole = self._error(suspect.switches, target)
        for lack, sizes in _FLOAT16_ENDS.items():
            if self.trials.errors_within(suspect.switches, sizes)[target] < whole / 2:
                return lack
        return "digits"

    def _layer(self, switches: Sequence[Switch], target: int) -> str | None:
        """The one layer that has nearly all of the error."""
        whole = self._error(switches, target)
        within = lambda layers: (s for s in switches if self.layer_of(s.path) in layers)
        layers = list(dict.fromkeys(self.layer_of(switch.path) for switch in switches))
        while len(layers) > 1:
            if len(self.trials.known) >= self.runs:
                return None
            first, second = layers[: len(layers) // 2], layers[len(layers) // 2 :]
            error = self._error(within(first), target)
            if limits.SHARED[0] * whole < error < limits.SHARED[1] * whole:
                return None
            layers = first if error > whole / 2 else second
        return layers[0] if self._error(within(layers), target) >= limits.CURED * whole else None


def affordable_runs(trials: Trials) -> int:
    runs = limits.WORK // max(work(trials.call.graph), 1)
    return min(max(runs, limits.FEWEST_RUNS), limits.MOST_RUNS)


class Together(NamedTuple):
    """What all roundings do together, for each of the trials' `names`."""

    errors: np.ndarray
    doubts: np.ndarray  # how far those that were done before the call may move the reference
    limits: np.ndarray  # lower where one line is to blame


def together(trials: Trials, culprits: Sequence[Culprit]) -> Together:
    stored = [s for s in trials.suspects if s.sort == "stored" and not s.arguments]
    stored += [culprit.suspect for culprit in culprits if culprit.suspect.sort == "stored"]
    allowed = allowed_together(trials)
    for culprit in culprits:
        allowed[culprit.target] = min(allowed[culprit.target], culprit.limit)
    return Together(trials.errors(trials.as_written), trials.errors(_switches(stored)), allowed)


def allowed_together(trials: Trials) -> np.ndarray:
    """All roundings may take half the digits, or as much as one line may if that is more."""
    if trials.metric:
        return trials.limits.copy()
    lenience = np.where(trials.eps > _BFLOAT16_EPS, limits.LENIENCE["byte"], 1)
    return np.maximum(np.sqrt(trials.eps), lenience * trials.limits)


def _switches(among: Iterable[Suspect]) -> frozenset[Switch]:
    return frozenset(switch for suspect in among for switch in suspect.switches)
