"""Writes the report: one HTML page that needs nothing else."""

import os
from collections.abc import Iterable

from fp8debug.files import stored
from fp8debug.findings import Findings
from fp8debug.numerics.record import Record
from fp8debug.report import charts
from fp8debug.report.findings import find, harm_ranking
from fp8debug.report.timeline import Timeline
from fp8debug.runs.run import as_run


def write_report(records: Iterable[Record], path: str | os.PathLike[str]) -> Findings:
    """Writes a page about a loaded run, or any records, and returns its findings."""
    import jinja2

    if isinstance(records, str | os.PathLike):
        raise TypeError(f"write_report takes records. Pass fd.load_run({str(records)!r}).")
    check_destination(path := stored.locate(path))
    run = as_run(records)
    if not run:
        raise ValueError(
            "There are no records to report. Check that a Watch rule selects a layer, that a "
            "logged step has run, and that jax.effects_barrier() was called."
        )
    timeline = Timeline(run)
    findings = find(timeline)
    data, omitted = charts.data(timeline, findings)
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.policies["json.dumps_kwargs"] = {"allow_nan": False, "separators": (",", ":")}
    page = pages.get_template("report.html").render(
        run=run,
        timeline=timeline,
        findings=findings,
        notes=[*findings.notes, *omitted],
        recipes=charts.recipes(timeline),
        harm=harm_ranking(timeline),
        data=data,
    )
    stored.write(path, page.encode(errors="backslashreplace"))
    return findings


def check_destination(path: stored.Location) -> None:
    if path.is_dir() or path.suffix == ".jsonl":
        raise ValueError(f"Cannot write the report to {path}. Name a file such as report.html.")
