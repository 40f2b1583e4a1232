"""Two models that log the same names at one step."""

import itertools
import math

import jax
import numpy as np
import pytest
from runs.made import assert_same, course, described, stated

import fp8debug as fd

COLLIDES = r"Different weights were logged as 'fc1' at step 0.*fd\.prefixed"


def weight(x, **facts):
    return described(x, 0, tensor="weight", constant=True, **facts)


def store(folder, records):
    with fd.RunWriter(folder) as writer:
        writer(records)


@pytest.mark.parametrize("is_one_call", [False, True])
def test_two_models_under_one_name_are_refused_on_every_path(tmp_path, is_one_call):
    parts, logged = [weight([1.0]), weight([1.0]), weight([2.0])], []
    for sink in fd.RunWriter(tmp_path), fd.MetricWriter(lambda m, step: logged.append(m)):
        with pytest.raises(ValueError, match=COLLIDES), sink:
            for records in [parts] if is_one_call else [[part] for part in parts]:
                sink(records)
    for use in fd.merge, fd.flatten, lambda parts: fd.write_report(parts, tmp_path / "r.html"):
        with pytest.raises(ValueError, match=COLLIDES):
            use(parts)
    assert [metrics["fc1/weight/l2_norm"] for metrics in logged] == [1]
    if not is_one_call:
        assert_same(fd.load_run(tmp_path), parts[:1])


@pytest.mark.parametrize("rich", [False, True])
def test_processes_whose_weights_differ_are_kept_apart(tmp_path, rich):
    halves = np.random.default_rng(0).standard_normal((2, 4, 8))
    for process, x in enumerate(halves):
        with fd.RunWriter(tmp_path, process=process, processes=2) as writer:
            writer([weight(x, rich=rich), described(x, 0)] * 3)
    with pytest.warns(UserWarning, match="nothing of theirs is merged"):
        run = fd.load_run(tmp_path)
    parts = [
        part
        for i, x in enumerate(halves)
        for part in (
            weight(x, layer=f"process{i}/fc1", rich=rich),
            described(x, 0, f"process{i}/fc1"),
        )
    ]
    assert_same(run, fd.merge(parts * 3))


def test_an_older_run_that_holds_two_models_still_opens(tmp_path):
    store(tmp_path, [weight([1.0]), weight([2.0], layer="fc2")])
    [file] = tmp_path.iterdir()
    file.write_text(file.read_text().replace("fc2", "fc1"))
    with pytest.warns(UserWarning, match=COLLIDES):
        [record] = fd.load_run(tmp_path)
    assert (record.count, record.stats["mean"]) == (2, 1.5)


def layers(*widths, rows=2, tensors="activation"):
    """The records of a model with attention after its first layer."""

    def model(params, x):
        for i, w in enumerate(params):
            x = x @ w
            x = x if i else x @ x.T @ x
        return x

    params = [np.ones(shape, "f4") for shape in itertools.pairwise((4, *widths))]
    config = fd.Config(fd.Watch(["cur_amax"], tensors=tensors), attention=True)
    return fd.collect(model, config)(params, np.ones((rows, 4), "f4"), step=0)[1].records()


@pytest.mark.parametrize("teacher", [(8,), (4, 4)])
def test_a_wider_or_deeper_model_is_refused_though_no_weight_is_watched(tmp_path, teacher):
    calls = layers(4), layers(*teacher)
    for sink in fd.RunWriter(tmp_path), fd.MetricWriter(lambda m, step: None):
        with sink, pytest.raises(ValueError, match=r"different weights.*fd\.prefixed"):
            list(map(sink, calls))
    with pytest.raises(ValueError, match="different weights"):
        fd.merge(itertools.chain(*calls))


def test_batches_of_other_sizes_and_a_trunk_that_is_seen_to_be_shared_are_merged(tmp_path):
    both = {"tensors": ["activation", "weight"]}
    cases = {12: (layers(4), layers(4, rows=1)), 16: (layers(4, **both), layers(4, 4, **both))}
    for count, calls in cases.items():
        folder = tmp_path / str(count)
        with fd.Tee(fd.RunWriter(folder), fd.MetricWriter(lambda m, step: None)) as sink:
            list(map(sink, calls))
        assert fd.load_run(folder)[0].count == fd.merge(itertools.chain(*calls))[0].count == count


@pytest.mark.parametrize(
    ("first", "second", "collides"),
    [
        ({"cur_amax": math.nan}, {"cur_amax": math.nan}, False),
        ({"l2_norm": 3, "mean": 1e-9}, {"l2_norm": 3.000001, "mean": -1e-9}, False),
        ({"cur_amax": 1, "underflows%": 1}, {"cur_amax": 1, "underflows%": 2}, False),
        ({"cur_amax": 1}, {"cur_amax": 1, "min": 0}, False),
        ({"cur_amax": 1}, {"cur_amax": math.nan}, True),
        ({"cur_amax": math.inf, "inf_count": 1}, {"cur_amax": math.inf, "inf_count": 2}, True),
        ({"nan_count": 0, "sqnr_db": 30}, {"nan_count": 0, "sqnr_db": 20}, True),
    ],
)
def test_what_tells_a_repeat_from_another_weight(tmp_path, first, second, collides):
    parts = [stated(0, stats, tensor="weight", constant=True) for stats in (first, second)]
    if collides:
        for use in fd.merge, lambda parts: store(tmp_path, parts):
            with pytest.raises(ValueError, match=COLLIDES):
                use(parts)
        return
    store(tmp_path, parts)
    [record] = fd.load_run(tmp_path)
    assert_same([record], fd.merge(parts))
    assert (record.count, list(record.stats)) == (10_000, list(first | second))


def test_a_prefix_keeps_a_teacher_apart(tmp_path):
    def model(params, x):
        return x @ params["up"] @ params["down"]

    x, watch = np.ones((2, 4), "f4"), fd.Watch(["cur_amax", "nan_count"])
    with fd.RunWriter(tmp_path) as writer:
        for name, value in ("student", 2.0), ("teacher", math.nan):
            params = {"down": np.full((4, 4), value, "f4"), "up": np.eye(4, dtype="f4")}
            jax.jit(fd.instrument(model, watch, fd.prefixed(name, writer)))(params, x, step=0)
            jax.effects_barrier()
    run = fd.load_run(tmp_path)
    nans = {r.layer: r.stats["nan_count"] for r in run if r.tensor == "weight"}
    assert nans == {"student/up": 0, "student/down": 0, "teacher/up": 0, "teacher/down": 16}
    assert [site["name"] for site in run.contexts[1]["sites"]] == ["teacher/up", "teacher/down"]
    assert fd.write_report(run, tmp_path / "r.html")[0].layer == "teacher/down"
    with pytest.raises(TypeError, match="takes a name and a sink"):
        fd.prefixed(writer, "teacher")


def test_advice_names_a_prefixed_layer_as_its_model_does(tmp_path):
    rows, where = [], {"layer": "up", "recipe": "fp8_delayed_scaling:e4m3", "context": {}}
    fd.prefixed("teacher", rows.extend)(course("overflows%", [50] * 4, **where))
    (finding, *_) = fd.write_report(rows, tmp_path / "report.html")
    assert finding.layer == "teacher/up" and "layers='^up$'" in finding.remedy
