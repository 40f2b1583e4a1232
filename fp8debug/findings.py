"""Faults in plain words, as the report and the analyses return them."""

import dataclasses
import math
import os
import textwrap
from collections.abc import Hashable

from rich import filesize

from fp8debug.display import Card, Listing, Table, html_block, html_line, wrapped
from fp8debug.messages import percent, plural
from fp8debug.pages.pictures import Bar, Bars, Picture
from fp8debug.pages.writer import write_page


@dataclasses.dataclass(frozen=True, kw_only=True)
class Place:
    """Where a fault shows: in a run, a call or a checkpoint. What does not apply stays empty."""

    layer: str | None = None
    tensor: str = ""
    source: str | None = None
    reference_source: str | None = None
    iteration: int | None = None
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
    is_estimate: bool = False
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
        before: The error of the function as it is.
        after: The same with this cure and those of the other findings.
        is_fraction: Whether those are fractions, as all are but the values of your own metric.
        bytes: How many more one call writes, if the compiler fuses nothing.
        flops: How many of one call's FLOPs are added, or move to a wider dtype.
    """

    change: str
    needs_edit: bool = False
    measure: str
    before: float
    after: float
    is_fraction: bool = True
    bytes: int
    flops: int
    edits: tuple[Hashable, ...] = dataclasses.field(default=(), repr=False)  # for `fd.fix`

    def __str__(self) -> str:
        amount = percent if self.is_fraction else "{:.3g}".format
        before = amount(self.before) if math.isfinite(self.before) else "NaN or Inf"
        return (
            f"{'Cure, for you to make' if self.needs_edit else 'Cure, by fd.fix'}: {self.change} "
            f"That takes {self.measure} from {before} to {amount(self.after)}, for "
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
        iteration: For `fd.compare`, the first wrong one of the innermost JAX loop, from 0.
        cure: For a call, the cheapest change that was run and worked. None if none did.
        argument: The path of an argument, such as `args[0]['w']`.
        size: For a call, the size of the fault as a fraction; `stat` says of what. For a run, the
            worst value of `stat` during the fault, in its own unit, and None for NaN, Inf or zeros.
        size_without: The same in a run without the rounding that is blamed.
        is_bound: Whether `size` is only the most that it could be.
        is_estimate: Whether `size` is simulated, since the rounding was done before the call.
    """

    kind: str
    title: str
    remedy: str
    others: tuple[Occurrence, ...] = ()
    code: str = ""
    cure: Cure | None = dataclasses.field(default=None, compare=False)

    def __repr__(self) -> str:
        return "\n".join(map(wrapped, self._paragraphs()))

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

    def _card(self, number: str = "") -> Card:
        headline, *rest = self._paragraphs()
        size = lambda p: "" if p.size is None else p.size if self.since else percent(p.size)
        rows = [(p.where or "another place", p.detail, size(p)) for p in self.others]
        places = [(self.where, "", size(self)), *rows]
        table = Table(("place", "", self.stat), places, text_columns=2) if rows else None
        return Card((number + headline, *rest), table, is_mild=self.is_what_if)

    def _repr_html_(self) -> str:
        return self._card().html()


@dataclasses.dataclass(frozen=True, repr=False)
class Findings(Listing[Finding]):
    """What `diagnose` and `write_report` return: a sequence of findings, worst first.

    It is false when it is empty. Print it to read it.

    Attributes:
        found: The findings, as a tuple.
        notes: What could not be checked, or was excused. "No findings" does not hold for these.
        verdict: The answer in a sentence, where there is one. It is printed first.
        picture: What `write` draws. Without one it draws the sizes of a call's findings.
    """

    found: tuple[Finding, ...]
    notes: tuple[str, ...]
    verdict: str = ""
    picture: Picture | None = dataclasses.field(default=None, compare=False)

    def __repr__(self) -> str:
        listed = [
            f"{i}. {textwrap.indent(str(finding), '   ').lstrip()}"
            for i, finding in enumerate(self, 1)
        ]
        notes = "\n".join(wrapped(f"Note: {note}") for note in self.notes)
        return "\n\n".join(filter(None, [wrapped(self._answer), *listed, notes]))

    @property
    def _answer(self) -> str:
        return self.verdict or ("" if self else "No findings.")

    def _cards(self) -> list[Card]:
        return [finding._card(f"{i}. ") for i, finding in enumerate(self, 1)]

    def _repr_html_(self) -> str:
        notes = (html_line(f"Note: {note}", "margin:.3em 0;opacity:.75") for note in self.notes)
        answer = [html_line(self._answer, "margin:.3em 0")] if self._answer else []
        return html_block([*answer, *(card.html() for card in self._cards()), *notes])

    def write(self, path: str | os.PathLike[str], title: str = "findings") -> None:
        """Writes one HTML page that needs nothing else, with a picture and every place.

        Args:
            path: The file to write, such as `findings.html`. An existing one is replaced.
            title: The page's heading.
        """
        verdict = self._answer or f"{len(self)} {plural('finding', len(self))}, worst first."
        parts = [*self._cards(), *(f"Note: {note}" for note in self.notes)]
        is_sound = False if self else None if self.notes else True
        write_page(path, title, verdict, parts, self.picture or self._sizes(), is_sound=is_sound)

    def _sizes(self) -> Bars | None:
        """A run's sizes are left out: each has a unit of its own."""
        bars = tuple(
            Bar(
                f"{i}. {f.where or f.title}",
                (f.size, f.size_without),
                note=f"{f.title}: {f.stat}{', at most' if f.is_bound else ''}",
            )
            for i, f in enumerate(self, 1)
            if f.size is not None and not f.since
        )
        has_pairs = any(bar.values[1] is not None for bar in bars)
        series = ("as it is", "without that rounding") if has_pairs else ()
        picture = Bars("How large each fault is", bars, series, is_log=has_pairs, is_percent=True)
        return picture if bars else None
