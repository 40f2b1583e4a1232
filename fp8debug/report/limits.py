"""Every limit of the findings, the page and the diff, and what is ordinary in each format."""

import dataclasses
import math

from fp8debug.numerics import recipes
from fp8debug.report.timeline import Series
from pallas_kernels.formats import FORMATS

# Percent of values that underflow: for activations and weights, and for gradients.
# Gaussian values lose 7% in NVFP4 and none in 8 bits; a trained GPT-2 loses up to 19% and 0.3%.
UNDERFLOW_FP8 = 5, 20  # with one scale for the tensor
UNDERFLOW_FP8_BLOCKS = 3, 5
UNDERFLOW_E2M1 = 30, 40
UNDERFLOW_E2M1_ACTIVATION = 40  # A gated MLP's product of two activations loses about a third.
UNDERFLOW_E2M3 = 15, 25
UNDERFLOW_E3M2_FP16 = 5, 10
UNDERFLOW_BF16 = 1, 1
UNDERFLOW_OTHER = 50, 50  # in a scheme of the user's own
UNDERFLOW_SOFTMAX = 90  # A softmax has one large value a row, and the rest are next to nothing.
SOFTMAX_CREEP = 50  # One that passed through this share on its way up has just become sure.
UNDERFLOW_FITTED_E5M2 = 50  # What E5M2 loses under a scale that fits is below 2^-32 of the amax.
PROBABILITY = 2  # the largest amax of attention's probabilities, which dropout scales up
FEWEST_LOST = 3  # Fewer values of a small tensor are chance, whatever their percentage.

# Percent of values that are clipped.
CLIPPED = 1  # It counts if the SQNR is costly or not logged. In 16 bits the limit is 0.
CLIPPED_IN_BLOCKS = 10  # Block scales that round down clip a block's largest values by design.

# Decibels: the first two below the format's ordinary SQNR, and the others above 0.
COSTLY_DB = 9  # shows a scale that does not fit
NOISY_DB = 12  # is a finding of "noise"
POOR_DB = 10  # Under it, any clipping counts,
RUINED_DB = 3  # and under this it counts at once.

# A limit must be passed at several logged steps, or at one by this factor.
LASTING = 3
FAR_UNDERFLOW = 2
FAR_CLIPPED = 10

# The error of the whole gradient, in percent of its norm. The small models of
# benchmarks/training.py have 50 in MXFP4, and 17 to 19 under plans that leave at most a sixth of
# the loss gap. Its distilgpt2 has 222 and 33.
GRADIENT_ERROR = 20
GROWN_ERROR = 10  # An error that has grown counts from here,
ERROR_GROWTH = 2  # if the run's last quarter has this many times that of its first.
ADVISED_SHARE = 50  # Advice widens the layers that hold this percentage of it,
MOST_ADVISED = 4  # but no more than these. A plan does better with many.

LOST_UPDATE = 25  # percent of a weight's update,
LOST_STEPS = 25  # at this percentage of the logged steps: a rate near zero loses what is no loss

# Delayed scales.
SLACK = 64  # times the tensor's amax, for which the scale is made
SETTLING_STEPS = 50  # by which a scale must fit, plus one for each layer
WARMING_STEPS = 10  # A weight that starts small outruns its scale within these logged steps,
WARMING_RISE = 3  # and by less than this factor a step.

# Factors by which an amax grows: from the median of the run's first quarter, or its first step.
GROWTH = 100
PAST_PEERS = 10  # Below this, a tensor that began small has only caught up with its kind.
LEAST_PEER = 0.1  # an ordinary amax of a forward tensor, where all of its kind began smaller
SUDDEN_AFTER = 5  # logged steps, before which a jump may be the start of a warm-up
OUTLIER_GROWTH = 4, 20  # from the first quarter, and from the first step, which is lower
SPIKY_GROWTH = 8  # An outlier that is no channel needs this, and the next with one of its rises.
CHANNEL_RATIO = 10  # the top_channel_ratio of an outlier channel,
CHANNEL_RISE = 4  # and by how much that has risen
CREST = 8  # amax over root mean square. Gaussian values stay under 6.
CREST_RISE = 2
KURTOSIS_RISE = 4
ATTENTION_SCORE = 100  # as the product gives them, before any division by the head size's root
ATTENTION_GROWTH = 8, 30  # from the first quarter, and from the first step
SOURCE_SHARE = 0.1  # of the largest growth, for a tensor upstream to be called its source

DEAD_STEPS = 8  # Each zero-initialized layer in a row delays a gradient by a step or two.

