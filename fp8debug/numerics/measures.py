"""What a narrow dtype does to a tensor, and how far one tensor is from another.

Each function computes with the library of its argument: NumPy compiles nothing, and a JAX array
stays on its devices and may be traced. Only `range_counts` returns Python's numbers, so only it
needs concrete values. What scaling does to a tensor is measured by the statistics.
"""

import functools
import math
from collections.abc import Iterable
from types import ModuleType
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Array = jax.Array | np.ndarray
ArrayT = TypeVar("ArrayT", bound=Array)

_PIECE = 2**16  # elements: NumPy's temporaries then stay in the cache


def namespace(*arrays: Array | np.generic | float) -> ModuleType:
    """`jnp` if one of them is JAX's, and otherwise `np`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def widened(x: ArrayT) -> ArrayT:
    """In at least 32 bits, which is exact."""
    return namespace(x).asarray(x, np.float32) if x.dtype.itemsize < 4 else x


def finite(x: ArrayT) -> ArrayT:
    """Widened, with zero in place of each NaN and Inf."""
    xp, x = namespace(x), widened(x)
    return xp.where(xp.isfinite(x), x, 0)


def amax(x: ArrayT) -> ArrayT:
    """The largest finite magnitude, or zero."""
    return namespace(x).max(abs(finite(x)), initial=0)


def rms(x: ArrayT) -> ArrayT:
    """The root mean square, even where the squares are out of range. NaN and Inf carry over."""
    xp, sizes = namespace(x), abs(widened(x))
    tiny = np.finfo(sizes.dtype).tiny
    unit = xp.clip(xp.max(sizes, initial=0), tiny, 1 / tiny)
    return unit * xp.sqrt(xp.sum(xp.square(sizes / unit)) / float(x.size or 1))


def relative_error(error: ArrayT, reference: Array, floor: float = 0.0) -> ArrayT:
    """The relative L2 error: the RMS of `error` over that of `reference`, or `floor` if larger.

    No error is 0, whatever the reference. Any other is Inf beside a reference of zeros.
    """
    xp, size = namespace(error, reference), rms(error)
    with np.errstate(all="ignore"):
        return xp.where(size == 0, 0, size / xp.maximum(rms(reference), floor))


@functools.cache
def limits(dtype: np.dtype) -> tuple[float, float]:
    """The largest magnitude that rounds to zero, and the least that rounds past the largest."""
    info = jnp.finfo(dtype)
    half_step = 2.0 ** (math.frexp(float(info.max))[1] - 2 - info.nmant)
    # A tie rounds to even, so half of the smallest value becomes zero.
    return float(info.smallest_subnormal) / 2, float(info.max) + half_step


def is_clipped(x: ArrayT, dtype: np.dtype) -> ArrayT:
    """Which elements are finite, and too large to round to the dtype's largest."""
    xp, sizes = namespace(x), abs(widened(x))
    return xp.isfinite(sizes) & (sizes >= _rounded(limits(dtype)[1], sizes.dtype))


def is_flushed(x: ArrayT, dtype: np.dtype) -> ArrayT:
    """Which elements are not zero, and round to zero in the dtype."""
    xp, x = namespace(x), widened(x)
    # From the bits, since XLA on a CPU takes a subnormal for zero. The shift drops the sign, and
    # the subtraction wraps a zero round to the top.
    unsigned = np.dtype(f"uint{8 * x.dtype.itemsize}")
    largest = _rounded(limits(dtype)[0], x.dtype).view(unsigned)
    return xp.subtract(x.view(unsigned) << 1, 1) < largest << 1


def _rounded(limit: float, dtype: np.dtype) -> np.ndarray:
    with np.errstate(all="ignore"):  # A limit beyond the dtype's own is never met.
        return np.asarray(limit).astype(dtype)


