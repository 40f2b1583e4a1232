"""What is wrong with a run, in plain words and worst first."""

from collections.abc import Sequence

import numpy as np

from fp8debug.findings import Finding, Findings, Place
from fp8debug.numerics.statistics import HARM
from fp8debug.report import limits, remedies
from fp8debug.report.checks import Checks, Symptom
from fp8debug.report.timeline import SHOW_NONFINITE, Series, Timeline
from fp8debug.runs.run import rows_of

# Causes come before their effects. Within a tier of causes, whichever began first leads.
_TIERS = {
    "nonfinite": 0,
    **dict.fromkeys(["stale_scale", "overflow", "outlier"], 1),
    **{"underflow": 2, "vanished": 3, "growth": 4, "noise": 5},
}


def find(timeline: Timeline) -> Findings:
    checks = Checks(timeline)
    alike: dict[tuple[str, bool], list[Symptom]] = {}
    for series in timeline.series:
        for symptom in checks.of(series):
            name = symptom.kind if symptom.kind == "outlier" else symptom.title
            alike.setdefault((name, _is_what_if(symptom)), []).append(symptom)

    def rank(symptoms: list[Symptom]) -> tuple[object, ...]:
        lead = symptoms[0]
        tier = _TIERS[lead.kind] + (0.5 if _is_what_if(lead) else 0)
        onset = timeline.moment[lead.row] if int(tier) == 1 else 0
        # A delayed scale always trails an outlier that grows, and then clips a little.
        is_echo = all("overflows%" in s.stat and s.size < 10 for s in symptoms)
        return (
            tier,
            is_echo and lead.kind == "stale_scale",
            onset,
            lead.kind == "outlier",
            -lead.size,
        )

    faults = [_source_first(timeline, symptoms) for symptoms in alike.values()]
    ranked = sorted(filter(None, [_nonfinite(timeline), *faults]), key=rank)
    found = tuple(_finding(timeline, symptoms) for symptoms in ranked)
    return Findings(found, (*timeline.run.notes, *_notes(timeline, checks)))


def _is_what_if(symptom: Symptom) -> bool:
    return symptom.use is not None and not symptom.use.is_real


def _source_first(timeline: Timeline, symptoms: list[Symptom]) -> list[Symptom]:
    """A fault that spreads is told from where it began, and any other from where it is worst."""
    symptoms = sorted(symptoms, key=lambda s: -s.size)
    kind, worst = symptoms[0].kind, symptoms[0].size
    if kind in ("underflow", "noise"):
        return symptoms
    if kind in ("outlier", "growth"):
        # A slow rise has no sharp onset, and its echoes downstream are about as large as it is.
        source = min((s for s in symptoms if s.size >= worst / 10), key=lambda s: s.series.turn)
        return sorted(symptoms, key=lambda s: s is not source)
    return sorted(symptoms, key=lambda s: (timeline.moment[s.row], s.series.turn))


def _nonfinite(timeline: Timeline) -> list[Symptom]:
    firsts = [
        (int(series.rows[bad.argmax()]), series)
        for series in timeline.series
        if (bad := timeline.nonfinite[series.rows]).any()
    ]
    if not firsts:
        return []
    firsts.sort(key=lambda first: (timeline.moment[first[0]], first[1].turn))
    moments = np.unique(timeline.moment[timeline.nonfinite])
    course = "The run never recovers." if len(moments) > 1 else "The run ends there."
    if moments[-1] < timeline.moments - 1:
        course = f"All is finite again from {timeline.label(moments[-1] + 1)}."
    elif len(moments) < timeline.moments - moments[0]:
        course = f"It comes and goes, at {len(moments):,} logged steps."

    def symptom(row: int, series: Series) -> Symptom:
        values = {name: timeline.column(name).values[row] for name in SHOW_NONFINITE}
        logged = [name for name in SHOW_NONFINITE if timeline.column(name).logged[row]]
        counts = {"NaN": values["nan_count"], "Inf": values["inf_count"]}
        held = " and ".join(f"{n:,.0f} {what}" for what, n in counts.items() if n > 0)
        is_nan = counts["NaN"] > 0 or any(np.isnan(values[name]) for name in logged)
        what = "NaN" if is_nan else "Inf"
        detail = (
            f"It is the first watched tensor that is not finite: at {timeline.when(row)} it holds "
            f"{held or what} among {timeline.counts[row]:,} values. {course}"
        )
        shown = [name for name in logged if values[name] != 0 and not values[name] < np.inf]
        stat = (shown or [name for name in logged if values[name] != 0])[0]
        remedy = remedies.for_nonfinite(series)
        return Symptom("nonfinite", series, row, 0, f"{what} appears", detail, remedy, stat, what)

    return [symptom(*first) for first in firsts]


