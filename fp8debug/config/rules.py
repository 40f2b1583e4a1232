"""The rules of a `Config`, as frozen data."""

import dataclasses
import inspect
import math
import numbers
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from fp8debug.config.kernels import Kernel
from fp8debug.config.schedule import Phases, Schedule
from fp8debug.messages import check_name, nearest
from fp8debug.numerics import recipes, statistics
from fp8debug.numerics.recipes import OPERANDS, TENSORS, AnyRecipe
from fp8debug.numerics.statistics import MERGES, Statistic

# Each GEMM's operands, and whether it uses their columnwise copy.
GEMMS: dict[str, dict[str, bool]] = {
    "fprop": {"activation": False, "weight": False},
    "dgrad": {"gradient": False, "weight": True},
    "wgrad": {"gradient": True, "activation": True},
}
# The statistics that can make a GEMM fall back. The last does so by falling below its limit.
FALLBACK_STATS = ("underflows%", "overflows%", "mse", "sqnr_db")
DEFAULT_STATS = (
    *("cur_amax", "nan_count", "inf_count"),
    *("underflows%", "overflows%", "sqnr_db", "mxfp8_underflows%"),
)


class Selector(Protocol):
    """Picks layers in a way that a regular expression cannot. It must be hashable."""

    def selects(self, names: Sequence[str]) -> bool:
        """`names` are one layer's: the bare name first, the expanded one (`up@3`) last."""
        ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConfigRule:
    layers: str | Selector | None = None

    def __post_init__(self) -> None:
        if isinstance(self.layers, str):
            try:
                re.compile(self.layers)
            except (re.error, OverflowError, RecursionError) as error:
                raise ValueError(
                    f"layers={self.layers[:80]!r} is not a regular expression: {error}. "
                    "For any text write .* and not *."
                ) from None
        elif self.layers is not None and not hasattr(self.layers, "selects"):
            raise TypeError(
                f"layers is one regular expression, such as 'a|b', not {self.layers!r}."
            )

    def selects(self, names: Sequence[str]) -> bool:
        """Says whether the rule applies to a layer.

        Args:
            names: The layer's names, from the bare one (`up`) to the expanded one (`up@3`).

        Returns:
            Whether `layers` matches any of them.
        """
        if isinstance(self.layers, str):
            return any(re.search(self.layers, name) for name in names)
        return self.layers is None or self.layers.selects(names)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Scheduled(ConfigRule):
    tensors: Sequence[str] = OPERANDS
    freq: int = 1
    start_step: int | None = None
    end_step: int | None = None
    start_end_list: Sequence[Sequence[int | None]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(tensors=_names("tensor", self.tensors, TENSORS))
        if self.schedule and self.start_end_list is not None:
            vars(self).update(start_end_list=tuple(map(tuple, self.start_end_list)))

    @property
    def schedule(self) -> Schedule:
        """The steps at which the rule applies."""
        return Schedule.of(self.freq, self.start_step, self.end_step, self.start_end_list)


@dataclasses.dataclass(frozen=True)
class Watch(_Scheduled):
    """A rule that logs statistics of the tensors of each matmul.

    The three results (output, dgrad, wgrad) are never quantized, so they get only the statistics
    that need no recipe.

    In a model that quantizes itself, a bare statistic is an *audit* of the model's own cast. A cast
    is recognized by its form: a division or product by a scale, any clipping or rounding, then a
    conversion to 8 bits or fewer. It is followed through the other operand's scale, which qwix
    folds into a gradient, and through a write to a KV cache. `fd.fake_quantize` makes no narrow
    dtype, so it is no cast. An audit has `underflows%`, `overflows%`, `mse`, `sqnr_db`,
    `scale_inv_min` and `scale_inv_max`. An integer overflows when its code is more than a whole
    step from the scaled value. The error is that of the codes times whatever the program really
    multiplies them by, so a scale that comes back with another value or axis shows as error.

    - A product ahead of the last one, as in `x / amax * 127`, is the cast's if the program undoes
      it, if it is made from the tensor's own amax, or if one of the last two is the format's
      largest value. One after the cast is the cast's if it takes the scale out. Any other is the
      model's own gain.
    - A clip ahead of the scale is the cast's if the scale is made for its bound. Otherwise one at
      zero is the model's ReLU, and with any other the error is unavailable.
    - Also unavailable: the error of a weight that is stored quantized; that of a cast with a zero
      point, a fixed offset or a scale that is not seen to be taken out, whose `record.recipe` is a
      bare `program`; every statistic of such a tensor and of the result, if the matmul gets bare
      codes; and a result that the program holds only in pieces, or with a scale left in it.

    Args:
        stats: Names such as "cur_amax" or "nvfp4_underflows%", or `Statistic`s.
        layers: A regular expression that is searched for in each layer's name. By default, all.
        tensors: Any of activation, weight, gradient, output, dgrad and wgrad. By default, the
            first three.
        freq: Applies on the steps that this divides.
        start_step: The first step at which it applies.
        end_step: The last.
        start_end_list: Several `(start, end)` windows, in place of those two.
        only_under: Skips, with a warning, layers that are not quantized with this recipe.
        per_expert: Gives each expert of a grouped product records of its own too, with its count
            of `tokens`.
    """

    stats: Sequence[str | Statistic | Mapping[str, object]] = DEFAULT_STATS
    only_under: str | None = dataclasses.field(default=None, kw_only=True)
    per_expert: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        stats = [self.stats] if isinstance(self.stats, str | Mapping | Statistic) else self.stats
        vars(self).update(stats=tuple(_Frozen.of(stat) for stat in stats))
        if not self.stats:
            raise ValueError("Watch needs at least one statistic, such as ['cur_amax'].")
        chosen = () if self.stats == DEFAULT_STATS else self.stats  # The defaults suit any tensor.
        for request in (statistics.parse(s) for s in chosen if not isinstance(s, Statistic)):
            if not set(fits := request.tensors) & set(self.tensors):
                raise ValueError(
                    f"{request.name} is a statistic of {', '.join(fits)}, and this rule watches "
                    f"only {', '.join(self.tensors)}. Change tensors=, or drop the statistic."
                )
        if self.only_under is not None:
            check_name("recipe", self.only_under, recipes.RECIPE_NAMES)


@dataclasses.dataclass(frozen=True)
class Quantize(_Scheduled):
    """A rule that emulates a recipe, by rounding the operands of matmuls. The later rule wins.

    Each operand is quantized from its original values, along its GEMM's contracted axis. The
    product is the program's own, at the program's `precision`. Where a 16-bit dtype cannot hold the
    quantized values exactly, the product is taken in float32, so emulation adds no rounding or
    overflow of its own. A kernel is the exception, since it takes only its own dtype. A GEMM that
    the model has already quantized is refused.

    The noise of stochastic rounding is a function of `seed`, the step, the layer and the element's
    position in its shard, so a run repeats exactly, and remat rounds as the first pass did. Without
    a step, a digest of the gradient stands in for it.

    A rule with a schedule needs each call's step. One program holds all the phases of the run.

    Args:
        recipe: A name, a `Recipe` or a `Scheme`. None is full precision.
        layers: A regular expression that is searched for in each layer's name. By default, all.
        gemms: Any of fprop (the forward product), dgrad and wgrad (the backward ones).
        tensors: Which operands are rounded: any of activation, weight and gradient.
        seed: Of stochastic rounding.
        only_under: Makes the rule an error on a layer that earlier rules do not quantize with the
            recipe of this name.
        keep_format: Lets an operand keep the element format that earlier rules gave it.
        freq: Applies on the steps that this divides.
        start_step: The first step at which it applies.
        end_step: The last.
        start_end_list: Several `(start, end)` windows, in place of those two.
        when: Makes the rule a fallback, as in `{"underflows%": 20}`. Both operands of a GEMM get
            `recipe` on each run in which one of `tensors` passes a limit under the earlier rules:
            above it for "underflows%", "overflows%" or "mse", and below it for "sqnr_db". Such
            runs are counted as `fallbacks`, in a record of the GEMM's output, dgrad or wgrad.
    """

    recipe: str | AnyRecipe | None
    _: dataclasses.KW_ONLY
    gemms: Sequence[str] = tuple(GEMMS)
    tensors: Sequence[str] = OPERANDS
    seed: int = 0
    only_under: str | None = None
    keep_format: bool = False
    when: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        vars(self).update(
            recipe=None if self.recipe is None else recipes.as_recipe(self.recipe),
            gemms=_names("GEMM", self.gemms, GEMMS),
            tensors=_names("operand", self.tensors, OPERANDS),
            when=None if self.when is None else _limits(self.when),
        )
        super().__post_init__()
        if self.when and self.recipe and recipes.is_delayed(recipes.as_recipe(self.recipe)):
            raise ValueError("A fallback keeps no amax history. Use fp8_current_scaling.")
        if not any(tensor in GEMMS[gemm] for gemm in self.gemms for tensor in self.tensors):
            raise ValueError(f"None of {self.tensors} is an operand of {self.gemms}.")
        if type(self.seed) is not int:
            raise TypeError(f"seed must be an integer, not {self.seed!r}.")


HOOK_KEYWORDS = (
    *("layer_name", "tensor_name", "iteration", "tensor"),
    *("rowwise_quantized_tensor", "columnwise_quantized_tensor", "quantizer"),
)


def keywords_of(hook: Callable[..., object], offered: Sequence[str] = HOOK_KEYWORDS) -> list[str]:
    """Those of the `offered` keywords that a user's function takes. It must need no other."""
    parameters = inspect.signature(hook).parameters
    for name, p in parameters.items():
        is_variadic = p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        if name not in offered and p.default is p.empty and not is_variadic:
            raise TypeError(
                f"The hook {getattr(hook, '__qualname__', hook)} asks for {name!r}, which it is "
                f"not given. {nearest(name, offered)}"
            )
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return [keyword for keyword in offered if takes_all or keyword in parameters]


def hook_signature(*keywords: str) -> inspect.Signature:
    """For a hook that works out what it needs. It is always told the layer, tensor and step."""
    names = dict.fromkeys([*HOOK_KEYWORDS[:3], *keywords])
    return inspect.Signature([inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in names])


@dataclasses.dataclass(frozen=True)
class Inspect(_Scheduled):
    """A rule that calls a function of your own on the tensors of each matmul.

    A scanned stack is traced once, so there `layer_name` is the stack's, unless the hook is
    `on_host`. The quantized copies round to nearest. In a call without a step, `iteration` is -1.

    Args:
        hook: Traced JAX code. It is given those of `layer_name`, `tensor_name`, `iteration`,
            `tensor`, `rowwise_quantized_tensor`, `columnwise_quantized_tensor` and `quantizer` that
            it names. It returns None, or a dictionary of scalars that join the record.
        layers: A regular expression that is searched for in each layer's name. By default, all.
        tensors: Any of activation, weight, gradient, output, dgrad and wgrad. By default, the
            first three.
        freq: Applies on the steps that this divides.
        start_step: The first step at which it applies.
        end_step: The last.
        start_end_list: Several `(start, end)` windows, in place of those two.
        merge: How parts combine, for all of those scalars or by name, as for `Statistic`.
        on_host: Makes the hook plain Python. It runs when the records are read, is given NumPy
            arrays, and may write files. Whole tensors then travel to the host. It must not compute
            with JAX: inside `instrument`'s callback, that hangs a program on several devices.
    """

    hook: Callable[..., Mapping[str, object] | None]
    _: dataclasses.KW_ONLY
    merge: str | Mapping[str, str] = "mean"
    on_host: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.hook):
            raise TypeError(f"Inspect takes a function, not {self.hook!r}.")
        vars(self).update(merge=_Frozen.of(self.merge))
        for merge in self.merge.values() if isinstance(self.merge, Mapping) else [self.merge]:
            check_name("merge", merge, MERGES)


