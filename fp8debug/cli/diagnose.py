"""`fp8debug diagnose`: the precision faults of one call, from the shell."""

import argparse

import fp8debug as fd
from fp8debug.cli import factory
from fp8debug.files.stored import locate_page


def add_arguments(parser: argparse.ArgumentParser) -> None:
    factory.add_arguments(parser)
    add = parser.add_argument
    add("--ignore", metavar="PATTERN", help="outputs that are not to be checked")
    add("--device", choices=("cpu", "gpu", "tpu"), help="where it is to run, if not here")
    add("--runs", type=int, help="how many runs the search for roundings may make")
    add("-o", "--output", metavar="FILE", help="also write the findings as an HTML page")


def run(arguments: argparse.Namespace) -> int:
    if arguments.output is not None:
        locate_page(arguments.output)
    with factory.users_code():
        fn, args = factory.load(arguments)
        findings = fd.diagnose(
            fn, *args, ignore=arguments.ignore, device=arguments.device, runs=arguments.runs
        )
    print(findings)
    if arguments.output is not None:
        findings.write(arguments.output, "diagnose")
        print(f"\nWrote {arguments.output}")
    return int(bool(findings))
