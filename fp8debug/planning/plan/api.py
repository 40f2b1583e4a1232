"""`plan`: estimates propose assignments, and measurements decide among them."""

import dataclasses
import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fp8debug.config.rules import Quantize
from fp8debug.numerics.recipes import AnyRecipe
from fp8debug.planning.plan import qwix_rules, search
from fp8debug.planning.plan.layers import mean_bits, shares
from fp8debug.planning.plan.menu import Menu
from fp8debug.planning.plan.meter import Meter, bound, standard_error
from fp8debug.planning.plan.result import Plan, Point
from fp8debug.planning.sensitivity import api, causes, exact, subject, trials
from fp8debug.planning.sensitivity.calibration import (
    ENOUGH_BATCHES,
    Calibration,
    Prescription,
    divided,
)
from fp8debug.planning.sensitivity.estimate import Question, estimator
from fp8debug.planning.sensitivity.result import Sensitivity
from fp8debug.planning.sensitivity.subject import Batch, TracedBatch, Weights
from fp8debug.planning.sensitivity.trials import Remedies
from fp8debug.program.matmuls.parameters import Argnums
from fp8debug.watch.remedies.fitted import FittedRecipe

_SLACK = 1 + 1e-12  # A mean of eights must count as 8.
Measure = Callable[[np.ndarray], np.ndarray]  # from an assignment to a figure for each batch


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
    max_kl: float | None = None,
    remedies: Remedies = None,
    confidence: float = 0.95,
    fuse: bool = True,
) -> Plan:
    """Chooses a recipe, or full precision, for each layer within one budget, and measures it.

    Args:
        loss_fn: An unedited function of `(params, *batch)` that returns a scalar.
        params: Its first argument.
        *batch: One batch, as the loss's other arguments.
        recipes: The names, `Recipe`s or `Scheme`s to choose among.
        max_loss_increase: Seeks the fewest bits at which the loss rises by no more than this.
        max_bits: Seeks the least harm at this many bits an operand, averaged over the FLOPs.
        pin: Regular expressions, each with the recipe that its layers get. The later one wins.
        batches: Several batches, each a tuple of arguments.
        validation: Batches that take no part in the choice, on which the plan is measured too.
        logits_fn: Takes the loss's arguments, and returns logits with the classes last.
        harm: A result of `sensitivity`, to use in place of a new estimate.
        params_argnum: As for `sensitivity`.
        max_kl: Seeks the fewest bits at which the KL of `logits_fn` is no more than this.
        remedies: "auto" fits them all, and keeps those that help each layer. A list of names is
            applied as it is. They are fitted to three batches in four, and judged on the others.
        confidence: How likely a new batch should be to stay within the budget, judging by the
            spread of the batches. At 0.5 there is no margin.
        fuse: Gives one recipe to layers that share an input, unless they are pinned.

    Returns:
        A `Plan`, whose `.config` runs the model as planned.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> params = {"up": jnp.eye(32) * 0.7, "down": jnp.eye(32) * 0.7}
        >>> loss = lambda p, x: jnp.mean((x @ p["up"] @ p["down"]) ** 2)
        >>> data = [(jnp.ones((8, 32)),)] * 4
        >>> fd.plan(loss, params, batches=data, max_loss_increase=0.1, pin={"down": None}).recipes
        {'up': 'nvfp4', 'down': None}
    """
    budgets = {"max_loss_increase": max_loss_increase, "max_kl": max_kl, "max_bits": max_bits}
    budget, has_remedies = _budget(budgets, confidence), bool(trials.named(remedies))
    if max_kl is not None and logits_fn is None:
        raise TypeError("max_kl is a budget on the logits, so pass logits_fn= too.")
    if has_remedies and harm is not None:
        raise TypeError("With remedies, layers are scored after those. Drop harm= or remedies=.")
    offered, pins = api.named(recipes), _pins(pin)
    definitions, model = _with_pinned(offered, pins), Weights(params, params_argnum)
    data = subject.batches_of(batch, batches, "batches")
    every = data + ([] if validation is None else subject.batches_of((), validation, "validation"))
    losses = subject.loss_calls(loss_fn, model, every)
    names = losses[0].traced.layers
    logits = [] if logits_fn is None else subject.logits_calls(logits_fn, model, every, names)
    modules = qwix_rules.modules_of(params)
    menu = Menu.of(losses[: len(data)], definitions, len(offered), pins, modules, fuse)
    if max_bits is not None and menu.least_bits > max_bits * _SLACK:
        raise ValueError(
            f"No plan has max_bits={max_bits}: the narrowest has {menu.least_bits:.4g}. Raise it, "
            "add a narrower recipe or pin fewer layers."
        )

    # A margin needs the spread of two batches at least.
    fitting, judging = divided(data, least=has_remedies * (2 if max_bits is None else 1))
    judges = [(logits or losses)[i] for i in judging]
    cures, scores = _options([losses[i] for i in fitting], judges, definitions, remedies)
    if harm is not None:
        scores = _scores(harm, offered, names)
    elif scores is None:
        question = Question(tuple(offered.values()), forward=True, backward=False)
        scores = causes.score_of(estimator(question)(judges, 0).forward)
    run = exact.runner(cures)

    def meters(which: Sequence[int], name: str, first: int) -> tuple[Meter, Meter | None]:
        loss = Meter(run, [losses[i] for i in which], f"The {name}loss", first)
        return loss, Meter(
            run, [logits[i] for i in which], f"A {name}logit", first
        ) if logits else None

    loss, kl = meters(judging, "", 0)
    meter = kl if kl and max_loss_increase is None else loss
    measure = lambda assignment: meter(assignment[menu.units])
    best, candidates = _chosen(menu, scores[: len(offered)], measure, budget)
    by_layer = best[menu.units]
    if not np.isfinite([loss(by_layer), measure(best)]).all():
        raise ValueError(
            "The best plan within the budget makes the loss or a logit NaN or Inf. Raise max_bits, "
            "or add a recipe with more range."
        )

    def point(assignment: np.ndarray) -> Point:
        layers, own = menu.layers(assignment), assignment[menu.units]
        flops = shares(layers, "flops", definitions)
        return Point(mean_bits(layers), float(loss(own).mean()), flops, _mean(kl, own))

    drawn = np.unique([best, *candidates[search.spread(len(candidates))]], axis=0)
    unseen = range(len(data), len(every))
    late_loss, late_kl = meters(unseen, "validation ", len(data)) if unseen else (None, None)
    given = {names[k]: cures[option - 1][k] for k, option in enumerate(by_layer) if option}
    found = Plan(
        layers=menu.layers(best),
        definitions=definitions,
        loss=loss.loss,
        loss_increase=float(loss(by_layer).mean()),
        standard_error=standard_error(loss(by_layer)),
        validation_loss_increase=_mean(late_loss, by_layer),
        curve=tuple(sorted(map(point, drawn), key=lambda point: -point.bits)),
        notes=(),
        kl=_mean(kl, by_layer),
        validation_kl=_mean(late_kl, by_layer),
        bound=bound(measure(best), confidence) if max_bits is None else None,
        cures={name: cure for name, cure in given.items() if cure.stages},
    )
    notes = _notes(found, len(data), budget, measure(best))
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return dataclasses.replace(found, notes=notes)


