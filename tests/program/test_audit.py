"""Models that quantize themselves: the records describe the casts that they really make."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import E5M2, TENSORS, cast, current, mxfp8, normal

import fp8debug as fd

X = jnp.ones((4, 16))
STATS = ["cur_amax", "underflows%", "overflows%", "mse", "scale_inv_max"]
OPS = [nn.Fp8DirectDotGeneralOp, nn.fp8_ops.Fp8DotGeneralOp]
pytestmark = [pytest.mark.jax_internals, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def flax_layer(op=nn.Fp8DirectDotGeneralOp):
    layer = nn.Dense(8, use_bias=False, dot_general_cls=op)
    return layer, layer.init(jax.random.key(0), X)


def by_tensor(snapshot):
    return {record.tensor: record for record in snapshot.records()}


@pytest.mark.parametrize("op", OPS)
def test_flax_loses_its_first_gradient_and_not_its_second(op):
    layer, variables = flax_layer(op)
    loss = lambda v: 1e-6 * layer.apply(v, X).sum()
    step = jax.jit(fd.value_and_grad(loss, fd.Watch(STATS)))
    (_, grads), snapshot = step(variables, step=0)
    jax.tree.map(np.testing.assert_array_equal, grads, jax.grad(loss)(variables))
    gradient = by_tensor(snapshot)["gradient"]
    assert (gradient.recipe, gradient.quantized, gradient.layer) == ("program:e5m2", True, "kernel")
    assert gradient.stats["underflows%"] == 100
    assert gradient.stats["cur_amax"] == np.float32(1e-6)
    state = "_overwrite_with_gradient"
    _, snapshot = step({**variables, state: grads[state]}, step=1)
    assert by_tensor(snapshot)["gradient"].stats["underflows%"] == 0
    assert by_tensor(snapshot)["gradient"].stats["scale_inv_max"] == pytest.approx(1e-6 / 57344)


def test_a_flax_layer_used_twice_is_measured_and_not_read_from_its_state():
    layer, variables = flax_layer()
    loss = lambda v: layer.apply(v, 3 * X).sum() + layer.apply(v, 5 * X).sum()
    _, snapshot = fd.value_and_grad(loss, fd.Watch(["cur_amax"], tensors="activation"))(variables)
    assert [record.stats["cur_amax"] for record in snapshot.records()] == [3, 5]


def test_all_six_tensors_of_a_flax_layer_have_their_true_scale():
    layer, variables = flax_layer()
    x, dy, w = normal(0, 4, 16, scale=300), normal(1, 4, 8), np.array(variables["params"]["kernel"])
    (state,) = variables["_overwrite_with_gradient"].values()
    state["input_amax_history"] = state["input_amax_history"].at[0].set(224)  # so its scale is 1/2
    loss = lambda v: (layer.apply(v, x) * dy).sum()
    (_, grads), snapshot = fd.value_and_grad(loss, fd.Watch(STATS, tensors=TENSORS))(variables)
    found = {tensor: record.stats for tensor, record in by_tensor(snapshot).items()}
    restored = cast(2 * x, jnp.float8_e4m3fn) / 2
    assert found["activation"]["overflows%"] == 100 * np.mean(np.abs(x) > 224) > 0
    assert found["activation"]["mse"] == pytest.approx(np.mean((restored - x) ** 2), rel=1e-5)
    assert found["gradient"]["mse"] == pytest.approx(np.mean((cast(dy, E5M2) - dy) ** 2), rel=1e-5)
    dgrad = jax.grad(lambda x: (layer.apply(variables, x) * dy).sum())(x)
    tensors = (x, w, layer.apply(variables, x), dy, dgrad, grads["params"]["kernel"])
    for name, tensor in zip(TENSORS, tensors, strict=True):
        assert found[name]["cur_amax"] == pytest.approx(np.abs(tensor).max(), rel=1e-5), name
    with pytest.raises(ValueError, match="already quantized by the model"):
        fd.collect(loss, fd.Quantize("mxfp8"))(variables)


def with_qwix(provider, x, **rule):
    qwix = pytest.importorskip("qwix")
    kind = qwix.QtRule if provider == "QtProvider" else qwix.QuantizationRule
    layer = nn.Dense(16, use_bias=False)
    model = qwix.quantize_model(layer, getattr(qwix, provider)([kind(**rule)]))
    return model, model.init(jax.random.key(0), x)


@pytest.mark.slow
def test_qwix_nvfp4_loses_a_small_tensor_that_two_level_nvfp4_keeps():
    x = jnp.asarray(1e-3 * np.random.default_rng(0).standard_normal((8, 64)), jnp.float32)
    model, variables = with_qwix(
        "QtProvider", x, weight_qtype="nvfp4", act_qtype="nvfp4", tile_size=16
    )
    config = fd.Watch(["underflows%", "nvfp4_underflows%"], tensors="activation")
    out, snapshot = fd.collect(model.apply, config)(variables, x)
    assert not out.any()
    (record,) = snapshot.records()
    assert record.recipe == "program:e2m1"
    assert record.stats == {"underflows%": 100, "nvfp4_underflows%": 100 * 27 / 512}


@pytest.mark.slow
def test_qwix_training_is_audited_forward_and_backward():
    x, dy, fp8 = normal(0, 8, 32), normal(1, 8, 16), jnp.float8_e4m3fn
    rule = {"weight_qtype": fp8, "act_qtype": fp8, "bwd_qtype": jnp.float8_e5m2}
    model, variables = with_qwix("QtProvider", x, **rule, disable_channelwise_axes=True)
    loss = lambda v: (model.apply(v, x) * dy).sum()
    (_, grads), snapshot = fd.value_and_grad(loss, fd.Watch(["mse"]))(variables)
    jax.tree.map(np.testing.assert_array_equal, grads, jax.grad(loss)(variables))
    found = by_tensor(snapshot)
    for name, tensor, dtype in (("activation", x, fp8), ("gradient", dy, E5M2)):
        want = np.mean((current(tensor, dtype) - tensor) ** 2)
        assert found[name].stats["mse"] == pytest.approx(want, rel=1e-3), name


def test_weights_that_qwix_stores_quantized_report_no_error():
    x = normal(0, 8, 32)
    model, variables = with_qwix("PtqProvider", x, weight_qtype="int8", act_qtype="int8")
    with pytest.warns(UserWarning, match="unavailable"):
        found = by_tensor(fd.collect(model.apply, fd.Watch(["mse"]))(variables, x)[1])
    assert (found["weight"].stats, found["weight"].unavailable) == ({}, ("mse",))
    assert found["activation"].recipe == "program:int8"
    assert 0 < found["activation"].stats["mse"] < (np.abs(x).max() / 127) ** 2


def test_a_gradients_cast_is_followed_through_the_other_operands_scale():
    """As qwix does by default. Here the cast's range is so wide that the gradient is lost."""
    narrow = lambda x, dtype=jnp.float8_e4m3fn: x.astype(dtype).astype(jnp.float32)
    scale = lambda x: jnp.abs(x).max() / 448

    @jax.custom_vjp
    def dot(x, w):
        return narrow(x / scale(x)) @ narrow(w / scale(w)) * (scale(x) * scale(w))

    def backward(saved, g):
        x, w = saved
        dx = narrow(g * scale(w) / 1.0, E5M2) @ narrow(w / scale(w)).T
        return dx, narrow(x / scale(x)).T @ narrow(g * scale(x) / 1.0, E5M2)

    dot.defvjp(lambda x, w: (dot(x, w), (x, w)), backward)
    loss = lambda p, x: 1e-5 * dot(x, p["w"]).sum()
    watched = fd.value_and_grad(loss, fd.Watch(["underflows%", "cur_amax"]))
    (_, grads), snapshot = watched({"w": jnp.eye(16)}, X)
    gradient = by_tensor(snapshot)["gradient"]
    assert not grads["w"].any() and gradient.recipe == "program:e5m2"
    assert gradient.stats == {"underflows%": 100, "cur_amax": pytest.approx(1e-5)}


