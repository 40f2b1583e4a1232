"""Finds the operation at which another run parts from a replay, and stays apart."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np

from fp8debug.compat import Arrays
from fp8debug.debug.accuracy.agreement import Divergence
from fp8debug.debug.rounding.errors import comparable
from fp8debug.numerics.measures import relative_error
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import is_numeric
from fp8debug.program.processes import on_host
from fp8debug.program.rewrite import Rule
from fp8debug.program.stepping import HostStep, Replay


@dataclasses.dataclass
class Blamed:
    array: jax.Array
    blame: Divergence | None = None  # where its error began, while it is beyond the tolerance


class Leading(Rule[Blamed, HostStep]):
    """Runs the function as it is, passes blame on, and notes its way through branches and loops."""

    def __init__(self) -> None:
        self.decisions: list[int | None] = []

    def constant(self, array: jax.Array) -> Blamed:
        return Blamed(array)

    def apply(self, step: HostStep, inputs: list[Blamed]) -> list[Blamed]:
        return [Blamed(x, _earliest(inputs)) for x in step.run([x.array for x in inputs])]

    def move(self, rearrange: Callable[..., jax.Array], parts: list[Blamed]) -> Blamed:
        return Blamed(rearrange(*(part.array for part in parts)), _earliest(parts))

    def decide(self, predicate: Blamed) -> int | None:
        self.decisions.append(Rule().decide(predicate.array))
        return self.decisions[-1]


def first_divergence(
    replay: Replay[Blamed],
    other: Callable[[Arrays], Sequence[jax.Array | None]],
    tolerance: Callable[[Iterable[Path], jax.Array], float],
    outputs: Iterable[int],
) -> Divergence | None:
    """The earliest whose error lasts until one of these outputs.

    `other` is given each operation's results in turn, and returns those of the other run.
    """
    for step, results in replay:
        for x, y in zip(results, other([x.array for x in results]), strict=True):
            allowed = tolerance([step.path], x.array)
            if y is None or (error := differences(x.array, y)[0]) <= allowed:
                x.blame = None
            elif not x.blame:
                x.blame = Divergence(*step.fields(), error, allowed)
    return _earliest(replay.outputs[i] for i in outputs)


def _earliest(values: Iterable[Blamed]) -> Divergence | None:
    return min((x.blame for x in values if x.blame), key=lambda op: op.number, default=None)


def exact(array: jax.Array) -> np.ndarray:
    if not is_numeric(array):  # keys, Refs and tokens
        return np.zeros(0)
    return np.asarray(on_host(array)).astype(complex if np.iscomplexobj(array) else float)


@np.errstate(invalid="ignore")
def differences(tested: jax.Array, reference: jax.Array, floor: float = 0.0) -> tuple[float, float]:
    """(relative L2, largest absolute). Masks aside; NaN and Inf must be the same in both."""
    x, y = exact(tested), exact(reference)
    if (x == y).all():
        return 0.0, 0.0
    x, y = comparable(x, y)
    if not math.isfinite(largest := abs(error := x - y).max()):
        return math.inf, math.inf
    return float(relative_error(error, y, floor)), float(largest)
