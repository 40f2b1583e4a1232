"""What a shell offers a tile body.

A body sees one tile of a `[batch, rows, columns]` array. Its values hold either one number for
each element or one for each block, and it knows nothing else of their shape.
"""

import abc
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels import floats, formats
from pallas_kernels.floats import INFINITY, MAGNITUDE, SMALLEST_NORMAL, bits
from pallas_kernels.formats import Format

Block = tuple[int, int]
Shape = tuple[int, int, int]
Ranks = tuple[int, int, int]  # how many axes make up the batch, the rows and the columns
Reduction = Literal["max", "min", "sum"]
Kind = Literal["nonzero", "nan", "inf"]
Arrays = Sequence[jax.Array]
Fold = tuple[Reduction, jax.Array]
ELEMENT: Block = (1, 1)
COMBINE = {"max": jnp.maximum, "min": jnp.minimum, "sum": jnp.add}
REDUCE = {"max": lax.reduce_max, "min": lax.reduce_min, "sum": lax.reduce_sum}
# Added to twice a float's bits, which have lost its sign, this wraps NaN around to the bottom.
_NAN_LOWEST = np.uint32(0x80FFFFFF).view(np.int32)


def identity(how: Reduction, dtype: DTypeLike) -> np.generic:
    """Extremes are always taken on int32 keys."""
    return np.dtype(dtype).type({"max": -(2**31), "min": 2**31 - 1, "sum": 0}[how])


def covering(blocks: Iterable[Block]) -> Block:
    """The smallest block that each of these divides."""
    rows, columns = zip(ELEMENT, *blocks, strict=True)
    return math.lcm(*rows), math.lcm(*columns)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def blocked(shape: Shape, block: Block) -> Shape:
    """The shape of an array with one number for each block."""
    return shape[0], -(-shape[1] // block[0]), -(-shape[2] // block[1])


def padded(shape: Shape, block: Block) -> Shape:
    """The shape grown to whole blocks."""
    return shape[0], round_up(shape[1], block[0]), round_up(shape[2], block[1])


def resized(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """`x` cut off, or filled up with zeros, at the end of each axis."""
    ends = [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)]
    return x if x.shape == tuple(shape) else lax.pad(x, np.zeros((), x.dtype), ends)


def is_symbolic(shape: Iterable[int]) -> bool:
    """Whether a size is known only at run time, as in an exported program."""
    return any(map(jax.export.is_symbolic_dim, shape))


def groups_of(ranks: Ranks) -> list[range]:
    return [range(*ends) for ends in itertools.pairwise(itertools.accumulate([0, *ranks]))]


class Stack(NamedTuple):
    """A tensor that stands for `[batch, rows, columns]`, with its axes in order but not merged."""

    array: jax.Array
    ranks: Ranks = (1, 1, 1)

    @property
    def groups(self) -> list[range]:
        return groups_of(self.ranks)

    @property
    def shape(self) -> Shape:
        batch, rows, columns = (math.prod(self.array.shape[g.start : g.stop]) for g in self.groups)
        return batch, rows, columns


class Tile(abc.ABC):
    """Past the array's edges, a tile holds zeros."""

    whole: Block  # the tile as one block; a value for it is a scalar
    own: Block  # the elements that one thread reduces without talking to another

    @abc.abstractmethod
    def fold(self, how: Reduction, values: jax.Array, start: Block, end: Block) -> jax.Array:
        """Reduces one value for each `start` block to one for each larger `end` block."""

    @abc.abstractmethod
    def fold_together(
        self, folds: Sequence[Fold], start: Block, end: Block, grain: Block | None = None
    ) -> list[jax.Array]:
        """Several folds at once. A sum of booleans is an int32 count.

        `grain` is a hint: the values were computed with something spread over these blocks.
        """

    @abc.abstractmethod
    def spread(self, values: jax.Array, start: Block, end: Block = ELEMENT) -> jax.Array:
        """Repeats one value for each `start` block over the smaller `end` blocks in it."""

    @abc.abstractmethod
    def position(self) -> tuple[jax.Array, jax.Array]:
        """Each element's row, counted through the batch, and its column."""

    @abc.abstractmethod
    def inside(self) -> jax.Array | None:
        """Which elements lie inside the array, or None if the array has no ragged edge."""

    # A shell may have faster ways to the results of the methods below.

    def count(self, block: Block) -> jax.Array | np.float32:
        """How many of each block's elements lie inside the array."""
        if (inside := self.inside()) is None:
            return np.float32(math.prod(block))
        return self.fold("sum", floats.choose(inside, 1.0, 0.0), ELEMENT, block)

    def widen(self, x: jax.Array) -> jax.Array:
        return x.astype(jnp.float32)

    def amax(self, x: jax.Array, block: Block, others: Sequence[Fold]) -> Arrays:
        """The bits of each block's largest magnitude, ignoring NaN, and then the other folds."""
        own: Fold = "max", bits(self.widen(x)) * 2 + _NAN_LOWEST
        keys, *rest = self.fold_together([own, *others], ELEMENT, block)
        return [((jnp.maximum(keys, _NAN_LOWEST) - _NAN_LOWEST) >> 1) & MAGNITUDE, *rest]

    def reciprocal(self, x: jax.Array) -> jax.Array:
        """Correctly rounded."""
        return floats.divide(1.0, x)

    def times_power_of_two(self, x: jax.Array, power: jax.Array) -> jax.Array:
        """A CPU or a TPU would read 2^-127 as zero, so that power is taken in two steps."""
        normal = floats.from_bits(jnp.maximum(bits(power), SMALLEST_NORMAL))
        return x * normal * floats.choose(bits(power) < SMALLEST_NORMAL, 0.5, 1.0)

    def nearest(self, v: jax.Array, fmt: Format) -> jax.Array:
        """The magnitude of `v`, rounded to the format."""
        return formats.nearest(jnp.abs(v), fmt)

    def encode(self, v: jax.Array, fmt: Format) -> jax.Array:
        return formats.encode(v, fmt)

    def decode(self, codes: jax.Array, fmt: Format) -> jax.Array:
        return formats.decode(codes, fmt)

    # Only `fold_together` may be given what follows, since a shell may have folded it already.

    def magnitudes(self, x: jax.Array) -> jax.Array:
        """The bits of each magnitude, of which to take the largest. A NaN is above the rest."""
        return bits(self.widen(x)) & MAGNITUDE

    def which(self, x: jax.Array, kind: Kind) -> jax.Array:
        """Where `x` is of this kind."""
        size = bits(self.widen(x)) & MAGNITUDE
        if kind == "nonzero":
            return size != 0
        return size > INFINITY if kind == "nan" else size == INFINITY

    def lost(self, x: jax.Array, v: jax.Array, fmt: Format, dead: jax.Array | None) -> jax.Array:
        """Where `x` is not zero, but is `dead` or has a scaled value `v` that rounds to zero."""
        vanishes = jnp.abs(v) <= float(fmt.info.smallest_subnormal) / 2
        vanishes = vanishes if dead is None else vanishes | dead
        return vanishes & self.which(x, "nonzero")
