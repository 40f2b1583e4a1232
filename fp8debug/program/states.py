"""Finds the arguments that a call updates: parameters, moments, averages and counters."""

import collections
import dataclasses
import itertools
import re

import numpy as np

from fp8debug.program.call import Call
from fp8debug.program.ir import primitives
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import is_float
from fp8debug.program.ir.graph import ARGUMENT, Graph, Node
from fp8debug.program.ir.primitives import Nature

ADDITIONS = primitives.named(Nature.ADD) - {"neg"} | {"scatter-add"}
_VIEWS = primitives.named(Nature.TAG, Nature.LAYOUT)


@dataclasses.dataclass(frozen=True)
class Carry:
    """An argument, and the output that is its next value."""

    argument: int
    output: int
    chain: tuple[Path, ...]  # the operations that lead from the one to the other, in order
    decay: float | None  # the constant that the old value is multiplied by, if there is one


def find_states(call: Call) -> list[Carry]:
    """Pairs are told by dataflow: the old value is scaled and added to. Names break ties."""
    graph, jaxpr = call.graph, call.jaxpr
    made_by = collections.defaultdict[Path, list[int]](list)
    for output, sources in enumerate(graph.results):
        for source in sources:
            made_by[source].append(output)
    order = {path: number for number, path in enumerate(graph.nodes)}
    ranked = []
    for i, old in enumerate(jaxpr.in_avals):
        reached = _updating(graph, (ARGUMENT, i)) if is_float(old) else set()
        for j in sorted({j for path in reached for j in made_by.get(path, ())}):
            new = jaxpr.out_avals[j]
            if (new.shape, new.dtype) == (old.shape, old.dtype) and not _is_layer(call, i, j):
                chain = sorted(graph.upstream(graph.results[j], reached), key=order.__getitem__)
                state = Carry(i, j, tuple(chain), _decay(graph, chain, i))
                alike = shared_ending(call.arguments[i], call.outputs[j])
                ranked.append(
                    (
                        (
                            -alike,
                            len(set(chain) - graph.named(primitives.SAME_NUMBERS)),
                            -(state.decay or 1),
                        ),
                        state,
                    )
                )
    states, taken = [], set()
    for _, state in sorted(ranked, key=lambda pair: pair[0]):
        if taken.isdisjoint(ends := [("old", state.argument), ("new", state.output)]):
            states.append(state)
            taken.update(ends)
    return sorted(states, key=lambda state: state.argument)


def _updating(graph: Graph, argument: Path) -> set[Path]:
    def is_linear(path: Path) -> bool:
        node = graph.nodes[path]
        if node.is_transposed:
            return False
        if node.name == "broadcast_in_dim":  # `pmap` puts an axis back with one.
            return node.in_avals[0].size == node.aval.size
        if primitives.nature_of(node.eqn) is Nature.SCALE:
            return any(aval.size == 1 for aval in node.in_avals)
        return node.overwrites or node.name in ADDITIONS | primitives.PARTS | primitives.EXACT

    return graph.after([argument], is_linear)


def _is_layer(call: Call, argument: int, output: int) -> bool:
    """`x + layer(x)` looks like an update, but `x` is no state."""
    graph = call.graph
    if graph.results[output] & graph.optimizer:
        return False
    between = graph.upstream(graph.results[output], graph.after([(ARGUMENT, argument)]))
    return not between.isdisjoint(graph.named(primitives.MATMULS))


def shared_ending(argument: str, output: str) -> int:
    """How many keys two paths have in common at their ends."""

    def keys(path: str) -> list[str]:
        return [key for key in re.findall(r"\w+", path) if key != "value"][::-1]

    pairs = zip(keys(argument.partition("]")[2]), keys(output), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def constant_factor(graph: Graph, node: Node) -> float | None:
    numbers = [graph.number(node, i) for i in range(2)] if node.name == "mul" else []
    numbers = [number for number in numbers if number is not None]
    return numbers[0] if len(numbers) == 1 else None


def _decay(graph: Graph, chain: list[Path], argument: int) -> float | None:
    old = {(ARGUMENT, argument)}
    old |= graph.after(old, graph.named(_VIEWS))
    uses = [graph.nodes[p] for p in chain if p not in old and old & graph.nodes[p].sources]
    factors = [
        constant_factor(graph, node) for node in uses if node.name not in ("select_n", "scatter")
    ]
    return factors[0] if len(factors) == 1 else None


def narrowest(graph: Graph, state: Carry) -> np.dtype:
    """The dtype that the state is stored in, or a narrower one that it passes through."""
    results = (graph.nodes[path].aval for path in state.chain)
    return min((aval.dtype for aval in results if is_float(aval)), key=lambda d: d.itemsize)


def is_compensated(call: Call, state: Carry) -> bool:
    """Whether another array keeps what the sum drops, as in Kahan's summation."""
    graph, avals = call.graph, call.jaxpr.out_avals
    casts = graph.named({"convert_element_type"})
    uses = lambda sources: graph.users_of(graph.after(sources, casts) | sources)
    both = uses({(ARGUMENT, state.argument)}) & uses(graph.results[state.output])
    kept = graph.downstream(both.difference(state.chain) & graph.named({"sub"}))
    alike = (j for j, aval in enumerate(avals) if aval.shape == avals[state.output].shape)
    return any(graph.results[j] & kept for j in alike if j != state.output)


def store_of(graph: Graph, state: Carry) -> Node:
    """The last operation that adds to the state."""
    nodes = [graph.nodes[path] for path in state.chain]
    return ([node for node in nodes if node.name in ADDITIONS] or nodes)[-1]


def descent_of(graph: Graph, state: Carry) -> tuple[Path, int] | None:
    """The last addition that moves a weight by its gradient, and which operand is the weight.

    A weight decay is made from the weight too, but by way of more factors.
    """
    factors: dict[Path, int] = {(ARGUMENT, state.argument): 0}
    descents: dict[Path, tuple[Path, int] | None] = {}
    for node in (graph.nodes[path] for path in state.chain):
        # In a loop, an operation may take the weight only from a later one.
        known = (path for path in factors if path in node.sources)
        if (source := min(known, key=factors.__getitem__, default=None)) is None:
            continue
        factors[node.path] = factors[source] + (primitives.nature_of(node.eqn) is Nature.SCALE)
        old = int(source not in node.operands[0])
        other = node.operands[1 - old] if node.name in ("add", "sub") else frozenset()
        is_descent = other & graph.optimizer or other & graph.transposed
        descents[node.path] = (node.path, old) if is_descent else descents.get(source)
    return next(filter(None, (descents.get(p) for p in sorted(graph.results[state.output]))), None)
