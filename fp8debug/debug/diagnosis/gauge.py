"""How a check looks inside a compiled run."""

import dataclasses
from collections.abc import Callable

import jax

from fp8debug.compat import Arrays
from fp8debug.program.ir.containers import Path


@dataclasses.dataclass(frozen=True, eq=False)
class Gauge:
    """Reads an operation's operands and results each time it runs, in each shard."""

    path: Path
    read: Callable[[Arrays, Arrays], jax.Array]
