"""The tile body that computes any set of terms in one pass."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.body import Body, Given, Step, Values
from pallas_kernels.floats import INFINITY, from_bits
from pallas_kernels.pooling import (
    CENTRE,
    EXPONENT,
    MOMENTS,
    WEIGHT,
    Field,
    Pooled,
    how_of,
    shrink,
    unit_of,
)
from pallas_kernels.scaling import Divide
from pallas_kernels.terms import Term, Terms
from pallas_kernels.tile import (
    COMBINE,
    ELEMENT,
    Arrays,
    Block,
    Fold,
    Tile,
    covering,
)


def _exponent(amax: jax.Array, at_least: jax.Array) -> jax.Array:
    """Two below the amax's own, so that even an Inf's unit is a normal number."""
    return jnp.maximum((amax & INFINITY) - (2 << 23), at_least)


@dataclasses.dataclass(frozen=True)
class Summarize(Pooled, Body):
    @classmethod
    def of(cls, terms: Iterable[Term]) -> "Summarize":
        terms = list(terms)
        order = max((k for k, moment in enumerate(MOMENTS, 1) if moment in terms), default=0)
        return cls(tuple(dict.fromkeys([*terms, *MOMENTS[:order]])))

    @property
    def inner_blocks(self) -> Iterable[Block]:
        return [term.block for term in self.terms if term.block]

    @property
    def totals(self) -> Sequence[np.dtype]:
        return [value.dtype for value in self.identity.values()]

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
        state = {field: jnp.asarray(value) for field, value in self.identity.items()}
        amax = next((own.amax for own in given if own.amax is not None), None)
        if EXPONENT in state and amax is not None:
            state[EXPONENT] = _exponent(amax, state[EXPONENT])
        if CENTRE in state:
            values = Values(tile, load()[0], self.blocks)
            if amax is None:
                state[EXPONENT] = _exponent(values.amax(tile.whole), state[EXPONENT])
            exponent = state[EXPONENT]
            scaled = values.x * tile.spread(unit_of(exponent), tile.whole)
            mean = tile.fold("sum", scaled, ELEMENT, tile.whole) / tile.count(tile.whole)
            state[CENTRE] = mean * from_bits(exponent)
        return [tile.spread(v, tile.whole, self._kept_for(tile, f)) for f, v in state.items()]

    def step(self, tile: Tile, arrays: Arrays, given: Sequence[Given], state: Arrays) -> Step:
        old = dict(zip(self.identity, state, strict=True))
        new = dict(old)
        both = any(term.what in ("smallest", "block_range") for term in self.terms)
        by_quantizer = dict(zip(self.quantizers, given, strict=True))
        t = Terms(tile, arrays[0], self.blocks, by_quantizer, both)
        if EXPONENT in old:
            if not self.needs_amax:
                new[EXPONENT] = _exponent(t.amax(tile.own), old[EXPONENT])
            t.unit = tile.spread(unit_of(new[EXPONENT]), tile.own)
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
                if term.rule.degree and not self.needs_amax:
                    total = shrink(total, old[EXPONENT], new[EXPONENT], term.rule.degree)
                new[term] = COMBINE[term.rule.how](total, folded)
        return [], list(new.values())

    def finish(self, tile: Tile, state: Arrays) -> Arrays:
        own, totals = dict(zip(self.identity, state, strict=True)), {}

        def fold(fields: Iterable[Field]) -> None:
            groups = collections.defaultdict(list)
            for field in fields:
                groups[self._kept_for(tile, field)].append(field)
            for kept, alike in groups.items():
                folds: list[Fold] = [(how_of(field), own[field]) for field in alike]
                totals.update(zip(alike, tile.fold_together(folds, kept, tile.whole), strict=True))

        fold(self.kinds[0])
        if EXPONENT in own and not self.needs_amax:
            shared = tile.spread(totals[EXPONENT], tile.whole, tile.own)
            for term in (term for term in self.terms if term.rule.degree):
                own[term] = shrink(own[term], own[EXPONENT], shared, term.rule.degree)
        fold([field for field in own if field not in totals])
        return [totals[field] for field in own]


AMAX, NOT_AMAX = Summarize((Term("amax"),)), Summarize((Term("not_amax"),))
