"""The operation-by-operation interpreter that the analyses share.

It opens every container, runs loops and branches in Python, and drops each value after its last
use. A primitive that holds code of its own, such as `pallas_call`, counts as one operation. So
does a branch or a loop in a `shard_map` from the moment that the shards disagree about it.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer

from fp8debug import compat
from fp8debug.compat import Eqn, Jaxpr
from fp8debug.messages import printable
from fp8debug.program.ir import shards, walker
from fp8debug.program.ir.graph import Direction, Graph, Node
from fp8debug.program.ir.precision import unrounded
from fp8debug.program.ir.tracing import Program
from fp8debug.program.ir.values import in_step, on_host
from fp8debug.program.ir.walker import Control, Path
from fp8debug.program.matmuls.gemm import Gemm
from fp8debug.program.matmuls.inventory import Inventory
from fp8debug.program.matmuls.leaves import Argnums, Parameters
from fp8debug.program.matmuls.reasons import NOT_A_GEMM

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Subject:
    """A traced call, and what is known of it before it runs."""

    program: Program
    graph: Graph
    matmuls: dict[Path, Gemm]  # those that a weight reaches, in either direction

    @classmethod
    def of(cls, program: Program, params_argnum: Argnums | None, params: Any) -> "Subject":
        gemms = Inventory.of(program.jaxpr, parameters_of(program, params_argnum, params)).gemms
        named = (g for g in gemms if g.site.weight and not g.site.is_attention)
        matmuls = {gemm.path: gemm for gemm in named if gemm.site.reason is not NOT_A_GEMM}
        return cls(program, Graph(program.jaxpr), matmuls)

    @property
    def layers(self) -> list[str]:
        """Every name that an operation's `layer` may have."""
        names = (m.layer(i) for m in self.matmuls.values() for i in m.iterations())
        return list(dict.fromkeys(names))


def parameters_of(program: Program, params_argnum: Argnums | None, params: Any) -> Parameters:
    """The default of 0 is no error for a function that takes no arguments."""
    has_none = params_argnum == 0 and not program.layout[0]
    return Parameters.of(program, None if has_none else params_argnum, params)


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


@dataclasses.dataclass(frozen=True)
class Step:
    """One run of one operation, as an `Observer` meets it."""

    number: int
    path: Path
    node: Node
    graph: Graph
    layer: str | None
    iterations: tuple[int, ...]  # of the loops around it, outermost first
    depth: int  # how many leading axes of its arrays count shards
    run: Callable[..., list[Any]]  # (arrays, dtype=None): its results, as traced or unrounded

    def fields(self) -> tuple[int, str, str | None, Direction, int | None, str]:
        """Those of an `Operation`."""
        iteration = self.iterations[-1] if self.iterations else None
        direction = self.graph.direction(self.path)
        return self.number, self.node.name, self.layer, direction, iteration, self.node.source


class Done(Exception):
    """An observer raises it to end the replay early."""


class Observer(Generic[T]):
    """Decides what flows through a replay. This one lets plain arrays flow."""

    def argument(self, index: int, array: Any) -> T:
        return self.constant(array)

    def constant(self, array: Any) -> T:
        return array

    def apply(self, step: Step, inputs: list[T]) -> list[T]:
        return step.run(inputs)

    def move(self, rearrange: Callable[..., Any], parts: list[T]) -> T:
        """Slices, stacks or shards values on their way through a container."""
        return rearrange(*parts)

    def decide(self, value: T) -> int | None:
        """The predicate of a branch or a loop, or None if it is not a single one."""
        choices = np.unique(on_host(value))
        return int(choices[0]) if len(choices) == 1 else None


def replay(subject: Subject, observer: Observer[T], inputs: Sequence[Any] | None = None) -> list[T]:
    """Runs the program under `observer`, and returns its outputs."""
    arrays = subject.program.inputs if inputs is None else inputs
    values = [_Value(observer.argument(i, canonical(array))) for i, array in enumerate(arrays)]
    with _explicit_mesh(arrays):
        outputs = _Interpreter(subject, observer).body(subject.program.jaxpr, values, _Scope())
    return [output.item for output in outputs]


