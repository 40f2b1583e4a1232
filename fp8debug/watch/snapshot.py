"""One call's statistics as a single array, and the way from that array to records."""

import collections
import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fp8debug.config.schedule import Phases
from fp8debug.messages import plural
from fp8debug.names import LayerId
from fp8debug.numerics.partials import Partial
from fp8debug.numerics.record import Record
from fp8debug.program.ir.tracing import is_ref
from fp8debug.watch.measuring import HEADER, PICK, RUNS
from fp8debug.watch.probes import Measurement, Probe
from fp8debug.watch.scaling import Scaling
from fp8debug.watch.treatment import Facts

DISAGREE = -1  # in place of the words of a weight that should be the same on every device


@dataclasses.dataclass(frozen=True)
class Part:
    """Where one run of a tensor's probes lies in the array."""

    start: int
    probes: tuple[Probe, ...]
    matrix: Hashable  # which matrix of its stack the weight is
    members: tuple[int, ...]  # where the array says which member of a vmapped ensemble it is


@dataclasses.dataclass(frozen=True)
class Entry:
    """One tensor of one layer."""

    layer: LayerId
    facts: Facts
    parts: tuple[Part, ...]
    phase: int  # of the run: the array holds it only on those steps


@dataclasses.dataclass(frozen=True)
class SnapshotLayout:
    entries: tuple[Entry, ...]
    size: int  # of the array
    extents: tuple[Hashable, ...]  # those that are symbolic, whose values end the array
    context: Mapping[str, object] = dataclasses.field(compare=False)
    in_shard_map: bool  # then every device holds the words of the whole tensors
    phases: Phases

    def __hash__(self) -> int:
        return hash(len(self.entries))  # JAX hashes this on every call that takes a snapshot.

    def __repr__(self) -> str:
        return f"<{len(self.entries)} tensors>"

    def records(self, calls: np.ndarray, step: int | None, rollbacks: int = 0) -> list[Record]:
        """The records of one step, from a `[calls, words]` array."""
        phase = self.phases.at(step)
        entries = (entry for entry in self.entries if entry.phase == phase)
        found = [record for entry in entries for record in self._records(entry, calls, step)]
        return [dataclasses.replace(r, rollbacks=rollbacks) for r in found] if rollbacks else found

    def _records(self, entry: Entry, calls: np.ndarray, step: int | None) -> Iterator[Record]:
        by_expert = collections.defaultdict(list)
        for position, found in _measurements(entry, calls, step, self.extents):
            by_expert[found.expert].append((position, found))
        facts = dataclasses.asdict(entry.facts)
        for expert, measured in by_expert.items():
            stats, count = _merged(measured)
            if stats or entry.facts.unavailable:
                layer = str(dataclasses.replace(entry.layer, expert=expert))
                yield Record(
                    step, layer, partials=stats, count=count, context=self.context, **facts
                )


def _merged(measured: Sequence[tuple[int, Measurement]]) -> tuple[dict[str, Partial], int]:
    """The statistics, and the count of elements. Each of a tensor's probes sees all of those."""
    stats: dict[str, Partial] = {}
    counts, tokens = collections.Counter[int](), collections.Counter[int]()
    for position, found in measured:
        for name, partial in found.partials.items():
            stats[name] = stats[name].merge(partial) if name in stats else partial
        counts[position] += found.count
        if found.tokens is not None:
            tokens[position] += found.tokens
    if tokens:
        stats["tokens"] = Partial("sum", (max(tokens.values()),))
    return stats, max(counts.values())


def _measurements(
    entry: Entry, calls: np.ndarray, step: int | None, extents: Sequence[Hashable]
) -> Iterator[tuple[int, Measurement]]:
    """Each with its probe's position. A weight that is applied again is not more weight."""
    seen = set()
    for words in calls:
        sizes = dict(zip(extents, words[len(words) - len(extents) :].tolist(), strict=True))
        for part in entry.parts:
            start = part.start
            for position, probe in enumerate(part.probes):
                header, vector = np.split(words[start : start + HEADER + probe.size], [HEADER])
                start += HEADER + probe.size
                if header[RUNS] == DISAGREE:
                    raise ValueError(
                        f"The weight of {str(entry.layer)!r} differs between the devices of a pmap "
                        "around the function. Wrap the pmapped function instead."
                    )
                if not (header[RUNS] and probe.logs):
                    continue
                if entry.facts.constant:
                    which = position, part.matrix, header[PICK], *words[list(part.members)]
                    if (identity := (*which, vector.tobytes())) in seen:
                        continue
                    seen.add(identity)
                probe = probe.sized(sizes) if sizes else probe
                for found in probe.read(vector, int(header[RUNS]), entry.layer, step):
                    yield position, found


