"""`plan`: estimates propose assignments, and measurements decide among them."""

import dataclasses
import functools
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.analysis.plan import qwix_rules, search
from fp8debug.analysis.plan.result import Layer, Plan, Point, mean_bits, shares
from fp8debug.analysis.sensitivity import api, exact, subject
from fp8debug.analysis.sensitivity.result import Sensitivity
from fp8debug.analysis.sensitivity.subject import Batch, Call, Model
from fp8debug.config.rules import Quantize
from fp8debug.matmuls.gemm import Gemm
from fp8debug.matmuls.leaves import Argnums
from fp8debug.messages import nearest
from fp8debug.numerics.recipes import OPERANDS, AnyRecipe, Scheme
from pallas_kernels.formats import FORMATS

ENOUGH_BATCHES = 4  # to judge the noise by their spread


def plan(
    loss_fn: Callable[..., Any],
    params: Any,
    *batch: Any,
    recipes: Sequence[str | AnyRecipe] = api.DEFAULT_RECIPES,
    max_loss_increase: float | None = None,
    max_bits: float | None = None,
    pin: Mapping[str, str | AnyRecipe | None] | None = None,
    batches: Iterable[Batch] | None = None,
    validation: Iterable[Batch] | None = None,
    logits_fn: Callable[..., Any] | None = None,
    harm: Sensitivity | None = None,
    params_argnum: Argnums = 0,
) -> Plan:
    """Chooses one of `recipes`, or full precision, for each layer, and measures the result.

    With `max_loss_increase`, it seeks the fewest bits whose measured loss stays within that. With
    `max_bits`, it seeks the least harm at that many bits an operand, averaged over the FLOPs.
    `pin` maps regular expressions to the recipe that those layers must have; the later one wins.
    `validation` batches take no part in the choice. `harm` is a result of `sensitivity` to use in
    place of a new estimate. `params_argnum` is as for `sensitivity`.

    >>> import jax.numpy as jnp
    >>> params = {"up": jnp.eye(32) * 0.7, "down": jnp.eye(32) * 0.7}
    >>> loss = lambda p, x: jnp.mean((x @ p["up"] @ p["down"]) ** 2)
    >>> data = [(jnp.ones((8, 32)),)] * 4
    >>> plan(loss, params, batches=data, max_loss_increase=0.1, pin={"down": None}).recipes
    {'up': 'nvfp4', 'down': None}
    """
    _check_budget(max_loss_increase, max_bits)
    offered, pins = api.named(recipes), _pins(pin)
    definitions = _with_pinned(offered, pins)
    data = subject.batches_of(batch, batches, "batches")
    held_out = [] if validation is None else subject.batches_of((), validation, "validation")
    calls = subject.loss_calls(loss_fn, Model(params, params_argnum), data + held_out)
    calls, held_out = calls[: len(data)], calls[len(data) :]
    menu = _Menu.of(calls, definitions, qwix_rules.modules_of(params))
    allowed = menu.allowed(offered, pins)
    if max_bits is not None and (least := menu.least_bits(allowed)) > max_bits * _SLACK:
        raise ValueError(
            f"No plan has max_bits={max_bits}: the narrowest has {least:.4g}. Raise it, add a "
            "narrower recipe or pin fewer layers."
        )
    if harm is None:
        harm = api.sensitivity(
            loss_fn,
            params,
            batches=data,
            recipes=list(offered.values()),
            logits_fn=logits_fn,
            params_argnum=params_argnum,
        )
    scores, run = _scores(harm, offered, menu.names), exact.runner(list(definitions.values()))
    meter = _Meter(run, calls, "The loss")
    weights = _harm_table(menu, allowed, scores, meter)
    candidates, safest = search.frontier(menu.cost, weights), allowed.argmax(1)
    if (candidates[0] != safest).any():
        candidates = np.vstack([safest, candidates])

    if max_bits is not None:
        fits = (each for each in candidates if mean_bits(menu.layers(each)) <= max_bits * _SLACK)
        if (best := next(fits, None)) is None:
            raise ValueError(f"Every plan with max_bits={max_bits} overflows. Raise it.")
    else:
        assert max_loss_increase is not None
        holds = lambda assignment: bool(meter.increase(assignment) <= max_loss_increase)
        if not holds(safest):
            raise ValueError(
                f"No plan meets max_loss_increase={max_loss_increase}: the pinned layers alone "
                f"add {meter.increase(safest):.4g}. Raise it, or pin fewer layers."
            )
        best = search.cheapest(candidates, menu.cost, weights, holds)

    def point(assignment: np.ndarray) -> Point:
        layers = menu.layers(assignment)
        flops = shares(layers, "flops", definitions)
        return Point(mean_bits(layers), meter.increase(assignment), flops)

    drawn = np.unique([best, *candidates[search.spread(len(candidates))]], axis=0)
    validated = _Meter(run, held_out, "The validation loss").increase(best) if held_out else None
    found = Plan(
        layers=menu.layers(best),
        definitions=definitions,
        loss=float(meter.reference.mean()),
        loss_increase=meter.increase(best),
        standard_error=meter.standard_error(best),
        validation_loss_increase=validated,
        curve=tuple(sorted(map(point, drawn), key=lambda point: -point.bits)),
        notes=(),
    )
    notes = _notes(found, len(calls), max_loss_increase)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return dataclasses.replace(found, notes=notes)


