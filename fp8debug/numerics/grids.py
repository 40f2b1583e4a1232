"""The values that a quantized block can take, in plain array code.

The kernels find each scale from its block's amax. This serves what they lack: integers, zero
points, a scale for a whole row, scales that were searched for, and decoding in NumPy.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.numerics.measures import Array, ArrayT, namespace
from pallas_kernels import formats
from pallas_kernels.formats import E4M3, FORMATS
from pallas_kernels.scaling import FullRange, Scaling, SharedExponent, TwoLevel
from pallas_kernels.tile import Block, Shape, blocked

INTEGERS = {"int8": 8, "int4": 4}
_TIE = 1 - 2**-20  # A few last bits of a quotient.
ROW: Block = (1, 2**30)  # longer than any row


class ScaledCodes(NamedTuple):
    """They stand for `(data - zero_point) * scale_inv`, with one of each for a block."""

    data: jax.Array
    scale_inv: jax.Array
    zero_point: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Grid:
    format: str
    block: Block | None  # None is the whole tensor
    scaling: Scaling
    asymmetric: bool = False  # integers only
    narrow_range: bool = False  # Symmetric integers leave the lowest code unused.
    fixed_range: float | None = None  # stands for every block's amax

    @property
    def bits(self) -> int:
        return INTEGERS.get(self.format) or FORMATS[self.format].info.bits

    @property
    def top(self) -> float:
        """Where a block's amax lands. For integers that is half of their whole range."""
        if self.format in INTEGERS:
            return 2 ** (self.bits - 1) - (1 if self.narrow_range else 0.5)
        return FORMATS[self.format].max

    def nearest(
        self, x: jax.Array, scale_inv: jax.Array, zero_point: jax.Array | None = None
    ) -> jax.Array:
        """The value of each element's code. Under a scale of zero, it stands for zero."""
        v = x / jnp.where(scale_inv == 0, jnp.inf, scale_inv)
        if self.format not in INTEGERS:
            return formats.with_sign(formats.nearest(jnp.abs(v), FORMATS[self.format]), v)
        half = 2 ** (self.bits - 1)
        if zero_point is not None:
            return (jnp.round(v) + zero_point.astype(v.dtype)).clip(-half, half - 1)
        # A negative amax lies on a tie, which must not be left to how the division was compiled.
        lowest = self.narrow_range - half
        return jnp.where(v < -self.top * _TIE, lowest, jnp.round(v).clip(max=half - 1))

    def rounded(
        self, x: jax.Array, scale_inv: jax.Array, zero_point: jax.Array | None = None
    ) -> jax.Array:
        codes = self.nearest(x, scale_inv, zero_point)
        return (codes if zero_point is None else codes - zero_point.astype(codes.dtype)) * scale_inv

    def scale_inv(self, amax: jax.Array, tensor_amax: jax.Array) -> jax.Array:
        """What the recipe's rule gives blocks of this amax."""
        assert not self.asymmetric, "An amax alone does not fix such a scale."
        if self.fixed_range:
            amax = jnp.where(jnp.isnan(amax), amax, self.fixed_range)
        exact = amax / self.top
        match self.scaling:
            case TwoLevel():
                unit = self.tensor_scale(tensor_amax)
                return formats.nearest(exact / unit, E4M3) * unit
            case SharedExponent(round_up=False, to_even=to_even):
                amax /= 1 - to_even * 2.0 ** (-2 - FORMATS[self.format].info.nmant)
                return jnp.ldexp(1.0, jnp.frexp(amax)[1] - math.frexp(self.top)[1])
            case SharedExponent() | FullRange(power_of_two=True):
                mantissa, exponent = jnp.frexp(exact)
                return jnp.ldexp(1.0, exponent - (mantissa == 0.5))
        return exact

    def tensor_scale(self, tensor_amax: jax.Array) -> jax.Array:
        """What the E4M3 scales of a two-level grid are multiples of."""
        return jnp.where(tensor_amax > 0, tensor_amax, 1) / (self.top * E4M3.max)

    def spanning(self, low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The inverse scales and zero points that take these ranges to all the codes.

        A range must hold zero, so that zero has a code of its own.
        """
        steps, half = 2**self.bits - 1, 2 ** (self.bits - 1)
        scale_inv = high / steps - low / steps  # Their difference could overflow.
        zero_point = -half - jnp.round(low / jnp.where(scale_inv == 0, jnp.inf, scale_inv))
        return scale_inv, zero_point.clip(-half, half - 1).astype(jnp.int8)

    def quantize(self, x: jax.Array) -> ScaledCodes:
        """A matrix. Only a fixed range moves a value by more than half a step."""
        blocks = in_blocks(x, block := self.block or x.shape)
        if not self.asymmetric:
            amax = jnp.abs(blocks).max((1, 3), initial=0)
            scale_inv = self.scale_inv(amax, amax.max(initial=0))
            codes = self.nearest(x, spread(scale_inv, block, x.shape))
            dtype = jnp.int8 if self.format in INTEGERS else FORMATS[self.format].dtype
            return ScaledCodes(codes.astype(dtype), scale_inv)
        found = self.spanning(blocks.min((1, 3), initial=0), blocks.max((1, 3), initial=0))
        codes = self.nearest(x, *(spread(each, block, x.shape) for each in found))
        return ScaledCodes(codes.astype(jnp.int8), *found)

    @property
    def has_free_scales(self) -> bool:
        """Whether each row has scales of its own that may be any float, as no kernel's do."""
        return self.format in INTEGERS or self.block == ROW

    def scale_bytes(self, shape: Shape, itemsize: int = 4) -> int:
        """Of a tensor that is `[batch, rows, columns]`. Free scales take its own `itemsize`."""
        if self.bits == 16:
            return 0
        blocks = math.prod(blocked(shape, self.block)) if self.block else 0
        has_tensor_scale = not self.block or self.scaling.needs_tensor_amax(self.block)
        each = itemsize if self.has_free_scales else jnp.dtype(self.scaling.stored_dtype).itemsize
        return blocks * each + blocks * self.asymmetric * self.bits // 8 + 4 * has_tensor_scale


def dequantize(
    data: ArrayT, scale_inv: Array, zero_point: Array | None, block: Block | None
) -> ArrayT:
    """The float32 values of a matrix of codes, computed by the library that holds them."""
    xp, (rows, columns) = namespace(data), data.shape
    blocks = in_blocks(xp.asarray(data, np.float32), block or data.shape)
    if zero_point is not None:
        blocks = blocks - zero_point.astype(np.float32)[:, None, :, None]
    values = blocks * scale_inv[:, None, :, None]
    return values.reshape(math.prod(values.shape[:2]), math.prod(values.shape[2:]))[:rows, :columns]


def sides(block: Sequence[int], shape: Sequence[int]) -> Block:
    """A block's rows and columns in a tensor of this shape, which it does not outgrow."""
    return min(block[0], shape[-2] or 1), min(block[1], shape[-1] or 1)


def in_blocks(x: ArrayT, block: Sequence[int]) -> ArrayT:
    """`[..., rows, columns]` as `[..., blocks, rows, blocks, columns]`, padded with zeros."""
    xp, (*batch, rows, columns), (high, wide) = namespace(x), x.shape, sides(block, x.shape)
    if rows % high or columns % wide:
        x = xp.pad(x, [*[(0, 0)] * len(batch), (0, -rows % high), (0, -columns % wide)])
    return xp.reshape(x, (*batch, -(-rows // high), high, -(-columns // wide), wide))


def spread(scales: jax.Array, block: Sequence[int], shape: Sequence[int]) -> jax.Array:
    """One number for each block, repeated for each element of a tensor of this shape."""
    (rows, columns), (high, wide) = shape[-2:], sides(block, shape)
    return scales.repeat(high, -2).repeat(wide, -1)[..., :rows, :columns]
