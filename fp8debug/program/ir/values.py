"""Looks at concrete arrays, brings them to the host, and names arguments and outputs.

An array may span processes. Whatever reads one launches a program in all of them, so each must
make the same calls in the same order, and decide only by what all of them have read.
"""

import functools
import operator
import pickle
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray, Tracer
from jax.experimental import multihost_utils

from fp8debug.messages import nearest
from fp8debug.program.ir.tracing import Input, Program, is_ref

T = TypeVar("T")
Device = Any  # `jax.Device` is no type that a checker knows.


def aval_of(atom: Any) -> ShapedArray:
    """The type of a jaxpr's variable or literal, which is known to be an array."""
    return atom.aval


def is_float(value: Any) -> bool:
    """Whether an array, or an array's type, is real floating point."""
    return _has_kind(value, jnp.floating)


def is_inexact(value: Any) -> bool:
    return _has_kind(value, jnp.inexact)


def is_numeric(value: Any) -> bool:
    return _has_kind(value, jnp.number) or _has_kind(value, jnp.bool_)


def _has_kind(value: Any, kind: Any) -> bool:
    return not is_ref(value) and hasattr(value, "dtype") and jnp.issubdtype(value.dtype, kind)


def spans_processes(array: object) -> TypeGuard[jax.Array]:
    if isinstance(array, Tracer) or not isinstance(array, jax.Array):
        return False
    return not array.is_fully_addressable


def in_step(results: list[T]) -> list[T]:
    """Waits for results that span processes, before the next operation is launched.

    XLA's CPU runtime can deadlock when many small programs with collectives are queued.
    """
    return jax.block_until_ready(results) if any(map(spans_processes, results)) else results


def on_host(tree: Any) -> Any:
    """The tree with each array whole, in NumPy, in every process."""

    def whole(array: object) -> object:
        is_split = spans_processes(array) and not array.is_fully_replicated
        return multihost_utils.process_allgather(array, tiled=True) if is_split else array

    return jax.device_get(jax.tree.map(whole, tree))


def placed(array: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    """The inverse. `device_put` would compare the processes' copies, and refuse a NaN."""
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def devices_of(tree: Any) -> set[Device]:
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return set().union(*(array.sharding.device_set for array in arrays))


def from_each_process(item: T, devices: Collection[Device]) -> list[T]:
    """The `item` of every process that has one of the devices, in order. All of those call it."""
    ordered = sorted(devices, key=lambda device: (device.process_index, device.id))
    one_each = list({device.process_index: device for device in ordered}.values())
    if len(one_each) < 2:
        return [item]
    mesh = jax.sharding.Mesh(np.array(one_each), "process")

    def stacked(row: np.ndarray) -> np.ndarray:
        shape, sharding = (mesh.size, *row.shape), jax.NamedSharding(mesh, jax.P("process"))
        return on_host(jax.make_array_from_callback(shape, sharding, lambda _: row[None]))

    data = np.frombuffer(pickle.dumps(item), np.uint8)
    with jax.set_mesh(mesh):
        longest = stacked(np.array(data.size, np.uint32)).max()
        rows = stacked(np.pad(data, (0, longest - data.size)))
    return [pickle.loads(row.tobytes()) for row in rows]


def local(array: Any) -> tuple[Any, Any]:
    """The array and the module to study it with.

    NumPy reads a CPU's arrays in place and compiles nothing; other arrays stay on their device.
    """
    if isinstance(array, jax.Array) and not _is_on_host(array):
        return array, jnp
    return np.asarray(array), np


def _is_on_host(array: jax.Array) -> bool:
    return array.is_fully_addressable and next(iter(array.devices())).platform == "cpu"


def widened(array: Any) -> tuple[Any, Any]:
    """As `local`, in a dtype of at least 32 bits, where arithmetic on it is exact enough."""
    array, xp = local(array)
    return (array.astype(np.float32) if array.dtype.itemsize < 4 else array), xp


def all_finite(array: Any) -> bool:
    return not is_inexact(array) or _everywhere(array, finite=True)


def none_finite(array: Any) -> bool:
    return _everywhere(array, finite=False)


def _everywhere(array: Any, finite: bool) -> bool:
    array, xp = local(array)
    if xp is jnp:
        return bool(_on_device(array, finite))
    # Slabs keep the temporary mask in the cache, and allow an early answer.
    flat, slab = array.reshape(-1), 1 << 18
    masks = (np.isfinite(flat[i : i + slab]) for i in range(0, flat.size, slab))
    return all(mask.all() if finite else not mask.any() for mask in masks)


_on_device = jax.jit(lambda array, finite: (jnp.isfinite(array) == finite).all())


def nonfinite(array: Any) -> Any:
    """Which elements are NaN or Inf."""
    array, xp = local(array)
    return ~xp.isfinite(array)


def nans(array: Any) -> Any:
    array, xp = local(array)
    return xp.isnan(array)


def summary(fn: Callable[..., Any], array: Any, *more: Any) -> Any:
    """`fn(array, *more)`, which is small, on the host. It is computed where the array lies."""
    array, xp = local(array)
    return fn(array, *more) if xp is np else on_host(_summary(fn, array, *more))


@functools.partial(jax.jit, static_argnums=0)
def _summary(fn: Callable[..., Any], array: jax.Array, *more: Any) -> Any:
    if (mesh := jax.typeof(array).sharding.mesh).explicit_axes:  # Those refuse most indexing.
        fn = jax.sharding.auto_axes(fn, out_sharding=jax.NamedSharding(mesh, jax.P()))
    return fn(array, *more)


def element(array: Any, index: tuple[int, ...]) -> Any:
    return summary(operator.getitem, array, index).item()


def first_index(mask: Any) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(int(summary(_argmax, mask)), mask.shape)))


_argmax = lambda mask: mask.argmax()


def leaf_paths(tree: Any, root: str) -> list[str]:
    """A name for each leaf, written as Python would reach it: `args[0]['w']`."""
    return [root + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def input_paths(program: Program) -> list[str]:
    args = program.layout[0]
    named = zip(jax.tree.leaves(args), leaf_paths(args, "args"), strict=True)
    return [path for leaf, path in named if isinstance(leaf, Input)]


def output_paths(program: Program) -> list[str]:
    """The result's leaves, then the variables that the function changed in its NNX arguments."""
    paths = leaf_paths(program.result, "output")
    return paths + [f"updated NNX variable {path}".rstrip() for path in program.changed]


def pattern(keyword: str, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(f"{keyword}={text!r} is not a regular expression: {error}.") from None


def matching(keyword: str, text: str, names: Sequence[str]) -> set[str]:
    """The names in which a regular expression is found. One that finds nothing is a mistake."""
    found = set(filter(pattern(keyword, text).search, names))
    if not found:
        raise ValueError(f"{keyword}={text!r} matches nothing. {nearest(text, names)}")
    return found


def check_concrete(program: Program, caller: str) -> None:
    """Refuses what cannot be run twice, or at all."""
    for value in [*program.inputs, *program.jaxpr.consts]:
        if isinstance(value, jax.ShapeDtypeStruct):
            raise TypeError(
                f"{caller} needs values, not ShapeDtypeStructs; fd.random_inputs makes some."
            )
        if isinstance(value, Tracer):
            raise TypeError(
                f"{caller} needs concrete values. Call it outside jit, grad and vmap, and give it "
                "the transformed function."
            )
        if isinstance(value, jax.Ref):
            raise TypeError(
                f"{caller} replays the function, which would write to its jax.Ref again. "
                "Create the Ref inside the function, from an array argument."
            )
