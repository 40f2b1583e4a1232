"""`cast_weights`: converts weights to a narrow dtype, and says what that destroys."""

import functools
import math
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import DTypeLike

from fp8debug.messages import RangeWarning, printable
from fp8debug.numerics.arguments import float_dtype
from fp8debug.numerics.quantized import QuantizedArray

_PIECE = 2**16


class Damage(NamedTuple):
    """What converting one weight does to its elements."""

    amax: float  # the largest finite magnitude, before
    saturated: int  # finite, and too large to round to the dtype's largest
    flushed: int  # not zero before, and zero after
    nonfinite: int  # NaN or Inf already
    size: int

    @classmethod
    def total(cls, pieces: Iterable["Damage"]) -> "Damage":
        amaxes, *counts = zip(*pieces, strict=True)
        return cls(max(amaxes), *map(sum, counts))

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
    """Converts weights to a narrow dtype, and says what that destroys.

    Values beyond the range become the dtype's largest. There is no scaling: for that use
    `fd.quantize`. Call it outside `jit`, since it reads the values.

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
    """What `cast_weights` would report, from comparisons alone, which cost far less than a cast.

    It goes a piece at a time, so that it takes next to no memory.
    """
    wide, flat = np.float64 if x.itemsize == 8 else np.float32, x.ravel("K")
    with np.errstate(all="ignore"):
        # A tie rounds to even, so half of the smallest value becomes zero.
        tiny, huge = wide(float(jnp.finfo(dtype).smallest_subnormal) / 2), wide(_overflow(dtype))

    def of_piece(piece: np.ndarray) -> Damage:
        sizes = abs(piece.astype(wide, copy=False))
        if not np.isfinite(amax := sizes.max(initial=0)):
            sizes = sizes[np.isfinite(sizes)]
            amax = sizes.max(initial=0)
        saturated = np.count_nonzero(sizes >= huge) if amax >= huge else 0
        flushed = np.count_nonzero(sizes <= tiny) - np.count_nonzero(sizes == 0)
        return Damage(
            float(amax), int(saturated), int(flushed), piece.size - sizes.size, piece.size
        )

    return Damage.total(of_piece(flat[i : i + _PIECE]) for i in range(0, x.size or 1, _PIECE))


def _overflow(dtype: np.dtype) -> float:
    """The least magnitude that is too large to round to the dtype's largest."""
    info = jnp.finfo(dtype)
    return float(info.max) + 2.0 ** (math.frexp(float(info.max))[1] - 2 - info.nmant)


def _cast(x: Any, dtype: np.dtype) -> tuple[Any, Damage]:
    """A JAX array is converted where it lies, and a NumPy array by NumPy."""
    run = _on_device if isinstance(x, jax.Array) else functools.partial(_convert, np)
    with np.errstate(all="ignore"):
        result, amax, counts = run(x, dtype, np.uint8(0))
    saturated, flushed, nonfinite = map(int, jax.device_get(counts))
    return result, Damage(float(amax), saturated, flushed, nonfinite, x.size)


def _convert(xp: Any, x: Any, dtype: np.dtype, zero: Any) -> tuple[Any, Any, list[Any]]:
    wide = x.astype(np.float32) if x.dtype.itemsize < 4 else x
    largest, finite = float(jnp.finfo(dtype).max), xp.isfinite(wide)
    beyond = abs(wide) >= np.asarray(_overflow(dtype)).astype(wide.dtype)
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
