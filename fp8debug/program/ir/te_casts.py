"""Transformer Engine's kernels that quantize, alone or fused with a norm or an activation.

Each gives a rowwise and a columnwise copy of the codes, and then the inverse scales of each. A copy
that was not asked for is a single number. Transformer Engine itself is never imported.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from fp8debug import compat
from fp8debug.compat import Eqn

QUANTIZE, GROUPED = "te_dbias_quantize_ffi_wrapper", "te_grouped_quantize_ffi_wrapper"
NORM, ACTIVATION = "te_norm_forward_ffi_wrapper", "te_act_lu_ffi_wrapper"
_GRADIENT = "te_dact_dbias_quantize_ffi_wrapper"
FUSED = frozenset([NORM, ACTIVATION, _GRADIENT])
CASTS = FUSED | {QUANTIZE, GROUPED}
# A weight may enter these, but they multiply no matrices.
NO_PRODUCTS = CASTS | {"jax_local_amax_wrapper", "te_rht_amax_ffi_wrapper"}
ROWWISE, COLUMNWISE = 0, 1


def shape_of(eqn: Eqn) -> tuple[int, ...]:
    """Of the tensor that is quantized."""
    atom = eqn.outvars[0] if eqn.primitive.name in FUSED else eqn.invars[0]
    return atom.aval.shape


def is_copy(eqn: Eqn | None, position: int) -> bool:
    """Whether that output of the equation holds codes."""
    if not eqn or eqn.primitive.name not in CASTS or position > COLUMNWISE:
        return False
    aval = eqn.outvars[position].aval
    return aval.dtype.itemsize == 1 and aval.size == math.prod(shape_of(eqn))


def order_of(eqn: Eqn, position: int) -> tuple[int, ...]:
    """The tensor's axes as a copy has them. Only MXFP8 leaves the columnwise one untransposed."""
    axes = tuple(range(len(shape_of(eqn))))
    if position == ROWWISE or jnp.dtype(eqn.params["scale_dtype"]) == jnp.float8_e8m0fnu:
        return axes
    first = eqn.params.get("flatten_axis", -2 if eqn.primitive.name == _GRADIENT else -1)
    experts = int(eqn.primitive.name == GROUPED and len(axes) > 2)
    return axes[:experts] + axes[first:] + axes[experts:first]


def scale_input(eqn: Eqn) -> int:
    """Which input is the scale of the whole tensor, under delayed or current scaling."""
    return 2 if eqn.primitive.name == _GRADIENT else 1


def is_rotated(eqn: Eqn, position: int) -> bool:
    return position == COLUMNWISE and eqn.params.get("use_rht", False)


def unquantized(eqn: Eqn, inputs: Sequence[jax.Array]) -> jax.Array:
    """The tensor itself. A fused kernel never stores it, so that is run again without its cast."""
    if eqn.primitive.name not in FUSED:
        return inputs[0]
    params = eqn.params | {
        "scaling_mode": type(eqn.params["scaling_mode"]).NO_SCALING,
        "quantize_layout": type(eqn.params["quantize_layout"]).ROWWISE,
        "out_dtype": jnp.float32,
        "scale_dtype": jnp.float32,
    }
    if "is_dbias" in params:
        params["is_dbias"] = False
    return compat.bind(eqn.replace(params=params), [x.astype(jnp.float32) for x in inputs])[0]
