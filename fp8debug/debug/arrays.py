"""Studies a concrete array where it lies: with NumPy on a CPU, and otherwise on its device."""

import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.numerics.measures import Array, namespace, widened
from fp8debug.program.ir.dtypes import is_inexact
from fp8debug.program.processes import on_host


def local(array: Array) -> Array:
    """NumPy reads a CPU's arrays in place and compiles nothing; others stay on their device."""
    return array if isinstance(array, jax.Array) and not _is_on_host(array) else np.asarray(array)


def _is_on_host(array: jax.Array) -> bool:
    return array.is_fully_addressable and next(iter(array.devices())).platform == "cpu"


def wide(array: Array) -> Array:
    """As `local`, in a dtype of at least 32 bits, where arithmetic on it is exact enough."""
    return widened(local(array))


def all_finite(array: Array) -> bool:
    return not is_inexact(array) or _everywhere(array, finite=True)


def none_finite(array: Array) -> bool:
    return _everywhere(array, finite=False)


def not_finite(names: Sequence[str], arrays: Sequence[Array]) -> tuple[str, ...]:
    """The names of those that hold a NaN or an Inf."""
    return tuple(name for name, array in zip(names, arrays, strict=True) if not all_finite(array))


def _everywhere(array: Array, finite: bool) -> bool:
    if isinstance(array := local(array), jax.Array):
        return bool(_on_device(array, finite))
    # Slabs keep the temporary mask in the cache, and allow an early answer.
    flat, slab = array.reshape(-1), 1 << 18
    masks = (np.isfinite(flat[i : i + slab]) for i in range(0, flat.size, slab))
    return all(mask.all() if finite else not mask.any() for mask in masks)


_on_device = jax.jit(lambda array, finite: (jnp.isfinite(array) == finite).all())


def nonfinite(array: Array) -> Array:
    """Which elements are NaN or Inf."""
    return ~namespace(array := local(array)).isfinite(array)


def nans(array: Array) -> Array:
    return namespace(array := local(array)).isnan(array)


def summary(fn: Callable[..., Array], array: Array, *more: object) -> Array:
    """`fn(array, *more)`, which is small, on the host. It is computed where the array lies."""
    if isinstance(array := local(array), jax.Array):
        return on_host(_summary(fn, array, *more))
    return fn(array, *more)


@functools.partial(jax.jit, static_argnums=0)
def _summary(fn: Callable[..., Array], array: jax.Array, *more: object) -> Array:
    if (mesh := jax.typeof(array).sharding.mesh).explicit_axes:  # Those refuse most indexing.
        whole = jax.sharding.auto_axes(out_sharding=jax.NamedSharding(mesh, jax.P()))
        return whole(fn)(array, *more)
    return fn(array, *more)


def element(array: Array, index: tuple[int, ...]) -> complex:
    return summary(operator.getitem, array, index).item()


def first_index(mask: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(int(summary(_argmax, mask)), mask.shape)))


_argmax = lambda mask: mask.argmax()
