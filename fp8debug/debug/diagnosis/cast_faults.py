"""Judges what the narrow casts clip and flush, and words it."""

import collections
import dataclasses
from collections.abc import Collection, Iterator, Sequence

from fp8debug.debug.diagnosis.casts import Clipping, Flushing, NarrowCast, ValueGrid
from fp8debug.debug.diagnosis.readings import Readings
from fp8debug.debug.diagnosis.words import finding, percent
from fp8debug.findings import Finding, Occurrence
from fp8debug.program.call import Call
from fp8debug.program.ir import te_casts
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.primitives import MATMULS, PARTS, Nature, named

_EXPONENTIALS, _ADDS = named(Nature.EXPONENTIAL), named(Nature.ADD)
_RESCALES = PARTS | named(Nature.SCALE) | te_casts.CASTS


def cast_faults(
    call: Call,
    casts: Sequence[NarrowCast],
    readings: Readings,
    padded: Collection[NarrowCast] = (),
    frozen: Collection[NarrowCast] = (),
) -> Iterator[tuple[Finding, list[NarrowCast]]]:
    """A finding for each line and kind of fault, with the casts that it is about.

    The `frozen` casts have scaling state that the step gives back as it came.
    """
    graph = call.graph
    # Most of a softmax, and of its gradient, is too small to matter.
    exponentials = (path for path, node in graph.nodes.items() if node.name in _EXPONENTIALS)
    peaked = graph.downstream(exponentials, lambda p: graph.nodes[p].name not in MATMULS)
    alike = collections.defaultdict[object, list[tuple[Finding, NarrowCast]]](list)
    for cast in casts:
        node = graph.nodes[cast.path]
        for fault in _faults(cast, readings, cast in padded, cast.path in peaked):
            placed = dataclasses.replace(
                fault,
                source=node.source or None,
                argument=call.argument_behind(cast.path),
                layer=_layer(call, cast.path),
                remedy=_FROZEN if cast in frozen else fault.remedy,
            )
            alike[fault.kind, node.source, node.is_transposed].append((placed, cast))
    for faults in alike.values():
        faults.sort(key=lambda pair: -(pair[0].size or 0))
        worst, *rest = (fault for fault, _ in faults)
        others = tuple(
            Occurrence(argument=fault.argument, layer=fault.layer, size=fault.size)
            for fault in rest
        )
        yield dataclasses.replace(worst, others=others), [cast for _, cast in faults]


def _faults(
    cast: NarrowCast, readings: Readings, is_padded: bool, is_peaked: bool
) -> Iterator[Finding]:
    grid, clipping, flushing = cast.grid(readings), cast.clipping(readings), cast.flushing(readings)
    if clipping.error > 2 * grid.ordinary:
        yield _overflow(grid, clipping)
    is_emptied = flushing.share > grid.flush_limit and not is_peaked
    if is_padded:
        yield _padding(grid, flushing)
    elif is_emptied or flushing.error > 3 * grid.ordinary:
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
        return "stop_gradient" in beside or any(x.aval.size == 1 for x in node.eqn.invars)

    after = graph.downstream([path], restores)
    fed = sorted(call.graph.users_of(after) & call.matmuls.of_weights.keys())
    return call.layer(fed[0] if fed else path)


_FROZEN = (
    "Its scale is still at its first value, and the step returns that state unchanged. Keep the "
    "new scaling state. In Flax it is the gradient of `_overwrite_with_gradient`."
)


def _overflow(grid: ValueGrid, seen: Clipping) -> Finding:
    return finding(
        "overflow",
        f"A cast to {grid.dtype} clips",
        f"{percent(seen.share)} of the values do not fit: they reach {seen.amax:.4g}, and the "
        f"format ends at {grid.largest:.6g}. That puts the tensor off by {percent(seen.error)} in "
        f"relative L2, where a well-scaled cast costs about {percent(grid.ordinary)}.",
        "Take the scale from the tensor's largest magnitude, or give each channel its own.",
        stat="relative error",
        size=seen.error,
        limit=2 * grid.ordinary,
    )


def _underflow(grid: ValueGrid, seen: Flushing) -> Finding:
    remedy = "Its largest values leave the rest no room. Give each row or block a scale of its own."
    if 0 < seen.amax < grid.largest / 4:
        room = grid.largest / seen.amax
        remedy = f"Scale the tensor up before the cast: there is room for {room:.3g} times."
    return finding(
        "underflow",
        f"A cast to {grid.dtype} flushes values to zero",
        f"{percent(seen.share)} of the nonzero values become 0, and the loss of small values puts "
        f"the tensor off by {percent(seen.error)} in relative L2. The largest is {seen.amax:.4g}, "
        f"and the format ends at {grid.largest:.6g}.",
        remedy,
        stat="share of elements" if seen.share > seen.error else "relative error",
        size=max(seen.share, seen.error),
    )


def _padding(grid: ValueGrid, seen: Flushing) -> Finding:
    return finding(
        "padding",
        "Rows that reach no output set a scale",
        f"The largest values of a tensor that is cast to {grid.dtype} are in {seen.loud_rows:.0f} "
        f"of its rows, from {seen.first_loud:.0f} to {seen.last_loud:.0f}, and no output changes "
        f"when those are zeroed. Under their scale {percent(seen.coarse_share)} of the values lose "
        f"most of their bits, and {percent(seen.share)} become 0.",
        "Zero the padding before the scale is taken. The other rows need no other recipe.",
        stat="share of elements",
        size=seen.coarse_share,
    )
