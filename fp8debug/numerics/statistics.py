"""Every statistic: its name, the terms it needs, and how they become a mergeable `Partial`.

A new statistic is one entry of `OF_VALUES` or of `OF_QUANTIZATION`, and its name then works in
`fd.stats`, `Watch`, YAML files and stored runs. Its *terms* are sums, counts and extremes, which
the kernels take in the pass that all statistics share. A new term is an `Elementwise`:

    "negative%": _percent(Elementwise(lambda x: x < 0, "count")),
    "mean_abs_cubed": _mean(Elementwise(lambda x: abs(x * x * x), "sum", degree=3)),

In `OF_QUANTIZATION` its function takes each value and what comes back of it:

    "mean_abs_error": _mean(Elementwise(lambda x, back: abs(back - x), "sum", degree=1)),

Blocks run along a matmul's contracted axis, which for `fd.stats` is the last. The function must
give 0 or False for a zero, since the spare rows of experts and rotations hold zeros; a test checks
that. For a share that takes in the zeros, count the others and write a `Definition`:

    far = Elementwise(lambda x: abs(x) >= 1e-3, "count")
    "near_zero%": Definition("percent", (far,), lambda t: [t.size - t.count(far), t.size]),

Its function reads the terms from `Totals`, and its kind says how two parts merge. A "percent" is a
numerator and a denominator, and NaN if that is zero; `partials.KINDS` has the other kinds.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fp8debug.messages import check_name, nearest
from fp8debug.numerics.recipes import OPERANDS, RECIPE_NAMES, TENSORS
from pallas_kernels.floats import INFINITY, MAGNITUDE, SMALLEST_NORMAL, ordered
from pallas_kernels.pooling import CENTRE, EXPONENT, WORD
from pallas_kernels.terms import Elementwise, Term, block_range_in_bits
from pallas_kernels.tile import Block

TermName = str | Elementwise  # A string is one of the kernels' own `RULES`.
Places = Mapping[TermName, Sequence[tuple[int, Term]]]  # the passes that hold each, and as what
Number = jax.Array | np.float64
BLOCKWISE = "max_blockwise_dynamic_range"
MERGES = ("mean", "sum", "min", "max", "norm", "ratio")


@dataclasses.dataclass(frozen=True)
class Statistic:
    """A statistic of your own, accepted wherever a statistic's name is.

    Args:
        name: What it is logged as.
        compute: Traced JAX code that takes the tensor and returns a scalar.
        merge: How the values of several parts, such as microbatches, combine: "mean" (weighted by
            elements), "sum", "min", "max", "norm" (the root of the summed squares), or "ratio",
            for which `compute` returns (numerator, denominator).

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> negative = fd.Statistic("negative", lambda x: (x < 0).mean())
        >>> fd.stats(jnp.array([-1.0, 2, 3, 4]), negative)["negative"].item()
        0.25
    """

    name: str
    compute: Callable[[jax.Array], Any]
    merge: str = "mean"

    def __post_init__(self) -> None:
        check_name("merge", self.merge, MERGES)


@dataclasses.dataclass(frozen=True)
class Totals:
    """The terms of one statistic, in `xp`: NumPy's float64, or JAX's float32."""

    xp: ModuleType
    passes: Sequence[Mapping[Any, Any]]  # what each found, by its term
    places: Places
    size: Number  # in elements
    blocks: Number

    def number(self, value: jax.Array) -> Number:
        return np.float64(value) if self.xp is np else jnp.asarray(value, jnp.float32)

    def as_float(self, key: ArrayLike) -> Number:
        return self.number(self.xp.asarray(key, np.int32).view(np.float32))

    def _get(self, name: TermName, field: str | None = None) -> jax.Array:
        index, term = self.places[name][0]
        return self.passes[index][field or term]

    def key(self, name: TermName) -> jax.Array:
        """An extreme, as an int32. Where it was taken in both orientations, the larger."""
        keys = (self.passes[index][term] for index, term in self.places[name])
        return functools.reduce(self.xp.maximum, keys)

    def count(self, name: TermName) -> Number:
        high, low = self._get(name)
        return self.number(high) * WORD + self.number(low)

    def sum(self, name: TermName, over: Number | float = 1) -> Number:
        """Divided by `over` before it leaves its units, and so before it can overflow."""
        degree = self.places[name][0][1].rule.degree
        units = [self.unit(name)] * degree if degree else []
        return math.prod(units, start=self.raw(name) / over)

    def raw(self, name: TermName) -> Number:
        """As it is kept: for a sum of degree k, in units of `unit(name) ** k`."""
        return self.number(self._get(name))

    def unit(self, name: TermName) -> Number:
        return self.as_float(self._get(name, EXPONENT) << 23)

    def centre(self, name: TermName) -> Number:
        return self.number(self._get(name, CENTRE))


@dataclasses.dataclass(frozen=True)
class Definition:
    """`values` gives those of a `Partial` of this `kind`. It runs on the device or on the host."""

    kind: str
    terms: tuple[TermName, ...]
    values: Callable[[Totals], Sequence[Number]]


def _percent(term: TermName) -> Definition:
    """The share of the elements that a term counts."""
    return Definition("percent", (term,), lambda t: [t.count(term), t.size])


def _count(term: TermName) -> Definition:
    return Definition("sum", (term,), lambda t: [t.count(term)])


def _sum(term: TermName) -> Definition:
    return Definition("sum", (term,), lambda t: [t.sum(term)])


def _mean(term: TermName) -> Definition:
    return Definition("mean", (term,), lambda t: [t.sum(term, over=t.size), t.size])


def _extreme(kind: str, term: TermName) -> Definition:
    """`kind` is "min" or "max", as the term is."""
    value = lambda t: _unless_nan(t, t.as_float(ordered(t.key(term))))
    return Definition(kind, (term, "top"), lambda t: [value(t)])


def _largest_magnitude(term: str) -> Definition:
    return Definition("max", (term,), lambda t: [t.as_float(t.key(term))])


def _norms(kind: str, *terms: str) -> Definition:
    return Definition(kind, terms, lambda t: [t.xp.sqrt(t.raw(n)) * t.unit(n) for n in terms])


def _moments(kind: str, order: int) -> Definition:
    terms = tuple(f"moment{k + 1}" for k in range(order))
    sums = lambda t: [t.centre(terms[0]), t.unit(terms[0]), t.size, *map(t.raw, terms)]
    return Definition(kind, terms, sums)


def _unless_nan(t: Totals, value: ArrayLike) -> Number:
    return t.xp.where(t.key("top") > INFINITY, math.nan, value)


def _log2(t: Totals, key: jax.Array) -> Number:
    """From a magnitude's bits, since the CPU reads a subnormal as zero."""
    tiny = t.xp.log2(t.number(key)) - 149
    return t.xp.where(key < SMALLEST_NORMAL, tiny, t.xp.log2(t.as_float(key)))


