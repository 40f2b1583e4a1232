"""`fd.plan` beside two greedy fills, on distilgpt2 with a budget of 0.1 on the loss.

    python benchmarks/plan.py

A fill keeps the head in full precision and the rest in MXFP8, then moves layers to NVFP4, the
lowest statistic first, until the next one would break the budget. The statistics are the
reference figures: the activation's `mse`, and the `score` that `Watch` logs as `harm`.
"""

import warnings

import numpy as np
import pretrained

import fp8debug as fd
from fp8debug.analysis.sensitivity import exact, subject
from fp8debug.display import Table

BUDGET, NAMES = 0.1, [None, "mxfp8", "nvfp4"]


def main():
    logits, loss, params, batches = pretrained.distilgpt2()
    story, *others = subject.loss_calls(loss, subject.Model(params), list(batches.values()))
    run, flops = exact.runner([fd.recipe(name) for name in NAMES[1:]]), story.traced.flops
    plain = {id(call): float(run(call, np.zeros(len(flops)))) for call in (story, *others)}
    increase = lambda call, choice: float(run(call, choice)) - plain[id(call)]

    def fill(statistic):
        values = [layer["nvfp4"][statistic] for layer in pretrained.REFERENCE["layers"].values()]
        choice = np.array([1] * (len(values) - 1) + [0])
        for layer in np.argsort(values[:-1]):
            trial = np.where(np.arange(len(choice)) == layer, 2, choice)
            if increase(story, trial) > BUDGET:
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
            *(f"{increase(call, choice):+.3f}" for call in (story, *others)),
        )
        for label, choice in choices.items()
    ]
    header = ["", "NVFP4 layers", "NVFP4", "MXFP8", "full", "story (calibration)", *[*batches][1:]]
    print(Table(header, rows))


if __name__ == "__main__":
    main()
