"""Declares that a Pallas kernel or a foreign call is a matmul."""

import dataclasses
import re
from collections.abc import Hashable, Sequence


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Says that a Pallas kernel, a foreign call or another library's primitive is a matmul.

    Pass it as `Config(kernels=[...])`. It is then watched and quantized at its boundary. Declare
    the kernels of its backward pass too; one name may be declared with several subscripts.

    Args:
        name: What `fd.sites(...).skipped` calls it: the target of an `ffi_call`, the name of a
            Pallas kernel, or else the primitive's.
        subscripts: What it computes as its first output, written as for `einsum`.
        operands: Which two of the call's inputs are the matrices.

    Example:
        >>> import fp8debug as fd
        >>> config = fd.Config(fd.Watch(), kernels=[fd.Kernel("my_gemm", "mk,kn->mn")])
    """

    name: str
    subscripts: str
    operands: tuple[int, int] = (0, 1)

    def __post_init__(self) -> None:
        object.__setattr__(self, "operands", tuple(self.operands))
        if len(set(self.operands)) != 2 or not all(
            type(i) is int and i >= 0 for i in self.operands
        ):
            raise ValueError(f"operands are two positions, such as (0, 1), not {self.operands}.")
        is_spelt = re.fullmatch(r"[A-Za-z]+,[A-Za-z]+->[A-Za-z]*", self.subscripts.replace(" ", ""))
        letters = [letter for group in self.labels for letter in group] if is_spelt else []
        repeats = is_spelt and any(len(set(group)) < len(group) for group in self.labels)
        if not letters or repeats or min(map(letters.count, letters)) < 2:
            raise ValueError(
                f"{self.subscripts!r} is not a product of two arrays. Write it as 'mk,kn->mn', "
                "with each letter in two or three of the groups."
            )

    @property
    def labels(self) -> tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]:
        """The axes of the left operand, the right one and the result, as in `subscripts`."""
        left, right, result = map(tuple, re.split(",|->", self.subscripts.replace(" ", "")))
        return left, right, result


def fits(labels: Sequence[Sequence[Hashable]], shapes: Sequence[Sequence[int]]) -> bool:
    """Whether arrays of these shapes can have these labels on their axes."""
    if list(map(len, labels)) != list(map(len, shapes)):
        return False
    sizes = {pair for each in zip(labels, shapes, strict=True) for pair in zip(*each, strict=True)}
    return len(sizes) == len({label for label, _ in sizes})
