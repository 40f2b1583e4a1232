"""Summarizes an array that lies in the host's memory with programs that fit every shape.

Compiling for a shape takes far longer than running. Where blocks lie along the rows and fill them,
the shape does not matter: the array is one run of numbers, which is read in chunks of a fixed size.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from fp8debug import compat
from fp8debug.numerics import rounding
from fp8debug.numerics.summarizer import Source, Summarizer
from pallas_kernels import quotient
from pallas_kernels.body import Given
from pallas_kernels.compat import usual_promotion
from pallas_kernels.summary import AMAX, Summarize
from pallas_kernels.tile import covering
from pallas_kernels.xla_shell import CPU_TILE
from pallas_kernels.xla_tile import CpuTile

_WIDTH = 1024


def suits(x: jax.Array, summarizer: Summarizer) -> bool:
    if not compat.is_eager() or summarizer.impl != "auto" or list(summarizer.passes) != [Source()]:
        return False
    height, width = covering(_body(summarizer).blocks)
    is_on_host = [device.platform for device in x.devices()] == ["cpu"]
    return is_on_host and height == 1 and math.gcd(summarizer.shape[2], _WIDTH) % width == 0


def _body(summarizer: Summarizer) -> Summarize:
    body = summarizer.passes[Source()]
    assert isinstance(body, Summarize)
    return body


def measure(x: jax.Array, scale: ArrayLike | None, summarizer: Summarizer) -> np.ndarray:
    """What `Summarizer.measure` gives."""
    body, numbers = _body(summarizer), np.asarray(x).reshape(-1)

    def over_chunks(body: Summarize, given: Sequence[Given]) -> jax.Array:
        def summary_from(start: int) -> jax.Array:
            part = numbers[start : start + CPU_TILE]
            whole = part if part.size == CPU_TILE else np.pad(part, (0, CPU_TILE - part.size))
            return _summary(body, whole.reshape(-1, _WIDTH), part.size, given)

        summaries = map(summary_from, range(0, numbers.size, CPU_TILE))
        return functools.reduce(functools.partial(_merged, body), summaries)

    with jax.default_device(x.device):
        amax = over_chunks(AMAX, ()) if body.needs_amax else np.zeros(1, np.int32)
        return np.asarray(over_chunks(body, _given(body, amax, scale)))


@dataclasses.dataclass
class _Chunk(CpuTile):
    filled: jax.Array

    def inside(self) -> jax.Array:
        row, column = (lax.broadcasted_iota(jnp.int32, self.whole, axis) for axis in (0, 1))
        return row * _WIDTH + column < self.filled


# Three programs, so that a small array needs no merge, and XLA repeats no scale in each loop.


@functools.partial(jax.jit, static_argnums=0)
@usual_promotion()
def _given(body: Summarize, amax: jax.Array, scale: jax.Array | None) -> Sequence[Given]:
    given = rounding.from_amax(amax[0], body.quantizers, rounding.settings(scale))
    return body.prepared(list(given.values()), quotient.of)


@functools.partial(jax.jit, static_argnums=0)
@usual_promotion()
def _summary(body: Summarize, x: jax.Array, filled: jax.Array, given: Sequence[Given]) -> jax.Array:
    tile = _Chunk((1, *x.shape), (0, 0, 0), (1, *x.shape), filled)  # pyright: ignore
    return body.packed(body.visit(tile, [x], given)[1])


@functools.partial(jax.jit, static_argnums=0)
@usual_promotion()
def _merged(body: Summarize, a: jax.Array, b: jax.Array) -> jax.Array:
    return body.merge(jnp.stack([a, b]), is_one_tensor=True)
