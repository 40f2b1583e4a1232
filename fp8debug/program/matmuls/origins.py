"""What each value of a program is made from: parameters, data, or neither.

A value computed from parameters is a weight, and keeps the name of its largest leaf. Data may scale
it, mask it or pick from it. Anything else that data does to it makes an activation.
"""

import dataclasses
import enum
import math
from collections.abc import Sequence
from dataclasses import replace

from fp8debug.compat import Eqn
from fp8debug.program.casts.recognizer import is_first_cast
from fp8debug.program.ir import te_casts
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import is_float, is_narrow
from fp8debug.program.ir.expressions import Expression, Wiring
from fp8debug.program.ir.flow import Scope
from fp8debug.program.ir.primitives import SAME_NUMBERS, Nature, mesh_axes, nature_of
from fp8debug.program.matmuls import parameters, stacks
from fp8debug.program.matmuls.stacks import Axes, Axis, Level


class Data(enum.IntEnum):
    NONE = 0
    NUMBER = 1  # such as a step's scale, which turns no weight into an activation
    ARRAY = 2


@dataclasses.dataclass(frozen=True)
class Weight:
    names: tuple[str, ...]  # of its leaves; several where they were concatenated
    size: int  # of the leaf
    rank: int  # of the leaf, less the stacking axes that were taken off
    axes: Axes = ()  # of the value
    levels: tuple[Level, ...] = ()
    inputs: frozenset[int] = frozenset()  # the program's inputs that it is made from
    picks: tuple[Expression, ...] = ()  # the run-time indices of the one matrix that it is
    is_spread: bool = False  # repeated over a batch or scaled by one, so perhaps an activation
    changes: bool = False  # within one call, in a way that no index tells
    is_frozen: bool = False  # behind a stop_gradient
    is_stored_narrow: bool = False  # the leaf is already quantized

    @property
    def name(self) -> str:
        return parameters.fused_name(self.names)

    @property
    def is_one_matrix(self) -> bool:
        """Whether every run of its layer in one step sees the same values."""
        splits = (level.axis.split for level in self.levels if level.loop)
        is_unnamed = any(level.loop and level.axis.places is None for level in self.levels)
        return not (
            self.changes or self.picks or is_unnamed or any(s and not s.is_pipeline for s in splits)
        )

    def without(self, dimension: int, level: Level, keep: bool = False) -> "Weight":
        """One matrix of a stack. With `keep`, an axis of length 1 is left behind."""
        axes = (*self.axes[:dimension], *[Axis()] * keep, *self.axes[dimension + 1 :])
        levels = sorted([*self.levels, level], key=lambda level: level.axis.leaf or 0)
        return replace(self, axes=axes, levels=tuple(levels), rank=self.rank - 1)


@dataclasses.dataclass(frozen=True)
class Origin:
    weight: Weight | None = None
    data: Data = Data.NONE
    is_closed_over: bool = False  # made from closed-over arrays alone, which may be weights
    upstream: frozenset[Path] = frozenset()  # the nearest matmuls before it
    varies: frozenset[str] = frozenset()  # shard_map axes along which its value differs
    # (array axis from the end, mesh axis): a shard_map left equal copies side by side along it.
    copies: frozenset[tuple[int, str]] = frozenset()
    # Matmuls whose outputs it is linear in, each with the axes along which its factor differs.
    addends: frozenset[tuple[Path, frozenset[str]]] = frozenset()
    is_update: bool = False  # made from a weight's gradient
    is_rounded: bool = False  # its numbers were held in 8 bits or fewer
    is_codes: bool = False  # and have not been multiplied by anything since
    mixed_with: str = ""  # a weight of its shape that went into it
    # For the result of a branch: the number of its predicate, and its origin in each case.
    predicate: int | None = None
    cases: tuple["Origin", ...] = ()


def join(origins: Sequence[Origin]) -> Origin:
    """The origin of a value computed from all of these."""
    data = max((o.data for o in origins), default=Data.NONE)
    weights = [o.weight for o in origins if o.weight]
    weight = None
    if weights and all(o.weight or o.data < Data.ARRAY for o in origins):
        weight = max(weights, key=lambda w: w.size)
        inputs = frozenset().union(*(w.inputs for w in weights))
        weight = replace(weight, inputs=inputs, changes=any(w.changes for w in weights))
    return Origin(
        weight=weight,
        data=data,
        is_closed_over=bool(data) and all(o.is_closed_over for o in origins if o.data),
        upstream=frozenset().union(*(o.upstream for o in origins)),
        varies=frozenset().union(*(o.varies for o in origins)),
        is_update=any(o.is_update for o in origins),
    )


