"""Follows a tensor into a program's own quantizer and out again, to see what comes back.

    original -> scale, zero point -> clip, round -> codes -> [matmul] -> scale, zero point

Beside the program's own values, two more go the same way: the original, and the codes as the
quantizer's own scale and zero point give them back. Whatever undoes those is left out for both.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug import compat
from fp8debug.debug import chains
from fp8debug.debug.chains import AFFINE, CASTS, Chain, Seen, as_numbers, source_of, trace_of
from fp8debug.program.call import Call
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import is_float, is_narrow
from fp8debug.program.ir.graph import Graph, Node
from fp8debug.program.ir.primitives import CLIPS, MATMULS, PARTS, SAME_NUMBERS, Nature, named

ROUNDS, _SCALES, _ADDS = named(Nature.ROUND), named(Nature.SCALE), AFFINE - named(Nature.SCALE)
_EXTREMES = named(Nature.EXTREME)
_ON_THE_WAY_IN = SAME_NUMBERS | AFFINE | CLIPS | ROUNDS


class Link(NamedTuple):
    """An operation that the tensor passes through, as that operand."""

    node: Node
    operand: int

    @property
    def side(self) -> frozenset[Path]:
        """Where a scale or a zero point comes from. It is empty for a number in the code."""
        return self.node.operands[1 - self.operand]

    @property
    def number(self) -> float | None:
        atom = self.node.eqn.invars[1 - self.operand]
        return (
            float(atom.val) if isinstance(atom, compat.Literal) and not np.ndim(atom.val) else None
        )

    def run(self, seen: Seen, array: jax.Array, side: jax.Array | None = None) -> jax.Array:
        inputs = list(seen[self.node.path].inputs)
        inputs[self.operand] = array
        if side is not None:
            inputs[1 - self.operand] = side
        return as_numbers(self.node.eqn, inputs)[0]


class Coded(NamedTuple):
    """A tensor in float32, laid out as its codes are."""

    original: jax.Array
    unrounded: jax.Array  # in steps of the codes
    codes: jax.Array
    right: jax.Array  # the codes, in the original's units


@dataclasses.dataclass(frozen=True, eq=False)
class RoundTrip:
    graph: Graph
    rounding: Node
    way_in: tuple[Link, ...]  # from the original to the codes
    origins: frozenset[Path]  # the extremes or the arguments that its scale is made from

    @classmethod
    def of(cls, graph: Graph, rounding: Node, codes: Node) -> Self:
        may_pass = chains.beside(graph, codes, lambda node: node.name in _ON_THE_WAY_IN)
        links: list[Link] = []
        path, origins = codes.path, frozenset[Path]()
        while path in graph.nodes and may_pass(path) and not _is_measured(graph, path, origins):
            link = Link(graph.nodes[path], _data_operand(graph, path))
            if path < rounding.path and (link.node.name in ROUNDS or is_narrow(link.node.aval)):
                break  # That is an earlier quantizer.
            links.insert(0, link)
            if link.node.name in _SCALES and link.side and not origins:
                origins = _origins(graph, link.side)
                if origins.isdisjoint(
                    graph.nodes
                ):  # A stored scale tells nothing of what precedes.
                    break
            path = source_of(*link) or ()
        return cls(graph, rounding, tuple(links), origins)

    @property
    def codes(self) -> Node:
        return self.way_in[-1].node

    @property
    def coding(self) -> tuple[Link, ...]:
        """The way in, from the first operation that clips or rounds the scaled tensor."""
        scaled = max(
            (i + 1 for i, x in enumerate(self.way_in) if x.node.name in _SCALES), default=0
        )
        links = self.way_in[min(scaled, [x.node for x in self.way_in].index(self.rounding)) :]
        is_before = lambda x: x.node.name not in CLIPS and x.node is not self.rounding
        return tuple(itertools.dropwhile(is_before, links))

    @property
    def is_dynamic(self) -> bool:
        """Whether its scale is made from the extremes of the very tensor that it starts with."""
        return _is_measured(self.graph, source_of(*self.way_in[0]) or (), self.origins)

    @functools.cached_property
    def own(self) -> set[Path]:
        """Its scale and zero point, in all their forms: what is made from the origins alone."""
        graph, own = self.graph, set(self.origins)
        for link in self.way_in if self.is_dynamic else ():  # A zero point adds the minimum.
            if link.node.name in AFFINE:
                own |= _origins(graph, link.side) & graph.named(_EXTREMES)
        for path in sorted(graph.after(own)):
            sources = graph.nodes[path].sources
            if all(source in own or source in graph.fixed for source in sources):
                own.add(path)
        return own

    def coded(self, seen: Seen) -> Coded:
        first, last = self.way_in[0], self.way_in[-1]
        original = jnp.asarray(seen[first.node.path].inputs[first.operand], jnp.float32)

        def through(array: jax.Array, is_mapped: bool) -> jax.Array:
            for link in self.way_in:
                if link.node.name in PARTS or (is_mapped and self._maps(link)):
                    array = link.run(seen, array)
            return array

        mapped = functools.partial(through, is_mapped=True)
        unrounded, slope = jax.jvp(mapped, [original], [jnp.ones_like(original)])
        codes = seen[last.node.path].outputs[0].astype(jnp.float32)
        original = jnp.broadcast_to(through(original, False), codes.shape)
        return Coded(original, unrounded, codes, original + (codes - unrounded) / slope)

    def _maps(self, link: Link) -> bool:
        """Whether it is a scale or a zero point, as against the noise or the half of a rounding."""
        if link.node.name not in _ADDS:
            return link.node.name in _SCALES
        if link.number is not None:
            return abs(link.number) >= 1
        return self.graph.upstream(link.side).isdisjoint(self.graph.named({"random_bits", "sign"}))

    @functools.cached_property
    def way_out(self) -> tuple[Link, ...]:
        """From the codes on, as long as the tensor goes one way and nothing is added to it."""
        graph, links, node = self.graph, list[Link](), self.codes
        may_pass = chains.beside(graph, node, lambda n: chains.is_arithmetic(n) or n.name == "div")
        while True:
            users = [p for p in graph.users[node.path] if self._is_on_the_way(p)]
            if len(users) != 1 or not may_pass(users[0]):
                return tuple(links)
            user = graph.nodes[users[0]]
            places = [i for i in range(len(user.operands)) if source_of(user, i) == node.path]
            if len(places) != 1 or not self._is_linear(link := Link(user, places[0])):
                return tuple(links)
            links.append(link)
            node = user

    def _is_on_the_way(self, path: Path) -> bool:
        """The backward pass uses the codes of the forward pass too."""
        return self.graph.nodes[path].is_transposed == self.rounding.is_transposed

    def _is_linear(self, link: Link) -> bool:
        name = link.node.name
        if name in _ADDS:
            return link.side <= self.own and (name != "sub" or link.operand == 0)
        return name in MATMULS | {"mul"} or (name in PARTS | {"div"} and link.operand == 0)

    @functools.cached_property
    def undoing(self) -> list[Link]:
        """What undoes its scale and its zero point. It is empty unless all of that is in sight."""
        graph, own = self.graph, self.own
        uses = lambda link: link.node.name in AFFINE and self._mixed(link.side) | link.side & own
        undoing = list(filter(uses, self.way_out))
        known = {link.node.path for link in (*self.way_in, *undoing)}
        known.update(*(self._mixed(link.side) for link in undoing))
        elsewhere = {p for p in graph.users_of(own) - own - known if self._is_on_the_way(p)}
        return [] if elsewhere or not any(x.node.name in _SCALES for x in undoing) else undoing

    def _mixed(self, side: frozenset[Path]) -> set[Path]:
        """The operations that join its scale with others, as in `x_scale * w_scale`."""
        graph = self.graph
        is_product = lambda node: node.name in PARTS | _SCALES and node.path not in self.own
        products = graph.upstream(side, chains.beside(graph, self.rounding, is_product))
        return graph.after(self.own, products)

    @property
    def ends(self) -> list[Link]:
        """The last undoing, and the factors in the code after it, which may be a part of it."""
        rest = self.way_out[self.way_out.index(self.undoing[-1]) + 1 :]
        is_plain = lambda x: x.node.name in CASTS or (x.node.name in _SCALES and not x.side)
        return [self.undoing[-1], *itertools.takewhile(is_plain, rest)]

    @property
    def detour(self) -> Chain:
        """The casts and roundings that the scale goes through on its way to be undone alone."""
        graph, behind = (
            self.graph,
            lambda links: self.graph.upstream(
                source for link in links if link.node.name in AFFINE for source in link.side
            ),
        )
        paths = (behind(self.undoing) - behind(self.way_in)) & self.own
        may_change = lambda n: (
            n.name in CASTS | ROUNDS | {"bitcast_convert_type"}
            and n.aval.shape == n.in_avals[0].shape
        )
        return chains.chain_of(
            graph, [*filter(chains.beside(graph, self.codes, may_change), paths)]
        )

    @property
    def chain(self) -> Chain:
        """All that `coded` and `restored` read."""
        paths = {link.node.path for link in self.way_in}
        if self.undoing:
            paths.update(x.node.path for x in self.way_out[: self.way_out.index(self.ends[-1]) + 1])
            paths.update(*(self._mixed(link.side) for link in self.undoing))
            paths.update(node.path for node in self.detour)
        return chains.chain_of(self.graph, paths)

    def restored(self, seen: Seen, array: jax.Array) -> jax.Array:
        """An array in the original's units and the codes' layout, taken past the last undoing."""
        for link in self.way_out[: self.way_out.index(self.undoing[-1]) + 1]:
            if link.node.name not in AFFINE:
                array = link.run(seen, array)
            elif mixed := self._mixed(link.side):
                array = link.run(seen, array, self._without_own(seen, mixed)[max(mixed)])
            elif link.node.name in _SCALES and not link.side & self.own:
                array = link.run(seen, array)
        return array

    def _without_own(self, seen: Seen, mixed: set[Path]) -> Mapping[Path, jax.Array]:
        chain, ones = chains.chain_of(self.graph, mixed), {}
        for node in chain:
            for i, operand in enumerate(seen[node.path].inputs):
                if (source := source_of(node, i)) in self.own:
                    ones[source] = jnp.ones_like(operand, jnp.float32)
        return chains.rerun(chain, seen, ones, as_numbers)

    @property
    def numbers(self) -> set[float]:
        """The factors in its code. Any of them may be the model's own, and no part of the scale."""
        nodes = (self.graph.nodes[p] for p in self.own if p in self.graph.nodes)
        nodes = [*nodes, *self.chain]
        links = (Link(node, i) for node in nodes if node.name in _SCALES for i in (0, 1))
        return {abs(link.number) for link in links if link.number}


