"""Refuses what users pass in place of records, and says how to get those."""

import os
from collections.abc import Iterable, Iterator

from fp8debug.numerics.record import Record


def each_record(given: Iterable[Record]) -> Iterator[Record]:
    if isinstance(given, str | os.PathLike):
        raise TypeError(f"Expected records, not a path. Pass fd.load_run({str(given)!r}).")
    for record in given if isinstance(given, Iterable) else [given]:
        if not isinstance(record, Record):
            raise TypeError(
                "Expected records, such as snapshot.records() or a loaded run, and found a "
                f"{type(record).__name__}."
            )
        yield record
