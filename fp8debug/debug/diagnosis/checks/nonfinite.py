"""A NaN or an Inf that reaches an output, or that the step swallows on its way to the weights."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.compat import Arrays
from fp8debug.debug import arrays
from fp8debug.debug.cures.ladders import rescaling, widenings
from fp8debug.debug.cures.positions import positions_of
from fp8debug.debug.diagnosis import limits
from fp8debug.debug.diagnosis.call import DiagnosedCall
from fp8debug.debug.diagnosis.checks import Check, Diagnosis, Verdict
from fp8debug.debug.diagnosis.proposals import Curable
from fp8debug.debug.diagnosis.readings import Gauge, Readings
from fp8debug.debug.nonfinite import causes
from fp8debug.debug.nonfinite.api import locate, locate_within
from fp8debug.debug.nonfinite.origin import NonFiniteOrigin
from fp8debug.debug.rounding.reruns import bits
from fp8debug.findings import Finding
from fp8debug.messages import percent
from fp8debug.numerics.measures import Array, namespace, widened
from fp8debug.program.call import Call
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import is_float, is_numeric
from fp8debug.program.ir.graph import ARGUMENT, Graph
from fp8debug.program.ir.primitives import CLIPS, COMPARISONS
from fp8debug.program.processes import on_host

_MISREAD = {
    causes.MISREAD_AS_FNUZ[0]: "FN bytes are read as FNUZ",
    causes.MISREAD_AS_FN[0]: "FP8 bytes are read in another format",
}
_NOT_REPLAYED = NonFiniteOrigin("compiled", *causes.ONLY_COMPILED, "", (), math.nan, 0, ())

# A *guard* looks at a gradient or a loss, and so could swallow a bad one. For the gauge on each,
# this has the operations that make what it looks at.
_Guards = Mapping[Gauge, frozenset[Path]]


def check(call: DiagnosedCall) -> Check:
    guards = dict(_find_guards(call.graph))
    names = {i: name for i, name in call.watched.items() if is_numeric(call.jaxpr.out_avals[i])}

    def judge(readings: Readings, earlier: Diagnosis) -> Iterator[Verdict]:
        suspect = (i for i in names if not arrays.all_finite(readings.outputs[i]))
        flags = [(i, arrays.summary(_read_output, readings.outputs[i])) for i in suspect]
        bad = {i: names[i] for i, (is_bad, _) in flags if is_bad}
        if spoilt := bad or {i: names[i] for i, (_, is_masked) in flags if is_masked}:
            symptom = dataclasses.replace(_NOT_REPLAYED, output=next(iter(spoilt.values())))
            origin = locate(readings.call, spoilt, symptom)
            if bad or not origin.is_mask:
                yield _with_cures(call, origin, _visible(call, origin))
                return
            yield f"{origin.output} holds -Inf, which is taken for a mask."
        yield from _hidden(_tripped(guards, readings), readings)

    prepare = functools.partial(_at_a_loss_scale_that_fits, guards)
    return Check(judge, list(guards), order=10, prepare=prepare)


def _read_output(array: Array) -> Array:
    """Whether it holds a NaN or +Inf, and whether it holds -Inf."""
    xp = namespace(array := abs(array) if jnp.iscomplexobj(array) else widened(array))
    return xp.stack([(~(array < np.inf)).any(), (array == -np.inf).any()])


def _find_guards(graph: Graph) -> Iterator[tuple[Gauge, frozenset[Path]]]:
    """A mask that does not look at the gradient is no guard: it discards what was never wanted."""
    gradients = graph.transposed & graph.backward | graph.optimizer
    differentiated = graph.downstream(graph.where(lambda node: node.is_under("jvp")))
    for path, node in graph.nodes.items():
        is_self_test = node.name == "ne" and node.eqn.invars[0] is node.eqn.invars[1]
        tests_finiteness = node.name == "is_finite" or is_self_test
        looks = path in graph.optimizer and node.name in COMPARISONS | CLIPS
        if path not in graph.live or not (tests_finiteness or looks):
            continue
        for i, sources in enumerate(node.operands[: 1 if is_self_test else None]):
            aval = node.in_avals[i]
            is_loss = aval.size == 1 and not node.is_under("jvp") and sources & differentiated
            if is_float(aval) and (sources & gradients or (is_loss and tests_finiteness)):
                yield Gauge(path, functools.partial(_read_operand, i)), sources


def _read_operand(operand: int, inputs: Arrays, outputs: Arrays) -> jax.Array:
    return (~jnp.isfinite(inputs[operand])).mean(dtype=jnp.float32)


def _tripped(guards: _Guards, readings: Readings) -> _Guards:
    return {gauge: sources for gauge, sources in guards.items() if any(readings[gauge])}


def _loss_scale(call: Call, guards: _Guards) -> tuple[int, np.ndarray] | None:
    """The argument that scales the backward pass and that the guards' verdict changes, if any."""
    graph = call.graph
    decided = graph.downstream(gauge.path for gauge in guards)
    decided |= graph.where(lambda node: any(c.primitive.name == "cond" for c in node.callers))

    def is_scalar(path: Path) -> bool:
        return all(math.prod(var.aval.shape) == 1 for var in graph.nodes[path].eqn.outvars)

    for i, aval in enumerate(call.jaxpr.in_avals):
        if is_float(aval) and aval.size == 1 and (scale := on_host(call.inputs[i])) >= 1:
            derived = graph.after([(ARGUMENT, i)], is_scalar)
            is_adjusted = any(sources & derived & decided for sources in graph.results)
            if is_adjusted and graph.after([(ARGUMENT, i)]) & graph.transposed:
                return i, np.asarray(scale)
    return None


