"""A weight's real error, against the checkpoint that it was made from."""

import collections
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fp8debug.checkpoints import limits, values
from fp8debug.checkpoints.faults import fault
from fp8debug.checkpoints.misreadings import misreadings
from fp8debug.checkpoints.stored_weight import StoredWeight
from fp8debug.checkpoints.values import Loaded, Rows, Scaled
from fp8debug.findings import Finding

MISREAD = ("code_order", "zero_point")
DIFFERENCES = ("differs", *MISREAD)
Factors = tuple[np.ndarray, np.ndarray]  # by which to multiply the original's rows and columns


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
    tables = [each for each in originals if each.key.endswith("embed_tokens.weight")]
    by_key.setdefault("lm_head.weight", tables)  # A tied head is stored only once it is quantized.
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


def aligned(
    weight: StoredWeight, ours: Loaded, source: StoredWeight, theirs: Loaded
) -> tuple[Loaded, Loaded] | None:
    """Both as tall matrices of one shape, or None if they are not of one shape."""
    ours, theirs = _oriented(ours, weight, source), _oriented(theirs, source, weight)
    shapes = {
        w.shape if isinstance(x, Scaled) else x.shape for w, x in ((weight, ours), (source, theirs))
    }
    if len(shapes) > 1:
        return None
    if isinstance(ours, Scaled) and isinstance(theirs, Scaled) and ours.shape != theirs.shape:
        theirs = theirs[:]
    shape = next((x.shape for x in (ours, theirs) if isinstance(x, Scaled)), ours.shape)
    tall = lambda x: x if isinstance(x, Scaled) else x.reshape(values.matrix_shape(shape))
    return tall(ours), tall(theirs)


def _oriented(loaded: Loaded, weight: StoredWeight, other: StoredWeight) -> Loaded:
    """With its axes in the order of the weight that it is compared with."""
    if not (other.layout and isinstance(loaded, np.ndarray) and loaded.ndim > 1):
        return loaded
    # These libraries replace GPT-2's `[in, out]` layers by their own.
    is_replaced = weight.is_in_out and bool(other.layout.weight or other.layout.is_flat)
    return loaded.swapaxes(-1, -2) if other.layout.is_original_in_out or is_replaced else loaded


class _Sums(NamedTuple):
    """For each row of each block, since one wrong block hides in a tensor's total."""

    noise: np.ndarray
    signal: np.ndarray
    rounding: np.ndarray  # the noise of the nearest integers over the original's range, or zeros
    error: RealError
    is_compensated: bool


def compare(
    weight: StoredWeight, ours: Loaded, theirs: Loaded, factors: Factors | None = None
) -> tuple[RealError, list[Finding]] | None:
    """The error, and why it is too large. None if the original is not finite."""
    if not math.prod(ours.shape):
        return RealError(math.inf, 0.0, 0.0, 1.0), []
    sums = _summed(ours, theirs, factors)
    if not np.isfinite(sums.signal.sum()):
        return None
    if not np.isfinite(sums.error.max_error):  # which is a finding already
        return RealError(-math.inf, math.inf, math.inf, math.nan), []
    found = [fault(weight, "differs", cause) for cause in _causes(weight, ours, sums)]
    is_suspect = found or sums.noise.sum() > limits.SUSPECT_NOISE * sums.rounding.sum() > 0
    if is_suspect and isinstance(ours, Scaled) and factors is None:
        found = list(_misread(weight, ours, theirs)) or found
    return sums.error, found


