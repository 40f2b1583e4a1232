"""Stored codes whose scale is applied along another axis than it was made along.

A scale brings the largest value of its own row or column to the largest code. So the codes alone
show which of the two it was made for.
"""

import collections
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fp8debug.compat import Arrays
from fp8debug.debug import chains
from fp8debug.debug.diagnosis import limits
from fp8debug.debug.diagnosis.checks import Check, Diagnosis, worst_of
from fp8debug.debug.diagnosis.readings import Gauge, Readings
from fp8debug.findings import Finding
from fp8debug.messages import percent
from fp8debug.program.call import Call
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import is_narrow
from fp8debug.program.ir.graph import ARGUMENT, Graph, Node
from fp8debug.program.ir.primitives import SAME_NUMBERS


class CodesUse(NamedTuple):
    """An operation that takes the codes, and the axis of them along which one scale holds."""

    argument: int
    node: Node
    operand: int
    axis: int
    scaling: Node


def check(call: Call) -> Check:
    uses = [(use, Gauge(use.node.path, functools.partial(_read, use))) for use in _uses(call)]

    def judge(readings: Readings, earlier: Diagnosis) -> Iterator[Finding]:
        by_line = collections.defaultdict[str, list[Finding]](list)
        for use, gauge in uses:
            for applied, other in readings[gauge][:1]:
                if other == 1 and applied < limits.FULL_GROUPS:
                    by_line[use.scaling.source].append(_finding(call, use, float(applied)))
        yield from map(worst_of, by_line.values())

    return Check(judge, [gauge for _, gauge in uses], order=22)


def _uses(call: Call) -> Iterator[CodesUse]:
    graph = call.graph
    views = lambda source: {source} | graph.after([source], graph.named(SAME_NUMBERS))
    for i in (i for i, aval in enumerate(call.jaxpr.in_avals) if is_narrow(aval)):
        codes = views((ARGUMENT, i))
        for node in chains.chain_of(graph, graph.users_of(codes) - codes - graph.transposed):
            operand = int(chains.source_of(node, 0) not in codes)
            if len(shape := node.in_avals[operand].shape) != 2 or min(shape) < limits.FEWEST_CODES:
                continue
            if (shape := _scale_shape(graph, node, codes)) and len(shape) == 2 and 1 in shape:
                yield CodesUse(i, node, operand, shape.index(1), node)
            elif (
                node.name == "dot_general"
                and len(axes := node.eqn.params["dimension_numbers"][0][operand]) == 1
            ):
                results, kept = views(node.path), node.in_avals[operand].shape[1 - axes[0]]
                for user in chains.chain_of(graph, graph.users_of(results)):
                    if operand == 1 and _scale_shape(graph, user, results)[-1:] == (kept,):
                        yield CodesUse(i, node, operand, axes[0], user)


def _scale_shape(graph: Graph, node: Node, values: set[Path]) -> tuple[int, ...]:
    """That of the stored array by which the operation multiplies the values, if it does."""
    if node.name != "mul":
        return ()
    side = int(chains.source_of(node, 0) in values)
    made_by = graph.upstream(node.operands[side], graph.named(SAME_NUMBERS))
    origins = (node.operands[side] | graph.sources_of(made_by)) - made_by
    is_stored = origins.isdisjoint(graph.nodes) and node.in_avals[side].size > 1
    return node.in_avals[side].shape if is_stored else ()


def _read(use: CodesUse, inputs: Arrays, outputs: Arrays) -> jax.Array:
    """The share of the slices that reach the largest code: along that axis, and along the other."""
    sizes = abs(inputs[use.operand].astype(jnp.float32))
    is_largest = sizes >= jnp.where(sizes.max() == 128, 127, sizes.max())
    share = lambda axis: (is_largest.any(axis) | (sizes == 0).all(axis)).mean()
    return jnp.stack([share(use.axis), share(1 - use.axis)])


def _finding(call: Call, use: CodesUse, applied: float) -> Finding:
    own, other = ("column", "row") if use.axis == 0 else ("row", "column")
    return Finding(
        kind="scale_mismatch",
        title="A weight's scale is applied along the wrong axis",
        detail=f"Each {own} of the codes gets one scale here. But every {other} reaches the "
        f"largest code, and only {percent(applied)} of the {own}s do, so the scales were made for "
        f"{other}s.",
        remedy="Transpose the scale, or check whether the codes were transposed without it.",
        source=use.scaling.source,
        argument=call.arguments[use.argument],
        layer=call.layer(use.node.path),
        stat="share of scales",
        size=1 - applied,
    )
