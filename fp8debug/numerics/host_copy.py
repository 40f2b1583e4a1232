"""Codes and scales that NumPy decodes: a `QuantizedArray`'s storage where JAX cannot serve.

A callback that starts a JAX computation while several devices wait for it never returns. And on a
CPU, XLA takes a subnormal for zero, and would compile for each shape of a checkpoint.
"""

import dataclasses

import jax
import numpy as np

from fp8debug.numerics import grids
from fp8debug.numerics.measures import Array
from pallas_kernels.dispatch import Implementation
from pallas_kernels.tile import Block


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class HostCopy:
    """It has either a `block`, and is decoded on demand, or the `values` that JAX decoded."""

    codes: Array  # unpacked
    scale_inv: Array
    zero_point: Array | None = None
    tensor_scale: Array | None = None
    values: Array | None = None
    block: Block | None = dataclasses.field(default=None, metadata={"static": True})
    # What the codes are the bits of. XLA has no FP6, so those travel as bytes.
    code_dtype: np.dtype | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def data(self) -> Array:
        return self.codes.view(self.code_dtype or self.codes.dtype)

    def decode(self, dtype: np.dtype, _: Implementation) -> np.ndarray:
        if self.values is not None:
            return np.asarray(self.values, dtype)
        values = grids.dequantize(self.data, self.scale_inv, self.zero_point, self.block)
        return np.asarray(values, dtype)
