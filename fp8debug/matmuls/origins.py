"""What each value of a jaxpr is made from: parameters, data, or neither.

A value computed from parameters alone is a weight, and keeps the name of its largest leaf.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fp8debug.compat import Eqn
from fp8debug.ir.walker import Path


@dataclasses.dataclass(frozen=True)
class Weight:
    name: str
    size: int  # of the leaf
    rank: int  # of the leaf, less the stacking axes that were taken off
    # Where it sits in a stack: a fixed position, or the path of the scan that slices it.
    index: tuple[int | Path, ...] = ()
    # For each of those, and then for the leading axis, the leaf's (first position, stride).
    strides: tuple[tuple[int, int], ...] = ((0, 1),)
    tiled: bool = False  # repeated over a batch, as learned queries are
    selected: bool = False  # picked at run time, as in `experts[ids]`
    stored_narrow: bool = False  # the leaf is already quantized


@dataclasses.dataclass(frozen=True)
class Origin:
    weight: Weight | None = None
    data: int = 0  # 0: no data reaches it; 1: a single number does; 2: an array does
    closed_over: bool = False  # made from closed-over arrays alone, which may be weights
    upstream: frozenset[Path] = frozenset()  # the nearest matmuls before it
    varies: frozenset[str] = frozenset()  # shard_map axes along which its value differs
    addends: frozenset[Path] = frozenset()  # matmuls whose outputs it is still linear in


def is_narrow(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.number) and jnp.dtype(dtype).itemsize == 1


def leaf_name(path: Sequence[Any]) -> str:
    """`params/mlp/up/kernel` becomes `mlp/up`."""
    keys = list(path)
    # Boxes: an NNX variable's or nn.Partitioned's `value`, and qwix's `array.qvalue`.
    while keys and isinstance(keys[-1], jax.tree_util.GetAttrKey) and keys[-1].name in _BOXES:
        keys.pop()
    parts = [jax.tree_util.keystr((key,), simple=True) for key in keys]
    if len(parts) > 1 and parts[0] == "params":
        parts.pop(0)
    if len(parts) > 1 and parts[-1] == "kernel":
        parts.pop()
    return "/".join(parts) or "weight"


def shared_prefix(names: Sequence[str]) -> str:
    """The folders that all the names lie in, with a trailing slash, or an empty string."""
    levels = zip(*(name.split("/")[:-1] for name in names), strict=False)
    shared = itertools.takewhile(lambda level: len(set(level)) == 1, levels)
    return "".join(f"{level[0]}/" for level in shared)


def join(origins: Sequence[Origin]) -> Origin:
    """The origin of a value computed from all of these."""
    data = max((o.data for o in origins), default=0)
    weights = [o.weight for o in origins if o.weight]
    # One number, such as a step-dependent scale, does not turn a weight into an activation.
    weight = max(weights, key=lambda w: w.size) if weights and data < 2 else None
    return Origin(
        weight=weight,
        data=data,
        closed_over=data > 0 and all(o.closed_over for o in origins if o.data),
        upstream=frozenset().union(*(o.upstream for o in origins)),
        varies=frozenset().union(*(o.varies for o in origins)),
    )


def follow(eqn: Eqn, inputs: Sequence[Origin]) -> list[Origin]:
    """The origins of the outputs of an equation that is neither a matmul nor a container."""
    name, origin = eqn.primitive.name, join(inputs)
    if name in _LINEAR:
        addends = frozenset().union(*(o.addends for o in inputs))
        origin = dataclasses.replace(origin, addends=addends)
    if name == "select_n" and (masked := join(inputs[1:])).weight:
        origin = dataclasses.replace(masked, varies=origin.varies)
    elif name in ("gather", "dynamic_slice") and (weight := inputs[0].weight):
        origin = _picked(eqn, weight, origin)
    elif name in ("concatenate", "stack") and origin.weight:
        fused = _concatenated([o.weight for o in inputs if o.weight])
        origin = dataclasses.replace(origin, weight=fused)
    elif origin.weight and inputs[0].weight:
        origin = dataclasses.replace(origin, weight=_moved(eqn, origin.weight))
    origin = dataclasses.replace(origin, varies=_varies(eqn, origin.varies))
    outputs = []
    for i, var in enumerate(eqn.outvars):
        output = origin
        if origin.weight and (position := _position_in_stack(eqn, i)) is not None:
            output = sliced(origin, position)
        size = math.prod(getattr(var.aval, "shape", ()))
        if output.weight and size == 1:  # A scale made from a long history must not name a site.
            output = dataclasses.replace(output, weight=dataclasses.replace(output.weight, size=1))
        if origin.data and size == 1:
            output = dataclasses.replace(output, data=1)
        elif origin.data and not origin.weight and name not in _SPREADS:
            grew = name in ("concatenate", "stack", "random_bits") or origin.data == 2
            output = dataclasses.replace(output, data=2 if grew or len(inputs) > 1 else 1)
        outputs.append(output)
    return outputs


def sliced(origin: Origin, position: int | Path) -> Origin:
    """The origin of one layer of a stack."""
    if not (weight := origin.weight):
        return origin
    index, strides = (*weight.index, position), (*weight.strides, (0, 1))
    if isinstance(position, int):
        first, stride = weight.strides[-1]
        index, strides = (*weight.index, first + stride * position), (*strides[:-2], (0, 1), (0, 1))
    layer = dataclasses.replace(weight, index=index, strides=strides, rank=weight.rank - 1)
    return dataclasses.replace(origin, weight=layer)


def mesh_axes(eqn: Eqn) -> frozenset[str]:
    """The mesh axes that a collective works over."""
    axes = eqn.params.get("axis_name", eqn.params.get("axes", ()))
    return frozenset(a for a in (axes if isinstance(axes, tuple) else [axes]) if type(a) is not int)


_BOXES = {"value", "array", "qvalue"}
_SPREADS = {"broadcast_in_dim", "convert_element_type"}
_LINEAR = {
    *("convert_element_type", "reshape", "transpose", "squeeze", "broadcast_in_dim", "name"),
    *("add", "add_any", "sub", "mul", "div", "neg", "pvary", "sharding_constraint"),
}
SUMS_SHARDS = {"psum", "psum_invariant", "reduce_scatter"}
_EVENS_SHARDS = {"psum", "psum_invariant", "pmax", "pmin", "all_gather", "all_gather_invariant"}
_PARTS_SHARDS = {"axis_index", "reduce_scatter", "all_to_all"}


def _varies(eqn: Eqn, varies: frozenset[str]) -> frozenset[str]:
    """Follows values, not types: a gathered weight is typed as varying, yet equal everywhere."""
    if eqn.primitive.name in _EVENS_SHARDS:
        return varies - mesh_axes(eqn)
    return varies | mesh_axes(eqn) if eqn.primitive.name in _PARTS_SHARDS else varies


def _picked(eqn: Eqn, weight: Weight, origin: Origin) -> Origin:
    """Whole matrices picked from a weight are still weights; rows of a table are activations."""
    if sum(size > 1 for size in eqn.params["slice_sizes"]) < 2 and weight.rank >= 2:
        return dataclasses.replace(origin, weight=None, data=2, closed_over=False)
    if weight.rank < 2:
        return origin
    return Origin(dataclasses.replace(weight, selected=True), varies=origin.varies)


def _moved(eqn: Eqn, weight: Weight) -> Weight:
    """Keeps track of a stack's layers through `w[2:]` and `w[::-1]`."""
    name, params = eqn.primitive.name, eqn.params
    before: Any = getattr(eqn.invars[0].aval, "shape", ())
    if name == "broadcast_in_dim" and len(params["shape"]) > len(before) >= 2:
        return dataclasses.replace(weight, tiled=True)
    if name == "rev" and 0 in params["dimensions"]:
        start, step = before[0] - 1, -1
    elif name == "slice" and _position_in_stack(eqn, 0) is None:
        start, step = params["start_indices"][0], (params["strides"] or [1])[0]
    else:
        return weight
    first, stride = weight.strides[-1]
    return dataclasses.replace(
        weight, strides=(*weight.strides[:-1], (first + stride * start, stride * step))
    )


def _concatenated(weights: Sequence[Weight]) -> Weight:
    names = list(dict.fromkeys(weight.name for weight in weights))
    prefix = shared_prefix(names)
    name = prefix + "+".join(name.removeprefix(prefix) for name in names)
    first, size = weights[0], sum(weight.size for weight in weights)
    if len({weight.index for weight in weights}) > 1:  # Layers are put back into a stack.
        first = dataclasses.replace(first, index=(), strides=((0, 1),))
    return dataclasses.replace(first, name=name, size=size)


def _position_in_stack(eqn: Eqn, output: int) -> int | None:
    """Which matrix of a stack this output is, as in `w[3]` or `for layer in w`."""
    name, params = eqn.primitive.name, eqn.params
    shape = getattr(eqn.invars[0].aval, "shape", ()) if eqn.invars else ()
    if len(shape) < 3:
        return None
    if name == "unstack" and params["axis"] == 0:
        return output
    if name == "slice" and eqn.outvars[0].aval.shape == (1, *shape[1:]):  # pyright: ignore
        return params["start_indices"][0]
    return None
