"""Finds weights that are a quantized checkpoint's raw codes, and meet no scale in the program."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.compat import Arrays
from fp8debug.debug import arrays
from fp8debug.debug.diagnosis.gauge import Gauge
from fp8debug.debug.diagnosis.readings import Readings
from fp8debug.debug.diagnosis.words import finding
from fp8debug.findings import Finding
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
_SAMPLE = 64
_PLAUSIBLE = 8  # a factor that brings the codes under this is taken for their scale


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
        return [(gauge, float(size)) for gauge in self.factors for size in readings.gauges[gauge]]

    def is_scaled(self, readings: Readings) -> bool:
        plausible = min(_PLAUSIBLE / self.amax, 0.9)
        return any(
            size < (1 if g in self.stored else plausible) for g, size in self.sizes(readings)
        )

    def magnification(self, readings: Readings) -> float:
        """By how much a stored scale makes the codes larger still."""
        return max((size for g, size in self.sizes(readings) if g in self.stored), default=1)


def find_codes(call: Call) -> Iterator[Codes]:
    graph = call.graph
    given = {(ARGUMENT, i): call.inputs[i] for i in sorted(call.parameters.by_input)}
    for source, array in (given | graph.constants).items():
        if not (amax := _largest_code(array)):
            continue
        scaled = _forward(graph, {source}, _SCALING)
        products = sorted(p for p in call.graph.users_of(scaled) if _is_plain_product(graph, p))
        if not products and source[0] == ARGUMENT:
            products = _lookups(graph, scaled)
        if not products:
            continue
        after = scaled | _forward(graph, set(products), _SUMMED)
        after |= _rescaled(graph, after)
        later = [
            (p, i)
            for p, i in _factors(graph, call.graph.users_of(after))
            if not graph.nodes[p].operands[i] & after
        ]
        # The scale may also be folded into the other operand.
        inputs = {source for path in products for source in graph.nodes[path].sources} - scaled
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
    if not is_real or array.ndim < 2 or array.size < _SAMPLE:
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
    own = np.asarray(arrays.local(part)[0].reshape(-1)[:_SAMPLE], np.float32)
    return from_each_process(own, devices_of(array))[0]


def _forward(graph: Graph, sources: set[Path], names: frozenset[str]) -> set[Path]:
    users = (user for source in sources for user in graph.users[source])
    return sources | graph.downstream(
        users, lambda p: graph.nodes[p].name in names and p not in graph.transposed
    )


def _rescaled(graph: Graph, values: set[Path]) -> set[Path]:
    """What becomes of the values under one stored scale after another."""

    def is_rescaling(path: Path) -> bool:
        is_scaled = any(_is_stored(graph, *factor) for factor in _factors(graph, {path}))
        return is_scaled or (graph.nodes[path].name in _SUMMED and path not in graph.transposed)

    return graph.downstream((user for path in values for user in graph.users[path]), is_rescaling)


def _behind(graph: Graph, sources: set[Path] | frozenset[Path]) -> set[Path]:
    """Where values come from, seen through changes of layout and dtype."""
    views = graph.upstream(sources, lambda path: graph.nodes[path].name in primitives.PARTS)
    return {*sources, *(source for path in views for source in graph.nodes[path].sources)} - views


def _is_plain_product(graph: Graph, path: Path) -> bool:
    node = graph.nodes[path]
    takes_scales = any(is_float(atom.aval) for atom in node.eqn.invars[2:])
    return node.name in primitives.MATMULS and not takes_scales and not node.is_transposed


def _lookups(graph: Graph, scaled: set[Path]) -> list[Path]:
    """Where an embedding's rows are picked. A table that stays in integers is no embedding."""
    nodes = {path: graph.nodes[path] for path in scaled if path in graph.nodes}
    is_real = any(node.floats for node in nodes.values())
    return sorted(path for path, node in nodes.items() if is_real and node.name == "gather")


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


def dropped_scales(call: Call, weights: Sequence[Codes], readings: Readings) -> Iterator[Finding]:
    if not (bare := [codes for codes in weights if not codes.is_scaled(readings)]):
        return
    first, *rest = bare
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
    yield finding(
        "dropped_scale",
        title,
        f"Every element is a value of {first.dtype}, and the largest is exactly {first.amax:g}, "
        f"as in the raw codes of a quantized checkpoint. {use}",
        remedy,
        source=call.graph.nodes[first.use].source,
        argument=first.argument,
        layer=call.layer(first.use),
        stat="share of elements",
        size=1.0,
        others=[(codes.argument or "a closed-over array", 1.0) for codes in rest],
    )
