"""What the tests of `diagnose` share."""

from pathlib import Path

import numpy as np


def line_of(file, tag):
    """`file:line` of the one line that ends in the comment `tag`."""
    lines = Path(file).read_text().splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if line.endswith(f"  # {tag}"))
    return f"{file}:{number}"


def error(tested, exact):
    tested, exact = np.float64(tested), np.float64(exact)
    return np.linalg.norm(tested - exact) / np.linalg.norm(exact)
