"""A program's values as expressions, which can be read backwards and computed again.

Each has a *number*. The same operation on the same numbers gives the same number, whatever the
layout and dtype. So a value is known again where a backward pass meets it: as a residual that
went through scans, branches and shards, or as what `jax.checkpoint` computes a second time.
"""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import numpy as np
from jax.core import ShapedArray

from fp8debug import compat
from fp8debug.compat import Eqn
from fp8debug.program.ir import te_casts
from fp8debug.program.ir.containers import BACKWARD_PASS, Control, Path
from fp8debug.program.ir.flow import Flow, Frame, Scope
from fp8debug.program.ir.primitives import SAME_NUMBERS, Nature, nature_of

# The arrays of a running program.
Known = MutableMapping["Expression", jax.Array]
_NO_NUMBER = -1
_REQUANTIZES = (Nature.SCALE, Nature.CLIP, Nature.ROUND, Nature.ADD, Nature.MOVE)


@dataclasses.dataclass(frozen=True, eq=False)
class Expression:
    aval: ShapedArray
    number: int
    root: int  # the number that it had before it was scaled, rounded or sliced
    eqn: Eqn | None = None  # None for an input, a constant, or what enters or leaves a loop
    path: Path = ()  # of that equation
    inputs: tuple["Expression", ...] = ()
    position: int = 0  # among the equation's outputs
    constant: jax.Array | None = None
    compute: Callable[..., jax.Array] | None = None  # from the inputs, where no equation does it
    across: "Expression | None" = None  # what it is on the other side of a scan or a shard_map

    @classmethod
    def of(
        cls, compute: Callable[..., jax.Array], shape: Sequence[int], *inputs: "Expression"
    ) -> "Expression":
        """A value that the program does not have, but that follows from some of its own."""
        aval = ShapedArray(tuple(shape), np.dtype(np.float32))
        return cls(aval, _NO_NUMBER, _NO_NUMBER, inputs=inputs, compute=compute)

    def reshaped(self, shape: Sequence[int]) -> "Expression":
        aval = self.aval.update(shape=shape, sharding=self.aval.sharding.update(spec=jax.P()))
        reshape = lambda x: x.reshape(shape)
        return Expression(aval, self.number, self.root, inputs=(self,), compute=reshape)

    @property
    def primitive(self) -> str:
        return self.eqn.primitive.name if self.eqn else ""

    @property
    def extent(self) -> int:
        """How many different numbers it can hold."""
        if self.primitive in ("broadcast_in_dim", "convert_element_type", "pvary"):
            return self.inputs[0].extent
        return math.prod(getattr(self.aval, "shape", ()))

    def value(self, known: Known) -> jax.Array:
        """Looks the value up. If the program has it only inside a call, or later, computes it."""
        if self not in known:
            if self.compute:
                return self.compute(*(expression.value(known) for expression in self.inputs))
            if self.eqn is None:
                assert self.constant is not None
                return self.constant
            inputs = [expression.value(known) for expression in self.inputs]
            with compat.context_of(self.eqn):
                known[self] = compat.bind(self.eqn, inputs)[self.position]
        return known[self]

    def follows_from(self, held: set["Expression"]) -> bool:
        """Whether `value` can get it from these, with no matmul computed again."""
        seen: set[Expression] = set()
        pending: list[Expression] = [self]
        while pending:
            if (expression := pending.pop()) in held or expression in seen:
                continue
            seen.add(expression)
            pending += expression.inputs
            if (
                nature_of(expression.eqn) is Nature.PRODUCT
                if expression.eqn
                else expression.constant is None and not expression.compute
            ):
                return False
        return True

    def evaluated(self) -> np.ndarray | None:
        """Its value, if that follows from constants alone."""
        if not self.follows_from(set()):
            return None
        with jax.core.eval_context(), contextlib.suppress(NameError, ValueError):  # as axis_index
            value = self.value({})
            return None if isinstance(value, jax.core.Tracer) else np.asarray(value)
        return None


class Wiring(NamedTuple):
    inputs: Sequence[Expression]
    outputs: Sequence[Expression]


