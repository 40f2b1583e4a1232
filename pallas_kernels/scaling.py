"""Quantizers: an element format, a block, and a rule that turns an amax into a scale."""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels import floats
from pallas_kernels.floats import F32_MAX, INFINITY, MANTISSA, choose, constant_bits, from_bits
from pallas_kernels.formats import E4M3, Format
from pallas_kernels.tile import Block, Shape, Tile, blocked

Decode = Callable[[jax.Array, Format], jax.Array]  # `formats.decode`, or a tile's
Divide = Callable[[float, jax.Array], jax.Array]  # correctly rounded
_ONE = constant_bits(1)  # Twice this is the bits of 2^127.


class Scale(NamedTuple):
    """`code = cast(x * multiplier)`, and `value(code) * inverse` approximates `x`."""

    multiplier: jax.Array
    inverse: jax.Array


class Scaling:
    """A scale for the whole tensor, one for each block, or both. Amaxes arrive as int32 bits."""

    stored_dtype: ClassVar[DTypeLike] = jnp.float32
    zero_kills_block: ClassVar[bool] = False
    has_subnormal_multiplier: ClassVar[bool] = False

    def needs_tensor_amax(self, block: Block | None) -> bool:
        return False

    def of_tensor(self, amax: jax.Array, fmt: Format, divide: Divide) -> Scale:
        raise NotImplementedError

    def of_blocks(
        self, tile: Tile, amax: jax.Array, fmt: Format, tensor: Scale | None, dtype: DTypeLike
    ) -> tuple[Scale, jax.Array]:
        """The blocks' scales, and what is stored of them. `dtype` is the input's."""
        raise NotImplementedError

    def inverse(self, decode: Decode, stored: jax.Array, tensor: jax.Array | None) -> jax.Array:
        """The blocks' inverse scales, from what was stored and the tensor's inverse scale."""
        return stored


@dataclasses.dataclass(frozen=True)
class Supplied(Scaling):
    """One scale that the caller supplies: delayed scaling, or 1 for a plain cast."""


@dataclasses.dataclass(frozen=True)
class FullRange(Scaling):
    """Maps the amax to the format's largest value: current scaling and block scaling."""

    power_of_two: bool = False
    amax_epsilon: float = 0.0

    def needs_tensor_amax(self, block: Block | None) -> bool:
        return block is None

    def of_tensor(self, amax: jax.Array, fmt: Format, divide: Divide) -> Scale:
        return self._scale(amax, fmt, F32_MAX, divide)

    def of_blocks(
        self, tile: Tile, amax: jax.Array, fmt: Format, tensor: Scale | None, dtype: DTypeLike
    ) -> tuple[Scale, jax.Array]:
        scale = self._scale(amax, fmt, float(jnp.finfo(dtype).max), floats.divide)
        return scale, scale.inverse

    def _scale(self, amax: jax.Array, fmt: Format, on_overflow: float, divide: Divide) -> Scale:
        if self.amax_epsilon:
            amax = jnp.maximum(amax, constant_bits(self.amax_epsilon))
        top = constant_bits(fmt.max)
        amax = _or_else(amax, top)
        if self.power_of_two:
            power = _exponent_over(amax, top - MANTISSA)
            return Scale(from_bits(2 * _ONE - power), floats.power_of_two(power))
        overflows = amax < top - MANTISSA - _ONE
        multiplier = choose(overflows, on_overflow, divide(fmt.max, from_bits(amax)))
        return Scale(multiplier, divide(1.0, multiplier))


