"""`plan`: estimates propose assignments, and measurements decide among them."""

import dataclasses
import numbers
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from fp8debug.checkpoints.source import SourceFolder
from fp8debug.config.rules import Config, Quantize
from fp8debug.messages import check_name
from fp8debug.numerics.recipes import AnyRecipe
from fp8debug.planning import arguments, calibration, limits, measurement, search
from fp8debug.planning.arguments import DEFAULT_RECIPES, Batch, Remedies
from fp8debug.planning.calibration import Calibration, Prescription
from fp8debug.planning.calls import Calls, check_same_layers
from fp8debug.planning.causes import score_of
from fp8debug.planning.estimate import estimator, fitted_scores
from fp8debug.planning.layers import COSTS, FLOPS, bits_by, shares
from fp8debug.planning.measurement import Impact, Options, bound, standard_error
from fp8debug.planning.plan import Plan, Point, config_of
from fp8debug.planning.scores import Sensitivity
from fp8debug.planning.space import SearchSpace
from fp8debug.planning.target import ExportTarget, check_cache
from fp8debug.planning.training.plan import TrainingPlan
from fp8debug.planning.training.planner import plan_training
from fp8debug.program.call import Function
from fp8debug.program.matmuls.parameters import Argnums
from fp8debug.watch.remedies.fitted import FittedRecipe

Harms = Callable[[np.ndarray], np.ndarray]  # from an assignment to a figure for each batch


