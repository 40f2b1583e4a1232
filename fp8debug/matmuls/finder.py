"""Follows the parameters through a jaxpr to every matmul, and decides which of them are sites."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import DictKey, GetAttrKey

from fp8debug import compat
from fp8debug.compat import Eqn, Jaxpr
from fp8debug.ir import walker
from fp8debug.ir.program import Input, Program, is_array, is_nnx_object, is_nnx_variable
from fp8debug.ir.walker import Path
from fp8debug.matmuls import origins
from fp8debug.matmuls.audit import Auditor
from fp8debug.matmuls.forms import MATMULS
from fp8debug.matmuls.origins import Origin, Weight
from fp8debug.matmuls.sites import Loop, Matmul
from fp8debug.numerics.rounding import INPUT_DTYPES

Argnums = int | Sequence[int]
_NOT_ASKED_FOR = "it multiplies two activations; Config(attention=True) watches it"
_OUTER = "it is an outer product of two activations, which sums nothing"
NEED_NO_WARNING = (_NOT_ASKED_FOR, _OUTER)
_NO_WEIGHT = (
    "neither operand is made from parameters alone; if one is a weight, add its argument to "
    "params_argnum, or else set Config(attention=True)"
)
BACKWARD = (
    "it belongs to a backward pass inside the function; wrap the loss or the model instead, "
    "and differentiate outside"
)
_CLOSED_OVER = "an operand is a closed-over array; if it is a weight, pass its tree as params="
_WEIGHTS_ONLY = "it multiplies two values that are made from parameters alone"


def find_matmuls(
    program: Program,
    params_argnum: Argnums | None = 0,
    params: Any = None,
    attention: bool = False,
    audit: bool = False,
) -> list[Matmul]:
    """Every matmul of the program in trace order, named where a weight reaches it.

    With `audit`, those that the program quantizes itself are sites too. Otherwise they are skipped.
    """
    arguments = program.layout[0]
    weights: dict[int, Weight] = {}
    argnums = [params_argnum] if isinstance(params_argnum, int) else params_argnum
    for argnum in argnums if argnums and params is None else ():
        if not -len(arguments) <= argnum < len(arguments):
            raise ValueError(
                f"params_argnum is {argnum}, but the call has {len(arguments)} positional "
                "arguments. Pass the parameters by position, or closed-over ones as params=."
            )
        for leaf, name, narrow in _named_leaves(arguments[argnum]):
            if isinstance(leaf, Input):
                weights[leaf.index] = _weight(program.inputs[leaf.index], name, narrow)
    by_identity = {
        id(leaf): _weight(leaf, name, narrow)
        for leaf, name, narrow in _named_leaves(params)
        if is_array(leaf)
    }
    inputs = [
        _input_origin(var.aval, weights.get(i) or by_identity.get(id(value)))
        for i, (var, value) in enumerate(
            zip(program.jaxpr.jaxpr.invars, program.inputs, strict=True)
        )
    ]
    finder = _Finder(by_identity)
    finder.body(program.jaxpr, inputs, _Scope())
    matmuls = list(finder.found.values())
    if finder.narrow_values:
        auditor = Auditor(program.jaxpr, list(finder.found))
        matmuls = [_audited(matmul, auditor, audit) for matmul in matmuls]
    return _named(matmuls, attention)


def _audited(matmul: Matmul, auditor: Auditor, wanted: bool) -> Matmul:
    if matmul.why_skipped not in ("", walker.IN_CUSTOM_RULE):
        return matmul
    if not (audit := auditor.audit(matmul.path, matmul.side)):
        return matmul
    if not wanted:
        return dataclasses.replace(matmul, why_skipped="the model quantizes it itself")
    return dataclasses.replace(matmul, audit=audit, why_skipped="")


def _named_leaves(tree: Any) -> list[tuple[Any, str, bool]]:
    """(leaf, name, whether it is part of a quantized array) for each leaf of a parameter tree."""
    if is_nnx_object(tree):
        from flax import nnx

        tree = nnx.state(tree)
    is_quantized = lambda node: hasattr(node, "dequantize")
    is_box = lambda node: is_quantized(node) or is_nnx_variable(node) or hasattr(node, "unbox")
    # With the boxes taken off here, a field named "value" is a name, as in attention.
    keep = lambda key: DictKey("value") if key == GetAttrKey("value") else key
    return [
        (leaf, origins.leaf_name([*map(keep, path)]), is_quantized(inner))
        for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_box)
        for inner in jax.tree.leaves(node, is_leaf=is_quantized)
        for leaf in jax.tree.leaves(inner)
    ]


def _weight(array: Any, name: str, quantized: bool) -> Weight:
    narrow = quantized or origins.is_narrow(array.dtype)
    return Weight(name, math.prod(array.shape), len(array.shape), stored_narrow=narrow)


def _input_origin(aval: Any, weight: Weight | None, closed_over: bool = False) -> Origin:
    varies = compat.varying_axes(aval)
    if weight:
        return Origin(weight, varies=varies)
    data = 1 if math.prod(aval.shape) == 1 else 2
    if compat.manual_axes() and not compat.tracks_varying_axes():
        # Types say nothing here, so assume data parallelism.
        varies = frozenset(compat.manual_axes())
    return Origin(data=data, closed_over=closed_over, varies=varies)


@dataclasses.dataclass(frozen=True)
class _Scope:
    path: Path = ()
    loops: tuple[Loop, ...] = ()
    why_skipped: str = ""

    def skipping(self, reason: str) -> "_Scope":
        return dataclasses.replace(self, why_skipped=self.why_skipped or reason)

    def into(self, *steps: int) -> "_Scope":
        return dataclasses.replace(self, path=self.path + steps)

    def looping(self, length: int, *mesh: Any) -> "_Scope":
        return dataclasses.replace(self, loops=(*self.loops, Loop(self.path, length, *mesh)))


@dataclasses.dataclass(frozen=True)
class _Finder:
    closed_over: Mapping[int, Weight]
    found: dict[Path, Matmul] = dataclasses.field(default_factory=dict)
    narrow_values: list[Path] = dataclasses.field(default_factory=list)

    def body(self, jaxpr: Jaxpr, inputs: Sequence[Origin], scope: _Scope) -> list[Origin]:
        visit = lambda index, eqn, inputs: self.equation(eqn, inputs, scope.into(index))
        return walker.walk(jaxpr, inputs, visit, self.constant)

    def constant(self, value: Any) -> Origin:
        weight = self.closed_over.get(id(value))
        if not weight and not np.ndim(value):
            return Origin()
        return _input_origin(jax.typeof(value), weight, closed_over=True)

    def equation(self, eqn: Eqn, inputs: list[Origin], scope: _Scope) -> list[Origin]:
        name = eqn.primitive.name
        if name == "call_hi_primitive":
            raise NotImplementedError(
                "The function holds a call_hi_primitive, which hides its matmuls. "
                "If jax_remat3 or jax_custom_vjp3 is on, turn it off."
            )
        if any(origins.is_narrow(getattr(atom.aval, "dtype", bool)) for atom in eqn.invars):
            self.narrow_values.append(scope.path)
        if compat.is_transposed(eqn):
            scope = scope.skipping(BACKWARD)
        if name in MATMULS:
            return [self.matmul(eqn, inputs, scope)] * len(eqn.outvars)
        if name in origins.SUMS_SHARDS:
            self.note_sum(inputs, origins.mesh_axes(eqn))
        if name in walker.CONTAINERS:
            if why_not := walker.CONTAINERS[name].why_not:
                scope = scope.skipping(why_not)
            return self.container(eqn, inputs, scope)
        for i, jaxpr in enumerate(walker.bodies(eqn)):
            opaque = scope.into(i).skipping(f"it is inside {name}, which cannot be opened")
            self.body(jaxpr, [Origin(data=2)] * len(jaxpr.jaxpr.invars), opaque)
        return origins.follow(eqn, inputs)

    def container(self, eqn: Eqn, inputs: list[Origin], scope: _Scope) -> list[Origin]:
        name, bodies = eqn.primitive.name, walker.bodies(eqn)
        if name == "cond":
            if inputs[0].varies:
                scope = scope.skipping("it is in a branch that only some shards take")
            branches = [self.body(b, inputs[1:], scope.into(i)) for i, b in enumerate(bodies)]
            return [origins.join(outputs) for outputs in zip(*branches, strict=True)]
        if name == "scan":
            consts, carry, stacked = compat.scan_split(eqn, inputs)
            layer = [origins.sliced(origin, scope.path) for origin in stacked]
            inside = scope.looping(eqn.params["length"]).into(0)
            outputs = self.settle(lambda c: self.body(bodies[0], consts + c + layer, inside), carry)
            return [_leave_scan(origin, scope.path) for origin in outputs]
        if name == "while":
            tested, consts, carry = compat.while_split(eqn, inputs)
            carry = self.settle(lambda c: self.body(bodies[1], consts + c, scope.into(1)), carry)
            self.body(bodies[0], tested + carry, scope.into(0))
            return carry
        if name == "shard_map":
            return self.shard_map(eqn, inputs, scope)
        return self.body(bodies[0], inputs, scope.into(0))

    def settle(self, iterate: Any, carry: list[Origin]) -> list[Origin]:
        """Repeats a loop's body until what is known of its carry holds for every iteration."""
        while True:
            outputs = iterate(carry)
            widened = [_widen(old, new) for old, new in zip(carry, outputs, strict=False)]
            if widened == carry:
                return outputs
            carry = widened

    def shard_map(self, eqn: Eqn, inputs: list[Origin], scope: _Scope) -> list[Origin]:
        axes = walker.shard_axes(eqn)
        split = lambda spec: frozenset(jax.tree.leaves(tuple(spec))) & frozenset(axes)
        inputs = [
            dataclasses.replace(origin, varies=origin.varies | split(spec))
            for origin, spec in zip(inputs, eqn.params["in_specs"], strict=True)
        ]
        sizes = tuple(eqn.params["mesh"].shape[axis] for axis in axes)
        inside = scope.looping(math.prod(sizes), axes, sizes).into(0)
        outputs = self.body(walker.bodies(eqn)[0], inputs, inside)
        return [dataclasses.replace(o, varies=o.varies - frozenset(axes)) for o in outputs]

    def matmul(self, eqn: Eqn, inputs: list[Origin], scope: _Scope) -> Origin:
        left, right = inputs[:2]
        ranks = [o.weight.rank if o.weight else -1 for o in (left, right)]
        tiled = [bool(o.weight and o.weight.tiled) for o in (left, right)]
        if min(ranks) >= 2 and sum(tiled) == 1:  # Learned queries are this product's activation.
            ranks[tiled.index(True)] = -1
        side = int(ranks[1] >= min(ranks[0], 2))
        weight, reason = (left, right)[side].weight, scope.why_skipped
        output = origins.join(inputs)
        if min(ranks) >= 2:
            reason, weight = reason or _WEIGHTS_ONLY, output.weight
        else:
            own = frozenset([scope.path])
            output = Origin(data=2, upstream=own, varies=output.varies, addends=own)
        if (
            not weight
            and eqn.primitive.name == "dot_general"
            and not eqn.params["dimension_numbers"][0][0]
        ):
            reason, output = reason or _OUTER, origins.join(inputs)
        if not weight and (left.closed_over or right.closed_over):
            reason = reason or _CLOSED_OVER
        if MATMULS[eqn.primitive.name](eqn, side) is None:
            reason = reason or f"this form of {eqn.primitive.name} cannot be watched"
        operands: Any = eqn.invars[:2]
        if odd := [a.aval.dtype for a in operands if not _is_measurable(a.aval.dtype)]:
            reason = reason or f"its operands are {odd[0]}, and statistics stop at float32"
        self.found[scope.path] = Matmul(
            scope.path, eqn, (left, right), scope.loops, side, reason, weight
        )
        return output

    def note_sum(self, inputs: Sequence[Origin], axes: frozenset[str]) -> None:
        """A sum over shards of a product whose operands are both split completes a contraction."""
        for path in frozenset().union(*(origin.addends for origin in inputs)):
            matmul = self.found[path]
            split = axes & matmul.operands[0].varies & matmul.operands[1].varies
            self.found[path] = dataclasses.replace(matmul, summed_over=matmul.summed_over | split)