def test_a_cast_that_cannot_be_followed_gets_no_what_if():
    fn = lambda p, x: jnp.roll(x.astype(jnp.float8_e4m3fn), 1, 0).astype(jnp.float32) @ p["w"]
    with pytest.warns(UserWarning, match="cannot be followed"):
        _, snapshot = fd.collect(fn, fd.Watch(["underflows%"]))({"w": jnp.eye(16)}, X)
    activation = by_tensor(snapshot)["activation"]
    assert (activation.stats, activation.unavailable) == ({}, ("underflows%",))


def test_jaxs_own_scaled_product_is_a_site():
    configs = [jax.nn.get_scaled_dot_general_config("mxfp8")] * 3
    numbers = (((1,), (0,)), ((), ()))
    fn = lambda p, x: jax.nn.scaled_dot_general(x, p["w"], numbers, configs=configs)
    x, w = normal(0, 32, 64), normal(1, 64, 32)
    assert [site.name for site in fd.sites(fn, {"w": w}, x)] == ["w"]
    if jax.__version_info__ < (0, 11):  # It runs on GPUs alone.
        return
    loss = jax.jit(lambda p, x: fn(p, x).var())
    (y, _), snapshot = fd.value_and_grad(loss, fd.Watch(["cur_amax", "mse"]))({"w": w}, x)
    assert y == loss({"w": w}, x) and by_tensor(snapshot)["gradient"].recipe == "program:e4m3"
    activation = by_tensor(snapshot)["activation"]
    assert (activation.layer, activation.recipe) == ("w", "program:e4m3")
    want = {"cur_amax": abs(x).max(), "mse": np.mean((mxfp8(x) - x) ** 2)}
    assert activation.stats == pytest.approx(want, 1e-4)


