"""Holds a run to the reference's choices, and counts those that it would have made otherwise.

Any rounding at all tips a near tie, and one token sent to another expert, or one ReLU switched on,
would look like a large error. So a choice is judged apart, by how often it changes.
"""

import collections
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.compat import Arrays, Eqn
from fp8debug.debug.rounding.errors import changed_share
from fp8debug.program.ir import containers, primitives
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import is_float
from fp8debug.program.ir.graph import Graph, Node
from fp8debug.program.ir.primitives import Nature
from pallas_kernels.dispatch import kernel_p
from pallas_kernels.sharded import pass_p

# The error that ordinary rounding may cause by way of choices that cannot be held.
_BY_CHOICE, _BY_COMPARISON = 0.3, 0.08


class Choices:
    """The choices among the operations at `paths`, with the comparisons of activations."""

    def __init__(self, graph: Graph, paths: Collection[Path]) -> None:
        self.graph = graph
        products = (p for p, node in graph.nodes.items() if node.name in primitives.MATMULS)
        activations = graph.downstream(products)
        self.held: list[Path] = []
        self.loose: list[Path] = []
        for path, node in graph.nodes.items():
            is_kink = node.name in primitives.COMPARISONS and path in activations
            is_choice = node.name in primitives.CHOICES and not is_float(node.eqn.outvars[-1].aval)
            if path not in paths or not node.eqn.invars or not is_float(node.eqn.invars[0].aval):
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
        return _BY_CHOICE if names - primitives.COMPARISONS else _BY_COMPARISON if names else 0.0

    def changed(self, paths: Sequence[Path], own: Arrays, reference: Arrays) -> jax.Array:
        """The largest share of choices that differ. The order among a `top_k` is no choice."""
        shares = []
        for path, mine, theirs in zip(paths, own, reference, strict=True):
            eqn = self.graph.nodes[path].eqn
            if eqn.primitive.name == "top_k":
                axis = eqn.params["axis"] - eqn.outvars[-1].aval.ndim
                mine, theirs = jnp.moveaxis(mine, axis, -1), jnp.moveaxis(theirs, axis, -1)
                shares.append(changed_share((mine[..., None] != theirs[..., None, :]).all(-1)))
            else:
                shares.append(changed_share(mine != theirs))
        return jnp.stack(shares).max()


def _is_stepped(node: Node) -> bool:
    """A quantizer that cannot be switched off has ties too, and so has a max pool's derivative."""
    if node.name in ("convert_element_type", "bitcast_convert_type"):
        result = node.eqn.outvars[0].aval
        return result.size > 1 and jnp.issubdtype(result.dtype, jnp.integer)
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
