"""`cast_weights`: converts weights to a narrow dtype, and says what that destroys."""

import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import DTypeLike

from fp8debug.analysis.float16.range_report import RangeWarning
from fp8debug.analysis.float16.ranges import float_dtype
from fp8debug.messages import printable
from fp8debug.numerics.quantized import QuantizedArray

_PIECE = 2**16


class Damage(NamedTuple):
    """What converting one weight does to its elements."""

    amax: float  # the largest finite magnitude, before
    saturated: int  # finite, and too large to round to the dtype's largest
    flushed: int  # not zero before, and zero after
    nonfinite: int  # NaN or Inf already
    size: int

    def __str__(self) -> str:
        counts = {
            f"saturate (up to {self.amax:.6g})": self.saturated,
            "flush to zero": self.flushed,
            "are NaN or Inf already": self.nonfinite,
        }
        return "; ".join(f"{n:,} of {self.size:,} {what}" for what, n in counts.items() if n)

    @property
    def severity(self) -> tuple[int, int, float]:
        return self.nonfinite, self.saturated, self.flushed / max(self.size, 1)


def cast_weights(params: Any, dtype: DTypeLike) -> Any:
    """`params` with its float arrays in `dtype`. Values beyond the range become the largest.

    One `RangeWarning` names each weight that saturates, flushes to zero or is not finite. There
    is no scaling: for that use `fd.quantize`. Other leaves are returned as they are.

    >>> cast_weights({"w": jnp.ones(2)}, jnp.float16)["w"].dtype
    dtype('float16')
    """
    dtype, damaged = weight_dtype(dtype), []

    def cast(path: Any, leaf: Any) -> Any:
        is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
        if not is_array or not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        if isinstance(leaf, Tracer):
            raise TypeError(
                "cast_weights reads the weights' values in order to warn. Call it outside jit "
                "and grad; inside, use .astype."
            )
        result, damage = _cast(leaf, dtype)
        if any(damage.severity):
            path = path[:-1] if path[-1:] == (jax.tree_util.GetAttrKey("value"),) else path  # NNX
            name = jax.tree_util.keystr(path, simple=True, separator="/") or "the array"
            damaged.append((printable(name), damage))
        return result

    is_quantized = lambda leaf: isinstance(leaf, QuantizedArray)
    converted = jax.tree.map_with_path(cast, params, is_leaf=is_quantized)
    if damaged:
        damaged.sort(key=lambda item: item[1].severity, reverse=True)
        lines = "".join(f"\n  {name}: {damage}" for name, damage in damaged)
        message = f"These weights do not fit {dtype}, worst first:{lines}"
        warnings.warn(message, RangeWarning, stacklevel=2)
    return converted


def weight_dtype(dtype: Any) -> np.dtype:
    dtype = float_dtype(dtype)
    if float(jnp.finfo(dtype).min) > 0:
        raise ValueError(f"{dtype} holds only scales: it has no zero and no sign.")
    return dtype


def damage_of(x: np.ndarray, dtype: np.dtype) -> Damage:
    """A piece at a time, so that it takes next to no memory."""
    pieces = np.array_split(x.ravel("K"), x.size // _PIECE + 1)
    amaxes, *counts = zip(*(_cast(piece, dtype)[1] for piece in pieces), strict=True)
    return Damage(max(amaxes), *map(sum, counts))


def _cast(x: Any, dtype: np.dtype) -> tuple[Any, Damage]:
    """A JAX array is converted where it lies, and a NumPy array by NumPy."""
    run = _on_device if isinstance(x, jax.Array) else functools.partial(_convert, np)
    with np.errstate(all="ignore"):
        result, amax, counts = run(x, dtype, np.uint8(0))
    saturated, flushed, nonfinite = map(int, jax.device_get(counts))
    return result, Damage(float(amax), saturated, flushed, nonfinite, x.size)


def _convert(xp: Any, x: Any, dtype: np.dtype, zero: Any) -> tuple[Any, Any, list[Any]]:
    wide = x.astype(np.float32) if x.dtype.itemsize < 4 else x
    info, finite = jnp.finfo(dtype), xp.isfinite(wide)
    largest = float(info.max)
    half_step = 2.0 ** (np.frexp(largest)[1] - 2 - info.nmant)
    beyond = abs(wide) >= np.asarray(largest + half_step).astype(wide.dtype)
    has_inf = np.isinf(np.asarray(np.inf).astype(dtype).astype(float))
    clipped = beyond & finite if has_inf else beyond
    result = xp.where(clipped, xp.sign(wide) * largest, wide).astype(dtype)
    flushed = finite & _is_nonzero(x, zero) & ~_is_nonzero(result, zero)
    counter = np.uint32 if x.size < 2**32 else np.float32
    counts = [mask.sum(dtype=counter) for mask in (beyond & finite, flushed, ~finite)]
    return result, xp.where(finite, abs(wide), 0).max(initial=0), counts


_on_device = jax.jit(functools.partial(_convert, jnp), static_argnums=1)


def _is_nonzero(x: Any, zero: Any) -> Any:
    """From the bits, since XLA on a CPU takes a subnormal for zero.

    `zero` is an argument of the compiled function: with a constant, LLVM compares floats again.
    """
    if x.dtype.itemsize == 1:
        return x.astype(np.float32) != 0
    bits = x.view(f"uint{8 * x.dtype.itemsize}")
    return bits << bits.dtype.type(1) != zero
