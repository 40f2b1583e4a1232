"""PTX's types. A register is one uint64 for each thread, and an instruction's type reads it."""

import ml_dtypes
import numpy as np

DTYPES = {
    **{f"{kind}{8 * size}": np.dtype(f"u{size}") for kind in "bu" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
}


def width(kind):
    return 1 if kind == "pred" else 8 * DTYPES[kind].itemsize


def read(register, kind):
    if kind == "pred":
        return register != 0
    return register.astype(f"u{DTYPES[kind].itemsize}").view(DTYPES[kind])


def exactly(register, kind):
    """A float register's value, in float64."""
    return read(register, kind).astype(np.float32).astype(np.float64)


def bits(values):
    """A signed integer fills the register with its sign, as a load or a conversion does."""
    if values.dtype.kind in "bi":
        return values.astype(np.int64).view(np.uint64)
    return values.view(f"u{values.itemsize}").astype(np.uint64)


def rounded(values, kind):
    """The bits of the nearest float, ties to even. A NaN loses its sign and its payload."""
    canonical = np.uint64(2 ** (width(kind) - 1) - 1)
    return np.where(
        np.isnan(values), canonical, bits(values.astype(np.float32).astype(DTYPES[kind]))
    )


def split(register, size, count):
    """The register's fields of `size` bits, from the lowest."""
    return [(register >> np.uint64(size * i)) & np.uint64(2**size - 1) for i in range(count)]


def join(fields, size):
    return sum((f & np.uint64(2**size - 1)) << np.uint64(size * i) for i, f in enumerate(fields))


def sum_to_round(a, b):
    """a + b, made odd where float64 cannot hold it, so that rounding it again is still right."""
    total = a + b
    b_part = total - a
    error = (a - (total - b_part)) + (b - b_part)
    is_even = total.view(np.int64) % 2 == 0
    nudged = np.nextafter(total, np.copysign(np.inf, error))
    return np.where(np.isfinite(error) & (error != 0) & is_even, nudged, total)


def approximately(values, ulps):
    """The bits of a float32 that is off by less than `ulps`, in a way that the value decides."""
    nearest = values.astype(np.float32)
    word = bits(nearest)
    scatter = (word * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(40)
    # Past the true value first, so that the whole error stays within the bound.
    across = np.sign(np.abs(values) - np.abs(nearest.astype(np.float64)))
    direction = np.where(across == 0, np.where(scatter & np.uint64(64), 1, -1), across)
    off = word.view(np.int64) + (direction * (scatter % np.uint64(ulps + 1))).astype(np.int64)
    size = np.abs(nearest)
    movable = (size > ulps * np.finfo(np.float32).smallest_subnormal) & (size < 3e38)
    return np.where(movable, off.view(np.uint64), rounded(values, "f32"))
