"""The call that an analysis is given: what it refuses, and which outputs it judges."""

import re
from collections.abc import Iterable, Sequence
from typing import TypeVar

import jax
from jax.core import Tracer

from fp8debug.messages import nearest
from fp8debug.program.call import Call
from fp8debug.program.ir.dtypes import is_float, is_numeric
from fp8debug.program.ir.graph import ARGUMENT, Node
from fp8debug.program.ir.primitives import Nature, named
from fp8debug.program.matmuls.parameters import Argnums

C = TypeVar("C", bound=Call)

_CALLBACKS = {"pure_callback", "io_callback", "buffer_callback"}
_CARRIES = named(Nature.TAG, Nature.BARRIER, Nature.LAYOUT, Nature.MOVE)


def checked(call: C, params_argnum: Argnums | None, params: object, caller: str) -> C:
    """The call with its weights, if it can be run again and leaves something to check."""
    check_concrete(call, caller)
    check_checkable(call := with_weights(call, params_argnum, params))
    return call


def with_weights(call: C, params_argnum: Argnums | None, params: object) -> C:
    """The default of 0 is no error for a function that takes no arguments."""
    has_none = params_argnum == 0 and not call.signature.args
    return call.with_weights(None if has_none else params_argnum, params)


def check_concrete(call: Call, caller: str) -> None:
    """Refuses what cannot be run twice, or at all."""
    for value in [*call.inputs, *call.jaxpr.consts]:
        if isinstance(value, jax.ShapeDtypeStruct):
            raise TypeError(
                f"{caller} needs values, not ShapeDtypeStructs; fd.random_inputs makes some."
            )
        if isinstance(value, Tracer):
            raise TypeError(
                f"{caller} needs concrete values. Call it outside jit, grad and vmap, and give it "
                "the transformed function."
            )
        if isinstance(value, jax.Ref):
            raise TypeError(
                f"{caller} replays the function, which would write to its jax.Ref again. "
                "Create the Ref inside the function, from an array argument."
            )


def check_checkable(call: Call, outputs: Iterable[int] | None = None) -> None:
    """Refuses a call that leaves nothing to check, since any analysis would give it an all-clear.

    One of the `outputs`, by default of all, must be computed by JAX or be an argument.
    """
    avals, graph = call.jaxpr.out_avals, call.graph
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
        old, new = node.in_avals[0], node.aval
        return not (is_float(old) and is_float(new)) or new.dtype.itemsize < old.dtype.itemsize
    return node.name not in _CARRIES | _CALLBACKS


def pattern(keyword: str, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(f"{keyword}={text!r} is not a regular expression: {error}.") from None


def matching(keyword: str, text: str, names: Sequence[str]) -> set[str]:
    """The names in which a regular expression is found. One that finds nothing is a mistake."""
    found = set(filter(pattern(keyword, text).search, names))
    if not found:
        raise ValueError(f"{keyword}={text!r} matches nothing. {nearest(text, names)}")
    return found


def watched_outputs(paths: Sequence[str], ignore: str | None) -> dict[int, str]:
    ignored = matching("ignore", ignore, paths) if ignore is not None else ()
    return {i: path for i, path in enumerate(paths) if path not in ignored}
