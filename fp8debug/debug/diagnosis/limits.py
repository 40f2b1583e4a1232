"""What deserves a finding of `diagnose`. Those for roundings are in `rounding/limits.py`."""

# Casts. An error is a multiple of what a well-scaled cast to the same format costs.
CLIPPED_ERROR, FLUSHED_ERROR = 2, 3
FLUSHED, FLUSHED_IF_UNIFORM = 0.25, 0.6  # Integers and 4 bits flush much even when well scaled.
WARM_UP = 8  # how many steps a delayed scale is given to leave its first value

# Quantizers.
BIAS = 0.25  # in steps. Truncation has 0.5, and a rounding to nearest or at random has none.
FEWEST_CODES = 32  # Among fewer, a rounding to nearest may lean by chance.
WORSE, MISMATCH = 1.5, 0.01  # What comes back is wrong with so many times its due error, and this.

# Noise.
DRAWS = 1 << 17  # so that an event of 1 in 1,000 comes often enough to count
RATE_ERROR, SIGMAS = 0.1, 5  # A rate is wrong by this share, and by so many standard errors.
NOISE_ERROR = 0.02  # in relative L2, as for any array

# Cures.
NEAR_BEST = 1.25  # A cure works if it leaves at most so many times what the dearest one does.

# Padding.
LOUD = 1 / 8  # A row that comes this near to the tensor's largest value helps to set its scale.
LOUD_ROWS = 0.9  # With a larger share of such rows, they are the tensor and not its padding.
COARSE = 0.25  # the share of values that must lose most of their bits for the scale to matter
UNCHANGED = 1e-4  # An output that moves less when the rows are zeroed does not depend on them.
PADDED_CASTS = 4  # how many casts are tried. Each costs a run.

# State.
DUE = 2.0**-22  # A smaller relative change may be float32's own rounding.
LOST = 0.1  # Some elements always get too small a change, but not this share of them.
UNLUCKY, MOST = 32, 0.5  # Fewer elements may be bad luck, unless they are this share of all.
# An average that forgets this fast can stall only within a few steps of its dtype from its target.
QUICK_DECAY = 0.95
DRIFT = 0.05  # what repeated calls may add up to. A decay of 0.9 in bfloat16 stalls within 3%.
CALLS, FEWEST_CALLS, ITERATED = 1000, 100, 1 << 28  # The last is the most elements times calls.
SMALL_TERM = 0.5  # A larger multiple of a state is that state's own part, and no decay term.
SMALL_STATE = 1 << 16  # Larger state was trained in its own dtype, and had no finer original.
LOSS_SCALE_STEP = 8  # by how much a loss scale is lowered at once. Each try costs a run.

# Weights.
SAMPLE = 64  # So many ordinary values are never all codes by chance.
FULL_GROUPS = 0.9  # Along the wrong axis, about 2 slices in 3 hold the largest code by chance.
SCALED_AMAX = 8  # A factor that brings the codes under this is taken for their scale.
SHRINKS = 0.9  # Where they are that small already, it must still shrink them by this much.
