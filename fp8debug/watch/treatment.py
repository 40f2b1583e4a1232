"""Applies a config's rules to the GEMMs: the stages of each, at each iteration of its loops."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.config.rules import GEMMS, Config, ConfigRule, Quantize, Watch, phases_of
from fp8debug.config.schedule import Schedule
from fp8debug.messages import nearest
from fp8debug.numerics import statistics
from fp8debug.numerics.recipes import OPERANDS, Method, Recipe, as_recipe
from fp8debug.numerics.statistics import (
    ERROR_SHARE,
    FALLBACKS,
    GRADIENT_ERROR,
    HARM,
    LOST_UPDATE,
    OF_LAYER,
    Request,
    Statistic,
)
from fp8debug.numerics.summarizer import PROGRAM, Item, Summarizer, can_audit, method_for
from fp8debug.numerics.view import View
from fp8debug.program.matmuls.gemm import Gemm
from fp8debug.program.matmuls.geometry import BACKWARD, Tensor
from fp8debug.program.matmuls.sites import Warn
from fp8debug.watch import experts, stages
from fp8debug.watch.fallback import FallingBack, Trigger
from fp8debug.watch.gradient_error import is_opaque
from fp8debug.watch.hooks import HostHook, TracedHook
from fp8debug.watch.measuring import Measuring, is_constant
from fp8debug.watch.policy import Policy, asked, quantizes
from fp8debug.watch.probes import (
    Amax,
    ExpertStatistics,
    Fallbacks,
    Harm,
    Probe,
    Relay,
    Statistics,
    Unavailable,
    fill_for,
)
from fp8debug.watch.quantizing import Quantizing, is_stochastic
from fp8debug.watch.remedies.fitted import Calibrated, FittedRecipes
from fp8debug.watch.stages import GemmCall, Product


@dataclasses.dataclass(frozen=True)
class Facts:
    """The fields of a tensor's records that never change."""

    tensor: str
    constant: bool
    unavailable: tuple[str, ...]
    recipe: str = ""
    quantized: bool = False


@dataclasses.dataclass(frozen=True)
class Treatment:
    """What is done to one GEMM of one layer."""

    measuring: Measuring
    quantizing: Quantizing
    seed: int
    is_stochastic: bool  # in any of the layer's GEMMs, since a probe may ask about another's
    delayed: tuple[tuple[str, Recipe], ...]  # the layer's operands that keep a delayed scale
    facts: tuple[Facts, ...]  # of each tensor that is logged
    calibrated: Calibrated | None = None
    fitted: FittedRecipes | None = None  # that rule's, for each iteration; they do the quantizing
    falling_back: FallingBack | None = None

    def run(self, call: GemmCall) -> Product:
        if self.falling_back:
            call = self.falling_back.decided(call)
        rounding = self.falling_back or self.fitted or self.quantizing
        return stages.run([self.measuring, *[rounding] * bool(self.quantizing.methods)], call)


@dataclasses.dataclass(frozen=True, eq=False)
class Treated:
    """A GEMM, and the treatment of each iteration of its loops."""

    gemm: Gemm
    treatments: tuple[Treatment, ...]
    choice: np.ndarray  # `[phase, *iteration]`: an index into `treatments`

    @property
    def shape(self) -> tuple[int, ...]:
        """The lengths of its loops."""
        return self.choice.shape[1:]

    def chosen(self, phase: int | jax.Array) -> np.ndarray | jax.Array:
        return self.choice[phase] if isinstance(phase, int) else jnp.asarray(self.choice)[phase]

    @property
    def widths(self) -> dict[str, int]:
        """How many words each measured tensor needs."""
        width = lambda tensor: max(t.measuring.width(tensor) for t in self.treatments)
        return {tensor: width(tensor) for tensor in self.gemm.reports if width(tensor)}


