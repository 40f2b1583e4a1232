"""Sinks for other tools, which want one finished value a step, and a way to combine sinks."""

import atexit
import functools
import importlib
import itertools
import math
import os
import re
import struct
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterable
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from fp8debug.files import stored
from fp8debug.messages import printable
from fp8debug.numerics.distribution import BINS
from fp8debug.numerics.record import Record, absorb, collision, gather, merge
from fp8debug.runs import logs, mlflow_run
from fp8debug.runs.arguments import each_record

Sink = Callable[[list[Record]], Any]


class _Closing:
    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Tee(_Closing):
    """A sink that passes records to several. If one fails, it warns and the rest go on.

    Args:
        *sinks: Any callables that take a list of records.
    """

    def __init__(self, *sinks: Sink):
        for sink in sinks:
            if not callable(sink):
                raise TypeError(
                    f"Tee takes sinks, as in Tee(fd.RunWriter('run'), print), not {sink!r}."
                )
        self.sinks = sinks

    def __call__(self, records: Iterable[Record]) -> None:
        records = list(each_record(records))
        _each((sink, functools.partial(sink, list(records))) for sink in self.sinks)

    def close(self) -> None:
        """Closes those of the sinks that can be closed."""
        jax.effects_barrier()
        _each((sink, getattr(sink, "close", lambda: None)) for sink in self.sinks)


def _each(calls: Iterable[tuple[object, Callable[[], Any]]]) -> None:
    failures = []
    for sink, call in calls:
        try:
            call()
        except Exception as error:
            name = getattr(sink, "__name__", type(sink).__name__)
            failures.append(f"The sink {name} failed, and its records are lost: {error!r}")
    for failure in failures:  # Only now, since a warning may be set to raise.
        warnings.warn(failure, stacklevel=3)


class _ByStep(_Closing):
    """Merges a step's parts, and writes it once `hold` later steps have begun, or on closing."""

    def __init__(self, hold: int):
        if type(hold) is not int or hold < 0:
            raise ValueError(f"hold is a number of steps, 0 or more, not {hold!r}.")
        self._hold = hold
        self._lock = threading.RLock()
        self._open: dict[int, dict[tuple[str, str], list[Record]]] = {}
        self._written: int | None = None
        self._calls = itertools.count()  # stands in for the step where records have none
        self._closes_at_exit = self._has_collided = False

    def _write(self, step: int, records: list[Record]) -> None:
        raise NotImplementedError

    def _finish(self) -> None:
        raise NotImplementedError

    def __call__(self, records: Iterable[Record]) -> None:
        records = list(each_record(records))
        with self._lock:
            if not self._closes_at_exit:
                atexit.register(self.close)
                self._closes_at_exit = True
            ready, stepless, late = [], [], None
            for record in records:
                if record.step is None:
                    stepless.append(record)
                    continue
                if self._written is not None and record.step <= self._written:
                    ready += self._take(len(self._open))
                    late, self._written = record.step, None
                parts, key = self._open.setdefault(record.step, {}), (record.layer, record.tensor)
                parts[key] = absorb(parts.get(key, []), record)
            ready += self._take(len(self._open) - self._hold)
            ready += [(next(self._calls), call) for call in _calls(stepless)]
            self._write_all(ready)
        if late is not None:
            warnings.warn(
                f"{type(self).__name__} was given step {late} after writing it or a later one, so "
                f"it may show twice. Unless training was rolled back, raise hold={self._hold}.",
                stacklevel=2,
            )

    def _take(self, count: int) -> list[tuple[int, list[Record]]]:
        steps = sorted(self._open)[: max(count, 0)]
        self._written = steps[-1] if steps else self._written
        return [(int(step), [*itertools.chain(*self._open.pop(step).values())]) for step in steps]

    def _write_all(self, ready: list[tuple[int, list[Record]]]) -> None:
        steps = [(step, *gather(parts)) for step, parts in ready]
        _each((self, functools.partial(self._write, step, merged)) for step, merged, _ in steps)
        if not self._has_collided and (collided := [r for *_, some in steps for r in some]):
            self._has_collided = True
            warnings.warn(collision(collided[0], len(collided)), stacklevel=3)

    def close(self) -> None:
        """Waits for JAX's pending callbacks and writes the steps still held. Also runs at exit."""
        jax.effects_barrier()
        with self._lock:
            atexit.unregister(self.close)
            ready = self._take(len(self._open))
            self._closes_at_exit, self._written = False, None
            try:
                self._write_all(ready)
            finally:  # A warning may be set to raise.
                self._finish()


