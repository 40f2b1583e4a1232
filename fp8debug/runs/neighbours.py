"""The other writers of a run's folder. A later writer's records replace an earlier one's, which is
right only if it resumes the same experiment, and the earlier one has stopped."""

import contextlib
import re
from collections.abc import Iterable
from datetime import UTC, datetime

from fp8debug.files.stored import Location
from fp8debug.numerics.record import Record, Where, is_repeat
from fp8debug.runs import limits, reader

_NAME = re.compile(r"records-(?P<attempt>\d+)-(?P<first>p(?P<process>\d+)-(?P<id>\w+)-0+\.)?")


class Neighbours:
    """As one writer sees them. Only those with its process number can clash with it."""

    def __init__(self, folder: Location, process: int, own_id: str, may_be_rank: bool):
        self._folder, self._process, self._may_be_rank = folder, process, may_be_rank
        self.has_joined = False
        self._cleared = {own_id}
        self._first: list[Record] = []
        self._places: set[Where] = set()
        self._last_call = datetime.now(UTC)

    def note(self, records: list[Record]) -> None:
        self._first = self._first or records
        self._places.update((record.layer, record.tensor) for record in records)
        self._last_call = datetime.now(UTC)

    def join(self) -> int:
        """The number of this attempt. Refuses to resume another experiment."""
        files = self._folder.iterdir() if self._folder.exists() else []
        names = sorted(file.name for file in files)
        earlier = self._unknown(names)
        openings = (reader.opening(file) for file in earlier.values())
        stored = {(r.step, r.layer, r.tensor): r for run in openings for r in run}
        early = (r for r in self._first if r.step is not None and r.step <= limits.UNTRAINED)
        pairs = [(old, r) for r in early if (old := stored.get((r.step, r.layer, r.tensor)))]
        for old, new in pairs:
            if what := _difference(old, new):
                raise ValueError(
                    f"{self._folder} holds another experiment, in which {new.layer!r} has {what} "
                    f"at step {new.step}. Give this one a folder of its own, or empty that one."
                )
        # Rounding may vary from one start to the next, but hardly in every layer.
        repeats = [is_repeat(old, new) for old, new in pairs if new.tensor == "activation"]
        if self._may_be_rank and repeats and not any(repeats):
            raise ValueError(
                f"{self._folder} holds a run that began on other data. If this is another rank of "
                "it, give each fd.RunWriter(folder, process=rank, processes=n). If it starts the "
                "job again, give process=0, processes=1. Otherwise give it a folder of its own."
            )
        self._cleared.update(earlier)
        self.has_joined = True
        return max((int(m["attempt"]) + 1 for m in map(_NAME.match, names) if m), default=0)

    def check(self) -> None:
        """Refuses a writer of the same tensors that began while this one was still logging."""
        with contextlib.suppress(OSError):  # Writing meets that too, and deals with it.
            for writer, file in self._unknown(f.name for f in self._folder.iterdir()).items():
                run = reader.opening(file)
                started = (datetime.fromisoformat(str(h["started"])) for h in run.headers)
                if not run or next(started) > self._last_call:
                    continue
                self._cleared.add(writer)
                if any((record.layer, record.tensor) in self._places for record in run):
                    raise ValueError(
                        f"Another writer logs the same tensors to {file}, and its records would "
                        "replace this one's. Give each process of a job fd.RunWriter(folder, "
                        "process=rank, processes=n), and each experiment a folder of its own."
                    )

    def _unknown(self, names: Iterable[str]) -> dict[str, Location]:
        """Each such writer's first file."""
        firsts = (m for m in map(_NAME.match, names) if m and m["first"])
        return {
            m["id"]: self._folder / m.string
            for m in firsts
            if int(m["process"]) == self._process and m["id"] not in self._cleared
        }


def _difference(old: Record, new: Record) -> str:
    """What shows two records of one tensor at one step to be of different experiments."""
    if old.constant and new.constant and not is_repeat(old, new):
        return "other weights"
    recipes = {record.recipe if record.quantized else None for record in (old, new)}
    return "another recipe" if len(recipes) > 1 else ""