def treat(gemms: Sequence[Gemm], config: Config, warn: Warn) -> list[Treated]:
    """The GEMMs of the sites that some rule selects."""
    treated, unused, every_name = [], dict(enumerate(config.rules)), set()
    phases, has_shadow = phases_of(config), not any(map(is_opaque, gemms))
    applies = lambda rule, at: not isinstance(rule, Quantize) or phases.includes(at, rule.schedule)
    for gemm in gemms:
        treatments: dict[Treatment, int] = {}
        by_rules: dict[tuple[int, ...], int] = {}
        choice = np.zeros([len(phases.cases), *(loop.length for loop in gemm.loops)], np.int32)
        for iteration in gemm.iterations():
            every_name.update(names := gemm.names(iteration))
            own = [i for i, rule in enumerate(config.rules) if rule.selects(names)]
            for phase in range(len(choice)):
                selected = tuple(i for i in own if applies(config.rules[i], phase))
                if selected not in by_rules:
                    policy = Policy.of([config.rules[i] for i in selected], config, gemm.layer())
                    treatment = _Planner(gemm, policy, warn, has_shadow).treatment()
                    by_rules[selected] = treatments.setdefault(treatment, len(treatments))
                    unused = {i: rule for i, rule in unused.items() if i not in selected}
                choice[phase, *iteration] = by_rules[selected]
        if any(by_rules):
            fitted = tuple(_fitted(t, gemm, (choice == i).any(0)) for t, i in treatments.items())
            treated.append(Treated(gemm, fitted, choice))
    for rule in unused.values():
        _refuse_unused(rule, sorted(every_name), warn)
    rules = [rule for rule in config.rules if isinstance(rule, Quantize)]
    if any(rule.when for rule in rules) and not any(r.recipe and not r.when for r in rules):
        warn("Nothing is quantized, so nothing can fall back. Put fd.Quantize(recipe) first.")
    watches = (rule for rule in config.rules if isinstance(rule, Watch))
    is_bare = any(stat in (GRADIENT_ERROR, ERROR_SHARE) for rule in watches for stat in rule.stats)
    if is_bare and has_shadow and not quantizes(config):
        raise ValueError(
            f"{GRADIENT_ERROR} is about the recipes in use, and nothing is quantized. Add "
            f"fd.Quantize, or ask what if, as in 'nvfp4_{GRADIENT_ERROR}'."
        )
    return treated


def _fitted(treatment: Treatment, gemm: Gemm, applies: np.ndarray) -> Treatment:
    if not (rule := treatment.calibrated):
        return treatment
    shape = gemm.tensors["weight"].shape
    own = {i: rule.for_layer(gemm.id(i), shape) for i in gemm.iterations() if applies[i]}
    any_one = next(iter(own.values()))
    fitted = FittedRecipes.of([own.get(i, any_one) for i in gemm.iterations()])
    measuring = dataclasses.replace(treatment.measuring, fitted=fitted)
    return dataclasses.replace(treatment, measuring=measuring, fitted=fitted)


def _refuse_unused(rule: ConfigRule, names: Sequence[str], warn: Warn) -> None:
    offer = nearest(rule.layers, names)
    if isinstance(rule.layers, str):
        raise ValueError(f"{type(rule).__name__}(layers={rule.layers!r}) matches no site. {offer}")
    warn(f"{rule.layers} selects no site. {offer}")


