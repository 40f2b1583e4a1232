"""The tile bodies that quantize and dequantize."""

import dataclasses
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels import formats
from pallas_kernels.body import Body, CastValues, Given, Output, Step, Values
from pallas_kernels.floats import choose
from pallas_kernels.scaling import Quantizer
from pallas_kernels.tile import ELEMENT, Arrays, Block, Tile


def _arrays_of(quantizer: Quantizer) -> list[Output]:
    words = (1, quantizer.codes_per_word), quantizer.word_dtype
    scales = [(quantizer.block, quantizer.scaling.stored_dtype)] if quantizer.block else []
    return [words, *scales]


def _nibble_shift(tile: Tile) -> jax.Array:
    return (tile.position()[1] & 7) * 4


@dataclasses.dataclass(frozen=True)
class QuantizeBody(Body):
    """The codes and the block scales under each quantizer, from one read of the input."""

    quantizers: tuple[Quantizer, ...]

    @property
    def outputs(self) -> Sequence[Output]:
        return [array for quantizer in self.quantizers for array in _arrays_of(quantizer)]

    def step(self, tile: Tile, arrays: Arrays, given: Sequence[Given], state: Arrays) -> Step:
        values = Values(tile, arrays[0], [q.block for q in self.quantizers if q.block])
        outputs = []
        for quantizer, own in zip(self.quantizers, given, strict=True):
            cast = CastValues(values, quantizer, own)
            codes = tile.encode(cast.to_round, cast.format)
            if quantizer.codes_per_word > 1:
                codes = tile.fold("sum", codes << _nibble_shift(tile), ELEMENT, (1, 8))
            outputs += [codes, cast.stored] if quantizer.block else [codes]
        return outputs, state


@dataclasses.dataclass(frozen=True)
class DequantizeBody(Body):
    quantizer: Quantizer
    dtype: DTypeLike

    @property
    def inputs(self) -> Sequence[Block]:
        return [block for block, _ in _arrays_of(self.quantizer)]

    @property
    def outputs(self) -> Sequence[Output]:
        return [(ELEMENT, self.dtype)]

    def step(self, tile: Tile, arrays: Arrays, given: Sequence[Given], state: Arrays) -> Step:
        quantizer, codes, inverse = self.quantizer, arrays[0], given[0].inverse
        if quantizer.codes_per_word > 1:
            codes = (tile.spread(codes.astype(jnp.int32), (1, 8)) >> _nibble_shift(tile)) & 15
        if quantizer.block:
            inverse = quantizer.scaling.inverse(tile.decode, arrays[1], inverse)
        assert inverse is not None
        inverse = tile.spread(inverse, quantizer.block or tile.whole)
        return [tile.decode(codes, quantizer.format) * inverse], state


@dataclasses.dataclass(frozen=True)
class RoundTripBody(Body):
    """Quantizes and dequantizes, without writing the codes."""

    quantizer: Quantizer
    dtype: DTypeLike

    @property
    def outputs(self) -> Sequence[Output]:
        return [(ELEMENT, self.dtype)]

    @property
    def inner_blocks(self) -> Iterable[Block]:
        return [self.quantizer.block or ELEMENT]

    def step(self, tile: Tile, arrays: Arrays, given: Sequence[Given], state: Arrays) -> Step:
        cast = CastValues(Values(tile, arrays[0], self.blocks), self.quantizer, given[0])
        restored = formats.with_sign(cast.restored, cast.values.x)
        if not cast.format.has_negative_zero:
            restored = choose(cast.rounded == 0, 0.0, restored)
        return [restored], state
