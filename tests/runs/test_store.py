import base64
import contextlib
import csv
import json
import math
import re
import resource
import shutil
import signal
import subprocess
import sys
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from runs.made import HOSTILE, assert_same, described, stated

import fp8debug as fd
from fp8debug.numerics.partials import KINDS, Partial
from fp8debug.runs import limits


def write(folder, *calls, **options):
    with fd.RunWriter(folder, **options) as writer:
        for records in calls:
            writer(records)
    return max(folder.glob("*.jsonl"))


def amaxes(folder):
    return [(r.step, r.stats["cur_amax"], r.count) for r in fd.load_run(folder)]


def steps(numbers, value):
    return [[described([value], step)] for step in numbers]


def test_a_jitted_run_can_be_read_alone(tmp_path):
    params, x, seen = {"w": jnp.eye(32)}, jnp.arange(64.0).reshape(2, 32), []
    stats = ["cur_amax", "std", "kurtosis", "exponent_histogram", "top_channels", "sqnr_db"]
    with fd.Tee(fd.RunWriter(tmp_path), seen.extend) as sink:
        f = jax.jit(fd.instrument(lambda p, x: x @ p["w"], fd.Config(fd.Watch(stats)), sink))
        for step in (0, 0, 1):
            f(params, x + step, step=step)
    run = fd.load_run(tmp_path)
    assert_same(run, fd.merge(seen))
    assert [r.stats["cur_amax"] for r in run if r.tensor == "activation"] == [63, 64]
    assert run[0].context["sites"][0]["name"] == "w"
    assert "kurtosis" in run[0].context["config"]
    assert run.headers[0]["versions"]["jax"] == jax.__version__


def test_lines_are_strict_json_and_every_value_survives(tmp_path):
    values = [math.nan, math.inf, -math.inf, -0.0, 5e-324, 0.1, 2.0**53 + 2, 3.0]
    partials = {f"s{i}": Partial("max", (value,)) for i, value in enumerate(values)}
    partials["histogram"] = Partial("histogram", (np.array(values),))
    record = fd.Record(3, HOSTILE + "é\n", "weight", partials, 2**40, context={"margin": math.inf})
    for line in write(tmp_path, [record]).read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    [loaded] = fd.load_run(tmp_path)
    assert_same([loaded], [record])
    assert math.copysign(1, loaded.stats["s3"]) == -1


@pytest.mark.parametrize("rich", [False, True])
def test_processes_and_microbatches_merge_to_the_whole(tmp_path, rich):
    x = np.random.default_rng(0).standard_normal((11, 8))
    for process, parts in enumerate([(x[:1], x[1:5]), (x[5:],)]):
        calls = ([described(part, 0, rich=rich)] for part in parts)
        write(tmp_path, *calls, process=process, processes=2)
    [record] = fd.load_run(tmp_path)
    assert record.count == x.size
    for name, value in described(x, 0, rich=rich).stats.items():
        np.testing.assert_allclose(record.stats[name], value, rtol=1e-13, err_msg=name)


@pytest.mark.parametrize("seed", range(6))
def test_loading_is_merge_in_step_order(tmp_path, seed):
    rng = np.random.default_rng(seed)
    widths = {"empty": 0, "std": 5, "kurtosis": 7}
    widths |= dict.fromkeys(["mean", "ratio", "percent", "range", "decibels"], 2)
    scalar = [kind for kind in KINDS if "channel" not in kind and kind != "histogram"]
    kinds = [kind for kind in scalar if seed % 2 or kind not in ("std", "kurtosis", "positive_min")]

    def part():
        layer, chosen = str(rng.integers(3)), kinds if rng.random() < 0.95 else kinds[:4]
        source = np.random.default_rng(0) if layer == "0" else rng  # A weight does not vary.
        partials = {k: Partial(k, tuple(source.uniform(1, 2, widths.get(k, 1)))) for k in chosen}
        step = [None, 0, 5, -2][rng.integers(4)]
        return fd.Record(step, layer, "weight", partials, 7, constant=layer == "0")

    parts = [part() for _ in range(80)]
    write(tmp_path, parts[:30], parts[30:])
    expected = sorted(fd.merge(parts), key=lambda r: math.inf if r.step is None else r.step)
    assert_same(fd.load_run(tmp_path), expected)


def test_threads_may_share_a_writer(tmp_path):
    with fd.RunWriter(tmp_path) as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: writer([described([i], i % 2, recipe=str(i % 2))]), range(200)))
    assert amaxes(tmp_path) == [(0, 198, 100), (1, 199, 100)]


