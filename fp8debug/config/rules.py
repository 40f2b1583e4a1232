"""The rules of a `Config`, as frozen data."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from fp8debug.config.kernels import Kernel
from fp8debug.config.schedule import Schedule
from fp8debug.messages import check_name
from fp8debug.numerics import recipes, statistics
from fp8debug.numerics.recipes import OPERANDS, TENSORS, AnyRecipe
from fp8debug.numerics.statistics import MERGES, Statistic

# Each GEMM's operands, and whether it uses their columnwise copy.
GEMMS: dict[str, dict[str, bool]] = {
    "fprop": {"activation": False, "weight": False},
    "dgrad": {"gradient": False, "weight": True},
    "wgrad": {"gradient": True, "activation": True},
}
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
class Rule:
    layers: str | Selector | None = None

    def __post_init__(self) -> None:
        if isinstance(self.layers, str):
            try:
                re.compile(self.layers)
            except re.error as error:
                raise ValueError(
                    f"layers={self.layers!r} is not a regular expression: {error}. "
                    "For any text write .* and not *."
                ) from None
        elif self.layers is not None and not hasattr(self.layers, "selects"):
            raise TypeError(
                f"layers is one regular expression, such as 'a|b', not {self.layers!r}."
            )

    def selects(self, names: Sequence[str]) -> bool:
        if isinstance(self.layers, str):
            return any(re.search(self.layers, name) for name in names)
        return self.layers is None or self.layers.selects(names)

    def _set(self, **fields: Any) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Scheduled(Rule):
    tensors: Sequence[str] = OPERANDS
    freq: int = 1
    start_step: int | None = None
    end_step: int | None = None
    start_end_list: Sequence[Sequence[int | None]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(tensors=_names("tensor", self.tensors, TENSORS))
        if self.schedule and self.start_end_list is not None:
            self._set(start_end_list=tuple(map(tuple, self.start_end_list)))

    @property
    def schedule(self) -> Schedule:
        return Schedule.of(self.freq, self.start_step, self.end_step, self.start_end_list)


@dataclasses.dataclass(frozen=True)
class Watch(_Scheduled):
    """Logs statistics of the activation, weight and gradient, or of the `tensors` named.

    The three results (output, dgrad, wgrad) are never quantized, so they get only the statistics
    that need no recipe. With `only_under`, the rule skips, with a warning, layers that are not
    quantized with the recipe of that name. With `per_expert`, each expert of a grouped product
    gets records of its own too, with its count of `tokens`.
    """

    stats: Sequence[Any] = DEFAULT_STATS
    only_under: str | None = dataclasses.field(default=None, kw_only=True)
    per_expert: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        stats = [self.stats] if isinstance(self.stats, str | Mapping | Statistic) else self.stats
        self._set(stats=tuple(_Frozen.of(stat) for stat in stats))
        if not self.stats:
            raise ValueError("Watch needs at least one statistic, such as ['cur_amax'].")
        for stat in self.stats:
            if not isinstance(stat, Statistic):
                self._check_answerable(statistics.parse(stat))
        if self.only_under is not None:
            check_name("recipe", self.only_under, recipes.RECIPE_NAMES)

    def _check_answerable(self, request: statistics.Request) -> None:
        fits = ("gradient",) if request.base == statistics.HARM else OPERANDS
        if (
            request.needs_recipe
            and not set(fits) & set(self.tensors)
            and self.stats != DEFAULT_STATS
        ):
            raise ValueError(
                f"{request.name} is a statistic of {', '.join(fits)}, and this rule watches only "
                f"{', '.join(self.tensors)}. Change tensors=, or drop the statistic."
            )


@dataclasses.dataclass(frozen=True)
class Quantize(Rule):
    """Emulates a recipe on these operands of these GEMMs. None is full precision.

    The later rule wins. With `only_under`, the rule is an error on a layer that earlier rules do
    not quantize with the recipe of that name. With `keep_format`, an operand keeps the element
    format that earlier rules gave it.
    """

    recipe: str | AnyRecipe | None
    _: dataclasses.KW_ONLY
    gemms: Sequence[str] = tuple(GEMMS)
    tensors: Sequence[str] = OPERANDS
    seed: int = 0
    only_under: str | None = None
    keep_format: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            recipe=None if self.recipe is None else recipes.as_recipe(self.recipe),
            gemms=_names("GEMM", self.gemms, GEMMS),
            tensors=_names("operand", self.tensors, OPERANDS),
        )
        if not any(tensor in GEMMS[gemm] for gemm in self.gemms for tensor in self.tensors):
            raise ValueError(f"None of {self.tensors} is an operand of {self.gemms}.")
        if type(self.seed) is not int:
            raise TypeError(f"seed must be an integer, not {self.seed!r}.")


HOOK_KEYWORDS = (
    *("layer_name", "tensor_name", "iteration", "tensor"),
    *("rowwise_quantized_tensor", "columnwise_quantized_tensor", "quantizer"),
)


@dataclasses.dataclass(frozen=True)
class Inspect(_Scheduled):
    """Calls `hook`, which is traced JAX code, with those of `HOOK_KEYWORDS` that it names.

    It returns None, or a dictionary of scalars that join the record. `merge` says how parts
    combine, for all of them or by name, as for `Statistic`.

    With `on_host`, the hook is instead plain Python. It runs when the records are read, is given
    NumPy arrays, and may write files. Whole tensors then travel to the host. It must not compute
    with JAX: inside `instrument`'s callback, that hangs a program on several devices.
    """

    hook: Callable[..., Mapping[str, Any] | None]
    _: dataclasses.KW_ONLY
    merge: str | Mapping[str, str] = "mean"
    on_host: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.hook):
            raise TypeError(f"Inspect takes a function, not {self.hook!r}.")
        self._set(merge=_Frozen.of(self.merge))
        for merge in self.merge.values() if isinstance(self.merge, Mapping) else [self.merge]:
            check_name("merge", merge, MERGES)


@dataclasses.dataclass(frozen=True, init=False)
class Config:
    """Rules, in order. A `Config` is itself a rule.

    `recipe` is what a bare "underflows%" means on a site that is not quantized. `attention` makes
    sites of the products of two activations as well. With `strict`, a matmul that cannot be
    watched or quantized is an error, and not a warning. `kernels` declares calls to be matmuls.
    """

    rules: tuple[Rule, ...]
    recipe: AnyRecipe | None
    attention: bool
    strict: bool
    kernels: tuple[Kernel, ...]

    def __init__(
        self,
        *rules: "Rule | Config",
        recipe: str | AnyRecipe | None = None,
        attention: bool = False,
        strict: bool = False,
        kernels: Sequence[Kernel] = (),
    ):
        declared = [kernels] if isinstance(kernels, Kernel) else list(kernels)
        if not all(isinstance(kernel, Kernel) for kernel in declared):
            raise TypeError(f"kernels is a list of fd.Kernel, not {kernels!r}.")
        flat: list[Rule] = []
        inherited = None
        for rule in rules:
            if isinstance(rule, Config):
                flat += rule.rules
                inherited, attention = rule.recipe or inherited, attention or rule.attention
                strict, declared = strict or rule.strict, [*declared, *rule.kernels]
            elif isinstance(rule, Rule):
                flat.append(rule)
            else:
                raise TypeError(f"A Config holds Watch, Quantize, Inspect or Config, not {rule!r}.")
        own = inherited if recipe is None else recipes.as_recipe(recipe)
        fields = {"rules": tuple(flat), "recipe": own, "attention": attention, "strict": strict}
        for name, value in (fields | {"kernels": tuple(declared)}).items():
            object.__setattr__(self, name, value)


def as_config(config: Config | Rule | None) -> Config:
    """With no config, or no rules in it, the default statistics are watched."""
    config = Config() if config is None else Config(config)
    return config if config.rules else Config(config, Watch())


def _names(kind: str, names: str | Sequence[str], valid: Any) -> tuple[str, ...]:
    names = [names] if isinstance(names, str) else list(names)
    if not names:
        raise ValueError(f"Name at least one {kind}: {', '.join(valid)}.")
    for name in names:
        check_name(kind, name, valid)
    return tuple(dict.fromkeys(names))


class _Frozen(dict[str, Any]):
    """A copy of a user's mapping that can be hashed, so that rules can be static arguments."""

    @classmethod
    def of(cls, value: Any) -> Any:
        return (
            cls({k: cls.of(v) for k, v in value.items()}) if isinstance(value, Mapping) else value
        )

    def __hash__(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return hash(frozenset(self.items()))
