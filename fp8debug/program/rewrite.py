"""Runs a call with changes: `rewrite(call, rule)`. `stepping.py` applies rules on the host.

A container that holds something which the rule changes is built again around its new body, so the
result can be jitted, sharded and differentiated as the function itself can.
"""

import dataclasses
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Generic, TypeVar, cast

import jax
import numpy as np

from fp8debug import compat
from fp8debug.compat import Arrays, Atom, Eqn, Jaxpr
from fp8debug.program.call import Call
from fp8debug.program.ir import containers
from fp8debug.program.ir.containers import CONTAINERS, Control, Lanes, Path, Ran
from fp8debug.program.ir.expressions import Expressions, Known
from fp8debug.program.ir.precision import unrounded
from fp8debug.program.ir.tracing import is_ref
from fp8debug.program.ir.walker import walk
from fp8debug.program.processes import on_host

V = TypeVar("V")  # what flows between the operations
L = TypeVar("L")


@dataclasses.dataclass
class Step(Generic[L]):
    """One run of one equation, as a rule meets it."""

    eqn: Eqn
    path: Path
    # A pytree that the containers carry to the equation, and back once the rule has replaced it.
    # Outside, its arrays have a leading axis for each scan and `shard_map` around the equation.
    lane: L
    known: Known  # the program's values so far, if the rule has `expressions`

    def run(self, inputs: Sequence[jax.Array], wide: np.dtype | None = None) -> Arrays:
        """The equation's results: as it was traced, or in `wide` with no rounding of its own."""
        return compat.bind(self.eqn, inputs) if wide is None else unrounded(self.eqn, inputs, wide)


S = TypeVar("S", bound=Step, contravariant=True)


class Rule(Generic[V, S]):
    """What operations do, and what flows between them. Each default is for plain arrays.

    Attributes:
        paths: The equations that `rewrite` gives to `apply`, containers included. With None, all
            that are not containers.
        expressions: If given, `Step.known` holds their values.
        keeps_derivatives: Without this, a custom derivative's rule is dropped, and its body stays.
    """

    paths: Collection[Path] | None = None
    expressions: Expressions | None = None
    keeps_derivatives = True

    def apply(self, step: S, inputs: list[V]) -> list[V]:
        return cast(list[V], step.run(cast(Arrays, inputs)))

    def constant(self, array: jax.Array) -> V:
        return cast(V, array)

    def argument(self, index: int, array: jax.Array) -> V:
        return self.constant(array)

    def as_traced(self, values: list[V], atoms: Sequence[Atom]) -> list[V]:
        """Meets values where types are fixed: at the edge of a loop, a branch or a `shard_map`."""
        return values

    def entering(self, path: Path, eqn: Eqn, values: list[V]) -> list[V]:
        """In `rewrite`: meets the inputs of a container that is more than a call."""
        return self.as_traced(values, eqn.invars)

    def leaving(self, path: Path, body: Jaxpr, values: list[V]) -> list[V]:
        """The same for the outputs of one of its bodies."""
        return self.as_traced(values, body.jaxpr.outvars)

    def derivative(self, path: Path, eqn: Eqn, values: list[V]) -> Eqn:
        """In `rewrite`: the equation whose rule stands for that of a changed custom function."""
        return eqn

    def move(self, rearrange: Callable[..., jax.Array], parts: list[V]) -> V:
        """On the host: slices, stacks or shards values on their way through a container."""
        return cast(V, rearrange(*parts))

    def decide(self, predicate: V) -> int | None:
        """On the host: which way a branch or a loop goes, or None if that is not a single one."""
        choices = np.unique(np.asarray(on_host(predicate)))
        return int(choices[0]) if len(choices) == 1 else None


@dataclasses.dataclass
class Replacing(Rule[jax.Array, Step[L]]):
    """The rule that puts a function in place of some equations."""

    replace: Callable[[Step[L], Arrays], Arrays]
    paths: Collection[Path] | None = None
    expressions: Expressions | None = None

    def apply(self, step: Step[L], inputs: Arrays) -> Arrays:
        return self.replace(step, inputs)


