"""What `value_and_grad` differentiates, and the jaxpr that does so."""

import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fp8debug.compat import Jaxpr
from fp8debug.program.ir.tracing import Input, Program, is_array, is_equinox_module
from fp8debug.program.ir.values import is_inexact
from fp8debug.watch.derivative import Nudged, no_nudge


def with_gradients(run: Nudged, inputs: Sequence[Any], indices: Sequence[int]) -> Jaxpr:
    """The gradients of the first output by these inputs, and then all the outputs."""

    def differentiated(*inputs: Any) -> list[Any]:
        def loss(varied: dict[int, Any], nudge: jax.Array) -> tuple[Any, list[Any]]:
            outputs = run([varied.get(i, value) for i, value in enumerate(inputs)], nudge)
            return outputs[0], outputs

        varied = {i: inputs[i] for i in indices}
        (found, _), outputs = jax.grad(loss, (0, 1), has_aux=True)(varied, no_nudge())
        return [*(found[i] for i in indices), *outputs]

    return jax.make_jaxpr(differentiated)(*inputs)


def likely_params(args: Sequence[Any], argnums: Any) -> int:
    first = _position(argnums[0] if isinstance(argnums, Sequence) else argnums)
    is_input = 0 < first < len(args) and is_array(args[first]) and not is_array(args[0])
    return 0 if is_input else first


def check_loss(program: Program, has_aux: bool) -> None:
    result = program.result
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    loss = result[0] if has_aux and is_pair else result
    is_scalar = isinstance(loss, jax.ShapeDtypeStruct) and not loss.shape
    if not is_scalar or has_aux != is_pair:
        raise TypeError(
            "The function must return a scalar loss or, with has_aux=True, a pair (loss, aux). "
            f"With has_aux={has_aux} it returned {jax.tree.map(jnp.shape, result)} (as shapes)."
        )


def differentiated_inputs(program: Program, argnums: Any) -> Any:
    """The gradients' pytree, with an `Input` at each leaf."""
    if isinstance(argnums, Sequence):
        return tuple(differentiated_inputs(program, argnum) for argnum in argnums)
    position = _position(argnums)
    tree = program.argument(position, "argnums")
    if position % len(program.layout[0]) in program.nnx_argnums:
        from flax import nnx

        wanted = getattr(argnums, "filter", nnx.Param)
        is_state = lambda node: isinstance(node, nnx.State)
        narrowed = lambda node: nnx.filter_state(node, wanted) if is_state(node) else node
        tree = jax.tree.map(narrowed, tree, is_leaf=is_state)

    def floats(leaf: Any) -> Any:
        return leaf if isinstance(leaf, Input) and is_inexact(program.inputs[leaf.index]) else None

    def checked(node: Any) -> Any:
        if is_equinox_module(node):
            return jax.tree.map(floats, node)
        if isinstance(node, numbers.Number):
            raise TypeError(f"Cannot differentiate with respect to {node!r}. Make it an array.")
        return node if isinstance(node, Input) else None

    return jax.tree.map(checked, tree, is_leaf=is_equinox_module)


def _position(argnum: Any) -> int:
    """That of an integer, or of an `nnx.DiffState`."""
    return getattr(argnum, "argnum", argnum)
