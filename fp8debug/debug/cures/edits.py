"""The kinds of change that a cure is made of. Each is plain data, and fits any trace."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug import compat
from fp8debug.compat import Arrays, Eqn
from fp8debug.debug import chains
from fp8debug.debug.chains import FLOAT32, Chain, Seen, as_numbers
from fp8debug.debug.cures.positions import Position, paths_at, position_of, positions_of
from fp8debug.debug.draws import find_draws
from fp8debug.debug.quantizers import ROUNDS, RoundTrip, find_bit_casts, find_quantizers, on_codes
from fp8debug.debug.rounding.reruns import bits, imitated
from fp8debug.debug.rounding.suspects import Lineage
from fp8debug.numerics.measures import amax, finite
from fp8debug.program.call import Call
from fp8debug.program.ir import retype
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import is_float
from fp8debug.program.ir.graph import Graph, Node
from fp8debug.program.ir.primitives import CLIPS, MATMULS, PARTS

Run = Callable[[Eqn, Arrays], Arrays]
# Runs an operation in its own way, by way of what would have run it otherwise.
Patch = Callable[[Run, Seen, Eqn, Arrays], Arrays]


class Change(NamedTuple):
    """What becomes of one operation."""

    path: Path
    is_wide: bool = False  # It computes in float32, and its result stays so for those that do too.
    patch: Patch | None = None
    reads: tuple[Path, ...] = ()  # what the patch needs to have seen


@dataclasses.dataclass(frozen=True)
class Edit:
    positions: frozenset[Position]

    def changes(self, call: Call, at: frozenset[Path]) -> Iterator[Change]:
        """`at` are the operations at its positions. Raises `NotImplementedError` if it cannot."""
        raise NotImplementedError

    def changes_to(self, call: Call) -> list[Change]:
        return list(self.changes(call, paths_at(call.graph, self.positions)))


@dataclasses.dataclass(frozen=True)
class Widen(Edit):
    """Computes in float32, and drops the casts to less."""

    is_returned: bool = False  # whether an output that it makes is returned in float32

    # Where its results were seen to be narrowed again. In a branch that was not, they stay wide.
    ends: frozenset[Position] = frozenset()

    @classmethod
    def of(cls, graph: Graph, paths: Collection[Path], is_returned: bool = False) -> Self:
        positions = positions_of(graph, paths)
        ends = positions_of(graph, graph.users_of(paths_at(graph, positions))) - positions
        return cls(positions, is_returned, ends)

    def changes(self, call: Call, at: frozenset[Path]) -> Iterator[Change]:
        graph, lineage = call.graph, Lineage(call.graph)
        is_new = lambda p: lineage.inherits(p) and position_of(graph.nodes[p]) not in self.ends
        for node in chains.chain_of(graph, at | graph.after(at, is_new)):
            is_narrow = imitated(node.eqn) or any(dtype.itemsize < 4 for dtype in node.floats)
            if (is_narrow or node.name in MATMULS) and not retype.is_fixed(node.eqn):
                yield Change(node.path, is_wide=True)


@dataclasses.dataclass(frozen=True)
class WidenIntegers(Edit):
    """Computes in `dtype`, from integer arithmetic that wraps up to a float or a cast that fits."""

    dtype: np.dtype

    def changes(self, call: Call, at: frozenset[Path]) -> Iterator[Change]:
        graph = call.graph
        is_whole = lambda n: not n.floats and (chains.is_arithmetic(n) or n.name in CLIPS)
        fitting = graph.users_of(graph.named(CLIPS)) & graph.named(chains.CASTS)
        paths = graph.downstream(at, graph.where(is_whole) - fitting)
        if not graph.users_of(paths) - paths <= graph.named(chains.CASTS):
            raise NotImplementedError("The integers are used for their bits, or as indices.")
        yield from _in_dtype(graph, paths, self.dtype) if paths else ()


def _in_dtype(graph: Graph, paths: set[Path], dtype: np.dtype) -> Iterator[Change]:
    def patch(run: Run, seen: Seen, eqn: Eqn, inputs: Arrays) -> Arrays:
        return as_numbers(eqn, inputs, dtype)

    for node in _in_reach(graph, paths, lambda n: chains.is_arithmetic(n) or n.name in CLIPS):
        yield Change(node.path, is_wide=dtype == FLOAT32, patch=patch)


def _in_reach(graph: Graph, paths: set[Path], test: Callable[[Node], bool]) -> chains.Chain:
    """The operations on some codes, if their meaning is known, and no caller gets the codes."""
    chain = chains.chain_of(graph, paths)
    returned = {path for sources in graph.results for path in sources}
    if not all(map(chains.beside(graph, chain[0], test), paths)) or any(
        node.path in returned and (bits(node.aval) <= 8 or not node.floats) for node in chain
    ):
        raise NotImplementedError(
            f"The codes of {chain[0].source} are stored, packed or passed on."
        )
    return chain


@dataclasses.dataclass(frozen=True)
class _QuantizerEdit(Edit):
    """Its positions are those of the operations that round."""

    def changes(self, call: Call, at: frozenset[Path]) -> Iterator[Change]:
        for quantizer in find_quantizers(call):
            if quantizer.rounding.path in at:
                yield from self.change(quantizer)

    def change(self, quantizer: RoundTrip) -> Iterator[Change]:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Unquantize(_QuantizerEdit):
    """Neither clips nor rounds. What took the codes takes float32."""

    def change(self, quantizer: RoundTrip) -> Iterator[Change]:
        for node, operand in quantizer.coding:
            if node.name in CLIPS | ROUNDS:
                skip = lambda run, seen, eqn, inputs, i=operand: [_float32(inputs[i])]
                yield Change(node.path, is_wide=True, patch=skip)
            else:
                yield Change(
                    node.path, True, lambda run, seen, eqn, inputs: as_numbers(eqn, inputs)
                )
        if not is_float(codes := quantizer.codes.aval) or bits(codes) <= 8:
            inner, ends = on_codes(quantizer.graph, quantizer.codes.path)
            yield from _in_dtype(quantizer.graph, {quantizer.codes.path} | inner | ends, FLOAT32)


def in_effect(edits: Iterable[Edit]) -> dict[Edit, Edit]:
    """Each edit, less the casts that another drops. Those that replace an operation come first."""
    order = lambda edit: (not isinstance(edit, Unquantize | WidenIntegers), type(edit).__name__)
    edits = sorted(set(edits), key=order)
    dropped = frozenset().union(*(edit.positions for edit in edits if isinstance(edit, Unquantize)))
    mends = lambda edit: isinstance(edit, Rescale | RoundToNearest)
    return {
        edit: dataclasses.replace(edit, positions=edit.positions - dropped) if mends(edit) else edit
        for edit in edits
    }


@dataclasses.dataclass(frozen=True)
class RoundToNearest(_QuantizerEdit):
    def change(self, quantizer: RoundTrip) -> Iterator[Change]:
        def patch(run: Run, seen: Seen, eqn: Eqn, inputs: Arrays) -> Arrays:
            return run(eqn, [lax.round(inputs[0], lax.RoundingMethod.TO_NEAREST_EVEN)])

        yield Change(quantizer.rounding.path, patch=patch)


@dataclasses.dataclass(frozen=True)
class RoundBits(Edit):
    """Makes a cast that drops a float's low bits round to nearest, by adding what it would drop."""

    def changes(self, call: Call, at: frozenset[Path]) -> Iterator[Change]:
        for chain in (chain for chain in find_bit_casts(call.graph) if chain[-1].path in at):

            def patch(
                run: Run, seen: Seen, eqn: Eqn, inputs: Arrays, chain: Chain = chain
            ) -> Arrays:
                (wide,), (first, *rest) = seen[chain[0].path].inputs, chain[:-1]
                dropped = finite(wide - run(eqn, inputs)[0].astype(wide.dtype))
                start = {first.path: compat.bind(first.eqn, [wide + dropped])[0]}
                return run(eqn, [chains.rerun(rest, seen, start, compat.bind)[chain[-2].path]])

            yield Change(chain[-1].path, patch=patch, reads=tuple(node.path for node in chain))


