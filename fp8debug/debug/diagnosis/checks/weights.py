"""Weights that are a quantized checkpoint's raw codes, and meet no scale in the program."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.compat import Arrays
from fp8debug.debug import arrays
from fp8debug.debug.diagnosis import limits
from fp8debug.debug.diagnosis.checks import Check, Diagnosis
from fp8debug.debug.diagnosis.readings import Gauge, Readings
from fp8debug.findings import Finding, Occurrence
from fp8debug.program.call import Call
from fp8debug.program.ir import primitives
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import canonical, is_float, is_numeric
from fp8debug.program.ir.graph import ARGUMENT, Graph
from fp8debug.program.ir.primitives import Nature
from fp8debug.program.processes import devices_of, from_each_process, on_host

# A scale brings a tensor's largest magnitude to exactly the format's.
_FORMATS = {
    448: np.dtype(jnp.float8_e4m3fn),
    240: np.dtype(jnp.float8_e4m3fnuz),
    57344: np.dtype(jnp.float8_e5m2),
    127: np.dtype(jnp.int8),
    128: np.dtype(jnp.int8),
    6: np.dtype(jnp.float4_e2m1fn),
    7: np.dtype(jnp.int4),
    8: np.dtype(jnp.int4),
}
_SCALING = primitives.PARTS | primitives.named(Nature.SCALE)
_SUMMED = primitives.PARTS | primitives.named(Nature.SUM_SHARDS)


@dataclasses.dataclass(frozen=True)
class Codes:
    """A weight that holds nothing but values of `dtype`, up to its very largest."""

    argument: str | None  # None if it is closed over
    dtype: np.dtype
    amax: float
    use: Path  # its first matmul, or else its first lookup
    factors: tuple[Gauge, ...]  # the size of each factor that could be its scale
    stored: frozenset[Gauge]  # those of them that are arguments, and stand after the codes

    def sizes(self, readings: Readings) -> list[tuple[Gauge, float]]:
        return [(gauge, float(size)) for gauge in self.factors for size in readings[gauge]]

    def is_scaled(self, readings: Readings) -> bool:
        plausible = min(limits.SCALED_AMAX / self.amax, limits.SHRINKS)
        return any(
            size < (1 if g in self.stored else plausible) for g, size in self.sizes(readings)
        )

    def magnification(self, readings: Readings) -> float:
        """By how much a stored scale makes the codes larger still."""
        return max((size for g, size in self.sizes(readings) if g in self.stored), default=1)


def check(call: Call) -> Check:
    weights = list(_find_codes(call))

    def judge(readings: Readings, earlier: Diagnosis) -> Iterator[Finding]:
        if bare := [codes for codes in weights if not codes.is_scaled(readings)]:
            yield _finding(call, readings, *bare)

    return Check(judge, [gauge for codes in weights for gauge in codes.factors], order=20)


def _find_codes(call: Call) -> Iterator[Codes]:
    graph = call.graph
    given = {(ARGUMENT, i): call.inputs[i] for i in sorted(call.parameters.by_input)}
    for source, array in (given | graph.constants).items():
        if not (amax := _largest_code(array)):
            continue
        scaled = _forward(graph, {source}, _SCALING)
        products = sorted(p for p in graph.users_of(scaled) if _is_plain_product(graph, p))
        if not products and source[0] == ARGUMENT:
            products = _lookups(graph, scaled)
        if not products:
            continue
        after = scaled | _forward(graph, set(products), _SUMMED)
        after |= _rescaled(graph, after)
        factors = _factors(graph, graph.users_of(after))
        later = [(p, i) for p, i in factors if not graph.nodes[p].operands[i] & after]
        # The scale may also be folded into the other operand.
        inputs = graph.sources_of(products) - scaled
        earlier = [f for f in _factors(graph, _behind(graph, inputs)) if _is_stored(graph, *f)]
        gauges = {
            (p, i): Gauge(p, functools.partial(_read_factor, graph.nodes[p].name, i))
            for p, i in later + earlier
        }
        stored = frozenset(gauges[factor] for factor in later if _is_stored(graph, *factor))
        name = call.argument_behind(source)
        yield Codes(name, _FORMATS[amax], amax, products[0], tuple(gauges.values()), stored)


def _largest_code(array: jax.Array) -> int | None:
    is_real = is_numeric(array) and not jnp.iscomplexobj(array)
    if not is_real or array.ndim < 2 or array.size < limits.SAMPLE:
        return None

    def are_codes(part: np.ndarray, dtype: np.dtype) -> bool:
        with np.errstate(invalid="ignore"):
            return bool((part.astype(dtype).astype(np.float32) == part).all())

    # A glance at a few values rules out nearly every ordinary weight.
    sample = _sample(array)
    if not any(are_codes(sample, dtype) for dtype in _FORMATS.values()):
        return None
    whole = np.asarray(on_host(array)).astype(np.float32)
    amax = float(abs(whole).max())
    if amax not in _FORMATS or not are_codes(whole, dtype := _FORMATS[int(amax)]):
        return None
    # A table of small whole numbers could be anything.
    is_count = amax <= 8 and array.dtype != dtype and (whole == whole.round()).all()
    return None if is_count else int(amax)


def _sample(array: jax.Array) -> np.ndarray:
    """The start of the first shard, as the process that holds it reads it."""
    part = array.addressable_data(0) if isinstance(array, jax.Array) else canonical(array)
    own = np.asarray(arrays.local(part).reshape(-1)[: limits.SAMPLE], np.float32)
    return from_each_process(own, devices_of(array))[0]


def _forward(graph: Graph, sources: set[Path], names: frozenset[str]) -> set[Path]:
    return sources | graph.after(sources, graph.named(names) - graph.transposed)


def _rescaled(graph: Graph, values: set[Path]) -> set[Path]:
    """What becomes of the values under one stored scale after another."""

    def is_rescaling(path: Path) -> bool:
        is_scaled = any(_is_stored(graph, *factor) for factor in _factors(graph, {path}))
        return is_scaled or (graph.nodes[path].name in _SUMMED and path not in graph.transposed)

    return graph.after(values, is_rescaling)


def _behind(graph: Graph, sources: Iterable[Path]) -> set[Path]:
    """Where values come from, seen through changes of layout and dtype."""
    views = graph.upstream(sources, graph.named(primitives.PARTS))
    return graph.sources_of(views).union(sources) - views


def _is_plain_product(graph: Graph, path: Path) -> bool:
    node = graph.nodes[path]
    takes_scales = any(map(is_float, node.in_avals[2:]))
    return node.name in primitives.MATMULS and not takes_scales and not node.is_transposed


def _lookups(graph: Graph, scaled: set[Path]) -> list[Path]:
    """Where an embedding's rows are picked. A table that stays in integers is no embedding."""
    is_real = any(graph.nodes[path].floats for path in scaled if path in graph.nodes)
    return sorted(scaled & graph.named({"gather"})) if is_real else []


