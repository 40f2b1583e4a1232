"""A cast as a matmul's operand has it: what it was made from, and what it stands for.

original -> scaled -> the cast -> [scaled back] -> operand
"""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.numerics.summarizer import Outcome
from fp8debug.program.casts import cast_scales
from fp8debug.program.casts.cast_scales import SAME, SCALES, Factor, factor_of, size, spread
from fp8debug.program.casts.recognizer import Cast, chain, is_first_cast
from fp8debug.program.ir import te_casts
from fp8debug.program.ir.expressions import Expression, Known
from fp8debug.program.ir.primitives import CLIPS, MATMULS
from pallas_kernels.formats import FORMATS

_SLACK = 1 + 2.0**-20  # A scale made from the amax may put that a rounding past the limit.
# Which input holds what is written into a cache.
_WRITES = {"dynamic_update_slice": 1, "scatter": 2}
Users = Mapping[int, Sequence[Expression]]


def _straight_through(total: Expression) -> Expression | None:
    """The `q` of `x + stop_gradient(q - x)`."""
    for x, change in (total.inputs, total.inputs[::-1]) if total.primitive == "add" else ():
        difference = chain(change, SAME)[-1]
        if difference.primitive == "sub" and difference.inputs[1] is x:
            return difference.inputs[0]
    return None


def _written(operand: Expression) -> Expression | None:
    """What this call wrote into the cache that the operand is read from."""
    through = SAME | SCALES | {"slice", "dynamic_slice", "gather", "tile"}
    while operand.primitive in through and not is_first_cast(operand):
        operand = max(operand.inputs, key=lambda before: before.extent)
    return operand.inputs[_WRITES[operand.primitive]] if operand.primitive in _WRITES else None


def laid_out(x: jax.Array, steps: Sequence[Expression]) -> jax.Array:
    """`x`, from the layout of what went into the steps's last step to that of its first."""
    for step in reversed(steps):
        if step.eqn and step.primitive == "transpose":
            x = x.transpose(step.eqn.params["permutation"])
        x = x.reshape(step.aval.shape)
    return x


def _lead(scaled: Expression, factors: Sequence[Factor], limit: float) -> list[Expression] | None:
    """From the scaled value back to the original. None if a clip may be the cast's or the model's.

    It is the cast's if it sets the range that the scale is made for. One at zero is a ReLU.
    """
    if not factors:
        return [scaled]
    lead = chain(scaled, SAME | SCALES | CLIPS)
    if factors[-1].array not in lead:
        return None
    end = first = lead.index(factors[-1].array)
    is_unclear = False
    for i, step in enumerate(lead[first:-1], first):
        bounds = cast_scales.bounds(step)
        if _is_relu(step):
            return lead[: end + 1]
        if bounds and all(cast_scales.is_range(bound, factors, limit) for bound in bounds):
            end = i + 1
        elif bounds:
            is_unclear = True
        elif step.primitive not in SAME:
            break
    return None if is_unclear else lead[: end + 1]


def _is_relu(step: Expression) -> bool:
    return 0 in map(cast_scales.number_of, cast_scales.bounds(step))


def _has_zero_point(original: Expression, is_scaled: bool, dtype: np.dtype, users: Users) -> bool:
    """Whether the cast may take an offset out of the values, before their scale or after it."""
    shift = chain(original, SAME)[-1]
    if shift.primitive not in ("add", "sub"):
        return False
    offset, array = sorted(shift.inputs, key=lambda x: (x.extent, size(x)))
    if offset.extent == array.extent:
        return False
    if not is_scaled:  # A norm's gain and bias have the same form, but are not single numbers.
        factor = factor_of(chain(array, SAME)[-1])
        return bool(factor and max(offset.extent, factor.scale.extent) == 1)
    is_unsigned = jnp.issubdtype(dtype, jnp.unsignedinteger)
    # A layer's bias is no single number, and meets no weight, as an offset does to be put back.
    meets = lambda user: any(x.number != offset.number and x.extent > 1 for x in user.inputs)
    is_put_back = any(u.primitive in MATMULS | SCALES and meets(u) for u in users[offset.number])
    is_fixed = offset.extent == 1 and cast_scales.number_of(offset) != 0
    return is_unsigned or is_fixed or is_put_back or cast_scales.comes_from_extreme(offset, [array])


