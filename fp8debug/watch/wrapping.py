"""A function with a config: from one call of it to its treated program."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer

from fp8debug import compat
from fp8debug.compat import Arrays, Jaxpr
from fp8debug.config.rules import Config, Inspect, Quantize, Watch, phases_of
from fp8debug.config.schedule import Schedule
from fp8debug.numerics.statistics import BLOCKWISE, OF_VALUES
from fp8debug.program.call import Call, Function
from fp8debug.program.ir.containers import is_one_jit
from fp8debug.program.ir.tracing import is_module, is_ref
from fp8debug.program.ir.walker import walk
from fp8debug.program.matmuls.inventory import BackwardPass, Matmuls
from fp8debug.program.matmuls.parameters import Argnums, Parameters
from fp8debug.watch import autodiff, jitted, scaling, steps
from fp8debug.watch.delivery import Outlet
from fp8debug.watch.instrumentation import Instrumentation
from fp8debug.watch.kv_cache import with_cache
from fp8debug.watch.policy import quantizes
from fp8debug.watch.scaling import Scaling
from fp8debug.watch.snapshot import Snapshot
from fp8debug.watch.steps import History, Step, When

T = TypeVar("T")
_MOST_PROGRAMS = 16  # kept for a function that is not jitted, but calls one that is


@dataclasses.dataclass(frozen=True, eq=False)
class Wrapping:
    """Each warning is given once."""

    fn: Function
    config: Config
    params: object
    said: set[str] = dataclasses.field(default_factory=set)
    history: History = dataclasses.field(default_factory=History)
    compiled: dict[Hashable, Callable[..., tuple[Arrays, Snapshot]]] = dataclasses.field(
        default_factory=dict
    )

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(
                f"Expected a function such as model.apply, not {type(self.fn).__name__}."
            )

    @functools.cached_property
    def schedules(self) -> tuple[Schedule, ...]:
        """Those of the rules that log."""
        kinds = (rule for rule in self.config.rules if isinstance(rule, Watch | Inspect | Quantize))
        logging = (rule for rule in kinds if not isinstance(rule, Quantize) or rule.when)
        return tuple(dict.fromkeys(rule.schedule for rule in logging))

    @functools.cached_property
    def quantizes(self) -> bool:
        return quantizes(self.config)

    def when(self, step: Step) -> When:
        """Takes note of a call's step. One that its program would give out must fit JAX's types."""
        if not steps.fits_device(step) and (self._reads_step or not compat.is_eager()):
            raise ValueError(
                f"step is {step}, and JAX's integers end at 2^32, so no traced hook, scheduled "
                "Quantize or transformed call can be given it. Set jax_enable_x64, or count in "
                "larger units."
            )
        is_known = step is None or isinstance(step, int)
        choice = tuple([s.is_active(step) for s in self.schedules]) if is_known else None
        return When(steps.for_device(step), self.schedules, choice, self.history.note(step))

    @property
    def _reads_step(self) -> bool:
        is_hooked = any(isinstance(r, Inspect) and not r.on_host for r in self.config.rules)
        return is_hooked or bool(phases_of(self.config).schedules)

    def like_fn(self, run: Callable[..., T], donate: bool = True) -> Callable[..., T]:
        """`run(when, *args, **kwargs)` under the jit of `fn`, with a program for each choice."""
        program = jitted.like(self.fn, lambda *a, step, **k: run(step, *a, **k), donate)

        def call(when: When, /, *args: object, **kwargs: object) -> T:
            with jax.transfer_guard("allow"):  # for the step, which comes from the host
                return program(*args, step=when, **kwargs)

        return call

    def trace(self, args: Sequence[object], kwargs: Mapping[str, object], argnum: Argnums) -> Call:
        """A module as `fn` holds its own parameters."""
        if is_module(self.fn):
            call = Call.of(lambda module, *a, **k: module(*a, **k), (self.fn, *args), kwargs)
            call = call.with_weights(0)
        else:
            call = Call.of(self.fn, args, kwargs).with_weights(argnum, self.params)
        return with_cache(call.lifted(), self.config.kv_cache)

    def matmuls(
        self, parameters: Parameters, jaxpr: Jaxpr, backward: BackwardPass | None = None
    ) -> Matmuls:
        """As `Call.matmuls`, with those that the config adds."""
        return Matmuls.of(jaxpr, parameters, self.config.attention, self.config.kernels, backward)

    def instrument(
        self, parameters: Parameters, jaxpr: Jaxpr, backward: BackwardPass | None = None
    ) -> Instrumentation:
        return Instrumentation.of(self.matmuls(parameters, jaxpr, backward), self.config, self.warn)

    def warn(self, message: str) -> None:
        if message not in self.said:
            self.said.add(message)
            warnings.warn(message, stacklevel=2)

    def stateless(self, call: Call) -> Instrumentation:
        """For the transforms that carry no state."""
        instrumentation = self.instrument(call.parameters, call.jaxpr)
        scaling.check(instrumentation.treated, None)
        return instrumentation

    def send(self, call: Call, when: When, outlet: Outlet) -> Arrays:
        """The call's outputs. Its records, and those of its derivative, go to the outlet."""
        mapped = compat.mapped_inputs(call.inputs)
        if mapped and call.parameters.by_input.keys().isdisjoint(mapped):
            # Examples that share their weights meet in one GEMM, and that is the one to treat.
            whole = lambda jaxpr, xs: self.send(Call(jaxpr, xs, call.parameters), when, outlet)
            return compat.outside_vmap(whole, call.jaxpr, call.inputs)
        plain, again = self.stateless(call), functools.partial(self.instrument, call.parameters)
        if self._depends_on_batch:
            _refuse_vmap(call)
        return autodiff.differentiable(call, plain, again, when, outlet)[0]

    @property
    def _depends_on_batch(self) -> bool:
        """Whether examples that are taken one by one do not add up to the batch."""
        watches = [rule for rule in self.config.rules if isinstance(rule, Watch)]
        is_plain = lambda stat: isinstance(stat, str) and stat in OF_VALUES and stat != BLOCKWISE
        adds_up = all("wgrad" not in w.tensors and all(map(is_plain, w.stats)) for w in watches)
        return len(watches) < len(self.config.rules) or not adds_up

    def collect(self, call: Call, when: When) -> tuple[Arrays, Snapshot]:
        if compat.is_eager() and is_one_jit(call.jaxpr.eqns):
            return self._compiled(call, when)
        plain, again = self.stateless(call), functools.partial(self.instrument, call.parameters)
        if self.quantizes:
            outputs, words = autodiff.differentiable(call, plain, again, when, None)
        else:  # A derivative of it needs no treatment.
            outputs, words = autodiff.run(call, plain, when, None)
        return outputs, snapshot(plain, when, words)

    def _compiled(self, call: Call, when: When) -> tuple[Arrays, Snapshot]:
        """For what only calls a jitted function, as `pmap` and `functools.partial` do.

        Run one operation at a time, it would be slow, and would compile its loops on every call.
        """
        (eqn,), parameters = call.jaxpr.eqns, _operands_as_parameters(call)
        key = *eqn.params.items(), *parameters.by_input.items(), parameters.closed_over

        def run(when: When, *inputs: jax.Array) -> tuple[Arrays, Snapshot]:
            jaxpr, _ = compat.traced(lambda *inputs: compat.bind(eqn, inputs), *inputs)
            return self.collect(Call(jaxpr, list(inputs), parameters), when)

        if key not in self.compiled:
            donated = [i for i, flag in enumerate(eqn.params["donated_invars"], 1) if flag]
            self.compiled[key] = jax.jit(run, donate_argnums=donated)
            if len(self.compiled) > _MOST_PROGRAMS:
                del self.compiled[next(iter(self.compiled))]
        found: list[Snapshot] = []

        def visit(_index: int, _eqn: compat.Eqn, inputs: Arrays) -> Arrays:
            outputs, *found[:] = self.compiled[key](when, *inputs)
            return outputs

        return walk(call.jaxpr, call.inputs, visit), found[0]


