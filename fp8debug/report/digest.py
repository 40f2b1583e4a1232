"""What the default sink says of a step: a verdict, the worst tensors, and what changed."""

import collections
import math
import textwrap
from collections.abc import Iterator, Sequence

import numpy as np

from fp8debug.display import Table
from fp8debug.messages import plural, printable
from fp8debug.numerics.record import Where
from fp8debug.numerics.statistics import Request
from fp8debug.report import coverage, limits, ranking
from fp8debug.report.checks.signs import Sign, number
from fp8debug.report.findings import judge
from fp8debug.report.timeline import Series, Timeline

_REST = (
    "For the rest, pass sink=fd.RunWriter('run') and run `fp8debug report run`.",
    "For every figure here, pass sink=fd.Printer(everything=True).",
)
_FEWEST_LETTERS = 8  # of a layer's name
_ABOUT_GROWTH = ("outlier", "attention", "growth")
_OF_ONE_STEP = ("nonfinite", "stale_scale", "overflow", "underflow", "noise")
Fault = list[Sign]  # the leading sign first


class Digest:
    """It remembers what it has told, so as to tell what is new."""

    def __init__(self, noun: str):
        self._noun = noun  # "step" or "call"
        self._told: set[str] = set()  # the findings that have had a full print
        self._standing: dict[str, int] = {}  # those of the last print, and in how many tensors
        self._figures: dict[tuple[Where, str], str] = {}  # what was amiss when last logged
        self._when = ""  # of the last print
        self._values: dict[tuple[Where, str], float] = {}  # each as it was last printed
        self._tensors: set[str] = set()  # the kinds that the last print covered

    def tell(self, so_far: Timeline, now: Timeline, width: int, is_again: bool) -> list[str]:
        """`now` is the last step of `so_far`. A step's later part is told only if it is news."""
        verdict = judge(so_far, with_gaps=False)
        lasting, notes = self._lasting(verdict.faults, so_far, now), verdict.findings.notes
        faults = [fault for fault in lasting if not _may_pass(fault, so_far)]
        doubts = [_headline(fault) for fault in lasting if _may_pass(fault, so_far)]
        standing = {_name(fault): len(fault) for fault in faults}
        tensors = {series.tensor for series in now.series}
        is_known = standing.keys() <= self._standing.keys() and tensors <= self._tensors
        if is_again and is_known and not doubts:
            return []
        when = f"{self._noun} {now.times[0]}"
        answer = (
            f"{when}: {'too early to tell' if doubts and not faults else _verdict(now, faults)}"
        )
        spread, moved = list(self._spread(standing)), self._largest_change(now, is_again)
        if self._when and standing.keys() <= self._told:
            clauses = [*spread, *map(_headline, faults[:1]), *doubts, *moved]
            lines = [_one_line(answer, clauses or [f"saw {_counted(now)}"], width)]
        else:
            changes = [*spread, *moved]
            new = [fault for fault in faults if _name(fault) not in self._told]
            old = [fault for fault in faults if _name(fault) in self._told]
            remarks = [f"- May pass as the scale adapts: {doubt}" for doubt in doubts[:1]]
            remarks += [f"Since {self._when}: {'; '.join(changes)}."] if changes else []
            if unchecked := coverage.unchecked(now):
                remarks.append(f"Not checked for {', '.join(unchecked)}.")
            lines = _in_full(answer, now, new, old, remarks, notes, width)
        self._told |= standing.keys()
        self._standing, self._when, self._tensors = standing, when, tensors
        return [_cut(line, width) for line in lines]

    def _lasting(self, faults: Sequence[Fault], so_far: Timeline, now: Timeline) -> list[Fault]:
        """Of the run's faults, those that still show where their statistic was last logged."""
        logged = {(s.place, stat) for stat in now.numbers for s in _values(now, stat)}
        logged |= {(series.place, "") for series in now.series}
        alone = judge(now, with_gaps=False).faults if faults else []
        self._figures = {key: text for key, text in self._figures.items() if key not in logged}
        self._figures |= {_key(sign): sign.figure for fault in alone for sign in fault}

        def as_it_stands(sign: Sign) -> Sign | None:
            if sign.finding.kind in _ABOUT_GROWTH:
                amax = so_far.track(sign.series, sign.finding.stat).values[-1]
                return None if amax < (sign.finding.size or 0) / limits.PRINT_FALLEN else sign
            if sign.finding.kind not in _OF_ONE_STEP:
                return sign
            figure = self._figures.get(_key(sign))
            return None if figure is None else sign._replace(figure=figure)

        return [signs for fault in faults if (signs := [*filter(None, map(as_it_stands, fault))])]

    def _spread(self, standing: dict[str, int]) -> Iterator[str]:
        for name, before in self._standing.items():
            if name not in standing:
                yield f"gone: {name}"
            elif standing[name] != before:
                yield f"{name}: {before} to {standing[name]} tensors"

    def _largest_change(self, now: Timeline, is_again: bool) -> list[str]:
        """Of the amax, or of whatever is watched in its place."""
        stat = next(iter(s for s in ("cur_amax", *now.numbers) if s in now.numbers), "")
        pairs = {s: (self._values.get((s.place, stat)), x) for s, x in _values(now, stat).items()}
        self._values |= {(s.place, stat): x for s, (_, x) in pairs.items()}
        apart = {s: _apart(a, b) for s, (a, b) in pairs.items() if a is not None}
        if is_again or not apart:
            return []
        if not apart[most := max(apart, key=apart.__getitem__)]:
            return [f"no {stat} changed"]
        before, after = pairs[most]
        label = " (what-if)" * _is_what_if(now, most, stat)
        return [f"{stat}{label} {_figure(before)} to {_figure(after)} in {most}"]