def test_a_file_cut_at_any_byte_loses_only_that_line(tmp_path):
    file = write(tmp_path, *steps(range(3), 1.0))
    whole = file.read_bytes()
    for size in range(len(whole)):
        file.write_bytes(whole[:size])
        complete = whole[: size + 1].count(b"}\n")
        if size and b"\n" in whole[size - 1 : size + 1]:
            run = fd.load_run(tmp_path)
        else:
            with pytest.warns(UserWarning, match=rf"line {complete + 1}: .* cut short|is empty"):
                run = fd.load_run(tmp_path)
        assert [r.step for r in run] == list(range(complete - 2))


def test_a_killed_process_keeps_what_it_logged(tmp_path):
    script = f"""
import os, fp8debug as fd
from fp8debug.numerics.partials import Partial
writer = fd.RunWriter({str(tmp_path)!r})
for step in range(3):
    writer([fd.Record(step, "fc1", "weight", {{"cur_amax": Partial("max", (2.0,))}}, 1)])
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert amaxes(tmp_path) == [(0, 2, 1), (1, 2, 1), (2, 2, 1)]


def test_resuming_replaces_only_what_is_logged_again(tmp_path):
    file = write(tmp_path, *steps([0, 1, 2, 3, 4], 9.0))
    file.write_bytes(file.read_bytes()[:-9])
    write(tmp_path, *steps([1, 1, 2], 5.0))
    write(tmp_path, *steps([2, 5], 1.0))
    with pytest.warns(UserWarning, match="cut short"):
        assert amaxes(tmp_path) == [(0, 9, 1), (1, 5, 2), (2, 1, 1), (3, 9, 1), (5, 1, 1)]


@pytest.mark.parametrize(("before", "after"), [(2, 2), (3, 1), (1, 3)])
def test_resuming_on_another_number_of_processes(tmp_path, monkeypatch, before, after):
    for processes, logged, value in ((before, [0, 1], 9.0), (after, [1, 2], 1.0)):
        monkeypatch.setattr(jax, "process_count", lambda processes=processes: processes)
        for process in range(processes):
            monkeypatch.setattr(jax, "process_index", lambda process=process: process)
            write(tmp_path, *steps(logged, value))
    assert amaxes(tmp_path) == [(0, 9, before), (1, 1, after), (2, 1, after)]
    assert "resumed: 1 records" in fd.load_run(tmp_path).notes[0]


@pytest.mark.parametrize(("layer", "kinds"), [("a", []), ("b", ["nonfinite"])])
def test_a_run_resumed_from_before_its_nan_is_not_blamed_for_it(tmp_path, layer, kinds):
    """Another layer's writer resumes nothing."""
    logged = lambda layer, numbers, x: [[described([x], step, layer=layer)] for step in numbers]
    write(tmp_path, *logged("a", range(6), 1.0), *logged("a", range(6, 9), math.nan))
    write(tmp_path, *logged(layer, [3, 4], 1.0))
    run = fd.load_run(tmp_path)
    findings = fd.write_report(run, tmp_path / "report.html")
    assert [finding.kind for finding in findings] == kinds and run[-1].step == 8
    assert any("NaN or Inf from step 6" in note for note in findings.notes) == (not kinds)


def launch(folder, ranks, logged, value, processes=None):
    """Without `processes`, the files are those of older writers, which took `process` alone."""
    for rank in ranks:
        file = write(folder, *steps(logged, value), process=rank, processes=processes or 9)
        file.write_text(file.read_text().replace('"processes":9', '"processes":1'))


