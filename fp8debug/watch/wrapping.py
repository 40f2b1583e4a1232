"""A function with a config: from one call of it to its treated program."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer

from fp8debug import compat
from fp8debug.compat import Jaxpr
from fp8debug.config.rules import Config, Inspect, Watch
from fp8debug.config.schedule import Schedule
from fp8debug.numerics.statistics import BLOCKWISE, OF_VALUES
from fp8debug.program.ir import walker
from fp8debug.program.ir.tracing import Program, is_module, is_ref, trace
from fp8debug.program.matmuls.inventory import BackwardPass, Inventory
from fp8debug.program.matmuls.leaves import Argnums, Parameters
from fp8debug.watch import autodiff, jitted, scaling, steps
from fp8debug.watch.delivery import Outlet
from fp8debug.watch.derivative import Flat
from fp8debug.watch.jitted import Function
from fp8debug.watch.policy import quantizes
from fp8debug.watch.snapshot import Snapshot
from fp8debug.watch.steps import History, Step, When
from fp8debug.watch.watched import Watched

_MOST_PROGRAMS = 16  # kept for a function that is not jitted, but calls one that is


@dataclasses.dataclass(frozen=True, eq=False)
class Wrapping:
    """Each warning is given once."""

    fn: Function
    config: Config
    params: Any
    said: set[str] = dataclasses.field(default_factory=set)
    history: History = dataclasses.field(default_factory=History)
    compiled: dict[Hashable, Function] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(
                f"Expected a function such as model.apply, not {type(self.fn).__name__}."
            )

    @functools.cached_property
    def schedules(self) -> tuple[Schedule, ...]:
        found = (getattr(rule, "schedule", None) for rule in self.config.rules)
        return tuple(filter(None, dict.fromkeys(found)))

    @functools.cached_property
    def quantizes(self) -> bool:
        return quantizes(self.config)

    def when(self, step: Step) -> When:
        """Takes note of a call's step. One that its program would give out must fit JAX's types."""
        if not steps.fits_device(step) and (self._is_hooked or not compat.is_eager()):
            raise ValueError(
                f"step is {step}, and JAX's integers end at 2^32, so neither a traced hook nor a "
                "transformed call can be given it. Set jax_enable_x64, or count in larger units."
            )
        is_known = step is None or isinstance(step, int)
        choice = tuple([s.is_active(step) for s in self.schedules]) if is_known else None
        return When(steps.for_device(step), self.schedules, choice, self.history.note(step))

    @property
    def _is_hooked(self) -> bool:
        return any(isinstance(rule, Inspect) and not rule.on_host for rule in self.config.rules)

    def like_fn(self, run: Callable[..., Any], donate: bool = True) -> Callable[..., Any]:
        """`run(when, *args, **kwargs)` under the jit of `fn`, with a program for each choice."""
        program = jitted.like(self.fn, lambda *a, step, **k: run(step, *a, **k), donate)

        def call(when: When, /, *args: Any, **kwargs: Any) -> Any:
            with jax.transfer_guard("allow"):  # for the step, which comes from the host
                return program(*args, step=when, **kwargs)

        return call

    def trace(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], argnum: Argnums
    ) -> tuple[Program, Flat]:
        """A module as `fn` holds its own parameters."""
        if is_module(self.fn):
            program = trace(lambda module, *a, **k: module(*a, **k), (self.fn, *args), kwargs)
            return program, Flat.of(program, Parameters.of(program, 0, None))
        program = trace(self.fn, args, kwargs)
        return program, Flat.of(program, Parameters.of(program, argnum, self.params))

    def inventory(
        self, parameters: Parameters, jaxpr: Jaxpr, backward: BackwardPass | None = None
    ) -> Inventory:
        return Inventory.of(jaxpr, parameters, self.config.attention, self.config.kernels, backward)

    def watch(
        self, parameters: Parameters, jaxpr: Jaxpr, backward: BackwardPass | None = None
    ) -> Watched:
        return Watched.of(self.inventory(parameters, jaxpr, backward), self.config, self.warn)

    def warn(self, message: str) -> None:
        if message not in self.said:
            self.said.add(message)
            warnings.warn(message, stacklevel=2)

    def stateless(self, flat: Flat) -> Watched:
        """The treated call, for the transforms that carry no state."""
        watched = self.watch(flat.parameters, flat.jaxpr)
        scaling.check(watched.treated, None)
        return watched

    def send(self, flat: Flat, when: When, outlet: Outlet) -> list[Any]:
        """The call's outputs. Its records, and those of its derivative, go to the outlet."""
        mapped = compat.mapped_inputs(flat.inputs)
        if mapped and flat.parameters.by_input.keys().isdisjoint(mapped):
            # Examples that share their weights meet in one GEMM, and that is the one to treat.
            whole = lambda jaxpr, xs: self.send(Flat(jaxpr, xs, flat.parameters), when, outlet)
            return compat.outside_vmap(whole, flat.jaxpr, flat.inputs)
        watched, watch = self.stateless(flat), functools.partial(self.watch, flat.parameters)
        if self._depends_on_batch:
            _refuse_vmap(flat)
        return autodiff.call(flat, watched, watch, when, outlet)[0]

    @property
    def _depends_on_batch(self) -> bool:
        """Whether examples that are taken one by one do not add up to the batch."""
        watches = [rule for rule in self.config.rules if isinstance(rule, Watch)]
        is_plain = lambda stat: isinstance(stat, str) and stat in OF_VALUES and stat != BLOCKWISE
        adds_up = all("wgrad" not in w.tensors and all(map(is_plain, w.stats)) for w in watches)
        return len(watches) < len(self.config.rules) or not adds_up

    def collect(self, flat: Flat, when: When) -> tuple[list[Any], Snapshot]:
        if compat.is_eager() and flat.is_one_jit:
            return self._compiled(flat, when)
        watched, watch = self.stateless(flat), functools.partial(self.watch, flat.parameters)
        if self.quantizes:
            outputs, words = autodiff.call(flat, watched, watch, when, None)
        else:  # A derivative of it needs no treatment.
            outputs, words = autodiff.run(watched, flat.jaxpr, flat.inputs, when, None)
        return outputs, snapshot(watched, when, words)

    def _compiled(self, flat: Flat, when: When) -> tuple[list[Any], Snapshot]:
        """For what only calls a jitted function, as `pmap` and `functools.partial` do.

        Run one operation at a time, it would be slow, and would compile its loops on every call.
        """
        (eqn,), parameters = flat.jaxpr.jaxpr.eqns, flat.operands_as_parameters()
        key = *eqn.params.items(), *parameters.by_input.items(), parameters.closed_over

        def run(when: When, *inputs: Any) -> tuple[list[Any], Snapshot]:
            jaxpr = jax.make_jaxpr(lambda *inputs: compat.bind(eqn, inputs))(*inputs)
            return self.collect(Flat(jaxpr, list(inputs), parameters), when)

        if key not in self.compiled:
            donated = [i for i, flag in enumerate(eqn.params["donated_invars"], 1) if flag]
            self.compiled[key] = jax.jit(run, donate_argnums=donated)
            if len(self.compiled) > _MOST_PROGRAMS:
                del self.compiled[next(iter(self.compiled))]
        found: list[Snapshot] = []

        def visit(_index: int, _eqn: compat.Eqn, inputs: list[Any]) -> list[Any]:
            outputs, *found[:] = self.compiled[key](when, *inputs)
            return outputs

        return walker.walk(flat.jaxpr, flat.inputs, visit), found[0]


def _refuse_vmap(flat: Flat) -> None:
    """Raises if a `vmap` that lies beyond another transformation maps the data but no weight."""

    @jax.custom_batching.custom_vmap
    def check(arrays: dict[int, Any]) -> None:
        pass

    @check.def_vmap
    def _(size: int, batched: Sequence[Any], arrays: dict[int, Any]) -> tuple[None, None]:
        if not any(batched[0].get(i) for i in weights):
            raise ValueError(
                "A jit, loop or grad lies between vmap and this instrumented function, so it would "
                "see single examples, where the GEMMs take the batch. Instrument the function that "
                "holds the vmap, or put the vmap directly around this one."
            )
        return None, None

    weights, inputs = list(flat.parameters.by_input), enumerate(flat.inputs)
    check({i: lax.stop_gradient(x) for i, x in inputs if isinstance(x, Tracer) and not is_ref(x)})


def snapshot(watched: Watched, when: When, words: Any, state: Any = None) -> Snapshot:
    step = None if when.step is None else jnp.asarray(when.step)
    valid, rollbacks = jnp.asarray(steps.any_open(when.gates)), jnp.asarray(when.rollbacks)
    return Snapshot(valid, step, state, words, rollbacks, watched.layout)
