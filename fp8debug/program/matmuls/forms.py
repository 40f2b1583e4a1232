"""The equations that multiply matrices, and the part that each axis of their tensors plays."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax

from fp8debug.compat import Eqn
from fp8debug.numerics.view import View
from fp8debug.program.ir.expressions import Expression

Labels = tuple[Hashable, ...]
EXPERT = "expert"


class Views(NamedTuple):
    """A product as `[M, K]` times `[N, K]`, which gives `[M, N]`."""

    first: View
    second: View
    result: View


@dataclasses.dataclass(frozen=True)
class Form:
    """A product as an einsum: a label for each axis of its two operands and of its result.

    In a grouped product each expert takes a run of rows, and the label EXPERT marks their axis.
    """

    labels: tuple[Labels, Labels, Labels]
    operands: tuple[int, int] = (0, 1)  # among the equation's inputs
    # From the equation's inputs: the first row of each expert, then the end of the last.
    offsets: Callable[[Sequence[jax.Array]], jax.Array] | None = None
    is_opaque: bool = False  # a kernel, which takes no other dtype, and applies any scales itself
    scales: tuple[int, int] | None = None  # the inputs that such a kernel multiplies its codes by
    # The equation's inputs, with operands and scales in the shapes that the labels describe.
    unpack: Callable[[Sequence[Expression]], list[Expression]] = list

    def kept(self, side: int) -> dict[int, int]:
        """For each axis of the result that comes from an operand, that operand's axis."""
        own = self.labels[side]
        return {axis: own.index(x) for axis, x in enumerate(self.labels[2]) if x in own}

    @property
    def contracts(self) -> bool:
        left, right, result = self.labels
        return any(label in right and label not in result for label in left)

    def views(self, second: int, order: Sequence[int] | None = None) -> Views | None:
        """Axes that act as one are in the order in which operand `second` stores them, or `order`.

        So blocks do not depend on how an einsum is spelt. None if the form is not covered.
        """
        a, b, result = self.labels[1 - second], self.labels[second], self.labels[2]
        b = b if order is None else tuple(b[axis] for axis in order)
        batch = [x for x in b if x in a and x in result]
        depth = [x for x in b if x in a and x not in result]
        m, n = (
            [x for x in own if x not in other and x != EXPERT] for own, other in ((a, b), (b, a))
        )
        if EXPERT in a or (self.offsets and (batch or max(map(len, (m, n, depth))) > 1)):
            return None

        def view(labels: Labels, rows: Sequence[Hashable], columns: Sequence[Hashable]) -> View:
            axes = lambda group: tuple(map(labels.index, group))
            return View(axes([EXPERT] * (EXPERT in labels) + batch), axes(rows), axes(columns))

        return Views(view(a, m, depth), view(self.labels[second], n, depth), view(result, m, n))


@dataclasses.dataclass(frozen=True)
class Convolution(Form):
    """Its labels are JAX's specs: the batch or output axis, the channels, then space."""

    @property
    def contracts(self) -> bool:
        return True

    def kept(self, side: int) -> dict[int, int]:
        specs = cast(Sequence[tuple[int, ...]], self.labels)
        return {specs[2][side]: specs[side][0]}

    def views(self, second: int, order: Sequence[int] | None = None) -> Views | None:
        image, kernel, result = cast(Sequence[tuple[int, ...]], self.labels)
        if second != 1:
            return None
        # Each tap of the filter is a matrix of its own, so that blocks run along the channels.
        taps = View.of(len(image), kernel[1:2], sorted(kernel[2:]))
        return Views(View.of(len(image), image[1:2]), taps, View.of(len(image), result[1:2]))


def dot_labels(
    eqn: Eqn, numbers: lax.DotDimensionNumbers, operands: Sequence[int] = (0, 1)
) -> tuple[Labels, Labels, Labels]:
    """The labels of `dot_general`'s dimension numbers."""
    contracted, batch = numbers
    sides = []
    for side, position in enumerate(operands):
        shared = {axis: ("k", i) for i, axis in enumerate(contracted[side])}
        shared |= {axis: ("b", i) for i, axis in enumerate(batch[side])}
        rank = eqn.invars[position].aval.ndim
        sides.append(tuple(shared.get(axis, (side, axis)) for axis in range(rank)))
    free = [label for side in sides for label in side if label[0] not in ("k", "b")]
    return sides[0], sides[1], (*(("b", i) for i in range(len(batch[0]))), *free)


def _dot(eqn: Eqn) -> Form:
    return Form(dot_labels(eqn, eqn.params["dimension_numbers"]))


def _ragged_dot(eqn: Eqn) -> Form | None:
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    left, right, result = dot_labels(eqn, numbers.dot_dimension_numbers)
    if numbers.rhs_group_dimensions:
        group = right[numbers.rhs_group_dimensions[0]]
        right = tuple(EXPERT if label == group else label for label in right)
        result = tuple(label for label in result if label != group)
    elif left[numbers.lhs_ragged_dimensions[0]] not in result:  # a weight's gradient
        result = (EXPERT, *result)
    else:
        return None
    offsets = lambda inputs: jnp.cumulative_sum(inputs[2], include_initial=True)
    return Form((left, right, result), offsets=offsets) if eqn.invars[2].aval.ndim == 1 else None


FORMS: dict[str, Callable[[Eqn], Form | None]] = {
    "dot_general": _dot,
    "ragged_dot_general": _ragged_dot,
    "conv_general_dilated": lambda eqn: Convolution(tuple(eqn.params["dimension_numbers"])),
    "scaled_dot": lambda eqn: dataclasses.replace(_dot(eqn), is_opaque=True, scales=(2, 3)),
    "scaled_matmul_wrapper": lambda eqn: Form(
        (tuple("bmk"), tuple("bnk"), tuple("bmn")), is_opaque=True, scales=(2, 3)
    ),
}
