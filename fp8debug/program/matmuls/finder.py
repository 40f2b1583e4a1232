"""Follows the parameters through a program to every matmul, and decides which are sites."""

import collections
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from fp8debug import compat
from fp8debug.config.kernels import Kernel
from fp8debug.names import LayerId
from fp8debug.numerics.rounding import INPUT_DTYPES
from fp8debug.program.ir import containers, te_casts
from fp8debug.program.ir.containers import Control, Path
from fp8debug.program.ir.dtypes import is_narrow
from fp8debug.program.ir.expressions import Expression, Expressions
from fp8debug.program.ir.flow import Flow, Frame, Scope
from fp8debug.program.ir.primitives import Nature, mesh_axes, nature_of
from fp8debug.program.matmuls import kernels, origins, reasons, stacks
from fp8debug.program.matmuls.forms import Form
from fp8debug.program.matmuls.matmul import Matmul, flops_of
from fp8debug.program.matmuls.origins import Data, Origin, Weight
from fp8debug.program.matmuls.parameters import Leaf, Parameters, shared_prefix
from fp8debug.program.matmuls.reasons import Reason
from fp8debug.program.matmuls.stacks import Axis, Level, Split


class Finder(Flow[Origin]):
    """Collects in `found` every matmul, in the order of the program."""

    def __init__(
        self, parameters: Parameters, expressions: Expressions, declared: Sequence[Kernel]
    ) -> None:
        self.parameters, self.expressions, self.declared = parameters, expressions, declared
        self.found: dict[Path, Matmul] = {}
        self._divergent: set[Path] = set()  # branches and loops about which shards disagree
        self._unchecked = _axes_of_data()

    def argument(self, aval: ShapedArray, leaf: Leaf | None, index: int | None = None) -> Origin:
        varies, shape = compat.varying_axes(aval), getattr(aval, "shape", ())
        if leaf:
            weight = Weight(
                names=(leaf.name,),
                size=math.prod(shape),
                rank=len(shape),
                axes=stacks.whole(shape),
                inputs=frozenset([] if index is None else [index]),
                is_stored_narrow=leaf.is_quantized or is_narrow(aval),
            )
            return Origin(weight, varies=varies, is_codes=is_narrow(aval))
        varies |= self._unchecked
        data = Data.NUMBER if math.prod(shape) == 1 else Data.ARRAY
        is_codes = is_narrow(aval) and jnp.issubdtype(aval.dtype, jnp.floating)
        return Origin(data=data, varies=varies, is_rounded=is_codes, is_codes=is_codes)

    def constant(self, value: jax.Array) -> Origin:
        leaf = self.parameters.by_identity.get(id(value))
        if not leaf and not np.ndim(value):
            return Origin()
        return replace(self.argument(jax.typeof(value), leaf), is_closed_over=not leaf)

    def decide(self, predicate: Origin, scope: Scope) -> None:
        if predicate.varies:
            self._divergent.add(scope.path)

    def container(self, scope: Scope, inputs: list[Origin], outputs: list[Origin]) -> None:
        for path, matmul in self.found.items() if scope.path in self._divergent else ():
            if path[: len(scope.path)] == scope.path:
                self.found[path] = replace(matmul, reason=matmul.reason or reasons.SOME_SHARDS)

    def either(self, facts: Sequence[Origin], scope: Scope, inputs: list[Origin]) -> Origin:
        origin = origins.either(facts)
        origin = replace(origin, varies=origin.varies | inputs[0].varies)
        if containers.control_of(scope.eqn) is not Control.BRANCH:
            return origin
        return replace(origin, predicate=self._predicate(scope.path), cases=tuple(facts))

    def _predicate(self, branch: Path) -> int:
        return self.expressions.equations[branch].inputs[0].number

    def widen(self, entered: Origin, produced: Origin) -> Origin:
        both = origins.join([entered, produced])
        both = replace(both, is_rounded=entered.is_rounded or produced.is_rounded)
        both = replace(both, is_codes=entered.is_codes or produced.is_codes)
        old, new = entered.weight, produced.weight
        if old and new and (old == new or (produced.is_update and old.names == new.names)):
            return replace(both, weight=replace(old, changes=new.changes or old.changes))
        # Anything else that a loop carries changes from one iteration to the next.
        return replace(both, weight=None, data=Data.ARRAY if old or new else both.data)

    def enter(self, fact: Origin, frame: Frame, position: int, inputs: list[Origin]) -> Origin:
        # Differentiation splits a branch in two, and the halves pass values in shared places.
        if frame.control is Control.BRANCH and fact.predicate == self._predicate(frame.path):
            return fact.cases[frame.index]
        fact = replace(
            fact, cases=tuple(self.enter(c, frame, position, inputs) for c in fact.cases)
        )
        if frame.control is Control.SHARDS:
            return _sharded(fact, frame, position)
        if not fact.weight or position not in frame.body.stacked:
            return fact
        return replace(fact, weight=fact.weight.without(0, Level(fact.weight.axes[0], frame.path)))

    def leave(self, fact: Origin, frame: Frame, position: int) -> Origin:
        fact = replace(fact, cases=tuple(self.leave(c, frame, position) for c in fact.cases))
        weight = fact.weight
        if frame.control is Control.SHARDS:
            splits = _splits(frame, "out_specs", position, frame.eqn.outvars[position].aval)
            copies = frozenset(split for split in splits if split[1] not in fact.varies)
            varies = fact.varies - frozenset(containers.shard_axes(frame.eqn))
            fact = replace(fact, varies=varies, copies=copies)
            weight = weight and _assembled(weight, frame, position)
        elif weight and frame.control is Control.SCAN:
            weight = _restacked(weight, frame.path, position >= len(frame.body.carry))
        if weight and weight.picks and frame.control not in (Control.CALL, Control.CUSTOM):
            weight = replace(weight, picks=(), changes=True)  # The indices stay behind.
        return replace(fact, weight=weight)

    def operation(self, scope: Scope, inputs: list[Origin]) -> list[Origin]:
        eqn, operands = scope.eqn, self.expressions.equations[scope.path].inputs
        if form := kernels.form_of(eqn, self.declared):
            return self._matmul(scope, form, inputs, form.unpack(operands))
        if nature_of(eqn) is Nature.SUM_SHARDS:
            self._note_sum(inputs, mesh_axes(eqn))
        if reason := _hidden(scope, inputs):
            weight = max(_matrices(inputs), key=lambda w: w.size, default=None)
            flops = _estimated_flops(inputs, operands)
            self.found[scope.path] = Matmul(scope, None, operands, (), 0, reason, weight, flops)
        return origins.follow(scope, inputs, self.expressions.equations[scope.path])

    def _matmul(
        self, scope: Scope, form: Form, inputs: list[Origin], operands: Sequence[Expression]
    ) -> list[Origin]:
        pair = tuple(inputs[i] for i in form.operands)
        side, weight, reason = _roles(scope, pair)
        is_integer = all(operands[i].aval.dtype == np.int32 for i in form.operands)
        if is_integer and all(operands[i].follows_from(set()) for i in form.operands):
            reason = reasons.CONSTANTS  # as a Hadamard matrix is made
        reason = reason or _obstacle(scope, form, side) if form.contracts else reasons.NOT_A_GEMM
        flops = flops_of(scope.eqn, form, side, operands)
        self.found[scope.path] = Matmul(scope, form, operands, pair, side, reason, weight, flops)
        if reason in (reasons.WEIGHTS_ONLY, reasons.CONSTANTS) or (
            reason is reasons.NOT_A_GEMM and not scope.is_transposed
        ):
            return origins.follow(scope, inputs, self.expressions.equations[scope.path])
        output = Origin(
            data=Data.ARRAY,
            upstream=frozenset([scope.path]),
            varies=origins.join(inputs).varies,
            addends=frozenset([(scope.path, frozenset())]),
            is_update=reason is reasons.OPTIMIZER or (scope.is_transposed and not weight),
        )
        return [output] * len(scope.eqn.outvars)

    def _note_sum(self, inputs: Sequence[Origin], axes: frozenset[str]) -> None:
        """A sum over shards of a product whose operands are both split completes a contraction."""
        for path, weighed in frozenset().union(*(origin.addends for origin in inputs)):
            matmul = self.found[path]
            split = (axes - weighed) & matmul.origins[0].varies & matmul.origins[1].varies
            self.found[path] = replace(matmul, summed_over=matmul.summed_over | split)


