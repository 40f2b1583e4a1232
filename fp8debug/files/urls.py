"""What `UPath` lacks for a store that fails now and then, and that other processes write to.

Only a URL imports this module, so local paths need neither universal-pathlib nor fsspec.
"""

import contextlib
import posixpath
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Self, TypeVar

import fsspec
from upath.extensions import ProxyUPath

T = TypeVar("T")
PAUSES = (0.1, 0.5)  # seconds before the second and the third try of a request
_FINAL = FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError
_READ_TOGETHER = 16


class Url(ProxyUPath):
    """Whatever a driver raises comes out as an `OSError` that names the URL."""

    _text = ""  # as the user wrote it, since `UPath` prints sftp://host/run without its host

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            fsspec.url_to_fs(text)  # `UPath` would miss the driver only at its first request.
            with warnings.catch_warnings(action="ignore"):  # of a driver that it has no class for
                url = cls(text)
        except ImportError as error:
            cause = f" ({error.__cause__})" if error.__cause__ else ""
            raise ImportError(f"The driver for {text} is missing{cause}. {error}") from None
        except Exception as error:
            raise ValueError(f"Cannot open {text}: {error}") from error
        url._text = text
        return url

    def __str__(self) -> str:
        return self._text or super().__str__()

    __fspath__ = __str__

    def __truediv__(self, other: str | ProxyUPath) -> Self:
        child = self.joinpath(str(other))
        child._text = posixpath.join(self, str(other))
        return child

    def absolute(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Self:
        return self

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return self._type(self.path) is not None

    def is_dir(self) -> bool:
        return self._type(self.path) == "directory"

    def _type(self, key: str) -> str | None:
        """Not the store's `exists`, which answers False when a request fails."""
        self.fs.invalidate_cache()
        with contextlib.suppress(FileNotFoundError):
            return self._ask(lambda: self.fs.info(key))["type"]

    def iterdir(self) -> Iterator[Self]:
        self.fs.invalidate_cache()
        keys = self._ask(lambda: self.fs.ls(self.path, detail=False))
        return (self / posixpath.basename(key.rstrip("/")) for key in keys)

    def read_bytes(self) -> bytes:
        return self._ask(lambda: self.fs.cat_file(self.path))  # pyright: ignore

    def write_bytes(self, data: bytes) -> int:
        try:
            self._ask(lambda: self.fs.pipe_file(self.path, data))
        except FileNotFoundError:  # A store with real folders, such as SFTP.
            self._require_top()  # or `makedirs` would create a bucket
            self._ask(lambda: self.fs.makedirs(self.parent.path, exist_ok=True))
            self._ask(lambda: self.fs.pipe_file(self.path, data))
        return len(data)

    def check_bucket(self) -> None:
        """Refuses a bucket that does not exist. A store that cannot tell is no reason to stop."""
        if hasattr(self.fs, "split_path"):  # as the drivers of stores with buckets have
            self._require_top()

    def _require_top(self) -> None:
        top, is_missing = self.path.partition("/")[0], False
        with contextlib.suppress(OSError):
            is_missing = bool(top) and self._type(top) is None
        if is_missing:
            raise FileNotFoundError(
                f"Cannot write to {self}: there is no bucket {top!r}. Check its name, or create it."
            )

    def _ask(self, request: Callable[[], T]) -> T:
        pauses = iter(PAUSES)
        while True:
            try:
                return request()
            except Exception as error:
                kind = next((kind for kind in _FINAL if isinstance(error, kind)), None)
                if kind or (pause := next(pauses, None)) is None:
                    raise (kind or OSError)(f"{self}: {error!r}") from error
                time.sleep(pause)


def read_each(urls: Sequence[Url]) -> Iterator[bytes]:
    """The contents of files in one store, several at a time where its driver can do that."""
    for start in range(0, len(urls), _READ_TOGETHER):
        some = urls[start : start + _READ_TOGETHER]
        whole = [None] * len(some)
        contents = some[0].fs.cat_ranges([url.path for url in some], whole, whole)
        for url, content in zip(some, contents, strict=True):
            yield url.read_bytes() if isinstance(content, Exception) else content