def _dynamic_range(t: Totals) -> list[Number]:
    below = t.key("smallest")
    smallest = t.xp.where(below >= INFINITY, INFINITY, t.xp.minimum(below, INFINITY) + 1)
    return [_log2(t, t.key("top")), _log2(t, smallest)]


def _blockwise(t: Totals) -> list[Number]:
    return [_unless_nan(t, block_range_in_bits(t.key("block_range"), t.xp))]


def _scale_min(t: Totals) -> list[Number]:
    key = t.key("scale_min")
    return [t.as_float(t.xp.where(key == MAGNITUDE, 0, key))]


OF_VALUES: dict[str, Definition] = {
    "min": _extreme("min", "min"),
    "max": _extreme("max", "max"),
    "cur_amax": _largest_magnitude("top"),
    "mean": _mean("sum"),
    "l1_norm": _sum("sum_abs"),
    "l2_norm": _norms("norm", "sum_squares"),
    "std": _moments("std", 2),
    "kurtosis": _moments("kurtosis", 4),
    "dynamic_range": Definition("range", ("top", "smallest"), _dynamic_range),
    BLOCKWISE: Definition("max", ("top", "block_range"), _blockwise),
    "nan_count": _count("nans"),
    "inf_count": _count("infs"),
    "exponent_histogram": Definition("histogram", ("histogram",), lambda t: [t.count("histogram")]),
    **{
        name: Definition(name, ("channels",), lambda t: [t.raw("channels")])
        for name in ("top_channel", "top_channel_ratio", "top_channels", "top_channel_ratios")
    },
}
OF_QUANTIZATION: dict[str, Definition] = {
    "underflows%": _percent("underflows"),
    "overflows%": _percent("overflows"),
    "subnormals%": _percent("subnormals"),
    "dead_blocks%": Definition(
        "percent", ("dead_blocks",), lambda t: [t.count("dead_blocks"), t.blocks]
    ),
    "scale_inv_min": Definition("positive_min", ("scale_min",), _scale_min),
    "scale_inv_max": _largest_magnitude("scale_max"),
    "mse": _mean("squared_error"),
    "sqnr_db": _norms("decibels", "sum_squares", "squared_error"),
}
_UNLISTED = {"finite_amax": _largest_magnitude("amax")}
HARM = "harm"
# A layer's part in the error of the whole gradient, and its share. Either name logs both.
GRADIENT_ERROR, ERROR_SHARE = "gradient_error", "gradient_error%"
LOST_UPDATE = "lost_update%"
FALLBACKS = "fallbacks"  # `Quantize(when=...)` logs it, and it cannot be asked for.
# These need more than one tensor, so only `Watch` offers them. Each has the tensor of its record.
OF_LAYER = dict.fromkeys([HARM, GRADIENT_ERROR, ERROR_SHARE], "gradient") | {LOST_UPDATE: "weight"}
_OF_RECIPE = (HARM, GRADIENT_ERROR, ERROR_SHARE)


