"""The public transforms."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from fp8debug import compat
from fp8debug.compat import Arrays
from fp8debug.config.rules import Config, ConfigRule, Inspect, Watch, as_config
from fp8debug.program.call import Function
from fp8debug.program.derivative import with_gradients
from fp8debug.program.matmuls import sites as listing
from fp8debug.program.matmuls.geometry import BACKWARD
from fp8debug.program.matmuls.parameters import Argnums
from fp8debug.program.matmuls.sites import Sites
from fp8debug.report.printer import Printer
from fp8debug.watch import jitted, scaling, shadows, steps
from fp8debug.watch.argnums import Differentiated, check_loss, differentiated_inputs, likely_params
from fp8debug.watch.delivery import Outlet, Sink
from fp8debug.watch.policy import needing_gradients
from fp8debug.watch.scaling import Scaling
from fp8debug.watch.snapshot import Snapshot, SnapshotLayout, members
from fp8debug.watch.steps import Gates, Step, When
from fp8debug.watch.treatment import treat
from fp8debug.watch.wrapping import Wrapping, snapshot

T = TypeVar("T")
AnyConfig = Config | ConfigRule | None
_check_scaling, _next_scaling = scaling.check, scaling.updated


class _Collector:
    """Runs a call as the host sees fit, and gives its snapshot too."""

    def __init__(self, wrapping: Wrapping, argnum: Argnums) -> None:
        self._wrapping, self._argnum = wrapping, argnum
        self.treated = wrapping.like_fn(self._collect)
        self._layout: SnapshotLayout | None = None

    def _collect(self, when: When, /, *args: object, **kwargs: object) -> tuple[Any, Snapshot]:
        call = self._wrapping.trace(args, kwargs, self._argnum)
        outputs, found = self._wrapping.collect(call, when)
        return call.signature.finish(outputs), found

    def leaves_alone(self, when: When) -> bool:
        """Whether the user's own function will do."""
        is_idle = when.choice is not None and True not in when.choice
        return is_idle and not self._wrapping.quantizes and compat.is_eager()

    def untreated(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        """The function's own result. The first call checks the rules all the same."""
        fn = self._wrapping.fn
        if self._layout is None:
            call = self._wrapping.trace(args, kwargs, self._argnum)
            self._layout = self._wrapping.stateless(call).layout
            if not hasattr(fn, "lower"):  # Nothing keeps its trace, so its Python would run again.
                return call.signature.finish(call.execute(donates=True))
        return fn(*args, **kwargs)

    def blank(self, when: When) -> Snapshot:
        assert self._layout
        arrays: Any = np.False_, when.step, None, np.zeros(self._layout.size, np.int32)
        return Snapshot(*arrays, when.rollbacks, self._layout)  # pyright: ignore


def _with_step(found: Snapshot, step: Step) -> Snapshot:
    """One that JAX's integers cannot hold is put back on the host."""
    return found if steps.fits_device(step) else dataclasses.replace(found, step=np.int64(step))  # pyright: ignore


def instrument(
    fn: Callable[..., T],
    config: AnyConfig = None,
    sink: Sink | None = None,
    params_argnum: Argnums = 0,
    *,
    params: object = None,
    step_from: Function | None = None,
) -> Callable[..., T]:
    """Wraps a model, a loss or a whole train step, so that it sends its records to a sink.

    If the function differentiates inside, or is differentiated, the backward tensors are seen too.
    A call that is not logged runs `fn` itself, if its step is not traced and nothing is quantized.
    Forward-mode `jax.jvp` is not supported. Callbacks are asynchronous: call
    `jax.effects_barrier()` before reading what the sink holds.

    What a call runs depends on where the step is known:

    - On the host: a logged step is a second program, one for each set of schedules that meet. It
      holds no callback, so JAX's persistent compilation cache keeps it.
    - Traced, inside your own `jit`: one program holds both under a conditional. With several
      schedules, a logged step has one more for each tensor.
    - Traced, under your own `grad`: there are two conditionals. Unless the function is quantized or
      has effects, your passes stay as they are, and a logged step runs them again to measure them.

    A function that is not jitted runs its logged steps one operation at a time, unless it only
    calls one that is. A jitted one keeps its static arguments, shardings and donations. The first
    call checks the rules, logged or not. If a sink raises, you get a warning, and the next call
    raises the error before it runs; inside your own `jit`, the call itself raises it.

    A step may be up to 2^53, or what its dtype holds if it is traced, and may stall, jump or go
    back. Reading it from the device makes the host wait for the step before, unless a `jax.jit`
    function returns the counter plus a constant and its arguments keep their types.

    A wrapped train step has backward tensors only for the layers that its own gradient reaches. A
    frozen layer's wgrad and the first layer's dgrad are computed for you, unless the layer has a
    derivative of its own. Under `jax.grad`, as with `value_and_grad`, what follows every watched
    layer is differentiated: put `stop_gradient` between a frozen layer and a `while` loop or a
    callback. What remat recomputes counts once. To watch a GEMM's result, it is run a second time,
    since another reader would change how XLA fuses and rounds the first.

    Examples that `jax.vmap` maps around the wrapper are one tensor. Around `collect`, each is a
    microbatch. To differentiate a wrapped loss with `nnx.grad`, bind `step` with
    `functools.partial`. Call a wrapped module inside the function that is jitted or differentiated.

    Args:
        fn: The function, unedited. If it is jitted, so is the result.
        config: Its rules. By default, the default statistics are watched.
        sink: Called with a list of records for each logged call, and again for its derivative. By
            default it is a `Printer`.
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
    wrapping = Wrapping(fn, as_config(config), params)
    collector = _Collector(wrapping, params_argnum)
    if sink is not None and not callable(sink):
        raise TypeError(f"sink is a function of a list of records, such as rows.extend: {sink!r}.")
    outlet = Outlet(Printer() if sink is None else sink)

    def send(when: When, /, *args: object, **kwargs: object) -> Any:
        call = wrapping.trace(args, kwargs, params_argnum)
        return call.signature.finish(wrapping.send(call, when, outlet))

    sending = wrapping.like_fn(send)

    def instrumented(step: Step, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        outlet.raise_failure()
        if collector.leaves_alone(when := wrapping.when(step)):
            return collector.untreated(args, kwargs)
        if isinstance(step, jax.Array) or not compat.is_eager():
            # Our own jit would hide a vmap.
            return (send if compat.is_vmapping() else sending)(when, *args, **kwargs)
        result, found = collector.treated(when, *args, **kwargs)
        if steps.any_open(when.gates):
            outlet.send_result(found._layout, step, when.rollbacks, found._words)
        return result

    return jitted.in_front_of(fn, steps.stepped(fn, step_from, instrumented))


def collect(
    fn: Callable[..., T],
    config: AnyConfig = None,
    params_argnum: Argnums = 0,
    *,
    params: object = None,
    step_from: Function | None = None,
) -> Callable[..., tuple[T, Snapshot]]:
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
    wrapping = Wrapping(fn, as_config(config), params)
    collector = _Collector(wrapping, params_argnum)

    def collecting(
        step: Step, args: Sequence[object], kwargs: dict[str, object]
    ) -> tuple[T, Snapshot]:
        if collector.leaves_alone(when := wrapping.when(step)):
            return collector.untreated(args, kwargs), _with_step(collector.blank(when), step)
        result, found = collector.treated(when, *args, **kwargs)
        if not found._layout.entries and _watches_only_backward(wrapping.config):
            wrapping.warn(
                "Nothing is recorded: the rules watch only backward tensors, and this function has "
                "none. Wrap the train step, or use fd.value_and_grad."
            )
        return result, _with_step(found, step)

    return jitted.in_front_of(fn, steps.stepped(fn, step_from, collecting, lambda both: both[0]))


def _watches_only_backward(config: Config) -> bool:
    watching = (rule for rule in config.rules if isinstance(rule, Watch | Inspect))
    return set() < {tensor for rule in watching for tensor in rule.tensors} <= set(BACKWARD)


def value_and_grad(
    fn: Function,
    config: AnyConfig = None,
    argnums: Differentiated = 0,
    has_aux: bool = False,
    params_argnum: Argnums | None = None,
    *,
    params: object = None,
) -> Callable[..., tuple[tuple[Any, Any], Snapshot]]:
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
    wrapping = Wrapping(fn, as_config(config), params)

    def differentiate(
        when: When, /, *args: object, scaling: Scaling | None = None, **kwargs: object
    ) -> tuple[tuple[object, object], Snapshot]:
        where = likely_params(args, argnums) if params_argnum is None else params_argnum
        call = wrapping.trace(args, kwargs, where)
        check_loss(call, has_aux)
        wanted = differentiated_inputs(call, argnums)
        indices = sorted({leaf.index for leaf in jax.tree.leaves(wanted)})
        reached = needing_gradients(wrapping.matmuls(call.parameters, call.jaxpr), wrapping.config)
        both, size = with_gradients(call, indices, reached), len(call.jaxpr.out_avals)
        instrumentation = wrapping.instrument(both.parameters, both.jaxpr)
        _check_scaling(instrumentation.treated, scaling)

        def run(gates: Gates) -> tuple[Arrays, jax.Array, Scaling | None]:
            figures = shadows.figures(instrumentation, both, when.step, gates, scaling)
            outputs, measured = instrumentation.run(both, when.step, gates, scaling, figures)
            words, step = instrumentation.completed(measured), steps.low_bits(when.step)
            phase = instrumentation.phase(when.step)
            state = scaling and _next_scaling(instrumentation.treated, scaling, words, step, phase)
            weights = [call.inputs[i] for i in instrumentation.weight_inputs]
            return outputs, instrumentation.pack(words, members(weights)), state

        outputs, words, state = when.branch(run)
        found = dict(zip(indices, outputs[size:], strict=True))
        grads = jax.tree.map(lambda leaf: found[leaf.index], wanted)
        value = call.signature.finish(outputs[:size])
        return (value, grads), snapshot(instrumentation, when, words, state)

    program = wrapping.like_fn(differentiate, donate=False)

    def differentiated(step: Step, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        result, found = program(wrapping.when(step), *args, **kwargs)
        return result, _with_step(found, step)

    return jitted.in_front_of(fn, steps.stepped(fn, None, differentiated), donate=False)


def init_scaling(
    fn: Function,
    config: AnyConfig,
    *args: object,
    params_argnum: Argnums = 0,
    params: object = None,
    **kwargs: object,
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
    wrapping = Wrapping(fn, as_config(config), params)
    call = wrapping.trace(args, kwargs, params_argnum)
    return scaling.initial(wrapping.instrument(call.parameters, call.jaxpr).treated)


def sites(
    fn: Function,
    *args: object,
    config: AnyConfig = None,
    params_argnum: Argnums = 0,
    params: object = None,
    **kwargs: object,
) -> Sites:
    """Lists the matmuls of a function that can be watched, without computing anything.

    A site is a `dot_general`, a `ragged_dot`, a convolution or a known kernel that contracts a
    weight with an activation. In a train state, the optimizer's part holds no weights. If the first
    argument is multiplied with another and their names say that it is the batch, as in `fn(x,
    params)`, the other holds the weights; if only the program's form says so, that is an error. A
    tuple, as in `params_argnum=(0,)`, is taken as it is.

    - Nested scans give names such as `up@3.1`. A weight that is used again has its own wgrad as
      `proj#1`. The same path in a later argument of `params_argnum` is `arg1/proj`.
    - One weight in every iteration of a loop is one site. Its `wgrad_partial` then says that its
      wgrad describes the parts and not their sum, as it does under a gradient penalty.
    - A tied embedding is the head, and its wgrad leaves out the lookup's share.
    - LoRA's base and its two factors are three sites, but `W + A @ B` takes the name of `W`.
    - Experts are one site. No block or scale spans two of them, and rows past the last group count
      for nothing. A convolution's blocks run along its input channels.
    - In attention's two products, the right operand is the "weight".

    These matmuls are skipped, besides those of unknown kernels and unknown weights:

    - A backward one that fits several sites equally. `value_and_grad` may tell them apart.
    - One in the test of a `while` loop, or in a loop whose examples end apart under `vmap`.
    - One in a branch or loop that only some shards take, and one in float64.
    - Attention's and an optimizer's, which do not count against the coverage.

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
    wrapping = Wrapping(fn, as_config(config), params)
    call = wrapping.trace(args, kwargs, params_argnum)
    matmuls = wrapping.matmuls(call.parameters, call.jaxpr)
    if config is not None:
        if wrapping.config.strict:
            listing.check(matmuls, wrapping.warn, strict=True)
        treat(matmuls.watchable, wrapping.config, wrapping.warn)
    return listing.describe(matmuls)
