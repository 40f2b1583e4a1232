"""The thresholds of the search for a NaN. Whether a value is finite needs none."""

# No epsilon in use is smaller, so only a dtype that ends above this can round one to zero.
SMALLEST_EPSILON = 1e-20
SHOWN = 200  # rows of a trace's `repr`, so that a notebook is not flooded
