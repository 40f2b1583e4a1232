"""Where a checkpoint's audit draws each line, and why there."""

from typing import NamedTuple

FLUSHED_SHARE = 0.01  # of a tensor. Any large one has a few values too near zero to matter.
# Trained weights stay under these, and inverted scales take them far past.
PLAUSIBLE_AMAX, PLAUSIBLE_RMS = 1000.0, 50.0

DEAD_SHARE = 0.5  # of a matrix's blocks. Pruning and padding leave more than that alive.
ORDINARY_SCALE = 16  # times the median, either way. A block that held zeros gets one far from it.
# By the bits of a code: the share at the extreme codes that even uniform weights stay under.
SHARE_AT_THE_TOP = {8: 0.2, 4: 0.4, 2: 1.0}
LARGE_BLOCK = 128  # values. A smaller one may be saturated by chance,
SATURATED_SHARE = 0.01  # but not this share of them.

# A matrix's averages come from at least this much of it. They are judged by factors of 5 or more.
SAMPLED_ROWS, SAMPLED_VALUES = 12, 4096
WILD_ROW = 8  # times the upper quartile of their energies. Capped so, one cannot double the mean.
MANY_ZERO_POINTS = 16  # Fewer may all be equal by chance.
# How near to one step the mean weight must be. At 4 bits a step is a third of a deviation.
NEARLY_A_STEP = 0.2

# How many times larger or smaller than its siblings a weight may be. Layers differ more.
SPREAD = {"experts": 5, "layers": 16}
# Activations differ a thousandfold from layer to layer, so only a reciprocal is told apart:
INPUT_SPREAD = 10_000
RECIPROCAL = 30  # a scale whose product with the usual one is within this factor of 1.

UNRELATED_GAIN = 0.2  # A weight with less of its original in it is not that tensor, rounded badly.

# Two rescalings cancel if their product varies less than this share of what either does,
CANCELLED = 0.5
# and is within this factor of 1 in every channel. AWQ clips a channel by up to a half.
CANCELLED_IN_A_CHANNEL = 2
HEAD_SIZES = (8, 16, 32, 64, 80, 96, 128, 256)  # tried where several heads share their values


class Floor(NamedTuple):
    """Signal to noise, in dB, that any sound quantizer exceeds, with room for clipping."""

    tensor: float
    block: float


# By the bits of a code. bfloat16 rounds to 48 dB at worst.
FLOORS = {16: Floor(40, 34), 8: Floor(20, 13), 4: Floor(12, 7), 2: Floor(3, 0)}
# Integers have no fixed precision: one outlier widens every step of its block. So they may have
# this many times the noise of rounding to nearest,
OVER_ROUNDING, OVER_ROUNDING_IN_A_BLOCK = 6, 24
LEAST_FLOOR = 3  # but must keep these dB of the tensor.
SUSPECT_NOISE = 4  # times that of rounding. A zero point that is off by one gives 13.
E5M2_FLOOR = Floor(16, 10)  # It has a bit less of precision than other bytes.

# GPTQ moves weights to make up for the errors of others. It shows where this share of the blocks
# has this many times the noise of their nearest codes.
COMPENSATED_SHARE, NOT_THE_NEAREST = 0.25, 1.15
# On SmolLM2 it gave a tensor 5.3 times the noise of rounding, put 0.4% of its blocks under their
# floor, and gave one block an error of 4.8 times the energy of its row's largest. It is allowed:
COMPENSATED_DB, COMPENSATED_BLOCKS, COMPENSATED_ERROR = 3, 0.02, 16

# Writing. A cast to bfloat16 moves a matrix by a tenth of this share of its size.
SAME_MATRIX = 0.02
CLEARLY_NEARER = 4  # times, for one of two such matrices to be the original
STORED_SCALES = 2**-8  # Their relative error: what bfloat16 does to a single one at worst.
