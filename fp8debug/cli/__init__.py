"""The `fp8debug` command. Exit status: 0 fine, 1 a finding, 2 bad input.

Each command is a module here with `add_arguments(parser)` and `run(arguments) -> int`. A command
imports JAX inside `run`, so that `--help` and `--version` answer at once.
"""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

import fp8debug
from fp8debug.display import as_text

COMMANDS = {
    "demo": "find and cure a fault, then watch a small transformer train",
    "diagnose": "find what precision costs a model, a loss or a train step, and on which line",
    "compare": "say whether two programs differ by rounding or by a bug, and on which line",
    "check": "find where a function's NaN is born, and check its accuracy and range",
    "report": "explain a stored run: its findings, and one HTML page",
    "diff": "say at which step and layer two stored runs part",
    "validate": "check a YAML config, and say what it will do",
    "scan": "audit a checkpoint's weights, with no model code",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("fp8debug", description="A low-precision debugger for JAX.")
    parser.add_argument("--version", action="version", version=f"fp8debug {fp8debug.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        module = importlib.import_module(f"fp8debug.cli.{name}")
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A layer's name may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return arguments.run(arguments)
    except BrokenPipeError:  # The reader has had enough, as `head` does.
        return 2
    except (ValueError, OSError, ImportError) as error:
        message = as_text(str(error).splitlines())
        print(f"fp8debug {arguments.command}: {message}", file=sys.stderr)
        return 2
