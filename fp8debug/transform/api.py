"""The public transforms."""

import contextlib
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fp8debug.compat import Jaxpr
from fp8debug.config.rules import Config, Inspect, Quantize, Rule, Watch, as_config
from fp8debug.ir.program import Program, is_module, is_nnx_variable, trace
from fp8debug.matmuls import sites as listing
from fp8debug.matmuls.geometry import BACKWARD
from fp8debug.matmuls.inventory import BackwardPass, Inventory
from fp8debug.matmuls.leaves import Argnums, Parameters
from fp8debug.matmuls.sites import Sites
from fp8debug.numerics.record import print_records
from fp8debug.transform import derivative, envelope, gradients, jitted, scaling
from fp8debug.transform.derivative import Flat
from fp8debug.transform.envelope import Sink
from fp8debug.transform.jitted import Function
from fp8debug.transform.scaling import Scaling
from fp8debug.transform.snapshot import Snapshot, members
from fp8debug.transform.treatment import treat
from fp8debug.transform.watched import Step, Watched, any_open, checked_step

AnyConfig = Config | Rule | None
_check_scaling, _next_scaling = scaling.check, scaling.updated


@dataclasses.dataclass(frozen=True)
class _Wrapping:
    """A function and a config. Each warning is given once."""

    fn: Function
    config: Config
    params: Any
    said: set[str] = dataclasses.field(default_factory=set)

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(
                f"Expected a function such as model.apply, not {type(self.fn).__name__}."
            )

    def trace(self, args: Sequence[Any], kwargs: Any, argnum: Argnums) -> tuple[Program, Flat]:
        """A module as `fn` holds its own parameters."""
        if is_module(self.fn):
            program = trace(lambda module, *a, **k: module(*a, **k), (self.fn, *args), kwargs)
            return program, Flat.of(program, Parameters.of(program, 0, None))
        program = trace(self.fn, args, kwargs)
        return program, Flat.of(program, Parameters.of(program, argnum, self.params))

    def inventory(
        self, flat: Flat, jaxpr: Jaxpr, backward: BackwardPass | None = None
    ) -> Inventory:
        return Inventory.of(
            jaxpr, flat.parameters, self.config.attention, self.config.kernels, backward
        )

    def watch(self, flat: Flat, jaxpr: Jaxpr, backward: BackwardPass | None = None) -> Watched:
        return Watched.of(self.inventory(flat, jaxpr, backward), self.config, self.warn)

    def warn(self, message: str) -> None:
        if message not in self.said:
            self.said.add(message)
            warnings.warn(message, stacklevel=2)

    def call(
        self, args: Sequence[Any], kwargs: Any, argnum: Argnums, step: Step, sink: Sink | None
    ) -> tuple[Any, Watched, Any]:
        """The function's result, and its packed words unless they go to a sink."""
        program, flat = self.trace(args, kwargs, argnum)
        watched = self.watch(flat, flat.jaxpr)
        _check_scaling(watched.treated, None)
        quantizes = any(isinstance(rule, Quantize) and rule.recipe for rule in self.config.rules)
        if quantizes or (sink and any_open(watched.gates(step)) is not False):
            outputs, packed = envelope.call(
                flat, watched, functools.partial(self.watch, flat), step, sink
            )
        else:  # A derivative of it needs no treatment.
            outputs, measured = watched.run(flat.jaxpr, flat.inputs, step, watched.gates(step))
            ids = members(flat.inputs, watched.weight_inputs)
            packed = None if sink else watched.pack(watched.completed(measured), ids)
        return program.finish(outputs), watched, packed


def _step_of(fn: Function, args: Any, kwargs: Any, step: Any, step_from: Function | None) -> Step:
    if step_from is None:
        return _own_step(fn, args, step)
    if step is not None:
        raise TypeError("The step comes from step_from=, so do not pass step= as well.")
    found = step_from(*args, **kwargs)
    return checked_step(found[...] if is_nnx_variable(found) else found)


def _check_step_from(step_from: Any) -> None:
    if step_from is not None and not callable(step_from):
        raise TypeError(
            "step_from is a function of the call's own arguments, such as "
            f"lambda state, batch: state.step; not {step_from!r}."
        )


def _own_step(fn: Function, args: Sequence[Any], step: Any) -> Any:
    """`step=` is ours, so it must not be one that `fn` was waiting for."""
    waiting: set[str] = set()
    with contextlib.suppress(TypeError, ValueError):  # Not every callable has a signature.
        signature = inspect.signature(fn)
        waiting = set(signature.parameters) - set(signature.bind_partial(*args).arguments)
    if step is not None and "step" in waiting - set(getattr(fn, "keywords", ())):
        raise TypeError(
            "The function has a parameter named step, and the keyword step= is fp8debug's. "
            "Pass the function's own by position, or bind it with functools.partial."
        )
    return checked_step(step)


