"""Studies a concrete array where it lies: with NumPy on a CPU, and otherwise on its device."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.program.ir.dtypes import is_inexact
from fp8debug.program.processes import on_host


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
