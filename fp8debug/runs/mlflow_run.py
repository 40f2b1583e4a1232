"""`mlflow.log_metrics` for callbacks. MLflow keeps an active run for each thread, so called as it
is on one of JAX's threads, it would open a run of its own there."""

import sys
import threading
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any


def bound(log: Callable[..., object]) -> "InMlflowRun | None":
    """A stand-in for `log`, if that is `mlflow.log_metrics`."""
    mlflow = sys.modules.get("mlflow")  # Whoever holds the function has imported it.
    return InMlflowRun(mlflow) if mlflow and log is getattr(mlflow, "log_metrics", None) else None


class InMlflowRun:
    """Logs to the run last seen active, and holds metrics back while there has been none."""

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
            self._run = self._run or self._run_since()
            metrics, step = self._waiting.pop(0)
            self._mlflow.log_metrics(metrics, step=step, run_id=self._run.info.run_id)

    def _run_since(self) -> Any:
        """The run begun since this was made, even if it has ended, or else a new one."""
        is_new = self._last_id() != self._earlier
        return self._mlflow.last_active_run() if is_new else self._mlflow.start_run()

    def _last_id(self) -> str | None:
        return (run := self._mlflow.last_active_run()) and run.info.run_id
