"""Reads a stored run, and says what of it was lost."""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import warnings
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, TypeVar

import numpy as np

from fp8debug.files import stored
from fp8debug.messages import plural, printable
from fp8debug.numerics.partials import KINDS, Partial
from fp8debug.numerics.record import Where
from fp8debug.runs import encoding, limits
from fp8debug.runs.encoding import Field, RecordLayout
from fp8debug.runs.prefix import under
from fp8debug.runs.resumption import Stretch, abandoned, current
from fp8debug.runs.rollbacks import Rollbacks
from fp8debug.runs.rows import NO_STEP, Builder
from fp8debug.runs.run import Run, collisions, rows_of

T = TypeVar("T")
_decode = json.JSONDecoder().decode  # Unlike json.loads, it guesses no encoding for each line.


class _Found:
    """What a run's files hold, in the order read."""

    def __init__(self, apart: bool = False) -> None:
        self.apart = apart  # whether each process's layers get a prefix
        self.builder = Builder()
        self.stretches: list[Stretch] = []
        self.losses: list[str] = []


def load_run(path: str | os.PathLike[str]) -> Run:
    """Reads a stored run, and merges the records of its microbatches and processes.

    It warns of records that were lost, such as a last line that a crash cut short.

    A gap in a writer's segments warns too. Lines carry no checksum, so a changed digit goes
    unnoticed, as does the loss of a writer's last segments.

    A weight that comes again counts once. Two differ if their sizes do, or a statistic that both
    have by more than 1 in 10,000; where they share statistics of the values alone, only those are
    compared. If the weights of two processes differ, it warns, and every layer gets the prefix
    `process<n>/`.

    Args:
        path: The folder of a `RunWriter`, or one of its files, as a path or an fsspec URL.

    Returns:
        The records in step order. The run's `notes` say what was lost or replaced.

    Raises:
        FileNotFoundError: If there is nothing at `path`.
        ValueError: If a file is damaged or has a newer format. It names the file and the line.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> model = fd.collect(lambda p, x: x @ p["proj"], fd.Watch(["cur_amax"]))
        >>> with fd.RunWriter("run") as writer:
        ...     for step in range(3):
        ...         _, snapshot = model({"proj": jnp.eye(4)}, jnp.ones((2, 4)) * step, step=step)
        ...         writer(snapshot.records())
        >>> [r.stats["cur_amax"] for r in fd.load_run("run") if r.tensor == "activation"]
        [0.0, 1.0, 2.0]
    """
    path = stored.locate(path)
    run, notes = _load(path, _Found())
    if rows_of(run).collided and len({header["process"] for header in run.headers}) > 1:
        run, notes = _load(path, _Found(apart=True))
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return run


def _load(path: stored.Location, found: _Found) -> tuple[Run, list[str]]:
    """The run, and those of its notes that are worth a warning."""
    files, readers = _files(path), dict[str, _Reader]()
    builder, losses = found.builder, found.losses
    for file, stream in zip(files, stored.open_each(files), strict=True):
        with stream:
            lines = _lines(file, stream, losses)
            known = len(losses)
            if first := next(lines, None):
                header = _header(file, *first)
                if header["id"] not in readers:
                    readers[header["id"]] = _Reader(header, found)
                readers[header["id"]].read(file, header["segment"], lines)
            elif len(losses) == known:
                losses.append(f"{file} is empty: its writer was killed, or its disk was full.")
    keep, replaced = current(builder.parts().index, found.stretches)
    left = abandoned(builder.parts().index, found.stretches, keep)
    try:
        rows = dataclasses.replace(builder.merged(keep), abandoned=left)
    except ValueError as error:
        raise ValueError(f"The parts of a record in {path} cannot be merged: {error}") from None
    notes = [printable(loss) for loss in losses]
    if found.apart:
        notes.append(
            "The processes logged different weights under one name, so nothing of theirs is "
            "merged: each one's layers are under process0/, process1/ and so on."
        )
    headers = [reader.header for reader in readers.values()]
    return Run(rows, path.resolve().name, headers, notes + replaced), notes + collisions(rows)


