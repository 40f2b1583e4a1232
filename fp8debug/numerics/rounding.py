"""Takes a tensor to a recipe's precision and back: what all callers of the kernels share."""

import functools
from collections.abc import Collection, Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from fp8debug.numerics import grids, hadamard, shards
from fp8debug.numerics.grids import ScaledCodes
from fp8debug.numerics.recipes import Method, Scheme
from fp8debug.numerics.shards import Axes
from fp8debug.numerics.view import View
from pallas_kernels import floats, operations, quotient
from pallas_kernels.basis import UNCHANGED, Basis
from pallas_kernels.body import Given
from pallas_kernels.compat import usual_promotion
from pallas_kernels.dispatch import Implementation
from pallas_kernels.scaling import Quantizer, Scale
from pallas_kernels.tile import ELEMENT, Stack, covering

INPUT_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
_Matrices = TypeVar("_Matrices", jax.Array, ScaledCodes)


def settings(scale: ArrayLike | None = None, seed: ArrayLike | None = None) -> jax.Array:
    """The delayed scale and the seed of stochastic rounding, as one int32 vector."""
    scale = jnp.asarray(1 if scale is None else scale, jnp.float32).reshape(())
    return jnp.stack([floats.bits(scale), jnp.asarray(0 if seed is None else seed, jnp.int32)])


def seed_of(key: jax.Array) -> jax.Array:
    return floats.bits(jax.random.bits(key, (), jnp.uint32))


def given(
    x: Stack,
    quantizers: Collection[Quantizer],
    settings: jax.Array,
    axes: Axes,
    impl: Implementation,
    basis: Basis = UNCHANGED,
    is_backward: bool = False,
) -> dict[Quantizer, Given]:
    """What each quantizer needs from outside a tile. All of them share one pass for the amax."""
    needs_amax = any(quantizer.needs_tensor_amax for quantizer in quantizers)
    amax = operations.tensor_amax(x, axes, impl, basis, is_backward) if needs_amax else None
    return from_amax(amax, quantizers, settings, axes)


def from_amax(
    amax: jax.Array | None, quantizers: Iterable[Quantizer], settings: jax.Array, axes: Axes = ()
) -> dict[Quantizer, Given]:
    def needs(quantizer: Quantizer) -> Given:
        found = Given(seed=settings[1] if quantizer.stochastic else None)
        found = found.on_shard(lax.axis_index(axes)) if axes and quantizer.stochastic else found
        if quantizer.needs_tensor_amax:
            return found._replace(amax=amax)
        if quantizer.block:
            return found
        multiplier = floats.from_bits(settings[0]) if quantizer.format.saturates else jnp.float32(1)
        return found._replace(scale=Scale(multiplier, quotient.of(1.0, multiplier)))

    return {quantizer: needs(quantizer) for quantizer in quantizers}


def to_codes(matrices: jax.Array, method: Method) -> ScaledCodes:
    """Quantizes `[batch, rows, columns]` by a grid or a user's scheme, which no kernel has."""
    quantizer, x = method.quantizer, _turned(matrices.astype(jnp.float32), method)
    assert not isinstance(quantizer, Quantizer)
    is_own = isinstance(quantizer, Scheme)
    codes = _by_scheme(x, quantizer) if is_own else jax.vmap(quantizer.quantize)(x)
    # Without the barrier, XLA:GPU may delete a cast to FP8 together with the cast back.
    return _turned(codes._replace(data=lax.optimization_barrier(codes.data)), method)


def _by_scheme(x: jax.Array, scheme: Scheme) -> ScaledCodes:
    data, scale_inv = jax.vmap(scheme.quantize)(x)
    if data.shape != x.shape or scale_inv.ndim != 3:
        raise ValueError(
            f"{scheme.name}.quantize must return data of shape {x.shape[1:]} and 2-D scales "
            f"(use keepdims=True), not {data.shape[1:]} and {scale_inv.shape[1:]}."
        )
    return ScaledCodes(data, scale_inv)


def from_codes(codes: ScaledCodes, method: Method) -> jax.Array:
    quantizer, codes = method.quantizer, _turned(codes, method)
    if isinstance(quantizer, Scheme):
        return _turned(jax.vmap(quantizer.dequantize)(codes.data, codes.scale_inv), method)
    restore = functools.partial(grids.dequantize, block=quantizer.block)
    return _turned(jax.vmap(restore)(*codes), method)


def _turned(matrices: _Matrices, method: Method) -> _Matrices:
    return jax.tree.map(jnp.matrix_transpose, matrices) if method.columnwise else matrices


@functools.partial(jax.jit, static_argnames=("method", "view", "impl", "dtype"))
@usual_promotion()
def round_trip(
    x: jax.Array,
    settings: jax.Array,
    method: Method,
    view: View,
    impl: Implementation = "auto",
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """What is left of `x` after quantizing it, in `dtype` or its own. No gradient flows."""
    dtype = x.dtype if dtype is None else jnp.dtype(dtype)
    if x.size == 0:
        return x.astype(dtype)
    if not method.kernel:
        whole = shards.gather(view.matrices(shards.replicated(lax.stop_gradient(x))), view)
        restored = from_codes(to_codes(whole, method), method).astype(dtype)
        return view.restore(shards.own_part(restored, view, view.shape(x.shape)), x.shape)
    if view.is_stored_transposed:  # Turning the blocks is free; turning the tensor is not.
        view, method = view.T, method.T
    quantizer, basis = method.oriented, hadamard.basis(method, dtype)
    written = jnp.float32 if method.rotated else dtype  # Rounding waits for the rotation back.

    def local(matrices: Stack, settings: jax.Array, axes: Axes) -> jax.Array:
        needs = given(matrices, [quantizer], settings, axes, impl, basis)[quantizer]
        return operations.round_trip(matrices, quantizer, needs, written, impl, basis)

    block = covering([quantizer.block or ELEMENT, basis.block])
    return shards.OnShards(local, view, block, elementwise=True)(x, settings)


@jax.custom_jvp
def straight_through(x: jax.Array, rounded: jax.Array) -> jax.Array:
    """`rounded`, with the derivative of `x`."""
    return rounded


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))
