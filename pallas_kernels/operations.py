"""The operations, on `[batch, rows, columns]` arrays of float32, bfloat16 or float16.

A quantizer that has a scale for the whole tensor is `Given` it: `tensor_amax` is the one extra
pass that it costs. Those that take a `Stack` leave its shards on their devices.
In another `basis`, an array is first padded to that basis's whole blocks.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels import dispatch, quotient, sharded
from pallas_kernels.basis import UNCHANGED, Basis
from pallas_kernels.body import Given
from pallas_kernels.casting import DequantizeBody, QuantizeBody, RoundTripBody
from pallas_kernels.dispatch import Implementation
from pallas_kernels.scaling import Quantizer
from pallas_kernels.summary import AMAX, NOT_AMAX, Summarize
from pallas_kernels.tile import Shape, Stack


class Encoded(NamedTuple):
    """A quantized array as it is stored."""

    words: jax.Array  # unsigned integers that hold the codes
    block_scales: jax.Array | None
    tensor_scale: jax.Array | None


def summarize(
    x: Stack,
    body: Summarize,
    given: Mapping[Quantizer, Given],
    impl: Implementation = "auto",
    basis: Basis = UNCHANGED,
    is_backward: bool = False,
) -> jax.Array:
    """Every term of `body` from one pass, as a vector for `body.read` and `body.merge`.

    An amax that is needed and not given is found first, as by `tensor_amax`. One call for both
    is less for the compiler to partition.
    """
    is_missing = any(q.needs_tensor_amax and own.amax is None for q, own in given.items())
    first = (NOT_AMAX if is_backward else AMAX) if is_missing else None
    return sharded.run(body, x, [given[q] for q in body.quantizers], impl, basis, first)


def tensor_amax(
    x: Stack, axes: Sequence[str], impl: Implementation, basis: Basis, is_backward: bool = False
) -> jax.Array:
    """`Given.amax`, over the shards along these mesh axes. It ignores NaN.

    XLA joins all-reduces of one kind, and holds every tensor until the last is ready. A backward
    pass takes minima, and gives the complement, so that the forward pass need not wait for it.
    """
    found = summarize(x, NOT_AMAX if is_backward else AMAX, {}, impl, basis)[0]
    return (lax.pmin if is_backward else lax.pmax)(found, axes) if axes else found


def quantize(
    x: jax.Array,
    quantizers: Sequence[Quantizer],
    given: Sequence[Given],
    impl: Implementation = "auto",
    basis: Basis = UNCHANGED,
) -> list[Encoded]:
    """`x` under each of the quantizers, from one pass."""
    body = QuantizeBody(tuple(quantizers))
    given = [own.with_scale(q, quotient.of) for own, q in zip(given, quantizers, strict=True)]
    arrays = iter(dispatch.run(body, basis.padded(Stack(x).shape), [x], given, impl, basis))
    return [
        Encoded(next(arrays), next(arrays) if q.block else None, g.scale and g.scale.inverse)
        for q, g in zip(quantizers, given, strict=True)
    ]


def dequantize(
    encoded: Encoded,
    quantizer: Quantizer,
    shape: Shape,
    dtype: DTypeLike,
    impl: Implementation = "auto",
    basis: Basis = UNCHANGED,
) -> jax.Array:
    arrays = [array for array in encoded[:2] if array is not None]
    body = DequantizeBody(quantizer, jnp.dtype(dtype))
    return dispatch.run(body, shape, arrays, [Given(inverse=encoded.tensor_scale)], impl, basis)[0]


def round_trip(
    x: Stack,
    quantizer: Quantizer,
    given: Given,
    dtype: DTypeLike,
    impl: Implementation = "auto",
    basis: Basis = UNCHANGED,
) -> jax.Array:
    """`x` quantized and dequantized. A NaN stays a NaN, even in a format that has none."""
    body = RoundTripBody(quantizer, jnp.dtype(dtype))
    return sharded.run(body, x, [given.with_scale(quantizer, quotient.of)], impl, basis)
