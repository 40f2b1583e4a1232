"""`diagnose`: one call that names the line at fault, and says what it costs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal, SupportsFloat

from fp8debug import compat
from fp8debug.debug.calls import checked
from fp8debug.debug.diagnosis.call import DiagnosedCall
from fp8debug.debug.diagnosis.checks import run_checks
from fp8debug.debug.diagnosis.trying import cures
from fp8debug.debug.rounding.errors import Metric
from fp8debug.debug.rounding.limits import ERROR, FEWEST_RUNS
from fp8debug.display import progress_bar
from fp8debug.findings import Finding, Findings
from fp8debug.messages import check_name, plural
from fp8debug.program.call import Function
from fp8debug.program.matmuls.parameters import Argnums


def diagnose(
    fn: Function,
    *args: object,
    ignore: str | None = None,
    metric: Callable[..., SupportsFloat] | None = None,
    limit: float | None = None,
    device: Literal["cpu", "gpu", "tpu"] | None = None,
    runs: int | None = None,
    progress: bool = True,
    params_argnum: Argnums | None = 0,
    params: object = None,
) -> Findings:
    """Finds the precision faults of one call of a model, a loss or a train step, and their cures.

    It looks for a NaN or an Inf, also one that the step swallows; the rounding that costs an output
    its accuracy; updates that are rounded away; state that drifts; quantizers that clip, flush,
    truncate, wrap or come back wrong; noise of 16 bits; and weights that have lost their scale. A
    loss is differentiated, so that its gradient is checked too. The arguments are left as they
    were, even if the function donates them.

    Args:
        fn: The function. It may be jitted, sharded or differentiated.
        *args: Its arguments. Real ones are best: most faults depend on the values.
        ignore: A regular expression for the paths of outputs that are not to be checked.
        metric: Your own measure of what a rounding costs: `metric(got, reference)` takes two
            results of `fn`, with concrete arrays, and returns a number that is 0 for no harm. A
            loss is then not differentiated.
        limit: How much of `metric` is too much. By default 0.02.
        device: Where the function is to run, if not here. A float32 matmul at default precision
            multiplies TF32 on a "gpu" and bfloat16 on a "tpu"; that is imitated, and can be blamed.
        runs: How many runs the search for roundings may make before it confirms what it has.
            By default from 16 for a large function to 200 for a small one.
        progress: Whether to show a progress bar, if standard error is a terminal or a notebook.
        params_argnum: Which arguments hold the weights, after which layers are named, as in
            `fd.sites`.
        params: The weights themselves, if the function closes over them.

    Returns:
        The `Findings`, worst first. Each has the `cure` that `fd.fix` applies, if one worked. Their
        `notes` say what was not checked.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> (found,) = fd.diagnose(lambda w: w - 1e-3, jnp.ones(8, jnp.bfloat16))
        >>> found.kind, found.argument, found.size
        ('lost_update', 'args[0]', 1.0)
    """
    if runs is not None and (not isinstance(runs, int) or runs < 1):
        raise ValueError(f"runs is a whole number from 1 up, not {runs!r}.")
    if device is not None:
        check_name("device", device, ("cpu", "gpu", "tpu"))
    bar = progress_bar("Diagnosing", (runs or FEWEST_RUNS) + 8, progress)
    with bar as advance, compat.numbers_as_written():
        own = checked(DiagnosedCall.traced(fn, args, ignore), params_argnum, params, "diagnose")
        own = dataclasses.replace(own, device=device, metric=_metric(own, metric, limit))
        call, notes = own.differentiated()
        diagnosis, readings = run_checks(call, runs, advance)
        tried = cures(own, readings, diagnosis.proposals)
    found = tuple(dataclasses.replace(f, cure=tried.get(f)) for f in diagnosis.findings)
    notes += ("Each cure's figure is with the other cures too.",) * (len(tried) > 1)
    return Findings(found, notes + diagnosis.notes, _verdict(found))


def _metric(
    call: DiagnosedCall, function: Callable[..., SupportsFloat] | None, limit: float | None
) -> Metric | None:
    if function is None and limit is None:
        return None
    if not callable(function):
        raise TypeError(f"limit= goes with metric=, a function of two results, not {function!r}.")
    if limit is not None and not limit > 0:
        raise ValueError(f"limit must be more than 0, not {limit!r}.")
    return Metric(function, limit or ERROR["value"], call.signature.result)


def _verdict(found: Sequence[Finding]) -> str:
    if not found:
        return ""
    cured = sum(bool(finding.cure and not finding.cure.needs_edit) for finding in found)
    share = "it" if cured == len(found) == 1 else "all" if cured == len(found) else cured
    by_fix = f" fd.fix(fn, findings) cures {share}." if cured else ""
    return f"{len(found)} {plural('finding', len(found))}.{by_fix}"
