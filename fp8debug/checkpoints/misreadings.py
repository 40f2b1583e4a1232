"""Other conventions that a weight's writer may have followed, each with the fault that it means."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from fp8debug.checkpoints.packing import INTERLEAVED
from fp8debug.checkpoints.values import Scaled


def misreadings(scaled: Scaled) -> Iterator[tuple[str, str, Scaled]]:
    """A finding's kind and cause, and the weight as it is under that convention."""
    packing, points, replace = scaled.packing, scaled.zero_points, dataclasses.replace
    own = tuple(packing.order or range(max(packing.block)))
    for order in _orders(len(own)):
        if order == own:
            continue
        found = f"{_spelled(order)}, and its layout has them {_spelled(own)}"
        other = replace(scaled, packing=replace(packing, order=order))
        yield "code_order", f"its codes lie in each word {found}", other
        if points is not None and points.shape[1] % len(own) == 0:
            moved = points.reshape(len(points), -1, len(own), points.shape[2])
            moved = moved[:, :, np.array(own)[np.argsort(order)]].reshape(points.shape)
            both = replace(other, zero_points=moved)
            yield "code_order", f"its codes and zero points lie in each word {found}", both
            only = replace(scaled, zero_points=moved)
            yield "code_order", f"its zero points lie in each word {found}", only
    if scaled.order is not None:
        cause = "its g_idx has columns out of order, and they were quantized in order"
        yield "code_order", cause, replace(scaled, order=None)
    if packing.step != 1:
        return
    zero = np.zeros_like(scaled.scales, np.float32) if points is None else points
    for shift, way in ((1, "low"), (-1, "high")):
        cause = f"its zero points are off by one: each is one too {way}"
        yield "zero_point", cause, replace(scaled, zero_points=zero + shift)
    if not packing.is_padded:
        count, low = len(packing.levels), packing.extremes[0]
        rolled = replace(packing, values=np.roll(packing.levels, count // 2).tolist())
        cause = "its codes have their top bit inverted: signed ones are taken for unsigned, or back"
        yield "zero_point", cause, (other := replace(scaled, packing=rolled))
        if points is not None:
            flipped = (points - low + count // 2) % count + low
            yield "zero_point", cause, replace(other, zero_points=flipped)


def _orders(count: int) -> list[tuple[int, ...]]:
    """Of the codes of a word: plain, backwards, the halves of a byte swapped, and interleaved."""
    plain = tuple(range(count))
    orders = [plain, plain[::-1]]
    if count == len(INTERLEAVED):
        swapped, undone = tuple(i ^ 1 for i in plain), tuple(np.argsort(INTERLEAVED).tolist())
        orders += [swapped, swapped[::-1], INTERLEAVED, undone]
    return orders


def _spelled(order: Sequence[int]) -> str:
    words: dict[tuple[int, ...], str] = {(0, 1): "low nibble first", (1, 0): "high nibble first"}
    return words.get(tuple(order)) or f"in the order {' '.join(map(str, order))}"
