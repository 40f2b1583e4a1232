import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fp8debug as fd
from fp8debug.numerics import measures
from fp8debug.numerics.measures import RangeCounts, range_counts

NARROW = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "float32"]
FLOAT16 = np.dtype(np.float16)
both_kinds = pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
seeds = pytest.mark.parametrize("seed", range(20))


def in_float64(x, dtype):
    """What is flushed comes from a real cast."""
    info = jnp.finfo(dtype)
    with np.errstate(all="ignore"):
        exact, top = x.astype(float), float(info.max)
        sizes = abs(exact[np.isfinite(exact)])
        flushed = (sizes != 0) & (sizes.clip(0, top).astype(dtype).astype(float) == 0)
    step = top - float(np.nextafter(info.max, np.zeros((), dtype)))
    clipped = sizes >= top + step / 2
    return sizes.max(initial=0), clipped.sum(), flushed.sum(), x.size - sizes.size, x.size


@pytest.mark.parametrize(
    ("array", "stored"),
    [(np.asarray, stored) for stored in ("bfloat16", "float32", "float64")]
    + [(jnp.asarray, "bfloat16"), (jnp.asarray, "float32")],
)
@pytest.mark.parametrize("dtype", [jnp.dtype(name) for name in NARROW], ids=str)
def test_counts_are_those_of_a_real_cast(array, stored, dtype):
    """On every bfloat16, which includes the ties at the small end of each range."""
    with np.errstate(invalid="ignore"):
        x = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16).astype(stored)
    assert range_counts(array(x), dtype) == in_float64(x, dtype)


@seeds
def test_the_counts_of_parts_merge_to_those_of_the_whole(seed):
    x = np.random.default_rng(seed).integers(2**32, size=500, dtype=np.uint32).view(np.float32)
    parts = [range_counts(part, FLOAT16) for part in np.split(x, [seed**2])]
    assert RangeCounts.merged(parts) == in_float64(x, FLOAT16)
    assert measures.amax(x) == RangeCounts.merged(parts).amax
    masks = measures.is_clipped(x, FLOAT16), measures.is_flushed(x, FLOAT16)
    assert tuple(mask.sum() for mask in masks) == RangeCounts.merged(parts)[1:3]


def test_counts_agree_with_the_statistics_at_a_scale_of_one():
    rng = np.random.default_rng(0)
    x = np.float32(rng.choice([-1.0, 1.5], 512) * 2.0 ** rng.integers(-14, 14, 512))
    counts = range_counts(x, jnp.dtype(jnp.float8_e4m3fn))
    names = "cur_amax", "overflows%", "underflows%"
    found = fd.stats(x, names, "fp8_delayed_scaling", scale=1.0)
    expected = counts.amax, 100 * counts.clipped / 512, 100 * counts.flushed / 512
    assert all(expected) and tuple(found[name] for name in names) == expected


@pytest.mark.parametrize("compiled", [lambda fn: fn, jax.jit], ids=["numpy", "traced"])
@seeds
def test_rms_and_relative_error_match_float64(compiled, seed):
    """From where the squares underflow to where they overflow."""
    rng = np.random.default_rng(seed)
    x, y = np.float32(rng.uniform(-1, 1, (2, 12)) * 2.0 ** np.array([[12 * seed - 100], [seed]]))
    exact = [math.sqrt(np.mean(v.astype(float) ** 2)) for v in (x, y)]
    assert compiled(measures.rms)(x) == pytest.approx(exact[0], rel=1e-5, abs=0)
    ratio = exact[0] / exact[1]
    assert compiled(measures.relative_error)(x, y) == pytest.approx(ratio, rel=1e-5, abs=0)


@both_kinds
def test_edges_of_rms_and_relative_error(array):
    zeros, ones = array(np.zeros(2, np.float32)), array(np.ones(2, np.float32))
    assert measures.rms(zeros) == measures.rms(zeros[:0]) == measures.amax(zeros[:0]) == 0
    assert measures.rms(array(np.float16([300, 300]))) == 300
    assert measures.rms(array(np.complex64([3 + 4j]))) == 5
    assert measures.rms(ones * np.inf) == np.inf and np.isnan(measures.rms(ones * np.nan))
    assert measures.relative_error(zeros, zeros) == 0
    assert measures.relative_error(ones, zeros) == np.inf
    assert measures.relative_error(ones, zeros, floor=4) == 0.25
