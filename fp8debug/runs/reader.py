"""Reads a stored run, and decides which parts a resumption has replaced."""

import itertools
import json
import os
import warnings
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fp8debug.messages import printable
from fp8debug.numerics.partials import KINDS, Partial
from fp8debug.runs import encoding
from fp8debug.runs.encoding import Field, Layout
from fp8debug.runs.rows import NO_STEP, Builder
from fp8debug.runs.run import Run

# Callbacks run a step or two out of order. A step that returns after this many was rolled back to.
ROLLBACK = 8


class _Stretch(NamedTuple):
    """Consecutive parts, from `start` on, that one process logged without going back."""

    start: int
    age: tuple[int, int]  # the attempt, and how often it had rolled back
    process: int
    processes: int


def load_run(path: str | os.PathLike[str]) -> Run:
    """The records in a `RunWriter`'s folder, or in one of its files, merged and in step order."""
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"There is no run at {path}. Give the folder of an fd.RunWriter.")
    files = sorted(path.glob("*.jsonl")) if path.is_dir() else [path]
    if not files:
        raise ValueError(
            f"{path} has no *.jsonl files. Give the folder of an fd.RunWriter that was passed "
            "records."
        )
    builder, readers = Builder(), {}
    losses: list[str] = []
    for file in files:
        reader = _Reader(file, builder)
        reader.read()
        losses += reader.losses
        if reader.header and (twin := readers.setdefault(reader.header["id"], reader)) != reader:
            raise ValueError(
                f"{file}, line 1: this is a copy of {twin.path.name}, and would count its records "
                "twice. Move one of them away."
            )
    keep = _current(builder, [s for reader in readers.values() for s in reader.stretches])
    notes = [printable(loss) for loss in losses]
    for note in notes:
        warnings.warn(note, stacklevel=2)
    if replaced := np.unique(builder.keys()[~keep]).size if not keep.all() else 0:
        notes.append(
            f"The run was resumed: {replaced:,} records were logged again, and the later count."
        )
    headers = [reader.header for reader in readers.values()]
    return Run(builder.merged(keep), path.resolve().name, headers, notes)


