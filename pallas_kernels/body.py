"""The contract between a tile body and the shells, and the views of a tile that bodies share."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels import floats, formats
from pallas_kernels.floats import MAGNITUDE, bits
from pallas_kernels.scaling import Divide, Quantizer, Scale
from pallas_kernels.tile import ELEMENT, Arrays, Block, Fold, Reduction, Tile, covering

Output = tuple[Block, DTypeLike]  # an array with one number of this dtype for each such block
Step = tuple[Arrays, Arrays]  # a tile's part of each output, and the running totals
# Added to twice a float's bits, which have lost its sign, this wraps zero around to the top.
_ZERO_HIGHEST = np.int32(0x7FFFFFFE)


class Given(NamedTuple):
    """What a quantizer needs from outside the tile."""

    scale: Scale | None = None
    seed: jax.Array | None = None
    inverse: jax.Array | None = None  # all that is stored of `scale`, for dequantizing
    amax: jax.Array | None = None  # the bits of the tensor's, or their complement, for `scale`

    def with_scale(self, quantizer: Quantizer, divide: Divide) -> "Given":
        if self.amax is None:
            return self
        amax = self.amax ^ (self.amax >> 31)
        return self._replace(
            scale=quantizer.scaling.of_tensor(amax, quantizer.format, divide), amax=amax
        )

    def on_shard(self, shard: jax.Array) -> "Given":
        """Each shard counts its positions from zero, so it needs a seed of its own."""
        return self if self.seed is None else self._replace(seed=self.seed + 0x3C6EF372 * shard)


def outline_of(given: Sequence[Given]) -> tuple[Given, ...]:
    return jax.tree.map(lambda _: 0, tuple(given))


@dataclasses.dataclass(frozen=True)
class Body(abc.ABC):
    """One operation. A worker calls `start` on its first tile, `step` on each, then `finish`.

    Bodies are frozen and hashable, so that JAX lowers each of them once for each shape.
    """

    @property
    def inputs(self) -> Sequence[Block]:
        """For each input array, the block that one of its numbers stands for."""
        return [ELEMENT]

    @property
    def outputs(self) -> Sequence[Output]:
        return []

    @property
    def totals(self) -> Sequence[np.dtype]:
        """The dtype of each scalar that `finish` returns."""
        return []

    @property
    def inner_blocks(self) -> Iterable[Block]:
        """Blocks that the body folds over, besides those of its arrays."""
        return []

    @cached_property
    def blocks(self) -> frozenset[Block]:
        return frozenset([*self.inputs, *(block for block, _ in self.outputs), *self.inner_blocks])

    def prepared(self, given: Sequence[Given], divide: Divide) -> Sequence[Given]:
        """What `start` and `step` get. A shell makes it once, before its first tile."""
        return given

    def start(self, tile: Tile, load: Callable[[], Arrays], given: Sequence[Given]) -> Arrays:
        return []

    @abc.abstractmethod
    def step(self, tile: Tile, arrays: Arrays, given: Sequence[Given], state: Arrays) -> Step:
        """`given` has an entry for each of the body's quantizers."""

    def finish(self, tile: Tile, state: Arrays) -> Arrays:
        return []

    def visit(self, tile: Tile, arrays: Arrays, given: Sequence[Given]) -> Step:
        """All the work of a worker that has only this tile."""
        outputs, state = self.step(tile, arrays, given, self.start(tile, lambda: arrays, given))
        return outputs, self.finish(tile, state)


class Values:
    """A tile of the input. Each thing is computed once, and only if it is asked for."""

    def __init__(self, tile: Tile, x: jax.Array, blocks: Iterable[Block], both: bool = False):
        """With `both`, the smallest magnitudes are found in the same pass as the largest."""
        self.tile, self.loaded, self.x, self._both = tile, x, tile.widen(x), both
        self._blocks = sorted({*blocks, tile.own} - {ELEMENT})
        self._extremes = functools.cache(self._fold)

    def amax(self, block: Block) -> jax.Array:
        """The bits of each block's largest magnitude, ignoring NaN."""
        return self._extremes(block)[0]

    def smallest(self, block: Block) -> jax.Array:
        """The bits of each block's smallest non-zero magnitude, or 0. It needs `both`."""
        return ((self._extremes(block)[1] - _ZERO_HIGHEST) >> 1) & MAGNITUDE

    def _fold(self, block: Block) -> Arrays:
        """Starts from the largest smaller block, so that nested blocks share their work."""
        nested = [b for b in self._blocks if b != block and covering([b, block]) == block]
        if inner := max(nested, key=np.prod, default=None):
            hows: list[Reduction] = ["max", "min"]
            return self.tile.fold_together(
                [*zip(hows, self._extremes(inner), strict=False)], inner, block
            )
        least: list[Fold] = [("min", bits(self.x) * 2 + _ZERO_HIGHEST)] if self._both else []
        return self.tile.amax(self.loaded, block, least)


class CastValues:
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
        multiplier = self.tile.spread(self.scale.multiplier, self.block)
        if self.quantizer.scaling.has_subnormal_multiplier:
            return self.tile.times_power_of_two(self.values.x, multiplier)
        return self.values.x * multiplier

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
