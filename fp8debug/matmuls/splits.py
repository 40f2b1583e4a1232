"""Follows which axis of each value a `shard_map`'s mesh axes split.

A type says only that a value differs between shards. To put the shards back together in the right
order, as a block that lies across them needs, one must know along which axis.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from fp8debug.compat import Eqn
from fp8debug.ir import walker
from fp8debug.ir.flow import Flow, Frame, Scope
from fp8debug.ir.primitives import Nature, nature_of
from fp8debug.ir.walker import Control, Path
from fp8debug.matmuls.forms import FORMS, Convolution

# Each mesh axis that is known to split the value, with the value's axis. Of those that split one
# axis, the outermost comes first.
Splits = Mapping[str, int]
_Shape = Sequence[int]


class SplitAxes(Flow[Splits]):
    def __init__(self) -> None:
        self.operands: dict[Path, list[Splits]] = {}

    def constant(self, value: Any) -> Splits:
        return {}

    def either(self, facts: Sequence[Splits], scope: Scope, inputs: list[Splits]) -> Splits:
        return _united(facts)

    def widen(self, entered: Splits, produced: Splits) -> Splits:
        return {**produced, **entered}

    def enter(self, fact: Splits, frame: Frame, position: int, inputs: list[Splits]) -> Splits:
        if frame.control is Control.SHARDS:
            manual, spec = walker.shard_axes(frame.eqn), frame.eqn.params["in_specs"][position]
            named = ((name, axis) for axis, e in enumerate(spec) for name in jax.tree.leaves(e))
            return {**fact, **{name: axis for name, axis in named if name in manual}}
        if position in frame.body.stacked:
            return {name: axis - 1 for name, axis in fact.items() if axis}
        return fact

    def leave(self, fact: Splits, frame: Frame, position: int) -> Splits:
        if frame.control is Control.SHARDS:
            return _without(fact, walker.shard_axes(frame.eqn))
        is_stacked = frame.control is Control.SCAN and position >= len(frame.body.carry)
        return {name: axis + is_stacked for name, axis in fact.items()}

    def operation(self, scope: Scope, inputs: list[Splits]) -> list[Splits]:
        eqn, self.operands[scope.path] = scope.eqn, inputs
        if nature_of(eqn) is Nature.BARRIER:
            return inputs

        def of(result: _Shape) -> Splits:
            moved = [
                {name: to[axis] for name, axis in splits.items() if axis in to}
                for i, splits in enumerate(inputs)
                if splits and (to := _moves(eqn, i, result))
            ]
            return _after_collective(eqn, _united(moved))

        return [of(getattr(var.aval, "shape", ())) for var in eqn.outvars]


def _united(facts: Sequence[Splits]) -> Splits:
    """Without the mesh axes about which they disagree."""
    both = {name: axis for fact in facts for name, axis in fact.items()}
    return {name: at for name, at in both.items() if all(f.get(name, at) == at for f in facts)}


def _without(splits: Splits, names: Sequence[str]) -> Splits:
    return {name: axis for name, axis in splits.items() if name not in names}


def _moves(eqn: Eqn, operand: int, after: _Shape) -> Mapping[int, int]:
    """Which axis of the result each of an operand's becomes."""
    name, params = eqn.primitive.name, eqn.params
    before: _Shape = eqn.invars[operand].aval.shape  # pyright: ignore
    if name == "transpose":
        return {old: new for new, old in enumerate(params["permutation"])}
    if name == "broadcast_in_dim":
        return dict(enumerate(params["broadcast_dimensions"]))
    if name in FORMS and (form := FORMS[name](eqn)) and operand in form.operands:
        if isinstance(form, Convolution):  # An image keeps its batch, and a kernel gives channels.
            return {form.labels[operand][0]: form.labels[2][operand]}  # pyright: ignore
        own, result = form.labels[form.operands.index(operand)], form.labels[2]
        return {axis: result.index(label) for axis, label in enumerate(own) if label in result}
    if name == "gather":
        return _gathered(params["dimension_numbers"], operand, len(before), len(after))
    if len(before) == len(after) and name != "reshape":
        return {axis: axis for axis in range(len(after))}
    if dropped := params.get("dimensions" if name == "squeeze" else "axes"):
        kept = (axis for axis in range(len(before)) if axis not in dropped)
        return {old: new for new, old in enumerate(kept)}
    if name != "reshape" or params["dimensions"]:
        return {}
    # A split axis goes on as the one that starts where it did, if there is one.
    starts = [math.prod(after[:axis]) for axis in range(len(after))]
    places = {axis: math.prod(before[:axis]) for axis in range(len(before))}
    return {
        axis: starts.index(start) if before[axis] == 1 else _last(starts, start, after)
        for axis, start in places.items()
        if start in starts
    }


def _last(starts: list[int], start: int, shape: _Shape) -> int:
    """Axes of length one start where the next does."""
    alike = [axis for axis, own in enumerate(starts) if own == start]
    return next((axis for axis in alike if shape[axis] != 1), alike[0])


def _gathered(numbers: Any, operand: int, rank: int, result_rank: int) -> Mapping[int, int]:
    if operand:  # The indices, whose last axis holds one index.
        return dict(enumerate(i for i in range(result_rank) if i not in numbers.offset_dims))
    gone = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    return dict(zip((i for i in range(rank) if i not in gone), numbers.offset_dims, strict=True))


def _after_collective(eqn: Eqn, splits: Splits) -> Splits:
    params = eqn.params
    names = jax.tree.leaves(params.get("axis_name", params.get("axes", ())))
    if (axis := params.get("scatter_dimension", params.get("split_axis"))) is not None:
        return {**_without(splits, names), **dict.fromkeys(names, axis)}
    whole = (Nature.GATHER_SHARDS, Nature.SUM_SHARDS, Nature.EXTREME_SHARDS)
    return _without(splits, names) if nature_of(eqn) in whole else splits
