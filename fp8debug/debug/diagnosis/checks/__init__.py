"""The checks of `diagnose`. To add one, put a file in this folder: nothing else names them.

Its `check(call)` studies the program, and returns a `Check`: the gauges that it wants read, and a
judge of the readings. The gauges of all checks are read in one compiled run. This is a whole file:

    '''An exponential in float16 that comes near to overflowing.'''

    from collections.abc import Iterator

    from fp8debug.debug.diagnosis.checks import Check, Diagnosis, Explained, Verdict
    from fp8debug.debug.diagnosis.readings import Gauge, Readings
    from fp8debug.findings import Finding
    from fp8debug.program.call import Call


    def check(call: Call) -> Check:
        nodes = call.graph.nodes
        paths = call.graph.where(lambda node: node.name == "exp" and node.aval.dtype == "float16")
        gauges = [Gauge(path, lambda inputs, outputs: outputs[0].max()) for path in sorted(paths)]

        def judge(readings: Readings, earlier: Diagnosis) -> Iterator[Verdict]:
            for gauge in gauges:
                share = float(max(readings[gauge], default=0)) / 65504
                if earlier.is_finite and share > 0.25:
                    yield Finding(
                        kind="near_overflow",
                        title="An exponential nearly overflows float16",
                        detail=f"It reaches {share:.0%} of the largest value.",
                        remedy="Subtract the maximum first.",
                        source=nodes[gauge.path].source,
                        layer=call.layer(gauge.path),
                        stat="share of the range",
                        size=share,
                    )
                    yield Explained({gauge.path})

        return Check(judge, gauges)

- `node.name` is that of JAX's primitive, such as "logistic" for a sigmoid.
- A gauge's function is traced, and may return a small array. `readings[gauge]` has one for each
  time that the operation ran, in each shard. A layer is a whole scanned stack.
- `kind` is any short name. `size` is a fraction, and findings are listed from the largest.
- Yield `Explained` only if the finding accounts for what those operations round: the search for
  roundings then leaves them out.
- To offer cures, yield a `Curable` or a `Metered` of `proposals.py` in place of the finding.
- A check of the arguments needs no gauge: `call.inputs` are concrete, `call.arguments` are their
  names, and `call.parameters.by_input` has the indices of the weights.
"""

import dataclasses
import importlib
import linecache
import pkgutil
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, Self

from fp8debug.debug.calls import check_checkable
from fp8debug.debug.diagnosis.call import DiagnosedCall
from fp8debug.debug.diagnosis.proposals import Curable, Metered, Proposal
from fp8debug.debug.diagnosis.readings import AnyGauge, Readings
from fp8debug.debug.rounding.search import Culprit
from fp8debug.findings import Finding, Occurrence
from fp8debug.program.ir.containers import Path

_NOT_FINITE = ("misread_format", "nonfinite", "hidden_nonfinite")
# Causes come before their effects. The other kinds follow, the largest first.
_FIRST = (*_NOT_FINITE, "dropped_scale", "wraparound", "scale_mismatch")


class Explained(NamedTuple):
    """Operations that have their finding, so that later checks leave them out."""

    paths: Collection[Path]


Verdict = Finding | str | Explained | Culprit | Proposal  # A string is a note.


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """The verdicts of the checks so far."""

    findings: tuple[Finding, ...] = ()  # worst first
    notes: tuple[str, ...] = ()
    explained: frozenset[Path] = frozenset()
    culprits: tuple[Culprit, ...] = ()  # the roundings behind findings
    proposals: tuple[Proposal, ...] = ()

    @property
    def is_finite(self) -> bool:
        """After a NaN or an Inf, most readings mean nothing."""
        return not any(finding.kind in _NOT_FINITE for finding in self.findings)

    def plus(self, verdict: Verdict) -> Self:
        match verdict:
            case Finding():
                findings = sorted([*self.findings, _with_code(verdict)], key=_rank)
                return dataclasses.replace(self, findings=tuple(findings))
            case Curable() | Metered():
                proposal = dataclasses.replace(verdict, finding=_with_code(verdict.finding))
                found = self.plus(verdict.finding)
                return dataclasses.replace(found, proposals=(*self.proposals, proposal))
            case str():
                return dataclasses.replace(self, notes=(*self.notes, verdict))
            case Explained(paths):
                return dataclasses.replace(self, explained=self.explained.union(paths))
            case Culprit():
                return dataclasses.replace(self, culprits=(*self.culprits, verdict))


class Check(NamedTuple):
    """What one file of this folder does with one call.

    Attributes:
        judge: Gives verdicts, from the readings and from what the earlier checks have found.
        gauges: What it wants read.
        order: A lower one comes earlier. By default it comes after the checks of NaNs, weights,
            updates and casts, and before the search for roundings.
        prepare: Changes the readings for all checks, as by a run on other values.
    """

    judge: Callable[[Readings, Diagnosis], Iterable[Verdict]]
    gauges: Sequence[AnyGauge] = ()
    order: int = 50
    prepare: Callable[[Readings], Readings] = lambda readings: readings


def run_checks(
    call: DiagnosedCall, runs: int | None = None, on_run: Callable[[], None] = lambda: None
) -> tuple[Diagnosis, Readings]:
    check_checkable(call, call.watched)
    files = pkgutil.iter_modules(__path__, f"{__name__}.")
    checks: list[Check] = [importlib.import_module(file.name).check(call) for file in files]
    assert checks, "With none, every call would get an all-clear."
    checks.sort(key=lambda check: check.order)
    readings = Readings.of(call, [g for check in checks for g in check.gauges], runs, on_run)
    for check in checks:
        readings = check.prepare(readings)
    diagnosis = Diagnosis(notes=readings.notes)
    for check in checks:
        for verdict in check.judge(readings, diagnosis):
            diagnosis = diagnosis.plus(verdict)
    return diagnosis, readings


def worst_of(findings: Iterable[Finding]) -> Finding:
    """The largest of one fault's findings, with the rest as its `others`."""
    worst, *rest = sorted(findings, key=lambda finding: -(finding.size or 0))
    others = (Occurrence(argument=f.argument, layer=f.layer, size=f.size) for f in rest)
    return dataclasses.replace(worst, others=tuple(others))


def _with_code(finding: Finding) -> Finding:
    """The line is read now, since the file may be edited before the finding is shown."""
    file, _, number = (finding.source or "").rpartition(":")
    code = linecache.getline(file, int(number)).strip() if file else ""
    return dataclasses.replace(finding, source=finding.source or None, code=code)


def _rank(finding: Finding) -> tuple[int, bool, float]:
    """What was measured comes before what is only estimated."""
    tier = _FIRST.index(finding.kind) if finding.kind in _FIRST else len(_FIRST)
    return tier, finding.is_estimate, -(finding.size or 0)