def _at_a_loss_scale_that_fits(guards: _Guards, readings: Readings) -> Readings:
    """Dynamic loss scaling overflows now and then by design. That is no fault if it copes."""
    tripped = _tripped(guards, readings)
    if not tripped or not (found := _loss_scale(readings.call, tripped)):
        return readings
    index, given = found
    scale = given.item()
    while scale > 1:
        scale = max(scale / limits.LOSS_SCALE_STEP, 1)
        if not _tripped(guards, calm := readings.again({index: np.full_like(given, scale)})):
            return calm.noting(
                f"The step is skipped at its loss scale of {given.item():g}, and goes through "
                f"at {scale:g}, which is how dynamic scaling works. It was checked there."
            )
    return readings


def _with_cures(call: Call, origin: NonFiniteOrigin, finding: Finding) -> Curable:
    """Only what a narrow dtype has a part in can be cured by a wider one."""
    graph = call.graph
    makers = graph.where(
        lambda n: (n.name, n.stack) == (origin.primitive, origin.stack) and n.floats
    )
    if makers and not finding.layer:
        finding = dataclasses.replace(finding, layer=call.layer(min(makers)))
    narrow = graph.where(lambda node: any(dtype.itemsize < 4 for dtype in node.floats))
    is_curable = origin.cause not in _MISREAD and graph.upstream(makers) & narrow
    ladder = widenings(graph, makers) if is_curable else []
    if ladder and bits(codes := graph.nodes[min(makers)].aval) == 8:
        largest = float(jnp.finfo(codes.dtype).max)
        ladder.insert(0, rescaling(positions_of(graph, makers), largest))
    return Curable(finding, ladder)


def _visible(call: Call, origin: NonFiniteOrigin) -> Finding:
    consequence = f"It spoils {origin.output}."
    share = origin.count / max(math.prod(origin.shape), 1)
    if origin.cause not in _MISREAD:
        return _finding("nonfinite", f"{origin.what} reaches an output", origin, consequence, share)
    if origin.argument is None:
        reads = call.graph.where(lambda n: (n.name, n.source) == (origin.primitive, origin.source))
        behind = set(map(call.argument_behind, reads))
        origin = dataclasses.replace(origin, argument=behind.pop() if len(behind) == 1 else None)
    return _finding("misread_format", _MISREAD[origin.cause], origin, consequence, share)


def _hidden(tripped: _Guards, readings: Readings) -> Iterator[Curable]:
    """Nothing if the optimizer made the value itself, as `min(1, limit / 0)` does."""
    if not tripped:
        return
    call, nodes = readings.call, readings.call.graph.nodes
    origin = locate_within(call, frozenset().union(*tripped.values())) or _NOT_REPLAYED
    made_here = {nodes[path].stack for path in call.graph.optimizer}
    if origin.primitive == "div" and origin.what == "Inf" and origin.stack in made_here:
        return
    share, path = max((float(max(readings[gauge])), gauge.path) for gauge in tripped)
    consequence = (
        f"The step tests its values at {nodes[path].source}, where {percent(share)} of them are "
        "not finite, and no output shows it."
    )
    if found := _loss_scale(call, tripped):
        index, scale = found
        if _tripped(tripped, readings.again({index: np.ones_like(scale)})):
            consequence += f" The loss scale is {scale.item():g}, and a scale of 1 overflows too."
    title = "A gradient or a loss that is not finite is swallowed"
    yield _with_cures(call, origin, _finding("hidden_nonfinite", title, origin, consequence, share))


def _finding(
    kind: str, title: str, origin: NonFiniteOrigin, consequence: str, share: float
) -> Finding:
    size = math.prod(origin.shape)
    held = f"{origin.what} in {origin.count:,} of {size:,} elements of {origin.dtype}"
    detail = {
        "operation": f"In the {origin.direction} pass, {origin.primitive} makes {held}",
        "argument": f"The argument holds {held}",
        "constant": "It is a constant",
        "compiled": "A replay does not make it",
    }[origin.kind]
    return Finding(
        kind=kind,
        title=title,
        detail=f"{detail}: {origin.cause}. {consequence}",
        remedy=origin.remedy,
        source=origin.source,
        argument=origin.argument,
        layer=origin.layer,
        stat="share of elements",
        size=min(share, 1),
    )
