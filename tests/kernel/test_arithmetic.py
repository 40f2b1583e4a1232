"""Casts against gfloat, and division that stays exact when the hardware's is not."""

import gfloat
import gfloat.formats
import jax
import ml_dtypes
import numpy as np
import pytest
from golden import assert_same_floats

import fp8debug as fd
from pallas_kernels import floats, formats, quotient
from pallas_kernels.formats import FORMATS

EVERY_BFLOAT16 = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
ORACLES = {
    **{
        name: getattr(gfloat.formats, f"format_info_ocp_{name}")
        for name in ("e4m3", "e5m2", "e2m1", "e2m3", "e3m2")
    },
    "fp16": gfloat.formats.format_info_binary16,
    "bf16": gfloat.formats.format_info_bfloat16,
}


def fnuz(name, precision, bias):
    return gfloat.FormatInfo(
        name, 8, precision, bias=bias, is_signed=True, domain=gfloat.Domain.Finite, has_nz=False,
        num_high_nans=0, has_subnormals=True, is_twos_complement=False,
    )  # fmt: skip


ORACLES |= {"e4m3fnuz": fnuz("e4m3fnuz", 4, 8), "e5m2fnuz": fnuz("e5m2fnuz", 3, 16)}


@pytest.mark.parametrize("name", FORMATS)
def test_every_bfloat16_value_casts_as_in_gfloat(name):
    fmt, x = FORMATS[name], EVERY_BFLOAT16[~np.isnan(EVERY_BFLOAT16)]
    want = gfloat.round_ndarray(ORACLES[name], x.astype(np.float64), sat=fmt.saturates)
    codes = jax.jit(formats.encode, static_argnums=1)(x, fmt)
    assert_same_floats(jax.jit(formats.decode, static_argnums=1)(codes, fmt), want)
    assert_same_floats(jax.jit(formats.nearest, static_argnums=1)(np.abs(x), fmt), np.abs(want))


@pytest.mark.parametrize("ulps", [-8, 0, 8])
def test_division_is_exact_even_from_an_approximate_reciprocal(ulps, monkeypatch):
    monkeypatch.setattr(
        floats, "_reciprocal", lambda x: floats.from_bits(floats.bits(1 / x) + ulps)
    )
    rng = np.random.default_rng(0)
    # Every finite exponent, so that operands and quotients are subnormal too, and some overflow.
    a, b = (rng.integers(2, floats.INFINITY, 2**18, np.int32).view(np.float32) for _ in "ab")
    b[:4096], a[4096:8192] = a[:4096], np.nextafter(b[4096:8192], 0)
    a[-4096:], b[-4096:] = np.arange(1, 4097, dtype=np.int32).view(np.float32), 4  # ties
    with np.errstate(over="ignore", under="ignore"):
        assert_same_floats(jax.jit(lambda a, b: floats.divide(a, b))(a, b), a / b)
        assert_same_floats(jax.jit(lambda b: floats.divide(448.0, b))(b), np.float32(448) / b)


@pytest.mark.parametrize("shell", ["xla", pytest.param("ptx", marks=pytest.mark.offline_gpu)])
def test_an_mxfp8_block_that_holds_an_inf_keeps_its_largest_finite_values(shell):
    """The block's scale is 2^127, so its multiplier is subnormal."""
    x, want = np.zeros((2, 2, 32), np.float32)
    x[0, :6] = -np.inf, 2.0**127, -1.25 * 2.0**121, 2.0**118, 2.0**117, 1
    want[0, :4] = x[0, :4]  # 2^117 is half of the least code, and the tie goes to zero.
    x[1] = want[1] = 2.0**127

    def both(x):
        restored = fd.quantize(x, "mxfp8").dequantize(), fd.fake_quantize(x, "mxfp8")
        return restored, fd.stats(x, ["underflows%", "overflows%"], "mxfp8")

    if shell == "ptx":
        from kernel.ptx.program import on_gpu

        restored, stats = on_gpu(both, x)
    else:
        restored, stats = jax.jit(both)(x)
    assert_same_floats(restored, [want, want])
    assert stats == {"underflows%": 100 * 2 / 64, "overflows%": 100 / 64}


@pytest.mark.parametrize("numerator", [1.0, 6.0, 448.0, 2688.0, 57344.0])
def test_a_tensors_scale_is_correctly_rounded_at_every_exponent(numerator):
    words = np.random.default_rng(0).integers(0, floats.INFINITY, 2**18, dtype=np.int32)
    x = np.append(words, np.int32([0, 1, 2**23 - 1, 2**23, floats.INFINITY])).view(np.float32)
    with np.errstate(all="ignore"):
        want = np.float32(numerator) / x
    got = np.asarray(quotient.of(numerator, x))
    np.testing.assert_array_equal(got.view(np.int32), want.view(np.int32))
