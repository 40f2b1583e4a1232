"""A pass over a tensor that the compiler may have split over devices, as only lowering can know.

| The program is for | The pass is |
|---|---|
| One device, or one shard of a `shard_map` | a kernel |
| Several NVIDIA GPUs | a kernel on each shard, which `partitioner` puts there |
| Several other devices, or sizes that are symbolic | plain XLA |

Each gives a summary through all-reduces that wait for no other tensor's, so XLA combines them.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import batching, mlir

from pallas_kernels import compat, dispatch, partitioner, plain_shell
from pallas_kernels.basis import UNCHANGED, Basis
from pallas_kernels.dispatch import CompileTarget, Implementation
from pallas_kernels.partitioner import TensorPass
from pallas_kernels.summary import AMAX, NOT_AMAX
from pallas_kernels.tile import Body, Stack, is_symbolic


def run(
    body: Body, stack: Stack, scalars: Any, impl: Implementation, basis: Basis = UNCHANGED
) -> jax.Array:
    """The body's one output in the tensor's own shape, or else its pooled totals."""
    dispatch.check(body, basis.padded(stack.shape), impl)
    numbers, tree = jax.tree.flatten(scalars)
    work = TensorPass(body, stack.ranks, basis, tree, impl)
    operands = lax.stop_gradient([stack.array, *numbers])
    if impl == "interpret" or 0 in stack.shape:
        return work.on_one_device(*operands)
    return pass_p.bind(*operands, work=work)


def _in_plain_xla(work: TensorPass, x: jax.Array, *numbers: jax.Array) -> jax.Array:
    scalars = work.tree.unflatten(numbers)
    return plain_shell.run(work.body, Stack(x, work.ranks), scalars, work.basis)


def _has_kernel_for_shards(work: TensorPass, target: CompileTarget) -> bool:
    return dispatch.resolve(work.body, work.impl, target) == "mosaic"


def _lower(platform: str, ctx: Any, *operands: Any, work: TensorPass) -> Any:
    def lowered(function: Callable[..., jax.Array]) -> Any:
        each = work.for_each_member(function)
        return compat.lower_as(lambda *arrays: [each(*arrays)], ctx, *operands)

    # On a GPU, XLA's own reduction finds an amax as fast as a kernel, and compiles far sooner.
    is_reduction = platform == "cuda" and work.body in (AMAX, NOT_AMAX) and work.impl == "auto"
    if not (is_reduction or is_symbolic(ctx.avals_in[0].shape)):
        if compat.is_for_one_device(ctx):
            return lowered(work.on_one_device)
        target = CompileTarget(platform, compat.target_devices(ctx))
        if compat.can_partition(ctx) and _has_kernel_for_shards(work, target):
            return partitioner.lower(work, platform, ctx, operands)
    return lowered(functools.partial(_in_plain_xla, work))


def _result_type(x: Any, *numbers: Any, work: TensorPass) -> Any:
    if work.body.totals:
        shape, dtype = (*x.shape[: work.mapped], work.body.pooled_size), jnp.int32
    else:
        shape, dtype = x.shape, work.basis.dtype_after(work.body.outputs[0][1])
    return compat.result_type(shape, dtype, [x, *numbers])


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, work: TensorPass) -> Any:
    work = dataclasses.replace(work, mapped=work.mapped + 1)
    return pass_p.bind(*dispatch.members_first(operands, axes), work=work), 0


pass_p = core.Primitive("fp8debug_pass")
compat.run_eagerly(pass_p)
pass_p.def_abstract_eval(_result_type)
batching.primitive_batchers[pass_p] = _batch
mlir.register_lowering(pass_p, functools.partial(_lower, "other"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(pass_p, functools.partial(_lower, _platform), platform=_platform)
