"""Why an operation made a NaN or an Inf from the values it was given, and what usually cures it."""

import cmath
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from fp8debug.debug.nonfinite import limits
from fp8debug.program.ir.primitives import MATMULS, Nature, named

_TWO_WHERES = (
    " A jnp.where around the result does not protect a derivative: replace the input as well, as "
    "in jnp.where(ok, f(jnp.where(ok, x, 1.0)), 0.0)."
)
_DOMAINS = {
    **dict.fromkeys(("sqrt", "rsqrt", "log"), "a negative number"),
    **dict.fromkeys(("asin", "acos", "atanh", "erf_inv"), "a number outside -1 to 1"),
    "log1p": "a number below -1",
    "acosh": "a number below 1",
    "pow": "a negative number to a fractional exponent",
}
_POLES = {"log", "log1p", "rsqrt", "atanh", "erf_inv", "lgamma", "digamma"}
_FACTORS = {"cholesky", "lu", "eigh", "svd", "qr", "triangular_solve", "custom_linear_solve"}

# Each is a cause and its remedy.
ONLY_COMPILED = (
    "the compiler fused, reordered or rounded the operations differently",
    "fd.check_accuracy names the first operation at which the two runs part.",
)
CONSTANT_INF = (
    "a constant Inf that reaches an output",
    "Use a finite constant such as jnp.finfo(dtype).min, or ignore= this output.",
)
MISREAD_AS_FNUZ = (
    "the byte 0x80 is NaN in an FNUZ format, but -0 in the FN format of most checkpoints",
    "If these are FN bytes, map 0x80 to 0 and double the scale: every other byte is worth half.",
)
MISREAD_AS_FN = (
    "the byte is no number in this format, though it is one in another, such as FNUZ",
    "Read the bytes in the format that they were written in, and then cast them.",
)


def of_argument(dtype: np.dtype) -> tuple[str, str]:
    """(cause, remedy) for a bad value that came in with an argument."""
    if _is_fnuz(dtype):
        return MISREAD_AS_FNUZ
    remedy = "Look at what made this argument: the data, a checkpoint or an earlier step."
    return "no operation is to blame", remedy


def _is_fnuz(dtype: np.dtype) -> bool:
    return jnp.dtype(dtype).name.endswith("fnuz")


def explain(
    name: str, operands: Sequence[complex | None], value: complex, dtype: np.dtype, backward: bool
) -> tuple[str, str]:
    """(cause, remedy), from the operands' values at one bad element, where they are known."""
    cause, remedy, is_singular = _explain(name, operands, value, dtype)
    return cause, remedy + (_TWO_WHERES if backward and is_singular else "")


def _explain(
    name: str, operands: Sequence[complex | None], value: complex, dtype: np.dtype
) -> tuple[str, str, bool]:
    known, info = [x for x in operands if x is not None], jnp.finfo(dtype)
    first, last = (known[0], known[-1]) if known else (None, None)
    is_nan, infinite = cmath.isnan(value), [x for x in known if cmath.isinf(x)]
    limit = f"{info.dtype} ends at {float(info.max):.6g}"
    if any(map(cmath.isnan, known)):
        return "a constant NaN", "See why the code chose its NaN here, as for an empty mean.", False
    if infinite and not is_nan:
        return *CONSTANT_INF, False
    if name == "bitcast_convert_type" and info.bits == 8:
        cause, remedy = MISREAD_AS_FNUZ if _is_fnuz(dtype) else MISREAD_AS_FN
        return cause, remedy, False
    if name == "convert_element_type":
        shown = ", which has no Inf and so shows NaN" if is_nan else ""
        return f"overflow in a cast: {limit}{shown}", "Scale or clip before the cast.", False
    if len(infinite) > 1 and name in ("add", "add_any", "sub"):
        remedy = (
            "In a softmax this is a row that is masked throughout: keep one position of each row, "
            "or mask with jnp.finfo(dtype).min."
        )
        return "Inf minus Inf", remedy, False
    if infinite:
        cause = "0 times Inf" if name == "mul" else f"{name} of Inf"
        return cause, "Apply masks with jnp.where, not with arithmetic on Inf.", False
    if name in ("div", "rem") and last == 0:
        remedy = "Keep the denominator away from 0."
        if (tiny := float(info.smallest_subnormal)) > limits.SMALLEST_EPSILON:
            remedy += f" An epsilon under {tiny / 2:.1g} is 0 in {info.dtype}: use float32 here."
        return "0/0" if first == 0 else "division by zero", remedy, True
    if name in _DOMAINS and is_nan:
        return f"{name} of {_DOMAINS[name]}", "Clip the input, or see why it left the domain.", True
    if name in _POLES or (name in ("pow", "integer_pow") and first == 0):
        at = "its pole" if first is None else f"{first:g}"
        return f"{name} of {at}", "Add an epsilon, or clip the input.", True
    if name == "gather":
        return "an index out of range, which is filled with NaN", "Check the indices.", False
    if name in _FACTORS:
        remedy = "Add a small multiple of the identity."
        return "a matrix that is singular or not positive definite", remedy, False
    if name in named(Nature.EXPONENTIAL) | {"expm1"}:
        remedy = "Subtract the maximum first, as jax.nn.softmax and jax.nn.logsumexp do."
        return f"overflow: {limit}", remedy, False
    if name in MATMULS or (cmath.isinf(value) and (known or name.startswith(("reduce", "cum")))):
        return f"overflow: {limit}", _for_overflow(dtype), False
    return f"it arose inside {name}", "fd.trace_ops shows the ranges of its operands.", False


def _for_overflow(dtype: np.dtype) -> str:
    if jnp.finfo(dtype).maxexp < jnp.finfo(jnp.bfloat16).maxexp:
        return "Compute it in float32 or bfloat16, or scale it down as fd.check_range shows."
    return "Values this large have usually diverged; fd.trace_ops shows where they grow."
