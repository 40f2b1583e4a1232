"""`diagnose`: one call that names the line at fault, and says what it costs."""

from fp8debug.debug.calls import checked
from fp8debug.debug.diagnosis.call import DiagnosedCall
from fp8debug.debug.diagnosis.checks import run_checks
from fp8debug.debug.rounding.limits import FEWEST_RUNS
from fp8debug.display import progress_bar
from fp8debug.findings import Findings
from fp8debug.program.call import Function
from fp8debug.program.matmuls.parameters import Argnums


def diagnose(
    fn: Function,
    *args: object,
    ignore: str | None = None,
    runs: int | None = None,
    progress: bool = True,
    params_argnum: Argnums | None = 0,
    params: object = None,
) -> Findings:
    """Finds the precision faults of one call of a model, a loss or a whole train step.

    It looks for a NaN or an Inf, also one that the step swallows; the rounding that costs an output
    its accuracy; updates that are rounded away; casts that clip or flush; padding that sets a
    scale; and weights that have lost theirs. A loss is differentiated, so that its gradient is
    checked too. The arguments are left as they were.

    Args:
        fn: The function. It may be jitted, sharded or differentiated.
        *args: Its arguments. Real ones are best: most faults depend on the values.
        ignore: A regular expression for the paths of outputs that are not to be checked.
        runs: How many runs the search for roundings may make before it confirms what it has.
            By default from 16 for a large function to 200 for a small one.
        progress: Whether to show a progress bar, if standard error is a terminal or a notebook.
        params_argnum: Which arguments hold the weights, after which layers are named, as in
            `fd.sites`.
        params: The weights themselves, if the function closes over them.

    Returns:
        The `Findings`, worst first. Their `notes` say what was not checked.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> (found,) = fd.diagnose(lambda w: w - 1e-3, jnp.ones(8, jnp.bfloat16))
        >>> found.kind, found.argument, found.size
        ('lost_update', 'args[0]', 1.0)
    """
    if runs is not None and (not isinstance(runs, int) or runs < 1):
        raise ValueError(f"runs is a whole number from 1 up, not {runs!r}.")
    with progress_bar("Diagnosing", (runs or FEWEST_RUNS) + 8, progress) as advance:
        call = checked(DiagnosedCall.traced(fn, args, ignore), params_argnum, params, "diagnose")
        call, notes = call.differentiated()
        diagnosis, _ = run_checks(call, runs, advance)
    return Findings(diagnosis.findings, notes + diagnosis.notes)
