"""An object store in memory that fails when told to, and cannot append."""

import contextlib
import threading
import uuid
from urllib.parse import urlsplit

import fsspec
from fsspec.implementations.memory import MemoryFileSystem


class DriverError(Exception):
    """As with real drivers, no OSError."""


class Flaky(MemoryFileSystem):
    protocol = "flaky"

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.store, self.pseudo_dirs = {}, [""]
        self.reset()

    def reset(self):
        self.fails = lambda: False
        self.threads = set()
        self.uploads, self.failures = threading.Semaphore(0), threading.Semaphore(0)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def _request(self):
        self.threads.add(threading.current_thread())
        if self.fails():
            self.failures.release()
            raise DriverError("503")

    def pipe_file(self, path, value, **kwargs):
        self._request()
        super()._open(path, "wb", data=value)
        self._request()  # The upload has landed, and its answer is lost.
        self.uploads.release()

    def cat_file(self, path, *args, **kwargs):
        self._request()
        return super().cat_file(path, *args, **kwargs)

    def ls(self, path, *args, **kwargs):
        self._request()
        return super().ls(path, *args, **kwargs)

    def info(self, path, **kwargs):
        self._request()
        return super().info(path, **kwargs)

    def exists(self, path, **kwargs):
        raise AssertionError("Most drivers answer False here when a request fails.")


class Hosted(MemoryFileSystem):
    """Its URLs name a host that is no part of a file's path, as SFTP's do."""

    protocol = "hosted"

    @classmethod
    def _strip_protocol(cls, path):
        return urlsplit(path).path

    @staticmethod
    def _get_kwargs_from_urls(path):
        return {"host": host} if (host := urlsplit(path).netloc) else {}


fsspec.register_implementation("flaky", Flaky, clobber=True)
fsspec.register_implementation("hosted", Hosted, clobber=True)


@contextlib.contextmanager
def bucket(protocol):
    """The URL of a new folder."""
    store, name = fsspec.filesystem(protocol), uuid.uuid4().hex
    yield f"{protocol}://{name}"
    for key in [key for key in store.store if key.startswith(f"/{name}")]:
        del store.store[key]
