"""The tile bodies that quantize and dequantize, and the views of a tile that all bodies share."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import floats, formats
from pallas_kernels.floats import MAGNITUDE, bits, choose
from pallas_kernels.scaling import Quantizer, Scale
from pallas_kernels.tile import ELEMENT, Arrays, Block, Body, Reduction, Tile, covering

# Added to twice a float's bits, which have lost its sign, this wraps zero around to the top.
_ZERO_HIGHEST = np.int32(0x7FFFFFFE)


class Given(NamedTuple):
    """What a quantizer needs from outside the tile."""

    scale: Scale | None = None
    seed: jax.Array | None = None

    def on_shard(self, shard: jax.Array) -> "Given":
        """Each shard counts its positions from zero, so it needs a seed of its own."""
        return self if self.seed is None else self._replace(seed=self.seed + 0x3C6EF372 * shard)


class Values:
    """A tile of the input. Each thing is computed once, and only if it is asked for."""

    def __init__(self, tile: Tile, x: jax.Array, blocks: Iterable[Block]):
        self.tile, self.loaded, self.x = tile, x, tile.widen(x)
        self._blocks = sorted({*blocks, tile.own} - {ELEMENT})
        self._folded: dict[tuple[Reduction, Block], jax.Array] = {}

    def amax(self, block: Block) -> jax.Array:
        """The bits of each block's largest magnitude, ignoring NaN."""
        return self._fold("max", block, lambda inner: self.tile.amax(self.loaded, inner))

    def smallest(self, block: Block) -> jax.Array:
        """The bits of each block's smallest non-zero magnitude, or 0."""

        def least_key(inner: Block) -> jax.Array:
            return self.tile.fold("min", bits(self.x) * 2 + _ZERO_HIGHEST, ELEMENT, inner)

        return ((self._fold("min", block, least_key) - _ZERO_HIGHEST) >> 1) & MAGNITUDE

    def _fold(
        self, how: Reduction, block: Block, from_elements: Callable[[Block], jax.Array]
    ) -> jax.Array:
        """Starts from the largest smaller block, so that nested blocks share their work."""
        if (how, block) not in self._folded:
            nested = [b for b in self._blocks if b != block and covering([b, block]) == block]
            if inner := max(nested, key=np.prod, default=None):
                folded = self.tile.fold(how, self._fold(how, inner, from_elements), inner, block)
            else:
                folded = from_elements(block)
            self._folded[how, block] = folded
        return self._folded[how, block]


class Cast:
    """A tile under one quantizer."""

    def __init__(self, values: Values, quantizer: Quantizer, given: Given):
        self.values, self.tile, self.quantizer = values, values.tile, quantizer
        self.format, self.seed = quantizer.format, given.seed
        self.block = quantizer.block or self.tile.whole
        if quantizer.block:
            self.scale, self.stored = quantizer.scaling.of_blocks(
                self.tile, values.amax(self.block), self.format, given.scale, values.loaded.dtype
            )
        else:
            assert given.scale is not None
            self.scale = given.scale

    @cached_property
    def scaled(self) -> jax.Array:
        return self.values.x * self.tile.spread(self.scale.multiplier, self.block)

    @cached_property
    def to_round(self) -> jax.Array:
        if self.seed is None:
            return self.scaled
        noise = floats.uniform(*self.tile.position(), self.seed)
        return formats.stochastic(self.scaled, self.format, noise)

    @cached_property
    def rounded(self) -> jax.Array:
        """The magnitude of each code's value."""
        return self.tile.nearest(self.to_round, self.format)

    @cached_property
    def restored(self) -> jax.Array:
        """The magnitude of each dequantized value."""
        # `abs` changes no number. It stops the product from fusing with a later subtraction,
        # which would skip its rounding and report an error where there is none.
        return jnp.abs(self.rounded * self.tile.spread(self.scale.inverse, self.block))


def _arrays_of(quantizer: Quantizer) -> list[tuple[Block, Any]]:
    words = ((1, quantizer.codes_per_word), quantizer.word_dtype)
    return (
        [words, (quantizer.block, quantizer.scaling.stored_dtype)] if quantizer.block else [words]
    )


def _nibble_shift(tile: Tile) -> jax.Array:
    return (tile.position()[1] & 7) * 4


@dataclasses.dataclass(frozen=True)
class QuantizeBody(Body):
    """The codes and the block scales under each quantizer, from one read of the input."""

    quantizers: tuple[Quantizer, ...]

    @property
    def outputs(self) -> Sequence[tuple[Block, Any]]:
        return [array for quantizer in self.quantizers for array in _arrays_of(quantizer)]

    def step(self, tile: Tile, arrays: Arrays, scalars: Any, state: Any) -> tuple[Arrays, Any]:
        values = Values(tile, arrays[0], [q.block for q in self.quantizers if q.block])
        outputs = []
        for quantizer, given in zip(self.quantizers, scalars, strict=True):
            cast = Cast(values, quantizer, given)
            codes = tile.encode(cast.to_round, cast.format)
            if quantizer.codes_per_word > 1:
                codes = tile.fold("sum", codes << _nibble_shift(tile), ELEMENT, (1, 8))
            outputs += [codes, cast.stored] if quantizer.block else [codes]
        return outputs, state


@dataclasses.dataclass(frozen=True)
class DequantizeBody(Body):
    quantizer: Quantizer
    dtype: Any

    @property
    def inputs(self) -> Sequence[Block]:
        return [block for block, _ in _arrays_of(self.quantizer)]

    @property
    def outputs(self) -> Sequence[tuple[Block, Any]]:
        return [(ELEMENT, self.dtype)]

    def step(self, tile: Tile, arrays: Arrays, scalars: Any, state: Any) -> tuple[Arrays, Any]:
        quantizer, codes, inverse = self.quantizer, arrays[0], scalars
        if quantizer.codes_per_word > 1:
            codes = (tile.spread(codes.astype(jnp.int32), (1, 8)) >> _nibble_shift(tile)) & 15
        if quantizer.block:
            inverse = quantizer.scaling.inverse(tile.decode, arrays[1], inverse)
        inverse = tile.spread(inverse, quantizer.block or tile.whole)
        return [tile.decode(codes, quantizer.format) * inverse], state


@dataclasses.dataclass(frozen=True)
class RoundTripBody(Body):
    """Quantizes and dequantizes, without writing the codes."""

    quantizer: Quantizer
    dtype: Any

    @property
    def outputs(self) -> Sequence[tuple[Block, Any]]:
        return [(ELEMENT, self.dtype)]

    @property
    def inner_blocks(self) -> Iterable[Block]:
        return [self.quantizer.block or ELEMENT]

    def step(self, tile: Tile, arrays: Arrays, scalars: Any, state: Any) -> tuple[Arrays, Any]:
        cast = Cast(Values(tile, arrays[0], self.blocks), self.quantizer, scalars)
        restored = formats.with_sign(cast.restored, cast.values.x)
        if not cast.format.has_negative_zero:
            restored = choose(cast.rounded == 0, 0.0, restored)
        return [restored], state
