"""Finds the quantization that a program does itself, as with Flax's FP8 ops, qwix or AQT.

No library is known by name. A *cast* is this pattern, read backwards from a matmul's operand:

    original -> scaled -> clipped or rounded -> converted to 8 bits or fewer -> [scaled back]
"""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fp8debug.ir.expressions import Expression, Known
from fp8debug.ir.primitives import CLIPS, SAME_NUMBERS, Nature, named
from fp8debug.matmuls import cast_scales
from fp8debug.matmuls.cast_scales import Factor, factor_of, size
from fp8debug.matmuls.origins import is_narrow
from fp8debug.numerics.survey import Outcome
from pallas_kernels.formats import FORMATS

_SAME = SAME_NUMBERS | named(Nature.BARRIER)
_SCALES = named(Nature.SCALE)
_LIMITS = named(Nature.CLIP, Nature.ROUND)
_SHAPES_NOISE = _SAME | _SCALES | _LIMITS | named(Nature.ADD, Nature.DTYPE_BOUND)
_SHAPES_NOISE |= {"or", "shift_right_logical"}
_SLACK = 1 + 2.0**-20  # A scale made from the amax may put that a rounding past the limit.
# Which input holds what is written into a cache.
_WRITES = {"dynamic_update_slice": 1, "scatter": 2}


def _chain(last: Expression, through: Collection[str]) -> list[Expression]:
    """The value and those before it, along the operand that has as many numbers as it has."""
    chain = [last]
    while chain[-1].primitive in through and not _is_cast(chain[-1]):
        before = max(chain[-1].inputs, key=lambda x: (x.extent, size(x)))
        if size(before) != size(last):
            break
        chain.append(before)
    return chain


def _is_cast(expression: Expression) -> bool:
    if expression.primitive != "convert_element_type" or not is_narrow(expression.aval.dtype):
        return False
    source = expression.inputs[0].aval.dtype
    return jnp.issubdtype(source, jnp.floating) and not is_narrow(source)


def _straight_through(total: Expression) -> Expression | None:
    """The `q` of `x + stop_gradient(q - x)`."""
    for x, change in (total.inputs, total.inputs[::-1]) if total.primitive == "add" else ():
        difference = _chain(change, _SAME)[-1]
        if difference.primitive == "sub" and difference.inputs[1] is x:
            return difference.inputs[0]
    return None


def _without_noise(total: Expression) -> Expression | None:
    """The `x` of `x + random numbers`, as stochastic rounding has it."""
    for x, noise in (total.inputs, total.inputs[::-1]) if total.primitive == "add" else ():
        if _chain(noise, _SHAPES_NOISE)[-1].primitive == "random_bits":
            return x
    return None


def _written(operand: Expression) -> Expression | None:
    """What this call wrote into the cache that the operand is read from."""
    through = _SAME | _SCALES | {"slice", "dynamic_slice", "gather", "tile"}
    while operand.primitive in through and not _is_cast(operand):
        operand = max(operand.inputs, key=lambda before: before.extent)
    return operand.inputs[_WRITES[operand.primitive]] if operand.primitive in _WRITES else None


def _laid_out(x: Any, chain: Sequence[Expression]) -> Any:
    """`x`, from the layout of what went into the chain's last step to that of its first."""
    for step in reversed(chain):
        if step.eqn and step.primitive == "transpose":
            x = x.transpose(step.eqn.params["permutation"])
        x = x.reshape(step.aval.shape)
    return x


def _has_zero_point(scaled: Expression, factors: Sequence[Factor], dtype: Any) -> bool:
    """Whether the cast takes an offset out of the values, before their scale or after it."""
    shift = _chain(factors[-1].array, _SAME)[-1] if factors else scaled
    if shift.primitive not in ("add", "sub"):
        return False
    offset, array = sorted(shift.inputs, key=lambda x: (x.extent, size(x)))
    if offset.extent == array.extent:
        return False
    if not factors:  # A norm's gain and bias have the same form, but are not single numbers.
        factor = factor_of(_chain(array, _SAME)[-1])
        return bool(factor and max(offset.extent, factor.scale.extent) == 1)
    is_unsigned = jnp.issubdtype(dtype, jnp.unsignedinteger)
    return is_unsigned or cast_scales.comes_from_extreme(offset, [array])


def _largest(dtype: Any) -> float:
    return float((jnp.iinfo if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo)(dtype).max)


def wide(expression: Expression, known: Known) -> jax.Array:
    return jnp.asarray(expression.value(known)).astype(jnp.float32)


