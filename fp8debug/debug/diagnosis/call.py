"""The call as `diagnose` takes it: with the outputs to judge, its state, and a loss's gradient."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Self

import jax
import numpy as np

from fp8debug.debug.calls import watched_outputs
from fp8debug.program.call import Call, Function
from fp8debug.program.derivative import with_gradients
from fp8debug.program.ir.dtypes import is_float, is_narrow
from fp8debug.program.ir.primitives import MATMULS
from fp8debug.program.ir.tracing import is_nnx_object
from fp8debug.program.states import Carry, find_states


@dataclasses.dataclass(frozen=True, eq=False)
class DiagnosedCall(Call):
    ignore: str | None = None

    @classmethod
    def traced(cls, fn: Function, args: Sequence[object], ignore: str | None) -> Self:
        args = jax.tree.map_with_path(_as_traced_by_jit, tuple(args), is_leaf=is_nnx_object)
        return dataclasses.replace(cls.of(fn, args), ignore=ignore)

    @functools.cached_property
    def watched(self) -> dict[int, str]:
        """The outputs to judge, with their names."""
        return watched_outputs(self.outputs, self.ignore)

    @functools.cached_property
    def states(self) -> list[Carry]:
        """The arguments that it updates."""
        return [state for state in find_states(self) if state.output in self.watched]

    def differentiated(self) -> tuple[Self, tuple[str, ...]]:
        """The call, with its gradient if it makes one number from matmuls; and notes."""
        first, graph = self.jaxpr.out_avals[0], self.graph
        is_loss = is_float(first) and first.shape == () and graph.named(MATMULS)
        weights = ((i, self.inputs[i]) for i in sorted(self.parameters.by_input))
        trained = [i for i, weight in weights if is_float(weight) and not is_narrow(weight)]
        if not trained or not is_loss or graph.transposed:
            return self, ()
        try:
            return with_gradients(self, trained), ()
        except (ValueError, TypeError, NotImplementedError) as error:
            reason = str(error).partition("\n")[0]
            return self, (f"Not checked: the gradient, which JAX cannot take. {reason}",)


def _as_traced_by_jit(path: jax.tree_util.KeyPath, leaf: object) -> object:
    """A float in a field is state, such as a new `DynamicScale`'s. Other numbers stay static."""
    is_field = isinstance(path[-1], jax.tree_util.GetAttrKey)
    if isinstance(leaf, float) and (is_field or not math.isfinite(leaf)):
        return np.float32(leaf)
    return leaf
