"""Runs a program under `jit` with a rule of the caller's for each operation.

Containers are built again around their bodies. Custom derivatives are inlined, so the result must
not be differentiated. What the function prints is left out, since it runs many times.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug import compat
from fp8debug.compat import Eqn, Jaxpr
from fp8debug.program.ir import retype, walker
from fp8debug.program.ir.graph import Graph, Node
from fp8debug.program.ir.values import aval_of, is_float
from fp8debug.program.ir.walker import Control, Path
from fp8debug.program.stepping import canonical

Arrays = list[jax.Array]
# An array for some operations, with a leading axis for each scan around them. A rule may replace
# its operation's, and so get it out of the program.
Lanes = dict[Path, jax.Array]
Apply = Callable[[Path, Eqn, Arrays, Lanes], Arrays]

Function = TypeVar("Function", bound=Callable[..., Any])

_SMALL = 1 << 24  # With less `work` than this, a run costs far less than its compilation.
_IMITATED = jnp.float8_e5m2, jnp.float8_e4m3fn, jnp.bfloat16, jnp.float16
_PRINTS = ("debug_callback", "debug_print", "fp8debug_send", "fp8debug_hold")


def evaluate(
    jaxpr: Jaxpr,
    inputs: Sequence[jax.Array],
    apply: Apply,
    wide: np.dtype | None = None,
    lanes: Mapping[Path, jax.Array] | None = None,
) -> tuple[Arrays, Lanes]:
    """The outputs and the lanes. Narrower floats travel between operations as `wide`, if given."""

    def carried(value: Any) -> jax.Array:
        return canonical(value) if wide is None else widen(canonical(value), wide)

    def body(jaxpr: Jaxpr, at: Path, inputs: Arrays, lanes: Lanes) -> tuple[Arrays, Lanes]:
        lanes = dict(lanes)

        def visit(index: int, eqn: Eqn, inputs: Arrays) -> Arrays:
            path, bodies = (*at, index), walker.bodies(eqn)
            container = walker.CONTAINERS.get(eqn.primitive.name)
            if eqn.primitive.name in _PRINTS:
                return []
            if not container:
                return [carried(output) for output in apply(path, eqn, inputs, lanes)]

            def run(i: int, inputs: Arrays, lanes: Lanes) -> tuple[Arrays, Lanes]:
                return body(bodies[i], (*path, i), inputs, lanes)

            inside = {key: lane for key, lane in lanes.items() if key[: len(path)] == path}
            if container.control is Control.CUSTOM:
                outputs, inside = run(0, inputs, inside)
            else:
                outputs, inside = container.rebuild(eqn, run, inputs, inside)
            lanes.update(inside)
            return outputs

        return walker.walk(jaxpr, inputs, visit, carried), lanes

    return body(jaxpr, (), [carried(array) for array in inputs], dict(lanes or {}))


def work(graph: Graph) -> int:
    """How many elements a run of the program computes. A `while` loop counts once."""

    def elements(node: Node) -> int:
        repeats = math.prod(caller.params.get("length", 1) for caller in node.callers)
        return repeats * sum(getattr(var.aval, "size", 0) for var in node.eqn.outvars)

    return sum(map(elements, graph.nodes.values()))


def compiled(fn: Function, graph: Graph) -> Function:
    """`jax.jit` that keeps every cast, where XLA would drop one together with the cast back."""
    options: dict[str, bool | int] = {"xla_allow_excess_precision": False}
    if work(graph) < _SMALL and jax.default_backend() == "cpu":
        options["xla_backend_optimization_level"] = 0  # It compiles in a quarter of the time.
    return cast(Function, jax.jit(fn, compiler_options=options))


def bits(value: Any) -> int:
    """The width of a float array or type. Anything else counts as wider than every float."""
    return jnp.finfo(value.dtype).bits if is_float(value) else 128


def imitated(eqn: Eqn) -> np.dtype | None:
    """The narrowest dtype that holds what a `reduce_precision` leaves, if it drops any bits."""
    if eqn.primitive.name != "reduce_precision":
        return None
    kept, own = eqn.params["mantissa_bits"], aval_of(eqn.outvars[0])
    if kept >= jnp.finfo(own.dtype).nmant:  # `jax.checkpoint` marks what it saves with one.
        return None
    return next((np.dtype(d) for d in _IMITATED if jnp.finfo(d).nmant >= kept), None)


def widen(array: jax.Array, wide: np.dtype) -> jax.Array:
    return retype.cast(array, wide) if bits(array) < jnp.finfo(wide).bits else array


def as_written(eqn: Eqn, inputs: Sequence[jax.Array]) -> Arrays:
    """The operation in its own dtypes, whatever its operands travelled in."""
    return compat.bind(eqn, retype.as_traced(inputs, eqn.invars))