def test_a_cast_that_rounds_stochastically_is_followed():
    def fn(p, x, key):
        noise = jax.random.uniform(key, x.shape) - 0.5
        codes = jnp.round(x / 0.25 + noise).clip(-127, 127).astype(jnp.int8)
        return codes.astype(jnp.float32) @ p["w"] * 0.25

    x = normal(0, 4, 16)
    y, snapshot = fd.collect(fn, fd.Watch("mse"))({"w": jnp.eye(16)}, x, jax.random.key(0))
    activation = by_tensor(snapshot)["activation"]
    assert activation.recipe == "program:int8"
    assert activation.stats["mse"] == pytest.approx(float(np.mean((y - x) ** 2)), 1e-5)


def narrowed(x, dtype):
    whole = jnp.round(x) if jnp.issubdtype(dtype, jnp.integer) else x
    return whole.astype(dtype).astype(jnp.float32)


E4M3, amax = jnp.float8_e4m3fn, lambda x: jnp.abs(x).max()
# Each gives the codes, and what they are multiplied by to stand for x.
SCALED = {
    "by the amax, then the limit": lambda x: (narrowed(x / amax(x) * 127, "int8"), amax(x) / 127),
    "by the limit, then the amax": lambda x: (narrowed(x * 448 / amax(x), E4M3), amax(x) / 448),
    "to a limit of its own": lambda x: (narrowed(x / amax(x) * 7, "int8"), amax(x) / 7),
    "from a fixed range": lambda x: (narrowed(x / 8.0 * 127, "int8"), 8 / 127),
    "once": lambda x: (narrowed(x / 0.0625, "int8"), 0.0625),
}


@pytest.mark.parametrize("is_restored_first", [True, False])
@pytest.mark.parametrize("form", SCALED)
def test_a_scale_in_several_steps_is_told_from_the_models_own_gain(form, is_restored_first):
    def fn(p, x):
        codes, scale = SCALED[form](x * p["gain"])
        return (codes * scale) @ p["w"] if is_restored_first else codes @ p["w"] * scale

    x, params = normal(0, 4, 16), {"w": jnp.eye(16), "gain": jnp.linspace(0.5, 2, 16)}
    config = fd.Watch(["cur_amax", "mse", "overflows%"], tensors="activation")
    y, snapshot = fd.collect(fn, config)(params, x)
    x = np.float64(x * params["gain"])
    want = {"cur_amax": abs(x).max(), "mse": np.mean((np.array(y) - x) ** 2), "overflows%": 0}
    assert snapshot.records()[0].stats == pytest.approx(want, 1e-4)


@pytest.mark.parametrize(("dtype", "first_clipped"), [("int8", 8), (E4M3, 7)])
def test_a_programs_own_limit_counts_as_overflow(dtype, first_clipped):
    fn = lambda p, x: (narrowed(jnp.clip(x / 0.25, -7, 7), dtype) * 0.25) @ p["w"]
    x = normal(0, 4, 16, scale=2)
    _, snapshot = fd.collect(fn, fd.Watch("overflows%", tensors="activation"))(
        {"w": jnp.eye(16)}, x
    )
    assert (
        snapshot.records()[0].stats["overflows%"] == 100 * np.mean(abs(4 * x) > first_clipped) > 0
    )


@pytest.mark.parametrize(
    "codes",
    [
        lambda x: narrowed((x - x.min()) / 0.1, "int8"),
        lambda x: narrowed((x + 4) / 0.1, "uint8"),
        lambda x: narrowed(x / 0.1 - 30, E4M3),
        lambda x: narrowed((x - 0.5) / 0.1, "int8") * 0.1,
    ],
)
def test_a_zero_point_that_is_taken_out_after_the_matmul_gives_no_error_figure(codes):
    watched = fd.collect(lambda p, x: codes(x) @ p["w"], fd.Watch("mse", tensors="activation"))
    with pytest.warns(UserWarning, match="cannot be followed"):
        (record,) = watched({"w": jnp.eye(16)}, normal(0, 4, 16))[1].records()
    assert (record.stats, record.unavailable) == ({}, ("mse",))


