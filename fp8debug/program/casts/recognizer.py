"""The one recognizer of the casts that a program makes itself, as with Flax's FP8 ops or qwix.

A *cast* is this pattern, which is read backwards from its codes:

    scaled value -> [noise or a zero point] -> clipped, rounded, rearranged -> 8 bits or fewer

Only Transformer Engine is known by name, since its kernels hide the pattern.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection
from typing import Self

from fp8debug.program.casts.cast_scales import SAME, SCALES, size
from fp8debug.program.ir import te_casts
from fp8debug.program.ir.dtypes import is_float, is_narrow
from fp8debug.program.ir.expressions import Expression
from fp8debug.program.ir.primitives import CLIPS, PARTS, Nature, named

_ADDS, ROUNDS = named(Nature.ADD), named(Nature.ROUND)
_IN_PLACE = SAME | CLIPS | ROUNDS
_SHAPES_NOISE = _IN_PLACE | SCALES | named(Nature.ADD, Nature.DTYPE_BOUND)
_SHAPES_NOISE |= {"or", "shift_right_logical"}


@dataclasses.dataclass(frozen=True, eq=False)
class Cast:
    steps: tuple[
        Expression, ...
    ]  # from the codes back to the scaled value, each made from the next

    @classmethod
    def of(cls, codes: Expression) -> Self | None:
        """None unless this very value is where floats become codes."""
        if te_casts.is_copy(codes.eqn, codes.position):
            return cls((codes,))
        if not _narrows(codes):
            return None
        steps = [codes, codes.inputs[0]]
        while earlier := _earlier(steps[-1], is_integer=not is_float(codes.aval)):
            steps.append(earlier)
        return cls(tuple(steps)) if any(is_float(step.aval) for step in steps[1:]) else None

    @property
    def codes(self) -> Expression:
        return self.steps[0]

    @property
    def scaled(self) -> Expression:
        return self.steps[-1]

    @property
    def is_kernel(self) -> bool:
        """Whether one of Transformer Engine's kernels scales, clips and rounds at once."""
        return len(self.steps) == 1

    @property
    def rounding(self) -> Expression:
        """The step that drops the digits: an explicit rounding, or else a conversion of floats."""
        conversions = (step for step in self.steps if step.eqn and is_float(step.inputs[0].aval))
        return next((step for step in self.steps if step.primitive in ROUNDS), None) or next(
            conversions
        )

    @property
    def has_zero_point(self) -> bool:
        """Whether something is added to the scaled value, before it is rounded or after."""
        adds = (step for step in self.steps if step.primitive in _ADDS)
        return not is_float(self.codes.aval) and any(not _without_noise(step) for step in adds)

    @property
    def in_place(self) -> list[Expression]:
        """The steps before the codes, as far back as each element can be matched with its code."""
        for count, (step, earlier) in enumerate(itertools.pairwise(self.steps[1:]), 1):
            is_plain = step.primitive in _IN_PLACE or _without_noise(step)
            if not is_plain or size(earlier) != size(step):
                return list(self.steps[1 : count + 1])
        return list(self.steps[1:])


def _earlier(step: Expression, is_integer: bool) -> Expression | None:
    """The value that a step of a cast is made from. None if it is no such step."""
    if any(is_narrow(operand.aval) for operand in step.inputs):  # An earlier cast gave it.
        return None
    if step.across and not is_narrow(step.aval):
        return step.across
    if step.primitive in PARTS | SAME:
        return step.inputs[0]
    if clean := _without_noise(step):
        return clean
    is_offset = is_integer and step.primitive in _ADDS
    if is_offset and any(chain(x, SAME, _narrows)[-1].primitive in ROUNDS for x in step.inputs):
        return main_input(step)
    return main_input(step) if step.primitive in CLIPS | ROUNDS else None


def _without_noise(total: Expression) -> Expression | None:
    """The `x` of `x + random numbers`, as stochastic rounding has it."""
    for x, noise in (total.inputs, total.inputs[::-1]) if total.primitive == "add" else ():
        if chain(noise, _SHAPES_NOISE, _narrows)[-1].primitive == "random_bits":
            return x
    return None


def main_input(step: Expression) -> Expression:
    """The one that holds the data, as against a scale or a bound."""
    is_lone = step.primitive in CLIPS and size(step) == 1  # Then only a constant tells the bound.
    return max(
        step.inputs, key=lambda x: (x.extent, size(x), is_lone and not x.follows_from(set()))
    )


def _narrows(value: Expression) -> bool:
    return value.primitive == "convert_element_type" and is_narrow(value.aval)


def is_first_cast(value: Expression) -> bool:
    """Whether it is the codes that a conversion makes from wide numbers."""
    return _narrows(value) and not is_narrow(value.inputs[0].aval) and Cast.of(value) is not None


def chain(
    last: Expression, through: Collection[str], ends: Callable[[Expression], bool] = is_first_cast
) -> list[Expression]:
    """The value and those of its size before it, through these primitives, as far as a cast.

    While one cast is being recognized, `ends` must not recognize all the earlier ones again.
    """
    found = [last]
    while found[-1].primitive in through and not ends(found[-1]):
        if size(before := main_input(found[-1])) != size(last):
            break
        found.append(before)
    return found
