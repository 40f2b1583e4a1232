"""Faults in plain words, as the report and the analyses return them."""

import dataclasses
import html
import os
import textwrap
from collections.abc import Sequence
from typing import NamedTuple, overload

from fp8debug.files import stored
from fp8debug.messages import printable

_NO_FORMULAS = "tex2jax_ignore mathjax_ignore"  # or MathJax would read a name with a $ as one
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


class Place(NamedTuple):
    layer: str
    tensor: str
    since: str
    figure: str


@dataclasses.dataclass(frozen=True, repr=False)
class Finding:
    """One fault, at the place that shows it first or worst. `others` show it too.

    A run's finding is about a `tensor` of a `layer`, `since` some step. A call's finding has a
    `source`, an `argument` and a `layer`, each of which is None where there is none.
    """

    kind: str  # such as nonfinite, overflow, underflow, rounding or lost_update
    layer: str | None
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
    source: str | None = None  # `file.py:12`
    argument: str | None = None  # a path, such as `args[0]['w']`
    size: float | None = None  # of a call's fault, as a fraction; `stat` says of what
    size_without: float | None = None  # the same in a run without the rounding that it blames
    is_bound: bool = False  # whether `size` is only the most that it could be

    def __repr__(self) -> str:
        return "\n".join(map(_wrapped, self._paragraphs()))

    def _paragraphs(self) -> list[str]:
        what_if = " (what-if)" if self.is_what_if else ""
        tensor = " ".join(filter(None, [self.layer, self.tensor]))
        if self.layer and (self.source or self.argument):  # Beside those, a bare name is obscure.
            tensor = f"layer {tensor}"
        since = self.since and f"from {self.since}"
        place = ", ".join(filter(None, [self.source, self.argument, tensor, since]))
        lines = [": ".join(filter(None, [self.title + what_if, place])), self.detail]
        if self.others:
            named = ", ".join(f"{p.layer} {p.tensor}".strip() for p in self.others[:3])
            more = f" and {len(self.others) - 3:,} more" if len(self.others) > 3 else ""
            lines.append(f"Also in {named}{more}.")
        return [*lines, f"Try: {self.remedy}"]

    def _repr_html_(self) -> str:
        return _card(self._paragraphs())


def _card(paragraphs: Sequence[str]) -> str:
    headline, *rest = paragraphs
    lines = _line(headline, "font-weight:600") + "".join(map(_line, rest))
    style = "border-left:3px solid #c0392b;padding:.1em .8em;margin:1em 0"
    return f'<div class="{_NO_FORMULAS}" style="{style}">{lines}</div>'


def _line(text: str, style: str = "") -> str:
    style = f"margin:.3em 0;overflow-wrap:anywhere;{style}"
    return f'<div style="{style}">{html.escape(printable(text))}</div>'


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

    def _repr_html_(self) -> str:
        cards = []
        for i, finding in enumerate(self, 1):
            headline, *rest = finding._paragraphs()
            cards.append(_card([f"{i}. {headline}", *rest]))
        notes = (_line(f"Note: {note}", "opacity:.75") for note in self.notes)
        body = "".join([*(cards or [_line("No findings.")]), *notes])
        return f'<div class="{_NO_FORMULAS}">{body}</div>'

    def write(self, path: str | os.PathLike[str]) -> None:
        """Writes the findings and the notes as one HTML page that needs nothing else.

        Args:
            path: The file to write, such as `findings.html`. An existing one is replaced.
        """
        if os.path.isdir(path):
            raise ValueError(f"{path} is a folder. Name a file such as findings.html.")
        stored.write(path, _PAGE.format(self._repr_html_()).encode())