def _operands_as_parameters(call: Call) -> Parameters:
    """Which operands of its one equation are weights, and which are closed over."""
    body, given = call.jaxpr.jaxpr, call.parameters
    places = {id(var): place for place, var in enumerate(body.invars)}
    operands = dict(enumerate(map(id, body.eqns[0].invars)))
    weights = {i: given.by_input.get(places.get(var, -1)) for i, var in operands.items()}
    held = {*map(id, body.constvars), *(id(body.invars[i]) for i in given.closed_over)}
    return dataclasses.replace(
        given,
        by_input={i: leaf for i, leaf in weights.items() if leaf},
        closed_over=frozenset(i for i, var in operands.items() if var in held),
    )


def _refuse_vmap(call: Call) -> None:
    """Raises if a `vmap` that lies beyond another transformation maps the data but no weight."""

    @jax.custom_batching.custom_vmap
    def check(arrays: dict[int, jax.Array]) -> None:
        pass

    @check.def_vmap
    def _(
        size: int, batched: Sequence[dict[int, bool]], arrays: dict[int, jax.Array]
    ) -> tuple[None, None]:
        if not any(batched[0].get(i) for i in weights):
            raise ValueError(
                "A jit, loop or grad lies between vmap and this instrumented function, so it would "
                "see single examples, where the GEMMs take the batch. Instrument the function that "
                "holds the vmap, or put the vmap directly around this one."
            )
        return None, None

    weights, inputs = list(call.parameters.by_input), enumerate(call.inputs)
    check({i: lax.stop_gradient(x) for i, x in inputs if isinstance(x, Tracer) and not is_ref(x)})


def snapshot(
    instrumentation: Instrumentation,
    when: When,
    words: jax.Array | None,
    state: Scaling | None = None,
) -> Snapshot:
    assert words is not None
    step = None if when.step is None else jnp.asarray(when.step)
    valid, rollbacks = jnp.asarray(steps.any_open(when.gates)), jnp.asarray(when.rollbacks)
    return Snapshot(valid, step, state, words, rollbacks, instrumentation.layout)
