"""The sink that stores a run."""

import importlib.metadata
import json
import os
import platform
import threading
import time
import uuid
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, Self

import jax

import fp8debug
from fp8debug.files import stored
from fp8debug.numerics.record import (
    Record,
    collision,
    is_repeat,
    refuse_two_models,
    tells_models_apart,
)
from fp8debug.runs import encoding, logs
from fp8debug.runs.arguments import each_record
from fp8debug.runs.neighbours import Neighbours
from fp8debug.runs.rollbacks import Rollbacks, Where, calls

_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode
Line = dict[str, Any]


class RunWriter:
    """A sink that stores a run in a folder, for `load_run` and `fp8debug report`.

    Call it with records, or pass it as `sink=` to `instrument`. On a disk nothing is buffered. To a
    URL a thread uploads a file every 30 seconds, and the rest goes at exit or on SIGTERM. A new
    writer on the same folder resumes the run, and so does a rollback: what is logged again replaces
    what was logged before.

    Args:
        folder: A path, or any URL that fsspec has a driver for.
        process: By default `jax.process_index()`. Set it where processes that share a folder do
            not use `jax.distributed`, so that their records are merged.
        processes: How many there are, by default `jax.process_count()`. It goes with `process`.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> params, x = {"proj": jnp.eye(4)}, jnp.ones((2, 4))
        >>> with fd.RunWriter("run") as writer:
        ...     model = fd.instrument(lambda p, x: x @ p["proj"], fd.Watch(["cur_amax"]), writer)
        ...     y = model(params, 3 * x, step=7)
        >>> [(r.step, r.layer, r.tensor, r.stats["cur_amax"]) for r in fd.load_run("run")]
        [(7, 'proj', 'activation', 3.0), (7, 'proj', 'weight', 1.0)]
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        process: int | None = None,
        processes: int | None = None,
    ):
        if process is not None and (type(process) is not int or process < 0):
            raise ValueError(f"process must be an integer, 0 or more, not {process!r}.")
        if (process, processes) != (None, None) and (
            process is None or type(processes) is not int or processes <= process
        ):
            raise ValueError(
                "processes goes with process, and is an integer above it, as in process=3, "
                f"processes=4. Got process={process!r}, processes={processes!r}."
            )
        self.folder = logs.prepare(stored.locate(folder))
        self._process, self._processes = process, processes
        self._lock = threading.RLock()  # A signal's handler may close it in the middle of a call.
        self._attempt: _Attempt | None = None
        self._is_new = True

    def __call__(self, records: Iterable[Record]) -> None:
        if not (records := list(each_record(records))):
            return
        with self._lock:
            self._attempt = self._attempt or self._begin()
            self._attempt.append(records)

    def _begin(self) -> "_Attempt":
        # Not in the constructor, which may run before jax.distributed.initialize.
        process = jax.process_index() if self._process is None else self._process
        processes = self._processes or jax.process_count()
        may_be_rank = self._is_new and self._process is None and processes == 1
        return _Attempt(self.folder, process, processes, may_be_rank)

    def close(self) -> None:
        """Waits for JAX's pending callbacks and for uploads. Later records resume the run."""
        try:
            jax.effects_barrier()
        finally:  # It raises what a callback met, and the records before that must still be sent.
            with self._lock:
                attempt, self._attempt = self._attempt, None
                if attempt:
                    attempt.close()
                    self._is_new = self._is_new and not attempt.has_joined

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Attempt:
    """What a writer stores until it is closed. A call's lines are added wholly or not at all."""

    def __init__(self, folder: stored.Location, process: int, processes: int, may_be_rank: bool):
        own_id = uuid.uuid4().hex[:8]
        self._neighbours = Neighbours(folder, process, own_id, may_be_rank)
        self._head = _Head(own_id, process, processes, self._neighbours)
        self._contexts = encoding.Contexts()
        self._contexts_written = self._lost = 0
        self._layouts: dict[encoding.RecordLayout, int] = {}
        self._rollbacks = Rollbacks()
        self._last: dict[Where, tuple[object, Record]] = {}  # each tensor's latest part, and when
        self._has_weights = False
        # A process that knows of others has a number of its own.
        check = self._neighbours.check if processes == 1 else lambda: None
        self._log = logs.start(folder, self._head.begin, check)

    @property
    def has_joined(self) -> bool:
        return self._neighbours.has_joined

    def append(self, records: list[Record]) -> None:
        self._refuse_two_models(records)
        self._neighbours.note(records)
        lost, self._lost = self._lost, 0
        try:
            self._store(records, lost)
        except logs.BacklogError:
            self._lost = lost + len(records)
            raise

    def close(self) -> None:
        try:
            if self._lost:
                self._log.flush()
                self._store([], self._lost)
        finally:
            self._log.close()

    def _refuse_two_models(self, records: list[Record]) -> None:
        for first, call in calls(records):
            if (step := first.step) is None:
                continue
            when = self._rollbacks.attempt(step, call, first.rollbacks), step, first.rollbacks
            before = ((self._last.get(place), record) for place, record in call.items())
            pairs = [(last[1], record) for last, record in before if last and last[0] == when]
            for old, new in pairs:
                if old.constant and not is_repeat(old, new):
                    raise ValueError(collision(new))
            self._has_weights |= any(map(tells_models_apart, call.values()))
            if not self._has_weights:
                refuse_two_models(pairs)
            self._last |= {place: (when, record) for place, record in call.items()}

    def _store(self, records: list[Record], lost: int) -> None:
        layouts, lines = dict(self._layouts), [{"lost": lost}] if lost else []
        for record in records:
            context = self._contexts.index(record.context)
            layout, numbers, arrays = encoding.take_apart(record, context)
            lines.append(_line(record, layouts.setdefault(layout, len(layouts)), numbers, arrays))
        contexts = list(enumerate(self._contexts.values))[self._contexts_written :]
        declarations = _encoded(
            *({"context": index, "value": value} for index, value in contexts),
            *({"layout": layouts[k], **k._asdict()} for k in list(layouts)[len(self._layouts) :]),
        )
        self._log.append(declarations + _encoded(*lines))
        self._head.declarations += declarations
        self._layouts, self._contexts_written = layouts, len(self._contexts.values)


