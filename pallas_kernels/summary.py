"""The tile body that computes any set of terms in one pass, and the merging of its results.

Sums are kept in units of a power of two near the largest magnitude seen, so squares neither
overflow nor vanish. Moments are taken about a centre near the mean, so they do not cancel.
A count is an int32 that may wrap, beside a float that is near enough to tell how often it did.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from types import ModuleType
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import floats
from pallas_kernels.body import Body, Given, Step, Values
from pallas_kernels.floats import INFINITY, MAGNITUDE, Numbers, bits, from_bits, ordered
from pallas_kernels.scaling import Divide, Quantizer
from pallas_kernels.terms import Term, Terms
from pallas_kernels.tile import (
    COMBINE,
    ELEMENT,
    REDUCE,
    Arrays,
    Block,
    Reduction,
    Tile,
    covering,
)

# Kept beside the terms: the unit's exponent, where a float32 has it; the centre; its weight.
EXPONENT, CENTRE, WEIGHT = "exponent", "centre", "weight"
ROUGH = "rough"  # with a term: its count as a float
Field = Term | str | tuple[Term, str]
Reading = dict[Field, Numbers | tuple[Numbers, Numbers]]
Sum = TypeVar("Sum", jax.Array, np.ndarray, float)
WORD = 2**24
_MOMENTS = [Term(f"moment{k}") for k in (1, 2, 3, 4)]


class Across(NamedTuple):
    """Reduces the rows of an array, and those of the other devices that share the tensor."""

    axes: tuple[str, ...] = ()
    groups: tuple[tuple[int, ...], ...] | None = None

    def __call__(self, how: Literal["max", "sum"], rows: jax.Array) -> jax.Array:
        """Integers are taken as unsigned, or XLA would send them with later tensors' amaxes."""
        is_float = rows.dtype == jnp.float32
        x = REDUCE[how](rows if is_float else lax.bitcast_convert_type(rows, jnp.uint32), [0])
        if self.axes:
            share = lax.psum if how == "sum" else lax.pmax
            x = share(x, self.axes, axis_index_groups=self.groups)
        return x if is_float else bits(x)


ALONE = Across()