@dataclasses.dataclass(frozen=True, eq=False)
class OwnCast:
    after: tuple[Expression, ...]  # from the operand back to the narrow value
    before: tuple[Expression, ...]  # from there back to the scaled value
    factors: tuple[Factor, ...]  # from there back to the original
    is_written: bool = False  # it is only the part of the operand that went into a cache now
    # From `original` back to the product with the other operand's scale, if that was folded in.
    folded: tuple[Expression, ...] = ()

    @classmethod
    def behind(cls, operand: Expression) -> "OwnCast | None":
        after = _chain(operand, _SAME | _SCALES)
        if rounded := _straight_through(after[-1]):
            after += _chain(rounded, _SAME | _SCALES)
        if not _is_cast(after[-1]):
            cast = (part := _written(operand)) and cls.behind(part)
            return dataclasses.replace(cast, is_written=True) if cast else None
        before = _chain(after[-1].inputs[0], _SAME | _LIMITS)
        if clean := _without_noise(before[-1]):
            before += _chain(clean, _SAME | _LIMITS)
        dtype = after[-1].aval.dtype
        factors = cast_scales.of_cast(before[-1], after, _largest(dtype))
        needs_scale = jnp.issubdtype(dtype, jnp.integer) or any(
            x.primitive in _SCALES for x in after
        )
        if (needs_scale and not factors) or _has_zero_point(before[-1], factors, dtype):
            return None
        return cls(tuple(after), tuple(before), factors)

    @property
    def original(self) -> Expression:
        return self.factors[-1].array if self.factors else self.before[-1]

    def unfolded(self, other: "OwnCast | None") -> "OwnCast":
        """Sees through a product with the scale of the other operand's cast."""
        chain = _chain(self.original, _SAME)
        fold = factor_of(chain[-1]) if chain[-1].primitive == "mul" else None
        is_folded = fold and other and any(fold.scale.root == f.scale.root for f in other.factors)
        return dataclasses.replace(self, folded=tuple(chain)) if is_folded else self

    @property
    def format(self) -> str:
        dtype = self.after[-1].aval.dtype
        return next((name for name, f in FORMATS.items() if f.dtype == dtype), str(dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.after[0].aval.shape

    @property
    def needs(self) -> list[Expression]:
        folded = self.folded[-1].inputs if self.folded else ()
        scales = (factor.scale for factor in self.factors)
        clips = (step for step in self.before if step.primitive in CLIPS)
        return [self.after[-1], *clips, self.before[-1], self.original, *scales, *folded]

    def _in_place(self, x: Any) -> Any:
        """From the scaled value's layout to the operand's."""
        x = jnp.broadcast_to(x, self.before[-1].aval.shape)
        return _laid_out(x, [*self.after, *self.before[:-1]])

    def codes(self, known: Known) -> jax.Array:
        # Without the barrier, XLA:GPU may delete the cast together with this one back.
        codes = jax.lax.optimization_barrier(self.after[-1].value(known))
        return _laid_out(codes.astype(jnp.float32), self.after[:-1])

    def _scale_inv(self, known: Known) -> jax.Array:
        scale = jnp.ones((), jnp.float32)
        for factor in self.factors:
            scale = factor.undone(scale, wide(factor.scale, known))
        return scale

    def _clipped(self, known: Known) -> jax.Array:
        """In the operand's layout. An integer is clipped if it is more than a whole step off."""
        dtype, scaled = self.after[-1].aval.dtype, wide(self.before[-1], known)
        if jnp.issubdtype(dtype, jnp.integer):
            return jnp.abs(self._in_place(scaled) - self.codes(known)) > 1
        found = [self._in_place(jnp.abs(scaled) > _largest(dtype) * _SLACK)]
        for i, (step, earlier) in enumerate(itertools.pairwise(self.before)):
            if step.primitive in CLIPS:
                is_cut = jnp.abs(wide(earlier, known)) > jnp.abs(wide(step, known)) * _SLACK
                found.append(_laid_out(is_cut, [*self.after, *self.before[:i]]))
        return functools.reduce(jnp.logical_or, found)

    def restored(self, known: Known) -> jax.Array:
        """What the codes stand for, with any folded scale still in it."""
        return self.codes(known) * self._in_place(self._scale_inv(known))

    def seen(self, known: Known) -> tuple[jax.Array, Outcome]:
        """The original and what became of it, in the operand's layout."""
        original, restored = wide(self.original, known), self.restored(known)
        if self.folded and (product := factor_of(self.folded[-1])):
            shape = self.folded[-1].aval.shape
            spread = (jnp.broadcast_to(wide(x, known), shape) for x in product[:2])
            original, fold = (_laid_out(factor, self.folded[:-1]) for factor in spread)
            restored = jnp.where(restored == 0, 0, restored / self._in_place(fold))
        outcome = Outcome(restored, self._scale_inv(known), self._clipped(known))
        return self._in_place(original), outcome
