"""Traces a user's function to a flat jaxpr, and puts its results back together.

Arguments and results that are not arrays stay static. NNX objects are split into their state on the
way in, and what the function changed in them (BatchNorm statistics, RNG counts) is written back.
"""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.core
import numpy as np
from jax.ref import AbstractRef

from fp8debug import compat


@dataclasses.dataclass(frozen=True)
class Program:
    """A traced call. `jaxpr` takes `inputs`, and its outputs go to `finish`."""

    jaxpr: compat.Jaxpr
    inputs: list[Any]
    # The call's (args, kwargs), with each NNX object as its state and each array as an `Input`.
    layout: tuple[tuple[Any, ...], dict[str, Any]]
    # The function's own result as `ShapeDtypeStruct`s. Its leaves are the jaxpr's first outputs.
    result: Any
    finish: Callable[[Sequence[Any]], Any]
    nnx_argnums: frozenset[int]
    changed: tuple[str, ...]  # the paths of the NNX variables that make up the remaining outputs
    names: tuple[str, ...] = ()  # what the function calls its first positional arguments

    def argument(self, argnum: int, keyword: str = "params_argnum") -> Any:
        """A positional argument's part of `layout`."""
        arguments = self.layout[0]
        if not -len(arguments) <= argnum < len(arguments):
            raise ValueError(
                f"{keyword} is {argnum}, but the call has {len(arguments)} positional arguments. "
                "Pass the parameters by position, or closed-over ones as params=."
            )
        return arguments[argnum]


@dataclasses.dataclass(frozen=True)
class Input:
    """Stands where an array stood in the arguments."""

    index: int


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | jax.Ref)


def is_ref(value: Any) -> bool:
    """Whether a value, or a type, is that of a mutable array."""
    return isinstance(value, jax.Ref | AbstractRef)


def is_nnx_object(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")  # Whoever holds one has imported it.
    return nnx is not None and isinstance(value, nnx.Pytree)


def is_equinox_module(value: Any) -> bool:
    equinox = sys.modules.get("equinox")
    return equinox is not None and isinstance(value, equinox.Module)


def is_module(value: Any) -> bool:
    """Whether a callable holds its own parameters. Equinox's transforms are modules too."""
    is_own = is_equinox_module(value) and not hasattr(value, "__wrapped__")
    return is_nnx_object(value) or (is_own and any(map(is_array, jax.tree.leaves(value))))


def is_nnx_variable(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Variable)


def trace(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
) -> Program:
    """Traces `fn(*args, **kwargs)` without running it."""
    # A variable inside a `State` is plain data, but one that is an argument can be written to.
    variables = {id(arg) for arg in (*args, *(kwargs or {}).values()) if is_nnx_variable(arg)}
    is_mutable = lambda node: is_nnx_object(node) or id(node) in variables
    nodes, outer = jax.tree.flatten((tuple(args), dict(kwargs or {})), is_leaf=is_mutable)
    objects = {i: node for i, node in enumerate(nodes) if is_mutable(node)}
    states, merge = _split(objects)
    leaves, inner = jax.tree.flatten([states.get(i, node) for i, node in enumerate(nodes)])
    dynamic = [i for i, leaf in enumerate(leaves) if is_array(leaf)]

    def fill(arrays: Sequence[Any]) -> list[Any]:
        placed = dict(zip(dynamic, arrays, strict=True))
        return inner.unflatten([placed.get(i, leaf) for i, leaf in enumerate(leaves)])

    static_results: dict[int, Any] = {}

    def flat(*arrays: Any) -> tuple[Any, Any]:
        nodes = fill(arrays)
        copies = merge({i: nodes[i] for i in objects})
        before = _variables(copies)
        args, kwargs = outer.unflatten([copies.get(i, node) for i, node in enumerate(nodes)])
        result, tree = jax.tree.flatten(compat.nestable(fn)(*args, **kwargs))
        # An Equinox model that a step returns holds functions and Python's numbers.
        is_traced = lambda r: is_array(r) or isinstance(r, jax.core.Tracer)
        static_results.update({i: r for i, r in enumerate(result) if not is_traced(r)})
        result = [r if is_traced(r) or isinstance(r, int | float | complex) else 0 for r in result]
        return tree.unflatten(result), _changes(copies, before)

    inputs = [leaves[i] for i in dynamic]
    jaxpr, shapes = jax.make_jaxpr(flat, return_shape=True)(*inputs)
    if jax.process_count() > 1 and compat.is_eager() and any(map(compat.is_from_pmap, jaxpr.eqns)):
        raise ValueError(
            "Once traced, a pmap spans only this process's devices, so its collectives would leave "
            "out the others. Wrap the function inside the pmap, or use jax.jit with shardings."
        )

    def finish(outputs: Sequence[Any]) -> Any:
        outputs = [static_results.get(i, output) for i, output in enumerate(outputs)]
        result, changes = jax.tree.structure(shapes).unflatten(outputs)
        for i, state in changes.items():
            sys.modules["flax.nnx"].update(objects[i], state)
        return result

    layout = outer.unflatten(fill([Input(i) for i in range(len(dynamic))]))
    holds_nnx = lambda arg: any(map(is_nnx_object, jax.tree.leaves(arg, is_leaf=is_nnx_object)))
    nnx_argnums = frozenset(i for i, arg in enumerate(args) if holds_nnx(arg))
    spell = lambda path: jax.tree_util.keystr(path[1:-1], simple=True, separator="/")
    changed = tuple(spell(path) for path, _ in jax.tree.leaves_with_path(shapes[1]))
    return Program(jaxpr, inputs, layout, shapes[0], finish, nnx_argnums, changed, _names(fn))


def _names(fn: Callable[..., Any]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):  # Not every callable has a signature.
        return ()
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)


def _split(objects: dict[int, Any]) -> tuple[dict[int, Any], Callable[[Any], dict[int, Any]]]:
    """Splits the objects together, so that variables they share stay shared."""
    if not objects:
        return {}, lambda states: {}
    from flax import nnx

    # A hijax variable is one opaque value in a jaxpr, so a plain copy of it is traced.
    graph, state = nnx.split(nnx.with_vars(objects, hijax=False, allow_duplicates=True))
    states = {i: state[i] if i in state else nnx.State({}) for i in objects}
    return states, lambda states: nnx.merge(graph, nnx.State(states), copy=True)


def _variables(objects: dict[int, Any]) -> dict[tuple[Any, ...], list[Any]]:
    if not objects:
        return {}
    from flax import nnx

    return {path: jax.tree.leaves(v) for path, v in nnx.to_flat_state(nnx.state(objects))}


def _changes(objects: dict[int, Any], before: dict[tuple[Any, ...], list[Any]]) -> dict[int, Any]:
    """Only what changed is written back: NNX forbids writing to an object of an outer trace."""
    if not objects:
        return {}
    from flax import nnx

    changed = [
        (path, variable)
        for path, variable in nnx.to_flat_state(nnx.state(objects))
        if list(map(id, jax.tree.leaves(variable))) != list(map(id, before.get(path, [None])))
    ]
    return dict(nnx.from_flat_state(changed).items())
