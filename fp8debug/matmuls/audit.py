"""Finds the quantization that a program does itself, as with Flax's FP8 ops or qwix.

No library is known by name. A *cast* is this pattern, read backwards from a matmul's operand:

    original -> scaled -> clipped or rounded -> converted to 8 bits or fewer -> [scaled back]

Custom derivatives are read and never inlined: the program keeps running its own rules.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fp8debug import compat
from fp8debug.compat import Eqn, Jaxpr
from fp8debug.ir import dataflow
from fp8debug.ir.dataflow import CUSTOM, Node, Step, Values
from fp8debug.ir.walker import CONTAINERS, Path
from fp8debug.matmuls.origins import is_narrow
from fp8debug.numerics.survey import Outcome
from pallas_kernels.formats import FORMATS

_VIEWS = {"reshape", "transpose", "squeeze", "broadcast_in_dim"}
_UNCHANGED = {"convert_element_type", "sharding_constraint", "pvary", "stop_gradient", "name"}
_CLIPS = {"min", "max", "clamp", "round"}


def _size(node: Node) -> int:
    """How many different numbers a value can hold."""
    if node.primitive in ("broadcast_in_dim", "convert_element_type"):
        return _size(node.inputs[0])
    return math.prod(node.aval.shape)


def _chain(node: Node, through: set[str]) -> list[Node]:
    """The node and those before it, along the operand that has as many numbers as it has."""
    chain = [node]
    while node.primitive in through and not _is_cast(node):
        node = max(node.inputs, key=_size)
        if math.prod(node.aval.shape) != math.prod(chain[0].aval.shape):
            break
        chain.append(node)
    return chain


def _is_cast(node: Node) -> bool:
    if node.primitive != "convert_element_type" or not is_narrow(node.aval.dtype):
        return False
    source = node.inputs[0].aval.dtype
    return jnp.issubdtype(source, jnp.floating) and not is_narrow(source)


def _straight_through(node: Node) -> Node | None:
    """The `q` of `x + stop_gradient(q - x)`."""
    for x, change in (node.inputs, node.inputs[::-1]) if node.primitive == "add" else ():
        difference = _chain(change, _UNCHANGED)[-1]
        if difference.primitive == "sub" and difference.inputs[1] is x:
            return difference.inputs[0]
    return None


def _reshaped(x: Any, chain: Sequence[Node]) -> Any:
    """`x`, in the shape of the chain's last node, laid out as its first."""
    for node in reversed(chain):
        if node.eqn and node.primitive == "transpose":
            x = x.transpose(node.eqn.params["permutation"])
        x = x.reshape(node.aval.shape)
    return x


