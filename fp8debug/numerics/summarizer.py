"""Plans the fewest passes that give a set of statistics, runs them, and reads their summary.

`measure` turns a tensor into one short int32 vector on the device. `read` turns that vector into
mergeable partials, on the device in float32 or on the host in float64.
"""

import collections
import dataclasses
import functools
import itertools
from functools import cached_property
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug.numerics import distribution, hadamard, recipes, rounding, shards
from fp8debug.numerics.measures import Array
from fp8debug.numerics.partials import Partial
from fp8debug.numerics.recipes import AnyRecipe, Method, Recipe, Scheme
from fp8debug.numerics.statistics import Definition, Places, Request, TermName, Totals
from fp8debug.numerics.view import View
from pallas_kernels import operations
from pallas_kernels.basis import UNCHANGED
from pallas_kernels.compat import usual_promotion
from pallas_kernels.dispatch import Implementation
from pallas_kernels.pooling import Across
from pallas_kernels.summary import Summarize
from pallas_kernels.terms import Elementwise, Term
from pallas_kernels.tile import Shape, Stack, covering, round_up

# A request, and the quantization that it is about. PROGRAM is one that the user's program makes.
PROGRAM = "program"
Item = tuple[Request, Method | str | None]
Pass = Summarize | distribution.Histogram | distribution.Channels


class Outcome(NamedTuple):
    """What a quantization that is not ours did to a tensor."""

    restored: jax.Array
    scale_inv: jax.Array
    clipped: jax.Array | None = None


class Source(NamedTuple):
    """The array that a pass reads: the tensor, its rotation, or something made from an outcome."""

    kind: TermName = "tensor"
    of: Method | str | None = None


_OF_TENSOR = ("sum_squares", "top")  # Such terms of a quantization are about its input alone.
# Where a term about someone else's quantization comes from.
_DERIVED: dict[TermName, tuple[str, str]] = {
    "underflows": ("lost", "nonzero"),
    "overflows": ("clipped", "nonzero"),
    "squared_error": ("error", "sum_squares"),
    "scale_min": ("scale_inv", "min"),
    "scale_max": ("scale_inv", "top"),
}
_OF_OUTCOME = {*_DERIVED, *_OF_TENSOR}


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
    named = {term for term in request.definition.terms if isinstance(term, str)}
    if isinstance(about, Scheme) and not named <= _OF_OUTCOME - {"overflows"}:
        raise ValueError(
            f"{request.name} needs the element format, which the scheme {about.name} does not "
            "state. A scheme has underflows%, mse, sqnr_db, scale_inv_min and scale_inv_max."
        )
    method = recipes.method(about, tensor, request.columnwise, stochastic and not request.prefix)
    if not method.kernel and not named <= _OF_OUTCOME:
        raise ValueError(f"{about.name} has no {request.base} of the {tensor}. Use underflows%.")
    return method


def can_audit(request: Request) -> bool:
    """Whether the request can be answered for a quantization that the program makes itself."""
    return set(request.definition.terms) <= _OF_OUTCOME and not request.columnwise