def find_quantizers(call: Call) -> Iterator[RoundTrip]:
    """The program's casts, and the roundings that imitate one with a scale from the tensor."""
    graph = call.graph
    casts = {cast.rounding.path: cast.codes.path for cast in call.casts if not cast.is_kernel}
    for path in sorted((casts.keys() | graph.named(ROUNDS)) & graph.live):
        rounding = graph.nodes[path]
        codes = graph.nodes[casts[path]] if path in casts else _clipped(graph, rounding)
        found = RoundTrip.of(graph, rounding, codes)
        is_whole = any(link.node is rounding for link in found.way_in)
        if is_whole and codes.aval.size > 1 and (path in casts or found.is_dynamic):
            yield found


def find_bit_casts(graph: Graph) -> Iterator[Chain]:
    """Casts that are written with a float's bits: a bitcast, shifts and masks, and one back.

    One whose remainder is kept splits a float in two, and loses nothing.
    """
    bitcasts = graph.named({"bitcast_convert_type"})
    for last in chains.chain_of(graph, bitcasts & graph.live):
        between = graph.upstream(last.sources, chains.beside(graph, last, lambda n: not n.floats))
        starts = chains.chain_of(graph, graph.sources_of(between) & bitcasts - between)
        if (
            len(starts) != 1
            or not is_float(last.aval)
            or trace_of(first := starts[0]) != trace_of(last)
        ):
            continue
        is_cast = is_float(first.in_avals[0]) and first.in_avals[0].shape == last.aval.shape
        results = {last.path} | graph.after([last.path], graph.named(CASTS))
        if is_cast and graph.users_of(results).isdisjoint(graph.users_of(first.sources)):
            yield chains.chain_of(
                graph, {first.path, *graph.after([first.path], between), last.path}
            )


