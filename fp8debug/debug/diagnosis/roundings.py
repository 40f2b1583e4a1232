"""Has a call's roundings searched, and words what is found."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from fp8debug.debug.diagnosis.advice import advice
from fp8debug.debug.diagnosis.casts import NarrowCast, without_loud_rows
from fp8debug.debug.diagnosis.state import Carry
from fp8debug.debug.diagnosis.targets import find_targets
from fp8debug.debug.diagnosis.words import at, finding, percent
from fp8debug.debug.rounding.choices import Choices
from fp8debug.debug.rounding.reruns import imitated
from fp8debug.debug.rounding.search import LENIENCE, Culprit, Search
from fp8debug.debug.rounding.suspects import Suspect, Switch, find_suspects
from fp8debug.debug.rounding.trials import Trials
from fp8debug.findings import Finding
from fp8debug.messages import plural
from fp8debug.program.call import Call
from fp8debug.program.ir.containers import Path

_SMALL = 1 << 16  # Larger state was trained in the dtype that it has, and had no finer original.
_UNCHANGED = 1e-4
_BFLOAT16_EPS = 2.0**-7


class Together(NamedTuple):
    """What all roundings do together, for each of the trials' `names`."""

    errors: np.ndarray
    doubts: np.ndarray  # how far those that were done before the call may move the reference
    limits: np.ndarray  # lower where one line is to blame


