"""`plan(training=True)`: estimates propose assignments, and measurements decide among them."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fp8debug.config.rules import Quantize
from fp8debug.numerics.recipes import OPERANDS
from fp8debug.planning import arguments, limits, search
from fp8debug.planning.arguments import Batch
from fp8debug.planning.space import stored_size
from fp8debug.planning.training import trial
from fp8debug.planning.training.choices import GemmChoices, Offer
from fp8debug.planning.training.plan import (
    PlannedGemm,
    TrainingPlan,
    TrialRun,
    average_bits,
    rules_for,
)
from fp8debug.planning.training.steps import GradientError, TrainingSteps
from fp8debug.program.call import Function
from fp8debug.program.matmuls.parameters import Argnums

Gemms = tuple[PlannedGemm, ...]


def plan_training(
    fn: Function,
    params: object,
    batch: Batch,
    batches: Iterable[Batch] | None,
    offered: Offer,
    pinned: Offer,
    pins: Sequence[Quantize],
    budget: tuple[str, float],
    trial_steps: int,
    argnum: Argnums,
) -> TrainingPlan:
    data = _taken(batch, batches, trial_steps, budget[0])
    if trial_steps:
        trial.check(fn, params, next(iter(data.values())))
    steps = TrainingSteps.of(fn, params, dict([*data.items()][: limits.TRAINING_BATCHES]), argnum)
    choices = GemmChoices.of(steps, offered, pinned, pins)
    narrowest = [min(row, key=lambda gemm: gemm.bits) for row in choices.options]
    if budget[0] == "max_bits" and average_bits(narrowest) > budget[1] * limits.BITS_SLACK:
        raise ValueError(
            f"No plan has max_bits={budget[1]:g}: the narrowest has {average_bits(narrowest):.4g}. "
            "Raise it, add a narrower recipe or pin fewer layers."
        )
    baseline = _narrowest(offered, steps)
    config = lambda gemms: rules_for(gemms, choices.definitions, baseline)
    measure = functools.cache(steps.measure)
    harms = steps.harms({operand: [*offer.values()] for operand, offer in choices.offered.items()})
    runs: list[TrialRun] = []
    if budget[0] == "max_bits":
        weights = limits.FORWARD_WEIGHTS[: None if trial_steps else 1]
        finalists: dict[Gemms, float] = {}
        for weight in weights:
            finalists.setdefault(_within_bits(choices, harms, weight, budget[1]), weight)
        best = next(iter(finalists))
        if len(finalists) > 1:
            each = [*data.values()][: trial_steps // len(finalists)]
            losses = {k: trial.late_loss(fn, params, each, config(k), argnum) for k in finalists}
            best, *_ = ranked = sorted(losses, key=losses.__getitem__)
            runs = [TrialRun(finalists[k], len(each), losses[k]) for k in ranked]
    else:
        best = _within_error(choices, harms, lambda gemms: measure(config(gemms)), budget[1])
    if not math.isfinite((found := measure(config(best))).error):
        raise ValueError(
            "The best plan within the budget makes the gradient NaN or Inf. Raise max_bits, or add "
            "a recipe with more range."
        )
    notes = []
    if len(steps.exact) < limits.TRAINING_BATCHES:
        notes.append(
            f"Few batches give noisy estimates. Pass {limits.TRAINING_BATCHES} as batches=."
        )
    if trial_steps and not runs:
        notes.append("The estimates agree on one plan, so no trial steps were spent.")
    for note in notes:
        warnings.warn(note, stacklevel=3)
    used = {baseline, *(name for gemm in best for name in gemm.recipes)}
    definitions = {name: recipe for name, recipe in choices.definitions.items() if name in used}
    (error, bias), (first_error, first_bias) = found, measure(config(()))
    figures = error, bias, first_error, first_bias
    return TrainingPlan(best, definitions, baseline, *figures, tuple(runs), tuple(notes))


def _taken(
    batch: Batch, batches: Iterable[Batch] | None, trial_steps: int, budget: str
) -> dict[str, Batch]:
    """As many batches as may be needed. There may be no end of them."""
    least = 2 * len(limits.FORWARD_WEIGHTS)
    if type(trial_steps) is not int or not (trial_steps == 0 or trial_steps >= least):
        raise ValueError(f"trial_steps is 0, or {least} steps or more; not {trial_steps!r}.")
    if trial_steps and budget != "max_bits":
        raise TypeError("A trial compares plans of equal cost, so trial_steps needs max_bits.")
    needed = trial_steps // 2  # if it is shared by two plans
    taken = (
        None if batches is None else itertools.islice(batches, max(needed, limits.TRAINING_BATCHES))
    )
    if len(data := arguments.batches_by_name(batch, taken)) < needed:
        raise ValueError(
            f"trial_steps={trial_steps} may take {needed} batches, and batches= has {len(data)}. "
            "Pass more: the loss on a batch that comes again says little."
        )
    return data


def _narrowest(offered: Offer, steps: TrainingSteps) -> str:
    tensors = steps.calls.layers.places[0][0].tensors
    bits = lambda name: sum(stored_size(tensors[t], offered[name], t)[0] for t in OPERANDS)
    return min(offered, key=bits)


def _within_bits(choices: GemmChoices, harms: np.ndarray, forward: float, bits: float) -> Gemms:
    candidates = map(choices.gemms, choices.frontier(harms, forward)[0])
    for gemms in candidates:
        if average_bits(gemms) <= bits * limits.BITS_SLACK:
            return gemms
    raise ValueError(f"Every plan with max_bits={bits:g} overflows. Raise it.")


def _within_error(
    choices: GemmChoices, harms: np.ndarray, measure: Callable[[Gemms], GradientError], most: float
) -> Gemms:
    """Of candidates whose estimates rise in even ratios, the cheapest that is seen to hold."""
    candidates, harm = choices.frontier(harms, limits.FORWARD_WEIGHTS[0])
    levels = harm[-1] * np.geomspace(limits.LEAST_HARM, 1, limits.ERROR_LEVELS)
    candidates = candidates[np.unique([0, *np.searchsorted(harm, levels, "right") - 1]).clip(0)]
    holds = lambda assignment: measure(choices.gemms(assignment)).error <= most
    if not holds(best := candidates[search.bisected(candidates, holds)]):
        raise ValueError(
            f"No plan meets max_gradient_error={most:g}: the widest has "
            f"{measure(choices.gemms(best)).error:.3g}. Raise it, or pin fewer layers."
        )
    return choices.gemms(best)
