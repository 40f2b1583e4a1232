"""What is wrong with a run, in plain words and worst first."""

import collections
from collections.abc import Iterator, Sequence

import numpy as np

from fp8debug.findings import Finding, Findings, Occurrence
from fp8debug.numerics.statistics import HARM
from fp8debug.report import coverage, limits
from fp8debug.report.checks import growth, nonfinite, quantization, zeros
from fp8debug.report.checks.signs import Excuse, Symptom
from fp8debug.report.timeline import Timeline

# Causes come before their effects, and among the causes whichever began first leads.
_CAUSES, _ECHOES = 1, 4
_TIERS = {
    "nonfinite": 0,
    **dict.fromkeys(["stale_scale", "overflow", "outlier", "attention", "growth"], _CAUSES),
    **{"underflow": 2, "dead": 3, "vanished": 3, "noise": 5},
}
_GROWING = ("outlier", "attention", "growth")
_Harm = dict[str, list[tuple[str, float]]]


def find(timeline: Timeline) -> Findings:
    left = _left_behind(timeline)
    timeline = timeline.without(timeline.abandoned)
    routine = nonfinite.routine_overflows(timeline)
    judged = timeline.without(routine)
    signs = list(nonfinite.excuse(timeline, routine))
    for module in (nonfinite, growth, quantization, zeros):
        signs += module.check(judged)
    faults = _ranked(timeline, [sign for sign in signs if isinstance(sign, Symptom)])
    harm = harm_ranking(timeline)
    share = coverage.share(timeline)
    notes = (
        *timeline.run.notes,
        *left,
        *([] if share in ("", "100%") else [f"Only {share} of the weight FLOPs can be watched."]),
        *(gap.note for gap in coverage.gaps(timeline)),
        *_excused(timeline, signs),
    )
    return Findings(tuple(_finding(timeline, fault, harm) for fault in faults), notes)


def _left_behind(timeline: Timeline) -> Iterator[str]:
    if len(rows := np.flatnonzero(timeline.abandoned)):
        bad = rows[timeline.nonfinite[rows]]
        yield (
            f"The records from {timeline.when(rows[0])} to {timeline.when(rows[-1])} that are from "
            "before the run went back to an earlier step were not judged."
            + "".join(f" They hold a NaN or Inf from {timeline.when(row)}." for row in bad[:1])
        )


def _ranked(timeline: Timeline, symptoms: Sequence[Symptom]) -> list[list[Symptom]]:
    """The symptoms gathered into faults, each with its leading symptom first."""
    alike = collections.defaultdict(list)
    for symptom in symptoms:
        is_by_title = symptom.kind in ("stale_scale", "underflow")
        alike[symptom.title if is_by_title else symptom.kind, symptom.is_what_if].append(symptom)
    growing = [symptom for symptom in symptoms if symptom.kind in _GROWING]

    def rank(fault: list[Symptom]) -> tuple[object, ...]:
        lead = fault[0]
        tier = _TIERS[lead.kind]
        if lead.kind in _GROWING and lead is not _source(growing):
            # It grew because another tensor did. Outliers are still worth a look of their own.
            tier = _ECHOES if lead.kind == "growth" else _CAUSES + 0.25
        if lead.kind == "dead" and not lead.series.is_backward:
            tier = _CAUSES  # A gradient of zero may be an effect of underflow, and this is not.
        # A delayed scale always trails a tensor that grows, and then clips a little.
        is_trailing = lead.kind == "stale_scale" and all(
            "overflows%" in symptom.stat and symptom.size < limits.FAR_CLIPPED for symptom in fault
        )
        start = (timeline.moment[lead.row], lead.series.turn, lead.kind in _GROWING)
        what_if = 0.5 if lead.is_what_if else 0
        return tier + what_if, is_trailing, start if int(tier) == _CAUSES else (), -lead.size

    return sorted((_lead_first(timeline, fault) for fault in alike.values()), key=rank)


def _source(growing: Sequence[Symptom]) -> Symptom:
    """A slow rise has no sharp onset, and its echoes downstream are at least as large as it is."""
    enough = min(limits.SOURCE_SHARE * max(symptom.size for symptom in growing), limits.GROWTH)
    large = [symptom for symptom in growing if symptom.size >= enough]
    return min(large, key=lambda symptom: symptom.series.turn)


def _lead_first(timeline: Timeline, fault: list[Symptom]) -> list[Symptom]:
    """A fault that spreads is told from where it began, and any other from where it is worst."""
    fault = sorted(fault, key=lambda s: (s.is_past, -s.size))
    if fault[0].kind in ("underflow", "noise"):
        return fault
    if fault[0].kind in _GROWING:
        source = _source(fault)
        return sorted(fault, key=lambda s: s is not source)
    return sorted(fault, key=lambda s: (s.is_past, timeline.moment[s.row], s.series.turn))


def harm_ranking(timeline: Timeline) -> _Harm:
    """For each harm statistic, the layers and their mean score, worst first."""
    ranking = {}
    for request in timeline.requests(HARM):
        tracks = ((s.layer, timeline.track(s, request.name).values) for s in timeline.series)
        scores = [(layer, sum(x.tolist()) / len(x)) for layer, x in tracks if len(x)]
        ranking[request.name] = sorted(scores, key=lambda score: -score[1])
    return {name: scores for name, scores in ranking.items() if scores}


def _finding(timeline: Timeline, fault: Sequence[Symptom], harm: _Harm) -> Finding:
    lead, *rest = fault
    series, detail = lead.series, lead.detail
    if lead.use:
        is_own = lead.use == limits.use_of(series, None)
        scores = harm.get(f"{lead.use.recipe}_{HARM}", harm.get(HARM, []) if is_own else [])
        if series.layer in (layers := [layer for layer, _ in scores]):
            detail += (
                f" By harm, the layer ranks {layers.index(series.layer) + 1} of {len(layers)}."
            )
    others = (
        Occurrence(
            layer=s.series.layer,
            tensor=s.series.tensor,
            since=timeline.when(s.row),
            detail=s.figure,
        )
        for s in rest
    )
    return Finding(
        kind=lead.kind,
        layer=series.layer,
        tensor=series.tensor,
        step=timeline.step(timeline.moment[lead.row]),
        since=timeline.when(lead.row),
        title=lead.title,
        detail=detail,
        remedy=lead.remedy,
        is_what_if=lead.is_what_if,
        stat=lead.stat,
        limit=lead.limit,
        others=tuple(others),
    )


def _excused(timeline: Timeline, signs: Sequence[Symptom | Excuse]) -> Iterator[str]:
    """A note for each reason. A tensor that has a finding needs no excuse."""
    faulty = {str(sign.series) for sign in signs if isinstance(sign, Symptom)}
    excuses = [s for s in signs if isinstance(s, Excuse) and str(s.series) not in faulty]
    alike = collections.defaultdict(list)
    for excuse in sorted(excuses, key=lambda e: (timeline.moment[e.row], e.series.turn)):
        alike[excuse.reason].append(excuse)
    for reason, found in alike.items():
        places = coverage.some(timeline, list(dict.fromkeys(str(e.series) for e in found)))
        yield f"{reason} This is no finding. Seen from {timeline.when(found[0].row)} in {places}."
