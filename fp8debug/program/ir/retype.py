"""Applies an operation in another float dtype than the one it was traced in."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug import compat
from fp8debug.compat import Arrays, Atom, Eqn
from fp8debug.program.ir.dtypes import is_float
from fp8debug.program.ir.primitives import KERNELS, Nature, nature_of

_DTYPE_PARAMS = ("new_dtype", "preferred_element_type", "dtype", "out_dtype")
_SCATTERS = {
    "scatter": lax.scatter,
    "scatter-add": lax.scatter_add,
    "scatter-mul": lax.scatter_mul,
    "scatter-min": lax.scatter_min,
    "scatter-max": lax.scatter_max,
}


def cast(array: jax.Array, dtype: np.dtype) -> jax.Array:
    """Floats in `dtype`, and anything else as it is."""
    if not is_float(array) or array.dtype == dtype:
        return array
    return lax.convert_element_type(array, dtype)


def as_traced(arrays: Sequence[jax.Array], atoms: Sequence[Atom]) -> Arrays:
    """The arrays in the dtypes of a jaxpr's variables."""
    pairs = zip(arrays, atoms, strict=True)
    return [cast(x, atom.aval.dtype) if is_float(atom.aval) else x for x, atom in pairs]


def is_fixed(eqn: Eqn) -> bool:
    """Whether the operation can run only in the dtypes it was traced in."""
    name = eqn.primitive.name
    if name in KERNELS or nature_of(eqn) in (Nature.DTYPE_BOUND, Nature.FOREIGN):
        return True
    is_complex = lambda atom: jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.complexfloating)
    holds_code = name not in _SCATTERS and bool(compat.inner_jaxprs(eqn))
    return holds_code or any(map(is_complex, [*eqn.invars, *eqn.outvars]))


def bind_as(eqn: Eqn, inputs: Sequence[jax.Array], dtype: np.dtype) -> Arrays:
    """The operation with its floats in `dtype`, or as it was traced if it `is_fixed`."""
    if is_fixed(eqn):
        return compat.bind(eqn, as_traced(inputs, eqn.invars))
    inputs, params = [cast(array, dtype) for array in inputs], dict(eqn.params)
    if scatter := _SCATTERS.get(eqn.primitive.name):  # Its combiner is a jaxpr in the old dtype.
        options = ("dimension_numbers", "indices_are_sorted", "unique_indices", "mode")
        operand, indices, updates = inputs
        return [scatter(operand, indices, updates, **{name: params[name] for name in options})]
    for name in _DTYPE_PARAMS:
        if params.get(name) is not None and jnp.issubdtype(params[name], jnp.floating):
            params[name] = jnp.dtype(dtype)
    if isinstance(params.get("precision"), jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        params["precision"] = None  # An algorithm names dtypes of its own.
    return compat.bind(eqn.replace(params=params), inputs)
