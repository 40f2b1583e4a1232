"""The roundings of a program, in the groups that one edit of its source would remove."""

import collections
import dataclasses
import re
from collections.abc import Collection, Hashable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from fp8debug.debug.rounding.reruns import bits, imitated
from fp8debug.program.ir import primitives, retype
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.graph import ARGUMENT, CONSTANT, Graph, Node
from fp8debug.program.ir.precision import is_coarse
from fp8debug.program.ir.primitives import Nature

# An operation's result; a cast to 8 bits; an argument or a constant that came in narrow.
Sort = Literal["result", "byte", "stored"]
# What the roundings of one suspect share: a sort, a dtype, a shape and a place.
_Group = tuple[Sort, np.dtype, tuple[int, ...], Hashable]


class Switch(NamedTuple):
    """One rounding that can be turned off: that of an operation's result, or of an operand."""

    path: Path
    operand: int | None = None


@dataclasses.dataclass(frozen=True)
class Suspect:
    sort: Sort
    switches: tuple[Switch, ...]  # in the order of running
    dtype: np.dtype
    shape: tuple[int, ...]
    arguments: tuple[str, ...] = ()  # if it is an argument: its path in each layer

    @property
    def paths(self) -> list[Path]:
        return [switch.path for switch in self.switches]


def find_suspects(
    graph: Graph, paths: Collection[Path], wide: np.dtype, arguments: Sequence[str | None]
) -> list[Suspect]:
    """Those among the operations at `paths`. An argument that is named None is left alone.

    A line that runs for every layer is one suspect. A line that calls a whole library layer is
    several, told apart by the shapes that it makes.
    """
    groups = collections.defaultdict[_Group, list[Switch]](list)
    named = collections.defaultdict[_Group, dict[str, None]](dict)
    for path, node in graph.nodes.items():
        if path not in paths or retype.is_fixed(node.eqn):
            continue
        for i, (aval, sources) in enumerate(zip(node.in_avals, node.operands, strict=True)):
            if bits(aval) != 16 or len(sources) != 1:
                continue
            (source,) = sources
            if source[0] == CONSTANT:
                groups["stored", aval.dtype, aval.shape, node.source].append(Switch(path, i))
            elif source[0] == ARGUMENT and (name := arguments[source[1]]):
                group = "stored", aval.dtype, aval.shape, _without_layer(name)
                groups[group].append(Switch(path, i))
                named[group][name] = None
        if sort := _rounding_of(node, wide, graph.device):
            is_derivative = node.is_transposed and not node.is_under("rematted_computation")
            line = node.source, tuple(frame[:2] for frame in node.code[:1]), is_derivative
            line += (is_coarse(node.eqn, graph.device),)
            dtype = imitated(node.eqn) or node.aval.dtype
            groups[sort, dtype, node.aval.shape, line].append(Switch(path))
    return [
        Suspect(group[0], tuple(switches), group[1], group[2], tuple(named.get(group, ())))
        for group, switches in groups.items()
    ]


def _without_layer(argument: str) -> tuple[str, str]:
    which, _, inside = argument.partition("]")
    return which, re.sub(r"\d+", "", inside)


def _rounding_of(node: Node, wide: np.dtype, device: str) -> Sort | None:
    if len(node.eqn.outvars) != 1 or node.name in primitives.EXACT:
        return None
    width = bits(node.aval)
    if node.name == "reduce_precision":
        width = 8 * dtype.itemsize if (dtype := imitated(node.eqn)) else 0
    if node.name == "convert_element_type" and bits(node.in_avals[0]) < width:
        return None
    if is_coarse(node.eqn, device):
        return "result"
    if width == 8:
        return "byte"
    return "result" if 8 < width < 8 * wide.itemsize else None


def likely(graph: Graph) -> set[Path]:
    """Where faults are most often found, and so where the search looks first.

    An exponential, a sine or a choice feels its operand's absolute error, not its relative one.
    """
    magnifiers = graph.named(primitives.named(Nature.EXPONENTIAL, Nature.WAVE, Nature.ORDER))
    before = graph.upstream(magnifiers, graph.other_than(primitives.MATMULS))
    return graph.sources_of(before) | graph.named(primitives.ACCUMULATIONS)


class Lineage:
    """Which operations are narrow only because their operands are."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        casts = (graph.nodes[path] for path in graph.named({"convert_element_type"}))
        widths = [(node.code[:1], bits(node.in_avals[0]), bits(node.aval)) for node in casts]
        # One call, such as `jnp.sum`, may widen its operand and narrow its result again.
        self.round_trips = {call for call, before, after in widths if before < after < 128}
        self.round_trips &= {call for call, before, after in widths if after < before < 128}

    def heirs(self, paths: Collection[Path]) -> set[Path]:
        """Those that would be wide if the operations at `paths` were, and those themselves."""
        nodes = self.graph.nodes
        is_backward = nodes[max(paths)].is_transposed
        return set(paths) | self.graph.after(
            paths, lambda path: nodes[path].is_transposed == is_backward and self.inherits(path)
        )

    def forebears(self, paths: Collection[Path]) -> set[Path]:
        """The matmuls and casts from which the operations at `paths` have their dtype."""
        chain = self.stretch(paths)
        return {path for path in self.graph.sources_of(chain) - chain if path in self.graph.nodes}

    def stretch(self, paths: Collection[Path]) -> set[Path]:
        """The operations between those and these."""
        return self.graph.upstream(paths, self.inherits)

    def inherits(self, path: Path) -> bool:
        node = self.graph.nodes[path]
        if node.name in primitives.MATMULS or not node.floats:
            return False
        is_cast = node.name == "convert_element_type"
        return not is_cast or node.code[:1] in self.round_trips