def harm_ranking(timeline: Timeline) -> dict[str, list[tuple[str, float]]]:
    """For each harm statistic, the layers and their mean score, worst first."""
    ranking = {}
    for request in limits.requests(timeline, HARM):
        tracks = ((s.layer, timeline.track(s, request.name).values) for s in timeline.series)
        scores = [(layer, sum(x.tolist()) / len(x)) for layer, x in tracks if len(x)]
        ranking[request.name] = sorted(scores, key=lambda score: -score[1])
    return {name: scores for name, scores in ranking.items() if scores}


def _finding(timeline: Timeline, symptoms: Sequence[Symptom]) -> Finding:
    lead, *rest = symptoms
    series, detail = lead.series, lead.detail
    if lead.use and (ranking := harm_ranking(timeline)):
        is_own = lead.use == limits.use_of(series, None)
        scores = ranking.get(f"{lead.use.recipe}_{HARM}", ranking.get(HARM, []) if is_own else [])
        if series.layer in (layers := [layer for layer, _ in scores]):
            detail += (
                f" By harm, the layer ranks {layers.index(series.layer) + 1} of {len(layers)}."
            )
    others = (Place(s.series.layer, s.series.tensor, timeline.when(s.row), s.figure) for s in rest)
    return Finding(
        *(lead.kind, series.layer, series.tensor),
        *(timeline.step(timeline.moment[lead.row]), timeline.when(lead.row)),
        *(lead.title, detail, lead.remedy, _is_what_if(lead), lead.stat, lead.limit, tuple(others)),
    )


def _notes(timeline: Timeline, checks: Checks) -> list[str]:
    has = lambda *names: any(name in timeline.stats for name in names)
    needs = {
        "NaN and Inf": ("cur_amax", has(*SHOW_NONFINITE)),
        "growing outliers": ("cur_amax", has("cur_amax", "max")),
        "underflow": ("underflows%", limits.requests(timeline, "underflows%")),
        "clipping": ("overflows%", limits.requests(timeline, "overflows%")),
    }
    notes = []
    if missing := {what: stat for what, (stat, is_there) in needs.items() if not is_there}:
        stats = ", ".join(dict.fromkeys(missing.values()))
        notes.append(f"Not checked: {', '.join(missing)}. To check, also watch {stats}.")
    if warmed_up := set(checks.warmed_up):
        notes.append(
            f"At step 0 a delayed scale is still 1, and {len(warmed_up):,} of the tensors did not "
            "fit it. They fit at the next logged step, so this is no finding."
        )
    if checks.blips:
        series, row = min(checks.blips.items(), key=lambda blip: blip[1])
        notes.append(
            f"{len(checks.blips):,} of the tensors passed a limit mildly and at one or two steps, "
            f"which is no finding. The first is {series.layer} {series.tensor} at "
            f"{timeline.when(row)}."
        )
    layouts = rows_of(timeline.run).layouts
    if unavailable := dict.fromkeys(name for layout in layouts for name in layout.unavailable):
        notes.append(f"Asked for, but not available for some tensors: {', '.join(unavailable)}.")
    return notes