def _calls(stepless: list[Record]) -> list[list[Record]]:
    """Records without a step are never merged, so a repeated tensor starts another call."""
    calls: list[dict[tuple[str, str], Record]] = []
    for record in stepless:
        if not calls or (record.layer, record.tensor) in calls[-1]:
            calls.append({})
        calls[-1][record.layer, record.tensor] = record
    return [list(call.values()) for call in calls]


def _numbers(records: Iterable[Record]) -> Iterable[tuple[Record, str, float]]:
    return ((r, k, v) for r in records for k, v in r.stats.items() if isinstance(v, float))


def flatten(records: Iterable[Record]) -> dict[str, float]:
    """One step's statistics as a flat dictionary, for wandb, MLflow or CLU.

    Names keep to the characters that all three accept: `%` becomes `_pct`, `up@3#1` becomes
    `up.3-1`, and any other sign becomes its code, as in `_x5b_`.

    Args:
        records: The records of one step. Microbatches are merged.

    Returns:
        `{"layer/tensor/stat": value}`, without the statistics that are arrays.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> watch = fd.Watch(["cur_amax", "underflows%"], tensors="weight")
        >>> model = fd.collect(lambda p, x: x @ p["proj"], watch)
        >>> _, snapshot = model({"proj": 2 * jnp.eye(4)}, jnp.ones((2, 4)))
        >>> fd.flatten(snapshot.records())
        {'proj/weight/cur_amax': 2.0, 'proj/weight/underflows_pct': 0.0}
    """
    records = merge(each_record(records))
    if len(steps := {record.step for record in records}) > 1:
        raise ValueError(
            f"flatten takes one step's records, and these are of {len(steps)} steps. "
            "fd.MetricWriter sorts records into steps."
        )
    flat: dict[str, float] = {}
    for record, stat, value in _numbers(records):
        name = _metric_name(f"{record.layer}/{record.tensor}/{stat}")
        if name in flat:
            raise ValueError(
                f"Two values would be called {name!r}. Give each call a step, or rename the layer "
                f"{record.layer!r}."
            )
        flat[name] = value
    return flat


def _metric_name(name: str) -> str:
    spelling = {"%": "_pct", "@": ".", "#": "-"}
    name = re.sub(r"[^\w.\- /]", lambda m: spelling.get(m[0], f"_x{ord(m[0]):02x}_"), name)
    # MLflow stores a metric under its name, and refuses one that is not a plain relative path.
    return "/".join(f"_{p}" if not p or p.startswith(".") else p for p in name.split("/"))


class MetricWriter(_ByStep):
    """A sink that calls `log(flatten(records), step=step)` once for each step, in order.

    Args:
        log: Such as `wandb.log`, or `mlflow.log_metrics` for the run that is active now.
        hold: A step is written once this many later steps have begun, on `close()`, or at exit,
            so that its microbatches are merged. With 0 it is written at once.
    """

    def __init__(self, log: Callable[..., Any], *, hold: int = 2):
        if not callable(log):
            raise TypeError(f"MetricWriter takes a function such as wandb.log, not {log!r}.")
        super().__init__(hold)
        self._mlflow = mlflow_run.bound(log)
        self._log = self._mlflow or log

    def _write(self, step: int, records: list[Record]) -> None:
        self._log(flatten(records), step=step)

    def _finish(self) -> None:
        if self._mlflow:
            _each([(self, self._mlflow.flush)])


class _ToLog(_ByStep):
    """Adds each step to a log, whole or not at all."""

    def __init__(self, folder: stored.Location, hold: int):
        super().__init__(hold)
        self._folder = logs.prepare(folder)
        self._log: logs.Log | None = None

    def _begin(self, folder: stored.Location, segment: int) -> tuple[str, bytes]:
        raise NotImplementedError

    def _encode(self, step: int, records: list[Record]) -> bytes:
        raise NotImplementedError

    def _write(self, step: int, records: list[Record]) -> None:
        self._log = self._log or logs.start(self._folder, self._begin)
        self._log.append(self._encode(step, records))

    def _finish(self) -> None:
        log, self._log = self._log, None
        if log:
            log.close()


