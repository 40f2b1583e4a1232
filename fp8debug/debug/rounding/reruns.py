"""Runs a call again, with a function of the caller's for each operation."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from fp8debug import compat
from fp8debug.compat import Arrays, Eqn
from fp8debug.program.ir import retype
from fp8debug.program.ir.dtypes import canonical, is_float
from fp8debug.program.ir.graph import Graph, Node
from fp8debug.program.rewrite import Rule, Step

L = TypeVar("L")
F = TypeVar("F", bound=Callable[..., object])

_SMALL = 1 << 24  # With less `work` than this, a run costs far less than its compilation.
_IMITATED = jnp.float8_e5m2, jnp.float8_e4m3fn, jnp.bfloat16, jnp.float16
_PRINTS = ("debug_callback", "debug_print", "fp8debug_send", "fp8debug_hold")


@dataclasses.dataclass
class Rerun(Rule[jax.Array, Step[L]]):
    """Its result must not be differentiated. What the function prints is left out."""

    operation: Callable[[Step[L], Arrays], Arrays] = lambda step, inputs: step.run(inputs)
    wide: np.dtype | None = None  # if given, narrower floats travel between operations in this
    decisions: Iterator[int | None] | None = None  # on the host: the way that another run took

    keeps_derivatives = False

    def constant(self, array: jax.Array) -> jax.Array:
        array = canonical(array)
        if self.wide is not None and bits(array) < jnp.finfo(self.wide).bits:
            return retype.cast(array, self.wide)
        return array

    def apply(self, step: Step[L], inputs: Arrays) -> Arrays:
        if step.eqn.primitive.name in _PRINTS:
            return []
        return [self.constant(output) for output in self.operation(step, inputs)]

    def decide(self, predicate: jax.Array) -> int | None:
        return super().decide(predicate) if self.decisions is None else next(self.decisions)


def work(graph: Graph) -> int:
    """How many elements a run of the program computes. A `while` loop counts once."""

    def elements(node: Node) -> int:
        repeats = math.prod(caller.params.get("length", 1) for caller in node.callers)
        return repeats * sum(getattr(var.aval, "size", 0) for var in node.eqn.outvars)

    return sum(map(elements, graph.nodes.values()))


def compiled(fn: F, graph: Graph) -> F:
    """`jax.jit` that keeps every cast, where XLA would drop one together with the cast back."""
    options: dict[str, bool | int] = {"xla_allow_excess_precision": False}
    if work(graph) < _SMALL and jax.default_backend() == "cpu":
        options["xla_backend_optimization_level"] = 0  # It compiles in a quarter of the time.
    return cast(F, jax.jit(fn, compiler_options=options))


def bits(value: jax.Array | ShapedArray) -> int:
    """The width of a float array or type. Anything else counts as wider than every float."""
    return jnp.finfo(value.dtype).bits if is_float(value) else 128


def imitated(eqn: Eqn) -> np.dtype | None:
    """The narrowest dtype that holds what a `reduce_precision` leaves, if it drops any bits."""
    if eqn.primitive.name != "reduce_precision":
        return None
    kept, own = eqn.params["mantissa_bits"], eqn.outvars[0].aval
    if kept >= jnp.finfo(own.dtype).nmant:  # `jax.checkpoint` marks what it saves with one.
        return None
    return next((np.dtype(d) for d in _IMITATED if jnp.finfo(d).nmant >= kept), None)


def as_written(eqn: Eqn, inputs: Sequence[jax.Array]) -> Arrays:
    """The operation in its own dtypes, whatever its operands travelled in."""
    return compat.bind(eqn, retype.as_traced(inputs, eqn.invars))
