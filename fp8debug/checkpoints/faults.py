"""What can be wrong with one quantized weight, judged with nothing to compare it to."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from fp8debug.checkpoints import layouts, values
from fp8debug.checkpoints.layouts import ALL, BlockShape
from fp8debug.checkpoints.pairing import StoredWeight, split
from fp8debug.checkpoints.tensor_files import Stored
from fp8debug.checkpoints.values import Scaled
from fp8debug.messages import plural
from fp8debug.numerics.measures import RangeCounts, range_counts

# Trained weights stay under these, and inverted scales take them far past.
_PLAUSIBLE_AMAX, _PLAUSIBLE_RMS = 1000.0, 50.0
# By the bits of a code: the share at the largest code that even uniform weights stay under.
_SHARE_AT_THE_TOP = {8: 0.2, 4: 0.4}
_LARGE_BLOCK = 128  # values. A smaller one may be saturated by chance.
# These only look wrong, so an original that agrees with the weight clears them.
SUSPICIONS = ("inverted_scale", "implausible", "dead_blocks", "saturated_blocks", "unusual_size")


class Fault(NamedTuple):
    tensor: str
    kind: str
    cause: str


class Blocks(NamedTuple):
    """What one pass over a weight's codes finds. The arrays have the shape of its scales."""

    damage: RangeCounts
    energy: np.ndarray  # the sum of the squared codes
    at_top: np.ndarray  # how many codes have the largest magnitude
    rms: list[float]  # the root mean square of the weights of each matrix


def measure(scaled: Scaled, dtype: np.dtype) -> Blocks:
    energy, at_top = np.empty((2, len(scaled.data), scaled.scales.shape[-1]), np.float32)
    damages, largest = [], scaled.largest_code
    for rows in values.slabs(scaled.shape):
        codes = scaled.codes(rows)
        energy[rows] = np.einsum("rbc,rbc->rb", codes, codes)
        at_top[rows] = np.einsum("rbc->rb", (abs(codes) == largest).astype(np.float32))
        damages.append(range_counts(scaled.scale(codes, rows), dtype))
    energy, at_top = scaled.sum_down(energy), scaled.sum_down(at_top)
    rms = [
        math.sqrt(np.sum(squares * multipliers.astype(float) ** 2) / math.prod(scaled.shape[-2:]))
        for squares, multipliers in zip(energy, scaled.multipliers, strict=True)
    ]
    return Blocks(RangeCounts.merged(damages), energy, at_top, rms)


def of_layout(weight: StoredWeight) -> Iterator[Fault]:
    """Scales that are missing or misshapen. No value is read."""
    assert weight.layout is not None
    layout, leaf = weight.layout, split(weight.key)[1]
    if weight.scale is None:
        cause = f"its scale is missing ({leaf}{layout.scale}), so its codes stand for nothing"
        yield Fault(weight.name, "missing_scale", cause)
    elif values.block_of(weight) is None:
        wanted = " or ".join(
            f"{list(layouts.grid(block, weight.shape))} for {_described(block)}"
            for block in values.blocks_to_try(weight)
        )
        source = "its config" if weight.declared.block else layout.name
        cause = (
            f"{_leaf(weight.scale)} has shape {list(weight.scale.shape)}; {source} needs {wanted}"
        )
        yield Fault(weight.name, "misshapen_scale", cause)
    if not values.has_its_tensor_scale(weight):
        name = f"{leaf}{layout.tensor_scale}"
        if weight.tensor_scale is None:
            yield Fault(weight.name, "missing_scale", f"its tensor scale is missing ({name})")
        else:
            cause = f"{name} has shape {list(weight.tensor_scale.shape)}, and should be one number"
            yield Fault(weight.name, "misshapen_scale", cause)
    if weight.declared.has_input_scale and layout.input_scales and weight.input_scale is None:
        cause = f"{layout.input_scales[0]} is missing, though its config has static activations"
        yield Fault(weight.name, "missing_scale", cause)


def of_unscaled(weight: StoredWeight, damage: RangeCounts) -> Iterator[Fault]:
    """A weight that no scale applies to is taken as stored, unless it fills the range of FP8."""
    is_matrix = weight.key.endswith(("weight", "kernel")) and len(weight.shape) > 1
    is_fp8 = weight.stored.dtype in layouts.FP8
    if is_matrix and is_fp8 and damage.amax >= float(ml_dtypes.finfo(weight.stored.dtype).max) / 2:
        cause = f"its scale is missing: it has none, yet its codes reach {damage.amax:g}"
        yield Fault(weight.name, "missing_scale", cause)
    elif weight.idle_scale and 224 <= damage.amax <= 448:
        cause = f"it reaches {damage.amax:g} beside {_leaf(weight.idle_scale)}, so it is probably "
        yield Fault(weight.name, "implausible", cause + "FP8 codes, widened without their scale")


def of_scale(owner: str, scale: Stored, weights: np.ndarray | None = None) -> Iterator[Fault]:
    """Scales that are not finite and positive.

    `weights` counts what each scale multiplies, and is 0 for a block of zeros: its scale may be 0.
    """
    found = layouts.scale_values(scale.read()).ravel()
    is_zero = found == (2.0**-127 if scale.dtype in layouts.E8M0 else 0)  # E8M0's byte 0
    if weights is not None:
        is_zero &= weights.ravel() > 0
    for kind, word, effect, is_bad in (
        ("nonfinite_scale", "NaN", "spoils", np.isnan(found)),
        ("nonfinite_scale", "Inf", "spoils", np.isinf(found)),
        ("zero_scale", "zero", "erases", is_zero),
        ("negative_scale", "negative", "flips the sign of", (found < 0) & np.isfinite(found)),
    ):
        if count := np.count_nonzero(is_bad):
            cause = f"{_leaf(scale)} is {word}"
            if found.size > 1:
                cause += f" in {count:,} of {found.size:,} places{_first(is_bad, scale.shape)}"
            if weights is not None and (harmed := weights.ravel()[is_bad].sum(dtype=float)):
                cause += f", which {effect} {int(harmed):,} weights"
            yield Fault(owner, kind, cause)