def _clipped(graph: Graph, node: Node) -> Node:
    """The last of the clips that follow a rounding, with a zero point between them or none."""
    last, may_pass = node, chains.beside(graph, node, lambda n: n.name in CLIPS | _ADDS | CASTS)
    while len(users := graph.users[node.path]) == 1 and may_pass(min(users)):
        node = graph.nodes[min(users)]
        last = node if node.name in CLIPS else last
    return last


def _data_operand(graph: Graph, path: Path) -> int:
    """Noise and zero points may be as large as the tensor, but come from no rounding of it."""
    node = graph.nodes[path]
    if node.name in _ADDS:
        noise = graph.named({"random_bits", "sign"})
        near = lambda i: graph.upstream(node.operands[i], graph.other_than(MATMULS))
        if len(clean := [i for i in (0, 1) if near(i).isdisjoint(noise)]) == 1:
            return clean[0]
    if node.name in ("sub", "div"):
        return 0
    return graph.main_operand(path)


def _origins(graph: Graph, side: frozenset[Path]) -> frozenset[Path]:
    made_by = graph.upstream(side, graph.other_than(_EXTREMES | MATMULS))
    return frozenset(side | graph.sources_of(made_by)) - made_by


def _is_measured(graph: Graph, path: Path, origins: frozenset[Path]) -> bool:
    """Whether an origin is an extreme of this value."""
    extremes = origins & graph.named(_EXTREMES)
    views = graph.upstream(graph.sources_of(extremes), graph.named(SAME_NUMBERS | {"abs"}))
    return path in graph.sources_of(views | extremes)


def on_codes(graph: Graph, codes: Path) -> tuple[set[Path], set[Path]]:
    """The operations that make codes or integers from these, and those that make floats of them."""

    def keeps_codes(path: Path) -> bool:
        node = graph.nodes[path]
        if not node.eqn.outvars:
            return False
        return not is_float(node.aval) or (is_narrow(node.aval) and node.name not in MATMULS)

    inner = graph.after([codes], keeps_codes)
    return inner, graph.users_of({codes, *inner}) - inner
