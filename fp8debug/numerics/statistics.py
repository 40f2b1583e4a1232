"""Every statistic: its name, the terms it needs, and how they become a mergeable `Partial`."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax

from fp8debug.messages import check_name, nearest
from fp8debug.numerics.partials import Partial
from fp8debug.numerics.recipes import RECIPE_NAMES
from pallas_kernels.floats import INFINITY, MAGNITUDE, SMALLEST_NORMAL, ordered
from pallas_kernels.terms import Elementwise, block_range_in_bits
from pallas_kernels.tile import Block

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
class Definition:
    """`partial` takes a `summarizer.Totals`, and runs on the device or on the host."""

    terms: tuple[str | Elementwise, ...]
    partial: Callable[[Any], Partial]


def _unless_nan(t: Any, value: Any) -> Any:
    return t.xp.where(t.key("top") > INFINITY, math.nan, value)


def _extreme(name: str) -> Definition:
    value = lambda t: _unless_nan(t, t.as_float(ordered(t.key(name))))
    return Definition((name, "top"), lambda t: Partial(name, (value(t),)))


def _percent(term: str | Elementwise) -> Definition:
    return Definition((term,), lambda t: Partial("percent", (t.count(term), t.size)))


def _norm(t: Any, term: str) -> Any:
    return t.xp.sqrt(t.sum(term)) * t.unit(term)


def _moments(kind: str, order: int) -> Definition:
    terms = tuple(f"moment{k + 1}" for k in range(order))
    sums = lambda t: (t.centre(terms[0]), t.unit(terms[0]), t.size, *map(t.sum, terms))
    return Definition(terms, lambda t: Partial(kind, sums(t)))


def _log2(t: Any, key: Any) -> Any:
    """From a magnitude's bits, since the CPU reads a subnormal as zero."""
    tiny = t.xp.log2(t.number(key)) - 149
    return t.xp.where(key < SMALLEST_NORMAL, tiny, t.xp.log2(t.as_float(key)))


def _dynamic_range(t: Any) -> Partial:
    below = t.key("smallest")
    smallest = t.xp.where(below >= INFINITY, INFINITY, t.xp.minimum(below, INFINITY) + 1)
    return Partial("range", (_log2(t, t.key("top")), _log2(t, smallest)))


def _blockwise(t: Any) -> Partial:
    return Partial("max", (_unless_nan(t, block_range_in_bits(t.key("block_range"), t.xp)),))


def _scale_min(t: Any) -> Partial:
    key = t.key("scale_min")
    return Partial("positive_min", (t.as_float(t.xp.where(key == MAGNITUDE, 0, key)),))


def _mse(t: Any) -> Partial:
    unit = t.unit("squared_error")
    return Partial("mean", (t.sum("squared_error") / t.size * unit * unit, t.size))


def _array(kind: str, term: str) -> Definition:
    return Definition((term,), lambda t: Partial(kind, (t.array(term),)))


OF_VALUES: dict[str, Definition] = {
    "min": _extreme("min"),
    "max": _extreme("max"),
    "cur_amax": Definition(("top",), lambda t: Partial("max", (t.as_float(t.key("top")),))),
    "mean": Definition(
        ("sum",), lambda t: Partial("mean", (t.sum("sum") / t.size * t.unit("sum"), t.size))
    ),
    "l1_norm": Definition(
        ("sum_abs",), lambda t: Partial("sum", (t.sum("sum_abs") * t.unit("sum_abs"),))
    ),
    "l2_norm": Definition(("sum_squares",), lambda t: Partial("norm", (_norm(t, "sum_squares"),))),
    "std": _moments("std", 2),
    "kurtosis": _moments("kurtosis", 4),
    "dynamic_range": Definition(("top", "smallest"), _dynamic_range),
    BLOCKWISE: Definition(("top", "block_range"), _blockwise),
    "nan_count": Definition(("nans",), lambda t: Partial("sum", (t.count("nans"),))),
    "inf_count": Definition(("infs",), lambda t: Partial("sum", (t.count("infs"),))),
    "exponent_histogram": _array("histogram", "histogram"),
    **{
        name: _array(name, "channels")
        for name in ("top_channel", "top_channel_ratio", "top_channels", "top_channel_ratios")
    },
}
OF_QUANTIZATION: dict[str, Definition] = {
    "underflows%": _percent("underflows"),
    "overflows%": _percent("overflows"),
    "subnormals%": _percent("subnormals"),
    "dead_blocks%": Definition(
        ("dead_blocks",), lambda t: Partial("percent", (t.count("dead_blocks"), t.blocks))
    ),
    "scale_inv_min": Definition(("scale_min",), _scale_min),
    "scale_inv_max": Definition(
        ("scale_max",), lambda t: Partial("max", (t.as_float(t.key("scale_max")),))
    ),
    "mse": Definition(("squared_error",), _mse),
    "sqnr_db": Definition(
        ("sum_squares", "squared_error"),
        lambda t: Partial("decibels", (_norm(t, "sum_squares"), _norm(t, "squared_error"))),
    ),
}
_UNLISTED = {
    "finite_amax": Definition(("amax",), lambda t: Partial("max", (t.as_float(t.key("amax")),)))
}
# Needs a matmul's three operands at once, so only `Watch` offers it, on the gradient.
HARM = "harm"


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
        return self.base in (*OF_QUANTIZATION, HARM)

    @property
    def definition(self) -> Definition:
        return (OF_VALUES | OF_QUANTIZATION | _UNLISTED)[self.base]


_QUANTIZED = re.compile(
    rf"(?:({'|'.join(RECIPE_NAMES)})_)?({'|'.join([*OF_QUANTIZATION, HARM])})(_columnwise)?"
)
_BLOCKWISE = re.compile(rf"{BLOCKWISE}_block_size_(\d+)_dims_(\d+)(_max_over_orientations)?")


def parse(stat: Any, tensor: str = "activation") -> Request:
    """Reads a logged name, or Transformer Engine's `{max_blockwise_dynamic_range: {...}}`."""
    if stat == BLOCKWISE or (isinstance(stat, Mapping) and list(stat) == [BLOCKWISE]):
        options = {} if isinstance(stat, str) else stat[BLOCKWISE] or {}
        if not isinstance(options, Mapping):
            raise ValueError(f"{BLOCKWISE} takes a mapping such as {{block_size: 32, dims: 1}}.")
        both = tensor in ("activation", "weight")
        defaults = {"block_size": 32, "dims": 1, "max_over_orientations": both}
        for key in options:
            check_name(f"{BLOCKWISE} key", key, defaults)
        return _blockwise_request(**(defaults | dict(options)))
    if isinstance(stat, str):
        if stat in OF_VALUES:
            return Request(stat, stat)
        if match := _QUANTIZED.fullmatch(stat):
            return Request(stat, match[2], match[1], bool(match[3]))
        if match := _BLOCKWISE.fullmatch(stat):
            return _blockwise_request(int(match[1]), int(match[2]), bool(match[3]))
    prefixed = [f"{recipe}_{base}" for recipe in RECIPE_NAMES for base in (*OF_QUANTIZATION, HARM)]
    known = [*OF_VALUES, *OF_QUANTIZATION, HARM, *prefixed, f"{BLOCKWISE}_block_size_32_dims_1"]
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
    blocks: Any = tuple(dict.fromkeys([block, block[::-1]] if max_over_orientations else [block]))
    return Request(
        f"{BLOCKWISE}_block_size_{block_size}_dims_{dims}{suffix}", BLOCKWISE, blocks=blocks
    )
