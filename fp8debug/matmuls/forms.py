"""The primitives that multiply matrices, and the part that each axis of their tensors plays."""

import dataclasses
from collections.abc import Callable
from typing import Any

from fp8debug.compat import Eqn
from fp8debug.numerics.view import View


@dataclasses.dataclass(frozen=True)
class Views:
    """The activation as `[M, K]`, the weight as `[N, K]` and the output as `[M, N]`."""

    activation: View
    weight: View
    output: View


def _ranks(eqn: Eqn) -> list[int]:
    return [atom.aval.ndim for atom in (*eqn.invars[:2], eqn.outvars[0])]  # pyright: ignore


def _dot(eqn: Eqn, weight: int) -> Views:
    contracted, batch = eqn.params["dimension_numbers"]
    ranks = _ranks(eqn)
    operands = [View.of(ranks[i], contracted[i], batch[i]) for i in (0, 1)]
    first = len(batch[0]) + weight * len(operands[0].rows)
    features = range(first, first + len(operands[weight].rows))
    output = View.of(ranks[2], features, range(len(batch[0])))
    return Views(operands[1 - weight], operands[weight], output)


def _ragged_dot(eqn: Eqn, weight: int) -> Views | None:
    numbers: Any = eqn.params["ragged_dot_dimension_numbers"]
    contracted, batch = numbers.dot_dimension_numbers
    if weight != 1 or not numbers.rhs_group_dimensions:
        return None
    ranks = _ranks(eqn)
    experts = View.of(ranks[1], contracted[1], (*batch[1], *numbers.rhs_group_dimensions))
    output = View.of(ranks[2], range(ranks[2] - len(experts.rows), ranks[2]), range(len(batch[0])))
    return Views(View.of(ranks[0], contracted[0], batch[0]), experts, output)


def _convolution(eqn: Eqn, weight: int) -> Views | None:
    if weight != 1:
        return None
    image, kernel, output = eqn.params["dimension_numbers"]
    rank = len(image)
    # Each tap of the filter is a matrix of its own, so that blocks run along the channels.
    taps = View.of(rank, kernel[1:2], sorted(kernel[2:]))
    return Views(View.of(rank, image[1:2]), taps, View.of(rank, output[1:2]))


# Takes the equation and which operand is the weight. None means that this form is not covered.
MATMULS: dict[str, Callable[[Eqn, int], Views | None]] = {
    "dot_general": _dot,
    "ragged_dot_general": _ragged_dot,
    "conv_general_dilated": _convolution,
    "scaled_dot": _dot,
    # cuDNN's fused operations, whose operands cannot be seen as they are multiplied.
    "scaled_matmul_wrapper": lambda eqn, weight: None,
    "dot_product_attention_fwd_wrapper": lambda eqn, weight: None,
    "dot_product_attention_fp8_fwd_wrapper": lambda eqn, weight: None,
}
