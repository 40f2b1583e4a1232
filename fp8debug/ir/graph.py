"""A program's operations as one flat graph: what feeds what, through every container."""

import collections
import dataclasses
import functools
import os.path
import site
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from fp8debug import compat
from fp8debug.compat import Eqn, Jaxpr
from fp8debug.ir import walker
from fp8debug.ir.values import is_inexact
from fp8debug.ir.walker import Path

Direction = Literal["forward", "backward"]
# Beside operations, a value may come from `(ARGUMENT, index)` or from a closed-over array.
ARGUMENT, CONSTANT = -1, -2

_JAX = tuple(
    os.path.join(os.path.dirname(jax.__file__), "_src", folder)
    for folder in ("numpy", "nn", "scipy", "random")
)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_FLAX = f"{os.sep}flax{os.sep}nnx{os.sep}"  # JAX leaves out the frames of Linen by itself.
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
# Their derivatives reuse their own results.
_OWN_RESIDUAL = {
    *("exp", "exp2", "expm1", "sqrt", "rsqrt", "cbrt", "tan", "tanh", "logistic", "pow"),
    *("max", "min", "reduce_max", "reduce_min"),
}


class _Flow(NamedTuple):
    sources: frozenset[Path] = frozenset()
    whole: tuple[Path, int] | None = (
        None  # the output that it is, when no loop or branch is between
    )


@dataclasses.dataclass(frozen=True)
class Node:
    eqn: Eqn
    operands: tuple[frozenset[Path], ...]  # where each may come from
    callers: tuple[Eqn, ...]  # the containers around it, outermost first

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @functools.cached_property
    def sources(self) -> frozenset[Path]:
        return frozenset().union(*self.operands)

    @functools.cached_property
    def is_transposed(self) -> bool:
        return any(map(compat.is_transposed, (*self.callers, self.eqn)))

    @property
    def floats(self) -> set[np.dtype]:
        """The inexact dtypes among its operands and results."""
        avals: list[Any] = [atom.aval for atom in (*self.eqn.invars, *self.eqn.outvars)]
        return {aval.dtype for aval in avals if is_inexact(aval)}

    def is_under(self, scope: str) -> bool:
        return any(scope in compat.scopes_of(eqn) for eqn in (*self.callers, self.eqn))

    @functools.cached_property
    def frames(self) -> tuple[tuple[str, int, int], ...]:
        """The user's frames, innermost first."""
        frames: list[tuple[str, int, int]] = []
        for eqn in (*self.callers, self.eqn):
            own = compat.frames_of(eqn)
            ours = [i for i, frame in enumerate(own) if frame[0].startswith(_PACKAGE)]
            own = [frame for frame in own[: min(ours, default=None)] if _FLAX not in frame[0]]
            frames = own + [frame for frame in frames if frame not in own]
            # JAX traces its own jitted functions once, so their frames are their first caller's.
            if eqn.primitive.name == "jit" and compat.file_of(walker.bodies(eqn)[0]).startswith(
                _JAX
            ):
                break
        return tuple(frames)

    @functools.cached_property
    def stack(self) -> tuple[str, ...]:
        """`file:line` of the innermost frame, then of those outside installed libraries."""
        places = list(dict.fromkeys(f"{file}:{line}" for file, line, _ in self.frames))
        return (*places[:1], *(place for place in places[1:] if not place.startswith(_INSTALLED)))

    @property
    def source(self) -> str:
        """The user's own line, where there is one, rather than a library's."""
        own = [place for place in self.stack if not place.startswith(_INSTALLED)]
        return next(iter(own or self.stack), "")


