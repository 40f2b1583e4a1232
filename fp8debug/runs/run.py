"""A whole run in memory: a sequence of merged records, which also reads as columns."""

import csv
import functools
import io
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, overload

import numpy as np

from fp8debug.display import Displayed, Parts, Table
from fp8debug.files import stored
from fp8debug.messages import plural
from fp8debug.numerics.record import Record, collision, each_record, latest
from fp8debug.runs.rows import NO_STEP, Builder, Rows

if TYPE_CHECKING:
    import pandas as pd

_LABELS = ("step", "layer", "tensor", "recipe", "quantized", "count")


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
        headers: Sequence[Mapping[str, object]] = (),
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
        stats = self._rows.stats.items()
        kinds = [(name, "number" if is_number else "array") for name, is_number in stats]
        listed = [Table(("statistic", "type"), kinds, text_columns=2)] if kinds else []
        return [title, *listed, *self.notes]

    def to_pandas(self) -> "pd.DataFrame":
        """The run as a table. It needs `fp8debug[pandas]`.

        Returns:
            A `DataFrame` with a row for each record and a column for each statistic, which is NaN
            where that was not logged.
        """
        try:
            import pandas as pd
        except ImportError:
            raise ImportError("to_pandas needs pandas: pip install 'fp8debug[pandas]'.") from None
        rows, labels = self._rows, self._labels(slice(None))
        arrays = lambda name: pd.Series([*rows.arrays(name, range(len(self)))], dtype=object)
        stats = {
            _heading(name): rows.column(name).values if is_number else arrays(name)
            for name, is_number in rows.stats.items()
        }
        return pd.DataFrame({**labels, "step": pd.array(labels["step"], dtype="Int64"), **stats})

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Writes the table of `to_pandas`, with an empty cell where a statistic was not logged.

        A name that starts with `=`, `+`, `-` or `@` gets an apostrophe in front, so that no
        spreadsheet runs it as a formula.

        Args:
            path: The file to write, or its URL.
        """
        names = self._rows.stats
        numbers = {name: self._rows.column(name) for name in names if names[name]}

        def cells(name: str, rows: slice) -> list[float | str]:
            if name in numbers:
                values, logged = (part[rows].tolist() for part in numbers[name])
                return [value if known else "" for value, known in zip(values, logged, strict=True)]
            found = self._rows.arrays(name, range(len(self))[rows])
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

    def _labels(self, rows: slice) -> dict[str, list[int | str | None]]:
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
    for part in itertools.chain.from_iterable(latest(each_record(records))):
        builder.add(builder.encoded(part))
    if (rows := builder.merged()).collided:
        raise ValueError(collision(rows.record(rows.collided[0])))
    return Run(rows)


def rows_of(run: Run) -> Rows:
    """The storage, for this package's other modules. It is no part of `Run`'s public face."""
    return run._rows
