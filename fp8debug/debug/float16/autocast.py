"""`autocast`: the same function with its matmuls in 16 bits, and the casts put into its graph.

Matmuls cast their operands down. Reductions, norms, softmax, phases and whatever is kept cast
theirs up. Any other operation takes the widest dtype among its computed operands, to which
arguments and constants adapt. Loops, branches and the function itself keep the dtypes at their
boundaries.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import DTypeLike

from fp8debug import compat
from fp8debug.compat import Eqn, Jaxpr
from fp8debug.debug.checkable import check_checkable
from fp8debug.debug.float16 import roles
from fp8debug.debug.float16.range_report import RangeReport
from fp8debug.debug.float16.ranges import census
from fp8debug.messages import nearest
from fp8debug.numerics.arguments import float_dtype
from fp8debug.program.ir import retype, values, walker
from fp8debug.program.ir.primitives import MATMULS, Nature, named
from fp8debug.program.ir.tracing import trace
from fp8debug.program.ir.walker import Control, Path
from fp8debug.program.matmuls.forms import FORMS
from fp8debug.program.matmuls.leaves import Argnums
from fp8debug.program.stepping import Subject

Keep = RangeReport | str
_FLOAT32 = np.dtype(np.float32)
# They cost little range or precision. Whatever else computes on floats does so in float32.
_FOLLOWS = named(
    *(Nature.TAG, Nature.LAYOUT, Nature.MOVE, Nature.ADD, Nature.SCALE, Nature.SIGN, Nature.CLIP),
    *(Nature.ROUND, Nature.SATURATE, Nature.TEST, Nature.EXTREME, Nature.ORDER),
    *(Nature.GATHER_SHARDS, Nature.EXCHANGE_SHARDS),
)


def autocast(
    fn: Callable[..., Any],
    dtype: DTypeLike = jnp.float16,
    keep: Keep | Sequence[Keep] | None = None,
    *,
    margin: float = 1.01,
    params_argnum: Argnums | None = 0,
    params: Any = None,
) -> Callable[..., Any]:
    """Makes a function compute in 16 bits where that is safe.

    Matmuls run in `dtype`. Sums, norms, softmax, exponentials and the angles of sines run in
    float32, and other arithmetic follows its operands.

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
    def cast(*args: Any, **kwargs: Any) -> Any:
        program = trace(fn, args, kwargs)
        subject = Subject.of(program, params_argnum, params)
        check_checkable(program.jaxpr, subject.graph)
        caster = _Caster(subject, narrow, items, margin)
        inputs = [_Operand(jnp.asarray(array)) for array in program.inputs]
        return program.finish(caster.bounded(program.jaxpr, inputs, ()))

    return cast


class _Operand(NamedTuple):
    array: Any
    adapts: bool = True  # made from arguments and constants that fit, so it may be cast down
    site: Path = ()  # the latest site upstream