def plan(
    loss_fn: Function,
    params: object,
    *batch: object,
    recipes: Sequence[str | AnyRecipe] = DEFAULT_RECIPES,
    max_loss_increase: float | None = None,
    max_bits: float | None = None,
    pin: Mapping[str, str | AnyRecipe | None] | None = None,
    batches: Iterable[Batch] | None = None,
    validation: Iterable[Batch] | None = None,
    logits_fn: Function | None = None,
    harm: Sensitivity | None = None,
    params_argnum: Argnums = 0,
    max_kl: float | None = None,
    remedies: Remedies = None,
    confidence: float = 0.95,
    fuse: bool = True,
    cost: str = FLOPS,
    target: str | os.PathLike[str] | None = None,
    kv_cache: str | AnyRecipe | None = None,
    training: bool = False,
    max_gradient_error: float | None = None,
    trial_steps: int = 0,
) -> Plan | TrainingPlan:
    """Chooses a recipe, or full precision, for each layer within one budget, and measures it.

    The plan's figures are those of `fd.collect(loss_fn, plan.config)`, and the budget holds for
    them. A `jit` changes last bits, which narrow formats magnify: if the model will run jitted,
    pass jitted functions.

    A knapsack over the scores gives the least harmful assignment at each cost, and measurements
    choose among those. So a wrong score can make a plan dearer, but cannot break its budget. The
    margin is Student's prediction bound for one more batch, and one batch gets none. Products of
    two activations, and layers that the model quantizes itself, are left as they are.

    A plan for training chooses for each operand of each of the three GEMMs, and may add stochastic
    rounding and rotation to a 4-bit recipe. It is judged by the error of the whole gradient, on the
    first four batches. Estimates take a derivative of the backward pass, so the model must have
    plain matmuls and no fused kernel. It takes `max_bits` or `max_gradient_error`, and it
    ignores `fuse`.

    Args:
        loss_fn: An unedited function of `(params, *batch)` that returns a scalar. For training,
            it may be a whole train step.
        params: Its first argument.
        *batch: One batch, as the loss's other arguments.
        recipes: The names, `Recipe`s or `Scheme`s to choose among.
        max_loss_increase: Seeks the fewest bits at which the loss rises by no more than this.
        max_bits: Seeks the least harm at this many bits of `cost`.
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
        fuse: Gives one recipe to layers that share an input, unless they are pinned, and in
            NVFP4 one tensor scale.
        cost: "flops" counts the bits of an operand's element, averaged over the forward FLOPs.
            "bytes" counts those that a weight's element takes in storage, scales included.
        target: The Hugging Face folder that `params` came from. The plan then uses only what
            `Plan.export` can write from it, and counts bytes in its dtype.
        kv_cache: A recipe for attention's keys and values. The figures and the budget include it.
        training: Plans for training.
        max_gradient_error: Seeks the fewest bits at which the gradient's error is no more than this
            share of its norm.
        trial_steps: Real steps in all, shared by up to four plans of `max_bits`, of which the one
            with the lowest loss wins. It needs a train step that returns `(new state, loss)`, and
            half as many batches. Each plan starts from a copy of `params`.

    Returns:
        A `Plan` or a `TrainingPlan`, whose `.config` runs the model as planned.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> params = {"up": jnp.eye(32) * 0.7, "down": jnp.eye(32) * 0.7}
        >>> loss = lambda p, x: jnp.mean((x @ p["up"] @ p["down"]) ** 2)
        >>> data = [(jnp.ones((8, 32)),)] * 4
        >>> fd.plan(loss, params, batches=data, max_loss_increase=0.1, pin={"down": None}).recipes
        {'up': 'nvfp4', 'down': None}
    """
    if training:
        unused = {"max_loss_increase": max_loss_increase, "max_kl": max_kl, "harm": harm}
        unused |= {"validation": validation, "logits_fn": logits_fn, "remedies": remedies}
        unused |= {"cost": None if cost == FLOPS else cost, "target": target, "kv_cache": kv_cache}
        if named := [name for name, value in unused.items() if value is not None]:
            raise TypeError(f"{named[0]}= is for inference. Drop it, or training=True.")
        budgets = {"max_bits": max_bits, "max_gradient_error": max_gradient_error}
        budget, offered = _budget(budgets, confidence)[:2], arguments.recipes_by_name(recipes)
        choices = offered, _with_pinned(offered, pins := _pins(pin)), pins
        return plan_training(
            loss_fn, params, batch, batches, *choices, budget, trial_steps, params_argnum
        )
    if max_gradient_error is not None or trial_steps:
        raise TypeError("max_gradient_error and trial_steps are for training. Pass training=True.")
    budgets = {"max_loss_increase": max_loss_increase, "max_kl": max_kl, "max_bits": max_bits}
    budget, wanted = _budget(budgets, confidence), arguments.remedy_names(remedies)
    check_name("cost", cost, COSTS)
    if max_kl is not None and logits_fn is None:
        raise TypeError("max_kl is a budget on the logits, so pass logits_fn= too.")
    if wanted and harm is not None:
        raise TypeError("With remedies, layers are scored after those. Drop harm= or remedies=.")
    source = None if target is None else SourceFolder.open(target)
    cache = Config(kv_cache=kv_cache).kv_cache
    if source and cache:
        check_cache(cache, source)
    if source and not fuse:
        raise TypeError("A server fuses the layers that share an input. Drop fuse= or target=.")
    offered, pins = arguments.recipes_by_name(recipes), _pins(pin)
    definitions, data = _with_pinned(offered, pins), arguments.batches_by_name(batch, batches)
    unseen = {} if validation is None else arguments.batches_by_name((), validation, "validation")
    losses, logits = Calls.of(loss_fn, params, data | unseen, params_argnum), None
    if logits_fn is not None:
        logits = Calls.of(logits_fn, params, data | unseen, params_argnum, losses)
    names, freedoms, refusals = losses.layers.names, None, []
    space = SearchSpace.of(losses.only(data), definitions, len(offered), pins, params, fuse)
    if source:
        held = ExportTarget.of(source, space, definitions)
        space, refusals = held.restricted(space, is_for_size=cost != FLOPS)
        freedoms = held.freedoms(space, losses.layers.groups, bool(cache))
        for refusal in refusals:
            warnings.warn(refusal, stacklevel=2)
    space = space if cost == FLOPS else space.for_size(are_uses_apart=bool(wanted))
    if max_bits is not None and space.least_bits > max_bits * limits.BITS_SLACK:
        raise ValueError(
            f"No plan has max_bits={max_bits}: the narrowest has {space.least_bits:.4g}. Raise it, "
            "add a narrower recipe or pin fewer layers."
        )

    # A margin needs the spread of two batches at least.
    least = bool(wanted) * (2 if max_bits is None else 1)
    fitting, judging = calibration.divided(list(data), least)
    judges = (logits or losses).only(judging)
    scored = logits if source and wanted else None  # Their backward pass weighs the tokens.
    allowed = dict(zip(definitions.values(), space.allowed[space.units, 1:].T, strict=True))
    seen = Calibration(
        (scored or losses).only(fitting), bool(wanted), fuse, freedoms, bool(scored), allowed
    )
    options, scores = _options(seen, judges, [*definitions.values()], remedies)
    if harm is not None:
        scores = _scores(harm, offered, names)
    elif scores is None:
        scores = score_of(estimator([*offered.values()])(judges, 0).forward)

    def fitted(by_layer: Iterable[int]) -> dict[str, FittedRecipe]:
        given = {names[k]: options[option - 1][k] for k, option in enumerate(by_layer) if option}
        return {name: own for name, own in given.items() if own.stages}

    config = lambda by_layer: config_of(space.layers(by_layer), definitions, fitted(by_layer))
    collecting = measurement.collecting(lambda own: Config(config(own), kv_cache=cache))
    plain = cache and measurement.collecting(config)
    tried, final = (
        _Impacts(Impact(losses, run, plain), logits and Impact(logits, run, plain))
        for run in (measurement.switching(options, cache), collecting)
    )

    def budgeted(impacts: _Impacts) -> Harms:
        impact = impacts.kl if impacts.kl and max_loss_increase is None else impacts.loss
        return lambda assignment: impact(assignment[space.units], judging)

    measure, confirm = budgeted(tried), budgeted(final)
    best, candidates = _chosen(space, scores[: len(offered)], budget, measure, confirm)
    by_layer, harms = best[space.units], confirm(best)
    if not np.isfinite([increases := final.loss(by_layer, judging), harms]).all():
        raise ValueError(
            "The best plan within the budget makes the loss or a logit NaN or Inf. Raise max_bits, "
            "or add a recipe with more range."
        )

    def point(own: np.ndarray) -> Point:
        increase, kl = (final if (own == by_layer).all() else tried).means(own, judging)
        layers = space.layers(own)
        bits = bits_by(cost, layers, [name for name, k in fitted(own).items() if k.remedies])
        return Point(bits, increase, shares(layers, "flops", definitions), kl)

    drawn = np.unique([best, *candidates[search.spread(len(candidates))]], axis=0)[:, space.units]
    increase, kl = final.means(by_layer, judging)
    unseen_increase, unseen_kl = final.means(by_layer, unseen) if unseen else (None, None)
    found = Plan(
        layers=space.layers(by_layer),
        definitions=definitions,
        loss=float(np.mean([float(final.loss.exact(batch)) for batch in judging])),
        loss_increase=increase,
        standard_error=standard_error(increases),
        validation_loss_increase=unseen_increase,
        curve=tuple(sorted(map(point, drawn), key=lambda point: -point.bits)),
        notes=(),
        kl=kl,
        validation_kl=unseen_kl,
        bound=bound(harms, budget.confidence) if max_bits is None else None,
        fitted=fitted(by_layer),
        cost=cost,
        kv_cache=cache,
    )
    notes = _notes(found, len(data), budget, harms)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return dataclasses.replace(found, notes=(*refusals, *notes))


