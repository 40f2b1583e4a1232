"""How precise an operation is, and how the reference runs it.

A float32 matmul multiplies TF32 on a GPU and bfloat16 on a TPU, unless it is told otherwise.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug import compat
from fp8debug.compat import Eqn
from fp8debug.program.ir import retype
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import is_float
from fp8debug.program.ir.graph import Graph, Node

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
    if "precision" not in eqn.params or eqn.invars[0].aval.dtype == jnp.float64:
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


def is_coarse(eqn: Eqn) -> bool:
    """Whether it is a matmul that drops bits of its operands."""
    dtypes = (atom.aval.dtype for atom in eqn.invars[:2] if is_float(atom.aval))
    return (eps := operand_eps(eqn)) > 0 and any(eps > float(jnp.finfo(d).eps) for d in dtypes)


def spacings(graph: Graph) -> dict[Path, float]:
    """For each result, the spacing at 1 of the narrowest float that it went through."""

    def own(node: Node) -> float:
        kept = 2.0 ** -node.eqn.params.get("mantissa_bits", np.inf)
        return max(kept, operand_eps(node.eqn), *(float(jnp.finfo(d).eps) for d in node.floats))

    each = {path: own(node) for path, node in graph.nodes.items()}
    return {
        path: eps
        for eps in sorted(set(each.values()))
        for path in graph.downstream(p for p in each if each[p] == eps)
    }


def unrounded(eqn: Eqn, inputs: Sequence[jax.Array], wide: np.dtype) -> list[jax.Array]:
    """The operation as the reference runs it: in `wide`, or in its own dtype if that is wider."""
    if eqn.primitive.name == "reduce_precision":
        return list(inputs)
    avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    dtypes = [wide, *(aval.dtype for aval in avals if is_float(aval))]
    if len(dtypes) == 1:
        return compat.bind(eqn, inputs)
    if "precision" in eqn.params:
        eqn = eqn.replace(params={**eqn.params, "precision": (lax.Precision.HIGHEST,) * 2})
    return retype.bind_as(eqn, inputs, max(dtypes, key=lambda dtype: jnp.finfo(dtype).bits))
