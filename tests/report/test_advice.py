"""A finding's remedy fits the rules that are in force."""

import pytest
from runs.made import course, findings, stated

import fp8debug as fd

RECIPES = ["mxfp8:e4m3", "nvfp4:e2m1", "fp8_current_scaling:e4m3", "fp8_delayed_scaling:e4m3"]
FAULTS = {
    "underflow": [{"underflows%": 95}] * 4,
    "imagined": [{"nvfp4_underflows%": 95}] * 4,
    "clipping": [{"overflows%": 50}] * 4,
    "noise": [{"sqnr_db": 1, "underflows%": 0, "overflows%": 0}] * 4,
    "outlier": [{"cur_amax": x, "top_channel_ratio": x, "top_channel": 3} for x in (1, 9, 90, 90)],
    "growth": [{"cur_amax": x} for x in (1, 1, 1e3, 1e3)],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_no_remedy_is_in_force_already(fault):
    for recipe in [*RECIPES, "bf16:bf16", "program:e4m3"]:
        for quantized in (True, False)[: 1 + (recipe in RECIPES)]:
            where = {"recipe": recipe, "quantized": quantized}
            [found] = findings([stated(i, each, **where) for i, each in enumerate(FAULTS[fault])])
            name = recipe.split(":")[0]
            in_force = [f"Quantize({name!r}" if quantized else "Quantize(None", "margin="]
            in_force += [f"atch `{stat}`" for stat in FAULTS[fault][0]]
            in_force += {"bf16": ["bfloat16"], "program": ["fd.Quantize"]}.get(name, [])
            in_force += [] if quantized else ["high precision"]
            assert [words for words in in_force if words in found.remedy] == [], where


def test_a_fault_under_an_earlier_recipe_is_told_as_past():
    where = lambda step: {"recipe": "fp8_current_scaling:e4m3" if step < 5 else "mxfp8:e4m3"}
    [found] = findings([stated(i, {"underflows%": 50 * (i < 5)}, **where(i)) for i in range(9)])
    assert "from step 5, the tensor uses mxfp8" in found.remedy and "Quantize" not in found.remedy


def errors(sizes, prefix="", recipe="mxfp4:e2m1", also=None):
    """A run in which each layer adds these errors to the gradient, step by step."""
    records = []
    for step, row in enumerate(zip(*sizes.values(), strict=True)):
        for layer, size in zip(sizes, row, strict=True):
            share = 100 * size**2 / (sum(x**2 for x in row) or 1)
            stats = {f"{prefix}gradient_error": size, f"{prefix}gradient_error%": share}
            stats |= (also or {}).get(layer, {})
            records.append(stated(step, stats, layer, "gradient", recipe, quantized=not prefix))
    return records


def rule_of(finding):
    return eval(finding.remedy.split("`")[1], {"fd": fd})


@pytest.mark.parametrize(
    ("prefix", "recipe", "wider"),
    [
        ("", "mxfp4:e2m1", fd.recipe("mxfp8")),
        ("", "mxfp8:e4m3", None),
        ("nvfp4_", "", fd.recipe("mxfp8")),
    ],
)
def test_the_layers_with_half_of_the_error_are_advised_and_no_other(prefix, recipe, wider):
    sizes = {"a": [0.2] * 4, "a.b[0]": [0.3] * 4, "c": [0.25] * 4, "d": [0.1] * 4}
    [found] = findings(errors(sizes, prefix, recipe))
    assert (found.kind, found.layer, found.is_what_if) == ("gradient_error", "a.b[0]", bool(prefix))
    assert "by 45% of its norm" in found.detail and found.size == pytest.approx(100 * 9 / 20.25)
    rule, names = rule_of(found), [*sizes, "axb0", "c/d"]
    assert [name for name in names if rule.selects([name])] == ["a.b[0]", "c"]
    assert rule.recipe == wider and "75%" in found.remedy and "training=True" in found.remedy


def test_underflow_is_ranked_and_advised_by_the_share():
    lost = {"a": {"underflows%": 99}, "b": {"underflows%": 90}}
    [found] = findings(errors({"a": [0.01] * 4, "b": [0.02] * 4, "c": [0.1] * 4}, also=lost))
    assert (found.kind, found.layer) == ("underflow", "b") and "holds 3.8%" in found.detail
    assert rule_of(found).layers == "^c$"


def test_an_error_that_grows_is_told_from_the_layer_that_adds_most():
    [found] = findings(errors({"a": [0.05] * 8, "b": [0.01] * 5 + [0.15] * 3}))
    assert (found.kind, found.layer, found.step) == ("error_growth", "b", 5)
    assert "from 5.1% of its norm to 16%" in found.detail


def test_an_error_that_is_small_or_was_raised_on_purpose_is_no_finding():
    assert not findings(errors({"a": [0.01] * 5 + [0.08] * 3}))
    narrowed = errors({"a": [0.15] * 8})[4:]
    assert not findings(errors({"a": [0.03] * 4}, recipe="mxfp8:e4m3"), narrowed)


def test_an_error_is_judged_while_a_schedule_has_it():
    assert not findings(errors({"a": [0.5] * 5 + [0] * 7}))
    [found] = findings(errors({"a": [0] * 7 + [0.5] * 5}))
    assert (found.kind, found.step) == ("gradient_error", 7)
    [found] = findings(errors({"a": [0.5] * 4 + [0] * 4}, also={"a": {"underflows%": 99}}))
    assert found.kind == "underflow" and "Quantize" not in found.remedy


@pytest.mark.parametrize("prefix", ["", "fp16_"])
def test_an_error_that_is_no_number_is_no_all_clear(prefix, tmp_path):
    [found] = findings(errors({"a": [0.01] * 4 + [float("nan")] * 4}, prefix))
    assert (found.kind, found.step, found.is_what_if) == ("gradient_error", 4, bool(prefix))
    healthy = fd.write_report(
        errors({"a": [float("nan")] + [0.01] * 7}, prefix), tmp_path / "r.html"
    )
    assert not healthy and "Nothing could be checked" not in str(healthy)


def test_updates_that_are_lost_only_as_the_rate_ends_are_no_finding():
    lost = lambda values: findings(course("lost_update%", values, tensor="weight"))
    assert not lost([1] * 13 + [90] * 3)
    assert [(f.kind, f.step, f.size) for f in lost([1] * 4 + [60] * 4)] == [("lost_update", 4, 60)]


def test_fallbacks_get_one_note():
    fell = [stated(step, {"fallbacks": 1}, "up", "output", "") for step in (2, 5)]
    notes = findings(course("cur_amax", [1] * 6, layer="up"), fell).notes
    assert "from step 2 on" in notes[0] and notes[0].endswith("up fprop (2).")
    assert not any("output" in note for note in notes)


def test_a_fault_that_a_fallback_met_says_so():
    fell = [("up", "output", (0, 2, 3)), ("up", "dgrad", (2,)), ("down", "wgrad", (2,))]
    fell = [stated(i, {"fallbacks": 1}, *where, "") for *where, steps in fell for i in steps]
    [found] = findings(course("underflows%", [0, 0, 50, 50, 50], layer="up"), fell)
    assert found.detail.endswith("Of those 3 logged steps, a fallback spared its fprop at 2.")
