"""The changes that might cure a fault, from the cheapest to the dearest."""

from collections.abc import Collection
from typing import NamedTuple

from fp8debug.debug.cures.edits import Edit, Widen
from fp8debug.debug.cures.positions import positions_of
from fp8debug.debug.rounding.suspects import Lineage
from fp8debug.messages import plural
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.graph import Graph
from fp8debug.program.ir.primitives import MATMULS


class Candidate(NamedTuple):
    change: str  # in words
    edits: tuple[Edit, ...]


def widenings(graph: Graph, paths: Collection[Path]) -> list[Candidate]:
    """Ever more around these operations in float32. Each holds the one before."""
    lineage, own = Lineage(graph), set(paths)
    heirs = lineage.heirs(own)
    stretch = lineage.heirs(lineage.stretch(own) | own)
    from_the_start = lineage.heirs(stretch | lineage.forebears(own))
    further = lineage.heirs(from_the_start | graph.users_of(from_the_start))
    regions = [own, heirs, stretch, from_the_start, further]
    found = {positions_of(graph, region): region for region in regions}
    ladder = [Candidate(_in_words(graph, own, found[at]), (Widen(at),)) for at in found]
    # Results that keep their dtype are worth any of those.
    returning = (Candidate(c.change, (Widen(c.edits[0].positions, True),)) for c in ladder[:2])
    return [*ladder, *returning]


def everything(graph: Graph) -> Candidate:
    edit = Widen(positions_of(graph, graph.nodes))
    return Candidate("Compute the whole function in float32.", (edit,))


def _in_words(graph: Graph, own: set[Path], region: set[Path]) -> str:
    line = graph.nodes[min(own)].source
    more = len({graph.nodes[path].source for path in region} - {line})
    what = "this" if region == own else "this and what is around it"
    if region & graph.named(MATMULS) - own:
        what += ", as far as the next matmul,"
    reach = f" It reaches {more} other {plural('line', more)}." if more else ""
    return f"Compute {what} in float32.{reach}"
