"""Every limit of storing a run and reading it back."""

MOST_VALUES = 2**23  # in all the arrays of one record, since zlib can inflate a thousandfold

UPLOAD_SECONDS = 30.0  # the most that a crash loses of a run behind a URL
SEGMENT_BYTES = 2**23  # This much is sent without waiting for the time.
BACKLOG_BYTES = 2**28  # what may wait in memory for a disk or a store that fails

POLL_SECONDS = 0.05  # between two looks for SIGTERM
# How long a stuck store or device may delay SIGTERM. A handler needs the time for its own work.
PATIENCE_SECONDS, HANDLERS_PATIENCE_SECONDS = 25.0, 5.0

NEIGHBOURS = 2  # A step with more later ones than this is taken to be whole.
REMEMBERED = 8  # steps of each tensor; no part is later than this

OPENING_LINES = 20_000  # of another writer's file, which are enough to tell its experiment
UNTRAINED = 1  # Up to this step, a job that starts again has the weights that it had before.
