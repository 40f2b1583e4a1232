"""Faults that no single rounding explains. Each has a healthy twin, and a cure that is checked."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from debug.diagnosis.lines import error, line_of
from flax import nnx
from reference import normal

import fp8debug as fd

bf16, f32, int8 = jnp.bfloat16, jnp.float32, jnp.int8
W = normal(0, 64, 64) * jnp.geomspace(0.3, 3, 64)
X = normal(1, 64, 64) * jnp.geomspace(0.5, 2, 64)[:, None]
PRODUCT = np.float64(X) @ np.float64(W)


def w8a8(rounding=jnp.round, scales=lambda a, b: a * b):
    def quantize(x, axis):
        scale = abs(x).max(axis, keepdims=True) / 127
        return rounding(jnp.clip(x / scale, -127, 127)).astype(int8), scale

    def linear(w, x):
        (a, a_scale), (b, b_scale) = quantize(x, 1), quantize(w, 0)
        return jnp.dot(a, b, preferred_element_type=jnp.int32) * scales(a_scale, b_scale)

    return linear


def asymmetric(restore=lambda codes, zero: codes.astype(jnp.int32) - zero):
    def linear(w, x):
        x = x + 3
        scale = (x.max() - x.min()) / 255
        zero = jnp.round(-128 - x.min() / scale).astype(int8)
        codes = jnp.clip(jnp.round(x / scale) + zero, -128, 127).astype(int8)
        return (restore(codes, zero) * scale - 3) @ w

    return linear


def blocks(layout=lambda scale: scale, rounding=jnp.round):
    """It only imitates codes."""

    def linear(w, x):
        tiles = w.reshape(64, 4, 16)
        scale = abs(tiles).max(2, keepdims=True) / 127
        return x @ (rounding(tiles / scale) * layout(scale)).reshape(w.shape)

    return linear


at_random = lambda x: jnp.floor(x + jax.random.uniform(jax.random.key(0), x.shape))
WRONG = {
    "truncation": ("truncation", w8a8(lambda x: x)),
    "a floor": ("truncation", blocks(rounding=jnp.floor)),
    "another axis": ("scale_mismatch", w8a8(scales=lambda a, b: a * b.T)),
    "another layout": ("scale_mismatch", blocks(lambda s: s[..., 0].T.reshape(s.shape))),
    "another value": ("scale_mismatch", blocks(lambda s: 2 ** jnp.ceil(jnp.log2(s)))),
    "the zero point's sign": ("scale_mismatch", asymmetric(lambda c, z: c.astype(f32) + z)),
    "a wrap": ("wraparound", asymmetric(lambda codes, zero: codes - zero)),
}
RIGHT = {
    "nearest": w8a8(),
    "half up": w8a8(lambda x: jnp.floor(x + 0.5)),
    "half away": w8a8(lambda x: x + 0.5 * jnp.sign(x)),
    "at random": w8a8(at_random),
    "a factor of the model's": w8a8(scales=lambda a, b: a * 0.125 * b),
    "a zero point": asymmetric(),
    "a scale stored in 16 bits": blocks(lambda scale: scale.astype(bf16)),
    "midpoints": blocks(rounding=lambda x: jnp.floor(x) + 0.5),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_quantizer_is_found_and_cured(name):
    kind, linear = WRONG[name]
    (found,) = fd.diagnose(linear, W, X)
    before, after = (error(jax.jit(fn)(W, X), PRODUCT) for fn in (linear, fd.fix(linear, found)))
    assert found.kind == kind and after < min(0.02, 0.6 * before)
    assert found.cure.before == pytest.approx(before, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_quantizer_is_no_finding(name):
    assert not fd.diagnose(RIGHT[name], W, X)


def test_integers_that_wrap_on_purpose_are_no_finding():
    def unpack(packed):
        signed = (packed - np.uint8(128)).astype(int8)
        nibbles = (packed.astype(int8) << 4) >> 4
        return signed * 0.5, nibbles * 0.5, packed.astype(int8) * 0.5

    assert not fd.diagnose(unpack, np.arange(256, dtype=np.uint8))


def test_a_sum_that_wraps_before_its_clip():
    saturate = lambda total, zero: jnp.clip(total + zero, -128, 127).astype(int8)
    args = np.int16([32767, 5, -300]), np.int16(10)
    (found,) = fd.diagnose(saturate, *args)
    assert found.kind == "wraparound" and fd.fix(saturate, found)(*args).tolist() == [127, 15, -128]


def test_a_scale_is_blamed_where_it_changes():
    def round_trip(x):
        scale = abs(x).max(1, keepdims=True) / 127
        stored = 2 ** jnp.ceil(jnp.log2(scale))  # stored
        return jnp.round(x / scale).astype(int8) * stored

    assert fd.diagnose(round_trip, X)[0].source == line_of(__file__, "stored")


def test_a_cast_by_bits_that_truncates():
    def high(x):
        bits = jax.lax.bitcast_convert_type(x, jnp.uint32)
        return jax.lax.bitcast_convert_type(bits >> 16 << 16, f32)

    (found,) = fd.diagnose(high, X)
    assert found.size == pytest.approx(
        1 - abs(np.float64(high(X))).sum() / abs(np.float64(X)).sum(), rel=0.01
    )
    np.testing.assert_array_equal(fd.fix(high, found)(X), X.astype(bf16).astype(f32))
    assert not fd.diagnose(lambda x: (first := high(x), x - first), X)


@pytest.mark.parametrize("is_early", [True, False])
def test_stored_codes_show_the_axis_of_their_scale(is_early):
    def linear(params, x):
        codes, scale = params["codes"].astype(f32), params["scale"]
        return x @ (codes * scale) if is_early else x @ codes * scale

    def found(axis):
        w = normal(0, 64, 64)
        scale = abs(w).max(axis, keepdims=True) / 127
        return fd.diagnose(
            linear, {"codes": np.int8(np.round(w / scale)), "scale": scale.ravel()}, X
        )

    assert not found(0) and [f.kind for f in found(1)] == ["scale_mismatch"]


def test_state_drifts_as_a_simulation_says():
    def decode(rate, state, x):
        new = jnp.exp(-rate * x**2) * state + rate * x  # decode
        return new.astype(state.dtype)

    rate, x, start = jnp.full(64, 0.004), 1 + normal(0, 64, scale=0.1), jnp.zeros(64, bf16)
    (found,) = fd.diagnose(decode, rate, start, x)
    got = jax.lax.fori_loop(0, 1000, lambda _, state: decode(rate, state, x), start)
    decay = np.exp(-0.004 * np.float64(x) ** 2)
    exact = 0.004 * np.float64(x) * (1 - decay**1000) / (1 - decay)
    assert (found.kind, found.argument, found.cure.needs_edit) == ("drift", "args[1]", True)
    assert found.size == pytest.approx(error(got, exact), rel=0.02)
    assert not fd.diagnose(decode, rate, start.astype(f32), x)
    assert not fd.diagnose(decode, 100 * rate, start, x)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:scatter inputs")
def test_running_statistics_of_nnx_that_stall():
    norm = nnx.BatchNorm(64, dtype=bf16, rngs=nnx.Rngs(0))
    norm.mean = nnx.BatchStat(jnp.full(64, 1.4, bf16))
    (found,) = fd.diagnose(lambda norm, x: norm(x), norm, (1.5 + normal(0, 256, 64)).astype(bf16))
    assert (found.kind, found.argument) == ("lost_update", "args[0]['mean'].value")


def stochastically(x, key):
    bits = jax.lax.bitcast_convert_type(x, jnp.uint32) + (jax.random.bits(key, x.shape) >> 16)
    return jax.lax.bitcast_convert_type(bits >> 16 << 16, f32).astype(bf16)


DECAYS = {
    "a number": lambda w, rate: w * (1 - 1e-3),
    "a schedule": lambda w, rate: w * (1 - rate).astype(w.dtype),
    "a term": lambda w, rate: w - 1e-3 * w,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DECAYS)
def test_a_decay_that_is_lost_beside_an_update_that_lands(name):
    def step(w, rate, key, is_wide=False):
        return stochastically(DECAYS[name](w.astype(f32) if is_wide else w, rate).astype(f32), key)

    args = jnp.asarray(normal(0, 1024), bf16), jnp.float32(1e-3), jax.random.key(0)
    (found,) = fd.diagnose(step, *args)
    fixed, keys = fd.fix(step, found), jax.random.split(args[2], 500)
    last, _ = jax.lax.scan(lambda w, key: (fixed(w, args[1], key), None), args[0], keys)
    assert found.title == "A decay is rounded away"
    assert 1 - error(last, args[0]) == pytest.approx(0.999**500, abs=0.02)
    assert not fd.diagnose(lambda *args: step(*args, is_wide=True), *args)


def test_sampling_from_16_bit_logits():
    logits = jnp.broadcast_to(normal(0, 512, scale=1.5).astype(bf16), (64, 512))
    sample = lambda logits, key: jax.random.categorical(key, logits)
    (found,) = fd.diagnose(sample, logits, jax.random.key(0))

    def variation(fn):
        draws = jax.jit(jax.vmap(fn, (None, 0)))(logits, jax.random.split(jax.random.key(1), 400))
        exact = np.exp(np.float64(logits[0]))
        return (
            abs(np.bincount(draws.ravel(), minlength=512) / draws.size - exact / exact.sum()).sum()
            / 2
        )

    assert found.kind == "noise" and found.is_bound
    assert variation(fd.fix(sample, found)) < 0.06 < 0.15 < variation(sample) < found.size
    assert not fd.diagnose(sample, logits.astype(f32), jax.random.key(0))


@pytest.mark.parametrize(("chance", "is_wrong"), [(0.002, True), (0.5, False)])
def test_a_chance_that_16_bit_noise_cannot_tell(chance, is_wrong):
    drop = lambda x, key: jnp.where(jax.random.uniform(key, x.shape, bf16) < chance, 0, x)
    found = fd.diagnose(drop, jnp.ones(8, bf16), jax.random.key(0))
    assert [finding.kind for finding in found] == ["noise"] * is_wrong
    dropped = 1 - np.float64(fd.fix(drop, found)(jnp.ones(1 << 18, bf16), jax.random.key(1))).mean()
    assert dropped == pytest.approx(chance, rel=0.15)


def test_normal_noise_in_16_bits_has_no_tails():
    noisy = lambda x, key: x + jax.random.normal(key, x.shape, x.dtype)
    (found,) = fd.diagnose(noisy, jnp.zeros(64, bf16), jax.random.key(0))
    drawn = np.float64(fd.fix(noisy, found)(jnp.zeros(1 << 18, bf16), jax.random.key(1)))
    assert drawn.min() < -4 and drawn.max() > 4 and abs(drawn.mean()) < 0.006


@pytest.mark.parametrize("name", ["logits", "y"])
def test_an_offset_does_not_hide_the_error_of_logits(name):
    def model(w, x):
        return {name: (x @ w - 180).astype(bf16)}  # logits

    (found,) = fd.diagnose(model, W / 8, X)
    assert found.source == line_of(__file__, "logits") and found.size > 0.1
    assert error(fd.fix(model, found)(W / 8, X)[name] + 180, PRODUCT / 8) < 1e-4


def test_a_metric_of_ones_own():
    def kelvin(celsius):
        return {"t": (celsius + 273.15).astype(bf16)}  # kelvin

    degrees = lambda got, reference: np.abs(np.float64(got["t"]) - reference["t"]).max()
    assert not fd.diagnose(kelvin, X) and not fd.diagnose(kelvin, X, metric=degrees, limit=1.5)
    (found,) = fd.diagnose(kelvin, X, metric=degrees, limit=0.1)
    assert found.source == line_of(__file__, "kelvin")
    assert found.size == pytest.approx(1, abs=0.01) and "from 1 to 0," in str(found.cure)
    with pytest.raises(TypeError, match="one number"):
        fd.diagnose(kelvin, X, metric=lambda got, reference: got["t"])
    with pytest.raises(TypeError, match="goes with metric="):
        fd.diagnose(kelvin, X, limit=1)


@pytest.mark.parametrize(("device", "name", "bits"), [("gpu", "TF32", 10), ("tpu", "bfloat16", 7)])
def test_a_float32_matmul_is_blamed_for_what_a_device_drops(device, name, bits):
    def distances(x, precision=None):
        squares = (x * x).sum(1)
        return squares[:, None] + squares - 2 * jnp.dot(x, x.T, precision=precision)  # gram

    x = 30 + normal(0, 32, 16)
    (found,) = fd.diagnose(distances, x, device=device)
    exact, scale = np.float64(x), 2.0 ** (bits - np.floor(np.log2(np.float64(x))))
    coarse, squares = np.round(exact * scale) / scale, (exact**2).sum(1)
    of = lambda y: squares[:, None] + squares - 2 * y @ y.T
    assert name in found.title and found.source == line_of(__file__, "gram")
    assert found.size == pytest.approx(error(of(coarse), of(exact)), rel=0.05)
    assert "HIGHEST" in str(jax.make_jaxpr(fd.fix(distances, found))(x))
    assert not fd.diagnose(lambda x: distances(x - 30, "highest"), x, device=device)
    assert any("TF32 on a GPU" in note for note in fd.diagnose(distances, x - 30).notes)


@pytest.mark.slow
def test_errors_that_magnify_each_other_name_their_few_lines():
    def normalize(x):
        mean = x.mean(0)  # mean
        square = (x * x).mean(0)  # square
        return (x - mean) / jnp.sqrt(jnp.maximum(square - mean * mean, 0) + 1e-5)

    x = jnp.asarray(np.linspace(4.5, 5.5, 64) + normal(0, 256, 64, scale=0.4), bf16)
    found = fd.diagnose(normalize, x)
    assert found[0].size > 10 and found[0].source
    assert all(
        line_of(__file__, tag) in str(found).replace("\n   ", " ") for tag in ("mean", "square")
    )


def test_a_sum_that_wraps_before_a_division():
    bright = np.full(8, 200, np.uint8)
    assert [f.kind for f in fd.diagnose(lambda a: (a + a) // 2, bright)] == ["wraparound"]
    assert not fd.diagnose(lambda a: (a + a) // 2, bright // 2)


def test_what_is_rounded_into_a_ref_is_measured_and_cured():
    def total(rows, dtype=bf16):
        ref = jax.new_ref(jnp.zeros(8, dtype))
        add = lambda _, row: (jax.ref.addupdate(ref, ..., row.astype(dtype)), None)  # ref
        jax.lax.scan(add, None, rows)
        return ref[...]

    rows = (1 + normal(0, 1024, 8, scale=0.1)).astype(bf16)
    exact = np.float64(rows).sum(0)
    (found,) = fd.diagnose(jax.jit(total), rows)
    assert found.source == line_of(__file__, "ref")
    assert found.size == pytest.approx(error(total(rows), exact), rel=0.01)
    assert error(fd.fix(total, found)(rows), exact) < 2**-8
    assert not fd.diagnose(lambda rows: total(rows, f32), rows)

    custom = jax.custom_jvp(lambda rows: total(rows))
    custom.defjvps(lambda tangent, *_: tangent.sum(0))
    with pytest.raises(TypeError, match="not a Ref, in a custom derivative"):
        fd.diagnose(custom, rows)
