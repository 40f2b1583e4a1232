"""Tells XLA:CPU that a donated weight is measured before the optimizer overwrites it.

Otherwise it measures a copy, which takes as long as the statistics. XLA:GPU needs no telling.
"""

from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from fp8debug.compat import Arrays
from pallas_kernels import compat


def after(words: Arrays, weights: Arrays) -> Arrays:
    """The same weights, which nothing can use until the words are ready."""
    return _after_p.bind(*weights, *words, count=len(weights)) if words and weights else weights


def _lower(ctx: compat.Lowering, *operands: compat.Value, count: int) -> compat.Results:
    if not compat.is_one_device_alone(ctx):
        return operands[:count]
    # In a call, since JAX 0.10 drops a bare barrier too early.
    held = lambda *arrays: lax.optimization_barrier(arrays)[:count]
    return compat.lower_as_call(held, {}, ctx, *operands)


_after_p = core.Primitive("fp8debug_after")
_after_p.multiple_results = True
_after_p.def_impl(lambda *arrays, count: arrays[:count])
_after_p.def_abstract_eval(lambda *types, count: types[:count])
ad.primitive_jvps[_after_p] = lambda primals, tangents, count: (primals[:count], tangents[:count])
batching.primitive_batchers[_after_p] = lambda arrays, axes, count: (arrays[:count], axes[:count])
mlir.register_lowering(_after_p, lambda _, *operands, count: operands[:count])
mlir.register_lowering(_after_p, _lower, platform="cpu")
