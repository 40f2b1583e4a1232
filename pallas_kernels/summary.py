"""The tile body that computes any set of terms in one pass, and the merging of its results.

Sums are kept in units of a power of two near the largest magnitude seen, so squares neither
overflow nor vanish. Moments are taken about a centre near the mean, so they do not cancel.
A count is two words, so it cannot wrap.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.casting import Values
from pallas_kernels.floats import INFINITY, bits, constant_bits, from_bits
from pallas_kernels.scaling import Quantizer
from pallas_kernels.terms import Term, Terms
from pallas_kernels.tile import COMBINE, ELEMENT, Arrays, Block, Body, Tile, covering

# Kept beside the terms: the unit's exponent, where a float32 has it; the centre; its weight.
EXPONENT, CENTRE, WEIGHT = "exponent", "centre", "weight"
WORD = 2**24
_MOMENTS = [Term(f"moment{k}") for k in (1, 2, 3, 4)]


def _unit(exponent: jax.Array) -> jax.Array:
    return from_bits((254 << 23) - exponent)


def _exponent(amax: jax.Array, at_least: jax.Array) -> jax.Array:
    """Two below the amax's own, so that even an Inf's unit is a normal number."""
    return jnp.maximum((amax & INFINITY) - (2 << 23), at_least)


def _shrink(total: jax.Array, old: jax.Array, new: jax.Array, degree: int) -> jax.Array:
    """A sum in the units of a larger exponent. The floor keeps an Inf from turning into NaN."""
    fall = jnp.maximum(old - new, -(126 // degree) << 23)
    return total * from_bits(fall * degree + constant_bits(1))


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
    def _identity(self) -> dict[Any, Any]:
        """The totals of no elements. Their order is that of every list of totals."""
        fields: dict[Any, Any] = {term: term.rule.identity for term in self.terms}
        if any(term.rule.degree for term in self.terms):
            fields[EXPONENT] = np.int32(1 << 23)
        if _MOMENTS[0] in self.terms:
            fields.update({CENTRE: np.float32(0), WEIGHT: np.float32(0)})
        return fields

    @property
    def totals(self) -> Sequence[Any]:
        return [value.dtype for value in self._identity.values()]

    def _kept_for(self, tile: Tile, field: Any) -> Block:
        """The blocks for which a worker keeps a running total of this field."""
        if isinstance(field, Term) and field.rule.per_block and field.block:
            return covering([field.block, tile.own])
        return tile.whole if field == CENTRE else tile.own

    def start(self, tile: Tile, load: Callable[[], Arrays]) -> Any:
        state = {field: jnp.asarray(value) for field, value in self._identity.items()}
        if CENTRE in state:
            values = Values(tile, load()[0], self.blocks)
            state[EXPONENT] = exponent = _exponent(values.amax(tile.whole), state[EXPONENT])
            scaled = values.x * tile.spread(_unit(exponent), tile.whole)
            mean = tile.fold("sum", scaled, ELEMENT, tile.whole) / tile.count(tile.whole)
            state[CENTRE] = mean * from_bits(exponent)
        return [tile.spread(v, tile.whole, self._kept_for(tile, f)) for f, v in state.items()]

    def step(self, tile: Tile, arrays: Arrays, scalars: Any, state: Any) -> tuple[Arrays, Any]:
        old = dict(zip(self._identity, state, strict=True))
        new = dict(old)
        t = Terms(tile, arrays[0], self.blocks, dict(zip(self.quantizers, scalars, strict=True)))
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
            folds = [(term.rule.how, term.rule.values(t, term.of)) for term in terms]
            for term, folded in zip(terms, tile.fold_together(folds, *blocks), strict=True):
                total = old[term]
                if term.rule.degree:
                    total = _shrink(total, old[EXPONENT], new[EXPONENT], term.rule.degree)
                new[term] = COMBINE[term.rule.how](total, folded)
        return [], list(new.values())

    def finish(self, tile: Tile, state: Any) -> Arrays:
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

    # From here on, the totals are whole-tensor scalars, and each count has its high word too.

    @cached_property
    def _pooled(self) -> dict[Any, Any]:
        high = {(term, WORD): np.int32(0) for term in self.terms if term.rule.is_count}
        return self._identity | high

    @property
    def pooled_size(self) -> int:
        return len(self._pooled)

    def pool(self, parts: Arrays) -> jax.Array:
        return self._reduce([*parts, *[jnp.zeros(parts[0].shape, jnp.int32)] * self._counts])

    def packed(self, totals: Arrays, high: Callable[[int], jax.Array]) -> jax.Array:
        """The summary of a single worker. `high` gives the high word of the count at a place."""
        counts = [i for i, term in enumerate(self.terms) if term.rule.is_count]
        low = [total & (WORD - 1) if i in counts else bits(total) for i, total in enumerate(totals)]
        return jnp.stack([*low, *map(high, counts)])

    @property
    def _counts(self) -> int:
        return len(self._pooled) - len(self._identity)

    def merge(self, summaries: jax.Array) -> jax.Array:
        """One summary from a `[parts, size]` array of them."""
        return self._reduce(list(self._fields(summaries.T).values()))

    def _fields(self, summary: Any) -> dict[Any, Any]:
        dtypes = {field: value.dtype for field, value in self._pooled.items()}
        return {f: summary[i].view(dtype) for i, (f, dtype) in enumerate(dtypes.items())}

    def read(self, summary: Any) -> dict[Any, Any]:
        """A summary's fields by term, on the device or the host. A count is (high, low)."""
        fields = self._fields(summary)
        if EXPONENT in fields:
            fields[EXPONENT] = fields[EXPONENT] >> 23
        return fields | {t: (fields[t, WORD], fields[t]) for t in self.terms if t.rule.is_count}

    def _reduce(self, parts: Sequence[jax.Array]) -> jax.Array:
        # One variadic reduction is one kernel launch, however many terms there are.
        totals = lax.reduce(list(parts), list(self._pooled.values()), self._merge_two, (0,))
        return jnp.stack([bits(total) for total in totals])

    def _merge_two(self, *pair: Sequence[jax.Array]) -> list[jax.Array]:
        a, b = (dict(zip(self._pooled, side, strict=True)) for side in pair)
        merged = dict(a)
        if EXPONENT in a:
            merged[EXPONENT] = jnp.maximum(a[EXPONENT], b[EXPONENT])
        if CENTRE in a:
            merged[WEIGHT] = a[WEIGHT] + b[WEIGHT]
            share = b[WEIGHT] / jnp.maximum(merged[WEIGHT], 1)
            merged[CENTRE] = a[CENTRE] + (b[CENTRE] * share - a[CENTRE] * share)
        a, b = self._rebased(a, merged), self._rebased(b, merged)
        for term in self.terms:
            merged[term] = COMBINE[term.rule.how](a[term], b[term])
            if term.rule.is_count:
                merged[term, WORD] = a[term, WORD] + b[term, WORD] + (merged[term] >> 24)
                merged[term] &= WORD - 1
        return list(merged.values())

    def _rebased(self, part: dict[Any, Any], onto: dict[Any, Any]) -> dict[Any, Any]:
        """The part's sums in another's unit and about its centre."""
        part = part | {
            term: _shrink(part[term], part[EXPONENT], onto[EXPONENT], term.rule.degree)
            for term in self.terms
            if term.rule.degree
        }
        if CENTRE not in part:
            return part
        unit = _unit(onto[EXPONENT])
        moments = [term for term in _MOMENTS if term in part]
        sums = [part[WEIGHT], *(part[term] for term in moments)]
        moved = recentre(sums, part[CENTRE] * unit - onto[CENTRE] * unit)
        return part | dict(zip(moments, moved[1:], strict=True))


AMAX = Summarize((Term("amax"),))


def recentre(sums: Sequence[Any], shift: Any) -> list[Any]:
    """Turns the sums of d^0, d^1, ... into those of (d + shift)^0, (d + shift)^1, ..."""
    return [
        sum(math.comb(k, j) * sums[j] * shift ** (k - j) for j in range(k)) + sums[k]
        for k in range(len(sums))
    ]