def rewrite(
    call: Call, rule: Rule[jax.Array, Step[L]], lanes: Mapping[Path, L] | None = None
) -> tuple[Arrays, dict[Path, L]]:
    """The call's outputs under the rule, and the lanes as the rule left them."""
    opened = {path[:depth] for path in rule.paths or () for depth in range(len(path))}
    paths, expressions = None if rule.paths is None else set(rule.paths), rule.expressions

    def body(jaxpr: Jaxpr, at: Path, outer: Known, inputs: Arrays, lanes: Lanes) -> Ran:
        lanes, known = dict(lanes), ChainMap({}, outer)  # What a body traces does not outlive it.
        if expressions:
            known.update(zip(expressions.arguments[at], inputs, strict=True))

        def visit(index: int, eqn: Eqn, inputs: Arrays) -> Arrays:
            path = (*at, index)
            if expressions:
                known.update(zip(expressions.equations[path].inputs, inputs, strict=True))
            is_container = eqn.primitive.name in CONTAINERS
            if path in opened or (paths is None and is_container):
                outputs = rebuilt(eqn, path, inputs)
            elif paths is None or path in paths:
                step = Step(eqn, path, cast(L, lanes.get(path)), known)
                outputs = rule.apply(step, inputs)
                lanes.update({path: step.lane} if path in lanes else {})
            else:
                outputs = compat.bind(eqn, rule.as_traced(inputs, eqn.invars))
            if expressions:
                known.update(zip(expressions.equations[path].outputs, outputs, strict=True))
            return outputs

        def rebuilt(eqn: Eqn, path: Path, inputs: Arrays) -> Arrays:
            container, bodies = CONTAINERS[eqn.primitive.name], containers.bodies(eqn)
            is_call = container.control is Control.CALL

            def run(index: int, inputs: Arrays, lanes: Lanes) -> Ran:
                outputs, lanes = body(bodies[index], (*path, index), known, inputs, lanes)
                return outputs if is_call else rule.leaving(path, bodies[index], outputs), lanes

            inside = {key: lane for key, lane in lanes.items() if key[: len(path)] == path}
            if container.control is Control.CUSTOM and not rule.keeps_derivatives:
                outputs, inside = run(0, inputs, inside)
            else:
                inputs = inputs if is_call else rule.entering(path, eqn, inputs)
                if container.control is Control.CUSTOM:
                    eqn = rule.derivative(path, eqn, inputs)
                outputs, inside = container.rebuild(eqn, run, inputs, inside)
            lanes.update(inside)
            return outputs

        return walk(jaxpr, inputs, visit, rule.constant), lanes

    inputs = [rule.argument(i, array) for i, array in enumerate(call.inputs)]
    return body(call.jaxpr, call.at, {}, inputs, dict(lanes or {}))


def rewrite_start(
    call: Call,
    paths: Collection[Path],
    run: Callable[[Call], Arrays],
    release: Callable[[Arrays], Arrays],
    donated: Sequence[bool] = (),
) -> Arrays:
    """The outputs, with `run` for the equations as far as the last of `paths`.

    If one jit holds all of those, it is the start of that jit's body that `run` gets. The donated
    inputs that both parts read pass through `release` on their way to the rest.
    """
    body, consts = call.jaxpr.jaxpr, call.jaxpr.consts
    count = 1 + max((path[len(call.at)] for path in paths), default=-1)
    first, rest = body.eqns[:count], body.eqns[count:]
    used = {*map(id, body.outvars), *(id(atom) for eqn in rest for atom in eqn.invars)}
    passed = [var for eqn in first for var in eqn.outvars if id(var) in used]
    if any(is_ref(var.aval) for var in passed):  # No branch can return one.
        return run(call)
    start = compat.closed(body.replace(eqns=first, outvars=passed), consts)
    end = compat.closed(body.replace(invars=[*body.invars, *passed], eqns=rest), consts)

    def into_jit(_: int, eqn: Eqn, inputs: Arrays) -> Arrays:
        def inside(index: int, inputs: Arrays, lanes: Lanes) -> Ran:
            inner = Call(containers.bodies(eqn)[index], inputs, at=(*call.at, 0, index))
            return rewrite_start(inner, paths, run, release, eqn.params["donated_invars"]), lanes

        return CONTAINERS["jit"].rebuild(eqn, inside, inputs, {})[0]

    if containers.is_one_jit(first):
        values = walk(start, call.inputs, into_jit)
    else:
        values = run(Call(start, call.inputs, at=call.at))
    read = {id(atom) for eqn in first for atom in eqn.invars if not is_ref(atom.aval)} & used
    places = [i for i, gone in enumerate(donated) if gone and id(body.invars[i]) in read]
    released = dict(zip(places, release([call.inputs[i] for i in places]), strict=True))
    inputs = [released.get(i, x) for i, x in enumerate(call.inputs)]
    # Not `Call.run`, which would switch `jax_debug_nans` off for the user's own operations.
    return walk(end, [*inputs, *values], lambda _, eqn, inputs: compat.bind(eqn, inputs))