@dataclasses.dataclass(frozen=True, init=False)
class Config:
    """Rules, in order, with the settings that they share. A `Config` is itself a rule.

    Args:
        *rules: `Watch`, `Quantize` and `Inspect` rules, or other configs.
        recipe: What a bare "underflows%" means on a layer that is not quantized.
        attention: Also watches and quantizes the products of two activations.
        strict: Makes a matmul that cannot be watched or quantized an error, and not a warning.
        kernels: Declares calls to be matmuls.
        kv_cache: Rounds attention's keys and values as this recipe does an activation, with one
            token of one head as a row.
    """

    rules: tuple[ConfigRule, ...]
    recipe: AnyRecipe | None
    attention: bool
    strict: bool
    kernels: tuple[Kernel, ...]
    kv_cache: AnyRecipe | None

    def __init__(
        self,
        *rules: "ConfigRule | Config",
        recipe: str | AnyRecipe | None = None,
        attention: bool = False,
        strict: bool = False,
        kernels: Sequence[Kernel] = (),
        kv_cache: str | AnyRecipe | None = None,
    ):
        declared = [kernels] if isinstance(kernels, Kernel) else list(kernels)
        if not all(isinstance(kernel, Kernel) for kernel in declared):
            raise TypeError(f"kernels is a list of fd.Kernel, not {kernels!r}.")
        flat: list[ConfigRule] = []
        inherited = cached = None
        for rule in rules:
            if isinstance(rule, Config):
                flat += rule.rules
                inherited, attention = rule.recipe or inherited, attention or rule.attention
                strict, declared = strict or rule.strict, [*declared, *rule.kernels]
                cached = rule.kv_cache or cached
            elif isinstance(rule, ConfigRule):
                flat.append(rule)
            else:
                raise TypeError(f"A Config holds Watch, Quantize, Inspect or Config, not {rule!r}.")
        recipe = inherited if recipe is None else recipes.as_recipe(recipe)
        cached = cached if kv_cache is None else recipes.as_recipe(kv_cache)
        if cached and (recipes.is_delayed(cached) or not recipes.quantizes(cached, "activation")):
            raise ValueError(f"{cached!r} cannot round a KV cache. Use one like fp8_per_channel.")
        settings = {"recipe": recipe, "attention": attention, "strict": strict, "kv_cache": cached}
        vars(self).update(settings, rules=tuple(flat), kernels=tuple(declared))


