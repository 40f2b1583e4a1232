"""Applies a config's rules to the sites: what each layer quantizes, and which probes it has."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fp8debug.config.rules import GEMMS, Config, Inspect, Quantize, Rule, Watch
from fp8debug.config.schedule import Schedule
from fp8debug.matmuls import geometry
from fp8debug.matmuls.geometry import Tensor
from fp8debug.matmuls.sites import Matmul
from fp8debug.messages import nearest
from fp8debug.numerics import recipes, statistics
from fp8debug.numerics.recipes import OPERANDS, TENSORS, AnyRecipe, Method, Recipe
from fp8debug.numerics.statistics import HARM, Request, Statistic
from fp8debug.numerics.survey import PROGRAM, Survey, can_audit, method_for
from fp8debug.numerics.tensors import DEFAULT_RECIPE
from fp8debug.transform.probes import Amax, Harm, HostHook, Probe, Statistics, TracedHook

Warn = Callable[[str], None]


@dataclasses.dataclass(frozen=True)
class Treatment:
    """What is done to one layer."""

    methods: tuple[tuple[tuple[str, str], Method], ...] = ()  # by (GEMM, operand)
    seed: int = 0
    probes: tuple[Probe, ...] = ()
    delayed: tuple[tuple[str, Recipe], ...] = ()  # the operands that keep a delayed scale
    # For each watched tensor, the fields of its records that never change.
    facts: tuple[tuple[str, tuple[tuple[str, Any], ...]], ...] = ()

    def probes_of(self, tensor: str) -> list[Probe]:
        return [probe for probe in self.probes if probe.tensor == tensor]


@dataclasses.dataclass(frozen=True)
class Treated:
    """A site, and the treatment of each iteration of its loops."""

    matmul: Matmul
    tensors: dict[str, Tensor]
    treatments: tuple[Treatment, ...]
    choice: np.ndarray  # one index into `treatments` for each iteration

    def width(self, tensor: str) -> int:
        """How many words a tensor's probes need: each has one that says that it ran."""
        return max(sum(1 + p.size for p in t.probes_of(tensor)) for t in self.treatments)


def treat(matmuls: Sequence[Matmul], config: Config, warn: Warn) -> list[Treated]:
    """The sites that some rule does something to."""
    treated, unused, every_name = [], dict(enumerate(config.rules)), []
    for matmul in (m for m in matmuls if not m.why_skipped):
        tensors, treatments, choice = geometry.tensors_of(matmul), {}, []
        by_rules: dict[tuple[int, ...], int] = {}
        for iteration in matmul.iterations():
            names = (matmul.bare_name, matmul.layer(), matmul.layer(iteration))
            every_name += names
            selected = tuple(i for i, rule in enumerate(config.rules) if rule.selects(names))
            if selected not in by_rules:
                rules = [config.rules[i] for i in selected]
                treatment = _Layer(matmul, tensors, rules, config, warn).treatment()
                by_rules[selected] = treatments.setdefault(treatment, len(treatments))
                unused = {i: rule for i, rule in unused.items() if i not in selected}
            choice.append(by_rules[selected])
        if any(t.methods or t.probes for t in treatments):
            lengths = [loop.length for loop in matmul.loops]
            choices = np.array(choice, np.int32).reshape(lengths)
            treated.append(Treated(matmul, tensors, tuple(treatments), choices))
    for rule in unused.values():
        _refuse_unused(rule, every_name, warn)
    return treated


def _refuse_unused(rule: Rule, names: Sequence[str], warn: Warn) -> None:
    offer = nearest(rule.layers, names)
    if isinstance(rule.layers, str):
        raise ValueError(f"{type(rule).__name__}(layers={rule.layers!r}) matches no site. {offer}")
    warn(f"{rule.layers} selects no site. {offer}")


