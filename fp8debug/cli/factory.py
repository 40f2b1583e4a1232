"""What the commands about one call share: `module:factory`, and where its arguments come from."""

import argparse
import contextlib
import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import fp8debug as fd
from fp8debug.messages import nearest

Example = tuple[Callable[..., object], tuple[object, ...]]  # a function and its arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("factory", help="package.module:name or file.py:name; it returns (function, arguments)")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--inputs", metavar="FILE", help="use the arguments that fd.guard saved")
    source("--random-inputs", action="store_true", help="use random arguments like the example's")
    add("--seed", type=int, help="for --random-inputs (default: 0)")


def load(arguments: argparse.Namespace) -> Example:
    """The function and its arguments. Call it under `users_code`."""
    if arguments.seed is not None and not arguments.random_inputs:
        raise ValueError("--seed has no effect without --random-inputs.")
    fn, args = _example(arguments.factory)
    if arguments.inputs is not None:
        return fn, fd.load_inputs(arguments.inputs, args)
    return fn, fd.random_inputs(args, arguments.seed or 0) if arguments.random_inputs else args


@contextlib.contextmanager
def users_code() -> Iterator[None]:
    """A crash is bad input, not a finding. Its traceback helps if the user's code is in it."""
    try:
        yield
    except Exception as error:
        raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
        if raised_in.startswith(str(Path(__file__).parents[1]) + os.sep):
            raise ValueError(str(error)) from None
        traceback.print_exc()
        raise ValueError(f"The check stopped at the {type(error).__name__} above.") from None


def result_of(target: str) -> object:
    """What the factory returns."""
    place, _, name = target.rpartition(":")
    if not place or not name:
        raise ValueError(f"{target!r} is neither package.module:factory nor file.py:factory.")
    module = _module(place)
    if not callable(factory := getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise ValueError(f"{place} has no function {name!r}. {nearest(name, functions)}")
    return factory()


def _example(target: str) -> Example:
    match result_of(target):
        case (fn, tuple() | list() as args) if callable(fn):
            return fn, tuple(args)
        case _:
            raise ValueError(f"{target} must return a function and a tuple of example arguments.")


def _module(place: str) -> ModuleType:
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
