"""`check_accuracy`: eager against compiled, and a function's own precision against a higher one."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.compat import Arrays
from fp8debug.debug import arrays
from fp8debug.debug.accuracy.agreement import Accuracy, Agreement, Divergence, OutputError
from fp8debug.debug.calls import examined
from fp8debug.debug.diagnosis.api import examine
from fp8debug.debug.diagnosis.checks import Diagnosis
from fp8debug.debug.diagnosis.roundings import Roundings
from fp8debug.debug.rounding.errors import masked
from fp8debug.debug.rounding.reruns import widen
from fp8debug.program.call import Call
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import canonical, is_inexact, is_numeric
from fp8debug.program.ir.precision import operand_eps, spacings
from fp8debug.program.matmuls.parameters import Argnums
from fp8debug.program.processes import on_host
from fp8debug.program.rewrite import Rule
from fp8debug.program.stepping import HostStep, Replay

_Tap = list[jax.Array | None]  # an operation's results in a compiled run
_TAP_BYTES = 1 << 28  # how much of a compiled run's intermediates is held at once


def check_accuracy(
    fn: Callable[..., Any],
    *args: Any,
    tolerance: float | None = None,
    params_argnum: Argnums | None = 0,
    params: Any = None,
    ignore: str | None = None,
) -> Accuracy:
    """Compares a function's eager run with its compiled run, and with one in a wider dtype.

    The second comparison is that of `diagnose`, so the two give one verdict.

    Args:
        fn: The function.
        *args: Its arguments.
        tolerance: The relative L2 error that a value may have; then nothing else is judged. By
            default the compiled run must keep half the digits of the narrowest float that a value
            went through, and the function's own precision is held to the limits of `diagnose`.
        params_argnum: Which arguments hold the weights, after which layers are named, as in
            `fd.sites`.
        params: The weights themselves, if the function closes over them.
        ignore: A regular expression for the paths of outputs whose precision is not to be checked.

    Returns:
        An `Accuracy`, with each output's error and the first operation that diverges.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> variance = lambda x: (x * x).mean() - x.mean() ** 2
        >>> found = fd.check_accuracy(variance, jnp.array([1e4, 10001.0]))
        >>> found.ok, found.precision.first.primitive
        (False, 'sub')
    """
    judge = _Judge.of(fn, args, tolerance, params_argnum, params)
    compiled, nonfinite = judge.against_eager()
    call, _ = examine(fn, args, params_argnum, params, "check_accuracy")
    diagnosis = Diagnosis(call, ignore, advance=lambda: None)
    findings = diagnosis.run() if tolerance is None else ()
    precision = None
    if any(jnp.finfo(d).bits < 64 for node in judge.graph.nodes.values() for d in node.floats):
        precision = _against_wider(judge.call, diagnosis.roundings, tolerance)
    return Accuracy(compiled, precision, nonfinite, findings)


def compiled_against_eager(
    fn: Callable[..., Any],
    *args: Any,
    tolerance: float | None = None,
    params_argnum: Argnums | None = 0,
    params: Any = None,
) -> Agreement:
    """The first comparison of `check_accuracy` alone."""
    return _Judge.of(fn, args, tolerance, params_argnum, params).against_eager()[0]


def _against_wider(own: Call, roundings: Roundings, tolerance: float | None) -> Agreement:
    trials, call = roundings.trials, roundings.call
    errors, doubts, limits = roundings.totals()
    limits = limits if tolerance is None else np.full_like(limits, tolerance)
    avals, choices = call.jaxpr.out_avals, len(trials.choices.by_line)
    dtypes = [str(avals[target.output].dtype) for target in trials.targets] + ["choices"] * choices
    largest = [
        _errors(*pair)[1] for pair in zip(*trials.outputs(roundings.as_written), strict=True)
    ]
    figures = errors.tolist(), largest + [math.nan] * choices, limits.tolist(), doubts.tolist()
    rows = tuple(map(OutputError, trials.names, dtypes, *figures))
    pairs = zip(trials.targets, rows, strict=False)
    failed = {target.output: row.tolerance for target, row in pairs if row.error > row.tolerance}
    first = None
    if failed:
        # Where it can, it numbers the operations as `trace_ops` does: without the added gradient.
        if roundings.call.gradients and min(failed) < len(own.graph.results):
            call = own
        call = call.with_values([canonical(array) for array in call.inputs])
        with trials.dtypes():
            outputs = Replay(call, _AgainstWider(min(failed.values()), trials.wide)).run()
        first = _earliest([x for i, x in enumerate(outputs) if i in failed])
    return Agreement(f"Own precision against {trials.wide}", rows, first)


class _Pair(NamedTuple):
    array: Any
    other: Any = None
    blame: Divergence | None = None  # where its error began, while it is beyond the tolerance


class _Judge:
    """Knows how far each value of a compiled run may be from the eager one."""

    def __init__(self, call: Call, tolerance: float | None) -> None:
        self.call, self.graph, self.fixed = call, call.graph, tolerance
        self.matmul_eps = max((operand_eps(n.eqn) for n in self.graph.nodes.values()), default=0.0)
        self.spacings = spacings(self.graph)

    @classmethod
    def of(
        cls,
        fn: Callable[..., Any],
        args: Sequence[Any],
        tolerance: float | None,
        params_argnum: Argnums | None,
        params: Any,
    ) -> "_Judge":
        if tolerance is not None and not 0 <= tolerance < math.inf:
            raise ValueError(f"tolerance is a relative error from 0 up, not {tolerance!r}.")
        return cls(examined(fn, args, params_argnum, params, "check_accuracy"), tolerance)

    def noise(self, array: Any) -> float:
        return min(32 * max(float(jnp.finfo(array.dtype).eps), self.matmul_eps), 0.02)

    def tolerance(self, paths: Iterable[Path], array: Any) -> float:
        if self.fixed is not None:
            return self.fixed
        found = (math.sqrt(self.spacings.get(path, 0.0)) for path in paths)
        return max(found, default=0.0) if is_inexact(array) else 0.0

    def errors(self, tested: list[Any], reference: list[Any]) -> Iterator[tuple[float, float]]:
        gradients = [i for i, s in enumerate(self.graph.results) if s & self.graph.transposed]
        largest = max((_rms(reference[i]) for i in gradients), default=0.0)
        for i, (x, y) in enumerate(zip(tested, reference, strict=True)):
            # A gradient that is zero on paper is all rounding noise, which is no finding.
            is_noise = i in gradients and is_inexact(y) and _rms(y) < self.noise(y) * largest
            yield _errors(x, y, largest if is_noise else 0.0)

    def against_eager(self) -> tuple[Agreement, tuple[str, ...]]:
        """The comparison, and the outputs that are not finite in the eager run."""
        call, paths = self.call, self.call.outputs

        recorder, sizes = _Recorder(), []
        for _, results in (eager_run := Replay(call, recorder)):
            sizes.append(sum(x.nbytes for x in results if is_numeric(x)))
        whole = jax.jit(lambda inputs, consts: call.with_values(inputs, consts).run())
        eager, tested = eager_run.outputs, whole(call.inputs, call.jaxpr.consts)
        measured = zip(paths, tested, self.errors(tested, eager), self.graph.results, strict=True)
        outputs = tuple(
            OutputError(path, str(x.dtype), *errors, self.tolerance(sources, x))
            for path, x, errors, sources in measured
        )
        first = None
        if not all(output.ok for output in outputs):
            rule = _AgainstCompiled(self, _taps(call, recorder.choices, sizes))
            pairs = Replay(call, rule).run()
            first = _earliest([x for x, o in zip(pairs, outputs, strict=True) if not o.ok])
        bad = (path for path, x in zip(paths, eager, strict=True) if not arrays.all_finite(x))
        return Agreement("Compiled against eager", outputs, first), tuple(bad)


def _paired(step: HostStep, inputs: list[_Pair], array: Any, other: Any, tolerance: float) -> _Pair:
    if (error := _errors(array, other)[0]) <= tolerance:
        return _Pair(array, other)
    return _Pair(array, other, _earliest(inputs) or Divergence(*step.fields(), error, tolerance))


def _earliest(pairs: Sequence[_Pair]) -> Divergence | None:
    return min((x.blame for x in pairs if x.blame), key=lambda op: op.number, default=None)


def _exact(array: Any) -> np.ndarray:
    if not is_numeric(array):  # keys, Refs and tokens
        return np.zeros(0)
    return np.asarray(on_host(array)).astype(complex if np.iscomplexobj(array) else float)


def _rms(array: Any) -> float:
    array = abs(_exact(array))
    array = array[np.isfinite(array)]
    peak = array.max(initial=0)
    return float(peak * np.sqrt(np.mean((array / peak) ** 2))) if peak else 0.0


def _errors(tested: Any, reference: Any, floor: float = 0.0) -> tuple[float, float]:
    """(relative L2, largest absolute). Masks aside; NaN and Inf must be the same in both."""
    x, y = _exact(tested), _exact(reference)
    same = (x == y) | (np.isnan(x) & np.isnan(y))
    if same.all():
        return 0.0, 0.0
    if not (same | (np.isfinite(x) & np.isfinite(y))).all():
        return math.inf, math.inf
    x, y = (np.where(np.isfinite(y), array, 0) for array in (x, y))
    kept = ~masked(x, y, np)
    difference, scale = abs(x - y)[kept], max(_rms(y[kept]), floor)
    return _rms(difference) / scale if scale else math.inf, float(difference.max())


class _Paired(Rule[_Pair, HostStep]):
    """Runs the function as it is, with another run's value beside each of its own."""

    def constant(self, array: Any) -> _Pair:
        return _Pair(array)

    def move(self, rearrange: Callable[..., Any], parts: list[_Pair]) -> _Pair:
        return _Pair(rearrange(*(part.array for part in parts)), None, _earliest(parts))

    def decide(self, predicate: _Pair) -> int | None:
        return Rule().decide(predicate.array)


