"""Runs a call with a cure's edits, and counts what they cost."""

import collections
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from fp8debug import compat
from fp8debug.compat import Arrays, Atom, Eqn, Jaxpr
from fp8debug.debug.chains import FLOAT32, Passed, Seen, in_float32
from fp8debug.debug.cures.edits import Edit, Patch, Run, Widen, in_effect
from fp8debug.debug.rounding.reruns import as_written, bits
from fp8debug.program.call import Call
from fp8debug.program.ir import retype
from fp8debug.program.ir.containers import CONTAINERS, Path
from fp8debug.program.ir.dtypes import is_float
from fp8debug.program.ir.graph import Node
from fp8debug.program.ir.primitives import EXACT, MATMULS, Nature, named
from fp8debug.program.ir.tracing import is_ref
from fp8debug.program.processes import in_step
from fp8debug.program.rewrite import Rule, Step, rewrite

_VIEWS = named(Nature.TAG, Nature.LAYOUT)


class Curing(Rule[jax.Array, Step[None]]):
    """A wide result stays wide as far as the next operation that is, or a cast up.

    Every other operation gets the dtypes that it was traced in, and so does the caller.
    """

    def __init__(self, call: Call, edits: Iterable[Edit]) -> None:
        self.call, graph = call, call.graph
        by_edit = {
            edit: own.changes_to(call) for edit, own in in_effect(edits).items() if own.positions
        }
        self.unmatched = [edit for edit, changes in by_edit.items() if not changes]
        changes = [change for own in by_edit.values() for change in own]
        self.patches = collections.defaultdict[Path, list[Patch]](list)
        for change in changes:
            self.patches[change.path] += [change.patch] if change.patch else []

        carriers = graph.where(lambda node: node.name in EXACT and not retype.is_fixed(node.eqn))
        returning = (edit for edit in by_edit if isinstance(edit, Widen) and edit.is_returned)
        returned = {change.path for edit in returning for change in by_edit[edit]}
        returned |= graph.after(returned, carriers)
        self.returns_wide = [bool(sources & returned) for sources in graph.results]

        wide = {change.path for change in changes if change.is_wide}
        carried = graph.after(wide, carriers)
        takers = wide | graph.users_of(wide | carried) & graph.where(_needs_every_digit)
        self.wide = takers | graph.upstream(graph.sources_of(takers) | returned, carried)
        self.changed = frozenset({*self.wide, *self.patches})
        self.paths = self.changed.union(*(change.reads for change in changes))
        self.seen: Seen = {}

    def run(self, call: Call) -> Arrays:
        """`call` is its own, on any values."""
        outputs, _ = rewrite(call, self)
        narrow = retype.as_traced(outputs, call.jaxpr.jaxpr.outvars)
        self.seen = {}
        return [
            _wide(x) if is_wide else y
            for x, y, is_wide in zip(outputs, narrow, self.returns_wide, strict=True)
        ]

    def constant(self, array: jax.Array) -> jax.Array:
        return array if is_ref(array) else jnp.asarray(array)

    def as_traced(self, values: Arrays, atoms: Sequence[Atom]) -> Arrays:
        return retype.as_traced(values, atoms)

    def entering(self, path: Path, eqn: Eqn, values: Arrays) -> Arrays:
        """A loop's carry must come in as it goes round."""
        body, values = CONTAINERS[eqn.primitive.name].bodies(eqn)[-1], list(values)
        for result, place in enumerate(body.inputs[i] for i in body.carry):
            values[place] = self._settled(path, result, values[place], eqn.invars[place])
        return values

    def leaving(self, path: Path, body: Jaxpr, values: Arrays) -> Arrays:
        pairs = enumerate(zip(values, body.jaxpr.outvars, strict=True))
        return [self._settled(path, result, array, atom) for result, (array, atom) in pairs]

    def derivative(self, path: Path, eqn: Eqn, values: Arrays) -> Eqn:
        is_widened = any(inner[: len(path)] == path for inner in self.wide)
        return _with_a_wide_rule(eqn, values) if is_widened else eqn

    def _settled(self, path: Path, result: int, array: jax.Array, atom: Atom) -> jax.Array:
        is_wide = is_float(atom.aval) and self.call.graph.returned[path][result] & self.wide
        return _wide(array) if is_wide else self.as_traced([array], [atom])[0]

    def apply(self, step: Step[None], inputs: Arrays) -> Arrays:
        run: Run = _widely if step.path in self.wide else as_written
        for patch in self.patches.get(step.path, ()):
            run = functools.partial(patch, run, self.seen)
        self.seen[step.path] = Passed(inputs, [])  # A patch may read its own operands.
        self.seen[step.path] = Passed(inputs, outputs := in_step(run(step.eqn, inputs)))
        return outputs

    def cost(self) -> tuple[int, int]:
        """How many more bytes one call writes, and how many FLOPs are added or made wider."""
        nodes = (self.call.graph.nodes[path] for path in self.changed)
        costs = [self._cost(node) for node in nodes if node.name not in _VIEWS and node.eqn.outvars]
        return sum(more for more, _ in costs), sum(flops for _, flops in costs)

    def _cost(self, node: Node) -> tuple[int, int]:
        repeats = math.prod(caller.params.get("length", 1) for caller in node.callers)
        growth = max(4 - node.aval.dtype.itemsize, 0) if node.path in self.wide else 0
        flops = max(getattr(aval, "size", 0) for aval in (*node.in_avals, node.aval))
        # A matmul whose operands stay narrow sums in float32 anyway.
        if node.name in MATMULS and (node.sources & self.wide or bits(node.in_avals[0]) == 32):
            flops = _product_flops(node)
        return repeats * node.aval.size * growth, repeats * flops


