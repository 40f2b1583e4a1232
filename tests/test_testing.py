import dataclasses
import json
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fp8debug as fd
from fp8debug import testing
from fp8debug.numerics.partials import Partial

PARAMS, X = {"up": np.full((2, 2), 100, np.float32)}, np.ones((1, 2), np.float32)


def record(value, layer="up", tensor="weight", step=3, name="cur_amax"):
    kind = "histogram" if np.ndim(value) else "max"
    return fd.Record(step, layer, tensor, {name: Partial(kind, (value,))}, count=1)


def fails(message):
    return pytest.raises(AssertionError, match=message)


def test_finite():
    fn = lambda p, x: jnp.sqrt(x @ p["up"])
    testing.assert_finite(fn, PARAMS, X)
    with fails(r"NaN made by .*sqrt.*up"):
        testing.assert_finite(fn, PARAMS, -X)


def test_fits():
    fn = lambda p, x: x @ p["up"]
    testing.assert_fits(fn, PARAMS, X, headroom=300)
    with fails(r"200 at .*up.* is above 163.76, the bound for float16"):
        testing.assert_fits(fn, PARAMS, X, headroom=400)
    with fails(r"float16 overflows, .*up.* beyond 65504, up to 80000"):
        testing.assert_fits(fn, PARAMS, 400 * X)
    with fails("not finite"):
        testing.assert_fits(fn, PARAMS, np.nan * X)


def test_jit_agrees():
    fn = lambda x: x * x - (1 + 2**-11)  # compiled, this is one fused multiply-add
    testing.assert_jit_agrees(fn, X)
    with fails("1 of 1 outputs differ"):
        testing.assert_jit_agrees(fn, (1 + 2**-12) * X)


def test_a_bound_names_layer_tensor_step_value_and_bound_worst_first():
    records = [record(11), record(10, step=4), record(50, "down", "gradient", 7)]
    with pytest.raises(AssertionError) as caught:
        testing.assert_within(records, at_most={"cur_amax": 10})
    assert str(caught.value).splitlines()[1:] == [
        "  layer 'down', gradient, step 7: cur_amax is 50, but must be at most 10",
        "  layer 'up', weight, step 3: cur_amax is 11, but must be at most 10",
    ]
    testing.assert_within(records, at_most={"cur_amax": 11}, layers="^up$")
    testing.assert_within(records, at_least={"cur_amax": 50}, tensors="gradient")
    with fails("is 10, but must be at least 11"):
        testing.assert_within(records, at_least={"cur_amax": 11})


@pytest.mark.parametrize("side", ["at_most", "at_least"])
def test_nan_and_unavailable_are_within_no_bound(side):
    with fails("cur_amax is nan"):
        testing.assert_within([record(math.nan)], **{side: {"cur_amax": 0}})
    with fails("mse is unavailable"):
        stored = dataclasses.replace(record(1), unavailable=("mse",))
        testing.assert_within([stored], **{side: {"mse": 0}})


@pytest.mark.parametrize("update", [False, True])
def test_drift_cannot_be_checked_where_every_statistic_is_unavailable(tmp_path, update):
    blank = dataclasses.replace(record(1), partials={}, unavailable=("mse",))
    with pytest.raises(ValueError, match="Every statistic is unavailable"):
        testing.assert_no_drift([blank], tmp_path / "baseline.json", update=update)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at_most": {}}, "Give a bound"),
        ({"at_most": {"amax": 1}}, "Did you mean 'cur_amax'"),
        ({"at_most": {"cur_amax": (0, 1)}}, "one number"),
        ({"layers": "upp"}, "matches no record. Did you mean 'up'"),
        ({"tensors": ["weight", "gradient"]}, "Unknown recorded tensor 'gradient'"),
    ],
)
def test_a_check_of_nothing_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        testing.assert_within([record(1)], **{"at_most": {"cur_amax": 9}, **options})


def test_no_records_are_refused(tmp_path):
    with pytest.raises(ValueError, match="no records"):
        testing.assert_no_drift([], tmp_path / "b.json", update=True)


def test_drift(tmp_path):
    path = tmp_path / "new" / "b.json"
    with fails("no baseline at .*--fp8debug-update"):
        testing.assert_no_drift([record(100)], path)
    testing.assert_no_drift([record(100)], path, update=True)
    testing.assert_no_drift([record(100.9)], path)
    for options in {"rtol": 0.03}, {"atol": {"cur_amax": 1.5}}:
        testing.assert_no_drift([record(102)], path, **options)
    message = "layer 'up', weight, step 3: cur_amax is 102, but the baseline is 100 +- 1"
    with fails(re.escape(message)):
        testing.assert_no_drift([record(102)], path)
    with fails("(?s)step 3: this run lacks cur_amax.*step 4: the baseline lacks cur_amax"):
        testing.assert_no_drift([record(100, step=4)], path)


@pytest.mark.parametrize(
    ("stored", "other"),
    [(math.nan, 1), (1, math.nan), (math.inf, -math.inf), (np.array([1.0, 2]), np.array([1.0, 3]))],
)
def test_nonfinite_values_arrays_and_calls_without_a_step_are_compared(tmp_path, stored, other):
    calls = lambda value: [record(value, step=None), record(5, step=None)]
    testing.assert_no_drift(calls(stored), path := tmp_path / "b.json", update=True)
    json.loads(path.read_text(), parse_constant=pytest.fail)
    testing.assert_no_drift(calls(stored), path)
    with fails(r"\(1, worst first\)"):
        testing.assert_no_drift(calls(other), path)


def test_a_damaged_or_newer_baseline_is_an_error(tmp_path):
    testing.assert_no_drift([record(1)], path := tmp_path / "b.json", update=True)
    text = path.read_text()
    for message, changed in {
        "damaged": text[:50],
        "is no baseline": "[]",
        "format 2.*Upgrade": text.replace('"version": 1', '"version": 2'),
    }.items():
        path.write_text(changed)
        with pytest.raises(ValueError, match=message):
            testing.assert_no_drift([record(1)], path)


def test_a_baseline_holds_as_other_tools_save_it(tmp_path):
    testing.assert_no_drift([record(1)], path := tmp_path / "b.json", update=True)
    text = path.read_text().replace('"version": 1', '"version": 1.0').replace("\n", "\r\n")
    for encoding in "utf-8-sig", "utf-16":
        path.write_bytes(text.encode(encoding))
        testing.assert_no_drift([record(1)], path)


def test_a_recorder_merges_the_microbatches_of_a_step():
    recorder = testing.Recorder()
    watch = fd.Watch("l1_norm", tensors="output")
    fn = jax.jit(recorder.instrument(lambda p, x: x @ p["up"], watch))
    fn(PARAMS, X, step=2), fn(PARAMS, X, step=2)
    with fails("layer 'up', output, step 2: l1_norm is 800, but must be at most 500"):
        recorder.assert_within(at_most={"l1_norm": 500})