def _how(field: Field) -> Reduction:
    return field.rule.how if isinstance(field, Term) else "max" if field == EXPONENT else "sum"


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

    @cached_property
    def _knows_unit(self) -> bool:
        """Whether it is given the tensor's amax, so that all workers keep sums in one unit."""
        return any(quantizer.needs_tensor_amax for quantizer in self.quantizers)

    @property
    def totals(self) -> Sequence[np.dtype]:
        return [value.dtype for value in self._identity.values()]

    def _kept_for(self, tile: Tile, field: Field) -> Block:
        """The blocks for which a worker keeps a running total of this field."""
        if isinstance(field, Term) and field.rule.per_block and field.block:
            return covering([field.block, tile.own])
        return tile.whole if field == CENTRE else tile.own

    def prepared(self, given: Sequence[Given], divide: Divide) -> Sequence[Given]:
        """Left to the caller, each scale would be a GPU launch, and compiled for each tensor."""
        pairs = zip(given, self.quantizers, strict=True)
        return [own.with_scale(quantizer, divide) for own, quantizer in pairs]

    def start(self, tile: Tile, load: Callable[[], Arrays], given: Sequence[Given]) -> Arrays:
        state = {field: jnp.asarray(value) for field, value in self._identity.items()}
        amax = next((own.amax for own in given if own.amax is not None), None)
        if EXPONENT in state and amax is not None:
            state[EXPONENT] = _exponent(amax, state[EXPONENT])
        if CENTRE in state:
            values = Values(tile, load()[0], self.blocks)
            if amax is None:
                state[EXPONENT] = _exponent(values.amax(tile.whole), state[EXPONENT])
            exponent = state[EXPONENT]
            scaled = values.x * tile.spread(_unit(exponent), tile.whole)
            mean = tile.fold("sum", scaled, ELEMENT, tile.whole) / tile.count(tile.whole)
            state[CENTRE] = mean * from_bits(exponent)
        return [tile.spread(v, tile.whole, self._kept_for(tile, f)) for f, v in state.items()]

    def step(self, tile: Tile, arrays: Arrays, given: Sequence[Given], state: Arrays) -> Step:
        old = dict(zip(self._identity, state, strict=True))
        new = dict(old)
        both = any(term.what in ("smallest", "block_range") for term in self.terms)
        t = Terms(
            tile, arrays[0], self.blocks, dict(zip(self.quantizers, given, strict=True)), both
        )
        if EXPONENT in old:
            if not self._knows_unit:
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
                if term.rule.degree and not self._knows_unit:
                    total = _shrink(total, old[EXPONENT], new[EXPONENT], term.rule.degree)
                new[term] = COMBINE[term.rule.how](total, folded)
        return [], list(new.values())

    def finish(self, tile: Tile, state: Arrays) -> Arrays:
        own, totals = dict(zip(self._identity, state, strict=True)), {}

        def fold(fields: Iterable[Field]) -> None:
            groups = collections.defaultdict(list)
            for field in fields:
                groups[self._kept_for(tile, field)].append(field)
            for kept, alike in groups.items():
                folds = [(_how(field), own[field]) for field in alike]
                totals.update(zip(alike, tile.fold_together(folds, kept, tile.whole), strict=True))

        fold(self.kinds[0])
        if EXPONENT in own and not self._knows_unit:
            shared = tile.spread(totals[EXPONENT], tile.whole, tile.own)
            for term in (term for term in self.terms if term.rule.degree):
                own[term] = _shrink(own[term], own[EXPONENT], shared, term.rule.degree)
        fold([field for field in own if field not in totals])
        return [totals[field] for field in own]

    # From here on the totals are one vector of words: extremes, then sums, then counts. A few
    # operations on each kind merge them, since XLA compiles those again for each tensor.

    @cached_property
    def kinds(self) -> tuple[list[Field], list[Field], list[Field]]:
        counts: list[Field] = [term for term in self.terms if term.rule.is_count]
        sums = [field for field, zero in self._identity.items() if zero.dtype == np.float32]
        extremes = [field for field in self._identity if field not in sums + counts]
        return extremes, sums + [(term, ROUGH) for term in self.terms if term in counts], counts

    @property
    def pooled_size(self) -> int:
        return sum(map(len, self.kinds))

    @cached_property
    def flips(self) -> np.ndarray:
        """Flipped by these, every extreme is the largest of some unsigned numbers."""
        is_least = [_how(f) == "min" for f in self.kinds[0]]
        return np.where(is_least, MAGNITUDE, ~MAGNITUDE).astype(np.int32)

    def words(self, totals: Arrays, rough: Arrays | None = None) -> list[Arrays]:
        """A worker's totals by kind. `rough` has them again, if a count may have wrapped."""
        found, near = (dict(zip(self._identity, t, strict=True)) for t in (totals, rough or totals))
        found |= {(term, ROUGH): near[term].astype(jnp.float32) for term in self.kinds[2]}
        return [[bits(found[field]) for field in kind] for kind in self.kinds]

    def packed(self, totals: Arrays, rough: Arrays | None = None) -> jax.Array:
        return jnp.stack([word for kind in self.words(totals, rough) for word in kind], axis=-1)

    def added(self, summary: jax.Array, totals: Arrays, is_first: jax.Array) -> jax.Array:
        """A running summary with one more tile's totals. Before the first, it may hold anything."""
        own = self.packed(totals)
        return jnp.where(is_first, own, self.merge(jnp.stack([summary, own]), is_one_tensor=True))

    def merge(
        self, summaries: jax.Array, across: Across = ALONE, is_one_tensor: bool = False
    ) -> jax.Array:
        """One summary from a `[parts, size]` array of them."""
        parts = list(lax.split(summaries, [len(kind) for kind in self.kinds if kind], axis=1))
        if self.kinds[0]:
            parts[0] ^= self.flips[None]
        return self.pool(parts, across, is_one_tensor)

    def pool(self, parts: Arrays, across: Across, is_one_tensor: bool) -> jax.Array:
        """The same from an array for each kind that it has, with the extremes flipped."""
        (extremes, fields, counts), totals = self.kinds, []
        if extremes:
            totals.append(across("max", parts[0]) ^ self.flips)
        if fields:
            sums = from_bits(parts[bool(extremes)])
            at = extremes.index(EXPONENT) if EXPONENT in extremes else None
            if at is not None and not (is_one_tensor and self._knows_unit):
                degrees = np.array(
                    [[f.rule.degree if isinstance(f, Term) else 0 for f in fields]], np.int32
                )
                sums = _shrink(sums, parts[0][:, at, None] ^ ~MAGNITUDE, totals[0][at], degrees)
            if CENTRE in fields:
                totals.append(bits(_about_one_centre(sums, fields, _unit(totals[0][at]), across)))
            else:
                totals.append(bits(across("sum", sums)))
        return jnp.concatenate([*totals, across("sum", parts[-1])] if counts else totals)

    def read(self, summary: Numbers, xp: ModuleType = np) -> Reading:
        """A summary's fields by term, on the device or the host. A count is (high, low)."""
        _, sums, _ = self.kinds
        fields = {field: summary[i] for i, field in enumerate(itertools.chain(*self.kinds))}
        fields |= {field: fields[field].view(np.float32) for field in sums}
        if EXPONENT in fields:
            fields[EXPONENT] = fields[EXPONENT] >> 23
        for term in (term for term in self.terms if term.rule.is_count):
            wraps = xp.round((fields[term, ROUGH] - fields[term]) * 2.0**-32)
            fields[term] = 256 * wraps + (fields[term] >> 24), fields[term] & (WORD - 1)
        return fields


def _about_one_centre(
    sums: jax.Array, fields: list[Field], unit: jax.Array, across: Across
) -> jax.Array:
    """The total of the parts' sums, with their moments about the mean of their centres."""
    column = lambda field: sums[:, fields.index(field), None]
    is_ = lambda field: np.array([each == field for each in fields])
    own, weights = column(CENTRE), column(WEIGHT)
    # Taken from one of them, equal centres stay exact.
    top = from_bits(ordered(across("max", ordered(bits(own)) ^ ~MAGNITUDE) ^ ~MAGNITUDE)) * unit
    offset, weight = across("sum", jnp.concatenate([(own * unit - top) * weights, weights], axis=1))
    centre = (top + offset / jnp.maximum(weight, 1)) / unit
    moments = [term for term in _MOMENTS if term in fields]
    moved = recentre([weights, *map(column, moments)], own * unit - centre * unit)
    for term, values in zip(moments, moved[1:], strict=True):
        sums = jnp.where(is_(term)[None], values, sums)
    return jnp.where(is_(CENTRE), centre, across("sum", sums))


AMAX, NOT_AMAX = Summarize((Term("amax"),)), Summarize((Term("not_amax"),))


def recentre(sums: Sequence[Sum], shift: Sum) -> list[Sum]:
    """Turns the sums of d^0, d^1, ... into those of (d + shift)^0, (d + shift)^1, ..."""
    return [
        sum(math.comb(k, j) * sums[j] * shift ** (k - j) for j in range(k)) + sums[k]
        for k in range(len(sums))
    ]
