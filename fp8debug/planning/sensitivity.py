"""`sensitivity`: checks what it is given, and turns figures into a result."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from fp8debug.numerics.recipes import AnyRecipe
from fp8debug.planning import arguments
from fp8debug.planning.arguments import DEFAULT_RECIPES, Batch, Remedies
from fp8debug.planning.calibration import Calibration, Prescription, divided
from fp8debug.planning.calls import Calls
from fp8debug.planning.causes import cause_of, score_of, unreached
from fp8debug.planning.estimate import estimator, fitted_scores
from fp8debug.planning.measurement import Options, each_alone
from fp8debug.planning.scores import GradientHarm, Sensitivity
from fp8debug.program.call import Function
from fp8debug.program.matmuls.parameters import Argnums
from fp8debug.watch.remedies.fitted import FittedRecipe

A = TypeVar("A")
T = TypeVar("T")
# By (whether it is exact, whether there are logits).
_METRICS = {
    (False, False): "estimated square of the change in the loss, with one layer quantized",
    (False, True): "estimated KL divergence in nats, with one layer quantized",
    (True, False): "measured increase of the loss, with one layer quantized",
    (True, True): "measured KL divergence in nats, with one layer quantized",
}


def sensitivity(
    loss_fn: Function,
    params: object,
    *batch: object,
    recipes: Sequence[str | AnyRecipe] = DEFAULT_RECIPES,
    batches: Iterable[Batch] | None = None,
    logits_fn: Function | None = None,
    training: bool = False,
    exact: bool = False,
    progress: bool = True,
    seed: int = 0,
    params_argnum: Argnums = 0,
    remedies: Remedies = None,
) -> Sensitivity:
    """Says how much each recipe harms each layer, why, and what each remedy would gain.

    One forward and backward pass of each batch scores all layers and recipes. A score sums
    `(gradient * rounding error)^2` over both operands. With logits it estimates the KL in nats;
    without, the square of the loss's change, which is only for ranking. An exact score without
    logits is that change itself. A layer that no gradient reaches is measured. One token that does
    most of a layer's harm is underestimated, since it is taken for an attention sink.

    A cause is named when it accounts for half of the harm. A remedy's gain is the harm without it
    over the harm with it alone, and it is advised from 1.25. In a run, `Watch(["nvfp4_harm"],
    tensors=["gradient"])` logs a simpler score.

    Args:
        loss_fn: An unedited function of `(params, *batch)` that returns a scalar.
        params: Its first argument.
        *batch: One batch, as the loss's other arguments.
        recipes: Names, `Recipe`s or `Scheme`s.
        batches: Several batches, each a tuple of arguments.
        logits_fn: Takes the loss's arguments. With it a score is a KL divergence, and less noisy.
            Leave out or zero the positions that are padding.
        training: Also scores the dgrad and wgrad GEMMs.
        exact: Runs the model once for each layer and recipe, in place of the estimate.
        progress: Shows a bar while it does so, in a terminal or a notebook.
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
    definitions = arguments.recipes_by_name(recipes)
    data, tried = arguments.batches_by_name(batch, batches), arguments.remedy_names(remedies)
    fitting, judging = divided(list(data), least=1 if tried else 0)
    losses = Calls.of(loss_fn, params, data, params_argnum)
    scored = (
        losses if logits_fn is None else Calls.of(logits_fn, params, data, params_argnum, losses)
    )
    chosen, layers = list(definitions.values()), losses.layers.names

    def by_name(rows: Iterable[Iterable[A]], convert: Callable[[A], T]) -> dict[str, dict[str, T]]:
        return {
            name: dict(zip(layers, map(convert, row), strict=True))
            for name, row in zip(definitions, rows, strict=True)
        }

    one_pass = training and not exact and scored is losses
    plain = [[FittedRecipe(recipe)] * len(layers) for recipe in chosen]
    causes, gradients, figures = {}, {}, None
    if exact:
        scores = each_alone(scored, plain, progress=progress).mean(0)
    else:
        figures = estimator(chosen, backward=one_pass)(scored, seed)
        scores, causes = score_of(figures.forward), by_name(figures.forward, cause_of)
        if blind := unreached(figures.forward):  # as behind a stop_gradient or an argmax
            changes = each_alone(scored, plain, blind)
            scores[:, blind] = (changes**2 if logits_fn is None else changes).mean(0)
    if training:
        if not (figures and one_pass):
            figures = estimator(chosen, forward=False, backward=True)(losses, seed)
        gradients = by_name(figures.backward, _gradient_harm)
    scores = np.where(np.isfinite(scores), scores, np.inf)
    metric = _METRICS[bool(exact), logits_fn is not None]
    found = Sensitivity(metric, by_name(scores, float), causes, gradients, definitions)
    if not tried:
        return found
    calibration, judges = Calibration(losses.only(fitting)), scored.only(judging)

    def score(options: Options) -> np.ndarray:
        if exact:
            return each_alone(judges, options, progress=progress).mean(0)
        return fitted_scores(judges, options, seed)

    gains = by_name((_gains(calibration, recipe, tried, score) for recipe in chosen), dict)
    causes = {
        name: {k: dataclasses.replace(cause, gains=gains[name][k]) for k, cause in own.items()}
        for name, own in causes.items()
    }
    return dataclasses.replace(found, causes=causes, gains=gains)


def _gains(
    calibration: Calibration,
    recipe: AnyRecipe,
    remedies: Sequence[str],
    score: Callable[[Options], np.ndarray],
) -> list[dict[str, float]]:
    """For each layer, the harm with no remedy over the harm with each one that applies."""
    gains = [{} for _ in calibration.calls.layers.names]
    tried = [Prescription(recipe, [names] * len(gains)) for names in ([], *zip(remedies))]
    options = calibration.fit(tried)
    before, *afters = np.abs(score(options))
    for option, after in zip(options[1:], afters, strict=True):
        for layer in np.flatnonzero((before > 0) & np.isfinite([before, after]).any(0)):
            gain = float(before[layer] / after[layer]) if after[layer] else math.inf
            gains[layer] |= dict.fromkeys(option[layer].remedies, gain)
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