def phases_of(config: Config) -> Phases:
    """The parts of a run that are quantized differently."""
    schedules = (rule.schedule for rule in config.rules if isinstance(rule, Quantize))
    return Phases(tuple(dict.fromkeys(each for each in schedules if not each.is_always)))


def as_config(config: Config | ConfigRule | None) -> Config:
    """With no config, or no rules in it, the default statistics are watched."""
    config = Config() if config is None else Config(config)
    return config if config.rules or config.kv_cache else Config(config, Watch())


def _names(kind: str, names: str | Sequence[str], valid: Collection[str]) -> tuple[str, ...]:
    names = [names] if isinstance(names, str) else list(names)
    if not names:
        raise ValueError(f"Name at least one {kind}: {', '.join(valid)}.")
    for name in names:
        check_name(kind, name, valid)
    return tuple(dict.fromkeys(names))


def _limits(when: object) -> object:
    if not isinstance(when, Mapping) or not when:
        raise TypeError(f"when maps statistics to limits, as in {{'mse': 1e-4}}, not {when!r}.")
    for name, limit in when.items():
        check_name("statistic of a fallback", name, FALLBACK_STATS)
        if (
            isinstance(limit, bool)
            or not isinstance(limit, numbers.Real)
            or not math.isfinite(limit)
        ):
            raise ValueError(f"The limit of {name} must be a finite number, not {limit!r}.")
    return _Frozen({name: float(limit) for name, limit in when.items()})


class _Frozen(dict[str, object]):
    """A copy of a user's mapping that can be hashed, so that rules can be static arguments."""

    @classmethod
    def of(cls, value: object) -> object:
        if isinstance(value, Mapping):
            return cls({key: cls.of(item) for key, item in value.items()})
        return value

    def __hash__(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return hash(frozenset(self.items()))
