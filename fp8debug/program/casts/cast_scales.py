"""Which of the products ahead of a program's own cast are its scale, and which are the model's.

The last one is the cast's. An earlier one is too, as in `x / amax * 127`, if there is evidence.
"""

import collections
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.program.ir.expressions import Expression
from fp8debug.program.ir.primitives import CLIPS, SAME_NUMBERS, Nature, named

SAME, SCALES = SAME_NUMBERS | named(Nature.BARRIER), named(Nature.SCALE)
_IN_PLACE = named(Nature.TAG, Nature.CAST)
_EXTREMES = named(Nature.EXTREME)


class Factor(NamedTuple):
    array: Expression
    scale: Expression
    power: int  # 1 if the array is multiplied by the scale, and -1 if it is divided

    def undone(self, x: jax.Array, scale: jax.Array) -> jax.Array:
        return x / scale if self.power == 1 else x * scale


class Power(NamedTuple):
    """A part of a scale that is no product itself."""

    value: Expression
    power: int
    route: tuple[int, ...]  # the inputs that lead to it from the scale

    @property
    def constant(self) -> float | None:
        number = number_of(self.value)
        return number**self.power if number else None


def size(expression: Expression) -> int:
    return math.prod(expression.aval.shape)


def spread(scales: jax.Array, shape: Sequence[int]) -> jax.Array:
    """A kernel's scales, one for a block or for all, with one for each element."""
    scales = scales.astype(jnp.float32)
    if scales.size == 1:
        return scales.reshape(())
    for axis, (blocks, length) in enumerate(zip(scales.shape, shape, strict=True)):
        scales = jnp.repeat(scales, length // blocks, axis) if blocks < length else scales
    return scales


def factor_of(product: Expression) -> Factor | None:
    if product.primitive == "div":
        return Factor(product.inputs[0], product.inputs[1], -1)
    if product.primitive == "mul":
        scale, array = sorted(product.inputs, key=lambda x: (x.extent, size(x)))
        return Factor(array, scale, 1) if scale.extent < max(size(product), 2) else None
    return None


def terms(scale: Expression, power: int = 1, route: tuple[int, ...] = ()) -> Iterator[Power]:
    if scale.primitive in SCALES | SAME:
        for i, part in enumerate(scale.inputs):
            yield from terms(part, -power if i and scale.primitive == "div" else power, (*route, i))
    elif scale.eqn and scale.primitive == "integer_pow":
        yield from terms(scale.inputs[0], power * scale.eqn.params["y"], (*route, 0))
    else:
        yield Power(scale, power, route)


def terms_of(factors: Iterable[Factor]) -> list[Power]:
    return [term for factor in factors for term in terms(factor.scale, factor.power)]


def monomial(product: Iterable[Power]) -> tuple[dict[int, int], float]:
    """The power of each variable that does not cancel, by its number; and the constant."""
    powers, constant = collections.Counter[int](), 1.0
    for term in product:
        constant *= term.constant or 1
        powers[term.value.number] += 0 if term.constant else term.power
    return {number: power for number, power in powers.items() if power}, constant


def is_one(constant: float) -> bool:
    """But for a rounding to bfloat16."""
    return math.isclose(constant, 1, rel_tol=2**-8)


def of_cast(scaled: Expression, undoing: Sequence[Factor], limit: float) -> tuple[Factor, ...]:
    """From the last to the first. `undoing` follows the cast, whose format ends at `limit`."""
    factors: list[Factor] = []
    while (factor := factor_of(scaled)) and size(factor.array) == size(scaled):
        factors.append(factor)
        scaled = _before(factor.array, _IN_PLACE)
        while (limits := bounds(scaled)) and 0 not in map(number_of, limits):
            scaled = _before(max(scaled.inputs, key=lambda x: x.extent), _IN_PLACE)
    counts, taken_out = range(1, len(factors) + 1), monomial(terms_of(undoing))[0]
    for n in counts if undoing else ():
        powers, constant = monomial(terms_of([*factors[:n], *undoing]))
        if not powers and is_one(constant):
            return tuple(factors[:n])
    # The scale is taken out together with another, or in a form that cannot be compared.
    arrays = [factor.array for factor in factors]

    def is_scale(n: int) -> bool:
        powers = monomial(terms_of([factors[n - 1]]))[0]
        is_undone = any(power * taken_out.get(number, 0) < 0 for number, power in powers.items())
        return is_undone or comes_from_extreme(factors[n - 1].scale, arrays[n - 1 :])

    is_limit = lambda f: math.isclose((number_of(f.scale) or math.inf) ** f.power, limit, abs_tol=1)
    return tuple(factors[: max([1 + any(map(is_limit, factors[:2])), *filter(is_scale, counts)])])


def bounds(clip: Expression) -> list[Expression]:
    """Nothing unless it limits an array by smaller ones."""
    small = [x for x in clip.inputs if x.extent < clip.extent]
    return small if clip.primitive in CLIPS and len(small) == len(clip.inputs) - 1 else []


def is_range(bound: Expression, factors: Sequence[Factor], limit: float) -> bool:
    """Whether the scale is made so that the bound becomes the format's largest value."""
    whole, scale = size(factors[0].array), terms_of(factors)
    if sources([bound], whole) & sources([term.value for term in scale], whole):
        return True
    powers, constant = monomial([*scale, *terms(bound)])
    return not powers and any(abs(abs(constant) - top) <= 1 for top in (limit, 7, 15))


def comes_from_extreme(small: Expression, arrays: Sequence[Expression]) -> bool:
    """Whether it is made from the largest or the smallest value of one of the arrays."""
    numbers, whole = {array.number for array in arrays}, size(arrays[0])
    return any(
        _before(step.inputs[0], SAME_NUMBERS | {"abs"}).number in numbers
        for step in _makings([small], whole)
        if step.primitive in _EXTREMES
    )


def sources(scales: Iterable[Expression], whole: int) -> set[int]:
    """The numbers of what they are made from: amaxes, and state that the program is given."""
    return {
        step.number
        for step in _makings(scales, whole)
        if any(x.extent >= whole for x in step.inputs) or (not step.eqn and number_of(step) is None)
    }


def _makings(small: Iterable[Expression], whole: int) -> Iterator[Expression]:
    """They and what they are computed from, as far back as arrays of `whole` numbers."""
    seen, pending = set(), list(small)
    while pending:
        if (step := pending.pop()) not in seen and step.extent < whole:
            seen.add(step)
            pending += step.inputs
            yield step


def _before(value: Expression, through: Collection[str]) -> Expression:
    while value.primitive in through:
        value = value.inputs[0]
    return value


def number_of(scale: Expression) -> float | None:
    value = _before(scale, SAME_NUMBERS).constant
    if value is None or isinstance(value, jax.Array) or np.size(value) != 1:
        return None
    return float(np.ravel(value)[0])
