"""Where a checkpoint's audit draws each line, and why there. docs/scan-reference.md lists them."""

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

# How many times larger or smaller than its siblings a weight may be. Layers differ more.
SPREAD = {"experts": 5, "layers": 16}
# Activations differ a thousandfold from layer to layer, so only a reciprocal is told apart:
INPUT_SPREAD = 10_000
RECIPROCAL = 30  # a scale whose product with the usual one is within this factor of 1.

UNRELATED_GAIN = 0.2  # A weight with less of its original in it is not that tensor, rounded badly.


class Floor(NamedTuple):
    """Signal to noise, in dB, that any sound quantizer exceeds, with room for clipping."""

    tensor: float
    block: float


# By the bits of a code. bfloat16 rounds to 48 dB at worst.
FLOORS = {16: Floor(40, 34), 8: Floor(20, 13), 4: Floor(12, 7), 2: Floor(3, 0)}
E5M2_FLOOR = Floor(16, 10)  # It has a bit less of precision than other bytes.
