"""A program's operations as one flat graph: what feeds what, through every container."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Literal, NamedTuple, Self

import jax
import numpy as np
from jax.core import ShapedArray

from fp8debug import compat
from fp8debug.compat import Eqn, Jaxpr
from fp8debug.program.ir.containers import Control, Path
from fp8debug.program.ir.dtypes import is_float, is_inexact
from fp8debug.program.ir.flow import Flow, Frame, Scope

Direction = Literal["forward", "backward"]
# Beside operations, a value may come from `(ARGUMENT, index)` or from `(CONSTANT, index)`.
ARGUMENT, CONSTANT = -1, -2
# The operations that a walk may pass, as a set or as a test. None stands for all.
Through = Container[Path] | Callable[[Path], bool] | None

# Their derivatives reuse their own results.
_OWN_RESIDUAL = {
    *("exp", "exp2", "expm1", "sqrt", "rsqrt", "cbrt", "tan", "tanh", "logistic", "pow"),
    *("max", "min", "reduce_max", "reduce_min"),
}


class _Sources(NamedTuple):
    paths: frozenset[Path] = frozenset()
    # The output that it is, when no loop or branch is between.
    whole: tuple[Path, int] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Node(Scope):
    operands: tuple[frozenset[Path], ...]  # where each may come from

    @classmethod
    def of(cls, scope: Scope, inputs: Sequence[_Sources]) -> Self:
        return cls(scope.eqn, scope.path, scope.frames, tuple(x.paths for x in inputs))

    @property
    def callers(self) -> tuple[Eqn, ...]:
        """The containers around it, outermost first."""
        return self.eqns[:-1]

    @property
    def in_avals(self) -> list[ShapedArray]:
        return [atom.aval for atom in self.eqn.invars]

    @property
    def aval(self) -> ShapedArray:
        """The type of its first result."""
        return self.eqn.outvars[0].aval

    @functools.cached_property
    def sources(self) -> frozenset[Path]:
        return frozenset().union(*self.operands)

    @property
    def floats(self) -> set[np.dtype]:
        """The inexact dtypes among its operands and results."""
        avals = [atom.aval for atom in (*self.eqn.invars, *self.eqn.outvars)]
        return {aval.dtype for aval in avals if is_inexact(aval)}

    @property
    def overwrites(self) -> bool:
        """Whether it is `old[...] = new`, which is how NNX sets a variable."""
        return self.name == "scatter" and self.in_avals[2].size == self.aval.size

    def is_under(self, scope: str) -> bool:
        return scope in self.names


class _Tracking(Flow[_Sources]):
    def __init__(self) -> None:
        self.nodes: dict[Path, Node] = {}
        self.containers: dict[Path, Node] = {}
        self.returned: dict[Path, list[frozenset[Path]]] = {}
        self.deciders: set[Path] = set()  # what loops and branches test
        self.constants: dict[int, tuple[Path, jax.Array]] = {}  # by their `id`

    def constant(self, value: jax.Array) -> _Sources:
        if not np.ndim(value):
            return _Sources()
        path, _ = self.constants.setdefault(id(value), ((CONSTANT, len(self.constants)), value))
        return _Sources(frozenset([path]))

    def operation(self, scope: Scope, inputs: list[_Sources]) -> list[_Sources]:
        self.nodes[scope.path] = Node.of(scope, inputs)
        own = frozenset([scope.path])
        return [_Sources(own, (scope.path, i)) for i in range(len(scope.eqn.outvars))]

    def container(self, scope: Scope, inputs: list[_Sources], outputs: list[_Sources]) -> None:
        self.containers[scope.path] = Node.of(scope, inputs)
        self.returned[scope.path] = [output.paths for output in outputs]

    def join(self, facts: Sequence[_Sources]) -> _Sources:
        return _Sources(frozenset().union(*(fact.paths for fact in facts)))

    def leave(self, fact: _Sources, frame: Frame, position: int) -> _Sources:
        return fact if frame.control in (Control.CALL, Control.CUSTOM) else _Sources(fact.paths)

    def decide(self, predicate: _Sources, scope: Scope) -> None:
        self.deciders |= predicate.paths


class Graph:
    """`nodes` are in the order in which they first run. Containers are opened, so are not nodes."""

    def __init__(self, jaxpr: Jaxpr, device: str | None = None) -> None:
        self.device = device or jax.default_backend()  # whose matmuls it is judged with
        inputs = [_Sources(frozenset([(ARGUMENT, i)])) for i in range(len(jaxpr.jaxpr.invars))]
        tracking = _Tracking()
        outputs = tracking.run(jaxpr, inputs)
        self.nodes, self._deciders = tracking.nodes, tracking.deciders
        self.containers = dict(sorted(tracking.containers.items()))
        self.returned = tracking.returned  # where each result of each container may come from
        self.constants = dict(tracking.constants.values())  # the closed-over arrays
        self.results = [output.paths for output in outputs]
        self.whole_results = [output.whole for output in outputs]
        self._named: dict[frozenset[str], frozenset[Path]] = {}

    @functools.cached_property
    def users(self) -> dict[Path, set[Path]]:
        users = collections.defaultdict(set)
        for path, node in self.nodes.items():
            for origin in node.sources:
                users[origin].add(path)
        return users

    @functools.cached_property
    def sinks(self) -> frozenset[Path]:
        """The operations that make an output, or that steer the program."""
        return frozenset().union(*self.results, self._deciders)

    def users_of(self, sources: Iterable[Path]) -> set[Path]:
        return {user for source in sources for user in self.users[source]}

    def sources_of(self, paths: Iterable[Path]) -> set[Path]:
        return {source for path in paths for source in self.nodes[path].sources}

    def where(self, test: Callable[[Node], object]) -> frozenset[Path]:
        return frozenset(path for path, node in self.nodes.items() if test(node))

    def named(self, names: Iterable[str]) -> frozenset[Path]:
        """The operations that have one of these primitives."""
        if (key := frozenset(names)) not in self._named:
            self._named[key] = self.where(lambda node: node.name in key)
        return self._named[key]

    def other_than(self, names: Iterable[str]) -> Callable[[Path], bool]:
        """For a walk that ends at these primitives."""
        ends = self.named(names)
        return lambda path: path not in ends

    def main_operand(self, path: Path) -> int:
        """The operand that holds the data, as against a scale or a bound."""
        node = self.nodes[path]

        def bulk(i: int) -> tuple[bool, bool, int]:
            makers = [self.nodes[s].name for s in node.operands[i] if s in self.nodes]
            is_spread = not node.operands[i] or makers == ["broadcast_in_dim"]
            aval = node.eqn.invars[i].aval
            return is_float(aval), not is_spread, getattr(aval, "size", 0)

        return max(range(len(node.operands)), key=bulk)

    def upstream(self, paths: Iterable[Path], through: Through = None) -> set[Path]:
        """The operations among `paths` and those that feed them, as far as `through` allows."""
        return self._spread(paths, lambda path: self.nodes[path].sources, through)

    def downstream(self, paths: Iterable[Path], through: Through = None) -> set[Path]:
        return self._spread(paths, lambda path: self.users[path], through)

    def after(self, sources: Iterable[Path], through: Through = None) -> set[Path]:
        """What is made from these values, which may be arguments, as far as `through` allows."""
        return self.downstream(self.users_of(sources), through)

    def _spread(
        self, paths: Iterable[Path], neighbours: Callable[[Path], Iterable[Path]], through: Through
    ) -> set[Path]:
        through = self.nodes if through is None else through
        may_pass = through.__contains__ if isinstance(through, Container) else through
        found, pending = set(), list(paths)
        while pending:
            path = pending.pop()
            if path not in found and path in self.nodes and may_pass(path):
                found.add(path)
                pending += neighbours(path)
        return found

    @functools.cached_property
    def fixed(self) -> frozenset[Path]:
        """The operations that depend on nothing but the numbers in the code."""
        given = {source for source in self.sources_of(self.nodes) if source not in self.nodes}
        return frozenset(self.nodes.keys() - self.after(given))

    def number(self, node: Node, operand: int) -> float | None:
        """The value of an operand that is a number in the code, or the cast of one."""
        makers = [self.nodes.get(source) for source in node.operands[operand]]
        cast = makers[0] if len(makers) == 1 else None
        is_cast = cast and cast.name == "convert_element_type"
        atom = cast.eqn.invars[0] if cast and is_cast else node.eqn.invars[operand]
        if not isinstance(atom, compat.Literal) or np.ndim(atom.val):
            return None
        with np.errstate(over="ignore"):
            return float(np.asarray(atom.val).astype(node.in_avals[operand].dtype))

    @functools.cached_property
    def transposed(self) -> frozenset[Path]:
        return self.where(lambda node: node.is_transposed)

    @functools.cached_property
    def backward(self) -> frozenset[Path]:
        """The operations that exist only because of differentiation.

        JAX computes a derivative's factors early, beside the forward operation. What tells them
        apart is that every path from one ends in a transposed operation.
        """
        if not self.transposed:
            return frozenset()
        early = [p for p, n in self.nodes.items() if p not in self.transposed and n.is_under("jvp")]
        # `grad` leaves the loss as a dead end, unless the derivative reuses it.
        ends = [path for path in early if path in self.sinks or not self.users[path]]
        if not any(self._is_scalar(path) for path in ends):
            reused = [p for p in early if self.nodes[p].name in _OWN_RESIDUAL]
            ends += [path for path in reused if self._is_scalar(path)][-1:]
        outside = self.nodes.keys() - self.transposed - set(early)
        forward = self.upstream([*ends, *outside], lambda path: path not in self.transposed)
        # What `jax.checkpoint` computes again is as forward as the original.
        if again := [p for p in self.transposed if self.nodes[p].is_under("rematted_computation")]:
            originals = set(map(self._signature, forward))
            forward |= {path for path in again if self._signature(path) in originals}
        return frozenset(self.nodes.keys() - forward)

    @functools.cached_property
    def optimizer(self) -> set[Path]:
        """What is done with the gradients, outside the function that was differentiated."""

        def is_outside(path: Path) -> bool:
            return path not in self.transposed and not self.nodes[path].is_under("jvp")

        return self.after(self.transposed, is_outside)

    @functools.cached_property
    def ends(self) -> frozenset[Path]:
        """What gives an output, or a loss that `grad` has dropped."""
        forward = (p for p, n in self.nodes.items() if p not in self.backward and n.is_under("jvp"))
        return frozenset([*self.sinks, *filter(self._is_scalar, forward)])

    @functools.cached_property
    def live(self) -> frozenset[Path]:
        """The operations that one of the `ends` depends on."""
        return frozenset(self.upstream(self.ends))

    def _is_scalar(self, path: Path) -> bool:
        return any(getattr(v.aval, "shape", None) == () for v in self.nodes[path].eqn.outvars)

    def _signature(self, path: Path) -> Hashable:
        node = self.nodes[path]
        return node.name, node.code[:1], tuple(var.aval for var in node.eqn.outvars)

    def direction(self, path: Path) -> Direction:
        container = self.containers.get(path)
        is_backward = container.is_transposed if container else path in self.backward
        return "backward" if is_backward else "forward"
