"""`fp8debug check`: the analyses of one call, from the shell."""

import argparse
import contextlib
import dataclasses
import importlib
import importlib.util
import json
import math
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import fp8debug as fd
from fp8debug.messages import nearest

JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("factory", help="package.module:name or file.py:name; it returns (function, arguments)")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--inputs", metavar="FILE", help="use the arguments that fd.guard saved")
    source("--random-inputs", action="store_true", help="use random arguments like the example's")
    add("--seed", type=int, help="for --random-inputs (default: 0)")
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
    from fp8debug.analysis.float16.ranges import float_dtype

    if arguments.seed is not None and not arguments.random_inputs:
        raise ValueError("--seed has no effect without --random-inputs.")
    dtype = None if arguments.range is None else float_dtype(arguments.range)
    found: dict[str, Any] = {}
    # What the user's code prints must not get into the JSON.
    with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout), _users_code():
        fn, args = _example(arguments.factory)
        if arguments.inputs is not None:
            args = fd.load_inputs(arguments.inputs, args)
        elif arguments.random_inputs:
            args = fd.random_inputs(args, arguments.seed or 0)
        if arguments.print or arguments.ops or arguments.layers is not None:
            found["ops"] = fd.trace_ops(fn, *args, ops=arguments.ops, layers=arguments.layers)
        found["origin"] = fd.find_nonfinite(fn, *args, ignore=arguments.ignore)
        if arguments.accuracy:
            found["accuracy"] = fd.check_accuracy(fn, *args)
        if dtype is not None:
            with warnings.catch_warnings(action="ignore", category=fd.RangeWarning):
                found["range"] = fd.check_range(fn, *args, dtype=dtype)
    is_finding = bool(
        found["origin"]
        or ("accuracy" in found and not found["accuracy"].ok)
        or ("range" in found and found["range"].first)
    )
    if arguments.json:
        document = {"version": JSON_VERSION, "ok": not is_finding, **found}
        print(json.dumps(_plain(document), indent=1, allow_nan=False))
    else:
        found["origin"] = found["origin"] or "Every output is finite."
        print("\n\n".join(map(str, found.values())))
    return int(is_finding)


@contextlib.contextmanager
def _users_code() -> Iterator[None]:
    """A crash is bad input, not a finding. Its traceback helps if the user's code is in it."""
    try:
        yield
    except Exception as error:
        raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
        if raised_in.startswith(str(Path(__file__).parents[1]) + os.sep):
            raise ValueError(str(error)) from None
        traceback.print_exc()
        raise ValueError(f"The check stopped at the {type(error).__name__} above.") from None


def _example(target: str) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    place, _, name = target.rpartition(":")
    if not place or not name:
        raise ValueError(f"{target!r} is neither package.module:factory nor file.py:factory.")
    module = _module(place)
    if not callable(factory := getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise ValueError(f"{place} has no function {name!r}. {nearest(name, functions)}")
    match factory():
        case (fn, tuple() | list() as args) if callable(fn):
            return fn, tuple(args)
        case _:
            raise ValueError(f"{target} must return a function and a tuple of example arguments.")


def _module(place: str) -> Any:
    """Imports it as `python file.py` or `python -m` would find it and its neighbours."""
    if not place.endswith(".py"):
        sys.path.insert(0, os.getcwd())
        try:
            return importlib.import_module(place)
        except ModuleNotFoundError as error:
            if not f"{place}.".startswith(f"{error.name}."):
                raise
            raise ValueError(f"There is no module {place!r} to import from here.") from None
    path = Path(place).absolute()
    spec = importlib.util.spec_from_file_location(f"_checked_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise ValueError(f"There is no file {place}.")
    sys.path.insert(0, str(path.parent))
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _plain(value: Any) -> Any:
    """As strict JSON holds it: NaN and Inf become the strings "nan" and "inf"."""
    from fp8debug.analysis.float16.range_report import RangeReport
    from fp8debug.analysis.nonfinite.trace import Trace

    if isinstance(value, RangeReport):
        names = ("dtype", "limit", "first", "peak", "excused", "flushes", "loss_scales", "layers")
        return {name: _plain(getattr(value, name)) for name in (*names, "nonfinite")}
    if isinstance(value, tuple | Trace):
        return [_plain(item) for item in value]
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.repr]
        names += ["ok"] if hasattr(value, "ok") else []
        return {name: _plain(getattr(value, name)) for name in names}
    if isinstance(value, Mapping):
        return {key or "": _plain(item) for key, item in value.items()}
    is_finite = isinstance(value, float) and math.isfinite(value)
    return value if is_finite or isinstance(value, int | str | None) else str(value)
