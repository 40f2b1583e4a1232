"""`fp8debug diff A B`: at which step and layer two stored runs part."""

import argparse

from fp8debug.cli.report import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the folder or URL of an fd.RunWriter")
    parser.add_argument("b", metavar="B", help="another, logged with the same rules")
    parser.add_argument(
        "--rtol", type=float, default=1e-4, help="the relative difference to allow (default: 1e-4)"
    )
    parser.add_argument(
        "--same-steps",
        action="store_true",
        help="also exit with 1 if one run has steps that the other lacks, as when it stopped early",
    )


def run(arguments: argparse.Namespace) -> int:
    from fp8debug.report.diff import diff_runs

    comparison = diff_runs(load(arguments.a), load(arguments.b), rtol=arguments.rtol)
    print(comparison)
    return 1 if comparison.first or (arguments.same_steps and comparison.unshared) else 0