def _explicit_mesh(arrays: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """A jit takes its devices from its arguments, but a lone operation may have none to ask."""
    concrete = (x for x in arrays if isinstance(x, jax.Array) and not isinstance(x, Tracer))
    meshes = (getattr(array.sharding, "mesh", None) for array in concrete)
    mesh = next((mesh for mesh in meshes if mesh and mesh.explicit_axes), None)
    is_needed = mesh and jax.sharding.get_abstract_mesh().empty
    return jax.set_mesh(mesh) if is_needed else contextlib.nullcontext()


def canonical(value: Any) -> Any:
    """Literals as arrays, and NumPy's float64 as JAX takes it."""
    if isinstance(value, jax.Array | jax.Ref) or not hasattr(jax.typeof(value), "dtype"):
        return value
    return np.asarray(value, jax.typeof(value).dtype)


class _Value(NamedTuple):
    item: Any
    site: tuple[int, str] = (-1, "")  # the latest site upstream: its operation's number, its name


@dataclasses.dataclass(frozen=True)
class _Scope:
    path: Path = ()
    loops: tuple[tuple[Path, int], ...] = ()  # each with its iteration
    maps: tuple[Eqn, ...] = ()
    mesh: Any = None  # the current one outside all the `maps`

    def into(self, step: int) -> "_Scope":
        return _Scope((*self.path, step), self.loops, self.maps, self.mesh)

    def at(self, iteration: int) -> "_Scope":
        return dataclasses.replace(self, loops=(*self.loops, (self.path, iteration)))

    def outside(self) -> contextlib.AbstractContextManager[None]:
        return jax.sharding.use_abstract_mesh(self.mesh) if self.maps else contextlib.nullcontext()


class _Interpreter:
    def __init__(self, subject: Subject, observer: Observer[Any]) -> None:
        self.subject, self.observer = subject, observer
        self.count = 0
        self.controls = {
            Control.BRANCH: self.cond,
            Control.SCAN: self.scan,
            Control.WHILE: self.loop,
            Control.SHARDS: self.shard,
        }
        self.lifted: dict[Any, Callable[..., Any]] = {}

    def body(self, jaxpr: Jaxpr, inputs: Sequence[_Value], scope: _Scope) -> list[_Value]:
        def visit(index: int, eqn: Eqn, inputs: list[_Value]) -> list[_Value]:
            with scope.outside():
                return self.equation(eqn, inputs, scope.into(index))

        def constant(value: Any) -> _Value:
            with scope.outside():
                whole = _Value(self.observer.constant(canonical(value)))
                if not scope.maps:
                    return whole
                copies = lambda array: shards.lift(lambda: jnp.asarray(array), scope.maps)()
                return self.move(copies, [whole])

        return walker.walk(jaxpr, inputs, visit, constant)

    def equation(self, eqn: Eqn, inputs: list[_Value], scope: _Scope) -> list[_Value]:
        if not (container := walker.CONTAINERS.get(eqn.primitive.name)):
            return self.operation(self.subject.graph.nodes[scope.path], inputs, scope)
        if run := self.controls.get(container.control):
            return run(eqn, inputs, scope)
        return self.body(walker.bodies(eqn)[0], inputs, scope.into(0))

    def operation(self, node: Node, inputs: list[_Value], scope: _Scope) -> list[_Value]:
        number, self.count = self.count, self.count + 1
        site = max((value.site for value in inputs), default=(-1, ""))
        if matmul := self.subject.matmuls.get(scope.path):
            at = dict(scope.loops)
            site = number, matmul.layer([at.get(loop.path, 0) for loop in matmul.loops])

        def run(arrays: Sequence[Any], dtype: Any = None) -> list[Any]:
            if node.name in shards.RETYPES and scope.maps:
                return list(arrays)
            apply = functools.partial(_apply, node.eqn, dtype)
            if scope.maps:
                apply = self.lifted.setdefault((scope.path, dtype), shards.lift(apply, scope.maps))
            return in_step(apply(*arrays))

        iterations = tuple(iteration for _, iteration in scope.loops)
        where = scope.path, node, self.subject.graph, site[1] or None, iterations, len(scope.maps)
        outputs = self.observer.apply(Step(number, *where, run), [value.item for value in inputs])
        return [_Value(output, site) for output in outputs]

    def unopened(self, inputs: list[_Value], scope: _Scope) -> list[_Value]:
        return self.operation(self.subject.graph.containers[scope.path], inputs, scope)

    def move(self, rearrange: Callable[..., Any], parts: Sequence[_Value]) -> _Value:
        waiting = lambda *arrays: in_step([rearrange(*arrays)])[0]
        moved = self.observer.move(waiting, [part.item for part in parts])
        return _Value(moved, max(part.site for part in parts))

    def cond(self, eqn: Eqn, inputs: list[_Value], scope: _Scope) -> list[_Value]:
        if (choice := self.observer.decide(inputs[0].item)) is None:
            return self.unopened(inputs, scope)
        return self.body(walker.bodies(eqn)[choice], inputs[1:], scope.into(choice))

    def loop(self, eqn: Eqn, inputs: list[_Value], scope: _Scope) -> list[_Value]:
        tested, consts, carry = compat.while_split(eqn, inputs)
        test, body = walker.bodies(eqn)
        iteration = 0
        while True:
            inside = scope.at(iteration)
            go_on = self.observer.decide(self.body(test, tested + carry, inside.into(0))[0].item)
            if not go_on:
                return self.unopened(tested + consts + carry, scope) if go_on is None else carry
            carry = self.body(body, consts + carry, inside.into(1))
            iteration += 1

    def scan(self, eqn: Eqn, inputs: list[_Value], scope: _Scope) -> list[_Value]:
        if not (length := eqn.params["length"]):
            return self.unopened(inputs, scope)
        consts, carry, stacked = compat.scan_split(eqn, inputs)
        body, axis, rows = walker.bodies(eqn)[0], len(scope.maps), {}
        for i in reversed(range(length)) if eqn.params["reverse"] else range(length):
            row = [self.move(lambda array, i=i: _row(array, i, axis), [x]) for x in stacked]
            outputs = self.body(body, consts + carry + row, scope.at(i).into(0))
            carry, rows[i] = outputs[: len(carry)], outputs[len(carry) :]
        columns = zip(*(rows[i] for i in range(length)), strict=True)
        return carry + [self.move(functools.partial(_stack, axis), column) for column in columns]

    def shard(self, eqn: Eqn, inputs: list[_Value], scope: _Scope) -> list[_Value]:
        mesh = scope.mesh if scope.maps else jax.sharding.get_abstract_mesh()
        inside = dataclasses.replace(scope, maps=(*scope.maps, eqn), mesh=mesh)

        def cross(how: Callable[[Eqn, int], Any], values: list[_Value]) -> list[_Value]:
            rearrange = lambda i: shards.lift(how(eqn, i), scope.maps)
            return [self.move(rearrange(i), [value]) for i, value in enumerate(values)]

        outputs = self.body(walker.bodies(eqn)[0], cross(shards.split, inputs), inside.into(0))
        return cross(shards.assemble, outputs)


def _apply(eqn: Eqn, dtype: Any, *arrays: Any) -> list[Any]:
    return compat.bind(eqn, arrays) if dtype is None else unrounded(eqn, arrays, dtype)


@functools.partial(jax.jit, static_argnums=2)
def _row(array: Any, index: int, axis: int) -> jax.Array:
    return lax.dynamic_index_in_dim(array, index, axis, keepdims=False)


def _stack(axis: int, *rows: Any) -> jax.Array:
    """In groups, because XLA is slow to compile an operation with thousands of operands."""
    parts = [jnp.expand_dims(row, axis) for row in rows]
    while len(parts) > 1:
        parts = [lax.concatenate(parts[i : i + 16], axis) for i in range(0, len(parts), 16)]
    return parts[0]
