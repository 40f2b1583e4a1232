"""Finds the operations whose values may leave a narrow dtype's range without harm.

They are recognized by where their values go, not by the name of a function, so a norm that is
written by hand counts as one. `check_range` excuses them, and `autocast` keeps them in float32.
"""

import collections
from collections.abc import Collection

from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import is_inexact
from fp8debug.program.ir.graph import ARGUMENT, Graph, Node
from fp8debug.program.ir.primitives import (
    CLIPS,
    COMPARISONS,
    MATMULS,
    SAME_NUMBERS,
    SUMS,
    Nature,
    named,
)

STATISTIC = "a statistic of a norm or a mean"
SATURATED = "the input of a function that saturates"
EXPONENT = "the input of a softmax or an exponential"

# What identifies an operation from one trace of a function to the next, whatever the batch:
# its primitive, its direction, and how many such come before it.
Tag = tuple[str, str, int]

_SHAPING = SAME_NUMBERS | {"slice"}
_ARITHMETIC = _SHAPING | named(Nature.ADD, Nature.SCALE, Nature.POWER, Nature.CLIP)
_ARITHMETIC |= {"abs", "select_n"}
_REPLACES = CLIPS | {"select_n"}
_LINEAR = _SHAPING | MATMULS | SUMS | named(Nature.MOVE, Nature.ADD, Nature.SCALE)


def roles(graph: Graph) -> dict[Path, str]:
    """The operations that have one of the three roles."""
    saturated = _feeding_only(graph, named(Nature.SATURATE), _ARITHMETIC)
    exponents = _feeding_only(graph, named(Nature.EXPONENTIAL), _ARITHMETIC | {"reduce_max"})
    found = dict.fromkeys(exponents, EXPONENT) | dict.fromkeys(saturated, SATURATED)
    found |= dict.fromkeys(_statistics(graph), STATISTIC)
    # Their derivatives come from the same call. What leaves that call is checked as usual.
    call = lambda path: graph.nodes[path].frames[:1]
    calls = {call(path): role for path, role in found.items() if role != EXPONENT and call(path)}
    for path in graph.backward:
        inside = path not in graph.sinks and all(call(u) == call(path) for u in graph.users[path])
        if inside and call(path) in calls and graph.nodes[path].name in _ARITHMETIC | SUMS:
            found[path] = calls[call(path)]
    return found


def _users(graph: Graph, path: Path) -> list[Path]:
    return [user for user in graph.users[path] & graph.live if user not in graph.backward]


def _feeding_only(
    graph: Graph, ends: Collection[str], through: Collection[str], aside: Collection[Path] = ()
) -> set[Path]:
    """The forward operations from which every path leads, by way of `through`, into `ends`.

    A path into one of the operations `aside` does not count against them.
    """
    found: set[Path] = set()
    for path, node in reversed(graph.nodes.items()):
        if node.name in through and path not in graph.sinks and path not in graph.backward:
            users = [u for u in _users(graph, path) if graph.nodes[u].name not in COMPARISONS]
            leading = {u for u in users if u in found or graph.nodes[u].name in ends}
            if leading and all(u in leading or u in aside for u in users):
                found.add(path)
    return found


def _running_averages(graph: Graph) -> set[Path]:
    """The two products in `a * argument + b * value`, as a batch norm updates its statistics."""
    scaled = {p for p, node in graph.nodes.items() if node.name == "mul" and not all(node.operands)}
    kept = {p for p in scaled if any(source[0] == ARGUMENT for source in graph.nodes[p].sources)}
    sums = [node.sources for node in graph.nodes.values() if node.name == "add"]
    return {path for terms in sums if terms <= scaled and terms & kept for path in terms}


def _statistics(graph: Graph) -> set[Path]:
    """Sums on their way to a square root, with the squares that they add, and the sums of means."""
    name = lambda path: graph.nodes[path].name
    rooted = _feeding_only(graph, named(Nature.ROOT), _ARITHMETIC | SUMS, _running_averages(graph))
    sums = [path for path in rooted if name(path) in SUMS]
    found = graph.downstream(sums, rooted.__contains__)
    casts = graph.upstream(sums, lambda p: p in rooted and name(p) in _SHAPING | SUMS)
    terms = {source for path in casts | found for source in graph.nodes[path].sources} & rooted
    found |= casts | {path for path in terms if name(path) in named(Nature.POWER) | {"mul"}}

    def divides_by_constant(path: Path) -> bool:
        return name(path) == "div" and not graph.nodes[path].operands[1]

    averaged = _feeding_only(graph, {"div"}, _SHAPING | SUMS)
    for path in (path for path in averaged if name(path) in SUMS):
        chain = graph.downstream([path], averaged.__contains__)
        if all(u in chain or divides_by_constant(u) for p in chain for u in _users(graph, p)):
            found |= chain
    return found


def phases(graph: Graph) -> set[Path]:
    """What makes the angle of a sine, which feels an absolute error and not a relative one.

    That takes in the matmuls that project positions or timesteps, and ends at a network's hidden
    layers, or one periodic activation would keep all the layers before it wide.
    """
    nodes = graph.nodes
    is_real = lambda path: any(is_inexact(var.aval) for var in nodes[path].eqn.outvars)
    layers = {p for p, node in nodes.items() if node.name in MATMULS and not _is_outer(node)}
    bent = (p for p in graph.downstream(layers, is_real) if nodes[p].name not in _LINEAR)
    hidden = layers & graph.downstream(bent, is_real)
    waves = (path for path, node in nodes.items() if _is_wave(node))
    return graph.upstream(waves, lambda path: path not in hidden and is_real(path))


def _is_wave(node: Node) -> bool:
    is_rotation = node.name == "exp" and node.eqn.invars[0].aval.dtype.kind == "c"
    return is_rotation or node.name in named(Nature.WAVE) | {"tan"}


def _is_outer(node: Node) -> bool:
    """Whether a matmul sums a single term, as positions times frequencies does."""
    if node.name != "dot_general":
        return False
    (contracted, _), _ = node.eqn.params["dimension_numbers"]
    return all(node.eqn.invars[0].aval.shape[axis] == 1 for axis in contracted)


def stand_ins(graph: Graph) -> set[Path]:
    """Constants that only replace or bound other values. Where they do, the result shows it."""
    found: set[Path] = set()
    variable = graph.downstream(
        p for p, n in graph.nodes.items() if min(n.sources, default=(0,))[0] < 0
    )
    for path, node in reversed(graph.nodes.items()):
        if node.name in _SHAPING | {"neg"} and path not in variable and path not in graph.sinks:
            users = graph.users[path]
            if all(u in found or graph.nodes[u].name in _REPLACES for u in users):
                found.add(path)
    return found


def summed(graph: Graph) -> set[Path]:
    """Sums, and what only reshapes or negates them."""
    name = lambda path: graph.nodes[path].name
    sums = [path for path in graph.nodes if name(path) == "reduce_sum"]
    return graph.downstream(sums, lambda path: name(path) in _SHAPING | {"reduce_sum", "neg"})


def tags(graph: Graph) -> dict[Path, Tag]:
    counts, found = collections.Counter[tuple[str, str]](), {}
    for path, node in (graph.nodes | graph.containers).items():
        kind = node.name, graph.direction(path)
        found[path] = (*kind, counts[kind])
        counts[kind] += 1
    return found
