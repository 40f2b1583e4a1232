"""The findings for two programs whose mathematics differs.

All that follows a fault is wrong. So to look past one, the candidate runs again, and is given the
reference's tensors at the fault and before each matmul with a weight.
"""

import collections
import dataclasses
import functools
import itertools
import linecache
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import numpy as np

from fp8debug.debug.compare import limits
from fp8debug.debug.compare.blame import Inquiry, Parting
from fp8debug.debug.compare.matching import Alignment, activation_of, align
from fp8debug.debug.compare.pair import Contest
from fp8debug.debug.compare.plot import dot_of, line_of
from fp8debug.debug.compare.relations import Closeup, twin_in
from fp8debug.debug.compare.tape import STORED, Maker, Tape, Value
from fp8debug.findings import Finding, Occurrence
from fp8debug.pages.pictures import Lines

Ends = list[tuple[Value | None, Value | None]]
ByLine = dict[Hashable, list[Parting]]
Forces = dict[int, Callable[[Value, np.ndarray], np.ndarray | None]]


class Differences:
    def __init__(self, contest: Contest) -> None:
        self.contest = contest
        self.noise = max(10 * float(np.median(contest.noise)), 1e-7)  # of a tensor's elements
        self.blame = Inquiry(
            *align(contest.marks(0), contest.marks(1), self._ends(contest.tapes[1]))
        )
        self.partings = self.blame.partings(self._ends(contest.tapes[1]))

    def _ends(self, tape: Tape) -> Ends:
        pairs = (self.contest.pairs[i] for i in self.contest.wrong)
        return [(self.contest.tapes[0].ends[p.reference], tape.ends[p.candidate]) for p in pairs]

    def findings(self) -> list[Finding]:
        if not self.partings:  # An output is a constant.
            name = self.contest.pairs[self.contest.wrong[0]].name
            return [Finding(kind="differs", title=f"{name} differs", remedy="Compare the two.")]
        anchors = self._anchors()
        wanted = {y.index for options in anchors.values() for y in options}
        firsts = _by_line([self.partings[0], *filter(_is_sure, self.partings[1:])])
        found, kept = self._judged(self.blame, firsts, wanted, {})
        blame, later, forces = self._look_past(anchors, kept)
        later = _by_line(filter(_is_sure, later))
        if fresh := {line: same for line, same in later.items() if line not in firsts}:
            found |= self._judged(blame, fresh, set(), forces)[0]
        merged = dict[Hashable, Finding]()
        for line, finding in found.items():
            key = finding.source, finding.argument
            again = [*firsts.get(line, ()), *later.get(line, ())]
            layers = dict.fromkeys(
                (p.array or p.blamed).argument or p.blamed.maker.layer for p in again
            )
            others = (
                Occurrence(layer=x)
                for x in layers
                if x and x not in (finding.layer, finding.argument)
            )
            merged.setdefault(key, dataclasses.replace(finding, others=tuple(others)))
        return list(merged.values())

    def _judged(
        self, blame: Inquiry, partings: ByLine, wanted: set[int], forces: Forces
    ) -> tuple[dict[Hashable, Finding], dict[int, np.ndarray]]:
        """Each line's finding after a second look, and the reference's `wanted` tensors."""
        closeups = {line: Closeup(blame, same[0]) for line, same in partings.items()}
        theirs = Tape(wanted.union(*(c.wanted[0] for c in closeups.values())), is_on=False)
        own = Tape(set().union(*(c.wanted[1] for c in closeups.values())), forces, is_on=False)
        for side, tape in zip(self.contest.sides, (theirs, own), strict=True):
            side.run(tape)
        judge = lambda closeup: self._finding(
            blame, *closeup.judge(theirs.kept, own.kept, self.noise)
        )
        return {line: judge(closeup) for line, closeup in closeups.items()}, theirs.kept

    def _anchors(self) -> dict[Value, list[Value]]:
        """The candidate's values that may be replaced, and the reference's that each may be."""
        first, theirs = self.partings[0], collections.defaultdict[Hashable, list[Value]](list)
        anchors, room = dict[Value, list[Value]](), limits.KEPT
        if first.want and first.is_answered and first.got.is_rich and not first.got.is_stored:
            anchors[first.got] = [first.want] if first.got.kind == first.want.kind else []
        for key, y in _activations(self.blame.reference):
            if (room := room - y.size) >= 0:
                theirs[key].append(y)
        for key, x in _activations(self.blame.candidate):
            anchors[x] = anchors.get(x, []) + theirs[key][: limits.ROOTS]
        return anchors

    def _look_past(
        self, anchors: dict[Value, list[Value]], kept: dict[int, np.ndarray]
    ) -> tuple[Inquiry, list[Parting], Forces]:
        """The partings of a run with the reference's tensors, and how to make that run again."""
        wrong: Ends = []
        again: Forces = {}

        def force(options: Sequence[Value], value: Value, array: np.ndarray) -> np.ndarray | None:
            best, twin = twin_in([kept[y.index] for y in options], array)
            if twin is None or self.blame.is_same(value, options[best]):
                return None
            wrong.append((options[best], value))
            again[value.index] = lambda *_: twin
            return twin

        held = {x.index: [y for y in ys if y.index in kept] for x, ys in anchors.items()}
        if forces := {
            i: functools.partial(force, options) for i, options in held.items() if options
        }:
            self.contest.sides[1].run(tape := Tape(force=forces))
            for want in (want for want, _ in wrong if want):
                want.is_forced = True
            sides = align(self.blame.reference.own, self.contest.marks(1, tape), [])
            ends = [(y, x) for y, x in wrong + self._ends(tape) if x and not sides[1].is_whole(x)]
            return (blame := Inquiry(*sides)), blame.partings(ends), again
        return self.blame, [], again

    def _finding(self, blame: Inquiry, parting: Parting, relation: str) -> Finding:
        got, want, blamed = parting.got, parting.want, parting.blamed
        maker = _placed(blamed, blame.candidate).maker
        other = _placed(want, blame.reference).maker if want else Maker("", "")
        title, remedy = "The candidate computes something else", "Make the two lines agree."
        said = [f"The first wrong value is {got.maker.name}{list(got.shape)}."]
        if array := parting.array or (blamed if blamed.kind == STORED else None):
            title, remedy = "A weight or an input differs", "Check how it is made or converted."
            theirs = [y.argument for y in (want, *want.operands) if y.argument] if want else []
            said = [f"The reference has no array like this one of shape {list(array.shape)}."]
            said += [f"It has {name} there." for name in theirs[-1:]]
        elif want and parting.is_answered and got.kind == want.kind:
            own, others = (", ".join(f"{x:.3g}" for x in v.scalars) for v in (got, want))
            if own and others and own != others:
                said.append(f"It uses {own} where the reference's {want.maker.name} uses {others}.")
        loop = "" if maker.iteration is None else f"It starts in iteration {maker.iteration}."
        worst = max(self.contest.wrong, key=lambda i: self.contest.gaps[i])
        file, _, line = maker.source.rpartition(":")
        return Finding(
            kind="differs",
            title=title,
            detail=" ".join(filter(None, [*said, relation, parting.hint, loop])),
            remedy=remedy,
            source=maker.source or None,
            code=linecache.getline(file, int(line or 0)).strip(),
            reference_source=other.source or None,
            layer=maker.layer or other.layer,
            iteration=maker.iteration,
            argument=(array or blamed).argument or None,
            stat=f"relative error of {self.contest.pairs[worst].name}",
            size=float(self.contest.gaps[worst]),
            limit=float(self.contest.noise[worst]),
        )

    def picture(self) -> Lines:
        sides = {"candidate": self.blame.candidate, "reference": self.blame.reference}
        distance = lambda side, v: (
            0.0 if v in side.cleared else float(side.distances[side.own.of(v)[0]])
        )
        lines = [
            line_of(name, s.own.values, functools.partial(distance, s)) for name, s in sides.items()
        ]
        side, firsts = self.blame.candidate, [parting.got for parting in self.partings[:1]]
        marks = [dot_of(v, side.own.values, distance(side, v)) for v in firsts]
        return Lines(
            "How far each tensor is from the other program's nearest, in float64",
            tuple(lines),
            tuple(marks),
            "progress through the program, in percent",
            "distance between fingerprints",
            is_log_y=True,
            caption="What matches, or leads to a match, is at zero.",
        )


def _activations(side: Alignment) -> Iterator[tuple[Hashable, Value]]:
    """The suspects that meet a weight. Joined weights keep the largest number of one part."""
    for value in side.own.values:
        if (x := activation_of(value)) and x not in side.settled:
            yield from (((w.peak, x.size), x) for w in value.operands[:2] if w.is_stored)


def _placed(value: Value, side: Alignment) -> Value:
    """The value, or its first user if it has no line, as a stored array has none."""
    reached = {value}
    for user in side.own.values[value.index :]:
        if user is value or not reached.isdisjoint(user.operands):
            if user.maker.source:
                return user
            reached.add(user)
    return value


def _is_sure(parting: Parting) -> bool:
    """A later parting may be an effect of the first, unless all that goes into it is right."""
    return parting.want is not None and parting.is_plain


def _by_line(partings: Iterable[Parting]) -> ByLine:
    """A fault comes back in each layer. Stored arrays go by their names without the numbers."""
    found = collections.defaultdict[Hashable, list[Parting]](list)
    for parting in partings:
        name = parting.array and re.sub(r"\d+", "", parting.array.argument or "")
        found[parting.got.maker.source, name].append(parting)
    return dict(itertools.islice(found.items(), limits.MOST_FINDINGS))
