import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from report.training import train
from runs.made import course, findings, stated

import fp8debug as fd

DELAYED = fd.Config(fd.Quantize("fp8_delayed_scaling"), fd.Watch())
STALE = {"recipe": "fp8_delayed_scaling:e4m3"}


def summary(found):
    return [(f.kind, f.layer, f.tensor, f.step) for f in found]


@pytest.mark.parametrize("seed", range(3))
def test_healthy_training_has_no_findings(seed):
    assert not findings(train(DELAYED, steps=100, seed=seed))


@pytest.mark.parametrize(
    ("fault", "kind", "layer", "tensor", "steps"),
    [
        ("outlier", "outlier", "fc2", "activation", range(15, 22)),  # It takes a while to double.
        ("underflow", "underflow", "head", "gradient", [15]),
        ("jump", "stale_scale", "fc2", "activation", [15]),
        ("unpassed", "stale_scale", "head", "gradient", [0, 15]),
        ("nan", "nonfinite", "fc2", "activation", [15]),
    ],
)
def test_a_fault_planted_in_training_comes_first(fault, kind, layer, tensor, steps):
    first = findings(train(DELAYED, fault, at=15))[0]
    assert (first.kind, first.layer, first.tensor) == (kind, layer, tensor)
    assert first.step in steps


@pytest.mark.parametrize(
    ("stat", "recipe", "tensor", "share", "is_found"),
    [
        ("underflows%", "nvfp4:e2m1", "activation", 7, False),
        ("underflows%", "nvfp4:e2m1", "activation", 35, False),  # gelu(a) * b, both normal
        ("underflows%", "nvfp4:e2m1", "weight", 35, True),
        ("underflows%", "nvfp4:e2m1", "activation", 60, True),
        ("underflows%", "mxfp8:e4m3", "activation", 7, True),
        ("underflows%", "mxfp8:e4m3", "gradient", 7, True),
        ("underflows%", "mxfp8:e2m1", "activation", 10, False),
        ("underflows%", "fp8_current_scaling:e5m2", "gradient", 7, False),
        ("underflows%", "fp8_current_scaling:e5m2", "gradient", 40, True),
        ("underflows%", "MyScheme", "weight", 20, False),
        ("nvfp4_underflows%", "fp8_current_scaling:e4m3", "activation", 7, False),
        ("mxfp8_underflows%_columnwise", "", "activation", 7, True),
        ("my_underflows%", "mxfp8:e4m3", "activation", 90, False),
        ("overflows%", "nvfp4:e2m1", "activation", 3, False),
        ("overflows%", "fp8_delayed_scaling:e4m3", "activation", 3, True),
        ("overflows%", "fp16:fp16", "activation", 0.01, True),
        ("sqnr_db", "nvfp4:e2m1", "activation", 17, False),
        ("sqnr_db", "mxfp8:e4m3", "activation", 17, True),
    ],
)
def test_limits_know_the_format(stat, recipe, tensor, share, is_found):
    assert bool(findings(course(stat, [share] * 4, recipe=recipe, tensor=tensor))) == is_found


@pytest.mark.parametrize(
    ("stat", "values", "size"),
    [
        ("underflows%", [0, 30, 40, 35], 40),
        ("overflows%", [0, 50, 60, 55], 60),
        ("sqnr_db", [31, 9, 7, 8], 7),
        ("cur_amax", [1, 1, 1, 1, 500, 900, 900, 900], 900),
        ("cur_amax", [1, 1, 0, 0, 0], None),
        ("cur_amax", [1, math.nan], None),
    ],
)
def test_each_place_has_the_worst_value_of_its_statistic(stat, values, size):
    [found] = findings(course(stat, values), course(stat, values, layer="fc2"))
    [other] = found.others
    assert (found.stat, found.size) == (other.stat, other.size) == (stat, size)
    assert (other.step, other.limit) == (found.step, found.limit)


def test_a_what_if_is_marked_and_follows_what_really_happens():
    imagined = course("underflows%", [90] * 3, layer="a", quantized=False)
    real = course("underflows%", [9] * 3, {"nvfp4_underflows%": 99}, layer="b")
    found = findings(imagined, real)
    assert [(f.layer, f.is_what_if) for f in found] == [("b", False), ("a", True)]
    assert "are rounded" in found[0].detail and "would be rounded" in found[1].detail


def test_a_recipe_seen_to_lose_less_is_told_and_not_advised():
    also = {"mxfp8_underflows%": 0.25, "harm": 2}
    where = {"layer": "a.b[0]", "recipe": "fp8_current_scaling:e4m3"}
    [found] = findings(course("underflows%", [0, 30, 40], also, **where))
    assert "Up to 40%" in found.detail and "ever since step 1" in found.detail
    assert "ranks 1 of 1" in found.detail and "loses 0.25%" in found.detail
    assert "fd.Quantize" not in found.remedy and "fd.sensitivity" in found.remedy


