import math

import pytest
from runs.made import course, stated
from runs.training import train

import fp8debug as fd
from fp8debug.report.findings import find
from fp8debug.report.timeline import Timeline
from fp8debug.runs.run import as_run

DELAYED = fd.Config(fd.Quantize("fp8_delayed_scaling"), fd.Watch())
STALE = {"recipe": "fp8_delayed_scaling:e4m3"}


def findings(*courses):
    return find(Timeline(as_run(record for records in courses for record in records)))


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


def test_a_what_if_is_marked_and_follows_what_really_happens():
    imagined = course("underflows%", [90] * 3, layer="a", quantized=False)
    real = course("underflows%", [9] * 3, {"nvfp4_underflows%": 99}, layer="b")
    found = findings(imagined, real)
    assert [(f.layer, f.is_what_if) for f in found] == [("b", False), ("a", True)]
    assert "are rounded" in found[0].detail and "would be rounded" in found[1].detail


def test_the_remedy_is_a_recipe_seen_to_do_better_and_selects_that_layer_alone():
    also = {"mxfp8_underflows%": 0.25, "harm": 2}
    where = {"layer": "a.b[0]", "recipe": "fp8_current_scaling:e4m3"}
    [found] = findings(course("underflows%", [0, 30, 40], also, **where))
    assert "Up to 40%" in found.detail and "ever since step 1" in found.detail
    assert "ranks 1 of 1" in found.detail and "loses 0.25%" in found.remedy
    rule = eval(found.remedy.split("`")[1])
    assert rule.recipe.name == "mxfp8"
    assert [rule.selects([name]) for name in ("a.b[0]", "axb0", "a.b[0]/c")] == [True, False, False]


def test_a_blip_and_a_delayed_scales_first_step_are_notes():
    found = findings(
        course("underflows%", [99, 0, 0, 0], **STALE),
        course("underflows%", [0, 4, 0, 0], layer="b"),
    )
    assert not found
    assert "delayed scale is still 1" in str(found) and "b activation at step 1" in found.notes[-1]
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
    assert "1e+06 of step 2" in found.detail and "amax_history_len" in found.remedy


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


def test_a_gradient_that_becomes_zero():
    [found] = findings(course("cur_amax", [1e-5, 1e-7, 0, 0, 0], tensor="gradient"))
    assert (found.kind, found.step) == ("vanished", 2)
    assert not findings(course("cur_amax", [0, 0, 0, 1, 0, 0, 0], tensor="gradient"))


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


def test_what_could_not_be_checked_is_said():
    found = findings(course("std", [1, 1], unavailable=("mse",)))
    assert "Not checked: NaN and Inf, growing outliers, underflow, clipping" in found.notes[0]
    assert "not available for some tensors: mse" in found.notes[1]