def _current(builder: Builder, stretches: Sequence[_Stretch]) -> np.ndarray:
    """Which parts count: for each record, those that each process logged last.

    Where the number of processes changed, so did their shares, and all older parts are replaced.
    """
    keep = np.ones(len(builder), bool)
    ages = {age: rank for rank, age in enumerate(sorted({s.age for s in stretches}))}
    if len(ages) < 2 or not len(builder):
        return keep
    lengths = np.diff([s.start for s in stretches], append=len(builder))
    age, process, processes = np.repeat(
        [(ages[s.age], s.process, s.processes) for s in stretches], lengths, axis=0
    ).T

    def largest(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
        found = np.full(labels.max() + 1, -1)
        np.maximum.at(found, labels, values)
        return found[labels]

    keys = builder.keys()
    keep = processes == largest(np.where(age == largest(age, keys), processes, -1), keys)
    shares = np.unique(keys * (process.max() + 1) + process, return_inverse=True)[1]
    return keep & (age == largest(np.where(keep, age, -1), shares))


class _Reader:
    """Adds one file's parts to a builder."""

    def __init__(self, path: Path, builder: Builder):
        self.path, self._builder = path, builder
        self.header: dict[str, Any] = {}
        self.losses: list[str] = []
        self.stretches: list[_Stretch] = []
        self._contexts: dict[int | None, int | None] = {None: None}
        self._layouts: dict[int, tuple[int, tuple[int, int]]] = {}
        self._step: int | None = None
        self._seen: dict[int, int] = {}  # each step, and how many were known when it was last seen

    def read(self) -> None:
        for number, line in self._lines():
            if number == 1:
                self._check_header(line)
            try:
                if number == 1:
                    self.header = line
                    self._begin_stretch()
                elif "layer" in line:
                    self._record(line, number)
                else:
                    self._declaration(line)
            except (LookupError, TypeError, ValueError, OverflowError, zlib.error) as error:
                raise self._damage(number, f"{type(error).__name__}: {error}") from None
        if not self.header and not self.losses:
            self.losses.append(
                f"{self.path} is empty: its writer was killed, or its disk was full."
            )

    def _lines(self) -> Iterator[tuple[int, Any]]:
        decode = json.JSONDecoder().decode
        with self.path.open("rb") as stream:
            for number, line in enumerate(stream, 1):
                try:
                    yield number, decode(line.decode())
                except (ValueError, RecursionError):
                    if line.endswith(b"\n") and stream.read(1):
                        raise self._damage(number, "it is not JSON") from None
                    self.losses.append(
                        f"{self.path}, line {number}: the last line is cut short, as when a run is "
                        "killed. It was left out."
                    )
                    return

    def _damage(self, number: int, why: str) -> ValueError:
        return ValueError(
            f"{self.path}, line {number}: the line is damaged ({why}). Restore the file, or delete "
            "the line to read the rest."
        )

    def _check_header(self, line: Any) -> None:
        if not isinstance(line, dict) or line.get("format") != encoding.FORMAT:
            raise ValueError(
                f"{self.path}, line 1: this is not a file of an fd.RunWriter. Move it out of the "
                "run's folder."
            )
        if line.get("version") != encoding.VERSION:
            raise ValueError(
                f"{self.path}, line 1: the run has format version {line.get('version')!r}, and "
                f"this fp8debug reads version {encoding.VERSION}. For a newer one, upgrade."
            )

    def _begin_stretch(self) -> None:
        attempt, *process = (
            _typed(self.header[k], int) for k in ("attempt", "process", "processes")
        )
        _typed(self.header["id"], str)
        self.stretches.append(
            _Stretch(len(self._builder), (attempt, len(self.stretches)), *process)
        )
        self._seen.clear()

    def _declaration(self, line: dict[str, Any]) -> None:
        if "lost" in line:
            self.losses.append(
                f"{self.path}: {_typed(line['lost'], int):,} records are missing, because they "
                "could not be written. The disk may have been full."
            )
        elif "layout" in line:
            layout = Layout(
                tuple(map(_field, line["fields"])),
                _typed(line["recipe"], str),
                _typed(line["quantized"], bool),
                _typed(line["constant"], bool),
                tuple(_typed(name, str) for name in line["unavailable"]),
                self._contexts[line["context"]],
            )
            self._layouts[line["layout"]] = self._builder.layout(layout), layout.sizes
        else:
            context = _typed(line["value"], dict)
            self._contexts[line["context"]] = self._builder.contexts.index(context)

    def _record(self, line: dict[str, Any], number: int) -> None:
        step, layer, tensor, numbers = line["step"], line["layer"], line["tensor"], line["numbers"]
        layout, sizes = self._layouts[line["layout"]]
        arrays = _arrays(line["arrays"]) if "arrays" in line else ()
        if (
            (len(numbers), len(arrays)) != sizes
            or type(layer) is not str
            or type(tensor) is not str
        ):
            raise ValueError("the record does not fit its layout")
        if step != self._step and step is not None:
            self._move_to(step, number)
        try:
            self._builder.add(step, (layer, tensor), layout, line["count"], numbers, arrays)
        except TypeError:  # Rare, so not looked for beforehand.
            numbers = [encoding.NONFINITE.get(n, n) for n in numbers]
            self._builder.add(step, (layer, tensor), layout, line["count"], numbers, arrays)

    def _move_to(self, step: int, number: int) -> None:
        if _typed(step, int) >= NO_STEP:
            raise OverflowError("the step is too large")
        if len(self._seen) - self._seen.get(step, len(self._seen)) >= ROLLBACK:
            self.losses.append(
                f"{self.path}, line {number}: step {step} comes again after step {self._step}. "
                "This is read as a rollback: what is logged again replaces what was logged before."
            )
            self._begin_stretch()
        self._step = step
        self._seen[step] = len(self._seen) + (step not in self._seen)


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _field(entry: list[Any]) -> Field:
    field = Field(*itertools.starmap(_typed, zip(entry, (str, str, int, int), strict=True)))
    if field.kind not in KINDS:
        raise ValueError(f"unknown kind {field.kind!r}, perhaps of a newer fp8debug")
    if not 0 <= min(field[2:]) <= max(field[2:]) <= 16:
        raise ValueError(f"{field.name} has an impossible size")
    value = Partial(field.kind, (np.ones(4),) * field.arrays or (1.0,) * field.numbers).value()
    if field.arrays and field.numbers != (np.ndim(value) == 0):
        raise ValueError(f"{field.name} has an impossible size")
    return field


def _arrays(entries: list[Any]) -> list[str]:
    for entry in entries:
        if type(entry) is not int:
            encoding.unpack(entry)  # Its checksum shows damage now, while the line is known.
    return [_typed(entries[entry] if type(entry) is int else entry, str) for entry in entries]
