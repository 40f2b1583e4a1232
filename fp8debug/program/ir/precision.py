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
from fp8debug.program.ir.dtypes import is_float, is_narrow
from fp8debug.program.ir.graph import Graph, Node
from fp8debug.program.ir.primitives import Nature, nature_of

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


def operand_eps(eqn: Eqn, device: str) -> float:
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
    return max(_BY_PLATFORM.get((device, level), 0.0) for level in levels)


def is_coarse(eqn: Eqn, device: str) -> bool:
    """Whether it is a matmul that drops bits of its operands."""
    dtypes = (atom.aval.dtype for atom in eqn.invars[:2] if is_float(atom.aval))
    eps = operand_eps(eqn, device)
    return eps > 0 and any(eps > float(jnp.finfo(d).eps) for d in dtypes)


def bind_on(device: str, eqn: Eqn, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """The operation as traced, but that a matmul drops the bits that it would on the device."""
    if device == jax.default_backend() or "precision" not in eqn.params:
        return compat.bind(eqn, inputs)
    inputs = list(inputs)
    if is_coarse(eqn, device):
        inputs[:2] = (with_eps(operand_eps(eqn, device), x) for x in inputs[:2])
    return compat.bind(_at_highest(eqn), inputs)


def with_eps(eps: float, array: jax.Array) -> jax.Array:
    """Rounded to the format that has float32's range and this spacing at 1."""
    return lax.reduce_precision(array, 8, round(-np.log2(eps))) if is_float(array) else array


def _at_highest(eqn: Eqn) -> Eqn:
    return eqn.replace(params={**eqn.params, "precision": (lax.Precision.HIGHEST,) * 2})


def spacings(graph: Graph) -> dict[Path, float]:
    """For each result, the spacing at 1 of the narrowest float that it went through."""

    def own(node: Node) -> float:
        kept = 2.0 ** -node.eqn.params.get("mantissa_bits", np.inf)
        if _makes_codes(node):  # Any rounding can tip one to the next, as it can a bfloat16.
            kept = _BFLOAT16
        multiplied = operand_eps(node.eqn, graph.device)
        return max(kept, multiplied, *(float(jnp.finfo(d).eps) for d in node.floats))

    each = {path: own(node) for path, node in graph.nodes.items()}
    return {
        path: eps
        for eps in sorted(set(each.values()))
        for path in graph.downstream(p for p in each if each[p] == eps)
    }


def _makes_codes(node: Node) -> bool:
    if node.name == "convert_element_type":
        return is_float(node.in_avals[0]) and is_narrow(node.aval) and not is_float(node.aval)
    return nature_of(node.eqn) is Nature.ROUND and node.aval.size > 1


def unrounded(eqn: Eqn, inputs: Sequence[jax.Array], wide: np.dtype) -> list[jax.Array]:
    """The operation as the reference runs it: in `wide`, or in its own dtype if that is wider."""
    if eqn.primitive.name == "reduce_precision":
        return list(inputs)
    avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    dtypes = [wide, *(aval.dtype for aval in avals if is_float(aval))]
    if len(dtypes) == 1:
        return compat.bind(eqn, inputs)
    if "precision" in eqn.params:
        eqn = _at_highest(eqn)
    return retype.bind_as(eqn, inputs, max(dtypes, key=lambda dtype: jnp.finfo(dtype).bits))
