"""Records as columns of numbers, about 150 bytes each, and their merging in bulk."""

import array
import collections
import copy
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fp8debug.numerics.partials import KINDS, Partial
from fp8debug.numerics.record import Context, Record, Where, join
from fp8debug.runs import encoding
from fp8debug.runs.encoding import RecordLayout

NO_STEP = 2**63 - 1  # sorts last
# The kinds whose merge takes whole columns. Any other is merged a record at a time.
_ELEMENTWISE = {"max", "min", "sum", "norm", "mean", "ratio", "percent", "range", "decibels"}
ROW = np.dtype(
    [(name, np.int64) for name in ("step", "place", "layout", "count", "start", "arrays")]
)
# A part's step, tensor, layout and count, and then its numbers and its packed arrays.
Encoded = tuple[int | None, Where, int, int, list[float], Sequence[str]]


class Column(NamedTuple):
    """A statistic of every record. `values` is NaN where it is NaN, and where not `logged`."""

    values: np.ndarray
    logged: np.ndarray


@dataclasses.dataclass(frozen=True)
class Rows:
    """`index` has a `ROW` for each record, which points into the other fields."""

    index: np.ndarray
    places: Sequence[Where]  # in the order first seen
    layouts: Sequence[RecordLayout]
    contexts: Sequence[Context]
    numbers: np.ndarray  # all records' numbers, end to end
    packed: Sequence[Sequence[str]]  # the arrays of those that have any
    collided: Sequence[int] = ()  # the rows in which different constant tensors were merged
    abandoned: Sequence[int] = ()  # the steps that the run went back from, and has not logged again

    def record(self, row: int) -> Record:
        step, place, layout, count, start, arrays = self.index[row].item()
        layout = self.layouts[layout]
        numbers = self.numbers[start : start + layout.sizes[0]]
        return Record(
            None if step == NO_STEP else step,
            *self.places[place],
            partials=encoding.partials_of(layout, numbers, self.packed[int(arrays)]),
            count=count,
            recipe=layout.recipe,
            quantized=layout.quantized,
            constant=layout.constant,
            unavailable=layout.unavailable,
            context=None if layout.context is None else self.contexts[layout.context],
        )

    @functools.cached_property
    def by_layout(self) -> list[tuple[RecordLayout, np.ndarray]]:
        return [(self.layouts[i], rows) for i, rows in groups(self.index["layout"])]

    @functools.cached_property
    def stats(self) -> dict[str, bool]:
        """The name of each statistic, and whether its value is one number."""
        found: dict[str, bool] = {}
        for field in (field for layout, _ in self.by_layout for field in layout.fields):
            found[field.name] = found.get(field.name, True) and field.is_number
        return found

    def column(self, name: str, part: int | None = None) -> Column:
        """A statistic that is a number, or with `part` that number of its partial."""
        values, logged = np.full(len(self.index), np.nan), np.zeros(len(self.index), bool)
        for layout, rows in self.by_layout:
            field, first, _ = layout.spans().get(name, (None, 0, 0))
            if field is None or not field.is_number or (part is not None and part >= field.numbers):
                continue
            starts = self.index["start"][rows] + first
            numbers = [self.numbers[starts + i] for i in range(field.numbers)]
            if field.arrays or part is not None:
                values[rows] = numbers[part or 0]
            else:
                with np.errstate(all="ignore"):
                    values[rows] = KINDS[field.kind].finish(np, *numbers)
            logged[rows] = True
        return Column(values, logged)

    def has_array(self, name: str) -> np.ndarray:
        """Which records have a statistic whose partial is an array."""
        has = [any(f.name == name and f.arrays for f in layout.fields) for layout in self.layouts]
        return np.array(has, bool)[self.index["layout"]]

    def arrays(self, name: str, rows: Iterable[int]) -> Iterator[np.ndarray | None]:
        """The value in these records of a statistic made from arrays, or None where it is not."""
        spans = [layout.spans().get(name) for layout in self.layouts]
        for row in rows:
            _, _, layout, _, _, arrays = self.index[row].item()
            field, _, first = spans[layout] or (None, 0, 0)
            if field is None or not field.arrays:
                yield None
            else:
                packed = self.packed[int(arrays)][first : first + field.arrays]
                # A copy, since a few top channels are a view that would keep all of them alive.
                yield copy.copy(Partial(field.kind, tuple(map(encoding.unpack, packed))).value())


