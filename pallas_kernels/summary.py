"""The tile body that computes any set of terms in one pass, and the merging of its results.

Sums are kept in units of a power of two near the largest magnitude seen, so squares neither
overflow nor vanish. Moments are taken about a centre near the mean, so they do not cancel.
A count is an int32 that may wrap, beside a float that is near enough to tell how often it did.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from types import ModuleType
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import floats
from pallas_kernels.body import Body, Given, Step, Values
from pallas_kernels.floats import INFINITY, MAGNITUDE, Numbers, bits, from_bits, ordered
from pallas_kernels.scaling import Quantizer
from pallas_kernels.terms import Term, Terms
from pallas_kernels.tile import COMBINE, ELEMENT, Arrays, Block, Reduction, Tile, covering

# Kept beside the terms: the unit's exponent, where a float32 has it; the centre; its weight.
EXPONENT, CENTRE, WEIGHT = "exponent", "centre", "weight"
ROUGH = "rough"  # with a term: its count as a float
Field = Term | str | tuple[Term, str]
Reading = dict[Field, Numbers | tuple[Numbers, Numbers]]
Sum = TypeVar("Sum", jax.Array, np.ndarray, float)
WORD = 2**24
_MOMENTS = [Term(f"moment{k}") for k in (1, 2, 3, 4)]
# Combines a vector over the devices that share a tensor, by "min" or by "sum".
Across = Callable[[Reduction, jax.Array], jax.Array]


def over_mesh(axes: str | Sequence[str], groups: list[list[int]] | None = None) -> Across:
    def across(how: Reduction, x: jax.Array) -> jax.Array:
        if how == "sum":
            return lax.psum(x, axes, axis_index_groups=groups)
        # Unsigned, or XLA would put it in one all-reduce with later tensors' amaxes.
        unsigned = lax.bitcast_convert_type(x ^ ~MAGNITUDE, jnp.uint32)
        return bits(lax.pmin(unsigned, axes, axis_index_groups=groups)) ^ ~MAGNITUDE

    return across


def _unit(exponent: jax.Array) -> jax.Array:
    return from_bits((254 << 23) - exponent)


def _exponent(amax: jax.Array, at_least: jax.Array) -> jax.Array:
    """Two below the amax's own, so that even an Inf's unit is a normal number."""
    return jnp.maximum((amax & INFINITY) - (2 << 23), at_least)


def _shrink(
    total: jax.Array, old: jax.Array, new: jax.Array, degree: int | np.ndarray
) -> jax.Array:
    """A sum in the units of a larger exponent. The floor keeps an Inf from turning into NaN."""
    fall = jnp.maximum(old - new, -(126 // (degree + (degree == 0))) << 23)
    return total * from_bits(fall * degree + floats.constant_bits(1))


@dataclasses.dataclass(frozen=True)
class Summarize(Body):
    terms: tuple[Term, ...]

    @classmethod
    def of(cls, terms: Iterable[Term]) -> "Summarize":
        terms = list(terms)
        order = max((k for k, moment in enumerate(_MOMENTS, 1) if moment in terms), default=0)
        return cls(tuple(dict.fromkeys([*terms, *_MOMENTS[:order]])))

    @cached_property
    def quantizers(self) -> tuple[Quantizer, ...]:
        return tuple(dict.fromkeys(t.of for t in self.terms if isinstance(t.of, Quantizer)))

    @property
    def inner_blocks(self) -> Iterable[Block]:
        return [term.block for term in self.terms if term.block]

    @cached_property
    def _identity(self) -> dict[Field, np.generic]:
        """The totals of no elements. Their order is that of every list of totals."""
        fields: dict[Field, np.generic] = {term: term.rule.identity for term in self.terms}
        if any(term.rule.degree for term in self.terms):
            fields[EXPONENT] = np.int32(1 << 23)
        if _MOMENTS[0] in self.terms:
            fields.update({CENTRE: np.float32(0), WEIGHT: np.float32(0)})
        return fields

    @property
    def totals(self) -> Sequence[np.dtype]:
        return [value.dtype for value in self._identity.values()]

    def _kept_for(self, tile: Tile, field: Field) -> Block:
        """The blocks for which a worker keeps a running total of this field."""
        if isinstance(field, Term) and field.rule.per_block and field.block:
            return covering([field.block, tile.own])
        return tile.whole if field == CENTRE else tile.own

    def start(self, tile: Tile, load: Callable[[], Arrays]) -> Arrays:
        state = {field: jnp.asarray(value) for field, value in self._identity.items()}
        if CENTRE in state:
            values = Values(tile, load()[0], self.blocks)
            state[EXPONENT] = exponent = _exponent(values.amax(tile.whole), state[EXPONENT])
            scaled = values.x * tile.spread(_unit(exponent), tile.whole)
            mean = tile.fold("sum", scaled, ELEMENT, tile.whole) / tile.count(tile.whole)
            state[CENTRE] = mean * from_bits(exponent)
        return [tile.spread(v, tile.whole, self._kept_for(tile, f)) for f, v in state.items()]

    def step(self, tile: Tile, arrays: Arrays, given: Sequence[Given], state: Arrays) -> Step:
        old = dict(zip(self._identity, state, strict=True))
        new = dict(old)
        t = Terms(tile, arrays[0], self.blocks, dict(zip(self.quantizers, given, strict=True)))
        if EXPONENT in old:
            new[EXPONENT] = _exponent(t.amax(tile.own), old[EXPONENT])
            t.unit = tile.spread(_unit(new[EXPONENT]), tile.own)
        if CENTRE in old:
            t.centre = tile.spread(old[CENTRE], tile.whole)
            new[WEIGHT] = old[WEIGHT] + tile.count(tile.own)
        groups = collections.defaultdict(list)
        for term in self.terms:
            start = (term.block or tile.own) if term.rule.per_block else ELEMENT
            groups[start, self._kept_for(tile, term), term.block].append(term)
        for blocks, terms in groups.items():
            folds = [(term.rule.how, term.rule.values(t, term)) for term in terms]
            for term, folded in zip(terms, tile.fold_together(folds, *blocks), strict=True):
                total = old[term]
                if term.rule.degree:
                    total = _shrink(total, old[EXPONENT], new[EXPONENT], term.rule.degree)
                new[term] = COMBINE[term.rule.how](total, folded)
        return [], list(new.values())

    def finish(self, tile: Tile, state: Arrays) -> Arrays:
        totals = dict(zip(self._identity, state, strict=True))
        if EXPONENT in totals:
            own = totals[EXPONENT]
            totals[EXPONENT] = tile.fold("max", own, tile.own, tile.whole)
            shared = tile.spread(totals[EXPONENT], tile.whole, tile.own)
            for term in (term for term in self.terms if term.rule.degree):
                totals[term] = _shrink(totals[term], own, shared, term.rule.degree)
        if WEIGHT in totals:
            totals[WEIGHT] = tile.fold("sum", totals[WEIGHT], tile.own, tile.whole)
        for term in self.terms:
            kept = self._kept_for(tile, term)
            totals[term] = tile.fold(term.rule.how, totals[term], kept, tile.whole)
        return list(totals.values())

    # From here on the totals are one vector of words, which a few operations on all of it merge:
    # XLA compiles them again for each tensor.

    @cached_property
    def _counts(self) -> list[Term]:
        return [term for term in self.terms if term.rule.is_count]

    @cached_property
    def _pooled(self) -> dict[Field, np.generic]:
        return self._identity | {(term, ROUGH): np.float32(0) for term in self._counts}

    @property
    def pooled_size(self) -> int:
        return len(self._pooled)

    def packed(self, totals: Arrays, rough: Arrays | None = None) -> jax.Array:
        """The workers' totals as words. `rough` has them again, if a count may have wrapped."""
        near = dict(zip(self._identity, rough or totals, strict=True))
        counts = (near[term].astype(jnp.float32) for term in self._counts)
        return jnp.stack([bits(total) for total in (*totals, *counts)], axis=-1)

    def pool(self, parts: Arrays) -> jax.Array:
        """Merges the workers' totals into one int32 vector of length `pooled_size`."""
        return self.merge(self.packed(parts))

    def added(self, summary: jax.Array, totals: Arrays, is_first: jax.Array) -> jax.Array:
        """A running summary with one more tile's totals. Before the first, it may hold anything."""
        own = self.packed(totals)
        return jnp.where(is_first, own, self.merge(jnp.stack([summary, own])))

    def merge(self, summaries: jax.Array, across: Across = lambda how, x: x) -> jax.Array:
        """One summary from a `[parts, size]` array of them."""
        rules = [field.rule if isinstance(field, Term) else None for field in self._pooled]
        is_count = np.array([bool(rule and rule.is_count) for rule in rules])
        is_float = np.array([zero.dtype == np.float32 for zero in self._pooled.values()])
        flips = np.array([0 if rule and rule.how == "min" else -1 for rule in rules], np.int32)
        keys = across("min", (summaries ^ flips[None]).min(0)) ^ flips
        if not is_float.any():
            return keys
        sums, places = from_bits(summaries), {field: i for i, field in enumerate(self._pooled)}
        if (at := places.get(EXPONENT)) is not None:
            degrees = np.array([[rule.degree if rule else 0 for rule in rules]], np.int32)
            sums = _shrink(sums, summaries[:, at, None], keys[at], degrees)
        centre = None
        if CENTRE in places:
            sums, centre = _about_one_centre(sums, places, _unit(keys[at]), across)
        add = lambda a, b: [a[0] + b[0], a[1] + b[1]]
        sums, counts = lax.reduce([sums, summaries], [np.float32(0), np.int32(0)], add, [0])
        sums = across("sum", sums)
        if centre is not None:
            sums = jnp.where(np.array([field == CENTRE for field in places]), centre, sums)
        integers = lax.select(is_count, across("sum", counts), keys) if self._counts else keys
        return lax.select(is_float, bits(sums), integers)

    def read(self, summary: Numbers, xp: ModuleType = np) -> Reading:
        """A summary's fields by term, on the device or the host. A count is (high, low)."""
        fields = {f: summary[i].view(x.dtype) for i, (f, x) in enumerate(self._pooled.items())}
        if EXPONENT in fields:
            fields[EXPONENT] = fields[EXPONENT] >> 23
        for term in self._counts:
            wraps = xp.round((fields[term, ROUGH] - fields[term]) * 2.0**-32)
            fields[term] = 256 * wraps + (fields[term] >> 24), fields[term] & (WORD - 1)
        return fields


