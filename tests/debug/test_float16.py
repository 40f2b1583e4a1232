import json
import warnings
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from jax import lax

import fp8debug as fd
from examples import t5_model

f16, f32 = np.float16, np.float32
EYE = np.eye(4, dtype=f32)
ROW = np.array([[1, -0.5, 0.25, 0]], f32)
PARAMS = {"up": 0.75 * EYE, "out": EYE / 1024}


def residual(params, h):
    return (h + h @ params["up"]) @ params["out"]


def quietly(fn, *args, **options):
    with warnings.catch_warnings(action="ignore", category=fd.RangeWarning):
        return fd.check_range(fn, *args, **options)


def dtypes(fn, *args, primitive="dot_general"):
    return [row.dtype for row in fd.trace_ops(fn, *args) if row.primitive == primitive]


def test_the_first_overflow_the_peak_and_the_headroom():
    with pytest.warns(fd.RangeWarning, match="float16 overflows, first at add in layer up"):
        found = fd.check_range(residual, PARAMS, 40000 * ROW)
    assert (found.first.amax, found.first.overflows, found.peak) == (70000, 1, found.first)
    assert found.layers["up"].headroom == 65504 / 70000
    assert found.layers["out"].amax == 70000 / 1024
    assert found.loss_scales is None
    assert fd.check_range(residual, PARAMS, 40000 * ROW, dtype="bfloat16").first is None
    assert quietly(residual, PARAMS, 300 * ROW, dtype=jnp.float8_e4m3fn).first.amax == 525


def test_a_value_that_rounds_to_the_largest_fits():
    assert fd.check_range(jnp.abs, f32([65519])).first is None
    assert quietly(jnp.abs, f32([65520])).first.overflows == 1


def test_a_function_that_is_in_float16_already_shows_what_it_would_have_needed():
    found = quietly(jnp.matmul, np.full((1, 64), 40, f16), np.full((64, 2), 30, f16))
    assert (found.first.primitive, found.first.amax) == ("dot_general", 76800)


def test_arguments_and_outputs_that_are_not_finite_are_findings():
    assert quietly(lambda x: x / 1000, 1e5 * ROW).first.primitive == "argument"
    with pytest.warns(fd.RangeWarning, match="output is not finite"):
        fd.check_range(jnp.log, ROW)
    with pytest.raises(ValueError, match="'int8' is not a float dtype"):
        fd.check_range(jnp.log, ROW, dtype="int8")


def test_an_argument_out_of_range_is_named_by_its_path():
    with pytest.warns(fd.RangeWarning, match=r"first at argument args\[1\]\['out'\] in layer out"):
        fn = lambda scale, params, h: residual(params, scale * h)
        found = fd.check_range(fn, 0.5, PARAMS | {"out": 1e5 * EYE}, ROW, params_argnum=1)
    assert found.first.argument == "args[1]['out']"
    assert repr(found.first).endswith("up to 100000; of 16 elements, 4 overflow and 0 flush")


