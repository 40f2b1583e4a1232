"""What is kept of a run: for each value, how it was made and a fingerprint that ignores layout."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fp8debug.debug.compare import limits
from fp8debug.debug.rounding.limits import MASK
from fp8debug.program.ir.dtypes import is_inexact
from fp8debug.program.ir.primitives import NATURES, Nature, named

STORED = "a stored array"
# They make no new numbers. A selection is left out: it is how masks and ReLUs compute.
MOVES = named(Nature.TAG, Nature.BARRIER, Nature.CAST, Nature.LAYOUT, Nature.MOVE) - {"select_n"}
MOVES |= named(Nature.GATHER_SHARDS, Nature.EXCHANGE_SHARDS)
_NO_ROWS = np.zeros((0, 3))
_PIECE = 1 << 15  # elements: NumPy's temporaries then stay in the cache


class Maker(NamedTuple):
    """The operation that makes a value, and where it stands."""

    name: str  # as its framework calls it
    primitive: str  # JAX's name for the like
    source: str = ""
    layer: str | None = None
    iteration: int | None = None


@dataclasses.dataclass(eq=False)
class Value:
    """One tensor of a run. `whole` and each of `rows` is a `fingerprint`."""

    index: int
    maker: Maker
    operands: tuple["Value", ...] = dataclasses.field(repr=False)
    scalars: tuple[float, ...]
    shape: tuple[int, ...]
    is_float: bool
    whole: np.ndarray
    rows: np.ndarray = dataclasses.field(repr=False)
    peak: float
    argument: str | None = None  # if it is stored, or a part of what is: its name, or ""
    is_paired: bool = False  # whether the other program stores the same numbers
    is_forced: bool = False  # whether its users were given the reference's tensor instead
    rounding: float = 0.0  # its error as the program is written, if that was measured

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def kind(self) -> Nature | str:
        return NATURES.get(self.maker.primitive, self.maker.primitive)

    @property
    def is_stored(self) -> bool:
        return self.argument is not None

    @property
    def is_move(self) -> bool:
        return self.maker.primitive in MOVES

    @property
    def is_pick(self) -> bool:
        """Whether it takes a part of its operand."""
        is_part = bool(self.operands) and self.size < self.operands[0].size
        return self.is_move and (is_part or self.maker.primitive == "gather")

    @property
    def is_rich(self) -> bool:
        """Whether its numbers are many enough for a match to be no accident."""
        return self.is_float and self.whole[1] > limits.FLAT


@dataclasses.dataclass
class Tape:
    """The values of one run, in their order.

    Attributes:
        keep: The indices of those whose arrays are to be `kept`.
        force: For some indices, a function that may give another array to go on with.
        is_on: Without it nothing is fingerprinted, and only the outputs count.
        measures: Whether each value gets its `rounding`.
        ends: The values that are the program's outputs.
        gaps: The operations that could not run in float64.
    """

    keep: Collection[int] = ()
    force: Mapping[int, Callable[[Value, np.ndarray], np.ndarray | None]] | None = None
    is_on: bool = True
    measures: bool = False
    values: list[Value] = dataclasses.field(default_factory=list)
    kept: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    ends: list[Value | None] = dataclasses.field(default_factory=list)
    gaps: dict[Maker, None] = dataclasses.field(default_factory=dict)

    def add(
        self,
        maker: Maker,
        array: np.ndarray,
        operands: Sequence[Value | float | None] = (),
        argument: str | None = None,
    ) -> Value:
        """A number among the operands is a literal."""
        sources = tuple(x for x in operands if isinstance(x, Value))
        scalars = tuple(x for x in operands if isinstance(x, float))
        first, is_float = sources[0] if sources else None, is_inexact(array)
        is_move = maker.primitive in MOVES and maker.primitive != "gather"
        if first and is_move and all(x.is_stored for x in sources if x is first or x.is_float):
            argument = first.argument
        if not self.is_on:
            marks = np.zeros(3), _NO_ROWS, 0.0
        elif first and argument is not None and (first.size, len(sources)) == (array.size, 1):
            marks = first.whole, _NO_ROWS, first.peak
        else:
            marks = fingerprint(array, with_rows=is_float and argument is None)
        index = len(self.values)
        value = Value(index, maker, sources, scalars, array.shape, is_float, *marks, argument)
        self.values.append(value)
        if index in self.keep:
            self.kept[index] = np.array(array)
        return value

    def forced(self, value: Value, array: np.ndarray) -> np.ndarray | None:
        """What the value's users get in its place, if anything."""
        force = self.force.get(value.index) if self.force else None
        other = force(value, array) if force else None
        value.is_forced = other is not None
        return other


def fingerprint(array: np.ndarray, with_rows: bool = False) -> tuple[np.ndarray, np.ndarray, float]:
    """Three numbers for the whole array, three for each row, and the largest magnitude.

    They are the balance of its signs, the spread of its sizes, and the logarithm of its scale.
    Order, repetition, zeros and masks change none of them, and a factor changes only the last.
    Of booleans, only the share of the rarer value counts.
    """
    if array.dtype == bool:
        count = np.count_nonzero(array)
        return np.array([2, 0, min(count, array.size - count) / (array.size or 1)]), _NO_ROWS, 1.0
    if np.iscomplexobj(array):
        array = np.concatenate([np.atleast_1d(f(array)) for f in (np.real, np.imag)], axis=-1)
    if not array.size:
        return np.zeros(3), _NO_ROWS, 0.0
    shape = list(array.shape or [1])
    while math.prod(shape[:-1]) > limits.MOST_ROWS and len(shape) > 2:
        shape[-2:] = [shape[-2] * shape[-1]]
    rows = array.T if array.ndim == 2 and not with_rows and array.flags.f_contiguous else array
    rows = rows.reshape(-1, shape[-1]) if rows is array else rows
    step = max(_PIECE // rows.shape[1], 1)
    sums = np.concatenate([_sums(rows[i : i + step]) for i in range(0, len(rows), step)])
    has_rows = with_rows and len(rows) <= limits.MOST_ROWS
    return _marks(sums.sum(0)), _marks(sums) if has_rows else _NO_ROWS, float(sums[:, 4].max())


def _sums(rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(np.float64, copy=False)
    sizes = abs(rows)
    if not (peak := sizes.max()) < MASK:
        with np.errstate(invalid="ignore"):
            rows = np.where((rows > -MASK) & (rows < 1e100), rows, 0)
        sizes = abs(rows)
        peak = sizes.max()
    squares, sums = rows * rows, np.full((len(rows), 5), peak)
    sums[:, 0], sums[:, 1], sums[:, 2] = (np.einsum("ij->i", x) for x in (rows, sizes, squares))
    sums[:, 3] = np.einsum("ij,ij->i", sizes, squares)
    return sums


def _marks(sums: np.ndarray) -> np.ndarray:
    """All three are zero where there is nothing but zeros."""
    plain, first, second, third, _ = sums.T
    with np.errstate(all="ignore"):
        scale = second / first
        marks = np.stack([plain / first, np.log(third / second / scale), np.log(scale)], axis=-1)
    return np.where(np.isfinite(marks).all(-1, keepdims=True), marks, 0)
