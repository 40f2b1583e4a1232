"""Emits a call's statistics through one callback, whether or not the call is differentiated.

The envelope is a `custom_vjp` around the whole function. Its primal emits the three forward
tensors, and its backward rule, which runs in the primal's place, emits all six.
"""

import contextlib
import dataclasses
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
from fp8debug.numerics.record import Record
from fp8debug.transform.snapshot import Layout
from fp8debug.transform.watched import PerSite, Watched, any_open

Sink = Callable[[list[Record]], Any]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Type:
    aval: Any

    @classmethod
    def of(cls, x: jax.Array) -> "_Type":
        return cls(jax.typeof(x))


def call(watched: Watched, step: Any, sink: Sink) -> list[Any]:
    """The program's outputs. A logged step also sends its records to the sink."""
    traced = step if isinstance(step, jax.core.Tracer) else None
    now = lambda traced: step if traced is None else traced
    if not (gates := watched.gates(step)) or any_open(gates) is False:
        return watched.run(watched.inputs, None, step, gates)[0]

    def emit(step: Any, forward: PerSite, cotangents: PerSite | None) -> None:
        packed = watched.pack(watched.words(forward, cotangents))
        _emit(watched.layout, sink, step, any_open(watched.gates(step)), packed)

    @jax.custom_vjp
    def envelope(inputs: list[Any], traced: Any) -> list[Any]:
        outputs, forward = watched.run(inputs, None, now(traced), watched.gates(now(traced)))
        emit(now(traced), forward, None)
        return outputs

    def forward(primals: list[Any], traced: Any) -> tuple[list[Any], Any]:
        # Differentiate only what the caller does: the rest may pass through a while loop.
        perturbed = tuple(i for i, primal in enumerate(primals) if primal.perturbed)
        inputs = [primal.value for primal in primals]
        traced = None if traced is None else traced.value

        def run(varied: dict[int, Any], slots: PerSite) -> tuple[list[Any], PerSite]:
            full = [varied.get(i, value) for i, value in enumerate(inputs)]
            return watched.run(full, slots, now(traced), watched.gates(now(traced)))

        arguments = {i: inputs[i] for i in perturbed}, watched.slots()
        outputs, linear, words = jax.linearize(run, *arguments, has_aux=True)
        return outputs, (linear, words, traced, jax.tree.map(_Type.of, arguments))

    def backward(saved: Any, cotangents: Sequence[Any]) -> tuple[Any, None]:
        linear, words, traced, types = saved
        # Leave out the outputs that nobody differentiates: their zeros could meet an Inf.
        live = [i for i, c in enumerate(cotangents) if not isinstance(c, SymbolicZero)]
        types = jax.tree.map(lambda t: t.aval, types, is_leaf=lambda t: isinstance(t, _Type))
        pick = lambda *tangents: [out for i, out in enumerate(linear(*tangents)) if i in live]
        gradients, slots = jax.linear_transpose(pick, *types)([cotangents[i] for i in live])
        emit(now(traced), words, slots)
        return [gradients.get(i) for i in range(count)], None

    count = len(watched.inputs)
    envelope.defvjp(forward, backward, symbolic_zeros=True)
    return envelope(watched.inputs, traced)


def _emit(layout: Layout, sink: Sink, step: Any, on: Any, packed: jax.Array) -> None:
    has_step = step is not None

    def deliver(step: Any, packed: Any) -> None:
        try:
            parts = np.asarray(packed).reshape(-1, packed.shape[-1])
            sink(layout.records(parts, int(step) if has_step else None))
        except Exception as error:  # A lost record must not cost the run, even under -W error.
            with contextlib.suppress(Warning):
                lost = f"step {step}" if has_step else "a call"
                warnings.warn(f"The records of {lost} were lost: {error!r}", stacklevel=1)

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
