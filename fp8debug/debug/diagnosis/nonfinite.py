"""A NaN or an Inf that reaches an output, or that the step swallows on its way to the weights."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp

from fp8debug.compat import Arrays
from fp8debug.debug.diagnosis.gauge import Gauge
from fp8debug.debug.diagnosis.readings import Readings
from fp8debug.debug.diagnosis.words import finding, percent
from fp8debug.debug.nonfinite import causes
from fp8debug.debug.nonfinite.api import NonFiniteOrigin, locate, locate_within
from fp8debug.findings import Finding
from fp8debug.program.call import Call
from fp8debug.program.ir import primitives
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import is_float
from fp8debug.program.ir.graph import ARGUMENT
from fp8debug.program.processes import on_host

_MISREAD = {
    causes.MISREAD_AS_FNUZ[0]: "FN bytes are read as FNUZ",
    causes.MISREAD_AS_FN[0]: "FP8 bytes are read in another format",
}
_NOT_REPLAYED = NonFiniteOrigin("compiled", *causes.ONLY_COMPILED, "", (), math.nan, 0, ())


@dataclasses.dataclass(frozen=True)
class Guard:
    """An operation that looks at a gradient or a loss, and so could swallow a bad one."""

    gauge: Gauge
    operand: int


def find_guards(call: Call) -> Iterator[Guard]:
    """A mask that does not look at the gradient is no guard: it discards what was never wanted."""
    graph = call.graph
    gradients = graph.transposed & graph.backward
    differentiated = graph.downstream(p for p, node in graph.nodes.items() if node.is_under("jvp"))
    for path, node in graph.nodes.items():
        is_self_test = node.name == "ne" and node.eqn.invars[0] is node.eqn.invars[1]
        tests_finiteness = node.name == "is_finite" or is_self_test
        looks = (
            path in call.graph.optimizer and node.name in primitives.COMPARISONS | primitives.CLIPS
        )
        if path not in graph.live or not (tests_finiteness or looks):
            continue
        for i, sources in enumerate(node.operands[: 1 if is_self_test else None]):
            aval = node.eqn.invars[i].aval
            is_gradient = sources & gradients or sources & call.graph.optimizer
            is_loss = aval.size == 1 and not node.is_under("jvp") and sources & differentiated
            if is_float(aval) and (is_gradient or (is_loss and tests_finiteness)):
                yield Guard(Gauge(path, functools.partial(_read_badness, i)), i)


def _read_badness(operand: int, inputs: Arrays, outputs: Arrays) -> jax.Array:
    return (~jnp.isfinite(inputs[operand])).mean(dtype=jnp.float32)


def tripped(guards: Sequence[Guard], readings: Readings) -> list[Guard]:
    return [guard for guard in guards if any(readings.gauges[guard.gauge])]


def loss_scale(call: Call, guards: Sequence[Guard]) -> int | None:
    """The argument that scales the backward pass, and that the guards' verdict changes."""
    graph, jaxpr = call.graph, call.jaxpr
    decided = graph.downstream(guard.gauge.path for guard in guards)
    decided |= {
        p
        for p, node in graph.nodes.items()
        if any(c.primitive.name == "cond" for c in node.callers)
    }

    def is_scalar(path: Path) -> bool:
        return all(math.prod(var.aval.shape) == 1 for var in graph.nodes[path].eqn.outvars)

    for i, aval in enumerate(jaxpr.in_avals):
        if is_float(aval) and aval.size == 1 and on_host(call.inputs[i]) >= 1:
            derived = graph.downstream(graph.users[ARGUMENT, i], is_scalar)
            is_adjusted = any(sources & derived & decided for sources in graph.results)
            if is_adjusted and graph.downstream(graph.users[ARGUMENT, i]) & graph.transposed:
                return i
    return None


def origin_in_outputs(call: Call, outputs: Mapping[int, str]) -> NonFiniteOrigin:
    symptom = dataclasses.replace(_NOT_REPLAYED, output=next(iter(outputs.values())))
    return locate(call, dict(outputs), symptom)


def visible(call: Call, origin: NonFiniteOrigin) -> Finding:
    consequence, share = (
        f"It spoils {origin.output}.",
        origin.count / max(math.prod(origin.shape), 1),
    )
    if origin.cause not in _MISREAD:
        return _finding("nonfinite", f"{origin.what} reaches an output", origin, consequence, share)
    if origin.argument is None:
        here = origin.primitive, origin.source
        reads = (p for p, node in call.graph.nodes.items() if (node.name, node.source) == here)
        behind = {call.argument_behind(path) for path in reads}
        origin = dataclasses.replace(origin, argument=behind.pop() if len(behind) == 1 else None)
    return _finding("misread_format", _MISREAD[origin.cause], origin, consequence, share)


def hidden(
    call: Call, guards: Sequence[Guard], readings: Readings, scale: float | None
) -> Finding | None:
    """None if the optimizer made the value itself, as `min(1, limit / 0)` does."""
    nodes = call.graph.nodes
    looked_at = {s for guard in guards for s in nodes[guard.gauge.path].operands[guard.operand]}
    origin = locate_within(call, looked_at) or _NOT_REPLAYED
    made_here = {nodes[path].stack for path in call.graph.optimizer}
    if origin.primitive == "div" and origin.what == "Inf" and origin.stack in made_here:
        return None
    share, path = max((float(max(readings.gauges[g.gauge])), g.gauge.path) for g in guards)
    consequence = (
        f"The step tests its values at {nodes[path].source}, where {percent(share)} of them are "
        "not finite, and no output shows it."
    )
    if scale is not None:
        consequence += f" The loss scale is {scale:g}, and a scale of 1 overflows too."
    title = "A gradient or a loss that is not finite is swallowed"
    return _finding("hidden_nonfinite", title, origin, consequence, share)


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
    return finding(
        kind,
        title,
        f"{detail}: {origin.cause}. {consequence}",
        origin.remedy,
        source=origin.source,
        argument=origin.argument,
        layer=origin.layer,
        stat="share of elements",
        size=min(share, 1),
    )
