"""Stand-ins for `wandb.log` and `mlflow.log_metrics`, for records that come late, on any thread."""

import collections
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from fp8debug.runs import ending

STEP = "fp8debug/step"


def stand_in(log: Callable[..., object]) -> "InWandbRun | InMlflowRun | None":
    wandb, mlflow = map(sys.modules.get, ["wandb", "mlflow"])  # Whoever holds `log` imported it.
    if wandb and isinstance(run := getattr(log, "__self__", None), wandb.Run):
        return InWandbRun(run)
    return InMlflowRun(mlflow) if mlflow and log is getattr(mlflow, "log_metrics", None) else None


class InWandbRun:
    """wandb drops a value for a step that it has passed, ours or the user's.

    So ours join the row that is open, and carry their step as a value, `STEP`.
    """

    def __init__(self, run: Any):
        self._run = run
        self._names: set[str] = set()
        self._waiting = collections.deque[dict[str, float]]()
        self._row, self._step = -1, None  # the last row with values of ours, and their step
        # wandb has a buffer too, and loses that unless its run is finished.
        ending.before_death.append(lambda: run.finish(128 + signal.SIGTERM))

    def __call__(self, metrics: dict[str, float], step: int) -> None:
        for name in metrics.keys() - self._names:
            self._run.define_metric(name, step_metric=STEP)
        self._names.update(metrics)
        self._waiting.append({**metrics, STEP: step})
        self._send(step)

    def flush(self) -> None:
        self._send(sys.maxsize)

    def _send(self, step: int) -> None:
        """Ends no row from `step` on, since the user may yet log to that."""
        while self._waiting:
            values = self._waiting[0]
            if self._run.settings.mode == "shared":  # Its rows have no numbers.
                self._run.log(self._waiting.popleft())
                continue
            if values[STEP] != self._step and self._run.step <= self._row:
                if self._row >= step:
                    return
                self._run.log({}, step=self._row, commit=True)
            self._run.log(self._waiting.popleft(), commit=False)
            self._row, self._step = self._run.step, values[STEP]


class InMlflowRun:
    """Logs to the run last seen active, and holds metrics back while there has been none.

    MLflow keeps an active run for each thread, so on one of JAX's it would open a run of its own.
    """

    def __init__(self, mlflow: ModuleType):
        self._mlflow, self._owner = mlflow, threading.current_thread()
        self._run = mlflow.active_run()
        self._earlier = self._last_id()
        self._waiting: list[tuple[dict[str, float], int]] = []

    def __call__(self, metrics: dict[str, float], step: int) -> None:
        self._waiting.append((metrics, step))
        self._run = self._mlflow.active_run() or self._run
        if self._run or threading.current_thread() is self._owner:
            self.flush()
        elif len(self._waiting) == 1:
            warnings.warn(
                "MetricWriter was made outside an MLflow run, so its metrics wait until it is "
                "closed. To see them as they come, make it after mlflow.start_run().",
                stacklevel=1,
            )

    def flush(self) -> None:
        while self._waiting:
            if not self._run:  # The run begun since, even if it has ended, or else a new one.
                is_new = self._last_id() != self._earlier
                self._run = self._mlflow.last_active_run() if is_new else self._mlflow.start_run()
            metrics, step = self._waiting.pop(0)
            self._mlflow.log_metrics(metrics, step=step, run_id=self._run.info.run_id)

    def _last_id(self) -> str | None:
        return (run := self._mlflow.last_active_run()) and run.info.run_id