def members(weights: Sequence[jax.Array | None]) -> jax.Array:
    """A zero, and for each weight a number that tells a vmapped ensemble's members apart."""

    @jax.custom_batching.custom_vmap
    def numbers(arrays: Sequence[jax.Array | None]) -> jax.Array:
        return jnp.zeros(1 + len(arrays), jnp.int32)

    @numbers.def_vmap
    def _(
        size: int, batched: Sequence[list[bool]], arrays: Sequence[jax.Array | None]
    ) -> tuple[jax.Array, bool]:
        inner = numbers(arrays)  # An outer vmap numbers them further.
        own = np.arange(size, dtype=np.int32)[:, None] * np.array([False, *map(bool, batched[0])])
        return inner * size + own, True

    is_traced = lambda x: isinstance(x, jax.core.Tracer) and not is_ref(x)
    arrays = [jax.lax.stop_gradient(x) if is_traced(x) else None for x in weights]
    return numbers(arrays) if any(map(is_traced, weights)) else numbers.fun(arrays)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A pytree of the same shapes on every step, so `jit`, `scan` and `vmap` can return it."""

    valid: jax.Array  # whether the step was logged
    step: jax.Array | None
    scaling: Scaling | None  # delayed scaling's state for the next call, or None
    _words: jax.Array = dataclasses.field(repr=False)
    _rollbacks: jax.Array = dataclasses.field(repr=False)
    _layout: SnapshotLayout = dataclasses.field(metadata={"static": True}, repr=False)

    def __str__(self) -> str:
        """It reads no records, since that would run the hooks and write the dumps."""
        is_known = isinstance(self.valid, np.generic | np.ndarray | jax.Array)
        if not is_known or isinstance(self.valid, jax.core.Tracer):
            return repr(self)
        valid, tensors = self._on_host(self.valid), len(self._layout.entries)
        if not valid.any():
            return "Snapshot: nothing was logged."
        calls = f" in {valid.sum():,} of {valid.size:,} calls" if valid.ndim else ""
        logged = f"logged{calls}, watching {tensors:,} {plural('tensor', tensors)}"
        return f"Snapshot: {logged}. For a verdict, fd.Printer()(snapshot.records())."

    def records(self) -> list[Record]:
        """Brings the statistics to the host.

        Snapshots that `scan` or `vmap` stacked are merged by step. Where several processes share
        the computation, the first gets the records and the others none, so that each exists once.

        Returns:
            The records; none on a step that is not logged.
        """
        if isinstance(self._words, jax.core.Tracer):
            raise TypeError(
                "records() runs on the host. Return the snapshot from the jitted function."
            )
        valid = self._on_host(self.valid).reshape(-1)
        if not valid.any() or first_copy(self._words) is None:
            return []
        words = self._on_host(self._words).reshape(len(valid), self._words.shape[-1])
        if self.step is None:
            return [
                r for i in np.flatnonzero(valid) for r in self._layout.records(words[[i]], None)
            ]
        parts = collections.defaultdict(list)
        steps, rollbacks = (self._on_host(x).ravel().tolist() for x in (self.step, self._rollbacks))
        for i in np.flatnonzero(valid):
            parts[steps[i], rollbacks[i]].append(i)
        return [r for key, rows in parts.items() for r in self._layout.records(words[rows], *key)]

    def _on_host(self, array: ArrayLike) -> np.ndarray:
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


def first_copy(array: jax.Array) -> jax.Array | None:
    """A replicated array on one device. None on all but the first of the processes that hold it."""
    if not isinstance(array, jax.Array):
        return array
    first = min(device.process_index for device in array.sharding.device_set)
    return array.addressable_data(0) if first == jax.process_index() else None
