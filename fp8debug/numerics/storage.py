"""One stored copy of a quantized array, and the way into and out of it.

Every leaf keeps the array's leading axes wherever no block crosses them, so `vmap` and `scan` can
slice a stack of quantized matrices, and can stack the results of `quantize`.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug.numerics import hadamard, rounding, shards
from fp8debug.numerics.recipes import Method, Scheme
from fp8debug.numerics.view import View
from pallas_kernels import formats, operations
from pallas_kernels.compat import usual_promotion
from pallas_kernels.dispatch import Implementation
from pallas_kernels.operations import Encoded
from pallas_kernels.scaling import Quantizer, Supplied
from pallas_kernels.tile import Stack


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Copy:
    encoded: Encoded
    delayed_scale: jax.Array | None
    method: Method = dataclasses.field(metadata={"static": True})
    columns: int = dataclasses.field(metadata={"static": True})
    rank: int = dataclasses.field(metadata={"static": True})  # of the array that was quantized
    least_rank: int = dataclasses.field(metadata={"static": True})  # that slicing may leave

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.encoded.words.shape[:-1], *[self.columns][: self.rank])

    @property
    def stack(self) -> tuple[int, ...]:
        """The leading axes along which the copy is so many separate matrices."""
        _, scales, tensor_scale = self.encoded
        if tensor_scale is not None:
            return tensor_scale.shape
        assert scales is not None
        return scales.shape[: -2 if self.rank > 1 else -1]

    @property
    def matrices(self) -> tuple[int, int, int]:
        if len(self.shape) < self.least_rank:
            raise ValueError(
                "This QuantizedArray was sliced along an axis that its blocks cross. Quantize each "
                "slice on its own, as with jax.vmap(fd.quantize), or dequantize it first."
            )
        rows = self.encoded.words.shape[len(self.stack) : -1]
        return math.prod(self.stack), math.prod(rows), self.columns


@functools.partial(jax.jit, static_argnames=("methods", "impl"))
@usual_promotion()
def encode(
    x: jax.Array, scale: Any, key: Any, methods: tuple[Method | None, ...], impl: Implementation
) -> list[Copy | None]:
    """A copy for each method that is not None. Copies of the same values share one pass."""
    matrix = View.of(x.ndim).matrices(shards.replicated(lax.stop_gradient(x)))
    settings = rounding.settings(scale, None if key is None else rounding.seed_of(key))
    wanted = [method for method in methods if method]
    done: dict[Method, Encoded] = {}
    for rotated in dict.fromkeys(method.rotated for method in wanted):
        group = [method for method in wanted if method.rotated == rotated]
        if isinstance(group[0].quantizer, Scheme):
            done |= {method: Encoded(*rounding.by_scheme(matrix, method), None) for method in group}
            continue
        if rotated:
            check_rotatable(matrix.shape[1 if group[0].columnwise else 2])
        basis = hadamard.basis(group[0])
        used = {m: dataclasses.replace(m.oriented, stochastic=key is not None) for m in group}
        given = rounding.given(Stack(matrix), used.values(), settings, (), impl, basis)
        results = operations.quantize(matrix, list(given), list(given.values()), impl, basis)
        done |= {m: results[list(given).index(quantizer)] for m, quantizer in used.items()}
    return [method and _shaped(done[method], method, x.shape, scale) for method in methods]


def check_rotatable(rows: int) -> None:
    if rows % hadamard.GROUP:
        raise ValueError(
            f"NVFP4 rotates its columnwise copy in groups of {hadamard.GROUP} rows, and this "
            f"has {rows}. Pad it, or use fd.recipe('nvfp4', random_hadamard_transform=False)."
        )


def _shaped(encoded: Encoded, method: Method, shape: tuple[int, ...], scale: Any) -> Copy:
    words, scales, tensor_scale = encoded
    stack, delayed, least_rank = (), False, len(shape)
    if isinstance(method.quantizer, Quantizer):
        height = (method.oriented.block or (1, 1))[0]
        height = math.lcm(height, hadamard.GROUP) if method.rotated else height
        stack = shape[:-2] if len(shape) > 2 and shape[-2] % height == 0 else ()
        by_row = height == 1 and tensor_scale is None
        least_rank = min(1 if by_row else len(shape) - len(stack), len(shape))
        delayed = isinstance(method.quantizer.scaling, Supplied) and scale is not None
    if scales is not None:
        rows = [scales.shape[1] // max(math.prod(stack), 1)] if len(shape) > 1 else []
        scales = scales.reshape(*stack, *rows, scales.shape[2])
    spread = lambda value: jnp.full(stack, jnp.reshape(value, ()), jnp.float32)
    tensor_scale = None if tensor_scale is None else spread(tensor_scale)
    encoded = Encoded(words.reshape(*shape[:-1], words.shape[2]), scales, tensor_scale)
    return Copy(
        encoded, spread(scale) if delayed else None, method, (1, *shape)[-1], len(shape), least_rank
    )


def _flat(copy: Copy) -> Encoded:
    """The copy's arrays with one batch axis."""
    (batch, rows, _), (words, scales, tensor_scale) = copy.matrices, copy.encoded
    if scales is not None:
        block_rows = math.prod(scales.shape[len(copy.stack) : -1])
        scales = scales.reshape(batch, block_rows, scales.shape[-1])
    tensor_scale = None if tensor_scale is None else tensor_scale.reshape(batch)
    return Encoded(words.reshape(batch, rows, words.shape[-1]), scales, tensor_scale)


