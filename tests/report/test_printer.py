"""The default print, as a terminal shows it."""

import math
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from runs.made import HOSTILE, described, stated

import fp8debug as fd

FINE = {"cur_amax": 2, "nan_count": 0, "underflows%": 0.5, "overflows%": 0, "sqnr_db": 31}
LAYERS = [f"blocks/{i}/mlp" for i in range(25)]
TENSORS = ("activation", "weight", "gradient")


@pytest.fixture
def printed(capsys, monkeypatch):
    """Gives one printer some records, and returns the lines that it prints."""
    monkeypatch.setenv("COLUMNS", "80")
    printer = fd.Printer()
    return lambda records: printer(records) or capsys.readouterr().out.splitlines()


def step_of(step, odd=None, layers=LAYERS, tensors=TENSORS, **facts):
    """Healthy records, but for the `odd` statistics of the second layer's first tensor."""
    odd = {(layers[1], tensors[0]): odd or {}}
    return [
        stated(step, FINE | odd.get((layer, tensor), {}), layer, tensor, **facts)
        for layer in layers
        for tensor in tensors
    ]


def test_the_first_step_gives_a_verdict_the_worst_tensors_and_the_way_to_the_rest(printed):
    lines = printed(step_of(0, {"sqnr_db": 27}))
    assert lines[0].startswith("fp8debug, step 0: no findings. Saw 25 activations, 25 weights")
    assert lines[4].split() == ["blocks/1/mlp", "activation", "27", "2", "0.5"]
    assert {line.split()[1] for line in lines[4:7]} == set(TENSORS)
    assert "fp8debug report" in lines[-2] and "*" not in "".join(lines)


def test_a_healthy_step_takes_one_line_that_says_what_changed(printed):
    printed(step_of(0))
    assert printed(step_of(10)) == ["step 10: no findings; no cur_amax changed"]
    assert printed(step_of(20, {"cur_amax": 5})) == [
        "step 20: no findings; cur_amax 2 to 5 in blocks/1/mlp activation"
    ]


def test_a_finding_is_told_in_full_once_then_in_a_line_until_it_is_gone(printed):
    for step in range(3):
        printed(step_of(step))
    text = printed(step_of(3, {"underflows%": 40}))
    assert text[1] == "- New: Activations underflow: blocks/1/mlp activation, 40% underflow"
    assert text[2].startswith("Try first:") and any("Since step 2" in line for line in text)
    assert printed(step_of(4, {"underflows%": 30})) == [
        "step 4: 1 finding; Activations underflow: blocks/1/mlp activation, 30% underflow"
    ]
    [line] = printed(step_of(5))
    assert line.startswith("step 5: no findings; gone: Activations underflow")


def test_a_finding_is_not_gone_because_its_statistic_was_not_logged(printed):
    printed([stated(0, FINE | {"underflows%": 40})])
    assert printed([stated(1, {"cur_amax": 2})])[0].startswith("step 1: 1 finding; Activations")
    assert printed([stated(2, FINE, "other")])[0].startswith("step 2: 1 finding; Activations")
    assert "gone" in printed([stated(3, FINE)])[0]


def test_a_what_if_is_labelled_and_a_measured_figure_is_not(printed):
    stats = {"cur_amax": 2, "underflows%": 1, "nvfp4_underflows%": 7}
    lines = printed([stated(0, stats, "real"), stated(0, stats, "plain", quantized=False)])
    assert [line.split()[2:] for line in lines[-5:-3]] == [["1", "2", "7*"], ["1*", "2", "7*"]]
    assert lines[-3] == "* What-if, under a recipe that is not in use: mxfp8, nvfp4."
    lines = printed([stated(1, stats | {"underflows%": 90}, "plain", quantized=False)])
    assert "Activations underflow (what-if)" in lines[1]


def test_what_no_check_reads_is_shown_and_gets_no_all_clear(printed):
    lines = printed([stated(0, {"mine": 7})])
    assert "nothing checked" in lines[0] and ["fc1", "activation", "7"] in map(str.split, lines)
    assert printed([stated(1, {"mine": 9})]) == [
        "step 1: nothing checked; mine 7 to 9 in fc1 activation"
    ]


def test_slow_growth_is_found_long_after_its_first_steps_are_thinned_out(printed):
    amax = lambda step: 2 * 1.03**step
    texts = [printed([stated(step, {"cur_amax": amax(step)})]) for step in range(200)]
    [news] = [step for step, text in enumerate(texts) if step and len(text) > 1]
    assert "Values keep growing" in texts[news][1] and 100 < amax(news) / amax(0) < 150