def opening(file: stored.Location) -> Run:
    """The first call in a writer's first file, as far as it can be read."""
    found, headers = _Found(), []
    with next(stored.open_each([file])) as stream, contextlib.suppress(ValueError, StopIteration):
        lines = itertools.islice(_lines(file, stream, found.losses), limits.OPENING_LINES)
        headers.append(_header(file, *next(lines)))
        _Reader(headers[0], found).read(file, 0, _of_one_call(lines))
    return Run(found.builder.merged(), headers=headers)


def _of_one_call(lines: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    seen: dict[str, object] = {}  # each tensor's step
    for number, line in lines:
        if isinstance(line, dict) and "step" in line:
            place = repr((line.get("layer"), line.get("tensor")))
            if place in seen or line["step"] != next(iter(seen.values()), line["step"]):
                return
            seen[place] = line["step"]
        yield number, line


def _files(path: stored.Location) -> list[stored.Location]:
    if not path.exists():
        raise FileNotFoundError(f"There is no run at {path}. Give the folder of an fd.RunWriter.")
    if not path.is_dir():
        return [path]
    if files := [file for file in path.iterdir() if file.name.endswith(".jsonl")]:
        return sorted(files, key=str)
    folders = (child for child in sorted(path.iterdir(), key=str) if child.is_dir())
    holds_run = lambda folder: any(file.name.endswith(".jsonl") for file in folder.iterdir())
    if inner := next(filter(holds_run, folders), None):
        raise ValueError(f"{path} has no *.jsonl files. Give one run's folder, such as {inner}.")
    raise ValueError(
        f"{path} has no *.jsonl files. Give the folder of an fd.RunWriter that was passed records."
    )


def _lines(file: stored.Location, stream: BinaryIO, losses: list[str]) -> Iterator[tuple[int, Any]]:
    filled = ((number, line) for number, line in enumerate(stream, 1) if not line.isspace())
    for number, line in filled:
        try:
            value = _decode(line.decode())
        except (ValueError, RecursionError):
            if next(filled, None):
                if number == 1:
                    raise _foreign(file, number) from None
                raise _damage(file, number, "it is not JSON") from None
            losses.append(
                f"{file}, line {number}: the last line is cut short, as when a run is killed. It "
                "was left out."
            )
            return
        yield number, value


def _damage(file: stored.Location, number: int, why: str) -> ValueError:
    return ValueError(
        f"{file}, line {number}: the line is damaged ({why}). Restore the file, or delete the line "
        "to read the rest."
    )


def _foreign(file: stored.Location, number: int) -> ValueError:
    return ValueError(
        f"{file}, line {number}: this is not a file of an fd.RunWriter, or its header is damaged. "
        "Give a run's folder, with no other *.jsonl file in it."
    )


def _header(file: stored.Location, number: int, line: Any) -> dict[str, Any]:
    if not isinstance(line, dict) or line.get("format") != encoding.FORMAT:
        raise _foreign(file, number)
    stored.check_version(file, "run", line.get("version"), encoding.VERSION)
    header = {"segment": 0} | line  # Format 1 has no segments.
    kinds = {"id": str} | dict.fromkeys(["segment", "attempt", "process", "processes"], int)
    for key, kind in kinds.items():
        if type(header.get(key)) is not kind or (kind is int and header[key] < 0):
            raise _damage(file, number, f"its {key} is {header.get(key)!r}")
    return header


class _Reader:
    """Adds the parts in one writer's segments to a builder."""

    def __init__(self, header: dict[str, Any], found: _Found):
        self.header = header
        self._builder, self._stretches, self._losses = found.builder, found.stretches, found.losses
        self._file: stored.Location
        self._prefix = f"process{header['process']}" if found.apart else ""
        self._segment, self._rollbacks = -1, Rollbacks()
        self._contexts: dict[int | None, int | None] = {None: None}
        self._layouts: dict[int, tuple[int, tuple[int, int], list[int], int | None]] = {}
        self._origin: tuple[int | None, int, int | None] = None, 0, None  # step, rollbacks, context
        self._call: set[Where] = set()  # the tensors of the call being read

    def read(self, file: stored.Location, segment: int, lines: Iterator[tuple[int, Any]]) -> None:
        if segment <= self._segment:
            raise ValueError(
                f"{file}, line 1: this is a copy of {self._file.name} or of a segment before it, "
                "and would count its records twice. Move it away. If it was renamed, give it a "
                "name that sorts in the order of the segments."
            )
        if missing := segment - self._segment - 1:
            self._losses.append(
                f"{missing:,} {plural('segment', missing)} before {file} cannot be found, so "
                "records are missing."
            )
        self._file, self._segment = file, segment
        self._begin_stretch(len(self._builder), 0, 0)
        for number, line in lines:
            try:
                if "layer" in line:
                    self._record(line)
                else:
                    self._declaration(line)
            except (LookupError, TypeError, ValueError, OverflowError, zlib.error) as error:
                raise _damage(file, number, f"{type(error).__name__}: {error}") from None
        self._end_call()

    def _begin_stretch(self, start: int, inner: int, rollbacks: int) -> None:
        attempt, *process = (self.header[key] for key in ("attempt", "process", "processes"))
        self._stretches.append(Stretch(start, attempt, inner, rollbacks, *process))

    def _end_call(self) -> None:
        step, rollbacks, _ = self._origin
        if step is not None and self._call:
            age = self._rollbacks.attempt(step, self._call, rollbacks), rollbacks
            if age != self._stretches[-1].age[1:]:
                self._begin_stretch(len(self._builder) - len(self._call), *age)
        self._call = set()

    def _declaration(self, line: dict[str, Any]) -> None:
        if "lost" in line:
            self._losses.append(
                f"{self._file}: {_typed(line['lost'], int):,} records are missing, because they "
                "could not be written. The disk may have been full, or the store out of reach."
            )
        elif "layout" in line:
            layout = RecordLayout(
                tuple(map(_field, line["fields"])),
                _typed(line["recipe"], str),
                _typed(line["quantized"], bool),
                _typed(line["constant"], bool),
                tuple(_typed(name, str) for name in line["unavailable"]),
                self._contexts[line["context"]],
            )
            most = [field.most_values for field in layout.fields for _ in range(field.arrays)]
            index = self._builder.layout(layout)
            self._layouts[line["layout"]] = index, layout.sizes, most, layout.context
        else:
            context = _typed(line["value"], dict)
            context = under(self._prefix, context) if self._prefix else context
            self._contexts[line["context"]] = self._builder.context(context)

    def _record(self, line: dict[str, Any]) -> None:
        step, layer, tensor, numbers = line["step"], line["layer"], line["tensor"], line["numbers"]
        layout, sizes, most, context = self._layouts[line["layout"]]
        arrays = _arrays(line["arrays"], most) if "arrays" in line else ()
        if (
            (len(numbers), len(arrays)) != sizes
            or type(layer) is not str
            or type(tensor) is not str
        ):
            raise ValueError("the record does not fit its layout")
        place = f"{self._prefix}/{layer}" if self._prefix else layer, tensor
        origin = step, line.get("rollbacks", 0), context
        if origin != self._origin or place in self._call:
            _typed(origin[1], int)
            if step is not None and _typed(step, int) >= NO_STEP:
                raise OverflowError("the step is too large")
            self._end_call()
            self._origin = origin
        self._call.add(place)
        try:
            self._builder.add((step, place, layout, line["count"], numbers, arrays))
        except TypeError:  # Rare, so not looked for beforehand.
            numbers = [encoding.NONFINITE.get(n, n) for n in numbers]
            self._builder.add((step, place, layout, line["count"], numbers, arrays))


def _typed(value: object, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _field(entry: list[object]) -> Field:
    name, kind, numbers, arrays = entry
    field = Field(_typed(name, str), _typed(kind, str), _typed(numbers, int), _typed(arrays, int))
    if field.kind not in KINDS:
        raise ValueError(f"unknown kind {field.kind!r}, perhaps of a newer fp8debug")
    if not 0 <= min(field[2:]) <= max(field[2:]) <= 16:
        raise ValueError(f"{field.name} has an impossible size")
    value = Partial(field.kind, (np.ones(4),) * field.arrays or (1.0,) * field.numbers).value()
    if field.arrays and field.numbers != (np.ndim(value) == 0):
        raise ValueError(f"{field.name} has an impossible size")
    return field


def _arrays(entries: list[object], sizes: Sequence[int]) -> list[str]:
    """Each is unpacked to show damage now, while the line is known."""
    texts = [_typed(entries[entry] if type(entry) is int else entry, str) for entry in entries]
    size_of, total = functools.cache(lambda *array: encoding.unpack(*array).size), 0
    for text, most in zip(texts, sizes, strict=True):
        encoding.check_size(total := total + size_of(text, most))
    return texts
