"""A `Record` is the statistics of one tensor of one layer at one step, ready to be merged."""

import dataclasses
import functools
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypedDict, TypeGuard

import numpy as np

from fp8debug.numerics.partials import Partial
from fp8debug.numerics.statistics import OF_VALUES

_COUNTS = frozenset({"nan_count", "inf_count"})
# What tells two tensors apart. Counts are mostly 0, and a mean near 0 is mostly rounding.
_TELLING = frozenset(OF_VALUES) - _COUNTS - {"mean"}
_MOST_MODELS = 16  # Past this many values of one constant, repeats are no longer looked for.

Where = tuple[str, str]  # a layer and a tensor
Context = Mapping[str, object]  # It may come from any file, so `listed` reads it with care.


class Listed(TypedDict, total=False):
    """What is read of a site, or of a skipped matmul, as a context lists it."""

    name: str
    layers: Sequence[str]
    weight_shape: Sequence[int]
    activation_dtype: str
    primitive: str
    source: str
    reason: str


def listed(context: Context | None, key: str) -> list[Listed]:
    """A context's "sites" or "skipped" matmuls. Older runs and made-up records may lack them."""

    def is_entry(entry: object) -> TypeGuard[Listed]:
        return isinstance(entry, dict)

    entries = (context or {}).get(key)
    return list(filter(is_entry, entries)) if isinstance(entries, list | tuple) else []


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Record:
    """The statistics of one tensor of one layer at one step. `stats` has their values.

    Attributes:
        step: The training step, or None for a call without one.
        layer: The name of the matmul's site.
        tensor: Which of its tensors this is, such as "activation" or "wgrad".
        partials: Each statistic before it is finished, which is what lets two records merge.
        count: How many elements the statistics cover.
        recipe: What quantized statistics with no recipe in their name are about, as
            `recipe:format`, such as "mxfp8:e4m3".
        quantized: Whether the tensor was really quantized so, as opposed to asking what if it were.
        constant: Whether each part of a step sees the same values, as with a weight. Then it
            counts once.
        unavailable: Statistics that were asked for and cannot be had, such as the error of a
            weight that is stored in FP8.
        context: Plain data that all records of one instrumented function share: its "config" and
            its "sites".
        rollbacks: How often the wrapped function's step had gone back before this call, as far as
            the host saw. A record with more replaces one of the same step with fewer.
    """

    step: int | None
    layer: str
    tensor: str
    partials: Mapping[str, Partial]
    count: int
    recipe: str = ""
    quantized: bool = False
    constant: bool = False
    unavailable: tuple[str, ...] = ()
    context: Context | None = None
    rollbacks: int = 0

    @functools.cached_property
    def stats(self) -> dict[str, Any]:
        """Name to float, or to a NumPy array for histograms and the like."""
        return {name: partial.value() for name, partial in self.partials.items()}

    def __repr__(self) -> str:
        missing = f", unavailable={self.unavailable}" if self.unavailable else ""
        where = f"step={self.step}, layer={self.layer!r}, tensor={self.tensor!r}"
        return f"Record({where}, stats={self.stats}{missing})"


def each_record(given: Iterable[Record]) -> Iterator[Record]:
    """Refuses what users pass in place of records, and says how to get those."""
    if isinstance(given, str | os.PathLike):
        raise TypeError(f"Expected records, not a path. Pass fd.load_run({str(given)!r}).")
    for record in given if isinstance(given, Iterable) else [given]:
        if not isinstance(record, Record):
            raise TypeError(
                "Expected records, such as snapshot.records() or a loaded run, and found a "
                f"{type(record).__name__}."
            )
        yield record


def join(parts: Iterable[Record]) -> Record:
    """The record of the parts of one tensor.

    A constant tensor that comes again adds nothing. One that turns out to differ, as when two
    models share a name, is merged like any other part, and the result is no longer `constant`.
    """
    first = next(parts := iter(parts))
    distinct = [first]  # one, or one for each of a constant's values
    for new in parts:
        repeats = (i for i, seen in enumerate(distinct) if is_repeat(seen, new))
        if first.constant and (i := next(repeats, None)) is not None:
            distinct[i] = dataclasses.replace(distinct[i], partials=_either(distinct[i], new))
        elif first.constant and len(distinct) < _MOST_MODELS:
            distinct.append(new)
        else:
            distinct[-1] = _add(distinct[-1], new)
    return functools.reduce(_add, distinct)


def _either(a: Record, b: Record) -> dict[str, Partial]:
    return {**a.partials, **{name: p for name, p in b.partials.items() if name not in a.partials}}


