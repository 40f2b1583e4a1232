"""What can be wrong with one weight, judged with nothing to compare it to."""

import dataclasses
import math
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from fp8debug.checkpoints import layouts, limits
from fp8debug.checkpoints.blocks import count_blocks
from fp8debug.checkpoints.layouts import ALL
from fp8debug.checkpoints.pairing import split
from fp8debug.checkpoints.stored_weight import StoredWeight
from fp8debug.checkpoints.tensor_files import Stored
from fp8debug.checkpoints.values import Scaled
from fp8debug.findings import Finding
from fp8debug.messages import plural
from fp8debug.numerics.measures import RangeCounts
from pallas_kernels.tile import Block

# These only look wrong, so an original that agrees with the weight clears them.
SUSPICIONS = ("inverted_scale", "implausible", "dead_blocks", "saturated_blocks", "unusual_size")
SUSPICIONS += ("shifted",)
_E8M0_ZERO = 2.0**-127  # what its byte 0 stands for
_REMEDIES = {
    "range": "Keep such a weight in a wider dtype, or mend it if it is not finite.",
    "missing_weight": "Check that every shard is there, and was saved whole.",
    "code_order": "Pack the codes in the layout's order, or name the right one in the config.",
    **dict.fromkeys(SUSPICIONS, "Unless its original clears it, write the checkpoint again."),
    **dict.fromkeys(
        ("zero_point", "shifted"),
        "Check that the config names the writer's format: gptq stores each zero point less one, "
        "and gptq_v2 does not.",
    ),
}


def fault(tensor: Stored | StoredWeight, kind: str, cause: str) -> Finding:
    remedy = _REMEDIES.get(kind, "Write the checkpoint again from the original weights.")
    return Finding(kind=kind, tensor=tensor.name, title=cause, remedy=remedy)


def of_layout(weight: StoredWeight) -> Iterator[Finding]:
    """Scales, zero points and group indices that are missing or misshapen."""
    assert weight.layout is not None
    layout, leaf = weight.layout, split(weight.key.removesuffix(weight.layout.weight))[1]
    if weight.scale is None:
        cause = f"its scale is missing ({leaf}{layout.scale}), so its codes stand for nothing"
        yield fault(weight, "missing_scale", cause)
    elif weight.block is None:
        wanted = " or ".join(
            f"{list(layouts.grid(block, weight.blocked_shape))} for {_described(block)}"
            for block in weight.blocks_to_try
        )
        source = "its config" if weight.declared.block else layout.name
        found = f"{_leaf(weight.scale)} has shape {list(weight.scale.shape)}"
        yield fault(weight, "misshapen_scale", f"{found}; {source} needs {wanted}")
    if not weight.has_its_tensor_scale:
        name = f"{leaf}{layout.tensor_scale}"
        if weight.tensor_scale is None:
            yield fault(weight, "missing_scale", f"its tensor scale is missing ({name})")
        else:
            cause = f"{name} has shape {list(weight.tensor_scale.shape)}, and should be one number"
            yield fault(weight, "misshapen_scale", cause)
    if not weight.has_its_zero_points:
        name = f"{leaf}{layout.zero_point}"
        if weight.zero_point is None:
            yield fault(weight, "missing_scale", f"its zero points are missing ({name})")
        else:
            cause = f"{name} has shape {list(weight.zero_point.shape)}, and not one for each scale"
            yield fault(weight, "misshapen_scale", cause)
    if not weight.has_its_groups:
        name = f"{leaf}{layout.groups}"
        if weight.groups is None:
            cause = f"{name} is missing, though its config has columns out of order"
            yield fault(weight, "missing_scale", cause)
        else:
            cause = f"{name} does not deal its {weight.shape[-1]:,} columns evenly to its scales"
            yield fault(weight, "misshapen_scale", cause)
    if weight.declared.has_input_scale and layout.input_scales and weight.input_scale is None:
        cause = f"{layout.input_scales[0]} is missing, though its config has static activations"
        yield fault(weight, "missing_scale", cause)


def of_range(weight: StoredWeight, counts: RangeCounts) -> Iterator[Finding]:
    if counts.nonfinite or counts.clipped or counts.flushed > limits.FLUSHED_SHARE * counts.size:
        yield fault(weight, "range", str(counts))