HARMLESS = {
    "layer norm": lambda x: nn.LayerNorm(use_bias=False, use_scale=False).apply({}, x),
    "layer norm of a shifted row": lambda x: HARMLESS["layer norm"](x + 1000),
    "rms norm": lambda x: x / jnp.sqrt((x**2).mean() + 1e-6),
    "vector norm": lambda x: x / jnp.linalg.norm(x),
    "gelu": jax.nn.gelu,
    "mean": lambda x: x - jnp.tile(x, 100).mean(),
    "mask": lambda x: jax.nn.softmax(jnp.where(x > 0, x, jnp.finfo(f32).min)),
    "additive mask": lambda x: jax.nn.softmax(x + (x < 0) * -1e9),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_it_does_not_cry_wolf_and_autocast_makes_that_true(name):
    fn = lambda w, x: HARMLESS[name](x @ w) @ w
    found = fd.check_range(fn, EYE, 1000 * ROW)
    assert found.first is None and found.excused
    half = fd.autocast(fn)
    np.testing.assert_allclose(half(EYE, 1000 * ROW), fn(EYE, 1000 * ROW), rtol=2e-3, atol=1e-6)
    assert dtypes(half, EYE, 1000 * ROW) == ["float16"] * 2


def test_a_scalar_constant_that_does_not_fit_is_reported():
    fn = lambda x: x / 1e5 + 1e-9
    with np.errstate(over="ignore"):
        assert not fn(f16(1000 * ROW)).any()
    found = quietly(fn, 1000 * ROW)
    assert (found.first.primitive, found.first.amax) == ("constant", 1e5)
    assert [op.amax for op in found.flushes if op.primitive == "constant"] == [pytest.approx(1e-9)]
    mean = lambda x: jnp.tile(x, 20000).mean()
    assert not fd.check_range(jax.value_and_grad(mean), ROW).first


def test_the_limits_of_nan_to_num_are_no_overflow():
    assert fd.check_range(jnp.nan_to_num, ROW).first is None
    assert quietly(lambda x: jnp.where(x > 0, jnp.finfo(f32).max, x), abs(ROW)).first
    assert quietly(lambda x: jnp.where(x > 1e4, 1e9, x), ROW).first


def test_a_batch_norm_that_also_updates_its_running_averages_is_no_wolf():
    norm, rows = nn.BatchNorm(use_running_average=False), 1000 * np.vstack([ROW, -ROW])
    variables = norm.init(jax.random.key(0), rows)

    def fn(w, variables, x):
        y, updated = norm.apply(variables, x @ w, mutable="batch_stats")
        return y @ w, updated

    found = quietly(fn, EYE, variables, rows)
    assert found.first is None and found.excused[0].amax == 1e6
    half, full = (f(EYE, variables, rows) for f in (fd.autocast(fn), fn))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=2e-3), half, full)
    # The average is a result, and so is a mean square that no norm uses.
    assert quietly(fn, EYE, variables, 10 * rows).first.amax == pytest.approx(1e6)
    average = lambda old, x: 0.99 * old + 0.01 * (x * x).mean()
    assert quietly(average, f32(1), rows).first.primitive == "mul"


def test_the_excuses_hold_under_differentiation():
    def loss(w, x):
        x = HARMLESS["layer norm"](x @ w)
        return (HARMLESS["mask"](x @ w) * ROW).sum()

    found = fd.check_range(jax.grad(loss), EYE, 1000 * ROW)
    assert {op.primitive for op in found.excused} >= {"square", "select_n"}


@pytest.mark.parametrize(
    ("fn", "primitive"),
    [
        (lambda x: (x * x).mean(), "mul"),
        (lambda x: jnp.log(jnp.exp(x / 50).sum()), "exp"),
        (lambda x: jax.nn.softmax(x * 100), "mul"),
        (lambda x: jnp.tile(x, 100).sum(), "reduce_sum"),
    ],
)
def test_lookalikes_that_do_matter_are_reported(fn, primitive):
    assert quietly(fn, 1000 * ROW).first.primitive == primitive


def test_the_loss_scale_window_holds_when_tried_in_float16():
    loss = lambda w, x, scale=1.0: (x @ w).astype(f32).sum() * (1e-9 * scale)
    found = fd.check_range(jax.grad(loss), EYE, 8 * ROW)
    assert {op.flushed for op in found.flushes if op.primitive == "dot_general"} == {12}
    low, high = found.loss_scales

    def gradient(scale):
        return float(jax.grad(loss)(EYE.astype(f16), 8 * ROW.astype(f16), scale)[0, 0]) / scale

    assert gradient(low) == pytest.approx(8e-9, 0.02) and gradient(high) == pytest.approx(
        8e-9, 1e-3
    )
    assert gradient(low / 64) != pytest.approx(8e-9, 0.02)
    assert gradient(2 * high) == np.inf


def test_merging_batches_equals_measuring_them_together():
    grad = jax.grad(lambda params, h: residual(params, h).sum() * 1e-6)
    rng = np.random.default_rng(0)
    batches = [rng.standard_normal((n, 4), f32) * scale for n, scale in ((2, 1e-8), (3, 4e4))]
    small, large = (quietly(grad, PARAMS, batch) for batch in batches)
    merged, whole = small.merge(large), quietly(grad, PARAMS, np.concatenate(batches))
    forward = lambda found: [
        (op.number, op.amax, op.size, op.overflows, op.flushed)
        for op in found.ops
        if op.primitive == "add"
    ]
    assert small.first is None and forward(merged) == forward(whole) and merged.batches == 2
    assert merged.first.number == whole.first.number
    with pytest.raises(ValueError, match="reports of different functions"):
        small.merge(quietly(residual, PARAMS, ROW))


