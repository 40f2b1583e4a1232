"""`wandb.log` for records that come late. wandb drops a value for a step that it has passed, ours
or the user's. So ours join the row that is open, and carry their step as a value, `STEP`."""

import collections
import signal
import sys
from collections.abc import Callable
from typing import Any

from fp8debug.runs import ending

STEP = "fp8debug/step"


def bound(log: Callable[..., object]) -> "InWandbRun | None":
    """A stand-in for `log`, if that is `wandb.log` or a run's."""
    wandb, run = sys.modules.get("wandb"), getattr(log, "__self__", None)
    return InWandbRun(run) if wandb and isinstance(run, wandb.Run) else None


class InWandbRun:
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
