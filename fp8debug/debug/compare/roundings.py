"""The findings for two programs whose mathematics is the same: whose rounding parts them, where."""

import collections
import dataclasses
import functools
import operator

import numpy as np

from fp8debug.debug.compare import limits
from fp8debug.debug.compare.jax_run import JaxProgram
from fp8debug.debug.compare.outputs import error_between, named_arrays
from fp8debug.debug.compare.pair import Contest, Entrant
from fp8debug.debug.compare.plot import line_of
from fp8debug.debug.compare.tape import Tape
from fp8debug.debug.diagnosis.api import diagnose
from fp8debug.debug.rounding.limits import ERROR
from fp8debug.findings import Finding
from fp8debug.messages import percent
from fp8debug.pages.pictures import Lines
from fp8debug.program.ir.primitives import Nature
from fp8debug.program.processes import on_host


class Roundings:
    """`costs` are those of each program's operations, and then that of their constants."""

    def __init__(self, contest: Contest) -> None:
        self.contest, self.tapes = contest, [Tape(is_on=False, measures=True) for _ in range(2)]
        sides = list(zip(contest.sides, self.tapes, strict=True))
        plain = [side.run(tape, is_plain=True) for side, tape in sides]
        self.worst = int(contest.written_gaps.argmax())
        errors = [contest.own_errors(i, contest.written[i], plain[i]) for i in range(2)]
        self.costs = [float(x[self.worst]) for x in (*errors, contest.between(*plain))]

    @property
    def summary(self) -> str:
        reference, candidate, constants = (
            percent(x) if np.isfinite(x) else "a NaN or an Inf" for x in self.costs
        )
        return (
            f"The candidate's operations cost {candidate}, the reference's {reference}, and what "
            f"was rounded beforehand {constants}."
        )

    def findings(self) -> list[Finding]:
        """Those of `diagnose` for the program that rounds most, and else where its error grows."""
        cause = int(np.argmax(self.costs))
        i = cause if cause < 2 else int(_is_narrow(self.contest.sides[1]))
        side = self.contest.sides[i]
        if found := self._diagnosed(i, self.costs[cause]):
            return [_of(side, finding, self.contest.pairs[self.worst].name) for finding in found]
        finding = self._beforehand(side) if cause == 2 else self._growth(side, self.tapes[i])
        finding = dataclasses.replace(finding, size=self.costs[cause])
        return [_of(side, finding, self.contest.pairs[self.worst].name)]

    def _diagnosed(self, i: int, cost: float) -> list[Finding]:
        """By the output that is furthest off, unless rounding changes the program's choices."""
        side = self.contest.sides[i]
        if not isinstance(program := side.program, JaxProgram):
            return []
        run = functools.partial(diagnose, program.fn, params=program.weights, progress=False)
        placed = lambda findings: [f for f in findings if f.source or f.argument]
        is_tipped = any(
            v.kind is Nature.ORDER and not v.is_float and v.rounding for v in self.tapes[i].values
        )
        if is_tipped and (found := placed(run())):
            return found
        name = list(side.written)[self.contest.pairs[self.worst].place(i)]
        pick = lambda result: np.asarray(on_host(named_arrays(result)[name]))
        metric = lambda got, reference: error_between(pick(got), pick(reference))
        return placed(run(metric=metric, limit=min(ERROR["value"], max(cost / 3, limits.EXACT))))

    def _beforehand(self, side: Entrant) -> Finding:
        narrow = [x for x in side.constants.arrays.values() if x.is_narrow]
        if self.contest.gaps[self.worst] > self.costs[2] / 2:  # It is not what both now hold alike.
            narrow = [x for x in narrow if not x.is_paired]
        largest = max(narrow, key=lambda x: x.array.size, default=None)
        what = f"arrays in {largest.dtype}" if largest else "rounded constants"
        return Finding(
            kind="rounding",
            title="Most of the rounding was done beforehand",
            detail=f"The {side.role} starts from {what}.",
            remedy="Give both programs their weights, tables and literals in the same dtype.",
            argument=(largest and largest.name) or None,
        )

    def _growth(self, side: Entrant, tape: Tape) -> Finding:
        """Independent errors add in squares."""
        growth = collections.defaultdict[str, float](float)
        for value in tape.values:
            before = max((x.rounding for x in value.operands), default=0)
            if value.is_float and not value.is_move and before < value.rounding:
                growth[value.maker.source] += min(value.rounding, 1e3) ** 2 - before**2
        source, most = max(growth.items(), key=lambda item: item[1], default=("", 0))
        return Finding(
            kind="rounding",
            title="The error of rounding grows most here",
            detail=f"This line has {percent(most / (sum(growth.values()) or 1))} of its growth.",
            remedy="Compute this line, and what it takes, in a wider dtype.",
            source=source or None,
        )

    def picture(self) -> Lines:
        sides = zip(self.contest.sides, self.tapes, strict=True)
        lines = [line_of(s.role, t.values, operator.attrgetter("rounding")) for s, t in sides]
        title = "The error of each tensor against its own program in float64"
        labels = "progress through the program, in percent", "relative error"
        return Lines(title, tuple(lines[::-1]), (), *labels, is_log_y=True, is_percent=True)


def _is_narrow(side: Entrant) -> bool:
    return any(x.is_narrow for x in side.constants.arrays.values())


def _of(side: Entrant, finding: Finding, output: str) -> Finding:
    """`diagnose` also has kinds for an overflow, a flush or a lost update. All are rounding."""
    title = finding.title + (", in the reference" if side.role == "reference" else "")
    named = lambda text: text.replace("your metric", f"the relative error of {output}")
    cure = finding.cure and dataclasses.replace(finding.cure, measure=named(finding.cure.measure))
    stat = f"relative error of {output}" if finding.kind == "rounding" else finding.stat
    changes = {"title": title, "stat": stat, "detail": named(finding.detail), "cure": cure}
    return dataclasses.replace(finding, kind="rounding", **changes)
