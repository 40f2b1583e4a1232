"""The most that a config file may hold. They keep a wrong or a hostile file from hanging a job."""

MAX_BYTES = 2**20  # A checkpoint that is passed by mistake is not read whole.
MAX_VALUES = 50_000  # With aliases expanded, since a few lines of them can stand for billions.
MAX_DEPTH = 32  # Far below Python's limit on recursion, and above the 9 levels that features need.
MAX_ITEMS = 256  # In a list of GEMMs, tensors or statistics, whose lengths multiply.
