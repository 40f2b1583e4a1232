"""Real steps of training, to choose among plans that estimates cannot tell apart."""

import copy
import math
import warnings
from collections.abc import Sequence

import jax
import numpy as np

from fp8debug.config.rules import Config
from fp8debug.planning.arguments import Batch
from fp8debug.program.call import Call, Function
from fp8debug.program.ir.dtypes import is_float
from fp8debug.program.ir.tracing import is_nnx_object
from fp8debug.program.matmuls.parameters import Argnums
from fp8debug.program.processes import on_host
from fp8debug.program.states import find_states
from fp8debug.watch.api import collect


def check(fn: Function, state: object, batch: Batch) -> None:
    """Refuses a function that cannot be run step after step, before any time is spent."""
    call = Call.of(fn, (state, *batch))
    _state_and_loss(call.signature.result, state, bool(call.signature.changed))
    graph, returned = call.graph, len(jax.tree.leaves(call.signature.result))
    for carry in (carry for carry in find_states(call) if carry.output < returned):
        name = call.arguments[carry.argument]
        if graph.results[carry.output] & graph.optimizer and not name.startswith("args[0]"):
            raise TypeError(
                f"The step updates {name}, and a trial carries only the first argument from step "
                "to step. Put the optimizer's state there too, as in (params, opt_state)."
            )


def late_loss(
    fn: Function, state: object, batches: Sequence[Batch], config: Config, argnum: Argnums
) -> float:
    """The mean loss of the later half of the steps. The caller's state stays as it is."""
    train, losses = collect(fn, config, argnum), []
    state, batches = copy.deepcopy((state, batches))  # They may share an NNX optimizer.
    fresh = lambda x: x if is_nnx_object(x) else copy.deepcopy(x)  # An array may be donated.
    with warnings.catch_warnings():  # What cannot be quantized has been said.
        warnings.filterwarnings("ignore", module="fp8debug")
        for step, own in enumerate(batches):
            batch = jax.tree.map(fresh, own, is_leaf=is_nnx_object)
            state, loss = _state_and_loss(train(state, *batch, step=step)[0], state, True)
            losses.append(loss)
    mean = float(np.mean(on_host(losses[len(losses) // 2 :]), dtype=float))
    return mean if math.isfinite(mean) else math.inf


def _state_and_loss(result: object, state: object, is_in_place: bool) -> tuple[object, object]:
    """The part of a step's result that is like its state, and the scalar beside that."""
    parts = list(result) if isinstance(result, tuple | list) else [result]
    is_state = lambda part: jax.tree.structure(part) == jax.tree.structure(state)
    if new := [i for i, part in enumerate(parts) if is_state(part)]:
        state = parts.pop(new[0])
    leaves = jax.tree.leaves_with_path(parts)
    scalars = {jax.tree_util.keystr(k): x for k, x in leaves if is_float(x) and not x.shape}
    named = [x for path, x in scalars.items() if path.endswith(("['loss']", ".loss"))]
    if not (new or is_in_place) or len(losses := named or [*scalars.values()]) != 1:
        raise TypeError(
            "trial_steps needs a train step of (state, *batch) that returns (new state, loss). The "
            "loss may be the entry 'loss' of its metrics, and NNX objects may change in place."
        )
    return state, losses[0]
