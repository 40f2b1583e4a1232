"""What every stored format shares: paths and URLs, a checked version, and a write that is whole."""

import contextlib
import io
import itertools
import os
import re
import tempfile
import threading
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Union

if TYPE_CHECKING:
    from fp8debug.files.urls import Url

Location = Union[Path, "Url"]
_naming = threading.Lock()  # Not every store can create a file only if its name is free.


def locate(path: str | os.PathLike[str]) -> Location:
    """What a user's path stands for: an fsspec URL, or a local path with `~` expanded."""
    text = os.fspath(path)
    if re.match(r"[A-Za-z][\w+.:-]+://", text):
        from fp8debug.files.urls import Url

        url = path if isinstance(path, Url) else Url.parse(text)
        return Path(url.path) if text.startswith("file://") else url
    if squeezed := re.match(r"([a-z][a-z0-9]+):/(.*)", text):
        raise ValueError(
            f"{text} looks like a URL that lost a slash, as in a pathlib.Path. Pass the string "
            f"'{squeezed[1]}://{squeezed[2]}', or './{text}' for a local folder."
        )
    return Path(os.path.expanduser(text))


def locate_page(path: str | os.PathLike[str]) -> Location:
    """Where to write an HTML page. A command asks before its work, so as to refuse at once."""
    found = locate(path)
    if os.fspath(path).endswith("/") or found.is_dir():
        raise ValueError(f"{path} is a folder. Name a file such as report.html.")
    if found.name.endswith(".jsonl"):
        raise ValueError(f"{path} may hold a run. Name a file such as report.html.")
    return found


def check_version(where: object, kind: str, found: object, newest: int) -> None:
    """Every earlier version of a format still opens, so only a later one is refused."""
    if str(found).removesuffix(".0") not in map(str, range(1, newest + 1)):
        raise ValueError(
            f"{where} has {kind} format {found}, and this fp8debug reads up to {newest}. "
            "Upgrade fp8debug."
        )


def write(path: str | os.PathLike[str], content: bytes) -> None:
    """Replaces the file whole. A failure leaves an earlier one as it was.

    For a URL that is up to the store: an object store shows an upload only once it is complete.
    """
    path = locate(path)
    if not isinstance(path, Path) or (path.exists() and not path.is_file()):  # such as /dev/null
        path.write_bytes(content)
        return
    path = path.resolve()
    with _draft(path.parent, content) as draft:
        draft.replace(path)


def write_new(path: Location, content: bytes) -> Location:
    """As `write`, but never over another file: a second `a.x` becomes `a.1.x`, and so on."""
    stem, suffix = os.path.splitext(path.name)
    names = (f"{stem}.{n}{suffix}" if n else path.name for n in itertools.count())
    if not isinstance(path, Path):
        with _naming:
            url = next(url for url in map(path.parent.joinpath, names) if not url.exists())
            url.write_bytes(content)
        return url
    with _draft(path.parent, content) as draft:
        while True:
            with contextlib.suppress(FileExistsError):
                (free := path.with_name(next(names))).touch(exist_ok=False)
                return draft.replace(free)


@contextlib.contextmanager
def _draft(folder: Path, content: bytes) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".{uuid.uuid4().hex}.partial"
    try:
        draft.write_bytes(content)
        yield draft
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def on_disk(path: str | os.PathLike[str]) -> Iterator[Path]:
    """The file itself, or a passing copy of a remote one, for a library that needs a path."""
    path = locate(path)
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, "copy")).write_bytes(path.read_bytes())
        yield copy


def open_each(files: Sequence[Location]) -> Iterator[BinaryIO]:
    """A stream of each of one folder's files in turn, for the caller to close."""
    if remote := [file for file in files if not isinstance(file, Path)]:
        from fp8debug.files.urls import read_each

        return map(io.BytesIO, read_each(remote))
    return (open(file, "rb") for file in files)