def either(origins: Sequence[Origin]) -> Origin:
    """The origin of a value that the run chooses among these."""
    origin = replace(join(origins), is_rounded=any(o.is_rounded for o in origins))
    origin = replace(origin, is_codes=any(o.is_codes for o in origins))
    if not (weight := origin.weight):
        return origin
    rivals = [o.weight for o in origins if o.weight and o.weight.size == weight.size]
    names = tuple(dict.fromkeys(name for rival in rivals for name in rival.names))
    if len({(rival.names, rival.levels) for rival in rivals}) > 1:
        weight = replace(weight, names=names, levels=(), changes=True)
    if len({rival.axes for rival in rivals}) > 1:
        weight = replace(weight, axes=tuple(axis.taken(None) for axis in weight.axes))
    return replace(origin, weight=weight)


def follow(scope: Scope, inputs: Sequence[Origin], wiring: Wiring) -> list[Origin]:
    """The origins of the outputs of an equation that is neither a matmul nor a container."""
    eqn, operands = scope.eqn, wiring.inputs
    if nature_of(eqn) is Nature.BARRIER:
        return list(inputs)
    origin = replace(
        join(inputs),
        addends=_addends(eqn, inputs),
        is_rounded=any(map(is_first_cast, wiring.outputs)) or _is_rounded(eqn, inputs, operands),
    )
    origin = replace(origin, varies=_varies(eqn, origin.varies))
    origin = replace(origin, is_codes=_is_codes(eqn, origin, inputs, operands))
    if scope.is_transposed and eqn.primitive.name == "scatter-add":  # an embedding's gradient
        origin = replace(origin, is_update=True)
    outputs = []
    for position, var in enumerate(eqn.outvars):
        if te_casts.is_copy(eqn, position):
            outputs.append(_quantized(eqn, position, inputs))
            continue
        shape = getattr(var.aval, "shape", ())
        weight = _weight(eqn, inputs, operands, position) if inputs else None
        if inputs and inputs[0].is_codes and nature_of(eqn) is Nature.TAG:
            weight = weight and inputs[0].weight  # Flat codes keep their tensor's axes.
        elif weight and len(weight.axes) != len(shape):
            weight = replace(weight, axes=(Axis(),) * len(shape))
        if weight and math.prod(shape) == 1:  # A scale made from a long history names no site.
            weight = replace(weight, size=1)
        data = _data(eqn, origin, inputs, shape, weight)
        mixed = "" if weight else _mixed_with(inputs, operands, shape)
        outputs.append(replace(origin, weight=weight, data=data, mixed_with=mixed))
    return outputs


def _quantized(eqn: Eqn, position: int, inputs: Sequence[Origin]) -> Origin:
    """A copy that one of Transformer Engine's kernels gives."""
    origin = join(inputs if eqn.primitive.name in te_casts.FUSED else inputs[:1])
    if weight := origin.weight:
        order = te_casts.order_of(eqn, position)
        known = len(weight.axes) == len(order)
        weight = replace(weight, axes=tuple(weight.axes[i] if known else Axis() for i in order))
    return replace(origin, weight=weight, is_rounded=True, is_codes=True)


def _data(
    eqn: Eqn, origin: Origin, inputs: Sequence[Origin], shape: Sequence[int], weight: Weight | None
) -> Data:
    if origin.weight and not weight:
        return Data.ARRAY  # rows of a table
    if origin.data and math.prod(shape) == 1:
        return Data.NUMBER
    grows = len(inputs) > 1 or eqn.primitive.name == "random_bits"
    return Data.ARRAY if origin.data and grows and not weight else origin.data


def _weight(
    eqn: Eqn, inputs: Sequence[Origin], operands: Sequence[Expression], position: int
) -> Weight | None:
    name, first = eqn.primitive.name, inputs[0].weight
    if name == "select_n":
        return either(inputs[1:]).weight
    if name == "gather" and (codes := inputs[1].weight) and operands[0].aval.ndim == 1:
        return replace(codes, axes=codes.axes[:-1], is_stored_narrow=True)  # a codebook's
    if name in ("gather", "dynamic_slice") and first:
        return _picked(eqn, first, inputs, operands)
    if not (weight := join(inputs).weight):
        return _modulated(eqn, inputs, operands)
    if name in ("concatenate", "stack"):
        return _concatenated(eqn, inputs)
    if name == "stop_gradient":
        return replace(weight, is_frozen=True)
    shapes = [operand.aval.shape for operand in operands]
    main = next(i for i, o in enumerate(inputs) if o.weight and o.weight.names == weight.names)
    if main:
        after = eqn.outvars[position].aval.shape
        return replace(weight, axes=stacks.unchanged(weight.axes, shapes[main], after))
    if name == "broadcast_in_dim" and len(eqn.params["shape"]) > len(shapes[0]) >= 2:
        weight = replace(weight, is_spread=True)
    return _moved(eqn, weight, operands, position)


