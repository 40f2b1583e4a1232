"""When two programs, or two of their values, count as the same. Errors are relative."""

AGREE = 1e-4  # What float32 costs an ordinary model. Closer outputs need no explanation.
EXACT = 1e-10  # What float64 costs it, with a wide margin.
ZERO = 1e-6  # A tiny output that shrinks by this factor in float64 is zero on paper.
REPEATS = 1e-5  # Atomic sums move a float32 result by less from one call to the next.
MASKS = (-1e4, -3e4, -5e4, -65504, -1e5, -1e6, -1e7, -1e8)  # These stand for -inf, as all below do.

# A constant that may have been rounded is moved by a step of its dtype, which is two to four times
# the most that rounding does. What that does to a value, times MARGIN, is the value's tolerance.
MARGIN = 3
FLOAT32_STEP = 2.0**-21  # Float32 constants are often computed in float32, so this is four steps.
KERNEL_STEP = 1e-5  # An operation with no float64 may sum thousands of terms in float32.
JITTER = 1e-13  # Other constants move by this, so that values that are all noise show as such.
SMALL_INTEGER = 16  # These are exact. A larger one may be a rounded root, as 68 is that of 4608.
CLEAR_GAP, MORE_TRIES = 30, 5  # The moves may cancel, so a gap under so many tolerances is retried.
SAMPLE = 64  # So many values never all fit a narrower dtype by chance.
STALE_STEPS = 4  # Roundings on the way to a stored number move it by fewer steps of its dtype.
NEAR = 0.1  # Arrays that are further apart are no versions of one array.
BIN_BITS = 13  # Stored arrays are paired by histograms of so many bits of their numbers' hashes.

MOST_ROWS = 1 << 14  # A tensor with more has its last axes joined.
FLAT = 1e-9  # A fingerprint with less spread is that of one number, which many tensors share.
VAGUE = 0.05  # With a larger tolerance, a fingerprint says nothing.
VARIED = 30  # A spread under so many tolerances is no better than none.
# A match is sure if it is NEARER times as near as anything is to a point DECOY tolerances away.
DECOY, NEARER = 12, 8
ROOTS = 16  # how many first mismatches of each program are tried against each other
CHAIN = 12  # how far back a tensor is followed through changes of layout

# To look past a fault, the candidate is given the reference's tensors before its matmuls.
KEPT = 1 << 24  # how many of their elements may be kept: 128 MB
MOST_FINDINGS = 8  # Each keeps a few tensors.
ALIKE = 0.3  # the least correlation at which a tensor is taken for a faulty twin of another
