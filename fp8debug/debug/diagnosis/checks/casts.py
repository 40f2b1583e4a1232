"""Casts to 8 bits or fewer that clip or flush, and padding that sets their scale."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from fp8debug.debug.cures.edits import Unquantize
from fp8debug.debug.cures.ladders import Candidate, rescaling
from fp8debug.debug.cures.positions import positions_of
from fp8debug.debug.diagnosis import casts, limits
from fp8debug.debug.diagnosis.casts import Clipping, Flushing, NarrowCast, ValueGrid
from fp8debug.debug.diagnosis.checks import Check, Diagnosis, Explained, Verdict, worst_of
from fp8debug.debug.diagnosis.delayed import DelayedScale
from fp8debug.debug.diagnosis.proposals import Curable
from fp8debug.debug.diagnosis.readings import Readings
from fp8debug.debug.rounding.suspects import Switch
from fp8debug.findings import Finding
from fp8debug.messages import percent
from fp8debug.program.call import Call
from fp8debug.program.ir import te_casts
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.primitives import MATMULS, PARTS, Nature, named

_EXPONENTIALS, _ADDS = named(Nature.EXPONENTIAL), named(Nature.ADD)
_RESCALES = PARTS | named(Nature.SCALE) | te_casts.CASTS
_FROZEN = (
    "Its scale is still at its first value, and the step returns that state unchanged. Keep the "
    "new scaling state. In Flax it is the gradient of `_overwrite_with_gradient`."
)


def check(call: Call) -> Check:
    graph, narrow = call.graph, list(casts.find_casts(call))
    stateful = () if call.gradients else narrow
    delayed = {cast: scale for cast in stateful if (scale := DelayedScale.of(call, cast))}
    # Most of a softmax, and of its gradient, is too small to matter.
    peaked = graph.downstream(graph.named(_EXPONENTIALS), graph.other_than(MATMULS))

    def prepare(readings: Readings) -> Readings:
        readings = _with_scales_warmed_up(delayed, peaked, readings)
        tried = _suspected_of_padding(narrow, readings)[: limits.PADDED_CASTS]
        silencers = {_silencer(cast): casts.without_loud_rows for cast in tried}
        return dataclasses.replace(readings, alterations={**readings.alterations, **silencers})

    def judge(readings: Readings, earlier: Diagnosis) -> Iterator[Verdict]:
        suspected = _suspected_of_padding(narrow, readings) if earlier.is_finite else []
        if untried := suspected[limits.PADDED_CASTS :]:
            yield f"Not checked for padding: {len(untried)} of the casts."
        padded = [cast for cast in suspected[: limits.PADDED_CASTS] if _is_padded(cast, readings)]
        alike = collections.defaultdict[tuple[str, str, bool], list[Finding]](list)
        at_fault = collections.defaultdict[tuple[str, str, bool], list[NarrowCast]](list)
        for cast in narrow:
            node, scale = graph.nodes[cast.path], delayed.get(cast)
            for fault in _faults(cast, readings, cast in padded, cast.path in peaked):
                is_frozen = scale and scale.is_new(readings.call) and not scale.changes(readings)
                placed = dataclasses.replace(
                    fault,
                    source=node.source,
                    argument=call.argument_behind(cast.path),
                    layer=_layer(call, cast.path),
                    remedy=_FROZEN if is_frozen and fault.kind != "padding" else fault.remedy,
                )
                alike[key := (fault.kind, node.source, node.is_transposed)].append(placed)
                at_fault[key] += [] if is_frozen else [cast]
                yield Explained({cast.path})
        for (kind, source, is_backward), faults in alike.items():
            worst, own = worst_of(faults), at_fault[kind, source, is_backward]
            is_excused = call.gradients and is_backward
            yield _as_note(worst) if is_excused else _with_cures(worst, own, readings)

    gauges = [gauge for cast in narrow for gauge in (*cast.clips, cast.flush)]
    returned = [scale.returned for scale in delayed.values()]
    return Check(judge, gauges + returned, order=40, prepare=prepare)


def _with_cures(finding: Finding, own: Sequence[NarrowCast], readings: Readings) -> Curable:
    if not own:
        return Curable(finding, [])
    grid = own[0].grid(readings)
    at = positions_of(readings.call.graph, (cast.flush.path for cast in own))
    dropped = Candidate(f"Drop the cast to {grid.dtype}.", (Unquantize(at),))
    has_room = any(cast.flushing(readings).amax < grid.largest / 2 for cast in own)
    is_misfit = has_room or finding.kind == "overflow"
    candidates = [*[rescaling(at, grid.largest)] * is_misfit, dropped]
    return Curable(finding, candidates, dropped.edits, allowed=limits.CLIPPED_ERROR * grid.ordinary)


def _with_scales_warmed_up(
    delayed: Mapping[NarrowCast, DelayedScale], peaked: set[Path], given: Readings
) -> Readings:
    """Gives each badly scaled cast whose state is new the state that the step returns."""
    readings = given
    for _ in range(limits.WARM_UP):
        changed = {}
        for cast, scale in delayed.items():
            is_faulty = any(_faults(cast, readings, False, cast.path in peaked))
            if is_faulty and scale.is_new(readings.call):
                changed |= scale.changes(readings)
        if not changed:
            break
        readings = readings.again(changed)
    if readings is given:
        return given
    return readings.noting(
        "Some delayed scales are still at their first value, and clip or flush. They were "
        "checked with the scaling state that the call returns, as a later step has it."
    )


def _suspected_of_padding(narrow: Sequence[NarrowCast], readings: Readings) -> list[NarrowCast]:
    suspected = (cast for cast in narrow if casts.may_be_padded(cast, readings))
    return sorted(suspected, key=lambda cast: -cast.flushing(readings).coarse_share)


def _silencer(cast: NarrowCast) -> Switch:
    return Switch(cast.flush.path, 0)


def _is_padded(cast: NarrowCast, readings: Readings) -> bool:
    """Whether its loudest rows can be zeroed with no effect on any output."""
    if cast.path not in (trials := readings.trials).relevant:
        return False
    return trials.errors([_silencer(cast)])[: len(trials.targets)].max() < limits.UNCHANGED


def _faults(
    cast: NarrowCast, readings: Readings, is_padded: bool, is_peaked: bool
) -> Iterator[Finding]:
    grid, clipping, flushing = cast.grid(readings), cast.clipping(readings), cast.flushing(readings)
    if clipping.error > limits.CLIPPED_ERROR * grid.ordinary:
        yield _overflow(grid, clipping)
    is_emptied = flushing.share > grid.flush_limit and not is_peaked
    if is_padded:
        yield _padding(grid, flushing)
    elif is_emptied or flushing.error > limits.FLUSHED_ERROR * grid.ordinary:
        yield _underflow(grid, flushing)


def _layer(call: Call, path: Path) -> str | None:
    """The site that the cast feeds, if it feeds one directly; otherwise the one that it follows."""
    graph = call.graph

    def restores(path: Path) -> bool:
        """A sum counts if it takes off a zero point, or is in `x + stop_gradient(q - x)`."""
        node = graph.nodes[path]
        if node.name not in _ADDS:
            return node.name in _RESCALES
        beside = (graph.nodes[p].name for p in node.sources | graph.users[path] if p in graph.nodes)
        return "stop_gradient" in beside or any(aval.size == 1 for aval in node.in_avals)

    fed = graph.users_of(graph.downstream([path], restores)) & call.matmuls.of_weights.keys()
    return call.layer(min(fed, default=path))


def _as_note(finding: Finding) -> str:
    return (
        f"{finding.title} in the backward pass of {finding.layer or finding.source}. A loss alone "
        "has neither the step's loss scale nor its scaling state, so this is no finding. Pass the "
        "train step to check it."
    )


def _overflow(grid: ValueGrid, seen: Clipping) -> Finding:
    return Finding(
        kind="overflow",
        title=f"A cast to {grid.dtype} clips",
        detail=f"{percent(seen.share)} of the values do not fit: they reach {seen.amax:.4g}, and "
        f"the format ends at {grid.largest:.6g}. That puts the tensor off by {percent(seen.error)} "
        f"in relative L2, where a well-scaled cast costs about {percent(grid.ordinary)}.",
        remedy="Take the scale from the tensor's largest magnitude, or give each channel its own.",
        stat="relative error",
        size=seen.error,
        limit=limits.CLIPPED_ERROR * grid.ordinary,
    )


def _underflow(grid: ValueGrid, seen: Flushing) -> Finding:
    remedy = "Its largest values leave the rest no room. Give each row or block a scale of its own."
    if 0 < seen.amax < grid.largest / 4:
        room = grid.largest / seen.amax
        remedy = f"Scale the tensor up before the cast: there is room for {room:.3g} times."
    return Finding(
        kind="underflow",
        title=f"A cast to {grid.dtype} flushes values to zero",
        detail=f"{percent(seen.share)} of the nonzero values become 0, and the loss of small "
        f"values puts the tensor off by {percent(seen.error)} in relative L2. The largest is "
        f"{seen.amax:.4g}, and the format ends at {grid.largest:.6g}.",
        remedy=remedy,
        stat="share of elements" if seen.share > seen.error else "relative error",
        size=max(seen.share, seen.error),
    )


def _padding(grid: ValueGrid, seen: Flushing) -> Finding:
    return Finding(
        kind="padding",
        title="Rows that reach no output set a scale",
        detail=f"The largest values of a tensor that is cast to {grid.dtype} are in "
        f"{seen.loud_rows:.0f} of its rows, from {seen.first_loud:.0f} to {seen.last_loud:.0f}, "
        f"and no output changes when those are zeroed. Under their scale "
        f"{percent(seen.coarse_share)} of the values lose most of their bits, and "
        f"{percent(seen.share)} become 0.",
        remedy="Zero the padding before the scale is taken. The other rows need no other recipe.",
        stat="share of elements",
        size=seen.coarse_share,
    )