def _axes_of_data() -> frozenset[str]:
    """The mesh axes around the call where types do not say what is split. `pmap` splits data."""
    if compat.tracks_varying_axes():
        return frozenset()
    sizes = jax.sharding.get_abstract_mesh().shape
    if any(sizes[axis] > 1 for axis in compat.manual_axes() if axis not in compat.pmap_axes()):
        raise ValueError(
            "This call is inside a shard_map with check_vma=False, where nothing says which of its "
            "arrays are split. Set check_vma=True, or wrap the function that holds the shard_map."
        )
    return frozenset(compat.manual_axes())


def _roles(scope: Scope, pair: Sequence[Origin]) -> tuple[int, Weight | None, Reason | None]:
    """Which operand is the weight, that weight, and why the product is no site."""
    ranks = [o.weight.rank if o.weight else -1 for o in pair]
    spread = [bool(o.weight and o.weight.is_spread) for o in pair]
    if min(ranks) >= 2 and sum(spread) == 1:  # Learned queries are this product's activation.
        ranks[spread.index(True)] = -1
    side = int(ranks[1] >= min(ranks[0], 2))
    weight = pair[side].weight
    takes_update = pair[1 - side].is_update or (pair[side].is_update and not weight)
    if takes_update and not scope.is_differentiated:
        return side, None, reasons.OPTIMIZER
    if min(ranks) >= 2:
        return side, origins.join(pair).weight, reasons.WEIGHTS_ONLY
    if not weight and any(o.is_closed_over for o in pair):
        return side, None, reasons.CLOSED_OVER
    return side, weight, None


