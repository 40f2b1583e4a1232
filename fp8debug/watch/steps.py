"""Which step a call is, and whether it is logged: decided on the host wherever that can be."""

import contextlib
import dataclasses
import functools
import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug import compat
from fp8debug.config.schedule import LAST_STEP, Schedule
from fp8debug.program.call import Function
from fp8debug.program.ir.tracing import is_nnx_variable
from fp8debug.watch.forecast import Forecast

T = TypeVar("T")
Step = int | jax.Array | None  # an array only while it is traced
# Whether each schedule is active: a bool where that is known while tracing.
Gates = Mapping[Schedule, bool | jax.Array]
# The same once it is decided, in the order of a config's schedules.
Choice = tuple[bool | jax.Array, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class When:
    """A call's step as a program has it."""

    step: jax.Array | None
    schedules: tuple[Schedule, ...] = dataclasses.field(metadata={"static": True})
    choice: Choice | None = dataclasses.field(metadata={"static": True})  # if the host knows
    rollbacks: np.int32 | jax.Array  # as `History` counts them

    @property
    def gates(self) -> Gates:
        if self.choice is None:
            return {schedule: schedule.is_active(self.step) for schedule in self.schedules}
        return dict(zip(self.schedules, self.choice, strict=True))

    def branch(self, run: Callable[[Gates], T]) -> T:
        """`run` under one conditional at most. On a GPU, each makes the host wait."""
        gates = self.gates
        traced = {s: gate for s, gate in gates.items() if not isinstance(gate, bool)}
        if not traced:
            return run(gates)
        on = gates if len(traced) > 1 else {**gates, **dict.fromkeys(traced, True)}
        off = {**gates, **dict.fromkeys(traced, False)}
        # XLA:GPU in JAX 0.10 would turn a `cond` into an `if`, and replicate all of its results.
        index = lax.optimization_barrier(jnp.asarray(any_open(traced), jnp.int32))
        return lax.switch(index, [lambda: run(off), lambda: run(on)])


@dataclasses.dataclass
class History:
    """Counts how often the step goes back. A sink cannot, since it sees only the logged steps."""

    last: int = 0
    rollbacks: int = 0

    def note(self, step: Step) -> np.int32:
        """The count at this call. One that is only traced is no step of the training."""
        if not isinstance(step, int) or compat.is_staging():
            return np.int32(0)
        self.rollbacks += step < self.last
        self.last = step
        return np.int32(self.rollbacks)


def any_open(gates: Gates) -> bool | jax.Array:
    if any(gate is True for gate in gates.values()):
        return True
    return functools.reduce(operator.or_, gates.values(), False)


def stepped(
    fn: Function,
    step_from: Function | None,
    run: Callable[[Step, Sequence[object], dict[str, object]], T],
    own_result: Callable[[T], object] = lambda result: result,
) -> Callable[..., T]:
    """`run`, as a function of the arguments of `fn` and of `step=`. It runs on every step."""
    if step_from is not None and not callable(step_from):
        raise TypeError(
            "step_from is a function of the call's own arguments, such as "
            f"lambda state, batch: state.step; not {step_from!r}."
        )
    own = _place_of_own_step(fn)
    forecast = Forecast(fn) if compat.is_jit(fn) else None

    def call(*args: object, step: object = None, **kwargs: object) -> T:
        if step is not None and step_from is not None:
            raise TypeError("The step comes from step_from=, so do not pass step= as well.")
        if step is not None and len(args) <= own:
            raise TypeError(
                "The function has a parameter named step, and the keyword step= is fp8debug's. "
                "Pass the function's own by position, or bind it with functools.partial."
            )
        if step_from is None:
            return run(None if step is None else _checked(step), args, kwargs)
        counter = step_from(*args, **kwargs)
        result = run(
            step := _checked(forecast.value(counter) if forecast else counter), args, kwargs
        )
        if forecast and isinstance(step, int) and compat.is_eager():
            forecast.learn(args, kwargs, counter, step, own_result(result))
        return result

    return call


def _place_of_own_step(fn: Function) -> float:
    """With no more positional arguments than this, `fn` is waiting for a `step` of its own."""
    with contextlib.suppress(TypeError, ValueError):  # Not every callable has a signature.
        for place, parameter in enumerate(inspect.signature(fn).parameters.values()):
            if parameter.name == "step" and "step" not in getattr(fn, "keywords", ()):
                return math.inf if parameter.kind is parameter.KEYWORD_ONLY else place
    return -1


def _checked(step: Any) -> Step:
    if type(step) is not int:
        step = step[...] if is_nnx_variable(step) else step
        # Reading an array waits for the step that computes it.
        array = step if isinstance(step, jax.core.Tracer) else np.asarray(jax.device_get(step))
        if array.shape or array.dtype.kind not in "iu":
            raise TypeError(f"step must be one integer, traced or not; got {step!r}.")
        if isinstance(array, jax.core.Tracer):
            return array.astype(jnp.int32) if array.dtype.itemsize < 4 else array
        step = array.item()
    if not 0 <= step <= LAST_STEP:
        raise ValueError(f"step must be from 0 to {LAST_STEP}, not {step}.")
    return step


def for_device(step: Step) -> Any:
    """In the first type that holds it. Without x64, one past 2^32 loses its high bits."""
    if not isinstance(step, int):
        return step
    if step < 2**31:
        return np.int32(step)
    return np.int64(step) if jax.enable_x64.value else np.uint32(step % 2**32)


def fits_device(step: Step) -> bool:
    return not isinstance(step, int) or step < 2**32 or jax.enable_x64.value


def low_bits(step: jax.Array | None) -> jax.Array | None:
    """Enough to tell a step from those near it."""
    return None if step is None else jnp.asarray(step).astype(jnp.int32) & 0x7FFFFFFF
