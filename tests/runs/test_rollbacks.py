"""What is logged again after a rollback replaces what was, and a late part does not."""

import collections
import functools

import jax
import numpy as np
import pytest
from runs.made import described

import fp8debug as fd
from fp8debug.runs.run import rows_of


def call(step, value=1.0, layer="fc1", rollbacks=0):
    return [described([value], step, layer, rollbacks=rollbacks)]


def assert_sums(folder, calls, expected):
    """The sum of squares of each layer and step, as stored and as last given to a tracker."""
    latest = {}

    def log(metrics, step):
        norms = {name: x for name, x in metrics.items() if name.endswith("l2_norm")}
        latest.update({(name.partition("/")[0], step): x**2 for name, x in norms.items()})

    with fd.Tee(fd.RunWriter(folder), fd.MetricWriter(log)) as sink:
        for records in calls:
            sink(records)
    stored = {(r.layer, r.step): r.stats["l2_norm"] ** 2 for r in fd.load_run(folder)}
    assert stored == pytest.approx(expected) and latest == pytest.approx(expected)


@pytest.mark.parametrize("microbatches", [1, 3])
@pytest.mark.parametrize("depth", [1, 2, 3, 5, 12])
def test_each_rollback_is_a_new_attempt(tmp_path, depth, microbatches):
    calls, expected = [], {}
    for value, steps in (
        (9.0, range(13)),
        (5.0, range(12 - depth, 13)),
        (2.0, range(12 - depth, 15)),
    ):
        calls += [call(step, value) for step in steps for _ in range(microbatches)]
        expected |= {("fc1", step): microbatches * value**2 for step in steps}
    assert_sums(tmp_path, calls, expected)


@pytest.mark.parametrize("seed", range(10))
def test_microbatches_that_arrive_out_of_order_all_count(tmp_path, seed):
    rng = np.random.default_rng(seed)
    steps = np.repeat(np.arange(30), 3)
    arrivals = steps[np.argsort(steps + rng.uniform(0, 2.9, len(steps)))].tolist()
    assert arrivals != sorted(arrivals)
    assert_sums(tmp_path, map(call, arrivals), {("fc1", step): 3 for step in range(30)})


def test_functions_that_share_a_sink_may_count_apart(tmp_path):
    calls = [call(step, layer="first") for step in range(30)]
    for step in range(20):
        calls += [call(step, layer="critic"), call(10 + step, layer="actor")] * 2
    expected = collections.Counter((record.layer, record.step) for [record] in calls)
    assert_sums(tmp_path, calls, dict(expected))


@pytest.mark.parametrize("start", [8, 10])
def test_a_tensor_that_is_logged_rarely_goes_back_with_the_others(tmp_path, start):
    def logged(step, value):
        weight = described([value], step, "rare", "weight", constant=True)
        return [weight] * (step % 10 == 0) + call(step, value)

    calls = [logged(step, 9.0) for step in range(15)] + [logged(s, 2.0) for s in range(start, 15)]
    expected = {(r.layer, r.step): r.stats["cur_amax"] ** 2 for each in calls for r in each}
    assert_sums(tmp_path, calls, expected)


def test_a_wrapper_tells_of_a_rollback_to_the_last_logged_step(tmp_path):
    rows, logged = [], {}
    metrics = fd.MetricWriter(lambda m, step: logged.update({step: m["w/activation/mean"]}))
    with fd.Tee(fd.RunWriter(tmp_path), metrics, rows.extend) as sink:
        model = fd.instrument(jax.jit(lambda p, x: x @ p["w"]), fd.Watch(["mean"], freq=100), sink)
        for value, steps in (9, [0, 100, 130]), (5, [100, 101]), (2, [100, 100, 200]):
            for step in steps:
                x = np.full((1, 1), value, "f4")
                model({"w": x}, x, step=step)
    assert logged == {0: 9, 100: 2, 200: 2}
    for records in fd.load_run(tmp_path), fd.merge(rows), fd.merge(rows[::-1]):
        found = {r.step: (r.stats["mean"], r.count) for r in records if r.tensor == "activation"}
        assert found == {0: (9, 1), 100: (2, 2), 200: (2, 1)}
    assert fd.diff_runs(rows, fd.load_run(tmp_path)).first is None


