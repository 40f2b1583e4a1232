"""What is wrong with a run, in plain words and worst first."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fp8debug.findings import Finding, Findings, Occurrence
from fp8debug.messages import percent
from fp8debug.numerics.statistics import ERROR_SHARE, FALLBACKS, HARM
from fp8debug.report import coverage, limits, remedies
from fp8debug.report.checks import gradient, growth, nonfinite, quantization, zeros
from fp8debug.report.checks.signs import Excuse, Sign
from fp8debug.report.timeline import Series, Timeline

# Causes come before their effects, and among the causes whichever began first leads.
_CAUSES, _ECHOES = 1, 4
_TIERS = {
    "nonfinite": 0,
    **dict.fromkeys(["stale_scale", "overflow", "outlier", "attention", "growth"], _CAUSES),
    **dict.fromkeys(["error_growth", "gradient_error", "lost_update"], 1.75),
    **{"underflow": 2, "dead": 3, "vanished": 3, "noise": 5},
}
_GROWING = ("outlier", "attention", "growth")
_OF_RECIPE = ("overflow", "underflow", "noise", "outlier")  # which a wider one may cure
_Harm = dict[str, list[tuple[str, float]]]


class Verdict(NamedTuple):
    findings: Findings
    faults: list[list[Sign]]  # the signs of each finding, the leading one first
    gaps: dict[str, list[str]]  # all the places of each note on what was not checked


def judge(timeline: Timeline, with_gaps: bool = True) -> Verdict:
    left = _left_behind(timeline)
    timeline = timeline.without(timeline.abandoned)
    routine = nonfinite.routine_overflows(timeline)
    judged = timeline.without(routine)
    seen = list(nonfinite.excuse(timeline, routine))
    for module in (nonfinite, growth, gradient, quantization, zeros):
        seen += module.check(judged)
    faults = _ranked(_advised(judged, [sign for sign in seen if isinstance(sign, Sign)]))
    harm, share = harm_ranking(timeline), coverage.share(timeline)
    gaps = coverage.gaps(timeline) if with_gaps else {}
    unseen = [] if share in ("", "100%") else [f"Only {share} of the weight FLOPs can be watched."]
    notes = (
        *timeline.run.notes,
        *left,
        *unseen,
        *_fell_back(timeline),
        *gaps,
        *_excused(timeline, seen),
    )
    found = tuple(_told(timeline, fault, harm) for fault in faults)
    return Verdict(Findings(found, notes), faults, gaps)


def _left_behind(timeline: Timeline) -> Iterator[str]:
    if len(rows := np.flatnonzero(timeline.abandoned)):
        bad = rows[timeline.nonfinite[rows]]
        yield (
            f"The records from {timeline.when(rows[0])} to {timeline.when(rows[-1])} that are from "
            "before the run went back to an earlier step were not judged."
            + "".join(f" They hold a NaN or Inf from {timeline.when(row)}." for row in bad[:1])
        )


def _fell_back(timeline: Timeline) -> Iterator[str]:
    tracks = (timeline.track(s, FALLBACKS) for s in timeline.series if FALLBACKS in timeline.stats)
    if tracks := sorted((track for track in tracks if len(track.rows)), key=lambda t: -len(t.rows)):
        gemm = lambda series: "fprop" if series.tensor == "output" else series.tensor
        counts = (f"{t.series.layer} {gemm(t.series)} ({len(t.rows):,})" for t in tracks)
        first = timeline.when(min(int(track.rows[0]) for track in tracks))
        yield (
            f"GEMMs fell back to a wider recipe from {first} on, each at so many steps: "
            f"{coverage.some(timeline, list(counts))}."
        )


def _advised(timeline: Timeline, signs: Sequence[Sign]) -> list[Sign]:
    """Each fault of a recipe in use, with what its layer's share of the gradient's error says."""
    in_use = [course.shares() for course in gradient.courses(timeline) if not course.request.prefix]
    shares: dict[Series, float] = in_use[0] if in_use else {}
    by_layer = {series.layer: share for series, share in shares.items()}
    is_training = any(series.is_backward for series in timeline.series)

    def advised(sign: Sign) -> Sign:
        finding, request = sign.finding, timeline.known.get(sign.finding.stat)
        use = limits.use_of(sign.series, request and request.prefix)
        is_scaled = use.bits == 16 and finding.kind != "noise"  # A loss scale is the cure.
        if finding.kind not in _OF_RECIPE or sign.is_past or is_scaled or not use.is_real:
            return sign
        advice = (
            remedies.by_share(sign.series, shares)
            if shares
            else remedies.unmeasured(use, is_training)
        )
        detail, share = finding.detail, by_layer.get(sign.series.layer)
        if share is not None:
            detail += f" The layer holds {percent(share / 100)} of the gradient's error."
        finding = dataclasses.replace(
            finding, detail=detail, remedy=f"{finding.remedy} {advice}".strip()
        )
        return sign._replace(finding=finding, share=share or 0)

    return list(map(advised, signs))


def _ranked(signs: Sequence[Sign]) -> list[list[Sign]]:
    """The signs gathered into faults, each with its leading sign first."""
    alike = collections.defaultdict(list)
    for sign in signs:
        finding = sign.finding
        is_by_title = finding.kind in ("stale_scale", "underflow")
        alike[finding.title if is_by_title else finding.kind, finding.is_what_if].append(sign)
    growing = [sign for sign in signs if sign.finding.kind in _GROWING]

    def rank(fault: list[Sign]) -> tuple[object, ...]:
        lead, kind = fault[0], fault[0].finding.kind
        tier = _TIERS[kind]
        if kind in _GROWING and lead is not _source(growing):
            # It grew because another tensor did. Outliers are still worth a look of their own.
            tier = _ECHOES if kind == "growth" else _CAUSES + 0.25
        if kind == "dead" and not lead.series.is_backward:
            tier = _CAUSES  # A gradient of zero may be an effect of underflow, and this is not.
        # A delayed scale always trails a tensor that grows, and then clips a little.
        is_trailing = kind == "stale_scale" and all(
            "overflows%" in s.finding.stat and s.severity < limits.FAR_CLIPPED for s in fault
        )
        start = (lead.moment, lead.series.turn, kind in _GROWING)
        what_if = 0.5 if lead.finding.is_what_if else 0
        return (
            tier + what_if,
            is_trailing,
            start if int(tier) == _CAUSES else (),
            -lead.share,
            -lead.severity,
        )

    return sorted(map(_lead_first, alike.values()), key=rank)


def _source(growing: Sequence[Sign]) -> Sign:
    """A slow rise has no sharp onset, and its echoes downstream are at least as large as it is."""
    enough = min(limits.SOURCE_SHARE * max(sign.severity for sign in growing), limits.GROWTH)
    return min((s for s in growing if s.severity >= enough), key=lambda s: s.series.turn)


def _lead_first(fault: list[Sign]) -> list[Sign]:
    """A fault that spreads is told from where it began, and any other from where it is worst."""
    fault = sorted(fault, key=lambda s: (s.is_past, -s.share, -s.severity))
    if (kind := fault[0].finding.kind) in ("underflow", "noise", "gradient_error", "lost_update"):
        return fault
    if kind in _GROWING:
        source = _source(fault)
        return sorted(fault, key=lambda s: s is not source)
    return sorted(fault, key=lambda s: (s.is_past, s.moment, s.series.turn))


def harm_ranking(timeline: Timeline) -> _Harm:
    """For each kind of harm or of share in the gradient's error, the layers by their mean."""
    ranking = {}
    for request in (*timeline.requests(ERROR_SHARE), *timeline.requests(HARM)):
        tracks = ((s.layer, timeline.track(s, request.name).values) for s in timeline.series)
        scores = [(layer, sum(x.tolist()) / len(x)) for layer, x in tracks if len(x)]
        ranking[request.name] = sorted(scores, key=lambda score: -score[1])
    return {name: scores for name, scores in ranking.items() if scores}