class Builder:
    """Gathers the parts of records, and then merges them."""

    def __init__(self) -> None:
        self._index = array.array("q")
        self._numbers = array.array("d")
        self._places: dict[Where, int] = {}
        self._layouts: dict[RecordLayout, int] = {}
        self._contexts: list[Context] = []
        self._packed: list[Sequence[str]] = [()]
        self.context = encoding.numbering(self._contexts)

    def __len__(self) -> int:
        return len(self._index) // len(ROW.names or ())

    def emptied(self) -> "Builder":
        """A builder without parts, which takes those that this one has `encoded`."""
        other = Builder()
        other._layouts, other._contexts, other.context = self._layouts, self._contexts, self.context
        return other

    def layout(self, layout: RecordLayout) -> int:
        return self._layouts.setdefault(layout, len(self._layouts))

    def add(self, part: Encoded) -> None:
        step, place, layout, count, numbers, arrays = part
        start = len(self._numbers)
        self._numbers.fromlist(numbers)
        if arrays:
            self._packed.append(arrays)
        where = self._places.setdefault(place, len(self._places))
        step = NO_STEP if step is None else step
        last = len(self._packed) - 1 if arrays else 0
        self._index.fromlist([step, where, layout, count, start, last])

    def encoded(self, record: Record) -> Encoded:
        layout, numbers, arrays = encoding.take_apart(record, self.context(record.context))
        place = record.layer, record.tensor
        return record.step, place, self.layout(layout), int(record.count), numbers, arrays

    def parts(self) -> Rows:
        """A view of what has been added. Nothing more can be, while it lives."""
        index, numbers = np.frombuffer(self._index, ROW), np.frombuffer(self._numbers)
        places, layouts = list(self._places), list(self._layouts)
        return Rows(index, places, layouts, self._contexts, numbers, self._packed)

    def merged(self, keep: np.ndarray | None = None) -> Rows:
        """What `record.merge` gives for the parts to `keep`, in step order. Ends the building."""
        rows = self.parts()
        keys = keys_of(rows.index)
        parts = np.arange(len(keys)) if keep is None else np.flatnonzero(keep)
        parts = parts[np.argsort(keys[parts], kind="stable")]
        starts = np.flatnonzero(np.diff(keys[parts], prepend=-1))
        sizes = np.diff(starts, append=len(parts))
        heads, arrival = parts[starts], parts[starts]

        odd = _needs_join(rows, np.repeat(heads, sizes), parts)
        slow = np.logical_or.reduceat(odd, starts) & (sizes > 1)
        collided, anew = np.zeros(len(heads), bool), list[Encoded]()
        for i in np.flatnonzero(slow):
            record, collided[i] = _joined(rows, parts[starts[i] : starts[i] + sizes[i]])
            heads[i] = len(self) + len(anew)
            anew.append(self.encoded(record))
        del rows  # so that the columns can grow
        for part in anew:
            self.add(part)

        rows = self.parts()
        waiting = np.flatnonzero(~slow)
        for nth in range(1, sizes.max(initial=0)):
            waiting = waiting[sizes[waiting] > nth]
            _absorb(rows, heads[waiting], parts[starts[waiting] + nth])
        order = np.lexsort((arrival, rows.index["step"][heads]))
        index, collided = rows.index[heads[order]], np.flatnonzero(collided[order]).tolist()
        return dataclasses.replace(rows, index=index, collided=collided)


def keys_of(index: np.ndarray) -> np.ndarray:
    """A small integer for each part, the same for all parts of one record."""
    step, place = index["step"], index["place"]
    keys = np.unique(step, return_inverse=True)[1] * (place.max(initial=0) + 1) + place
    keys = np.where(step == NO_STEP, -1 - np.arange(len(index)), keys)
    return np.unique(keys, return_inverse=True)[1]


def _joined(rows: Rows, parts: np.ndarray) -> tuple[Record, bool]:
    """One record, whose arrays must stay within the limit, and whether it was a collision."""

    def one_by_one() -> Iterator[Record]:
        sizes = collections.Counter[str]()
        for record in map(rows.record, parts):
            for name, partial in record.partials.items():
                sizes[name] = max(sizes[name], sum(v.size for v in partial.values if v.ndim))
            encoding.check_size(sizes.total())
            yield record

    whole = join(one_by_one())
    return whole, rows.layouts[int(rows.index["layout"][parts[0]])].constant and not whole.constant


def _needs_join(rows: Rows, heads: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """Which parts have arrays, or another layout than their heads, or are constants that vary."""
    index, bits = rows.index, rows.numbers.view(np.int64)  # As bits, NaN equals NaN.
    has_arrays = np.array([layout.sizes[1] for layout in rows.layouts], bool)
    layouts = index["layout"][parts]
    odd = (layouts != index["layout"][heads]) | has_arrays[layouts]
    later = np.flatnonzero(~odd & (parts != heads))
    for layout, which in groups(layouts[later]):
        if rows.layouts[layout].constant:
            which = later[which]
            a, b = index[heads[which]], index[parts[which]]
            odd[which] = a["count"] != b["count"]
            for i in range(rows.layouts[layout].sizes[0]):
                odd[which] |= bits[a["start"] + i] != bits[b["start"] + i]
    return odd


def _absorb(rows: Rows, heads: np.ndarray, parts: np.ndarray) -> None:
    """Merges each part into its head, in place. The two have one layout."""
    index, numbers = rows.index, rows.numbers
    for layout, which in groups(index["layout"][heads]):
        if rows.layouts[layout].constant:
            continue
        pair = heads[which], parts[which]
        index["count"][pair[0]] += index["count"][pair[1]]
        a, b = (index["start"][side] for side in pair)
        for field, first, _ in rows.layouts[layout].spans().values():
            slots = np.arange(first, first + field.numbers)[:, None]
            merge, x, y = KINDS[field.kind].merge, numbers[a + slots], numbers[b + slots]
            with np.errstate(all="ignore"):
                is_fast = field.kind in _ELEMENTWISE
                joined = merge([*x], [*y]) if is_fast else np.transpose([*map(merge, x.T, y.T)])
            numbers[a + slots] = np.reshape(joined, x.shape)


def groups(labels: np.ndarray) -> Iterable[tuple[int, np.ndarray]]:
    """Each distinct label, and its positions in increasing order."""
    order = np.argsort(labels, kind="stable")
    distinct, starts = np.unique(labels[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)
