"""The default sink: when a step is printed, and how much of the run is remembered to judge it."""

import atexit
import dataclasses
import shutil
import threading
from collections.abc import Iterable, Sequence

from fp8debug.display import Table
from fp8debug.numerics.partials import Partial
from fp8debug.numerics.record import Record, Where, each_record, join, numbers
from fp8debug.program.matmuls.geometry import BACKWARD
from fp8debug.report import limits
from fp8debug.report.digest import Digest
from fp8debug.report.timeline import Timeline
from fp8debug.runs.rollbacks import Rollbacks, calls
from fp8debug.runs.rows import Builder, Encoded
from fp8debug.runs.run import Run


class Printer:
    """The sink that `instrument` has by default. It prints what the report's checks find.

    The first step, and one with a new finding, takes at most 25 lines: a verdict, the worst
    tensors, and what changed. Any other takes one. Lines fit the terminal. It remembers only a
    sample of the earlier steps, so the report of a stored run is the better judge of slow faults.

    Args:
        everything: Print a table of every tensor's statistics at every call instead.
    """

    def __init__(self, *, everything: bool = False):
        self._everything, self._lock = everything, threading.Lock()
        self._steps, self._calls, self._rollbacks = _Log("step"), _Log("call"), Rollbacks()

    def __call__(self, records: Iterable[Record]) -> None:
        records = list(each_record(records))
        if self._everything and records:
            return print(_table(records), flush=True)
        with self._lock:
            for first, call in calls(records):
                if first.step is None:
                    self._calls.add(self._calls.next_call(call), call)
                    continue
                known = self._rollbacks.count
                self._rollbacks.attempt(int(first.step), call, first.rollbacks)
                if self._rollbacks.count > known:
                    self._steps.go_back(int(first.step))
                self._steps.add(int(first.step), call)


def _table(records: Sequence[Record]) -> Table:
    rows = [numbers(r) | {n: "n/a" for n in r.unavailable if n not in r.stats} for r in records]
    names = list(dict.fromkeys(name for row in rows for name in row))
    in_use = lambda r: r.recipe if r.quantized else r.recipe and f"none (what if {r.recipe})"
    lines = [
        (
            *("-" if r.step is None else r.step, r.layer, r.tensor, in_use(r)),
            *(row.get(name, "") for name in names),
        )
        for r, row in zip(records, rows, strict=True)
    ]
    return Table(("step", "layer", "tensor", "recipe in use", *names), lines, text_columns=4)


@dataclasses.dataclass
class _Moment:
    """A step, or a call without one."""

    number: int  # how many came before it
    records: dict[Where, Record] = dataclasses.field(default_factory=dict)
    encoded: dict[Where, Encoded] = dataclasses.field(default_factory=dict)
    is_printed: bool = False
    has_late_backward: bool = False  # which came in a call of its own

    @property
    def has_backward(self) -> bool:
        return any(tensor in BACKWARD for _, tensor in self.records)


class _Log:
    """The latest moments, and an even sample of those before them."""

    def __init__(self, noun: str):
        self._digest, self._coder = Digest(noun), Builder()
        self._moments: dict[int, _Moment] = {}
        self._count, self._held = 0, None

    def next_call(self, places: Iterable[Where]) -> int:
        """A call without a step has ended when one of its tensors comes again."""
        last = max(self._moments, default=0)
        is_over = last in self._moments and any(p in self._moments[last].records for p in places)
        return last + is_over

    def go_back(self, step: int) -> None:
        self._release()
        self._moments = {time: kept for time, kept in self._moments.items() if time < step}

    def add(self, time: int, call: dict[Where, Record]) -> None:
        if time not in self._moments:
            self._release()
            self._begin(time)
        moment = self._moments[time]
        is_forward = bool(moment.records) and not moment.has_backward
        for place, part in call.items():
            whole = join([moment.records[place], part]) if place in moment.records else part
            moment.records[place] = whole
            moment.encoded[place] = self._coder.encoded(_as_numbers(whole, time))
        moment.has_late_backward |= is_forward and moment.has_backward
        before = self._moments.get(max((t for t in self._moments if t < time), default=time))
        is_early = before and before.has_late_backward and not moment.has_backward
        if is_early and not self._timeline([moment]).nonfinite.any():
            # The derivative's records are due, and one line is to speak for both passes.
            if self._held is None:
                atexit.register(self._release)
            self._held = time
        else:
            self._release(time)

    def _begin(self, time: int) -> None:
        stride = 2 ** (self._count // limits.PRINT_SAMPLE).bit_length()
        is_recent = lambda moment: moment.number >= self._count - limits.PRINT_RECENT
        self._moments = {
            t: kept
            for t, kept in self._moments.items()
            if is_recent(kept) or not kept.number % stride
        }
        self._moments[time] = _Moment(self._count)
        self._count += 1

    def _release(self, *more: int) -> None:
        held, self._held = self._held, None
        atexit.unregister(self._release)
        for time in dict.fromkeys(t for t in (held, *more) if t is not None):
            moment, width = self._moments[time], shutil.get_terminal_size().columns
            so_far = self._timeline(kept for t, kept in self._moments.items() if t <= time)
            lines = self._digest.tell(so_far, self._timeline([moment]), width, moment.is_printed)
            moment.is_printed = True
            if lines:
                print("\n".join(lines), flush=True)

    def _timeline(self, moments: Iterable[_Moment]) -> Timeline:
        builder = self._coder.emptied()
        for part in (part for moment in moments for part in moment.encoded.values()):
            builder.add(part)
        return Timeline(Run(builder.merged()))


def _as_numbers(record: Record, time: int) -> Record:
    """Without its arrays, which no check reads."""
    is_array = lambda partial: any(getattr(value, "ndim", 0) for value in partial.values)
    partials = {
        name: Partial("max", (record.stats[name],)) if is_array(partial) else partial
        for name, partial in record.partials.items()
        if not is_array(partial) or isinstance(record.stats[name], float)
    }
    return dataclasses.replace(record, step=time, partials=partials)
