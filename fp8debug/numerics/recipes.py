"""Recipes: how each of a matmul's three operands is quantized. A new one is one entry here."""

import abc
import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fp8debug.messages import check_name
from fp8debug.numerics import grids
from fp8debug.numerics.grids import ROW, Grid
from pallas_kernels import floats
from pallas_kernels.formats import FORMATS
from pallas_kernels.scaling import (
    FullRange,
    Quantizer,
    Scaling,
    SharedExponent,
    Supplied,
    TwoLevel,
)
from pallas_kernels.tile import Block

OPERANDS = ("activation", "weight", "gradient")
RESULTS = ("output", "dgrad", "wgrad")
TENSORS = ("activation", "weight", "output", "gradient", "dgrad", "wgrad")
MAX_BLOCK_SIDE = 1024
UNROUNDED = "none"  # the format of an operand that a recipe leaves as it is
FIXED = "fixed_range"


class Scheme(abc.ABC):
    """A quantization scheme of your own. An instance is accepted wherever a recipe is.

    Both methods are traced JAX code on a float32 `[rows, columns]` matrix whose columns are the
    contracted axis. For the columnwise copy they are given the transpose.
    """

    @property
    def name(self) -> str:
        """What records call it. By default, the name of the class."""
        return type(self).__name__

    @abc.abstractmethod
    def quantize(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Rounds a matrix. A subclass must define this.

        Args:
            x: The matrix.

        Returns:
            The data, in the shape of `x`, and a 2-D float32 array of inverse scales.
        """

    def dequantize(self, data: jax.Array, scale_inv: jax.Array) -> jax.Array:
        """Undoes `quantize`. Define it unless the scales broadcast against the data.

        Args:
            data: What `quantize` returned first.
            scale_inv: What it returned second.

        Returns:
            The float32 values that they stand for.
        """
        return data.astype(jnp.float32) * scale_inv


@dataclasses.dataclass(frozen=True)
class Unrounded(Scheme):
    """For an operand that its recipe leaves as it is."""

    def quantize(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return x, jnp.ones((1, 1), jnp.float32)

    def dequantize(self, data: jax.Array, scale_inv: jax.Array) -> jax.Array:
        return data


@dataclasses.dataclass(frozen=True)
class GridScheme(Unrounded):
    """Only reads: a pickled `QuantizedArray` may hold its grid under this name."""

    grid: Grid | None

    def dequantize(self, data: jax.Array, scale_inv: jax.Array) -> jax.Array:
        return grids.dequantize(data, scale_inv, None, self.grid.block) if self.grid else data


@dataclasses.dataclass(frozen=True)
class Method:
    """One copy of one tensor: its quantizer (whose block is for rowwise) and its direction."""

    quantizer: Quantizer | Grid | Scheme  # a `Grid` where no kernel has the recipe
    columnwise: bool = False
    rotated: bool = False  # by the Hadamard transform, in the direction of the blocks

    @property
    def T(self) -> "Method":
        return dataclasses.replace(self, columnwise=not self.columnwise)

    @property
    def block(self) -> Block | None:
        """In its direction. None is the whole tensor, or whatever a scheme does."""
        block = None if isinstance(self.quantizer, Scheme) else self.quantizer.block
        return (block[1], block[0]) if block and self.columnwise else block

    @property
    def kernel(self) -> Quantizer | None:
        """The quantizer, if the kernels run it."""
        return self.quantizer if isinstance(self.quantizer, Quantizer) else None

    @property
    def oriented(self) -> Quantizer:
        assert self.kernel is not None
        return self.kernel.T if self.columnwise else self.kernel


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Made by `fd.recipe`. Its tuples are for the activation, the weight and the gradient.

    An operand whose format is `"none"` is left as it is.
    """

    name: str
    formats: tuple[str, ...]
    blocks: tuple[Block | None, ...]
    power_2_scale: bool = False
    amax_epsilon: float = 0.0
    scale_rounding: str = "up"
    random_hadamard_transform: bool = False
    stochastic_rounding: bool = False
    amax_history_len: int = 1024
    amax_compute_algo: str = "max"
    margin: float = 0
    asymmetric: bool = False
    narrow_range: bool = False
    fixed_ranges: tuple[float | None, ...] = (None,) * 3

    @property
    def is_delayed(self) -> bool:
        """Whether a scale comes from earlier steps, and so needs state."""
        return self.name == "fp8_delayed_scaling"

    @property
    def is_calibrated(self) -> bool:
        """Whether a plan fixes the activation's tensor scale from its batches."""
        return self.name == "nvfp4_serving"

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that make this recipe from its name: those that are not at their default."""
        default = _FAMILIES[self.name]
        changed = {
            name: getattr(self, name)
            for name in default.options
            if name != FIXED and getattr(self, name) != getattr(default.recipe, name)
        }
        if any(self.fixed_ranges):
            changed[FIXED] = {t: r for t, r in zip(OPERANDS, self.fixed_ranges, strict=True) if r}
        for keyword, field in (("format", "formats"), ("block", "blocks")):
            if (values := getattr(self, field)) != getattr(default.recipe, field):
                same = len(set(values)) == 1
                changed[keyword] = values[0] if same else dict(zip(OPERANDS, values, strict=True))
        return changed

    def __repr__(self) -> str:
        return f"recipe({self.name!r}{''.join(f', {k}={v!r}' for k, v in self.options.items())})"

    def init_state(self) -> dict[str, jax.Array]:
        """Makes delayed scaling's state for one tensor, before its first step.

        Returns:
            A `scale` of 1, and an `amax_history` of zeros.
        """
        history = jnp.zeros(self.amax_history_len, jnp.float32)
        return {"scale": jnp.ones((), jnp.float32), "amax_history": history}

    def update_state(
        self, state: Mapping[str, jax.Array], amax: ArrayLike, tensor: str = "activation"
    ) -> dict[str, jax.Array]:
        """Advances delayed scaling's state by one step.

        Args:
            state: From `init_state`, or from the step before.
            amax: The tensor's largest magnitude at this step.
            tensor: Which operand it is, since that decides the format.

        Returns:
            The state for the next step.
        """
        amax = jnp.asarray(amax, jnp.float32)
        amax = jnp.where(jnp.isnan(amax), 0, amax)[..., None]
        history = jnp.concatenate([amax, state["amax_history"][..., :-1]], axis=-1)
        top = history.max(-1) if self.amax_compute_algo == "max" else history[..., 0]
        largest = FORMATS[self.formats[OPERANDS.index(tensor)]].max
        scale = floats.divide(floats.divide(largest, top), jnp.full_like(top, 2.0**self.margin))
        scale = jnp.minimum(scale, floats.F32_MAX)
        keep = (top == 0) | jnp.isinf(top)
        return {"scale": jnp.where(keep, state["scale"], scale), "amax_history": history}


_ScalingOf = Callable[[Recipe], Scaling]


@dataclasses.dataclass(frozen=True)
class _Family:
    recipe: Recipe  # with its defaults
    options: tuple[str, ...]
    formats: tuple[str, ...]
    scaling: _ScalingOf


_FP8 = ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz")
_HYBRID, _E4M3, _WHOLE = ("e4m3", "e4m3", "e5m2"), ("e4m3",) * 3, (None,) * 3
_RANGE_OPTIONS = ("power_2_scale", "amax_epsilon")
_TRAINING_OPTIONS = ("random_hadamard_transform", "stochastic_rounding")
_full_range = lambda r: FullRange(r.power_2_scale, r.amax_epsilon)
_shared_exponent = lambda r: SharedExponent(r.scale_rounding == "up", r.scale_rounding == "even")
_INT = ("asymmetric", "narrow_range")


def _served(
    name: str,
    weights_name: str | None,
    format: str,
    block: Block,
    scaling: _ScalingOf,
    *options: str,
) -> list[_Family]:
    """A recipe for inference, and its twin that quantizes only the weight."""
    valid = _FP8 if format in _FP8 else (format,)
    rounding = "even" if "scale_rounding" in options else "up"
    both = Recipe(name, (format,) * 3, (block,) * 3, scale_rounding=rounding)
    twin = dataclasses.replace(both, name=weights_name, formats=(UNROUNDED, format, UNROUNDED))
    return [_Family(r, options, valid, scaling) for r in (both, twin) if r.name]


_FAMILIES = {
    family.recipe.name: family
    for family in (
        _Family(Recipe("fp8_current_scaling", _HYBRID, _WHOLE), _RANGE_OPTIONS, _FP8, _full_range),
        _Family(
            Recipe("fp8_delayed_scaling", _HYBRID, _WHOLE),
            ("amax_history_len", "amax_compute_algo", "margin"),
            _FP8,
            lambda r: Supplied(),
        ),
        _Family(
            Recipe("fp8_block_scaling", _E4M3, ((1, 128), (128, 128), (1, 128)), True),
            _RANGE_OPTIONS,
            _FP8,
            _full_range,
        ),
        _Family(
            Recipe("mxfp8", _E4M3, ((1, 32),) * 3),
            ("scale_rounding",),
            (*_FP8, "e2m3", "e3m2", "e2m1"),
            _shared_exponent,
        ),
        _Family(
            Recipe(
                "nvfp4",
                ("e2m1",) * 3,
                ((1, 16), (16, 16), (1, 16)),
                random_hadamard_transform=True,
                stochastic_rounding=True,
            ),
            _TRAINING_OPTIONS,
            ("e2m1",),
            lambda r: TwoLevel(),
        ),
        _Family(
            Recipe("mxfp4", ("e2m1",) * 3, ((1, 32),) * 3, scale_rounding="floor"),
            ("scale_rounding", *_TRAINING_OPTIONS),
            ("e2m1",),
            _shared_exponent,
        ),
        _Family(Recipe("fp16", ("fp16",) * 3, _WHOLE), (), ("fp16",), lambda r: Supplied()),
        _Family(Recipe("bf16", ("bf16",) * 3, _WHOLE), (), ("bf16",), lambda r: Supplied()),
        *_served("nvfp4_serving", "nvfp4_weights", "e2m1", (1, 16), lambda r: TwoLevel()),
        *_served(
            "mxfp4_serving", "mxfp4_weights", "e2m1", (1, 32), _shared_exponent, "scale_rounding"
        ),
        *_served("fp8_per_channel", "fp8_weights", "e4m3", ROW, _full_range, FIXED),
        *_served("int8_per_channel", None, "int8", ROW, _full_range, *_INT, FIXED),
        *_served("int8_groups", "int8_weights", "int8", (1, 128), _full_range, *_INT),
        *_served("int4_groups", "int4_weights", "int4", (1, 128), _full_range, *_INT),
    )
}
RECIPE_NAMES = tuple(_FAMILIES)
TRAINED_IN_FP8 = ("fp8_current_scaling", "fp8_delayed_scaling", "fp8_block_scaling", "mxfp8")
TRAINED_IN_FP4 = ("nvfp4", "mxfp4")
AnyRecipe = Recipe | Scheme


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


_FLAG = (lambda value: isinstance(value, bool), "True or False")
_VALID: dict[str, tuple[Callable[[object], bool], str]] = {
    "power_2_scale": _FLAG,
    "random_hadamard_transform": _FLAG,
    "stochastic_rounding": _FLAG,
    "asymmetric": _FLAG,
    "narrow_range": _FLAG,
    "amax_epsilon": (lambda v: _is_number(v) and 0 <= v < floats.F32_MAX, "a number, 0 or more"),
    "scale_rounding": (lambda v: v in ("up", "floor", "even"), "'up', 'floor' or 'even'"),
    "amax_history_len": (lambda v: type(v) is int and v >= 1, "an integer, 1 or more"),
    "amax_compute_algo": (lambda v: v in ("max", "most_recent"), "'max' or 'most_recent'"),
    "margin": (lambda v: _is_number(v) and abs(v) <= 126, "a number from -126 to 126"),
}


def recipe(
    name: str,
    *,
    format: str | Mapping[str, str] | None = None,
    block: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
    **options: float | str | Mapping[str, float],
) -> Recipe:
    """Makes a recipe: how a matmul's activation, weight and gradient are each quantized.

    Blocks start at index 0, and the last may be short. An amax ignores NaN, and one of 0 or Inf
    gives FP8 a scale of 1; `power_2_scale` rounds that multiplier down. Delayed scaling's next
    multiplier is `F / amax / 2^margin`. Inf saturates in 8 bits or fewer, and a NaN gets a NaN
    code, or +F where there is none. In NVFP4, a block whose scale rounds to zero is dead, and the
    columnwise copy of an activation or a gradient is rotated in groups of 16 rows.

    The integer and per-channel recipes round only to nearest, and have no `subnormals%` or
    `dead_blocks%`. A NaN or Inf there turns all that share its scale to NaN. One number as their
    `fixed_range` is for the activation and the weight.

    Args:
        name: One for training, such as "mxfp8" or "nvfp4", or one for serving, such as
            "nvfp4_serving", "fp8_per_channel" or "int4_weights".
        format: The element format of all the operands that it quantizes, or `{operand: format}`.
        block: `(rows, columns)` that share a scale, with the contraction along the columns; for
            all operands, or `{operand: block}`.
        **options: Those of that name, such as `scale_rounding="floor"` for "mxfp8".

    Returns:
        A frozen value, accepted wherever a recipe's name is.

    Example:
        >>> import fp8debug as fd
        >>> fd.recipe("mxfp8", format={"gradient": "e5m2"}).formats
        ('e4m3', 'e4m3', 'e5m2')
    """
    check_name("recipe", name, _FAMILIES)
    family = _FAMILIES[name]
    for option, value in options.items():
        check_name(f"{name} option", option, (*family.options, "format", "block"))
        if option != FIXED and not _VALID[option][0](value):
            raise ValueError(f"{option} must be {_VALID[option][1]}, not {value!r}.")
    if isinstance(format, str) and format.lower() == "hybrid":
        format = dict(zip(OPERANDS, _HYBRID, strict=True))
    defaults = family.recipe.formats
    if isinstance(format, str):
        format = {t: format for t, f in zip(OPERANDS, defaults, strict=True) if f != UNROUNDED}
    formats = tuple(str(f).lower() for f in _per_operand(format, defaults))
    for fmt, default in zip(formats, defaults, strict=True):
        check_name(f"{name} format", fmt, [UNROUNDED] if default == UNROUNDED else family.formats)
    blocks = tuple(_block(b, family.recipe) for b in _per_operand(block, family.recipe.blocks))
    ranges = _fixed_ranges(options.pop(FIXED, None), formats)
    if options.get("asymmetric") and (any(ranges) or options.get("narrow_range")):
        raise ValueError(f"{FIXED} and narrow_range are symmetric. Drop asymmetric=True, or them.")
    parts = {"formats": formats, "blocks": blocks, "fixed_ranges": ranges}
    return dataclasses.replace(family.recipe, **parts, **options)


def as_first_stored(name: str, **options: Any) -> Recipe:
    """What these keywords mean in a file from before the serving recipes rounded as servers do."""
    own = _FAMILIES[name].options if name in _FAMILIES else ()
    if "narrow_range" in own and not options.get("asymmetric"):
        options = {"narrow_range": True} | options
    if name == "mxfp4_weights":
        options = {"scale_rounding": "floor"} | options
    return recipe(name, **options)


def _fixed_ranges(given: object, formats: Sequence[str]) -> tuple[float | None, ...]:
    """One number is for the operands of the forward product: no gradient keeps to a range."""
    if not isinstance(given, Mapping):
        given = {t: given for t, f in zip(OPERANDS[:2], formats, strict=False) if f != UNROUNDED}
    ranges = []
    for value, fmt in zip(_per_operand(given, (None,) * 3), formats, strict=True):
        if value is not None and not (_is_number(value) and 0 < value < floats.F32_MAX):
            raise ValueError(f"{FIXED} is the largest magnitude, such as 224, not {value!r}.")
        if value and fmt == UNROUNDED:
            raise ValueError(f"This recipe rounds only the weight, so only that has a {FIXED}.")
        ranges.append(float(value) if _is_number(value) else None)
    return tuple(ranges)


def _per_operand(value: object, defaults: Sequence[object]) -> Sequence[object]:
    if not isinstance(value, Mapping):
        return defaults if value is None else (value,) * 3
    for tensor in value:
        check_name("operand", tensor, OPERANDS)
    return tuple(value.get(t, default) for t, default in zip(OPERANDS, defaults, strict=True))


def _block(block: object, default: Recipe) -> Block | None:
    if default.blocks[0] in (None, ROW):
        if block != default.blocks[0]:
            other = "int8_groups" if "int8" in default.formats else "fp8_block_scaling"
            raise ValueError(f"{default.name} has no blocks. For blocks use {other}.")
        return default.blocks[0]
    sides = tuple(block) if isinstance(block, list | tuple) else ()
    if len(sides) != 2 or not all(type(s) is int and 1 <= s <= MAX_BLOCK_SIDE for s in sides):
        raise ValueError(
            f"A block is (rows, columns), each from 1 to {MAX_BLOCK_SIDE}, such as (1, 32); "
            f"got {block!r}."
        )
    return sides[0], sides[1]


def as_recipe(value: str | AnyRecipe) -> AnyRecipe:
    if isinstance(value, str):
        return recipe(value)
    if not isinstance(value, AnyRecipe):
        raise TypeError(f"Expected a recipe, its name or a Scheme instance, not {value!r}.")
    return value


def is_delayed(value: AnyRecipe | None) -> bool:
    return isinstance(value, Recipe) and value.is_delayed


def quantizes(of: AnyRecipe | None, tensor: str) -> bool:
    return isinstance(of, Scheme) or grid(of, tensor) is not None


def grid(of: AnyRecipe | None, tensor: str) -> Grid | None:
    """None for an operand that is left as it is, and for a scheme, which does not state one."""
    i = OPERANDS.index(tensor)
    if not isinstance(of, Recipe) or of.formats[i] == UNROUNDED:
        return None
    scaling, codes = _FAMILIES[of.name].scaling(of), (of.asymmetric, of.narrow_range)
    return Grid(of.formats[i], of.blocks[i], scaling, *codes, of.fixed_ranges[i])


def method(
    of: AnyRecipe, tensor: str = "activation", columnwise: bool = False, stochastic: bool = False
) -> Method:
    """How a recipe makes one copy of one operand."""
    if isinstance(of, Scheme):
        return Method(of, columnwise)
    own = grid(of, tensor)
    if not own or own.has_free_scales:
        return Method(own or Unrounded(), columnwise)
    quantizer = Quantizer(FORMATS[own.format], own.block, own.scaling, stochastic)
    rotated = columnwise and of.random_hadamard_transform and tensor != "weight"
    return Method(quantizer, columnwise, rotated)


def what_if(name: str, tensor: str, own: AnyRecipe, trains_with_it: bool) -> Recipe:
    """The recipe that a statistic's prefix stands for, on a tensor whose own recipe is `own`."""
    if isinstance(own, Recipe) and own.name == name:
        return own
    if name == "fp8_delayed_scaling":
        raise ValueError(
            "The prefix fp8_delayed_scaling_ is valid only where that recipe is in use, since it "
            "needs the stored scale. Use fp8_current_scaling_ to ask what FP8 would do."
        )
    if not trains_with_it or not isinstance(own, Recipe) or name not in TRAINED_IN_FP8:
        return recipe(name)
    keeps_format = own.name.startswith("fp8_") and quantizes(own, tensor)
    return recipe(name, format=own.formats[OPERANDS.index(tensor)] if keeps_format else "e4m3")
