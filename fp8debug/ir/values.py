"""Looks at the concrete arrays that a replay computes, and names arguments and outputs."""

import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray, Tracer
from jax.ref import AbstractRef

from fp8debug.ir.program import Input, Program
from fp8debug.messages import nearest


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
    is_ref = isinstance(value, jax.Ref | AbstractRef)
    return not is_ref and hasattr(value, "dtype") and jnp.issubdtype(value.dtype, kind)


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


def first_index(mask: Any) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(int(mask.argmax()), mask.shape)))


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
