"""The public transforms."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fp8debug.config.rules import Config, Rule, as_config
from fp8debug.ir.program import Input, Program, is_array, is_nnx_object, trace
from fp8debug.matmuls import finder
from fp8debug.matmuls.finder import Argnums
from fp8debug.matmuls.sites import Sites, describe
from fp8debug.numerics.record import print_records
from fp8debug.transform import envelope, scaling
from fp8debug.transform.envelope import Sink
from fp8debug.transform.scaling import Scaling
from fp8debug.transform.snapshot import Snapshot
from fp8debug.transform.treatment import treat
from fp8debug.transform.watched import Watched, any_open, checked_step

Function = Callable[..., Any]
AnyConfig = Config | Rule | None
_check_scaling, _next_scaling = scaling.check, scaling.updated


def _traced(
    fn: Function, args: Sequence[Any], kwargs: Any, argnum: Argnums, params: Any
) -> tuple[Program, Argnums, Any]:
    """The program, and where its parameters are. An NNX module as `fn` holds its own."""
    if is_nnx_object(fn):
        return trace(lambda module, *a, **k: module(*a, **k), (fn, *args), kwargs), 0, None
    return trace(fn, args, kwargs), argnum, params


def _watcher(fn: Function, config: AnyConfig, params: Any) -> Callable[..., Watched]:
    if not callable(fn):
        raise TypeError(f"Expected a function such as model.apply, not {type(fn).__name__}.")
    rules, said = as_config(config), set()

    def warn_once(message: str) -> None:
        if message not in said:
            said.add(message)
            warnings.warn(message, stacklevel=2)

    def watch(args: Sequence[Any], kwargs: Any, argnum: Argnums) -> Watched:
        return Watched.of(*_traced(fn, args, kwargs, argnum, params), rules, warn_once)

    return watch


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


def _likely_params(args: Sequence[Any], argnums: Argnums) -> int:
    first = argnums if isinstance(argnums, int) else argnums[0]
    is_input = 0 < first < len(args) and is_array(args[first]) and not is_array(args[0])
    return 0 if is_input else first


def _like(fn: Function) -> Callable[[Function], Function]:
    def rename(wrapper: Function) -> Function:
        # Not `functools.wraps`: the wrapper's signature has keywords that `fn` lacks.
        wrapper.__name__ = wrapper.__qualname__ = getattr(fn, "__name__", type(fn).__name__)
        return wrapper

    return rename


def instrument(
    fn: Function,
    config: AnyConfig = None,
    sink: Sink | None = None,
    params_argnum: Argnums = 0,
    *,
    params: Any = None,
) -> Function:
    """`fn` with a `step=` keyword, sending each logged call's records to `sink` in one callback.

    Differentiated, it reports the backward tensors too. Forward-mode `jax.jvp` is not supported.
    Callbacks are asynchronous: call `jax.effects_barrier()` before reading what the sink holds.
    """
    watch = _watcher(fn, config, params)
    if sink is not None and not callable(sink):
        raise TypeError(f"sink is a function of a list of records, such as rows.extend: {sink!r}.")

    @_like(fn)
    def instrumented(*args: Any, step: Any = None, **kwargs: Any) -> Any:
        step, watched = _own_step(fn, args, step), watch(args, kwargs, params_argnum)
        _check_scaling(watched.sites, None)
        outputs = envelope.call(watched, step, print_records if sink is None else sink)
        return watched.program.finish(outputs)

    return instrumented


def collect(
    fn: Function, config: AnyConfig = None, params_argnum: Argnums = 0, *, params: Any = None
) -> Function:
    """`fn`, returning `(its result, a Snapshot)` of the forward tensors. There is no callback."""
    watch = _watcher(fn, config, params)

    @_like(fn)
    def collecting(*args: Any, step: Any = None, **kwargs: Any) -> tuple[Any, Snapshot]:
        step, watched = _own_step(fn, args, step), watch(args, kwargs, params_argnum)
        _check_scaling(watched.sites, None)
        gates = watched.gates(step)
        outputs, forward = watched.run(watched.inputs, None, step, gates)
        snapshot = _snapshot(watched, step, watched.pack(watched.words(forward, None)), None)
        return watched.program.finish(outputs), snapshot

    return collecting


def value_and_grad(
    fn: Function,
    config: AnyConfig = None,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    params_argnum: Argnums | None = None,
    *,
    params: Any = None,
) -> Function:
    """Like `jax.value_and_grad`, returning `((value, grads), a Snapshot)` of all six tensors.

    A step that is not logged runs the plain program. The gradient of an NNX module is the `State`
    of its `Param`s, as `nnx.grad` gives it. Delayed scaling's state goes in as `scaling=`.
    `params_argnum` defaults to the first of `argnums`, unless that is a lone array after a tree.
    """
    watch = _watcher(fn, config, params)

    @_like(fn)
    def differentiated(
        *args: Any, step: Any = None, scaling: Scaling | None = None, **kwargs: Any
    ) -> tuple[Any, Snapshot]:
        where = _likely_params(args, argnums) if params_argnum is None else params_argnum
        step, watched = _own_step(fn, args, step), watch(args, kwargs, where)
        _check_scaling(watched.sites, scaling)
        _check_loss(watched.program, has_aux)
        wanted = _differentiated_inputs(watched.program, argnums)
        inputs, held = watched.inputs, len(watched.program.jaxpr.consts)

        def run(gates: Any) -> Any:
            def loss(varied: dict[int, Any], slots: Any) -> tuple[Any, Any]:
                full = [varied.get(i - held, value) for i, value in enumerate(inputs)]
                outputs, forward = watched.run(full, slots, step, gates, scaling)
                return outputs[0], (outputs, forward)

            varied = {leaf.index: inputs[held + leaf.index] for leaf in jax.tree.leaves(wanted)}
            gradient = jax.grad(loss, (0, 1), has_aux=True)
            (gradients, slots), (outputs, forward) = gradient(varied, watched.slots())
            words = watched.words(forward, slots)
            state = scaling and _next_scaling(watched.sites, scaling, words, step)
            return outputs, gradients, watched.pack(words), state

        gates = watched.gates(step)
        if isinstance(logged := any_open(gates), bool):
            outputs, gradients, packed, state = run(gates)
        else:
            on = dict.fromkeys(gates, True) if len(gates) == 1 else gates
            off = dict.fromkeys(gates, False)
            outputs, gradients, packed, state = lax.cond(logged, lambda: run(on), lambda: run(off))
        gradients = jax.tree.map(lambda leaf: gradients[leaf.index], wanted)
        return (watched.program.finish(outputs), gradients), _snapshot(watched, step, packed, state)

    return differentiated


def _snapshot(watched: Watched, step: Any, packed: jax.Array, state: Any) -> Snapshot:
    valid = jnp.asarray(any_open(watched.gates(step)))
    step = None if step is None else jnp.asarray(step, jnp.int32)
    return Snapshot(valid, step, state, packed, watched.layout)


def _check_loss(program: Program, has_aux: bool) -> None:
    result = program.result
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    loss = result[0] if has_aux and is_pair else result
    is_scalar = isinstance(loss, jax.ShapeDtypeStruct) and not loss.shape
    if not is_scalar or has_aux != is_pair:
        raise TypeError(
            "The function must return a scalar loss or, with has_aux=True, a pair (loss, aux). "
            f"With has_aux={has_aux} it returned {jax.tree.map(jnp.shape, result)} (as shapes)."
        )


def _differentiated_inputs(program: Program, argnums: int | Sequence[int]) -> Any:
    """The gradients' pytree, with an `Input` at each leaf."""
    arguments = program.layout[0]

    def one(argnum: int) -> Any:
        if not -len(arguments) <= argnum < len(arguments):
            raise ValueError(
                f"argnums is {argnum}, but the call has {len(arguments)} positional arguments."
            )
        tree = arguments[argnum]
        if argnum % len(arguments) in program.nnx_argnums:
            from flax import nnx

            is_state = lambda node: isinstance(node, nnx.State)
            only_params = lambda node: nnx.filter_state(node, nnx.Param) if is_state(node) else node
            tree = jax.tree.map(only_params, tree, is_leaf=is_state)
        for leaf in jax.tree.leaves(tree):
            if not isinstance(leaf, Input):
                raise TypeError(f"Cannot differentiate with respect to {leaf!r}. Make it an array.")
        return tree

    return one(argnums) if isinstance(argnums, int) else tuple(map(one, argnums))


def init_scaling(
    fn: Function,
    config: AnyConfig,
    *args: Any,
    params_argnum: Argnums = 0,
    params: Any = None,
    **kwargs: Any,
) -> Scaling:
    """Delayed scaling's first state: nested dictionaries of arrays, by site and operand."""
    return scaling.initial(_watcher(fn, config, params)(args, kwargs, params_argnum).sites)


def sites(
    fn: Function,
    *args: Any,
    config: AnyConfig = None,
    params_argnum: Argnums = 0,
    params: Any = None,
    **kwargs: Any,
) -> Sites:
    """The matmuls of `fn` that can be watched, and in `.skipped` the others. Nothing is computed.

    The arguments may be `ShapeDtypeStruct`s. A `config` is checked against the sites.
    """
    rules = as_config(config)
    traced = _traced(fn, args, kwargs, params_argnum, params)
    matmuls = finder.find_matmuls(*traced, rules.attention, audit=True)
    if config is not None:
        treat(matmuls, rules, functools.partial(warnings.warn, stacklevel=2))
    return describe(matmuls)
