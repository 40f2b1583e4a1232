"""What every stored format shares: a version that is checked, and a write that is whole."""

import contextlib
import itertools
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def check_version(where: Any, kind: str, found: Any, newest: int) -> None:
    """Every earlier version of a format still opens, so only a later one is refused."""
    if str(found) not in map(str, range(1, newest + 1)):
        raise ValueError(
            f"{where} has {kind} format {found}, and this fp8debug reads up to {newest}. "
            "Upgrade fp8debug."
        )


def write(path: str | os.PathLike[str], content: bytes) -> None:
    """Replaces the file whole. A failure leaves an earlier one as it was."""
    path = Path(path)
    if path.exists() and not path.is_file():  # such as /dev/null
        path.write_bytes(content)
        return
    path = path.resolve()
    with _draft(path.parent, content) as draft:
        draft.replace(path)


def write_new(path: Path, content: bytes) -> Path:
    """As `write`, but never over another file: a second `a.x` becomes `a.1.x`, and so on."""
    names = (path.with_stem(f"{path.stem}.{n}") if n else path for n in itertools.count())
    with _draft(path.parent, content) as draft:
        while True:
            with contextlib.suppress(FileExistsError):
                (free := next(names)).touch(exist_ok=False)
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
