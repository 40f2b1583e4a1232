"""`check_accuracy`: eager against compiled, and a function's own precision against a higher one."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.compat import Arrays
from fp8debug.debug import arrays
from fp8debug.debug.accuracy.agreement import Accuracy, Agreement, OutputError
from fp8debug.debug.accuracy.divergence import Leading, differences, exact, first_divergence
from fp8debug.debug.calls import check_checkable, checked
from fp8debug.debug.diagnosis.call import DiagnosedCall
from fp8debug.debug.diagnosis.checks import Diagnosis, run_checks
from fp8debug.debug.diagnosis.targets import trials_of
from fp8debug.debug.rounding import limits
from fp8debug.debug.rounding.reference import Reference
from fp8debug.debug.rounding.reruns import Rerun
from fp8debug.debug.rounding.search import Culprit, together
from fp8debug.debug.rounding.trials import Trials
from fp8debug.numerics.measures import finite, rms
from fp8debug.program.call import Call, Function
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import canonical, is_inexact, is_numeric
from fp8debug.program.ir.graph import Graph
from fp8debug.program.ir.precision import operand_eps, spacings
from fp8debug.program.matmuls.parameters import Argnums
from fp8debug.program.stepping import Replay

_Tap = list[jax.Array | None]  # an operation's results in a compiled run
_TAP_BYTES = 1 << 28  # how much of a compiled run's intermediates is held at once


def check_accuracy(
    fn: Function,
    *args: object,
    tolerance: float | None = None,
    params_argnum: Argnums | None = 0,
    params: object = None,
    ignore: str | None = None,
) -> Accuracy:
    """Compares a function's eager run with its compiled run, and with one in a wider dtype.

    The second comparison is that of `diagnose`, so the two give one verdict.

    So a loss's gradient is judged too, a train step is judged by its gradients, and the choices of
    an `argmax` or a `top_k` are held to the reference's and get rows of their own. A float32 matmul
    counts as the format that it multiplies in: by default TF32 on a GPU and bfloat16 on a TPU.
    Bitcasts and kernels keep their dtypes.

    A constant that was rounded to 16 bits before tracing is the same in both runs, so the reference
    runs once more with each moved by half a step. If that moves an output by more than its
    tolerance (`.doubt`), the comparison says "cannot tell", and is not `ok`.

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
    own = checked(DiagnosedCall.traced(fn, args, ignore), params_argnum, params, "check_accuracy")
    compiled, nonfinite = _against_eager(own, tolerance)
    call, _ = own.differentiated()
    if tolerance is None:
        diagnosis, readings = run_checks(call)
        trials = readings.trials
    else:
        check_checkable(call, call.watched)
        diagnosis, trials = Diagnosis(), trials_of(call, {}, on_run=lambda: None)
    precision = None
    if own.graph.where(lambda node: any(jnp.finfo(dtype).bits < 64 for dtype in node.floats)):
        precision = _against_reference(own, trials, diagnosis.culprits, tolerance)
    return Accuracy(compiled, precision, nonfinite, diagnosis.findings)


def compiled_against_eager(
    fn: Function,
    *args: object,
    tolerance: float | None = None,
    params_argnum: Argnums | None = 0,
    params: object = None,
) -> Agreement:
    """The first comparison of `check_accuracy` alone."""
    call = checked(Call.of(fn, args), params_argnum, params, "check_accuracy")
    return _against_eager(call, tolerance)[0]


