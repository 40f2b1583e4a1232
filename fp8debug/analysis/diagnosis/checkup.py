"""One compiled run of the call as it is written, which brings back only small measurements."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug import compat
from fp8debug.analysis.diagnosis.examination import Gauge
from fp8debug.analysis.diagnosis.state import Carry
from fp8debug.analysis.replay import Subject, canonical
from fp8debug.analysis.rounding.evaluate import (
    Arrays,
    Lanes,
    as_written,
    compiled,
    evaluate,
)
from fp8debug.analysis.rounding.precision import unrounded
from fp8debug.compat import Eqn
from fp8debug.ir.values import is_inexact
from fp8debug.ir.walker import Path

_ByOutput = dict[int, jax.Array]
_FLOAT32 = np.dtype(np.float32)


@dataclasses.dataclass(frozen=True)
class Readings:
    gauges: dict[Gauge, list[np.ndarray]]  # none for an operation that did not run
    spoilt: set[int]  # the outputs that hold a NaN or +Inf
    masked: set[int]  # those that hold -Inf
    updates: dict[Carry, tuple[int, int]]  # how many elements should change, and how many did not
    kept: dict[int, np.ndarray]  # the outputs that were asked for


class Checkup:
    def __init__(
        self,
        subject: Subject,
        gauges: Iterable[Gauge],
        states: Sequence[Carry],
        kept: Iterable[int],
    ) -> None:
        self.jaxpr, self.states, self.kept = subject.program.jaxpr, states, list(kept)
        self.gauges = collections.defaultdict[Path, list[Gauge]](list)
        for gauge in gauges:
            self.gauges[gauge.path].append(gauge)
        self._log = collections.defaultdict[Gauge, list[np.ndarray]](list)
        self._run = compiled(self._measured, subject.graph)

    def __call__(self, inputs: Sequence[jax.Array]) -> Readings:
        self._log = collections.defaultdict(list)
        measured = self._run(self.jaxpr.consts, list(map(canonical, inputs)))
        flags, kept, counts = jax.device_get(measured)
        jax.effects_barrier()
        spoilt, masked = ({i for i, pair in flags.items() if pair[k]} for k in range(2))
        updates = {s: (int(n), int(lost)) for s, (n, lost) in zip(self.states, counts, strict=True)}
        return Readings(self._log, spoilt, masked, updates, kept)

    def _note(self, gauge: Gauge, reading: jax.Array) -> None:
        self._log[gauge].append(np.asarray(reading))

    def _measured(self, consts: Arrays, inputs: Arrays) -> tuple[_ByOutput, _ByOutput, Arrays]:
        jaxpr = compat.closed(self.jaxpr, consts)
        chains = frozenset[Path]().union(*(state.chain for state in self.states))

        def gauged(path: Path, eqn: Eqn, inputs: Arrays, lanes: Lanes) -> Arrays:
            outputs = compat.bind(eqn, inputs)
            for gauge in self.gauges.get(path, ()):
                note = functools.partial(self._note, gauge)
                jax.debug.callback(note, gauge.read(inputs, outputs))
            return outputs

        def with_exact_updates(path: Path, eqn: Eqn, inputs: Arrays, lanes: Lanes) -> Arrays:
            return unrounded(eqn, inputs, _FLOAT32) if path in chains else as_written(eqn, inputs)

        outputs, _ = evaluate(jaxpr, inputs, gauged)
        flags = {i: _badness(output) for i, output in enumerate(outputs) if is_inexact(output)}
        kept = {i: outputs[i] for i in self.kept}
        if not self.states:
            return flags, kept, []
        # The compiler computes what the two runs share only once.
        exact, _ = evaluate(jaxpr, inputs, with_exact_updates, _FLOAT32)
        pairs = ((state.argument, state.output) for state in self.states)
        return flags, kept, [_unchanged(inputs[i], outputs[j], exact[j]) for i, j in pairs]


def _badness(array: jax.Array) -> jax.Array:
    array = abs(array) if jnp.iscomplexobj(array) else array.astype(jnp.result_type(float))
    return jnp.stack([(~(array < jnp.inf)).any(), (array == -jnp.inf).any()])


def _unchanged(old: jax.Array, new: jax.Array, exact: jax.Array) -> jax.Array:
    old, new = old.astype(jnp.float32), new.astype(jnp.float32)
    should_change = abs(exact - old) > 2.0**-22 * abs(old)
    counted = should_change, should_change & (new == old)
    return jnp.stack([jnp.sum(mask, dtype=jnp.uint32) for mask in counted])