@dataclasses.dataclass(frozen=True)
class Rescale(_QuantizerEdit):
    """Brings the tensor's largest magnitude to the format's, and undoes that after the codes' use.

    The codes keep their dtype, and so does a matmul that takes them.
    """

    largest: float

    def change(self, quantizer: RoundTrip) -> Iterator[Change]:
        graph, (first, operand) = quantizer.graph, quantizer.coding[0]
        inner, ends = on_codes(graph, quantizer.codes.path)
        is_linear = lambda node: chains.is_arithmetic(node) and node.name in PARTS | MATMULS
        _in_reach(
            graph,
            {link.node.path for link in quantizer.coding} | inner | ends,
            lambda node: is_linear(node) or node.name in CLIPS | ROUNDS,
        )

        def factor(inputs: Arrays) -> jax.Array:
            size = amax(lax.stop_gradient(inputs[operand]))
            return jnp.where(size > 0, self.largest / size, 1)

        def scale(run: Run, seen: Seen, eqn: Eqn, inputs: Arrays) -> Arrays:
            scaled = jnp.clip(
                _float32(inputs[operand]) * factor(inputs), -self.largest, self.largest
            )
            return run(eqn, [scaled if i == operand else x for i, x in enumerate(inputs)])

        def unscale(run: Run, seen: Seen, eqn: Eqn, inputs: Arrays) -> Arrays:
            return [run(eqn, inputs)[0] / factor(seen[first.path].inputs)]

        yield Change(first.path, patch=scale)
        for path in ends:
            uses = sum(bool(s & {quantizer.codes.path, *inner}) for s in graph.nodes[path].operands)
            yield from [Change(path, is_wide=True, patch=unscale, reads=(first.path,))] * uses