class _Layer:
    """The rules that select one layer, resolved."""

    def __init__(
        self,
        matmul: Matmul,
        tensors: dict[str, Tensor],
        rules: list[Rule],
        config: Config,
        warn: Warn,
    ):
        self.matmul, self.tensors, self.rules, self.warn = matmul, tensors, rules, warn
        self.name = matmul.layer()
        self.default = config.recipe or recipes.recipe(DEFAULT_RECIPE)
        self.used: dict[tuple[str, str], AnyRecipe | None] = {}
        self.delayed: dict[str, Recipe] = {}
        self.unavailable: dict[str, list[str]] = collections.defaultdict(list)
        self.audited = matmul.audit.formats if matmul.audit else {}
        self.seed = 0
        self.trained_with: set[str] = set()
        for rule in rules:
            if isinstance(rule, Quantize):
                self._apply(rule)

    def _apply(self, rule: Quantize) -> None:
        if rule.only_under and rule.only_under not in self.trained_with:
            raise ValueError(
                f"{rule} applies only under {rule.only_under}, which {self.name!r} does not use. "
                f"Put fd.Quantize({rule.only_under!r}) before it."
            )
        chosen = None if rule.recipe is None else recipes.as_recipe(rule.recipe)
        if chosen and self.matmul.audit:
            raise ValueError(
                f"{self.name!r} is already quantized by the model. Narrow Quantize's layers."
            )
        for gemm, tensor in ((g, t) for g in rule.gemms for t in rule.tensors if t in GEMMS[g]):
            recipe, earlier = chosen, self.own(tensor)[0]
            if rule.keep_format and isinstance(recipe, Recipe) and isinstance(earlier, Recipe):
                recipe = dataclasses.replace(recipe, formats=earlier.formats)
            self.used[gemm, tensor] = recipe
        if chosen:
            self.seed = rule.seed
            self.trained_with.add(chosen.name)

    def own(self, tensor: str, columnwise: bool = False) -> tuple[AnyRecipe, bool]:
        """This copy's recipe, else the other copy's, else the config's; and if it is in use."""
        gemms = sorted(
            (g for g in GEMMS if tensor in GEMMS[g]), key=lambda g: GEMMS[g][tensor] != columnwise
        )
        found = [recipe for gemm in gemms if (recipe := self.used.get((gemm, tensor)))]
        return (found[0], True) if found else (self.default, False)

    def _needs_scale(self, tensor: str, recipe: Any) -> None:
        if recipes.is_delayed(recipe):
            self.delayed[tensor] = recipe

    def treatment(self) -> Treatment:
        methods = {}
        for (gemm, tensor), recipe in sorted(self.used.items(), key=lambda item: item[0]):
            if recipe:
                self._needs_scale(tensor, recipe)
                noisy = _is_stochastic(recipe, tensor)
                methods[gemm, tensor] = recipes.method(recipe, tensor, GEMMS[gemm][tensor], noisy)
        probes = [probe for tensor in TENSORS for probe in self._probes(tensor)]
        watched = dict.fromkeys(probe.tensor for probe in probes)
        facts = tuple((tensor, tuple(self._facts(tensor).items())) for tensor in watched)
        # An amax comes first, so that its place in the tensor's words is known.
        amaxes = [Amax.of(tensor, self.tensors[tensor]) for tensor in self.delayed]
        delayed = tuple(self.delayed.items())
        return Treatment(tuple(methods.items()), self.seed, (*amaxes, *probes), delayed, facts)

    def _facts(self, tensor: str) -> dict[str, Any]:
        weight = self.matmul.weight
        fixed = not (self.matmul.is_attention or (weight and weight.selected))
        facts: dict[str, Any] = {"constant": tensor == "weight" and fixed}
        facts["unavailable"] = tuple(dict.fromkeys(self.unavailable[tensor]))
        if tensor in self.audited:
            facts |= {"recipe": f"{PROGRAM}:{self.audited[tensor]}", "quantized": True}
        elif tensor in OPERANDS:
            own, facts["quantized"] = self.own(tensor)
            element = f":{own.formats[OPERANDS.index(tensor)]}" if isinstance(own, Recipe) else ""
            facts["recipe"] = own.name + element
        return facts

    def _probes(self, tensor: str) -> list[Probe]:
        where, probes = self.tensors[tensor], []
        asked: dict[Schedule, dict[Any, None]] = collections.defaultdict(dict)
        for rule in self.rules:
            if isinstance(rule, Watch) and tensor in rule.tensors and self._applies(rule):
                parse = lambda s: s if isinstance(s, Statistic) else statistics.parse(s, tensor)
                asked[rule.schedule] |= dict.fromkeys(map(parse, rule.stats))
            elif isinstance(rule, Inspect) and tensor in rule.tensors and not self._exists(tensor):
                self.warn(
                    f"Inspect skips the {tensor} of {self.name!r}: the model scales it itself."
                )
            elif isinstance(rule, Inspect) and tensor in rule.tensors:
                own = self.own(tensor)[0] if tensor in OPERANDS else None
                self._needs_scale(tensor, own)
                kind = HostHook if rule.on_host else TracedHook
                probes.append(
                    kind(tensor, where, rule.schedule, rule.hook, rule.merge, own, self.name)
                )
        for schedule, stats in asked.items():
            requests = [s for s in stats if isinstance(s, Request) and self._fits(s, tensor)]
            items = tuple((r, self._method(r, tensor)) for r in requests if r.base != HARM)
            if items or self.unavailable[tensor]:
                probes.append(
                    Statistics(tensor, where, schedule, Survey(items, where.view, where.shape))
                )
            probes += [self._harm(r, schedule) for r in requests if r.base == HARM]
            probes += [
                TracedHook(tensor, where, schedule, _AsHook(s), s.merge, None, self.name)
                for s in stats
                if isinstance(s, Statistic) and self._exists(tensor)
            ]
        owners: dict[str, Any] = {}
        for probe in probes:
            for name in probe.names if isinstance(probe, TracedHook) else ():
                if owners.setdefault(name, probe.hook) != probe.hook:
                    raise ValueError(f"Two hooks log {name!r} for {self.name!r}. Rename one.")
        return probes

    def _applies(self, rule: Watch) -> bool:
        if rule.only_under and rule.only_under not in self.trained_with:
            self.warn(
                f"{self.name!r} is not quantized with {rule.only_under}, "
                f"so it does not log {list(rule.stats)}."
            )
            return False
        return True

    def _fits(self, request: Request, tensor: str) -> bool:
        if request.needs_recipe and tensor not in (
            ["gradient"] if request.base == HARM else OPERANDS
        ):
            return False
        if not (available := self._is_available(request, tensor)):
            self.unavailable[tensor].append(request.name)
        return available

    def _is_available(self, request: Request, tensor: str) -> bool:
        stored = self.matmul.weight and self.matmul.weight.stored_narrow
        if not self._exists(tensor):
            return False
        if request.base == HARM:
            return not (stored or self.matmul.audit)
        if not request.needs_recipe:
            return True
        if tensor in self.audited and not request.prefix:
            return can_audit(request)
        return not (stored and tensor == "weight")

    def _exists(self, tensor: str) -> bool:
        return not (self.matmul.audit and tensor in self.matmul.audit.unavailable)

    def _method(self, request: Request, tensor: str) -> Method | str | None:
        if not request.needs_recipe:
            return None
        if tensor in self.audited and not request.prefix:
            return PROGRAM
        own, in_use = self.own(tensor, request.columnwise)
        if request.prefix in (None, own.name):
            self._needs_scale(tensor, own)
        return method_for(request, tensor, own, in_use, in_use and _is_stochastic(own, tensor))

    def _harm(self, request: Request, schedule: Schedule) -> Harm:
        as_error = dataclasses.replace(request, base="mse", columnwise=False)
        casts: Any = tuple((self._method(as_error, t), self.tensors[t]) for t in OPERANDS[:2])
        where = self.tensors["gradient"]
        survey = Survey(((statistics.parse("l2_norm"), None),), where.view, where.shape)
        return Harm("gradient", where, schedule, survey, request.name, casts)


def _is_stochastic(recipe: AnyRecipe, tensor: str) -> bool:
    return isinstance(recipe, Recipe) and recipe.stochastic_rounding and tensor == "gradient"


@dataclasses.dataclass(frozen=True)
class _AsHook:
    statistic: Statistic

    def __call__(self, tensor: Any) -> dict[str, Any]:
        return {self.statistic.name: self.statistic.compute(tensor)}