def _add(a: Record, b: Record) -> Record:
    both = {name: p.merge(b.partials[name]) for name, p in a.partials.items() if name in b.partials}
    partials, count = _either(a, b) | both, a.count + b.count
    return dataclasses.replace(a, partials=partials, count=count, constant=False)


def is_repeat(a: Record, b: Record) -> bool:
    """Whether two records are of the same values, as far as their statistics can tell."""
    shared = a.partials.keys() & b.partials.keys()
    if shared & _TELLING:  # The others may change with a delayed scale or with random rounding.
        shared &= _TELLING | _COUNTS
    return a.count == b.count and all(_is_close(a.stats[name], b.stats[name]) for name in shared)


def _is_close(x: float | np.ndarray, y: float | np.ndarray) -> bool:
    """Two programs may sum one tensor in different orders."""
    if isinstance(x, float) and isinstance(y, float):
        return math.isclose(x, y, rel_tol=1e-4) or (math.isnan(x) and math.isnan(y))
    return np.shape(x) == np.shape(y) and np.allclose(x, y, rtol=1e-4, atol=0, equal_nan=True)


def collision(record: Record) -> str:
    """Why a constant tensor whose parts differ cannot be merged."""
    return (
        f"Different weights were logged as {record.layer!r} at step {record.step}. If they are two "
        "models', keep them apart with fd.prefixed('teacher', sink). If the weights were updated "
        "in between, advance the step. If training went back, call the wrapped function outside "
        "jax.jit, where it sees every step, or close the sink before it goes on."
    )


def tells_models_apart(record: Record) -> bool:
    """Whether it is of a weight, and would differ for another model's."""
    return record.constant and bool(record.partials.keys() - _COUNTS)


def refuse_two_models(pairs: Iterable[tuple[Record, Record]]) -> None:
    """For where no weight is watched. Each pair is two parts of one record."""
    for a, b in {(id(a.context), id(b.context)): (a, b) for a, b in pairs}.values():
        if a.context and b.context and a.context != b.context and _sizes(a) != _sizes(b):
            raise ValueError(
                f"Functions with different weights logged {b.layer!r} at step {b.step}. If they "
                "are two models, keep them apart with fd.prefixed('teacher', sink). If they share "
                "that layer, watch its weight too, which shows that it is the same."
            )


def _sizes(record: Record) -> set[tuple[str, int]]:
    """Its function's weights. Attention's, and how often one is used, vary with the input."""
    return {
        (re.sub(r"#\d+$", "", layer), math.prod(site.get("weight_shape", ())))
        for site in listed(record.context, "sites")
        for layer in site.get("layers", ())
        if not re.search(r"\bbmm\d", layer)
    }


def latest(records: Iterable[Record], has_weights: bool = False) -> list[list[Record]]:
    """The parts of each record, without those that a rollback has replaced."""
    groups: dict[object, list[Record]] = {}
    for index, record in enumerate(records):
        key = index if record.step is None else (record.step, record.layer, record.tensor)
        parts = groups.setdefault(key, [])
        if parts and parts[0].rollbacks < record.rollbacks:
            parts.clear()
        if not parts or parts[0].rollbacks == record.rollbacks:
            parts.append(record)
    if not (has_weights or any(tells_models_apart(parts[0]) for parts in groups.values())):
        refuse_two_models((first, part) for first, *rest in groups.values() for part in rest)
    return list(groups.values())


def merge(records: Iterable[Record]) -> list[Record]:
    """Joins microbatches and processes: one record for each step, layer and tensor.

    A weight that comes again counts once. A part with more `rollbacks` replaces those with fewer.

    Args:
        records: The parts, in any order. Those without a step are never merged.

    Returns:
        The merged records, in the order in which each first appears.

    Raises:
        ValueError: If different weights have one name at one step, as those of two models may.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> watched = fd.collect(lambda w, x: x @ w, fd.Watch(["mean"], tensors="activation"))
        >>> snapshots = [watched(jnp.eye(2), jnp.full((4, 2), v), step=0)[1] for v in (1.0, 3.0)]
        >>> (record,) = fd.merge(r for snapshot in snapshots for r in snapshot.records())
        >>> record.count, record.stats
        (16, {'mean': 2.0})
    """
    return join_each(latest(each_record(records)))


def join_each(groups: list[list[Record]]) -> list[Record]:
    merged = [join(parts) for parts in groups]
    for parts, whole in zip(groups, merged, strict=True):
        if parts[0].constant and not whole.constant:
            raise ValueError(collision(whole))
    return merged


def numbers(record: Record) -> dict[str, float]:
    """Its statistics that are no arrays."""
    return {name: value for name, value in record.stats.items() if isinstance(value, float)}