def test_the_steps_after_a_told_rollback_are_abandoned(tmp_path):
    calls = [call(0), call(1), call(2, 9.0), call(1, 2.0, rollbacks=1)]
    assert_sums(tmp_path, calls, {("fc1", 0): 1, ("fc1", 1): 4, ("fc1", 2): 81})
    assert rows_of(fd.load_run(tmp_path)).abandoned == [2]


def test_a_late_part_from_before_a_rollback_does_not_count(tmp_path):
    old, new = functools.partial(call, value=9.0), functools.partial(call, rollbacks=1)
    calls = [old(0), new(0), old(0), old(1), new(0), new(1)]
    assert_sums(tmp_path, calls, {("fc1", 0): 2, ("fc1", 1): 1})


@pytest.mark.parametrize("is_told", [False, True])
def test_an_evaluation_that_starts_over_leaves_training_alone(tmp_path, is_told):
    calls = []
    for step in range(3):
        evaluation = [call(i, step + 1.0, "eval", step * is_told) for i in range(10, 15)]
        calls += [call(step), *evaluation, call(step)]
    expected = {("fc1", step): 2 for step in range(3)} | {("eval", i): 9 for i in range(10, 15)}
    assert_sums(tmp_path, calls, expected)
    assert not rows_of(fd.load_run(tmp_path)).abandoned


def test_two_functions_go_back_one_after_the_other(tmp_path):
    old = [call(0, 9.0, "actor", 3), call(0, 9.0, "critic")]
    new = [call(0, 1.0, "actor", 4), call(0, 1.0, "critic", 1)]
    assert_sums(tmp_path, old + new * 2, {("actor", 0): 2, ("critic", 0): 2})


@pytest.mark.parametrize("start", [1, 6])
def test_a_new_wrapper_counts_from_0(tmp_path, start):
    calls = [call(step, 9.0, rollbacks=2) for step in range(6)]
    calls += [call(step) for step in range(start, 8)] + [call(7, 2.0, rollbacks=1)]
    expected = {("fc1", step): 81 if step < start else 1 for step in range(7)}
    assert_sums(tmp_path, calls, expected | {("fc1", 7): 4})
    assert not rows_of(fd.load_run(tmp_path)).abandoned


def test_the_two_calls_of_a_derivative_go_back_together(tmp_path, capsys):
    logged, watch = {}, fd.Watch(["l2_norm"], tensors=["activation", "weight", "wgrad"])
    metrics = fd.MetricWriter(lambda m, step: logged.update({step: m}))
    with fd.Tee(fd.RunWriter(tmp_path), metrics, fd.Printer(everything=True)) as sink:
        model = fd.instrument(lambda p, x: (x @ p["w"]).sum(), watch, sink)
        gradient = jax.jit(lambda x, step: jax.grad(model)({"w": x}, x, step=step))
        for value, steps in (9, range(5)), (2, range(1, 5)):
            for step in steps:
                gradient(np.full((1, 1), value, "f4"), step)
                jax.effects_barrier()
    stored = [fd.flatten(r for r in fd.load_run(tmp_path) if r.step == step) for step in range(5)]
    assert stored == list(logged.values())
    assert [list(metrics.values()) for metrics in stored] == [[9] * 3] + [[2] * 3] * 4
    printed = capsys.readouterr().out
    assert printed.count("activation") == printed.count("wgrad") == 9


def in_tensorboard(folder, calls):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with fd.TensorBoardWriter(folder) as sink:
        for records in calls:
            sink(records)
    scalars = EventAccumulator(str(folder)).Reload().Scalars("fc1/activation/cur_amax")
    return [(event.step, event.value) for event in scalars]


@pytest.mark.parametrize(("last", "rollbacks"), [(7, 0), (2, 1)])
def test_tensorboard_shows_the_later_attempt_alone(tmp_path, last, rollbacks):
    calls = [call(step, 9.0) for step in range(last + 1)]
    calls += [call(step, rollbacks=rollbacks) for step in (2, 3)]
    assert in_tensorboard(tmp_path, calls) == [(0, 9), (1, 9), (2, 1), (3, 1)]


def test_tensorboard_keeps_training_when_an_evaluation_starts_over(tmp_path):
    calls = [each for i in range(3) for each in (call(i), call(0, layer="eval", rollbacks=i))]
    assert in_tensorboard(tmp_path, calls) == [(0, 1), (1, 1), (2, 1)]
