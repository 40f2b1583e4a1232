"""The wide reference: the same program on the same values, with no rounding of its own.

- Its dtype is float32 if the program has anything narrower, and otherwise float64.
- An operation runs as `precision.unrounded` has it. Values stay wide between operations.
- The arguments and constants are held fixed, so what was rounded before the call stays rounded.
  So are the choices: a run that is compared with it makes the same ones.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fp8debug.compat import Arrays
from fp8debug.debug.rounding.choices import Choices, hold
from fp8debug.debug.rounding.reruns import Rerun, imitated
from fp8debug.program.call import Call
from fp8debug.program.ir.containers import Path
from fp8debug.program.rewrite import Step
from fp8debug.program.stepping import Replay


@dataclasses.dataclass(frozen=True)
class Reference:
    """Run it as `rewrite(call, Rerun(reference.apply, reference.dtype))`, in its `context`."""

    dtype: np.dtype
    choices: Choices

    @classmethod
    def of(cls, call: Call, paths: Collection[Path] | None = None) -> Self:
        """It holds the choices among the operations at `paths`, by default among all."""
        graph = call.graph
        narrow = graph.where(lambda n: imitated(n.eqn) or any(d.itemsize < 4 for d in n.floats))
        dtype = np.float32 if narrow or jax.default_backend() == "tpu" else np.float64
        held = set(graph.nodes if paths is None else paths) - graph.optimizer
        return cls(np.dtype(dtype), Choices(graph, held))

    def context(self) -> contextlib.AbstractContextManager[object]:
        return jax.enable_x64(True) if self.dtype == np.float64 else contextlib.nullcontext()

    def apply(
        self, step: Step[jax.Array | None], inputs: Arrays, is_held: ArrayLike = True
    ) -> Arrays:
        """One operation. A choice `is_held` to the one in its lane, and leaves its own there."""
        outputs = step.run(inputs, self.dtype)
        if step.lane is None:
            return outputs
        chosen, step.lane = jnp.where(is_held, step.lane, outputs[-1]), outputs[-1]
        return hold(step.eqn, inputs, chosen)

    def following(self, call: Call, decisions: Iterable[int | None]) -> Callable[[Arrays], Arrays]:
        """Keeps step with a replay: give it each operation's results, and it returns its own."""
        held, latest = set(self.choices.held), Arrays()

        def apply(step: Step[None], inputs: Arrays) -> Arrays:
            if step.path in held:
                return hold(step.eqn, inputs, latest[-1])
            return step.run(inputs, self.dtype)

        steps = iter(Replay(call, Rerun(apply, self.dtype, iter(decisions))))

        def advance(results: Arrays) -> Arrays:
            latest[:] = results
            return next(steps)[1]

        return advance