class _Budget(NamedTuple):
    name: str
    limit: float
    confidence: float


def _budget(given: Mapping[str, Any], confidence: Any) -> _Budget:
    if len(names := [name for name, value in given.items() if value is not None]) != 1:
        raise TypeError(
            "Give one budget: max_kl or max_loss_increase, such as 0.1, or max_bits, such as 6."
        )
    limit = given[names[0]]
    for name, value in ((names[0], limit), ("confidence", confidence)):
        is_scalar = isinstance(value, jax.Array | np.ndarray) and not value.shape
        if not (is_scalar or isinstance(value, numbers.Real)) or isinstance(value, bool):
            raise TypeError(f"{name} must be a number, not {value!r}.")
    if not float(limit) >= 0:
        raise ValueError(
            f"No plan can be relied on to meet {names[0]}={limit}. It must be 0 or more."
        )
    if not 0.5 <= confidence < 1:
        raise ValueError(
            f"confidence must be from 0.5, for no margin, to under 1; got {confidence}."
        )
    return _Budget(names[0], float(limit), float(confidence))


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


def _options(
    fitted_to: Sequence[TracedBatch],
    judges: Sequence[TracedBatch],
    definitions: Mapping[str, AnyRecipe],
    remedies: Remedies,
) -> tuple[list[list[FittedRecipe]], np.ndarray | None]:
    """The cures as `[recipe, layer]`, and their scores if they hold remedies."""
    recipes = list(definitions.values())
    if remedies == trials.AUTO:
        return trials.chosen(fitted_to, judges, recipes)
    wanted = [trials.named(remedies)] * len(judges[0].traced.layers)
    prescriptions = [Prescription(recipe, wanted) for recipe in recipes]
    cures = Calibration(fitted_to, has_moments=bool(wanted[0])).cures(prescriptions)
    return cures, trials.scores(judges, cures) if wanted[0] else None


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


