"""Faults in plain words, as the report and the analyses return them."""

import dataclasses
import textwrap
from collections.abc import Sequence
from typing import NamedTuple, overload

from fp8debug.messages import printable


class Place(NamedTuple):
    layer: str
    tensor: str
    since: str
    figure: str


@dataclasses.dataclass(frozen=True, repr=False)
class Finding:
    """One fault, at the tensor that shows it first or worst. `others` show it too."""

    kind: str  # nonfinite, stale_scale, overflow, outlier, underflow, vanished, growth or noise
    layer: str
    tensor: str
    step: int | None  # since when; None in records without a step
    since: str
    title: str
    detail: str
    remedy: str
    is_what_if: bool  # about a recipe that the run does not use
    stat: str
    limit: float | None
    others: tuple[Place, ...]

    def __repr__(self) -> str:
        what_if = " (what-if)" if self.is_what_if else ""
        lines = [
            f"{self.title}{what_if}: {self.layer} {self.tensor}, from {self.since}",
            self.detail,
        ]
        if self.others:
            named = ", ".join(f"{place.layer} {place.tensor}" for place in self.others[:3])
            more = f" and {len(self.others) - 3:,} more" if len(self.others) > 3 else ""
            lines.append(f"Also in {named}{more}.")
        return "\n".join(map(_wrapped, [*lines, f"Try: {self.remedy}"]))


def _wrapped(text: str) -> str:
    return textwrap.fill(printable(text), 96, break_long_words=False, break_on_hyphens=False)


@dataclasses.dataclass(frozen=True, repr=False)
class Findings(Sequence[Finding]):
    """The findings, worst first. `notes` say what could not be checked, or was excused."""

    found: tuple[Finding, ...]
    notes: tuple[str, ...]

    @overload
    def __getitem__(self, index: int) -> Finding: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Finding]: ...
    def __getitem__(self, index: int | slice) -> Finding | Sequence[Finding]:
        return self.found[index]

    def __len__(self) -> int:
        return len(self.found)

    def __repr__(self) -> str:
        listed = [
            f"{i}. {textwrap.indent(str(finding), '   ').lstrip()}"
            for i, finding in enumerate(self, 1)
        ]
        notes = "\n".join(_wrapped(f"Note: {note}") for note in self.notes)
        return "\n\n".join([*(listed or ["No findings."]), *([notes] if notes else [])])
