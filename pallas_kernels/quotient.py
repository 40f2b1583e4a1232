"""The correctly rounded quotient of two float32s outside a kernel, as for a tensor's scale.

`floats.divide` is some sixty operations, and XLA:GPU takes longer to fuse them for each tensor than
to compile the model. A GPU divides float64s exactly, and rounding that once more changes nothing.
"""

import jax
import jax.numpy as jnp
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
    with jax.enable_x64(True):
        return compat.lower_as(lambda x: [jnp.float32(numerator / jnp.float64(x))], ctx, x)


quotient_p = core.Primitive("fp8debug_quotient")
compat.run_eagerly(quotient_p)
quotient_p.def_abstract_eval(lambda x, **_: x)
batching.defvectorized(quotient_p)
mlir.register_lowering(quotient_p, _by_bits)
mlir.register_lowering(quotient_p, _in_float64, platform="cuda")
