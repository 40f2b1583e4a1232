"""Applies a rule on the host, one operation at a time.

It opens every container, runs loops and branches in Python, and drops each value after its last
use. A primitive that holds code of its own, such as `pallas_call`, counts as one operation. So
does a branch or a loop in a `shard_map` from the moment that the shards disagree about it.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug import compat
from fp8debug.compat import Arrays, Eqn, Jaxpr
from fp8debug.messages import printable
from fp8debug.program import shard_maps
from fp8debug.program.call import Call
from fp8debug.program.ir import containers
from fp8debug.program.ir.containers import Control, Path
from fp8debug.program.ir.dtypes import canonical
from fp8debug.program.ir.graph import Direction, Node
from fp8debug.program.ir.walker import Environment
from fp8debug.program.processes import in_step
from fp8debug.program.rewrite import Rule, Step

V = TypeVar("V")
_Lifted = dict[Hashable, Callable[..., Any]]


@dataclasses.dataclass(frozen=True)
class Operation:
    """Where an operation stands in a run. The analyses' results extend it."""

    number: int  # from 0, in the order of running; a loop's operations are numbered each time
    primitive: str
    layer: str | None  # its site, or else the latest site upstream of it
    direction: Direction
    iteration: int | None  # along the innermost loop's axis
    source: str

    @property
    def place(self) -> str:
        layer = f" in layer {self.layer}" if self.layer else ""
        iteration = "" if self.iteration is None else f", iteration {self.iteration}"
        source = f", at {self.source}" if self.source else ""
        detail = f"{self.direction}{iteration}, operation {self.number}"
        return printable(f"{self.primitive}{layer} ({detail}){source}")


@dataclasses.dataclass
class HostStep(Step[None]):
    """A step on the host. Inside `shard_map`s, arrays have a leading axis of shards for each."""

    number: int
    node: Node
    direction: Direction
    layer: str | None
    iterations: tuple[int, ...]  # of the loops around it, outermost first
    maps: tuple[Eqn, ...]
    lifted: _Lifted  # shared by a replay's steps, so that a loop's operations compile once

    def run(self, inputs: Sequence[jax.Array], wide: np.dtype | None = None) -> Arrays:
        if not self.maps:
            return in_step(Step.run(self, inputs, wide))
        if self.node.name in shard_maps.RETYPES:
            return list(inputs)
        on_a_shard = lambda *parts: Step.run(self, parts, wide)
        run = self.lifted.setdefault((self.path, wide), shard_maps.lift(on_a_shard, self.maps))
        return in_step(run(*inputs))

    def fields(self) -> tuple[int, str, str | None, Direction, int | None, str]:
        """Those of an `Operation`."""
        iteration = self.iterations[-1] if self.iterations else None
        return self.number, self.node.name, self.layer, self.direction, iteration, self.node.source


class _Value(NamedTuple, Generic[V]):
    item: V
    site: tuple[int, str] = (-1, "")  # the latest site upstream: its operation's number, its name


@dataclasses.dataclass(frozen=True)
class _Position:
    """Where a replay stands."""

    mesh: jax.sharding.Mesh | None  # of the arguments, where an operation needs it to be set
    eqn: Eqn | None = None
    path: Path = ()
    loops: tuple[tuple[Path, int], ...] = ()  # each with its iteration
    maps: tuple[Eqn, ...] = ()
    outer_mesh: jax.sharding.AbstractMesh | None = None  # the current one outside all the `maps`

    def into(self, index: int, eqn: Eqn | None = None) -> Self:
        return dataclasses.replace(self, eqn=eqn or self.eqn, path=(*self.path, index))

    def at(self, iteration: int) -> Self:
        return dataclasses.replace(self, loops=(*self.loops, (self.path, iteration)))

    def context(self) -> contextlib.ExitStack:
        """No step is yielded inside it: it would then hold for whoever iterates."""
        stack = contextlib.ExitStack()
        if self.mesh:
            stack.enter_context(jax.set_mesh(self.mesh))
        if self.eqn:
            stack.enter_context(compat.context_of(self.eqn))
        if self.outer_mesh is not None:
            stack.enter_context(jax.sharding.use_abstract_mesh(self.outer_mesh))
        return stack


_Values = list[_Value[V]]
_Steps = Generator[tuple[HostStep, list[V]], None, _Values[V]]