def _told(timeline: Timeline, fault: Sequence[Sign], harm: _Harm) -> Finding:
    """The leading sign's finding, with its layer's rank by harm and the other signs under it."""
    lead, *rest = fault
    series, detail = lead.series, lead.finding.detail
    if (request := timeline.known.get(lead.finding.stat)) and request.needs_recipe:
        use = limits.use_of(series, request.prefix)
        own = harm.get(HARM, []) if use == limits.use_of(series, None) else []
        layers = [layer for layer, _ in harm.get(f"{use.recipe}_{HARM}", own)]
        if series.layer in layers:
            rank = layers.index(series.layer) + 1
            detail += f" By harm, the layer ranks {rank} of {len(layers)}."
    return dataclasses.replace(lead.finding, detail=detail, others=tuple(map(_in_brief, rest)))


def _in_brief(sign: Sign) -> Occurrence:
    facts = {f.name: getattr(sign.finding, f.name) for f in dataclasses.fields(Occurrence)}
    return dataclasses.replace(Occurrence(**facts), detail=sign.figure)


def _excused(timeline: Timeline, seen: Sequence[Sign | Excuse]) -> Iterator[str]:
    """A note for each reason. A tensor that has a finding needs no excuse."""
    faulty = {str(sign.series) for sign in seen if isinstance(sign, Sign)}
    excuses = [s for s in seen if isinstance(s, Excuse) and str(s.series) not in faulty]
    alike = collections.defaultdict(list)
    for excuse in sorted(excuses, key=lambda e: (timeline.moment[e.row], e.series.turn)):
        alike[excuse.reason].append(excuse)
    for reason, found in alike.items():
        places = coverage.some(timeline, list(dict.fromkeys(str(e.series) for e in found)))
        yield f"{reason} This is no finding. Seen from {timeline.when(found[0].row)} in {places}."
