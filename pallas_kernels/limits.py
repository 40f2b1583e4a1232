"""What the kernels can take. Counts, positions and the numbers of tiles are all int32s."""

HOPPER = 9.0  # the oldest compute capability that runs the Mosaic shell
LARGEST_COUNT = 2**31 - 1  # A larger one wraps.
LARGEST_TILE = 2**29  # so that the counts of two tiles add up without wrapping
LONGEST_AXIS = 2**31 - LARGEST_TILE  # so that a position fits, even in a tile past the edge
MOST_TILES = 2**31 - 2**19  # so that their numbers fit, up to the end of the last CTA's span
