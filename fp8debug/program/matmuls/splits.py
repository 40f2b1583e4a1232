"""Follows which axis of each value a `shard_map`'s mesh axes split.

A type says only that a value differs between shards. To put the shards back together in the right
order, as a block that lies across them needs, one must know along which axis.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
from jax import lax

from fp8debug.compat import Eqn
from fp8debug.program.ir import containers
from fp8debug.program.ir.axes import rearranged
from fp8debug.program.ir.containers import Control, Path
from fp8debug.program.ir.flow import Flow, Frame, Scope
from fp8debug.program.ir.primitives import Nature, nature_of
from fp8debug.program.matmuls.forms import FORMS, Convolution
from pallas_kernels.tile import is_symbolic


class Edge(NamedTuple):
    """Where among a value's numbers one shard ends and the next goes on."""

    axis: int
    repeats: int = 1  # how often that happens along the axis, if a reshape merged others into it


# Each mesh axis that is known to split the value; of several in one place, the outermost first.
# A place that is its own key is a seam of a reshape, where any other mesh axis might split it.
Splits = Mapping[str | Edge, Edge]
_Shape = Sequence[int]


class SplitAxes(Flow[Splits]):
    def __init__(self) -> None:
        self.operands: dict[Path, list[Splits]] = {}

    def constant(self, value: jax.Array) -> Splits:
        return {}

    def either(self, facts: Sequence[Splits], scope: Scope, inputs: list[Splits]) -> Splits:
        return _united(facts)

    def widen(self, entered: Splits, produced: Splits) -> Splits:
        return {**produced, **entered}

    def enter(self, fact: Splits, frame: Frame, position: int, inputs: list[Splits]) -> Splits:
        if frame.control is Control.SHARDS:
            pairs = containers.split_axes(frame.eqn, frame.eqn.params["in_specs"][position])
            return {**fact, **{name: Edge(axis) for axis, name in pairs}}
        if position in frame.body.stacked:
            return _moved(fact, lambda at: at._replace(axis=at.axis - 1) if at.axis else None)
        return fact

    def leave(self, fact: Splits, frame: Frame, position: int) -> Splits:
        if frame.control is Control.SHARDS:
            return _without(fact, containers.shard_axes(frame.eqn))
        is_stacked = frame.control is Control.SCAN and position >= len(frame.body.carry)
        return _moved(fact, lambda at: at._replace(axis=at.axis + is_stacked))

    def operation(self, scope: Scope, inputs: list[Splits]) -> list[Splits]:
        eqn, self.operands[scope.path] = scope.eqn, inputs
        if nature_of(eqn) is Nature.BARRIER:
            return inputs

        def of(result: _Shape) -> Splits:
            if eqn.primitive.name == "reshape" and not eqn.params["dimensions"]:
                return _reshaped(inputs[0], eqn.invars[0].aval.shape, result)
            moved = [_followed(x, _moves(eqn, i, result)) for i, x in enumerate(inputs) if x]
            return _after_collective(eqn, _united(moved))

        return [of(getattr(var.aval, "shape", ())) for var in eqn.outvars]


def _moved(splits: Splits, move: Callable[[Edge], Edge | None]) -> Splits:
    moved = ((key, move(place)) for key, place in splits.items())
    return {key if isinstance(key, str) else place: place for key, place in moved if place}


def _followed(splits: Splits, moves: Mapping[int, int]) -> Splits:
    return _moved(splits, lambda at: at._replace(axis=moves[at.axis]) if at.axis in moves else None)


def _reshaped(splits: Splits, before: _Shape, after: _Shape) -> Splits:
    def move(place: Edge) -> Edge | None:
        start = math.prod(before[: place.axis]) * place.repeats
        starts = [(math.prod(after[:axis]), axis) for axis in range(len(after))]
        # Axes of length one start where the next does.
        alike = [axis for own, axis in starts if own == start]
        if alike and before[place.axis] == 1:
            return Edge(alike[0])
        found = ((own, axis) for own, axis in reversed(starts) if own and start % own == 0)
        own, axis = next((pair for pair in found if after[pair[1]] != 1), (0, 0))
        return Edge(axis, start // own) if own and after[axis] % (start // own) == 0 else None

    if is_symbolic([*before, *after]):
        return {}
    seams = {Edge(axis): Edge(axis) for axis, size in enumerate(before) if size != 1}
    moved = _moved({**seams, **splits}, move)
    return {key: at for key, at in moved.items() if isinstance(key, str) or at.repeats > 1}


def _united(facts: Sequence[Splits]) -> Splits:
    """Without the mesh axes about which they disagree."""
    both = {name: axis for fact in facts for name, axis in fact.items()}
    return {name: at for name, at in both.items() if all(f.get(name, at) == at for f in facts)}


def _without(splits: Splits, names: Sequence[str]) -> Splits:
    return {name: axis for name, axis in splits.items() if name not in names}


def _moves(eqn: Eqn, operand: int, after: _Shape) -> Mapping[int, int]:
    """Which axis of the result each of an operand's becomes."""
    name, params = eqn.primitive.name, eqn.params
    before: _Shape = eqn.invars[operand].aval.shape
    if (moved := rearranged(eqn)) is not None:
        return moved
    if name in FORMS and (form := FORMS[name](eqn)) and operand in form.operands:
        if isinstance(form, Convolution):  # An image keeps its batch, and a kernel gives channels.
            return {own: result for result, own in form.kept(operand).items()}
        own, result = form.labels[form.operands.index(operand)], form.labels[2]
        return {axis: result.index(label) for axis, label in enumerate(own) if label in result}
    if name == "gather":
        return _gathered(params["dimension_numbers"], operand, len(before), len(after))
    if len(before) == len(after) and name != "reshape":
        return {axis: axis for axis in range(len(after))}
    if dropped := params.get("dimensions" if name == "squeeze" else "axes"):
        kept = (axis for axis in range(len(before)) if axis not in dropped)
        return {old: new for new, old in enumerate(kept)}
    return {}


def _gathered(
    numbers: lax.GatherDimensionNumbers, operand: int, rank: int, result_rank: int
) -> Mapping[int, int]:
    if operand:  # The indices, whose last axis holds one index.
        return dict(enumerate(i for i in range(result_rank) if i not in numbers.offset_dims))
    gone = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    return dict(zip((i for i in range(rank) if i not in gone), numbers.offset_dims, strict=True))


def _after_collective(eqn: Eqn, splits: Splits) -> Splits:
    params = eqn.params
    names = jax.tree.leaves(params.get("axis_name", params.get("axes", ())))
    if (axis := params.get("scatter_dimension", params.get("split_axis"))) is not None:
        return {**_without(splits, names), **dict.fromkeys(names, Edge(axis))}
    whole = (Nature.GATHER_SHARDS, Nature.SUM_SHARDS, Nature.EXTREME_SHARDS)
    return _without(splits, names) if nature_of(eqn) in whole else splits