_SLACK = 1 + 1e-12  # A mean of eights must count as 8.


def _check_budget(max_loss_increase: Any, max_bits: Any) -> None:
    if (max_loss_increase is None) == (max_bits is None):
        raise TypeError("Give one budget: max_loss_increase, such as 0.1, or max_bits, such as 6.")
    name = "max_bits" if max_loss_increase is None else "max_loss_increase"
    value = max_bits if max_loss_increase is None else max_loss_increase
    is_scalar = isinstance(value, jax.Array | np.ndarray) and not value.shape
    if not (is_scalar or isinstance(value, numbers.Real)) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not float(value) >= 0:
        raise ValueError(f"No plan can be relied on to meet {name}={value}. It must be 0 or more.")


def _pins(pin: Any) -> list[Quantize]:
    if not isinstance(pin, Mapping | None):
        raise TypeError(f"pin maps patterns to recipes, as in {{'^head$': None}}, not {pin!r}.")
    return [Quantize(recipe, layers=pattern) for pattern, recipe in (pin or {}).items()]


def _with_pinned(offered: dict[str, AnyRecipe], pins: list[Quantize]) -> dict[str, AnyRecipe]:
    """The offered recipes come first, under the names that they have."""
    definitions = dict(offered)
    for rule in pins:
        for name, recipe in api.named([rule.recipe]).items() if rule.recipe else ():
            if recipe not in definitions.values():
                definitions[repr(recipe) if name in definitions else name] = recipe
    return definitions


@dataclasses.dataclass(frozen=True)
class _Menu:
    """Each layer under each option. Option 0 is full precision, as in an assignment."""

    options: list[list[Layer]]
    recipes: list[AnyRecipe | None]
    aliases: list[tuple[str, ...]]  # the names on which a pattern is tried

    @classmethod
    def of(cls, calls: Sequence[Call], named: Mapping[str, AnyRecipe], modules: Mapping[str, str]):
        traced, flops = calls[0].traced, np.mean([call.traced.flops for call in calls], axis=0)
        places = {
            int(i): (site.gemm, at)
            for site in traced.sites
            for at, i in np.ndenumerate(site.layers)
        }
        choices, options, aliases = {None: None, **named}, [], []
        for i, name in enumerate(traced.layers):
            gemm, iteration = places[i]
            leaf, size, row = gemm.id().path, gemm.tensors["weight"].size, []
            for label, recipe in choices.items():
                x, w = (_bits(gemm, recipe, operand) for operand in OPERANDS[:2])
                cost = (x + w) / 2, float(flops[i]), size * w / 8
                row.append(Layer(name, label, *cost, modules.get(leaf, leaf)))
            options.append(row)
            aliases.append(gemm.names(iteration))
        return cls(options, list(choices.values()), aliases)

    @property
    def names(self) -> list[str]:
        return [row[0].name for row in self.options]

    @property
    def cost(self) -> np.ndarray:
        return np.array([[layer.bits * layer.flops for layer in row] for row in self.options])

    def layers(self, assignment: np.ndarray) -> tuple[Layer, ...]:
        return tuple(row[option] for row, option in zip(self.options, assignment, strict=True))

    def allowed(self, offered: Mapping[str, AnyRecipe], pins: Sequence[Quantize]) -> np.ndarray:
        allowed = np.zeros(self.cost.shape, bool)
        allowed[:, : 1 + len(offered)] = True
        for rule in pins:
            if not (selected := [i for i, names in enumerate(self.aliases) if rule.selects(names)]):
                offer = nearest(rule.layers, self.names)
                raise ValueError(f"The pin {rule.layers!r} matches no layer. {offer}")
            allowed[selected] = [recipe == rule.recipe for recipe in self.recipes]
        return allowed

    def least_bits(self, allowed: np.ndarray) -> float:
        return mean_bits(self.layers(np.where(allowed, self.cost, np.inf).argmin(1)))