def _obstacle(scope: Scope, form: Form, side: int) -> Reason | None:
    if any(frame.body.is_test for frame in scope.frames):
        return reasons.LOOP_TEST
    if any(containers.is_batched(frame.eqn) for frame in scope.within(Control.WHILE)):
        return reasons.BATCHED_LOOP
    if not scope.is_transposed and not form.views(side):
        return reasons.unknown_form(scope.eqn.primitive.name)
    for aval in (scope.eqn.invars[i].aval for i in form.operands):
        if aval.dtype not in INPUT_DTYPES and not is_narrow(aval):
            return reasons.too_wide(aval.dtype)
    return None


def _matrices(inputs: Sequence[Origin]) -> list[Weight]:
    return [o.weight for o in inputs if o.weight and o.weight.rank >= 2]


def _hidden(scope: Scope, inputs: Sequence[Origin]) -> Reason | None:
    """Why an equation that may multiply matrices is not watched. None if it does not."""
    eqn = scope.eqn
    name, nature = eqn.primitive.name, nature_of(eqn)
    has_weight = bool(_matrices(inputs)) and bool(eqn.outvars)
    has_data = any(not o.weight and o.data is Data.ARRAY for o in inputs)
    if nature is Nature.FOREIGN and has_weight and name not in te_casts.NO_PRODUCTS:
        if any(o.is_update for o in inputs) and not scope.is_differentiated:
            return reasons.OPTIMIZER
        return reasons.undeclared(kernels.called(eqn)) if has_data else reasons.PREPARES
    if nature is Nature.PRODUCT:
        reason = reasons.unknown_form(name)
    elif any(nature_of(e) is Nature.PRODUCT for e in containers.inside(eqn)):
        reason = reasons.opaque(kernels.called(eqn))
    else:
        return None
    # A fused attention kernel takes only activations.
    is_attention = not has_weight and all(o.upstream for o in inputs[:2] if o.data is Data.ARRAY)
    return replace(reason, is_gap=not is_attention or name == "call_hi_primitive")


def _estimated_flops(inputs: Sequence[Origin], operands: Sequence[Expression]) -> int:
    """As if each matrix that enters a call met every row of its largest activation."""
    pairs = list(zip(inputs, operands, strict=True))
    arrays = [x.aval.shape for o, x in pairs if not o.weight and getattr(x.aval, "shape", ())]
    rows = math.prod(max(arrays, key=math.prod, default=(1,))[:-1])
    matrices = [x.aval.shape for o, x in pairs if o.weight and o.weight.rank >= 2]
    return sum(2 * rows * math.prod(shape[-2:]) for shape in matrices)


def _splits(frame: Frame, specs: str, position: int, aval: ShapedArray) -> list[tuple[int, str]]:
    """Each mesh axis that splits an array, after the array's axis, counted from the end."""
    pairs = containers.split_axes(frame.eqn, frame.eqn.params[specs][position])
    return [(axis - aval.ndim, name) for axis, name in pairs]


