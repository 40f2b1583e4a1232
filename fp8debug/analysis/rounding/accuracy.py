"""`check_accuracy`: eager against compiled, and a function's own precision against a higher one."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug import compat
from fp8debug.analysis.replay import Done, Observer, Step, Subject, canonical, replay
from fp8debug.analysis.rounding.agreement import Accuracy, Agreement, Divergence, OutputError
from fp8debug.analysis.rounding.errors import masked
from fp8debug.analysis.rounding.evaluate import bits
from fp8debug.analysis.rounding.precision import in_full_precision, operand_eps
from fp8debug.analysis.rounding.trials import nudged
from fp8debug.ir import retype, values, walker
from fp8debug.ir.graph import CONSTANT, Node
from fp8debug.ir.program import trace
from fp8debug.matmuls.leaves import Argnums

_TAP_BYTES = 1 << 28  # how much of a compiled run's intermediates is held at once


def check_accuracy(
    fn: Callable[..., Any],
    *args: Any,
    tolerance: float | None = None,
    params_argnum: Argnums | None = 0,
    params: Any = None,
) -> Accuracy:
    """Compares a function's eager run with its compiled run, and with one in a wider dtype.

    Args:
        fn: The function.
        *args: Its arguments.
        tolerance: The relative L2 error that a value may have. By default it is half the digits
            of the narrowest float that the value went through: 3.5e-4 for float32, 0.031 for
            float16 and 0.088 for bfloat16. A float32 matmul counts as the format that it
            multiplies in, such as TF32 on a GPU.
        params_argnum: Which arguments hold the weights, after which layers are named, as in
            `fd.sites`.
        params: The weights themselves, if the function closes over them.

    Returns:
        An `Accuracy`, with each output's error and the first operation that diverges.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> variance = lambda x: (x * x).mean() - x.mean() ** 2
        >>> found = fd.check_accuracy(variance, jnp.array([1e4, 10001.0]))
        >>> found.ok, found.precision.first.primitive
        (False, 'sub')
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance is a relative error from 0 up, not {tolerance!r}.")
    program = trace(fn, args)
    values.check_concrete(program, "check_accuracy")
    subject = Subject.of(program, params_argnum, params)
    judge = _Judge(subject, tolerance)
    recorder = _Recorder()
    eager = replay(subject, recorder)
    whole = lambda *inputs: walker.walk(program.jaxpr, inputs, lambda _, e, xs: compat.bind(e, xs))
    compiled = judge.compare(
        "Compiled against eager",
        *(jax.jit(whole)(*program.inputs), eager),
        lambda: replay(subject, _AgainstCompiled(judge, _taps(subject, recorder))),
    )
    precision = None
    if (narrowest := min(judge.bits, default=32)) < 64:
        dtype = np.dtype(np.float32 if narrowest < 32 else np.float64)
        inputs = [canonical(array) for array in program.inputs]
        with jax.enable_x64(True) if narrowest == 32 else contextlib.nullcontext():
            reference = replay(subject, _Widener(dtype), inputs)
            precision = judge.compare(
                f"Own precision against {dtype}",
                *(eager, reference),
                lambda: replay(subject, _AgainstWider(judge, dtype), inputs),
            )
            if any(map(_narrow_constants, subject.graph.nodes.values())):
                moved = judge.errors(replay(subject, _Nudger(dtype), inputs), reference)
                pairs = zip(precision.outputs, moved, strict=True)
                outputs = (dataclasses.replace(o, doubt=doubt) for o, (doubt, _) in pairs)
                precision = dataclasses.replace(precision, outputs=tuple(outputs))
    bad = (path for path, x in zip(judge.paths, eager, strict=True) if not values.all_finite(x))
    return Accuracy(compiled, precision, tuple(bad))


class _Pair(NamedTuple):
    array: Any
    other: Any = None
    blame: Divergence | None = None  # where its error began, while it is beyond the tolerance


