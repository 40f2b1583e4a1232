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

# Training.
TRAINING_BATCHES = 4  # With more, a plan within an error would cost over 50 train steps.
LEAST_RMS = 0.1  # of the whole gradient's. A smaller array may be all noise, as a key's bias is.
BIAS_WEIGHT = 8  # Momentum averages noise over about ten steps, and leaves a bias as it is.
CLEAR_BIAS = 2  # standard errors. Less than that may be the estimate's own noise.
# How much more an error of the forward pass counts, since it stays in the trained model too. The
# first is the usual one, and a trial runs them all.
FORWARD_WEIGHTS = 4, 1, 16, 64
ERROR_LEVELS = 48  # plans among which an error budget is met, in six tries
LEAST_HARM = 1e-3  # of the narrowest plan's, at the first of them: far less than 8 bits leave

# Time and memory.
FEW_SITES = 16  # compile sooner as a whole than in pieces
KEPT_BYTES = 2**29  # of the exact logits. Those of further batches are computed again.