def _about_one_centre(
    sums: jax.Array, places: dict[Field, int], unit: jax.Array, across: Across
) -> tuple[jax.Array, jax.Array]:
    """The parts' sums with their moments about the mean of their centres, and that mean."""
    own, weights = sums[:, places[CENTRE]], sums[:, places[WEIGHT]]
    least = from_bits(ordered(across("min", ordered(bits(own)).min())))  # Equal ones stay exact.
    offset = across("sum", ((own * unit - least * unit) * weights).sum())
    centre = (least * unit + offset / jnp.maximum(across("sum", weights.sum()), 1)) / unit
    moments = [places[term] for term in _MOMENTS if term in places]
    moved = recentre([weights, *(sums[:, i] for i in moments)], own * unit - centre * unit)
    columns = dict(enumerate(sums.T)) | dict(zip(moments, moved[1:], strict=True))
    return jnp.stack(list(columns.values()), axis=1), centre


AMAX, NOT_AMAX = Summarize((Term("amax"),)), Summarize((Term("not_amax"),))


def recentre(sums: Sequence[Sum], shift: Sum) -> list[Sum]:
    """Turns the sums of d^0, d^1, ... into those of (d + shift)^0, (d + shift)^1, ..."""
    return [
        sum(math.comb(k, j) * sums[j] * shift ** (k - j) for j in range(k)) + sums[k]
        for k in range(len(sums))
    ]
