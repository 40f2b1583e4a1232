"""Takes a call's packed words to a sink, through one `jax.debug.callback`."""

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import batching, mlir
from jax.typing import ArrayLike

from fp8debug import compat
from fp8debug.compat import Arrays
from fp8debug.numerics.record import Record
from fp8debug.watch.snapshot import SnapshotLayout, first_copy
from fp8debug.watch.steps import When

Sink = Callable[[list[Record]], object]


class Outlet:
    """A sink, and the ways to it. What the sink raises reaches the caller."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self._failures = sink, list[Exception]()
        # A program of its own, since one that holds a callback is never in the compilation cache.
        self._send = jax.jit(functools.partial(_send, self._receive_later), static_argnums=0)

    def send(self, layout: SnapshotLayout, when: When, words: jax.Array) -> None:
        """From inside a program."""
        _send(self._receive, layout, _as_bytes(when.step), jnp.asarray(when.rollbacks), words)

    def send_result(
        self, layout: SnapshotLayout, step: int | None, rollbacks: ArrayLike, words: jax.Array
    ) -> None:
        """From the host, which does not wait for the words."""
        if (own := first_copy(words)) is not None:
            with compat.without_mesh(), jax.transfer_guard("allow"):
                self._send(layout, _as_bytes(step), rollbacks, own)

    def raise_failure(self) -> None:
        """For the start of a call: at its end, an error would lose what the step had computed."""
        if self._failures:
            raise self._failures.pop(0)

    def _receive(self, step: int | None, read: Callable[[], list[Record]]) -> None:
        try:
            if records := read():
                self._sink(records)
        except Exception as error:
            lost = "a call" if step is None else f"step {step}"
            raise RuntimeError(f"The records of {lost} were lost: {error!r}") from error

    def _receive_later(self, step: int | None, read: Callable[[], list[Record]]) -> None:
        try:
            self._receive(step, read)
        except RuntimeError as failure:
            self._failures.append(failure)
            try:  # There may be no next call.
                warnings.warn(str(failure), stacklevel=2)
            except Warning:
                print(f"fp8debug: {failure}", file=sys.stderr)


def _as_bytes(step: int | jax.Array | None) -> np.ndarray | jax.Array:
    """A signed number of any length, so that it travels whole whatever JAX's integers hold."""
    if step is None or isinstance(step, int):
        return np.frombuffer(b"\0" if step is None else step.to_bytes(8, "little"), np.uint8)
    sign = jnp.where(step < 0, np.uint8(255), np.uint8(0))
    return jnp.append(lax.bitcast_convert_type(step, jnp.uint8), sign)


def _send(receive: Callable[..., None], layout: SnapshotLayout, *arrays: ArrayLike) -> None:
    def on_host(*arrays: ArrayLike) -> None:
        shard, label, rollbacks, words = map(np.array, arrays)
        step = int.from_bytes(label.tobytes(), "little", signed=True) if len(label) > 1 else None
        if not shard:  # All shards hold the same words. A conditional would make a GPU wait.
            calls = words.reshape(-1, words.shape[-1])
            receive(step, lambda: layout.records(calls, step, int(rollbacks)))

    shard = lax.axis_index(axes) if (axes := compat.manual_axes()) else np.int32(0)
    _send_p.bind(shard, *arrays, on_host=on_host)


def _at_once(*arrays: jax.Array, on_host: Callable[..., None]) -> Arrays:
    if first_copy(arrays[-1]) is not None:
        on_host(*arrays)
    return []


def _batch(arrays: Arrays, axes: Sequence[int], **params: object) -> tuple[Arrays, list[int]]:
    """The examples become parts of one call."""
    if axes[1] is not None:
        raise ValueError("step must be the same for every example: do not vmap over it.")
    return _send_p.bind(*arrays[:-1], jnp.moveaxis(arrays[-1], axes[-1], 0), **params), []


def _lower(ctx: mlir.LoweringRuleContext, *arrays: Any, on_host: Callable[..., None]) -> Any:
    if not compat.has_cpu_device():  # JAX's callback would put its arguments on one.
        return compat.lower_bare_callback(ctx, on_host, arrays)
    callback = functools.partial(jax.debug.callback, on_host)
    return mlir.lower_fun(lambda *arrays: callback(*arrays) or [])(ctx, *arrays)


# A primitive of our own, since `jax.checkpoint` would run a bare callback a second time.
_send_p = core.Primitive("fp8debug_send")
_send_p.multiple_results = True
_send_p.def_impl(_at_once)
_send_p.def_effectful_abstract_eval(lambda *_, **__: ([], {compat.DEBUG_EFFECT}))
batching.primitive_batchers[_send_p] = _batch
mlir.register_lowering(_send_p, _lower, cacheable=False)


def hold(words: jax.Array) -> None:
    """Uses a branch's words, for nothing. A differentiated scan drops a branch with no user."""
    _hold_p.bind(words)


_hold_p = core.Primitive("fp8debug_hold")
_hold_p.multiple_results = True
_hold_p.def_impl(lambda _: [])
_hold_p.def_effectful_abstract_eval(lambda _: ([], {compat.DEBUG_EFFECT}))
batching.primitive_batchers[_hold_p] = lambda arrays, _: (_hold_p.bind(*arrays), [])
mlir.register_lowering(_hold_p, lambda *_: [])
