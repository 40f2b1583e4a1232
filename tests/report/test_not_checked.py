"""An all-clear says what it did not check."""

import jax
import jax.numpy as jnp
import pytest
from runs.made import course, findings, stated

import fp8debug as fd

FINE = {"cur_amax": 1, "underflows%": 0, "overflows%": 0, "sqnr_db": 31}


def layer(name, steps=range(10), stats=FINE, **facts):
    tensors = ("activation", "weight", "gradient")
    return [stated(step, stats, name, tensor, **facts) for step in steps for tensor in tensors]


def test_a_run_that_was_checked_whole_has_no_notes():
    context = {"sites": [{"name": "a"}, {"name": "b"}], "coverage": 1.0, "skipped": []}
    assert findings(layer("a", context=context), layer("b", range(0, 10, 4))).notes == ()


def test_a_run_that_no_check_can_read_is_no_all_clear(tmp_path):
    with pytest.raises(ValueError, match="Nothing could be checked, since no check reads std"):
        fd.write_report(course("std", [1, 2]), tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "Nothing could be checked" in page and "No findings" not in page
    assert not fd.write_report(course("nan_count", [0, 0]), tmp_path / "r.html")


def test_statistics_and_layers_that_no_rule_selects():
    params = {name: jnp.eye(8) for name in ("a", "b", "c")}
    config = fd.Config(fd.Watch(["cur_amax"], layers="a|b"), fd.Watch(tensors="weight", layers="a"))
    step = jax.jit(fd.collect(lambda p, x: x @ p["a"] @ p["b"] @ p["c"], config))
    found = findings(*(step(params, jnp.ones((2, 8)), step=n)[1].records() for n in range(2)))
    assert found.notes == (
        "Layers not checked at all: c. No rule selects them, or they never ran.",
        "The gradient was not logged, so not checked: a, b.",
        "Not checked for underflow, clipping, noise: a activation, b activation, b weight. "
        "To check, also watch underflows%, overflows%, sqnr_db.",
    )


def test_a_whole_kind_of_tensor_is_named_as_one():
    records = [record for i in range(9) for record in layer(f"fc{i}")]
    thinned = [
        stated(r.step, {"std": 1}, r.layer, r.tensor) if r.tensor == "activation" else r
        for r in records
    ]
    [note] = findings(thinned).notes
    assert note.startswith("Not checked for NaN and Inf, growth, dead layers, underflow, clipping")
    assert ": every logged activation. To check" in note


@pytest.mark.parametrize(
    ("steps", "when"),
    [
        (range(4), "after step 3"),
        (range(0, 7, 2), "after step 6"),
        (range(6, 10), "before step 6"),
        ([0, 1, 2, 8, 9], "between step 2 and step 8"),
    ],
)
def test_a_layer_that_logged_for_part_of_the_run(steps, when):
    notes = findings(layer("a"), layer("b", steps)).notes
    assert f"in part of the run: b activation {when}, b gradient {when}." in notes[0]
    assert f"b weight {when}" in notes[1]


def test_steps_that_the_run_went_back_from_leave_no_gap_on_the_page(tmp_path):
    with fd.RunWriter(tmp_path) as writer:
        writer([*layer("a", range(5)), *layer("a", range(5, 10), {"cur_amax": 1})])
        writer(layer("a", [3, 4], rollbacks=1))
    fd.write_report(fd.load_run(tmp_path), tmp_path / "r.html")
    assert "not everything was checked" not in (tmp_path / "r.html").read_text()


def test_a_statistic_that_stopped():
    [note] = findings(layer("a", range(5)), layer("a", range(5, 10), {"cur_amax": 1})).notes
    assert note.startswith("Not checked for underflow, clipping, noise in part of the run")
    assert "a activation after step 4" in note


def test_a_what_if_does_not_check_the_recipe_in_use():
    stats = {"cur_amax": 1, "mxfp8_underflows%": 0, "overflows%": 0, "sqnr_db": 20}
    [note] = findings(layer("a", stats=stats, recipe="nvfp4:e2m1")).notes
    assert note.startswith("Not checked for underflow: a activation")
    assert findings(layer("a", stats=stats, recipe="nvfp4:e2m1", quantized=False)).notes == ()


def test_what_is_unavailable_is_not_asked_for_again():
    stats = {name: value for name, value in FINE.items() if name != "sqnr_db"}
    notes = findings(layer("a", stats=stats, unavailable=("sqnr_db",))).notes
    assert "not available (sqnr_db): a activation" in notes[0]
    assert notes[1] == "Not checked for noise: a activation, a weight, a gradient."


def test_one_step_shows_no_growth_and_attention_needs_its_output():
    notes = findings(layer("bmm0", [0])).notes
    assert "Attention scores were not checked: bmm0" in notes[0] and "Logged once" in notes[1]
    assert "Attention" not in str(findings(course("max", [1], layer="bmm0", tensor="output")))


def test_skipped_matmuls_and_coverage(tmp_path):
    skipped = [
        {"name": "moe", "primitive": "ragged_dot", "reason": "in a kernel", "source": "m.py:7"},
        {"name": "", "primitive": "dot_general", "reason": "in a kernel", "source": ""},
        {"name": "bmm0", "reason": "in a kernel", "source": "/env/site-packages/flax/a.py:9"},
    ]
    records = layer("a", context={"coverage": 0.99996, "skipped": skipped})
    assert fd.write_report(records, tmp_path / "r.html").notes == (
        "Only 99.9% of the weight FLOPs can be watched.",
        "Skipped, so not checked (in a kernel): moe at m.py:7, dot_general, bmm0 at flax/a.py:9.",
    )
    page = (tmp_path / "r.html").read_text()
    assert "99.9% of weight FLOPs" in page and "not everything was checked" in page
