"""What the checks could not see, by tensor and layer. An all-clear holds only for the rest."""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from fp8debug.numerics.recipes import OPERANDS
from fp8debug.numerics.record import listed
from fp8debug.numerics.statistics import FALLBACKS, GRADIENT_ERROR, LOST_UPDATE
from fp8debug.report import limits
from fp8debug.report.timeline import (
    COUNT_NONFINITE,
    SHOW_NONFINITE,
    Series,
    Timeline,
    attention_product,
    site_of,
)

NAMED = 3  # how many places a note names
_ALWAYS = "always"
_NEEDS = {
    "NaN and Inf": "cur_amax",
    "growth": "cur_amax",
    "dead layers": "cur_amax",
    "underflow": "underflows%",
    "clipping": "overflows%",
    "noise": "sqnr_db",
}


def some(timeline: Timeline, places: Sequence[str]) -> str:
    """Names the first few layers or tensors, and says "every weight" for all of a kind."""
    wholes = {"every logged layer": set(timeline.layers)}
    for series in timeline.series if len(places) > NAMED else ():
        wholes.setdefault(f"every logged {series.tensor}", set()).add(str(series))
    given = set(places)
    wholes = {
        name: whole for name, whole in wholes.items() if len(whole) > NAMED and whole <= given
    }
    rest = [place for place in places if not any(place in whole for whole in wholes.values())]
    more = f" and {len(rest) - NAMED:,} more" if len(rest) > NAMED else ""
    return ", ".join([*wholes, *rest[:NAMED]]) + more


def share(timeline: Timeline) -> str:
    """Of the weight matmuls' FLOPs, what can be watched. Empty for a run that does not say."""
    shares = [context.get("coverage") for context in timeline.run.contexts]
    shares = sorted(x for x in shares if isinstance(x, int | float) and 0 <= x <= 1)
    # Rounded down, so that 100% means all.
    ends = [f"{int(1000 * x + 1e-9) / 10:g}%" for x in shares[:1] + shares[-1:]]
    return " to ".join(dict.fromkeys(ends))


def has_checked(timeline: Timeline) -> bool:
    """Whether any check had a record to look at."""
    seen = (found for series in timeline.series for found in _seen(timeline, series).values())
    errors = (request.name for request in timeline.requests(GRADIENT_ERROR))
    counted = (timeline.column(name).logged for name in (*COUNT_NONFINITE, *errors, LOST_UPDATE))
    return any(found.any() for found in itertools.chain(counted, seen))


def unchecked(timeline: Timeline) -> list[str]:
    """The checks for which no tensor has the statistics."""
    seen = [item for series in timeline.series for item in _seen(timeline, series).items()]
    made = {check for check, found in seen if found.any()}
    return list(dict.fromkeys(check for check, _ in seen if check not in made))


def gaps(timeline: Timeline) -> dict[str, list[str]]:
    """A note on each thing that was not checked, and all the places of that."""
    found = collections.defaultdict(dict)
    for what, place, remedy in (*_skipped(timeline), *_unlogged(timeline), *_unseen(timeline)):
        found[what, remedy][place] = None
    return {
        f"{what}: {some(timeline, list(places))}. {remedy}".strip(): list(places)
        for (what, remedy), places in found.items()
    }


_Entry = tuple[str, str, str]  # what was not checked, one place of that, and a remedy


def _skipped(timeline: Timeline) -> Iterator[_Entry]:
    for context in timeline.run.contexts:
        for matmul in listed(context, "skipped"):
            name, source = matmul.get("name") or matmul.get("primitive"), matmul.get("source")
            line = str(source).rpartition("site-packages/")[2]  # A library's, from its package on.
            place = f"{name} at {line}" if source else str(name)
            yield f"Skipped, so not checked ({str(matmul.get('reason')).rstrip('.')})", place, ""


def _unlogged(timeline: Timeline) -> Iterator[_Entry]:
    logged = {(site_of(series.layer), series.tensor) for series in timeline.series}
    layers = dict.fromkeys(map(site_of, timeline.layers))
    for layer in timeline.sites:
        if layer not in layers:
            yield "Layers not checked at all", layer, "No rule selects them, or they never ran."
    for layer in layers:
        for tensor in OPERANDS:
            if (layer, tensor) not in logged:
                yield f"The {tensor} was not logged, so not checked", layer, ""
        if attention_product(layer) == "scores" and (layer, "output") not in logged:
            yield "Attention scores were not checked", layer, "To check, watch their output."


