import math
import re
import resource

import numpy as np
import pytest
from runs.made import described, stated

import fp8debug as fd


def logger(**options):
    logged = []
    return logged, fd.MetricWriter(lambda m, step: logged.append((step, m)), **options)


def test_the_flat_view_is_merged_floats_under_portable_names():
    parts = [described(x, 3, "up@3#1", rich=True) for x in ([[0.25]], [[1.0], [2.0], [3.0]])]
    flat = fd.flatten([*parts, stated(3, {"max": 1}, layer="/../a[0]")])
    assert flat["up.3-1/activation/underflows_pct"] == 25
    assert flat["up.3-1/activation/mean"] == 6.25 / 4
    assert flat["_/_../a_x5b_0_x5d_/activation/max"] == 1
    assert {type(value) for value in flat.values()} == {float}
    assert all(re.fullmatch(r"[/\w.\- ]+", name) for name in flat)  # what MLflow accepts


def test_the_flat_view_never_drops_a_value():
    with pytest.raises(ValueError, match="one step's records"):
        fd.flatten([stated(0, {"max": 1}), stated(1, {"max": 2})])
    with pytest.raises(ValueError, match=r"Two values would be called 'a\.1/activation/max'"):
        fd.flatten([stated(0, {"max": 1}, layer="a@1"), stated(0, {"max": 2}, layer="a.1")])


def test_each_step_is_written_once_merged_and_in_order():
    logged, sink = logger()
    with sink:
        for step, value in [(0, 1), (1, 1), (0, 3), (3, 1), (2, 5), (2, 7), (4, 1)]:
            sink([described([value], step)])
        assert [step for step, _ in logged] == [0, 1, 2]
    means = [(step, metrics["fc1/activation/mean"]) for step, metrics in logged]
    assert means == [(0, 2), (1, 1), (2, 6), (3, 1), (4, 1)]


def test_a_part_that_comes_too_late_is_merged_with_what_was_written():
    logged, sink = logger(hold=1)
    with sink:
        for step, value in (0, 1), (1, 1), (0, 3):
            sink([described([value], step)])
    assert [(step, m["fc1/activation/mean"]) for step, m in logged] == [(0, 1), (0, 2), (1, 1)]


def test_calls_without_a_step_are_numbered_and_not_merged():
    logged, sink = logger()
    with sink:
        sink([stated(None, {"max": 1}), stated(None, {"max": 2})])
        sink([stated(None, {"max": 3})])
    assert logged == [(i, {"fc1/activation/max": i + 1}) for i in range(3)]


def test_a_failing_sink_does_not_stop_the_others():
    def broken(records):
        records.clear()
        raise OSError("disk full")

    seen = []
    with pytest.raises(OSError, match="disk full"):
        fd.Tee(broken, seen.extend)([stated(0, {"max": 1})])
    assert len(seen) == 1
    with pytest.raises(TypeError, match="Tee takes sinks"):
        fd.Tee([print])


def te_lines(folder):
    path = folder / "nvdlfw_inspect_statistics_logs" / "nvdlfw_inspect_globalrank-0.log"
    return path.read_text().splitlines()


def test_te_log_lines(tmp_path):
    values = {3.25: "3.25000", 3e-5: "0.0000300000", -123456.789: "-123456.7890", 0: "0.0000"}
    values |= {1e20: "100000000000000000000.0000", math.inf: "inf", math.nan: "nan"}
    with fd.TELogWriter(tmp_path) as sink:
        sink([stated(10 + i, {"max": value}) for i, value in enumerate(values)])
        sink([stated(1234567, {"max": 1}, layer="a\nb")])
    stamp = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} - INFO - "
    assert [re.fullmatch(f"{stamp}(.*)", line)[1] for line in te_lines(tmp_path)] == [
        *(
            f"fc1_activation_max \t\t\t\t iteration=0000{10 + i} \t\t\t\t value={text}"
            for i, text in enumerate(values.values())
        ),
        "a\\nb_activation_max \t\t\t\t iteration=1234567 \t\t\t\t value=1.00000",
    ]


def tensorboard_steps(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [e.step for e in EventAccumulator(str(folder)).Reload().Scalars("fc1/activation/max")]


def te_steps(folder):
    line = r"[-\d :,]+ INFO - fc1_activation_max\s+iteration=(\d+)\s+value=1.00000"
    return [int(re.fullmatch(line, text)[1]) for text in te_lines(folder)]


@pytest.mark.parametrize("before", [[], [0]])
@pytest.mark.parametrize("room", [0, 5, 30])
@pytest.mark.parametrize(
    ("make", "read"), [(fd.TensorBoardWriter, tensorboard_steps), (fd.TELogWriter, te_steps)]
)
def test_nothing_is_lost_once_a_full_disk_clears(tmp_path, make, read, room, before):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with make(tmp_path, hold=0) as sink:
        sink([stated(step, {"max": 1}) for step in before])
        used = sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())
        with pytest.warns(UserWarning, match="wait in memory"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (used + room, limits[1]))
            try:
                sink([stated(step, {"max": 1}) for step in (1, 2)])
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        sink([stated(step, {"max": 1}) for step in (3, 4)])
    assert read(tmp_path) == [*before, 1, 2, 3, 4]


def test_files_keep_large_steps(tmp_path):
    numbers = [2**31, 2**53 + 1]
    with fd.Tee(fd.TensorBoardWriter(tmp_path), fd.TELogWriter(tmp_path)) as sink:
        sink([stated(step, {"max": 1}) for step in numbers])
    assert tensorboard_steps(tmp_path) == te_steps(tmp_path) == numbers


def test_tensorboard_reads_scalars_and_histograms(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with fd.TensorBoardWriter(tmp_path) as sink:
        for step, x in [(0, [0.25, 0.0]), (0, [3.0, -2.0]), (5, [0.0, 0.0])]:
            sink([described([x], step, "up@3", rich=True)])
    events = EventAccumulator(str(tmp_path), {"histograms": 0}).Reload()
    scalars = events.Scalars("up@3/activation/underflows%")
    assert [(event.step, event.value) for event in scalars] == [(0, 50), (5, 100)]
    first, zeros = (
        e.histogram_value for e in events.Histograms("up@3/activation/exponent_histogram")
    )
    # Each limit is the top of its bucket: 0.25 lies below 2^-1, and 2 and 3 below 2^2.
    filled = {top: n for top, n in zip(first.bucket_limit, first.bucket, strict=True) if n}
    assert (filled, first.num, zeros.num) == ({-1: 1, 2: 2}, 3, 0)
    assert np.isfinite([first.min, first.max]).all()
