"""Finds the state of delayed scales. It starts at 1, so a first step is badly scaled by design."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import jax
import numpy as np

from fp8debug.debug.diagnosis.casts import NarrowCast
from fp8debug.debug.diagnosis.state import shared_ending
from fp8debug.program.call import Call
from fp8debug.program.ir import te_casts
from fp8debug.program.ir.dtypes import is_float
from fp8debug.program.ir.graph import ARGUMENT, Graph
from fp8debug.program.ir.primitives import MATMULS, Nature, named
from fp8debug.program.processes import on_host

_SCALES = named(Nature.SCALE)


@dataclasses.dataclass(frozen=True)
class DelayedScales:
    # For each argument of a cast's scale, the output that is its next value.
    outputs: Mapping[NarrowCast, Mapping[int, int]]

    @classmethod
    def of(cls, call: Call, casts: Iterable[NarrowCast]) -> "DelayedScales":
        found = {}
        for cast in casts:
            pairs = ((i, _namesake(call, i)) for i in _arguments(call.graph, cast))
            if state := {argument: output for argument, output in pairs if output is not None}:
                found[cast] = state
        return cls(found)

    @property
    def all_outputs(self) -> set[int]:
        return {output for state in self.outputs.values() for output in state.values()}

    def is_new(self, cast: NarrowCast, inputs: Sequence[jax.Array]) -> bool:
        """Whether its state is still as initialized: scales of 1, and a history of zeros."""
        state = self.outputs.get(cast, ())
        return bool(state) and all(np.isin(on_host(inputs[i]), (0, 1)).all() for i in state)

    def advanced(
        self, cast: NarrowCast, inputs: Sequence[jax.Array], outputs: Mapping[int, jax.Array]
    ) -> dict[int, jax.Array]:
        """The arguments of its scale that the call changed, as the next step would have them."""
        pairs = ((i, outputs[j]) for i, j in self.outputs[cast].items())
        return {i: new for i, new in pairs if not np.array_equal(new, on_host(inputs[i]))}


def _arguments(graph: Graph, cast: NarrowCast) -> set[int]:
    """Those from which its scale is made, if it is not made from the tensor."""
    found = set[int]()
    for path in cast.scaled:
        node = graph.nodes.get(path)
        if not node or node.name not in _SCALES | te_casts.CASTS:
            continue
        data = graph.main_operand(path) if node.name in _SCALES else 0
        other = 1 - data if node.name in _SCALES else te_casts.scale_input(node.eqn)
        tensor, scale = node.operands[data], node.operands[other]
        made_by = graph.upstream(scale, lambda p: graph.nodes[p].name not in MATMULS)
        sources = scale.union(*(graph.nodes[p].sources for p in made_by))
        if sources.isdisjoint(tensor) and sources & graph.nodes.keys() <= made_by:
            found |= {source[1] for source in sources if source[0] == ARGUMENT}
    return found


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
