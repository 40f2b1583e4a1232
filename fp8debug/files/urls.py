"""A file or folder in any store that fsspec knows, with the part of `pathlib.Path` that we use."""

import contextlib
import dataclasses
import posixpath
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, ParamSpec, Self, TypeVar

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")
P = ParamSpec("P")
PAUSES = (0.1, 0.5)  # seconds before the second and the third try of a request
_FINAL = FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError
_READ_TOGETHER = 16


@dataclasses.dataclass(frozen=True)
class Url:
    """Whatever a driver raises comes out as an `OSError` that names the URL."""

    text: str
    store: "AbstractFileSystem" = dataclasses.field(compare=False, repr=False)
    key: str = dataclasses.field(compare=False, repr=False)  # what the store calls it

    @classmethod
    def parse(cls, text: str) -> Self:
        import fsspec

        try:
            return cls(text, *fsspec.url_to_fs(text))
        except ImportError as error:
            cause = f" ({error.__cause__})" if error.__cause__ else ""
            raise ImportError(f"The driver for {text} is missing{cause}. {error}") from None
        except Exception as error:
            raise ValueError(f"Cannot open {text}: {error}") from error

    def __str__(self) -> str:
        return self.text

    __fspath__ = __str__

    def __truediv__(self, name: str) -> Self:
        text, key = (posixpath.join(part, name) for part in (self.text, self.key))
        return dataclasses.replace(self, text=text, key=key)

    @property
    def name(self) -> str:
        return posixpath.basename(self.key.rstrip("/"))

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1]

    def with_name(self, name: str) -> Self:
        text, key = (part.rstrip("/").removesuffix(self.name) for part in (self.text, self.key))
        return dataclasses.replace(self, text=text + name, key=key + name)

    def absolute(self) -> Self:
        return self

    resolve = absolute

    def exists(self) -> bool:
        return self._type() is not None

    def is_dir(self) -> bool:
        return self._type() == "directory"

    def _type(self) -> str | None:
        """Not the store's `exists`, which answers False when a request fails."""
        self.store.invalidate_cache()  # Other processes write here too.
        try:
            return self._ask(lambda: self.store.info(self.key))["type"]
        except FileNotFoundError:
            return None

    def iterdir(self) -> list[Self]:
        self.store.invalidate_cache()
        keys = self._ask(lambda: self.store.ls(self.key, detail=False))
        return [self / posixpath.basename(key.rstrip("/")) for key in keys]

    def read_bytes(self) -> bytes:
        return self._ask(lambda: self.store.cat_file(self.key))  # pyright: ignore

    def write_bytes(self, content: bytes) -> None:
        try:
            self._ask(lambda: self.store.pipe_file(self.key, content))
        except FileNotFoundError:  # A store with real folders, such as SFTP.
            self._require_top()  # or `makedirs` would create a bucket
            self._ask(lambda: self.store.makedirs(posixpath.dirname(self.key), exist_ok=True))
            self._ask(lambda: self.store.pipe_file(self.key, content))

    def check_bucket(self) -> None:
        """Refuses a bucket that does not exist. A store that cannot tell is no reason to stop."""
        if hasattr(self.store, "split_path"):  # as the drivers of stores with buckets have
            self._require_top()

    def _require_top(self) -> None:
        top, is_missing = self.key.partition("/")[0], False
        with contextlib.suppress(OSError):
            is_missing = bool(top) and not dataclasses.replace(self, key=top).exists()
        if is_missing:
            raise FileNotFoundError(
                f"Cannot write to {self}: there is no bucket {top!r}. Check its name, or create it."
            )

    def _ask(self, request: Callable[[], T]) -> T:
        pauses = iter(PAUSES)
        while True:
            try:
                return request()
            except _FINAL as error:
                kind = next(kind for kind in _FINAL if isinstance(error, kind))
                raise kind(f"{self}: {error!r}") from error
            except Exception as error:
                if (pause := next(pauses, None)) is None:
                    raise OSError(f"{self}: {error!r}") from error
                time.sleep(pause)


class _Inline(ThreadPoolExecutor):
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future = Future[T]()
        future.set_result(fn(*args, **kwargs))
        return future


def outlast_thread_pools() -> None:
    """Keeps the drivers working at exit. Python shuts its pools down before `atexit` runs, and
    asyncio needs one to connect."""
    if asyn := sys.modules.get("fsspec.asyn"):
        for loop in filter(None, asyn.loop):
            loop.set_default_executor(_Inline())


def read_each(urls: Sequence[Url]) -> Iterator[bytes]:
    """The contents of files in one store, several at a time where its driver can do that."""
    for start in range(0, len(urls), _READ_TOGETHER):
        some = urls[start : start + _READ_TOGETHER]
        whole = [None] * len(some)
        contents = some[0].store.cat_ranges([url.key for url in some], whole, whole)
        for url, content in zip(some, contents, strict=True):
            yield url.read_bytes() if isinstance(content, Exception) else content
