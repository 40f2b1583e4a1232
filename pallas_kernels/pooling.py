"""How the totals of a set of terms are kept, merged and read.

Sums are kept in units of a power of two near the largest magnitude seen, so squares neither
overflow nor vanish. Moments are taken about a centre near the mean, so they do not cancel.
A count is an int32 that may wrap, beside a float that is near enough to tell how often it did.

A summary is one vector of words: extremes, then sums, then counts. A few operations on each kind
merge them, since XLA compiles those again for each tensor.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from types import ModuleType
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import floats
from pallas_kernels.floats import MAGNITUDE, Numbers, bits, from_bits, ordered
from pallas_kernels.scaling import Quantizer
from pallas_kernels.terms import Term
from pallas_kernels.tile import REDUCE, Arrays, Reduction

# Kept beside the terms: the unit's exponent, where a float32 has it; the centre; its weight.
EXPONENT, CENTRE, WEIGHT = "exponent", "centre", "weight"
ROUGH = "rough"  # with a term: its count as a float
Field = Term | str | tuple[Term, str]
Reading = dict[Field, Numbers | tuple[Numbers, Numbers]]
Sum = TypeVar("Sum", jax.Array, np.ndarray, float)
WORD = 2**24
MOMENTS = [Term(f"moment{k}") for k in (1, 2, 3, 4)]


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

    def amax(self, own: jax.Array, is_backward: bool) -> jax.Array:
        """The tensor's from a shard's, by the all-reduce that `tensor_amax` would take."""
        if not self.axes:
            return own
        share, key = (lax.pmin, ~own) if is_backward else (lax.pmax, own)
        return share(key, self.axes, axis_index_groups=self.groups)


ALONE = Across()


def how_of(field: Field) -> Reduction:
    return field.rule.how if isinstance(field, Term) else "max" if field == EXPONENT else "sum"


def unit_of(exponent: jax.Array) -> jax.Array:
    return from_bits((254 << 23) - exponent)


def shrink(total: jax.Array, old: jax.Array, new: jax.Array, degree: int | np.ndarray) -> jax.Array:
    """A sum in the units of a larger exponent. The floor keeps an Inf from turning into NaN."""
    fall = jnp.maximum(old - new, -(126 // (degree + (degree == 0))) << 23)
    return total * from_bits(fall * degree + floats.constant_bits(1))


@dataclasses.dataclass(frozen=True)
class Pooled:
    terms: tuple[Term, ...]

    @cached_property
    def quantizers(self) -> tuple[Quantizer, ...]:
        return tuple(dict.fromkeys(t.of for t in self.terms if isinstance(t.of, Quantizer)))

    @cached_property
    def identity(self) -> dict[Field, np.generic]:
        """The totals of no elements. Their order is that of every list of totals."""
        fields: dict[Field, np.generic] = {term: term.rule.identity for term in self.terms}
        if any(term.rule.degree for term in self.terms):
            fields[EXPONENT] = np.int32(1 << 23)
        if MOMENTS[0] in self.terms:
            fields.update({CENTRE: np.float32(0), WEIGHT: np.float32(0)})
        return fields

    @cached_property
    def needs_amax(self) -> bool:
        """Whether it takes the tensor's amax. Then all workers keep their sums in one unit."""
        return any(quantizer.needs_tensor_amax for quantizer in self.quantizers)

    @cached_property
    def kinds(self) -> tuple[list[Field], list[Field], list[Field]]:
        counts: list[Field] = [term for term in self.terms if term.rule.is_count]
        sums = [field for field, zero in self.identity.items() if zero.dtype == np.float32]
        extremes = [field for field in self.identity if field not in sums + counts]
        return extremes, sums + [(term, ROUGH) for term in self.terms if term in counts], counts

    @property
    def pooled_size(self) -> int:
        return sum(map(len, self.kinds))

    @cached_property
    def flips(self) -> np.ndarray:
        """Flipped by these, every extreme is the largest of some unsigned numbers."""
        is_least = [how_of(f) == "min" for f in self.kinds[0]]
        return np.where(is_least, MAGNITUDE, ~MAGNITUDE).astype(np.int32)

    def words(self, totals: Arrays, rough: Arrays | None = None) -> list[Arrays]:
        """A worker's totals by kind. `rough` has them again, if a count may have wrapped."""
        found, near = (dict(zip(self.identity, t, strict=True)) for t in (totals, rough or totals))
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
        extremes, fields, counts = self.kinds
        largest = [across("max", parts[0]) ^ self.flips] if extremes else []
        counted = [across("sum", parts[-1])] if counts else []
        if not fields:
            return jnp.concatenate(largest)
        sums = from_bits(parts[len(largest)])
        if EXPONENT in extremes:
            at = extremes.index(EXPONENT)
            own, shared = parts[0][:, at, None] ^ ~MAGNITUDE, largest[0][at]
            if not (is_one_tensor and self.needs_amax):
                degrees = [field.rule.degree if isinstance(field, Term) else 0 for field in fields]
                sums = shrink(sums, own, shared, np.array([degrees], np.int32))
            if CENTRE in fields:
                total = _about_one_centre(sums, fields, unit_of(shared), across)
                return jnp.concatenate([*largest, bits(total), *counted])
        return jnp.concatenate([*largest, bits(across("sum", sums)), *counted])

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
    moments = [term for term in MOMENTS if term in fields]
    moved = recentre([weights, *map(column, moments)], own * unit - centre * unit)
    for term, values in zip(moments, moved[1:], strict=True):
        sums = jnp.where(is_(term)[None], values, sums)
    return jnp.where(is_(CENTRE), centre, across("sum", sums))


def recentre(sums: Sequence[Sum], shift: Sum) -> list[Sum]:
    """Turns the sums of d^0, d^1, ... into those of (d + shift)^0, (d + shift)^1, ..."""
    return [
        sum(math.comb(k, j) * sums[j] * shift ** (k - j) for j in range(k)) + sums[k]
        for k in range(len(sums))
    ]
