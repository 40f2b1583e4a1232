"""Bytes that grow while training runs: one file on a disk, or segments in a store behind a URL.

A log takes each piece wholly or not at all, so what it holds is sound after any failure.
"""

import contextlib
import errno
import io
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path

from fp8debug.files import stored
from fp8debug.files.stored import Location

UPLOAD_SECONDS = 30.0
SEGMENT_BYTES = 2**23  # This much is sent without waiting for the time.
BACKLOG_BYTES = 2**28

# From the folder and a segment's number to its file's name and the bytes that it starts with.
Begin = Callable[[Location, int], tuple[str, bytes]]


def prepare(folder: Location) -> Location:
    """The folder, made and absolute. A wrong path is worth stopping for, and a full disk is not."""
    if isinstance(folder, Path):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
    return folder.absolute()


def start(folder: Location, begin: Begin) -> "Log":
    return DiskLog(folder, begin) if isinstance(folder, Path) else UploadedLog(folder, begin)


class DiskLog:
    """Unbuffered. It goes on to a second segment only if a failed write cannot be undone."""

    def __init__(self, folder: Path, begin: Begin):
        self._folder, self._begin = folder, begin
        self._stream: io.FileIO | None = None
        self._segments, self._head = 0, b""

    def append(self, data: bytes) -> None:
        stream = self._stream = self._stream or self._open()
        size = stream.seek(0, io.SEEK_END)
        try:
            rest = memoryview(self._head + data)
            while rest:
                rest = rest[stream.write(rest) :]
        except BaseException:
            self._stream = None  # If it cannot be mended, the cut piece must stay the last.
            stream.truncate(size)
            self._stream = stream
            raise
        self._head = b""

    def _open(self) -> io.FileIO:
        self._folder.mkdir(parents=True, exist_ok=True)
        name, self._head = self._begin(self._folder, self._segments)
        stream = io.FileIO(self._folder / name, "a")
        weakref.finalize(self, stream.close).atexit = False  # Callbacks outlast atexit.
        self._segments += 1
        return stream

    def close(self) -> None:
        if self._stream:
            self._stream.close()


class UploadedLog:
    """A thread sends the first piece at once, and then what has gathered every `UPLOAD_SECONDS`.

    A segment that fails is sent again under its name, since the failed upload may have landed.
    """

    def __init__(self, folder: Location, begin: Begin):
        self._folder, self._begin = folder, begin
        self._lock, self._is_due = threading.Lock(), threading.Event()
        self._pieces: list[bytes] = []
        self._size = 0  # of the pieces
        self._unsent: tuple[str, bytes] | None = None
        self._segments = 0
        self._is_closed = self._is_failing = False
        self._thread = threading.Thread(target=self._run, name="fp8debug upload", daemon=True)

    def append(self, data: bytes) -> None:
        with self._lock:
            if self._size >= BACKLOG_BYTES:
                raise OSError(f"{self._size:,} bytes are already waiting to be uploaded")
            self._pieces.append(data)
            self._size += len(data)
            if self._size >= SEGMENT_BYTES and not self._is_failing:
                self._is_due.set()
            if self._thread.ident is None:
                with contextlib.suppress(RuntimeError):  # Python is exiting: `close` will send.
                    self._thread.start()

    def _run(self) -> None:
        while not self._is_closed:
            try:
                self._send()
                self._is_failing = False
            except OSError as error:
                if not self._is_failing:
                    with contextlib.suppress(Warning):  # Under -W error it would end the thread.
                        warnings.warn(
                            f"Cannot upload to {self._folder}: {error}. Training goes on, and up "
                            f"to {BACKLOG_BYTES >> 20} MiB wait in memory for the next try.",
                            stacklevel=1,
                        )
                self._is_failing = True
            self._is_due.wait(UPLOAD_SECONDS)
            self._is_due.clear()

    def _send(self) -> None:
        self._upload()
        if self._pieces:
            name, head = self._begin(self._folder, self._segments)
            with self._lock:
                pieces, self._pieces, self._size = self._pieces, [], 0
            self._unsent, self._segments = (name, b"".join([head, *pieces])), self._segments + 1
            self._upload()

    def _upload(self) -> None:
        if self._unsent:
            name, content = self._unsent
            stored.write(self._folder / name, content)
            self._unsent = None

    def close(self) -> None:
        """Sends the rest. What the store still refuses is kept in a local folder."""
        self._is_closed = True
        self._is_due.set()
        if self._thread.is_alive():
            self._thread.join()
        try:
            self._send()
        except OSError as error:
            remote, self._folder = self._folder, Path(tempfile.mkdtemp(prefix="fp8debug-unsent-"))
            self._send()
            warnings.warn(
                f"Cannot upload to {remote}: {error}. What was not sent is in {self._folder}.",
                stacklevel=2,
            )


Log = DiskLog | UploadedLog