class _Judge:
    """Knows how much error each value may have."""

    def __init__(self, subject: Subject, tolerance: float | None) -> None:
        self.graph, self.fixed = subject.graph, tolerance
        self.paths = values.output_paths(subject.program)
        nodes = self.graph.nodes
        self.bits = {jnp.finfo(dtype).bits for node in nodes.values() for dtype in node.floats}
        self.matmul_eps = max((operand_eps(node.eqn) for node in nodes.values()), default=0.0)
        spacings = {
            path: max([operand_eps(node.eqn), *(float(jnp.finfo(d).eps) for d in node.floats)])
            for path, node in nodes.items()
        }
        self.tolerances = {
            path: math.sqrt(eps)
            for eps in sorted(set(spacings.values()))
            for path in self.graph.downstream(p for p in nodes if spacings[p] == eps)
        }

    def noise(self, array: Any) -> float:
        return min(32 * max(float(jnp.finfo(array.dtype).eps), self.matmul_eps), 0.02)

    def tolerance(self, paths: Any, array: Any) -> float:
        if self.fixed is not None:
            return self.fixed
        found = (self.tolerances.get(path, 0.0) for path in paths)
        return max(found, default=0.0) if values.is_inexact(array) else 0.0

    def errors(self, tested: list[Any], reference: list[Any]) -> Iterator[tuple[float, float]]:
        gradients = [i for i, s in enumerate(self.graph.results) if s & self.graph.transposed]
        largest = max((_rms(reference[i]) for i in gradients), default=0.0)
        for i, (x, y) in enumerate(zip(tested, reference, strict=True)):
            # A gradient that is zero on paper is all rounding noise, which is no finding.
            is_noise = i in gradients and values.is_inexact(y) and _rms(y) < self.noise(y) * largest
            yield _errors(x, y, largest if is_noise else 0.0)

    def compare(
        self, title: str, tested: list[Any], reference: list[Any], rerun: Callable[[], list[_Pair]]
    ) -> Agreement:
        tested = [canonical(array) for array in tested]
        measured = zip(
            self.paths, tested, self.errors(tested, reference), self.graph.results, strict=True
        )
        outputs = [
            OutputError(path, str(x.dtype), *errors, self.tolerance(sources, x))
            for path, x, errors, sources in measured
        ]
        if all(output.ok for output in outputs):
            return Agreement(title, tuple(outputs), None)
        pairs = zip(rerun(), outputs, strict=True)
        return Agreement(title, tuple(outputs), _earliest([x for x, o in pairs if not o.ok]))

    def pair(self, step: Step, inputs: list[_Pair], array: Any, other: Any) -> _Pair:
        error, tolerance = _errors(array, other)[0], self.tolerance([step.path], array)
        if error <= tolerance:
            return _Pair(array, other)
        return _Pair(
            array, other, _earliest(inputs) or Divergence(*step.fields(), error, tolerance)
        )


def _earliest(pairs: Sequence[_Pair]) -> Divergence | None:
    return min((x.blame for x in pairs if x.blame), key=lambda op: op.number, default=None)


def _exact(array: Any) -> np.ndarray:
    if not values.is_numeric(array):  # keys, Refs and tokens
        return np.zeros(0)
    return np.asarray(array).astype(complex if np.iscomplexobj(array) else float)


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


class _Widener(Observer[Any]):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype

    def constant(self, array: Any) -> Any:
        return retype.cast(array, self.dtype)

    def apply(self, step: Step, inputs: list[Any]) -> list[Any]:
        if (eqn := in_full_precision(step.node.eqn)) is step.node.eqn:
            return [retype.cast(array, self.dtype) for array in step.run(inputs, self.dtype)]

        def multiply(*operands: Any) -> list[Any]:
            return retype.bind_as(eqn, operands, self.dtype)

        for _ in range(step.depth):  # Each shard multiplies by itself.
            multiply = jax.vmap(multiply)
        return multiply(*inputs)


class _Nudger(_Widener):
    """Also moves each 16-bit constant by as much as its own cast may have."""

    def apply(self, step: Step, inputs: list[Any]) -> list[Any]:
        narrow = _narrow_constants(step.node)
        moved = [nudged(x, narrow[i]) if i in narrow else x for i, x in enumerate(inputs)]
        return super().apply(step, moved)