class TELogWriter(_ToLog):
    """A sink that writes the statistics that are numbers as Transformer Engine's log.

    Args:
        log_dir: A folder or its URL. Each process writes
            `nvdlfw_inspect_statistics_logs/nvdlfw_inspect_globalrank-<process>.log` in it.
        hold: A step is written once this many later steps have begun, on `close()`, or at exit,
            so that its microbatches are merged. With 0 it is written at once.
    """

    def __init__(self, log_dir: str | os.PathLike[str], *, hold: int = 2):
        super().__init__(stored.locate(log_dir) / "nvdlfw_inspect_statistics_logs", hold)

    def _begin(self, folder: stored.Location, segment: int) -> tuple[str, bytes]:
        is_usual = segment == 0 and isinstance(self._folder, Path)
        mark = "" if is_usual else f".{_in_time_order()}"
        return f"nvdlfw_inspect_globalrank-{jax.process_index()}{mark}.log", b""

    def _encode(self, step: int, records: list[Record]) -> bytes:
        now = datetime.now().isoformat(" ", "milliseconds").replace(".", ",")
        gap = " \t\t\t\t "
        lines = (
            f"{now} - INFO - {printable(f'{record.layer}_{record.tensor}_{stat}')}"
            f"{gap}iteration={step:06}{gap}value={_decimal(value)}\n"
            for record, stat, value in _numbers(records)
        )
        return "".join(lines).encode()


def _in_time_order() -> str:
    """A part of a file's name that no other has. TensorBoard reads files in their names' order."""
    return f"{time.time():.6f}.{uuid.uuid4().hex[:8]}"


def _decimal(value: float) -> str:
    """At least four decimals and six significant digits, and never an exponent."""
    exponent = int(f"{value:.5e}".partition("e")[2]) if value and math.isfinite(value) else 1
    return f"{value:.{max(4, 5 - exponent)}f}"


class TensorBoardWriter(_ToLog):
    """A sink that writes TensorBoard's event files. It needs `fp8debug[tensorboard]`.

    Scalars are tagged `layer/tensor/stat`. `exponent_histogram` becomes a histogram of the log2 of
    the magnitudes, without zeros, Inf and NaN.

    Args:
        folder: A folder or its URL.
        hold: A step is written once this many later steps have begun, on `close()`, or at exit,
            so that its microbatches are merged. With 0 it is written at once.
    """

    def __init__(self, folder: str | os.PathLike[str], *, hold: int = 2):
        try:
            importlib.import_module("tensorboardX")
        except ImportError:
            raise ImportError(
                "TensorBoardWriter needs tensorboardX: pip install 'fp8debug[tensorboard]'."
            ) from None
        super().__init__(stored.locate(folder), hold)

    def _begin(self, folder: stored.Location, segment: int) -> tuple[str, bytes]:
        return f"events.out.tfevents.{_in_time_order()}", _event(file_version="brain.Event:2")

    def _encode(self, step: int, records: list[Record]) -> bytes:
        values = []
        for record in records:
            for stat, value in record.stats.items():
                tag = printable(f"{record.layer}/{record.tensor}/{stat}")
                if isinstance(value, float):
                    values.append({"tag": tag, "simple_value": value})
                elif stat == "exponent_histogram":
                    values.append({"tag": tag, "histo": _histogram(value)})
        return _event(step=step, summary={"value": values})


def _event(**fields: object) -> bytes:
    """One TFRecord. tensorboardX's writers leave half of one behind when a write fails, and its
    SummaryWriter rewrites tags, so that `up@3` and `up#3` would share one."""
    from tensorboardX.proto import event_pb2
    from tensorboardX.record_writer import masked_crc32c

    event = event_pb2.Event(wall_time=time.time(), **fields).SerializeToString()  # pyright: ignore
    size = struct.pack("<Q", len(event))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (size, event))


def _histogram(counts: np.ndarray) -> dict[str, Any]:
    """Of log2 |x|, over the values that have one: neither zero, nor Inf or NaN."""
    filled = np.flatnonzero(counts[1 : BINS - 1]) + 1
    if not len(filled):
        return {"num": 0, "bucket_limit": [0], "bucket": [0]}
    bins = np.arange(filled[0], filled[-1] + 1)
    tops, counts = bins - 127.0, counts[bins]
    return {
        "min": tops[0] - 1,
        "max": tops[-1],
        "num": counts.sum(),
        "sum": counts @ (tops - 0.5),
        "sum_squares": counts @ (tops - 0.5) ** 2,
        "bucket_limit": [tops[0] - 1, *tops],
        "bucket": [0, *counts],
    }