class _AgainstWider(_Paired):
    def __init__(self, tolerance: float, wide: np.dtype) -> None:
        self.tolerance, self.wide = tolerance, wide

    def constant(self, array: Any) -> _Pair:
        return _Pair(array, widen(array, self.wide))

    def move(self, rearrange: Callable[..., Any], parts: list[_Pair]) -> _Pair:
        other = rearrange(*(part.other for part in parts))
        return super().move(rearrange, parts)._replace(other=other)

    def apply(self, step: HostStep, inputs: list[_Pair]) -> list[_Pair]:
        own = step.run([x.array for x in inputs])
        wide = (widen(x, self.wide) for x in step.run([x.other for x in inputs], self.wide))
        return [_paired(step, inputs, x, y, self.tolerance) for x, y in zip(own, wide, strict=True)]


class _AgainstCompiled(_Paired):
    def __init__(self, judge: _Judge, taps: Iterator[_Tap]) -> None:
        self.judge, self.taps = judge, taps

    def apply(self, step: HostStep, inputs: list[_Pair]) -> list[_Pair]:
        both = zip(step.run([x.array for x in inputs]), next(self.taps), strict=True)
        allowed = lambda x: self.judge.tolerance([step.path], x)
        pair = lambda x, y: _Pair(x) if y is None else _paired(step, inputs, x, y, allowed(x))
        return [pair(x, y)._replace(other=None) for x, y in both]


