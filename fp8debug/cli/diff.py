"""`fp8debug diff A B`: at which step and layer two stored runs part."""

import argparse

from fp8debug.cli.report import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the folder of an fd.RunWriter")
    parser.add_argument("b", metavar="B", help="another, logged with the same rules")
    parser.add_argument(
        "--rtol", type=float, default=1e-4, help="the relative difference to allow (default: 1e-4)"
    )


def run(arguments: argparse.Namespace) -> int:
    from fp8debug.report.diff import diff_runs

    comparison = diff_runs(load(arguments.a), load(arguments.b), rtol=arguments.rtol)
    print(comparison)
    return 1 if comparison.first else 0