def test_a_blip_and_a_delayed_scales_first_step_are_notes():
    found = findings(
        course("underflows%", [99, 0, 0, 0], **STALE),
        course("underflows%", [0, 4, 0, 0], layer="b"),
    )
    assert not found
    assert "scale starts at 1" in found.notes[-2] and "step 1 in b activation" in found.notes[-1]
    assert summary(findings(course("underflows%", [99] * 4, **STALE)))[0][-1] == 0


def test_an_early_blip_does_not_date_a_later_fault():
    assert findings(course("underflows%", [0, 4, 0, 0, 4, 9, 9]))[0].step == 4


def test_an_outlier_is_told_from_its_source_and_not_from_an_echo():
    def layer(name, gains):
        stats = [{"cur_amax": gain, "top_channel_ratio": 2 * gain} for gain in gains]
        return [stated(step, each, name) for step, each in enumerate(stats)]

    [found] = findings(
        layer("mild", [1, 1, 3, 4, 5, 6, 6, 6]),
        layer("source", [1, 1, 1, 1, 5, 50, 500, 500]),
        layer("echo", [1, 1, 1, 3, 9, 90, 900, 900]),
    )
    assert [found.layer, *(place.layer for place in found.others)] == ["source", "echo", "mild"]


@pytest.mark.parametrize(("clipped", "first"), [(2, "outlier"), (30, "stale_scale")])
def test_a_little_clipping_yields_to_the_outlier_that_explains_it(clipped, first):
    gains = [1, 1, 1, 3, 9, 27, 81, 81]
    rising = [stated(i, {"cur_amax": x, "top_channel_ratio": x}) for i, x in enumerate(gains)]
    clipping = course("overflows%", [0, 0] + [clipped] * 6, layer="b", **STALE)
    assert findings(rising, clipping)[0].kind == first


def test_a_scale_that_remembers_a_spike_is_stale():
    spike = [(1, 0), (1, 0), (1e6, 0), (1, 80), (1, 80)]
    records = [
        stated(i, {"cur_amax": a, "underflows%": u}, **STALE) for i, (a, u) in enumerate(spike)
    ]
    [found] = findings(records)
    assert (found.kind, found.step) == ("stale_scale", 3)
    assert "1,000,000 of step 2" in found.detail and "fp8_current_scaling" in found.remedy


def test_an_outlier_channel_is_named_even_if_it_grows_from_the_start():
    gains = [1 + 5 * step for step in range(40)]
    records = [
        stated(i, {"cur_amax": 3 * gain, "top_channel_ratio": gain, "top_channel": 17})
        for i, gain in enumerate(gains)
    ]
    [found] = findings(records)
    assert found.kind == "outlier" and "Channel 17" in found.detail


def test_growth_is_neither_a_spike_nor_a_start_from_zero():
    assert not findings(course("cur_amax", [1, 1, 1, 1, 1e4, 1, 1, 1]))
    assert not findings(course("cur_amax", [1e-3 * step for step in range(400)]))
    assert summary(findings(course("cur_amax", [1, 1, 1, 5, 50, 500, 900, 2000]))) == [
        ("growth", "fc1", "activation", 3)
    ]


@pytest.mark.parametrize("tensor", ["activation", "gradient"])
def test_a_tensor_that_becomes_zero(tensor):
    [found] = findings(course("cur_amax", [1e-5, 1e-7, 0, 0, 0], tensor=tensor))
    assert (found.kind, found.step) == ("vanished", 2)
    assert not findings(course("cur_amax", [0, 0, 0, 1, 0, 0, 0], tensor=tensor))


@pytest.mark.parametrize(("tensor", "first"), [("activation", "down@0"), ("gradient", "up@1")])
def test_a_nan_is_traced_along_the_pass_that_carries_it(tensor, first):
    context = {"sites": [{"layers": ["up@0", "up@1"]}, {"layers": ["down@0", "down@1"]}]}
    amaxes = {"up@1": math.nan, "down@1": 1, "up@0": 1, "down@0": math.nan}
    [found] = findings(
        *(
            course("cur_amax", [1, x, 1], layer=name, tensor=tensor, context=context)
            for name, x in amaxes.items()
        )
    )
    assert (found.title, found.layer, found.step, len(found.others)) == ("NaN appears", first, 1, 1)
    assert "finite again from step 2" in found.detail


def test_records_without_a_step_are_told_by_call():
    [found] = findings([stated(None, {"inf_count": n}) for n in (0, 0, 3)])
    assert (found.title, found.step, found.since) == ("Inf appears", None, "call 2")


