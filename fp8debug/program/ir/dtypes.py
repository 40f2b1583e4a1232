"""The types of a program's values: their kind of numbers, and how they vary over shards."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug import compat
from fp8debug.program.ir.tracing import is_ref

T = TypeVar("T")


def is_float(value: object) -> bool:
    """Whether an array, or an array's type, is real floating point."""
    return _has_kind(value, jnp.floating)


def is_inexact(value: object) -> bool:
    return _has_kind(value, jnp.inexact)


def is_numeric(value: object) -> bool:
    return _has_kind(value, jnp.number) or _has_kind(value, jnp.bool_)


def is_narrow(value: object) -> bool:
    """Whether its numbers have 8 bits or fewer."""
    dtype = getattr(value, "dtype", bool)
    return jnp.issubdtype(dtype, jnp.number) and jnp.dtype(dtype).itemsize == 1


def _has_kind(value: object, kind: type) -> bool:
    dtype = getattr(value, "dtype", None)
    return dtype is not None and not is_ref(value) and jnp.issubdtype(dtype, kind)


def canonical(value: jax.Array) -> jax.Array:
    """A literal as an array, and NumPy's float64 as JAX takes it."""
    if isinstance(value, jax.Array | jax.Ref) or not hasattr(jax.typeof(value), "dtype"):
        return value
    return np.asarray(value, jax.typeof(value).dtype)


def varying(tree: T) -> T:
    """Types the arrays as varying over every enclosing `shard_map` axis, as lanes are."""

    def cast(x: jax.Array) -> jax.Array:
        own = compat.varying_axes(jax.typeof(x))
        missing = tuple(axis for axis in compat.manual_axes() if axis not in own)
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree)