@functools.partial(jax.jit, static_argnames=("dtype", "impl"))
@usual_promotion()
def decode(copy: Copy, dtype: Any, impl: Implementation) -> jax.Array:
    method, flat, shape = copy.method, _flat(copy), copy.matrices
    if not math.prod(shape):
        return jnp.zeros(copy.shape, dtype)
    if isinstance(method.quantizer, Scheme):
        assert flat.block_scales is not None
        restored = rounding.from_scheme(flat.words, flat.block_scales, method)
        return restored.astype(dtype).reshape(copy.shape)
    direct = dtype in rounding.INPUT_DTYPES and not method.rotated
    basis = hadamard.basis(method, dtype)
    run = lambda encoded, shape: operations.dequantize(
        encoded, method.oriented, shape, dtype if direct else jnp.float32, impl, basis
    )
    if flat.tensor_scale is None:
        restored = run(flat, shape)
    elif shape[0] == 1:
        restored = run(flat._replace(tensor_scale=flat.tensor_scale[0]), shape)
    else:
        one = lambda e: jax.tree.map(lambda a: a[None] if a.ndim else a, e)
        restored = jax.vmap(lambda e: run(one(e), (1, *shape[1:]))[0])(flat)
    return restored.astype(dtype).reshape(copy.shape)


def _codes(copy: Copy) -> jax.Array:
    words = copy.encoded.words
    if isinstance(copy.method.quantizer, Scheme) or copy.method.quantizer.codes_per_word == 1:
        return words
    shifts = jnp.broadcast_to(4 * jnp.arange(8, dtype=jnp.uint32), (*words.shape, 8))
    codes = ((words[..., None] >> shifts) & 15).astype(jnp.uint8)
    return codes.reshape(*words.shape[:-1], 8 * words.shape[-1])[..., : copy.columns]


def data(copy: Copy) -> Any:
    quantizer, codes = copy.method.quantizer, _codes(copy).reshape(copy.shape)
    if isinstance(quantizer, Scheme):
        return codes
    if quantizer.format.info.bits == 6:
        return np.asarray(codes).view(quantizer.format.dtype)
    codes = codes.astype(jnp.uint4) if quantizer.codes_per_word > 1 else codes
    return lax.bitcast_convert_type(codes, quantizer.format.dtype)


def mapped_axes(copy: Copy) -> tuple[int, ...]:
    """The leading axes that `vmap` or `scan` added since the array was quantized."""
    return copy.shape[: max(len(copy.shape) - copy.rank, 0)]


def _shared(copy: Copy, value: jax.Array | None) -> jax.Array | None:
    """A scale of the whole tensor, which is stored once for each matrix of the stack."""
    if value is None or not value.size:
        return None if value is None else jnp.ones((), jnp.float32)
    return value.reshape(*mapped_axes(copy), -1)[..., 0]


def tensor_scale(copy: Copy) -> jax.Array | None:
    return _shared(copy, copy.encoded.tensor_scale)


def delayed_scale(copy: Copy) -> jax.Array | None:
    return _shared(copy, copy.delayed_scale)


def scale_inv(copy: Copy) -> jax.Array:
    quantizer, scales, whole = copy.method.quantizer, copy.encoded.block_scales, tensor_scale(copy)
    whole = None if whole is None else whole[..., None, None]
    if scales is None:
        assert whole is not None
        return whole
    mapped = mapped_axes(copy)
    scales = scales.reshape(*mapped, math.prod(scales.shape[len(mapped) : -1]), scales.shape[-1])
    if isinstance(quantizer, Scheme):
        return scales
    return quantizer.scaling.inverse(formats.decode, scales, whole)


@jax.jit
def transpose(copy: Copy) -> Copy:
    """The copy of a matrix, turned. Only its codes and scales move."""
    codes, (_, scales, whole) = _codes(copy).T, copy.encoded
    if copy.rank != 2:
        raise ValueError("This array was stacked or sliced after quantizing. Use .dequantize().T.")
    if copy.encoded.words.dtype == jnp.uint32 and isinstance(copy.method.quantizer, Quantizer):
        padded = jnp.pad(codes, ((0, 0), (0, -codes.shape[1] % 8))).astype(jnp.uint32)
        nibbles = padded.reshape(len(padded), padded.shape[1] // 8, 8)
        codes = (nibbles << 4 * jnp.arange(8, dtype=jnp.uint32)[None, None]).sum(2, jnp.uint32)
    encoded = Encoded(codes, None if scales is None else scales.T, whole)
    return Copy(encoded, copy.delayed_scale, copy.method.T, copy.shape[0], 2, 2)
