"""One call's statistics as a single array, and the way from that array to records."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.core
import numpy as np

from fp8debug.numerics.partials import Partial
from fp8debug.numerics.record import Record
from fp8debug.transform.treatment import Treatment


@dataclasses.dataclass(frozen=True)
class Entry:
    """Where one tensor of one layer lies in the array: once for each time that the layer ran."""

    layer: str
    tensor: str
    treatment: Treatment
    starts: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    entries: tuple[Entry, ...]
    context: Mapping[str, Any] = dataclasses.field(compare=False)
    in_shard_map: bool  # then every device holds the words of the whole tensors

    def __hash__(self) -> int:
        return hash(len(self.entries))  # JAX hashes this on every call that takes a snapshot.

    def __repr__(self) -> str:
        return f"<{len(self.entries)} tensors>"

    def records(self, parts: np.ndarray, step: int | None) -> list[Record]:
        """The records of one call, from a `[parts, words]` array."""
        found = (self._record(entry, parts, step) for entry in self.entries)
        return [record for record in found if record]

    def _record(self, entry: Entry, parts: np.ndarray, step: int | None) -> Record | None:
        partials: dict[str, Partial] = {}
        facts = dict(dict(entry.treatment.facts)[entry.tensor])
        count, offset, ran = 0, 0, False
        for probe in entry.treatment.probes_of(entry.tensor):
            vectors = list(_vectors(entry, parts, offset, probe.size))
            offset += 1 + probe.size
            if facts.get("constant"):  # A weight that is applied again is not more weight.
                vectors = list({vector.tobytes(): vector for vector in vectors}.values())
            if readings := [probe.read(vector, entry.layer, step) for vector in vectors]:
                for name in readings[0]:
                    partials[name] = functools.reduce(Partial.merge, (r[name] for r in readings))
                count, ran = max(count, probe.geometry.size * len(vectors)), ran or probe.logs
        if not ran or not (partials or facts["unavailable"]):
            return None
        return Record(
            step, entry.layer, entry.tensor, partials, count, context=self.context, **facts
        )


def _vectors(entry: Entry, parts: np.ndarray, offset: int, size: int) -> Iterator[np.ndarray]:
    for part in parts:
        for start in entry.starts:
            if part[start + offset]:
                yield part[start + offset + 1 :][:size]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A pytree of the same shapes on every step, so `jit`, `scan` and `vmap` can return it."""

    valid: jax.Array  # whether the step was logged
    step: jax.Array | None
    scaling: Any  # delayed scaling's state for the next call, or None
    _words: jax.Array = dataclasses.field(repr=False)
    _layout: Layout = dataclasses.field(metadata={"static": True}, repr=False)

    def records(self) -> list[Record]:
        """The records, on the host; none on a step that is not logged.

        Snapshots that `scan` or `vmap` stacked are merged by step. Where several processes share
        the computation, the first gets the records and the others none, so that each exists once.
        """
        if isinstance(self._words, jax.core.Tracer):
            raise TypeError(
                "records() runs on the host. Return the snapshot from the jitted function."
            )
        valid = self._on_host(self.valid).reshape(-1)
        if not valid.any() or not _is_first_process(self._words):
            return []
        words = self._on_host(self._words).reshape(len(valid), self._words.shape[-1])
        if self.step is None:
            return [
                r for i in np.flatnonzero(valid) for r in self._layout.records(words[[i]], None)
            ]
        parts, steps = collections.defaultdict(list), self._on_host(self.step).ravel()
        for i in np.flatnonzero(valid):
            parts[int(steps[i])].append(i)
        return [r for step, rows in parts.items() for r in self._layout.records(words[rows], step)]

    def _on_host(self, array: Any) -> np.ndarray:
        if self._layout.in_shard_map and isinstance(array, jax.Array):
            return np.asarray(array.addressable_data(0))  # `pmap` stacks the devices' copies.
        if self._layout.in_shard_map and self._words.ndim > 1:
            raise ValueError(
                "This snapshot may hold a copy for each device. Call records() on it as "
                "shard_map or pmap returned it, before jax.device_get."
            )
        if isinstance(array, jax.Array) and not (
            array.is_fully_addressable or array.is_fully_replicated
        ):
            raise ValueError("The snapshot is sharded over processes. Return it with jax.P().")
        return np.asarray(array)


def _is_first_process(array: Any) -> bool:
    if not isinstance(array, jax.Array):
        return True
    return min(device.process_index for device in array.sharding.device_set) == jax.process_index()