class _Planner:
    """Turns a layer's policy into the stages of one of its GEMMs."""

    def __init__(self, gemm: Gemm, policy: Policy, warn: Warn, has_shadow: bool):
        self.gemm, self.policy, self.warn, self.name = gemm, policy, warn, gemm.layer()
        self.has_shadow = has_shadow  # whether errors can be followed to the whole gradient
        self.casts = gemm.audit.casts if gemm.audit else {}
        fitted = policy.calibrated.fitted if policy.calibrated else {}
        self.fitted = [
            own for name, own in fitted.items() if own.stages and name.startswith(gemm.id().path)
        ]
        self.unavailable: dict[str, list[str]] = collections.defaultdict(list)

    def treatment(self) -> Treatment:
        quantizing = self._quantizing(self.gemm.role)
        if quantizing.methods and self.gemm.audit and self.gemm.audit.is_quantized:
            raise ValueError(
                f"{self.name!r} is already quantized by the model. Narrow Quantize's layers."
            )
        probes = [probe for tensor in self.gemm.reports for probe in self._probes(tensor)]
        fallbacks = [rule for role, rule in self.policy.fallbacks if role == self.gemm.role]
        if falling_back := self._falling_back(quantizing, fallbacks):
            # A rule that applies in this phase applies at this step, so any one's schedule will do.
            result, schedule = self.gemm.result, fallbacks[0].schedule
            counted = Fallbacks(result, self._geometry(result), schedule, FALLBACKS)
            probes += [counted] * (result in self.gemm.reports)
        facts = tuple(map(self._facts, dict.fromkeys(probe.tensor for probe in probes)))
        delayed = self.policy.delayed
        # An amax comes first, so that its place in the tensor's words is known.
        amaxes = [Amax.of(t, self._geometry(t)) for t in self.gemm.reports if t in delayed]
        absent = [role for role in GEMMS if role in self.gemm.reports and role != self.gemm.role]
        measuring = Measuring((*amaxes, *probes), tuple(map(self._quantizing, absent)))
        rule = self.policy.calibrated if self.gemm.role == "fprop" else None
        random = any(is_stochastic(r, tensor) for (_, tensor), r in self.policy.used.items() if r)
        wider = (as_recipe(rule.recipe) for rule in fallbacks if rule.recipe)
        random |= any(is_stochastic(recipe, "gradient") for recipe in wider)
        seed, kept = self.policy.seed, tuple(delayed.items())
        return Treatment(measuring, quantizing, seed, random, kept, facts, rule, None, falling_back)

    def _falling_back(self, usual: Quantizing, rules: Sequence[Quantize]) -> FallingBack | None:
        role, rungs = self.gemm.role, []
        for rule in rules:
            checked = [tensor for tensor, _ in usual.methods if tensor in rule.tensors]
            if triggers := tuple(self._trigger(tensor, rule) for tensor in checked):
                wide = dict.fromkeys(GEMMS[role], as_recipe(rule.recipe) if rule.recipe else None)
                rungs.append((triggers, Quantizing.of(role, wide)))
        if rungs and self.fitted and role == "fprop":
            raise ValueError(
                f"{self.name!r} has a plan's remedies, so its fprop cannot fall back. Narrow the "
                "fallback's layers or gemms."
            )
        return FallingBack(usual, tuple(rungs)) if rungs else None

    def _trigger(self, tensor: str, rule: Quantize) -> Trigger:
        own = self.policy.used[self.gemm.role, tensor]
        assert own and rule.when
        has_copies = not isinstance(own, Recipe) or own.blocks[0] is not None
        is_turned = has_copies and GEMMS[self.gemm.role][tensor]
        requests = (Request(stat, stat, columnwise=is_turned) for stat in rule.when)
        is_random = is_stochastic(own, tensor)
        items = [(r, method_for(r, tensor, own, True, is_random)) for r in requests]
        (probe,) = self._statistics(tensor, rule.schedule, items)
        return Trigger(probe, tuple(rule.when.items()))

    def _quantizing(self, role: str) -> Quantizing:
        return Quantizing.of(role, {t: self.policy.used.get((role, t)) for t in GEMMS[role]})

    def _geometry(self, tensor: str) -> Tensor:
        found = (
            self.gemm.as_forward(tensor)[0]
            if tensor == self.gemm.result
            else self.gemm.tensors[tensor]
        )
        if (cast := self.casts.get(tensor)) and cast.is_written:
            found = found.held_as(cast.shape, jnp.float32, View.of(len(cast.shape)))
        if self.gemm.audit and (
            cast or tensor == self.gemm.result or found.type.dtype.itemsize == 1
        ):
            return dataclasses.replace(
                found, type=jax.ShapeDtypeStruct(found.type.shape, jnp.float32)
            )
        return found

    def _facts(self, tensor: str) -> Facts:
        unavailable = tuple(dict.fromkeys(self.unavailable[tensor]))
        facts = Facts(tensor, is_constant(self.gemm, tensor), unavailable)
        if self._is_cast(tensor):
            cast = self.casts.get(tensor)
            recipe = f"{PROGRAM}:{cast.format}" if cast else PROGRAM
            return dataclasses.replace(facts, recipe=recipe, quantized=True)
        if tensor not in OPERANDS:
            return facts
        own, in_use = self.policy.own(tensor)
        element = f":{own.formats[OPERANDS.index(tensor)]}" if isinstance(own, Recipe) else ""
        return dataclasses.replace(facts, recipe=own.name + element, quantized=in_use)

    def _probes(self, tensor: str) -> list[Probe]:
        where, probes = self._geometry(tensor), self._hooks(tensor)
        wanted: dict[Schedule, dict[Request | Statistic, None]] = collections.defaultdict(dict)
        for rule in self.policy.watches(tensor):
            if self.policy.admits(rule):
                wanted[rule.schedule] |= dict.fromkeys(asked(rule, tensor))
            else:
                self.warn(
                    f"{self.name!r} is not quantized with {rule.only_under}, "
                    f"so it does not log {list(rule.stats)}."
                )
        for schedule, stats in wanted.items():
            self.unavailable[tensor] += [s.name for s in stats if not self._can_give(s, tensor)]
            given = [stat for stat in stats if self._can_give(stat, tensor)]
            requests = [stat for stat in given if isinstance(stat, Request)]
            items = [(r, self._method(r, tensor)) for r in requests if r.base not in OF_LAYER]
            if items or self.unavailable[tensor]:
                probes += self._statistics(tensor, schedule, items)
            probes += [self._harm(r, schedule) for r in requests if r.base == HARM]
            relayed = dict.fromkeys(name for r in requests for name in _relayed(r))
            probes += [Relay(tensor, where, schedule, name) for name in relayed]
            probes += [
                TracedHook(tensor, where, schedule, _AsHook(s), s.merge, None, self.name)
                for s in given
                if isinstance(s, Statistic)
            ]
        owners: dict[str, object] = {}
        for probe in (probe for probe in probes if isinstance(probe, TracedHook)):
            for name in probe.names:
                if owners.setdefault(name, probe.hook) != probe.hook:
                    raise ValueError(f"Two hooks log {name!r} for {self.name!r}. Rename one.")
        return probes

    def _hooks(self, tensor: str) -> list[Probe]:
        rules = self.policy.inspects(tensor)
        if rules and not self._exists(tensor):
            self.warn(f"Inspect skips the {tensor} of {self.name!r}: the program never holds it.")
            return []
        own = self.policy.own(tensor)[0] if tensor in OPERANDS else None
        own = None if self._is_fitted(tensor) else own  # The recipe alone would make another copy.
        return [
            (HostHook if rule.on_host else TracedHook)(
                tensor, self._geometry(tensor), rule.schedule, rule.hook, rule.merge, own, self.name
            )
            for rule in rules
        ]

    def _statistics(
        self, tensor: str, schedule: Schedule, items: Sequence[Item]
    ) -> list[Statistics]:
        where = self._geometry(tensor)
        if (
            not where.experts
            or not items
            or (tensor in self.casts and self.casts[tensor].is_written)
        ):
            kind = Statistics if items else Unavailable
            quantizers = (m.quantizer for _, m in items if isinstance(m, Method))
            needs_amax = any(getattr(q, "needs_tensor_amax", False) for q in quantizers)
            is_late = needs_amax and tensor in BACKWARD  # Otherwise both passes share one.
            order = self._stored_order(tensor)
            view = where.view.renumbered(order) if order else where.view
            summarizer = Summarizer(tuple(items), view, where.shape, is_backward=is_late)
            return [kind(tensor, where, schedule, summarizer, order=order)]
        by_fill, part = collections.defaultdict(list), experts.one_expert(where)
        for item in items:
            by_fill["zeros" if where.view.batch else fill_for(*item)].append(item)
        rules = self.policy.watches(tensor)
        apart = any(rule.per_expert and rule.schedule == schedule for rule in rules)
        return [
            ExpertStatistics(
                tensor, where, schedule, Summarizer(tuple(own), part.view, part.shape), fill, apart
            )
            for fill, own in by_fill.items()
        ]

    def _stored_order(self, tensor: str) -> tuple[int, ...]:
        """The transposition that made a weight. A matmul takes that in, so it is never written."""
        if tensor != "weight" or self.gemm.audit or self.fitted:
            return ()
        made = self.gemm.matmul.operand(self.gemm.sides[tensor])
        return made.eqn.params["permutation"] if made.eqn and made.primitive == "transpose" else ()

    def _exists(self, tensor: str) -> bool:
        gemm = self.gemm
        if tensor not in (*gemm.sides, gemm.result):
            return bool(gemm.forward_inputs)
        return not (gemm.audit and tensor in gemm.audit.unavailable)

    def _is_cast(self, tensor: str) -> bool:
        """Whether a bare statistic is about what the program does to it, and not about a recipe."""
        is_unfollowed = bool(self.gemm.audit and tensor in self.gemm.audit.unfollowed)
        return tensor in self.casts or (is_unfollowed and not self.policy.own(tensor)[1])

    def _is_fitted(self, tensor: str) -> bool:
        """Whether a plan rounds it with scales that were calibrated."""
        return any(each.rounds(tensor) for each in self.fitted)

    def _can_give(self, stat: Request | Statistic, tensor: str) -> bool:
        is_stored_narrow = bool(self.gemm.site.weight and self.gemm.site.weight.is_stored_narrow)
        if not self._exists(tensor):
            return False
        if isinstance(stat, Statistic) or not stat.needs_recipe:
            return True
        if stat.base in (GRADIENT_ERROR, ERROR_SHARE):
            return self.has_shadow
        if self.fitted and (stat.base == HARM or (stat.columnwise and not stat.prefix)):
            return False  # They are of the operands as they were before the remedies.
        if self._is_fitted(tensor) and not stat.prefix:
            return stat.base in ("underflows%", "mse", "sqnr_db")
        if stat.base == HARM:
            return bool(self.gemm.forward_inputs) and not is_stored_narrow
        if self._is_cast(tensor) and not stat.prefix:
            return tensor in self.casts and can_audit(stat)
        if tensor in self.casts:  # A cache's new entries are not laid out as the GEMM takes them.
            return not self.casts[tensor].is_written
        return not (is_stored_narrow and tensor == "weight")

    def _method(self, request: Request, tensor: str) -> Method | str | None:
        if not request.needs_recipe:
            return None
        if (tensor in self.casts or self._is_fitted(tensor)) and not request.prefix:
            return PROGRAM
        own, in_use = self.policy.own(tensor, request.columnwise)
        return method_for(request, tensor, own, in_use, in_use and is_stochastic(own, tensor))

    def _harm(self, request: Request, schedule: Schedule) -> Harm:
        as_error = dataclasses.replace(request, base="mse", columnwise=False)
        methods: Any = tuple((t, self._method(as_error, t)) for t in OPERANDS[:2])
        where = self.gemm.tensors["gradient"]
        summarizer = Summarizer(((statistics.parse("l2_norm"), None),), where.view, where.shape)
        return Harm("gradient", where, schedule, summarizer, request.name, methods)


def _relayed(request: Request) -> list[str]:
    """The figures of a second run of the step that answer a request."""
    if request.base in (GRADIENT_ERROR, ERROR_SHARE):
        return [name := request.name.removesuffix("%"), f"{name}%"]
    return [request.name] * (request.base == LOST_UPDATE)


@dataclasses.dataclass(frozen=True)
class _AsHook:
    statistic: Statistic

    def __call__(self, tensor: jax.Array) -> dict[str, object]:
        return {self.statistic.name: self.statistic.compute(tensor)}
