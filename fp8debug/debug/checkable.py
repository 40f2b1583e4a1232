"""Refuses a call that leaves nothing to check, since any analysis would give it an all-clear."""

from collections.abc import Iterable

from fp8debug.compat import Jaxpr
from fp8debug.program.ir.graph import ARGUMENT, Graph, Node
from fp8debug.program.ir.primitives import Nature, named
from fp8debug.program.ir.values import aval_of, is_float, is_numeric

_CALLBACKS = {"pure_callback", "io_callback", "buffer_callback"}
_CARRIES = named(Nature.TAG, Nature.BARRIER, Nature.LAYOUT, Nature.MOVE)


def check_checkable(jaxpr: Jaxpr, graph: Graph, outputs: Iterable[int] | None = None) -> None:
    """One of the `outputs`, by default of all, must be computed by JAX or be an argument."""
    avals = jaxpr.out_avals
    chosen = range(len(avals)) if outputs is None else outputs
    arrays = [i for i in chosen if is_numeric(avals[i]) and avals[i].size]
    if not arrays:
        raise ValueError(
            "The function returns no array of numbers, so there is nothing to check. Return its "
            "results, and do not ignore= them all."
        )
    ends = frozenset().union(*(graph.results[i] for i in arrays))
    nodes = [graph.nodes[path] for path in graph.upstream(ends)]
    origins = ends.union(*(node.sources for node in nodes))
    has_argument = any(origin[0] == ARGUMENT for origin in origins)
    has_callback = any(node.name in _CALLBACKS for node in nodes)
    if not any(map(_computes, nodes)) and (has_callback or not has_argument):
        raise ValueError(
            "No JAX operation computes the function's results, so there is nothing to check. Work "
            "that is done in NumPy, in PyTorch, in a callback or beforehand cannot be seen. Write "
            "it with jax.numpy, and pass its arrays as arguments."
        )


def _computes(node: Node) -> bool:
    if node.name == "convert_element_type":  # Widening a finished result does nothing to it.
        old, new = (aval_of(atom) for atom in (*node.eqn.invars, *node.eqn.outvars))
        return not (is_float(old) and is_float(new)) or new.dtype.itemsize < old.dtype.itemsize
    return node.name not in _CARRIES | _CALLBACKS
