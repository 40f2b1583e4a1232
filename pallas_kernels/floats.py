"""Float32 arithmetic done on the bits, where compilers and hardware cannot bend it.

CPUs flush subnormals, GPUs divide approximately, and XLA rewrites divisions. None of that touches
integer operations. Everything here runs in a Mosaic kernel as well as under plain `jit`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Numbers = jax.Array | np.ndarray  # on the device, or on the host
F32_MAX = float(np.finfo(np.float32).max)
MAGNITUDE = 0x7FFFFFFF
INFINITY = 0x7F800000  # also the exponent field; a larger magnitude is a NaN
MANTISSA = 0x007FFFFF
SMALLEST_NORMAL = 0x00800000


def bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.float32)


def constant_bits(value: float) -> int:
    return int(np.float32(value).view(np.int32))


def power_of_two(exponent_field: jax.Array) -> jax.Array:
    """2^(e - 127), from the bits `e << 23`, for e from 0 to 254."""
    return from_bits(jnp.maximum(exponent_field, SMALLEST_NORMAL >> 1))


def choose(condition: jax.Array, a: jax.Array | float, b: jax.Array | float) -> jax.Array:
    """`jnp.where` that keeps to 32 bits under `jax_enable_x64`, and traces no inner `jit`."""
    like = next((v for v in (a, b) if isinstance(v, jax.Array)), None)
    dtype = like.dtype if like is not None else jnp.int32 if isinstance(a, int) else jnp.float32
    full = lambda v: v if isinstance(v, jax.Array) else lax.full(condition.shape, v, dtype)
    chosen = lax.select(condition, full(a), full(b))
    # Where `a` is a constant, Mosaic takes the result to be unsigned. A bitcast restates its type.
    return bits(from_bits(chosen)) if dtype == jnp.int32 else chosen


def divide(a: jax.Array | float, b: jax.Array) -> jax.Array:
    """The correctly rounded quotient of non-negative numbers, however the backend divides.

    An approximate quotient of the mantissas is corrected by its exact integer remainder. Where an
    operand is zero or not finite, the backend's own quotient stands. A constant must be normal.
    """
    a_bits = _renormalized(bits(a)) if isinstance(a, jax.Array) else np.int32(constant_bits(a))
    b_bits = _renormalized(bits(b))
    top, bottom = (a_bits & MANTISSA) | SMALLEST_NORMAL, (b_bits & MANTISSA) | SMALLEST_NORMAL
    borrow = choose(bottom > top, 1, 0)
    top = top * (borrow + 1)  # Now 1 <= top / bottom < 2.
    reciprocal = _reciprocal(bottom.astype(jnp.float32))
    guess = (top.astype(jnp.float32) * 2.0**23 * reciprocal).astype(jnp.int32)
    remainder = (top << 23) - guess * bottom  # Both terms wrap; their difference is small.
    steps = (remainder.astype(jnp.float32) * reciprocal).astype(jnp.int32)
    twice = (remainder - steps * bottom) * 2  # A quotient is never exactly half way.
    nudge = choose(twice > bottom, 1, 0) - choose(twice + bottom < 0, 1, 0)
    # A subnormal is rounded again, and must know on which side of the mantissa the quotient lies.
    side = jnp.minimum(jnp.maximum(twice - 2 * nudge * bottom, -1), 1)
    exponent = (a_bits >> 23) - (b_bits >> 23) + 126 - borrow
    quotient = _assembled(exponent, (guess + steps + nudge) * 4 + side)
    ordinary = _is_positive_and_finite(b)
    if isinstance(a, jax.Array):
        ordinary &= _is_positive_and_finite(a)
    return choose(ordinary, quotient, a / b)


def _reciprocal(x: jax.Array) -> jax.Array:
    return 1 / x


def _assembled(exponent: jax.Array, quarters: jax.Array) -> jax.Array:
    """The float32 nearest to quarters * 2^(exponent - 151), for quarters from 2^25 to 2^26."""
    dropped = 2 + jnp.minimum(jnp.maximum(-exponent, 0), 25)  # more, where it is subnormal
    half = lax.full_like(dropped, 1) << (dropped - 1)
    mantissa = (quarters + half - 1 + ((quarters >> dropped) & 1)) >> dropped
    return from_bits(choose(exponent > 253, INFINITY, (jnp.maximum(exponent, 0) << 23) + mantissa))


def _is_positive_and_finite(x: jax.Array) -> jax.Array:
    return (bits(x) > 0) & (bits(x) < INFINITY)


def _renormalized(magnitude: jax.Array) -> jax.Array:
    """A subnormal's bits as a normal number's would be, if the exponent could go below 1."""
    tiny = magnitude < SMALLEST_NORMAL
    return choose(tiny, bits(magnitude.astype(jnp.float32)) - (149 << 23), magnitude)


def normalized(magnitude: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The biased exponent and the mantissa in [1, 2) of a non-zero magnitude, even a subnormal."""
    magnitude = _renormalized(magnitude)
    return magnitude >> 23, from_bits((magnitude & MANTISSA) | constant_bits(1))


def ordered(x_bits: jax.Array) -> jax.Array:
    """Maps a float's bits to an integer that sorts as the float does, and back again."""
    return x_bits ^ ((x_bits >> 31) & MAGNITUDE)


def uniform(row: jax.Array, column: jax.Array, seed: jax.Array) -> jax.Array:
    """A number in [0, 1) that is a hash of the position, so that tiling cannot change it."""
    word = lambda value: np.uint32(value).view(np.int32)
    state = mix(row * word(0x9E3779B1) + seed) + column * word(0x85EBCA77)
    return (mix(state) & 0xFFFFFF).astype(jnp.float32) * 2.0**-24


def mix(state: jax.Array) -> jax.Array:
    for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        state = (state ^ ((state >> shift) & (2 ** (32 - shift) - 1))) * factor
    return state ^ ((state >> 15) & 0x1FFFF)