def instrument(
    fn: Function,
    config: AnyConfig = None,
    sink: Sink | None = None,
    params_argnum: Argnums = 0,
    *,
    params: Any = None,
    step_from: Function | None = None,
) -> Function:
    """Wraps a model, a loss or a whole train step, so that it sends its records to a sink.

    If the function differentiates inside, or is differentiated, the backward tensors are seen too.
    Forward-mode `jax.jvp` is not supported. Callbacks are asynchronous: call
    `jax.effects_barrier()` before reading what the sink holds.

    Args:
        fn: The function, unedited. If it is jitted, so is the result.
        config: Its rules. By default, the default statistics are watched.
        sink: Called once for each logged call, with a list of records. By default they are printed.
        params_argnum: The argument, or several, that holds the parameters or the train state.
        params: The parameters, if `fn` closes over them. Or a name for each array of
            `params_argnum`, if that is a flat list.
        step_from: Reads the step from the function's own arguments.

    Returns:
        `fn` with one more keyword, `step=`.

    Example:
        >>> import jax, jax.numpy as jnp, fp8debug as fd
        >>> rows = []
        >>> model = fd.instrument(lambda p, x: x @ p["w"], sink=rows.extend)
        >>> _ = model({"w": jnp.eye(4)}, jnp.ones((2, 4)), step=0)
        >>> jax.effects_barrier()
        >>> [(record.layer, record.tensor) for record in rows]
        [('w', 'activation'), ('w', 'weight')]
    """
    wrapping = _Wrapping(fn, as_config(config), params)
    _check_step_from(step_from)
    if sink is not None and not callable(sink):
        raise TypeError(f"sink is a function of a list of records, such as rows.extend: {sink!r}.")
    send = lambda records: (print_records if sink is None else sink)(records)

    def instrumented(*args: Any, step: Any = None, **kwargs: Any) -> Any:
        step = _step_of(fn, args, kwargs, step, step_from)
        return wrapping.call(args, kwargs, params_argnum, step, send)[0]

    return jitted.like(fn, instrumented)


def collect(
    fn: Function,
    config: AnyConfig = None,
    params_argnum: Argnums = 0,
    *,
    params: Any = None,
    step_from: Function | None = None,
) -> Function:
    """Wraps a model, a loss or a whole train step, so that it returns its records too.

    There is no callback. The backward tensors are seen if the function differentiates inside.

    Args:
        fn: The function, unedited. If it is jitted, so is the result.
        config: Its rules. By default, the default statistics are watched.
        params_argnum: As for `instrument`.
        params: As for `instrument`.
        step_from: As for `instrument`.

    Returns:
        A function with one more keyword, `step=`, that returns `(fn's result, a Snapshot)`.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> model = fd.collect(lambda p, x: x @ p["w"])
        >>> y, snapshot = model({"w": 3 * jnp.eye(4)}, jnp.ones((2, 4)))
        >>> snapshot.records()[1].stats["cur_amax"]
        3.0
    """
    wrapping = _Wrapping(fn, as_config(config), params)
    _check_step_from(step_from)

    def collecting(*args: Any, step: Any = None, **kwargs: Any) -> tuple[Any, Snapshot]:
        step = _step_of(fn, args, kwargs, step, step_from)
        result, watched, packed = wrapping.call(args, kwargs, params_argnum, step, None)
        if not watched.layout.entries and _watches_only_backward(wrapping.config):
            wrapping.warn(
                "Nothing is recorded: the rules watch only backward tensors, and this function has "
                "none. Wrap the train step, or use fd.value_and_grad."
            )
        return result, _snapshot(watched, step, packed, None)

    return jitted.like(fn, collecting)


def _watches_only_backward(config: Config) -> bool:
    watching = (rule for rule in config.rules if isinstance(rule, Watch | Inspect))
    return set() < {tensor for rule in watching for tensor in rule.tensors} <= set(BACKWARD)