W, ROWS = normal(1, 16, 16) * np.exp2(normal(2, 16, 1) + normal(3, 16)), normal(4, 16, 16)
decibels = lambda x, used: 20 * np.log10(np.linalg.norm(x) / np.linalg.norm(np.float64(used) - x))


def audited(fn, tensor="weight", stats=("cur_amax", "sqnr_db")):
    (record,) = fd.collect(fn, fd.Watch(list(stats), tensors=tensor))(W, ROWS)[1].records()
    return record


def quantized(w, axis):
    """It works on NumPy's arrays and on JAX's."""
    scale = abs(w).max(axis, keepdims=True) / 448
    return (w / scale).astype(E4M3).astype("float32"), scale


# The axis that a scale is taken over, and what the program multiplies back by.
UNDONE = {
    "rightly": (0, lambda s: s),
    "in another form": (0, lambda s: (s * s) ** 0.5),
    "along the other axis": (1, lambda s: s.T),
    "in reverse": (0, lambda s: s[:, ::-1]),
    "by their mean": (0, lambda s: s.mean()),
    "twice over": (0, lambda s: s * 2),
    "by a division": (0, lambda s: 1 / s),
}


@pytest.mark.parametrize("is_restored_first", [True, False])
@pytest.mark.parametrize("how", UNDONE)
def test_an_operand_is_measured_with_the_scale_that_the_program_puts_back(how, is_restored_first):
    axis, back = UNDONE[how]

    def fn(w, x):
        codes, scale = quantized(w, axis)
        return x @ (codes * back(scale)) if is_restored_first else x @ codes * back(scale)

    codes, scale = quantized(W, axis)
    used = np.float64(codes) * back(scale)
    want = {"cur_amax": abs(W).max(), "sqnr_db": decibels(W, used)}
    assert audited(fn).stats == pytest.approx(want, abs=1e-3)
    output = audited(fn, "output", ["cur_amax"]).stats["cur_amax"]
    assert output == pytest.approx(abs(ROWS @ used).max(), 1e-5)


def test_two_scales_that_come_back_as_one_product_are_told_apart():
    def fn(w, x):
        (a, rows), (b, columns) = quantized(x, 1), quantized(w, 1)
        return (a @ b).T * (columns * rows.T) * 0.125

    (a, rows), (b, columns) = quantized(ROWS, 1), quantized(W, 1)
    assert audited(fn).stats["sqnr_db"] == pytest.approx(decibels(W, b * columns.T), abs=1e-3)
    got = audited(fn, "activation").stats["sqnr_db"]
    assert got == pytest.approx(decibels(ROWS, a * rows), abs=1e-3)


@pytest.mark.parametrize("is_manual", [True, False])
def test_scales_are_told_apart_on_several_devices(is_manual):
    def fn(w, x):
        (a, rows), (b, columns) = quantized(x, 1), quantized(w, 0)
        return a @ b * (rows * columns)

    specs, config = (jax.P(None, "n"), jax.P("m")), fd.Watch(["sqnr_db", "scale_inv_max"])
    kind = jax.sharding.AxisType.Auto if is_manual else jax.sharding.AxisType.Explicit
    with jax.set_mesh(jax.make_mesh((2, 2), ("m", "n"), (kind, kind))):
        fn = jax.shard_map(fn, in_specs=specs, out_specs=jax.P("m", "n")) if is_manual else fn
        _, snapshot = jax.jit(fd.collect(fn, config))(*jax.device_put((W, ROWS), specs))
    for record, x, axis in zip(snapshot.records(), (ROWS, W), (1, 0), strict=True):
        codes, scale = quantized(x, axis)
        want = {"sqnr_db": decibels(x, codes * scale), "scale_inv_max": scale.max()}
        assert record.stats == pytest.approx(want, 1e-4)


def test_a_gain_on_the_restored_values_is_the_models():
    fn = lambda w, x: x @ (jnp.multiply(*quantized(w, 0)) * 3)
    want = {"cur_amax": 3 * abs(W).max(), "sqnr_db": decibels(W, np.multiply(*quantized(W, 0)))}
    assert audited(fn).stats == pytest.approx(want, 1e-5)


