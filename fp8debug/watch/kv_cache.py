"""Rounds the keys and the values of attention, as a server's cache holds them.

They are known by the softmax: the values are what its result is multiplied by, and the keys lie
along the axis that it sums over. Both get their scales along the channels of one token and head.
"""

import functools
from collections.abc import Callable, Iterator

from fp8debug.compat import Arrays
from fp8debug.numerics import recipes
from fp8debug.numerics.recipes import AnyRecipe
from fp8debug.program.call import Call
from fp8debug.program.ir import axes
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.expressions import Expression
from fp8debug.program.ir.primitives import Nature, nature_of
from fp8debug.program.matmuls.gemm import Gemm
from fp8debug.program.matmuls.inventory import Matmuls
from fp8debug.program.rewrite import Replacing, rewrite
from fp8debug.watch import stages
from fp8debug.watch.quantizing import Quantizing
from fp8debug.watch.stages import GemmCall


def with_cache(call: Call, recipe: AnyRecipe | None) -> Call:
    if not recipe:
        return call
    own = products(call, recipe)
    rule = Replacing(lambda step, inputs: own[step.path](inputs), own)
    return call.retraced(lambda call: rewrite(call, rule)[0])


def products(call: Call, recipe: AnyRecipe) -> dict[Path, Callable[[Arrays], Arrays]]:
    """What takes the place of each product that reads the cache."""
    sites = Matmuls.of(call.jaxpr, call.parameters, attention=True).sites
    gemms, found = {gemm.path: gemm for gemm in sites if gemm.site.is_attention}, {}
    for mixing in gemms.values():
        for name, side in mixing.sides.items():
            tokens = mixing.tensors[name].view.columns[-1]
            for path, axis in _scores(mixing.matmul.operand(side), tokens):
                if (scoring := gemms.get(path)) and (keys := _holder(scoring, axis)):
                    (values,) = mixing.sides.keys() - {name}
                    found[path] = functools.partial(_product, scoring, keys, recipe, False)
                    found[mixing.path] = functools.partial(_product, mixing, values, recipe, True)
    if not found:
        raise ValueError(
            "kv_cache= finds no attention: no product of activations feeds a softmax that feeds "
            "another. For a fused kernel, use its plain JAX form."
        )
    return found


def _product(gemm: Gemm, name: str, recipe: AnyRecipe, is_turned: bool, inputs: Arrays) -> Arrays:
    stage = Quantizing(((name, recipes.method(recipe, "activation", is_turned)),))
    return stages.run([stage], GemmCall(gemm, inputs)).outputs


def _holder(gemm: Gemm, axis: int) -> str | None:
    """The one operand that this axis of the result comes from."""
    assert gemm.matmul.form
    names = [name for name, side in gemm.sides.items() if axis in gemm.matmul.form.kept(side)]
    return names[0] if len(names) == 1 else None


def _scores(start: Expression, axis: int) -> Iterator[tuple[Path, int]]:
    """The nearest products behind an exponential, each with where the axis lies in its result."""
    pending, seen = [(start, axis, False)], set()
    while pending:
        value, axis, is_raised = state = pending.pop()
        if state in seen or not value.eqn:
            continue
        seen.add(state)
        if (nature := nature_of(value.eqn)) is not Nature.PRODUCT:
            is_raised |= nature is Nature.EXPONENTIAL
            pending += [(x, k, is_raised) for x in value.inputs for k in _axes_in(x, value, axis)]
        elif is_raised:
            yield value.path, axis


def _axes_in(operand: Expression, result: Expression, axis: int) -> list[int]:
    """The operand's axis that becomes this one, whole."""
    ours, theirs = operand.aval.shape, result.aval.shape
    if (moved := axes.rearranged(result.eqn)) is not None:
        found = [old for old, new in moved.items() if new == axis]
    elif result.primitive in ("reshape", "squeeze"):
        found = [i for i, span in enumerate(axes.spans(ours)) if span == axes.spans(theirs)[axis]]
    else:
        found = [axis] * (len(ours) == len(theirs))
    return [i for i in found if ours[i] == theirs[axis]]
