"""Checks of what users pass to the tensor functions."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from fp8debug.numerics.recipes import AnyRecipe, is_delayed
from fp8debug.numerics.rounding import INPUT_DTYPES


def tensor(x: object) -> jax.Array:
    """`x` as an array that the kernels take. Narrower floats widen exactly."""
    x = jnp.asarray(x)
    if x.dtype in INPUT_DTYPES:
        return x
    if jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize == 1:
        return x.astype(jnp.float32)
    raise TypeError(
        f"Expected a float32, bfloat16 or float16 tensor, not {x.dtype}. "
        "Convert it with .astype(jnp.float32)."
    )


def check_scale(scale: ArrayLike | None, recipe: AnyRecipe) -> None:
    if is_delayed(recipe) and scale is None:
        raise ValueError(
            "fp8_delayed_scaling quantizes with a stored scale: pass scale=. It starts at 1.0; "
            "recipe.update_state gives the next."
        )
    if scale is None:
        return
    if not is_delayed(recipe):
        raise ValueError(f"scale= is for fp8_delayed_scaling; {recipe.name} finds its own scale.")
    known = not isinstance(scale, jax.Array)
    if np.size(scale) != 1 or (known and not 0 < np.ravel(scale)[0] < np.inf):
        raise ValueError(f"scale must be one positive, finite number, not {scale!r}.")


def float_dtype(dtype: DTypeLike | None) -> np.dtype:
    try:
        if dtype is not None and jnp.issubdtype(jnp.dtype(dtype), jnp.floating):
            return jnp.dtype(dtype)
    except TypeError:
        pass
    raise ValueError(f"{dtype!r} is not a float dtype, such as float16, bfloat16 or float8_e4m3fn.")
