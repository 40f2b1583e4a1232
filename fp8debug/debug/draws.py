"""Where random bits become floats of 16 bits, and what is made of those."""

import dataclasses
from collections.abc import Iterator

from fp8debug.debug import chains
from fp8debug.debug.chains import Chain, trace_of
from fp8debug.debug.rounding.reruns import bits
from fp8debug.program.ir import retype
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import is_float
from fp8debug.program.ir.graph import Graph, Node
from fp8debug.program.ir.primitives import CHOICES, COMPARISONS, MATMULS, Nature, named

_DECISIONS = CHOICES | COMPARISONS
_MIXING = (
    MATMULS | _DECISIONS | named(Nature.SUM, Nature.ACCUMULATE, Nature.EXTREME, Nature.SCATTER)
)
_MIXING |= named(Nature.SUM_SHARDS, Nature.GATHER_SHARDS, Nature.EXCHANGE_SHARDS)


@dataclasses.dataclass(frozen=True, eq=False)
class Draw:
    """`jax.random` fills the fraction of a float from 1 to 2, and makes all else from that."""

    bits: Node
    chain: Chain  # from that float to a comparison, to a choice, or to the finished noise

    @property
    def decides(self) -> bool:
        return self.chain[-1].name in _DECISIONS


def find_draws(graph: Graph) -> Iterator[Draw]:
    """Those that pass through 16 bits."""
    is_plain = lambda n: n.name not in _MIXING and is_float(n.aval) and not retype.is_fixed(n.eqn)
    for first in chains.chain_of(graph, graph.named({"bitcast_convert_type"}) & graph.live):
        integers = chains.beside(graph, first, lambda node: not node.floats)
        origins = graph.upstream(first.sources, integers) & graph.named({"random_bits"})
        if not is_float(first.aval) or len(origins) != 1 or not first.aval.size:
            continue
        made = {first.path} | graph.after([first.path], chains.beside(graph, first, is_plain))
        deciding = (graph.nodes[path] for path in sorted(graph.users_of(made) & graph.live))
        ends = [n for n in deciding if n.name in _DECISIONS and trace_of(n) == trace_of(first)]
        for end in [*ends[:1], _finished(graph, first, made)]:
            chain = chains.chain_of(graph, {end.path} | graph.upstream(end.sources, made))
            if any(bits(node.aval) == 16 for node in chain[:-1]):
                yield Draw(graph.nodes[min(origins)], chain)


def _finished(graph: Graph, first: Node, made: set[Path]) -> Node:
    """The last operation that mixes the noise with nothing but single numbers."""
    noise = {first.path}
    for node in chains.chain_of(graph, made):
        operands = zip(node.operands, node.in_avals, strict=True)
        if node.sources & noise and all(s <= noise or aval.size == 1 for s, aval in operands):
            noise.add(node.path)
    return graph.nodes[max(noise)]
