"""The call as `diagnose` takes it: with the outputs to judge, its state, and a loss's gradient."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Self

import jax
import numpy as np

from fp8debug.compat import Arrays, Jaxpr
from fp8debug.debug.calls import watched_outputs
from fp8debug.debug.rounding.errors import Metric
from fp8debug.program.call import Call, Function
from fp8debug.program.derivative import with_gradients
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import is_float, is_narrow
from fp8debug.program.ir.graph import ARGUMENT, Node
from fp8debug.program.ir.primitives import MATMULS
from fp8debug.program.ir.tracing import Signature, is_nnx_object, trace
from fp8debug.program.states import Carry, find_states

_TRANSFORMS = {"jvp", "transpose", "vmap", "checkpoint", "rematted_computation"}


@dataclasses.dataclass(frozen=True, eq=False)
class DiagnosedCall(Call):
    ignore: str | None = None
    metric: Metric | None = None
    # Traces the function again, on other arrays.
    tracer: Callable[[Arrays], tuple[Jaxpr, Arrays, Signature]] | None = None

    @classmethod
    def traced(cls, fn: Function, args: Sequence[object], ignore: str | None) -> Self:
        args = jax.tree.map_with_path(_as_traced_by_jit, tuple(args), is_leaf=is_nnx_object)
        tracer = functools.partial(trace, fn, args, None)
        return dataclasses.replace(cls.of(fn, args).without_refs(), ignore=ignore, tracer=tracer)

    def in_float32(self, arguments: Collection[int]) -> Self:
        """The function as it is traced with these arguments in float32."""
        assert self.tracer
        inputs = [x.astype(np.float32) if i in arguments else x for i, x in enumerate(self.inputs)]
        jaxpr, inputs, signature = self.tracer(inputs)
        return dataclasses.replace(
            self, jaxpr=jaxpr, inputs=inputs, signature=signature, gradients=()
        ).without_refs()

    @functools.cached_property
    def watched(self) -> dict[int, str]:
        """The outputs to judge, with their names."""
        return watched_outputs(self.outputs, self.ignore)

    @functools.cached_property
    def states(self) -> list[Carry]:
        """The arguments that it updates."""
        return [state for state in find_states(self) if state.output in self.watched]

    def layer(self, path: Path) -> str | None:
        """That of a library's module with weights but no matmul, such as a norm, is its own."""
        node = self.graph.nodes.get(path)
        scope = "/".join(_scopes(node)[1:]) if node and node.linen_file else None
        return self._modules.get(path) or super().layer(path) or scope or None

    @functools.cached_property
    def _modules(self) -> dict[Path, str]:
        """One line may call several modules, so each is told by its column and its weights."""

        def caller(node: Node) -> Hashable:
            own = (frame for frame in node.code if f"{frame[0]}:{frame[1]}" == node.source)
            return next(own, None), _scopes(node)

        found: dict[Path, str] = {}
        folders = collections.defaultdict[Hashable, set[str]](set)
        forward = (node for node in self.graph.nodes.values() if not node.is_transposed)
        for key, run in itertools.groupby(forward, caller):
            nodes = list(run)
            read = (s[1] for node in nodes for s in node.sources if s[0] == ARGUMENT)
            names = [leaf.name for i in read if (leaf := self.parameters.by_input.get(i))]
            is_module = len(nodes) > 3 and all(node.name not in MATMULS for node in nodes)
            is_module &= nodes[0].path not in self.graph.optimizer
            folder = (
                min(names, key=lambda n: n.count("/"), default="").rpartition("/")[0]
                if is_module
                else ""
            )
            folders[key].add(folder)
            found |= {node.path: folder for node in nodes if folder}
        for node in map(self.graph.nodes.__getitem__, self.graph.transposed):
            if len(names := folders[caller(node)]) == 1 and (folder := min(names)):
                found[node.path] = folder
        return found

    def differentiated(self) -> tuple[Self, tuple[str, ...]]:
        """The call, with its gradient if it makes one number from matmuls; and notes."""
        first, graph = self.jaxpr.out_avals[0], self.graph
        is_loss = is_float(first) and first.shape == () and graph.named(MATMULS)
        weights = ((i, self.inputs[i]) for i in sorted(self.parameters.by_input))
        trained = [i for i, weight in weights if is_float(weight) and not is_narrow(weight)]
        if not trained or not is_loss or graph.transposed or self.metric:
            return self, ()
        try:
            return with_gradients(self, trained), ()
        except (ValueError, TypeError, NotImplementedError) as error:
            reason = str(error).partition("\n")[0]
            return self, (f"Not checked: the gradient, which JAX cannot take. {reason}",)


def _scopes(node: Node) -> tuple[str, ...]:
    return tuple(name for name in node.names if name not in _TRANSFORMS)


def _as_traced_by_jit(path: jax.tree_util.KeyPath, leaf: object) -> object:
    """A float in a field is state, such as a new `DynamicScale`'s. Other numbers stay static."""
    is_field = isinstance(path[-1], jax.tree_util.GetAttrKey)
    if isinstance(leaf, float) and (is_field or not math.isfinite(leaf)):
        return np.float32(leaf)
    return leaf
