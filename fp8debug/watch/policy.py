"""What the rules that select one layer ask of it, whichever of its GEMMs the program has."""

import dataclasses
from collections.abc import Iterator, Sequence

from fp8debug.config.rules import GEMMS, Config, ConfigRule, Inspect, Quantize, Watch
from fp8debug.numerics import recipes, statistics
from fp8debug.numerics.recipes import OPERANDS, AnyRecipe, Recipe
from fp8debug.numerics.statistics import HARM, Request, Statistic
from fp8debug.numerics.tensors import DEFAULT_RECIPE
from fp8debug.program.matmuls.gemm import Gemm
from fp8debug.program.matmuls.geometry import BACKWARD
from fp8debug.program.matmuls.inventory import Matmuls
from fp8debug.watch.remedies.fitted import Calibrated


@dataclasses.dataclass(frozen=True)
class Policy:
    rules: Sequence[ConfigRule]
    default: AnyRecipe  # what a bare statistic is about where nothing is quantized
    used: dict[tuple[str, str], AnyRecipe | None]  # by (GEMM, operand)
    seed: int = 0
    trained_with: frozenset[str] = frozenset()
    fallbacks: tuple[tuple[str, Quantize], ...] = ()  # (GEMM, a rule with `when`), in their order

    @classmethod
    def of(cls, rules: Sequence[ConfigRule], config: Config, layer: str) -> "Policy":
        policy = cls(rules, config.recipe or recipes.recipe(DEFAULT_RECIPE), {})
        for rule in (rule for rule in rules if isinstance(rule, Quantize)):
            if not policy.admits(rule):
                raise ValueError(
                    f"{rule} applies only under {rule.only_under}, which {layer!r} does not use. "
                    f"Put fd.Quantize({rule.only_under!r}) before it."
                )
            policy = policy._after(rule)
        return policy

    def _after(self, rule: Quantize) -> "Policy":
        chosen = None if rule.recipe is None else recipes.as_recipe(rule.recipe)
        places = [(g, t) for g in rule.gemms for t in rule.tensors if t in GEMMS[g]]
        gemms = dict(places)
        if rule.when:
            added = tuple((gemm, rule) for gemm in gemms)
            return dataclasses.replace(self, fallbacks=self.fallbacks + added)
        kept = tuple(fallback for fallback in self.fallbacks if fallback[0] not in gemms)
        policy = dataclasses.replace(self, fallbacks=kept)
        for gemm, tensor in places:
            recipe, earlier = chosen, policy.own(tensor)[0]
            if rule.keep_format and isinstance(recipe, Recipe) and isinstance(earlier, Recipe):
                recipe = dataclasses.replace(recipe, formats=earlier.formats)
            policy = dataclasses.replace(policy, used=policy.used | {(gemm, tensor): recipe})
        if not chosen:
            return policy
        names = self.trained_with | {chosen.name}
        return dataclasses.replace(policy, seed=rule.seed, trained_with=names)

    @property
    def calibrated(self) -> Calibrated | None:
        """The last rule for the forward product, if it brings remedies."""
        rules = (r for r in reversed(self.rules) if isinstance(r, Quantize) and "fprop" in r.gemms)
        last = next((r for r in rules if set(r.tensors) & set(GEMMS["fprop"]) and not r.when), None)
        return last if isinstance(last, Calibrated) else None

    def admits(self, rule: Quantize | Watch) -> bool:
        return not rule.only_under or rule.only_under in self.trained_with

    def own(self, tensor: str, columnwise: bool = False) -> tuple[AnyRecipe, bool]:
        """This copy's recipe, else the other copy's, else the config's; and if it is in use."""
        gemms = sorted(
            (g for g in GEMMS if tensor in GEMMS[g]), key=lambda g: GEMMS[g][tensor] != columnwise
        )
        found = [recipe for gemm in gemms if (recipe := self.used.get((gemm, tensor)))]
        return (found[0], recipes.quantizes(found[0], tensor)) if found else (self.default, False)

    def watches(self, tensor: str) -> list[Watch]:
        return [rule for rule in self.rules if isinstance(rule, Watch) and tensor in rule.tensors]

    def inspects(self, tensor: str) -> list[Inspect]:
        return [rule for rule in self.rules if isinstance(rule, Inspect) and tensor in rule.tensors]

    @property
    def delayed(self) -> dict[str, Recipe]:
        """The operands that keep a delayed scale: to be quantized with it, or to be asked about."""
        needed = [
            (tensor, recipe)
            for (_, tensor), recipe in sorted(self.used.items(), key=lambda item: item[0])
        ]
        for tensor in OPERANDS:
            needed += [(tensor, self.own(tensor)[0])] * bool(self.inspects(tensor))
            for request in (
                r for rule in self.watches(tensor) if self.admits(rule) for r in asked(rule, tensor)
            ):
                if isinstance(request, Request) and request.needs_recipe:
                    about = OPERANDS[:2] if request.base == HARM else [tensor]
                    owns = [(name, self.own(name, request.columnwise)[0]) for name in about]
                    needed += [
                        (name, own) for name, own in owns if request.prefix in (None, own.name)
                    ]
        return {t: r for t, r in needed if isinstance(r, Recipe) and recipes.is_delayed(r)}


def quantizes(config: Config) -> bool:
    rules = (rule for rule in config.rules if isinstance(rule, Quantize))
    return bool(config.kv_cache) or any(rule.recipe for rule in rules)


def needing_gradients(matmuls: Matmuls, config: Config) -> Iterator[Gemm]:
    """The sites that must have a backward pass, even if training leaves them alone."""

    def looks_back(rule: ConfigRule) -> bool:
        if isinstance(rule, Quantize):
            return isinstance(rule.recipe, Recipe) and rule.recipe.is_delayed
        return isinstance(rule, Watch | Inspect) and not set(rule.tensors).isdisjoint(BACKWARD)

    rules = list(filter(looks_back, config.rules))
    for gemm in matmuls.sites:
        # A custom rule would otherwise multiply zero tangents in the forward pass.
        has_rule = any(eqn.primitive.name == "custom_jvp_call" for eqn in gemm.matmul.scope.eqns)
        if has_rule or any(r.selects(gemm.names(i)) for r in rules for i in gemm.iterations()):
            yield gemm


def asked(rule: Watch, tensor: str) -> list[Request | Statistic]:
    """The rule's statistics that mean something for this tensor."""

    parsed = (s if isinstance(s, Statistic) else statistics.parse(s, tensor) for s in rule.stats)
    return [stat for stat in parsed if isinstance(stat, Statistic) or tensor in stat.tensors]
