"""Knows the step that `step_from` will read next, without waiting for the device to compute it.

It never guesses. The function's jaxpr must show that an output is the step plus a constant, for
arguments of just these types, and the next call's step must be that very array.
"""

from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

from fp8debug.program.call import Call
from fp8debug.program.ir.expressions import Expressions

_Increments = Mapping[int, int]  # what each of some leaves of the result adds to the step


class Forecast:
    """For a function that `jax.jit` made, whose program follows from its arguments' types."""

    def __init__(self, fn: Callable[..., object]) -> None:
        self._fn = fn
        self._signature: list[object] = []
        self._increments: _Increments | None = None
        self._expected: list[tuple[jax.Array, int]] = []

    def value(self, counter: object) -> object:
        """The counter as an integer if that is known, and otherwise as it is."""
        for array, step in self._expected:
            if array is counter:
                return step
        return counter

    def learn(
        self,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        counter: object,
        step: int,
        result: object,
    ) -> None:
        """From a call whose `counter` was `step`."""
        leaves, tree = jax.tree_util.tree_flatten((args, kwargs))
        signature = [tree, *[_type_of(leaf, counter) for leaf in leaves]]
        self._expected = []
        if signature != self._signature:  # Tracing is worth it only for one that comes again.
            self._signature, self._increments = signature, None
            return
        if self._increments is None:
            self._increments = _increments(self._fn, args, kwargs, counter)
        if self._increments and step < 2**30:  # Beyond that the sum might wrap.
            outputs = jax.tree_util.tree_leaves(result)
            self._expected = [(outputs[i], step + more) for i, more in self._increments.items()]


def _type_of(leaf: object, counter: object) -> object:
    if (aval := getattr(leaf, "aval", None)) is not None:
        return (aval,) if leaf is counter else aval
    return (leaf.shape, leaf.dtype) if isinstance(leaf, np.ndarray) else (type(leaf), leaf)


def _increments(
    fn: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object], counter: object
) -> _Increments:
    call, flow = Call.of(fn, args, kwargs), Expressions()
    inputs = list(map(flow.argument, call.jaxpr.in_avals))
    steps = [x for x, given in zip(inputs, call.inputs, strict=True) if given is counter]
    outputs, found = flow.run(call.jaxpr, inputs), {}
    for place, output in enumerate(outputs[: len(jax.tree.leaves(call.signature.result))]):
        if output.primitive == "add" and output.aval.dtype.itemsize >= 4:
            step, more = sorted(output.inputs, key=lambda x: x not in steps)
            if step in steps and more.constant is not None and not output.aval.shape:
                found[place] = int(more.constant)
    return {place: more for place, more in found.items() if 0 <= more < 2**30}
