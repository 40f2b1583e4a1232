"""A tile as plain XLA operations: as an accelerator wants them, and as XLA:CPU vectorizes them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.floats import MAGNITUDE, bits
from pallas_kernels.tile import COMBINE, ELEMENT, Block, Fold, Reduction, Shape, Tile, identity

LINE = 2**12  # the most numbers that are added up in one run, which keeps a sum accurate
FEW = 2**10  # elements, up to which one plain reduction is as fast, and compiles sooner


def _reduce(folds: Sequence[Fold], shape: Sequence[int], axes: Sequence[int]) -> list[Fold]:
    """One variadic reduction of arrays seen in this shape, which XLA fuses with their making."""
    if all(shape[axis] == 1 for axis in axes):
        return list(folds)
    kept = [axis for axis, size in enumerate(shape) if size > 1]
    hows: list[Reduction] = [how for how, _ in folds]

    def combine(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> list[jax.Array]:
        return [COMBINE[how](p, q) for how, p, q in zip(hows, a, b, strict=True)]

    results = lax.reduce(
        [values.reshape([shape[axis] for axis in kept]) for _, values in folds],
        [identity(how, values.dtype) for how, values in folds],
        combine,
        [i for i, axis in enumerate(kept) if axis in axes],
    )
    return list(zip(hows, results, strict=True))


@dataclasses.dataclass
class XlaTile(Tile):
    """The tile's matrices are stacked along its rows, so a value is a plain 2-D array."""

    size: Shape
    corner: Sequence[Any]
    shape: Shape

    def __post_init__(self) -> None:
        self.whole = self.own = (self.size[0] * self.size[1], self.size[2])

    def _count(self, block: Block) -> tuple[int, int]:
        return self.whole[0] // block[0], self.whole[1] // block[1]

    def shaped(self, values: jax.Array, block: Block) -> jax.Array:
        return values.reshape(() if block == self.whole else self._count(block))

    def fold(self, how: Reduction, values: jax.Array, start: Block, end: Block) -> jax.Array:
        return self.fold_together([(how, values)], start, end)[0]

    def fold_together(
        self, folds: Sequence[Fold], start: Block, end: Block, grain: Block | None = None
    ) -> list[jax.Array]:
        folds = [(how, v.astype(jnp.int32) if v.dtype == bool else v) for how, v in folds]
        rows, columns = self._count(end)
        shape = rows, end[0] // start[0], columns, end[1] // start[1]
        run = grain[1] if grain and start == ELEMENT else 1
        return [self.shaped(values, end) for _, values in self._fold_blocks(folds, shape, run)]

    def _fold_blocks(self, folds: list[Fold], shape: Sequence[int], run: int) -> list[Fold]:
        """Reduces `[rows, height, columns, width]`. Each `run` neighbours share their scale."""
        return _reduce(folds, shape, (1, 3))

    def spread(self, values: jax.Array, start: Block, end: Block = ELEMENT) -> jax.Array:
        rows, columns = self._count(start)
        shape = rows, start[0] // end[0], columns, start[1] // end[1]
        kept = [axis for axis, size in enumerate(shape) if size > 1]  # A TPU would pad the others.
        held = [i for i, axis in enumerate(kept) if axis in (0, 2)]
        sizes = [shape[axis] for axis in kept]
        values = values.reshape([sizes[i] for i in held])
        return self.shaped(lax.broadcast_in_dim(values, sizes, held), end)

    def _indices(self) -> list[jax.Array]:
        iota = lambda axis: lax.broadcasted_iota(jnp.int32, self.size, axis)
        return [self.shaped(iota(axis) + at, ELEMENT) for axis, at in enumerate(self.corner)]

    def position(self) -> tuple[jax.Array, jax.Array]:
        matrix, row, column = self._indices()
        return matrix * self.shape[1] + row, column

    def inside(self) -> jax.Array | None:
        tests = [
            index < extent
            for index, extent, size in zip(self._indices(), self.shape, self.size, strict=True)
            if extent % size
        ]
        return math.prod(tests[1:], start=tests[0]) if tests else None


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
        (_, totals), (_, largest) = _stage([folds[0], twin], shape, (2, 3))
        return [("sum", jnp.where(largest == 0, 0, totals))]
    return _stage(folds, shape, (2, 3))


def _fold_whole(folds: Sequence[Fold], height: int, width: int, run: int) -> list[Fold]:
    line = next((n for n in range(LINE // run * run, LINE // 16, -run) if width % n == 0), width)
    run = run if run > 1 else line  # The innermost loop stays where the scale is constant.
    folds = _along_lines(folds, (height, width // line, line // run, run))
    lines = height * width // line
    return _fold_whole(folds, 1, lines, 1) if lines > LINE else _stage(folds, (lines,), (0,))


class CpuTile(XlaTile):
    """Folds in stages, each of a shape that LLVM vectorizes and that XLA splits among the cores.

    Every stage keeps the rows as an axis. XLA reads the tile straight from the array, and an
    index that must be divided to find its row makes each load a gather.
    """

    def _fold_blocks(self, folds: list[Fold], shape: Sequence[int], run: int) -> list[Fold]:
        rows, height, columns, width = shape
        if math.prod(shape) <= FEW:
            return _reduce(folds, shape, (1, 3))
        if rows == columns == 1:
            return _fold_whole(folds, height, width, run)
        # A short reduction is unrolled, and then neighbouring blocks fill a vector.
        while (ways := math.gcd(height, 8)) > 1:
            height //= ways
            folds = _stage(folds, (rows * height, ways, columns * width), (1,))
        while (ways := math.gcd(width, 4)) > 1:
            width //= ways
            folds = _stage(folds, (rows * height, columns * width, ways), (2,))
        return _stage(folds, (rows, height, columns, width), (1, 3))

    def spread(self, values: jax.Array, start: Block, end: Block = ELEMENT) -> jax.Array:
        if start != self.whole and math.prod(self.whole) > FEW and values.dtype.itemsize == 4:
            # Written out, the blocks' values are computed in vectors, not one by one where used.
            twice = lax.broadcast(bits(values), (2,))
            ((_, written),) = _stage([("max", twice)], (2, values.size), (0,))
            values = written.view(values.dtype)
        return super().spread(values, start, end)

    def reciprocal(self, x: jax.Array) -> jax.Array:
        return 1 / x  # A CPU divides exactly.
