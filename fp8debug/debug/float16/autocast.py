"""`autocast`: the same function with its matmuls in 16 bits, and the casts put into its graph.

Matmuls cast their operands down. Reductions, norms, softmax, phases and whatever is kept cast
theirs up. Any other operation takes the widest dtype among its computed operands, to which
arguments and constants adapt. Loops, branches and the function itself keep the dtypes at their
boundaries.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray, Tracer
from jax.typing import DTypeLike

from fp8debug.compat import Arrays, Atom, Eqn
from fp8debug.debug.calls import check_checkable, pattern, with_weights
from fp8debug.debug.float16 import roles
from fp8debug.debug.float16.range_report import RangeReport
from fp8debug.debug.float16.ranges import census
from fp8debug.messages import nearest
from fp8debug.numerics import measures
from fp8debug.numerics.arguments import float_dtype
from fp8debug.program.call import Call
from fp8debug.program.ir import containers, retype
from fp8debug.program.ir.containers import Control, Path
from fp8debug.program.ir.dtypes import is_float
from fp8debug.program.ir.flow import Flow, Frame, Scope
from fp8debug.program.ir.primitives import MATMULS, Nature, named
from fp8debug.program.ir.tracing import is_ref
from fp8debug.program.matmuls.forms import FORMS
from fp8debug.program.matmuls.parameters import Argnums
from fp8debug.program.processes import in_step, on_host
from fp8debug.program.rewrite import Rule, Step, rewrite

T = TypeVar("T")
Keep = RangeReport | str
_FLOAT32 = np.dtype(np.float32)
# They cost little range or precision. Whatever else computes on floats does so in float32.
_FOLLOWS = named(
    *(Nature.TAG, Nature.LAYOUT, Nature.MOVE, Nature.ADD, Nature.SCALE, Nature.SIGN, Nature.CLIP),
    *(Nature.ROUND, Nature.SATURATE, Nature.TEST, Nature.EXTREME, Nature.ORDER),
    *(Nature.GATHER_SHARDS, Nature.EXCHANGE_SHARDS),
)


def autocast(
    fn: Callable[..., T],
    dtype: DTypeLike = jnp.float16,
    keep: Keep | Sequence[Keep] | None = None,
    *,
    margin: float = 1.01,
    params_argnum: Argnums | None = 0,
    params: object = None,
) -> Callable[..., T]:
    """Makes a function compute in 16 bits where that is safe.

    Matmuls run in `dtype`. Sums, norms, softmax, exponentials and the angles of sines run in
    float32, and other arithmetic follows its operands.

    An angle takes in its positions or timesteps and the matmuls that project them, but no hidden
    layer. These keep their own dtype: whatever depends on arguments alone, an optimizer after a
    backward pass, what a loop or a branch carries, a custom derivative's rule, and its function
    unless that holds a matmul.

    A report also keeps each matmul that reads a value which would overflow, and in a scan it keeps
    an operation for every iteration. A layer is kept with what follows it, up to the next matmul.

    Args:
        fn: The function. It is traced again at each call, so put `jax.jit` around the result.
        dtype: float16 or bfloat16.
        keep: What else stays in float32. A report from `check_range` keeps the operations that
            would overflow. A string is a primitive's name, or else a regular expression for
            layers. A sequence joins these.
        margin: How many times larger than in the report the values may grow, and still fit.
        params_argnum: Which arguments hold the weights, after which layers are named, as in
            `fd.sites`.
        params: The weights themselves, if the function closes over them.

    Returns:
        A function with the argument and result dtypes of `fn`. It works under `jit`, `grad` and
        `vmap`.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> model, w = lambda w, x: (x @ w) @ w.T, jnp.full((1, 1), 300.0)
        >>> fd.autocast(model, jnp.float16)(w, jnp.ones((1, 1))).item()
        inf
        >>> fd.autocast(model, jnp.float16, keep="dot_general")(w, jnp.ones((1, 1))).item()
        90000.0
    """
    if (narrow := float_dtype(dtype)).itemsize != 2:
        raise ValueError(
            f"autocast takes float16 or bfloat16, not {narrow}. Narrower formats need scales: "
            "use fd.Quantize."
        )
    items = [] if keep is None else [keep] if isinstance(keep, Keep) else keep
    if not isinstance(items, Sequence) or not all(isinstance(item, Keep) for item in items):
        raise TypeError(f"keep takes reports from check_range and strings, not {keep!r}.")
    if not margin >= 1:
        raise ValueError(f"margin must be 1 or more, not {margin!r}.")

    @functools.wraps(fn, updated=())
    def narrowed(*args: object, **kwargs: object) -> T:
        check_checkable(call := with_weights(Call.of(fn, args, kwargs), params_argnum, params))
        policy = _Policy(call, narrow, items, margin)
        policy.run(call.jaxpr, [_Operand.of(aval, adapts=True) for aval in call.jaxpr.in_avals])
        outputs, _ = rewrite(call, _Casting(policy.dtypes))
        return cast(T, call.signature.finish(retype.as_traced(outputs, call.jaxpr.jaxpr.outvars)))

    return narrowed


class _Casting(Rule[jax.Array, Step[None]]):
    def __init__(self, dtypes: Mapping[Path, np.dtype | None]) -> None:
        self.paths = self.dtypes = dtypes

    def constant(self, array: jax.Array) -> jax.Array:
        return array if is_ref(array) else jnp.asarray(array)

    def as_traced(self, values: Arrays, atoms: Sequence[Atom]) -> Arrays:
        return retype.as_traced(values, atoms)

    def apply(self, step: Step[None], inputs: Arrays) -> Arrays:
        if (dtype := self.dtypes[step.path]) is None:
            return in_step(step.run(self.as_traced(inputs, step.eqn.invars)))
        return in_step(retype.bind_as(step.eqn, inputs, dtype))


class _Operand(NamedTuple):
    dtype: np.dtype | None  # None unless it holds floats
    adapts: bool  # made from arguments and constants that fit, so it may be cast down

    @classmethod
    def of(cls, aval: ShapedArray, adapts: bool, dtype: np.dtype | None = None) -> Self:
        """A value of the traced type, unless it is computed in `dtype`."""
        return cls((dtype or aval.dtype) if is_float(aval) else None, adapts)


class _Policy(Flow[_Operand]):
    """Finds `dtypes`: what each operation computes in, or None for what it was traced in."""

    def __init__(self, call: Call, narrow: np.dtype, keep: Sequence[Keep], margin: float) -> None:
        self.graph, self.matmuls, self.narrow = call.graph, call.matmuls.of_weights, narrow
        self.dtypes: dict[Path, np.dtype | None] = {}
        self.large: set[Path] = set()  # their results do not fit, so no matmul may cast them down
        self.kept = set(roles.roles(self.graph))
        self.phases = roles.phases(self.graph)
        for item in keep:
            if isinstance(item, str):
                self.keep_named(item, call)
            else:
                self.keep_measured(item, margin)
        # An optimizer's small updates would be lost in 16 bits.
        self.untouched = self.graph.downstream(self.graph.transposed) - self.graph.transposed

    def keep_named(self, text: str, call: Call) -> None:
        found = self.graph.named({text})
        search = pattern("keep", text).search
        names = lambda m: [m.layer(), *map(m.layer, m.iterations())]
        sites = {path for path, m in self.matmuls.items() if any(map(search, names(m)))}
        if not found and not sites:
            known = [*call.matmuls.layers, *(node.name for node in self.graph.nodes.values())]
            raise ValueError(f"keep={text!r} names no layer or primitive. {nearest(text, known)}")
        self.kept |= found or {p for p, gemm in call.latest_gemm.items() if gemm.path in sites}

    def keep_measured(self, report: RangeReport, margin: float) -> None:
        paths = {tag: path for path, tag in roles.tags(self.graph).items()}
        forward = lambda counts: [count for count in counts if count[0][1] == "forward"]
        if forward(report.census) != forward(census(paths)):
            raise ValueError(
                "The report in keep= was measured on another function: their operations differ. "
                "Run check_range on this function, or on jax.grad of it."
            )
        for op in report.ops:
            tag, _, operand = op.key
            if op.amax * margin > float(jnp.finfo(self.narrow).max) and tag in paths:
                self.kept.add(paths[tag])
                self.large |= {paths[tag]} if operand < 0 else set()

    def constant(self, value: jax.Array) -> _Operand:
        if isinstance(value, Tracer) or not is_float(aval := jax.typeof(value)):
            return _Operand.of(jax.typeof(value), adapts=True)
        info, amax = jnp.finfo(self.narrow), float(measures.amax(np.asarray(on_host(value), float)))
        return _Operand.of(aval, not amax or float(info.smallest_normal) <= amax <= float(info.max))

    def operation(self, scope: Scope, inputs: list[_Operand]) -> list[_Operand]:
        self.dtypes[scope.path], adapts = self.choose(scope.eqn, inputs, scope.path)
        dtype = None if retype.is_fixed(scope.eqn) else self.dtypes[scope.path]
        return [_Operand.of(var.aval, adapts, dtype) for var in scope.eqn.outvars]

    def through(self, scope: Scope, inputs: list[_Operand]) -> list[_Operand]:
        """A function with a derivative of its own and no matmul, such as a ReLU, stays as it is."""
        is_custom = containers.control_of(scope.eqn) is Control.CUSTOM
        if not is_custom or any(e.primitive.name in MATMULS for e in containers.inside(scope.eqn)):
            return super().through(scope, inputs)
        self.dtypes[scope.path], adapts = None, all(x.adapts for x in inputs if x.dtype)
        return [_Operand.of(var.aval, adapts) for var in scope.eqn.outvars]

    def enter(
        self, fact: _Operand, frame: Frame, position: int, inputs: list[_Operand]
    ) -> _Operand:
        if frame.control is Control.CALL:
            return fact
        adapts = fact.adapts and position not in frame.body.carry
        return _Operand.of(frame.body.jaxpr.in_avals[position], adapts)

    def leave(self, fact: _Operand, frame: Frame, position: int) -> _Operand:
        traced = _Operand.of(frame.body.jaxpr.out_avals[position], adapts=False)
        return fact if frame.control is Control.CALL else traced

    def choose(self, eqn: Eqn, inputs: list[_Operand], path: Path) -> tuple[np.dtype | None, bool]:
        """The dtype to compute in, or None for that of the trace; and whether the result adapts."""
        name = eqn.primitive.name
        floats = [x for x in inputs if x.dtype]
        sizes = {dtype.itemsize for dtype in self.graph.nodes[path].floats}
        adapts = all(x.adapts for x in floats)
        is_kept = path in self.kept
        if is_kept and not floats and sizes == {4}:  # an integer that would not fit, as a float
            return None, False
        if not floats or not sizes <= {2, 4} or path in self.untouched:  # FP8 and float64 are meant
            return None, adapts
        if path in self.phases and not is_kept:
            return (None, True) if adapts else (_FLOAT32, False)
        if self.is_gemm(eqn, path):
            is_kept = is_kept or bool(self.graph.nodes[path].sources & self.large)
            return _FLOAT32 if is_kept else self.narrow, False
        if is_kept:
            return _FLOAT32, False
        if adapts:
            return None, True
        if name == "convert_element_type":
            target = jnp.dtype(eqn.params["new_dtype"])
            if jnp.issubdtype(target, jnp.floating) and target.itemsize == 2:
                return self.narrow, False
            if sizes != {4} or target != _FLOAT32:  # more than a change of weak type
                return None, False
        elif name not in _FOLLOWS:
            return _FLOAT32, False
        is_narrow = all(x.adapts or x.dtype == self.narrow for x in floats)
        return self.narrow if is_narrow else _FLOAT32, False

    def is_gemm(self, eqn: Eqn, path: Path) -> bool:
        """A product that sums nothing is none, unless it is the derivative of one that does."""
        if eqn.primitive.name != "dot_general" or path in self.matmuls:
            return eqn.primitive.name in MATMULS
        form = FORMS["dot_general"](eqn)
        return bool(form and form.contracts)