class _Recorder(Rule[jax.Array, HostStep]):
    """Notes the way that a run takes through branches and loops."""

    def __init__(self) -> None:
        self.choices: list[int | None] = []

    def decide(self, predicate: jax.Array) -> int | None:
        self.choices.append(super().decide(predicate))
        return self.choices[-1]


class _Following(Rule[jax.Array, HostStep]):
    """Takes the recorded way, so that it can run under `jit`."""

    def __init__(self, choices: Sequence[int | None]) -> None:
        self.choices = iter(choices)

    def decide(self, predicate: jax.Array) -> int | None:
        return next(self.choices)


def _taps(call: Call, choices: Sequence[int | None], sizes: Sequence[int]) -> Iterator[_Tap]:
    """Each operation's results as a compiled program computes them, a span at a time."""

    def tapped(inputs: Arrays, consts: Arrays, start: int, stop: int) -> list[_Tap]:
        steps = Replay(call.with_values(inputs, consts), _Following(choices))
        span = itertools.islice(steps, start, stop)
        return [[x if is_numeric(x) else None for x in results] for _, results in span]

    start, totals = 0, np.cumsum([0, *sizes])
    while start < len(sizes):
        stop = max(start + 1, int(np.searchsorted(totals, totals[start] + _TAP_BYTES, "right")) - 1)
        run = jax.jit(functools.partial(tapped, start=start, stop=stop))
        yield from run(call.inputs, call.jaxpr.consts)
        start = stop
