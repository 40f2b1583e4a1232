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

import jax

import fp8debug
from fp8debug.files import stored
from fp8debug.numerics.record import (
    Context,
    Record,
    Where,
    collision,
    each_record,
    is_repeat,
    refuse_two_models,
    tells_models_apart,
)
from fp8debug.runs import encoding, logs
from fp8debug.runs.neighbours import Neighbours
from fp8debug.runs.rollbacks import Rollbacks, calls
from fp8debug.runs.sinks import Closing

_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


class RunWriter(Closing):
    """A sink that stores a run in a folder, for `load_run` and `fp8debug report`.

    Call it with records, or pass it as `sink=` to `instrument`. On a disk nothing is buffered. To a
    URL a thread uploads a file every 30 seconds, and the rest goes at exit or on SIGTERM. A new
    writer on the same folder resumes the run, and so does a rollback: what is logged again replaces
    what was logged before.

    It raises an error rather than replace what it does not resume: a run that began at the same
    step, 0 or 1, with other weights or another recipe; one that began there on other data, unless
    `process` is given; or a writer with the same process number that still logs the same tensors.
    To start a job again on other data, give `process=0, processes=1`.

    On SIGTERM, what has gathered is sent and the steps on the device are awaited before the signal
    is passed on. A stuck store or device delays a handler by at most 5 seconds, and the end of a
    job without one by 25. If the job goes on, each later call sends its records before it returns.

    If the disk is full or an upload fails three times, there is one warning, training goes on, and
    up to 256 MiB wait in memory. Past that, each call raises an error, and the number of lost
    records is stored. Uploads are tried again every 30 seconds, and no record is stored twice. A
    failure that lasts until `close()` is an error. What a store has not taken then goes to a
    temporary folder that the error names: copy its files beside the run's earlier segments.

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
                    self._is_new = self._is_new and not attempt.neighbours.has_joined


class _Attempt:
    """What a writer stores until it is closed. A call's lines are added wholly or not at all."""

    def __init__(self, folder: stored.Location, process: int, processes: int, may_be_rank: bool):
        own_id = uuid.uuid4().hex[:8]
        self.neighbours = Neighbours(folder, process, own_id, may_be_rank)
        self._header = _header(own_id, process, processes)
        self._contexts: list[Context] = []
        self._context = encoding.numbering(self._contexts)
        self._layouts: dict[encoding.RecordLayout, int] = {}
        self._declared = b"", 0, 0  # the lines so far, and how many contexts and layouts they hold
        self._rollbacks = Rollbacks()
        self._last: dict[Where, tuple[object, Record]] = {}  # each tensor's latest part, and when
        self._has_weights, self._lost = False, 0
        # A process that knows of others has a number of its own.
        check = self.neighbours.check if processes == 1 else lambda: None
        self._log = logs.start(folder, self._begin, check)

    def _begin(self, segment: int, is_in_reach: bool) -> tuple[str, bytes]:
        """A segment repeats the declarations, so that it can be read without the others."""
        if self._header["attempt"] is None:  # Only now, so that the uploading thread asks a store.
            # The time is above any attempt that a store out of reach may hold.
            self._header["attempt"] = self.neighbours.join() if is_in_reach else int(time.time())
        header = self._header | {"segment": segment}
        name = "records-{attempt:04}-p{process}-{id}-{segment:06}.jsonl".format_map(header)
        return name, _encoded(header) + self._declared[0]

    def append(self, records: list[Record]) -> None:
        self._refuse_two_models(records)
        self.neighbours.note(records)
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
        lines = _encoded(*([{"lost": lost}] if lost else []), *map(self._line, records))
        declared, contexts, layouts = self._declared
        new = _encoded(
            *({"context": i, "value": c} for i, c in [*enumerate(self._contexts)][contexts:]),
            *({"layout": i, **k._asdict()} for k, i in [*self._layouts.items()][layouts:]),
        )
        self._log.append(new + lines)
        self._declared = declared + new, len(self._contexts), len(self._layouts)

    def _line(self, record: Record) -> dict[str, object]:
        layout, numbers, arrays = encoding.take_apart(record, self._context(record.context))
        line = {
            "step": None if record.step is None else int(record.step),
            "layer": record.layer,
            "tensor": record.tensor,
            "layout": self._layouts.setdefault(layout, len(self._layouts)),
            "count": int(record.count),
            "numbers": list(map(encoding.spelt, numbers)),
        }
        if record.rollbacks:
            line["rollbacks"] = int(record.rollbacks)
        if arrays:
            first = map(arrays.index, arrays)
            line["arrays"] = [arrays[i] if i == j else j for i, j in enumerate(first)]
        return line


def _header(own_id: str, process: int, processes: int) -> dict[str, object]:
    return {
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


def _encoded(*lines: object) -> bytes:
    return "".join(_encode(line) + "\n" for line in lines).encode()