class _Caster:
    def __init__(
        self, subject: Subject, narrow: np.dtype, keep: Sequence[Keep], margin: float
    ) -> None:
        self.graph, self.matmuls, self.narrow = subject.graph, subject.matmuls, narrow
        self.large: set[Path] = set()  # their results do not fit, so no matmul may cast them down
        self.kept = set(roles.roles(self.graph))
        self.phases = roles.phases(self.graph)
        self.kept_sites: set[Path] = set()
        for item in keep:
            if isinstance(item, str):
                self.keep_named(item, subject.layers)
            else:
                self.keep_measured(item, margin)
        # An optimizer's small updates would be lost in 16 bits.
        self.untouched = self.graph.downstream(self.graph.transposed) - self.graph.transposed

    def keep_named(self, text: str, layers: list[str]) -> None:
        found = {path for path, node in self.graph.nodes.items() if node.name == text}
        search = values.pattern("keep", text).search
        names = lambda m: [m.layer(), *map(m.layer, m.iterations())]
        sites = {path for path, m in self.matmuls.items() if any(map(search, names(m)))}
        if not found and not sites:
            known = [*layers, *(node.name for node in self.graph.nodes.values())]
            raise ValueError(f"keep={text!r} names no layer or primitive. {nearest(text, known)}")
        self.kept |= found
        self.kept_sites |= set() if found else sites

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

    def bounded(self, jaxpr: Jaxpr, inputs: Sequence[_Operand], path: Path) -> list[Any]:
        """A body's results, in the dtypes that it was traced with."""
        outputs = [value.array for value in self.body(jaxpr, inputs, path)]
        return retype.as_traced(outputs, jaxpr.jaxpr.outvars)

    def body(self, jaxpr: Jaxpr, inputs: Sequence[_Operand], path: Path) -> list[_Operand]:
        visit = lambda index, eqn, inputs: self.equation(eqn, inputs, (*path, index))
        return walker.walk(jaxpr, inputs, visit, self.constant)

    def constant(self, value: Any) -> _Operand:
        array = value if isinstance(value, jax.Array | jax.Ref) else jnp.asarray(value)
        if isinstance(value, Tracer) or not values.is_float(array):
            return _Operand(array)
        info, sizes = jnp.finfo(self.narrow), abs(np.asarray(values.on_host(value), float))
        amax = sizes[np.isfinite(sizes)].max(initial=0)
        return _Operand(array, not amax or float(info.smallest_normal) <= amax <= float(info.max))

    def equation(self, eqn: Eqn, inputs: list[_Operand], path: Path) -> list[_Operand]:
        if path in self.graph.containers:
            return self.container(eqn, inputs, path)
        site = path if path in self.matmuls else max((x.site for x in inputs), default=())
        arrays = [x.array for x in inputs]
        dtype, adapts = self.choose(eqn, inputs, path, site)
        if dtype is None:
            outputs = compat.bind(eqn, retype.as_traced(arrays, eqn.invars))
        else:
            outputs = retype.bind_as(eqn, arrays, dtype)
        return [_Operand(array, adapts, site) for array in values.in_step(outputs)]

    def choose(
        self, eqn: Eqn, inputs: list[_Operand], path: Path, site: Path
    ) -> tuple[np.dtype | None, bool]:
        """The dtype to compute in, or None for that of the trace; and whether the result adapts."""
        name = eqn.primitive.name
        floats = [x for x in inputs if values.is_float(x.array)]
        sizes = {dtype.itemsize for dtype in self.graph.nodes[path].floats}
        adapts = all(x.adapts for x in floats)
        is_kept = path in self.kept or site in self.kept_sites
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
        is_narrow = all(x.adapts or x.array.dtype == self.narrow for x in floats)
        return self.narrow if is_narrow else _FLOAT32, False

    def is_gemm(self, eqn: Eqn, path: Path) -> bool:
        """A product that sums nothing is none, unless it is the derivative of one that does."""
        if eqn.primitive.name != "dot_general" or path in self.matmuls:
            return eqn.primitive.name in MATMULS
        form = FORMS["dot_general"](eqn)
        return bool(form and form.contracts)

    def container(self, eqn: Eqn, inputs: list[_Operand], path: Path) -> list[_Operand]:
        container = walker.CONTAINERS[eqn.primitive.name]
        bodies, site = container.bodies(eqn), max((x.site for x in inputs), default=())
        if container.control is Control.CALL:
            inside: list[_Operand] = []

            def run_open(i: int, arrays: list[Any], lanes: Any) -> tuple[list[Any], Any]:
                given = [x._replace(array=array) for x, array in zip(inputs, arrays, strict=True)]
                inside[:] = self.body(bodies[i].jaxpr, given, (*path, i))
                return [x.array for x in inside], lanes

            arrays, _ = container.rebuild(eqn, run_open, [x.array for x in inputs], ())
            return [x._replace(array=array) for x, array in zip(inside, arrays, strict=True)]
        arrays = retype.as_traced([x.array for x in inputs], eqn.invars)
        within = [p for p in self.graph.nodes if p[: len(path)] == path]
        has_matmul = any(self.graph.nodes[p].name in MATMULS for p in within)
        if container.control is Control.CUSTOM and not has_matmul:  # such as a ReLU
            adapts = all(x.adapts for x in inputs if values.is_float(x.array))
            return [_Operand(array, adapts, site) for array in compat.bind(eqn, arrays)]

        def run(i: int, arrays: list[Any], lanes: Any) -> tuple[list[Any], Any]:
            body = bodies[i]
            adapts = [inputs[k].adapts and n not in body.carry for n, k in enumerate(body.inputs)]
            given = [_Operand(*pair, site) for pair in zip(arrays, adapts, strict=True)]
            return self.bounded(body.jaxpr, given, (*path, i)), lanes

        arrays, _ = container.rebuild(eqn, run, arrays, ())
        site = max([site, *(p for p in within if p in self.matmuls)])
        return [_Operand(array, False, site) for array in arrays]
