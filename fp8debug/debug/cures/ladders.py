"""The changes that might cure a fault, from the cheapest to the dearest."""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from fp8debug.debug.cures.edits import Edit, Rescale, Widen
from fp8debug.debug.cures.positions import Position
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
    found = {Widen.of(graph, region): _in_words(graph, own, region) for region in regions}
    # Results that keep their dtype are worth any of those.
    found |= {dataclasses.replace(edit, is_returned=True): found[edit] for edit in [*found][:2]}
    return [Candidate(change, (edit,)) for edit, change in found.items()]


def rescaling(casts: frozenset[Position], largest: float) -> Candidate:
    change = f"Scale the tensor so that its largest magnitude is {largest:g}, and undo that after."
    return Candidate(change, (Rescale(casts, largest),))


def everything(graph: Graph) -> Candidate:
    edit = Widen.of(graph, graph.nodes)
    return Candidate("Compute the whole function in float32.", (edit,))


def _in_words(graph: Graph, own: set[Path], region: set[Path]) -> str:
    line = graph.nodes[min(own)].source
    more = len({graph.nodes[path].source for path in region} - {line})
    what = "this" if region == own else "this and what is around it"
    if region & graph.named(MATMULS) - own:
        what += ", as far as the next matmul,"
    reach = f" It reaches {more} other {plural('line', more)}." if more else ""
    return f"Compute {what} in float32.{reach}"
