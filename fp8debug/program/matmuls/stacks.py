"""Follows the axes of a parameter leaf, so that a matrix cut from a stack keeps its own number.

Where a place in the stack cannot be known, the matrix gets no number, and never another's.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from fp8debug.compat import Eqn
from fp8debug.program.ir.axes import overlap, rearranged, spans
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.expressions import Expression
from fp8debug.program.ir.primitives import Nature, mesh_axes, nature_of


@dataclasses.dataclass(frozen=True)
class Split:
    """How a `shard_map` divides an axis."""

    loop: Path
    mesh_axes: tuple[str, ...]
    whole: "Axis"
    part: int  # the length of one shard
    is_pipeline: bool  # then each shard holds layers of its own, and not a part of one layer


@dataclasses.dataclass(frozen=True)
class Axis:
    leaf: int | None = None  # which of the leaf's axes it is, or begins with
    places: Sequence[int] | None = None  # where each index lies along that, or within the shard
    split: Split | None = None

    def taken(self, indices: slice | Sequence[int] | None) -> "Axis":
        if self.places is None or indices is None:
            return dataclasses.replace(self, places=None)
        if isinstance(indices, slice):
            return dataclasses.replace(self, places=self.places[indices])
        return dataclasses.replace(self, places=tuple(self.places[i] for i in indices))

    def is_whole(self, size: int) -> bool:
        return self.places == range(size)


@dataclasses.dataclass(frozen=True)
class Level:
    """An axis that was taken off a stack: at one fixed place, or by a scan."""

    axis: Axis
    loop: Path | None = None

    def place(self, iteration: Mapping[Path, int], shard: Mapping[str, range]) -> int | None:
        """`shard` has each mesh axis as `range(this shard's coordinate, the axis's size)`."""
        places, split = self.axis.places, self.axis.split
        if places is None or (self.loop and self.loop not in iteration):
            return None
        place = places[iteration[self.loop] if self.loop else 0]
        if not split:
            return place
        if not split.is_pipeline or split.whole.places is None or split.loop not in iteration:
            return None
        axes = [shard[name] for name in split.mesh_axes]
        stage = np.ravel_multi_index([a.start for a in axes], [a.stop for a in axes])
        return split.whole.places[int(stage) * split.part + place]


Axes = tuple[Axis, ...]


def whole(shape: Sequence[int]) -> Axes:
    return tuple(Axis(i, range(size)) for i, size in enumerate(shape))


def moved(eqn: Eqn, axes: Axes, operands: Sequence[Expression], output: int) -> Axes:
    """The axes of one output of an equation whose first operand has these."""
    name, params = eqn.primitive.name, eqn.params
    before, after = operands[0].aval.shape, eqn.outvars[output].aval.shape
    if (moves := rearranged(eqn)) is not None:
        kept = {new: axes[old] for old, new in moves.items() if before[old] == after[new]}
        return tuple(kept.get(i, Axis()) for i in range(len(after)))
    if name == "unstack":
        return tuple(axis for i, axis in enumerate(axes) if i != params["axis"])
    if name in ("reshape", "squeeze"):
        return _reshaped(axes, before, after)
    if name == "gather":
        return _gathered(eqn, axes, operands)
    if nature_of(eqn) is Nature.GATHER_SHARDS and len(before) == len(after):
        joins = lambda axis: axis.split and set(axis.split.mesh_axes) == mesh_axes(eqn)
        return tuple(
            axis.split.whole if axis.split and joins(axis) and axis.is_whole(old) else kept
            for axis, old, kept in zip(axes, before, unchanged(axes, before, after), strict=True)
        )
    if nature_of(eqn) is Nature.EXCHANGE_SHARDS:
        return tuple(
            axis.taken(None) if axis.split else axis for axis in unchanged(axes, before, after)
        )
    if (cuts := _cuts(eqn, operands, output)) is not None:
        return tuple(axis.taken(cuts[i]) if i in cuts else axis for i, axis in enumerate(axes))
    return unchanged(axes, before, after)


def unchanged(axes: Axes, before: Sequence[int], after: Sequence[int]) -> Axes:
    """For any other operation: an axis of the same size, in the same place, is the same."""
    return tuple(
        axes[i] if i < len(before) and before[i] == size else Axis() for i, size in enumerate(after)
    )


def concatenated(parts: Sequence[Axes], dimension: int) -> Axes:
    axes = list(parts[0])
    pieces = [part[dimension].places for part in parts]
    is_known = all(part[dimension].leaf == axes[dimension].leaf for part in parts)
    places = tuple(i for piece in pieces for i in piece or ())
    known = is_known and all(piece is not None for piece in pieces)
    axes[dimension] = dataclasses.replace(axes[dimension], places=places if known else None)
    return tuple(axes)


def _cuts(eqn: Eqn, operands: Sequence[Expression], output: int) -> dict[int, slice | None] | None:
    """What an equation keeps of each axis that it cuts; None where only the run can tell."""
    name, params, shape = eqn.primitive.name, eqn.params, operands[0].aval.shape
    if name == "slice":
        steps = params["strides"] or [1] * len(shape)
        return dict(enumerate(map(slice, params["start_indices"], params["limit_indices"], steps)))
    if name == "rev":
        return dict.fromkeys(params["dimensions"], slice(None, None, -1))
    if name == "split":
        start = sum(params["sizes"][:output])
        return {params["axis"]: slice(start, start + params["sizes"][output])}
    if name == "pad":
        return {i: None for i, padding in enumerate(params["padding_config"]) if any(padding)}
    if name != "dynamic_slice":
        return None
    cuts: dict[int, slice | None] = {}
    for i, size in enumerate(params["slice_sizes"]):
        if size != shape[i]:
            start = operands[1 + i].evaluated()
            first = 0 if start is None else int(np.clip(start, 0, shape[i] - size))
            cuts[i] = None if start is None else slice(first, first + size)
    return cuts


def _gathered(eqn: Eqn, axes: Axes, operands: Sequence[Expression]) -> Axes:
    """Knows `w[ids]`, for a list of ids or a single one."""
    numbers, before = eqn.params["dimension_numbers"], operands[0].aval.shape
    after = eqn.outvars[0].aval.shape
    sliced = [i for i in range(len(before)) if i not in numbers.collapsed_slice_dims]
    sliced = [i for i in sliced if i not in numbers.operand_batching_dims]
    source = dict(zip(numbers.offset_dims, sliced, strict=True))
    result = [
        axes[source[i]] if i in source and before[source[i]] == size else Axis()
        for i, size in enumerate(after)
    ]
    picked = [i for i in range(len(after)) if i not in source]
    if len(picked) == 1 and len(numbers.start_index_map) == 1:
        (axis,) = numbers.start_index_map
        if axis in numbers.collapsed_slice_dims and (ids := operands[1].evaluated()) is not None:
            result[picked[0]] = axes[axis].taken(ids.ravel().clip(0, before[axis] - 1).tolist())
    return tuple(result)


def _reshaped(axes: Axes, before: Sequence[int], after: Sequence[int]) -> Axes:
    """An axis that is regrouped is counted anew, if all of what it is made from is there."""
    old, result = spans(before), []
    for size, (start, end) in zip(after, spans(after), strict=True):
        parts = [i for i, span in enumerate(old) if overlap(span, (start, end))]
        if (start, end) in old:
            same = old.index((start, end))
            result.append(axes[same])
            old[same] = (0, 0) if size == 1 else old[same]
        elif size > 1 and parts:
            is_whole = all(axes[i].is_whole(before[i]) and not axes[i].split for i in parts)
            result.append(Axis(axes[parts[0]].leaf, range(size) if is_whole else None))
        else:
            result.append(Axis())
    return tuple(result)
