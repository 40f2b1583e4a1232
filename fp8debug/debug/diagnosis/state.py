"""Finds the arguments that a call updates, and the updates that rounding throws away."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug import compat
from fp8debug.compat import Arrays
from fp8debug.debug.diagnosis.gauge import Gauge
from fp8debug.debug.diagnosis.words import finding, percent
from fp8debug.findings import Finding
from fp8debug.program.call import Call
from fp8debug.program.ir import primitives
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import is_float
from fp8debug.program.ir.graph import ARGUMENT, Graph, Node
from fp8debug.program.ir.primitives import Nature

_SUMS = primitives.named(Nature.ADD) - {"neg"} | {"scatter-add"}
_VIEWS = primitives.named(Nature.TAG, Nature.LAYOUT)
_LOST = 0.1  # the share of elements that deserves a finding
_CHANCE = 32  # fewer elements than this may be bad luck, unless they are half of all
# An average that forgets this fast can stall only within a few steps of its dtype from its target.
_QUICK_DECAY = 0.95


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
                chain = sorted(
                    graph.upstream(graph.results[j], reached.__contains__), key=order.__getitem__
                )
                state = Carry(i, j, tuple(chain), _decay(graph, chain, i))
                alike = shared_ending(call.arguments[i], call.outputs[j])
                ranked.append(((-alike, len(chain), -(state.decay or 1)), state))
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
            return node.eqn.invars[0].aval.size == node.eqn.outvars[0].aval.size
        if primitives.nature_of(node.eqn) is Nature.SCALE:
            return any(np.prod(atom.aval.shape) == 1 for atom in node.eqn.invars)
        return node.name in _SUMS | primitives.PARTS | primitives.EXACT

    return graph.downstream(graph.users[argument], is_linear)


def _is_layer(call: Call, argument: int, output: int) -> bool:
    """`x + layer(x)` looks like an update, but `x` is no state."""
    graph = call.graph
    if graph.results[output] & call.graph.optimizer:
        return False
    fed = graph.downstream(graph.users[ARGUMENT, argument])
    between = graph.upstream(graph.results[output], fed.__contains__)
    return any(graph.nodes[path].name in primitives.MATMULS for path in between)


def shared_ending(argument: str, output: str) -> int:
    """How many keys two paths have in common at their ends."""

    def keys(path: str) -> list[str]:
        return [key for key in re.findall(r"\w+", path) if key != "value"][::-1]

    pairs = zip(keys(argument.partition("]")[2]), keys(output), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _factor(node: Node) -> float | None:
    literals = [atom.val for atom in node.eqn.invars if isinstance(atom, compat.Literal)]
    is_scaling = node.name == "mul" and len(literals) == 1 and np.ndim(literals[0]) == 0
    return float(literals[0]) if is_scaling else None


def _decay(graph: Graph, chain: list[Path], argument: int) -> float | None:
    old = {(ARGUMENT, argument)}
    old |= graph.downstream(
        graph.users[ARGUMENT, argument], lambda p: graph.nodes[p].name in _VIEWS
    )
    uses = [graph.nodes[p] for p in chain if p not in old and old & graph.nodes[p].sources]
    factors = [_factor(node) for node in uses if node.name != "select_n"]
    return factors[0] if len(factors) == 1 else None


def _narrowest(call: Call, state: Carry) -> np.dtype:
    """The dtype that the state is stored in, or a narrower one that it passes through."""
    nodes = (call.graph.nodes[path] for path in state.chain)
    results = (node.eqn.outvars[0].aval for node in nodes)
    return min((aval.dtype for aval in results if is_float(aval)), key=lambda d: d.itemsize)


def may_lose_updates(call: Call, state: Carry) -> bool:
    is_narrow = _narrowest(call, state).itemsize < 4
    is_quick = state.decay is not None and state.decay <= _QUICK_DECAY
    return is_narrow and not is_quick and not _is_compensated(call, state)


def is_scaled_by_one(call: Call, state: Carry) -> bool:
    """Whether a decay may have been rounded away, with nothing left in the program to prove it."""
    is_narrow = call.jaxpr.in_avals[state.argument].dtype.itemsize < 4
    return is_narrow and state.decay == 1 and not _never_decays(call.graph, state)


def find_totals(call: Call, states: Iterable[Carry]) -> dict[Carry, Gauge]:
    """Float32 counters and totals. They too stop growing, at about 2**24 times what is added."""
    graph, totals = call.graph, {}
    for state in states:
        store, aval = _store(graph, state), call.jaxpr.in_avals[state.argument]
        is_total = aval.size == 1 and state.decay is None and store.name == "add"
        is_wide = _narrowest(call, state).itemsize >= 4
        is_trained = store.scope.path in call.graph.optimizer
        if is_total and is_wide and not is_trained and not _is_compensated(call, state):
            totals[state] = Gauge(store.scope.path, _read_absorbed)
    return totals


def _read_absorbed(inputs: Arrays, outputs: Arrays) -> jax.Array:
    """Whether both terms count, and whether the sum is one of them all the same."""
    first, second = inputs
    is_due = (first != 0) & (second != 0)
    is_lost = is_due & ((outputs[0] == first) | (outputs[0] == second))
    return jnp.stack([is_due.sum(), is_lost.sum()])


def _is_compensated(call: Call, state: Carry) -> bool:
    """Whether another array keeps what the sum drops, as in Kahan's summation."""
    graph, avals = call.graph, call.jaxpr.out_avals

    def copies(sources: frozenset[Path]) -> set[Path]:
        is_cast = lambda path: graph.nodes[path].name == "convert_element_type"
        return graph.downstream(call.graph.users_of(sources), is_cast) | sources

    old, new = copies(frozenset([(ARGUMENT, state.argument)])), copies(graph.results[state.output])
    both = call.graph.users_of(old) & call.graph.users_of(new)
    kept = graph.downstream(p for p in both - {*state.chain} if graph.nodes[p].name == "sub")
    alike = (j for j, aval in enumerate(avals) if aval.shape == avals[state.output].shape)
    return any(graph.results[j] & kept for j in alike if j != state.output)


