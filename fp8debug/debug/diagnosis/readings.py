"""One compiled run of the call as it is written, which brings back only small measurements."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.compat import Arrays
from fp8debug.debug.diagnosis.gauge import Gauge
from fp8debug.debug.diagnosis.state import Carry
from fp8debug.debug.rounding.reruns import Rerun, as_written, compiled
from fp8debug.program.call import Call
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import canonical, is_numeric
from fp8debug.program.processes import devices_of, from_each_process, on_host
from fp8debug.program.rewrite import Step, rewrite

_ByOutput = dict[int, jax.Array]
_FLOAT32 = np.dtype(np.float32)


@dataclasses.dataclass(frozen=True)
class Readings:
    gauges: dict[Gauge, list[np.ndarray]]  # none for an operation that did not run
    spoilt: set[int]  # the outputs that hold a NaN or +Inf
    masked: set[int]  # those that hold -Inf
    updates: dict[Carry, tuple[int, int]]  # how many elements should change, and how many did not
    kept: dict[int, jax.Array]  # the outputs that were asked for


class Checkup:
    def __init__(
        self,
        call: Call,
        gauges: Iterable[Gauge],
        states: Sequence[Carry],
        kept: Iterable[int],
    ) -> None:
        self.call, self.states, self.kept = call, states, list(kept)
        self.gauges = list(gauges)
        self._log: list[tuple[int, np.ndarray]] = []  # each reading after its gauge's number
        self._run = compiled(self._measured, call.graph)

    def __call__(self, inputs: Sequence[jax.Array]) -> Readings:
        self._log = []
        measured = self._run(self.call.jaxpr.consts, list(map(canonical, inputs)))
        flags, kept, counts = on_host(measured)
        jax.effects_barrier()
        # A callback runs in one process, or in a `shard_map` for each process's own shards.
        readings = collections.defaultdict[Gauge, list[np.ndarray]](list)
        for number, reading in itertools.chain(*from_each_process(self._log, devices_of(measured))):
            readings[self.gauges[number]].append(reading)
        spoilt, masked = ({i for i, pair in flags.items() if pair[k]} for k in range(2))
        updates = {s: (int(n), int(lost)) for s, (n, lost) in zip(self.states, counts, strict=True)}
        return Readings(readings, spoilt, masked, updates, kept)

    def _note(self, number: int, reading: jax.Array) -> None:
        self._log.append((number, np.asarray(reading)))

    def _measured(self, consts: Arrays, inputs: Arrays) -> tuple[_ByOutput, _ByOutput, Arrays]:
        call = self.call.with_values(inputs, consts)
        chains = frozenset[Path]().union(*(state.chain for state in self.states))
        numbers = collections.defaultdict[Path, list[int]](list)
        for number, gauge in enumerate(self.gauges):
            numbers[gauge.path].append(number)

        def gauged(step: Step[None], inputs: Arrays) -> Arrays:
            outputs = step.run(inputs)
            for number in numbers[step.path]:
                note = functools.partial(self._note, number)
                jax.debug.callback(note, self.gauges[number].read(inputs, outputs))
            return outputs

        def with_exact_updates(step: Step[None], inputs: Arrays) -> Arrays:
            is_exact = step.path in chains
            return step.run(inputs, _FLOAT32) if is_exact else as_written(step.eqn, inputs)

        outputs, _ = rewrite(call, Rerun(gauged))
        flags = {i: _badness(output) for i, output in enumerate(outputs) if is_numeric(output)}
        kept = {i: outputs[i] for i in self.kept}
        if not self.states:
            return flags, kept, []
        # The compiler computes what the two runs share only once.
        exact, _ = rewrite(call, Rerun(with_exact_updates, _FLOAT32))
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
