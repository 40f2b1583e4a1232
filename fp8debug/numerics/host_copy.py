"""A quantized copy for the host, which needs no JAX to be read.

A callback that starts a JAX computation while several devices wait for it never returns. So all
that a host hook may ask of a `QuantizedArray` is computed on the device beforehand.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from fp8debug.numerics import storage
from fp8debug.numerics.quantized import QuantizedArray
from fp8debug.numerics.recipes import Scheme


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class HostCopy:
    """`data`, `scale_inv` and `dequantize()` are those of a `QuantizedArray`, as NumPy arrays."""

    _codes: Any = dataclasses.field(repr=False)
    scale_inv: Any = dataclasses.field(repr=False)
    _values: Any = dataclasses.field(repr=False)
    _data_dtype: np.dtype = dataclasses.field(metadata={"static": True}, repr=False)
    recipe: Any = dataclasses.field(metadata={"static": True})  # from a dump file, its repr

    @classmethod
    def of(cls, q: QuantizedArray) -> "HostCopy":
        codes, quantizer = storage._codes(q._copy).reshape(q.shape), q._copy.method.quantizer
        dtype = codes.dtype if isinstance(quantizer, Scheme) else quantizer.format.dtype
        return cls(codes, q.scale_inv, q.dequantize(), np.dtype(dtype), q.recipe)

    @property
    def data(self) -> np.ndarray:
        return self._codes.view(self._data_dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._values.shape

    @property
    def dtype(self) -> np.dtype:
        return self._values.dtype

    def dequantize(self) -> np.ndarray:
        return self._values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._values, dtype, copy=copy)
