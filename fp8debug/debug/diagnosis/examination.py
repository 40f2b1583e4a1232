"""The call that is being diagnosed: its parts, their names, and how a finding points at them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
import numpy as np

from fp8debug.debug.rounding.evaluate import Arrays
from fp8debug.program.ir import primitives, values, walker
from fp8debug.program.ir.graph import ARGUMENT, Graph
from fp8debug.program.ir.primitives import Nature
from fp8debug.program.ir.tracing import Program
from fp8debug.program.ir.walker import Path
from fp8debug.program.stepping import Subject, canonical


@dataclasses.dataclass(frozen=True, eq=False)
class Gauge:
    """Reads an operation's operands and results each time it runs, in each shard."""

    path: Path
    read: Callable[[Arrays, Arrays], jax.Array]


@dataclasses.dataclass(frozen=True)
class Examination:
    subject: Subject
    arguments: Sequence[str]  # the path of each input
    outputs: Sequence[str]
    weights: Sequence[int]  # the inputs that are among the parameters
    adds_gradient: bool = False  # whether the backward pass is ours, and not the function's

    @property
    def graph(self) -> Graph:
        return self.subject.graph

    @property
    def program(self) -> Program:
        return self.subject.program

    def with_inputs(self, changed: Mapping[int, np.ndarray]) -> "Examination":
        """The same call, with other values for some inputs. They are placed as the old ones."""
        inputs = list(self.program.inputs)
        for i, array in changed.items():
            inputs[i] = _placed_like(inputs[i], array)
        program = dataclasses.replace(self.program, inputs=inputs)
        return dataclasses.replace(self, subject=dataclasses.replace(self.subject, program=program))

    @functools.cached_property
    def optimizer(self) -> set[Path]:
        """What is done with the gradients, outside the function that was differentiated."""
        graph = self.graph

        def is_outside(path: Path) -> bool:
            return path not in graph.transposed and not graph.nodes[path].is_under("jvp")

        return graph.downstream(self.users(graph.transposed), is_outside)

    def users(self, sources: Iterable[Path]) -> set[Path]:
        return {user for source in sources for user in self.graph.users[source]}

    def layer(self, path: Path) -> str | None:
        """The operation's site, or else, in the forward pass, the latest one upstream of it."""
        return self._sites.get(path, (0, None))[1]

    @functools.cached_property
    def _sites(self) -> dict[Path, tuple[int, str]]:
        sites = {}
        for number, (path, node) in enumerate(self.graph.nodes.items()):
            if matmul := self.subject.matmuls.get(path):
                sites[path] = number, matmul.layer()
            elif not (node.is_transposed or path in self.optimizer) and (
                before := node.sources & sites.keys()
            ):
                sites[path] = max(sites[source] for source in before)
        return sites

    def argument_behind(self, path: Path) -> str | None:
        """The argument that an operation's result is, but for scaling, clipping and layout."""
        while path in self.graph.nodes and self.graph.nodes[path].name in _RESCALES:
            node = self.graph.nodes[path]
            if len(sources := node.operands[main_operand(self.graph, path)]) != 1:
                return None
            (path,) = sources
        return self.arguments[path[1]] if path[0] == ARGUMENT else None


def _placed_like(old: jax.Array | np.ndarray, new: np.ndarray) -> jax.Array | np.ndarray:
    if isinstance(old, jax.Array) and old.committed:
        return values.placed(new, old.sharding)
    return new


_RESCALES = primitives.PARTS | primitives.named(Nature.SCALE, Nature.CLIP, Nature.ROUND)
_RESCALES |= {"bitcast_convert_type"}


def main_operand(graph: Graph, path: Path) -> int:
    """The operand that holds the data, as against a scale or a bound."""
    node = graph.nodes[path]

    def bulk(i: int) -> tuple[bool, bool, int]:
        makers = [graph.nodes[s].name for s in node.operands[i] if s in graph.nodes]
        is_spread = not node.operands[i] or makers == ["broadcast_in_dim"]
        aval = node.eqn.invars[i].aval
        return values.is_float(aval), not is_spread, getattr(aval, "size", 0)

    return max(range(len(node.operands)), key=bulk)


def is_loss(program: Program, graph: Graph) -> bool:
    """Whether it makes one number from matmuls, and is not differentiated already."""
    first = program.jaxpr.out_avals[0]
    has_matmul = any(node.name in primitives.MATMULS for node in graph.nodes.values())
    return values.is_float(first) and first.shape == () and has_matmul and not graph.transposed


def with_gradient(program: Program, weights: Sequence[int]) -> Program:
    """The program, with the gradient of its first output for each of `weights` as more outputs."""

    def both(*inputs: jax.Array) -> list[jax.Array]:
        def loss(chosen: list[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
            placed = dict(enumerate(inputs)) | dict(zip(weights, chosen, strict=True))
            outputs = walker.evaluate(program.jaxpr, [*placed.values()])
            return outputs[0], outputs

        gradients, outputs = jax.grad(loss, has_aux=True)([inputs[i] for i in weights])
        return outputs + gradients

    jaxpr = jax.make_jaxpr(both)(*map(canonical, program.inputs))
    return dataclasses.replace(program, jaxpr=jaxpr)