@dataclasses.dataclass(frozen=True)
class Request:
    """A statistic as it was asked for. `name` is what it is logged as."""

    name: str
    base: str
    prefix: str | None = None
    columnwise: bool = False
    blocks: tuple[Block, ...] = ()

    @property
    def needs_recipe(self) -> bool:
        return self.base in (*OF_QUANTIZATION, *_OF_RECIPE)

    @property
    def tensors(self) -> tuple[str, ...]:
        """Those for which it means something."""
        if self.base in OF_LAYER:
            return (OF_LAYER[self.base],)
        return OPERANDS if self.needs_recipe else TENSORS

    @property
    def definition(self) -> Definition:
        return (OF_VALUES | OF_QUANTIZATION | _UNLISTED)[self.base]


_BLOCKWISE = re.compile(rf"{BLOCKWISE}_block_size_(\d+)_dims_(\d+)(_max_over_orientations)?")


def parse(stat: object, tensor: str = "activation") -> Request:
    """Reads a logged name, or Transformer Engine's `{max_blockwise_dynamic_range: {...}}`."""
    if stat == BLOCKWISE or (isinstance(stat, Mapping) and list(stat) == [BLOCKWISE]):
        options = (stat[BLOCKWISE] if isinstance(stat, Mapping) else None) or {}
        if not isinstance(options, Mapping):
            raise ValueError(f"{BLOCKWISE} takes a mapping such as {{block_size: 32, dims: 1}}.")
        both = tensor in ("activation", "weight")
        defaults = {"block_size": 32, "dims": 1, "max_over_orientations": both}
        for key in options:
            check_name(f"{BLOCKWISE} key", key, defaults)
        return _blockwise_request(**(defaults | dict(options)))
    if isinstance(stat, str):
        recipes, bases = "|".join(RECIPE_NAMES), "|".join([*OF_QUANTIZATION, HARM])
        if match := re.fullmatch(rf"(?:({recipes})_)?({GRADIENT_ERROR}%?)", stat):
            return Request(stat, match[2], match[1])
        if stat in (*OF_VALUES, LOST_UPDATE):
            return Request(stat, stat)
        if match := re.fullmatch(rf"(?:({recipes})_)?({bases})(_columnwise)?", stat):
            return Request(stat, match[2], match[1], bool(match[3]))
        if match := _BLOCKWISE.fullmatch(stat):
            return _blockwise_request(int(match[1]), int(match[2]), bool(match[3]))
    of_recipe = *OF_QUANTIZATION, *_OF_RECIPE
    prefixed = [f"{recipe}_{base}" for recipe in RECIPE_NAMES for base in of_recipe]
    known = [
        *OF_VALUES,
        *OF_QUANTIZATION,
        *OF_LAYER,
        *prefixed,
        f"{BLOCKWISE}_block_size_32_dims_1",
    ]
    word = next(iter(stat), "") if isinstance(stat, Mapping) else stat
    raise ValueError(f"Unknown statistic {word!r}. {nearest(word, known)}")


def _blockwise_request(block_size: int, dims: int, max_over_orientations: bool) -> Request:
    if type(block_size) is not int or block_size < 1 or type(dims) is not int or dims not in (1, 2):
        raise ValueError(
            f"{BLOCKWISE} needs a block_size of 1 or more and dims of 1 or 2, not "
            f"block_size={block_size!r} and dims={dims!r}."
        )
    suffix = "_max_over_orientations" if max_over_orientations else ""
    block = (block_size if dims == 2 else 1, block_size)
    turned = (block[1], block[0]) if max_over_orientations else block
    blocks = tuple(dict.fromkeys([block, turned]))
    return Request(
        f"{BLOCKWISE}_block_size_{block_size}_dims_{dims}{suffix}", BLOCKWISE, blocks=blocks
    )
