"""NVFP4's random Hadamard transform, which spreads an outlier over the 16 values around it."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from fp8debug.numerics.recipes import Method
from pallas_kernels.basis import UNCHANGED, Basis
from pallas_kernels.tile import Block, round_up

GROUP = 16
_SIGNS = np.array([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])
_PARITY = np.bitwise_count(np.bitwise_and.outer(np.arange(GROUP), np.arange(GROUP))) % 2
_MATRIX = (_SIGNS[:, None] * np.where(_PARITY, -0.25, 0.25)).astype(np.float32)


@functools.partial(jax.jit, static_argnames="columnwise")
def rotate(x: jax.Array, columnwise: bool) -> jax.Array:
    """Rotates `[..., rows, columns]` in the blocks' direction, padding it to whole groups."""
    return _multiply(x.astype(jnp.float32), _MATRIX, x.ndim - 1 - columnwise).astype(x.dtype)


@functools.partial(jax.jit, static_argnames="columnwise")
def unrotate(y: jax.Array, columnwise: bool) -> jax.Array:
    return _multiply(y, _MATRIX.T, y.ndim - 1 - columnwise)


@dataclasses.dataclass(frozen=True)
class HadamardBasis(Basis):
    """Rotates values on their way into a kernel, and back into `dtype` on their way out.

    Codes and scales are integers, and stay as they are.
    """

    columnwise: bool
    dtype: np.dtype

    @property
    def block(self) -> Block:
        return (GROUP, 1) if self.columnwise else (1, GROUP)

    def enter(self, x: jax.Array) -> jax.Array:
        if not _holds_values(x.dtype):
            return x
        # The barrier stops XLA from undoing the rounding to a 16-bit dtype.
        return lax.optimization_barrier(rotate(x, self.columnwise))

    def leave(self, y: jax.Array) -> jax.Array:
        return unrotate(y, self.columnwise).astype(self.dtype) if _holds_values(y.dtype) else y

    def dtype_after(self, dtype: DTypeLike) -> DTypeLike:
        return self.dtype if _holds_values(dtype) else dtype


def basis(method: Method, dtype: DTypeLike = jnp.float32) -> Basis:
    """The basis in which a method quantizes. Values come back from a rotation in `dtype`."""
    return HadamardBasis(method.columnwise, jnp.dtype(dtype)) if method.rotated else UNCHANGED


def check_groups(method: Method | None, shape: Sequence[int]) -> None:
    """For a lone tensor, as `[batch, rows, columns]`. At a site it is padded."""
    if method and method.rotated and (rows := shape[1 if method.columnwise else 2]) % GROUP:
        raise ValueError(
            f"NVFP4 rotates its columnwise copy in groups of {GROUP} rows, and this "
            f"has {rows}. Pad it, or use fd.recipe('nvfp4', random_hadamard_transform=False)."
        )


def _holds_values(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _multiply(x: jax.Array, matrix: np.ndarray, axis: int) -> jax.Array:
    """Adds the 16 terms in order. A matmul would choose its own order, or TF32."""
    x = jnp.pad(x, [(0, round_up(n, GROUP) - n if i == axis else 0) for i, n in enumerate(x.shape)])
    groups = x.reshape(*x.shape[:axis], x.shape[axis] // GROUP, GROUP, *x.shape[axis + 1 :])
    row_shape = [GROUP if i == axis + 1 else 1 for i in range(groups.ndim)]
    terms = (
        lax.slice_in_dim(groups, i, i + 1, axis=axis + 1) * row.reshape(row_shape)
        for i, row in enumerate(matrix)
    )
    total = functools.reduce(jnp.add, terms)
    return jnp.where(total == 0, 0, total).reshape(x.shape)  # A sum from +0 is never -0.
