"""Which axes of a stored weight a matmul contracts, as far as its name and shape tell.

The views are those that `Watch` gives the same weight in a program. Several contracted axes flatten
in their stored order, and each tap of a convolution or member of a stack is a matrix of its own.

Flax's `kernel` and Haiku's `w` are `[..., in, out]`, and so is a matrix whose bias says so, as in
GPT-2. With a name such as `query` a kernel is `[..., in, heads, head_dim]`, and with one such as
`out` it is `[..., heads, head_dim, out]`. A PyTorch convolution is `[out, in, *taps]`, and any
other weight `[..., out, in]`. Layers lie along axis 1, as in MaxText, if all share that size alone.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from fp8debug.checkpoints.stored_weight import StoredWeight
from fp8debug.numerics.view import View

_KERNEL = r"kernel([./]value)?$"
_IN_OUT = re.compile(rf"{_KERNEL}|[./]w$")  # Flax's and Haiku's
_INTO_HEADS = re.compile(rf"(^|[./_])(query|key|value|[qkv]|kv|qkv)(_proj)?[./]{_KERNEL}")
_FROM_HEADS = re.compile(rf"(^|[./_])(out|o)(_proj)?[./]{_KERNEL}")


class StatedAxes(NamedTuple):
    """The user's word on the weights whose names match."""

    pattern: re.Pattern[str]
    contracted: tuple[int, ...]

    @classmethod
    def parse(cls, text: str) -> "StatedAxes":
        pattern, _, axes = text.rpartition("=")
        try:
            return cls(re.compile(pattern), tuple(map(int, axes.split(","))))
        except (ValueError, re.error) as error:
            raise ValueError(
                f"--axes takes REGEX=AXES, such as 'attn/out=0,1'; got {text!r} ({error})."
            ) from None


def view_of(weight: StoredWeight, order: str, stated: Sequence[StatedAxes]) -> View:
    """For two axes or more. `order` is "in-out", "out-in" or "auto"."""
    rank = len(weight.shape)
    if found := next((axes for axes in stated if axes.pattern.search(weight.name)), None):
        contracted = sorted({axis % rank for axis in found.contracted})
        if len(contracted) == rank or not all(-rank <= axis < rank for axis in found.contracted):
            raise ValueError(
                f"--axes cannot contract {list(found.contracted)} of {weight.name}, whose shape is "
                f"{list(weight.shape)}. Narrow the pattern."
            )
    elif order == "in-out" or (
        order == "auto" and (weight.is_in_out or _IN_OUT.search(weight.key))
    ):
        if weight.is_stacked_inside:
            shape = weight.shape[:1] + weight.shape[2:]
            contracted = [axis + (axis > 0) for axis in _of_kernel(weight.key, shape, None)]
        else:
            contracted = _of_kernel(weight.key, weight.shape, weight.bias_shape)
    elif _is_pytorch_convolution(weight):
        return View.of(rank, [1], range(2, rank))
    else:
        contracted = [rank - 1]
    # Axes before the matrix make a stack. Rows follow the contracted axes, or else precede them.
    start = contracted[0] if contracted[-1] < rank - 1 else max(contracted[0] - 1, 0)
    layers = {1} - {*contracted} if weight.is_stacked_inside else set()
    return View.of(rank, contracted, sorted({*range(start), *layers}))


def _of_kernel(key: str, shape: tuple[int, ...], bias_shape: tuple[int, ...] | None) -> list[int]:
    last = len(shape) - 1
    if last < 2 or re.search("conv|expert", key, re.IGNORECASE):
        return [last - 1]
    # A stack of flat kernels has these ranks too, but has fewer layers than inputs.
    if _FROM_HEADS.search(key) and 2 * shape[-2] <= shape[-1]:
        is_stack = last == 2 and bias_shape == (shape[0], shape[2])
        return [last - 1] if is_stack else [last - 2, last - 1]
    if last == 2 and bias_shape is not None and shape[0] != shape[1]:
        return [0] if bias_shape == shape[1:] else [1]
    # A 1-D convolution's taps may outnumber its inputs, but seldom its outputs too.
    may_have_heads = _INTO_HEADS.search(key) or (last == 2 and shape[0] >= shape[2])
    has_heads = may_have_heads and shape[-3] > shape[-2]
    return [last - 2] if has_heads else [last - 1]


def _is_pytorch_convolution(weight: StoredWeight) -> bool:
    """`[out, in, *taps]`, as opposed to a stack `[experts, out, in]`."""
    shape, key = weight.shape, weight.key.lower()
    if len(shape) < 3 or not key.endswith("weight") or "expert" in key:
        return False
    return "conv" in key or weight.bias_shape == shape[:1] or shape[-1] <= 16
