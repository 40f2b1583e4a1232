"""What `find_nonfinite` returns, from the array in which the bad values began."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import jax
import numpy as np

from fp8debug import compat
from fp8debug.debug import arrays
from fp8debug.debug.nonfinite import causes
from fp8debug.display import Displayed, Parts
from fp8debug.messages import typed
from fp8debug.numerics.measures import Array, amax
from fp8debug.program.ir.graph import Direction
from fp8debug.program.ir.primitives import ACCUMULATIONS, CHOICES, MATMULS, Nature, named
from fp8debug.program.stepping import HostStep, Operation

# An element of their result is not made from the operands' elements at the same index.
_MIXES = MATMULS | ACCUMULATIONS | CHOICES | named(Nature.SCATTER, Nature.EXTREME)
_MIXES |= {"gather", "transpose", "rev", "cumlogsumexp", "cholesky", "triangular_solve", "fft"}


@dataclasses.dataclass(frozen=True)
class OperandValue:
    """One operand of the operation that made a NaN or an Inf."""

    dtype: str
    shape: tuple[int, ...]
    value: complex | None  # at the origin's index; None if no single element made that one
    amax: float | None  # the largest finite magnitude, when there is no single `value`

    def __str__(self) -> str:
        kind = typed(self.dtype, self.shape)
        if self.value is not None:
            return f"{self.value:.6g}"
        return kind if self.amax is None else f"{kind} up to {self.amax:.6g}"


@dataclasses.dataclass(frozen=True, repr=False)
class NonFiniteOrigin(Displayed):
    """Where a NaN or an Inf began. The fields that do not apply to its `kind` are None or empty.

    Attributes:
        kind: "operation"; "argument" if it came in; "constant" if the function returns it as it
            is; "compiled" if the compiled function fails but its replay does not.
        cause: The likely cause, such as "0/0".
        remedy: The usual cure.
        dtype: That of the array in which it began.
        shape: That of the same array.
        value: The bad value at `index`.
        count: How many bad elements were made here, those that are masked later included.
        index: The first of them.
        output: The path of an output that it spoils.
        argument: The path of the argument that brought it, such as `args[1]['x']`.
        number: The operation's number, as `trace_ops` counts.
        primitive: The operation's name.
        layer: Its matmul's layer, or else the latest one upstream of it.
        direction: "backward" if it exists only because of differentiation, else "forward".
        iteration: Its position along the innermost loop's axis.
        source: Your own `file:line`.
        stack: The `file:line` of each frame outside JAX and Flax, innermost first.
        shard: Its position in each `shard_map` around it.
        operands: Their values at `index`, or their largest magnitudes if many elements made it.
    """

    kind: Literal["operation", "argument", "constant", "compiled"]
    cause: str
    remedy: str
    dtype: str
    shape: tuple[int, ...]
    value: complex
    count: int
    index: tuple[int, ...]
    output: str = ""
    argument: str | None = None
    number: int | None = None
    primitive: str | None = None
    layer: str | None = None
    direction: Direction | None = None
    iteration: int | None = None
    source: str | None = None
    stack: tuple[str, ...] = ()
    shard: tuple[int, ...] = ()
    operands: tuple[OperandValue, ...] = ()

    @property
    def what(self) -> str:
        """Either "NaN" or "Inf"."""
        return "NaN" if self.value != self.value else "Inf"

    @property
    def is_mask(self) -> bool:
        """Whether no arithmetic made it, so that it may be there on purpose."""
        return self.kind in ("argument", "constant") or self.cause == causes.CONSTANT_INF[0]

    def _parts(self) -> Parts:
        what = self.what
        if self.number is not None and self.primitive and self.direction:
            fields = self.primitive, self.layer, self.direction, self.iteration, self.source or ""
            headline = f"{what} made by {Operation(self.number, *fields).place}"
        else:
            headline = {
                "argument": f"{what} came in with the argument {self.argument}",
                "constant": f"{what} is a constant of the function",
                "compiled": f"The compiled function gives {what}, but its replay does not",
            }[self.kind]
        shard = f" of shard {list(self.shard)}" if self.shard else ""
        kind = typed(self.dtype, self.shape)
        details = {
            "elements": f"{self.count} in {kind}; first {self.value} at {list(self.index)}{shard}",
            "operands": ", ".join(map(str, self.operands)),
            "cause": self.cause,
            "spoils": self.output,
            "stack": " < ".join(self.stack[:4]) if len(self.stack) > 1 else "",
            "remedy": self.remedy,
        }
        return [headline, *(f"  {name + ':':9} {text}" for name, text in details.items() if text)]


def in_array(array: Array, bad: Array, depth: int = 0) -> NonFiniteOrigin:
    """The `bad` elements, with nothing to blame but the compiler. `depth` axes are of shards."""
    index = arrays.first_index(bad)
    elements = array.shape[depth:], arrays.element(array, index), int(bad.sum()), index[depth:]
    cause = causes.ONLY_COMPILED
    return NonFiniteOrigin("compiled", *cause, str(array.dtype), *elements, shard=index[:depth])


def in_argument(path: str, array: Array, bad: Array) -> NonFiniteOrigin:
    found, (cause, remedy) = in_array(array, bad), causes.of_argument(array.dtype)
    return dataclasses.replace(found, kind="argument", cause=cause, remedy=remedy, argument=path)


def in_operation(
    step: HostStep, operands: Sequence[Array], array: Array, bad: Array
) -> NonFiniteOrigin:
    found, node = in_array(array, bad, len(step.maps)), step.node
    is_elementwise = node.name not in _MIXES and not compat.inner_jaxprs(node.eqn)
    shown = tuple(_operand(x, found, is_elementwise) for x in operands)
    numbers, is_backward = [operand.value for operand in shown], step.direction == "backward"
    cause, remedy = causes.explain(node.name, numbers, found.value, array.dtype, is_backward)
    place = dataclasses.asdict(Operation(*step.fields())) | {"stack": node.stack}
    return dataclasses.replace(
        found, kind="operation", cause=cause, remedy=remedy, operands=shown, **place
    )


def _operand(array: Array, found: NonFiniteOrigin, is_elementwise: bool) -> OperandValue:
    dtype, shape = getattr(array, "dtype", None), tuple(np.shape(array))[len(found.shard) :]
    if not isinstance(dtype, np.dtype) or isinstance(array, jax.Ref) or dtype == jax.dtypes.float0:
        return OperandValue(str(dtype), shape, None, None)
    wide, sizes = arrays.wide(array), zip(shape, found.shape, strict=False)
    fits = len(shape) in (0, len(found.shape)) and all(n in (1, m) for n, m in sizes)
    if is_elementwise and fits:
        index = tuple(min(i, n - 1) for i, n in zip(found.index, shape, strict=False))
        return OperandValue(str(dtype), shape, arrays.element(wide, found.shard + index), None)
    return OperandValue(str(dtype), shape, None, float(amax(wide)))
