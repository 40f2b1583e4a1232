"""The correctly rounded quotient of two float32s outside a kernel, as for a tensor's scale.

`floats.divide` is some sixty operations, and XLA takes longer to fuse them for each tensor than to
compile the model. CPUs and GPUs divide float64s exactly, and rounding that again changes nothing.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import batching, mlir

from pallas_kernels import compat, floats
from pallas_kernels.compat import Lowering, Results, Value


def of(numerator: float, x: jax.Array) -> jax.Array:
    return quotient_p.bind(lax.stop_gradient(x), numerator=numerator)


def _by_bits(ctx: Lowering, x: Value, *, numerator: float) -> Results:
    return compat.lower_as(lambda x: [floats.divide(numerator, x)], ctx, x)


def _in_float64(ctx: Lowering, x: Value, *, numerator: float) -> Results:
    def divide(x: jax.Array) -> list[jax.Array]:
        # A CPU flushes a subnormal float32. Its bits count steps of 2^-149.
        is_tiny = floats.bits(x) >> 23 == 0
        wide = lax.select(is_tiny, jnp.float64(floats.bits(x)) * 2.0**-149, jnp.float64(x))
        exact = float(np.float32(numerator)) / wide
        steps = lax.round(exact * 2.0**149, lax.RoundingMethod.TO_NEAREST_EVEN)
        is_tiny = (steps >= 0) & (steps < floats.SMALLEST_NORMAL)
        return [lax.select(is_tiny, floats.from_bits(jnp.int32(steps)), jnp.float32(exact))]

    with jax.enable_x64(True):
        return compat.lower_as(divide, ctx, x)


quotient_p = core.Primitive("fp8debug_quotient")
compat.run_eagerly(quotient_p)
quotient_p.def_abstract_eval(lambda x, **_: x)
batching.defvectorized(quotient_p)
mlir.register_lowering(quotient_p, _by_bits)
mlir.register_lowering(quotient_p, _in_float64, platform="cuda")
mlir.register_lowering(quotient_p, _in_float64, platform="cpu")
