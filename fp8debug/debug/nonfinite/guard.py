"""`guard`: stops a long run at its first bad step, with that step's inputs and the origin."""

import dataclasses
import functools
import itertools
import os
import pathlib
import sys
import types
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.core import Tracer

from fp8debug.compat import Jaxpr
from fp8debug.debug.calls import check_checkable, pattern, watched_outputs, with_weights
from fp8debug.debug.inputs import save_inputs
from fp8debug.debug.nonfinite.api import first_symptom, locate
from fp8debug.debug.nonfinite.origin import NonFiniteOrigin
from fp8debug.files import stored
from fp8debug.messages import printable
from fp8debug.program.call import Call
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import is_inexact
from fp8debug.program.ir.graph import Graph
from fp8debug.program.ir.tracing import is_array, is_nnx_object, leaf_paths
from fp8debug.program.matmuls.parameters import Argnums

T = TypeVar("T")


class NonFiniteError(FloatingPointError):
    """A guarded step gave a NaN or an Inf.

    Attributes:
        step: How many calls of the guard came before.
        origin: Where it began. None if the search failed, which the message then says.
        inputs: The call's arguments, untouched. They hold the last good state.
        path: Where they were saved, for `load_inputs`. None if they were not.
    """

    step: int
    origin: NonFiniteOrigin | None
    inputs: tuple[Any, ...]
    path: stored.Location | None


@dataclasses.dataclass(frozen=True)
class _Static:
    """The part of a call that selects a compiled function.

    `tracing.trace` splits a call too, but copies each NNX object, which a step cannot afford.
    """

    tree: Any
    leaves: tuple[Hashable, ...]  # None where the leaf is traced
    objects: tuple[int, ...]  # which leaves are NNX objects
    graph: Hashable


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Screened:
    outputs: tuple[int, ...]


def guard(
    step: Callable[..., T],
    folder: str | os.PathLike[str] | None = "fp8debug-inputs",
    *,
    ignore: str | None = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    params_argnum: Argnums | None = 0,
) -> Callable[..., T]:
    """Stops a long run at its first NaN or Inf, with that step's arguments and the origin.

    The arguments must outlive the call, so nothing is donated, whatever `step` asks for. NNX
    objects are updated only after a good step.

    The saved file is safetensors with a format version, and holds no pickle. Keyword arguments are
    saved as one last argument, a dictionary. If saving or the search fails, the error says so.

    Args:
        step: The step. The guard jits it: arrays, ints and floats are traced, and other leaves
            are static.
        folder: Where the failing call's arguments are saved. None saves nothing.
        ignore: A regular expression for the paths of outputs that may be non-finite on purpose.
        static_argnums: Further static arguments, as in `jax.jit`.
        static_argnames: The same, by keyword.
        params_argnum: Which arguments hold the weights, after which layers are named.

    Returns:
        A function to call in place of `step`. It raises `NonFiniteError` when an output is bad.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> guarded, x = fd.guard(lambda x: x * x, folder=None), jnp.float16(4)
        >>> try:
        ...     for _ in range(5):
        ...         x = guarded(x)
        ... except fd.NonFiniteError as error:
        ...     print(error.step, error.origin.primitive, *error.inputs)
        2 mul 256.0
    """
    if not callable(step):
        raise TypeError(f"guard takes the step function, not {type(step).__name__}.")
    if ignore is not None:
        pattern("ignore", ignore)
    if folder is not None:
        _check_writable(folder := stored.locate(folder).absolute())
    numbers = [static_argnums] if isinstance(static_argnums, int) else list(static_argnums)
    names = [static_argnames] if isinstance(static_argnames, str) else list(static_argnames)
    calls = itertools.count()

    def call(static: _Static, dynamic: list[object], state: object) -> tuple[T, object]:
        objects = _nnx().merge(static.graph, state, copy=True) if static.objects else []
        leaves = [x if x is not None else y for x, y in zip(dynamic, static.leaves, strict=True)]
        for i, copy in zip(static.objects, objects, strict=True):
            leaves[i] = copy
        args, kwargs = static.tree.unflatten(leaves)
        return step(*args, **kwargs), _nnx().state(objects) if objects else None

    def watched(outputs: tuple[T, object]) -> dict[int, str]:
        paths = leaf_paths(outputs[0], "output") + leaf_paths(outputs[1], "NNX state")
        return watched_outputs(paths, ignore)

    @functools.partial(jax.jit, static_argnums=0)
    def compiled(
        static: _Static, dynamic: list[object], state: object
    ) -> tuple[tuple[T, object], _Screened]:
        traced = jax.jit(functools.partial(call, static))
        outputs, jaxpr = traced(dynamic, state), traced.trace(dynamic, state).jaxpr
        check_checkable(whole := Call(cast(Jaxpr, jaxpr), []), watched(outputs))
        return outputs, _Screened(_enough(whole.graph, watched(outputs)))

    def guarded(*args: object, **kwargs: object) -> T:
        static, dynamic, objects, state = _split(args, kwargs, numbers, names)
        outputs, screened = compiled(static, dynamic, state)
        if isinstance(is_clean := _screen(outputs, screened), Tracer):
            raise TypeError(
                "A guard runs on the host. Put jit, scan and grad inside it, not around."
            )
        number = next(calls)
        paths = {} if is_clean else watched(outputs)
        symptom = first_symptom(jax.tree.leaves(outputs), paths) if paths else None
        if symptom is None:
            if objects:
                _nnx().update(objects, outputs[1])
            return outputs[0]
        del outputs  # The replay needs the room.

        def search() -> NonFiniteOrigin:
            def again(*inputs: Any) -> tuple[T, object]:
                given = (inputs[:-1], inputs[-1]) if kwargs else (inputs, {})
                static, dynamic, _, state = _split(*given, numbers, names)
                return call(static, dynamic, state)

            pairs = zip(dynamic, jax.tree.leaves((args, kwargs), is_nnx_object), strict=True)
            leaves = [leaf if x is None else jnp.asarray(x) for x, leaf in pairs]
            failed = Call.of(again, _as_arguments(*static.tree.unflatten(leaves)))
            return locate(with_weights(failed, params_argnum, None), paths, symptom)

        raise _error(number, _as_arguments(args, kwargs), folder, search)

    return guarded