@pytest.mark.parametrize(
    ("amaxes", "step"),
    [
        ([1] * 19 + [1e6], 19),
        ([1] * 18 + [50, 1e3], 18),
        ([1] * 10 + [1e4] * 90, 10),
        ([1] + [1e4] * 99, 1),
        ([min(2.0**step, 1e4) for step in range(100)], 2),
        ([1e-6] * 10 + [1e-3] * 90, 10),  # Small as it is, no warm-up jumps like this.
    ],
)
def test_a_blow_up_is_found_however_early_or_late(amaxes, step):
    assert summary(findings(course("cur_amax", amaxes))) == [("growth", "fc1", "activation", step)]


def test_growth_is_measured_across_a_change_of_recipe():
    records = [
        stated(i, {"cur_amax": 1 if i < 8 else 1e3}, recipe="mxfp8:e4m3" if i < 8 else "nvfp4:e2m1")
        for i in range(16)
    ]
    assert summary(findings(records)) == [("growth", "fc1", "activation", 8)]


@pytest.mark.parametrize("start", [0, 1e-9])
@pytest.mark.parametrize(("end", "kinds"), [(0.01, []), (10, ["growth"])])
def test_a_warm_up_may_reach_its_peers_but_not_pass_them_far(start, end, kinds):
    warming = [start + end * (step / 99) ** 4 for step in range(100)]
    found = findings(
        course("cur_amax", warming, tensor="gradient"),
        course("cur_amax", [0.02] * 100, layer="head", tensor="gradient"),
    )
    assert [f.kind for f in found] == kinds
    assert ("as in a warm-up" in found.notes[-1]) == (not kinds)


@pytest.mark.parametrize(
    ("layer", "first", "last", "is_found"),
    [
        ("attn/bmm0@3", 4.25, 153, True),
        ("bmm2#1", 4.25, 153, True),
        ("attn/bmm0", 0.1, 30, False),  # Attention has become sharp, as it should.
        ("attn/bmm0", 120, 153, False),
        ("attn/bmm1", 4.25, 153, False),
        ("my_bmm0", 4.25, 153, False),
    ],
)
def test_attention_scores_that_grow(layer, first, last, is_found):
    scores = np.linspace(first**0.5, last**0.5, 40) ** 2
    found = findings(course("cur_amax", scores, layer=layer, tensor="output", recipe=""))
    assert [f.kind for f in found] == ["attention"] * is_found


def test_a_gated_mlp_that_starts_at_zero_is_dead():
    def loss(p, x):
        return ((x + (jax.nn.silu(x @ p["gate"]) * (x @ p["up"])) @ p["down"]) ** 2).mean()

    params, x = dict.fromkeys(["gate", "up", "down"], jnp.zeros((8, 8))), jnp.ones((2, 8))
    step = jax.jit(fd.value_and_grad(loss, fd.Watch(["cur_amax"])))
    steps = [step(params, x, step=n)[1].records() for n in range(12)]
    [found] = findings(*steps)
    assert summary([found]) == [("dead", "down", "activation", 0)]
    assert [(place.layer, place.tensor) for place in found.others] == [
        ("up", "gradient"),
        ("gate", "gradient"),
    ]
    assert not (early := findings(*steps[:4])) and "too short to tell" in early.notes[-1]


def settling(depth, steps, fits=True):
    """Each layer's gradient is zero until the one after it fits, and is then lost for one step."""
    context = {"sites": [{"name": f"fc{i}"} for i in range(depth)]}
    for step in range(steps):
        for i in range(depth):
            age = step - (depth - 1 - i) if fits else min(i + 1 - depth, 0)
            stats = {"cur_amax": 1e-6 * (age >= 0), "underflows%": 100 * (age == 0)}
            stats["sqnr_db"] = math.inf if age < 0 else 25 * (age > 0)
            yield stated(step, stats, f"fc{i}", "gradient", "program:e5m2", context=context)


@pytest.mark.parametrize("steps", [20, 100])
def test_delayed_scales_settle_one_layer_a_step(steps):
    assert not findings(settling(70, steps))
    assert summary(findings(settling(70, steps, fits=False)))[0] == (
        *("stale_scale", "fc69", "gradient", 0),
    )


@pytest.mark.parametrize(
    ("amaxes", "clipped", "is_found"),
    [
        ([1, 1, 1, 1.4, 2.5, 4, 6, 8, 9, 10], [0, 0, 0, 0, 40, 30, 20, 0, 0, 0], False),
        ([1, 1, 1, 1, 30, 30, 30, 30, 30, 30], [0, 0, 0, 0, 40, 0, 0, 0, 0, 0], True),
    ],
)
def test_a_scale_may_trail_a_warm_up_but_not_a_jump(amaxes, clipped, is_found):
    pairs = enumerate(zip(amaxes, clipped, strict=True))
    records = [stated(i, {"cur_amax": a, "overflows%": c}, **STALE) for i, (a, c) in pairs]
    assert [f.kind for f in findings(records)] == ["stale_scale"] * is_found


