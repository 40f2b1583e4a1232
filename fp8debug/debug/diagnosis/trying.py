"""Runs the cures that the checks propose, as `fix` would, and picks the cheapest that works."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fp8debug.compat import Arrays
from fp8debug.debug import arrays
from fp8debug.debug.chains import CASTS, FLOAT32, in_float32
from fp8debug.debug.cures.curing import Curing
from fp8debug.debug.cures.edits import Edit, Unquantize, Widen, in_effect
from fp8debug.debug.cures.ladders import Candidate, everything
from fp8debug.debug.diagnosis import limits
from fp8debug.debug.diagnosis.call import DiagnosedCall
from fp8debug.debug.diagnosis.proposals import Curable, Metered, Proposal
from fp8debug.debug.diagnosis.readings import Readings
from fp8debug.debug.rounding.limits import CURED
from fp8debug.debug.rounding.reruns import Rerun, bits, compiled
from fp8debug.findings import Cure, Finding
from fp8debug.messages import plural
from fp8debug.program.derivative import with_gradients
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.graph import ARGUMENT
from fp8debug.program.ir.precision import bind_on
from fp8debug.program.ir.primitives import MATMULS
from fp8debug.program.rewrite import Step, rewrite


def cures(
    own: DiagnosedCall, readings: Readings, proposals: Sequence[Proposal]
) -> dict[Finding, Cure]:
    """`own` is the function as it was given, without the gradient that the readings may have."""
    own = own.with_values(readings.call.inputs)
    curable = [proposal for proposal in proposals if isinstance(proposal, Curable)]
    metered = [proposal for proposal in proposals if isinstance(proposal, Metered)]
    return dict([*_Tries(own, readings, curable).cures(), *_by_meters(own, readings, metered)])


class _Tries:
    """Each cure is run with those of the other findings, whose errors would hide its gain."""

    def __init__(self, own: DiagnosedCall, readings: Readings, curable: Sequence[Curable]) -> None:
        self.own, self.readings = own, readings
        ladders = {each: self._distinct(each.candidates) for each in curable}
        self.ladders = {each: ladder for each, ladder in ladders.items() if ladder}
        self.ideal = [edit for each in self.ladders for edit in each.ideal if self._curing([edit])]
        self.known: dict[frozenset[Edit], np.ndarray] = {}

    def cures(self) -> Iterator[tuple[Finding, Cure]]:
        if not self.ladders or not self.readings.trials.targets:
            return
        if any(arrays.nans(array).any() for array in self._reference):  # No precision cures that.
            return
        trials = self.readings.trials
        before = trials.errors_of(
            [self.readings.outputs[t.output] for t in trials.targets], self._reference
        )
        worst = int((before / trials.limits[: len(before)]).argmax())
        targets = {each: worst if each.target is None else each.target for each in self.ladders}
        chosen = {each: max(ladder, key=self._cost) for each, ladder in self.ladders.items()}
        for each, target in targets.items():
            others = [edit for other, c in chosen.items() if other is not each for edit in c.edits]
            if found := self._cheapest(each, others, target, before[target]):
                chosen[each] = found
            else:
                del chosen[each]
        together = [edit for candidate in chosen.values() for edit in candidate.edits]
        left = in_effect(together)
        for each, candidate in chosen.items():
            if not any(left[edit].positions for edit in candidate.edits):  # Another drops its cast.
                at = candidate.edits[0].positions
                drops = (c for c in chosen.values() if isinstance(c.edits[0], Unquantize))
                candidate = next(c for c in drops if c.edits[0].positions & at)
            figures = float(before[targets[each]]), float(self._errors(together)[targets[each]])
            if self._gains(each, targets[each], *figures):
                yield each.finding, self._cure(candidate, targets[each], *figures)

    def _cure(self, candidate: Candidate, target: int, before: float, after: float) -> Cure:
        trials, is_wide = self.readings.trials, Curing(self.own, candidate.edits).returns_wide
        returned = ", ".join(itertools.compress(self.own.outputs, is_wide))
        more, flops = self._cost(candidate)
        return Cure(
            change=candidate.change + (returned and f" Return {returned} in float32."),
            measure="your metric" if trials.metric else f"the error of {trials.names[target]}",
            before=before,
            after=after,
            is_fraction=not trials.metric,
            bytes=more,
            flops=flops,
            edits=candidate.edits,
        )

    def _allowed(self, each: Curable, target: int) -> float:
        return each.allowed or self.readings.trials.limits[target] / 2

    def _gains(self, each: Curable, target: int, before: float, after: float) -> bool:
        """What is wrong on paper is worth curing, even if these outputs hardly show it."""
        is_no_worse = after <= max(before, self._allowed(each, target))
        return after < CURED * before or bool(each.ideal and is_no_worse and math.isfinite(after))

    def _cheapest(
        self, each: Curable, others: Sequence[Edit], target: int, before: float
    ) -> Candidate | None:
        ladder = self.ladders[each]
        error = lambda candidate: self._errors([*others, *candidate.edits])[target]
        gains = lambda candidate: self._gains(each, target, before, error(candidate))
        floor = lambda: min(map(error, {max(ladder, key=self._cost), ladder[-1]}))
        for candidate in filter(gains, ladder):
            left = error(candidate)
            if left <= self._allowed(each, target) or left <= limits.NEAR_BEST * floor():
                return candidate
        last = [] if each.ideal else self._distinct([everything(self.own.graph)])
        return next(filter(gains, last), None)

    def _curing(self, edits: Sequence[Edit]) -> Curing | None:
        """None if they do not apply, or would change the dtype of the state that is returned."""
        try:
            curing = Curing(self.own, edits)
        except NotImplementedError:
            return None
        changes_state = any(curing.returns_wide[state.output] for state in self.own.states)
        return None if curing.unmatched or changes_state else curing

    def _distinct(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        found = {}
        for candidate in candidates:
            if curing := self._curing(candidate.edits):
                kinds = tuple(map(type, candidate.edits))
                found.setdefault((curing.changed, kinds, *curing.returns_wide), candidate)
        return list(found.values())

    def _cost(self, candidate: Candidate) -> tuple[int, int]:
        """That of the backward pass counts too, where there is one."""
        return Curing(self.readings.call, candidate.edits).cost()

    @functools.cached_property
    def _reference(self) -> Arrays:
        return self._run(self.ideal, is_wide=True) if self.ideal else self.readings.trials.exact

    def _errors(self, edits: Sequence[Edit]) -> np.ndarray:
        if (key := frozenset(edits)) not in self.known:
            self.known[key] = self.readings.trials.errors_of(self._run(edits), self._reference)
        return self.known[key]

    def _run(self, edits: Sequence[Edit], is_wide: bool = False) -> Arrays:
        own, gradients, trials = self.own, self.readings.call.gradients, self.readings.trials

        def operation(step: Step[None], inputs: Arrays) -> Arrays:
            if is_wide:
                return in_float32(step.eqn, inputs)
            return bind_on(own.graph.device, step.eqn, inputs)

        def program(consts: Arrays, inputs: Arrays) -> Arrays:
            cured = own.with_values(inputs, consts).retraced(Curing(own, edits).run)
            cured = with_gradients(cured, gradients) if gradients else cured
            outputs, _ = rewrite(cured, Rerun(operation, FLOAT32 if is_wide else None))
            return [outputs[target.output] for target in trials.targets]

        self.readings.on_run()
        return compiled(program, own.graph)(own.jaxpr.consts, own.inputs)


def _by_meters(
    own: DiagnosedCall, readings: Readings, metered: Sequence[Metered]
) -> Iterator[tuple[Finding, Cure]]:
    """One run tries them all, on the function as it is traced with float32 state."""
    if not metered:
        return
    narrow = {i for each in metered for i in each.states if bits(own.inputs[i]) < 32}
    try:
        call = own.in_float32(narrow) if narrow else own
    except (TypeError, ValueError):  # The function takes no other dtype, so nothing can be tried.
        return
    if len(call.outputs) != len(own.outputs):
        return
    casts = {each: _casts_down(call, each.states) for each in metered}
    rewrites = {each: [*(each.candidate.edits if each.candidate else ())] for each in metered}
    for each, paths in casts.items():
        if paths:
            between = call.graph.downstream(paths, _between(call, each.states))
            rewrites[each].append(Widen.of(call.graph, between, is_returned=True))
    changed = call.retraced(Curing(call, (edit for own in rewrites.values() for edit in own)).run)
    meters = {each: each.meter(changed) for each in metered}
    gauges = [gauge for meter in meters.values() for gauge in meter.gauges]
    measured = Readings.of(changed, gauges, None, readings.on_run)
    for each, meter in meters.items():
        before, after = each.finding.size or 0, meter.size(measured)
        stored = [i for i in each.states if i in narrow]
        elements = sum(own.inputs[i].size for i in stored)
        more, flops = Curing(call, rewrites[each]).cost()
        lines = dict.fromkeys(call.graph.nodes[path].source for path in sorted(casts[each]))
        change = each.candidate.change if each.candidate else _in_words(own, stored, [*lines])
        cure = Cure(
            change=change,
            needs_edit=bool(stored),
            measure=each.measure,
            before=before,
            after=after,
            bytes=more + 2 * elements,
            flops=flops + elements,
            edits=() if stored else tuple(rewrites[each]),
        )
        if after < CURED * before:
            yield each.finding, cure


def _between(call: DiagnosedCall, states: Mapping[int, int]) -> set[Path]:
    """The operations on the way from the states' old values to their new ones."""
    graph = call.graph
    is_direct = lambda path: graph.nodes[path].name not in MATMULS and path not in graph.transposed
    ends = (source for output in states.values() for source in graph.results[output])
    return graph.upstream(ends, graph.after(((ARGUMENT, i) for i in states), is_direct))


def _casts_down(call: DiagnosedCall, states: Mapping[int, int]) -> set[Path]:
    casts = _between(call, states) & call.graph.named(CASTS)
    return {path for path in casts if bits(call.graph.nodes[path].aval) < 32}


def _in_words(call: DiagnosedCall, arguments: Sequence[int], casts: Sequence[str]) -> str:
    drop = f"the {plural('cast', len(casts))} at {', '.join(casts)}"
    if not arguments:
        return f"Drop {drop}."
    more = len(arguments) - 1
    others = f" and {more:,} more {plural('array', more)}" if more else ""
    ending = f", and drop {drop}" if casts else ""
    return f"Pass {call.arguments[arguments[0]]}{others} as .astype(jnp.float32){ending}."