def _moved(eqn: Eqn, weight: Weight, operands: Sequence[Expression], position: int) -> Weight:
    """Takes the leading axis off where one matrix is left of it, as in `w[3]` or `for m in w`."""
    name, before = eqn.primitive.name, operands[0].aval.shape
    after = eqn.outvars[position].aval.shape
    moved = replace(weight, axes=stacks.moved(eqn, weight.axes, operands, position))
    if len(before) < 3 or (leading := weight.axes[0]).leaf is None:
        return moved
    if name == "unstack" and eqn.params["axis"] == 0:
        return weight.without(0, Level(leading.taken([position])))
    if name in ("slice", "split", "dynamic_slice") and after == (1, *before[1:]):
        return moved.without(0, Level(moved.axes[0]), keep=True)
    if name in ("squeeze", "reshape") and before == (1, *after) and leading.split:
        return weight.without(0, Level(leading))
    return moved


def _picked(
    eqn: Eqn, weight: Weight, inputs: Sequence[Origin], operands: Sequence[Expression]
) -> Weight | None:
    """Whole matrices picked from a weight are still weights; rows of a table are activations."""
    if weight.rank < 2:
        return join(inputs).weight
    if sum(size > 1 for size in eqn.params["slice_sizes"]) < 2:
        return None
    picked = _moved(eqn, weight, operands, 0)
    unknown = tuple(index for index in operands[1:] if index.evaluated() is None)
    if eqn.primitive.name == "dynamic_slice":
        return replace(picked, picks=weight.picks + unknown)
    return replace(picked, changes=True) if unknown else picked


def _modulated(eqn: Eqn, inputs: Sequence[Origin], operands: Sequence[Expression]) -> Weight | None:
    """A matrix that data scales or masks, or that an optimizer has just updated."""
    weights = [(o.weight, x) for o, x in zip(inputs, operands, strict=True) if o.weight]
    if len(inputs) != 2 or len(weights) != 1 or weights[0][0].rank < 2:
        return None
    (weight, matrix), other = weights[0], int(bool(inputs[0].weight))
    origin, array = inputs[other], operands[other]
    if origin.is_update and nature_of(eqn) is Nature.ADD:
        return replace(weight, changes=True) if array.aval.shape == matrix.aval.shape else None
    if eqn.primitive.name == "dot_general":  # an einsum that contracts nothing
        is_scale = array.extent < matrix.extent == math.prod(eqn.outvars[0].aval.shape)
        return replace(weight, axes=(), changes=True, is_spread=True) if is_scale else None
    if nature_of(eqn) is not Nature.SCALE:
        return None
    sizes = zip(array.aval.shape, matrix.aval.shape, strict=False)
    is_scale = array.extent < matrix.extent or any(own == 1 < size for own, size in sizes)
    is_mask = array.extent == matrix.extent and not origin.upstream
    return replace(weight, changes=True, is_spread=True) if is_scale or is_mask else None


def _mixed_with(
    inputs: Sequence[Origin], operands: Sequence[Expression], shape: Sequence[int]
) -> str:
    for origin, operand in zip(inputs, operands, strict=True):
        name = origin.weight.name if origin.weight and origin.weight.rank >= 2 else ""
        if (name or origin.mixed_with) and operand.extent == math.prod(shape):
            return name or origin.mixed_with
    return ""


def _concatenated(eqn: Eqn, inputs: Sequence[Origin]) -> Weight:
    weights = [o.weight for o in inputs if o.weight]
    names = tuple(dict.fromkeys(name for weight in weights for name in weight.names))
    first, axes = weights[0], ()
    if eqn.primitive.name == "concatenate":
        parts = [o.weight.axes if o.weight else (Axis(),) * len(first.axes) for o in inputs]
        axes = stacks.concatenated(parts, eqn.params["dimension"])
    if len({weight.levels for weight in weights}) > 1:  # Layers are put back into a stack.
        return _restacked(eqn, weights) or replace(first, names=names, levels=(), axes=())
    if len(names) > 1 and eqn.primitive.name == "stack":  # Leaves become layers of a new stack.
        axes = (*first.axes[: eqn.params["axis"]], Axis(0, range(len(inputs))))
        axes += first.axes[eqn.params["axis"] :]
    elif len(names) > 1:
        size, dimension = eqn.outvars[0].aval.shape, eqn.params["dimension"]
        fused = Axis(first.axes[dimension].leaf or 0, range(size[dimension]))
        axes = (*axes[:dimension], fused, *axes[dimension + 1 :])
    return replace(
        first,
        names=names,
        axes=axes,
        size=sum(weight.size for weight in weights),
        inputs=frozenset().union(*(weight.inputs for weight in weights)),
        rank=first.rank + (eqn.primitive.name == "stack"),
    )


