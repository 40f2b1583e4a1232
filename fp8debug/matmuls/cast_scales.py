"""Which of the products ahead of a program's own cast are its scale, and which are the model's.

The last one is the cast's. An earlier one is too, as in `x / amax * 127`, if there is evidence.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from fp8debug.ir.expressions import Expression
from fp8debug.ir.primitives import SAME_NUMBERS, Nature, named

_IN_PLACE = named(Nature.TAG, Nature.CAST)
_EXTREMES = named(Nature.EXTREME)


class Factor(NamedTuple):
    array: Expression
    scale: Expression
    power: int  # 1 if the array is multiplied by the scale, and -1 if it is divided

    def undone(self, x: jax.Array, scale: jax.Array) -> jax.Array:
        return x / scale if self.power == 1 else x * scale


def size(expression: Expression) -> int:
    return math.prod(expression.aval.shape)


def factor_of(product: Expression) -> Factor | None:
    if product.primitive == "div":
        return Factor(product.inputs[0], product.inputs[1], -1)
    if product.primitive == "mul":
        scale, array = sorted(product.inputs, key=lambda x: (x.extent, size(x)))
        return Factor(array, scale, 1) if scale.extent < max(size(product), 2) else None
    return None


def of_cast(scaled: Expression, after: Sequence[Expression], limit: float) -> tuple[Factor, ...]:
    """From the last to the first. `after` follows the cast, whose format ends at `limit`."""
    factors: list[Factor] = []
    while (factor := factor_of(scaled)) and size(factor.array) == size(scaled):
        factors.append(factor)
        scaled = _before(factor.array, _IN_PLACE)
    undoing = [factor for step in after if (factor := factor_of(step))]
    counts = range(1, len(factors) + 1)
    if undone := next((n for n in counts if undoing and _cancel([*factors[:n], *undoing])), 0):
        return tuple(factors[:undone])
    # The scale is taken out after the matmul, or in a form that cannot be compared.
    arrays = [factor.array for factor in factors]
    from_amax = (n for n in counts if comes_from_extreme(factors[n - 1].scale, arrays[n - 1 :]))
    is_limit = lambda f: math.isclose((_number(f.scale) or math.inf) ** f.power, limit, abs_tol=1)
    return tuple(factors[: max([1 + any(map(is_limit, factors[:2])), *from_amax])])


def comes_from_extreme(small: Expression, arrays: Sequence[Expression]) -> bool:
    """Whether it is made from the largest or the smallest value of one of the arrays."""
    numbers, whole = {array.number for array in arrays}, size(arrays[0])
    return any(
        _before(step.inputs[0], SAME_NUMBERS | {"abs"}).number in numbers
        for step in _makings(small, whole)
        if step.primitive in _EXTREMES
    )


def _makings(small: Expression, whole: int) -> Iterator[Expression]:
    """It and what it is computed from, as far back as arrays of `whole` numbers."""
    seen, pending = set(), [small]
    while pending:
        if (step := pending.pop()) not in seen and step.extent < whole:
            seen.add(step)
            pending += step.inputs
            yield step


def _before(value: Expression, through: frozenset[str]) -> Expression:
    while value.primitive in through:
        value = value.inputs[0]
    return value


def _number(scale: Expression) -> float | None:
    value = _before(scale, SAME_NUMBERS).constant
    if value is None or isinstance(value, jax.Array) or np.size(value) != 1:
        return None
    return float(np.ravel(value)[0])


def _cancel(factors: Sequence[Factor]) -> bool:
    """Whether their product is 1 whatever the variables in it are."""
    powers, constant = collections.Counter[int](), 1.0
    pending = [(factor.scale, factor.power) for factor in factors]
    while pending:
        scale, power = pending.pop()
        if number := _number(scale := _before(scale, SAME_NUMBERS)):
            constant *= number**power
        elif scale.primitive in ("mul", "div"):
            left, right = scale.inputs
            pending += [(left, power), (right, power if scale.primitive == "mul" else -power)]
        else:
            powers[scale.number] += power
    return not any(powers.values()) and math.isclose(constant, 1, rel_tol=2**-7)
