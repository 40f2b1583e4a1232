"""The sums, counts and extremes that statistics are made from.

`RULES` names those that need blocks, scales or a shell's faster ways. Any other is an
`Elementwise`, which its user defines.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import floats, formats
from pallas_kernels.body import CastValues, Given, Values
from pallas_kernels.floats import INFINITY, MAGNITUDE, bits, choose
from pallas_kernels.scaling import Quantizer
from pallas_kernels.tile import ELEMENT, Block, Reduction, Tile, identity

How = Literal["count", "sum", "max", "min"]


@dataclasses.dataclass(frozen=True)
class Elementwise:
    """A function of each element, and how its values are reduced. It shares the others' pass.

    Args:
        function: Takes float32 values, and in a term about a quantization also what comes back of
            them. It runs inside a kernel, so it keeps to arithmetic, comparisons and `jnp.where`.
        how: "count" counts booleans, exactly. "sum" adds float32s. "max" and "min" give an int32
            key, which `floats.ordered` turns into the extreme's bits.
        degree: For a sum, the k > 0 with f(c x) = c^k f(x), if there is one. The sum is then kept
            in units of the k-th power of the summary's unit, and neither overflows nor vanishes.

    Example:
        >>> negatives = Term(Elementwise(lambda x: x < 0, "count"))
        >>> cubes = Term(Elementwise(lambda x: x * x * x, "sum", degree=3))
    """

    function: Callable[..., jax.Array]
    how: How
    degree: int = 0

    def values(self, t: "Terms", term: "Term") -> jax.Array:
        arguments = [t.x]
        if isinstance(term.of, Quantizer):
            arguments.append(formats.with_sign(t.cast(term).restored, t.x))
        found = self.function(*(x * t.unit if self.degree else x for x in arguments))
        if self.how == "count":
            return found if (inside := t.tile.inside()) is None else found & inside
        found = found.astype(jnp.float32)
        if self.how == "sum":
            return t.masked(found, 0.0)
        return t.masked(floats.ordered(bits(found)), term.rule.identity.item())


class Term(NamedTuple):
    """A rule, applied to the input, to its blocks, or to one quantization of it."""

    what: str | Elementwise  # a key of `RULES`, or the caller's own
    of: Quantizer | Block | None = None

    @property
    def rule(self) -> "TermRule":
        if isinstance(self.what, str):
            return RULES[self.what]
        return TermRule(self.what.how, self.what.values, self.what.degree)

    def __repr__(self) -> str:
        """Says what is computed, alike in every process: it names programs in JAX's cache."""
        if isinstance(self.what, str):
            return f"Term({self.what!r}, {self.of})"
        arguments = [jax.ShapeDtypeStruct((), jnp.float32)] * (1 + isinstance(self.of, Quantizer))
        traced = jax.make_jaxpr(self.what.function)(*arguments)
        return f"Term({self.what.how} of {traced}, {traced.consts}, {self.what.degree}, {self.of})"

    @property
    def block(self) -> Block | None:
        return self.of.block if isinstance(self.of, Quantizer) else self.of


class Terms(Values):
    """A tile of the input, with the unit and the centre in which its sums are kept."""

    unit: jax.Array  # for each element, a power of two that keeps fourth powers in range
    centre: jax.Array  # near the mean, so that sums of powers about it do not cancel

    def __init__(
        self,
        tile: Tile,
        x: jax.Array,
        blocks: Iterable[Block],
        given: dict[Quantizer, Given],
        both: bool,
    ):
        super().__init__(tile, x, blocks, both)
        self._cast = functools.cache(
            lambda quantizer: CastValues(self, quantizer, given[quantizer])
        )

    def cast(self, term: Term) -> CastValues:
        """The tile under the quantizer that the term is about."""
        return self._cast(term.of)

    def masked(self, values: jax.Array, outside: float, block: Block = ELEMENT) -> jax.Array:
        """Replaces what lies past the array's edges."""
        if (inside := self.tile.inside()) is None:
            return values
        if block != ELEMENT:
            inside = self.tile.fold("max", choose(inside, 1, 0), ELEMENT, block) > 0
        return choose(inside, values, outside)

    @functools.cached_property
    def deviation(self) -> jax.Array:
        return self.masked(self.x * self.unit - self.centre * self.unit, 0.0)


@dataclasses.dataclass(frozen=True)
class TermRule:
    """Extremes are int32 keys, counts are of booleans, and sums are float32."""

    kind: How
    values: Callable[[Terms, Term], jax.Array]
    degree: int = 0  # the sum is in units of 2^(degree * exponent); 0 for counts and extremes
    per_block: bool = False

    @property
    def how(self) -> Reduction:
        return "sum" if self.kind == "count" else self.kind

    @property
    def is_count(self) -> bool:
        return self.kind == "count"

    @property
    def identity(self) -> np.generic:
        return identity(self.how, jnp.float32 if self.kind == "sum" else jnp.int32)


def _square(values: jax.Array) -> jax.Array:
    return values * values


