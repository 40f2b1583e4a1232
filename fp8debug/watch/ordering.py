"""Tells XLA:CPU that a donated weight is measured before the optimizer overwrites it.

Otherwise it measures a copy, which takes as long as the statistics. XLA:GPU needs no telling.
"""

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from fp8debug.compat import Arrays
from pallas_kernels import compat


def after(words: jax.Array, weights: Arrays) -> Arrays:
    """The same weights, which nothing can use until the words are ready."""
    return _after_p.bind(words, *weights) if weights else []


def _lower(ctx: compat.Lowering, words: compat.Value, *weights: compat.Value) -> compat.Results:
    if not compat.is_one_device_alone(ctx):
        return weights
    # JAX 0.10 drops a bare barrier too early.
    held = lambda *arrays: lax.optimization_barrier(arrays)[1:]
    return compat.lower_as_call(held, {}, ctx, words, *weights)


_after_p = core.Primitive("fp8debug_after")
_after_p.multiple_results = True
_after_p.def_impl(lambda _, *weights: weights)
_after_p.def_abstract_eval(lambda _, *weights: weights)
ad.primitive_jvps[_after_p] = lambda primals, tangents: (primals[1:], tangents[1:])
batching.primitive_batchers[_after_p] = lambda arrays, axes: (arrays[1:], axes[1:])
mlir.register_lowering(_after_p, lambda _, _words, *weights: weights)
mlir.register_lowering(_after_p, _lower, platform="cpu")