class Expressions(Flow[Expression]):
    def __init__(self) -> None:
        self.equations: dict[Path, Wiring] = {}
        self.arguments: dict[Path, list[Expression]] = {}  # of each body
        # What is computed from each number, in the program's order.
        self.users: dict[int, list[Expression]] = collections.defaultdict(list)
        self._numbers: dict[Hashable, int] = {}
        self._keys: list[tuple[Any, ...]] = []
        self._roots: dict[int, int] = {}

    def _number(self, *key: Hashable) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self._keys)
            self._keys.append(key)
        return self._numbers[key]

    def _made(
        self,
        aval: ShapedArray,
        number: int,
        root: int | None = None,
        across: Expression | None = None,
    ) -> Expression:
        return Expression(aval, number, self._root(number, root), across=across)

    def _root(self, number: int, root: int | None = None) -> int:
        """A number keeps the root that it was first given."""
        return self._roots.setdefault(number, number if root is None else root)

    def in_reach(self, path: Path) -> set[Expression]:
        """The values that a run holds when it comes to an equation."""
        found = set(self.equations[path].inputs)
        for at in (path[:depth] for depth in range(len(path)) if path[:depth] in self.arguments):
            if at or path[0] != BACKWARD_PASS:
                earlier = (self.equations[*at, i].outputs for i in range(path[len(at)]))
                found.update(self.arguments[at], *earlier)
        return found

    def argument(self, aval: ShapedArray) -> Expression:
        return self._made(aval, self._number("argument", len(self._keys)))

    def run(
        self,
        jaxpr: compat.Jaxpr,
        inputs: Sequence[Expression],
        at: Path = (),
        frames: tuple[Frame, ...] = (),
    ) -> list[Expression]:
        self.arguments[at] = list(inputs)
        return super().run(jaxpr, inputs, at, frames)

    def constant(self, value: jax.Array) -> Expression:
        is_plain = not isinstance(value, jax.Array) and not np.ndim(value)
        number = self._number("literal", str(value)) if is_plain else self._number("at", id(value))
        return Expression(jax.typeof(value), number, self._root(number), constant=value)

    def operation(self, scope: Scope, inputs: list[Expression]) -> list[Expression]:
        eqn, outputs = scope.eqn, []
        for position, var in enumerate(eqn.outvars):
            # Each output of a barrier is as if it had one of its own.
            is_barrier = nature_of(eqn) is Nature.BARRIER
            made = ((inputs[position],), 0) if is_barrier else (tuple(inputs), position)
            if eqn.primitive.name in SAME_NUMBERS or is_barrier:
                number, root = inputs[position].number, None
            else:
                operands = tuple(x.number for x in inputs)
                number = self._number(eqn.primitive, _hashable(eqn.params), operands, position)
                root = _adjusted(eqn, inputs)
                if te_casts.is_copy(eqn, position):  # Both copies stand for one tensor.
                    is_fused = eqn.primitive.name in te_casts.FUSED
                    root = (outputs[0].root if outputs else None) if is_fused else inputs[0].root
            outputs.append(
                Expression(var.aval, number, self._root(number, root), eqn, scope.path, *made)
            )
        for number in {x.number for x in inputs} - {x.number for x in outputs}:
            self.users[number] += outputs[:1]
        self.equations[scope.path] = Wiring(inputs, outputs)
        return outputs

    def container(self, scope: Scope, inputs: list[Expression], outputs: list[Expression]) -> None:
        self.equations[scope.path] = Wiring(inputs, outputs)

    def enter(
        self, fact: Expression, frame: Frame, position: int, inputs: list[Expression]
    ) -> Expression:
        number, root, key = fact.number, fact.root, self._keys[fact.number]
        if position in frame.body.stacked:
            number = key[1] if key[0] == "stack" else self._number("slice", number)
        elif position in frame.body.carry:
            # A loop that is computed again starts from the same value, on the same line.
            number, root = self._number("carry", number, *compat.frames_of(frame.eqn)[:1]), None
        elif frame.control is Control.BRANCH and key[:2] == ("either", inputs[0].number):
            number = key[2 + frame.index]
        elif frame.control is not Control.SHARDS:
            return fact
        across = None if position in frame.body.carry or frame.control is Control.BRANCH else fact
        return self._made(frame.body.jaxpr.in_avals[position], number, root, across)

    def leave(self, fact: Expression, frame: Frame, position: int) -> Expression:
        if frame.control in (Control.CALL, Control.CUSTOM):
            return fact
        number, root = fact.number, fact.root
        if position < len(frame.body.carry):
            number, root = self._number("final", number), None
        elif frame.control is Control.SCAN:
            number = self._number("stack", number)
        across = None if position < len(frame.body.carry) else fact
        return self._made(frame.eqn.outvars[position].aval, number, root, across)

    def either(
        self, facts: Sequence[Expression], scope: Scope, inputs: list[Expression]
    ) -> Expression:
        numbers = [fact.number for fact in facts]
        is_same = len(set(numbers)) == 1
        number = numbers[0] if is_same else self._number("either", inputs[0].number, *numbers)
        return self._made(facts[0].aval, number)


def _adjusted(eqn: Eqn, inputs: Sequence[Expression]) -> int | None:
    """The root of the one operand that the others only adjust, as a scale or a limit does."""
    if nature_of(eqn) not in _REQUANTIZES:
        return None
    first, *others = sorted(inputs, key=lambda x: -x.extent)
    return first.root if not others or others[0].extent < first.extent else None


def _hashable(params: Mapping[str, object]) -> Hashable:
    key = tuple(sorted(params.items()))
    try:
        hash(key)
    except TypeError:
        return id(params)
    return key
