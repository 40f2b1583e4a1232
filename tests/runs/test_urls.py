"""URLs and `~`. Every store here is in memory or on the local disk."""

import importlib
import os
import pathlib
import random
import re
import subprocess
import sys
import tempfile
import threading
import warnings

import fsspec
import jax
import numpy as np
import pytest
from runs.made import assert_same, course, described
from runs.stores import bucket

import fp8debug as fd
from fp8debug import testing
from fp8debug.cli import main
from fp8debug.files import stored, urls
from fp8debug.runs import limits

RELEASED = pathlib.Path(__file__).parents[1] / "released" / "0.1.0" / "files"


@pytest.fixture(autouse=True)
def nothing_lands_in_the_current_folder(tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    monkeypatch.setattr(urls, "PAUSES", (0, 0))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield
    assert not os.listdir(here)


@pytest.fixture(params=["memory", "home", "file", "chained"])
def root(request, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with bucket("memory") as url:
        local = {"file": f"file://{tmp_path}/a", "chained": f"simplecache::file://{tmp_path}/a"}
        yield {"memory": url, "home": "~/a", **local}[request.param]


@pytest.fixture
def flaky():
    store = fsspec.filesystem("flaky")
    store.reset()
    with bucket("flaky") as url:
        yield store, url


def wait(semaphore):
    assert semaphore.acquire(timeout=30)


def files(url):
    return sorted(stored.locate(url).iterdir(), key=str)


def in_segments(store, url, calls, monkeypatch):
    """Stores each call as a segment."""
    monkeypatch.setattr(limits, "SEGMENT_BYTES", 1)
    with fd.RunWriter(url) as writer:
        for records in calls:
            writer(records)
            wait(store.uploads)


def test_runs_reports_and_tables(root, capsys):
    for name, last in ("a", 0), ("b", 90):
        with fd.RunWriter(f"{root}/{name}") as writer:
            writer(course("underflows%", [0, last]))
    assert_same(run := fd.load_run(f"{root}/b/"), course("underflows%", [0, 90]))
    assert run.name == "b"
    assert main(["diff", f"{root}/a", f"{root}/b"]) == 1
    assert main(["report", f"{root}/a", "-o", f"{root}/page.html"]) == 0
    assert b"</html>" in stored.locate(f"{root}/page.html").read_bytes()
    assert main(["report", f"{root}/a", "-o", f"{root}/b"]) == main(["report", f"{root}/c"]) == 2
    assert "There is no run at" in capsys.readouterr().err
    run.to_csv(f"{root}/run.csv")
    assert stored.locate(f"{root}/run.csv").read_bytes().endswith(b",90.0\r\n")


def test_plans_baselines_and_inputs(root):
    plan = fd.load_plan(RELEASED / "plan.json")
    plan.save(f"{root}/plan.json")
    assert fd.load_plan(f"{root}/plan.json").recipes == plan.recipes
    with pytest.raises(FileNotFoundError, match=r"absent\.json"):
        fd.load_plan(f"{root}/absent.json")

    with pytest.raises(AssertionError, match="no baseline"):
        testing.assert_no_drift(course("max", [1]), f"{root}/base.json")
    testing.assert_no_drift(course("max", [1]), f"{root}/base.json", update=True)
    with pytest.raises(AssertionError, match="is 2, but the baseline is 1"):
        testing.assert_no_drift(course("max", [2]), f"{root}/base.json")

    x = np.arange(3, dtype="f4")
    with pytest.raises(fd.NonFiniteError) as raised:
        fd.guard(lambda x: x / x, f"{root}/inputs")(x)
    np.testing.assert_array_equal(fd.load_inputs(str(raised.value.path), [x * 0])[0], x)


def test_dumps_of_two_microbatches():
    with bucket("memory") as url:
        stored.write(f"{url}/dumps.yaml", (RELEASED / "dumps.yaml").read_bytes())
        config = fd.load_config(f"{url}/dumps.yaml", log_dir=url)
        f = fd.instrument(lambda p, x: x @ p["head"], config, sink=lambda records: None)
        for value in 1, 2:
            f({"head": np.full((32, 32), value, "f4")}, np.ones((32, 32), "f4"), step=3)
            jax.effects_barrier()
        stem = f"{url}/tensor_dumps/rank_0/iter_000003/head_weight"
        dumps = [fd.load_dump(f"{stem}{mark}.safetensors") for mark in ("", ".1")]
    assert [dump.high_precision[0, 0] for dump in dumps] == [1, 2]


def test_tensorboard_and_te_logs_in_segments(flaky, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    store, url = flaky
    monkeypatch.setattr(limits, "SEGMENT_BYTES", 1)
    for make in fd.TensorBoardWriter, fd.TELogWriter:
        for steps in (0, 1), (2,):
            with make(f"{url}/{make.__name__}", hold=0) as sink:
                for step in steps:
                    sink([described([step], step)])
                    wait(store.uploads)
    for file in files(f"{url}/TensorBoardWriter"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    scalars = EventAccumulator(str(tmp_path)).Reload().Scalars("fc1/activation/cur_amax")
    assert [(event.step, event.value) for event in scalars] == [(0, 0), (1, 1), (2, 2)]
    text = b"".join(
        f.read_bytes() for f in files(f"{url}/TELogWriter/nvdlfw_inspect_statistics_logs")
    )
    assert re.findall(rb"cur_amax\s+iteration=0+(\d)", text) == [b"0", b"1", b"2"]


def test_a_missing_driver_is_named(monkeypatch, capsys):
    # With the driver out of reach and forgotten, nothing can touch the network.
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    monkeypatch.delitem(importlib.import_module("fsspec.registry")._registry, "gs", raising=False)
    for use in fd.RunWriter, fd.TELogWriter, fd.load_run, fd.load_plan, fd.load_dump:
        with pytest.raises(ImportError, match=r"driver for gs://bucket/run is missing.*gcsfs"):
            use("gs://bucket/run")
    assert main(["report", "gs://bucket/run"]) == 2
    assert "install gcsfs" in capsys.readouterr().err


def test_what_only_looks_like_a_url(tmp_path):
    with pytest.raises(ValueError, match="Protocol not known: memroy"):
        fd.RunWriter("memroy://bucket/run")
    with pytest.raises(ValueError, match=r"lost a slash.*'memory://bucket/run'"):
        fd.RunWriter(pathlib.Path("memory://bucket/run"))
    for name in "12:30/run", "a::b", "./memory:/run", "~nobody-has-this-name":
        assert stored.locate(name) == pathlib.Path(name)


def test_a_url_keeps_its_host_when_it_is_passed_on_as_text():
    folder = stored.locate("hosted://somewhere/runs").absolute() / "a"
    assert str(folder) == "hosted://somewhere/runs/a"
    assert stored.locate(str(folder)).storage_options == {"host": "somewhere"}


def test_a_folder_within_a_store():
    with bucket("memory") as url:
        with fd.RunWriter(run := f"dir://run::{url}") as writer:
            writer(course("max", [1]))
        assert_same(fd.load_run(run), fd.load_run(f"{url}/run"))
        names = [stored.write_new(stored.locate(run) / "a.x", b"").name for _ in range(2)]
    assert names == ["a.x", "a.1.x"]


def test_a_local_path_imports_no_library_for_urls(tmp_path):
    script = f"""
import sys
from fp8debug.files import stored
stored.write({str(tmp_path / "a")!r}, b"")
assert not sys.modules.keys() & {{"upath", "fsspec"}}
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("seed", range(4))
def test_a_store_that_fails_now_and_then_loses_and_doubles_nothing(flaky, monkeypatch, seed):
    store, url = flaky
    rng = random.Random(seed)
    store.fails = lambda: rng.random() < 0.4
    monkeypatch.setattr(limits, "UPLOAD_SECONDS", 0.001)
    parts = [described([i + 1.0], i // 2, recipe=str(i // 20), rich=True) for i in range(60)]
    with warnings.catch_warnings(action="ignore"), fd.RunWriter(url) as writer:
        for part in parts:
            writer([part])
            if rng.random() < 0.5:
                store.uploads.acquire(timeout=0.05)
        assert threading.current_thread() not in store.threads
        store.fails = lambda: False
    assert store.failures.acquire(blocking=False) and len(files(url)) > 3
    every_third = iter([False, False, True] * 1000)
    store.fails = lambda: next(every_third)
    assert_same(fd.load_run(url), fd.merge(parts))


def test_training_does_not_wait_for_the_store(flaky):
    store, url = flaky
    answer = threading.Event()
    store.fails = lambda: not answer.wait(30)
    with fd.RunWriter(url) as writer:
        for step in range(3):
            writer([described([1.0], step)])
        assert not store.uploads.acquire(blocking=False)
        answer.set()
    assert len(fd.load_run(url)) == 3


def test_a_crash_loses_only_what_came_since_the_last_upload(flaky, monkeypatch):
    store, url = flaky
    monkeypatch.setattr(limits, "UPLOAD_SECONDS", 0.01)
    with fd.RunWriter(url) as writer:
        for step in range(3):
            writer([described([1.0], step)])
            wait(store.uploads)
            assert len(fd.load_run(url)) == step + 1


def test_a_long_outage_is_bounded_and_its_loss_recorded(flaky, monkeypatch):
    store, url = flaky
    store.fails = lambda: True
    monkeypatch.setattr(limits, "BACKLOG_BYTES", 1)
    monkeypatch.setattr(limits, "UPLOAD_SECONDS", 0.001)
    with pytest.warns(UserWarning) as said, fd.RunWriter(url) as writer:
        writer([described([1.0], 0)])
        for step in range(1, 4):
            with pytest.raises(OSError, match="Records are lost"):
                writer([described([1.0], step)])
        for _ in range(10):
            wait(store.failures)
        store.fails = lambda: False
        wait(store.uploads)
        writer([described([1.0], 4)])
    assert len(said) == 1 and "wait in memory" in str(said[0].message)
    with pytest.warns(UserWarning, match="3 records are missing"):
        assert [record.step for record in fd.load_run(url)] == [0, 4]


def test_what_the_store_refuses_at_the_end_is_kept_on_disk(flaky, tmp_path):
    store, url = flaky
    with pytest.raises(OSError, match="What was not sent is in") as said, fd.RunWriter(url) as w:
        w([described([1.0], 0)])
        wait(store.uploads)
        store.fails = lambda: True
        w([described([2.0], 1)])
    with pytest.raises(OSError, match=rf"{url}: DriverError"):
        fd.load_run(url)
    store.fails = lambda: False
    [file] = tmp_path.glob("fp8debug-unsent-*/*")
    assert str(file.parent) in str(said.value)
    stored.write(f"{url}/{file.name}", file.read_bytes())
    assert [record.stats["cur_amax"] for record in fd.load_run(url)] == [1, 2]


def test_rollbacks_and_resumptions_reach_across_segments(flaky, monkeypatch):
    store, url = flaky
    calls = [[described([9.0], step)] for step in range(10)] + [[described([1.0], 0)]]
    in_segments(store, url, calls, monkeypatch)
    in_segments(store, url, [[described([2.0], 1)]], monkeypatch)
    run = fd.load_run(url)
    assert [(r.stats["cur_amax"], r.count) for r in run[:3]] == [(1, 1), (2, 1), (9, 1)]


def test_a_missing_segment_is_told_and_the_rest_is_read(flaky, monkeypatch):
    store, url = flaky
    calls = [[described([1.0], step, context={"coverage": 0.5})] for step in range(4)]
    in_segments(store, url, calls, monkeypatch)
    for file in files(url)[:2]:
        del store.store[file.path]
    with pytest.warns(UserWarning, match=r"2 segments before .*-000002.jsonl cannot be found"):
        run = fd.load_run(url)
    assert [(r.step, r.context) for r in run] == [(step, {"coverage": 0.5}) for step in (2, 3)]
