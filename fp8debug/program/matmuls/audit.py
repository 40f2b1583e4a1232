"""What can be known of a GEMM whose operands the program quantizes itself."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from fp8debug.program.casts.operands import OwnCast, wide
from fp8debug.program.ir.dtypes import is_narrow
from fp8debug.program.ir.expressions import Expression, Expressions, Known
from fp8debug.program.matmuls import undoing
from fp8debug.program.matmuls.matmul import Matmul

# An operand in its true units, but for a scale that was folded into the other one.
Restore = Callable[[Known], jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Audit:
    casts: Mapping[str, OwnCast]
    unfollowed: frozenset[str]  # operands that the program rounds in a way that cannot be read
    unavailable: frozenset[str]  # tensors that exist in the program only as codes, or scaled
    factors: Mapping[str, Restore]  # of the result, if that must be computed again
    is_quantized: bool  # the product itself is a narrow one, so no other recipe can be emulated


def audit_of(
    matmul: Matmul,
    sides: Mapping[str, int],
    result: str,
    forward: Audit | None,
    expressions: Expressions,
) -> Audit | None:
    """None if no operand was narrow. `forward` is the site's, for a GEMM of the backward pass."""
    operands = {name: matmul.operand(side) for name, side in sides.items()}
    raw = {name for name, operand in operands.items() if is_narrow(operand.aval)}
    rounded = {name for name, side in sides.items() if matmul.origins[side].is_rounded}
    codes = raw | {name for name, side in sides.items() if matmul.origins[side].is_codes}
    if not codes and not rounded:
        return None
    held, earlier = expressions.in_reach(matmul.path), forward.casts if forward else {}
    found, casts = _casts(matmul, sides, earlier, expressions)
    casts = {name: c for name, c in casts.items() if all(x.follows_from(held) for x in c.needs)}
    first, second = sides
    if "gradient" in casts:
        casts["gradient"] = casts["gradient"].unfolded(found.get(second) or earlier.get(second))
    is_folded = first in casts and bool(casts[first].folded)

    def factor(name: str) -> Restore | None:
        cast, operand, saved = casts.get(name), operands[name], earlier.get(name)
        is_saved = saved and operand.number == saved.after[-1].number
        if name == second and is_folded and name in codes and (is_saved or name in found):
            return _rescaled(operand, None, held)
        if cast:
            return None if cast.is_written else cast.restored
        if is_saved and name in codes and first in casts:
            return _rescaled(operand, saved, held)
        return None if name in codes or name in found else functools.partial(wide, operand)

    factors = {name: restore for name in sides if (restore := factor(name))}
    unavailable, form = (codes | found.keys()) - casts.keys(), matmul.form
    assert form
    if form.is_opaque and (form.scales or not form.offsets):
        # A kernel's own result is the true one, unless a scale is left to take out.
        is_unclear = unavailable and form.unpack is list and _has_two_scales(matmul)
        is_true = not is_unclear and not any(cast.later for cast in casts.values())
        unavailable, factors = unavailable if is_true else unavailable | {result}, {}
    elif not found and not codes:
        factors = {}
    elif len(factors) < 2 or _is_in_pieces(matmul, sides[second], forward):
        unavailable, factors = unavailable | {result}, {}
    unfollowed = frozenset((rounded | codes) - casts.keys())
    is_quantized = bool(raw) or any(not cast.is_written for cast in found.values())
    return Audit(casts, unfollowed, frozenset(unavailable), factors, is_quantized)


def _casts(
    matmul: Matmul, sides: Mapping[str, int], earlier: Mapping[str, OwnCast], values: Expressions
) -> tuple[dict[str, OwnCast], dict[str, OwnCast]]:
    """The operands' casts; and those of them whose scale is seen to be taken out again."""
    assert matmul.form
    later, scales = undoing.later_steps(matmul, values), matmul.form.scales
    factors = [step.factor for step in later]
    found, casts = {}, {}
    for name, side in sides.items():
        operand = matmul.operand(side)
        if scales and (cast := OwnCast.in_kernel(operand, matmul.inputs[scales[side]])):
            found[name] = casts[name] = cast
        elif cast := OwnCast.behind(operand, factors, values.users):
            found[name] = cast
    for (name, side), other in zip(sides.items(), reversed([*sides]), strict=True):
        if (cast := found.get(name)) and name not in casts:
            rival = found.get(other) or earlier.get(other)
            if (
                cast := cast
                if cast.is_written
                else undoing.undone(cast, rival, matmul, side, later)
            ):
                casts[name] = cast
    return found, casts


def _has_two_scales(matmul: Matmul) -> bool:
    """NVFP4 has one for the tensor, which JAX's own kernels leave to their caller."""
    return matmul.operand(0).aval.dtype == jnp.float4_e2m1fn


def _rescaled(codes: Expression, cast: OwnCast | None, held: set[Expression]) -> Restore | None:
    """Codes that the forward pass saved. Their scale is known again if it is one number."""
    scales = []
    for factor in cast.factors if cast else ():
        own = [factor.scale] if factor.scale.extent == 1 and factor.scale.follows_from(held) else []
        saved = [x for x in held if x.number == factor.scale.number and x.aval.size == 1]
        if not saved + own:
            return None
        scales.append((factor, (saved + own)[0]))

    def restore(known: Known) -> jax.Array:
        values = wide(codes, known)
        for factor, scale in scales:
            values = factor.undone(values, wide(scale, known).ravel()[0])
        return values

    return restore


def _is_in_pieces(matmul: Matmul, second: int, forward: Audit | None) -> bool:
    """Whether the result is one product for each block of the contraction, not yet summed."""
    if not matmul.scope.is_transposed:
        return matmul.is_tiled
    views = matmul.form and matmul.form.views(second)
    return bool(views and views.first.batch)