@pytest.mark.parametrize("scales", [lambda s: s, lambda s: s[::-1]])
def test_a_kernels_operand_is_measured_with_the_scales_that_the_kernel_gets(scales):
    def blocks(w, xp):
        scale = xp.exp2(xp.ceil(xp.log2(abs(w).max(0, keepdims=True) / 448)))
        return (w / scale).astype(E4M3), scales(scale.T).T

    def fn(w, x):
        codes, scale = blocks(w, jnp)
        return jax.lax.scaled_dot(x.astype(E4M3), codes, rhs_scale=scale.astype("float8_e8m0fnu"))

    codes, scale = blocks(W, np)
    want = decibels(W, np.float64(codes) * scale)
    assert audited(fn).stats["sqnr_db"] == pytest.approx(want, abs=1e-3)


CLIPPED = {
    "ahead of the scale": lambda x: narrowed(jnp.clip(x, -1.5, 1.5) / (1.5 / 127), "int8"),
    "between its steps": lambda x: narrowed(jnp.clip(x / 1.5, -1, 1) * 127, "int8"),
}


@pytest.mark.parametrize("where", CLIPPED)
def test_a_clip_that_sets_the_scales_range_is_the_casts(where):
    fn = lambda w, x: (CLIPPED[where](x) * (1.5 / 127)) @ w
    used = np.round(ROWS.clip(-1.5, 1.5) * 127 / 1.5) * 1.5 / 127
    want = {"cur_amax": abs(ROWS).max(), "sqnr_db": decibels(ROWS, used)}
    want["overflows%"] = 100 * np.mean(abs(ROWS) > 1.5)
    assert audited(fn, "activation", want).stats == pytest.approx(want, 1e-4)


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.relu6])
def test_a_relu_ahead_of_the_scale_is_the_models(activation):
    fn = lambda w, x: jnp.multiply(*quantized(activation(4 * x), 1)) @ w
    x = np.array(activation(4 * ROWS))
    want = {"cur_amax": x.max(), "sqnr_db": decibels(x, np.multiply(*quantized(x, 1)))}
    assert audited(fn, "activation").stats == pytest.approx(want, 1e-4)


def with_scale_along_the_rows(w, x):
    codes, scale = quantized(w, 0)
    return x @ codes * scale.T


def with_zero_points(w, x):
    codes, scale = quantized(x - x[0], 1)
    return codes @ w * scale + x[0] @ w


@pytest.mark.parametrize(
    ("fn", "tensor", "known"),
    [
        (lambda w, x: x @ quantized(w, 0)[0] * x.max(), "weight", ()),
        (lambda w, x: x @ quantized(w, 0)[0], "output", ()),
        (with_scale_along_the_rows, "weight", ()),
        (with_zero_points, "activation", ()),
        (lambda w, x: jnp.multiply(*quantized(x.clip(-1, 1), 1)) @ w, "activation", ("cur_amax",)),
    ],
)
def test_what_cannot_be_told_is_unavailable_and_codes_are_never_measured(fn, tensor, known):
    stats = ["cur_amax", "sqnr_db"][: 1 if tensor == "output" else 2]
    with pytest.warns(UserWarning, match="unavailable"):
        record, *_ = fd.collect(fn, fd.Watch(stats, tensors=tensor))(W, ROWS)[1].records()
    assert (tuple(record.stats), {*record.unavailable}) == (known, {*stats} - {*known})


def test_stored_codes_have_a_size_only_once_they_are_scaled():
    params, watch = {"w": np.full((16, 16), 100, np.int8)}, fd.Watch("cur_amax", tensors="weight")
    (record,) = fd.collect(lambda p, x: x @ (p["w"] * 0.5), watch)(params, X)[1].records()
    assert record.stats == {"cur_amax": 50}
    with pytest.warns(UserWarning, match="unavailable"):
        _, snapshot = fd.collect(lambda p, x: x @ jnp.float32(p["w"]) * 0.5, watch)(params, X)
    assert snapshot.records()[0].unavailable == ("cur_amax",)


def test_the_audit_and_diagnose_see_the_same_cast_by_way_of_a_wider_integer():
    w, x = normal(0, 16, 8), normal(1, 4, 16)

    def model(w, x):
        codes = jnp.clip(jnp.round(w * 200), -127, 127).astype(jnp.int32).astype(jnp.int8)
        return x @ (codes.astype(jnp.float32) / 200)

    error = np.clip(np.round(np.float64(w) * 200), -127, 127) / 200 - w
    _, snapshot = fd.collect(model, fd.Watch(["mse"], tensors="weight"))(w, x)
    assert snapshot.records()[0].stats["mse"] == pytest.approx(np.mean(error**2), rel=1e-4)
    (found,) = fd.diagnose(model, w, x)
    assert found.kind == "overflow"
    assert found.size == pytest.approx(np.linalg.norm(error) / np.linalg.norm(w), rel=0.01)
