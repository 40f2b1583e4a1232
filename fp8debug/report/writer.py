"""Writes the report: one HTML page that needs nothing else."""

import os
from collections.abc import Iterable

from fp8debug.files import stored
from fp8debug.findings import Findings
from fp8debug.numerics.record import Record
from fp8debug.pages.writer import write_template
from fp8debug.report import charts, coverage, recipes
from fp8debug.report.checks.signs import number
from fp8debug.report.findings import judge
from fp8debug.report.timeline import Timeline
from fp8debug.runs.run import as_run


def write_report(records: Iterable[Record], path: str | os.PathLike[str]) -> Findings:
    """Finds what is wrong with a run, and writes one HTML page that needs nothing else.

    Args:
        records: A run from `load_run`, or any records.
        path: The file to write, such as `report.html`, or its URL.

    Returns:
        The findings, worst first. Their `notes` say what was not checked, and what was excused.

    Raises:
        ValueError: If no check has the statistics that it needs. The charts are written first.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> model = fd.collect(lambda p, x: x @ p["proj"], fd.Watch(["cur_amax"]))
        >>> records = []
        >>> for step, value in enumerate([1.0, 1.0, jnp.nan]):
        ...     _, snapshot = model({"proj": jnp.eye(4)}, jnp.full((2, 4), value), step=step)
        ...     records += snapshot.records()
        >>> first = fd.write_report(records, "report.html")[0]
        >>> first.kind, first.layer, first.tensor, first.step
        ('nonfinite', 'proj', 'activation', 2)
    """
    path = stored.locate_page(path)
    run = as_run(records)
    if not run:
        raise ValueError(
            "There are no records to report. Check that a Watch rule selects a layer, that a "
            "logged step has run, and that jax.effects_barrier() was called."
        )
    timeline = Timeline(run)
    findings, faults, gaps = judge(timeline)
    is_judged = bool(findings) or coverage.has_checked(timeline)
    data, omitted = charts.data(timeline, faults)
    write_template(
        path,
        __package__ or "",
        "report.html",
        number=number,
        run=run,
        timeline=timeline,
        findings=findings,
        is_judged=is_judged,
        notes=[*findings.notes, *omitted],
        gaps=gaps,
        share=coverage.share(timeline),
        contenders=recipes.contenders(timeline, findings),
        compared=recipes.COMPARED,
        data=data,
    )
    if not is_judged:
        raise ValueError(
            f"Nothing could be checked, since no check reads {', '.join(timeline.stats)}. Also "
            f"watch cur_amax, or the default statistics. {path} has the charts."
        )
    return findings
