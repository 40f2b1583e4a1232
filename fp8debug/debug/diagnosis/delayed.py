"""Finds the state of delayed scales. It starts at 1, so a first step is badly scaled by design."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np

from fp8debug.debug.diagnosis.casts import NarrowCast
from fp8debug.debug.diagnosis.readings import OutputGauge, Readings
from fp8debug.program.call import Call
from fp8debug.program.ir import te_casts
from fp8debug.program.ir.dtypes import is_float
from fp8debug.program.ir.graph import ARGUMENT, Graph
from fp8debug.program.ir.primitives import MATMULS, Nature, named
from fp8debug.program.processes import on_host
from fp8debug.program.states import shared_ending

_SCALES = named(Nature.SCALE)


@dataclasses.dataclass(frozen=True)
class DelayedScale:
    arguments: tuple[int, ...]  # that the scale is made from
    returned: OutputGauge  # their next values

    @classmethod
    def of(cls, call: Call, cast: NarrowCast) -> Self | None:
        pairs = ((i, _namesake(call, i)) for i in _arguments(call.graph, cast))
        state = {argument: output for argument, output in pairs if output is not None}
        returned = OutputGauge(lambda _, outputs: [outputs[j] for j in state.values()])
        return cls(tuple(state), returned) if state else None

    def is_new(self, call: Call) -> bool:
        """Whether its state is still as initialized: scales of 1, and a history of zeros."""
        return all(np.isin(on_host(call.inputs[i]), (0, 1)).all() for i in self.arguments)

    def changes(self, readings: Readings) -> Mapping[int, np.ndarray]:
        """The arguments that the call changed, as the next step would have them."""
        inputs = readings.call.inputs
        pairs = zip(self.arguments, readings[self.returned], strict=True)
        return {i: new for i, new in pairs if not np.array_equal(new, on_host(inputs[i]))}


def _arguments(graph: Graph, cast: NarrowCast) -> set[int]:
    """Those from which its scale is made, if it is not made from the tensor."""
    node = graph.nodes.get(cast.scaled)
    if not node or node.name not in _SCALES | te_casts.CASTS:
        return set()
    data = graph.main_operand(cast.scaled) if node.name in _SCALES else 0
    other = 1 - data if node.name in _SCALES else te_casts.scale_input(node.eqn)
    tensor, scale = node.operands[data], node.operands[other]
    made_by = graph.upstream(scale, graph.other_than(MATMULS))
    sources = scale | graph.sources_of(made_by)
    is_delayed = sources.isdisjoint(tensor) and sources & graph.nodes.keys() <= made_by
    return {source[1] for source in sources if is_delayed and source[0] == ARGUMENT}


def _namesake(call: Call, argument: int) -> int | None:
    """The one output of the argument's type whose path ends most like its own."""
    jaxpr, name = call.jaxpr, call.arguments[argument]
    old = jaxpr.in_avals[argument]
    likeness = {
        i: shared_ending(name, call.outputs[i])
        for i, new in enumerate(jaxpr.out_avals)
        if is_float(new) and (new.shape, new.dtype) == (old.shape, old.dtype)
    }
    best = [i for i, alike in likeness.items() if alike == max(likeness.values())]
    return best[0] if len(best) == 1 and (likeness[best[0]] or old.size > 1) else None
