"""A whole run in memory: a sequence of merged records, which also reads as columns."""

import copy
import csv
import functools
import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from fp8debug.display import Displayed, Parts, Table
from fp8debug.files import stored
from fp8debug.messages import plural
from fp8debug.numerics.partials import KINDS, Partial
from fp8debug.numerics.record import Record, collision, latest
from fp8debug.runs import encoding
from fp8debug.runs.arguments import each_record
from fp8debug.runs.rows import NO_STEP, Builder, Rows, groups

_LABELS = ("step", "layer", "tensor", "recipe", "quantized", "count")


class Column(NamedTuple):
    """A statistic of every record. `values` is NaN where it is NaN, and where not `logged`."""

    values: np.ndarray
    logged: np.ndarray


class Run(Displayed, Sequence[Record]):
    """A stored run, as `load_run` returns it: a sequence of merged records in step order.

    Records that have no step come last.

    Attributes:
        name: The name of the run's folder.
        headers: Each writer's process, device and versions.
        contexts: The config and the sites of each function that was watched.
        notes: What was lost, replaced or merged in storing the run.
    """

    def __init__(
        self,
        rows: Rows,
        name: str = "",
        headers: Sequence[Mapping[str, Any]] = (),
        notes: Sequence[str] = (),
    ):
        self._rows, self.name, self.headers, self.notes = rows, name, tuple(headers), tuple(notes)
        self.contexts = tuple(rows.contexts)
        self.notes += tuple(collisions(rows))

    def __len__(self) -> int:
        return len(self._rows.index)

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> list[Record]: ...
    def __getitem__(self, index: int | slice) -> Record | list[Record]:
        rows = range(len(self))[index]
        return self._rows.record(rows) if isinstance(rows, int) else [self[row] for row in rows]

    def _parts(self) -> Parts:
        steps = np.unique(self._rows.index["step"])
        steps = steps[steps != NO_STEP]
        ends = " to ".join(map(str, dict.fromkeys([*steps[:1], *steps[-1:]])))
        span = ends and f", {plural('step', len(steps))} {ends}"
        layers = len({layer for layer, _ in self._rows.places})
        title = f"Run of {len(self):,} records: {layers:,} {plural('layer', layers)}{span}"
        kinds = [
            (name, "number" if is_number else "array") for name, is_number in stats(self).items()
        ]
        listed = [Table(("statistic", "type"), kinds, text_columns=2)] if kinds else []
        return [title, *listed, *self.notes]

    def to_pandas(self) -> Any:
        """The run as a table. It needs `fp8debug[pandas]`.

        Returns:
            A `DataFrame` with a row for each record and a column for each statistic, which is NaN
            where that was not logged.
        """
        try:
            import pandas as pd
        except ImportError:
            raise ImportError("to_pandas needs pandas: pip install 'fp8debug[pandas]'.") from None
        columns: dict[str, Any] = self._labels(slice(None))
        columns["step"] = pd.array(columns["step"], dtype="Int64")
        for name, is_number in stats(self).items():
            values = column(self, name).values if is_number else None
            if values is None:
                values = pd.Series(list(arrays(self, name, range(len(self)))), dtype=object)
            columns[_heading(name)] = values
        return pd.DataFrame(columns)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Writes the table of `to_pandas`, with an empty cell where a statistic was not logged.

        A name that starts with `=`, `+`, `-` or `@` gets an apostrophe in front, so that no
        spreadsheet runs it as a formula.

        Args:
            path: The file to write, or its URL.
        """
        names = stats(self)
        numbers = {name: column(self, name) for name, is_number in names.items() if is_number}

        def cells(name: str, rows: slice) -> list[Any]:
            if name in numbers:
                values, logged = (part[rows].tolist() for part in numbers[name])
                return [value if known else "" for value, known in zip(values, logged, strict=True)]
            found = arrays(self, name, range(len(self))[rows])
            return ["" if a is None else f"[{' '.join(map(str, a.tolist()))}]" for a in found]

        as_text = functools.cache(_as_text)
        content = io.BytesIO()
        with io.TextIOWrapper(content, "utf-8", "backslashreplace", newline="") as stream:
            writer = csv.writer(stream)
            writer.writerow([*_LABELS, *(as_text(_heading(name)) for name in names)])
            for start in range(0, len(self), 10_000):
                rows = slice(start, start + 10_000)
                labels = self._labels(rows)
                labels |= {k: list(map(as_text, labels[k])) for k in ("layer", "tensor", "recipe")}
                writer.writerows(
                    zip(*labels.values(), *(cells(n, rows) for n in names), strict=True)
                )
            stream.flush()
            stored.write(path, content.getvalue())

    def _labels(self, rows: slice) -> dict[str, list[Any]]:
        index = self._rows.index[rows]
        places = [self._rows.places[place] for place in index["place"].tolist()]
        layouts = [self._rows.layouts[layout] for layout in index["layout"].tolist()]
        return {
            "step": [None if step == NO_STEP else step for step in index["step"].tolist()],
            "layer": [layer for layer, _ in places],
            "tensor": [tensor for _, tensor in places],
            "recipe": [layout.recipe for layout in layouts],
            "quantized": [layout.quantized for layout in layouts],
            "count": index["count"].tolist(),
        }

    @functools.cached_property
    def _by_layout(self) -> list[tuple[encoding.RecordLayout, np.ndarray]]:
        return [(self._rows.layouts[i], rows) for i, rows in groups(self._rows.index["layout"])]


def collisions(rows: Rows) -> list[str]:
    """A note, if different weights are stored under one name. Only older writers accepted them."""
    merged = f"Their statistics are merged, in {len(rows.collided):,} of the run's records."
    return [f"{collision(rows.record(row))} {merged}" for row in rows.collided[:1]]


def _heading(stat: str) -> str:
    return f"stats.{stat}" if stat in _LABELS else stat


def _as_text(name: str) -> str:
    is_risky = name.lstrip().startswith(("=", "+", "-", "@")) or name.startswith(("\t", "\r"))
    return f"'{name}" if is_risky else name


def as_run(records: Iterable[Record]) -> Run:
    if isinstance(records, Run):
        return records
    builder = Builder()
    builder.extend(part for parts in latest(each_record(records)) for part in parts)
    if (rows := builder.merged()).collided:
        raise ValueError(collision(rows.record(rows.collided[0])))
    return Run(rows)


def stats(run: Run) -> dict[str, bool]:
    """The name of each statistic in the run, and whether its value is one number."""
    found: dict[str, bool] = {}
    for layout, _ in run._by_layout:
        for field in layout.fields:
            found[field.name] = found.get(field.name, True) and field.is_number
    return found


def column(run: Run, name: str, part: int | None = None) -> Column:
    """A statistic that is a number, or with `part` that number of its partial."""
    values, logged = np.full(len(run), np.nan), np.zeros(len(run), bool)
    for layout, rows in run._by_layout:
        field, first, _ = layout.spans().get(name, (None, 0, 0))
        if field is None or not field.is_number or (part is not None and part >= field.numbers):
            continue
        starts = run._rows.index["start"][rows] + first
        numbers = [run._rows.numbers[starts + i] for i in range(field.numbers)]
        if field.arrays or part is not None:
            values[rows] = numbers[part or 0]
        else:
            with np.errstate(all="ignore"):
                values[rows] = KINDS[field.kind].finish(np, *numbers)
        logged[rows] = True
    return Column(values, logged)


def rows_with_array(run: Run, name: str) -> np.ndarray:
    """Which records have a statistic whose partial is an array."""
    found = np.zeros(len(run), bool)
    for layout, rows in run._by_layout:
        found[rows] = any(field.name == name and field.arrays for field in layout.fields)
    return found


def arrays(run: Run, name: str, rows: Iterable[int]) -> Iterator[Any]:
    """The value in these records of a statistic made from arrays, or None where it is not."""
    spans = [layout.spans().get(name) for layout in run._rows.layouts]
    for row in rows:
        _, _, layout, _, _, packed = run._rows.index[row].item()
        field, _, first = spans[layout] or (None, 0, 0)
        if field is None or not field.arrays:
            yield None
        else:
            packed = run._rows.arrays[int(packed)][first : first + field.arrays]
            # A copy, since a few top channels are a view that would keep all of them alive.
            yield copy.copy(Partial(field.kind, tuple(map(encoding.unpack, packed))).value())


def rows_of(run: Run) -> Rows:
    """The storage, for this package's other modules. It is no part of `Run`'s public face."""
    return run._rows