@pytest.mark.parametrize("is_told", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_each_record_is_of_the_last_launch_whatever_its_ranks(tmp_path, seed, is_told):
    rng, expected = np.random.default_rng(seed), {}
    for number in range(4):
        size, logged = int(rng.integers(1, 5)), range(3 * number, 3 * number + 5)
        told = {"processes": size} if is_told else {}
        launch(tmp_path, rng.permutation(size).tolist(), logged, 9.0 - number, **told)
        expected |= {step: (step, 9 - number, size) for step in logged}
    assert amaxes(tmp_path) == list(expected.values())


def test_ranks_that_are_left_out_on_a_guess_are_named(tmp_path):
    launch(tmp_path, range(4), [6, 7], 9.0)
    launch(tmp_path, range(2), [7], 1.0)
    assert amaxes(tmp_path) == [(6, 9, 4), (7, 1, 2)]
    assert "without ranks 2, 3" in fd.load_run(tmp_path).notes[1]


@pytest.mark.parametrize(("process", "processes"), [(4, 4), (0, None), (None, 2)])
def test_a_rank_comes_with_the_number_of_ranks(tmp_path, process, processes):
    with pytest.raises(ValueError, match="processes goes with process"):
        fd.RunWriter(tmp_path, process=process, processes=processes)


@pytest.mark.parametrize("restarted", range(3))
def test_one_rank_that_restarts_leaves_the_others_alone(tmp_path, restarted):
    for rank in range(3):
        launch(tmp_path, [rank], range(3 if rank == restarted else 6), 1.0)
    launch(tmp_path, [restarted], range(1, 6), 1.0)
    assert amaxes(tmp_path) == [(step, 1, 3) for step in range(6)]


@pytest.mark.parametrize("blank", [b"\n", b"\n\n\n", b"\r\n \t\n  "])
def test_blank_lines_are_no_damage(tmp_path, blank):
    file = write(tmp_path, *steps(range(2), 1.0))
    whole = file.read_bytes()
    for content in whole + blank, blank + whole.replace(b"\n", b"\n" + blank):
        file.write_bytes(content)
        assert len(run := fd.load_run(tmp_path)) == 2 and not run.notes
    file.write_bytes(whole[:-9] + blank)
    with pytest.warns(UserWarning, match="line 4: the last line is cut short"):
        assert len(fd.load_run(tmp_path)) == 1


def test_a_closed_writer_resumes(tmp_path):
    writer = fd.RunWriter(tmp_path)
    writer([described([9.0], 0)])
    writer.close()
    writer([described([1.0], 0)])
    assert amaxes(tmp_path) == [(0, 1, 1)]


@contextlib.contextmanager
def disk_full_at(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("first", [0, 1])
def test_a_full_disk_loses_nothing_if_it_clears(tmp_path, first):
    with fd.RunWriter(tmp_path) as writer:
        writer([described([1.0], step) for step in range(first)])
        room = sum(file.stat().st_size for file in tmp_path.iterdir()) + 20
        with pytest.warns(UserWarning, match="Training goes on") as caught, disk_full_at(room):
            for step in (1, 2):
                writer([described([1.0], step, recipe="new", context={"config": "c"})])
    run = fd.load_run(tmp_path)
    assert [r.step for r in run] == [*range(first), 1, 2] and len(caught) == 1
    assert run[-1].context == {"config": "c"}


@pytest.mark.filterwarnings("ignore:Cannot write")
def test_a_disk_that_stays_full_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BACKLOG_BYTES", 1)
    with fd.RunWriter(tmp_path) as writer, disk_full_at(0):
        writer([described([1.0], 0)])
        with pytest.raises(OSError, match="Records are lost"):
            writer([described([1.0], 1)])
    with pytest.warns(UserWarning, match="1 records are missing"):
        assert amaxes(tmp_path) == [(0, 1, 1)]
    with disk_full_at(0), pytest.raises(OSError, match=f"{tmp_path} are waiting"), writer:
        writer([described([1.0], 2)])


def channels(size, *names):
    partials = dict.fromkeys(names, Partial("top_channels", (np.zeros(size),)))
    return fd.Record(0, "fc1", "activation", partials, size)


def test_a_small_file_cannot_take_much_memory(tmp_path):
    file = write(tmp_path, [described([1.0], 0, rich=True)])
    zeros = base64.b64encode(zlib.compress(bytes(2**25))).decode()
    file.write_text(re.sub('"f4:[^"]*"', f'"f4:{zeros}"', file.read_text(), count=1))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=rf"{file.name}, line 3: .* more than 257 values"):
            fd.load_run(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "parts",
    [[channels(1001, "a")], [channels(600, "a", "b")], [channels(600, "a"), channels(600, "b")]],
)
def test_channels_are_bounded_however_a_record_holds_them(tmp_path, monkeypatch, parts):
    write(tmp_path, parts)
    monkeypatch.setattr(limits, "MOST_VALUES", 1000)
    with pytest.raises(ValueError, match=f"{tmp_path}.*more than 1,000 values"):
        fd.load_run(tmp_path)
    with pytest.raises(ValueError, match="more than 1,000 values"):
        write(tmp_path, [channels(1001, "a")])


def test_large_steps_keep_their_value(tmp_path):
    numbers, logged = [2**31, 2**32 + 1, 2**53 - 1, 2**53 + 1], []
    records = [stated(step, {"max": math.nan if step > 2**53 else 1}) for step in numbers]
    metrics = fd.MetricWriter(lambda _, step: logged.append(step))
    with fd.Tee(fd.RunWriter(tmp_path), metrics) as sink:
        sink(records)
    run = fd.load_run(tmp_path)
    run.to_csv(tmp_path / "run.csv")
    rows = csv.DictReader((tmp_path / "run.csv").read_text().splitlines())
    assert [r.step for r in run] == logged == [int(row["step"]) for row in rows] == numbers
    assert run.to_pandas().step.tolist() == numbers
    assert fd.write_report(run, tmp_path / "r.html")[0].step == numbers[-1]
    assert fd.diff_runs(run, [stated(step, {"max": 1}) for step in numbers]).first.step == 2**53 + 1


@pytest.mark.parametrize(
    ("line", "old", "new"),
    [
        (1, b"{", b"\xff"),
        (1, b'"attempt"', b'"other"'),
        (2, b'"mean",2', b'"median",2'),
        (2, b'"mean",2', b'"mean",3'),
        (3, b"}", b""),
        (3, b'"step":0', b'"step":"0"'),
        (3, b'"layout":0', b'"layout":7'),
        (3, b'"layout":0', b'"layout":0,"rollbacks":"1"'),
        (3, b'"numbers":[1,', b'"numbers":['),
        (3, b'"numbers":[1,', b'"numbers":["x",'),
        (3, b'"layer":"fc1"', b'"layer":1'),
        (3, b'"f4:eA', b'"f4:AA'),
    ],
)
def test_damage_is_an_error_with_the_file_and_line(tmp_path, line, old, new):
    file = write(tmp_path, [described([1.0], step, rich=True) for step in range(2)])
    lines = file.read_bytes().split(b"\n")
    assert old in lines[line - 1]
    lines[line - 1] = lines[line - 1].replace(old, new, 1)
    file.write_bytes(b"\n".join(lines))
    with pytest.raises(ValueError, match=rf"{file.name}, line {line}: .*(line|header) is damaged"):
        fd.load_run(tmp_path)


def test_what_is_not_one_readable_run_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="no run at"):
        fd.load_run(tmp_path / "absent")
    with pytest.raises(ValueError, match=r"no \*.jsonl files"):
        fd.load_run(tmp_path)
    file = write(tmp_path, *steps([0], 1.0))
    with pytest.raises(FileExistsError, match=file.name):
        fd.RunWriter(file)
    other = shutil.copy(file, tmp_path / "z.jsonl")
    with pytest.raises(ValueError, match=r"z.jsonl, line 1: this is a copy"):
        fd.load_run(tmp_path)
    other.write_text('{"loss": 1}\n')
    with pytest.raises(ValueError, match=r"z.jsonl, line 1: this is not a file of"):
        fd.load_run(tmp_path)
    other.write_text(file.read_text().replace('"version":3', '"version":4'))
    with pytest.raises(ValueError, match=r"z.jsonl has run format 4.* Upgrade"):
        fd.load_run(tmp_path)


