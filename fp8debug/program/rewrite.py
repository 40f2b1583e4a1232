"""Evaluates a jaxpr again, with something else in place of some equations.

A container that holds such an equation is rebuilt, and every other equation is bound unchanged.
Each has a *lane*: a pytree that the containers carry in to it and back out. Outside, its arrays
have one leading axis for each scan and `shard_map` around it; the equation sees one iteration's.
"""

import dataclasses
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import jax
from jax import lax

from fp8debug import compat
from fp8debug.compat import Eqn, Jaxpr
from fp8debug.program.ir import walker
from fp8debug.program.ir.expressions import Expressions, Known
from fp8debug.program.ir.walker import Path

L = TypeVar("L")


@dataclasses.dataclass(frozen=True)
class Rewrite(Generic[L]):
    # (path, inputs, lane, the values so far) -> (outputs, a lane of the same types)
    replace: Callable[[Path, list[Any], L, Known], tuple[list[Any], L]]
    expressions: Expressions | None = None  # without them, no value is kept to be looked up

    def run(
        self,
        jaxpr: Jaxpr,
        inputs: Sequence[Any],
        lanes: Mapping[Path, L],
        at: Path = (),
        outer: Known | None = None,
    ) -> tuple[list[Any], dict[Path, L]]:
        lanes = dict(lanes)
        holders = {path[len(at)] for path in lanes if path[: len(at)] == at}
        known = ChainMap({}, outer or {})  # What a body traces does not outlive it.
        if self.expressions:
            known.update(zip(self.expressions.arguments[at], inputs, strict=True))

        def visit(index: int, eqn: Eqn, inputs: list[Any]) -> list[Any]:
            here = (*at, index)
            if self.expressions:
                known.update(zip(self.expressions.equations[here].inputs, inputs, strict=True))
            if index not in holders:
                outputs = compat.bind(eqn, inputs)
            elif here in lanes:
                outputs, lanes[here] = self.replace(here, inputs, lanes[here], known)
            else:
                outputs = rebuilt(here, eqn, inputs)
            if self.expressions:
                known.update(zip(self.expressions.equations[here].outputs, outputs, strict=True))
            return outputs

        def rebuilt(here: Path, eqn: Eqn, inputs: list[Any]) -> list[Any]:
            def body(index: int, inputs: list[Any], lanes: Any) -> tuple[list[Any], Any]:
                return self.run(walker.bodies(eqn)[index], inputs, lanes, (*here, index), known)

            inside = {path: lane for path, lane in lanes.items() if path[: len(here)] == here}
            outputs, inside = walker.CONTAINERS[eqn.primitive.name].rebuild(
                eqn, body, inputs, inside
            )
            lanes.update(inside)
            return outputs

        return walker.walk(jaxpr, inputs, visit), lanes


def varying(tree: L) -> L:
    """Types the arrays as varying over every enclosing `shard_map` axis, as lanes are."""

    def cast(x: jax.Array) -> jax.Array:
        missing = tuple(
            a for a in compat.manual_axes() if a not in compat.varying_axes(jax.typeof(x))
        )
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree)
