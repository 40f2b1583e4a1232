"""Element formats, and casts to and from them that use no narrow dtype.

XLA:GPU may delete a cast to FP8 that is followed by a cast back, and `astype` does not saturate,
so rounding is done here with float32 additions and integer operations.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from pallas_kernels.floats import INFINITY, MAGNITUDE, bits, choose, constant_bits, from_bits


@dataclasses.dataclass(frozen=True)
class Format:
    """A floating-point format of at most 16 bits. Its limits are read from its dtype."""

    name: str
    dtype: type[np.generic] = dataclasses.field(repr=False)

    @property
    def info(self) -> np.finfo:
        return ml_dtypes.finfo(self.dtype)

    @property
    def max(self) -> float:
        return float(self.info.max)

    @property
    def smallest_normal(self) -> float:
        return float(self.info.smallest_normal)

    @property
    def saturates(self) -> bool:
        return self.info.bits <= 8

    @property
    def sign_bit(self) -> int:
        return 1 << (self.info.bits - 1)

    @property
    def code_dtype(self) -> type[np.unsignedinteger]:
        return np.uint8 if self.info.bits <= 8 else np.uint16

    def code_of(self, value: float) -> int:
        return int(np.asarray(value, np.float32).astype(self.dtype).view(self.code_dtype))

    @property
    def has_nan(self) -> bool:
        return self.info.bits >= 8

    @property
    def has_negative_zero(self) -> bool:
        return self.code_of(-0.0) != 0


E4M3 = Format("e4m3", ml_dtypes.float8_e4m3fn)
E5M2 = Format("e5m2", ml_dtypes.float8_e5m2)
E2M1 = Format("e2m1", ml_dtypes.float4_e2m1fn)
FORMATS = {
    fmt.name: fmt
    for fmt in (
        *(E4M3, E5M2, E2M1),
        Format("e4m3fnuz", ml_dtypes.float8_e4m3fnuz),
        Format("e5m2fnuz", ml_dtypes.float8_e5m2fnuz),
        Format("e2m3", ml_dtypes.float6_e2m3fn),
        Format("e3m2", ml_dtypes.float6_e3m2fn),
        Format("fp16", np.float16),
        Format("bf16", ml_dtypes.bfloat16),
    )
}


def nearest(magnitude: jax.Array, fmt: Format) -> jax.Array:
    """Rounds a non-negative float32 to the format's nearest value, ties to even. NaN stays."""
    if fmt.info.nexp == 8:  # bfloat16: there is no room above it to add a larger number
        word = bits(magnitude)
        rounded = from_bits((word + 0x7FFF + ((word >> 16) & 1)) & ~0xFFFF)
        return choose(word > INFINITY, magnitude, rounded)
    clipped = _clip(magnitude, fmt)
    # The anchor's float32 spacing is the format's spacing here, so subtracting from it rounds. At
    # a tie its last bit is even. The floor lies mid-binade, so that the difference stays in it.
    floor = 1.5 * fmt.smallest_normal
    anchor = choose(clipped > floor, clipped, floor) * 2.0 ** (23 - fmt.info.nmant)
    rounded = anchor - (anchor - clipped)
    return rounded if fmt.saturates else choose(rounded > fmt.max, math.inf, rounded)


def stochastic(v: jax.Array, fmt: Format, noise: jax.Array) -> jax.Array:
    """Rounds to one of the two neighbours, the nearer being the likelier. NaN stays."""
    magnitude = _clip(jnp.abs(v), fmt)
    spacing = _binade(magnitude, fmt) - (fmt.info.nmant << 23)
    steps = magnitude * from_bits((254 << 23) - spacing)
    below = steps.astype(jnp.int32).astype(jnp.float32)
    rounded = choose(noise < steps - below, below + 1, below) * from_bits(spacing)
    return choose(v != v, v, with_sign(rounded, v))


def with_sign(magnitude: jax.Array, v: jax.Array) -> jax.Array:
    return from_bits(bits(magnitude) | (bits(v) & ~MAGNITUDE))


