"""`sensitivity`: checks what it is given, and turns figures into a result."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from fp8debug.numerics.recipes import AnyRecipe, as_recipe, is_delayed
from fp8debug.planning.sensitivity import subject, trials
from fp8debug.planning.sensitivity.calibration import Calibration, Prescription, divided
from fp8debug.planning.sensitivity.causes import cause_of, score_of, unreached
from fp8debug.planning.sensitivity.estimate import Question, estimator
from fp8debug.planning.sensitivity.exact import by_batch, each_alone, plain
from fp8debug.planning.sensitivity.result import GradientHarm, Sensitivity
from fp8debug.planning.sensitivity.subject import Batch, Options, TracedBatch, Weights
from fp8debug.planning.sensitivity.trials import Remedies
from fp8debug.program.matmuls.parameters import Argnums

DEFAULT_RECIPES = ("mxfp8", "nvfp4")
# By (whether it is exact, whether there are logits).
_METRICS = {
    (False, False): "estimated square of the change in the loss, with one layer quantized",
    (False, True): "estimated KL divergence in nats, with one layer quantized",
    (True, False): "measured increase of the loss, with one layer quantized",
    (True, True): "measured KL divergence in nats, with one layer quantized",
}


def sensitivity(
    loss_fn: Callable[..., Any],
    params: Any,
    *batch: Any,
    recipes: Sequence[str | AnyRecipe] = DEFAULT_RECIPES,
    batches: Iterable[Batch] | None = None,
    logits_fn: Callable[..., Any] | None = None,
    training: bool = False,
    exact: bool = False,
    progress: bool = True,
    seed: int = 0,
    params_argnum: Argnums = 0,
    remedies: Remedies = None,
) -> Sensitivity:
    """Says how much each recipe harms each layer, why, and what each remedy would gain.

    One forward and backward pass of each batch scores all layers and recipes.

    Args:
        loss_fn: An unedited function of `(params, *batch)` that returns a scalar.
        params: Its first argument.
        *batch: One batch, as the loss's other arguments.
        recipes: Names, `Recipe`s or `Scheme`s.
        batches: Several batches, each a tuple of arguments.
        logits_fn: Takes the loss's arguments. With it a score is a KL divergence, and less noisy.
        training: Also scores the dgrad and wgrad GEMMs.
        exact: Runs the model once for each layer and recipe, in place of the estimate.
        progress: Shows a bar while it does so.
        seed: Drives the probe of the logits, and stochastic rounding.
        params_argnum: Counts `params` as 0, and adds arguments that hold frozen weights.
        remedies: "auto" for all, or a list of "centering", "smoothing", "rotation",
            "scale_search" and "gptq". Each is fitted, and tried alone on each layer.

    Returns:
        A result that prints as tables, with `.scores`, `.causes`, `.gains` and `.ranking`.

    Example:
        >>> import jax, fp8debug as fd
        >>> x, up, down = jax.random.normal(jax.random.key(0), (3, 32, 32))
        >>> loss = lambda p, x: (x @ p["up"]).var() + 0.01 * (x @ p["down"]).var()
        >>> fd.sensitivity(loss, {"up": up, "down": down}, x, recipes=["nvfp4"]).ranking("nvfp4")
        ['up', 'down']
    """
    definitions, data = named(recipes), subject.batches_of(batch, batches, "batches")
    chosen, tried = tuple(definitions.values()), trials.named(remedies)
    model = Weights(params, params_argnum)
    fitting, judging = divided(data, least=1 if tried else 0)
    calls = subject.loss_calls(loss_fn, model, data)
    layers = calls[0].traced.layers
    scored = calls if logits_fn is None else subject.logits_calls(logits_fn, model, data, layers)

    def by_name(rows: Any, convert: Callable[[Any], Any]) -> dict[str, dict[str, Any]]:
        return {
            name: dict(zip(layers, map(convert, row), strict=True))
            for name, row in zip(definitions, rows, strict=True)
        }

    one_pass = training and not exact and scored is calls
    causes, gradients, figures = {}, {}, None
    if exact:
        scores = each_alone(scored, plain(chosen, len(layers)), progress)
    else:
        figures = estimator(Question(chosen, True, one_pass))(scored, seed)
        scores, causes = score_of(figures.forward), by_name(figures.forward, cause_of)
        if blind := unreached(figures.forward):  # as behind a stop_gradient or an argmax
            changes = by_batch(scored, plain(chosen, len(layers)), blind, progress=False)
            scores[:, blind] = (changes**2 if logits_fn is None else changes).mean(0)
    if training:
        if not (figures and one_pass):
            figures = estimator(Question(chosen, False, True))(calls, seed)
        gradients = by_name(figures.backward, _gradient_harm)
    scores = np.where(np.isfinite(scores), scores, np.inf)
    metric = _METRICS[bool(exact), logits_fn is not None]
    found = Sensitivity(metric, by_name(scores, float), causes, gradients, definitions)
    if not tried:
        return found
    estimated = functools.partial(trials.scores, seed=seed)
    score = functools.partial(each_alone, progress=progress) if exact else estimated
    calibration, judges = Calibration([calls[i] for i in fitting]), [scored[i] for i in judging]
    gains = by_name(_gains(calibration, judges, chosen, tried, score), dict)
    causes = {
        name: {k: dataclasses.replace(cause, gains=gains[name][k]) for k, cause in own.items()}
        for name, own in causes.items()
    }
    return dataclasses.replace(found, causes=causes, gains=gains)


def named(given: Any) -> dict[str, AnyRecipe]:
    """Recipes by name. Where several share one, they go by their repr."""
    given = [given] if isinstance(given, str | AnyRecipe) else given
    if not (recipes := list(dict.fromkeys(map(as_recipe, given)))):
        raise ValueError("Name at least one recipe, as in recipes=['mxfp8', 'nvfp4'].")
    if any(map(is_delayed, recipes)):
        raise ValueError(
            "fp8_delayed_scaling depends on the steps before. Use fp8_current_scaling, which is "
            "what it does while its history is accurate."
        )
    counts = collections.Counter(recipe.name for recipe in recipes)
    is_plain = lambda recipe: counts[recipe.name] == 1 or getattr(recipe, "options", None) == {}
    return {recipe.name if is_plain(recipe) else repr(recipe): recipe for recipe in recipes}


def _gains(
    calibration: Calibration,
    judges: list[TracedBatch],
    recipes: Sequence[AnyRecipe],
    remedies: Sequence[str],
    score: Callable[[list[TracedBatch], Options], np.ndarray],
) -> list[list[dict[str, float]]]:
    """`[recipe, layer]`: the harm with no remedy over the harm with each one that applies."""
    count, gains = len(judges[0].traced.layers), []
    for recipe in recipes:
        tried = [Prescription(recipe, [names] * count) for names in ([], *zip(remedies))]
        options = calibration.cures(tried)
        before, *afters = np.abs(score(judges, options))
        gains.append([{} for _ in range(count)])
        for option, after in zip(options[1:], afters, strict=True):
            for layer in np.flatnonzero((before > 0) & np.isfinite([before, after]).any(0)):
                gain = float(before[layer] / after[layer]) if after[layer] else math.inf
                gains[-1][layer] |= dict.fromkeys(option[layer].remedies, gain)
    return gains


def _gradient_harm(figures: np.ndarray) -> GradientHarm:
    fields = []
    for error, along, exact in figures.tolist():
        if not math.isfinite(error):
            fields += [math.inf, math.nan]
        elif exact:
            fields += [math.sqrt(error / exact), along / exact]
        else:
            fields += [math.inf if error else 0.0, 0.0]
    return GradientHarm(*fields)
