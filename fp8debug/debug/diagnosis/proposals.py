"""How a check offers cures with a finding. None is shown before it has been run."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fp8debug.debug.cures.edits import Edit
from fp8debug.debug.cures.ladders import Candidate
from fp8debug.debug.diagnosis.call import DiagnosedCall
from fp8debug.debug.diagnosis.readings import AnyGauge, Readings
from fp8debug.findings import Finding


@dataclasses.dataclass(frozen=True, eq=False)
class Curable:
    """A finding whose cures are judged by the outputs.

    Attributes:
        candidates: From the cheapest. What the dearest leaves is taken to be unavoidable.
        ideal: What makes the program right on paper, if float32 alone does not.
        target: The output to judge by, among the trials' targets. By default the worst.
        allowed: An error that is good enough. By default half of that output's limit.
    """

    finding: Finding
    candidates: Sequence[Candidate]
    ideal: tuple[Edit, ...] = ()
    target: int | None = None
    allowed: float | None = None


class Meter(NamedTuple):
    gauges: Sequence[AnyGauge]
    size: Callable[[Readings], float]


@dataclasses.dataclass(frozen=True, eq=False)
class Metered:
    """A finding that takes many calls to show in an output, and so has a measure of its own.

    Attributes:
        measure: In words, what the finding's `size` is.
        meter: Takes that measure of a changed call.
        states: The arguments that must be float32, each with the output that is its next value.
        candidate: A rewrite, where that is enough.
    """

    finding: Finding
    measure: str
    meter: Callable[[DiagnosedCall], Meter]
    states: Mapping[int, int] = dataclasses.field(default_factory=dict)
    candidate: Candidate | None = None


Proposal = Curable | Metered