class Replay(Generic[V]):
    """Iterate over it for each step with its results. `outputs` are there once it has ended."""

    def __init__(self, call: Call, rule: Rule[V, HostStep]) -> None:
        self.call, self.rule = call, rule
        self.outputs: list[V] = []
        self._numbers, self._lifted = itertools.count(), _Lifted()

    def again(self, rule: Rule[V, HostStep]) -> "Replay[V]":
        """Another replay of the call, which does not compile its `shard_map`s' operations anew."""
        other = Replay(self.call, rule)
        other._lifted = self._lifted
        return other

    def __iter__(self) -> Iterator[tuple[HostStep, list[V]]]:
        inputs, start = (
            map(canonical, self.call.inputs),
            _Position(self.call.missing_mesh()),
        )
        arguments = [_Value(self.rule.argument(i, array)) for i, array in enumerate(inputs)]
        outputs = yield from self._body(self.call.jaxpr, arguments, start)
        self.outputs = [output.item for output in outputs]

    def run(self) -> list[V]:
        """Takes all the steps, and returns the outputs."""
        collections.deque(self, maxlen=0)
        return self.outputs

    def _body(self, jaxpr: Jaxpr, inputs: _Values[V], where: _Position) -> _Steps[V]:
        def constant(array: jax.Array) -> _Value[V]:
            whole = _Value(self.rule.constant(canonical(array)))
            if not where.maps:
                return whole
            copies = jax.jit(lambda array: shard_maps.lift(lambda: array, where.maps)())
            copies = self._lifted.setdefault(tuple(map(id, where.maps)), copies)
            return self._move(copies, [whole], where)

        values = Environment(jaxpr, inputs, constant)
        for index, eqn in enumerate(jaxpr.eqns):
            here = where.into(index, eqn)
            values.write(
                index, eqn, (yield from self._equation(eqn, values.read(eqn.invars), here))
            )
        return values.read(jaxpr.jaxpr.outvars)

    def _equation(self, eqn: Eqn, inputs: _Values[V], where: _Position) -> _Steps[V]:
        match containers.control_of(eqn):
            case None:
                return self._operation(inputs, where)
            case Control.BRANCH:
                return self._branch(eqn, inputs, where)
            case Control.WHILE:
                return self._while(eqn, inputs, where)
            case Control.SCAN:
                return self._scan(eqn, inputs, where)
            case Control.SHARDS:
                return self._shard_map(eqn, inputs, where)
            case Control.CALL | Control.CUSTOM:
                return self._body(containers.bodies(eqn)[0], inputs, where.into(0))

    def _operation(self, inputs: _Values[V], where: _Position) -> _Steps[V]:
        """One that is no container, or a container that cannot be opened."""
        graph, path, number = self.call.graph, where.path, next(self._numbers)
        node = graph.nodes.get(path) or graph.containers[path]
        site, at = max((value.site for value in inputs), default=(-1, "")), dict(where.loops)
        if gemm := self.call.matmuls.of_weights.get(path):
            site = number, gemm.layer([at.get(loop.path, 0) for loop in gemm.loops])
        place = node, graph.direction(path), site[1] or None, tuple(at.values()), where.maps
        step = HostStep(node.eqn, path, None, {}, number, *place, self._lifted)
        with where.context():
            outputs = self.rule.apply(step, [value.item for value in inputs])
        yield step, outputs
        return [_Value(output, site) for output in outputs]

    def _move(
        self, rearrange: Callable[..., jax.Array], parts: Sequence[_Value[V]], where: _Position
    ) -> _Value[V]:
        waiting = lambda *arrays: in_step([rearrange(*arrays)])[0]
        with where.context():
            moved = self.rule.move(waiting, [part.item for part in parts])
        return _Value(moved, max(part.site for part in parts))

    def _branch(self, eqn: Eqn, inputs: _Values[V], where: _Position) -> _Steps[V]:
        if (choice := self.rule.decide(inputs[0].item)) is None:
            return self._operation(inputs, where)
        return self._body(containers.bodies(eqn)[choice], inputs[1:], where.into(choice))

    def _while(self, eqn: Eqn, inputs: _Values[V], where: _Position) -> _Steps[V]:
        tested, consts, carry = compat.while_split(eqn, inputs)
        test, body = containers.bodies(eqn)
        for inside in map(where.at, itertools.count()):
            (predicate,) = yield from self._body(test, tested + carry, inside.into(0))
            if (goes_on := self.rule.decide(predicate.item)) is None:
                return (yield from self._operation(tested + consts + carry, where))
            if not goes_on:
                break
            carry = yield from self._body(body, consts + carry, inside.into(1))
        return carry

    def _scan(self, eqn: Eqn, inputs: _Values[V], where: _Position) -> _Steps[V]:
        if not (length := eqn.params["length"]):
            return (yield from self._operation(inputs, where))
        consts, carry, stacked = compat.scan_split(eqn, inputs)
        body, axis, rows = containers.bodies(eqn)[0], len(where.maps), {}
        for i in reversed(range(length)) if eqn.params["reverse"] else range(length):
            row = [self._move(lambda x, i=i: _row(x, i, axis), [x], where) for x in stacked]
            outputs = yield from self._body(body, consts + carry + row, where.at(i).into(0))
            carry, rows[i] = outputs[: len(carry)], outputs[len(carry) :]
        columns = zip(*(rows[i] for i in range(length)), strict=True)
        stack = functools.partial(_stack, axis)
        return carry + [self._move(stack, column, where) for column in columns]

    def _shard_map(self, eqn: Eqn, inputs: _Values[V], where: _Position) -> _Steps[V]:
        def cross(
            how: Callable[[Eqn, int], Callable[..., jax.Array]], values: _Values[V]
        ) -> _Values[V]:
            lifted = lambda i: shard_maps.lift(how(eqn, i), where.maps)
            rearrange = lambda i: self._lifted.setdefault((where.path, how, i), lifted(i))
            return [self._move(rearrange(i), [value], where) for i, value in enumerate(values)]

        with where.context():
            mesh = jax.sharding.get_abstract_mesh()
        inside = dataclasses.replace(where, maps=(*where.maps, eqn), outer_mesh=mesh).into(0)
        parts = cross(shard_maps.split, inputs)
        outputs = yield from self._body(containers.bodies(eqn)[0], parts, inside)
        return cross(shard_maps.assemble, outputs)


@functools.partial(jax.jit, static_argnums=2)
def _row(array: jax.Array, index: int, axis: int) -> jax.Array:
    return lax.dynamic_index_in_dim(array, index, axis, keepdims=False)


def _stack(axis: int, *rows: jax.Array) -> jax.Array:
    """In groups, because XLA is slow to compile an operation with thousands of operands."""
    parts = [jnp.expand_dims(row, axis) for row in rows]
    while len(parts) > 1:
        parts = [lax.concatenate(parts[i : i + 16], axis) for i in range(0, len(parts), 16)]
    return parts[0]
