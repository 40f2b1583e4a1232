"""Finds an operation again in another trace: with other shapes, or with a backward pass."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.graph import Graph, Node
from fp8debug.program.ir.primitives import MATMULS
from fp8debug.program.ir.source import CodePosition


class Position(NamedTuple):
    """One expression of the source, in whichever layer. Its derivative has the same position.

    JAX hides Flax's own lines, so a call of a Flax layer is a few: one for each of its files, and
    one for its matmuls.
    """

    source: str
    code: tuple[CodePosition, ...]  # the innermost frame, which may be a library's
    linen_file: str
    is_matmul: bool


def position_of(node: Node) -> Position:
    return Position(node.source, node.code[:1], node.linen_file, node.name in MATMULS)


def positions_of(graph: Graph, paths: Iterable[Path]) -> frozenset[Position]:
    return frozenset(position_of(graph.nodes[path]) for path in paths)


def paths_at(graph: Graph, positions: Collection[Position]) -> frozenset[Path]:
    return graph.where(lambda node: position_of(node) in positions)