@dataclasses.dataclass(frozen=True, eq=False)
class Cast:
    after: tuple[Node, ...]  # from the operand back to the narrow value
    before: tuple[Node, ...]  # from there back to the scaled value
    original: Node
    scale: Node | None

    @classmethod
    def behind(cls, operand: Node) -> "Cast | None":
        after = _chain(operand, _VIEWS | _UNCHANGED | {"mul", "div"})
        if rounded := _straight_through(after[-1]):
            after += _chain(rounded, _VIEWS | _UNCHANGED | {"mul", "div"})
        if not _is_cast(after[-1]):
            return None
        before = _chain(after[-1].inputs[0], _VIEWS | _UNCHANGED | _CLIPS)
        scaled = before[-1]
        if scaled.primitive == "div":
            return cls(tuple(after), tuple(before), *scaled.inputs)
        if scaled.primitive == "mul" and min(map(_size, scaled.inputs)) < max(_size(scaled), 2):
            return cls(tuple(after), tuple(before), *sorted(scaled.inputs, key=_size)[::-1])
        is_integer = jnp.issubdtype(after[-1].aval.dtype, jnp.integer)  # then it has a zero point
        is_rescaled = any(node.primitive in ("mul", "div") for node in after)
        return None if is_integer or is_rescaled else cls(tuple(after), tuple(before), scaled, None)

    @property
    def format(self) -> str:
        dtype = self.after[-1].aval.dtype
        return next((name for name, f in FORMATS.items() if f.dtype == dtype), str(dtype))

    def laid_out(self, x: Any) -> Any:
        """From the scaled value's shape to the operand's."""
        return _reshaped(x, [*self.after, *self.before[:-1]])

    def seen(self, known: Values) -> tuple[jax.Array, Outcome]:
        """The original and what became of it, in the operand's shape."""
        scaled, narrow = self.before[-1], self.after[-1]
        wide = lambda node: jnp.asarray(node.value(known)).astype(jnp.float32)
        scale = jnp.ones((), jnp.float32) if self.scale is None else wide(self.scale)
        scale_inv = 1 / scale if self.scale is not None and scaled.primitive == "mul" else scale
        if jnp.issubdtype(narrow.aval.dtype, jnp.integer):
            limit = jnp.iinfo(narrow.aval.dtype).max + 1.0
        else:
            limit = float(jnp.finfo(narrow.aval.dtype).max) * (1 + 2.0**-20)
        # Without the barrier, XLA:GPU may delete the cast together with this one back.
        codes = jax.lax.optimization_barrier(narrow.value(known)).astype(jnp.float32)
        restored = _reshaped(codes, self.after[:-1])
        restored *= self.laid_out(jnp.broadcast_to(scale_inv, scaled.aval.shape))
        clipped = self.laid_out(jnp.abs(wide(scaled)) > limit)
        return self.laid_out(self.original.value(known)), Outcome(restored, scale_inv, clipped)


@dataclasses.dataclass(frozen=True, eq=False)
class BackwardCast:
    """The cast that a custom derivative makes of the gradient that it is given."""

    cast: Cast
    to_original: tuple[Node, ...]  # from the cast's original back to the gradient
    inputs: tuple[Any, ...]  # the variables of the call's inputs, then of the gradient

    @classmethod
    def inside(cls, eqn: Eqn) -> "BackwardCast | None":
        if eqn.primitive.name != "custom_vjp_call" or len(eqn.outvars) != 1:
            return None
        backward = lambda *args: jax.vjp(lambda *x: compat.bind(eqn, x)[0], *args[:-1])[1](args[-1])
        types = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
        jaxpr = jax.make_jaxpr(lambda *args: compat.floats_of(backward(*args)))(*types)
        variables = tuple(jaxpr.jaxpr.invars)
        for node in (n for step in dataflow.graph(jaxpr).values() for n in step.outputs):
            if _is_cast(node) and (cast := Cast.behind(node)):
                chain = _chain(cast.original, _VIEWS | _UNCHANGED)
                if chain[-1].key == ((), variables[-1]):
                    return cls(cast, tuple(chain[:-1]), variables)
        return None

    def outcome(self, inputs: Sequence[Any], gradient: jax.Array) -> Outcome:
        values = zip(self.inputs, [*inputs, gradient], strict=True)
        _, outcome = self.cast.seen({((), var): value for var, value in values})
        # Reshapes and transposes only move numbers, so their transpose undoes them.
        forward = lambda x: self.cast.laid_out(_reshaped(x, self.to_original))
        _, undo = jax.vjp(forward, jnp.zeros_like(gradient, jnp.float32))
        assert outcome.clipped is not None
        (restored,), (clipped,) = undo(outcome.restored), undo(outcome.clipped.astype(jnp.float32))
        return Outcome(restored, outcome.scale_inv, clipped != 0)


