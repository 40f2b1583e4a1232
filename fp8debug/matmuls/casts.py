"""Finds the quantization that a program does itself, as with Flax's FP8 ops, qwix or AQT.

No library is known by name. A *cast* is this pattern, read backwards from a matmul's operand:

    original -> scaled -> clipped or rounded -> converted to 8 bits or fewer -> [scaled back]
"""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fp8debug.ir.expressions import Expression, Known
from fp8debug.ir.primitives import SAME_NUMBERS, Nature, named
from fp8debug.matmuls.origins import is_narrow
from fp8debug.numerics.survey import Outcome
from pallas_kernels.formats import FORMATS

_SAME = SAME_NUMBERS | named(Nature.BARRIER)
_SCALES = named(Nature.SCALE)
_LIMITS = named(Nature.CLIP, Nature.ROUND)
_SHAPES_NOISE = _SAME | _SCALES | _LIMITS | named(Nature.ADD, Nature.DTYPE_BOUND)
_SHAPES_NOISE |= {"or", "shift_right_logical"}
# Which input holds what is written into a cache.
_WRITES = {"dynamic_update_slice": 1, "scatter": 2}


def _size(expression: Expression) -> int:
    return math.prod(expression.aval.shape)


def _chain(last: Expression, through: Collection[str]) -> list[Expression]:
    """The value and those before it, along the operand that has as many numbers as it has."""
    chain = [last]
    while chain[-1].primitive in through and not _is_cast(chain[-1]):
        before = max(chain[-1].inputs, key=lambda x: (x.extent, _size(x)))
        if _size(before) != _size(last):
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


def _factors(product: Expression) -> tuple[Expression, Expression] | None:
    """An array and its scale."""
    if product.primitive == "div":
        return product.inputs[0], product.inputs[1]
    if product.primitive == "mul":
        scale, array = sorted(product.inputs, key=lambda x: (x.extent, _size(x)))
        return (array, scale) if scale.extent < max(_size(product), 2) else None
    return None


def wide(expression: Expression, known: Known) -> jax.Array:
    return jnp.asarray(expression.value(known)).astype(jnp.float32)


@dataclasses.dataclass(frozen=True, eq=False)
class OwnCast:
    after: tuple[Expression, ...]  # from the operand back to the narrow value
    before: tuple[Expression, ...]  # from there back to the scaled value
    original: Expression
    scale: Expression | None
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
        if factors := _factors(before[-1]):
            return cls(tuple(after), tuple(before), *factors)
        is_integer = jnp.issubdtype(after[-1].aval.dtype, jnp.integer)  # then it has a zero point
        if is_integer or any(step.primitive in _SCALES for step in after):
            return None
        return cls(tuple(after), tuple(before), before[-1], None)

    def unfolded(self, other: "OwnCast | None") -> "OwnCast":
        """Sees through a product with the scale of the other operand's cast."""
        chain = _chain(self.original, _SAME)
        factors = _factors(chain[-1]) if chain[-1].primitive == "mul" else None
        is_folded = factors and other and other.scale and factors[1].root == other.scale.root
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
        return [
            self.after[-1],
            self.before[-1],
            self.original,
            *filter(None, [self.scale]),
            *folded,
        ]

    @property
    def is_inverse(self) -> bool:
        """Whether the program multiplies by its scale, so that codes are divided by it."""
        return self.scale is not None and self.before[-1].primitive == "mul"

    def _in_place(self, x: Any) -> Any:
        """From the scaled value's layout to the operand's."""
        x = jnp.broadcast_to(x, self.before[-1].aval.shape)
        return _laid_out(x, [*self.after, *self.before[:-1]])

    def codes(self, known: Known) -> jax.Array:
        # Without the barrier, XLA:GPU may delete the cast together with this one back.
        codes = jax.lax.optimization_barrier(self.after[-1].value(known))
        return _laid_out(codes.astype(jnp.float32), self.after[:-1])

    def _scale_inv(self, known: Known) -> jax.Array:
        scale = jnp.ones((), jnp.float32) if self.scale is None else wide(self.scale, known)
        return 1 / scale if self.is_inverse else scale

    def restored(self, known: Known) -> jax.Array:
        """What the codes stand for, with any folded scale still in it."""
        return self.codes(known) * self._in_place(self._scale_inv(known))

    def seen(self, known: Known) -> tuple[jax.Array, Outcome]:
        """The original and what became of it, in the operand's layout."""
        dtype = self.after[-1].aval.dtype
        if jnp.issubdtype(dtype, jnp.integer):
            limit = jnp.iinfo(dtype).max + 1.0
        else:
            limit = float(jnp.finfo(dtype).max) * (1 + 2.0**-20)
        clipped = self._in_place(jnp.abs(wide(self.before[-1], known)) > limit)
        original, restored = wide(self.original, known), self.restored(known)
        if self.folded and (factors := _factors(self.folded[-1])):
            shape = self.folded[-1].aval.shape
            spread = (jnp.broadcast_to(wide(factor, known), shape) for factor in factors)
            original, fold = (_laid_out(factor, self.folded[:-1]) for factor in spread)
            restored = jnp.where(restored == 0, 0, restored / self._in_place(fold))
        return self._in_place(original), Outcome(restored, self._scale_inv(known), clipped)