def _factors(graph: Graph, paths: set[Path]) -> list[tuple[Path, int]]:
    operands = {"mul": (0, 1), "div": (1,)}
    forward = sorted(p for p in paths if p in graph.nodes and p not in graph.backward)
    return [(path, i) for path in forward for i in operands.get(graph.nodes[path].name, ())]


def _is_stored(graph: Graph, path: Path, operand: int) -> bool:
    origins = _behind(graph, graph.nodes[path].operands[operand])
    return bool(origins) and origins.isdisjoint(graph.nodes)


def _read_factor(name: str, operand: int, inputs: Arrays, outputs: Arrays) -> jax.Array:
    size = abs(jnp.asarray(inputs[operand], jnp.float32))
    return 1 / size.min() if name == "div" else size.max()


def _finding(call: Call, readings: Readings, first: Codes, *rest: Codes) -> Finding:
    title = "A quantized weight has lost its scale"
    use = "It is used as it is: no scale is applied before this line or after it."
    remedy = (
        "Multiply the codes by their scale. Check that the loader reads the checkpoint's scale "
        "tensors (such as weight_scale or weight_scale_inv) for these layers."
    )
    if (magnification := first.magnification(readings)) > 1:
        title = "A quantized weight has its scale upside down"
        use = f"Its scale makes it larger still, by up to {magnification:.3g} times."
        remedy = "Check whether the checkpoint holds the scale or its inverse."
    others = (codes.argument or "a closed-over array" for codes in rest)
    return Finding(
        kind="dropped_scale",
        title=title,
        detail=f"Every element is a value of {first.dtype}, and the largest is exactly "
        f"{first.amax:g}, as in the raw codes of a quantized checkpoint. {use}",
        remedy=remedy,
        source=call.graph.nodes[first.use].source,
        argument=first.argument,
        layer=call.layer(first.use),
        stat="share of elements",
        size=1.0,
        others=tuple(Occurrence(argument=name, size=1.0) for name in others),
    )
