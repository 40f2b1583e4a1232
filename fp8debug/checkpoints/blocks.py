"""What the codes of each block hold, at about the cost of reading them.

Every byte is compared with a few bit patterns, and never decoded. With the scales, that shows which
rows may hold a dead block, a value out of range or the largest value, and only those are decoded.
So all is exact but the two averages, which come from a sample of the rows.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fp8debug.checkpoints import limits, values
from fp8debug.checkpoints.packing import Packing
from fp8debug.checkpoints.values import Scaled
from fp8debug.numerics import measures
from fp8debug.numerics.measures import RangeCounts, range_counts


class BlockCounts(NamedTuple):
    counts: RangeCounts  # how the values fit a dtype
    is_dead: np.ndarray  # in the shape of the scales: whether all of a block's codes stand for zero
    at_top: np.ndarray  # likewise, how many are the lowest or the highest, and not zero
    rms: list[float]  # about the root mean square of each matrix
    mean_step: float  # about the mean of the codes less their zero points


def count_blocks(scaled: Scaled, dtype: np.dtype) -> BlockCounts:
    at_top, is_zero, reach = _screened(scaled)
    sizes, of_row = np.abs(scaled.flat(scaled.multipliers)), scaled.block_rows
    if isinstance(reach, np.ndarray):
        highest = (sizes[of_row] * reach).max(1)
    else:
        highest = sizes.max(1)[of_row] * np.float32(reach)
    levels = np.abs(scaled.packing.levels)
    lowest = sizes.min(1)[of_row] * levels[levels > 0].min()
    tiny, huge = measures.limits(dtype)
    is_doubtful = is_zero.any(1) | ~((lowest > tiny) & (highest < huge))
    points = np.zeros((len(sizes), 1)) if scaled.zero_points is None else scaled.zero_points
    is_doubtful |= np.isin(scaled.flat(points), scaled.packing.extremes).sum(1)[of_row] > 0

    parts = []
    for rows in _batches(scaled, np.flatnonzero(is_doubtful)):
        codes, steps = scaled.codes(rows), scaled.steps(rows)
        is_at_top = values.in_blocks(np.isin(codes, scaled.packing.extremes), scaled.block[1])
        at_top[rows] = np.count_nonzero(is_at_top & (steps != 0), axis=2)
        is_zero[rows] = ~steps.any(2)
        parts.append(range_counts(scaled.grouped(rows), dtype))
    counts = RangeCounts.merged(parts)
    amax, others = counts.amax, np.flatnonzero(~is_doubtful)
    for rows in _batches(scaled, others[np.argsort(-highest[others], stable=True)]):
        if not len(rows := rows[highest[rows] > amax]):
            break
        amax = max(amax, float(np.abs(scaled.grouped(rows)).max()))
    return BlockCounts(
        counts._replace(amax=amax, size=math.prod(scaled.shape)),
        scaled.reduce_down(np.logical_and, is_zero),
        scaled.reduce_down(np.add, at_top),
        *_sampled(scaled, sizes),
    )


def _batches(scaled: Scaled, rows: np.ndarray) -> Iterator[np.ndarray]:
    """A few rows first, since those may settle the question."""
    yield from [rows[:4]] if len(rows) else []
    yield from (rows[4:][slab] for slab in values.slabs((len(rows[4:]), scaled.shape[-1])))


def _screened(scaled: Scaled) -> tuple[np.ndarray, np.ndarray, np.ndarray | float]:
    """For each row of each block: its extreme codes, whether it may be all zeros, and a bound.

    The bound is on the magnitude of its codes less their zero point, and NaN if one may be NaN.
    """
    packing, width, columns = scaled.packing, scaled.block[1], scaled.shape[-1]
    fields, down = packing.table.shape[1], packing.block[0]
    # Where the bytes of a word lie in several blocks, each code is first given a byte of its own.
    together = packing.block[1] if packing.order else fields
    is_spread = down > 1 or scaled.order is not None or width % together > 0
    is_spread |= columns % packing.block[1] > 0
    fields = 1 if is_spread else fields
    side, shifts = width // fields, range(0, 8, 8 // fields)
    mask, tops, zeros = _patterns(packing)
    unit = np.dtype(f"<u{math.gcd(side, columns // fields, 8)}")
    repeated = unit.type(sum(1 << shift for shift in range(0, 8 * unit.itemsize, 8 // fields)))

    by_row = len(scaled.block_rows), scaled.scales.shape[-1]
    at_top = np.empty(by_row, np.min_scalar_type(math.prod(scaled.block)))
    is_zero, (low, high) = np.empty(by_row, bool), packing.extremes
    zero, reach = zeros[np.abs(packing.levels[zeros]).argmin()], max(-low, high)
    if scaled.zero_points is not None:
        points = scaled.flat(scaled.zero_points)[scaled.block_rows]
        zero = zeros.take((points - packing.levels.min()).astype(np.intp), mode="clip")
        low, high = packing.levels.min(), packing.levels.max()
        reach = np.maximum(abs(points - low), abs(high - points))
    elif len(packing.levels) == 256:
        reach = np.empty(by_row, np.float32)
    zero = np.broadcast_to(np.asarray(zero & mask, unit) * repeated, by_row)
    up_to = np.maximum.accumulate(np.abs(packing.levels))

    # A byte is smaller than a value, so twice as many stay in the cache.
    for rows in values.slabs((by_row[0], columns // fields // 2), multiple=down):
        words = np.ascontiguousarray(scaled.words[rows.start // down : rows.stop // down])
        data = packing.patterns(words)[:, :columns] if is_spread else words.view(np.uint8)
        if is_spread:
            data = data[: len(at_top[rows])]
            data = data.copy() if scaled.order is None else data.take(scaled.order, axis=1)
        planes = [data & (mask << shift) for shift in shifts]
        at_top[rows] = _counted(_flags(planes, shifts, tops), side, fields)
        first = data.view(unit)[:, :: side // unit.itemsize]
        is_zero[rows] = (first & (unit.type(mask) * repeated)) == zero[rows]
        if scaled.zero_points is None and isinstance(reach, np.ndarray):
            reach[rows] = up_to[np.maximum.reduceat(planes[0].max(0), np.arange(0, columns, side))]
    return at_top, is_zero, reach


@functools.cache
def _patterns(packing: Packing) -> tuple[int, list[int], np.ndarray]:
    """A mask without any sign bit, the extreme patterns under it, and all in order of value."""
    levels = packing.levels
    positive, negative = levels.reshape(2, -1)
    mask = len(positive if np.array_equal(positive, -negative, equal_nan=True) else levels) - 1
    tops = {int(pattern) & mask for pattern in np.flatnonzero(np.isin(levels, packing.extremes))}
    return mask, sorted(tops), np.argsort(levels)[: np.count_nonzero(~np.isnan(levels))]


def _flags(planes: Sequence[np.ndarray], shifts: Sequence[int], tops: Sequence[int]) -> np.ndarray:
    """For each byte, one bit for each of its fields that holds one of these patterns."""
    flags = None
    for plane, shift in zip(planes, shifts, strict=True):
        found = functools.reduce(np.logical_or, [plane == top << shift for top in tops])
        flags = found.view(np.uint8) if flags is None else flags + flags + found.view(np.uint8)
    assert flags is not None
    return flags


def _counted(flags: np.ndarray, side: int, most: int) -> np.ndarray:
    """The bits that are set in each `side` bytes of a row. No byte has more than `most`."""
    size = math.gcd(side, flags.shape[1], 8)
    counts, side, most = np.bitwise_count(flags.view(f"u{size}")), side // size, most * size
    # NumPy is slow over a short axis. A product with 0x0101... adds a word's bytes in its top one.
    while (size := math.gcd(side, counts.shape[1], 8)) > 1 and most * size < 256:
        word = np.dtype(f"<u{size}")
        product = counts.view(word) * word.type(256**size // 255)
        counts = (product >> word.type(8 * size - 8)).astype(np.uint8)
        side, most = side // size, most * size
    if side == 1:
        return counts
    return np.add.reduceat(counts, np.arange(0, counts.shape[1], side), axis=1, dtype=np.uint32)


def _sampled(scaled: Scaled, sizes: np.ndarray) -> tuple[list[float], float]:
    """Half of the rows are drawn evenly, and half by their scales, so that no large one is missed.

    A wild row under a shared scale is capped, since it would stand for many.
    """
    unit = sizes.max() or np.float32(1)
    sizes, height = sizes / unit, scaled.shape[-2]
    shares = np.einsum("rb,rb->r", sizes, sizes)[scaled.block_rows].reshape(-1, height)
    count = max(limits.SAMPLED_ROWS, limits.SAMPLED_VALUES // scaled.shape[-1])
    rms, means = [], []
    for matrix, own in enumerate(shares.astype(float)):
        chances = (np.nan_to_num(own / own.sum()) + 1 / height) / 2
        drawn = chances.cumsum().searchsorted((np.arange(count) + 0.5) / count).clip(max=height - 1)
        drawn, repeats = np.unique(drawn, return_counts=True)
        steps = scaled.steps(rows := matrix * height + drawn)
        squares = np.einsum("rbc,rbc->rb", steps, steps) * sizes[scaled.block_rows[rows]] ** 2
        totals = np.sort((squares.sum(1) / chances[drawn]).repeat(repeats))
        total = totals.clip(max=limits.WILD_ROW * totals[3 * count // 4]).mean()
        rms.append(float(unit) * math.sqrt(total / (height * scaled.shape[-1])))
        means.append(steps.sum() / (len(rows) * scaled.shape[-1]))
    return rms, float(np.mean(means))