def value_and_grad(
    fn: Function,
    config: AnyConfig = None,
    argnums: Any = 0,
    has_aux: bool = False,
    params_argnum: Argnums | None = None,
    *,
    params: Any = None,
) -> Function:
    """Like `jax.value_and_grad`, with the records of all six tensors.

    A step that is not logged runs the plain program. The gradient of an NNX module is the `State`
    of its `Param`s, as `nnx.grad` gives it; that of an Equinox module is as `eqx.filter_grad`'s.

    Args:
        fn: The loss, unedited. If it is jitted, so is the result.
        config: Its rules. By default, the default statistics are watched.
        argnums: The arguments to differentiate, as integers or `nnx.DiffState`s.
        has_aux: Whether `fn` returns `(loss, aux)`.
        params_argnum: As for `instrument`. By default it is the first of `argnums`, unless that is
            a lone array after a tree.
        params: As for `instrument`.

    Returns:
        A function that returns `((value, grads), a Snapshot)`. It takes two more keywords: `step=`,
        and `scaling=` for delayed scaling's state.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> train = fd.value_and_grad(lambda p, x: (x @ p["w"]).sum())
        >>> (loss, grads), snapshot = train({"w": jnp.eye(4)}, jnp.ones((2, 4)), step=0)
        >>> [record.tensor for record in snapshot.records()]
        ['activation', 'weight', 'gradient']
    """
    wrapping = _Wrapping(fn, as_config(config), params)

    def differentiated(
        *args: Any, step: Any = None, scaling: Scaling | None = None, **kwargs: Any
    ) -> tuple[Any, Snapshot]:
        where = gradients.likely_params(args, argnums) if params_argnum is None else params_argnum
        step, (program, flat) = _own_step(fn, args, step), wrapping.trace(args, kwargs, where)
        gradients.check_loss(program, has_aux)
        wanted = gradients.differentiated_inputs(program, argnums)
        indices = sorted({leaf.index for leaf in jax.tree.leaves(wanted)})
        plain = derivative.nudged(flat.jaxpr, wrapping.inventory(flat, flat.jaxpr), wrapping.config)
        jaxpr = gradients.with_gradients(plain, flat.inputs, indices)
        watched = wrapping.watch(flat, jaxpr)
        _check_scaling(watched.treated, scaling)

        def run(gates: Any) -> Any:
            outputs, measured = watched.run(jaxpr, flat.inputs, step, gates, scaling)
            words = watched.completed(measured)
            state = scaling and _next_scaling(watched.treated, scaling, words, step)
            return outputs, watched.pack(words, ids), state

        gates, ids = watched.gates(step), members(flat.inputs, watched.weight_inputs)
        if isinstance(logged := any_open(gates), bool):
            outputs, packed, state = run(gates)
        else:
            on = dict.fromkeys(gates, True) if len(gates) == 1 else gates
            off = dict.fromkeys(gates, False)
            outputs, packed, state = lax.cond(logged, lambda: run(on), lambda: run(off))
        found = dict(zip(indices, outputs, strict=False))
        grads = jax.tree.map(lambda leaf: found[leaf.index], wanted)
        return (program.finish(outputs[len(indices) :]), grads), _snapshot(
            watched, step, packed, state
        )

    return jitted.like(fn, differentiated, donate=False)


def _snapshot(watched: Watched, step: Step, packed: jax.Array, state: Any) -> Snapshot:
    valid = jnp.asarray(any_open(watched.gates(step)))
    number = None if step is None else jnp.asarray(step, jnp.int32)
    return Snapshot(valid, number, state, packed, watched.layout)


def init_scaling(
    fn: Function,
    config: AnyConfig,
    *args: Any,
    params_argnum: Argnums = 0,
    params: Any = None,
    **kwargs: Any,
) -> Scaling:
    """Makes the first state of delayed scaling.

    Args:
        fn: The loss that `value_and_grad` will wrap.
        config: The same rules.
        *args: The loss's arguments, or their shapes.
        params_argnum: As for `instrument`.
        params: As for `instrument`.
        **kwargs: The loss's keyword arguments.

    Returns:
        Nested dictionaries of arrays, by site and operand.
    """
    wrapping = _Wrapping(fn, as_config(config), params)
    _, flat = wrapping.trace(args, kwargs, params_argnum)
    return scaling.initial(wrapping.watch(flat, flat.jaxpr).treated)


def sites(
    fn: Function,
    *args: Any,
    config: AnyConfig = None,
    params_argnum: Argnums = 0,
    params: Any = None,
    **kwargs: Any,
) -> Sites:
    """Lists the matmuls of a function that can be watched, without computing anything.

    Args:
        fn: A model, a loss or a whole train step.
        *args: Its arguments, which may be `ShapeDtypeStruct`s.
        config: If given, its rules are checked against the sites.
        params_argnum: As for `instrument`.
        params: As for `instrument`.
        **kwargs: The function's keyword arguments.

    Returns:
        A sequence of sites, with the other matmuls in `.skipped`, and the `.coverage`.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> found = fd.sites(lambda p, x: x @ p["w"], {"w": jnp.eye(4)}, jnp.ones((2, 4)))
        >>> found[0].name, found.coverage
        ('w', 1.0)
    """
    wrapping = _Wrapping(fn, as_config(config), params)
    _, flat = wrapping.trace(args, kwargs, params_argnum)
    inventory = wrapping.inventory(flat, flat.jaxpr)
    if config is not None:
        if wrapping.config.strict:
            listing.check(inventory, wrapping.warn, strict=True)
        treat(inventory.watchable, wrapping.config, wrapping.warn)
    return listing.describe(inventory)
