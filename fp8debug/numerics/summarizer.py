"""Plans the fewest passes that give a set of statistics, runs them, and reads their summary.

`measure` turns a tensor into one short int32 vector on the device. `read` turns that vector into
mergeable partials, on the device in float32 or on the host in float64.
"""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug.numerics import distribution, hadamard, recipes, rounding, shards
from fp8debug.numerics.partials import Partial
from fp8debug.numerics.recipes import AnyRecipe, Method, Recipe, Scheme
from fp8debug.numerics.statistics import Request
from fp8debug.numerics.view import View
from pallas_kernels import operations
from pallas_kernels.basis import UNCHANGED
from pallas_kernels.compat import usual_promotion
from pallas_kernels.dispatch import Implementation
from pallas_kernels.scaling import Quantizer
from pallas_kernels.summary import CENTRE, EXPONENT, WORD, Summarize, over_mesh
from pallas_kernels.terms import Elementwise, Term
from pallas_kernels.tile import Shape, Stack, covering, round_up

# A request, and the quantization that it is about. PROGRAM is one that the user's program makes.
PROGRAM = "program"
Item = tuple[Request, Method | str | None]


class Outcome(NamedTuple):
    """What a quantization that is not ours did to a tensor."""

    restored: jax.Array
    scale_inv: jax.Array
    clipped: jax.Array | None = None


class Source(NamedTuple):
    """The array that a pass reads: the tensor, its rotation, or something made from an outcome."""

    kind: str = "tensor"
    of: Method | str | None = None


# Where a term about someone else's quantization comes from.
_DERIVED: dict[str | Elementwise, tuple[str, str]] = {
    "underflows": ("lost", "nonzero"),
    "overflows": ("clipped", "nonzero"),
    "squared_error": ("error", "sum_squares"),
    "scale_min": ("scale_inv", "min"),
    "scale_max": ("scale_inv", "top"),
}


def method_for(
    request: Request, tensor: str, own: AnyRecipe, in_use: bool, stochastic: bool = False
) -> Method | None:
    """The quantization that a request is about, on a tensor whose own recipe is `own`."""
    if not request.needs_recipe:
        return None
    about = recipes.what_if(request.prefix, tensor, own, in_use) if request.prefix else own
    if request.columnwise and isinstance(about, Recipe) and about.blocks[0] is None:
        raise ValueError(
            f"{request.name}: {about.name} is the same in both orientations. Drop _columnwise."
        )
    if isinstance(about, Scheme) and not (
        set(request.definition.terms) <= {*_DERIVED, "sum_squares"} - {"overflows"}
    ):
        raise ValueError(
            f"{request.name} needs the element format, which the scheme {about.name} does not "
            "state. A scheme has underflows%, mse, sqnr_db, scale_inv_min and scale_inv_max."
        )
    method = recipes.method(about, tensor, request.columnwise, stochastic and not request.prefix)
    if isinstance(method.quantizer, Scheme) and request.base in ("subnormals%", "dead_blocks%"):
        raise ValueError(f"{about.name} has no {request.base} of the {tensor}. Use underflows%.")
    return method


def can_audit(request: Request) -> bool:
    """Whether the request can be answered for a quantization that the program makes itself."""
    return set(request.definition.terms) <= {*_DERIVED, "sum_squares"} and not request.columnwise


