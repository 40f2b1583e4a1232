"""A function and its batches, traced once for each shape of batch, with its layers numbered."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug import compat
from fp8debug.ir.program import Input, Program, is_array, is_nnx_object, trace
from fp8debug.matmuls import finder, geometry, sites
from fp8debug.matmuls.sites import Matmul
from fp8debug.messages import typed
from fp8debug.numerics import recipes, rounding
from fp8debug.numerics.recipes import AnyRecipe
from fp8debug.transform import rewrite
from fp8debug.transform.watched import check_sites

Batch = tuple[Any, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    """A site, and the number of the layer that it is at each iteration of its loops."""

    matmul: Matmul
    tensors: Mapping[str, geometry.Tensor]
    layers: np.ndarray

    def multiply(self, x: jax.Array, w: jax.Array, *others: Any) -> jax.Array:
        operands = (x, w) if self.matmul.side else (w, x)
        return compat.bind(self.matmul.eqn, [*operands, *others])[0]

    def rounded(self, name: str, operand: jax.Array, recipe: AnyRecipe) -> jax.Array:
        """The activation or the weight, as the forward GEMM sees it under `recipe`."""
        method = recipes.method(recipe, name)
        return rounding.round_trip(operand, rounding.settings(), method, self.tensors[name].view)


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """The function at one shape of batch. It is hashed by identity, as a static argument."""

    program: Program
    products: tuple[Product, ...]
    layers: tuple[str, ...]
    flops: np.ndarray  # of each layer's forward product

    def run(self, inputs: Sequence[Any], lanes: Sequence[Any], multiply: Any) -> jax.Array:
        """The result, with `multiply(product, lane, x, w, *others)` in place of each site."""
        by_path = {product.matmul.path: product for product in self.products}

        def on_site(path: Any, operands: list[Any], lane: Any) -> tuple[list[Any], Any]:
            product, side = by_path[path], by_path[path].matmul.side
            x, w = operands[1 - side], operands[side]
            return [multiply(product, lane, x, w, *operands[2:])], lane

        held = len(self.program.jaxpr.consts)
        jaxpr = compat.closed(self.program.jaxpr, list(inputs[:held]))
        lanes_by_path = dict(zip(by_path, lanes, strict=True))
        return rewrite.evaluate(jaxpr, inputs[held:], lanes_by_path, on_site)[0][0]


@dataclasses.dataclass(frozen=True)
class Call:
    """One batch, as the inputs of the traced function. Closed-over arrays come first."""

    traced: Traced
    inputs: list[Any]


def batches_of(batch: Batch, batches: Iterable[Batch] | None, keyword: str) -> list[Batch]:
    """One batch given by position, or several by keyword, as a list."""
    if batches is None:
        return [batch]
    if batch:
        raise TypeError(f"Pass one batch after the parameters, or several as {keyword}=, not both.")
    listed = []
    for item in batches:
        if not isinstance(item, tuple | list):
            raise TypeError(
                f"Each item of {keyword}= is a tuple of the arguments after the parameters, not "
                f"{type(item).__name__}. For one argument write [(x,) for x in data]."
            )
        listed.append(tuple(item))
    if not listed:
        raise ValueError(f"{keyword}= is empty. Pass at least one batch, or a fresh iterator.")
    return listed


def loss_calls(loss_fn: Any, params: Any, batches: Sequence[Batch]) -> list[Call]:
    def check(result: Any) -> None:
        if not _is_float_array(result) or result.shape:
            raise TypeError(
                f"loss_fn must return one floating-point scalar, not {_describe(result)}. "
                "Take the mean, and drop any auxiliary outputs."
            )

    return _calls("loss_fn", loss_fn, params, batches, check)


def logits_calls(logits_fn: Any, params: Any, batches: Sequence[Batch]) -> list[Call]:
    def check(result: Any) -> None:
        if not _is_float_array(result) or not result.shape or result.shape[-1] < 2:
            raise TypeError(
                "logits_fn must return one floating-point array with two or more classes along "
                f"its last axis, not {_describe(result)}."
            )

    return _calls("logits_fn", logits_fn, params, batches, check)


def check_same_layers(first: Sequence[str], second: Sequence[str], which: str) -> None:
    if odd := sorted(set(first) ^ set(second)):
        raise ValueError(
            f"{which} must have the same layers, but only one has {', '.join(map(repr, odd[:5]))}."
        )


def check_finite(value: Any, name: str, batch: int) -> None:
    if not np.isfinite(value):
        raise ValueError(
            f"{name} is not finite ({float(value)}) on batch {batch}, with nothing quantized. "
            "fd.find_nonfinite tells where that starts."
        )


def _is_float_array(result: Any) -> bool:
    return isinstance(result, jax.ShapeDtypeStruct) and jnp.issubdtype(result.dtype, jnp.floating)


def _describe(result: Any) -> str:
    return str(jax.tree.map(lambda leaf: typed(leaf.dtype, leaf.shape), result))


def _calls(
    name: str, fn: Any, params: Any, batches: Sequence[Batch], check: Callable[[Any], None]
) -> list[Call]:
    if not callable(fn):
        raise TypeError(f"{name} must be a function of (params, *batch), not {type(fn).__name__}.")
    seen: list[tuple[Any, Traced]] = []
    calls = []
    for batch in batches:
        leaves, tree = jax.tree.flatten(batch, is_leaf=is_nnx_object)
        kind = tree, [jax.typeof(leaf) if is_array(leaf) else (type(leaf), leaf) for leaf in leaves]
        traced = next((traced for other, traced in seen if other == kind), None)
        if traced is None:
            program = trace(fn, (params, *batch))
            check(program.result)
            traced = _numbered(program, seen[0][1].layers if seen else None)
            seen.append((kind, traced))
        inputs = list(traced.program.inputs)
        places = tree.flatten_up_to(traced.program.layout[0][1:])
        for place, leaf in zip(places, leaves, strict=True):
            if isinstance(place, Input):
                inputs[place.index] = leaf
        calls.append(Call(traced, [*traced.program.jaxpr.consts, *inputs]))
    return calls


def _numbered(program: Program, order: tuple[str, ...] | None) -> Traced:
    """Every shape of batch numbers its layers in the `order` of the first."""
    matmuls = [_unless_quantized(matmul) for matmul in finder.find_matmuls(program)]
    check_sites(matmuls, lambda message: warnings.warn(message, stacklevel=2))
    flops = {layer: site.flops for site in sites.describe(matmuls) for layer in site.layers}
    layers = order or tuple(flops)
    check_same_layers(layers, list(flops), "All batches")
    numbers = {layer: i for i, layer in enumerate(layers)}

    def product(matmul: Matmul) -> Product:
        found = np.array([numbers[matmul.layer(i)] for i in matmul.iterations()], np.int32)
        lengths = [loop.length for loop in matmul.loops]
        return Product(matmul, geometry.tensors_of(matmul), found.reshape(lengths))

    products = tuple(product(matmul) for matmul in matmuls if not matmul.why_skipped)
    return Traced(program, products, layers, np.array([flops[name] for name in layers], float))


def _unless_quantized(matmul: Matmul) -> Matmul:
    atoms: Any = matmul.eqn.invars[:2]
    wide = all(atom.aval.dtype in rounding.INPUT_DTYPES for atom in atoms)
    stored_narrow = matmul.weight and matmul.weight.stored_narrow
    if matmul.why_skipped or (wide and not stored_narrow):
        return matmul
    return dataclasses.replace(matmul, why_skipped="the model has already quantized it")
