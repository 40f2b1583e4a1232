"""Runs the start of a jaxpr in a way of the caller's, and the rest of it as it is."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from fp8debug import compat
from fp8debug.compat import Eqn, Jaxpr
from fp8debug.program.ir import walker
from fp8debug.program.ir.tracing import is_ref
from fp8debug.program.ir.walker import Path

T = TypeVar("T")
# (a jaxpr, its inputs, its path) -> (its outputs, something more)
RunHead = Callable[[Jaxpr, Sequence[Any], Path], tuple[list[Any], T]]


def run(
    jaxpr: Jaxpr, inputs: Sequence[Any], paths: Collection[Path], head: RunHead[T], at: Path = ()
) -> tuple[list[Any], T]:
    """`head` gets the equations as far as the last of `paths`, inside any jit that holds all."""
    body = jaxpr.jaxpr
    count = 1 + max((path[len(at)] for path in paths), default=-1)
    first, rest = body.eqns[:count], body.eqns[count:]
    used = {*map(id, body.outvars), *(id(atom) for eqn in rest for atom in eqn.invars)}
    passed = [var for eqn in first for var in eqn.outvars if id(var) in used]
    if any(is_ref(var.aval) for var in passed):  # No branch can return one.
        return head(jaxpr, inputs, at)
    start = compat.closed(body.replace(eqns=first, outvars=passed), jaxpr.consts)
    if [eqn.primitive.name for eqn in first] == ["jit"]:
        more: list[T] = []

        def inside(_index: int, inputs: list[Any], _lanes: Any) -> tuple[list[Any], T]:
            return run(walker.bodies(first[0])[0], inputs, paths, head, (*at, 0, 0))

        def visit(_index: int, eqn: Eqn, inputs: list[Any]) -> list[Any]:
            outputs, extra = walker.CONTAINERS["jit"].rebuild(eqn, inside, inputs, None)
            more.append(extra)
            return outputs

        values, extra = walker.walk(start, inputs, visit), more[0]
    else:
        values, extra = head(start, inputs, at)
    end = compat.closed(body.replace(invars=[*body.invars, *passed], eqns=rest), jaxpr.consts)
    return walker.evaluate(end, [*inputs, *values]), extra
