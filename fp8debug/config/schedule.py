"""The steps on which a rule is active."""

import dataclasses
import functools
import itertools
import numbers
import operator
from collections.abc import Sequence

import jax
import numpy as np

LAST_STEP = 2**53  # Past it, not every reader of JSON tells two steps apart.


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Steps that `freq` divides, inside one of the windows. Both ends of a window are included."""

    freq: int = 1
    windows: tuple[tuple[int, int], ...] = ((0, LAST_STEP),)

    @classmethod
    def of(
        cls,
        freq: int = 1,
        start_step: int | None = None,
        end_step: int | None = None,
        start_end_list: Sequence[Sequence[int | None]] | None = None,
    ) -> "Schedule":
        windows = []
        for window in start_end_list or [(start_step, end_step)]:
            if not isinstance(window, Sequence) or len(window) != 2:
                raise ValueError(f"start_end_list holds [start, end] pairs, not {window!r}.")
            start = _whole("A start step", window[0] or 0, 0)
            end = LAST_STEP if window[1] in (None, -1) else _whole("An end step", window[1], start)
            windows.append((start, end))
        return cls(_whole("freq", freq, 1), tuple(windows))

    @property
    def is_always(self) -> bool:
        return self.freq == 1 and (0, LAST_STEP) in self.windows

    def is_active(self, step: int | jax.Array | None) -> bool | jax.Array:
        """A bool for an integer, and a traced bool for a traced step. None is always logged."""
        if step is None or self.is_always:
            return True
        if isinstance(step, int):
            return not step % self.freq and any(a <= step <= b for a, b in self.windows)
        number, last = step.dtype.type, np.iinfo(step.dtype).max
        inside = [
            (step >= number(start) if start else True) & (step <= number(min(end, last)))
            for start, end in self.windows
            if start <= last
        ]
        divides = (step % number(self.freq) if self.freq <= last else step) == 0
        return divides & functools.reduce(operator.or_, inside, False)


@dataclasses.dataclass(frozen=True)
class Phases:
    """The parts of a run that some schedules tell apart. Without any, a run is one phase."""

    schedules: tuple[Schedule, ...] = ()

    @functools.cached_property
    def cases(self) -> list[tuple[bool, ...]]:
        """For each phase, whether each schedule is active."""

        def possible(schedule: Schedule, step: int) -> tuple[bool, ...]:
            is_inside = any(start <= step <= end for start, end in schedule.windows)
            return (False, True) if is_inside and schedule.freq > 1 else (is_inside,)

        windows = (window for schedule in self.schedules for window in schedule.windows)
        edges = {0, *(edge for start, end in windows for edge in (start, min(end + 1, LAST_STEP)))}
        each = ([possible(schedule, edge) for schedule in self.schedules] for edge in edges)
        return sorted({case for own in each for case in itertools.product(*own)})

    def includes(self, phase: int, schedule: Schedule) -> bool:
        return schedule.is_always or self.cases[phase][self.schedules.index(schedule)]

    def at(self, step: int | jax.Array | None) -> int | jax.Array:
        """The phase of a step, traced if the step is."""
        if step is None and self.schedules:
            raise ValueError(
                "A Quantize rule applies only on some steps, so the call needs its step. Pass "
                "step=, or wrap the function with step_from=."
            )
        active = [schedule.is_active(step) for schedule in self.schedules]
        matches = lambda case: functools.reduce(operator.and_, map(operator.eq, active, case), True)
        return sum(phase * matches(case) for phase, case in enumerate(self.cases))


def _whole(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return min(int(value), LAST_STEP)