def _may_pass(fault: Fault, so_far: Timeline) -> bool:
    """Whether it is what a scale does while it adapts. Only later steps can excuse that."""
    lead, now = fault[0], so_far.times[-1]
    onset = so_far.times[lead.moment]
    if lead.finding.kind == "stale_scale":
        return onset < limits.WARMING_STEPS and now < limits.SETTLING_STEPS + len(so_far.sites)
    is_loss_scale = so_far.is_float16 and all(sign.series.is_backward for sign in fault)
    patience = limits.SKIPPED_IN_A_ROW if lead.moment else limits.SCALE_SEARCH
    return lead.finding.kind == "nonfinite" and is_loss_scale and now - onset < patience


def _key(sign: Sign) -> tuple[Where, str]:
    """Not its kind, since one step alone may not show that underflow is a stale scale's."""
    return sign.series.place, "" if sign.finding.kind == "nonfinite" else sign.finding.stat


def _name(fault: Fault) -> str:
    return fault[0].finding.title + " (what-if)" * fault[0].finding.is_what_if


def _headline(fault: Fault) -> str:
    lead, rest = fault[0], len(fault) - 1
    more = f", and {rest} more {plural('tensor', rest)}" if rest else ""
    return f"{_name(fault)}: {lead.series}, {lead.figure}{more}"


def _verdict(now: Timeline, faults: Sequence[Fault]) -> str:
    if faults:
        return f"{len(faults)} {plural('finding', len(faults))}"
    return "no findings" if coverage.has_checked(now) else "nothing checked"


def _counted(now: Timeline) -> str:
    counts = collections.Counter(series.tensor for series in now.series)
    return ", ".join(f"{count:,} {plural(tensor, count)}" for tensor, count in counts.items())


def _one_line(verdict: str, clauses: Sequence[str], width: int) -> str:
    line = f"{verdict}; {clauses[0]}"
    for clause in clauses[1:]:
        line += f"; {clause}" if len(f"{line}; {clause}") <= width else ""
    return line


def _in_full(
    verdict: str,
    now: Timeline,
    new: Sequence[Fault],
    old: Sequence[Fault],
    remarks: Sequence[str],
    notes: Sequence[str],
    width: int,
) -> list[str]:
    """Where room is short, the notes go first, and then the remedy."""

    def wrap(*texts: str) -> list[str]:
        wrapper = textwrap.TextWrapper(width, subsequent_indent="  ", break_on_hyphens=False)
        return [line for text in texts for line in wrapper.wrap(printable(text))]

    listed = [*(f"- New: {_headline(f)}" for f in new), *(f"- {_headline(f)}" for f in old)]
    head = wrap(f"fp8debug, {verdict}. Saw {_counted(now)}.", *listed[: limits.PRINT_FINDINGS])
    title, table, legend = _worst(now, [fault[0].series.place for fault in (*new, *old)], width)
    body, end = [*wrap(*remarks), "", *wrap(title), *table, *wrap(*legend)], wrap(*_REST)
    most = limits.PRINT_LINES - 1 - len(end)  # One is left for the derivative's call.
    remedy = wrap(*(f"Try first: {fault[0].finding.remedy}" for fault in new[:1]))
    lines = [*head, *remedy, *body] if len(head + remedy + body) <= most else [*head, *body]
    for note in (wrap(f"Note: {note}") for note in notes):
        lines += note if len(lines + note) <= most else []
    return lines[:most] + end