@dataclasses.dataclass(frozen=True)
class SharedExponent(Scaling):
    """The E8M0 scale of the MX formats. Rounded up it never clips; the OCP rule rounds down."""

    round_up: bool = True
    to_even: bool = False  # The amax is first rounded to the format's precision, as servers do.
    stored_dtype = jnp.uint8
    has_subnormal_multiplier = True  # 2^-127, in a block that holds an Inf

    def of_blocks(
        self, tile: Tile, amax: jax.Array, fmt: Format, tensor: Scale | None, dtype: DTypeLike
    ) -> tuple[Scale, jax.Array]:
        top = constant_bits(fmt.max)
        early = 1 << (22 - fmt.info.nmant) if self.to_even else 0  # half a step of the binade below
        power = _exponent_over(amax, top - MANTISSA if self.round_up else (top & INFINITY) - early)
        power = choose(amax == INFINITY, 2 * _ONE, power)
        multiplier = floats.power_of_two(2 * _ONE - power)
        return Scale(multiplier, floats.power_of_two(power)), power >> 23

    def inverse(self, decode: Decode, stored: jax.Array, tensor: jax.Array | None) -> jax.Array:
        return floats.power_of_two(stored.astype(jnp.int32) << 23)


@dataclasses.dataclass(frozen=True)
class TwoLevel(Scaling):
    """NVFP4: an E4M3 scale for each block, under one float32 scale for the tensor."""

    stored_dtype = jnp.uint8
    zero_kills_block = True

    def needs_tensor_amax(self, block: Block | None) -> bool:
        return True

    def of_tensor(self, amax: jax.Array, fmt: Format, divide: Divide) -> Scale:
        top = E4M3.max * fmt.max
        amax = _or_else(amax, constant_bits(top))
        scale = jnp.minimum(divide(top, from_bits(amax)), F32_MAX)
        return Scale(scale * np.float32(1 / fmt.max), divide(1.0, scale))

    def of_blocks(
        self, tile: Tile, amax: jax.Array, fmt: Format, tensor: Scale | None, dtype: DTypeLike
    ) -> tuple[Scale, jax.Array]:
        assert tensor is not None
        byte = tile.encode(from_bits(amax) * tensor.multiplier, E4M3)
        inverse = self.inverse(tile.decode, byte, tensor.inverse)
        multiplier = jnp.minimum(tile.reciprocal(inverse), F32_MAX)
        return Scale(multiplier, inverse), byte.astype(jnp.int32)

    def inverse(self, decode: Decode, stored: jax.Array, tensor: jax.Array | None) -> jax.Array:
        assert tensor is not None
        return decode(stored, E4M3) * tensor


def _or_else(amax: jax.Array, default: int) -> jax.Array:
    """Replaces an amax of zero or Inf. The sum wraps Inf around, so one comparison finds both."""
    return choose(amax + floats.SMALLEST_NORMAL <= floats.SMALLEST_NORMAL, default, amax)


def _exponent_over(amax: jax.Array, divisor: int) -> jax.Array:
    """The exponent field of amax / divisor, rounded down, and at least that of 2^-127.

    Both are bits. A divisor that is less by MANTISSA rounds up instead.
    """
    return jnp.maximum(amax + (_ONE - divisor), 0) & INFINITY


@dataclasses.dataclass(frozen=True)
class Quantizer:
    """One way to quantize a matrix. A `block` of None is the whole tensor."""

    format: Format
    block: Block | None
    scaling: Scaling
    stochastic: bool = False

    @property
    def needs_tensor_amax(self) -> bool:
        return self.scaling.needs_tensor_amax(self.block)

    @property
    def has_tensor_scale(self) -> bool:
        return self.block is None or self.needs_tensor_amax

    @property
    def codes_per_word(self) -> int:
        """Four-bit codes are packed along the columns, the first in the lowest bits."""
        return 8 if self.format.info.bits == 4 else 1

    @property
    def word_dtype(self) -> DTypeLike:
        return jnp.uint32 if self.codes_per_word > 1 else self.format.code_dtype

    @property
    def T(self) -> "Quantizer":
        return dataclasses.replace(self, block=self.block and self.block[::-1])

    def blocks_in(self, shape: Shape) -> int:
        return math.prod(blocked(shape, self.block)) if self.block else 1