def _narrow_constants(node: Node) -> dict[int, np.dtype]:
    avals: list[Any] = [atom.aval for atom in node.eqn.invars]
    kinds = ({source[0] for source in sources} for sources in node.operands)
    constants = (i for i, kind in enumerate(kinds) if kind == {CONSTANT})
    return {i: avals[i].dtype for i in constants if bits(avals[i]) == 16}


class _Paired(Observer[_Pair]):
    """Runs the function as it is, with another run's value beside each of its own."""

    def constant(self, array: Any) -> _Pair:
        return _Pair(array)

    def move(self, rearrange: Callable[..., Any], parts: list[_Pair]) -> _Pair:
        return _Pair(rearrange(*(part.array for part in parts)), None, _earliest(parts))

    def decide(self, value: _Pair) -> int | None:
        return super().decide(value.array)


class _AgainstWider(_Paired):
    def __init__(self, judge: _Judge, dtype: Any) -> None:
        self.judge, self.wider = judge, _Widener(dtype)

    def constant(self, array: Any) -> _Pair:
        return _Pair(array, self.wider.constant(array))

    def move(self, rearrange: Callable[..., Any], parts: list[_Pair]) -> _Pair:
        other = rearrange(*(part.other for part in parts))
        return super().move(rearrange, parts)._replace(other=other)

    def apply(self, step: Step, inputs: list[_Pair]) -> list[_Pair]:
        own = step.run([x.array for x in inputs])
        wide = self.wider.apply(step, [x.other for x in inputs])
        return [self.judge.pair(step, inputs, *both) for both in zip(own, wide, strict=True)]


class _AgainstCompiled(_Paired):
    def __init__(self, judge: _Judge, taps: Iterator[list[Any]]) -> None:
        self.judge, self.taps = judge, taps

    def apply(self, step: Step, inputs: list[_Pair]) -> list[_Pair]:
        both = zip(step.run([x.array for x in inputs]), next(self.taps), strict=True)
        pair = lambda x, y: _Pair(x) if y is None else self.judge.pair(step, inputs, x, y)
        return [pair(x, y)._replace(other=None) for x, y in both]


class _Recorder(Observer[Any]):
    """Notes the way that a run takes through branches and loops, and its results' sizes."""

    def __init__(self) -> None:
        self.choices: list[int | None] = []
        self.sizes: list[int] = []

    def apply(self, step: Step, inputs: list[Any]) -> list[Any]:
        outputs = step.run(inputs)
        self.sizes.append(sum(x.nbytes for x in outputs if values.is_numeric(x)))
        return outputs

    def decide(self, value: Any) -> int | None:
        self.choices.append(super().decide(value))
        return self.choices[-1]


class _Tapper(Observer[Any]):
    """Under `jit`: takes the recorded way, and keeps the results of a span of operations."""

    def __init__(self, choices: Sequence[int | None], span: range) -> None:
        self.choices, self.span = iter(choices), span
        self.kept: list[list[Any]] = []

    def apply(self, step: Step, inputs: list[Any]) -> list[Any]:
        outputs = step.run(inputs)
        if step.number in self.span:
            self.kept.append([x if values.is_numeric(x) else None for x in outputs])
        if step.number == self.span[-1]:
            raise Done
        return outputs

    def decide(self, value: Any) -> int | None:
        return next(self.choices)


def _taps(subject: Subject, recorder: _Recorder) -> Iterator[list[Any]]:
    """Each operation's results as a compiled program computes them, a span at a time."""
    start, totals = 0, np.cumsum([0, *recorder.sizes])
    while start < len(recorder.sizes):
        stop = max(start + 1, int(np.searchsorted(totals, totals[start] + _TAP_BYTES, "right")) - 1)

        def tapped(*inputs: Any, span: range = range(start, stop)) -> list[list[Any]]:
            tapper = _Tapper(recorder.choices, span)
            with contextlib.suppress(Done):
                replay(subject, tapper, inputs)
            return tapper.kept

        yield from jax.jit(tapped)(*subject.program.inputs)
        start = stop
