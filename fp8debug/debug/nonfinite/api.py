"""`find_nonfinite`: the earliest operation whose NaN or Inf reaches an output."""

import dataclasses
import math
from collections.abc import Collection

import jax
import jax.numpy as jnp

from fp8debug.compat import Arrays
from fp8debug.debug import arrays
from fp8debug.debug.calls import check_checkable, check_concrete, watched_outputs, with_weights
from fp8debug.debug.nonfinite.blame import Birth, Blame, Key
from fp8debug.debug.nonfinite.origin import NonFiniteOrigin, in_array
from fp8debug.program.call import Call, Function
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import canonical
from fp8debug.program.matmuls.parameters import Argnums
from fp8debug.program.stepping import Replay


def find_nonfinite(
    fn: Function,
    *args: object,
    ignore: str | None = None,
    params_argnum: Argnums | None = 0,
    params: object = None,
) -> NonFiniteOrigin | None:
    """Finds the earliest operation whose NaN or Inf reaches an output.

    One that is masked or absorbed on its way is no origin. The arguments are left as they were:
    nothing is donated, and NNX objects are not updated.

    The function first runs as it is written, so one that is not jitted is judged op by op. If an
    output is bad, it is replayed one operation at a time, and callbacks and `jax.debug.print` run
    again. A primitive that holds code of its own, such as `pallas_call` or a linear solve, is one
    operation. So is a branch or a loop in a `shard_map` once the shards disagree about it. A
    closed-over `jax.Ref` is refused.

    Args:
        fn: The function. It may be jitted, sharded or differentiated.
        *args: Its arguments.
        ignore: A regular expression for the paths of outputs that may be non-finite on purpose.
        params_argnum: Which arguments hold the weights, after which layers are named, as in
            `fd.sites`.
        params: The weights themselves, if the function closes over them.

    Returns:
        A `NonFiniteOrigin`, or None when every output is finite.

    Raises:
        ValueError: If JAX computes none of the outputs, so that there is nothing to check.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> origin = fd.find_nonfinite(lambda x: jnp.log(x).sum(), jnp.array([1.0, -1.0]))
        >>> origin.primitive, origin.index, origin.cause
        ('log', (1,), 'log of a negative number')
    """
    # Python's numbers are static, which would hide that the NaN was an argument.
    is_bad = lambda leaf: isinstance(leaf, float) and not math.isfinite(leaf)
    if any(map(is_bad, jax.tree.leaves(args))):
        args = jax.tree.map(lambda leaf: jnp.asarray(leaf) if is_bad(leaf) else leaf, args)
    check_concrete(call := Call.of(fn, args), "find_nonfinite")
    watched = watched_outputs(call.outputs, ignore)
    outputs = call.execute()
    _ = call.graph  # while the device works
    if symptom := first_symptom(outputs, watched):
        del outputs  # The replay needs the room.
        return locate(with_weights(call, params_argnum, params), watched, symptom)
    check_checkable(call, watched)
    return None


def first_symptom(outputs: Arrays, watched: dict[int, str]) -> NonFiniteOrigin | None:
    """The first bad output, as the answer to give if a replay does not fail."""
    for i, path in watched.items():
        if not arrays.all_finite(output := canonical(outputs[i])):
            return dataclasses.replace(in_array(output, arrays.nonfinite(output)), output=path)
    return None


def locate(call: Call, watched: dict[int, str], symptom: NonFiniteOrigin) -> NonFiniteOrigin:
    """Replays a call that is known to fail."""
    whole = {output: i for i in watched if (output := call.graph.whole_results[i])}
    if not (reached := _first_birth(call, whole, watched)):
        return symptom
    birth, output = reached
    if birth.account is None:
        cause, remedy = "the function returns it as it is", "ignore= an output that holds it."
        return dataclasses.replace(symptom, kind="constant", cause=cause, remedy=remedy)
    return dataclasses.replace(birth.account, output=watched[output])


def locate_within(call: Call, paths: Collection[Path]) -> NonFiniteOrigin | None:
    """The origin of a bad value in the results of these operations, wherever it goes from there."""
    nodes = call.graph.nodes
    results = {(p, i): 0 for p in paths if p in nodes for i in range(len(nodes[p].eqn.outvars))}
    reached = _first_birth(call, results, ())
    return reached[0].account if reached else None


def _first_birth(
    call: Call, whole: dict[tuple[Path, int], int], watched: Collection[int]
) -> tuple[Birth, int] | None:
    masks: set[Key] = set()

    def follow(alone: Key | None = None) -> tuple[Birth, int] | None:
        blame = Blame(call, whole, () if alone else masks, alone)
        replay = Replay(call, blame)
        if not any(blame.is_settled for _ in replay):
            for i in watched:
                blame.note_output(replay.outputs[i], i)
        return blame.reached

    while reached := follow():
        birth, _ = reached
        # An Inf that met another bad value may have been harmless by itself, as a mask is.
        if birth.met_another and not birth.is_nan and birth.key not in masks and not birth.is_mask:
            alone = follow(alone=birth.key)
            if not alone or alone[0].is_mask:
                masks.add(birth.key)
                continue
        return reached
    return None