class _Impacts(NamedTuple):
    loss: Impact
    kl: Impact | None

    def means(self, by_layer: np.ndarray, batches: Iterable[str]) -> tuple[float, float | None]:
        mean = lambda impact: float(impact(by_layer, batches).mean())
        return mean(self.loss), self.kl and mean(self.kl)


class _Budget(NamedTuple):
    name: str
    limit: float
    confidence: float


def _budget(given: Mapping[str, float | None], confidence: float) -> _Budget:
    if len(stated := [(name, value) for name, value in given.items() if value is not None]) != 1:
        errors = " or ".join(sorted(given.keys() - {"max_bits"}))
        raise TypeError(f"Give one budget: {errors}, such as 0.1, or max_bits, such as 6.")
    budget, limit = stated[0]
    for name, value in ((budget, limit), ("confidence", confidence)):
        is_scalar = isinstance(value, jax.Array | np.ndarray) and not value.shape
        if not (is_scalar or isinstance(value, numbers.Real)) or isinstance(value, bool):
            raise TypeError(f"{name} must be a number, not {value!r}.")
    if not float(limit) >= 0:
        raise ValueError(
            f"No plan can be relied on to meet {budget}={limit}. It must be 0 or more."
        )
    if not 0.5 <= confidence < 1:
        raise ValueError(
            f"confidence must be from 0.5, for no margin, to under 1; got {confidence}."
        )
    return _Budget(budget, float(limit), float(confidence))


