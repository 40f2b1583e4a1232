"""What "worst" means, for the page and the print alike."""

import numpy as np

from fp8debug.numerics.statistics import ERROR_SHARE, HARM
from fp8debug.report.timeline import Timeline

OF_A_LAYER = (ERROR_SHARE, HARM)
# What says most about the loss comes first. Underflow says little: the lost values may be tiny.
WORST_BY = (*OF_A_LAYER, "sqnr_db", "mse", "underflows%", "overflows%")


def is_worse_low(stat: str) -> bool:
    return "sqnr_db" in stat or stat == "min" or "scale_inv_min" in stat


def shown_values(timeline: Timeline, stat: str, rows: np.ndarray) -> np.ndarray:
    """A tensor of NaN has no underflow or error, whatever the counts say. Inf does overflow."""
    values, request = timeline.at(stat, rows), timeline.known.get(stat)
    if request is None or not request.needs_recipe:
        return values
    has_overflowed = (request.base == "overflows%") & (values > 0)
    return np.where(timeline.nonfinite[rows] & ~has_overflowed, np.nan, values)