def _is_measurable(dtype: Any) -> bool:
    return dtype in INPUT_DTYPES or origins.is_narrow(dtype)


def _widen(old: Origin, new: Origin) -> Origin:
    both = origins.join([old, new])
    if old.weight and old.weight == new.weight:
        return both
    # Anything else that a loop carries changes from one iteration to the next.
    changed = bool(old.weight or new.weight)
    return dataclasses.replace(both, weight=None, data=2 if changed else both.data)


def _leave_scan(origin: Origin, scan: Path) -> Origin:
    if not (weight := origin.weight) or scan not in weight.index:
        return origin
    index = tuple(i for i in weight.index if i != scan)
    strides = weight.strides[: len(index) + 1]
    stack = dataclasses.replace(weight, index=index, strides=strides, rank=weight.rank + 1)
    return dataclasses.replace(origin, weight=stack)


def _named(matmuls: Sequence[Matmul], attention: bool) -> list[Matmul]:
    """Names the products of activations, and numbers the uses of each weight."""
    named: dict[Path, Matmul] = {}
    products, uses = collections.Counter[str](), collections.Counter[str]()
    for matmul in matmuls:
        if not matmul.weight and not matmul.why_skipped:
            sources = origins.join(matmul.operands).upstream
            before = [m for path, m in named.items() if path in sources and m.weight]
            prefix = origins.shared_prefix([m.bare_name for m in before])
            here = {loop.path for loop in matmul.loops}
            like = max(
                (m.weight for m in before if m.weight),
                key=lambda w: len(w.index),
                default=Weight("", 0, 2),
            )
            kept = [n for n, i in enumerate(like.index) if isinstance(i, int) or i in here]
            index = tuple(like.index[n] for n in kept)
            strides = (*(like.strides[n] for n in kept), (0, 1))
            weight = Weight(f"{prefix}bmm{products[f'{prefix}{index}']}", 0, 2, index, strides)
            products[f"{prefix}{index}"] += 1
            both = all(operand.upstream for operand in matmul.operands)
            reason = "" if attention else _NOT_ASKED_FOR if both else _NO_WEIGHT
            matmul = dataclasses.replace(
                matmul, weight=weight, is_attention=True, why_skipped=reason
            )
        if not matmul.why_skipped:
            layers = set(map(matmul.layer, matmul.iterations()))
            matmul = dataclasses.replace(matmul, use=max(map(uses.__getitem__, layers), default=0))
            for layer in layers:
                uses[layer] = matmul.use + 1
        named[matmul.path] = matmul
    return list(named.values())
