"""Sinks for other tools, which want one finished value a step, and a way to combine sinks."""

import contextlib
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
from collections.abc import Callable, Iterable
from datetime import datetime
from pathlib import Path
from typing import Self

import jax
import numpy as np

from fp8debug.files import stored
from fp8debug.messages import printable
from fp8debug.numerics.distribution import BINS
from fp8debug.numerics.record import (
    Record,
    Where,
    each_record,
    join_each,
    latest,
    merge,
    numbers,
    tells_models_apart,
)
from fp8debug.runs import ending, limits, logs, trackers
from fp8debug.runs.rollbacks import Rollbacks, calls

Sink = Callable[[list[Record]], object]


class Closing:
    """A sink that a `with` block closes."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Tee(Closing):
    """A sink that passes records to several. If one raises, the rest still get them first.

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
        _each(functools.partial(sink, list(records)) for sink in self.sinks)

    def close(self) -> None:
        """Closes those of the sinks that can be closed."""
        _each([jax.effects_barrier, *(getattr(sink, "close", lambda: None) for sink in self.sinks)])


def _each(actions: Iterable[Callable[[], object]]) -> None:
    """Runs them all in order, and only then raises what they raised."""
    with contextlib.ExitStack() as stack:
        for action in reversed(list(actions)):
            stack.callback(action)


class _ByStep(Closing):
    """Merges a step's parts, and writes it once `hold` later steps have begun, or at the end.

    If a part comes later still, its tensor is written again, merged with the parts before it.
    """

    def __init__(self, hold: int):
        if type(hold) is not int or hold < 0:
            raise ValueError(f"hold is a number of steps, 0 or more, not {hold!r}.")
        self._hold = hold
        self._lock = threading.RLock()
        self._rollbacks = Rollbacks()
        self._held: dict[int, dict[Where, Record]] = {}
        self._recent: dict[Where, dict[tuple[int, int], Record]] = {}  # by attempt and step
        self._has_weights = False
        self._calls = itertools.count()  # stands in for the step where records have none
        ending.prepare()

    def _write(self, step: int, records: list[Record]) -> None:
        raise NotImplementedError

    def _go_back(self, step: int, records: list[Record]) -> None:
        """Tells the tool that the function of these records has gone back to this step."""

    def _drain(self) -> None:
        """Sends what waits behind `_write`."""

    def _finish(self) -> None:
        pass

    def __call__(self, records: Iterable[Record]) -> None:
        records = list(each_record(records))
        with self._lock:
            try:
                for first, call in calls(records):
                    if first.step is None:
                        self._write(next(self._calls), list(call.values()))
                    else:
                        self._add(int(first.step), first.rollbacks, call)
                self._write_all_but(self._hold)
            finally:
                ending.guard(self._flush)

    def _add(self, step: int, rollbacks: int, call: dict[Where, Record]) -> None:
        known = self._rollbacks.count
        when = self._rollbacks.attempt(step, call, rollbacks), step
        if self._rollbacks.count > known:
            self._write_all_but(0)
            self._go_back(step, list(call.values()))
        before = (self._recent.get(place, {}).get(when) for place in call)
        self._has_weights |= any(map(tells_models_apart, call.values()))
        parts = latest([*filter(None, before), *call.values()], self._has_weights)
        for record in join_each(parts):
            place = record.layer, record.tensor
            recent = self._recent.setdefault(place, {})
            recent[when] = self._held.setdefault(step, {})[place] = record
            if len(recent) > limits.REMEMBERED:
                del recent[next(iter(recent))]

    def _write_all_but(self, newest: int) -> None:
        steps = sorted(self._held, reverse=True)[newest:][::-1]
        _each(functools.partial(self._write, s, list(self._held.pop(s).values())) for s in steps)

    def _flush(self) -> None:
        with self._lock:
            _each([lambda: self._write_all_but(0), self._drain])

    def close(self) -> None:
        """Waits for JAX's pending callbacks, and writes the steps still held."""
        _each([jax.effects_barrier, self._close])

    def _close(self) -> None:
        with self._lock:
            self._rollbacks, self._recent = Rollbacks(), {}
            _each([self._flush, self._finish, lambda: ending.release(self._flush)])


