"""Records as columns of numbers, about 150 bytes each, and their merging in bulk."""

import array
import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fp8debug.numerics.partials import KINDS
from fp8debug.numerics.record import Record, join
from fp8debug.runs import encoding
from fp8debug.runs.encoding import RecordLayout

NO_STEP = 2**63 - 1  # sorts last
# The kinds whose merge takes whole columns. Any other is merged a record at a time.
_ELEMENTWISE = {"max", "min", "sum", "norm", "mean", "ratio", "percent", "range", "decibels"}
ROW = np.dtype(
    [(name, np.int64) for name in ("step", "place", "layout", "count", "start", "arrays")]
)


@dataclasses.dataclass(frozen=True)
class Rows:
    """`index` has a `ROW` for each record, which points into the other fields."""

    index: Any
    places: Sequence[tuple[str, str]]  # (layer, tensor), in the order first seen
    layouts: Sequence[RecordLayout]
    contexts: Sequence[Mapping[str, Any]]
    numbers: Any  # all records' numbers, end to end
    arrays: Sequence[Sequence[str]]
    collided: Sequence[int] = ()  # the rows in which different constant tensors were merged
    abandoned: Sequence[int] = ()  # the steps that the run went back from, and has not logged again

    def record(self, row: int) -> Record:
        step, place, layout, count, start, arrays = self.index[row].item()
        layout = self.layouts[layout]
        numbers = self.numbers[start : start + layout.sizes[0]]
        return Record(
            None if step == NO_STEP else step,
            *self.places[place],
            partials=encoding.partials_of(layout, numbers, self.arrays[int(arrays)]),
            count=count,
            recipe=layout.recipe,
            quantized=layout.quantized,
            constant=layout.constant,
            unavailable=layout.unavailable,
            context=None if layout.context is None else self.contexts[layout.context],
        )