def _largest(dtype: np.dtype) -> float:
    return float((jnp.iinfo if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo)(dtype).max)


def wide(expression: Expression, known: Known) -> jax.Array:
    return jnp.asarray(expression.value(known)).astype(jnp.float32)


@dataclasses.dataclass(frozen=True, eq=False)
class OwnCast:
    after: tuple[Expression, ...]  # from the operand back to the narrow value
    before: tuple[Expression, ...]  # from there back to the scaled value
    lead: tuple[Expression, ...]  # from there back to the original
    factors: tuple[Factor, ...]  # the products in that
    is_written: bool = False  # it is only the part of the operand that went into a cache now
    # From `original` back to the product with the other operand's scale, if that was folded in.
    folded: tuple[Expression, ...] = ()
    # In the operand's layout: the model's own factors between the cast and the matmul,
    gains: tuple[Expression, ...] = ()
    inside: tuple[Expression, ...] = ()  # what takes the scale out in a kernel,
    later: tuple[Expression, ...] = ()  # and what does so after the matmul

    @classmethod
    def behind(cls, operand: Expression, later: Sequence[Factor], users: Users) -> "OwnCast | None":
        """`later` are the products that the matmul's result goes through."""
        after = chain(operand, SAME | SCALES)
        if rounded := _straight_through(after[-1]):
            after += chain(rounded, SAME | SCALES)
        if not (found := is_first_cast(after[-1]) and Cast.of(after[-1])):
            cast = (part := _written(operand)) and cls.behind(part, (), users)
            return dataclasses.replace(cast, is_written=True) if cast else None
        before = found.in_place
        dtype, ahead = after[-1].aval.dtype, [f for step in after if (f := factor_of(step))]
        factors = cast_scales.of_cast(before[-1], ahead or later, _largest(dtype))
        if not factors:  # With no scale, a bound of zero is a ReLU, which is the model's.
            relus = (i for i, step in enumerate(before) if _is_relu(step))
            before = before[: next(relus, len(before)) + 1]
        needs_scale = jnp.issubdtype(dtype, jnp.integer) or any(
            x.primitive in SCALES for x in after
        )
        if not (lead := _lead(before[-1], factors, _largest(dtype))):
            return None
        if (needs_scale and not factors) or _has_zero_point(lead[-1], bool(factors), dtype, users):
            return None
        return cls(tuple(after), tuple(before), tuple(lead), factors)

    @classmethod
    def in_kernel(cls, operand: Expression, scales: Expression) -> "OwnCast | None":
        """That of a kernel of Transformer Engine's, with the inverse scales that the GEMM gets."""
        is_flat = bool(operand.compute)
        after = chain(operand.inputs[0] if is_flat else operand, SAME)
        eqn, position, inputs = after[-1].eqn, after[-1].position, after[-1].inputs
        if not eqn or not te_casts.is_copy(eqn, position) or te_casts.is_rotated(eqn, position):
            return None
        order, shape = te_casts.order_of(eqn, position), operand.aval.shape

        def tensor(*inputs: jax.Array) -> jax.Array:
            x = te_casts.unquantized(eqn, inputs).transpose(order)
            return laid_out(x.reshape(after[-1].aval.shape), after[:-1]).reshape(shape)

        original = Expression.of(tensor, shape, *inputs)
        inverse = Expression.of(functools.partial(spread, shape=shape), shape, scales)
        divide = lambda x, inverse: jnp.where(inverse == 0, 0, x.astype(jnp.float32) / inverse)
        scaled = Expression.of(divide, shape, original, inverse)
        factors = (Factor(original, inverse, -1),)
        return cls(
            (operand.reshaped(shape),), (scaled,), (scaled, original), factors, inside=(inverse,)
        )

    @property
    def original(self) -> Expression:
        return self.lead[-1]

    def unfolded(self, other: "OwnCast | None") -> "OwnCast":
        """Sees through a product with the scale of the other operand's cast."""
        steps = chain(self.original, SAME)
        fold = factor_of(steps[-1]) if steps[-1].primitive == "mul" else None
        is_folded = fold and other and any(fold.scale.root == f.scale.root for f in other.factors)
        return dataclasses.replace(self, folded=tuple(steps)) if is_folded else self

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
        clips = (step for step in (*self.before, *self.lead) if step.primitive in CLIPS)
        own = [self.after[-1], *clips, self.before[-1], self.original]
        return [*own, *scales, *folded, *self.gains, *self.inside, *self.later]

    def _in_place(self, x: jax.Array) -> jax.Array:
        """From the scaled value's layout to the operand's."""
        x = jnp.broadcast_to(x, self.before[-1].aval.shape)
        return laid_out(x, [*self.after, *self.before[:-1]])

    def codes(self, known: Known) -> jax.Array:
        # Without the barrier, XLA:GPU may delete the cast together with this one back.
        codes = jax.lax.optimization_barrier(self.after[-1].value(known))
        return laid_out(codes.astype(jnp.float32), self.after[:-1])

    def _scale_inv(self, known: Known) -> jax.Array:
        scale = jnp.ones((), jnp.float32)
        for factor in self.factors:
            scale = factor.undone(scale, wide(factor.scale, known))
        return scale

    def _clipped(self, known: Known) -> jax.Array:
        """In the operand's layout. An integer is clipped if it is more than a whole step off."""
        dtype, scaled = self.after[-1].aval.dtype, wide(self.before[-1], known)
        if is_integer := jnp.issubdtype(dtype, jnp.integer):
            found = [jnp.abs(self._in_place(scaled) - self.codes(known)) > 1]
        else:
            found = [self._in_place(jnp.abs(scaled) > _largest(dtype) * _SLACK)]
        steps = [*self.before[:-1], *self.lead]
        for i, (step, earlier) in enumerate(itertools.pairwise(steps)):
            if step.primitive in CLIPS:
                is_cut = jnp.abs(wide(earlier, known)) > jnp.abs(wide(step, known)) * _SLACK
                is_seen = is_integer and i < len(self.before) - 1
                found += [] if is_seen else [laid_out(is_cut, [*self.after, *steps[:i]])]
        return functools.reduce(jnp.logical_or, found)

    def restored(self, known: Known) -> jax.Array:
        """What the matmul takes the codes for, with any folded scale still in it."""
        if self.is_written:
            return self.codes(known) * self._in_place(self._scale_inv(known))
        is_scaled = any(step.primitive in SCALES for step in self.after)
        operand = wide(self.after[0], known) if is_scaled else self.codes(known)
        return _times(operand, self.inside + self.later, known)

    def seen(self, known: Known) -> tuple[jax.Array, Outcome]:
        """The original and what became of it, in the operand's layout."""
        original, restored = wide(self.original, known), self.restored(known)
        in_place = lambda x: self._in_place(laid_out(x, self.lead[:-1]))
        if self.folded and (product := factor_of(self.folded[-1])):
            shape = self.folded[-1].aval.shape
            both = (jnp.broadcast_to(wide(x, known), shape) for x in product[:2])
            original, fold = (laid_out(factor, self.folded[:-1]) for factor in both)
            restored = jnp.where(restored == 0, 0, restored / in_place(fold))
        scale_inv = self._scale_inv(known)
        scale_inv = self._in_place(scale_inv) if scale_inv.size > 1 else scale_inv.reshape(())
        outcome = Outcome(restored, scale_inv, self._clipped(known))
        return _times(in_place(original), self.gains, known), outcome


def _times(x: jax.Array, factors: Sequence[Expression], known: Known) -> jax.Array:
    return functools.reduce(jnp.multiply, (wide(factor, known) for factor in factors), x)