@pytest.mark.parametrize(
    ("layer", "tensor", "shares", "sqnr", "is_found"),
    [
        ("head", "gradient", [0, 15, 40, 60], 31, False),
        ("head", "gradient", [0, 40, 70, 95, 97, 98], 31, False),  # It has become sure.
        ("head", "gradient", [0, 0, 0, 98, 98, 98], 31, True),
        ("head", "gradient", [0, 15, 40, 60], 5, True),  # The large values are lost too.
        ("fc", "gradient", [0, 15, 40, 60], 31, True),  # The last that is watched is not the last.
        ("bmm1", "activation", [0, 15, 40, 60], 31, False),
        ("bmm1", "weight", [0, 15, 40, 60], 31, False),
        ("bmm0", "activation", [0, 15, 40, 60], 31, True),
    ],
)
def test_a_softmax_makes_tiny_values(layer, tensor, shares, sqnr, is_found):
    context = {"sites": [{"name": name} for name in ("bmm0", "bmm1", "fc", "head")]}
    where = {"layer": layer, "tensor": tensor, "context": context}
    found = findings(course("underflows%", shares, {"sqnr_db": sqnr}, **where))
    assert [f.kind for f in found] == ["underflow"] * is_found
    assert ("beside a softmax" in found.notes[-1]) == (not is_found)


@pytest.mark.parametrize(
    ("share", "sqnr", "is_found"), [(30, 25, False), (30, 5, True), (80, 25, True)]
)
def test_the_keys_and_values_that_nothing_attends_to_get_tiny_gradients(share, sqnr, is_found):
    where = {"tensor": "gradient", "recipe": "fp8_current_scaling:e5m2"}
    assert len(findings(course("underflows%", [share] * 4, {"sqnr_db": sqnr}, **where))) == is_found


def test_attentions_values_are_not_taken_for_its_probabilities():
    assert findings(course("underflows%", [40] * 4, {"cur_amax": 50}, layer="bmm1"))


def test_outputs_may_grow_to_the_size_of_the_activations():
    outputs = course("cur_amax", np.geomspace(0.02, 9, 40), tensor="output")
    assert not findings(outputs, course("cur_amax", [4] * 40))


def loss_scaled(overflows, *, dtype="float16", amax=2e4, spreads=False):
    context = {"sites": [{"name": "fc1", "activation_dtype": dtype}]}
    gradients = [math.inf if step in overflows else amax for step in range(40)]
    weights = [math.nan if spreads and step in overflows else 1 for step in range(40)]
    return findings(
        course("cur_amax", gradients, tensor="gradient", context=context),
        course("cur_amax", weights, tensor="weight", context=context),
    )


@pytest.mark.parametrize(
    ("overflows", "options", "step"),
    [
        ([*range(9), 20, 21, 39], {}, None),
        ([20], {"dtype": "bfloat16"}, 20),
        ([20], {"amax": 0.01}, 20),  # Nothing near float16's limit: this is no loss scale.
        ([20], {"spreads": True}, 20),
        ([5, *range(20, 40)], {}, 20),
        ([5, *range(20, 28)], {}, 20),
        (range(4, 40, 2), {}, 4),
        ([39], {}, 39),
    ],
)
def test_dynamic_loss_scaling_may_overflow_now_and_then(overflows, options, step):
    found = loss_scaled(overflows, **options)
    assert [(f.kind, f.step) for f in found] == [("nonfinite", step)] * (step is not None)
    assert found or "dynamic loss scaling" in found.notes[-1]


def test_a_float16_model_is_known_by_its_sites():
    loss = lambda w, scale: scale * (jnp.ones((2, 4), "f2") @ w.astype("f2")).astype("f4").sum()
    step = jax.jit(fd.value_and_grad(loss, fd.Watch(["cur_amax"])))
    scales = [2.0**17, 2.0**16, 2.0**15, 2.0**15, 2.0**16, 2.0**15]
    found = findings(
        *(step(jnp.ones((4, 4)), x, step=n)[1].records() for n, x in enumerate(scales))
    )
    assert not found and "dynamic loss scaling" in found.notes[-1]


def test_a_channel_is_named_when_it_is_logged_less_often():
    def stats(step):
        gain = 1.2 ** max(step - 20, 0)
        channels = {"top_channel_ratio": 2 * gain, "top_channel": 17} if step % 10 == 0 else {}
        return {"cur_amax": gain, **channels}

    [found] = findings([stated(step, stats(step)) for step in range(45)])
    assert found.kind == "outlier" and "Channel 17 is 76.7 times" in found.detail
