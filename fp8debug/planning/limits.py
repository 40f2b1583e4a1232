"""Every threshold of sensitivity and of plans."""

# The causes of a layer's harm.
OUTLIER = 6  # times the RMS of the median channel
DOMINANT = 0.5  # of the harm, for a pattern to be named
MANY_ROWS = 16  # Among fewer, a row that stands out may well be real, and is not trimmed.
MOST_TRIMMING = 8  # A trimmed row's harm is divided by no more than this.

# Remedies.
ENOUGH_BATCHES = 4  # for each that is held out, and to judge the noise by their spread
LONGEST_ROW = 4  # in median norms. An attention sink would outweigh all the other tokens.
CLEAR_GAIN = 1.25  # A smaller ratio of two of one layer's scores may be noise.
NARROW_BITS = 6  # Wider weights gain too little from GPTQ to pay for a state of their size.

# The search. Each try is a pass over the batches.
RESOLUTION = 2048  # The frontier keeps one assignment for each of this many levels of cost.
LOOK_AHEAD = 8  # candidates tried beyond the one where bisection ends
TOP_UPS = 24  # single layers tried after that
RETRIES = 4  # and tried again after those
CURVE_POINTS = 5
BITS_SLACK = 1 + 1e-12  # A mean of eights must count as 8.
NOISY = 0.25  # of the budget. With a larger standard error, the search may be fitting noise.

# Time and memory.
FEW_SITES = 16  # compile sooner as a whole than in pieces
KEPT_BYTES = 2**29  # of the exact logits. Those of further batches are computed again.
