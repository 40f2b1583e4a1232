"""How a record becomes plain data, and back. docs/run-format.md describes the result.

What many records share (the statistics' names and kinds, the recipe) is a `RecordLayout`. A record
is then a flat list of numbers, which is what lets a million of them load in seconds.
"""

import base64
import json
import math
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from fp8debug.numerics.distribution import BINS
from fp8debug.numerics.partials import Partial
from fp8debug.numerics.record import Context, Record
from fp8debug.runs import limits

T = TypeVar("T")
FORMAT = "fp8debug-run"
VERSION = 3
NONFINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


class Field(NamedTuple):
    """One statistic, and how many of a record's numbers and arrays are its partial.

    Where arrays finish as one number, as `top_channel` does, that is stored too: it is slow to get.
    """

    name: str
    kind: str
    numbers: int
    arrays: int

    @property
    def is_number(self) -> bool:
        return bool(self.numbers or not self.arrays)

    @property
    def most_values(self) -> int:
        """Of one of its arrays. Only channels can outnumber a histogram's bins."""
        return limits.MOST_VALUES if self.kind.startswith("top_channel") else BINS


class RecordLayout(NamedTuple):
    fields: tuple[Field, ...]
    recipe: str
    quantized: bool
    constant: bool
    unavailable: tuple[str, ...]
    context: int | None  # an index into the contexts of the file, or of the run

    def spans(self) -> dict[str, tuple[Field, int, int]]:
        """For each statistic: its field, and where its numbers and its arrays start."""
        spans, numbers, arrays = {}, 0, 0
        for field in self.fields:
            spans[field.name] = field, numbers, arrays
            numbers, arrays = numbers + field.numbers, arrays + field.arrays
        return spans

    @property
    def sizes(self) -> tuple[int, int]:
        return sum(f.numbers for f in self.fields), sum(f.arrays for f in self.fields)


def take_apart(record: Record, context: int | None) -> tuple[RecordLayout, list[float], list[str]]:
    fields, numbers, arrays, size = [], [], [], 0
    packed: dict[bytes, str] = {}  # The channel statistics all hold the same array.
    for name, (kind, values) in record.partials.items():
        if len(values) and getattr(values[0], "ndim", 0):
            finished = Partial(kind, values).value()
            finished = [finished] if isinstance(finished, float) else []
            fields.append(Field(name, kind, len(finished), len(values)))
            numbers += finished
            size += sum(map(np.size, values))
            check_size(size)
            for value in values:
                raw = np.asarray(value, np.float64).tobytes()
                arrays.append(packed.get(raw) or packed.setdefault(raw, _pack(np.frombuffer(raw))))
        else:
            fields.append(Field(name, kind, len(values), 0))
            numbers += map(float, values)
    flags = bool(record.quantized), bool(record.constant)
    layout = RecordLayout(tuple(fields), record.recipe, *flags, tuple(record.unavailable), context)
    return layout, numbers, arrays


def check_size(values: int) -> None:
    if values > limits.MOST_VALUES:
        raise ValueError(f"A record's arrays hold more than {limits.MOST_VALUES:,} values")


def partials_of(
    layout: RecordLayout, numbers: np.ndarray, arrays: Sequence[str]
) -> dict[str, Partial]:
    return {
        name: Partial(
            field.kind,
            tuple(map(unpack, arrays[array : array + field.arrays]))
            or tuple(numbers[number : number + field.numbers]),
        )
        for name, (field, number, array) in layout.spans().items()
    }


def _pack(array: np.ndarray) -> str:
    with np.errstate(over="ignore"):
        narrow = array.astype("<f4")
    stored = narrow if np.array_equal(narrow, array, equal_nan=True) else array.astype("<f8")
    return f"f{stored.itemsize}:{base64.b64encode(zlib.compress(stored.tobytes(), 1)).decode()}"


def unpack(text: str, most: int = limits.MOST_VALUES) -> np.ndarray:
    dtype, inflater = np.dtype({"f4:": "<f4", "f8:": "<f8"}[text[:3]]), zlib.decompressobj()
    raw = inflater.decompress(base64.b64decode(text[3:]), most * dtype.itemsize + 1)
    if not inflater.eof:
        raise ValueError(f"an array is cut short, or has more than {most:,} values")
    return np.frombuffer(raw, dtype).astype(np.float64)


def spelt(number: float) -> float | int | str:
    """A number as strict JSON can hold it, and no longer than it need be."""
    if math.isfinite(number):
        is_whole = number.is_integer() and 0 < abs(number) < 2**53
        return int(number) if is_whole else number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def once_for_each(work: Callable[[Context], T]) -> Callable[[Context | None], T | None]:
    """For work on a context that many records share, and that is too large to read for each."""
    recent: dict[int, tuple[Context, T]] = {}  # Holds each context, so that its id stays its own.

    def cached(context: Context | None) -> T | None:
        if context is None:
            return None
        if (known := recent.get(id(context))) is None:
            if len(recent) >= 16:
                recent.clear()
            known = recent[id(context)] = context, work(context)
        return known[1]

    return cached


def numbering(distinct: list[Context]) -> Callable[[Context | None], int | None]:
    """What gives a context's index in `distinct`, to which it adds a new one as plain data."""
    by_text: dict[str, int] = {}

    def index(context: Context) -> int:
        text = json.dumps(dict(context), default=str)
        if text not in by_text:
            by_text[text] = len(distinct)
            distinct.append(json.loads(text, parse_constant=str))
        return by_text[text]

    return once_for_each(index)
