"""Chooses the shell that runs a body, once the platform is known.

A kernel call is one primitive. So a jaxpr holds one equation for it, only the shell in use is
ever traced, and JAX lowers it once for each shape, however many tensors share that shape.
"""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import batching, mlir

from pallas_kernels import compat, mosaic_layout, xla_shell
from pallas_kernels.basis import UNCHANGED, Basis
from pallas_kernels.tile import ELEMENT, Body, Shape, blocked, covering, is_symbolic

Implementation = Literal["auto", "mosaic", "xla", "interpret"]
HOPPER = 9.0  # the oldest compute capability that runs the Mosaic shell
LONGEST_AXIS = 2**31 - 2**29  # so that a position stays an int32, even in a tile past the edge


class CompileTarget(NamedTuple):
    """What a program is compiled for: a platform such as "cpu" or "cuda", and its devices."""

    platform: str
    devices: Sequence[Any] = ()

    @classmethod
    def of(cls, device: Any) -> "CompileTarget":
        return cls("cuda" if compat.cuda_capability(device) else device.platform, [device])

    @property
    def runs_mosaic(self) -> bool:
        """With no GPU to ask, as in an export from a CPU, lowering for CUDA assumes Hopper."""
        capabilities = filter(None, map(compat.cuda_capability, self.devices))
        return self.platform == "cuda" and min(capabilities, default=HOPPER) >= HOPPER


def resolve(body: Body, implementation: Implementation, target: CompileTarget) -> Implementation:
    """The shell that runs this body on the target."""
    if implementation not in get_args(Implementation):
        raise ValueError(
            f"Unknown implementation {implementation!r}. Choose from {get_args(Implementation)}."
        )
    expressible = mosaic_layout.supports(body.blocks)
    if implementation == "auto":
        return "mosaic" if target.runs_mosaic and expressible else "xla"
    if implementation != "xla" and not expressible:
        raise ValueError(
            f"The Mosaic kernels take blocks with sides in {mosaic_layout.BLOCK_SIDES}, not "
            f"{sorted(body.blocks)}. Use implementation='auto' or 'xla'."
        )
    return implementation


def check_axes(shape: Shape) -> None:
    """Any number of elements is counted exactly, but a position along an axis is an int32."""
    for name, length in zip(("matrices", "rows", "columns"), shape, strict=True):
        if not is_symbolic([length]) and length > LONGEST_AXIS:
            raise ValueError(
                f"This tensor has {length:,} {name}, and the limit is {LONGEST_AXIS:,}. Only an "
                "axis is limited, so reshape the tensor, or split it."
            )


def check(body: Body, shape: Shape, impl: Implementation) -> None:
    """Refuses, while it is traced, a call that could not be lowered."""
    resolve(body, impl, CompileTarget("cpu"))
    check_axes(shape)
    rows, columns = covering(body.blocks)
    if rows * columns > xla_shell.LARGEST_TILE:
        raise ValueError(
            f"Blocks of {sorted(body.blocks - {ELEMENT})} need {rows:,} x {columns:,} elements at "
            f"once, and the limit is {xla_shell.LARGEST_TILE:,}. Use a smaller block_size."
        )


def run(
    body: Body,
    shape: Shape,
    arrays: Sequence[jax.Array],
    scalars: Any,
    impl: Implementation,
    basis: Basis = UNCHANGED,
) -> list[jax.Array]:
    """The body's outputs, followed by its pooled totals if it has any. No gradient flows."""
    check(body, shape, impl)
    if 0 in shape:
        return [jnp.zeros(size, dtype) for size, dtype in _results(body, shape, basis)]
    numbers, tree = jax.tree.flatten(scalars)
    operands = lax.stop_gradient([*arrays, *numbers])
    params = {"body": body, "shape": shape, "basis": basis, "tree": tree, "impl": impl}
    if impl == "interpret":  # Its callbacks cannot hide inside a primitive.
        return _run_on(CompileTarget("cpu"), *operands, **params)
    return kernel_p.bind(*operands, **params, mapped=0)


def _results(body: Body, shape: Shape, basis: Basis) -> list[tuple[tuple[int, ...], Any]]:
    outputs = [(blocked(shape, block), basis.dtype_after(dtype)) for block, dtype in body.outputs]
    return [*outputs, *[((body.pooled_size,), jnp.int32)] * bool(body.totals)]


def _run_on(
    target: CompileTarget,
    *operands: jax.Array,
    body: Body,
    shape: Shape,
    basis: Basis,
    tree: Any,
    impl: Implementation,
) -> list[jax.Array]:
    arrays, scalars = operands[: len(body.inputs)], tree.unflatten(operands[len(body.inputs) :])
    if resolve(body, impl, target) == "xla":
        outputs, totals = xla_shell.run(body, shape, arrays, scalars, basis, target.platform)
    else:
        from pallas_kernels import mosaic_shell

        arrays = [basis.enter(x) for x in arrays]
        outputs, totals = mosaic_shell.run(body, shape, arrays, scalars, impl == "interpret")
        outputs = [basis.leave(y) for y in outputs]
    pooled = body.pool(totals)
    return outputs if pooled is None else [*outputs, pooled]


kernel_p = core.Primitive("fp8debug_kernel")
kernel_p.multiple_results = True
compat.run_eagerly(kernel_p)


@kernel_p.def_abstract_eval
def _result_types(
    *inputs: Any, body: Body, shape: Shape, basis: Basis, mapped: int, **_: Any
) -> list[Any]:
    leading, results = inputs[0].shape[:mapped], _results(body, shape, basis)
    return [compat.result_type(leading + size, dtype, inputs) for size, dtype in results]


def _lower(platform: str, ctx: Any, *operands: Any, mapped: int, **params: Any) -> Any:
    target = CompileTarget(platform, compat.target_devices(ctx))
    if platform != "cuda" and params["impl"] == "mosaic":
        raise ValueError(
            "implementation='mosaic' needs an NVIDIA GPU. Use 'interpret' to run the kernel here."
        )
    function = functools.partial(_run_on, target, **params)
    for _ in range(mapped):
        function = jax.vmap(function)
    return (compat.lower_apart if platform == "cpu" else compat.lower_as)(function, ctx, *operands)


def members_first(operands: Sequence[jax.Array], axes: Sequence[int | None]) -> list[jax.Array]:
    """The operands of a call under `vmap`, each with the mapped axis in front."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    return [
        lax.broadcast(x, (size,)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, mapped: int, **params: Any) -> Any:
    results = kernel_p.bind(*members_first(operands, axes), mapped=mapped + 1, **params)
    return results, [0] * len(results)


batching.primitive_batchers[kernel_p] = _batch
mlir.register_lowering(kernel_p, functools.partial(_lower, "other"))
for _platform in ("cpu", "cuda", "tpu"):
    mlir.register_lowering(kernel_p, functools.partial(_lower, _platform), platform=_platform)