class _Head:
    """What each segment starts with, so that it can be read without the others."""

    def __init__(self, own_id: str, process: int, processes: int, neighbours: Neighbours):
        self.declarations, self._neighbours = b"", neighbours
        self._header: Line = {
            "format": encoding.FORMAT,
            "version": encoding.VERSION,
            "id": own_id,
            "segment": 0,
            "attempt": None,
            "process": process,
            "processes": processes,
            "started": datetime.now(UTC).isoformat(),
            "device": jax.local_devices()[0].device_kind,
            "versions": {
                "fp8debug": fp8debug.__version__,
                "python": platform.python_version(),
                **{name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "numpy")},
            },
        }

    def begin(self, segment: int, is_in_reach: bool) -> tuple[str, bytes]:
        if self._header["attempt"] is None:  # Only now, so that the uploading thread asks a store.
            # The time is above any attempt that a store out of reach may hold.
            self._header["attempt"] = self._neighbours.join() if is_in_reach else int(time.time())
        header = self._header | {"segment": segment}
        name = "records-{attempt:04}-p{process}-{id}-{segment:06}.jsonl".format_map(header)
        return name, _encoded(header) + self.declarations


def _line(record: Record, layout: int, numbers: list[float], arrays: list[str]) -> Line:
    line = {
        "step": None if record.step is None else int(record.step),
        "layer": record.layer,
        "tensor": record.tensor,
        "layout": layout,
        "count": int(record.count),
        "numbers": list(map(encoding.spelt, numbers)),
    }
    if record.rollbacks:
        line["rollbacks"] = int(record.rollbacks)
    if arrays:
        first = map(arrays.index, arrays)
        line["arrays"] = [arrays[i] if i == j else j for i, j in enumerate(first)]
    return line


def _encoded(*lines: Line) -> bytes:
    return "".join(_encode(line) + "\n" for line in lines).encode()