def _unseen(timeline: Timeline) -> Iterator[_Entry]:
    """The checks that a logged tensor lacks the statistics for, always or for a time."""
    rows, others = timeline.rows, [name for name in timeline.stats if name != FALLBACKS]
    logged = np.unique(timeline.moment[timeline.mask(timeline.series)])

    @functools.cache  # Most tensors share one schedule.
    def blind(moments: bytes) -> list[str]:
        return list(_blind(timeline, np.frombuffer(moments, logged.dtype), logged))

    for series in timeline.series:
        if timeline.has(series, FALLBACKS).any() and not any(
            timeline.has(series, name).any() for name in others
        ):
            continue  # Its records only say that a GEMM fell back.
        layouts = np.unique(rows.index["layout"][series.rows])
        unavailable = dict.fromkeys(n for i in layouts for n in rows.layouts[i].unavailable)
        if unavailable:
            yield f"Asked for, but not available ({', '.join(unavailable)})", str(series), ""
        missed = collections.defaultdict(list)
        for check, seen in _seen(timeline, series).items():
            for when in blind(timeline.moment[series.rows[seen]].tobytes()):
                missed[when].append(check)
        if len(series.rows) == 1 and "growth" not in missed.get(_ALWAYS, ()):
            yield "Logged once, so not checked for growth", str(series), ""
        for when, checks in missed.items():
            what = f"Not checked for {', '.join(checks)}"
            if when != _ALWAYS:
                yield f"{what} in part of the run", f"{series} {when}", ""
                continue
            stats = dict.fromkeys(_NEEDS[c] for c in checks if _NEEDS[c] not in unavailable)
            yield what, str(series), f"To check, also watch {', '.join(stats)}." if stats else ""


def _seen(timeline: Timeline, series: Series) -> dict[str, np.ndarray]:
    """For each check that applies to the series, which of its records have what it needs."""
    has = functools.partial(timeline.has, series)
    nans, infs = map(has, COUNT_NONFINITE)
    seen = {"NaN and Inf": has(*SHOW_NONFINITE) | (nans & infs), "growth": has("cur_amax", "max")}
    if series.tensor in ("activation", "gradient"):
        seen["dead layers"] = has("cur_amax")
    spells = timeline.spells(series)
    for check in ("underflow", "clipping", "noise") if series.tensor in OPERANDS else ():
        seen[check] = np.zeros(len(series.rows), bool)
        for request in timeline.requests(_NEEDS[check]):
            for spell in spells:
                # A what-if says nothing of the recipe that is in use.
                if limits.use_of(spell, request.prefix).is_real or not spell.quantized:
                    own = np.searchsorted(series.rows, spell.rows)
                    seen[check][own] |= timeline.has(spell, request.name)
    return seen


def _blind(timeline: Timeline, moments: np.ndarray, logged: np.ndarray) -> Iterator[str]:
    """When the run went on without these moments, judged by their own rhythm."""
    if not len(moments):
        yield _ALWAYS
        return
    if len(moments) == len(logged):
        return
    # Calls without a step are numbered apart, and are no continuation of the steps.
    is_call = logged >= len(timeline.steps)
    logged = logged[np.isin(is_call, moments >= len(timeline.steps))]
    times, (start, end) = timeline.times[moments], timeline.times[logged[[0, -1]]]
    intervals = np.diff(times) if len(times) > 1 else np.ones(1)
    if times[0] - start >= intervals[0]:
        yield f"before {timeline.label(moments[0])}"
    if end - times[-1] >= intervals[-1]:
        yield f"after {timeline.label(moments[-1])}"
    has_missed = np.diff(np.searchsorted(logged, moments)) > 1
    if (holes := np.flatnonzero(has_missed & (np.diff(times) >= 2 * np.median(intervals)))).size:
        first, last = (timeline.label(int(moments[i])) for i in (holes[0], holes[-1] + 1))
        yield f"{'at times ' if len(holes) > 1 else ''}between {first} and {last}"