def test_an_excuse_that_needs_earlier_steps_holds(printed):
    """One mild step is a blip in a run, though it would be a finding alone."""
    for step in range(5):
        printed(step_of(step))
    assert printed(step_of(5, {"underflows%": 4}))[0].startswith("step 5: no findings")


@pytest.mark.parametrize(
    ("recipe", "odd", "patience"),
    [
        ("fp8_delayed_scaling:e5m2", {"overflows%": 50}, 50),
        ("fp16:fp16", {"cur_amax": math.inf}, 24),
    ],
)
def test_a_scale_gets_time_to_adapt_and_no_all_clear(printed, recipe, odd, patience):
    record = lambda step: stated(step, {"cur_amax": 1} | odd, tensor="gradient", recipe=recipe)
    verdicts = [printed([record(step)])[0] for step in (0, 1, 2, patience - 1, patience)]
    assert all("too early to tell" in verdict for verdict in verdicts[:-1])
    assert verdicts[-1].startswith(f"fp8debug, step {patience}: 1 finding")


def test_microbatches_print_again_only_with_news(printed):
    printed(step_of(0))
    assert len(printed(step_of(1))) == 1 and printed(step_of(1)) == []
    assert "NaN appears" in printed(step_of(1, {"cur_amax": math.nan}))[1]


def test_a_step_that_is_run_again_is_judged_afresh(printed):
    printed(step_of(0))
    printed(step_of(1, {"cur_amax": math.nan}))
    assert printed(step_of(1, rollbacks=1))[0].startswith("step 1: no findings; gone: NaN")


@pytest.mark.parametrize("has_step", [True, False])
def test_both_passes_of_a_derivative_share_a_line(capsys, has_step):
    model = fd.instrument(lambda p, x: (x @ p["w"]).sum(), fd.Watch(["cur_amax"]))
    gradient = jax.jit(lambda x, step: jax.grad(model)({"w": jnp.eye(2)}, x, step=step))
    texts = []
    for step, value in enumerate([1, 3, np.nan]):
        gradient(np.full((2, 2), value, "f4"), step if has_step else None)
        jax.effects_barrier()
        texts.append(capsys.readouterr().out.splitlines())
    when = "step" if has_step else "call"
    assert texts[0][-1] == f"{when} 0: no findings; saw 1 activation, 1 weight, 1 gradient"
    assert texts[1] == [f"{when} 1: no findings; cur_amax 1 to 3 in w activation"]
    assert texts[2][1] == "- New: NaN appears: w activation, NaN"


@pytest.mark.slow
def test_a_step_whose_derivative_never_comes_is_printed_at_exit():
    code = """if True:
        import fp8debug as fd
        from fp8debug.numerics.partials import Partial
        printer = fd.Printer()
        for step, tensor in (0, "weight"), (0, "gradient"), (1, "weight"):
            printer([fd.Record(step, "w", tensor, {"cur_amax": Partial("max", (1.0,))}, 1)])"""
    assert "step 1: no findings" in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.parametrize("width", [30, 60, 80, 200])
def test_any_step_fits_the_terminal(printed, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    random = np.random.default_rng(width)
    layers = [HOSTILE, *(f"{'deep/' * 20}{i}" for i in range(4))]
    names = [*fd.Watch().stats, "harm", "nvfp4_sqnr_db", "kurtosis", HOSTILE]
    values = [0, 0, 1, 2, 50, 1e-40, 1e300, -1, math.inf, math.nan]
    for step in range(8):
        stats = lambda: {name: random.choice(values) for name in names if random.random() < 0.7}
        records = [
            stated(step, stats(), layer, tensor, quantized=tensor != "weight")
            for layer in layers
            for tensor in TENSORS
        ]
        lines = printed([*records, described([[1.0, 3.0]], step, rich=True)])
        assert 1 <= len(lines) <= 25 and max(map(len, lines)) <= width
        assert "\x1b" not in "".join(lines)


def test_a_snapshot_says_whether_it_logged():
    watched = fd.collect(lambda w, x: x @ w, fd.Watch(["cur_amax"], freq=2))
    logged, blank = (watched(jnp.eye(2), jnp.eye(2), step=step)[1] for step in (0, 1))
    assert str(logged).startswith("Snapshot: logged, watching 2 tensors.")
    assert str(blank) == "Snapshot: nothing was logged."


def test_everything_is_a_row_for_each_tensor(capsys):
    fd.Printer(everything=True)(step_of(7, quantized=False))
    header, *rows = capsys.readouterr().out.splitlines()
    assert header.split()[-5:] == list(FINE) and len(rows) == 75
    assert "none (what if mxfp8:e4m3)" in rows[0]