def of_scales(weight: StoredWeight, live: np.ndarray | None) -> Iterator[Fault]:
    """`live` is the size of each block that has a code other than zero, if blocks are known."""
    for scale in weight.scales:
        counts = None
        if live is not None and scale is not weight.input_scale:
            counts = live if scale.size == live.size else live.reshape(scale.size, -1).sum(1, float)
        yield from of_scale(weight.name, scale, counts)


def of_magnitude(weight: StoredWeight, scaled: Scaled, blocks: Blocks) -> Iterator[Fault]:
    """For a weight whose scales are all finite and positive."""
    outer, amax = weight.tensor_scale or weight.scale, blocks.damage.amax
    assert outer is not None
    factors = scaled.factors if weight.tensor_scale else scaled.scales
    if amax >= max(scaled.largest_code / 2, _PLAUSIBLE_RMS) and np.all(factors == 1):
        cause = f"{_leaf(outer)} is 1, as if never set, and weights reach {amax:.3g}"
        yield Fault(weight.name, "implausible", cause)
    elif amax > _PLAUSIBLE_AMAX or max(blocks.rms) > _PLAUSIBLE_RMS:
        # The reciprocal of the factor that made the peak divides it by that factor twice.
        other = amax / float(factors.max()) ** 2
        if other < min(_PLAUSIBLE_AMAX, amax / 2):
            cause = f"{_leaf(outer)} looks inverted: weights reach {amax:.3g}, and with its "
            yield Fault(weight.name, "inverted_scale", cause + f"reciprocal about {other:.2g}")
        else:
            cause = f"weights reach {amax:.3g}, so {_leaf(outer)} is probably wrong"
            yield Fault(weight.name, "implausible", cause)


def of_dead_blocks(weight: StoredWeight, scaled: Scaled, blocks: Blocks) -> Iterator[Fault]:
    """Zeros may be pruning or padding. But then the quantizer saw them, and the scale shows it."""
    assert weight.scale is not None
    is_dead = blocks.energy == 0
    if not is_dead.any():
        return
    if (is_empty := is_dead.mean(axis=(1, 2)) > 0.5).any():
        where = f" of matrix {is_empty.argmax()}" if len(is_empty) > 1 else ""
        cause = f"{is_dead[is_empty.argmax()].mean():.0%} of the blocks{where} are dead (all zeros)"
        yield Fault(weight.name, "dead_blocks", cause)
        return
    usual = np.median(scaled.scales[~is_dead])
    is_usual = (usual / 16 <= scaled.scales) & (scaled.scales <= usual * 16)
    # In place of a scale of 0, writers store 1, or the epsilon of the type that they worked in.
    types = ["float8_e4m3fn"] if weight.tensor_scale else ["bfloat16", "float16", "float32"]
    epsilons = [float(ml_dtypes.finfo(name).eps) for name in types]
    placeholders = [1.0] if weight.scale.dtype in layouts.E8M0 else [1.0, *epsilons]
    if (is_lost := is_dead & is_usual & ~np.isin(scaled.scales, placeholders)).any():
        cause = f"dead (all zeros) under an ordinary scale: {_counted(is_lost, scaled)}"
        yield Fault(weight.name, "dead_blocks", cause)


def of_saturated_blocks(weight: StoredWeight, scaled: Scaled, blocks: Blocks) -> Iterator[Fault]:
    assert weight.layout is not None

    def is_piled_up(at_top: np.ndarray, size: np.ndarray | int) -> np.ndarray:
        return at_top > share * size + 2 * np.sqrt(size)  # The root allows for chance.

    share, sizes = _SHARE_AT_THE_TOP[weight.layout.bits], scaled.block_sizes
    is_saturated = is_piled_up(blocks.at_top, sizes)
    at_top, size = blocks.at_top.sum(axis=(1, 2), dtype=float), math.prod(scaled.shape[-2:])
    ending = f"at ±{scaled.largest_code:g}, so the scale was too small"
    if (is_saturated & (sizes >= _LARGE_BLOCK)).any() or is_saturated.mean() > 0.01:
        worst = (blocks.at_top / sizes)[is_saturated].max()
        cause = f"saturated: {_counted(is_saturated, scaled)}, with up to {worst:.0%} of the codes"
        yield Fault(weight.name, "saturated_blocks", f"{cause} {ending}")
    elif is_piled_up(at_top, size).any():
        where = f" of matrix {at_top.argmax()}" if len(at_top) > 1 else ""
        cause = f"saturated: {at_top.max() / size:.0%} of the codes{where} are {ending}"
        yield Fault(weight.name, "saturated_blocks", cause)


def _leaf(tensor: Stored) -> str:
    return split(tensor.name)[1]


def _first(mask: np.ndarray, shape: tuple[int, ...]) -> str:
    return f" (first at {[int(i) for i in np.unravel_index(mask.argmax(), shape)]})"


def _counted(mask: np.ndarray, scaled: Scaled) -> str:
    grid = layouts.grid(scaled.block, scaled.shape)
    blocks = plural("block", mask.size)
    return f"{np.count_nonzero(mask):,} of {mask.size:,} {blocks}{_first(mask, grid)}"


def _described(block: BlockShape) -> str:
    whole = {(ALL, ALL): "one scale", (1, ALL): "a scale a row"}
    return whole.get(block, f"blocks of {block[0]}x{block[1]}")
