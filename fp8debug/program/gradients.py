"""The gradient that a program computes: what leaves its backward pass, for whatever comes next."""

import jax.numpy as jnp
from jax import lax

from fp8debug.compat import Arrays
from fp8debug.program.call import Call
from fp8debug.program.ir.containers import Control, Path
from fp8debug.program.ir.dtypes import is_float, varying
from fp8debug.program.ir.expressions import Expressions
from fp8debug.program.ir.primitives import MATMULS
from fp8debug.program.ir.tracing import is_ref
from fp8debug.program.matmuls.matmul import loops_around
from fp8debug.program.rewrite import Replacing, Step, rewrite

_PRINTS = {"debug_callback", "debug_print"}


def silenced(call: Call) -> frozenset[Path]:
    """The operations that a second run of a call leaves out, so that it has no effect."""
    if any(map(is_ref, [*call.inputs, *call.jaxpr.consts])) or call.graph.named({"io_callback"}):
        raise ValueError(
            "This takes a second run of the step, which would repeat its io_callback or its writes "
            "to mutable arrays. Use the loss in place of the step."
        )
    return call.graph.named(_PRINTS)


def gradient_of(call: Call, expressions: Expressions) -> Arrays:
    """Runs a call for its gradient. Inside a loop, an array has an axis for the iterations.

    A custom derivative around a matmul has done its work, and is dropped.
    """
    graph, skipped = call.graph, silenced(call)
    taps: dict[Path, list[int]] = {}  # the first use of each array
    numbers, tapped = set[int](), set[frozenset[Path]]()
    for path in sorted(graph.optimizer - skipped):
        node, values = graph.nodes[path], expressions.equations[path].inputs
        for i, (sources, value) in enumerate(zip(node.operands, values, strict=True)):
            if sources & graph.transposed and is_float(value.aval) and value.number not in numbers:
                taps.setdefault(path, []).append(i)
                numbers.add(value.number)
                tapped.add(sources)

    def blank(path: Path) -> Arrays:
        node = graph.nodes[path]
        loops, avals = [loop.length for loop in loops_around(node)], node.in_avals
        return [jnp.zeros((*loops, *avals[i].shape), avals[i].dtype) for i in taps[path]]

    def replace(step: Step[Arrays], inputs: Arrays) -> Arrays:
        if step.path in skipped:
            return []
        if step.path in taps:
            step.lane = varying([jnp.asarray(inputs[i]) for i in taps[step.path]])
        return step.run(lax.stop_gradient(inputs) if step.path in users else inputs)

    users = graph.users_of(graph.transposed) & graph.optimizer
    ruled = (path for path in graph.named(MATMULS) if graph.nodes[path].within(Control.CUSTOM))
    rule = Replacing(replace, {*users, *skipped, *ruled})
    rule.keeps_derivatives = False
    outputs, lanes = rewrite(call, rule, {path: varying(blank(path)) for path in taps})
    is_new = lambda sources: sources & graph.transposed and sources not in tapped
    returned = (x for x, sources in zip(outputs, graph.results, strict=True) if is_new(sources))
    return [*(x for path in taps for x in lanes[path]), *filter(is_float, returned)]
