"""The sink that stores a run."""

import errno
import importlib.metadata
import json
import os
import platform
import re
import threading
import uuid
import warnings
import weakref
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import jax

import fp8debug
from fp8debug.numerics.record import Record
from fp8debug.runs import encoding

_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


class RunWriter:
    """A sink that appends records to a JSON Lines file of its own in `folder`, for `load_run`.

    Nothing is buffered, so a run that is killed keeps what it logged. A new writer on the same
    folder resumes the run: what it logs again replaces what was logged before.

    `process` defaults to `jax.process_index()`. Set it where processes that share a folder do not
    use `jax.distributed`, so that their records are merged, and not taken for resumptions.
    """

    def __init__(self, folder: str | os.PathLike[str], *, process: int | None = None):
        if process is not None and (type(process) is not int or process < 0):
            raise ValueError(f"process must be an integer, 0 or more, not {process!r}.")
        self.folder = Path(folder).absolute()
        self._process = process
        self._lock = threading.Lock()
        self._attempt: int | None = None
        self._file: _File | None = None
        self._lost = 0
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:  # A wrong path is worth stopping for, and a full disk is not.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise

    def __call__(self, records: Iterable[Record]) -> None:
        if not (records := list(records)):
            return
        with self._lock:
            try:
                self._append(records)
            except OSError as error:
                self._lost += len(records)
                if self._lost == len(records):
                    warnings.warn(
                        f"Cannot write to {self.folder}: {error}. Training goes on, but records "
                        "are lost until writing works again.",
                        stacklevel=2,
                    )

    def _append(self, records: list[Record]) -> None:
        if self._file is None or self._file.is_torn:
            self._file = self._create()
        self._file.append(records, self._lost)
        self._lost = 0

    def _create(self) -> "_File":
        # Not in the constructor, which may run before jax.distributed.initialize.
        process = jax.process_index() if self._process is None else self._process
        self.folder.mkdir(parents=True, exist_ok=True)
        if self._attempt is None:
            taken = (re.match(r"records-(\d+)-", name) for name in os.listdir(self.folder))
            self._attempt = max((int(match[1]) + 1 for match in taken if match), default=0)
        name = uuid.uuid4().hex[:8]
        header = {
            "format": encoding.FORMAT,
            "version": encoding.VERSION,
            "id": name,
            "attempt": self._attempt,
            "process": process,
            "processes": jax.process_count(),
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "device": jax.local_devices()[0].device_kind,
            "versions": {
                "fp8debug": fp8debug.__version__,
                "python": platform.python_version(),
                **{name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "numpy")},
            },
        }
        return _File(self.folder / f"records-{self._attempt:04}-p{process}-{name}.jsonl", header)

    def close(self) -> None:
        """Waits for JAX's pending callbacks. Records that come later resume the run."""
        jax.effects_barrier()
        with self._lock:
            if self._lost:
                try:
                    self._append([])
                except OSError as error:
                    message = f"{self._lost} records were not written to {self.folder}: {error}."
                    warnings.warn(message, stacklevel=2)
            self._file = self._attempt = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _File:
    """One file, to which a call's lines are added wholly or not at all."""

    def __init__(self, path: Path, header: dict[str, Any]):
        self._stream = path.open("xb", buffering=0)
        weakref.finalize(self, self._stream.close).atexit = False  # Callbacks outlast atexit.
        self._header = header
        self._size = 0
        self._contexts = encoding.Contexts()
        self._contexts_written = 0
        self._layouts: dict[encoding.Layout, int] = {}
        self.is_torn = False

    def append(self, records: list[Record], lost: int) -> None:
        layouts, lines = dict(self._layouts), []
        for record in records:
            context = self._contexts.index(record.context)
            layout, numbers, arrays = encoding.take_apart(record, context)
            if layout not in layouts:
                layouts[layout] = len(layouts)
                lines.append({"layout": layouts[layout], **layout._asdict()})
            line = {
                "step": None if record.step is None else int(record.step),
                "layer": record.layer,
                "tensor": record.tensor,
                "layout": layouts[layout],
                "count": int(record.count),
                "numbers": list(map(encoding.spelt, numbers)),
            }
            if arrays:
                first = map(arrays.index, arrays)
                line["arrays"] = [arrays[i] if i == j else j for i, j in enumerate(first)]
            lines.append(line)
        contexts = list(enumerate(self._contexts.values))[self._contexts_written :]
        lines = [
            *([] if self._size else [self._header]),
            *([{"lost": lost}] if lost else []),
            *({"context": index, "value": value} for index, value in contexts),
            *lines,
        ]
        self._write("".join(_encode(line) + "\n" for line in lines).encode())
        self._layouts, self._contexts_written = layouts, len(self._contexts.values)

    def _write(self, data: bytes) -> None:
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[self._stream.write(rest) :]
        except BaseException:
            self.is_torn = True  # If it cannot be mended, half a line must stay the last line.
            self._stream.truncate(self._size)
            self._stream.seek(self._size)
            self.is_torn = False
            raise
        self._size += len(data)
