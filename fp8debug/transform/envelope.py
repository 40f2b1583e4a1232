"""Runs a treated call so that it may be differentiated from outside.

The envelope is a `custom_vjp` around the whole function. Its rules trace the derivative first, and
then treat its GEMMs. A sink gets the records in one callback: from the primal, or else from the
backward rule, which runs in its place.
"""

import dataclasses
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from fp8debug import compat
from fp8debug.compat import Jaxpr
from fp8debug.ir.walker import BACKWARD_PASS
from fp8debug.matmuls.inventory import BackwardPass
from fp8debug.numerics.record import Record
from fp8debug.transform import derivative
from fp8debug.transform.derivative import Flat
from fp8debug.transform.snapshot import SnapshotLayout, members
from fp8debug.transform.watched import Measured, Step, Watched, any_open

Sink = Callable[[list[Record]], Any]
Watch = Callable[[Jaxpr, BackwardPass | None], Watched]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Linearized:
    """What the forward rule leaves to the backward one, besides arrays."""

    jaxpr: Jaxpr  # of the outputs, and then the residuals
    linear: Any  # the structure of the linear function, whose leaves are the residuals
    types: Any  # of its arguments


def call(
    flat: Flat, watched: Watched, watch: Watch, step: Step, sink: Sink | None
) -> tuple[list[Any], jax.Array | None]:
    """The outputs and, if there is no sink, the packed words of the undifferentiated call."""
    traced = step if isinstance(step, jax.core.Tracer) else None
    count, size = len(flat.inputs), len(flat.jaxpr.out_avals)

    def now(traced: Any) -> Step:
        return step if traced is None else traced

    def deliver(watched: Watched, traced: Any, measured: Measured, ids: jax.Array) -> Any:
        on = any_open(watched.gates(now(traced)))
        if sink is None or on is not False:
            packed = watched.pack(watched.completed(measured), ids)
            return packed if sink is None else _emit(watched.layout, sink, now(traced), on, packed)

    def primal(inputs: list[Any], traced: Any) -> tuple[list[Any], Any]:
        outputs, measured = watched.run(flat.jaxpr, inputs, now(traced), watched.gates(now(traced)))
        return outputs, deliver(watched, traced, measured, members(inputs, watched.weight_inputs))

    def forward(primals: list[Any], traced: Any) -> tuple[Any, Any]:
        # Differentiate only what the caller does: the rest may pass through a while loop.
        perturbed = [i for i, given in enumerate(primals) if given.perturbed]
        inputs, traced = [given.value for given in primals], traced and traced.value
        linearized = _linearized(flat, watched, inputs, perturbed)
        ahead = watch(linearized.jaxpr, None)
        gates = ahead.gates(now(traced))
        values, measured = ahead.run(linearized.jaxpr, inputs, now(traced), gates)
        ids = members(inputs, ahead.weight_inputs)
        packed = None if sink else _repacked(watched, ahead, measured, inputs)
        return (values[:size], packed), (linearized, values[size:], traced, measured, ids)

    def backward(saved: Any, cotangents: Any) -> tuple[Any, None]:
        linearized, residuals, traced, measured, ids = saved
        # Leave out the outputs that nobody differentiates: their zeros could meet an Inf.
        live = {i: c for i, c in enumerate(cotangents[0]) if not isinstance(c, SymbolicZero)}
        jaxpr, wanted = _transposed(linearized, residuals, live)
        both = watch(linearized.jaxpr, BackwardPass(jaxpr, len(residuals)))
        gates = both.gates(now(traced)) if sink else dict.fromkeys(both.gates(None), False)
        inputs = [*residuals, *live.values()]
        found, late = both.run(jaxpr, inputs, now(traced), gates, at=(BACKWARD_PASS,))
        if sink:
            deliver(both, traced, {**measured, **late}, ids)
        gradients = dict(zip(wanted, found, strict=True))
        return [gradients.get(i) for i in range(count)], None

    if not any(isinstance(x, jax.core.Tracer) for x in flat.inputs):
        return primal(flat.inputs, traced)
    envelope = jax.custom_vjp(primal)
    envelope.defvjp(forward, backward, symbolic_zeros=True)
    return envelope(flat.inputs, traced)


