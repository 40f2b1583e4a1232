"""Which arguments `value_and_grad` differentiates."""

import numbers
from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp

from fp8debug.program.call import Call
from fp8debug.program.ir.dtypes import is_inexact
from fp8debug.program.ir.tracing import Input, is_array, is_equinox_module


class DiffState(Protocol):
    """As `nnx.DiffState`: an argument, and which of its variables to differentiate."""

    @property
    def argnum(self) -> int: ...


Differentiated = int | DiffState | Sequence[int | DiffState]


def likely_params(args: Sequence[object], argnums: Differentiated) -> int:
    first = _position(argnums[0] if isinstance(argnums, Sequence) else argnums)
    is_input = 0 < first < len(args) and is_array(args[first]) and not is_array(args[0])
    return 0 if is_input else first


def check_loss(call: Call, has_aux: bool) -> None:
    result = call.signature.result
    parts = result if isinstance(result, tuple | list) else ()
    is_pair = len(parts) == 2
    loss = parts[0] if has_aux and is_pair else result
    is_scalar = isinstance(loss, jax.ShapeDtypeStruct) and not loss.shape
    if not is_scalar or has_aux != is_pair:
        raise TypeError(
            "The function must return a scalar loss or, with has_aux=True, a pair (loss, aux). "
            f"With has_aux={has_aux} it returned {jax.tree.map(jnp.shape, result)} (as shapes)."
        )


def differentiated_inputs(call: Call, argnums: Differentiated) -> object:
    """The gradients' pytree, with an `Input` at each leaf."""
    if isinstance(argnums, Sequence):
        return tuple(differentiated_inputs(call, argnum) for argnum in argnums)
    position = _position(argnums)
    tree = call.signature.argument(position, "argnums")
    if position % len(call.signature.args) in call.signature.nnx_argnums:
        from flax import nnx

        wanted = getattr(argnums, "filter", nnx.Param)
        is_state = lambda node: isinstance(node, nnx.State)
        narrowed = lambda node: nnx.filter_state(node, wanted) if is_state(node) else node
        tree = jax.tree.map(narrowed, tree, is_leaf=is_state)

    def floats(leaf: object) -> Input | None:
        return leaf if isinstance(leaf, Input) and is_inexact(call.inputs[leaf.index]) else None

    def checked(node: object) -> object:
        if is_equinox_module(node):
            return jax.tree.map(floats, node)
        if isinstance(node, numbers.Number):
            raise TypeError(f"Cannot differentiate with respect to {node!r}. Make it an array.")
        return node if isinstance(node, Input) else None

    return jax.tree.map(checked, tree, is_leaf=is_equinox_module)


def _position(argnum: int | DiffState) -> int:
    return getattr(argnum, "argnum", argnum)  # pyright: ignore
