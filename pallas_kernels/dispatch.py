"""Chooses the shell that runs a body, once the platform is known.

A kernel call is one primitive. So a jaxpr holds one equation for it, only the shell in use is
ever traced, and JAX lowers it once for each shape, however many tensors share that shape.
"""

import functools
from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import batching, mlir

from pallas_kernels import compat, mosaic_layout, xla_shell
from pallas_kernels.tile import Body, Shape, blocked

Implementation = Literal["auto", "mosaic", "xla", "interpret"]


def resolve(body: Body, implementation: Implementation, platform: str) -> Implementation:
    """The shell that runs this body on a platform such as "cpu" or "cuda"."""
    if implementation not in get_args(Implementation):
        raise ValueError(
            f"Unknown implementation {implementation!r}. Choose from {get_args(Implementation)}."
        )
    expressible = mosaic_layout.supports(body.blocks)
    if implementation == "auto":
        return "mosaic" if platform == "cuda" and expressible and _gpu_is_recent() else "xla"
    if implementation != "xla" and not expressible:
        raise ValueError(
            f"The Mosaic kernels take blocks with sides in {mosaic_layout.BLOCK_SIDES}, not "
            f"{sorted(body.blocks)}. Use implementation='auto' or 'xla'."
        )
    return implementation


def _gpu_is_recent() -> bool:
    """True where there is no GPU to ask: lowering for CUDA then assumes Hopper."""
    capabilities = (getattr(device, "compute_capability", "9.0") for device in jax.local_devices())
    return all(not c.startswith("gfx") and float(c) >= 9 for c in capabilities)


def run(
    body: Body, shape: Shape, arrays: Sequence[jax.Array], scalars: Any, impl: Implementation
) -> list[jax.Array]:
    """The body's outputs, followed by its pooled totals if it has any. No gradient flows."""
    resolve(body, impl, "cpu")
    if 0 in shape:
        outputs = [jnp.zeros(blocked(shape, block), dtype) for block, dtype in body.outputs]
        return outputs + [jnp.zeros(body.pooled_size, jnp.int32)] * bool(body.totals)
    numbers, tree = jax.tree.flatten(scalars)
    operands = lax.stop_gradient([*arrays, *numbers])
    params = {"body": body, "shape": shape, "tree": tree, "impl": impl}
    if impl == "interpret":  # Its callbacks cannot hide inside a primitive.
        return _run_on("cpu", *operands, **params)
    return kernel_p.bind(*operands, **params, mapped=0)


def _run_on(
    platform: str, *operands: jax.Array, body: Body, shape: Shape, tree: Any, impl: Implementation
) -> list[jax.Array]:
    arrays, scalars = operands[: len(body.inputs)], tree.unflatten(operands[len(body.inputs) :])
    if resolve(body, impl, platform) == "xla":
        outputs, totals = xla_shell.run(body, shape, arrays, scalars, platform == "cpu")
    else:
        from pallas_kernels import mosaic_shell

        outputs, totals = mosaic_shell.run(body, shape, arrays, scalars, impl == "interpret")
    pooled = body.pool(totals)
    return outputs if pooled is None else [*outputs, pooled]


kernel_p = core.Primitive("fp8debug_kernel")
kernel_p.multiple_results = True
compat.run_eagerly(kernel_p)


@kernel_p.def_abstract_eval
def _result_types(*inputs: Any, body: Body, shape: Shape, mapped: int, **_: Any) -> list[Any]:
    results: list[Any] = [(blocked(shape, block), dtype) for block, dtype in body.outputs]
    results += [((body.pooled_size,), jnp.int32)] if body.totals else []
    leading = inputs[0].shape[:mapped]
    return [compat.result_type(leading + size, dtype, inputs) for size, dtype in results]


def _lower(platform: str, ctx: Any, *operands: Any, mapped: int, **params: Any) -> Any:
    if platform != "cuda" and params["impl"] == "mosaic":
        raise ValueError(
            "implementation='mosaic' needs an NVIDIA GPU. Use 'interpret' to run the kernel here."
        )
    function = functools.partial(_run_on, platform, **params)
    for _ in range(mapped):
        function = jax.vmap(function)
    return (compat.lower_apart if platform == "cpu" else compat.lower_as)(function, ctx, *operands)


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, mapped: int, **params: Any) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    operands = [
        lax.broadcast(x, (size,)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    results = kernel_p.bind(*operands, mapped=mapped + 1, **params)
    return results, [0] * len(results)


batching.primitive_batchers[kernel_p] = _batch
mlir.register_lowering(kernel_p, functools.partial(_lower, "other"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(kernel_p, functools.partial(_lower, _platform), platform=_platform)
