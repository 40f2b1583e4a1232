"""`fp8debug compare`: whether two programs differ by rounding or by a fault, from the shell."""

import argparse

import fp8debug as fd
from fp8debug.cli import factory
from fp8debug.debug.compare.limits import AGREE
from fp8debug.files.stored import locate_page


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("factory", help="package.module:name or file.py:name; it returns (reference, candidate)")
    allowed = "the relative error that rounding may cause (default: %(default)s)"
    add("--tolerance", type=float, default=AGREE, help=allowed)
    add("-o", "--output", metavar="FILE", help="also write the findings as an HTML page")


def run(arguments: argparse.Namespace) -> int:
    if arguments.output is not None:
        locate_page(arguments.output)
    with factory.users_code():
        match factory.result_of(arguments.factory):
            case (reference, candidate) if callable(reference) and callable(candidate):
                findings = fd.compare(reference, candidate, tolerance=arguments.tolerance)
            case _:
                raise ValueError(
                    f"{arguments.factory} must return two callables without arguments."
                )
    print(findings)
    if arguments.output is not None:
        findings.write(arguments.output, "comparison")
        print(f"\nWrote {arguments.output}")
    return int(bool(findings))
