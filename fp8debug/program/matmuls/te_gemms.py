"""Transformer Engine's GEMMs. Each takes an operand, its inverse scales, then the same again."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from fp8debug.compat import Eqn
from fp8debug.program.casts.cast_scales import spread
from fp8debug.program.ir import te_casts
from fp8debug.program.ir.expressions import Expression
from fp8debug.program.matmuls.forms import EXPERT, Form, dot_labels

_OPERANDS, _SCALES, _ALPHA = (0, 2), (1, 3), 5
_NVFP4_RANGE = 6 * 448  # the largest code times the largest scale of a block
_ROWS = 5  # A grouped product's input that gives each expert's rows.
_BLOCK, _TILE_ROWS, _TILE_BLOCKS = 32, 128, 4  # MXFP8's, and the tiles that its scales are kept in


def dense(eqn: Eqn) -> Form:
    """The result is as `dot_general`'s, with any bias added."""
    contracted = []
    for position, axes in zip(_OPERANDS, eqn.params["contracting_dims"], strict=True):
        rank = eqn.invars[position].aval.ndim
        contracted.append([axis % rank for axis in jax.tree.leaves(axes)])
    labels = dot_labels(eqn, ((contracted[0], contracted[1]), ((), ())), _OPERANDS)
    return Form(labels, _OPERANDS, is_opaque=True, scales=_SCALES, unpack=_with_tensor_scales)


def _with_tensor_scales(inputs: Sequence[Expression]) -> list[Expression]:
    """Under NVFP4 the GEMM's factor `alpha` is the product of its operands' second scales."""
    inputs = list(inputs)
    if inputs[0].aval.dtype != jnp.float4_e2m1fn:
        return inputs
    for side, position in enumerate(_SCALES):
        blocks, alpha = inputs[position], inputs[_ALPHA]
        both = lambda blocks, tensor: blocks.astype(jnp.float32) * tensor.reshape(())
        inputs[position] = (
            Expression.of(both, blocks.aval.shape, blocks, alpha.inputs[side])
            if alpha.primitive == "mul"
            else _unknown(blocks)
        )
    return inputs


def _unknown(scales: Expression) -> Expression:
    """Scales that no run holds, so that no audit is made with them."""
    return Expression(scales.aval, scales.number, scales.root)


def grouped(eqn: Eqn) -> Form | None:
    """Quantized operands come flat, and their shapes follow from the result's."""
    left, rows, result = (a.aval for a in (eqn.invars[0], eqn.invars[_ROWS], eqn.outvars[0]))
    size, experts, shape = left.size, rows.size, result.shape
    is_wgrad = bool(eqn.invars[_ROWS + 2].aval.size)
    if not experts or not math.prod(shape) or len(shape) != 2 + is_wgrad:
        return None
    if is_wgrad:
        labels = tuple("mk"), tuple("mn"), (EXPERT, "k", "n")
        sizes = {"m": size // shape[1], "k": shape[1], "n": shape[2]}
    else:
        weight = (EXPERT, "n", "k") if eqn.params["rhs_is_trans"] else (EXPERT, "k", "n")
        labels = tuple("mk"), weight, tuple("mn")
        sizes = {"m": shape[0], "k": size // shape[0], "n": shape[1], EXPERT: experts}

    shapes = [tuple(sizes[label] for label in own) for own in labels[:2]]
    given = (eqn.invars[i].aval.shape for i in _OPERANDS)
    if any(
        own not in (whole, (math.prod(whole),)) for own, whole in zip(given, shapes, strict=True)
    ):
        return None

    def unpack(inputs: Sequence[Expression]) -> list[Expression]:
        inputs = list(inputs)
        for own, whole, codes, scales in zip(labels, shapes, _OPERANDS, _SCALES, strict=False):
            if inputs[codes].aval.ndim == 1:
                inputs[codes] = inputs[codes].reshaped(whole)
                if is_wgrad:  # It is laid out expert by expert. Other GEMMs measure its tensor.
                    inputs[scales] = _unknown(inputs[scales])
                else:
                    each = functools.partial(_spread, whole, own.index("k"))
                    inputs[scales] = Expression.of(each, whole, inputs[scales], inputs[_ROWS])
        return inputs

    offsets = lambda inputs: jnp.cumulative_sum(inputs[_ROWS], include_initial=True)
    return Form(labels, _OPERANDS, offsets, is_opaque=True, scales=_SCALES, unpack=unpack)


def scaled(eqn: Eqn, inputs: Sequence[jax.Array], outputs: Sequence[jax.Array]) -> jax.Array:
    """What a kernel that quantizes rounds to its rowwise codes."""
    x, scales = te_casts.unquantized(eqn, inputs).astype(jnp.float32), outputs[2]
    if eqn.primitive.name == te_casts.GROUPED:
        inverse = _spread(x.shape, x.ndim - 1, scales, inputs[2])
    else:
        inverse = spread(scales, x.shape)
    if outputs[0].dtype == jnp.float4_e2m1fn:
        inverse *= inputs[2][0] / _NVFP4_RANGE
    return jnp.where(inverse == 0, 0, x / inverse)


def _spread(shape: tuple[int, ...], depth: int, scales: jax.Array, rows: jax.Array) -> jax.Array:
    """The inverse scale of each element of an operand whose axis `depth` is contracted."""
    along = lambda axis: jax.lax.broadcasted_iota(jnp.int32, shape, axis)
    if len(shape) == 3:
        expert, row, rows = along(0), along(3 - depth), jnp.full_like(rows, shape[3 - depth])
    else:
        ends = jnp.cumsum(rows)
        # Rows past the last group take the scales of its last row.
        last = jnp.minimum(along(0)[:, :1], jnp.maximum(ends[-1] - 1, 0))
        expert = (last >= ends[None, :-1]).sum(1, keepdims=True)
        row = last - (ends - rows)[expert]
    if scales.dtype != jnp.float8_e8m0fnu:
        return jnp.broadcast_to(scales[expert], shape)
    # Each expert's scales are padded to whole tiles. In a tile, rows that are 32 apart adjoin.
    across, down = -(-shape[depth] // (_BLOCK * _TILE_BLOCKS)), -(-rows // _TILE_ROWS)
    block = along(depth) // _BLOCK
    tile = ((jnp.cumsum(down) - down)[expert] + row // _TILE_ROWS) * across + block // _TILE_BLOCKS
    place = row % 32 * 4 + row % _TILE_ROWS // 32
    return scales.astype(jnp.float32)[(tile * _TILE_ROWS + place) * _TILE_BLOCKS + block % 4]
