"""A jaxpr as a graph that can be read backwards, seeing through calls and custom derivatives."""

import dataclasses
from collections.abc import MutableMapping, Sequence
from typing import Any

import jax

from fp8debug import compat
from fp8debug.compat import Eqn, Jaxpr
from fp8debug.ir import walker
from fp8debug.ir.walker import Path

CUSTOM = ("custom_jvp_call", "custom_vjp_call")
_TRANSPARENT = ("jit", "closed_call", *CUSTOM)
# The values of a running program, by the path of their jaxpr and their variable.
Values = MutableMapping[tuple[Path, Any], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    aval: Any
    key: tuple[Path, Any] | None = None
    eqn: Eqn | None = None  # None for an input, a constant, or what comes out of a loop
    inputs: tuple["Node", ...] = ()
    position: int = 0  # among the equation's outputs
    constant: Any = None

    @property
    def primitive(self) -> str:
        return self.eqn.primitive.name if self.eqn else ""

    def value(self, known: Values) -> Any:
        """Looks the value up. If the program computed it inside a call, computes it again."""
        if self.key is None or (self.key not in known and self.eqn is None):
            return self.constant
        if self.key not in known:
            assert self.eqn is not None
            with compat.context_of(self.eqn):
                outputs = compat.bind(self.eqn, [node.value(known) for node in self.inputs])
            known[self.key] = outputs[self.position]
        return known[self.key]


@dataclasses.dataclass(frozen=True)
class Step:
    eqn: Eqn
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]


def graph(jaxpr: Jaxpr) -> dict[Path, Step]:
    """Every equation at any depth, in order, with the nodes that it takes and gives."""
    steps: dict[Path, Step] = {}

    def body(jaxpr: Jaxpr, at: Path, inputs: Sequence[Node] | None = None) -> list[Node]:
        inner = jaxpr.jaxpr
        consts = zip(inner.constvars, jaxpr.consts, strict=True)
        held = {id(value): Node(var.aval, (at, var), constant=value) for var, value in consts}
        constant = lambda value: held.get(id(value)) or Node(jax.typeof(value), constant=value)

        def visit(index: int, eqn: Eqn, inputs: list[Node]) -> list[Node]:
            here, bodies = (*at, index), walker.bodies(eqn)
            if eqn.primitive.name in _TRANSPARENT:
                outputs = body(bodies[0], (*here, 0), inputs)
            else:
                for i, nested in enumerate(bodies):
                    body(nested, (*here, i))
                outputs = [
                    Node(var.aval, (at, var), eqn, tuple(inputs), i)
                    for i, var in enumerate(eqn.outvars)
                ]
            steps[here] = Step(eqn, tuple(inputs), tuple(outputs))
            return outputs

        if inputs is None:
            inputs = [Node(var.aval, (at, var)) for var in inner.invars]
        return walker.walk(jaxpr, inputs, visit, constant)

    body(jaxpr, ())
    return steps
