"""What is ordinary in each format, and so what deserves a finding."""

import dataclasses
import math

from fp8debug.numerics import statistics
from fp8debug.report.timeline import Series, Timeline
from pallas_kernels.formats import FORMATS

# The underflows% above which a format is in trouble: for activations and weights, for gradients.
# Gaussian values lose 7% in NVFP4 and none in 8 bits; a trained GPT-2 loses up to 19% and 0.3%.
_UNDERFLOW = {"e2m1": (30, 40), "e2m3": (15, 25), "e3m2": (5, 10), "fp16": (5, 10), "bf16": (1, 1)}
_UNDERFLOW_FP8 = {"per tensor": (5, 20), "per block": (3, 5)}
_UNDERFLOW_UNKNOWN = (50, 50)
# A softmax's gradient has one large value a row, and in 4 bits a healthy one loses three quarters.
LOGITS_IN_4_BITS = 90
# A gated MLP multiplies two activations, and in 4 bits a healthy product loses about a third.
_ACTIVATIONS_IN_4_BITS = 40
_BLOCKED = ("mxfp8", "fp8_block_scaling", "nvfp4")
_OWN_FORMAT = {"mxfp8": "e4m3", "fp8_block_scaling": "e4m3", "nvfp4": "e2m1"}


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
        return self.recipe in _BLOCKED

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
            return _ACTIVATIONS_IN_4_BITS
        if self.bits == 8:
            limits = _UNDERFLOW_FP8["per block" if self.is_blocked else "per tensor"]
        else:
            limits = _UNDERFLOW.get(self.format, _UNDERFLOW_UNKNOWN)
        return limits[self.tensor == "gradient"]

    @property
    def overflow_limit(self) -> float:
        """Block scales that round down clip a block's largest values by design."""
        return 0 if self.format in ("fp16", "bf16") else 10 if self.is_blocked else 1

    @property
    def ordinary_sqnr(self) -> float:
        """In dB, of values well inside the format's range: 31.5 for E4M3, and 6 for each bit."""
        return 13.5 + 6 * FORMATS[self.format].info.nmant if self.format else math.nan


def use_of(series: Series, prefix: str | None) -> Use:
    """What a statistic with this prefix is about. Follows `recipes.what_if`."""
    recipe, _, format = series.recipe.rpartition(":")
    if format not in FORMATS:
        recipe, format = series.recipe, ""
    if prefix in (None, recipe):
        return Use(recipe, format, series.tensor, series.quantized)
    assert prefix is not None
    hybrid = "e5m2" if series.tensor == "gradient" else "e4m3"
    default = prefix if prefix in FORMATS else _OWN_FORMAT.get(prefix, hybrid)
    if series.quantized and "fp8" in prefix and format and recipe != "program":
        default = format if recipe.startswith("fp8_") else "e4m3"
    return Use(prefix, default, series.tensor, is_real=False)


def requests(timeline: Timeline, base: str) -> list[statistics.Request]:
    """The run's statistics of this base, under any recipe and in either orientation."""
    found = []
    for name in timeline.numbers:
        try:
            found += [statistics.parse(name)] if base in name else []
        except ValueError:  # one of the user's own
            continue
    return [request for request in found if request.base == base]