# Dynamic loss scaling.
SCALED_GRADIENT = 256  # Only a loss scale brings a gradient's amax this near to float16's 65,504.
SCALE_SEARCH = 24  # steps, as in halving from 2^24
SKIPPED_IN_A_ROW = 3  # logged steps, once that search is over
SKIPPED_SHARE = 25  # percent of the logged steps

# What "the runs agree" needs: this share of the shorter run's steps, and at those steps this share
# of each run's records.
LEAST_STEPS = 0.1
LEAST_RECORDS = 0.5

# The default print: a terminal's screenful, and a memory whose cost does not grow with the run.
PRINT_LINES = 25
PRINT_FINDINGS = 3
PRINT_ROWS = 6
PRINT_FALLEN = 4  # An amax this many times under its peak no longer counts as grown.
PRINT_RECENT = 8  # steps, enough to tell a blip from what lasts
PRINT_SAMPLE = 16  # at most so many earlier ones, evenly spaced

# What the page holds. A value takes about 4 bytes, so the largest page is some 32 MB.
MAX_COLUMNS = 50_000  # logged steps, each of which is a point of every chart
MAX_CELLS = 8_000_000  # series x statistics x columns, which the browser unpacks
MAX_TRACKS = 60_000  # series x statistics
MAX_SERIES = 10_000
MAX_HISTOGRAMS = 2_000

_UNDERFLOW_OF_FORMAT = {
    "e2m1": UNDERFLOW_E2M1,
    "e2m3": UNDERFLOW_E2M3,
    "e3m2": UNDERFLOW_E3M2_FP16,
    "fp16": UNDERFLOW_E3M2_FP16,
    "bf16": UNDERFLOW_BF16,
}
_RECIPES = {name: recipes.recipe(name) for name in recipes.RECIPE_NAMES}


@dataclasses.dataclass(frozen=True)
class Use:
    """A recipe as it applies to one tensor, in earnest or as a what-if."""

    recipe: str
    format: str  # empty where it is not known
    tensor: str
    is_real: bool

    def __str__(self) -> str:
        if self.recipe == "program":
            return f"the model's own {self.format} cast"
        suffix = f" ({self.format})" if self.format not in ("", self.recipe) else ""
        return (self.recipe or "its recipe") + suffix

    @property
    def is_blocked(self) -> bool:
        return self.recipe in _RECIPES and _RECIPES[self.recipe].blocks[0] is not None

    @property
    def may_lag(self) -> bool:
        """Whether the scale can come from earlier steps."""
        return self.recipe == "fp8_delayed_scaling" or (self.recipe == "program" and self.bits <= 8)

    @property
    def bits(self) -> int:
        return FORMATS[self.format].info.bits if self.format else 0

    @property
    def underflow_limit(self) -> float:
        if (self.format, self.tensor) == ("e2m1", "activation"):
            return UNDERFLOW_E2M1_ACTIVATION
        if self.bits == 8:
            limits = UNDERFLOW_FP8_BLOCKS if self.is_blocked else UNDERFLOW_FP8
        else:
            limits = _UNDERFLOW_OF_FORMAT.get(self.format, UNDERFLOW_OTHER)
        return limits[self.tensor == "gradient"]

    @property
    def overflow_limit(self) -> float:
        return 0 if self.bits == 16 else CLIPPED_IN_BLOCKS if self.is_blocked else CLIPPED

    @property
    def ordinary_sqnr(self) -> float:
        """In dB, of values well inside the format's range: 31.5 for E4M3, and 6 for each bit."""
        return 13.5 + 6 * FORMATS[self.format].info.nmant if self.format else math.nan


def use_of(series: Series, prefix: str | None) -> Use:
    """What a statistic with this prefix is about. Follows `recipes.what_if`."""
    recipe, _, format = series.recipe.rpartition(":")
    if format not in FORMATS:
        recipe, format = recipe if recipe in _RECIPES else series.recipe, ""
    if prefix in (None, recipe):
        return Use(recipe, format, series.tensor, series.quantized)
    assert prefix is not None
    by_tensor = dict[str, str](zip(recipes.OPERANDS, _RECIPES[prefix].formats, strict=True))
    default = own if (own := by_tensor.get(series.tensor, by_tensor["weight"])) in FORMATS else ""
    if series.quantized and prefix in recipes.TRAINED_IN_FP8 and format and recipe != "program":
        default = format if recipe.startswith("fp8_") else "e4m3"
    return Use(prefix, default, series.tensor, is_real=False)
