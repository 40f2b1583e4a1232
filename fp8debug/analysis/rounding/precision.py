"""What a float32 matmul really multiplies: TF32 on a GPU and bfloat16 on a TPU, unless told."""

import jax
import jax.numpy as jnp
from jax import lax

from fp8debug.compat import Eqn
from fp8debug.ir.values import aval_of

_TF32, _BFLOAT16 = 2.0**-10, 2.0**-7
_THREE_PASSES = 2.0**-16  # each operand as the sum of two bfloat16s
_BY_PLATFORM = {
    ("gpu", lax.Precision.DEFAULT): _TF32,
    ("gpu", lax.Precision.HIGH): _TF32,
    ("tpu", lax.Precision.DEFAULT): _BFLOAT16,
    ("tpu", lax.Precision.HIGH): _THREE_PASSES,
}
_BY_ALGORITHM = {
    lax.DotAlgorithmPreset.F16_F16_F16: _TF32,
    lax.DotAlgorithmPreset.F16_F16_F32: _TF32,
    lax.DotAlgorithmPreset.TF32_TF32_F32: _TF32,
    lax.DotAlgorithmPreset.BF16_BF16_BF16: _BFLOAT16,
    lax.DotAlgorithmPreset.BF16_BF16_F32: _BFLOAT16,
    lax.DotAlgorithmPreset.BF16_BF16_F32_X3: _THREE_PASSES,
}


def operand_eps(eqn: Eqn) -> float:
    """The spacing at 1 of the format that a matmul rounds its operands to; 0 if it keeps them."""
    if "precision" not in eqn.params or aval_of(eqn.invars[0]).dtype == jnp.float64:
        return 0.0
    asked = eqn.params["precision"]
    if isinstance(asked, lax.DotAlgorithm):
        return float(jnp.finfo(asked.lhs_precision_type).eps)
    if asked in _BY_ALGORITHM:
        return _BY_ALGORITHM[asked]
    if asked in (None, lax.DotAlgorithmPreset.DEFAULT):
        asked = lax.Precision.DEFAULT
    levels = asked if isinstance(asked, tuple) else [asked]
    return max(_BY_PLATFORM.get((jax.default_backend(), level), 0.0) for level in levels)


def in_full_precision(eqn: Eqn) -> Eqn:
    """The operation as a reference runs it: a matmul multiplies every bit of its operands."""
    if "precision" not in eqn.params:
        return eqn
    return eqn.replace(params={**eqn.params, "precision": (lax.Precision.HIGHEST,) * 2})