def _worst(now: Timeline, faulty: Sequence[Where], width: int) -> tuple[str, list[str], list[str]]:
    """A title, a table of the worst tensors with the statistics that fit, and its legend."""
    rankers = [r for base in ranking.WORST_BY for r in _own_first(now.requests(base))]
    stats = dict.fromkeys([*(request.name for request in rankers[:1]), *now.numbers])
    columns = {stat: _values(now, stat) for stat in stats}
    zero = [stat for stat in stats if not any(columns[stat].values())]
    stats = [stat for stat in stats if stat not in zero]
    rows = _worst_of_each_kind(now, stats[0] if stats else "", faulty)

    def cell(series: Series, stat: str) -> str:
        mark = "*" if _is_what_if(now, series, stat) else " "
        return _figure(columns[stat][series]) + mark if series in columns[stat] else ""

    def table(count: int, letters: int) -> list[str]:
        cells = lambda series: (cell(series, stat) for stat in stats[:count])
        lines = [(_shortened(s.layer, letters), s.tensor, *cells(s)) for s in rows]
        header = "layer", "tensor", *(f"{stat} " for stat in stats[:count])
        return str(Table(header, lines, text_columns=2)).splitlines()

    fits = lambda count, letters: max(map(len, table(count, letters))) <= width
    count = next((n for n in range(len(stats), 1, -1) if fits(n, width // 3)), 1)
    letters = next(
        (n for n in range(width, _FEWEST_LETTERS, -1) if fits(count, n)), _FEWEST_LETTERS
    )
    seen = [(series, stat) for stat in stats[:count] for series in rows if series in columns[stat]]
    seen += [(series, stat) for stat in zero for series in columns[stat]]
    what_ifs = [(series, stat) for series, stat in seen if _is_what_if(now, series, stat)]
    recipes = dict.fromkeys(limits.use_of(s, now.known[stat].prefix).recipe for s, stat in what_ifs)
    starred = {stat for _, stat in what_ifs}
    legend = {
        "* What-if, under a recipe that is not in use": [name or "its own" for name in recipes],
        "Zero in every tensor": [stat + "*" * (stat in starred) for stat in zero],
        "No room for": stats[count:],
    }
    by = f", by {stats[0]}" if stats else ""
    return (
        f"The worst of each kind{by}:" if len(rows) < len(now.series) else "",
        table(count, letters),
        [f"{words}: {', '.join(names)}." for words, names in legend.items() if names],
    )


def _own_first(requests: Sequence[Request]) -> list[Request]:
    return sorted(requests, key=lambda request: (request.prefix is not None, request.columnwise))


def _worst_of_each_kind(now: Timeline, stat: str, faulty: Sequence[Where]) -> list[Series]:
    """The findings' tensors, then each kind in turn, or gradients in E5M2 would fill the table."""
    values, sign = _values(now, stat), -1 if ranking.is_worse_low(stat) else 1
    badness = {series: math.inf if math.isnan(x) else sign * x for series, x in values.items()}
    order = lambda s: (s not in values, _is_what_if(now, s, stat), -badness.get(s, 0))
    turns, counts = dict[Series, tuple[int, int]](), collections.Counter[str]()
    for series in sorted(now.series, key=order):
        counts[series.tensor] += 1
        lead = faulty.index(series.place) if series.place in faulty else len(faulty)
        turns[series] = lead, counts[series.tensor]
    return sorted(turns, key=turns.__getitem__)[: limits.PRINT_ROWS]


def _values(now: Timeline, stat: str) -> dict[Series, float]:
    rows = np.array([series.rows[0] for series in now.series])
    values, logged = ranking.shown_values(now, stat, rows).tolist(), now.column(stat).logged[rows]
    return {s: x for s, x, is_logged in zip(now.series, values, logged, strict=True) if is_logged}


def _is_what_if(now: Timeline, series: Series, stat: str) -> bool:
    request = now.known.get(stat)
    return bool(
        request and request.needs_recipe and not limits.use_of(series, request.prefix).is_real
    )


def _apart(a: float, b: float) -> float:
    if a == b or (math.isnan(a) and math.isnan(b)):
        return 0
    return abs(a - b) / max(abs(a), abs(b)) if math.isfinite(a - b) else math.inf


def _figure(value: float | None) -> str:
    return "" if value is None else number(value).replace("nan", "NaN").replace("inf", "Inf")


def _shortened(name: str, letters: int) -> str:
    """Both ends of a layer's name tell it from others."""
    name, start = printable(name), (letters - 3) // 3
    return name if len(name) <= letters else f"{name[:start]}...{name[start + 3 - letters :]}"


def _cut(line: str, width: int) -> str:
    line = printable(line)
    return line if len(line) <= width else f"{line[: max(width - 3, 0)]}..."