def lost_updates(
    call: Call, updates: Mapping[Carry, tuple[int, int]]
) -> Iterator[tuple[Finding, list[Carry]]]:
    """A finding for each line that stores state in vain, and the states that it is about."""
    graph = call.graph
    by_line = collections.defaultdict[tuple[bool, tuple[str, ...]], list[tuple[float, Carry]]](list)
    for state, (due, lost) in updates.items():
        share = lost / max(due, 1)
        if _never_decays(graph, state):
            by_line[True, _store(graph, state).stack].append((1.0, state))
        elif share >= _LOST and (lost >= _CHANCE or share >= 0.5):
            by_line[False, _store(graph, state).stack].append((share, state))
    for (never_decays, _), found in sorted(by_line.items(), key=lambda item: item[0][0]):
        found.sort(key=lambda pair: (-pair[0], -updates[pair[1]][1]))
        (share, state), *rest = found
        dtype = _narrowest(call, state)
        due, lost = updates[state]
        detail = (
            f"{percent(share)} of the elements that should change ({lost:,} of {due:,}) keep their "
            f"old value, because the change is under half a step of {dtype}."
        )
        remedy = (
            f"Store it and update it in float32, and cast it to {dtype} only where it is used. In "
            f"Flax that is param_dtype=jnp.float32 with dtype=jnp.{dtype}."
        )
        if dtype.itemsize >= 4:
            remedy = "Count in an integer, or keep a second number for what the sum drops."
        if never_decays:
            detail = f"Its decay rate rounds to 1 in {dtype}, so 100% of its elements never decay."
            if lost:
                detail += f" In this call {lost:,} of the {due:,} that should change do not."
            remedy = (
                "Keep running averages in float32. An optimizer's moments take the dtype of the "
                "parameters that it is initialized with."
            )
        yield (
            finding(
                "lost_update",
                "A running average never decays" if never_decays else "An update is rounded away",
                detail,
                remedy,
                source=_store(graph, state).source,
                argument=call.arguments[state.argument],
                stat="share of elements",
                size=share,
                limit=_LOST,
                others=[(call.arguments[other.argument], size) for size, other in rest],
            ),
            [state for _, state in found],
        )


def _store(graph: Graph, state: Carry) -> Node:
    """The last operation that adds to the state."""
    nodes = [graph.nodes[path] for path in state.chain]
    return ([node for node in nodes if node.name in _SUMS] or nodes)[-1]


def _never_decays(graph: Graph, state: Carry) -> bool:
    """`d * old + (1 - d) * new` with a `d` of exactly 1: the program holds only the rounded one."""
    store = _store(graph, state)
    if state.decay != 1 or store.name not in _SUMS:
        return False
    factors = [_factor(graph.nodes[path]) for path in store.sources if path in graph.nodes]
    eps = max(float(jnp.finfo(dtype).eps) for dtype in store.floats)
    return any(factor and 0 < factor < eps / 2 for factor in factors)
