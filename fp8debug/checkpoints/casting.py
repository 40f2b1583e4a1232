"""`cast_weights`: converts weights to a narrow dtype, and says what that destroys."""

import warnings
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import DTypeLike

from fp8debug.messages import RangeWarning, printable
from fp8debug.numerics import measures
from fp8debug.numerics.arguments import float_dtype
from fp8debug.numerics.measures import ArrayT, RangeCounts
from fp8debug.numerics.quantized import QuantizedArray

Params = TypeVar("Params")


def cast_weights(params: Params, dtype: DTypeLike) -> Params:
    """Converts weights to a narrow dtype, and says what that destroys.

    Values beyond the range become the dtype's largest. There is no scaling: for that use
    `fd.quantize`. Call it outside `jit`, since it reads the values. An Inf saturates in a dtype
    that has none, and FP4 and FP6 cannot hold a NaN.

    Args:
        params: A pytree. Leaves that are not float arrays are returned as they are.
        dtype: Any float dtype with a sign, such as float16 or float8_e4m3fn.

    Returns:
        The pytree, with its float arrays in `dtype`.

    Warns:
        RangeWarning: Once, naming each weight that saturates, flushes to zero or is not finite.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> fd.cast_weights({"w": jnp.ones(2)}, jnp.float16)["w"].dtype
        dtype('float16')
    """
    dtype, damaged = weight_dtype(dtype), []

    def cast(path: jax.tree_util.KeyPath, leaf: object) -> object:
        x = np.asarray(leaf) if isinstance(leaf, np.generic) else leaf
        if not isinstance(x, measures.Array) or not jnp.issubdtype(x.dtype, jnp.floating):
            return leaf
        if isinstance(leaf, Tracer):
            raise TypeError(
                "cast_weights reads the weights' values in order to warn. Call it outside jit "
                "and grad; inside, use .astype."
            )
        if any(_severity(counts := measures.range_counts(x, dtype))):
            path = path[:-1] if path[-1:] == (jax.tree_util.GetAttrKey("value"),) else path  # NNX
            name = jax.tree_util.keystr(path, simple=True, separator="/") or "the array"
            damaged.append((printable(name), counts))
        with np.errstate(all="ignore"):
            return (_saturated_on_device if isinstance(x, jax.Array) else _saturated)(x, dtype)

    is_quantized = lambda leaf: isinstance(leaf, QuantizedArray)
    converted = jax.tree.map_with_path(cast, params, is_leaf=is_quantized)
    if damaged:
        damaged.sort(key=lambda item: _severity(item[1]), reverse=True)
        lines = "".join(f"\n  {name}: {counts}" for name, counts in damaged)
        message = f"These weights do not fit {dtype}, worst first:{lines}"
        warnings.warn(message, RangeWarning, stacklevel=2)
    return converted


def weight_dtype(dtype: DTypeLike) -> np.dtype:
    dtype = float_dtype(dtype)
    if float(jnp.finfo(dtype).min) > 0:
        raise ValueError(f"{dtype} holds only scales: it has no zero and no sign.")
    return dtype


def _severity(counts: RangeCounts) -> tuple[int, int, float]:
    return counts.nonfinite, counts.clipped, counts.flushed / max(counts.size, 1)


def _saturated(x: ArrayT, dtype: np.dtype) -> ArrayT:
    """An Inf stays one where the dtype has it."""
    xp, wide = measures.namespace(x), measures.widened(x)
    has_inf = np.isinf(np.asarray(np.inf).astype(dtype).astype(float))
    is_beyond = measures.is_clipped(wide, dtype) | (xp.isinf(wide) & ~has_inf)
    return xp.where(is_beyond, xp.sign(wide) * float(jnp.finfo(dtype).max), wide).astype(dtype)


_saturated_on_device = jax.jit(_saturated, static_argnums=1)