def _against_reference(
    own: Call, trials: Trials, culprits: Sequence[Culprit], tolerance: float | None
) -> Agreement:
    call, choices = trials.call, len(trials.names) - len(trials.targets)
    errors, doubts, allowed = together(trials, culprits)
    allowed = allowed if tolerance is None else np.full_like(allowed, tolerance)
    dtypes = [str(call.jaxpr.out_avals[target.output].dtype) for target in trials.targets]
    largest = [worst for _, worst in map(differences, *trials.outputs(trials.as_written))]
    figures = errors.tolist(), largest + [math.nan] * choices, allowed.tolist(), doubts.tolist()
    rows = tuple(map(OutputError, trials.names, dtypes + ["choices"] * choices, *figures))
    pairs = zip(trials.targets, rows, strict=False)
    failed = {target.output: row.tolerance for target, row in pairs if row.error > row.tolerance}
    first = None
    if failed:
        reference, least, rule = trials.reference, min(failed.values()), Leading()
        # Where it can, it numbers the operations as `trace_ops` does: without the added gradient.
        if call.gradients and min(failed) < len(own.outputs):
            call, reference = own, dataclasses.replace(Reference.of(own), dtype=trials.wide)
        call = call.with_values([canonical(array) for array in call.inputs])
        with reference.context():
            wide = reference.following(call, rule.decisions)
            first = first_divergence(Replay(call, rule), wide, lambda *_: least, failed)
    return Agreement(f"Own precision against {trials.wide}", rows, first)


def _against_eager(call: Call, tolerance: float | None) -> tuple[Agreement, tuple[str, ...]]:
    """The comparison, and the outputs that are not finite in the eager run."""
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance is a relative error from 0 up, not {tolerance!r}.")
    spacing = spacings(call.graph)

    def allowed(paths: Iterable[Path], array: jax.Array) -> float:
        if tolerance is not None:
            return tolerance
        found = (math.sqrt(spacing.get(path, 0.0)) for path in paths)
        return max(found, default=0.0) if is_inexact(array) else 0.0

    replay = Replay(call, rule := Leading())
    sizes = [sum(x.array.nbytes for x in results if is_numeric(x.array)) for _, results in replay]
    eager = [output.array for output in replay.outputs]
    whole = jax.jit(lambda inputs, consts: call.with_values(inputs, consts).run())
    tested = whole(call.inputs, call.jaxpr.consts)
    errors = map(differences, tested, eager, _floors(call.graph, eager))
    outputs = tuple(
        OutputError(path, str(x.dtype), *figures, allowed(sources, x))
        for path, x, figures, sources in zip(
            call.outputs, tested, errors, call.graph.results, strict=True
        )
    )
    first = None
    if failed := [i for i, output in enumerate(outputs) if not output.ok]:
        taps = _taps(call, rule.decisions, sizes)
        first = first_divergence(Replay(call, Leading()), lambda _: next(taps), allowed, failed)
    nonfinite = arrays.not_finite(call.outputs, eager)
    return Agreement("Compiled against eager", outputs, first), nonfinite


def _floors(graph: Graph, outputs: Arrays) -> Iterator[float]:
    """A gradient that is zero on paper is all rounding noise, so it is held against the largest."""
    gradients = (i for i, sources in enumerate(graph.results) if sources & graph.transposed)
    sizes = {i: float(rms(finite(exact(outputs[i])))) for i in gradients}
    largest = max(sizes.values(), default=0.0)
    matmul_eps = max((operand_eps(n.eqn, graph.device) for n in graph.nodes.values()), default=0.0)
    for i, array in enumerate(outputs):
        eps = max(float(jnp.finfo(array.dtype).eps), matmul_eps) if is_inexact(array) else 0.0
        noise = min(limits.NOISE_STEPS * eps, limits.NOISE) * largest
        yield largest if sizes.get(i, math.inf) < noise else 0.0


def _taps(call: Call, decisions: Sequence[int | None], sizes: Sequence[int]) -> Iterator[_Tap]:
    """Each operation's results as a compiled program computes them, a span at a time."""

    def tapped(inputs: Arrays, consts: Arrays, start: int, stop: int) -> list[_Tap]:
        steps = Replay(call.with_values(inputs, consts), Rerun(decisions=iter(decisions)))
        span = itertools.islice(steps, start, stop)
        return [[x if is_numeric(x) else None for x in results] for _, results in span]

    start, totals = 0, np.cumsum([0, *sizes])
    while start < len(sizes):
        stop = max(start + 1, int(np.searchsorted(totals, totals[start] + _TAP_BYTES, "right")) - 1)
        run = jax.jit(functools.partial(tapped, start=start, stop=stop))
        yield from run(call.inputs, call.jaxpr.consts)
        start = stop
