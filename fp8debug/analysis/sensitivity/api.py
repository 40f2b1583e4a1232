"""`sensitivity`: checks what it is given, and turns figures into a result."""

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from fp8debug.analysis.sensitivity import subject
from fp8debug.analysis.sensitivity.causes import cause_of, score_of
from fp8debug.analysis.sensitivity.estimate import Question, estimator
from fp8debug.analysis.sensitivity.exact import each_alone
from fp8debug.analysis.sensitivity.result import GradientHarm, Sensitivity
from fp8debug.analysis.sensitivity.subject import Batch, Call, Model
from fp8debug.matmuls.leaves import Argnums
from fp8debug.numerics.recipes import AnyRecipe, as_recipe, is_delayed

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
) -> Sensitivity:
    """How much each recipe harms each layer of `loss_fn(params, *batch)`, and why.

    One forward and backward pass of each batch scores all layers and recipes. With `logits_fn`,
    which takes the same arguments, a score is a KL divergence, and less noisy. `training` also
    scores the dgrad and wgrad GEMMs. `exact` runs the model once for each layer and recipe, with
    a `progress` bar. `seed` drives the probe of the logits, and stochastic rounding.
    `params_argnum` counts `params` as 0, and adds arguments of the batch that hold frozen weights.

    >>> import jax
    >>> x, up, down = jax.random.normal(jax.random.key(0), (3, 32, 32))
    >>> loss = lambda p, x: (x @ p["up"]).var() + 0.01 * (x @ p["down"]).var()
    >>> sensitivity(loss, {"up": up, "down": down}, x, recipes=["nvfp4"]).ranking("nvfp4")
    ['up', 'down']
    """
    definitions, data = named(recipes), subject.batches_of(batch, batches, "batches")
    chosen = tuple(definitions.values())
    model = Model(params, params_argnum)
    calls = subject.loss_calls(loss_fn, model, data)
    layers, scored = calls[0].traced.layers, _scored_calls(calls, logits_fn, model, data)
    order = [scored[0].traced.layers.index(layer) for layer in layers]

    def by_name(rows: Any, convert: Callable[[Any], Any]) -> dict[str, dict[str, Any]]:
        return {
            name: dict(zip(layers, map(convert, row), strict=True))
            for name, row in zip(definitions, rows, strict=True)
        }

    one_pass = training and not exact and scored is calls
    causes, gradients, figures = {}, {}, None
    if exact:
        scores = each_alone(scored, chosen, progress)
    else:
        figures = estimator(Question(chosen, True, one_pass))(scored, seed)
        scores, causes = score_of(figures.forward), by_name(figures.forward[:, order], cause_of)
    if training:
        if not (figures and one_pass):
            figures = estimator(Question(chosen, False, True))(calls, seed)
        gradients = by_name(figures.backward, _gradient_harm)
    scores = np.where(np.isfinite(scores), scores, np.inf)[:, order]
    metric = _METRICS[bool(exact), logits_fn is not None]
    return Sensitivity(metric, by_name(scores, float), causes, gradients, definitions)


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


def _scored_calls(
    calls: list[Call], logits_fn: Any, model: Model, data: Sequence[Batch]
) -> list[Call]:
    """The calls whose result the forward GEMMs are judged by: the logits', if there are any."""
    if logits_fn is None:
        return calls
    scored = subject.logits_calls(logits_fn, model, data)
    subject.check_same_layers(
        calls[0].traced.layers, scored[0].traced.layers, "loss_fn and logits_fn"
    )
    return scored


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