class Builder:
    """Gathers the parts of records, and then merges them."""

    def __init__(self) -> None:
        self.contexts = encoding.Contexts()
        self._index = array.array("q")
        self._numbers = array.array("d")
        self._places: dict[tuple[str, str], int] = {}
        self._layouts: dict[RecordLayout, int] = {}
        self._arrays: list[Sequence[str]] = [()]

    def __len__(self) -> int:
        return len(self._index) // len(ROW.names or ())

    def layout(self, layout: RecordLayout) -> int:
        return self._layouts.setdefault(layout, len(self._layouts))

    def add(
        self,
        step: int | None,
        place: tuple[str, str],
        layout: int,
        count: int,
        numbers: list[float],
        arrays: Sequence[str],
    ) -> None:
        start = len(self._numbers)
        self._numbers.fromlist(numbers)
        if arrays:
            self._arrays.append(arrays)
        where = self._places.setdefault(place, len(self._places))
        step = NO_STEP if step is None else step
        last = len(self._arrays) - 1 if arrays else 0
        self._index.fromlist([step, where, layout, count, start, last])

    def extend(self, records: Iterable[Record]) -> None:
        for record in records:
            layout, numbers, arrays = encoding.take_apart(
                record, self.contexts.index(record.context)
            )
            place = record.layer, record.tensor
            self.add(record.step, place, self.layout(layout), int(record.count), numbers, arrays)

    def _rows(self) -> Rows:
        index = np.frombuffer(self._index, ROW).copy()
        places, layouts = list(self._places), list(self._layouts)
        return Rows(index, places, layouts, self.contexts.values, self._numbers, self._arrays)

    def steps(self) -> np.ndarray:
        return np.frombuffer(self._index, ROW)["step"].copy()

    def places(self) -> np.ndarray:
        return np.frombuffer(self._index, ROW)["place"].copy()

    def keys(self) -> np.ndarray:
        """A small integer for each part, the same for all parts of one record."""
        index = np.frombuffer(self._index, ROW)
        keys = np.unique(index["step"], return_inverse=True)[1] * len(self._places) + index["place"]
        keys = np.where(index["step"] == NO_STEP, -1 - np.arange(len(index)), keys)
        return np.unique(keys, return_inverse=True)[1]

    def merged(self, keep: np.ndarray | None = None) -> Rows:
        """What `record.merge` gives for the parts to `keep`, in step order. Ends the building."""
        rows, keys = self._rows(), self.keys()
        parts = np.arange(len(keys)) if keep is None else np.flatnonzero(keep)
        parts = parts[np.argsort(keys[parts], kind="stable")]
        starts = np.flatnonzero(np.diff(keys[parts], prepend=-1))
        sizes = np.diff(starts, append=len(parts))
        heads, arrival = parts[starts], parts[starts]

        # Arrays, mixed layouts and constants that vary need `join`. Those are made anew while the
        # columns can grow.
        is_plain = np.array([not layout.sizes[1] for layout in rows.layouts], bool)
        layouts, firsts = rows.index["layout"][parts], np.repeat(heads, sizes)
        odd = (layouts != rows.index["layout"][firsts]) | ~is_plain[layouts]
        later = np.flatnonzero(~odd & (parts != firsts))
        odd[later] = _varies(rows, firsts[later], parts[later])
        slow = (np.diff(np.append(0, odd.cumsum())[np.append(starts, len(parts))]) > 0) & (
            sizes > 1
        )
        collided = np.zeros(len(heads), bool)
        for i in np.flatnonzero(slow):
            record = join(_one_by_one(rows, parts[starts[i] : starts[i] + sizes[i]]))
            was_constant = rows.layouts[rows.index["layout"][heads[i]]].constant
            heads[i], collided[i] = len(self), was_constant and not record.constant
            self.extend([record])

        rows = dataclasses.replace(self._rows(), numbers=np.frombuffer(self._numbers))
        waiting = np.flatnonzero(~slow)
        for nth in range(1, sizes.max(initial=0)):
            waiting = waiting[sizes[waiting] > nth]
            _absorb(rows, heads[waiting], parts[starts[waiting] + nth])
        order = np.lexsort((arrival, rows.index["step"][heads]))
        index, collided = rows.index[heads[order]], np.flatnonzero(collided[order]).tolist()
        return dataclasses.replace(rows, index=index, collided=collided)


def _one_by_one(rows: Rows, parts: Iterable[int]) -> Iterator[Record]:
    """The parts of one record, as long as their merged arrays stay within the limit."""
    sizes = collections.Counter[str]()
    for record in map(rows.record, parts):
        for name, partial in record.partials.items():
            sizes[name] = max(sizes[name], sum(v.size for v in partial.values if v.ndim))
        encoding.check_size(sizes.total())
        yield record


def _varies(rows: Rows, heads: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """Which parts are of a constant tensor, yet not equal to their heads. Both have one layout."""
    index, numbers = rows.index, np.frombuffer(rows.numbers, np.int64)  # As bits, NaN equals NaN.
    found = np.zeros(len(parts), bool)
    for layout, which in groups(index["layout"][heads]):
        if rows.layouts[layout].constant:
            a, b = index[heads[which]], index[parts[which]]
            found[which] = a["count"] != b["count"]
            for i in range(rows.layouts[layout].sizes[0]):
                found[which] |= numbers[a["start"] + i] != numbers[b["start"] + i]
    return found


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
            slots = range(first, first + field.numbers)
            merge = KINDS[field.kind].merge
            x, y = (numbers[side + np.array(slots, int)[:, None]] for side in (a, b))
            with np.errstate(all="ignore"):
                is_fast = field.kind in _ELEMENTWISE
                joined = merge(x, y) if is_fast else np.transpose(list(map(merge, x.T, y.T)))
            for i, column in zip(slots, joined, strict=True):
                numbers[a + i] = column


def groups(labels: np.ndarray) -> Iterable[tuple[int, np.ndarray]]:
    """Each distinct label, and its positions in increasing order."""
    order = np.argsort(labels, kind="stable")
    distinct, starts = np.unique(labels[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)