@dataclasses.dataclass(frozen=True)
class Summarizer:
    items: tuple[Item, ...]
    view: View
    shape: Shape  # of the whole tensor, over all shards
    impl: Implementation = "auto"
    is_backward: bool = False  # its amax crosses devices with those of the backward pass

    def _places(
        self, request: Request, method: Method | str | None, name: TermName
    ) -> list[tuple[Source, Term]]:
        """The passes that hold one of a request's terms."""
        turn = self.view.is_stored_transposed  # Turning the blocks is free; the tensor, not.
        if isinstance(name, str) and name in distribution.ARRAYS:
            return [(Source(name), Term(name))]
        if name == "block_range":
            # Beyond the sizes that the kernels know, a block need not outgrow the tensor.
            fit = lambda side, axis: side if side <= 128 else min(side, self.shape[axis])
            blocks = [(fit(rows, 1), fit(columns, 2)) for rows, columns in request.blocks]
            return [(Source(), Term(name, (c, r) if turn else (r, c))) for r, c in blocks]
        if method is None:
            return [(Source(), Term(name))]
        if isinstance(method, str) or not method.kernel:
            if isinstance(name, Elementwise):
                return [
                    (Source(name, method), Term("nonzero" if name.how == "count" else name.how))
                ]
            kind, term = _DERIVED.get(name, ("tensor", name))
            return [(Source(kind, method if name in _DERIVED else None), Term(term))]
        source = Source("rotated", method) if method.rotated else Source()
        quantizer = (method.T if turn else method).oriented
        return [(source, Term(name, None if name in _OF_TENSOR else quantizer))]

    @cached_property
    def passes(self) -> dict[Source, Pass]:
        terms = collections.defaultdict(list)
        for request, method in self.items if 0 not in self.shape else ():
            for name in request.definition.terms:
                for source, term in self._places(request, method, name):
                    terms[source].append(term)
        return {
            source: distribution.ARRAYS[source.kind](self.view, self.shape)
            if source.kind in distribution.ARRAYS
            else Summarize.of(found)
            for source, found in terms.items()
        }

    @cached_property
    def _parts(self) -> list[tuple[Pass, slice]]:
        """Each pass, and where its part of a summary lies."""
        ends = itertools.accumulate(body.pooled_size for body in self.passes.values())
        pairs = zip(self.passes.values(), ends, strict=True)
        return [(body, slice(end - body.pooled_size, end)) for body, end in pairs]

    @property
    def size(self) -> int:
        return sum(body.pooled_size for body in self.passes.values())

    @functools.partial(jax.jit, static_argnums=0)
    @usual_promotion()
    def measure(self, x: jax.Array, settings: jax.Array, own: Outcome | None = None) -> jax.Array:
        """`own` is what the program's own cast did to `x`, where an item is about that."""
        x, own = lax.stop_gradient((x, own))
        outcome = functools.cache(lambda method: self._outcome(x, method))
        parts = [jnp.zeros(0, jnp.int32)]
        for source, body in self.passes.items():
            if not isinstance(body, Summarize):
                parts.append(body.measure(x))
            elif source.kind in ("tensor", "rotated"):
                assert not isinstance(source.of, str)
                parts.append(self._summarize(x, settings, self.view, body, source.of))
            else:
                seen = (x, self.view, own) if own and source.of == PROGRAM else outcome(source.of)
                array, view = _derive(source.kind, *seen)
                parts.append(self._summarize(array, settings, view, body, None))
        return jnp.concatenate(parts)

    def _outcome(self, x: jax.Array, method: Method) -> tuple[jax.Array, View, Outcome]:
        whole = shards.gather(self.view.matrices(shards.replicated(x)), self.view)
        codes = rounding.to_codes(whole, method)
        # Nothing else of a grid clips, and a scheme is not asked.
        clipped = jnp.abs(whole) > (getattr(method.quantizer, "fixed_range", None) or jnp.inf)
        outcome = Outcome(rounding.from_codes(codes, method), codes.scale_inv, clipped)
        return whole, View.of(3, batch=[0]), outcome

    def _summarize(
        self, x: jax.Array, settings: jax.Array, view: View, body: Summarize, rotated: Method | None
    ) -> jax.Array:
        if view.is_stored_transposed:
            view, rotated = view.T, rotated and rotated.T
        basis = hadamard.basis(rotated) if rotated else UNCHANGED

        def local(matrices: Stack, settings: jax.Array, axes: shards.Axes) -> jax.Array:
            how = self.impl, basis, self.is_backward
            if not axes:
                given = rounding.from_amax(None, body.quantizers, settings)
                return operations.summarize(matrices, body, given, *how)
            given = rounding.given(matrices, body.quantizers, settings, axes, *how)
            summary = operations.summarize(matrices, body, given, *how)
            return body.merge(summary[None], Across(axes), is_one_tensor=True)

        block = covering([*body.blocks, basis.block])
        return shards.OnShards(local, view, block)(x, settings)

    def merge(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """The summary of two tensors of this shape, on the device."""
        both = jnp.stack([a, b])
        return jnp.concatenate([a[:0], *(body.merge(both[:, part]) for body, part in self._parts)])

    def read(
        self, summary: Array, xp: ModuleType = np, runs: int | jax.Array = 1
    ) -> dict[str, Partial]:
        """`runs` is how many tensors were merged into the summary."""
        if 0 in self.shape:
            return {request.name: Partial("empty") for request, _ in self.items}
        found, partials = [body.read(summary[part], xp) for body, part in self._parts], {}
        number = np.float64 if xp is np else jnp.float32
        with np.errstate(all="ignore"):
            for name, definition, places, extent in self._readings:
                totals = Totals(xp, found, places, *(number(1.0 * runs * n) for n in extent))
                partials[name] = Partial(definition.kind, tuple(definition.values(totals)))
        return partials

    @cached_property
    def _readings(self) -> list[tuple[str, Definition, Places, tuple[int, int]]]:
        """All that reading needs of each item, found once: it is done at every logged step."""
        readings, sources = [], list(self.passes)
        for request, method in self.items:
            places = {
                name: [(sources.index(s), term) for s, term in self._places(request, method, name)]
                for name in request.definition.terms
            }
            readings.append((request.name, request.definition, places, self._extent(method)))
        return readings

    def _extent(self, method: Method | str | None) -> tuple[int, int]:
        """How many elements and blocks a quantization sees. Rotation fills its padding."""
        batch, rows, columns = self.shape
        if not isinstance(method, Method) or not method.kernel:
            return batch * rows * columns, 1
        rows = round_up(rows, hadamard.GROUP) if method.rotated else rows
        return batch * rows * columns, method.oriented.blocks_in((batch, rows, columns))


def _derive(kind: TermName, x: jax.Array, view: View, outcome: Outcome) -> tuple[jax.Array, View]:
    if kind == "scale_inv":
        scales = jnp.abs(outcome.scale_inv.astype(jnp.float32))
        return scales, dataclasses.replace(View.of(scales.ndim), row_mesh=sum(view.meshes, ()))
    if kind == "clipped":
        assert outcome.clipped is not None
        return outcome.clipped.astype(jnp.bfloat16), view
    x, restored = x.astype(jnp.float32), outcome.restored.astype(jnp.float32)
    if isinstance(kind, Elementwise):
        return kind.function(x, restored).astype(jnp.float32), view
    if kind == "lost":
        return ((x != 0) & (restored == 0)).astype(jnp.bfloat16), view
    # Magnitudes, and then the sign, so that the subtraction cannot fuse with the scaling.
    return jnp.abs(restored) - jnp.where(restored < 0, -x, x), view