@dataclasses.dataclass(frozen=True, eq=False)
class Audit:
    """A matmul that the program quantizes. Taps go around the equation at `path`."""

    path: Path
    eqn: Eqn
    operands: Mapping[str, Node]
    others: tuple[Node, ...] | None  # the product's further inputs; None if it applies the scales
    casts: Mapping[str, Cast]
    gradient: BackwardCast | None
    originals: Mapping[str, int]  # which inputs of `eqn` are the activation and weight as they were
    unavailable: frozenset[str]  # tensors that exist in the program only with a scale folded in

    @property
    def formats(self) -> dict[str, str]:
        casts = {**self.casts, **({"gradient": self.gradient.cast} if self.gradient else {})}
        return {tensor: cast.format for tensor, cast in casts.items()}

    def seen(self, tensor: str, known: Values) -> tuple[jax.Array, Outcome | None]:
        if tensor in self.casts:
            return self.casts[tensor].seen(known)
        return self.operands[tensor].value(known), None


class Auditor:
    def __init__(self, jaxpr: Jaxpr, matmuls: Sequence[Path]):
        self.steps, self.matmuls = dataflow.graph(jaxpr), matmuls

    def audit(self, path: Path, side: int) -> Audit | None:
        """None if the program does not quantize this matmul, or not where it can be reached."""
        dot = self.steps[path]
        operands = {"activation": dot.inputs[1 - side], "weight": dot.inputs[side]}
        casts = {name: cast for name, node in operands.items() if (cast := Cast.behind(node))}
        raw = {name for name, node in operands.items() if is_narrow(node.aval.dtype)}
        holders = [path[:n] for n in range(1, len(path), 2)]
        custom = next((p for p in holders if self.steps[p].eqn.primitive.name in CUSTOM), None)
        at = custom or path
        if not (casts or raw) or not self._is_reachable(
            at, [p for p in holders if len(p) < len(at)]
        ):
            return None
        gradient = BackwardCast.inside(self.steps[at].eqn)
        if not gradient and (later := self._next_custom_call(at)):
            gradient = BackwardCast.inside(self.steps[later].eqn)
            at = later if gradient else at
        step = self.steps[at]
        originals = {
            name: index
            for name, node in operands.items()
            if (index := _position(step, casts[name].original if name in casts else node, node))
            is not None
        }
        unavailable = raw - set(casts)
        scales_itself = dot.eqn.primitive.name == "scaled_dot"
        whole = step.outputs[0].aval.shape == dot.outputs[0].aval.shape
        is_float = jnp.issubdtype(dot.outputs[0].aval.dtype, jnp.floating)
        if not scales_itself and (unavailable or not whole or not is_float):
            unavailable.add("output")
        if raw and not scales_itself and step.eqn.primitive.name != "custom_vjp_call":
            unavailable.add("gradient")
        results = {"activation": "dgrad", "weight": "wgrad"}
        unavailable |= {result for name, result in results.items() if name not in originals}
        return Audit(
            at,
            step.eqn,
            operands,
            None if scales_itself else dot.inputs[2:],
            casts,
            gradient,
            originals,
            frozenset(unavailable),
        )

    def _is_reachable(self, at: Path, holders: Sequence[Path]) -> bool:
        rebuilds = lambda p: getattr(
            CONTAINERS.get(self.steps[p].eqn.primitive.name), "rebuild", None
        )
        alone = sum(path[: len(at)] == at for path in self.matmuls) == 1
        return alone and len(self.steps[at].outputs) == 1 and all(map(rebuilds, holders))

    def _next_custom_call(self, at: Path) -> Path | None:
        """The next equation, if it is an identity with a derivative of its own."""
        later = (*at[:-1], at[-1] + 1)
        step = self.steps.get(later)
        if step and step.eqn.primitive.name in CUSTOM and step.outputs == self.steps[at].outputs:
            return later
        return None


def _position(step: Step, original: Node, operand: Node) -> int | None:
    """Which of the step's inputs is the operand before its cast, and in its layout."""
    same_layout = functools.partial(_chain, through=_UNCHANGED)
    sources = [node for node in same_layout(original) if node.aval.shape == operand.aval.shape]
    return next((i for i, node in enumerate(step.inputs) if node in sources), None)
