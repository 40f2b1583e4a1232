"""Holds a run to the reference's choices, and counts those that it would have made otherwise.

Any rounding at all tips a near tie, and one token sent to another expert, or one ReLU switched on,
would look like a large error. So a choice is judged apart, by how often it changes.
"""

import collections
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.compat import Arrays, Eqn
from fp8debug.debug.rounding import limits
from fp8debug.debug.rounding.errors import changed_share
from fp8debug.program.ir import containers, primitives
from fp8debug.program.ir.containers import Lanes, Path
from fp8debug.program.ir.dtypes import is_float
from fp8debug.program.ir.graph import Graph, Node
from fp8debug.program.ir.primitives import Nature
from pallas_kernels.dispatch import kernel_p
from pallas_kernels.sharded import pass_p


class Choices:
    """The choices among the operations at `paths`, with the comparisons of activations."""

    def __init__(self, graph: Graph, paths: Collection[Path]) -> None:
        self.graph = graph
        activations = graph.downstream(graph.named(primitives.MATMULS))
        self.held: list[Path] = []
        self.loose: list[Path] = []
        for path, node in graph.nodes.items():
            is_kink = node.name in primitives.COMPARISONS and path in activations
            is_choice = node.name in primitives.CHOICES and not is_float(node.eqn.outvars[-1].aval)
            if path not in paths or not node.eqn.invars or not is_float(node.in_avals[0]):
                continue
            if is_kink or is_choice:
                (self.held if _can_hold(node) else self.loose).append(path)
            elif path in activations and _is_stepped(node):
                self.loose.append(path)
        self.by_line = collections.defaultdict[str, list[Path]](list)
        for path in self.held:
            node = graph.nodes[path]
            self.by_line[f"the choices of {node.name} at {node.source}"].append(path)

    def blank(self) -> dict[Path, np.ndarray]:
        """Lanes for the reference run to fill."""
        lanes = {}
        for path in self.held:
            node = self.graph.nodes[path]
            scans = [eqn.params["length"] for eqn in node.callers if eqn.primitive.name == "scan"]
            aval = node.eqn.outvars[-1].aval
            lanes[path] = np.zeros((*scans, *aval.shape), aval.dtype)
        return lanes

    def ordinary_error(self, sources: Collection[Path]) -> float:
        """What loose choices may add to the error of the result of the operations `sources`."""
        if not self.loose:
            return 0.0
        names = {self.graph.nodes[p].name for p in self.graph.upstream(sources) & set(self.loose)}
        if names - primitives.COMPARISONS:
            return limits.BY_CHOICE
        return limits.BY_COMPARISON if names else 0.0

    def changed(self, own: Lanes, reference: Lanes) -> Arrays:
        """For each line, the largest share that differs. The order among a `top_k` is no choice."""

        def share(path: Path) -> jax.Array:
            eqn, mine, theirs = self.graph.nodes[path].eqn, own[path], reference[path]
            if eqn.primitive.name != "top_k":
                return changed_share(mine != theirs)
            axis = eqn.params["axis"] - eqn.outvars[-1].aval.ndim
            mine, theirs = jnp.moveaxis(mine, axis, -1), jnp.moveaxis(theirs, axis, -1)
            return changed_share((mine[..., None] != theirs[..., None, :]).all(-1))

        return [jnp.stack(list(map(share, paths))).max() for paths in self.by_line.values()]


def _is_stepped(node: Node) -> bool:
    """A quantizer that cannot be switched off has ties too, and so has a max pool's derivative."""
    if node.name in ("convert_element_type", "bitcast_convert_type"):
        return node.aval.size > 1 and jnp.issubdtype(node.aval.dtype, jnp.integer)
    is_emulated = any(
        eqn.primitive in (kernel_p, pass_p) for eqn in (node.eqn, *containers.inside(node.eqn))
    )
    return is_emulated or node.name in primitives.named(Nature.ROUND) | {"select_and_scatter_add"}


def _can_hold(node: Node) -> bool:
    is_hidden = any(eqn.primitive.name in ("while", "shard_map") for eqn in node.callers)
    return not is_hidden and (node.name == "top_k" or len(node.eqn.outvars) == 1)


def hold(eqn: Eqn, inputs: Arrays, chosen: jax.Array) -> Arrays:
    """The operation's results, had it made the choice `chosen`."""
    if eqn.primitive.name == "top_k":
        return [jnp.take_along_axis(inputs[0], chosen, eqn.params["axis"]), chosen]
    return [chosen]