@pytest.fixture
def mixed(tmp_path):
    first = described([[1.0, -4.0]], 7, "=cmd|' /C calc'!A0", rich=True)
    write(tmp_path, [stated(None, {"cur_amax": math.nan, "count": 3}, layer='a,"b"\nc'), first])
    return fd.load_run(tmp_path)


def test_to_pandas(mixed):
    frame = mixed.to_pandas()
    assert frame.step[0] == 7 and frame.step.isna()[1]
    assert list(frame.layer) == ["=cmd|' /C calc'!A0", 'a,"b"\nc']
    assert (frame.cur_amax[0], frame["mean"][0], frame.top_channel[0]) == (4, -1.5, 1)
    assert frame["std"][0] == pytest.approx(np.std([1, -4], ddof=1))
    assert list(np.flatnonzero(frame.exponent_histogram[0])) == [128, 130]
    assert (frame["count"][1], frame["stats.count"][1]) == (10_000, 3)


def test_to_csv_keeps_names_as_text(mixed, tmp_path):
    mixed.to_csv(tmp_path / "run.csv")
    with open(tmp_path / "run.csv", newline="") as stream:
        first, second = csv.DictReader(stream)
    assert (first["step"], first["layer"], first["mean"]) == ("7", "'=cmd|' /C calc'!A0", "-1.5")
    assert (second["step"], second["layer"]) == ("", 'a,"b"\nc')
    assert (second["cur_amax"], second["mean"]) == ("nan", "")
