"""A change of basis around a tile body, such as NVFP4's rotation.

The XLA shell makes it tile by tile, so that no changed copy of the whole array exists. Around
the Mosaic shell it is a pass of its own.
"""

import dataclasses

import jax
from jax.typing import DTypeLike

from pallas_kernels.tile import ELEMENT, Block, Shape, padded


@dataclasses.dataclass(frozen=True)
class Basis:
    """No change. A subclass mixes the values of each `block` of `[batch, rows, columns]`."""

    @property
    def block(self) -> Block:
        return ELEMENT

    def enter(self, x: jax.Array) -> jax.Array:
        """One of a body's inputs as the body is to see it, padded to whole blocks."""
        return x

    def leave(self, y: jax.Array) -> jax.Array:
        """One of a body's outputs as the caller is to see it."""
        return y

    def dtype_after(self, dtype: DTypeLike) -> DTypeLike:
        """The dtype that `leave` makes of this one."""
        return dtype

    def padded(self, shape: Shape) -> Shape:
        return padded(shape, self.block)


UNCHANGED = Basis()