def _summed(ours: Loaded, theirs: Loaded, factors: Factors | None = None) -> _Sums:
    rows, columns = values.matrix_shape(ours.shape)
    width = ours.block[1] if isinstance(ours, Scaled) else columns
    is_integer = isinstance(ours, Scaled) and ours.packing.step
    noise, signal, tops = np.zeros((3, rows, -(-columns // width)))
    peak = product = 0.0
    for slab in values.slabs(ours.shape):
        error, original = (values.in_blocks(x, width) for x in _error(ours, theirs, slab, factors))
        noise[slab] = np.einsum("rbc,rbc->rb", error, error)
        signal[slab] = np.einsum("rbc,rbc->rb", original, original)
        product += np.einsum("rbc,rbc->", error, original)
        peak = np.maximum(peak, abs(error).max())
        if is_integer:
            tops[slab] = abs(original).max(2)
    if is_integer and isinstance(ours, Scaled):
        tops = ours.flat(ours.reduce_down(np.maximum, tops))[ours.block_rows]
        tops = width * (2 * tops / (2**ours.packing.bits - 1)) ** 2 / 12
    total = signal.sum()
    sqnr_db = float(10 * np.log10(total / noise.sum())) if peak else math.inf
    gain = float(1 + product / total) if total else 1.0
    error = RealError(sqnr_db, float(noise.sum() / (rows * columns)), float(peak), gain)
    is_compensated = isinstance(ours, Scaled) and _is_compensated(ours, theirs, factors)
    return _Sums(noise, signal, tops, error, is_compensated)


def _sample(ours: Scaled) -> np.ndarray:
    return np.unique(np.linspace(0, len(ours.block_rows) - 1, limits.SAMPLED_ROWS).astype(int))


def _is_compensated(ours: Scaled, theirs: Loaded, factors: Factors | None) -> bool:
    """Whether many blocks have other codes than the nearest, as they do after GPTQ."""
    rows, width = _sample(ours), ours.block[1]
    multipliers = ours.flat(ours.multipliers)[ours.block_rows[rows], :, None]
    error = values.in_blocks(_error(ours, theirs, rows, factors)[0], width) / multipliers
    wanted = values.in_blocks(ours.codes(rows), width) - error
    levels = np.unique(ours.packing.levels[np.isfinite(ours.packing.levels)])
    least = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, wanted)] - wanted
    is_over = np.square(error).sum(2) > limits.NOT_THE_NEAREST * np.square(least).sum(2)
    return bool(is_over.mean() > limits.COMPENSATED_SHARE)


def _error(
    ours: Loaded, theirs: Loaded, rows: Rows, factors: Factors | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """With the original, both in float64, and with the columns of each block together."""
    original = np.asarray(theirs[rows], float)
    if factors:
        original = original * factors[0][rows, None] * factors[1][None]
    if not isinstance(ours, Scaled):
        return np.asarray(ours[rows], float) - original, original
    original = ours.ordered(original)
    return ours.grouped(rows) - original, original


def _misread(weight: StoredWeight, ours: Scaled, theirs: Loaded) -> Iterator[Finding]:
    """Names another convention, if the weight agrees with its original under that."""
    noise = lambda scaled: np.square(_error(scaled, theirs, _sample(ours))[0]).sum()
    best = min(misreadings(ours), key=lambda reading: noise(reading[2]), default=None)
    if best and noise(best[2]) < noise(ours) / 2:
        kind, cause, scaled = best
        if not any(_causes(weight, scaled, sums := _summed(scaled, theirs))):
            mended = f"with that mended, it is {sums.error.sqnr_db:.1f} dB from the original"
            yield fault(weight, kind, f"{cause}; {mended}")


def _causes(weight: StoredWeight, ours: Loaded, sums: _Sums) -> Iterator[str]:
    noise, signal, rounding, error, is_compensated = sums
    dtype, bits = weight.packing.name, weight.packing.bits
    floor = limits.E5M2_FLOOR if "e5m2" in dtype else limits.FLOORS.get(bits, limits.FLOORS[16])
    least = floor.tensor
    if rounding.any():
        by_rounding = 10 * np.log10(signal.sum() / (limits.OVER_ROUNDING * rounding.sum()))
        least = min(least, max(math.floor(by_rounding), limits.LEAST_FLOOR))
    allowed = 10 ** (-least / 10)
    # What would remain of the error if the weight were divided by its gain.
    residue = np.float64(10) ** (-error.sqnr_db / 10) - (error.gain - 1) * (error.gain - 1)
    is_a_multiple = residue < allowed * error.gain * error.gain
    # A block of small values is judged by the tensor's usual block, which is what a product feels.
    is_wrong = noise > 10 ** (-floor.block / 10) * np.maximum(signal, signal.mean())
    is_wrong &= noise > limits.OVER_ROUNDING_IN_A_BLOCK * rounding
    room = min(limits.COMPENSATED_DB, least - limits.LEAST_FLOOR) if is_compensated else 0
    if is_compensated and is_wrong.mean() <= limits.COMPENSATED_BLOCKS:
        largest = np.maximum(signal.max(1, keepdims=True), signal.mean())
        is_wrong &= noise > limits.COMPENSATED_ERROR * largest
    place = f"{is_wrong.mean():.2%} of it is wrong, from {_first(weight, ours, is_wrong)} on"
    if is_a_multiple and abs(error.gain - 1) > math.sqrt(allowed) / 3:
        yield f"it is {error.gain:.3g} times the original"
    elif error.sqnr_db < least - room:
        form = weight.layout.name if weight.layout else dtype
        cause = f"{error.sqnr_db:.1f} dB from the original, where {form} keeps over {least}"
        if abs(error.gain) < limits.UNRELATED_GAIN:
            yield f"{cause}: it is another tensor, or its values are in another order"
        else:
            yield f"{cause}: {place}" if is_wrong.any() else cause
    elif is_wrong.any():
        yield f"near the original as a whole, but {place}"


def _first(weight: StoredWeight, ours: Loaded, is_wrong: np.ndarray) -> list[int]:
    """The index in the weight at which the first wrong block starts."""
    row, column = divmod(int(is_wrong.argmax()), is_wrong.shape[1])
    if isinstance(ours, Scaled):
        column *= ours.block[1]
        column = column if ours.order is None else int(ours.order[column])
    place = row * ours.shape[-1] + column
    return [int(i) for i in np.unravel_index(place, weight.shape or (1,))]
