"""One compiled run of the call as it is written, which brings back only what its gauges read."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fp8debug.compat import Arrays
from fp8debug.debug.chains import Chain, Passed, Seen
from fp8debug.debug.diagnosis.call import DiagnosedCall
from fp8debug.debug.diagnosis.targets import trials_of
from fp8debug.debug.rounding.reruns import Rerun, compiled
from fp8debug.debug.rounding.suspects import Switch
from fp8debug.debug.rounding.trials import Alter, Trials
from fp8debug.program.call import Call
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import canonical
from fp8debug.program.ir.precision import bind_on
from fp8debug.program.processes import devices_of, from_each_process, on_host, placed
from fp8debug.program.rewrite import Step, rewrite


@dataclasses.dataclass(frozen=True, eq=False)
class Gauge:
    """Reads an operation's operands and results, under `jit`, each time it runs, in each shard."""

    path: Path
    read: Callable[[Arrays, Arrays], jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class OutputGauge:
    """Reads the call and its outputs, under `jit`, and gives any number of readings."""

    read: Callable[[Call, Arrays], Arrays]


@dataclasses.dataclass(frozen=True, eq=False)
class ChainGauge:
    """The same as a `Gauge`, for several operations. It is read once the last has run."""

    chain: Chain
    read: Callable[[Seen], jax.Array]


AnyGauge = Gauge | ChainGauge | OutputGauge
_Values = Mapping[AnyGauge, list[np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Readings:
    """`readings[gauge]` is what a gauge read. It is empty for an operation that did not run."""

    call: DiagnosedCall  # on the values that were measured
    values: _Values
    outputs: Arrays
    measure: Callable[[Call], tuple[_Values, Arrays]]
    on_run: Callable[[], None]
    runs: int | None  # as `diagnose` was given it
    notes: tuple[str, ...] = ()  # why the values are not those that were given
    alterations: Mapping[Switch, Alter] = dataclasses.field(default_factory=dict)  # for `trials`

    @classmethod
    def of(
        cls,
        call: DiagnosedCall,
        gauges: Sequence[AnyGauge],
        runs: int | None,
        on_run: Callable[[], None],
    ) -> Self:
        return cls(call, {}, [], _measuring(call, gauges), on_run, runs).again({})

    def __getitem__(self, gauge: AnyGauge) -> list[np.ndarray]:
        return self.values.get(gauge, [])

    def again(self, changed: Mapping[int, ArrayLike]) -> Self:
        """Those of a run with other values for some inputs. They are placed as the old ones."""
        inputs = list(self.call.inputs)
        for i, array in changed.items():
            if isinstance(old := inputs[i], jax.Array) and old.committed:
                inputs[i] = placed(np.asarray(array), old.sharding)
            else:
                inputs[i] = jnp.asarray(array)
        call = self.call.with_values(inputs)
        self.on_run()
        values, outputs = self.measure(call)
        return dataclasses.replace(self, call=call, values=values, outputs=outputs)

    def noting(self, note: str) -> Self:
        return dataclasses.replace(self, notes=(*self.notes, note))

    @functools.cached_property
    def trials(self) -> Trials:
        """Runs of the wide reference on the same values. All checks share the one program."""
        return trials_of(self.call, self.alterations, self.on_run)


def _measuring(call: Call, gauges: Sequence[AnyGauge]) -> Callable[[Call], tuple[_Values, Arrays]]:
    """What reads the gauges for any values of the call's inputs. It compiles once."""
    at_the_end = [gauge for gauge in gauges if isinstance(gauge, OutputGauge)]
    by_path = collections.defaultdict[Path, list[tuple[int, Gauge | ChainGauge]]](list)
    for number, gauge in enumerate(gauges):
        if isinstance(gauge, Gauge):
            by_path[gauge.path].append((number, gauge))
        elif isinstance(gauge, ChainGauge):
            by_path[gauge.chain[-1].path].append((number, gauge))
    log: list[tuple[int, np.ndarray]] = []  # each reading after its gauge's number

    def note(number: int, reading: jax.Array) -> None:
        log.append((number, np.asarray(reading)))

    def program(consts: Arrays, inputs: Arrays) -> tuple[list[Arrays], Arrays]:
        seen: Seen = {}

        def gauged(step: Step[None], inputs: Arrays) -> Arrays:
            outputs = bind_on(call.graph.device, step.eqn, inputs)
            seen[step.path] = Passed(inputs, outputs)
            for number, gauge in by_path[step.path]:
                is_lone = isinstance(gauge, Gauge)
                reading = gauge.read(inputs, outputs) if is_lone else gauge.read(seen)
                jax.debug.callback(functools.partial(note, number), reading)
            return outputs

        traced = call.with_values(inputs, consts)
        outputs, _ = rewrite(traced, Rerun(gauged))
        return [gauge.read(traced, outputs) for gauge in at_the_end], outputs

    run = compiled(program, call.graph)

    def measure(call: Call) -> tuple[_Values, Arrays]:
        log.clear()
        measured, outputs = run(call.jaxpr.consts, list(map(canonical, call.inputs)))
        values = collections.defaultdict[AnyGauge, list[np.ndarray]](list)
        for gauge, readings in zip(at_the_end, on_host(measured), strict=True):
            values[gauge] += map(np.asarray, readings)
        jax.block_until_ready(outputs)
        jax.effects_barrier()
        # A callback runs in one process, or in a `shard_map` for each process's own shards.
        for number, reading in itertools.chain(
            *from_each_process(log, devices_of((measured, outputs)))
        ):
            values[gauges[number]].append(reading)
        return values, outputs

    return measure
