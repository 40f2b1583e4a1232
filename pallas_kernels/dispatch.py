"""Chooses the shell that runs a body, once the platform is known.

A kernel call is one primitive. So a jaxpr holds one equation for it, only the shell in use is
ever traced, and JAX lowers it once for each shape, however many tensors share that shape.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import batching, mlir
from jax.typing import DTypeLike

from pallas_kernels import compat, mosaic_layout, xla_shell
from pallas_kernels.basis import UNCHANGED, Basis
from pallas_kernels.body import Body, Given, outline_of
from pallas_kernels.compat import Lowering, Results, Value
from pallas_kernels.limits import HOPPER, LARGEST_TILE, LONGEST_AXIS
from pallas_kernels.pooling import ALONE, Across
from pallas_kernels.summary import Summarize
from pallas_kernels.tile import ELEMENT, Arrays, Block, Shape, blocked, covering, is_symbolic

Implementation = Literal["auto", "mosaic", "xla", "interpret"]


class CompileTarget(NamedTuple):
    """What a program is compiled for: a platform such as "cpu" or "cuda", and its devices."""

    platform: str
    devices: Sequence[compat.XlaDevice] = ()

    @classmethod
    def of(cls, device: compat.XlaDevice) -> "CompileTarget":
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
    if rows * columns > LARGEST_TILE:
        raise ValueError(
            f"Blocks of {sorted(body.blocks - {ELEMENT})} need {rows:,} x {columns:,} elements at "
            f"once, and the limit is {LARGEST_TILE:,}. Use a smaller block_size."
        )


@dataclasses.dataclass(frozen=True)
class Work(abc.ABC):
    """The one parameter of a `primitive`, whose operands are a body's arrays and then numbers."""

    body: Body
    basis: Basis
    impl: Implementation
    outline: tuple[Given, ...]  # the body's `given`, with a zero where each number goes
    mapped: int = dataclasses.field(default=0, kw_only=True)  # leading axes that `vmap` added

    @abc.abstractmethod
    def output_shape(self, block: Block, first: Sequence[int]) -> Sequence[int]:
        """The shape of an output with a number for each block, given the first operand's."""

    def results(self, first: Sequence[int]) -> list[tuple[Sequence[int], DTypeLike]]:
        """The shape and dtype of each result, for one member of a `vmap`."""
        if isinstance(self.body, Summarize):
            return [((self.body.pooled_size,), jnp.int32)]
        after = self.basis.dtype_after
        return [(self.output_shape(b, first), after(dtype)) for b, dtype in self.body.outputs]

    def given(self, numbers: Arrays) -> Sequence[Given]:
        return jax.tree.structure(self.outline).unflatten(numbers)

    def for_each_member(self, function: Callable[..., Arrays]) -> Callable[..., Arrays]:
        return functools.reduce(lambda f, _: jax.vmap(f), range(self.mapped), function)


def primitive(name: str, lower: Callable[..., Results]) -> core.Primitive:
    """A primitive that is lowered by `lower(work, target, ctx, *operands)`."""

    def result_types(*inputs: ShapedArray, work: Work) -> list[ShapedArray]:
        leading, first = inputs[0].shape[: work.mapped], inputs[0].shape[work.mapped :]
        return [compat.result_type((*leading, *s), t, inputs) for s, t in work.results(first)]

    def batch(operands: Arrays, axes: Sequence[int | None], work: Work) -> tuple[Arrays, list[int]]:
        pairs = list(zip(operands, axes, strict=True))
        size = next(x.shape[axis] for x, axis in pairs if axis is not None)
        members = [
            lax.broadcast(x, (size,)) if axis is None else jnp.moveaxis(x, axis, 0)
            for x, axis in pairs
        ]
        results = made.bind(*members, work=dataclasses.replace(work, mapped=work.mapped + 1))
        return results, [0] * len(results)

    def rule(platform: str, ctx: Lowering, *operands: Value, work: Work) -> Results:
        return lower(work, CompileTarget(platform, compat.target_devices(ctx)), ctx, *operands)

    made = core.Primitive(name)
    made.multiple_results = True
    compat.run_eagerly(made)
    made.def_abstract_eval(result_types)
    batching.primitive_batchers[made] = batch
    for platform in (None, "cpu", "cuda", "tpu"):
        mlir.register_lowering(made, functools.partial(rule, platform or "other"), platform)
    return made


@dataclasses.dataclass(frozen=True)
class Launch(Work):
    """A body on the arrays of one device, which stand for a tensor of this shape."""

    shape: Shape
    across: Across  # the devices whose summaries are merged with this one's

    def output_shape(self, block: Block, first: Sequence[int]) -> Shape:
        return blocked(self.shape, block)

    def run_on(self, target: CompileTarget, *operands: jax.Array) -> Arrays:
        body, shape, basis, count = self.body, self.shape, self.basis, len(self.body.inputs)
        arrays = [x[None] if x.ndim == 2 else x for x in operands[:count]]
        given = self.given(operands[count:])
        if resolve(body, self.impl, target) == "xla":
            results = xla_shell.run(body, shape, arrays, given, basis, target.platform)
            if not (isinstance(body, Summarize) and self.across.axes):
                return results
            return [body.merge(results[0][None], self.across, is_one_tensor=True)]
        from pallas_kernels import mosaic_shell

        how = "this shape" if self.mapped else "any shape"
        how = "interpret" if self.impl == "interpret" else how
        results = mosaic_shell.run(body, shape, [basis.enter(x) for x in arrays], given, how)
        if isinstance(body, Summarize):
            return [body.pool(results, self.across, is_one_tensor=True)]
        return [basis.leave(y) for y in results]

    def lower(self, target: CompileTarget, ctx: Lowering, *operands: Value) -> Results:
        if target.platform != "cuda" and self.impl == "mosaic":
            raise ValueError(
                "implementation='mosaic' needs an NVIDIA GPU. Use 'interpret' to run the kernel "
                "here."
            )
        lower = compat.lower_apart if target.platform == "cpu" else compat.lower_as
        return lower(self.for_each_member(functools.partial(self.run_on, target)), ctx, *operands)


kernel_p = primitive("fp8debug_kernel", Launch.lower)


def run(
    body: Body,
    shape: Shape,
    arrays: Arrays,
    given: Sequence[Given],
    impl: Implementation,
    basis: Basis = UNCHANGED,
    across: Across = ALONE,
) -> Arrays:
    """The body's outputs, or else its pooled totals. No gradient flows."""
    check(body, shape, impl)
    launch = Launch(body, basis, impl, outline_of(given), shape, across)
    if 0 in shape:
        return [jnp.zeros(*result) for result in launch.results(shape)]
    operands = lax.stop_gradient([*arrays, *jax.tree.leaves(given)])
    if impl == "interpret":  # Its callbacks cannot hide inside a primitive.
        return launch.run_on(CompileTarget("cpu"), *operands)
    return kernel_p.bind(*operands, work=launch)