class Roundings:
    """The roundings of a call, but for those of the `settled` operations."""

    def __init__(
        self,
        call: Call,
        states: Sequence[Carry],
        watched: Collection[int],
        settled: Collection[Path],
        maybe_padded: Sequence[NarrowCast],
        on_run: Callable[[], None],
    ) -> None:
        self.call, graph = call, call.graph
        self.targets = find_targets(call, states, watched)
        relevant = graph.upstream(s for t in self.targets for s in graph.results[t.output])
        relevant |= graph.upstream(graph.sinks.difference(*graph.results))
        # How an optimizer stores its state is a matter of lost updates.
        stores = {path for state in states for path in state.chain} & call.graph.optimizer
        inputs = call.inputs
        large = {state.argument for state in states if inputs[state.argument].size > _SMALL}
        names = [None if i in large else name for i, name in enumerate(call.arguments)]
        self.wide = _wider_dtype(call)
        self.suspects = find_suspects(graph, relevant - stores - {*settled}, self.wide, names)
        self.every = find_suspects(graph, relevant - stores, self.wide, names)
        self.culprits: list[Culprit] = []
        self.is_cut_short = False
        self.maybe_padded = [cast for cast in maybe_padded if cast.path in relevant]
        silencers = {Switch(cast.flush.path, 0): without_loud_rows for cast in self.maybe_padded}
        switches = [*(s for suspect in self.every for s in suspect.switches), *silencers]
        choices = Choices(graph, relevant - call.graph.optimizer)
        self.trials = Trials(call, self.targets, switches, choices, self.wide, silencers, on_run)

    def padded(self) -> list[NarrowCast]:
        """The casts whose loudest rows can be zeroed with no effect on any output."""
        return [
            cast
            for cast in self.maybe_padded
            if self.trials.errors([Switch(cast.flush.path, 0)])[: len(self.targets)].max()
            < _UNCHANGED
        ]

    def search(self, runs: int, explained: Collection[Path]) -> tuple[list[Finding], list[str]]:
        """The findings and the notes. Operations that are `explained` have a finding already."""
        graph, layer = self.call.graph, self.call.layer
        left = [s for s in self.suspects if s.sort == "stored" or {*s.paths}.isdisjoint(explained)]
        sorts = dict.fromkeys(suspect.sort for suspect in left)
        searches = [
            Search(graph, self.trials, [s for s in left if s.sort == sort], runs, layer)
            for sort in sorts
        ]
        searches.sort(key=lambda search: -search.excess)
        self.culprits = [culprit for search in searches for culprit in search.culprits()]
        self.is_cut_short = any(search.is_cut_short for search in searches)
        found = list(map(self._finding, self.culprits))
        return found, [*self._notes(searches, runs, bool(found))]

    @property
    def as_written(self) -> list[Switch]:
        return [switch for s in self.every if s.sort != "stored" for switch in s.switches]

    def totals(self) -> Together:
        constants = [s for s in self.every if s.sort == "stored" and not s.arguments]
        stored = constants + [c.suspect for c in self.culprits if c.suspect.sort == "stored"]
        # Together they may take half the digits, or as much as one line may if that is more.
        lenience = np.where(self.trials.eps > _BFLOAT16_EPS, LENIENCE["byte"], 1)
        limits = np.maximum(np.sqrt(self.trials.eps), lenience * self.trials.limits)
        for culprit in self.culprits:
            limits[culprit.target] = min(limits[culprit.target], culprit.limit)
        doubts = self.trials.errors(switch for s in stored for switch in s.switches)
        return Together(self.trials.errors(self.as_written), doubts, limits)

    def unexplained(self) -> list[Finding]:
        """An error that is too large is a finding, even if no line can be named for it."""
        errors, doubts, limits = self.totals()
        is_bound = not (errors > limits).any()
        sizes = doubts if is_bound else errors
        if not (sizes > limits).any():
            return []
        worst = int((sizes / limits).argmax())
        why, remedy = "No one line is to blame.", f"Compute more of the function in {self.wide}."
        if self.is_cut_short:
            why, remedy = "The search stopped before it could name a line.", "Raise runs=."
        what = "The roundings of its constants" if is_bound else "Its roundings"
        harm = self._harm(worst, float(sizes[worst]), is_bound)
        return [
            finding(
                "rounding",
                f"{what} together cost the function its accuracy",
                f"Against {self.wide}, {harm}. {why}",
                remedy,
                stat=self._stat(worst),
                size=float(sizes[worst]),
                is_bound=is_bound,
                limit=float(limits[worst]),
            )
        ]

    def _stat(self, target: int) -> str:
        return "relative error" if target < len(self.targets) else "share of choices"

    def _harm(self, target: int, error: float, is_bound: bool) -> str:
        name, size = self.trials.names[target], "up to " * is_bound + percent(error)
        if math.isinf(error):
            return f"{name} is not finite"
        if target >= len(self.targets):
            return f"{size} of {name} change"
        return f"{name} is off by {size} in relative L2"

    def _notes(self, searches: Sequence[Search], runs: int, has_findings: bool) -> Iterator[str]:
        for search in searches:
            if search.suspects[0].sort == "result":
                yield self._total(search, is_explained=has_findings or search.is_cut_short)
        if self.is_cut_short:
            remedy = "Cure these first, or raise runs=." if has_findings else "Raise runs=."
            yield (
                f"The search for roundings stopped after {runs} {plural('run', runs)}, so there "
                f"may be more to find. {remedy}"
            )
        is_judged = any(target.role != "value" for target in self.targets)
        if self.call.graph.transposed and not is_judged:
            yield (
                "Not checked: what roundings cost the gradient, since no output shows its size. "
                "Pass the loss for that."
            )
        if loose := self.trials.choices.loose:
            node = self.call.graph.nodes[loose[0]]
            yield (
                f"Any rounding can tip a near tie of {node.name}{at(node)}, so what "
                "follows from it is checked only for large errors."
            )

    def _total(self, search: Search, is_explained: bool) -> str:
        errors = self.trials.errors(search.everything)
        worst, bits = int((errors / search.limits).argmax()), 4 * self.wide.itemsize
        total = (
            f"Against {self.wide}, the operations that round to {bits} bits together cost "
            f"{percent(errors[worst])}, in {self.trials.names[worst]}."
        )
        if is_explained or search.excess < 1:
            return total
        return f"{total} That is more than ordinary, but no one line is to blame."

    def _finding(self, culprit: Culprit) -> Finding:
        suspect, nodes = culprit.suspect, self.call.graph.nodes
        first = nodes[suspect.paths[0]]
        harm = self._harm(culprit.target, culprit.error, suspect.sort == "stored")
        detail = f"With this rounding, {harm}; without it, {percent(culprit.error_without)}."
        if culprit.rivals:
            detail += " Both figures leave out the other findings that cost as much."
        if suspect.sort == "stored":
            detail += " Its original is gone, so each element was moved by half a step."
            detail += " The line is that of its first use."
        lines = dict.fromkeys(nodes[heir.paths[0]].source for heir in culprit.heirs)
        if lines := [line for line in lines if line != first.source]:
            more = f" and {len(lines) - 1} more" if len(lines) > 1 else ""
            detail += f" That includes what it makes narrow at {lines[0]}{more}."
        title, remedy = advice(culprit, [nodes[path] for path in suspect.paths], self.wide)
        return finding(
            "rounding",
            title,
            detail,
            remedy,
            source=first.source,
            argument=next(iter(suspect.arguments), None) or self._argument(suspect),
            layer=culprit.layer,
            stat=self._stat(culprit.target),
            size=culprit.error,
            size_without=culprit.error_without,
            is_bound=suspect.sort == "stored",
            limit=float(self.trials.limits[culprit.target]),
            others=[(argument, culprit.error) for argument in suspect.arguments[1:]],
        )

    def _argument(self, suspect: Suspect) -> str | None:
        behind = {self.call.argument_behind(path) for path in suspect.paths}
        return behind.pop() if len(behind) == 1 and suspect.sort != "stored" else None


def _wider_dtype(call: Call) -> np.dtype:
    nodes = call.graph.nodes.values()
    is_narrow = any(imitated(n.eqn) or any(d.itemsize < 4 for d in n.floats) for n in nodes)
    return np.dtype(np.float32 if is_narrow or jax.default_backend() == "tpu" else np.float64)
