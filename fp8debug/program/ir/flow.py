"""The one propagation of facts through a program, by what each container says of its bodies."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Generic, TypeVar

import jax

from fp8debug import compat
from fp8debug.compat import Eqn, Jaxpr
from fp8debug.program.ir import containers, source
from fp8debug.program.ir.containers import Control, InnerBody, Path
from fp8debug.program.ir.source import CodePosition
from fp8debug.program.ir.walker import walk

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class Frame:
    """One body of one container."""

    eqn: Eqn
    path: Path
    index: int
    body: InnerBody

    @property
    def control(self) -> Control:
        return containers.CONTAINERS[self.eqn.primitive.name].control


@dataclasses.dataclass(frozen=True, eq=False)
class Scope:
    """Where an equation stands."""

    eqn: Eqn
    path: Path
    frames: tuple[Frame, ...]  # outermost first

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def eqns(self) -> tuple[Eqn, ...]:
        return (*(frame.eqn for frame in self.frames), self.eqn)

    @functools.cached_property
    def is_transposed(self) -> bool:
        """Whether it runs in a backward pass, as a derivative or to be computed again."""
        return self.path[0] == containers.BACKWARD_PASS or any(map(compat.is_transposed, self.eqns))

    @property
    def is_differentiated(self) -> bool:
        return "jvp" in self.names or self.is_transposed

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """Its name stack, with the transforms such as `jvp`."""
        return tuple(name for eqn in self.eqns for name in compat.scopes_of(eqn))

    @functools.cached_property
    def code(self) -> tuple[CodePosition, ...]:
        """The user's frames, innermost first."""
        return source.frames(self.eqns)

    @functools.cached_property
    def stack(self) -> tuple[str, ...]:
        return source.stack(self.code)

    @functools.cached_property
    def source(self) -> str:
        return source.line(self.code)

    @functools.cached_property
    def linen_file(self) -> str:
        return source.linen_file(self.eqns)

    def within(self, *controls: Control) -> list[Frame]:
        return [frame for frame in self.frames if frame.control in controls]


class Flow(Generic[T]):
    """What an analysis knows of each value. Containers are opened, and loops are settled."""

    def constant(self, value: jax.Array) -> T:
        raise NotImplementedError

    def operation(self, scope: Scope, inputs: list[T]) -> list[T]:
        raise NotImplementedError

    def join(self, facts: Sequence[T]) -> T:
        """What holds for a value that may be any one of these. By default, the first."""
        return facts[0]

    def either(self, facts: Sequence[T], scope: Scope, inputs: list[T]) -> T:
        """The same for a container's result. `inputs` are the container's."""
        return self.join(facts)

    def widen(self, entered: T, produced: T) -> T:
        """What holds for a carry in every iteration. It must stop changing."""
        return self.join([entered, produced])

    def enter(self, fact: T, frame: Frame, position: int, inputs: list[T]) -> T:
        return fact

    def leave(self, fact: T, frame: Frame, position: int) -> T:
        return fact

    def decide(self, predicate: T, scope: Scope) -> None:
        """Meets what a branch or a loop tests."""

    def container(self, scope: Scope, inputs: list[T], outputs: list[T]) -> None:
        """Meets a container, after its bodies."""

    def run(
        self, jaxpr: Jaxpr, inputs: Sequence[T], at: Path = (), frames: tuple[Frame, ...] = ()
    ) -> list[T]:
        def visit(index: int, eqn: Eqn, inputs: list[T]) -> list[T]:
            scope = Scope(eqn, (*at, index), frames)
            if eqn.primitive.name not in containers.CONTAINERS:
                return self.operation(scope, inputs)
            outputs = self.through(scope, inputs)
            self.container(scope, inputs, outputs)
            return outputs

        return walk(jaxpr, inputs, visit, self.constant)

    def through(self, scope: Scope, inputs: list[T]) -> list[T]:
        """A container's results, from those of its bodies."""
        container = containers.CONTAINERS[scope.eqn.primitive.name]
        bodies = container.bodies(scope.eqn)
        frames = [Frame(scope.eqn, scope.path, i, body) for i, body in enumerate(bodies)]
        if container.control is Control.BRANCH:
            self.decide(inputs[0], scope)
        results = self._settled(frames, scope, inputs)
        alternatives = []
        for frame, outputs in zip(frames, results, strict=True):
            if frame.body.is_test:
                self.decide(outputs[0], scope)
            else:
                alternatives.append([self.leave(x, frame, i) for i, x in enumerate(outputs)])
        if container.control is Control.WHILE:  # It may not run at all.
            alternatives.append(inputs[len(inputs) - len(alternatives[0]) :])
        if len(alternatives) == 1:
            return alternatives[0]
        return [self.either(facts, scope, inputs) for facts in zip(*alternatives, strict=True)]

    def _settled(self, frames: list[Frame], scope: Scope, inputs: list[T]) -> list[list[T]]:
        """Each body's outputs, once what is known of the carry holds for every iteration."""
        given = [
            [self.enter(inputs[i], frame, n, inputs) for n, i in enumerate(frame.body.inputs)]
            for frame in frames
        ]
        while True:
            results = [
                self.run(
                    frame.body.jaxpr, facts, (*scope.path, frame.index), (*scope.frames, frame)
                )
                for frame, facts in zip(frames, given, strict=True)
            ]
            before = [list(facts) for facts in given]
            for frame, facts in zip(frames, given, strict=True):
                for position, produced in zip(frame.body.carry, results[-1], strict=False):
                    facts[position] = self.widen(facts[position], produced)
            if given == before:
                return results