def encode(v: jax.Array, fmt: Format) -> jax.Array:
    """The int32 code of the value nearest to each float32."""
    if not fmt.saturates:
        return lax.bitcast_convert_type(v.astype(fmt.dtype), jnp.uint16).astype(jnp.int32)
    if fmt.info.nexp == 2:
        return _encode_few_binades(v, fmt)
    clipped = _clip(jnp.abs(v), fmt)
    binade = _binade(clipped, fmt)
    anchor = from_bits(binade + ((23 - fmt.info.nmant) << 23))  # Adding it does the rounding.
    above = binade - constant_bits(fmt.smallest_normal)
    code = bits(clipped + anchor) - bits(anchor) + (above >> (23 - fmt.info.nmant))
    signed = code | ((bits(v) >> 31) & fmt.sign_bit)
    if not fmt.has_negative_zero:
        signed = choose(code == 0, code, signed)
    return choose(v != v, fmt.code_of(math.nan if fmt.has_nan else fmt.max), signed)


def _encode_few_binades(v: jax.Array, fmt: Format) -> jax.Array:
    """The same in half the instructions, for FP4 and E2M3, which have three binades and no NaN.

    The code rises linearly within each binade, ever less steeply, so it is the least of three
    lines. Adding 2^23 rounds each to a whole number, which then stands in the low bits.
    """
    steps, zero = 2**fmt.info.nmant, constant_bits(2.0**23)
    lines = [bits(jnp.abs(v) * (steps / 2**k) + (2.0**23 + k * steps)) for k in range(3)]
    code = functools.reduce(jnp.minimum, lines, zero + fmt.code_of(fmt.max)) - zero
    return choose(bits(v) <= constant_bits(-math.inf), code + fmt.sign_bit, code)


def decode(code: jax.Array, fmt: Format) -> jax.Array:
    """The float32 value of each code."""
    code = code.astype(jnp.int32)
    if not fmt.saturates:
        return lax.bitcast_convert_type(code.astype(jnp.uint16), fmt.dtype).astype(jnp.float32)
    size = code & (fmt.sign_bit - 1)
    offset = constant_bits(fmt.smallest_normal) - (1 << 23)
    normal = from_bits((size << (23 - fmt.info.nmant)) + offset)
    # Read as a normal number, a subnormal code gains half of the smallest normal, and is halved.
    value = choose(normal < fmt.smallest_normal, normal * 2 - fmt.smallest_normal, normal)
    if not fmt.has_negative_zero:
        value = choose(code == fmt.sign_bit, math.nan, value)
    elif fmt.has_nan:
        value = choose(size > fmt.code_of(fmt.max), math.nan, value)
        if fmt.code_of(math.inf) != fmt.code_of(math.nan):
            value = choose(size == fmt.code_of(math.inf), math.inf, value)
    return from_bits(bits(value) | ((code << (32 - fmt.info.bits)) & ~MAGNITUDE))


def decode_by_scaling(code: jax.Array, fmt: Format) -> jax.Array:
    """The same for a format with no NaN, where float32 keeps its subnormals: on a GPU, not a CPU.

    With its fields at the bottom of float32's, a code is its value times a power of two.
    """
    fields = (fmt.sign_bit - 1) << (23 - fmt.info.nmant)
    spread = (code.astype(jnp.int32) << (32 - fmt.info.bits)) >> (8 - fmt.info.nexp)
    return from_bits(spread & (~MAGNITUDE | fields)) * (fmt.smallest_normal * 2.0**126)


def _clip(magnitude: jax.Array, fmt: Format) -> jax.Array:
    limit = fmt.max if fmt.saturates else 2 * fmt.max
    return choose(magnitude > limit, limit, magnitude)


def _binade(magnitude: jax.Array, fmt: Format) -> jax.Array:
    """The bits of the power of two at or below the magnitude, or of the smallest normal."""
    return jnp.maximum(bits(magnitude) & INFINITY, constant_bits(fmt.smallest_normal))