class Graph:
    """`nodes` are in the order in which they first run. Containers are opened, so are not nodes."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.nodes: dict[Path, Node] = {}
        self.containers: dict[Path, Node] = {}
        self._deciders: set[Path] = set()  # what loops and branches test
        inputs = [_Flow(frozenset([(ARGUMENT, i)])) for i in range(len(jaxpr.jaxpr.invars))]
        outputs = self._body(jaxpr, inputs, (), ())
        self.results = [flow.sources for flow in outputs]
        self.whole_results = [flow.whole for flow in outputs]

    def _body(
        self, jaxpr: Jaxpr, inputs: Sequence[_Flow], path: Path, callers: tuple[Eqn, ...]
    ) -> list[_Flow]:
        visit = lambda index, eqn, inputs: self._equation(eqn, inputs, (*path, index), callers)
        constant = lambda value: _Flow(frozenset([(CONSTANT,)] if np.ndim(value) else []))
        return walker.walk(jaxpr, inputs, visit, constant)

    def _equation(
        self, eqn: Eqn, inputs: list[_Flow], path: Path, callers: tuple[Eqn, ...]
    ) -> list[_Flow]:
        node = Node(eqn, tuple(flow.sources for flow in inputs), callers)
        if node.name not in walker.CONTAINERS:
            self.nodes[path] = node
            return [_Flow(frozenset([path]), (path, i)) for i in range(len(eqn.outvars))]
        self.containers[path] = node
        bodies = walker.bodies(eqn)
        body = lambda i, inputs: self._body(bodies[i], inputs, (*path, i), (*callers, eqn))
        if node.name == "cond":
            self._deciders |= inputs[0].sources
            branches = [body(i, inputs[1:]) for i in range(len(bodies))]
            return [_join(flows) for flows in zip(*branches, strict=True)]
        if node.name == "scan":
            consts, carry, stacked = compat.scan_split(eqn, inputs)
            return _settle(lambda carry: body(0, consts + carry + stacked), carry)
        if node.name == "while":
            tested, consts, carry = compat.while_split(eqn, inputs)

            def iterate(carry: list[_Flow]) -> list[_Flow]:
                self._deciders |= body(0, tested + carry)[0].sources
                return body(1, consts + carry)

            return _settle(iterate, carry)
        outputs = body(0, inputs)
        return [_join([flow]) for flow in outputs] if node.name == "shard_map" else outputs

    @functools.cached_property
    def users(self) -> dict[Path, set[Path]]:
        users = collections.defaultdict(set)
        for path, node in self.nodes.items():
            for source in node.sources:
                users[source].add(path)
        return users

    @functools.cached_property
    def sinks(self) -> frozenset[Path]:
        """The operations that make an output, or that steer the program."""
        return frozenset().union(*self.results, self._deciders)

    def upstream(
        self, paths: Iterable[Path], through: Callable[[Path], bool] = lambda path: True
    ) -> set[Path]:
        """The operations among `paths` and those that feed them, as far as `through` allows."""
        return self._spread(paths, lambda path: self.nodes[path].sources, through)

    def downstream(
        self, paths: Iterable[Path], through: Callable[[Path], bool] = lambda path: True
    ) -> set[Path]:
        return self._spread(paths, lambda path: self.users[path], through)

    def _spread(
        self,
        paths: Iterable[Path],
        neighbours: Callable[[Path], Iterable[Path]],
        through: Callable[[Path], bool],
    ) -> set[Path]:
        found, pending = set(), list(paths)
        while pending:
            path = pending.pop()
            if path not in found and path in self.nodes and through(path):
                found.add(path)
                pending += neighbours(path)
        return found

    @functools.cached_property
    def transposed(self) -> frozenset[Path]:
        return frozenset(path for path, node in self.nodes.items() if node.is_transposed)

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
    def live(self) -> frozenset[Path]:
        """The operations that an output depends on, or a loss that `grad` has dropped."""
        forward = (p for p, n in self.nodes.items() if p not in self.backward and n.is_under("jvp"))
        return frozenset(self.upstream([*self.sinks, *filter(self._is_scalar, forward)]))

    def _is_scalar(self, path: Path) -> bool:
        return any(getattr(v.aval, "shape", None) == () for v in self.nodes[path].eqn.outvars)

    def _signature(self, path: Path) -> Any:
        node = self.nodes[path]
        return node.name, node.frames[:1], tuple(var.aval for var in node.eqn.outvars)

    def direction(self, path: Path) -> Direction:
        container = self.containers.get(path)
        is_backward = container.is_transposed if container else path in self.backward
        return "backward" if is_backward else "forward"


def _join(flows: Sequence[_Flow]) -> _Flow:
    return _Flow(frozenset().union(*(flow.sources for flow in flows)))


def _settle(iterate: Callable[[list[_Flow]], list[_Flow]], carry: list[_Flow]) -> list[_Flow]:
    """Repeats a loop's body until the carry's sources are those of every iteration."""
    while True:
        outputs = iterate(carry)
        widened = [_join(pair) for pair in zip(carry, outputs, strict=False)]
        if widened == carry:
            return carry + [_join([flow]) for flow in outputs[len(carry) :]]
        carry = widened