def of_unscaled(weight: StoredWeight, amax: float) -> Iterator[Finding]:
    """A weight that no scale applies to is taken as stored, unless it fills the range of FP8."""
    fills = lambda dtype: 0.5 <= amax / float(ml_dtypes.finfo(dtype).max) <= 1
    is_matrix = weight.key.endswith(("weight", "kernel")) and len(weight.shape) > 1
    if is_matrix and weight.stored.dtype in layouts.FP8_TYPES and fills(weight.stored.dtype):
        cause = f"its scale is missing: it has none, yet its codes reach {amax:g}"
        yield fault(weight, "missing_scale", cause)
    elif weight.idle_scale and fills("float8_e4m3fn"):
        cause = f"it reaches {amax:g} beside {_leaf(weight.idle_scale)}, so it is probably "
        yield fault(weight, "implausible", cause + "FP8 codes, widened without their scale")


def of_scale(
    owner: Stored | StoredWeight, scale: Stored, weights: np.ndarray | None = None
) -> Iterator[Finding]:
    """Scales that are not finite and positive.

    `weights` counts what each scale multiplies, and is 0 for a block of zeros: its scale may be 0.
    """
    found = layouts.scale_values(scale.read()).ravel()
    is_zero = found == (_E8M0_ZERO if scale.dtype in layouts.E8M0 else 0)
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
            yield fault(owner, kind, cause)


def of_scales(weight: StoredWeight, live: np.ndarray | None) -> Iterator[Finding]:
    """`live` is the size of each block that has a code other than zero, if blocks are known."""
    for scale in weight.scales:
        counts = None
        if live is not None and scale is weight.scale:
            counts = live if scale.size == live.size else live.reshape(scale.size, -1).sum(1, float)
        elif live is not None and scale is weight.tensor_scale:
            counts = live.reshape(scale.size, -1).sum(1, float)
        found = of_scale(weight, scale, counts)
        if weight.scale_of_scales:  # Rounding takes a small scale to zero, or just past it.
            is_outer = scale is weight.scale_of_scales
            kinds = ("negative_scale", "nonfinite_scale") if is_outer else ("nonfinite_scale",)
            found = (finding for finding in found if finding.kind in kinds)
        yield from found


