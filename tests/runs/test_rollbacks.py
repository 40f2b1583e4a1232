"""What is logged again after a rollback replaces what was, and a late part does not."""

import collections

import numpy as np
import pytest
from runs.made import described

import fp8debug as fd


def call(step, value=1.0, layer="fc1"):
    return [described([value], step, layer)]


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


def test_tensorboard_shows_the_later_attempt_alone(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with fd.TensorBoardWriter(tmp_path) as sink:
        for records in [*(call(step, 9.0) for step in range(8)), call(2), call(3)]:
            sink(records)
    scalars = EventAccumulator(str(tmp_path)).Reload().Scalars("fc1/activation/cur_amax")
    assert [(event.step, event.value) for event in scalars] == [(0, 9), (1, 9), (2, 1), (3, 1)]
