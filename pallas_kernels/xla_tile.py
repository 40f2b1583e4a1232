"""A tile as plain XLA operations: as an accelerator wants them, and as XLA:CPU vectorizes them."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.floats import MAGNITUDE, bits
from pallas_kernels.tile import COMBINE, ELEMENT, Arrays, Block, Fold, Reduction, Tile, identity

_WITHIN = (-3, -1)  # the axes of `[..., rows, height, columns, width]` that lie within a block
LINE = 2**12  # the most numbers that are added up in one run, which keeps a sum accurate
WAYS = 4  # neighbouring blocks that are folded onto each other. More spill registers.
FEW = 2**10  # elements, up to which one plain reduction is as fast, and compiles sooner


def _squeezed(shape: Sequence[int], axes: Collection[int]) -> tuple[list[int], list[int]]:
    """A shape without its axes of one, which a TPU would pad, and where its `axes` (< 0) lie."""
    kept = [axis for axis in range(-len(shape), 0) if shape[axis] != 1]
    return [shape[axis] for axis in kept], [i for i, axis in enumerate(kept) if axis in axes]


def _reduce(folds: Sequence[Fold], shape: Sequence[int], axes: Sequence[int]) -> list[Fold]:
    """One variadic reduction of arrays seen in this shape, which XLA fuses with their making."""
    sizes, reduced = _squeezed(shape, axes)
    if not reduced:
        return list(folds)
    hows: list[Reduction] = [how for how, _ in folds]

    def combine(a: Arrays, b: Arrays) -> Arrays:
        return [COMBINE[how](p, q) for how, p, q in zip(hows, a, b, strict=True)]

    starts = [identity(how, values.dtype) for how, values in folds]
    results = lax.reduce([values.reshape(sizes) for _, values in folds], starts, combine, reduced)
    return list(zip(hows, results, strict=True))


@dataclasses.dataclass
class XlaTile(Tile):
    """A part of `size`, from `corner` on, of an array of `shape`."""

    size: Sequence[int]
    corner: Sequence[jax.Array | int]
    shape: Sequence[int]

    def __post_init__(self) -> None:
        self.whole = self.own = math.prod(self.size[:-1]), self.size[-1]
        self.stacked: Sequence[int] = self.whole  # The matrices lie along a value's rows.

    def _split(self, small: Block, large: Block) -> tuple[int, ...]:
        """The small blocks in the large ones, as `[..., rows, height, columns, width]`."""
        *outer, rows, columns = self.stacked
        height, width = large[0] // small[0], large[1] // small[1]
        return *outer, rows // large[0], height, columns // large[1], width

    def shape_of(self, block: Block) -> tuple[int, ...]:
        *outer, rows, columns = self.stacked
        return () if block == self.whole else (*outer, rows // block[0], columns // block[1])

    def shaped(self, values: jax.Array, block: Block) -> jax.Array:
        return values.reshape(self.shape_of(block))

    def fold(self, how: Reduction, values: jax.Array, start: Block, end: Block) -> jax.Array:
        return self.fold_together([(how, values)], start, end)[0]

    def fold_together(
        self, folds: Sequence[Fold], start: Block, end: Block, grain: Block | None = None
    ) -> list[jax.Array]:
        folds = [(how, v.astype(jnp.int32) if v.dtype == bool else v) for how, v in folds]
        run = grain[1] if grain and start == ELEMENT else 1
        folds = self._fold_blocks(folds, self._split(start, end), run)
        return [self.shaped(values, end) for _, values in folds]

    def _fold_blocks(self, folds: list[Fold], shape: Sequence[int], run: int) -> list[Fold]:
        """Reduces `[rows, height, columns, width]`. Each `run` neighbours share their scale."""
        return _reduce(folds, shape, _WITHIN)

    def spread(self, values: jax.Array, start: Block, end: Block = ELEMENT) -> jax.Array:
        sizes, repeated = _squeezed(self._split(end, start), _WITHIN)
        held = [axis for axis in range(len(sizes)) if axis not in repeated]
        values = values.reshape([sizes[axis] for axis in held])
        return self.shaped(lax.broadcast_in_dim(values, sizes, held), end)

    def _index(self, axis: int) -> jax.Array:
        iota = lax.broadcasted_iota(jnp.int32, self.size, axis)
        return self.shaped(iota + self.corner[axis], ELEMENT)

    def position(self) -> tuple[jax.Array, jax.Array]:
        row, *inner, column = map(self._index, range(len(self.size)))
        for index, extent in zip(inner, self.shape[1:-1], strict=True):
            row = row * extent + index
        return row, column

    def inside(self) -> jax.Array | None:
        ragged = [axis for axis, size in enumerate(self.size) if self.shape[axis] % size != 0]
        tests = [self._index(axis) < self.shape[axis] for axis in ragged]
        return functools.reduce(jnp.logical_and, tests) if tests else None


def _stage(folds: Sequence[Fold], shape: Sequence[int], axes: Sequence[int]) -> list[Fold]:
    """A reduction that XLA:CPU compiles as one loop, and whose result it writes out.

    It does so only for a variadic one, so a lone reduction gets a twin. Without that, it merges
    one stage with the next, or writes out the input and calls a library.
    """
    if len(folds) > 1 or all(shape[axis] == 1 for axis in axes):
        return _reduce(folds, shape, axes)
    (how, first), (_, second) = _reduce([*folds, *folds], shape, axes)
    return [(how, jnp.minimum(first, second))]


def _along_lines(folds: Sequence[Fold], shape: Sequence[int]) -> list[Fold]:
    """Reduces the last two of four axes. LLVM vectorizes that only with at most one float sum."""
    sums = [i for i, (_, values) in enumerate(folds) if values.dtype == jnp.float32]
    if len(sums) > 1:
        first = sums[0]
        others = _along_lines([*folds[:first], *folds[first + 1 :]], shape)
        return [*others[:first], *_along_lines([folds[first]], shape), *others[first:]]
    if len(sums) == len(folds):  # A float sum's twin must be an integer, and be used.
        # Not `abs`: XLA drops that of a square, though a NaN may have a sign.
        twin: Fold = "max", bits(folds[0][1]) & MAGNITUDE
        (_, totals), (_, largest) = _stage([folds[0], twin], shape, (-2, -1))
        return [("sum", jnp.where(largest == 0, 0, totals))]
    return _stage(folds, shape, (-2, -1))


def _fold_whole(folds: Sequence[Fold], height: int, width: int, run: int) -> list[Fold]:
    if height * width <= 2 * LINE and all(values.dtype == jnp.int32 for _, values in folds):
        return _stage(folds, (height * width,), (-1,))  # too few to split, and exact in any order
    if run > 1 and width % (WAYS * run) == 0:
        # Summed block by block, each would end with shuffles that cost as much as its work.
        folds = _stage(folds, (height, width // (WAYS * run), WAYS, run), (-2,))
        return _fold_whole(folds, height, width // WAYS, 1)
    line = next((n for n in range(LINE // run * run, LINE // 16, -run) if width % n == 0), width)
    run = run if run > 1 else line  # The innermost loop stays where the scale is constant.
    folds = _along_lines(folds, (height, width // line, line // run, run))
    lines = height * width // line
    return _fold_whole(folds, 1, lines, 1) if lines > LINE else _stage(folds, (lines,), (-1,))


class CpuTile(XlaTile):
    """Folds in stages, each of a shape that LLVM vectorizes and that XLA splits among the cores.

    Every stage keeps the rows as an axis. XLA reads the tile straight from the array, and an
    index that must be divided to find its row makes each load a gather.
    """

    def _fold_blocks(self, folds: list[Fold], shape: Sequence[int], run: int) -> list[Fold]:
        rows, height, columns, width = shape
        if math.prod(shape) <= FEW:
            return _reduce(folds, shape, _WITHIN)
        if rows == columns == 1:
            return _fold_whole(folds, height, width, run)
        # A short reduction is unrolled, and then neighbouring blocks fill a vector.
        while (ways := math.gcd(height, 8)) > 1:
            height //= ways
            folds = _stage(folds, (rows * height, ways, columns * width), (-2,))
        if width in (16, 32):  # Folding runs of four onto each other saves most of the shuffles.
            folds, width = _stage(folds, (rows * height, columns, width // 4, 4), (-2,)), 4
        return _stage(folds, (rows, height, columns, width), _WITHIN)

    def spread(self, values: jax.Array, start: Block, end: Block = ELEMENT) -> jax.Array:
        if start != self.whole and math.prod(self.whole) > FEW and values.dtype.itemsize == 4:
            # Written out, the blocks' values are computed in vectors, not one by one where used.
            twice = lax.broadcast(bits(values), (2,))
            ((_, written),) = _stage([("max", twice)], (2, values.size), (-2,))
            values = written.view(values.dtype)
        return super().spread(values, start, end)

    def reciprocal(self, x: jax.Array) -> jax.Array:
        return 1 / x  # A CPU divides exactly.