class Blocks:
    """The faults that a weight's codes show, with its scales."""

    def __init__(self, weight: StoredWeight, scaled: Scaled, dtype: np.dtype) -> None:
        self.weight, self.scaled, self.size = weight, scaled, math.prod(scaled.shape[-2:])
        self.counts, self.is_dead, self.at_top, self.rms, self.mean_step = count_blocks(
            scaled, dtype
        )
        is_flat = weight.layout and weight.layout.is_flat
        if is_flat and (is_full := self.at_top == scaled.block_sizes).any():
            # A block of zeros that was divided by its scale of 0 has the code for -1 throughout.
            rounding = np.median(scaled.scales) / limits.ORDINARY_SCALE
            is_empty = is_full & (abs(scaled.scales) <= rounding * bool(weight.scale_of_scales))
            self.is_dead, self.at_top = self.is_dead | is_empty, self.at_top * ~is_empty

    def of_values(self) -> list[Finding]:
        """Only the first cause is named, since each of these would set off those after it."""
        return (
            list(self._of_scales())
            or list(self._of_magnitude())
            or list(of_range(self.weight, self.counts))
        )

    def _of_scales(self) -> Iterator[Finding]:
        weight, scaled = self.weight, self.scaled
        if all(
            x.min() > _E8M0_ZERO and x.max() < math.inf for x in (scaled.scales, scaled.factors)
        ):
            return of_scales(dataclasses.replace(weight, scale=None, tensor_scale=None), None)
        return of_scales(weight, ~self.is_dead * scaled.block_sizes)

    def of_zero_points(self) -> Iterator[Finding]:
        """Off by one, they move every weight by a step, and trained weights are centred."""
        packing, points = self.scaled.packing, self.scaled.zero_points
        if points is None:
            return
        middle, first = math.ceil(sum(packing.extremes) / 2), float(points.flat[0])
        # Writers give a symmetric grid the middle code, and any other seldom one code throughout.
        is_shared = points.size >= limits.MANY_ZERO_POINTS and np.all(points == first)
        if is_shared and abs(first - middle) == 1 and (first - middle) * self.mean_step < 0:
            cause = f"all are {first:g}, where a symmetric grid has {middle}"
        elif packing.bits <= 4 and abs(abs(self.mean_step) - 1) < limits.NEARLY_A_STEP:
            cause = f"its weights average {self.mean_step:.2f} steps, and trained ones about 0"
        else:
            return
        yield fault(self.weight, "shifted", f"its zero points look off by one: {cause}")

    def _of_magnitude(self) -> Iterator[Finding]:
        weight, scaled, amax = self.weight, self.scaled, self.counts.amax
        outer = weight.tensor_scale or weight.scale
        assert outer is not None
        factors = scaled.factors if weight.tensor_scale else scaled.scales
        is_large = amax >= max(scaled.packing.extremes[1] / 2, limits.PLAUSIBLE_RMS)
        if is_large and np.all(factors == 1):
            cause = f"{_leaf(outer)} is 1, as if never set, and weights reach {amax:.3g}"
            yield fault(weight, "implausible", cause)
        elif amax > limits.PLAUSIBLE_AMAX or max(self.rms) > limits.PLAUSIBLE_RMS:
            # The reciprocal of the factor that made the peak divides it by that factor twice.
            other = amax / float(factors.max()) ** 2
            if other < min(limits.PLAUSIBLE_AMAX, amax / 2):
                cause = f"{_leaf(outer)} looks inverted: weights reach {amax:.3g}, and with its "
                yield fault(weight, "inverted_scale", cause + f"reciprocal about {other:.2g}")
            else:
                cause = f"weights reach {amax:.3g}, so {_leaf(outer)} is probably wrong"
                yield fault(weight, "implausible", cause)

    def of_dead(self) -> Iterator[Finding]:
        """Zeros may be pruning or padding. But then the quantizer saw them, as the scale shows."""
        weight, scales, is_dead = self.weight, self.scaled.scales, self.is_dead
        assert weight.scale is not None
        if not is_dead.any():
            return
        if (shares := is_dead.mean(axis=(1, 2))).max() > limits.DEAD_SHARE:
            cause = f"{shares.max():.0%} of the blocks{_which(shares)} are dead (all zeros)"
            yield fault(weight, "dead_blocks", cause)
            return
        usual, spread = np.median(scales[~is_dead]), limits.ORDINARY_SCALE
        is_usual = (usual / spread <= scales) & (scales <= usual * spread)
        # In place of a scale of 0, writers store 1, or the epsilon of the type that they worked in.
        types = ["float8_e4m3fn"] if weight.tensor_scale else ["bfloat16", "float16", "float32"]
        epsilons = [float(ml_dtypes.finfo(name).eps) for name in types]
        placeholders = [1.0] if weight.scale.dtype in layouts.E8M0 else [1.0, *epsilons]
        is_placeholder = np.isin(scales, placeholders)
        if (packing := self.scaled.packing).step:  # GPTQ gives zeros the range from -1 to 1.
            is_placeholder |= np.isclose(scales, 2 / (2**packing.bits - 1), rtol=2**-7)
        if (is_lost := is_dead & is_usual & ~is_placeholder).any():
            cause = f"dead (all zeros) under an ordinary scale: {self._counted(is_lost)}"
            yield fault(weight, "dead_blocks", cause)

    def of_saturated(self) -> Iterator[Finding]:
        def is_piled_up(at_top: np.ndarray, size: np.ndarray | int) -> np.ndarray:
            share = limits.SHARE_AT_THE_TOP[self.scaled.packing.bits]
            return at_top > share * size + 2 * np.sqrt(size)  # The root allows for chance.

        sizes, (low, high) = self.scaled.block_sizes, self.scaled.packing.extremes
        is_saturated = is_piled_up(self.at_top, sizes)
        share = np.count_nonzero(is_saturated) / is_saturated.size
        if (
            share and np.any(is_saturated & (sizes >= limits.LARGE_BLOCK))
        ) or share > limits.SATURATED_SHARE:
            worst = (self.at_top / sizes)[is_saturated].max()
            found = f"{self._counted(is_saturated)}, with up to {worst:.0%} of the codes"
        elif is_piled_up(at_top := self.at_top.sum(axis=(1, 2), dtype=float), self.size).any():
            found = f"{at_top.max() / self.size:.0%} of the codes{_which(at_top)} are"
        else:
            return
        ends = f"±{high:g}" if low == -high else f"{low:g} or {high:g}"
        cause = f"saturated: {found} at {ends}, so the scale was too small"
        yield fault(self.weight, "saturated_blocks", cause)

    def _counted(self, mask: np.ndarray) -> str:
        first = _first(mask, layouts.grid(self.scaled.block, self.scaled.shape))
        return f"{np.count_nonzero(mask):,} of {mask.size:,} {plural('block', mask.size)}{first}"


def _leaf(tensor: Stored) -> str:
    return split(tensor.name)[1]


def _first(mask: np.ndarray, shape: tuple[int, ...]) -> str:
    return f" (first at {[int(i) for i in np.unravel_index(mask.argmax(), shape)]})"


def _which(by_matrix: np.ndarray) -> str:
    return f" of matrix {by_matrix.argmax()}" if len(by_matrix) > 1 else ""


def _described(block: Block) -> str:
    whole = {(ALL, ALL): "one scale", (1, ALL): "a scale a row"}
    return whole.get(block, f"blocks of {block[0]}x{block[1]}")
