"""The values that a quantized block can take, in plain `jnp`, with scales that the caller chooses.

The kernels find each scale from its block's amax. This serves what they lack: integers, a scale for
a whole row, and scales that were searched for.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import formats
from pallas_kernels.formats import E4M3, FORMATS
from pallas_kernels.scaling import FullRange, Scaling, SharedExponent, TwoLevel
from pallas_kernels.tile import Block, Shape, blocked

INTEGERS = {"int8": 8, "int4": 4}  # They are symmetric, so the lowest code is unused.
ROW: Block = (1, 2**30)  # longer than any row


@dataclasses.dataclass(frozen=True)
class Grid:
    format: str
    block: Block | None  # None is the whole tensor
    scaling: Scaling

    @property
    def bits(self) -> int:
        return INTEGERS.get(self.format) or FORMATS[self.format].info.bits

    @property
    def top(self) -> float:
        return 2 ** (self.bits - 1) - 1 if self.format in INTEGERS else FORMATS[self.format].max

    def nearest(self, x: jax.Array, scale_inv: jax.Array) -> jax.Array:
        """The value of each element's code. Under a scale of zero, that is zero."""
        v = x / jnp.where(scale_inv == 0, jnp.inf, scale_inv)
        if self.format in INTEGERS:
            return jnp.round(v).clip(-self.top, self.top)
        return formats.with_sign(formats.nearest(jnp.abs(v), FORMATS[self.format]), v)

    def rounded(self, x: jax.Array, scale_inv: jax.Array) -> jax.Array:
        return self.nearest(x, scale_inv) * scale_inv

    def scale_inv(self, amax: jax.Array, tensor_amax: jax.Array) -> jax.Array:
        """What the recipe's rule gives blocks of this amax."""
        exact = amax / self.top
        match self.scaling:
            case TwoLevel():
                unit = jnp.where(tensor_amax > 0, tensor_amax, 1) / (self.top * E4M3.max)
                return formats.nearest(exact / unit, E4M3) * unit
            case SharedExponent(round_up=False):
                return jnp.ldexp(1.0, jnp.frexp(amax)[1] - math.frexp(self.top)[1])
            case SharedExponent() | FullRange(power_of_two=True):
                mantissa, exponent = jnp.frexp(exact)
                return jnp.ldexp(1.0, exponent - (mantissa == 0.5))
        return exact

    def scale_bytes(self, shape: Shape) -> int:
        """Of a tensor that is `[batch, rows, columns]`."""
        if self.bits == 16:
            return 0
        blocks = math.prod(blocked(shape, self.block)) if self.block else 0
        has_tensor_scale = not self.block or self.scaling.needs_tensor_amax(self.block)
        return blocks * jnp.dtype(self.scaling.stored_dtype).itemsize + 4 * has_tensor_scale


def in_blocks(x: jax.Array | np.ndarray, block: Sequence[int]) -> jax.Array:
    """`[..., rows, columns]` as `[..., blocks, rows, blocks, columns]`, padded with zeros."""
    (*batch, rows, columns), (high, wide) = x.shape, map(min, block, x.shape[-2:])
    padded = jnp.pad(x, [*[(0, 0)] * len(batch), (0, -rows % high), (0, -columns % wide)])
    return padded.reshape(*batch, -(-rows // high), high, -(-columns // wide), wide)


def spread(scales: jax.Array, block: Sequence[int], shape: Sequence[int]) -> jax.Array:
    """One number for each block, repeated for each element of a tensor of this shape."""
    (rows, columns), (high, wide) = shape[-2:], map(min, block, shape[-2:])
    return scales.repeat(high, -2).repeat(wide, -1)[..., :rows, :columns]
