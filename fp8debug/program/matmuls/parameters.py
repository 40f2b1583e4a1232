"""Which inputs of a program are parameters, and what they are called."""

import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
from jax.tree_util import DictKey, GetAttrKey

from fp8debug.compat import Arrays, Jaxpr
from fp8debug.program.ir.tracing import Input, Signature, is_array, is_nnx_object, is_nnx_variable
from fp8debug.program.matmuls import batches

Argnums = int | Sequence[int]
# Boxes: an NNX variable's or nn.Partitioned's `value`, and qwix's `array.qvalue`.
_BOXES = [GetAttrKey(name) for name in ("value", "array", "qvalue")]
_MODELS, _OPTIMIZERS = {"params", "model"}, {"opt_state", "optimizer"}


class Leaf(NamedTuple):
    name: str
    is_quantized: bool  # it is a part of a quantized array


@dataclasses.dataclass(frozen=True)
class Parameters:
    """The leaves of `params_argnum`, or of `params=`."""

    by_input: dict[int, Leaf] = dataclasses.field(default_factory=dict)
    by_identity: dict[int, Leaf] = dataclasses.field(default_factory=dict)  # if closed over
    closed_over: frozenset[int] = frozenset()  # inputs that stand for other closed-over arrays

    @classmethod
    def of(
        cls,
        jaxpr: Jaxpr,
        arrays: Arrays,
        signature: Signature,
        params_argnum: Argnums | None,
        params: object,
    ) -> Self:
        names = jax.tree.leaves(params)
        if params is not None and not (names and all(isinstance(name, str) for name in names)):
            by_identity = {id(x): leaf for x, leaf in named_leaves(params) if is_array(x)}
            given = ((i, by_identity.get(id(x))) for i, x in enumerate(arrays))
            return cls({i: leaf for i, leaf in given if leaf}, by_identity)
        if params_argnum == 0 and not names and signature.args:
            params_argnum = batches.weights_argnum(jaxpr, _places(signature, arrays))
        inputs: dict[int, Leaf] = {}
        for argnum in _argnums(params_argnum):
            taken = {leaf.name for leaf in inputs.values()}  # A teacher has its student's names.
            for x, leaf in named_leaves(signature.argument(argnum)):
                if isinstance(x, Input) and x.index not in inputs:
                    name = f"arg{argnum}/{leaf.name}" if leaf.name in taken else leaf.name
                    inputs[x.index] = leaf._replace(name=name)
        return cls(_renamed(inputs, names) if names else inputs)


def _places(signature: Signature, arrays: Arrays) -> dict[int, batches.Argument]:
    """Of the inputs that are passed by position."""
    names = itertools.chain(signature.names, itertools.repeat(""))
    return {
        x.index: batches.Argument(argnum, name + jax.tree_util.keystr(path), arrays[x.index].ndim)
        for argnum, (name, tree) in enumerate(zip(names, signature.args, strict=False))
        for path, x in jax.tree.leaves_with_path(tree)
        if isinstance(x, Input)
    }


def _argnums(given: Argnums | None) -> list[int]:
    argnums = [] if given is None else list(given) if isinstance(given, Sequence) else [given]
    if not all(isinstance(argnum, int | np.integer) for argnum in argnums):
        raise TypeError(f"params_argnum is an argument's position, or several, not {given!r}.")
    return argnums


def _renamed(inputs: dict[int, Leaf], names: Sequence[str]) -> dict[int, Leaf]:
    if len(names) != len(inputs):
        raise ValueError(
            f"params= has {len(names)} names, but the parameters have {len(inputs)} arrays. Give "
            "one name for each array of params_argnum, in order."
        )
    return {
        i: leaf._replace(name=leaf_name([DictKey(part) for part in name.split("/")]))
        for (i, leaf), name in zip(inputs.items(), names, strict=True)
    }


def named_leaves(tree: object) -> list[tuple[object, Leaf]]:
    """A train state's leaves are named as its model's are, and its optimizer's are left out."""
    if is_nnx_object(tree):
        from flax import nnx

        tree = nnx.state(tree)
    is_quantized = lambda node: hasattr(node, "dequantize")
    is_box = lambda node: is_quantized(node) or is_nnx_variable(node) or hasattr(node, "unbox")
    nodes = jax.tree.leaves_with_path(tree, is_leaf=is_box)
    top = lambda path: jax.tree_util.keystr(path[:1], simple=True)
    if _OPTIMIZERS & {*map(top, (path for path, _ in nodes)), *getattr(tree, "__dict__", ())}:
        nodes = [
            (path[1:] if top(path) in _MODELS else path, node)
            for path, node in nodes
            if top(path) not in _OPTIMIZERS
        ]
    # With the boxes taken off here, a field named "value" is a name, as in attention.
    keep = lambda key: DictKey("value") if key == GetAttrKey("value") else key
    return [
        (leaf, Leaf(leaf_name([*map(keep, path)]), is_quantized(inner)))
        for path, node in nodes
        for inner in jax.tree.leaves(node, is_leaf=is_quantized)
        for leaf in jax.tree.leaves(inner)
    ]


def leaf_name(path: Sequence[Hashable]) -> str:
    """`params/mlp/up/kernel` becomes `mlp/up`."""
    keys = list(path)
    while keys and keys[-1] in _BOXES:
        keys.pop()
    parts = [jax.tree_util.keystr((key,), simple=True) for key in keys]
    if len(parts) > 1 and parts[0] == "params":
        parts.pop(0)
    if len(parts) > 1 and parts[-1] == "kernel":
        parts.pop()
    return "/".join(parts) or "weight"


def shared_prefix(names: Sequence[str]) -> str:
    """The folders that all the names lie in, with a trailing slash, or an empty string."""
    levels = zip(*(name.split("/")[:-1] for name in names), strict=False)
    shared = itertools.takewhile(lambda level: len(set(level)) == 1, levels)
    return "".join(f"{level[0]}/" for level in shared)


def fused_name(names: Sequence[str]) -> str:
    """`attn/query+key`, for a matrix that is made of several leaves."""
    prefix = shared_prefix(names)
    return prefix + "+".join(name.removeprefix(prefix) for name in names)
