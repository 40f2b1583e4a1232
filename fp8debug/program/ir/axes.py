"""Where an operation that changes only the layout puts each axis."""

import itertools
import operator
from collections.abc import Sequence

from fp8debug.compat import Eqn

Span = tuple[int, int]


def rearranged(eqn: Eqn | None) -> dict[int, int] | None:
    """The result's axis for each of the operand's. None unless it transposes or broadcasts."""
    if eqn and eqn.primitive.name == "transpose":
        return {old: new for new, old in enumerate(eqn.params["permutation"])}
    if eqn and eqn.primitive.name == "broadcast_in_dim":
        return dict(enumerate(eqn.params["broadcast_dimensions"]))
    return None


def spans(shape: Sequence[int]) -> list[Span]:
    """For each axis, how many pieces the array is cut into before it and with it.

    A reshape puts an axis into those whose spans `overlap` its own.
    """
    return list(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)))


def overlap(first: Span, second: Span) -> bool:
    return max(first[0], second[0]) < min(first[1], second[1])
