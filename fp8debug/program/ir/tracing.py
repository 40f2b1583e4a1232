"""Traces a user's function to a flat jaxpr, and puts its results back together.

Arguments and results that are not arrays stay static. NNX objects are split into their state on the
way in, and what the function changed in them (BatchNorm statistics, RNG counts) is written back.
"""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeGuard

import jax
import jax.core
import numpy as np
from jax.ref import AbstractRef

from fp8debug import compat
from fp8debug.compat import Arrays, Jaxpr

_ByPlace = dict[int, object]  # NNX objects or their states, by their place among the arguments
_Variables = dict[tuple[Hashable, ...], Arrays]  # by their paths


@dataclasses.dataclass(frozen=True)
class Signature:
    """How a function's arguments become a jaxpr's inputs, and its outputs the function's result."""

    # The positional arguments, with each NNX object as its state and each array as an `Input`.
    args: tuple[object, ...] = ()
    names: tuple[str, ...] = ()  # what the function calls the first of them
    nnx_argnums: frozenset[int] = frozenset()
    # The function's own result as `ShapeDtypeStruct`s. Its leaves are the jaxpr's first outputs.
    result: object = None
    changed: tuple[str, ...] = ()  # the paths of the NNX variables that are the remaining outputs
    finish: Callable[[Arrays], object] = list

    def argument(self, argnum: int, keyword: str = "params_argnum") -> object:
        if not -len(self.args) <= argnum < len(self.args):
            raise ValueError(
                f"{keyword} is {argnum}, but the call has {len(self.args)} positional arguments. "
                "Pass the parameters by position, or closed-over ones as params=."
            )
        return self.args[argnum]

    @property
    def input_paths(self) -> list[str]:
        named = zip(jax.tree.leaves(self.args), leaf_paths(self.args, "args"), strict=True)
        return [path for leaf, path in named if isinstance(leaf, Input)]

    @property
    def output_paths(self) -> list[str]:
        changed = (f"updated NNX variable {path}".rstrip() for path in self.changed)
        return [*leaf_paths(self.result, "output"), *changed]


@dataclasses.dataclass(frozen=True)
class Input:
    """Stands where an array stood in the arguments."""

    index: int


def leaf_paths(tree: object, root: str) -> list[str]:
    """A name for each leaf, written as Python would reach it: `args[0]['w']`."""
    return [root + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def is_array(value: object) -> TypeGuard[jax.Array]:
    return isinstance(value, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | jax.Ref)


def is_ref(value: object) -> bool:
    """Whether a value, or a type, is that of a mutable array."""
    return isinstance(value, jax.Ref | AbstractRef)


def is_nnx_object(value: object) -> bool:
    nnx = sys.modules.get("flax.nnx")  # Whoever holds one has imported it.
    return nnx is not None and isinstance(value, nnx.Pytree)


def is_equinox_module(value: object) -> bool:
    equinox = sys.modules.get("equinox")
    return equinox is not None and isinstance(value, equinox.Module)


def is_module(value: object) -> bool:
    """Whether a callable holds its own parameters. Equinox's transforms are modules too."""
    is_own = is_equinox_module(value) and not hasattr(value, "__wrapped__")
    return is_nnx_object(value) or (is_own and any(map(is_array, jax.tree.leaves(value))))


def is_nnx_variable(value: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Variable)


def trace(
    fn: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object] | None = None,
    instead: Arrays | None = None,
) -> tuple[Jaxpr, Arrays, Signature]:
    """Traces `fn(*args, **kwargs)` without running it. The arrays are the jaxpr's inputs.

    They are those of the arguments, unless others are given `instead`.
    """
    # A variable inside a `State` is plain data, but one that is an argument can be written to.
    variables = {id(arg) for arg in (*args, *(kwargs or {}).values()) if is_nnx_variable(arg)}
    is_mutable = lambda node: is_nnx_object(node) or id(node) in variables
    nodes, outer = jax.tree.flatten((tuple(args), dict(kwargs or {})), is_leaf=is_mutable)
    objects = {i: node for i, node in enumerate(nodes) if is_mutable(node)}
    states, merge = _split(objects)
    leaves, inner = jax.tree.flatten([states.get(i, node) for i, node in enumerate(nodes)])
    dynamic = [i for i, leaf in enumerate(leaves) if is_array(leaf)]

    def fill(arrays: Sequence[object]) -> list[object]:
        placed = dict(zip(dynamic, arrays, strict=True))
        return inner.unflatten([placed.get(i, leaf) for i, leaf in enumerate(leaves)])

    static_results: dict[int, object] = {}

    def flat(*arrays: jax.Array) -> tuple[object, _ByPlace]:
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

    inputs = [leaves[i] for i in dynamic] if instead is None else instead
    jaxpr, shapes = compat.traced(flat, *inputs)
    if jax.process_count() > 1 and compat.is_eager() and any(map(compat.is_from_pmap, jaxpr.eqns)):
        raise ValueError(
            "Once traced, a pmap spans only this process's devices, so its collectives would leave "
            "out the others. Wrap the function inside the pmap, or use jax.jit with shardings."
        )

    def finish(arrays: Arrays) -> object:
        outputs = [static_results.get(i, output) for i, output in enumerate(arrays)]
        result, changes = jax.tree.structure(shapes).unflatten(outputs)
        for i, state in changes.items():
            sys.modules["flax.nnx"].update(objects[i], state)
        return result

    layout, _ = outer.unflatten(fill([Input(i) for i in range(len(dynamic))]))
    holds_nnx = lambda arg: any(map(is_nnx_object, jax.tree.leaves(arg, is_leaf=is_nnx_object)))
    nnx_argnums = frozenset(i for i, arg in enumerate(args) if holds_nnx(arg))
    spell = lambda path: jax.tree_util.keystr(path[1:-1], simple=True, separator="/")
    changed = tuple(spell(path) for path, _ in jax.tree.leaves_with_path(shapes[1]))
    return jaxpr, inputs, Signature(layout, _names(fn), nnx_argnums, shapes[0], changed, finish)


def _names(fn: Callable[..., object]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):  # Not every callable has a signature.
        return ()
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)


def _split(objects: _ByPlace) -> tuple[_ByPlace, Callable[[_ByPlace], _ByPlace]]:
    """Splits the objects together, so that variables they share stay shared."""
    if not objects:
        return {}, lambda states: {}
    from flax import nnx

    # A hijax variable is one opaque value in a jaxpr, so a plain copy of it is traced.
    graph, state = nnx.split(nnx.with_vars(objects, hijax=False, allow_duplicates=True))
    states: _ByPlace = {i: state[i] if i in state else nnx.State({}) for i in objects}
    return states, lambda states: nnx.merge(graph, nnx.State(states), copy=True)


def _variables(objects: _ByPlace) -> _Variables:
    if not objects:
        return {}
    from flax import nnx

    return {path: jax.tree.leaves(v) for path, v in nnx.to_flat_state(nnx.state(objects))}


def _changes(objects: _ByPlace, before: _Variables) -> _ByPlace:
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