def _sharded(origin: Origin, frame: Frame, position: int) -> Origin:
    """JAX passes even a replicated value from one `shard_map` to the next as a split one."""
    splits = _splits(frame, "in_specs", position, frame.eqn.invars[position].aval)
    splits = [split for split in splits if split not in origin.copies]
    origin = replace(origin, varies=origin.varies | {a for _, a in splits}, copies=frozenset())
    if not (weight := origin.weight):
        return origin
    inside = containers.equations(frame.body.jaxpr)
    rings = {axis for e in inside if e.primitive.name == "ppermute" for axis in mesh_axes(e)}
    axes, shape = list(weight.axes), frame.body.jaxpr.in_avals[position].shape
    for i in dict(splits):
        names = tuple(axis for place, axis in splits if place == i)
        if shape[i] != frame.eqn.invars[position].aval.shape[i]:
            split = Split(frame.path, names, axes[i], shape[i], rings.issuperset(names))
            axes[i] = Axis(axes[i].leaf, range(shape[i]), split)
    return replace(origin, weight=replace(weight, axes=tuple(axes)))


def _assembled(weight: Weight, frame: Frame, position: int) -> Weight:
    """A weight as it leaves a `shard_map`."""

    def whole(axis: Axis, size: int) -> Axis:
        split = axis.split
        if not split or split.loop != frame.path:
            return axis
        is_back = axis.is_whole(split.part) and size == len(split.whole.places or ())
        return split.whole if is_back else Axis(axis.leaf)

    shape = frame.eqn.outvars[position].aval.shape
    inside = lambda level: level.axis.split and level.axis.split.loop == frame.path
    levels = tuple(level for level in weight.levels if not inside(level))
    rank = weight.rank + len(weight.levels) - len(levels)
    return replace(weight, axes=tuple(map(whole, weight.axes, shape)), levels=levels, rank=rank)


def _restacked(weight: Weight, scan: Path, is_stacked: bool) -> Weight:
    """A weight as it leaves a scan."""
    own = [level.axis for level in weight.levels if level.loop == scan]
    levels = tuple(level for level in weight.levels if level.loop != scan)
    if not is_stacked:
        return replace(weight, levels=levels)
    axes = (own[0] if own else Axis(), *weight.axes)
    return replace(weight, axes=axes, levels=levels, rank=weight.rank + len(own))


def named(matmuls: Sequence[Matmul], attention: bool) -> list[Matmul]:
    """Names the forward products of activations, and numbers the uses of each weight."""
    found: dict[Path, Matmul] = {}
    products, uses = collections.Counter[Hashable](), collections.Counter[LayerId]()
    for matmul in matmuls:
        if not matmul.weight and not matmul.reason:
            sources = origins.join(matmul.origins).upstream
            before = [found[path].weight for path in sorted(sources & found.keys())]
            matmul = _as_attention(matmul, [w for w in before if w], products, attention)
        if not matmul.reason:
            layers = matmul.layers
            matmul = replace(matmul, use=max(map(uses.__getitem__, layers), default=0))
            for layer in layers:
                uses[layer] = matmul.use + 1
        found[matmul.path] = matmul
    return list(found.values())


def _as_attention(
    matmul: Matmul, before: Sequence[Weight], products: collections.Counter[Hashable], wanted: bool
) -> Matmul:
    """It is named after the sites that feed it, and stands where they do in a stack."""
    prefix = shared_prefix([weight.name for weight in before])
    here = {None, *(loop.path for loop in matmul.loops)}
    deepest = max((weight.levels for weight in before), key=len, default=())
    levels = tuple(level for level in deepest if level.loop in here)
    name = f"{prefix}bmm{products[prefix, levels]}"
    products[prefix, levels] += 1
    reason = None if wanted else _why_not(matmul.origins)
    weight = Weight((name,), 0, 2, levels=levels, changes=True)
    return replace(matmul, weight=weight, is_attention=True, reason=reason)


def _why_not(pair: Sequence[Origin]) -> Reason:
    if mixed := pair[0].mixed_with or pair[1].mixed_with:
        return reasons.mixed(mixed)
    return reasons.ATTENTION if all(origin.upstream for origin in pair) else reasons.NO_WEIGHT
