"""Finds the operations whose values may leave a narrow dtype's range without harm.

They are recognized by where their values go, not by the name of a function, so a norm that is
written by hand counts as one. `check_range` excuses them, and `autocast` keeps them in float32.
"""

import collections
from collections.abc import Collection

from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import is_inexact
from fp8debug.program.ir.graph import ARGUMENT, Graph, Node
from fp8debug.program.ir.primitives import MATMULS, SAME_NUMBERS, SUMS, Nature, named

STATISTIC = "a statistic of a norm or a mean"
SATURATED = "the input of a function that saturates"
EXPONENT = "the input of a softmax or an exponential"

# What identifies an operation from one trace of a function to the next, whatever the batch:
# its primitive, its direction, and how many such come before it.
Tag = tuple[str, str, int]

_SHAPING = SAME_NUMBERS | {"slice"}
_ARITHMETIC = _SHAPING | named(Nature.ADD, Nature.SCALE, Nature.POWER, Nature.CLIP)
_ARITHMETIC |= {"abs", "select_n"}
_REPLACES = named(Nature.CLIP) | {"select_n"}
_LINEAR = _SHAPING | MATMULS | SUMS | named(Nature.MOVE, Nature.ADD, Nature.SCALE)


def roles(graph: Graph) -> dict[Path, str]:
    """The operations that have one of the three roles."""
    saturated = _feeding_only(graph, named(Nature.SATURATE), _ARITHMETIC)
    exponents = _feeding_only(graph, named(Nature.EXPONENTIAL), _ARITHMETIC | {"reduce_max"})
    found = dict.fromkeys(exponents, EXPONENT) | dict.fromkeys(saturated, SATURATED)
    found |= dict.fromkeys(_statistics(graph), STATISTIC)
    # Their derivatives come from the same call. What leaves that call is checked as usual.
    call = lambda path: graph.nodes[path].code[:1]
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
    found, tests = set[Path](), graph.named(named(Nature.TEST))
    for path, node in reversed(graph.nodes.items()):
        if node.name in through and path not in graph.sinks and path not in graph.backward:
            users = [u for u in _users(graph, path) if u not in tests]
            leading = {u for u in users if u in found or graph.nodes[u].name in ends}
            if leading and all(u in leading or u in aside for u in users):
                found.add(path)
    return found


def _running_averages(graph: Graph) -> set[Path]:
    """The two products in `a * argument + b * value`, as a batch norm updates its statistics."""
    scaled = graph.where(lambda node: node.name == "mul" and not all(node.operands))
    kept = {p for p in scaled if any(source[0] == ARGUMENT for source in graph.nodes[p].sources)}
    sums = [node.sources for node in graph.nodes.values() if node.name == "add"]
    return {path for terms in sums if terms <= scaled and terms & kept for path in terms}


def _statistics(graph: Graph) -> set[Path]:
    """Sums on their way to a square root, with the squares that they add, and the sums of means."""
    rooted = _feeding_only(graph, named(Nature.ROOT), _ARITHMETIC | SUMS, _running_averages(graph))
    sums = rooted & graph.named(SUMS)
    found = graph.downstream(sums, rooted)
    found |= graph.upstream(sums, rooted & graph.named(_SHAPING | SUMS))
    found |= graph.sources_of(found) & rooted & graph.named(named(Nature.POWER) | {"mul"})

    by_constant = graph.where(lambda node: node.name == "div" and not node.operands[1])
    averaged = _feeding_only(graph, {"div"}, _SHAPING | SUMS)
    for path in averaged & graph.named(SUMS):
        chain = graph.downstream([path], averaged)
        if all(u in chain or u in by_constant for p in chain for u in _users(graph, p)):
            found |= chain
    return found


def phases(graph: Graph) -> set[Path]:
    """What makes the angle of a sine, which feels an absolute error and not a relative one.

    That takes in the matmuls that project positions or timesteps, and ends at a network's hidden
    layers, or one periodic activation would keep all the layers before it wide.
    """
    real = graph.where(lambda node: any(is_inexact(var.aval) for var in node.eqn.outvars))
    layers = graph.where(lambda node: node.name in MATMULS and not _is_outer(node))
    bent = graph.downstream(layers, real) - graph.named(_LINEAR)
    hidden = layers & graph.downstream(bent, real)
    return graph.upstream(graph.where(_is_wave), real - hidden)


def _is_wave(node: Node) -> bool:
    is_rotation = node.name == "exp" and node.in_avals[0].dtype.kind == "c"
    return is_rotation or node.name in named(Nature.WAVE) | {"tan"}


def _is_outer(node: Node) -> bool:
    """Whether a matmul sums a single term, as positions times frequencies does."""
    if node.name != "dot_general":
        return False
    (contracted, _), _ = node.eqn.params["dimension_numbers"]
    return all(node.in_avals[0].shape[axis] == 1 for axis in contracted)


def stand_ins(graph: Graph) -> set[Path]:
    """Constants that only replace or bound other values. Where they do, the result shows it."""
    found: set[Path] = set()
    variable = graph.downstream(graph.where(lambda node: any(s[0] < 0 for s in node.sources)))
    for path, node in reversed(graph.nodes.items()):
        if node.name in _SHAPING | {"neg"} and path not in variable and path not in graph.sinks:
            users = graph.users[path]
            if all(u in found or graph.nodes[u].name in _REPLACES for u in users):
                found.add(path)
    return found


def summed(graph: Graph) -> set[Path]:
    """Sums, and what only reshapes or negates them."""
    sums = graph.named({"reduce_sum"})
    return graph.downstream(sums, sums | graph.named(_SHAPING | {"neg"}))


def tags(graph: Graph) -> dict[Path, Tag]:
    counts, found = collections.Counter[tuple[str, str]](), {}
    for path, node in (graph.nodes | graph.containers).items():
        kind = node.name, graph.direction(path)
        found[path] = (*kind, counts[kind])
        counts[kind] += 1
    return found