def _enough(graph: Graph, watched: Collection[int]) -> tuple[int, ...]:
    """The outputs to read. One whose every bad element spoils another, as Adam's first moment
    spoils the parameters, need not be."""
    made_by = {i: whole[0] for i in watched if (whole := graph.whole_results[i])}
    ends, passed_on = set(made_by.values()), set()
    for path in reversed(graph.nodes):
        heirs = (user for user in graph.users[path] if user in ends or user in passed_on)
        if any(_inherits(graph, heir, path) for heir in heirs):
            passed_on.add(path)
    return tuple(i for i in watched if made_by.get(i) not in passed_on)


def _inherits(graph: Graph, user: Path, source: Path) -> bool:
    """Whether `user` always runs, and is bad wherever `source` is."""
    node, results = graph.nodes[user], graph.nodes[source].eqn.outvars
    operands = node.operands[:1] if node.name == "div" else node.operands
    aval = results[0].aval
    return (
        node.name in ("add", "sub", "mul", "div", "neg")
        and {source} in operands
        and all(caller.primitive.name == "jit" for caller in node.callers)
        and (len(results), aval.dtype) == (1, jnp.float32)
        and aval.ndim > 0
    )


# Compiled apart from the step, so that XLA cannot skip a narrow output's rounding for it.
@jax.jit
def _screen(outputs: object, screened: _Screened) -> jax.Array:
    leaves = jax.tree.leaves(outputs)
    return jnp.array([_has_finite_sum(leaves[i]) for i in screened.outputs], bool).all()


def _has_finite_sum(array: jax.Array) -> jax.Array | bool:
    """A sum shows any bad element, and is far faster than a test of each. It may also overflow."""
    if not is_inexact(array):
        return True
    return jnp.isfinite(array.sum(dtype=jnp.float32 if array.dtype.itemsize < 4 else None))


def _as_arguments(args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[object, ...]:
    return (*args, kwargs) if kwargs else args


def _nnx() -> types.ModuleType:
    return sys.modules["flax.nnx"]  # Whoever holds an NNX object has imported it.


def _split(
    args: tuple[object, ...], kwargs: dict[str, object], numbers: list[int], names: list[str]
) -> tuple[_Static, list[Any], list[object], object]:
    """(what is static, the traced leaves, the NNX objects, their state)."""
    leaves, tree = jax.tree.flatten((args, kwargs), is_nnx_object)
    is_traced = [is_array(leaf) or type(leaf) in (int, float) for leaf in leaves]
    if numbers or names:
        positions, keywords = tree.unflatten(range(len(leaves)))
        held = [positions[i] for i in numbers], [keywords.get(name) for name in names]
        for i in jax.tree.leaves(held):
            is_traced[i] = False
    where = tuple(i for i, leaf in enumerate(leaves) if not is_traced[i] and is_nnx_object(leaf))
    objects = [leaves[i] for i in where]
    graph, state = _nnx().split(objects) if objects else (None, None)
    fixed = tuple(None if is_traced[i] or i in where else leaf for i, leaf in enumerate(leaves))
    dynamic = [leaf if traced else None for leaf, traced in zip(leaves, is_traced, strict=True)]
    return _Static(tree, fixed, where, graph), dynamic, objects, state


def _check_writable(folder: stored.Location) -> None:
    """Now, rather than after days of training."""
    if not isinstance(folder, pathlib.Path):
        folder.check_bucket()
        folder.exists()  # raises if the store refuses
        return
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ValueError(
            f"Cannot save inputs under {folder}: {existing} is not a folder that can be written "
            "to. Give another folder, or None."
        )


def _error(
    step: int,
    inputs: tuple[object, ...],
    folder: stored.Location | None,
    search: Callable[[], NonFiniteOrigin],
) -> NonFiniteError:
    """Saves first, and survives the failure of either part: the state matters most."""
    path = origin = None
    notes = ["The error's .inputs are that step's arguments, with the last good state."]
    if folder is not None:
        try:
            path = save_inputs(inputs, folder, f"step-{step}")
            notes.append(f"They are saved in {path}; see `fp8debug check --inputs`.")
        except Exception as problem:
            notes.append(f"They could not be saved: {problem}")
    try:
        account = str(origin := search())
    except Exception as problem:
        account = printable(f"The search for its origin failed: {problem!r}")
    lines = [f"Step {step} gave a NaN or an Inf.", account, *map(printable, notes)]
    error = NonFiniteError("\n".join(lines))
    error.step, error.origin, error.inputs, error.path = step, origin, inputs, path
    return error