def test_autocast_keeps_what_the_report_or_a_name_says():
    args = PARAMS, 40000 * ROW
    assert not np.isfinite(fd.autocast(residual)(*args)).all()
    found = quietly(residual, PARAMS, np.repeat(40000 * ROW, 3, 0))
    half = fd.autocast(residual, keep=found)
    assert jax.jit(half)(*args).dtype == f32
    np.testing.assert_allclose(jax.jit(half)(*args), residual(*args), rtol=1e-3)
    assert dtypes(half, *args) == ["float16", "float32"]  # The second one's operand is too large.
    assert dtypes(fd.autocast(residual, keep="^up"), *args) == ["float32", "float16"]
    assert dtypes(fd.autocast(residual, keep=["add"]), *args, primitive="add") == ["float32"]
    assert dtypes(fd.autocast(residual, jnp.bfloat16), *args) == ["bfloat16"] * 2


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_autocast_does_not_narrow_the_phases_of_rope(dtype):
    positions, table = np.arange(4001, 4005), 10000.0 ** (-np.arange(4) / 4)

    def rotated(w, x, positions):
        return (x @ w) * jnp.cos(jnp.einsum("i,j->ij", positions.astype(f32), f32(table)))

    args = EYE, np.ones((4, 4), f32), positions
    half = fd.autocast(rotated, dtype)
    np.testing.assert_allclose(half(*args), np.cos(np.outer(positions, table)), atol=0.01)
    assert sorted(dtypes(half, *args)) == [np.dtype(dtype).name, "float32"]


FREQUENCIES = f32([[1, 0.3, 0.07, 0.01]])
TIMES = f32([[521], [643], [777], [999]])


def after_a_layer(w, t):
    """The time is read off a network's choice, as a decoding loop's position is."""
    return (t + 0 * jnp.tanh(TIMES / 999 * ROW @ w).argmax(1, keepdims=True)) @ FREQUENCIES


PHASES = {
    "outer product": lambda w, t: t @ FREQUENCIES,
    "learned": lambda w, t: t @ (w[:1] * 0 + FREQUENCIES),
    "coordinates": lambda w, t: jnp.tile(t, 4) @ w @ (EYE * FREQUENCIES),
    "convolution": lambda w, t: lax.conv(t[..., None], FREQUENCIES.T[..., None], (1,), "VALID")[
        ..., 0
    ],
    "shifted by a layer": lambda w, t: t * FREQUENCIES + 0 * (jnp.tanh(ROW @ w) @ w),
    "in a loop": lambda w, t: lax.map(lambda t: t @ FREQUENCIES, t),
    "after a layer": after_a_layer,
}


@pytest.mark.parametrize("wave", [jnp.cos, lambda angle: jnp.exp(1j * angle).real])
@pytest.mark.parametrize("name", PHASES)
def test_autocast_rounds_no_timestep_ahead_of_a_sine(name, wave):
    half = fd.autocast(lambda w, t: wave(PHASES[name](w, t)) @ w, jnp.bfloat16)
    np.testing.assert_allclose(
        half(EYE, TIMES), np.cos(np.float64(TIMES) * FREQUENCIES), atol=0.005
    )
    assert dtypes(half, EYE, TIMES)[-1] == "bfloat16"


def test_periodic_activations_leave_the_hidden_layers_narrow():
    siren = lambda w, x: jnp.sin(jnp.sin(jnp.sin(x @ w) @ w) @ w)
    assert dtypes(fd.autocast(siren), EYE, ROW) == ["float32", "float16", "float16"]


@pytest.mark.parametrize("named", [False, True])
def test_autocast_keeps_an_integer_count_that_does_not_fit(named):
    mean = lambda w, x, mask: (x @ w) / mask.sum()
    args = 1000 * EYE, ROW, np.ones(100_000, np.int32)
    found = quietly(mean, *args)
    assert (found.first.primitive, found.first.amax) == ("convert_element_type", 100_000)
    half = fd.autocast(mean, keep=found.first.primitive if named else found)
    np.testing.assert_allclose(half(*args), ROW / 100, rtol=1e-3)
    assert dtypes(half, *args) == ["float16"]


