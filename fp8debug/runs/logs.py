"""Bytes that grow while training runs: one file on a disk, or segments in a store behind a URL.

A log takes each piece wholly or not at all, so what it holds is sound after any failure. What
cannot be written yet waits in memory.
"""

import collections
import contextlib
import errno
import functools
import io
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path

from fp8debug.files import stored
from fp8debug.files.stored import Location
from fp8debug.runs import ending, limits

# From a segment's number, and whether the folder is in reach, to its file's name and first bytes.
Begin = Callable[[int, bool], tuple[str, bytes]]
# Runs after each write, and may raise a ValueError.
Check = Callable[[], None]


class BacklogError(OSError):
    """A piece was refused, since too much is waiting."""

    def __init__(self, folder: Location):
        most = limits.BACKLOG_BYTES >> 20
        super().__init__(f"Records are lost: {most} MiB already wait to be written to {folder}.")


def prepare(folder: Location) -> Location:
    """The folder, made and absolute. A wrong path is worth stopping for, and a full disk is not."""
    if isinstance(folder, Path):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
    else:
        folder.check_bucket()
    ending.prepare()
    return folder.absolute()


def start(folder: Location, begin: Begin, check: Check = lambda: None) -> "Log":
    if isinstance(folder, Path):
        return DiskLog(folder, begin, check)
    return UploadedLog(folder, begin, check)


def _say_waiting(folder: Location, error: OSError) -> None:
    with contextlib.suppress(Warning):  # Nothing is lost, so even -W error must not stop here.
        warnings.warn(
            f"Cannot write to {folder}: {error}. Training goes on, and up to "
            f"{limits.BACKLOG_BYTES >> 20} MiB wait in memory for the next try.",
            stacklevel=1,
        )


class DiskLog:
    """Writes at once. It goes on to a second segment only if a failed write cannot be undone."""

    def __init__(self, folder: Path, begin: Begin, check: Check):
        self._folder, self._begin, self._check = folder, begin, check
        self._lock = threading.RLock()
        self._pieces, self._size = collections.deque[bytes](), 0
        self._stream: io.FileIO | None = None
        self._segments, self._head = 0, b""

    def append(self, data: bytes) -> None:
        with self._lock:
            self._pieces.append(data)
            try:
                self.flush()
            except OSError as error:
                if self._size >= limits.BACKLOG_BYTES:
                    self._pieces.pop()
                    raise BacklogError(self._folder) from error
                if not self._size:
                    _say_waiting(self._folder, error)
                self._size += len(data)
                ending.guard(self.flush)
            except ValueError:  # The folder is not this log's to write to.
                self._pieces.clear()
                raise
            self._check()

    def flush(self) -> None:
        with self._lock:
            while self._pieces:
                piece = self._pieces.popleft()
                try:
                    self._write(piece)
                except OSError as error:
                    self._pieces.appendleft(piece)
                    error.add_note(f"{len(self._pieces):,} writes to {self._folder} are waiting.")
                    raise
            self._size = 0

    def _write(self, data: bytes) -> None:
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
        name, self._head = self._begin(self._segments, True)
        stream = io.FileIO(self._folder / name, "a")
        weakref.finalize(self, stream.close).atexit = False  # Callbacks outlast atexit.
        self._segments += 1
        return stream

    def close(self) -> None:
        ending.release(self.flush)
        try:
            self.flush()
        finally:
            if self._stream:
                self._stream.close()


class UploadedLog:
    """A thread sends the first piece at once, and then what has gathered every `UPLOAD_SECONDS`.

    A segment that fails is sent again under its name, since the failed upload may have landed.
    """

    def __init__(self, folder: Location, begin: Begin, check: Check):
        self._folder, self._begin, self._check = folder, begin, check
        self._lock, self._sending = threading.RLock(), threading.RLock()
        self._is_due = threading.Event()
        self._pieces: list[bytes] = []
        self._size = 0  # of the pieces
        self._unsent: dict[str, bytes] = {}
        self._segments = 0
        self._refusal: ValueError | None = None  # what the thread met, for the caller to get
        self._is_closed = self._is_failing = False
        self._thread = threading.Thread(target=self._run, name="fp8debug upload", daemon=True)

    @functools.cached_property
    def _spare(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="fp8debug-unsent-"))

    def append(self, data: bytes) -> None:
        with self._lock:
            if self._size >= limits.BACKLOG_BYTES:
                raise BacklogError(self._folder)
            self._pieces.append(data)
            self._size += len(data)
            if self._size >= limits.SEGMENT_BYTES and not self._is_failing:
                self._is_due.set()
            if self._thread.ident is None and not ending.has_begun.is_set():
                with contextlib.suppress(RuntimeError):  # Python is exiting, and will flush.
                    self._thread.start()
        ending.guard(self.flush)
        self._raise_refusal()

    def _raise_refusal(self) -> None:
        refusal, self._refusal = self._refusal, None
        if refusal:
            raise refusal

    def _run(self) -> None:
        while not self._is_closed:
            try:
                with self._sending:
                    self._send()
                self._is_failing = False
            except OSError as error:
                if not self._is_failing:
                    _say_waiting(self._folder, error)
                self._is_failing = True
            self._is_due.wait(limits.UPLOAD_SECONDS)
            self._is_due.clear()

    def _send(self) -> None:
        self._upload()
        try:
            if self._pieces:
                self._cut(is_in_reach=True)
                self._upload()
                self._check()
        except ValueError as error:
            self._refusal = error

    def _cut(self, is_in_reach: bool) -> None:
        """Makes the next segment of what has gathered."""
        name, head = self._begin(self._segments, is_in_reach)
        with self._lock:
            pieces, self._pieces, self._size = self._pieces, [], 0
        if pieces:  # A signal's handler may have flushed meanwhile.
            self._unsent[name] = b"".join([head, *pieces])
            self._segments += 1

    def _upload(self) -> None:
        for name, content in list(self._unsent.items()):
            stored.write(self._folder / name, content)
            self._unsent.pop(name, None)

    def flush(self) -> None:
        """Sends all now. What the store refuses is copied to a local folder."""
        with self._sending:
            try:
                self._send()
            except OSError as error:
                if self._pieces:
                    self._cut(is_in_reach=False)
                for name, content in self._unsent.items():
                    stored.write(self._spare / name, content)
                raise OSError(
                    f"Cannot upload to {self._folder}: {error}. What was not sent is in "
                    f"{self._spare}."
                ) from error
        self._raise_refusal()

    def close(self) -> None:
        self._is_closed = True
        self._is_due.set()
        try:
            self.flush()
        finally:
            ending.release(self.flush)


Log = DiskLog | UploadedLog
