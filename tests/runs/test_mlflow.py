"""MLflow itself, on a file store in a temporary folder and with its telemetry off."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from runs.made import stated

import fp8debug as fd

pytestmark = pytest.mark.slow


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    for name in "MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK", "MLFLOW_ALLOW_FILE_STORE":
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    mlflow = pytest.importorskip("mlflow", reason="pip install mlflow-skinny")

    # A new thread has no run that an earlier test left behind.
    with ThreadPoolExecutor(1) as user:
        yield lambda scenario: user.submit(scenario, mlflow).result()


def histories(mlflow, name="fc1/activation/max"):
    """For each run in the store, oldest first, the steps and values of a metric."""
    client = mlflow.MlflowClient()
    runs = client.search_runs(["0"], order_by=["start_time"])
    found = (client.get_metric_history(run.info.run_id, name) for run in runs)
    return [sorted((metric.step, metric.value) for metric in history) for history in found]


def from_other_threads(sink):
    for step in range(4):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(sink, [stated(step, {"max": step})]).result()


ALL = [(step, step) for step in range(4)]


def test_the_documented_way_logs_to_the_one_run(mlflow):
    def scenario(mlflow):
        with mlflow.start_run(), fd.MetricWriter(mlflow.log_metrics) as sink:
            f = jax.jit(fd.instrument(lambda p, x: x @ p["fc1"], fd.Watch(["max"]), sink))
            for step in range(4):
                f({"fc1": np.eye(256, dtype="f4")}, np.full((256, 256), step, "f4"), step=step)
        return histories(mlflow)

    assert mlflow(scenario) == [ALL]


def test_steps_held_past_the_runs_end_still_go_to_it(mlflow):
    def scenario(mlflow):
        with mlflow.start_run():
            from_other_threads(sink := fd.MetricWriter(mlflow.log_metrics))
            assert histories(mlflow) == [ALL[:2]]
        sink.close()
        return histories(mlflow)

    assert mlflow(scenario) == [ALL]


@pytest.mark.parametrize("has_run", [True, False])
def test_a_writer_made_outside_a_run_waits_for_one(mlflow, has_run):
    def scenario(mlflow):
        with mlflow.start_run():
            pass
        sink = fd.MetricWriter(mlflow.log_metrics, hold=0)
        run = mlflow.start_run() if has_run else contextlib.nullcontext()
        with pytest.warns(UserWarning, match="make it after mlflow.start_run"), run:
            from_other_threads(sink)
        sink.close()
        mlflow.end_run()
        return histories(mlflow)

    assert mlflow(scenario) == [[], ALL]


def test_a_writer_called_by_hand_follows_the_active_run(mlflow):
    def scenario(mlflow):
        with fd.MetricWriter(mlflow.log_metrics, hold=0) as sink:
            for step in range(2):
                with mlflow.start_run():
                    sink([stated(step, {"max": step})])
        return histories(mlflow)

    assert mlflow(scenario) == [ALL[:1], ALL[1:2]]
