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


def test_a_better_recipe_is_advised_in_the_format_in_which_it_was_measured():
    where = {"tensor": "gradient", "recipe": "fp8_current_scaling:e5m2"}
    [found] = findings(course("underflows%", [50] * 3, {"mxfp8_underflows%": 1}, **where))
    assert eval(found.remedy.split("`")[1], {"fd": fd}).recipe.formats == ("e4m3", "e4m3", "e5m2")


def test_the_rule_for_one_expert_selects_its_site():
    context = {"sites": [{"layers": ["up@0"]}, {"name": "head"}]}
    found = findings(course("underflows%", [50] * 3, layer="up@0[expert 2]", context=context))
    assert "layers='^up@0$'" in found[0].remedy
    assert found.notes[0].startswith("Layers not checked at all: head.")
