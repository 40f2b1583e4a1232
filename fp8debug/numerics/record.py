"""A `Record` is the statistics of one tensor of one layer at one step, ready to be merged."""

import dataclasses
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from fp8debug.display import Table
from fp8debug.numerics.partials import Partial


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Record:
    step: int | None  # None for a call without a step
    layer: str
    tensor: str
    partials: Mapping[str, Partial]
    count: int  # of elements
    # What the bare quantized statistics are about, as `recipe:format`, such as "mxfp8:e4m3".
    recipe: str = ""
    # Whether the tensor was really quantized so, as opposed to asking what if it were.
    quantized: bool = False
    # Whether each part of a step sees the same values, as with a weight: then the first counts.
    constant: bool = False
    # Statistics that were asked for and cannot be had, such as the error of a stored FP8 weight.
    unavailable: tuple[str, ...] = ()
    # Plain data that all records of one instrumented function share: its "config" and "sites".
    context: Mapping[str, Any] | None = None

    @cached_property
    def stats(self) -> dict[str, Any]:
        """Name to float, or to a NumPy array for histograms and the like."""
        return {name: partial.value() for name, partial in self.partials.items()}

    def __repr__(self) -> str:
        missing = f", unavailable={self.unavailable}" if self.unavailable else ""
        where = f"step={self.step}, layer={self.layer!r}, tensor={self.tensor!r}"
        return f"Record({where}, stats={self.stats}{missing})"


def join(a: Record, b: Record) -> Record:
    """The record of two parts of one tensor."""
    partials = {
        **a.partials,
        **{name: p for name, p in b.partials.items() if name not in a.partials},
    }
    if a.constant:
        return dataclasses.replace(a, partials=partials)
    partials |= {
        name: p.merge(b.partials[name]) for name, p in a.partials.items() if name in b.partials
    }
    return dataclasses.replace(a, partials=partials, count=a.count + b.count)


def merge(records: Iterable[Record]) -> list[Record]:
    """Joins microbatches and processes: one record for each step, layer and tensor.

    Records keep the order in which they first appear. Those without a step are never merged.
    """
    merged: dict[Any, Record] = {}
    for index, record in enumerate(records):
        key = index if record.step is None else (record.step, record.layer, record.tensor)
        merged[key] = join(merged[key], record) if key in merged else record
    return list(merged.values())


def print_records(records: list[Record]) -> None:
    """The default sink: a compact table of the statistics that are numbers."""
    numbers = [{k: v for k, v in r.stats.items() if isinstance(v, float)} for r in records]
    names = list(
        dict.fromkeys(
            n for r, row in zip(records, numbers, strict=True) for n in [*row, *r.unavailable]
        )
    )
    rows = [
        (
            *("-" if r.step is None else r.step, r.layer, r.tensor),
            *(row.get(name, "n/a" if name in r.unavailable else "") for name in names),
        )
        for r, row in zip(records, numbers, strict=True)
    ]
    if rows:
        print(Table(("step", "layer", "tensor", *names), rows, text_columns=3), flush=True)