def _pins(pin: Mapping[str, str | AnyRecipe | None] | None) -> list[Quantize]:
    if not isinstance(pin, Mapping | None):
        raise TypeError(f"pin maps patterns to recipes, as in {{'^head$': None}}, not {pin!r}.")
    return [Quantize(recipe, layers=pattern) for pattern, recipe in (pin or {}).items()]


def _with_pinned(offered: dict[str, AnyRecipe], pins: list[Quantize]) -> dict[str, AnyRecipe]:
    """The offered recipes come first, under the names that they have."""
    definitions = dict(offered)
    for rule in pins:
        for name, recipe in arguments.recipes_by_name(rule.recipe).items() if rule.recipe else ():
            if recipe not in definitions.values():
                definitions[repr(recipe) if name in definitions else name] = recipe
    return definitions


def _options(
    seen: Calibration, judges: Calls, recipes: Sequence[AnyRecipe], remedies: Remedies
) -> tuple[Options, np.ndarray | None]:
    """Each recipe fitted to each layer, and the scores of those if they hold remedies."""
    if remedies == arguments.AUTO:
        return calibration.automatic(seen, judges, recipes)
    wanted = arguments.remedy_names(remedies)
    prescriptions = [Prescription(r, [wanted] * len(judges.layers.names)) for r in recipes]
    options = dataclasses.replace(seen).fit(prescriptions)  # The copy takes its evidence along.
    return options, fitted_scores(judges, options) if wanted else None


def _scores(harm: object, offered: Mapping[str, AnyRecipe], layers: Sequence[str]) -> np.ndarray:
    if not isinstance(harm, Sensitivity):
        raise TypeError(f"harm is a result of fd.sensitivity, not {type(harm).__name__}.")
    scored, rows = {recipe: name for name, recipe in harm.definitions.items()}, []
    for name, recipe in offered.items():
        if recipe not in scored:
            raise ValueError(f"harm has no scores for {name}. Give both calls the same recipes.")
        scores = harm.scores[scored[recipe]]
        check_same_layers(layers, scores, "loss_fn and harm")
        rows.append([scores[layer] for layer in layers])
    return np.array(rows)


def _chosen(
    space: SearchSpace, scores: np.ndarray, budget: _Budget, measure: Harms, confirm: Harms
) -> tuple[np.ndarray, np.ndarray]:
    """The best assignment, and the frontier that the estimates gave.

    `measure` guides the search, and `confirm`, which is slow, has the last word.
    """
    harm, best = space.harm(scores, measure), space.allowed.argmax(1)  # It starts as the safest.
    candidates = search.frontier(space.cost, harm)
    if (candidates[0] != best).any():
        candidates = np.vstack([best, candidates])
    if budget.name == "max_bits":
        fits = (c for c in candidates if space.bits(c) <= budget.limit * limits.BITS_SLACK)
        if (best := next(fits, None)) is None:
            raise ValueError(f"Every plan with max_bits={budget.limit:g} overflows. Raise it.")
        return best, candidates

    def within(harms: Harms) -> search.Holds:
        return lambda assignment: bound(harms(assignment), budget.confidence) <= budget.limit

    holds, confirms = within(measure), within(confirm)
    if holds(best) and budget.name == "max_kl":  # It rises steadily: more tries would fit noise.
        best = candidates[search.bisected(candidates, holds)]
    elif holds(best):
        best = search.cheapest(candidates, space.cost, harm, holds)
    best = search.confirmed(best, candidates, space.cost, holds, confirms)
    if not confirms(best):
        raise ValueError(
            f"No plan meets {budget.name}={budget.limit:g}: the pinned layers alone add "
            f"{bound(confirm(best), budget.confidence):.4g}, margin included. Raise it, or pin "
            "fewer layers. A kv_cache counts as pinned."
        )
    return best, candidates


def _notes(found: Plan, batches: int, budget: _Budget, measured: np.ndarray) -> tuple[str, ...]:
    notes, error, is_bits = [], standard_error(measured), budget.name == "max_bits"
    size = abs(measured.mean()) if is_bits else budget.limit
    if batches < limits.ENOUGH_BATCHES:
        notes.append(
            f"A small calibration set is noisy, and the plan can fit its noise. This one has "
            f"{batches} batch{'es' * (batches > 1)}: pass {limits.ENOUGH_BATCHES} or more as "
            "batches=, and others as validation=."
        )
    elif error is not None and error > limits.NOISY * size:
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
