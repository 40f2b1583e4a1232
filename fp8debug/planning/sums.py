"""Reduces a site's tensors to a few vectors, from which the host works out its harm and causes.

Each site compiles its own copy of this, so it is kept to a few fused reductions. Inside a
`shard_map`, every shard ends with the sums of the whole.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug.compat import Arrays
from fp8debug.numerics import recipes, shards
from fp8debug.numerics.measures import Array
from fp8debug.numerics.recipes import OPERANDS, AnyRecipe, Method
from fp8debug.numerics.view import View
from fp8debug.program.derivative import Passing
from fp8debug.program.ir.dtypes import varying
from fp8debug.program.matmuls.gemm import Gemm, Operands
from fp8debug.program.matmuls.pairing import Role
from fp8debug.watch import quantizing, stages
from fp8debug.watch.quantizing import Quantizing
from fp8debug.watch.stages import GemmCall
from pallas_kernels.scaling import Quantizer, SharedExponent

_GRADIENTS: dict[str, Role] = {"activation": "dgrad", "weight": "wgrad"}


class ChannelSums(NamedTuple):
    """Sums for each index of the contracted axis: of an operand x, its gradient d and error e."""

    x: Array
    xx: Array
    d: Array
    dd: Array
    dde: Array
    ddee: Array  # the harm


class OperandSums(NamedTuple):
    channels: ChannelSums
    clipped: Array  # the harm of the elements that saturate
    dead: Array  # the harm of the blocks that become zero


class Forward(NamedTuple):
    activation: OperandSums
    weight: OperandSums
    rows: Array  # the harm of each row of the activation


class Moments(NamedTuple):
    """Of a backward GEMM's exact result d and its error e."""

    ee: Array
    ed: Array
    dd: Array


def rounded(call: GemmCall, recipe: AnyRecipe) -> Operands:
    operands = call.gemm.operands(call.inputs).items()
    return {k: quantizing.rounded(call, k, x, recipes.method(recipe, k)) for k, x in operands}


def forward(recipe: AnyRecipe, call: GemmCall, has: Passing, quantized: Operands) -> Forward:
    tensors, operands = call.gemm.tensors, call.gemm.operands(call.inputs)
    exact = _completed(call.gemm, call.gemm.operands(has.input_gradients))

    def operand(name: str) -> tuple[OperandSums, jax.Array]:
        view, d = tensors[name].view, exact[name]
        plain, rounded = operands[name].astype(jnp.float32), quantized[name].astype(jnp.float32)
        moved = d * (rounded - plain)
        terms = [plain, plain * plain, d, d * d, d * moved, harm := moved * moved]
        sums = _summed(terms, view.batch + view.rows, view.batch_mesh + view.row_mesh)
        # The sums are in the order of the tensor's axes, and both operands must list them alike.
        order = np.argsort(np.argsort(view.columns)).tolist()
        channels = ChannelSums(*(_whole(s.transpose(order), view.column_mesh) for s in sums))
        blocks = _in_blocks(harm, plain, rounded, recipes.method(recipe, name), view)
        return OperandSums(channels, *blocks), harm

    (of_x, harm), (of_w, _) = operand("activation"), operand("weight")
    return Forward(of_x, of_w, of_each_row(harm, tensors["activation"].view))


def backward(recipe: AnyRecipe, call: GemmCall, has: Passing) -> tuple[Moments, ...]:
    """Compares the dgrad and wgrad that `Quantize` computes with the exact ones."""
    tensors = call.gemm.operands(call.inputs) | {"gradient": has.gradient}

    def result(gemm: Gemm) -> jax.Array:
        stage = Quantizing.of(gemm.role, dict.fromkeys(OPERANDS, recipe))
        operands = {name: tensors[name] for name in gemm.sides}
        return stages.run([stage], dataclasses.replace(call, gemm=gemm), operands).outputs[0]

    def moments(name: str, quantized: jax.Array, d: jax.Array) -> Moments:
        view, error = call.gemm.tensors[name].view, quantized - d
        # In two steps, as one long float32 sum stops growing.
        lines = _summed([error * error, error * d, d * d], [d.ndim - 1], ())
        return Moments(*_summed(lines, range(d.ndim - 1), sum(view.meshes, ())))

    found = {name: result(call.gemm.derivative(role)) for name, role in _GRADIENTS.items()}
    found = _completed(call.gemm, found)
    exact = _completed(call.gemm, call.gemm.operands(has.input_gradients))
    return tuple(moments(name, found[name], exact[name]) for name in _GRADIENTS)


def _completed(gemm: Gemm, gradients: Operands) -> Operands:
    complete = lambda name, role: gemm.tensors[role].completed(gradients[name])
    return {name: complete(name, role).astype(jnp.float32) for name, role in _GRADIENTS.items()}


def of_each_row(terms: jax.Array, view: View) -> jax.Array:
    (rows,) = _summed([terms], view.columns, view.column_mesh)
    return _whole(rows, view.batch_mesh + view.row_mesh)


def _summed(terms: Sequence[jax.Array], axes: Sequence[int], mesh: tuple[str, ...]) -> Arrays:
    """One loop for all the terms, which writes none of them out."""
    add = lambda a, b: [p + q for p, q in zip(a, b, strict=True)]
    zeros = [np.float32(0)] * len(terms)
    sums = lax.reduce(varying(list(terms)), zeros, add, sorted(axes))
    return lax.psum(sums, mesh) if mesh else sums


def _whole(part: jax.Array, mesh: tuple[str, ...]) -> jax.Array:
    vector = shards.replicated(part).reshape(-1)
    return lax.all_gather(vector, mesh, tiled=True) if mesh else vector


def _in_blocks(
    harm: jax.Array, x: jax.Array, rounded: jax.Array, method: Method, view: View
) -> Arrays:
    """The harm of clipped elements, and of dead blocks. Without blocks, a row counts as one."""
    quantizer = method.quantizer if isinstance(method.quantizer, Quantizer) else None
    scaling = quantizer and quantizer.scaling
    if isinstance(scaling, SharedExponent) and scaling.round_up:
        return [jnp.float32(0)] * 2  # Such a scale neither clips nor vanishes.
    block = (quantizer and quantizer.block) or (1, view.shape(x.shape)[2])
    if view.is_stored_transposed:  # Turning the blocks is free; turning the tensor is not.
        view, block = view.T, block[::-1]

    def blocks(tensor: jax.Array) -> jax.Array:
        matrices = view.matrices(tensor)
        spare = [(0, -size % side) for size, side in zip(matrices.shape[1:], block, strict=True)]
        padded = jnp.pad(matrices, [(0, 0), *spare])
        return padded.reshape(-1, block[0], padded.shape[2] // block[1], block[1])

    combine = lambda a, b: [a[0] + b[0], jnp.maximum(a[1], b[1])]
    terms = varying([blocks(harm), blocks(jnp.abs(rounded))])
    mass, top = lax.reduce(terms, [np.float32(0)] * 2, combine, (1, 3))
    clipped = jnp.zeros_like(mass)
    if quantizer and isinstance(scaling, SharedExponent):
        # Half a step above the largest result is further than rounding can move a value.
        limit = top * (1 + 0.5 / (2 ** (quantizer.format.info.nmant + 1) - 2))
        clipped = jnp.where(blocks(jnp.abs(x)) > limit[:, None, :, None], terms[0], 0).sum((1, 3))
    return _summed([clipped, jnp.where(top == 0, mass, 0)], (0, 1), sum(view.meshes, ()))