@dataclasses.dataclass(frozen=True)
class Summarizer:
    items: tuple[Item, ...]
    view: View
    shape: Shape  # of the whole tensor, over all shards
    impl: Implementation = "auto"
    is_backward: bool = False  # its amax crosses devices with those of the backward pass

    def _places(self, item: Item, name: str | Elementwise) -> list[tuple[Source, Term]]:
        """The passes that hold one of an item's terms."""
        request, method = item
        turn = self.view.is_stored_transposed  # Turning the blocks is free; the tensor, not.
        if isinstance(name, str) and name in distribution.ARRAYS:
            return [(Source(name), Term(name))]
        if name == "block_range":
            # Beyond the sizes that the kernels know, a block need not outgrow the tensor.
            fit = lambda b: tuple(
                s if s <= 128 else min(s, n) for s, n in zip(b, self.shape[1:], strict=True)
            )
            blocks: list[Any] = [fit(block)[:: -1 if turn else 1] for block in request.blocks]
            return [(Source(), Term(name, block)) for block in blocks]
        if method is None:
            return [(Source(), Term(name))]
        if isinstance(method, str) or isinstance(method.quantizer, Scheme):
            kind, term = _DERIVED.get(name, ("tensor", name))
            return [(Source(kind, method if name in _DERIVED else None), Term(term))]
        source = Source("rotated", method) if method.rotated else Source()
        quantizer = (method.T if turn else method).oriented
        return [(source, Term(name, None if name == "sum_squares" else quantizer))]

    @cached_property
    def passes(self) -> dict[Source, Any]:
        terms = collections.defaultdict(list)
        for item in self.items if 0 not in self.shape else ():
            for name in item[0].definition.terms:
                for source, term in self._places(item, name):
                    terms[source].append(term)
        return {
            source: distribution.ARRAYS[source.kind](self.view, self.shape)
            if source.kind in distribution.ARRAYS
            else Summarize.of(found)
            for source, found in terms.items()
        }

    @property
    def size(self) -> int:
        return sum(body.pooled_size for body in self.passes.values())

    @functools.partial(jax.jit, static_argnums=0)
    @usual_promotion()
    def measure(self, x: jax.Array, settings: jax.Array, own: Outcome | None = None) -> jax.Array:
        """`own` is what the program's own cast did to `x`, where an item is about that."""
        x, own = lax.stop_gradient((x, own))
        outcome = functools.cache(lambda method: self._by_scheme(x, method))
        parts = [jnp.zeros(0, jnp.int32)]
        for source, body in self.passes.items():
            if source.kind in distribution.ARRAYS:
                parts.append(body.measure(x))
            elif source.kind in ("tensor", "rotated"):
                parts.append(self._summarize(x, settings, self.view, body, source.of))
            else:
                seen = (x, self.view, own) if source.of == PROGRAM else outcome(source.of)
                array, view = _derive(source.kind, *seen)
                parts.append(self._summarize(array, settings, view, body, None))
        return jnp.concatenate(parts)

    def _by_scheme(self, x: jax.Array, method: Method) -> tuple[jax.Array, View, Outcome]:
        whole = shards.gather(self.view.matrices(shards.replicated(x)), self.view)
        data, scale_inv = rounding.by_scheme(whole, method)
        clipped = jnp.zeros(whole.shape, bool)  # Only a `GridScheme` is asked.
        outcome = Outcome(rounding.from_scheme(data, scale_inv, method), scale_inv, clipped)
        return whole, View.of(3, batch=[0]), outcome

    def _summarize(
        self, x: jax.Array, settings: jax.Array, view: View, body: Summarize, rotated: Any
    ) -> jax.Array:
        if view.is_stored_transposed:
            view, rotated = view.T, rotated and rotated.T
        basis = hadamard.basis(rotated) if rotated else UNCHANGED

        def local(matrices: Stack, settings: jax.Array, axes: shards.Axes) -> jax.Array:
            given = rounding.given(
                matrices, body.quantizers, settings, axes, self.impl, basis, self.is_backward
            )
            summary = operations.summarize(matrices, body, given, self.impl, basis)
            return body.merge(summary[None], over_mesh(axes)) if axes else summary

        block = covering([*body.blocks, basis.block])
        return shards.OnShards(local, view, block)(x, settings)

    def merge(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """The summary of two tensors of this shape, on the device."""
        both, parts, start = jnp.stack([a, b]), [a[:0]], 0
        for body in self.passes.values():
            parts.append(body.merge(both[:, start : start + body.pooled_size]))
            start += body.pooled_size
        return jnp.concatenate(parts)

    def read(self, summary: Any, xp: Any = np, runs: int = 1) -> dict[str, Partial]:
        """`runs` is how many tensors were merged into the summary."""
        if 0 in self.shape:
            return {request.name: Partial("empty") for request, _ in self.items}
        fields, start = {}, 0
        for source, body in self.passes.items():
            fields[source] = body.read(summary[start : start + body.pooled_size], xp)
            start += body.pooled_size
        with np.errstate(all="ignore"):
            return {
                request.name: request.definition.partial(
                    Totals(xp, fields, places, runs * elements, runs * blocks)
                )
                for (request, _), places, (elements, blocks) in self._readings
            }

    @cached_property
    def _readings(self) -> list[tuple[Item, dict[Any, Any], tuple[int, int]]]:
        places = lambda item: {name: self._places(item, name) for name in item[0].definition.terms}
        return [(item, places(item), self._extent(item[1])) for item in self.items]

    def _extent(self, method: Method | str | None) -> tuple[int, int]:
        """How many elements and blocks a quantization sees. Rotation fills its padding."""
        batch, rows, columns = self.shape
        if not isinstance(method, Method) or not isinstance(method.quantizer, Quantizer):
            return batch * rows * columns, 1
        rows = round_up(rows, hadamard.GROUP) if method.rotated else rows
        return batch * rows * columns, method.oriented.blocks_in((batch, rows, columns))


def _derive(kind: str, x: jax.Array, view: View, outcome: Any) -> tuple[jax.Array, View]:
    if kind == "scale_inv":
        scales = jnp.abs(outcome.scale_inv.astype(jnp.float32))
        return scales, dataclasses.replace(View.of(scales.ndim), row_mesh=sum(view.meshes, ()))
    if kind == "clipped":
        return outcome.clipped.astype(jnp.bfloat16), view
    x, restored = x.astype(jnp.float32), outcome.restored.astype(jnp.float32)
    if kind == "lost":
        return ((x != 0) & (restored == 0)).astype(jnp.bfloat16), view
    # Magnitudes, and then the sign, so that the subtraction cannot fuse with the scaling.
    return jnp.abs(restored) - jnp.where(restored < 0, -x, x), view


@dataclasses.dataclass(frozen=True)
class Totals:
    """The terms of one statistic, in NumPy's float64 or JAX's float32."""

    xp: Any
    fields: Mapping[Source, Mapping[Any, Any]]
    places: Mapping[str, Sequence[tuple[Source, Term]]]
    elements: int
    block_count: int

    def number(self, value: Any) -> Any:
        return np.float64(value) if self.xp is np else jnp.asarray(value, jnp.float32)

    @property
    def size(self) -> Any:
        return self.number(1.0 * self.elements)

    @property
    def blocks(self) -> Any:
        return self.number(1.0 * self.block_count)

    def as_float(self, key: Any) -> Any:
        return self.number(self.xp.asarray(key, np.int32).view(np.float32))

    def _get(self, name: str, field: Any = None) -> Any:
        source, term = self.places[name][0]
        return self.fields[source][field or term]

    def key(self, name: str) -> Any:
        """An extreme. Where it was taken in both orientations, the larger."""
        keys = (self.fields[source][term] for source, term in self.places[name])
        return functools.reduce(self.xp.maximum, keys)

    def count(self, name: str) -> Any:
        high, low = self._get(name)
        return self.number(high) * WORD + self.number(low)

    def sum(self, name: str) -> Any:
        return self.number(self._get(name))

    def unit(self, name: str) -> Any:
        return self.as_float(self._get(name, EXPONENT) << 23)

    def centre(self, name: str) -> Any:
        return self.number(self._get(name, CENTRE))

    def array(self, name: str) -> Any:
        return self.count(name) if name == "histogram" else self.number(self._get(name))
