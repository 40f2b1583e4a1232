"""A weight's real error, against the checkpoint that it was made from."""

import collections
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fp8debug.checkpoints import limits, values
from fp8debug.checkpoints.stored_weight import StoredWeight
from fp8debug.checkpoints.values import Loaded, Scaled


class RealError(NamedTuple):
    sqnr_db: float
    mse: float
    max_error: float
    gain: float  # the multiple of the original that is nearest to the weight


def match(
    weights: Sequence[StoredWeight], originals: Sequence[StoredWeight]
) -> dict[str, StoredWeight]:
    """By the name of each weight that has one, its original."""
    by_key = collections.defaultdict[str, list[StoredWeight]](list)
    for original in originals:
        by_key[original.key].append(original)
    matched = {}
    for weight in weights:
        # Where a folder holds several models, the nearest path tells them apart.
        nearness = [_nearness(weight, original) for original in by_key[weight.key]]
        if nearness and nearness.count(max(nearness)) == 1:
            matched[weight.name] = by_key[weight.key][nearness.index(max(nearness))]
    return matched


def _nearness(weight: StoredWeight, original: StoredWeight) -> int:
    """How many folders and files their names share."""
    ours, theirs = (set(re.split("[/:]", w.name)) for w in (weight, original))
    return len(ours & theirs)


def oriented(loaded: Loaded, other: StoredWeight) -> Loaded:
    """With its axes in the order of the weight that it is compared with."""
    is_transposed = other.layout is not None and other.layout.is_original_in_out
    if is_transposed and isinstance(loaded, np.ndarray) and loaded.ndim > 1:
        return loaded.swapaxes(-1, -2)
    return loaded


def compare(
    weight: StoredWeight, ours: Loaded, theirs: Loaded
) -> tuple[RealError, list[str]] | None:
    """The error, and why it is too large. None if the original is not finite."""
    rows, columns = values.matrix_shape(shape := ours.shape)
    if not rows * columns:
        return RealError(math.inf, 0.0, 0.0, 1.0), []
    # Sums are kept for each row of each block, since one wrong block hides in a tensor's total.
    width = ours.block[1] if isinstance(ours, Scaled) else columns
    noise, signal = np.empty((2, rows, -(-columns // width)))
    peak = product = 0.0
    ours, theirs = (x if isinstance(x, Scaled) else x.reshape(rows, -1) for x in (ours, theirs))
    for slab in values.slabs(shape):
        original = values.in_blocks(np.asarray(theirs[slab], float), width)
        error = values.in_blocks(np.asarray(ours[slab], float), width) - original
        noise[slab] = np.einsum("rbc,rbc->rb", error, error)
        signal[slab] = np.einsum("rbc,rbc->rb", original, original)
        product += np.einsum("rbc,rbc->", error, original)
        peak = np.maximum(peak, abs(error).max())
    if not np.isfinite(total := signal.sum()):
        return None
    if not np.isfinite(peak):  # which is a finding already
        return RealError(-math.inf, math.inf, math.inf, math.nan), []
    sqnr_db = float(10 * np.log10(total / noise.sum())) if peak else math.inf
    gain = float(1 + product / total) if total else 1.0
    found = RealError(sqnr_db, float(noise.sum() / (rows * columns)), float(peak), gain)
    return found, list(_causes(weight, found, noise, signal, shape, width))


def _causes(
    weight: StoredWeight,
    error: RealError,
    noise: np.ndarray,
    signal: np.ndarray,
    shape: tuple[int, ...],
    width: int,
) -> Iterator[str]:
    dtype, bits = weight.packing.name, weight.packing.bits
    floor = limits.E5M2_FLOOR if "e5m2" in dtype else limits.FLOORS.get(bits, limits.FLOORS[16])
    allowed = 10 ** (-floor.tensor / 10)
    # What would remain of the error if the weight were divided by its gain.
    residue = np.float64(10) ** (-error.sqnr_db / 10) - (error.gain - 1) * (error.gain - 1)
    is_a_multiple = residue < allowed * error.gain * error.gain
    # A block of small values is judged by the tensor's usual block, which is what a product feels.
    is_wrong = noise > 10 ** (-floor.block / 10) * np.maximum(signal, signal.mean())
    *row, column = np.unravel_index(is_wrong.argmax(), (*shape[:-1], noise.shape[1]))
    first = [*map(int, row), int(column) * width]
    place = f"{is_wrong.mean():.2%} of it is wrong, from {first} on"
    if is_a_multiple and abs(error.gain - 1) > math.sqrt(allowed) / 3:
        yield f"it is {error.gain:.3g} times the original"
    elif error.sqnr_db < floor.tensor:
        form = weight.layout.name if weight.layout else dtype
        cause = f"{error.sqnr_db:.1f} dB from the original, where {form} keeps over {floor.tensor}"
        if abs(error.gain) < limits.UNRELATED_GAIN:
            yield f"{cause}: it is another tensor, or its values are in another order"
        else:
            yield f"{cause}: {place}" if is_wrong.any() else cause
    elif is_wrong.any():
        yield f"near the original as a whole, but {place}"
