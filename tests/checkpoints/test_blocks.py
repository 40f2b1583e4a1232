"""The counts that come from bit patterns and a few rows equal those of decoding everything."""

import ml_dtypes
import numpy as np
import pytest

from fp8debug.checkpoints import layouts, values
from fp8debug.checkpoints.blocks import count_blocks
from fp8debug.checkpoints.values import Scaled

EVERY_LAYOUT = (*layouts.LAYOUTS, *layouts.FLAT.values())
PACKINGS = {
    f"{p.word} {p.name} {p.along} {p.order} {p.extremes}": p
    for layout in EVERY_LAYOUT
    for p in layout.packings
}


def pack(packing, patterns):
    """One field at a time."""
    (down, across), size = packing.block, np.dtype(packing.word).itemsize
    patterns = np.pad(
        patterns, [(0, -n % side) for n, side in zip(patterns.shape, packing.block, strict=True)]
    )
    words = 0
    for field, place in enumerate(packing.order or range(down * across)):
        part = patterns[place::down] if down > 1 else patterns[:, place::across]
        words = words + (part.astype(np.uint64) << field * packing.bits)
    return words.astype(f"uint{8 * size}").view(packing.word)


def random_weight(packing, rng):
    """With its float64 codes, zero points and scales, each `[rows, columns]` in block order."""
    levels = packing.levels.astype(float)
    matrices = 1 if packing.along == "out" else rng.choice([1, 3])
    rows, columns = rng.choice([5, 24, 70]), rng.choice([6, 43, 64, 96, 384])
    height, width = (
        min(rng.choice([1, 1, 16, 70]), rows),
        min(rng.choice([3, 16, 32, 384]), columns),
    )
    grid = matrices, -(-rows // height), -(-columns // width)
    spread = lambda x: x.repeat(height, 1).repeat(width, 2)[:, :rows, :columns].reshape(-1, columns)
    low, high = packing.extremes
    valid = np.flatnonzero((low <= levels) & (levels <= high))
    patterns = rng.choice(valid[: rng.choice([3, 40, 256])], (matrices * rows, columns))
    has_points = packing.step == 1 and rng.random() < 0.6
    zeros = rng.choice(valid, grid) if has_points else np.full(grid, np.argmax(levels == 0))
    patterns = np.where(spread(rng.random(grid) < 0.05), spread(zeros), patterns)
    patterns = np.where(spread(rng.random(grid) < 0.05), np.argmax(levels == high), patterns)
    if rng.random() < 0.3:  # which may be a NaN, an Inf or a negative zero
        patterns.flat[rng.integers(patterns.size)] = rng.choice([127, 128, 252]) % len(levels)
    scales = np.float32(2.0 ** rng.uniform(-8, -6, grid))
    for value in rng.choice([1e-9, 1e5, 0, np.nan, -0.1], rng.integers(3)):
        scales.flat[rng.integers(scales.size)] = value
    order = rng.permutation(columns) if rng.random() < 0.3 else None
    words = pack(packing, patterns if order is None else patterns[:, np.argsort(order)])
    points = np.float32(levels[zeros]) if has_points else None
    shape, one = (matrices, rows, columns), np.ones((1, 1, 1), np.float32)
    scaled = Scaled(shape, (height, width), packing, words, scales, points, one, order)
    return scaled, levels[patterns], spread(levels[zeros]), spread(scales.astype(float))


@pytest.mark.parametrize("name", PACKINGS)
@np.errstate(all="ignore")
def test_counts_equal_those_of_a_float64_reference(monkeypatch, name):
    monkeypatch.setattr(values, "_SLAB", 2048)
    packing, rng = PACKINGS[name], np.random.default_rng(0)
    for _ in range(15):
        scaled, codes, points, scales = random_weight(packing, rng)
        found = count_blocks(scaled, np.dtype(np.float16))
        x = np.float32((codes - points) * scales)
        sizes, half = abs(x[np.isfinite(x)]), x[np.isfinite(x)].astype(np.float16)
        clipped, flushed = np.isinf(half).sum(), np.sum((half == 0) & (sizes > 0))
        amax = pytest.approx(sizes.max(initial=0), rel=1e-6)
        assert found.counts == (amax, clipped, flushed, x.size - sizes.size, x.size)

        def by_block(mask, scaled=scaled):
            counts = mask.reshape(scaled.shape).astype(int)
            for axis, side in enumerate(scaled.block, 1):
                counts = np.add.reduceat(counts, range(0, counts.shape[axis], side), axis)
            return counts

        is_live = codes != points
        np.testing.assert_array_equal(found.is_dead, by_block(is_live) == 0)
        is_at_top = np.isin(codes, packing.extremes) & is_live
        np.testing.assert_array_equal(found.at_top, by_block(is_at_top))


@pytest.mark.parametrize("block", [(1, 32), (1, 512), (128, 128), (512, 512)], ids=str)
@pytest.mark.parametrize("outlier", [1, 30])
def test_the_root_mean_square_is_near_the_true_one(block, outlier):
    rng = np.random.default_rng(0)
    w = rng.standard_t(4, (512, 512)) * rng.lognormal(0, 0.3, (512, 1))
    bulk = np.sqrt(np.mean(w**2))
    w[21] *= outlier  # a row that is drawn
    blocks = w.reshape(-1, block[0], 512 // block[1], block[1])
    scales = np.float32(abs(blocks).max((1, 3), keepdims=True) / 448)
    words = (blocks / scales).astype(ml_dtypes.float8_e4m3fn).reshape(w.shape)
    one = np.ones((1, 1, 1), np.float32)
    scaled = Scaled(w.shape, block, layouts.FP8[0], words, scales[None, :, 0, :, 0], None, one)
    (rms,) = count_blocks(scaled, np.dtype(np.float16)).rms
    assert bulk / 1.5 < rms < 1.5 * np.sqrt(np.mean(w**2))
