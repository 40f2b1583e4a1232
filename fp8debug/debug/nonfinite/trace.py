"""`trace_ops`: one row for each operation that a call runs."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import overload

from fp8debug.compat import Arrays
from fp8debug.debug import arrays
from fp8debug.debug.calls import checked, pattern
from fp8debug.debug.nonfinite.limits import SHOWN
from fp8debug.display import Displayed, Parts, Table, as_text
from fp8debug.messages import nearest, plural, typed
from fp8debug.numerics.measures import namespace
from fp8debug.program.call import Call, Function
from fp8debug.program.ir.dtypes import is_numeric
from fp8debug.program.matmuls.parameters import Argnums
from fp8debug.program.rewrite import Rule
from fp8debug.program.stepping import HostStep, Operation, Replay


@dataclasses.dataclass(frozen=True)
class TracedOp(Operation):
    """Of an operation with several results: the first one's type, and the counts over all."""

    shape: tuple[int, ...]
    dtype: str
    min: float | None  # of the finite elements, or of their magnitudes if they are complex
    max: float | None
    nans: int
    infs: int


@dataclasses.dataclass(frozen=True, repr=False)
class Trace(Displayed, Sequence[TracedOp]):
    """The rows of `trace_ops`, as a sequence. A slice of it is a `Trace` too.

    `print` shows every row, and `repr` the first and the last hundred.

    Attributes:
        ops: The rows. Each has an operation's `number`, `primitive`, `layer`, `direction`,
            `iteration` and `source`, and its result's `shape`, `dtype`, `min`, `max`, `nans` and
            `infs`.
    """

    ops: tuple[TracedOp, ...]

    @overload
    def __getitem__(self, index: int) -> TracedOp: ...
    @overload
    def __getitem__(self, index: slice) -> "Trace": ...
    def __getitem__(self, index: int | slice) -> "TracedOp | Trace":
        return Trace(self.ops[index]) if isinstance(index, slice) else self.ops[index]

    def __len__(self) -> int:
        return len(self.ops)

    def __str__(self) -> str:
        return as_text([self._verdict, _table(self.ops)])

    @property
    def _verdict(self) -> str:
        count = f"{len(self):,} {plural('operation', len(self))}"
        if not (bad := [op for op in self.ops if op.nans or op.infs]):
            return f"No NaN or Inf in {count}."
        return f"NaN or Inf in {len(bad):,} of {count}, first in {bad[0].place}"

    def _parts(self) -> Parts:
        if len(self) <= SHOWN:
            return [self._verdict, _table(self.ops)]
        gap = f"... {len(self) - SHOWN} more; print() shows them all"
        return [self._verdict, _table(self.ops[: SHOWN // 2]), gap, _table(self.ops[-SHOWN // 2 :])]


def _table(ops: Sequence[TracedOp]) -> Table:
    header = ("op", "primitive", "layer", "pass", "type", "iter", "min", "max", "NaN", "Inf")
    rows = [
        (
            *(op.number, op.primitive, op.layer, op.direction),
            *(typed(op.dtype, op.shape), op.iteration, op.min, op.max, op.nans, op.infs),
        )
        for op in ops
    ]
    return Table(header, [["-" if x is None else x for x in row] for row in rows], text_columns=5)


def trace_ops(
    fn: Function,
    *args: object,
    ops: Iterable[int] | None = None,
    layers: str | None = None,
    params_argnum: Argnums | None = 0,
    params: object = None,
) -> Trace:
    """Runs a function one operation at a time, and describes each result.

    Args:
        fn: The function. Its loops, branches and inner `jit`s are opened.
        *args: Its arguments.
        ops: The numbers of the operations to keep, such as `range(120, 140)`.
        layers: A regular expression for the layers to keep. Neither filter changes the numbers.
        params_argnum: Which arguments hold the weights, after which layers are named, as in
            `fd.sites`.
        params: The weights themselves, if the function closes over them.

    Returns:
        A `Trace`, in the order of running.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> rows = fd.trace_ops(lambda x: jnp.sqrt(x - 1), jnp.array([0.0, 5.0]))
        >>> [(row.primitive, row.max, row.nans) for row in rows]
        [('sub', 4.0, 0), ('sqrt', 2.0, 1)]
    """
    if ops is not None and not isinstance(ops, range):
        if not isinstance(ops, Iterable) or isinstance(ops, str):
            raise TypeError(f"ops takes numbers, as in range(120, 140), not {ops!r}.")
        ops = frozenset(ops)
    call = checked(Call.of(fn, args), params_argnum, params, "trace_ops")
    search = None if layers is None else pattern("layers", layers).search
    if search and not any(map(search, names := call.matmuls.layers)):
        raise ValueError(f"layers={layers!r} matches no layer. {nearest(layers, names)}")
    ends = [ops[0], ops[-1]] if isinstance(ops, range) and ops else ops
    last, count, rows = max(ends or (), default=-1), 0, []
    for step, outputs in Replay(call, Rule()):
        count += 1
        in_layers = not search or (step.layer and search(step.layer))
        if in_layers and (ops is None or step.number in ops):
            rows.append(_row(step, outputs))
        if step.number == last:
            break
    if ops and not any(number in ops for number in range(count)):
        raise ValueError(f"ops selects nothing: the call runs {count} operations, from 0.")
    return Trace(tuple(rows))


def _row(step: HostStep, outputs: Arrays) -> TracedOp:
    ends, nans, infs = [], 0, 0
    for array in map(arrays.wide, filter(is_numeric, outputs)):
        xp = namespace(array)
        if not arrays.all_finite(array):
            nans, infs = nans + int(xp.isnan(array).sum()), infs + int(xp.isinf(array).sum())
            if arrays.none_finite(array):
                continue
            least = xp.where(xp.isfinite(array), array, xp.inf).min()
            array = xp.where(xp.isfinite(array), array, least)
        if array.size:
            array = abs(array) if xp.iscomplexobj(array) else array
            ends += [float(array.min()), float(array.max())]
    aval = next((var.aval for var in step.node.eqn.outvars), None)
    kind = tuple(getattr(aval, "shape", ())), str(getattr(aval, "dtype", "none"))
    return TracedOp(
        *step.fields(), *kind, min(ends, default=None), max(ends, default=None), nans, infs
    )