def _bits(gemm: Gemm, recipe: AnyRecipe | None, operand: str) -> int:
    tensor = gemm.tensors[operand]
    if recipe is None:
        return jax.dtypes.itemsize_bits(tensor.type.dtype)
    if isinstance(recipe, Scheme):
        matrix = jax.ShapeDtypeStruct(tensor.shape[1:], jnp.float32)
        return jax.dtypes.itemsize_bits(jax.eval_shape(recipe.quantize, matrix)[0].dtype)
    return FORMATS[recipe.formats[OPERANDS.index(operand)]].info.bits


class _Meter:
    """Measures assignments on some batches, each one once."""

    def __init__(self, run: exact.Runner, calls: Sequence[Call], name: str):
        losses = lambda key: np.array([float(run(call, np.array(key))) for call in calls])
        self._losses = functools.cache(losses)
        self.reference = self._losses((0,) * len(calls[0].traced.layers))
        for batch, loss in enumerate(self.reference):
            subject.check_finite(loss, name, batch)

    def _increases(self, assignment: np.ndarray) -> np.ndarray:
        increases = self._losses(tuple(assignment.tolist())) - self.reference
        return np.where(np.isfinite(increases), increases, np.inf)

    def increase(self, assignment: np.ndarray) -> float:
        return float(self._increases(assignment).mean())

    def standard_error(self, assignment: np.ndarray) -> float | None:
        increases = self._increases(assignment)
        if len(increases) < 2 or not np.isfinite(increases).all():
            return None
        return float(increases.std(ddof=1) / math.sqrt(len(increases)))


def _scores(harm: Any, offered: Mapping[str, AnyRecipe], layers: Sequence[str]) -> np.ndarray:
    if not isinstance(harm, Sensitivity):
        raise TypeError(f"harm is a result of fd.sensitivity, not {type(harm).__name__}.")
    scored, rows = {recipe: name for name, recipe in harm.definitions.items()}, []
    for name, recipe in offered.items():
        if recipe not in scored:
            raise ValueError(f"harm has no scores for {name}. Give both calls the same recipes.")
        scores = harm.scores[scored[recipe]]
        subject.check_same_layers(layers, list(scores), "loss_fn and harm")
        rows.append([scores[layer] for layer in layers])
    return np.array(rows)


def _harm_table(menu: _Menu, allowed: np.ndarray, scores: np.ndarray, meter: _Meter) -> np.ndarray:
    """The harm of each layer under each option: infinite where a pin forbids it."""
    harm = np.zeros(allowed.shape)
    harm[:, 1 : 1 + len(scores)] = np.maximum(scores.T, 0)
    free, worst = allowed.sum(1) > 1, harm[np.isfinite(harm)].max() or 1.0
    # No gradient reaches a layer behind a stop_gradient or an argmax, yet it may matter.
    for layer, option in np.argwhere((harm == 0) & allowed & free[:, None]):
        if option and meter.increase((np.arange(len(harm)) == layer) * option) > 0:
            harm[layer, option] = worst * len(harm) / menu.options[layer][option].bits
    harm = np.where(allowed, harm, np.inf)
    harm[allowed & ~free[:, None]] = 0
    return harm


def _notes(found: Plan, batches: int, budget: float | None) -> tuple[str, ...]:
    notes, error = [], found.standard_error
    scale = abs(found.loss_increase) if budget is None else budget
    if not math.isfinite(found.loss_increase):
        notes.append("The loss under this plan is not finite. Raise max_bits.")
    if batches < ENOUGH_BATCHES:
        notes.append(
            f"A small calibration set is noisy, and the plan can fit its noise. This one has "
            f"{batches} batch{'es' * (batches > 1)}: pass {ENOUGH_BATCHES} or more as batches=, "
            "and others as validation=."
        )
    elif error is not None and error > scale / 4:
        notes.append(
            f"The calibration set is noisy: the loss increase has a standard error of {error:.2g}. "
            "Pass more batches."
        )
    validated = found.validation_loss_increase
    if budget is not None and validated is not None and validated > budget:
        notes.append(
            f"On the validation batches the loss rises by {validated:.4g}, over the budget of "
            f"{budget:g}. Calibrate on more batches, or lower the budget."
        )
    return tuple(notes)
