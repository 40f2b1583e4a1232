"""Runs the checks of one call. Each leaves out what an earlier one explains."""

import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fp8debug.debug.calls import check_checkable, watched_outputs
from fp8debug.debug.diagnosis import casts, nonfinite, state, weights
from fp8debug.debug.diagnosis.cast_faults import cast_faults
from fp8debug.debug.diagnosis.casts import NarrowCast
from fp8debug.debug.diagnosis.delayed import DelayedScales
from fp8debug.debug.diagnosis.readings import Checkup, Readings
from fp8debug.debug.diagnosis.roundings import Roundings
from fp8debug.debug.rounding.reruns import work
from fp8debug.findings import Finding
from fp8debug.program.call import Call
from fp8debug.program.ir.containers import Path
from fp8debug.program.processes import on_host, placed

# Causes come before their effects. The other kinds follow, the largest first.
_FIRST = ("misread_format", "nonfinite", "hidden_nonfinite", "dropped_scale")
FEWEST_RUNS, _MOST_RUNS = 16, 200
_WORK = 1 << 32  # Between those, the search may compute so many elements: seconds, on a CPU.
_WARM_UP = 8  # how many steps a delayed scale is given to leave its first value
_PADDED = 4  # how many casts are tried for padding. Each costs a run.


class Diagnosis:
    def __init__(self, call: Call, ignore: str | None, advance: Callable[[], None]) -> None:
        self.call, self.advance = call, advance
        self.watched = watched = watched_outputs(call.outputs, ignore)
        check_checkable(call, watched)
        self.found: list[Finding] = []
        self.notes: list[str] = []
        self.futile_scale: float | None = None  # a loss scale that it is no use to lower
        self.frozen: list[NarrowCast] = []  # casts whose delayed scale never leaves its first value
        self.states = [s for s in state.find_states(call) if s.output in watched]
        self.totals = state.find_totals(call, self.states)
        self.casts = list(casts.find_casts(call))
        self.delayed = DelayedScales.of(call, () if call.gradients else self.casts)
        self.codes = list(weights.find_codes(call))
        self.guards = list(nonfinite.find_guards(call))
        gauges = [
            *(gauge for cast in self.casts for gauge in cast.gauges),
            *(gauge for codes in self.codes for gauge in codes.factors),
            *(guard.gauge for guard in self.guards),
            *self.totals.values(),
        ]
        narrow = [s for s in self.states if state.may_lose_updates(call, s)]
        self.checkup = Checkup(call, gauges, narrow, self.delayed.all_outputs)

    def run(self, runs: int | None = None) -> tuple[Finding, ...]:
        """The findings, worst first."""
        affordable = _WORK // max(work(self.call.graph), 1)
        self._check(runs or min(max(affordable, FEWEST_RUNS), _MOST_RUNS))
        return tuple(sorted(self.found, key=_rank))

    @functools.cached_property
    def roundings(self) -> Roundings:
        """Those that `run` searched, or else all of them."""
        return Roundings(self.call, self.states, self.watched, (), (), self.advance)

    def _check(self, runs: int) -> None:
        readings = self._read(self.call)
        readings = self._with_scales_warmed_up(self._at_a_loss_scale_that_fits(readings))
        call, is_finite = self.call, self._check_finiteness(readings)
        self.found += weights.dropped_scales(call, self.codes, readings)
        if not is_finite:
            self._check_casts(readings, [])
            self.notes.append("Not checked until all is finite: roundings, and lost updates.")
            return
        stores = self._check_updates(readings)
        coarse = [c for c in self.casts if casts.may_be_padded(call.graph, c, readings)]
        coarse.sort(key=lambda cast: -cast.flushing(readings).coarse_share)
        if len(coarse) > _PADDED:
            self.notes.append(f"Not checked for padding: {len(coarse) - _PADDED} of the casts.")
        self.roundings = roundings = Roundings(
            call, self.states, self.watched, stores, coarse[:_PADDED], self.advance
        )
        found, notes = roundings.search(runs, self._check_casts(readings, roundings.padded()))
        self.found += found
        self.found += [] if self.found else roundings.unexplained()
        self.notes += notes

    def _read(self, call: Call) -> Readings:
        self.advance()
        return self.checkup(call.inputs)

    def _at_a_loss_scale_that_fits(self, readings: Readings) -> Readings:
        """Dynamic loss scaling overflows now and then by design. That is no fault if it copes."""
        guards = nonfinite.tripped(self.guards, readings)
        if not guards or (index := nonfinite.loss_scale(self.call, guards)) is None:
            return readings
        given = np.asarray(on_host(self.call.inputs[index]))
        scale = given.item()
        while scale > 1:
            scale = max(scale / 8, 1)
            lowered = _with_inputs(self.call, {index: np.full_like(given, scale)})
            if not nonfinite.tripped(self.guards, calm := self._read(lowered)):
                self.notes.append(
                    f"The step is skipped at its loss scale of {given.item():g}, and goes through "
                    f"at {scale:g}, which is how dynamic scaling works. It was checked there."
                )
                self.call = lowered
                return calm
        self.futile_scale = given.item()
        return readings

    def _with_scales_warmed_up(self, readings: Readings) -> Readings:
        """Gives each badly scaled cast whose state is new the state that the step returns."""
        steps = 0
        while self.delayed.outputs and steps < _WARM_UP:
            inputs = self.call.inputs
            faults = cast_faults(self.call, list(self.delayed.outputs), readings)
            new = [
                cast for _, about in faults for cast in about if self.delayed.is_new(cast, inputs)
            ]
            states = {cast: self.delayed.advanced(cast, inputs, readings.kept) for cast in new}
            self.frozen = [cast for cast, changed in states.items() if not changed]
            if not any(states.values()):
                break
            changed = {i: array for arrays in states.values() for i, array in arrays.items()}
            self.call = _with_inputs(self.call, changed)
            readings, steps = self._read(self.call), steps + 1
        if steps:
            self.notes.append(
                "Some delayed scales are still at their first value, and clip or flush. They were "
                "checked with the scaling state that the call returns, as a later step has it."
            )
        return readings

    def _check_finiteness(self, readings: Readings) -> bool:
        call = self.call
        bad = {i: name for i, name in self.watched.items() if i in readings.spoilt}
        masked = {i: name for i, name in self.watched.items() if i in readings.masked}
        if bad or masked:
            origin = nonfinite.origin_in_outputs(call, bad or masked)
            if bad or not origin.is_mask:
                self.found.append(nonfinite.visible(call, origin))
                return False
            self.notes.append(f"{origin.output} holds -Inf, which is taken for a mask.")
        guards = nonfinite.tripped(self.guards, readings)
        if guards and (found := nonfinite.hidden(call, guards, readings, self.futile_scale)):
            self.found.append(found)
            return False
        return True

    def _check_updates(self, readings: Readings) -> set[Path]:
        """Returns the operations that update in vain."""
        updates, stores = dict(readings.updates), set[Path]()
        for total, gauge in self.totals.items():
            due, lost = sum(readings.gauges[gauge], np.zeros(2, int))
            updates[total] = int(due), int(lost)
        for finding, states in state.lost_updates(self.call, updates):
            self.found.append(finding)
            stores.update(path for lost in states for path in lost.chain)
        return stores

    def _check_casts(self, readings: Readings, padded: Sequence[NarrowCast]) -> set[Path]:
        """Returns the casts that are at fault."""
        call, faulty = self.call, set[Path]()
        for finding, about in cast_faults(call, self.casts, readings, padded, self.frozen):
            faulty.update(cast.path for cast in about)
            if call.gradients and about[0].path in call.graph.transposed:
                self.notes.append(
                    f"{finding.title} in the backward pass of {finding.layer or finding.source}. "
                    "A loss alone has neither the step's loss scale nor its scaling state, so this "
                    "is no finding. Pass the train step to check it."
                )
            else:
                self.found.append(finding)
        return faulty


def _with_inputs(call: Call, changed: Mapping[int, ArrayLike]) -> Call:
    """The same call, with other values for some inputs. They are placed as the old ones."""
    inputs = list(call.inputs)
    for i, array in changed.items():
        is_placed = isinstance(inputs[i], jax.Array) and inputs[i].committed
        inputs[i] = (
            placed(np.asarray(array), inputs[i].sharding) if is_placed else jnp.asarray(array)
        )
    return call.with_values(inputs)


def _rank(finding: Finding) -> tuple[int, float]:
    tier = _FIRST.index(finding.kind) if finding.kind in _FIRST else len(_FIRST)
    # Half a step is about twice what a cast moves a value by on average.
    return tier, -(finding.size or 0) * (0.5 if finding.is_bound else 1)
