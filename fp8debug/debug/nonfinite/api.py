"""`find_nonfinite`: the earliest operation whose NaN or Inf reaches an output."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug import compat
from fp8debug.debug import arrays
from fp8debug.debug.calls import check_checkable, check_concrete, watched_outputs, with_weights
from fp8debug.debug.nonfinite import causes
from fp8debug.debug.nonfinite.blame import Birth, Blame, Key
from fp8debug.display import Displayed, Parts
from fp8debug.messages import typed
from fp8debug.program.call import Call
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import canonical
from fp8debug.program.ir.graph import Direction
from fp8debug.program.ir.primitives import ACCUMULATIONS, CHOICES, MATMULS, Nature, named
from fp8debug.program.matmuls.parameters import Argnums
from fp8debug.program.stepping import HostStep, Operation, Replay

# An element of their result is not made from the operands' elements at the same index.
_MIXES = MATMULS | ACCUMULATIONS | CHOICES | named(Nature.SCATTER, Nature.EXTREME)
_MIXES |= {"gather", "transpose", "rev", "cumlogsumexp", "cholesky", "triangular_solve", "fft"}


@dataclasses.dataclass(frozen=True)
class OperandValue:
    """One operand of the operation that made a NaN or an Inf."""

    dtype: str
    shape: tuple[int, ...]
    value: Any  # at the origin's index; None if no single element made that one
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
    value: Any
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


def find_nonfinite(
    fn: Callable[..., Any],
    *args: Any,
    ignore: str | None = None,
    params_argnum: Argnums | None = 0,
    params: Any = None,
) -> NonFiniteOrigin | None:
    """Finds the earliest operation whose NaN or Inf reaches an output.

    One that is masked or absorbed on its way is no origin. The arguments are left as they were:
    nothing is donated, and NNX objects are not updated.

    Args:
        fn: The function. It may be jitted, sharded or differentiated.
        *args: Its arguments.
        ignore: A regular expression for the paths of outputs that may be non-finite on purpose.
        params_argnum: Which arguments hold the weights, after which layers are named, as in
            `fd.sites`.
        params: The weights themselves, if the function closes over them.

    Returns:
        A `NonFiniteOrigin`, or None when every output is finite.

    Raises:
        ValueError: If JAX computes none of the outputs, so that there is nothing to check.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> origin = fd.find_nonfinite(lambda x: jnp.log(x).sum(), jnp.array([1.0, -1.0]))
        >>> origin.primitive, origin.index, origin.cause
        ('log', (1,), 'log of a negative number')
    """
    # Python's numbers are static, which would hide that the NaN was an argument.
    is_bad = lambda leaf: isinstance(leaf, float) and not math.isfinite(leaf)
    if any(map(is_bad, jax.tree.leaves(args))):
        args = jax.tree.map(lambda leaf: jnp.asarray(leaf) if is_bad(leaf) else leaf, args)
    check_concrete(call := Call.of(fn, args), "find_nonfinite")
    watched = watched_outputs(call.outputs, ignore)
    outputs = call.execute()
    _ = call.graph  # while the device works
    if symptom := first_symptom(outputs, watched):
        del outputs  # The replay needs the room.
        return locate(with_weights(call, params_argnum, params), watched, symptom)
    check_checkable(call, watched)
    return None


def first_symptom(outputs: Sequence[Any], watched: dict[int, str]) -> NonFiniteOrigin | None:
    """The first bad output, as the answer to give if a replay does not fail."""
    for i, path in watched.items():
        if not arrays.all_finite(output := canonical(outputs[i])):
            found = _elements(output, arrays.nonfinite(output), 0)
            return NonFiniteOrigin("compiled", *causes.ONLY_COMPILED, **found, output=path)
    return None


def locate(call: Call, watched: dict[int, str], symptom: NonFiniteOrigin) -> NonFiniteOrigin:
    """Replays a call that is known to fail."""
    whole = {output: i for i in watched if (output := call.graph.whole_results[i])}
    if not (reached := _first_birth(call, whole, watched)):
        return symptom
    birth, output = reached
    if birth.account is None:
        cause, remedy = "the function returns it as it is", "ignore= an output that holds it."
        return dataclasses.replace(symptom, kind="constant", cause=cause, remedy=remedy)
    return dataclasses.replace(birth.account, output=watched[output])


def locate_within(call: Call, paths: Collection[Path]) -> NonFiniteOrigin | None:
    """The origin of a bad value in the results of these operations, wherever it goes from there."""
    nodes = call.graph.nodes
    results = {(p, i): 0 for p in paths if p in nodes for i in range(len(nodes[p].eqn.outvars))}
    reached = _first_birth(call, results, ())
    return reached[0].account if reached else None


def _first_birth(
    call: Call, whole: dict[tuple[Path, int], int], watched: Collection[int]
) -> tuple[Birth, int] | None:
    describe = functools.partial(_describe, call)

    def follow(**options: Any) -> tuple[Birth, int] | None:
        blame = Blame(describe, whole, **options)
        replay = Replay(call, blame)
        if not any(blame.is_settled for _ in replay):
            for i in watched:
                blame.note_output(replay.outputs[i], i)
        return blame.reached

    masks: set[Key] = set()
    while reached := follow(masks=masks):
        birth, _ = reached
        # An Inf that met another bad value may have been harmless by itself, as a mask is.
        if birth.met_another and not birth.is_nan and birth.key not in masks and not birth.is_mask:
            alone = follow(alone=birth.key)
            if not alone or alone[0].is_mask:
                masks.add(birth.key)
                continue
        return reached
    return None


def _describe(
    call: Call, step: HostStep | None, key: Key, operands: Sequence[Any], array: Any, bad: Any
) -> NonFiniteOrigin:
    if step is None:
        found, path = _elements(array, bad, 0), call.arguments[key[1]]
        return NonFiniteOrigin("argument", *causes.of_argument(array.dtype), **found, argument=path)
    found = _elements(array, bad, len(step.maps))
    number, name, layer, direction, iteration, source = step.fields()
    is_elementwise = name not in _MIXES and not compat.inner_jaxprs(step.node.eqn)
    shown = tuple(_operand(x, found, len(step.maps), is_elementwise) for x in operands)
    numbers = [operand.value for operand in shown]
    cause, remedy = causes.explain(
        name, numbers, found["value"], array.dtype, direction == "backward"
    )
    return NonFiniteOrigin(
        *("operation", cause, remedy),
        **found,
        number=number,
        primitive=name,
        layer=layer,
        direction=direction,
        iteration=iteration,
        source=source,
        stack=step.node.stack,
        operands=shown,
    )


def _elements(array: Any, bad: Any, depth: int) -> dict[str, Any]:
    index = arrays.first_index(bad)
    return {
        "dtype": str(array.dtype),
        "shape": tuple(array.shape[depth:]),
        "value": arrays.element(array, index),
        "count": int(bad.sum()),
        "index": index[depth:],
        "shard": index[:depth],
    }


def _operand(array: Any, found: dict[str, Any], depth: int, is_elementwise: bool) -> OperandValue:
    dtype, shape = getattr(array, "dtype", None), tuple(np.shape(array))[depth:]
    if not isinstance(dtype, np.dtype) or isinstance(array, jax.Ref) or dtype == jax.dtypes.float0:
        return OperandValue(str(dtype), shape, None, None)
    wide, xp = arrays.widened(array)
    sizes = zip(shape, found["shape"], strict=False)
    fits = len(shape) in (0, len(found["shape"])) and all(n in (1, m) for n, m in sizes)
    if is_elementwise and fits:
        index = tuple(min(i, n - 1) for i, n in zip(found["index"], shape, strict=False))
        return OperandValue(str(dtype), shape, arrays.element(wide, found["shard"] + index), None)
    amax = xp.max(xp.where(xp.isfinite(wide), abs(wide), 0), initial=0)
    return OperandValue(str(dtype), shape, None, float(amax))