def _numbers(records: Iterable[Record]) -> Iterable[tuple[Record, str, float]]:
    return ((record, *item) for record in records for item in numbers(record).items())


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
    records = merge(records)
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

    If a part of a step comes late, its tensor is written again with all its parts merged. After a
    rollback the steps are written anew. Calls without a step are numbered from 0.

    wandb drops values for a step that it has passed, so they join its open row, at most one step
    later, and are charted against `fp8debug/step`. If SIGTERM ends the job, the sink finishes
    wandb's run. MLflow has an active run for each thread, and records arrive on other threads. So a
    writer that is made outside a run warns, and holds the records until `close()`. A function of
    your own that wraps `mlflow.log_metrics` must pass `run_id=` itself.

    Args:
        log: Such as `wandb.log`, or `mlflow.log_metrics` for the run that is active now. Pass
            those two as they are, so that each gets what it needs to keep every value.
        hold: A step is written once this many later steps have begun, on `close()`, or at exit,
            so that its microbatches are merged. With 0 it is written at once.
    """

    def __init__(self, log: Callable[..., object], *, hold: int = 2):
        if not callable(log):
            raise TypeError(f"MetricWriter takes a function such as wandb.log, not {log!r}.")
        super().__init__(hold)
        self._tracker = trackers.stand_in(log)
        if isinstance(self._tracker, trackers.InWandbRun):
            self._hold = min(hold, 1)  # Any longer, and a step would miss its own row.
        self._log = self._tracker or log

    def _write(self, step: int, records: list[Record]) -> None:
        self._log(flatten(records), step=step)

    def _drain(self) -> None:
        if self._tracker:
            self._tracker.flush()


class _ToLog(_ByStep):
    """Adds each step to a log, whole or not at all."""

    def __init__(self, folder: stored.Location, hold: int):
        super().__init__(hold)
        self._folder = logs.prepare(folder)
        self._log: logs.Log | None = None

    def _begin(self, segment: int, is_in_reach: bool) -> tuple[str, bytes]:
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

    Values have at least six significant digits. Behind a URL the log is a series of segments,
    `nvdlfw_inspect_globalrank-<process>.<time>.<id>.log`, to be joined with `cat`.

    Args:
        log_dir: A folder or its URL. Each process writes
            `nvdlfw_inspect_statistics_logs/nvdlfw_inspect_globalrank-<process>.log` in it.
        hold: A step is written once this many later steps have begun, on `close()`, or at exit,
            so that its microbatches are merged. With 0 it is written at once.
    """

    def __init__(self, log_dir: str | os.PathLike[str], *, hold: int = 2):
        super().__init__(stored.locate(log_dir) / "nvdlfw_inspect_statistics_logs", hold)

    def _begin(self, segment: int, is_in_reach: bool) -> tuple[str, bytes]:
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

    After a rollback, TensorBoard is told to forget the earlier attempt, unless it would forget
    another function's steps too. Behind a URL the file is a series of segments, which it reads as
    one run.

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
        self._ends: dict[str, tuple[int, object]] = {}  # each layer's highest step, and its context

    def _begin(self, segment: int, is_in_reach: bool) -> tuple[str, bytes]:
        return f"events.out.tfevents.{_in_time_order()}", _event(file_version="brain.Event:2")

    def _go_back(self, step: int, records: list[Record]) -> None:
        """TensorBoard then forgets this step and the later ones, even those of other functions."""
        layers, ours = {record.layer for record in records}, records[0].context
        if self._log and all(
            end < step or layer in layers or (ours and context == ours)
            for layer, (end, context) in self._ends.items()
        ):
            self._log.append(_event(step=step, session_log={"status": "START"}))

    def _encode(self, step: int, records: list[Record]) -> bytes:
        values = []
        for record in records:
            end, _ = self._ends.get(record.layer, (step, None))
            self._ends[record.layer] = max(end, step), record.context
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


def _histogram(counts: np.ndarray) -> dict[str, object]:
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
