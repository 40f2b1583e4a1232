"""The one walk over a jaxpr. Anything may flow through it: arrays, tracers or facts about them."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import jax

from fp8debug import compat
from fp8debug.compat import Atom, Eqn, Jaxpr

T = TypeVar("T")


class Environment(Generic[T]):
    """The values of a jaxpr's variables. Each is dropped after its last use."""

    def __init__(
        self, jaxpr: Jaxpr, inputs: Sequence[T], constant: Callable[[jax.Array], T]
    ) -> None:
        body, self._constant = jaxpr.jaxpr, constant
        self._values = dict(zip(body.constvars, map(constant, jaxpr.consts), strict=True))
        self._values.update(zip(body.invars, inputs, strict=True))
        uses = ((var, i) for i, eqn in enumerate(body.eqns) for var in _variables(eqn.invars))
        self._last_use = dict(uses) | dict.fromkeys(_variables(body.outvars), len(body.eqns))

    def read(self, atoms: Sequence[Atom]) -> list[T]:
        return [
            self._constant(atom.val) if isinstance(atom, compat.Literal) else self._values[atom]
            for atom in atoms
        ]

    def write(self, index: int, eqn: Eqn, outputs: Sequence[T]) -> None:
        self._values.update(zip(eqn.outvars, outputs, strict=True))
        for var in _variables([*eqn.invars, *eqn.outvars]):
            if self._last_use.get(var, index) == index:
                self._values.pop(var, None)


def _variables(atoms: Sequence[Atom]) -> list[Atom]:
    return [atom for atom in atoms if not isinstance(atom, compat.Literal)]


def walk(
    jaxpr: Jaxpr,
    inputs: Sequence[T],
    visit: Callable[[int, Eqn, list[T]], Sequence[T]],
    constant: Callable[[jax.Array], T] = lambda value: value,
) -> list[T]:
    """Calls `visit(index, eqn, inputs)` on each equation, and returns the jaxpr's outputs."""
    values = Environment(jaxpr, inputs, constant)
    for index, eqn in enumerate(jaxpr.eqns):
        with compat.context_of(eqn):
            values.write(index, eqn, visit(index, eqn, values.read(eqn.invars)))
    return values.read(jaxpr.jaxpr.outvars)
