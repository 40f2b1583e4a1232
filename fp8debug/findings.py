"""Faults in plain words, as the report and the analyses return them."""

import dataclasses
import math
import os
import textwrap
from collections.abc import Hashable

from rich import filesize

from fp8debug.display import Listing, html_block, html_line
from fp8debug.files import stored
from fp8debug.messages import percent, printable

_LINE = "margin:.3em 0;overflow-wrap:anywhere"
_CARD = "border-left:3px solid #c0392b;padding:.1em .8em;margin:1em 0"
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>fp8debug findings</title>
<body style="font:16px/1.45 system-ui,sans-serif;max-width:56em;margin:2em auto;padding:0 1em">
<h1>Findings</h1>
{}
</body>
</html>
"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Place:
    """Where a fault shows: in a run, a call or a checkpoint. What does not apply stays empty."""

    layer: str | None = None
    tensor: str = ""
    source: str | None = None
    reference_source: str | None = None
    argument: str | None = None
    step: int | None = None
    since: str = ""

    @property
    def where(self) -> str:
        """The place in words."""
        tensor = " ".join(filter(None, [self.layer, self.tensor]))
        if self.layer and (self.source or self.argument):  # Beside those, a bare name is obscure.
            tensor = f"layer {tensor}"
        since = self.since and f"from {self.since}"
        other = self.reference_source and f"against {self.reference_source}"
        return ", ".join(filter(None, [self.source, other, self.argument, tensor, since]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measure:
    """How large a fault is."""

    stat: str = ""
    size: float | None = None
    limit: float | None = None
    size_without: float | None = None
    is_bound: bool = False
    is_what_if: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Occurrence(Measure, Place):
    """A fault as one place shows it."""

    detail: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cure:
    """A change that has been run, with what it gained and what it costs.

    Attributes:
        change: What it does, in words.
        needs_edit: Whether you must make it yourself, since `fd.fix` cannot.
        measure: What `before` and `after` are the error of.
        before: The error of the function as it is, as a fraction.
        after: The same with this cure and those of the other findings.
        bytes: How many more one call writes, if the compiler fuses nothing.
        flops: How many of one call's FLOPs are added, or move to a wider dtype.
    """

    change: str
    needs_edit: bool = False
    measure: str
    before: float
    after: float
    bytes: int
    flops: int
    edits: tuple[Hashable, ...] = dataclasses.field(default=(), repr=False)  # for `fd.fix`

    def __str__(self) -> str:
        before = percent(self.before) if math.isfinite(self.before) else "NaN or Inf"
        return (
            f"{'Cure, for you to make' if self.needs_edit else 'Cure, by fd.fix'}: {self.change} "
            f"That takes {self.measure} from {before} to {percent(self.after)}, for "
            f"{filesize.decimal(self.bytes)} more and {self.flops:,} wider FLOPs in a call."
        )


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Finding(Occurrence):
    """One fault: the place that shows it first or worst, its measure there, and its cure.

    A run's finding is about a `tensor` of a `layer`, since some `step`. A call's finding has a
    `source`, an `argument` and a `layer`, each of which is None where there is none.

    Attributes:
        kind: Such as "nonfinite", "overflow", "underflow", "rounding" or "lost_update".
        layer: The layer's name.
        tensor: Such as "activation", "weight" or "gradient".
        step: Since when. It is None for a call, and for records without a step.
        since: The same in words.
        title: What is wrong, in a line.
        detail: The figures that show it.
        remedy: What to try.
        is_what_if: Whether it is about a recipe that was measured and is not in use.
        stat: What was measured.
        limit: The threshold that `stat` passed, if there is one.
        others: The further places that show the same fault, each with its own measure.
        source: The line of your code, as `file.py:12`.
        code: The text of that line.
        reference_source: For `fd.compare`, the matching line of the reference.
        cure: For a call, the cheapest change that was run and worked. None if none did.
        argument: The path of an argument, such as `args[0]['w']`.
        size: For a call, the size of the fault as a fraction; `stat` says of what. For a run, the
            worst value of `stat` during the fault, in its own unit, and None for NaN, Inf or zeros.
        size_without: The same in a run without the rounding that is blamed.
        is_bound: Whether `size` is only the most that it could be.
    """

    kind: str
    title: str
    remedy: str
    others: tuple[Occurrence, ...] = ()
    code: str = ""
    cure: Cure | None = None

    def __repr__(self) -> str:
        return "\n".join(map(_wrapped, self._paragraphs()))

    def _paragraphs(self) -> list[str]:
        what_if = " (what-if)" if self.is_what_if else ""
        lines = [": ".join(filter(None, [self.title + what_if, self.where]))]
        lines += [f"> {self.code}", self.detail] if self.code else [self.detail]
        if self.others:
            names = (p.argument or f"{p.layer or ''} {p.tensor}".strip() for p in self.others[:3])
            named = ", ".join(name or "another place" for name in names)
            more = f" and {len(self.others) - 3:,} more" if len(self.others) > 3 else ""
            lines.append(f"Also in {named}{more}.")
        if self.cure:
            lines.append(str(self.cure))
        if not (self.cure and self.cure.needs_edit):
            lines.append(f"{'Or by hand' if self.cure else 'Try'}: {self.remedy}")
        return lines

    def _repr_html_(self, number: str = "") -> str:
        headline, *rest = self._paragraphs()
        first = html_line(number + headline, f"{_LINE};font-weight:600")
        return html_block([first, *(html_line(text, _LINE) for text in rest)], _CARD)


def _wrapped(text: str) -> str:
    return textwrap.fill(printable(text), 96, break_long_words=False, break_on_hyphens=False)


@dataclasses.dataclass(frozen=True, repr=False)
class Findings(Listing[Finding]):
    """What `diagnose` and `write_report` return: a sequence of findings, worst first.

    It is false when it is empty. Print it to read it.

    Attributes:
        found: The findings, as a tuple.
        notes: What could not be checked, or was excused. "No findings" does not hold for these.
        verdict: The answer in a sentence, where there is one. It is printed first.
    """

    found: tuple[Finding, ...]
    notes: tuple[str, ...]
    verdict: str = ""

    def __repr__(self) -> str:
        listed = [
            f"{i}. {textwrap.indent(str(finding), '   ').lstrip()}"
            for i, finding in enumerate(self, 1)
        ]
        notes = "\n".join(_wrapped(f"Note: {note}") for note in self.notes)
        return "\n\n".join(filter(None, [_wrapped(self._answer), *listed, notes]))

    @property
    def _answer(self) -> str:
        return self.verdict or ("" if self else "No findings.")

    def _repr_html_(self) -> str:
        cards = [finding._repr_html_(f"{i}. ") for i, finding in enumerate(self, 1)]
        notes = (html_line(f"Note: {note}", f"{_LINE};opacity:.75") for note in self.notes)
        answer = [html_line(self._answer, _LINE)] if self._answer else []
        return html_block([*answer, *cards, *notes])

    def write(self, path: str | os.PathLike[str]) -> None:
        """Writes the findings and the notes as one HTML page that needs nothing else.

        Args:
            path: The file to write, such as `findings.html`. An existing one is replaced.
        """
        stored.write(stored.locate_page(path), _PAGE.format(self._repr_html_()).encode())
