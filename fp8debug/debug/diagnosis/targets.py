"""Decides which outputs of a call the roundings are judged by."""

from collections.abc import Collection, Sequence

from fp8debug.debug.diagnosis.state import Carry
from fp8debug.debug.float16 import roles
from fp8debug.debug.rounding.errors import Target
from fp8debug.program.call import Call
from fp8debug.program.ir import primitives
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import is_float, is_numeric
from fp8debug.program.ir.primitives import Nature

_ROOTS = primitives.named(Nature.ROOT) | {"sign"}
_SQUARES = {"square", "abs"}


def find_targets(call: Call, states: Sequence[Carry], watched: Collection[int]) -> list[Target]:
    """In a train step, the gradient is judged by the state that it changes most directly.

    Adam divides each gradient by its size, so that the noise in a zero one becomes a whole step.
    """
    graph, avals = call.graph, call.jaxpr.out_avals
    optimizer = call.graph.optimizer
    arrays = {
        p
        for p in optimizer
        if any(getattr(v.aval, "size", 0) > 1 for v in graph.nodes[p].eqn.outvars)
    }

    def is_square(path: Path) -> bool:
        node = graph.nodes[path]
        is_own_product = node.name == "mul" and node.operands[0] == node.operands[1]
        return node.name in _SQUARES or is_own_product or node.eqn.params.get("y") == 2

    rooted = graph.downstream(
        (p for p in arrays if graph.nodes[p].name in _ROOTS), arrays.__contains__
    )
    squared = graph.downstream(filter(is_square, arrays), arrays.__contains__)
    sums = roles.summed(graph) & graph.transposed
    summed = sums | graph.downstream(call.graph.users_of(sums), arrays.__contains__)
    updated = {state.output: state for state in states}
    plain, gradients = [], dict[int, list[Target]]()
    for i in watched:
        name, sources = call.outputs[i], graph.results[i]
        if not is_numeric(avals[i]) or not avals[i].size:
            continue
        is_gradient = sources & graph.transposed or sources & arrays
        if not is_gradient or not is_float(avals[i]):
            plain += [] if sources & optimizer else [Target(name, i)]
            continue
        target = Target(name, i, "summed gradient" if sources & summed else "gradient")
        if state := updated.get(i):
            name = f"the update of {call.arguments[state.argument]}"
            target = Target(name, i, target.role, state.argument, state.decay or 1.0)
        distortion = 2 if sources & rooted else 1 if sources & squared else 0
        gradients.setdefault(distortion, []).append(target)
    return plain + (gradients.get(0) or gradients.get(1) or [])
