"""`fp8debug report RUN`: one page that explains a stored run, and its findings in the terminal."""

import argparse
import warnings
from typing import TYPE_CHECKING

from fp8debug.files.stored import locate_page
from fp8debug.messages import printable

if TYPE_CHECKING:
    from fp8debug.runs.run import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="the folder or URL of an fd.RunWriter")
    parser.add_argument(
        "-o", "--output", default="report.html", help="the page to write (default: report.html)"
    )


def load(path: str) -> "Run":
    from fp8debug.runs.reader import load_run

    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return load_run(path)  # Its warnings are among the run's notes, which are printed.


def run(arguments: argparse.Namespace) -> int:
    from fp8debug.report.writer import write_report

    locate_page(arguments.output)
    stored = load(arguments.folder)
    findings = write_report(stored, arguments.output)
    print(f"{findings}\n\n{repr(stored).splitlines()[0]}\nWrote {printable(arguments.output)}")
    return 1 if findings else 0
