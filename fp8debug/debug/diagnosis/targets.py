"""Decides which outputs of a call the roundings are judged by, and which roundings count."""

from collections.abc import Callable, Mapping

import jax

from fp8debug.debug.chains import AFFINE
from fp8debug.debug.diagnosis import limits
from fp8debug.debug.diagnosis.call import DiagnosedCall
from fp8debug.debug.float16 import roles
from fp8debug.debug.rounding.errors import Target
from fp8debug.debug.rounding.suspects import Switch
from fp8debug.debug.rounding.trials import Alter, Trials
from fp8debug.program.ir import primitives
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import is_float, is_numeric
from fp8debug.program.ir.graph import Node
from fp8debug.program.ir.primitives import Nature

_ROOTS = primitives.named(Nature.ROOT) | {"sign"}
_SQUARES = {"square", "abs"}


def trials_of(
    call: DiagnosedCall, alterations: Mapping[Switch, Alter], on_run: Callable[[], None]
) -> Trials:
    # How an optimizer stores its state is a matter of lost updates.
    stores = {path for state in call.states for path in state.chain} & call.graph.optimizer
    large = {s.argument for s in call.states if call.inputs[s.argument].size > limits.SMALL_STATE}
    names = [None if i in large else name for i, name in enumerate(call.arguments)]
    return Trials(call, _targets(call), stores, names, alterations, on_run, call.metric)


def _targets(call: DiagnosedCall) -> list[Target]:
    """In a train step, the gradient is judged by the state that it changes most directly.

    Adam divides each gradient by its size, so that the noise in a zero one becomes a whole step.
    """
    graph, avals = call.graph, call.jaxpr.out_avals
    if call.metric:
        return [Target("your metric", i) for i, _ in enumerate(jax.tree.leaves(call.metric.result))]
    is_array = lambda node: any(getattr(var.aval, "size", 0) > 1 for var in node.eqn.outvars)
    arrays = graph.optimizer & graph.where(is_array)
    rooted = graph.downstream(graph.named(_ROOTS), arrays)
    squared = graph.downstream(graph.where(_is_square), arrays)
    sums = roles.summed(graph) & graph.transposed
    summed = sums | graph.after(sums, arrays)
    updated = {state.output: state for state in call.states}
    plain, gradients = [], dict[int, list[Target]]()
    for i, name in call.watched.items():
        sources = graph.results[i]
        if not is_numeric(avals[i]) or not avals[i].size:
            continue
        is_gradient = sources & graph.transposed or sources & arrays
        if not is_gradient or not is_float(avals[i]):
            plain += [] if sources & graph.optimizer else [_value(call, i)]
            continue
        target = Target(name, i, "summed gradient" if sources & summed else "gradient")
        if state := updated.get(i):
            name = f"the update of {call.arguments[state.argument]}"
            target = Target(name, i, target.role, state.argument, state.decay or 1.0)
        distortion = 2 if sources & rooted else 1 if sources & squared else 0
        gradients.setdefault(distortion, []).append(target)
    return plain + (gradients.get(0) or gradients.get(1) or [])


def _value(call: DiagnosedCall, output: int) -> Target:
    """Logits are told by their name. Without one, any matmul's result could be some."""
    graph, name, aval = call.graph, call.outputs[output], call.jaxpr.out_avals[output]
    if not is_float(aval) or not aval.ndim or aval.shape[-1] < 2:
        return Target(name, output)
    if "logit" in name.lower():
        return Target(f"the softmax of {name}", output, "logits")

    def keeps_scores(path: Path) -> bool:
        """A bias or a temperature does, but not a residual."""
        node = graph.nodes[path]
        if node.name in AFFINE:
            return any(operand.size < node.aval.size for operand in node.in_avals)
        return node.name in primitives.PARTS

    sources = graph.results[output]
    sources |= graph.sources_of(graph.upstream(sources, keeps_scores))
    is_product = not sources.isdisjoint(graph.named(primitives.MATMULS))
    return Target(name, output, "scores" if is_product else "value")


def _is_square(node: Node) -> bool:
    is_own_product = node.name == "mul" and node.operands[0] == node.operands[1]
    return node.name in _SQUARES or is_own_product or node.eqn.params.get("y") == 2
