"""`fd.plan` on distilgpt2: beside two greedy fills, and on texts that it has not seen.

    python benchmarks/plan.py fill
    python benchmarks/plan.py holds

`fill` has a budget of 0.1 on the loss of one text. A fill keeps the head in full precision and the
rest in MXFP8, then moves layers to NVFP4, the lowest statistic first, until the next one would
break the budget. The statistics are the reference figures: the activation's `mse`, and the `score`
that `Watch` logs as `harm`.

`holds` plans on 32 topics of Python's documentation, one to a batch, with remedies.
It counts the texts within budget among 16 other topics, and among three texts of other kinds.
"""

import argparse
import warnings

import numpy as np
import pretrained

import fp8debug as fd
from fp8debug.display import Table
from fp8debug.planning.calls import Calls
from fp8debug.planning.measurement import Impact, divergence, switching
from fp8debug.watch.remedies.fitted import FittedRecipe

BUDGET, NAMES = 0.1, [None, "mxfp8", "nvfp4"]


def fills():
    logits, loss, params, batches = pretrained.distilgpt2()
    calls = Calls.of(loss, params, batches)
    flops = calls.layers.flops
    plain = [[FittedRecipe(fd.recipe(name))] * len(flops) for name in NAMES[1:]]
    increases = Impact(calls, switching(plain))

    def fill(statistic):
        values = [layer["nvfp4"][statistic] for layer in pretrained.REFERENCE["layers"].values()]
        choice = np.array([1] * (len(values) - 1) + [0])
        for layer in np.argsort(values[:-1]):
            trial = np.where(np.arange(len(choice)) == layer, 2, choice)
            if increases(trial, ["story"])[0] > BUDGET:
                break
            choice = trial
        return choice

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "A small calibration set")
        options = {"recipes": NAMES[1:], "max_loss_increase": BUDGET, "logits_fn": logits}
        plan = fd.plan(loss, params, *batches["story"], **options)
    print(plan, end="\n\n", flush=True)
    choices = {f"fill by {statistic}": fill(statistic) for statistic in ("mse", "score")}
    choices["fd.plan"] = np.array([NAMES.index(name) for name in plan.recipes.values()])
    rows = [
        (
            label,
            int((choice == 2).sum()),
            *(f"{flops[choice == option].sum() / flops.sum():.1%}" for option in (2, 1, 0)),
            *(f"{increase:+.3f}" for increase in increases(choice, batches)),
        )
        for label, choice in choices.items()
    ]
    header = ["", "NVFP4 layers", "NVFP4", "MXFP8", "full", "story (calibration)", *[*batches][1:]]
    print(Table(header, rows))


def holds(budget, confidence):
    logits, loss, params, others = pretrained.distilgpt2()
    texts = [(ids[None],) for ids in pretrained.documentation("distilgpt2", 48)]
    options = {"logits_fn": logits, "recipes": ["mxfp8", "nvfp4_serving"], "remedies": "auto"}
    plan = fd.plan(
        loss, params, batches=texts[:32], max_kl=budget, confidence=confidence, **options
    )
    print(plan, flush=True)
    run = fd.collect(logits, plan.config)
    for label, batches in (("documentation", texts[32:]), ("others", others.values())):
        kl = np.array([divergence(logits(params, *b), run(params, *b)[0]) for b in batches])
        within = f"{(kl <= budget).sum()} of {len(kl)} within {budget}"
        print(f"{label}: {within}; mean {kl.mean():.4f}, worst {kl.max():.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["fill", "holds"])
    parser.add_argument("--max-kl", type=float, default=0.05)
    parser.add_argument("--confidence", type=float, default=0.95)
    given = parser.parse_args()
    fills() if given.what == "fill" else holds(given.max_kl, given.confidence)
