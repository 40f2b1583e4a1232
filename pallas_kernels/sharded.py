"""A pass over a tensor that the compiler may have split over devices, as only lowering can know.

| The program is for | The pass is |
|---|---|
| One device, or one shard of a `shard_map` | a kernel |
| Several NVIDIA GPUs | a kernel on each shard, which `partitioner` puts there |
| Several other devices, or sizes that are symbolic | plain XLA |

Each gives a summary through all-reduces that wait for no other tensor's, so XLA combines them.
"""

from collections.abc import Sequence

import jax
from jax import lax

from pallas_kernels import compat, dispatch, partitioner, plain_shell
from pallas_kernels.basis import Basis
from pallas_kernels.body import Body, Given, outline_of
from pallas_kernels.compat import Lowering, Results, Value
from pallas_kernels.dispatch import CompileTarget, Implementation
from pallas_kernels.partitioner import TensorPass
from pallas_kernels.summary import AMAX, NOT_AMAX, Summarize
from pallas_kernels.tile import Arrays, Stack, is_symbolic


def run(
    body: Body,
    stack: Stack,
    given: Sequence[Given],
    impl: Implementation,
    basis: Basis,
    first: Summarize | None = None,
) -> jax.Array:
    """The body's one output in the tensor's own shape, or else its pooled totals."""
    dispatch.check(body, basis.padded(stack.shape), impl)
    work = TensorPass(body, basis, impl, outline_of(given), stack.ranks, first)
    operands = lax.stop_gradient([stack.array, *jax.tree.leaves(given)])
    if impl == "interpret" or 0 in stack.shape:
        return work.on_one_device(*operands)[0]
    return pass_p.bind(*operands, work=work)[0]


def _has_kernel_for_shards(work: TensorPass, target: CompileTarget) -> bool:
    return dispatch.resolve(work.body, work.impl, target) == "mosaic"


def _lower(work: TensorPass, target: CompileTarget, ctx: Lowering, *operands: Value) -> Results:
    def in_plain_xla(x: jax.Array, *numbers: jax.Array) -> Arrays:
        stack, given = Stack(x, work.ranks), work.given(numbers)
        if work.first:
            given = work.with_amax(given, plain_shell.run(work.first, stack, [], work.basis)[0])
        return [plain_shell.run(work.body, stack, given, work.basis)]

    # An amax that is asked for alone is left to XLA:GPU, which is as fast, and compiles sooner.
    is_amax = target.platform == "cuda" and work.body in (AMAX, NOT_AMAX) and work.impl == "auto"
    if not (is_amax or is_symbolic(compat.operand_types(ctx)[0].shape)):
        if compat.is_for_one_device(ctx):
            return compat.lower_as(work.for_each_member(work.on_one_device), ctx, *operands)
        if compat.can_partition(ctx) and _has_kernel_for_shards(work, target):
            return partitioner.lower(work, target.platform, ctx, operands)
    return compat.lower_as(work.for_each_member(in_plain_xla), ctx, *operands)


pass_p = dispatch.primitive("fp8debug_pass", _lower)
