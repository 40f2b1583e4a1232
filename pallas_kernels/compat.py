"""Everything that depends on JAX's internals or on its version (0.10.2, 0.11.2 and 0.12.1)."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
from jax._src import config as private_config
from jax._src import dispatch as private_dispatch
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import mlir


def ref_type(write: bool) -> Any:
    """How inline code uses a reference. Before JAX 0.12 it cannot say, and need not."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    use: dict[str, Any] = {"write": write} if hasattr(plgpu.RefType, "write") else {}
    return plgpu.RefType(**use)


def kernel(body: Callable[..., None], out_type: Sequence[Any], ctas: int, interpret: bool) -> Any:
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams
    from jax.experimental.pallas import mosaic_gpu as plgpu

    return plgpu.kernel(
        body,
        out_type=list(out_type),
        grid=(ctas,),
        grid_names=("cta",),
        # Every layout is stated, so none need be inferred. No memory is both read and written.
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
        ),
        interpret=InterpretGPUParams(detect_races=True) if interpret else None,
    )


def interpreter_found_a_race() -> bool:
    """Before JAX 0.12 the interpreter only prints a race."""
    from jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks import get_races

    return get_races().races_found


def run_eagerly(primitive: core.Primitive) -> None:
    private_dispatch.simple_impl(primitive)


def result_type(shape: Sequence[int], dtype: Any, inputs: Sequence[Any]) -> Any:
    """The type of an unsharded result that varies over every mesh axis that an input does."""
    varying = frozenset().union(*(aval.mat.varying for aval in inputs))
    sharding = inputs[0].sharding.update(spec=jax.P(*[None] * len(shape)))
    mat = jax.sharding.ManualAxisType(varying=varying)
    return jax.core.ShapedArray(tuple(shape), dtype, sharding=sharding, manual_axis_type=mat)


def target_devices(ctx: Any) -> Sequence[Any]:
    """The devices of the backend that is being compiled for, which need not be the default one."""
    backend = ctx.module_context.backend
    return backend.devices() if backend else []


def cuda_capability(device: Any) -> float | None:
    """None for all but NVIDIA's GPUs. AMD's have the same attribute, with a name in it."""
    capability = getattr(device, "compute_capability", "")
    return float(capability) if capability[:1].isdigit() else None


def lower_as(function: Callable[..., Any], ctx: Any, *operands: Any) -> Any:
    """Lowers a primitive as `function`, which need not know that it is inside a `shard_map`."""
    plain = lambda avals: [a.update(manual_axis_type=jax.sharding.ManualAxisType()) for a in avals]
    ctx = ctx.replace(avals_in=plain(ctx.avals_in), avals_out=plain(ctx.avals_out))
    with private_config._check_vma(False), jax.numpy_dtype_promotion("standard"):
        return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)


def lower_apart(function: Callable[..., Any], ctx: Any, *operands: Any) -> Any:
    """`lower_as`, as a unit that XLA optimizes once, however many calls the program makes of it."""
    if getattr(ctx.module_context.axis_context, "num_devices", None) != 1:
        return lower_as(function, ctx, *operands)  # XLA would partition each unit on its own.
    results = lower_as(jax.jit(function), ctx, *operands)
    marks = {"compilation_unit": "fp8debug", "inlineable": "false"}
    results[0].owner.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(
        {name: ir.StringAttr.get(value) for name, value in marks.items()}
    )
    return results
