"""`fp8debug check`: the analyses of one call, from the shell."""

import argparse
import contextlib
import dataclasses
import json
import math
import sys
import warnings
from collections.abc import Mapping

import fp8debug as fd
from fp8debug.cli import factory

JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    factory.add_arguments(parser)
    add = parser.add_argument
    add("--print", action="store_true", help="list every operation with its range")
    add("--ops", type=_span, metavar="START:STOP", help="list these operations only")
    add("--layers", metavar="PATTERN", help="list the operations of these layers only")
    add("--accuracy", action="store_true", help="compare with jit and with a higher precision")
    add("--range", metavar="DTYPE", help="check that the values fit a dtype, such as float16")
    add("--ignore", metavar="PATTERN", help="outputs that may hold a NaN or an Inf")
    add("--json", action="store_true", help="print one JSON object")


def _span(text: str) -> range:
    start, colon, stop = text.partition(":")
    with contextlib.suppress(ValueError):
        first = int(start or 0)
        span = range(first, int(stop or sys.maxsize) if colon else first + 1)
        if text and span and first >= 0:
            return span
    raise argparse.ArgumentTypeError(f"{text!r} is not a span of operations, such as 120:140")


def run(arguments: argparse.Namespace) -> int:
    from fp8debug.numerics.arguments import float_dtype

    dtype = None if arguments.range is None else float_dtype(arguments.range)
    found: dict[str, object] = {}
    # What the user's code prints must not get into the JSON.
    printed = sys.stderr if arguments.json else sys.stdout
    with contextlib.redirect_stdout(printed), factory.users_code():
        fn, args = factory.load(arguments)
        if arguments.print or arguments.ops or arguments.layers is not None:
            found["ops"] = fd.trace_ops(fn, *args, ops=arguments.ops, layers=arguments.layers)
        found["origin"] = fd.find_nonfinite(fn, *args, ignore=arguments.ignore)
        passed = {"finite outputs": not found["origin"]}
        if arguments.accuracy:
            found["accuracy"] = accuracy = fd.check_accuracy(fn, *args, ignore=arguments.ignore)
            passed["accuracy"] = accuracy.ok
        if dtype is not None:
            with warnings.catch_warnings(action="ignore", category=fd.RangeWarning):
                found["range"] = ranges = fd.check_range(fn, *args, dtype=dtype)
            passed[f"{dtype}'s range"] = not ranges.first
    ok = all(passed.values())
    if arguments.json:
        document = {"version": JSON_VERSION, "ok": ok, **found}
        print(json.dumps(_plain(document), indent=1, allow_nan=False))
    else:
        found["origin"] = found["origin"] or "Every output is finite."
        if len(passed) > 1:
            told = ", ".join(name for name, is_ok in passed.items() if is_ok == ok)
            print(f"{'Passed' if ok else 'Failed'}: {told}.\n")
        print("\n\n".join(str(found[name]) for name in sorted(found, key="ops".__eq__)))
    return 0 if ok else 1


def _plain(value: object) -> object:
    """As strict JSON holds it: NaN and Inf become the strings "nan" and "inf"."""
    if isinstance(value, fd.RangeReport):
        names = ("dtype", "limit", "first", "peak", "excused", "flushes", "loss_scales", "layers")
        return {name: _plain(getattr(value, name)) for name in (*names, "nonfinite")}
    if isinstance(value, tuple | fd.Trace):
        return [_plain(item) for item in value]
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.repr]
        names += ["ok"] if hasattr(value, "ok") else []
        return {name: _plain(getattr(value, name)) for name in names}
    if isinstance(value, Mapping):
        return {key or "": _plain(item) for key, item in value.items()}
    is_finite = isinstance(value, float) and math.isfinite(value)
    return value if is_finite or isinstance(value, int | str | None) else str(value)