def _with_a_wide_rule(eqn: Eqn, inputs: Arrays) -> Eqn:
    """A custom rule is traced only when it is needed, so all that it has in 16 bits is widened."""
    same = jax.custom_jvp(lambda *inputs: as_written(eqn, inputs))

    def rule(primals: Arrays, tangents: Arrays) -> Any:
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

        def derivative(primals: Arrays, tangents: dict[int, jax.Array]) -> object:
            run = lambda own: as_written(eqn, [own.get(i, x) for i, x in enumerate(primals)])
            return jax.jvp(run, [{i: primals[i] for i in tangents}], [tangents])

        with compat.numbers_as_written():
            call = Call.of(derivative, (primals, moving))
        halves = call.graph.where(lambda node: all(d.itemsize > 1 for d in node.floats))
        return call.signature.finish(Curing(call, [Widen.of(call.graph, halves)]).run(call))

    same.defjvp(rule, symbolic_zeros=True)
    return compat.traced(same, *inputs)[0].eqns[-1]


def _needs_every_digit(node: Node) -> bool:
    """A cast up or to whole numbers, or a choice of places."""
    if node.name == "convert_element_type":
        return bits(node.in_avals[0]) < 32 <= bits(node.aval)
    return node.name in ("argmax", "argmin")


def _wide(array: jax.Array) -> jax.Array:
    return retype.cast(array, FLOAT32) if bits(array) < 32 else array


def _widely(eqn: Eqn, inputs: Arrays) -> Arrays:
    dtypes = {array.dtype for array in inputs[:2]}
    is_product = eqn.primitive.name == "dot_general" and is_float(eqn.outvars[0].aval)
    if is_product and len(dtypes) == 1 and bits(inputs[0]) < 32:
        return compat.bind(
            eqn.replace(params={**eqn.params, "preferred_element_type": FLOAT32}), inputs
        )
    return in_float32(eqn, inputs)


def _product_flops(node: Node) -> int:
    params, (left, right) = node.eqn.params, node.in_avals[:2]
    if node.name == "dot_general":
        depth = math.prod(left.shape[axis] for axis in params["dimension_numbers"][0][0])
    elif node.name == "conv_general_dilated":
        depth = right.size // right.shape[params["dimension_numbers"].rhs_spec[0]]
    else:
        depth = left.shape[-1]
    return 2 * node.aval.size * depth
