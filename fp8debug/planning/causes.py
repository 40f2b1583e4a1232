"""Says where a layer's harm sits: in which operand, and in which pattern of its values.

An operand's harm is a sum over its elements, of (gradient x rounding error)^2. So a pattern's
share is the part of that sum that lies in the channels or blocks that show it.
"""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from fp8debug.numerics.measures import Array
from fp8debug.numerics.recipes import AnyRecipe, Recipe
from fp8debug.planning import limits
from fp8debug.planning.sums import ChannelSums, Forward, OperandSums

# In order of precedence: a dead block often has an outlier behind it, and an offset looks like one.
PATTERNS: tuple[str, ...] = ("clipping", "dead blocks", "common offset", "outlier channels")
FIGURES = 3 + len(PATTERNS)
_TRY = "remedies='auto' measures what helps."
_ADVICE = {
    "clipping": "the largest values saturate. Untried: round scales up (scale_rounding='up').",
    "dead blocks": (
        "whole blocks or rows become zero beside far larger ones. Untried: scales with more "
        "range, as mxfp8 has."
    ),
    "common offset": (
        f"channels hold nearly the same value in every row. Untried: centering. {_TRY}"
    ),
    "outlier channels": (
        f"a few channels are far larger than the rest. Untried: smoothing. {_TRY}"
    ),
    "rounding": f"no pattern stands out. Untried: more bits, smaller blocks, or GPTQ. {_TRY}",
    "overflow": "a value or the score is not finite. Use a scaled format, or spare the layer.",
    "no gradient": "the estimate cannot see this layer, so its score is measured.",
    "lossless": "the recipe holds every value that matters exactly.",
}


@dataclasses.dataclass(frozen=True)
class Cause:
    """Why a layer is harmed. Every figure is a share of its harm; those of patterns overlap."""

    weight: float
    activation: float
    pattern: str  # the one that explains most
    patterns: Mapping[str, float]
    gains: Mapping[str, float] | None = None  # by remedy, if any were tried

    @property
    def remedy(self) -> str:
        if not self.gains:
            return _ADVICE[self.pattern]
        if not (best := advised(self.gains)):
            return "no remedy that was tried clearly helps. Give the layer more bits."
        return f"{best} was measured to divide the harm by {self.gains[best]:.3g}."


def advised(gains: Mapping[str, float]) -> str | None:
    """The remedy that helps most, if it clearly helps."""
    clear = (name for name in gains if gains[name] >= limits.CLEAR_GAIN)
    return max(clear, key=gains.__getitem__, default=None)


def figures(sums: Forward, recipe: AnyRecipe) -> np.ndarray:
    """The harm of the activation and of the weight, any gradient, and the harm in each pattern.

    They add up over batches.
    """
    x, w = sums.activation.channels, sums.weight.channels
    of_x, of_w = x.ddee * trimmed_share(sums.rows), _with_common_error(w)
    offset, outliers = _offset_share(x, len(sums.rows)), _outliers(x)
    # The activation's offset and outliers also magnify the errors of the weight, which in a
    # grouped convolution has only one group's channels.
    grouped = lambda channels: channels.reshape(-1, len(of_w))
    magnified = grouped(offset).mean(0), grouped(outliers).any(0) | _outliers(w)
    blocks = recipe.blocks if isinstance(recipe, Recipe) else (None, None)
    masses = _in_patterns(sums.activation, of_x, offset, outliers, blocks[0])
    masses += _in_patterns(sums.weight, of_w, *magnified, blocks[1])
    return np.array([of_x.sum(), of_w.sum(), x.dd.any() or w.dd.any(), *masses])


def score_of(figures: np.ndarray) -> np.ndarray:
    return figures[..., 0] + figures[..., 1]


def unreached(figures: np.ndarray) -> list[int]:
    """The layers that no gradient reaches, from figures as `[recipe, layer, ...]`."""
    return np.flatnonzero(~figures[..., 2].any(0)).tolist()


def cause_of(figures: np.ndarray) -> Cause:
    activation, weight, reached, *masses = figures.tolist()
    total, nothing = activation + weight, dict.fromkeys(PATTERNS, 0.0)
    if not math.isfinite(total):
        share = 0.0 if math.isfinite(weight) else 1.0 if math.isfinite(activation) else 0.5
        return Cause(share, 1 - share, "overflow", nothing)
    if not total:
        return Cause(0.0, 0.0, "lossless" if reached else "no gradient", nothing)
    shares = {name: min(mass / total, 1.0) for name, mass in zip(PATTERNS, masses, strict=True)}
    pattern = next((name for name in PATTERNS if shares[name] >= limits.DOMINANT), "rounding")
    return Cause(weight / total, activation / total, pattern, shares)


def trimmed_share(rows: Array) -> float:
    """What is left of an activation's harm when its worst row counts like its second worst.

    A row that all others read, such as an attention sink, gathers their gradients into a single
    random draw, which can be several times too large. The cut is bounded: the harm may be real.
    """
    if np.count_nonzero(rows) < limits.MANY_ROWS or not np.isfinite(rows).all():
        return 1
    second, first = np.partition(rows, -2)[-2:]
    return 1 - (first - max(second, first / limits.MOST_TRIMMING)) / rows.sum()


def _with_common_error(w: ChannelSums) -> np.ndarray:
    """The harm of each channel of a weight, with the error that its rows share summed as one.

    Rows that are alike round alike, as a vocabulary's do, and a softmax ignores what they share.
    """
    common = np.where(w.dd > 0, w.dde / w.dd, 0)
    return np.maximum(w.ddee - common**2 * w.dd, 0) + (common * w.d) ** 2


def _offset_share(x: ChannelSums, rows: int) -> np.ndarray:
    """For each channel, the share of its energy that is its mean."""
    # Even a few rows of noise have a mean, and one row is nothing else.
    return np.maximum(np.where(x.xx > 0, x.x**2 / x.xx, 0) - 1, 0) / max(rows - 1, 1)


def _outliers(x: ChannelSums) -> Array:
    return x.xx > limits.OUTLIER**2 * (np.median(x.xx[x.xx > 0]) if (x.xx > 0).any() else 0)


def _in_patterns(
    operand: OperandSums,
    harm: Array,
    offset: np.ndarray,
    outliers: Array,
    block: tuple[int, int] | None,
) -> np.ndarray:
    # An outlier coarsens the channels that share its scale. The others show what is normal.
    neighbours = np.arange(len(harm)) // (block[1] if block else 1)
    apart = ~np.isin(neighbours, neighbours[outliers])
    excess = max(harm.sum() - len(harm) * (harm[apart].mean() if apart.any() else 0), 0)
    corrected = harm.sum() / (operand.channels.ddee.sum() or 1)
    return np.array([operand.clipped * corrected, operand.dead * corrected, harm @ offset, excess])