def _block_range(t: Terms, term: Term) -> jax.Array:
    """Each block's largest over smallest magnitude, as a float with a nine-bit exponent."""
    block = term.block or t.tile.own
    amax = t.amax(block)
    top, bottom = floats.normalized(amax), floats.normalized(t.smallest(block))
    key = ((top[0] - bottom[0] - 127) << 22) + (bits(top[1] / bottom[1]) >> 1)
    return choose(amax == 0, 0, choose(amax == INFINITY, MAGNITUDE, key))


def block_range_in_bits(key: floats.Numbers, xp: ModuleType) -> floats.Numbers:
    """The log2 of the ratio that the term "block_range" holds."""
    finite = (key >> 22) + xp.log2(1 + (key & 0x3FFFFF) * 2.0**-22)
    return xp.where(key == MAGNITUDE, math.inf, finite)


def _in_dead_block(cast: CastValues) -> jax.Array | None:
    if not cast.quantizer.scaling.zero_kills_block:
        return None
    return cast.tile.spread(cast.stored, cast.block) == 0


def _unless_dead(cast: CastValues, mask: jax.Array) -> jax.Array:
    dead = _in_dead_block(cast)
    return mask if dead is None else mask & ~dead


def _underflows(t: Terms, term: Term) -> jax.Array:
    cast = t.cast(term)
    return t.tile.lost(t.loaded, cast.to_round, cast.format, _in_dead_block(cast))


def _overflows(t: Terms, term: Term) -> jax.Array:
    cast = t.cast(term)
    return _unless_dead(cast, jnp.abs(cast.scaled) > cast.format.max * (1 + 2.0**-20))


def _subnormals(t: Terms, term: Term) -> jax.Array:
    cast = t.cast(term)
    return _unless_dead(cast, (cast.rounded > 0) & (cast.rounded < cast.format.smallest_normal))


def _dead_blocks(t: Terms, term: Term) -> jax.Array:
    """Blocks that held something, and whose every value comes back as zero."""
    cast = t.cast(term)
    largest = t.tile.fold("max", bits(cast.restored), ELEMENT, cast.block)
    return (largest == 0) & (t.amax(cast.block) != 0)


def _squared_error(t: Terms, term: Term) -> jax.Array:
    return _square((t.cast(term).restored - jnp.abs(t.x)) * t.unit)


def _scale_key(outside: int) -> Callable[[Terms, Term], jax.Array]:
    def values(t: Terms, term: Term) -> jax.Array:
        cast = t.cast(term)
        key = bits(cast.scale.inverse)
        if cast.quantizer.scaling.stored_dtype == jnp.uint8:
            return choose(cast.stored == 0, outside, key)  # Blocks past the edges are zero too.
        return t.masked(key, outside, cast.block)

    return values


RULES: dict[str, TermRule] = {
    "top": TermRule("max", lambda t, _: t.tile.magnitudes(t.loaded)),  # NaN wins
    "amax": TermRule("max", lambda t, _: t.amax(t.tile.own), per_block=True),  # NaN is ignored
    "not_amax": TermRule("min", lambda t, _: ~choose(t.x != t.x, 0, bits(t.x) & MAGNITUDE)),
    "smallest": TermRule(  # less one, so that a block of zeros wraps to the largest key
        "min", lambda t, _: (t.smallest(t.tile.own) - 1) & MAGNITUDE, per_block=True
    ),
    "max": TermRule("max", lambda t, _: t.masked(floats.ordered(bits(t.x)), ~MAGNITUDE)),
    "min": TermRule("min", lambda t, _: t.masked(floats.ordered(bits(t.x)), MAGNITUDE)),
    "nonzero": TermRule("count", lambda t, _: t.tile.which(t.loaded, "nonzero")),
    "nans": TermRule("count", lambda t, _: t.tile.which(t.loaded, "nan")),
    "infs": TermRule("count", lambda t, _: t.tile.which(t.loaded, "inf")),
    "sum": TermRule("sum", lambda t, _: t.x * t.unit, degree=1),
    "sum_abs": TermRule("sum", lambda t, _: jnp.abs(t.x) * t.unit, degree=1),
    "sum_squares": TermRule("sum", lambda t, _: _square(t.x * t.unit), degree=2),
    "moment1": TermRule("sum", lambda t, _: t.deviation, degree=1),
    "moment2": TermRule("sum", lambda t, _: _square(t.deviation), degree=2),
    "moment3": TermRule("sum", lambda t, _: _square(t.deviation) * t.deviation, degree=3),
    "moment4": TermRule("sum", lambda t, _: _square(_square(t.deviation)), degree=4),
    "block_range": TermRule("max", _block_range, per_block=True),
    "underflows": TermRule("count", _underflows),
    "overflows": TermRule("count", _overflows),
    "subnormals": TermRule("count", _subnormals),
    "dead_blocks": TermRule("count", _dead_blocks, per_block=True),
    "squared_error": TermRule("sum", _squared_error, degree=2),
    "scale_min": TermRule("min", _scale_key(MAGNITUDE), per_block=True),
    "scale_max": TermRule("max", _scale_key(0), per_block=True),
}