class RangeCounts(NamedTuple):
    """How a tensor fits the range of a dtype, with no scaling."""

    amax: float  # the largest finite magnitude
    clipped: int  # finite, and too large to round to the dtype's largest
    flushed: int  # not zero before, and zero after
    nonfinite: int  # NaN or Inf already
    size: int

    @classmethod
    def merged(cls, parts: Iterable["RangeCounts"]) -> "RangeCounts":
        amaxes, *counts = zip(cls(0.0, 0, 0, 0, 0), *parts, strict=True)
        return cls(max(amaxes), *map(sum, counts))

    def __str__(self) -> str:
        counts = {
            f"saturate (up to {self.amax:.6g})": self.clipped,
            "flush to zero": self.flushed,
            "are NaN or Inf already": self.nonfinite,
        }
        return "; ".join(f"{n:,} of {self.size:,} {what}" for what, n in counts.items() if n)


def range_counts(x: Array, dtype: np.dtype) -> RangeCounts:
    """What a cast of real floats would do, from comparisons alone, and in next to no memory."""
    if isinstance(x, jax.Array):
        peak, clipped, flushed, nonfinite = jax.device_get(_on_device(x, dtype))
        return RangeCounts(float(peak), int(clipped), int(flushed), int(nonfinite), x.size)
    flat = x.ravel("K")
    bounds = [_rounded(limit, widened(flat[:0]).dtype) for limit in limits(dtype)]
    pieces = (flat[i : i + _PIECE] for i in range(0, x.size, _PIECE))
    if x.dtype.itemsize == 2:
        return RangeCounts.merged(_from_bits(piece, dtype) for piece in pieces)
    return RangeCounts.merged(_on_host(piece, *bounds) for piece in pieces)


@functools.partial(jax.jit, static_argnums=1)
def _on_device(x: jax.Array, dtype: np.dtype) -> list[jax.Array]:
    masks = is_clipped(x, dtype), is_flushed(x, dtype), ~jnp.isfinite(widened(x))
    counter = np.uint32 if x.size < 2**32 else np.float32
    return [amax(x), *(mask.sum(dtype=counter) for mask in masks)]


@functools.cache
def _patterns(of: np.dtype, dtype: np.dtype) -> tuple[np.ndarray, int, int]:
    """The finite magnitudes of a 16-bit type, the last that flushes, and the first that clips."""
    sizes = np.arange(2**15, dtype=np.uint16).view(of).astype(np.float32)
    sizes, (tiny, huge) = sizes[np.isfinite(sizes)].astype(float), limits(dtype)
    return sizes, int(sizes.searchsorted(tiny, "right")) - 1, int(sizes.searchsorted(huge))


def _from_bits(x: np.ndarray, dtype: np.dtype) -> RangeCounts:
    """Magnitudes are in the order of their bits, which NumPy compares faster than it widens."""
    sizes, tiny, huge = _patterns(x.dtype, dtype)
    bits = x.view(np.uint16) & 0x7FFF
    if (peak := bits.max()) >= len(sizes):
        bits = bits[bits < len(sizes)]
        peak = bits.max(initial=0)
    clipped = np.count_nonzero(bits >= huge) if peak >= huge else 0
    flushed = np.count_nonzero(bits - 1 < tiny)  # A zero wraps round to the top.
    return RangeCounts(float(sizes[peak]), int(clipped), int(flushed), x.size - bits.size, x.size)


def _on_host(x: np.ndarray, tiny: np.ndarray, huge: np.ndarray) -> RangeCounts:
    """The same, without the passes that the amax shows to be needless."""
    sizes = abs(widened(x))
    with np.errstate(invalid="ignore"):
        if not np.isfinite(peak := sizes.max()):
            sizes = sizes[np.isfinite(sizes)]
            peak = sizes.max(initial=0)
    clipped = np.count_nonzero(sizes >= huge) if peak >= huge else 0
    flushed = np.count_nonzero(sizes <= tiny) - np.count_nonzero(sizes == 0)
    return RangeCounts(float(peak), int(clipped), int(flushed), x.size - sizes.size, x.size)
