"""How far from the reference is too far, and how the search spends its runs."""

# Relative L2 errors. bfloat16 rounds by 0.2%. A gradient has been rounded on the way out and back.
# That of a bias or a gain is a sum over all tokens, most of which cancels.
ERROR = {"value": 0.02, "gradient": 0.04, "summed gradient": 0.15}
ERROR["scores"] = ERROR["value"]
ERROR["logits"] = (
    0.08  # of their softmax. bfloat16 moves a healthy logit of 16 to 32 by up to 0.06.
)
OFFSET = 16  # Scores whose mean is so many times their spread are judged against that spread.
SCALAR_ERROR = 0.05  # A lone number may be near zero by chance.
HALF_EPS = 2.0**-10  # What goes through nothing as coarse as float16 keeps half its digits.
# Multiples of those. A stored value is moved by the most that its cast could have, and a
# well-scaled cast to 8 bits costs 3% where one to bfloat16 costs 0.2%.
LENIENCE = {"result": 1, "stored": 2.5, "byte": 8}
# A gradient may be zero on paper, as that of a key's bias is, and all noise in fact. So one is
# judged against at least this share of the median gradient.
FLOOR = {"gradient": 0.05, "summed gradient": 1.0}
IDLE = 1e-3  # A bias with less than this share has no effect, as before a batch norm.
# With no median to go by, a gradient is noise under so many steps of the largest, or this share.
NOISE_STEPS, NOISE = 32, 0.02

MASK = 9984.0  # 1e4 as bfloat16 holds it: the smallest of the masks in common use
MASK_GAP, MASK_ERROR = 16, 0.02  # A mask stands far above all else, and is alike in both runs.

CHANGED_CHOICES = 0.05  # Ordinary rounding tips fewer near ties than this share.
UNLUCKY_CHOICES = 3  # So many may be bad luck, however few there are.
# The error that ordinary rounding may cause by way of choices that cannot be held.
BY_CHOICE, BY_COMPARISON = 0.3, 0.08

FEWEST_RUNS, MOST_RUNS = 16, 200
WORK = 1 << 32  # Between those, the search may compute so many elements: seconds, on a CPU.
LIKELY = 8  # how many other suspects a likely one counts for, when they are halved
DOMINANT = 0.5  # A culprit alone costs at least this share of what all the rest cost with it,
CURED = 0.87  # and its removal leaves at most this share, which is the same in squares.
RIVAL = 0.8  # Beside another with this share of its error, its removal would show nothing.
INHERITED = 1 / 6  # With this share, the cast that made it narrow is the better line to edit.
FEW = 4  # Where no line is to blame by itself, up to so many are named together.
SHARED = 0.35, 0.93  # If half the layers have between these shares, the rest have much too.
