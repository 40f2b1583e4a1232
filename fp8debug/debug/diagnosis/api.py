"""`diagnose`: one call that names the line at fault, and says what it costs."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from fp8debug import compat
from fp8debug.debug.calls import examined
from fp8debug.debug.diagnosis import state
from fp8debug.debug.diagnosis.checks import FEWEST_RUNS, Diagnosis
from fp8debug.debug.diagnosis.words import at
from fp8debug.display import progress_bar
from fp8debug.findings import Findings
from fp8debug.program.call import Call
from fp8debug.program.derivative import with_gradients
from fp8debug.program.ir import retype
from fp8debug.program.ir.dtypes import is_float, is_narrow
from fp8debug.program.ir.graph import Node
from fp8debug.program.ir.primitives import MATMULS, Nature, nature_of
from fp8debug.program.ir.tracing import is_nnx_object
from fp8debug.program.matmuls.parameters import Argnums


def diagnose(
    fn: Callable[..., Any],
    *args: Any,
    ignore: str | None = None,
    runs: int | None = None,
    progress: bool = True,
    params_argnum: Argnums | None = 0,
    params: Any = None,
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
        call, notes = examine(fn, args, params_argnum, params, "diagnose")
        diagnosis = Diagnosis(call, ignore, advance)
        found = diagnosis.run(runs)
    notes += [*diagnosis.notes, *_blind_spots(call, diagnosis.states)]
    return Findings(found, tuple(notes))


def examine(
    fn: Callable[..., Any],
    args: Sequence[Any],
    params_argnum: Argnums | None,
    params: Any,
    caller: str,
) -> tuple[Call, list[str]]:
    """The call, with its gradient if it is a loss; and notes."""
    args = jax.tree.map_with_path(_as_traced_by_jit, tuple(args), is_leaf=is_nnx_object)
    call = examined(fn, args, params_argnum, params, caller)
    weights = ((i, call.inputs[i]) for i in sorted(call.parameters.by_input))
    trained = [i for i, weight in weights if is_float(weight) and not is_narrow(weight)]
    if not trained or not _is_loss(call):
        return call, []
    try:
        return with_gradients(call, trained), []
    except (ValueError, TypeError, NotImplementedError) as error:
        reason = str(error).partition("\n")[0]
        return call, [f"Not checked: the gradient, which JAX cannot take. {reason}"]


def _is_loss(call: Call) -> bool:
    """Whether it makes one number from matmuls, and is not differentiated already."""
    first, graph = call.jaxpr.out_avals[0], call.graph
    has_matmul = any(node.name in MATMULS for node in graph.nodes.values())
    return is_float(first) and first.shape == () and has_matmul and not graph.transposed


def _as_traced_by_jit(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
    """A float in a field is state, such as a new `DynamicScale`'s. Other numbers stay static."""
    is_field = isinstance(path[-1], jax.tree_util.GetAttrKey)
    return (
        np.float32(leaf)
        if isinstance(leaf, float) and (is_field or not math.isfinite(leaf))
        else leaf
    )


def _is_closed(node: Node) -> bool:
    """Whether it computes floats with code that cannot be opened."""
    holds_code = retype.is_fixed(node.eqn) and compat.inner_jaxprs(node.eqn)
    is_foreign = nature_of(node.eqn) is Nature.FOREIGN
    return bool((holds_code or is_foreign) and node.floats and node.eqn.outvars)


def _blind_spots(call: Call, states: Sequence[state.Carry]) -> Iterator[str]:
    graph = call.graph
    for node in graph.nodes.values():
        if node.name == "bitcast_convert_type" and len({"fnuz" in d.name for d in node.floats}) > 1:
            yield (
                f"At {node.source}, FP8 bytes are read in another format. A byte is worth half as "
                "much in FNUZ as in FN; whether the scale makes up for that cannot be checked."
            )
            break
    if idle := [s for s in states if state.is_scaled_by_one(call, s)]:
        yield (
            f"{call.arguments[idle[0].argument]} is multiplied by exactly 1 in 16 bits. If "
            "that is a Python number such as 1 - 1e-4, it was rounded during tracing, and the "
            "decay does nothing. Whether it is cannot be checked."
        )
    if closed := [node for node in graph.nodes.values() if _is_closed(node)]:
        names = ", ".join(dict.fromkeys(node.name for node in closed))
        yield f"Not checked: what happens inside {names}{at(closed[0])}."
    if not graph.transposed:
        yield "Not checked: gradients. Pass a loss or the whole train step for those."
    elif not states:
        yield "Not checked: the optimizer and its state. Pass the whole train step for those."
    yield (
        "Only this call was checked, with these values. For what a narrower dtype would do, use "
        "fd.check_range or fd.sensitivity; for what the compiler changes, fd.check_accuracy."
    )
