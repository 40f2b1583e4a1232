"""How well `fd.sensitivity` ranks layers, and what it costs.

    python benchmarks/sensitivity.py rank [MODEL ...] [--keep FOLDER]
    python benchmarks/sensitivity.py cost

`rank` gives Spearman's correlation with the measured KL of each layer. Measuring is the slow
part, so `--keep` stores it for the next run. `cost` compares one batch with a plain train step.
Both call the estimator behind `fd.sensitivity`, so as to compile it once for all their batches.
"""

import argparse
import functools
import time
from pathlib import Path

import jax
import numpy as np
import pretrained
from scipy.stats import spearmanr
from timing import race

import fp8debug as fd
from fp8debug.planning import causes
from fp8debug.planning.calls import Calls
from fp8debug.planning.estimate import estimator
from fp8debug.planning.measurement import each_alone
from fp8debug.watch.remedies.fitted import FittedRecipe

NAMES = ("fp8_current_scaling", "mxfp8", "nvfp4")
RECIPES = tuple(map(fd.recipe, NAMES))


def true_kl(calls, file):
    if file and file.exists():
        return np.load(file)
    plain = [[FittedRecipe(recipe)] * len(calls.layers.names) for recipe in RECIPES]
    (measured,) = each_alone(calls, plain, progress=True)
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        np.save(file, measured)
    return measured


def rank(model, only, keep):
    logits, loss, params, batches = pretrained.MODELS[model]()
    batches = {name: batch for name, batch in batches.items() if not only or name in only}
    by_loss = Calls.of(loss, params, batches)
    by_logits, estimate = Calls.of(logits, params, batches, loss=by_loss), estimator(RECIPES)
    for name in batches:
        truth = true_kl(by_logits.only([name]), keep and keep / f"{model}_{name}.npy")
        for kind, calls in (("loss", by_loss), ("logits", by_logits)):
            scores = causes.score_of(estimate(calls.only([name]), 0).forward)
            cells = [f"{spearmanr(*pair)[0]:.3f}" for pair in zip(scores, truth, strict=True)]
            if kind == "logits":
                low, middle, high = np.quantile(scores / truth, [0, 0.5, 1])
                cells.append(f"estimate / KL: {middle:.2f} ({low:.2f} to {high:.2f})")
            print(f"{model:11}{name:9}{kind:7}", *cells, flush=True)


def cost(rounds):
    logits, loss, params, batches = pretrained.distilgpt2()
    batch = batches["story"]
    runs = {"train step": functools.partial(jax.jit(jax.value_and_grad(loss)), params, *batch)}
    by_loss = Calls.of(loss, params, {"story": batch})
    cases = {name: (name, by_loss) for name in NAMES}
    cases["nvfp4, logits"] = "nvfp4", Calls.of(logits, params, {"story": batch}, loss=by_loss)
    for label, (name, calls) in cases.items():
        runs[label] = functools.partial(estimator([fd.recipe(name)]), calls, 0)
    busy = {label: [] for label in runs}

    def counted(label):
        start = time.process_time()
        jax.block_until_ready(runs[label]())
        busy[label].append(time.process_time() - start)

    wall = race({label: functools.partial(counted, label) for label in runs}, rounds)
    cpu = {label: np.median(seconds[1:]) for label, seconds in busy.items()}
    for label in runs:
        print(
            f"{label:20}{wall[label] / wall['train step']:.2f} steps by the clock, "
            f"{cpu[label] / cpu['train step']:.2f} by CPU time; "
            f"the first call took {busy[label][0]:.1f} CPU seconds"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["rank", "cost"])
    parser.add_argument("models", nargs="*", default=list(pretrained.MODELS))
    parser.add_argument("--batches", nargs="*", help="only these, such as story")
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.what == "cost":
        cost(options.rounds)
    else:
        print("Spearman with the measured KL:", *NAMES)
        for model in options.models:
            rank(model, options.batches, options.keep)