def _linearized(
    flat: Flat, watched: Watched, inputs: Sequence[Any], perturbed: Sequence[int]
) -> _Linearized:
    run = derivative.nudged(flat.jaxpr, watched.inventory, watched.config)

    def linearize(*inputs: Any) -> tuple[list[Any], Any]:
        def of(varied: dict[int, Any], nudge: jax.Array) -> list[Any]:
            return run([varied.get(i, value) for i, value in enumerate(inputs)], nudge)

        arguments = {i: inputs[i] for i in perturbed}, derivative.no_nudge()
        types.append(jax.tree.map(jax.typeof, arguments))
        return jax.linearize(of, *arguments)

    types: list[Any] = []
    jaxpr, (_, linear) = jax.make_jaxpr(linearize, return_shape=True)(*inputs)
    return _Linearized(jaxpr, jax.tree.structure(linear), types[0])


def _transposed(
    linearized: _Linearized, residuals: Sequence[Any], live: dict[int, Any]
) -> tuple[Jaxpr, list[int]]:
    """The backward pass, and the inputs whose gradients it gives."""

    def transpose(residuals: Sequence[Any], cotangents: list[Any]) -> list[Any]:
        linear = linearized.linear.unflatten(residuals)
        pick = lambda *tangents: [out for i, out in enumerate(linear(*tangents)) if i in live]
        gradients, _ = jax.linear_transpose(pick, *linearized.types)(cotangents)
        return jax.tree.leaves(gradients)

    return jax.make_jaxpr(transpose)(list(residuals), list(live.values())), sorted(
        linearized.types[0]
    )


def _repacked(
    watched: Watched, ahead: Watched, measured: Measured, inputs: Sequence[Any]
) -> jax.Array:
    """The forward rule's words, in the layout of the undifferentiated call."""
    if ahead.layout.entries != watched.layout.entries:
        raise ValueError(
            "Differentiation changes this function's forward matmuls, so fd.collect cannot return "
            "their records from under jax.grad. Use fd.value_and_grad or fd.instrument."
        )
    return ahead.pack(ahead.completed(measured), members(inputs, ahead.weight_inputs))


def _emit(layout: SnapshotLayout, sink: Sink, step: Any, on: Any, packed: jax.Array) -> None:
    has_step = step is not None

    def deliver(step: Any, packed: Any) -> None:
        try:
            parts = np.asarray(packed).reshape(-1, packed.shape[-1])
            sink(layout.records(parts, int(step) if has_step else None))
        except Exception as error:  # A lost record must not cost the run.
            _say(f"The records of {f'step {step}' if has_step else 'a call'} were lost: {error!r}")

    @jax.custom_batching.custom_vmap
    def send(step: Any, gate: Any, packed: jax.Array) -> None:
        callback = lambda: jax.debug.callback(deliver, step, packed)
        callback() if gate is None else lax.cond(gate, callback, lambda: None)

    @send.def_vmap
    def send_batch(size: int, batched: Sequence[Any], *arguments: Any) -> tuple[None, None]:
        if batched[0]:
            raise ValueError("step must be the same for every example: do not vmap over it.")
        return send(*arguments), None  # The examples become parts of one call.

    if axes := compat.manual_axes():
        on &= lax.axis_index(axes) == 0
    send(
        jnp.asarray(step if has_step else 0), None if on is True else on, lax.stop_gradient(packed)
    )


def _say(message: str) -> None:
    try:
        warnings.warn(message, stacklevel=2)
    except Warning:  # Under -W error, raising from a callback would end the run.
        print(f"fp8debug: {message}", file=sys.stderr)
