"""The sums, counts and extremes that statistics are made from.

`RULES` names those that need blocks, scales or a shell's faster ways. Any other is an
`Elementwise`, which its user defines.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import floats, formats
from pallas_kernels.casting import Cast, Given, Values
from pallas_kernels.floats import INFINITY, MAGNITUDE, bits, choose
from pallas_kernels.scaling import Quantizer
from pallas_kernels.tile import ELEMENT, Block, Reduction, Tile, identity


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
    how: Literal["count", "sum", "max", "min"]
    degree: int = 0

    def values(self, t: "Terms", of: Quantizer | Block | None) -> jax.Array:
        arguments = [t.x]
        if isinstance(of, Quantizer):
            arguments.append(formats.with_sign(t.cast(of).restored, t.x))
        found = self.function(*(x * t.unit if self.degree else x for x in arguments))
        if self.how == "count":
            return found if (inside := t.tile.inside()) is None else found & inside
        found = found.astype(jnp.float32)
        if self.how == "sum":
            return t.masked(found, 0.0)
        return t.masked(floats.ordered(bits(found)), int(identity(self.how, jnp.int32)))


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

    def __init__(self, tile: Tile, x: jax.Array, blocks: Any, given: dict[Quantizer, Given]):
        super().__init__(tile, x, blocks)
        self._given = given
        self._casts: dict[Quantizer, Cast] = {}

    def cast(self, quantizer: Quantizer) -> Cast:
        if quantizer not in self._casts:
            self._casts[quantizer] = Cast(self, quantizer, self._given[quantizer])
        return self._casts[quantizer]

    def masked(self, values: jax.Array, outside: float, block: Block = ELEMENT) -> jax.Array:
        """Replaces what lies past the array's edges."""
        if (inside := self.tile.inside()) is None:
            return values
        if block != ELEMENT:
            inside = self.tile.fold("max", choose(inside, 1, 0), ELEMENT, block) > 0
        return choose(inside, values, outside)

    @cached_property
    def deviation(self) -> jax.Array:
        return self.masked(self.x * self.unit - self.centre * self.unit, 0.0)


@dataclasses.dataclass(frozen=True)
class TermRule:
    """Extremes are int32 keys, counts are of booleans, and sums are float32."""

    kind: Literal["count", "sum", "max", "min"]
    values: Callable[[Terms, Any], jax.Array]
    degree: int = 0  # the sum is in units of 2^(degree * exponent); 0 for counts and extremes
    per_block: bool = False

    @property
    def how(self) -> Reduction:
        return "sum" if self.kind == "count" else self.kind

    @property
    def is_count(self) -> bool:
        return self.kind == "count"

    @property
    def identity(self) -> Any:
        return identity(self.how, jnp.float32 if self.kind == "sum" else jnp.int32)


def _square(values: jax.Array) -> jax.Array:
    return values * values


def _block_range(t: Terms, block: Block) -> jax.Array:
    """Each block's largest over smallest magnitude, as a float with a nine-bit exponent."""
    amax = t.amax(block)
    top, bottom = floats.normalized(amax), floats.normalized(t.smallest(block))
    key = ((top[0] - bottom[0] - 127) << 22) + (bits(top[1] / bottom[1]) >> 1)
    return choose(amax == 0, 0, choose(amax == INFINITY, MAGNITUDE, key))


def block_range_in_bits(key: Any, xp: Any) -> Any:
    """The log2 of the ratio that the term "block_range" holds."""
    finite = (key >> 22) + xp.log2(1 + (key & 0x3FFFFF) * 2.0**-22)
    return xp.where(key == MAGNITUDE, math.inf, finite)


def _in_dead_block(cast: Cast) -> jax.Array | None:
    if not cast.quantizer.scaling.zero_kills_block:
        return None
    return cast.tile.spread(cast.stored, cast.block) == 0


def _unless_dead(cast: Cast, mask: jax.Array) -> jax.Array:
    dead = _in_dead_block(cast)
    return mask if dead is None else mask & ~dead


def _underflows(t: Terms, quantizer: Quantizer) -> jax.Array:
    cast = t.cast(quantizer)
    return t.tile.lost(t.loaded, cast.to_round, cast.format, _in_dead_block(cast))


def _overflows(t: Terms, quantizer: Quantizer) -> jax.Array:
    cast = t.cast(quantizer)
    return _unless_dead(cast, jnp.abs(cast.scaled) > cast.format.max * (1 + 2.0**-20))


def _subnormals(t: Terms, quantizer: Quantizer) -> jax.Array:
    cast = t.cast(quantizer)
    return _unless_dead(cast, (cast.rounded > 0) & (cast.rounded < cast.format.smallest_normal))


def _dead_blocks(t: Terms, quantizer: Quantizer) -> jax.Array:
    """Blocks that held something, and whose every value comes back as zero."""
    cast = t.cast(quantizer)
    largest = t.tile.fold("max", bits(cast.restored), ELEMENT, cast.block)
    return (largest == 0) & (t.amax(cast.block) != 0)


def _scale_key(outside: int) -> Callable[[Terms, Quantizer], jax.Array]:
    def values(t: Terms, quantizer: Quantizer) -> jax.Array:
        cast = t.cast(quantizer)
        key = bits(cast.scale.inverse)
        if quantizer.scaling.stored_dtype == jnp.uint8:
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
    "squared_error": TermRule(
        "sum", lambda t, q: _square((t.cast(q).restored - jnp.abs(t.x)) * t.unit), degree=2
    ),
    "scale_min": TermRule("min", _scale_key(MAGNITUDE), per_block=True),
    "scale_max": TermRule("max", _scale_key(0), per_block=True),
}