@dataclasses.dataclass(frozen=True)
class Restore(_QuantizerEdit):
    """Undoes the scale and the zero point with the values and the axes that made the codes."""

    def change(self, quantizer: RoundTrip) -> Iterator[Change]:
        def patch(run: Run, seen: Seen, eqn: Eqn, inputs: Arrays) -> Arrays:
            right = quantizer.restored(seen, quantizer.coded(seen).right)
            return [jnp.broadcast_to(right, eqn.outvars[0].aval.shape)]

        if quantizer.undoing:
            reads = tuple(node.path for node in quantizer.chain)
            yield Change(quantizer.undoing[-1].node.path, True, patch, reads)


@dataclasses.dataclass(frozen=True)
class Refine(Edit):
    """Draws noise with 16 more random bits below its own, and computes with it in float32."""

    def changes(self, call: Call, at: frozenset[Path]) -> Iterator[Change]:
        draws = [draw for draw in find_draws(call.graph) if draw.chain[0].path in at]
        graph, made = call.graph, {node.path for draw in draws for node in draw.chain[1:]}
        bounds = graph.upstream(
            graph.sources_of(made),
            graph.fixed & graph.where(lambda n: n.floats and not retype.is_fixed(n.eqn)),
        )
        for path in made | bounds:
            yield Change(path, is_wide=True, patch=_with_exact_bounds)
        for first, origin in {draw.chain[0]: draw.bits for draw in draws}.items():

            def patch(
                run: Run, seen: Seen, eqn: Eqn, inputs: Arrays, origin: Node = origin
            ) -> Arrays:
                (coarse,) = run(eqn, inputs)
                again = origin.eqn.replace(params={**origin.eqn.params, "bit_width": 32})
                finer = compat.bind(again, seen[origin.path].inputs)[0] >> 16
                return [
                    _float32(coarse)
                    + _float32(finer) * (float(jnp.finfo(coarse.dtype).eps) / 2**16)
                ]

            if bits(first.aval) == 16:
                yield Change(first.path, True, patch, (origin.path,))


def _with_exact_bounds(run: Run, seen: Seen, eqn: Eqn, inputs: Arrays) -> Arrays:
    return run(eqn, with_exact_bounds(eqn, inputs))


def with_exact_bounds(eqn: Eqn, inputs: Arrays) -> Arrays:
    """`jax.random.normal` starts one step above -1, and in 16 bits that cuts its tail off."""

    def exact(array: jax.Array, dtype: np.dtype) -> jax.Array:
        is_bound = _float32(array) == float(jnp.finfo(dtype).epsneg) - 1
        return jnp.where(is_bound, np.nextafter(np.float32(-1), np.float32(0)), _float32(array))

    is_lone = lambda aval: bits(aval) == 16 and aval.size == 1
    pairs = zip(inputs, (atom.aval for atom in eqn.invars), strict=True)
    return [exact(array, aval.dtype) if is_lone(aval) else array for array, aval in pairs]


def _float32(array: jax.Array) -> jax.Array:
    return lax.convert_element_type(array, FLOAT32)
