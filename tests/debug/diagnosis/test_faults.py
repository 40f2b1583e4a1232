"""Every kind of finding but `rounding`, each beside a twin that only looks like it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from debug.diagnosis.lines import error, line_of
from jax import lax
from reference import E2M1, E4M3, cast, normal

import fp8debug as fd

bf16, f16, f32 = jnp.bfloat16, np.float16, np.float32
slow = pytest.mark.slow


def summary(findings):
    return [(finding.kind, finding.source, finding.argument) for finding in findings]


def at(tag):
    return line_of(__file__, tag)


def descend(params, grads):
    return jax.tree.map(lambda w, g: w - 0.001 * g, params, grads)  # descend


def test_weights_that_do_not_move():
    params = {
        "large": normal(0, 400).astype(bf16),
        "small": normal(1, 400, scale=1e-4).astype(bf16),
    }
    grads = jax.tree.map(np.ones_like, params)
    (found,) = fd.diagnose(descend, params, grads)
    assert summary([found]) == [("lost_update", at("descend"), "args[0]['large']")]
    unmoved = (f32(params["large"]) - 0.001).astype(bf16) == params["large"]
    assert found.size == pytest.approx(unmoved.mean(), abs=0.005) and not found.others


def test_adams_second_moment_never_decays():
    def findings(dtype):
        grads, adam = {"w": jnp.full(8, 0.1, dtype)}, optax.scale_by_adam()
        return fd.diagnose(adam.update, grads, adam.init(grads)._replace(mu=grads))

    assert [(f.kind, f.argument) for f in findings(bf16)] == [("lost_update", "args[1].nu['w']")]
    assert not findings(f32)


@slow
def test_an_average_that_stalls_in_a_loop():
    def average(history, mean):
        def step(mean, x):
            return (0.9995 * mean.astype(f32) + 0.0005 * x).astype(mean.dtype), None  # average

        return lax.scan(step, mean, history)[0]

    found = fd.diagnose(average, np.full((200, 8), 2, f32), np.ones(8, bf16))
    assert summary(found) == [("lost_update", at("average"), "args[1]")]


def through_bfloat16(w, g):
    return (w - 1e-4 * g).astype(bf16).astype(f32)


def in_some_rows(w, g):
    return w.at[np.arange(4)].add(-1e-4 * g[:4])


@pytest.mark.parametrize(("update", "dtype"), [(through_bfloat16, f32), (in_some_rows, bf16)])
def test_other_ways_to_lose_an_update(update, dtype):
    (found,) = fd.diagnose(update, np.ones((8, 8), dtype), np.ones((8, 8), dtype))
    assert (found.kind, found.argument, found.size) == ("lost_update", "args[0]", 1)
    assert "bfloat16" in found.detail


@slow
def test_state_is_followed_through_pmap():
    def step(w, mean, g):
        return w - 1e-4 * lax.pmean(g, "devices"), 0.9999 * mean + 0.0001 * g

    ones = np.ones((4, 64), bf16)
    found = fd.diagnose(jax.pmap(step, "devices"), ones, ones, 2 * ones)
    assert {f.argument: f.title for f in found} == {
        "args[0]": "An update is rounded away",
        "args[1]": "A running average never decays",
    }


def test_a_decay_that_was_rounded_during_tracing_is_found_or_else_noted():
    decay, w = lambda w: w * (1 - 1e-4), np.ones(64, bf16)
    assert "0.9999" in fd.diagnose(decay, w)[0].detail and not fd.diagnose(decay, f32(w))
    assert "0.9999" in fd.diagnose(lambda w: decay(w.astype(bf16)), w)[0].detail


def test_a_float32_counter_that_has_stopped():
    def count(tokens, batch):
        return tokens + batch.size  # count

    found = fd.diagnose(count, f32(2**30), np.zeros(8))
    assert summary(found) == [("lost_update", at("count"), "args[0]")]
    assert not fd.diagnose(count, f32(2**20), np.zeros(8))


@slow
def test_what_only_looks_like_a_lost_update():
    def kahan(w, carried, update):
        new = w + (update + carried)
        return new, (update + carried) - (new - w)

    def master(w, copy, update):
        return w + update, (w + update).astype(copy.dtype)

    def residual(w, x):
        return x + 1e-4 * (x @ w)

    ones, small = np.ones(64, bf16), np.full(64, 1e-4, bf16)
    assert "lost_update" not in [f.kind for f in fd.diagnose(kahan, ones, small, small)]
    assert not fd.diagnose(master, f32(ones), ones, f32(small))
    assert not fd.diagnose(residual, normal(0, 8, 8).astype(bf16), ones.reshape(8, 8))
    assert not fd.diagnose(jax.nn.gelu, 5 * ones)


def lengths(params, x):
    return jnp.linalg.norm(x @ params["proj"], axis=-1).sum()  # norm


SWALLOWERS = {
    "nan_to_num": lambda w, g: w - jnp.nan_to_num(g),
    "skip": lambda w, g: lax.cond(jnp.isfinite(g).all(), lambda: w - g, lambda: w),
    "spike": lambda w, g: jnp.where((g * g).sum() < 100, w - g, w),
}


@pytest.mark.parametrize(
    "name", ["nan_to_num", *(pytest.param(n, marks=slow) for n in ("skip", "spike"))]
)
def test_a_swallowed_nan_is_traced_to_its_origin(name):
    step = lambda params, x: jax.tree.map(SWALLOWERS[name], params, jax.grad(lengths)(params, x))
    params, x = {"proj": np.eye(4, dtype=f32)}, np.ones((3, 4), f32)
    assert not fd.diagnose(step, params, x)
    x[1] = 0
    (found,) = fd.diagnose(step, params, x)
    assert (found.kind, found.source, found.layer) == ("hidden_nonfinite", at("norm"), "proj")
    assert found.size == 1 and "division by zero" in found.detail


def test_a_step_that_is_skipped_for_its_loss():
    def step(w, x):
        loss, grad = jax.value_and_grad(lambda w: jnp.log(x @ w).sum())(w)  # log
        return jnp.where(jnp.isfinite(loss), w - 0.1 * grad, w)

    found = fd.diagnose(step, np.ones((2, 2), f32), -np.ones((1, 2), f32))
    assert summary(found) == [("hidden_nonfinite", at("log"), None)]


@slow
def test_a_mask_is_no_finding():
    def forces(x, is_real):
        return jnp.where(is_real, jax.grad(lambda x: jnp.sqrt(x).sum())(x), 0)

    x, is_real = np.array([1, 0, 4], f32), np.array([True, False, True])
    assert not fd.diagnose(forces, x, is_real)
    found = fd.diagnose(lambda x: jnp.where(is_real, x, -jnp.inf), x)
    assert not found and "taken for a mask" in found.notes[0]
    assert [f.kind for f in fd.diagnose(jnp.log, x)] == ["nonfinite"]
    assert not fd.diagnose(lambda x: {"log": jnp.log(x), "x": x}, x, ignore="log")


@slow
def test_a_loss_scale_that_cannot_fall_far_enough():
    def step(w, scale, x):
        loss = lambda w: scale * ((x.astype(f16) @ w.astype(f16)).astype(f32) ** 2).sum()  # summed
        grad = jax.grad(loss)(w) / scale
        fine = jnp.isfinite(grad).all()
        return jnp.where(fine, w - 1e-6 * grad, w), jnp.where(fine, scale, scale / 2)

    w, x = normal(0, 4, 4), 20 + normal(1, 256, 4)
    (found,) = fd.diagnose(step, w, f32(128), x)
    assert (found.kind, found.source) == ("hidden_nonfinite", at("summed"))
    assert "a scale of 1 overflows too" in found.detail


def write_cache(cache, values, scale):
    clipped = jnp.clip(values / scale, -448, 448)
    return lax.dynamic_update_slice(cache, clipped.astype(cache.dtype), (0, 0))  # write


def test_a_cache_that_clips():
    cache, values = np.zeros((64, 32), E4M3), normal(0, 48, 32)
    values[:, 5] *= 900
    (found,) = fd.diagnose(write_cache, cache, values, f32(1))
    assert summary([found]) == [("overflow", at("write"), "args[1]")]
    assert found.size == pytest.approx(error(values.clip(-448, 448), values), rel=1e-4)
    assert f"{100 * (abs(values) > 448).mean():.2g}% of the values" in found.detail
    assert not fd.diagnose(write_cache, cache, values, abs(values).max() / 448)


def test_a_cache_that_flushes():
    values = normal(0, 48, 32, scale=1e-3)
    (found,) = fd.diagnose(write_cache, np.zeros((64, 32), E4M3), values, f32(1))
    assert summary([found]) == [("underflow", at("write"), "args[1]")]
    assert found.size == pytest.approx((cast(values, E4M3) == 0).mean())


@slow
@pytest.mark.parametrize(("dtype", "largest"), [(np.int8, 127), (jnp.int4, 7), (E2M1, 6)])
def test_one_bad_iteration_of_a_loop_in_any_narrow_format(dtype, largest):
    def quantize(x):
        x = jnp.clip(x, -largest, largest)
        return (x if dtype == E2M1 else jnp.round(x)).astype(dtype).astype(f32)

    def kinds(factor):
        xs = normal(0, 8, 256, scale=largest / 4)
        xs[5] *= factor
        return [found.kind for found in fd.diagnose(lambda xs: lax.map(quantize, xs), xs)]

    assert (kinds(1), kinds(4), kinds(0.001)) == ([], ["overflow"], ["underflow"])


INTEGER_CODES = {  # each with the largest magnitude that it holds
    "zero point": (127, lambda x: jnp.clip(jnp.round(x) + 128, 0, 255).astype(np.uint8)),
    "4 bits in 8": (7, lambda x: jnp.clip(jnp.round(x), -7, 7).astype(np.int8)),
    "through int32": (127, lambda x: jnp.round(x).astype(np.int32).clip(-127, 127).astype(np.int8)),
    "no clip": (127, lambda x: jnp.round(x).astype(np.int8)),
}


@slow
@pytest.mark.parametrize("name", INTEGER_CODES)
def test_integer_codes(name):
    (largest, quantize), x = INTEGER_CODES[name], normal(0, 32, 32)
    x *= largest / abs(x).max()
    assert not fd.diagnose(quantize, x)
    (found,) = fd.diagnose(quantize, 4 * x)
    assert found.kind == "overflow"
    assert found.size == pytest.approx(error((4 * x).clip(-largest, largest), 4 * x), abs=0.01)


@slow
def test_a_delayed_scale_may_start_at_one_but_must_not_stay_there():
    def findings(keeps, history):
        def step(state, x):
            peak = state["history"].max()
            codes = (x / jnp.where(peak > 0, peak / 448, 1)).clip(-448, 448).astype(E4M3)
            new = jnp.roll(state["history"], 1).at[0].set(abs(x).max())
            return {"history": new} if keeps else state, codes

        return fd.diagnose(step, {"history": np.full(4, history, f32)}, normal(0, 64, scale=1e-5))

    healthy = findings(keeps=True, history=0)
    assert not healthy and "still at their first value" in healthy.notes[0]
    (dropped,) = findings(keeps=False, history=0)
    assert dropped.kind == "underflow" and "returns that state unchanged" in dropped.remedy
    assert [stale.kind for stale in findings(keeps=True, history=1e-6)] == ["overflow"]


@slow
def test_a_cast_belongs_to_the_layer_that_it_feeds_or_else_follows():
    def stored(x):
        return x + lax.stop_gradient(x.clip(-448, 448).astype(E4M3).astype(f32) - x)

    params, x = {"a": normal(0, 8, 8, scale=500), "b": normal(1, 8, 8)}, normal(2, 4, 8)
    (fed,) = fd.diagnose(lambda p, x: stored(x @ p["a"]) @ p["b"], params, x)
    (added,) = fd.diagnose(lambda p, x: (x + stored(x @ p["a"])) @ p["b"], params, x)
    assert (fed.layer, added.layer) == ("b", "a")


@slow
def test_a_relu_is_no_clip_and_a_softmax_may_flush():
    x = normal(0, 32, 64, scale=20)
    assert not fd.diagnose(lambda x: jnp.maximum(20 * x - 1200, 0).clip(max=6).astype(E4M3), x)
    assert not fd.diagnose(lambda x: (448 * jax.nn.softmax(x)).astype(E4M3), x)


def scaled(x):
    scale = lax.stop_gradient(abs(x).max() / 448)
    return (x / scale).astype(E4M3).astype(f32) * scale  # scaled


def test_padding_that_sets_a_scale():
    model = lambda w, x, is_real: jnp.where(is_real[:, None], scaled(x) @ w, 0)
    w, x = normal(0, 16, 4), normal(1, 32, 16)
    x[20:] *= 1e5
    (found,) = fd.diagnose(model, w, x, np.arange(32) < 20)
    assert summary([found]) == [("padding", at("scaled"), "args[1]")]
    assert "12 of its rows, from 20 to 31" in found.detail
    assert [f.kind for f in fd.diagnose(model, w, x, np.arange(32) < 21)] == ["underflow"]


def codes_and_scale(dtype):
    w = normal(0, 16, 16, scale=0.05)
    scale = abs(w).max() / 448
    return (w / scale).astype(E4M3).astype(dtype), scale


def linear(params, x):
    return x @ params["w"].astype(f32)  # linear


SCALED = {
    "before": lambda p, x: x @ (p["w"].astype(f32) * p["scale"]),
    "after": lambda p, x: linear(p, x) * p["scale"],
    "on the input": lambda p, x: linear(p, x * p["scale"]),
}


@pytest.mark.parametrize("dtype", [bf16, pytest.param(E4M3, marks=slow)])
def test_a_weight_whose_scale_was_dropped(dtype):
    found = fd.diagnose(linear, {"w": codes_and_scale(dtype)[0]}, normal(1, 4, 16))
    assert summary(found) == [("dropped_scale", at("linear"), "args[0]['w']")]


@slow
@pytest.mark.parametrize("where", SCALED)
def test_a_scale_may_stand_anywhere_but_must_not_be_one(where):
    (w, scale), x = codes_and_scale(E4M3), normal(1, 4, 16)
    assert not fd.diagnose(SCALED[where], {"w": w, "scale": scale}, x)
    (found,) = fd.diagnose(SCALED[where], {"w": w, "scale": f32(1)}, x)
    assert found.kind == "dropped_scale"


@slow
def test_a_scale_that_is_upside_down_or_missing_from_other_codes():
    (w, scale), x = codes_and_scale(E4M3), normal(1, 4, 16)
    (found,) = fd.diagnose(SCALED["before"], {"w": w, "scale": 1 / scale}, x)
    assert "upside down" in found.title
    twice = lambda p, x: linear(p, x) * p["large"] * p["small"]
    assert not fd.diagnose(twice, {"w": w, "large": f32(4), "small": scale / 4}, x)
    found = fd.diagnose(lambda x: linear({"w": w.astype(f32)}, x), x)
    assert summary(found) == [("dropped_scale", at("linear"), None)]
    (found,) = fd.diagnose(linear, {"w": cast(f32(w) * 6 / 448, E2M1)}, x)
    assert "float4_e2m1fn" in found.detail
    assert not fd.diagnose(linear, {"w": f32(np.arange(256).reshape(16, 16) % 8)}, x)


def test_an_embedding_whose_scale_was_dropped():
    def embed(params, ids):
        return params["table"][ids].astype(f32)  # embed

    (table, scale), ids = codes_and_scale(E4M3), np.arange(4)
    found = fd.diagnose(embed, {"table": table}, ids)
    assert summary(found) == [("dropped_scale", at("embed"), "args[0]['table']")]
    scaled = lambda params, ids: embed(params, ids) * params["scale"]
    assert not fd.diagnose(scaled, {"table": table, "scale": scale}, ids)
    experts = np.arange(128, dtype=np.int8).reshape(16, 8)
    assert not fd.diagnose(lambda experts, ids: experts[ids], experts, ids)


def test_fnuz_bytes_read_as_fn():
    w = np.array([240, 1], jnp.float8_e4m3fnuz)
    (found,) = fd.diagnose(lambda w: lax.bitcast_convert_type(w, E4M3).astype(f32), w)
    assert (found.kind, found.argument) == ("misread_format", "args[0]")


@pytest.mark.parametrize("at_load", [False, True])
def test_fn_bytes_read_as_fnuz(at_load):
    def model(params, x):
        return x @ lax.bitcast_convert_type(params["w"], jnp.float8_e4m3fnuz).astype(f32)

    w = np.array([[1, -0.0], [2, 3]], E4M3)
    w = w.view(jnp.float8_e4m3fnuz) if at_load else w
    (found,) = fd.diagnose(model, {"w": w}, normal(0, 1, 2))
    assert (found.kind, found.argument) == ("misread_format", "args[0]['w']")
    assert "double the scale" in found.remedy