def _restacked(eqn: Eqn, weights: Sequence[Weight]) -> Weight | None:
    """Matrices and runs of one stack, joined again along its leading axis."""
    if eqn.params.get("dimension", eqn.params.get("axis")) or len(weights) != len(eqn.invars):
        return None
    depth = min(len(weight.levels) for weight in weights)
    if eqn.primitive.name == "stack" or all(w.axes[0].leaf is None for w in weights):
        depth -= 1
    rest = weights[0].axes[eqn.primitive.name != "stack" :]
    parts = []
    for weight in weights:
        own = weight.levels[depth:]
        same = (
            weight.names == weights[0].names and weight.levels[:depth] == weights[0].levels[:depth]
        )
        if not same or len(own) > 1 or (own and own[0].loop):
            return None
        parts.append((own[0].axis if own else weight.axes[0], *rest))
    first = weights[0]
    rank = first.rank + len(first.levels) - depth
    return replace(
        first, axes=stacks.concatenated(parts, 0), levels=first.levels[:depth], rank=rank
    )


def _addends(eqn: Eqn, inputs: Sequence[Origin]) -> frozenset[tuple[Path, frozenset[str]]]:
    if eqn.primitive.name in SAME_NUMBERS or nature_of(eqn) in (Nature.ADD, Nature.SUM):
        return frozenset().union(*(o.addends for o in inputs))
    if nature_of(eqn) is not Nature.SCALE:
        return frozenset()
    # Terms that each shard weighs in its own way, as a router does, are no parts of one product.
    pairs = [(inputs[0], inputs[1])] + [(inputs[1], inputs[0])] * (eqn.primitive.name == "mul")
    return frozenset((path, axes | by.varies) for x, by in pairs for path, axes in x.addends)


def _is_rounded(eqn: Eqn, inputs: Sequence[Origin], operands: Sequence[Expression]) -> bool:
    if not eqn.outvars or not operands:
        return False
    before, after = operands[0].aval, eqn.outvars[0].aval
    if eqn.primitive.name == "reduce_precision" and eqn.params["mantissa_bits"] < 7:
        return True
    if is_narrow(after) and (is_float(after) or is_float(before)):
        return True
    keeps = (Nature.TAG, Nature.CAST, Nature.LAYOUT, Nature.MOVE, Nature.SCATTER, Nature.SCALE)
    if nature_of(eqn) not in (*keeps, Nature.ADD, Nature.GATHER_SHARDS, Nature.EXCHANGE_SHARDS):
        return False
    largest = max(x.extent for x in operands)
    is_written = eqn.primitive.name in ("dynamic_update_slice", "scatter", "concatenate")
    main = [o for o, x in zip(inputs, operands, strict=True) if is_written or x.extent == largest]
    if nature_of(eqn) is Nature.ADD and len({x.root for x in operands}) > 1 and len(main) > 1:
        # Only `x + stop_gradient(q - x)` keeps the numbers of one term.
        return any(
            x.primitive == "stop_gradient" and o.is_rounded
            for o, x in zip(inputs, operands, strict=True)
        )
    return any(o.is_rounded for o in main)


def _is_codes(
    eqn: Eqn, origin: Origin, inputs: Sequence[Origin], operands: Sequence[Expression]
) -> bool:
    may_scale = nature_of(eqn) in (Nature.SCALE, Nature.FOREIGN)
    is_stored = bool(origin.weight and origin.weight.is_stored_narrow)
    if not (origin.is_rounded or is_stored) or may_scale or not eqn.outvars:
        return False
    if is_narrow(eqn.outvars[0].aval):
        return True
    largest = max(x.extent for x in operands)
    pairs = [*zip(inputs, operands, strict=True)][: 1 if eqn.primitive.name == "gather" else None]
    return any(o.is_codes and x.extent == largest for o, x in pairs)


def _varies(eqn: Eqn, varies: frozenset[str]) -> frozenset[str]:
    """Follows values, not types: a gathered weight is typed as varying, yet equal everywhere."""
    if eqn.primitive.name in ("axis_index", "reduce_scatter", "all_to_all", "ragged_all_to_all"):
        return varies | mesh_axes(eqn)
    evens = Nature.SUM_SHARDS, Nature.EXTREME_SHARDS, Nature.GATHER_SHARDS
    return varies - mesh_axes(eqn) if nature_of(eqn) in evens else varies