def test_autocast_refuses_what_it_cannot_honour():
    with pytest.raises(ValueError, match="Did you mean 'out'"):
        fd.autocast(residual, keep="outt")(PARAMS, ROW)
    with pytest.raises(ValueError, match="measured on another function"):
        fd.autocast(residual, keep=quietly(jnp.matmul, ROW, EYE))(PARAMS, ROW)
    with pytest.raises(ValueError, match=r"use fd\.Quantize"):
        fd.autocast(residual, jnp.float8_e4m3fn)
    with pytest.raises(TypeError, match="keep takes reports"):
        fd.autocast(residual, keep=3)


def sharded(w, x):
    mesh = make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
    specs = (jax.P("d"), jax.P(None, "d"))
    shard = lambda w, x: lax.psum(x @ w, "d")
    return jax.shard_map(shard, mesh=mesh, in_specs=specs, out_specs=jax.P())(w, x)


CONTAINED = {
    "scan": lambda w, x: lax.scan(lambda x, _: (x @ w, None), x, length=2)[0],
    "cond": lambda w, x: lax.cond(x.sum() > 0, lambda: x @ w, lambda: x),
    "remat": jax.checkpoint(lambda w, x: jax.nn.relu(x @ w)),
    "shard_map": sharded,
}


@pytest.mark.parametrize("name", CONTAINED)
def test_autocast_reaches_into_containers_and_can_be_differentiated(name):
    fn, w = CONTAINED[name], EYE / 3 + 0.1
    assert set(dtypes(fd.autocast(fn), w, ROW)) == {"float16"}
    gradient = lambda fn: jax.jit(jax.grad(lambda w: fn(w, ROW).sum()))(w)
    np.testing.assert_allclose(gradient(fd.autocast(fn)), gradient(fn), rtol=3e-3)


def test_autocast_reaches_into_while_loops():
    fn = lambda w, x: lax.while_loop(lambda x: x.max() < 7, lambda x: x @ w, x)
    assert dtypes(fd.autocast(fn), 2 * EYE, ROW) == ["float16"] * 3


def test_autocast_narrows_a_matmul_that_has_a_custom_derivative_and_keeps_the_rule():
    product = jax.custom_vjp(lambda w, x: x @ w)
    product.defvjp(lambda w, x: (x @ w, None), lambda _, g: (jnp.full((4, 4), 7.0), g))
    np.testing.assert_array_equal(fd.autocast(product)(EYE, ROW / 3), f16(ROW / 3))
    assert (jax.grad(lambda w: fd.autocast(product)(w, ROW).sum())(EYE) == 7).all()


def test_autocast_leaves_an_optimizer_its_precision():
    step = lambda w, x: w - 1e-4 * jax.grad(lambda w: (x @ w).sum())(w)
    np.testing.assert_allclose(fd.autocast(step)(EYE, ROW), step(EYE, ROW), atol=1e-7)


@pytest.mark.network
@pytest.mark.parametrize("name", ["google/flan-t5-small", "google-t5/t5-small"])
def test_the_t5_encoders(name):
    known = json.loads(Path(t5_model.__file__).with_name("real_models.json").read_text())["t5"][
        name
    ]
    (encode, params), ids = t5_model.load(name), np.array([known["ids"]])
    found = quietly(encode, params, ids)
    origin = fd.find_nonfinite(jax.jit(encode), jax.tree.map(lambda x: x.astype(f16), params), ids)
    for op, wanted in ((found.peak, known["peak"]), (found.first, known["first_over_65504"])):
        assert (op is None) == (wanted is None)
        if op:
            assert (op.primitive, op.layer + "/kernel") == (
                wanted["primitive"],
                wanted["last_kernel"],
            )
            assert op.amax == pytest.approx(wanted["amax"], 1e-3)
    if found.first:
        assert (origin.primitive, origin.layer, origin.count) == ("add", found.first.layer, 12)
    else:
        assert origin is None
    half, exact = fd.autocast(encode, keep=found), encode(params, ids)
    error = jax.jit(half)(params, ids) - exact
    assert np.linalg.norm(error) < 0.003 * np.linalg.norm(exact)
    if found.first:  # The other model's worst element varies with the processor, up to 1.5%.
        assert abs(error).max() < 0.01 * abs(exact).max()
    assert dtypes(half, params, ids).count("float32") == bool(known["first_matmul_over_65504"])