def _chosen(
    menu: Menu, scores: np.ndarray, measure: Measure, budget: _Budget
) -> tuple[np.ndarray, np.ndarray]:
    """The best assignment, and the frontier that the estimates gave."""
    harm = _harm_table(menu, scores, measure)
    candidates, safest = search.frontier(menu.cost, harm), menu.allowed.argmax(1)
    if (candidates[0] != safest).any():
        candidates = np.vstack([safest, candidates])
    if budget.name == "max_bits":
        fits = (c for c in candidates if mean_bits(menu.layers(c)) <= budget.limit * _SLACK)
        if (best := next(fits, None)) is None:
            raise ValueError(f"Every plan with max_bits={budget.limit:g} overflows. Raise it.")
        return best, candidates

    def holds(assignment: np.ndarray) -> bool:
        return bound(measure(assignment), budget.confidence) <= budget.limit

    if not holds(safest):
        raise ValueError(
            f"No plan meets {budget.name}={budget.limit:g}: the pinned layers alone add "
            f"{bound(measure(safest), budget.confidence):.4g}, margin included. Raise it, or pin "
            "fewer layers."
        )
    if budget.name == "max_kl":  # It rises steadily, so looking further would only fit noise.
        return candidates[search.bisected(candidates, holds)], candidates
    return search.cheapest(candidates, menu.cost, harm, holds), candidates


def _harm_table(menu: Menu, scores: np.ndarray, measure: Measure) -> np.ndarray:
    """The harm of each unit under each option: infinite where a pin forbids it."""
    allowed, cost, harm = menu.allowed, menu.cost, np.zeros(menu.allowed.shape)
    harm[:, 1 : 1 + len(scores)] = menu.by_unit(
        np.where(np.isnan(scores), np.inf, scores).T.clip(0)
    )
    free, worst = allowed.sum(1) > 1, harm[np.isfinite(harm)].max() or 1.0
    # No gradient reaches a layer behind a stop_gradient or an argmax, yet it may matter.
    for unit, option in np.argwhere((harm == 0) & allowed & free[:, None]):
        if option and measure((np.arange(len(harm)) == unit) * option).mean() > 0:
            harm[unit, option] = worst * len(harm) * cost[unit, 0] / cost[unit, option]
    harm = np.where(allowed, harm, np.inf)
    harm[allowed & ~free[:, None]] = 0
    return harm


def _mean(meter: Meter | None, assignment: np.ndarray) -> float | None:
    return float(meter(assignment).mean()) if meter else None


def _notes(found: Plan, batches: int, budget: _Budget, measured: np.ndarray) -> tuple[str, ...]:
    notes, error, is_bits = [], standard_error(measured), budget.name == "max_bits"
    if batches < ENOUGH_BATCHES:
        notes.append(
            f"A small calibration set is noisy, and the plan can fit its noise. This one has "
            f"{batches} batch{'es' * (batches > 1)}: pass {ENOUGH_BATCHES} or more as batches=, "
            "and others as validation=."
        )
    elif error is not None and error > (abs(measured.mean()) if is_bits else budget.limit) / 4:
        notes.append(
            f"The calibration set is noisy: the harm has a standard error of {error:.2g}. "
            "Pass more batches."
        )
    is_kl = budget.name == "max_kl"
    validated = found.validation_kl if is_kl else found.validation_loss_increase
    if not is_bits and validated is not None and validated > budget.limit:
        what = "KL is" if is_kl else "loss rises by"
        notes.append(
            f"On the validation batches the {what} {validated:.4g}, over the budget of "
            f"{budget.limit:g}. Calibrate on more batches, or lower the budget."
        )
    return tuple(notes)
