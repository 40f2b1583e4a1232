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
from fp8debug.planning.sensitivity import causes, exact, subject
from fp8debug.planning.sensitivity.estimate import Question, estimator

NAMES = ("fp8_current_scaling", "mxfp8", "nvfp4")
RECIPES = tuple(map(fd.recipe, NAMES))


def true_kl(call, file):
    if file and file.exists():
        return np.load(file)
    measured = exact.each_alone(
        [call], exact.plain(RECIPES, len(call.traced.layers)), progress=True
    )
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        np.save(file, measured)
    return measured


def rank(model, only, keep):
    logits, loss, params, batches = pretrained.MODELS[model]()
    batches = {name: batch for name, batch in batches.items() if not only or name in only}
    by_loss = subject.loss_calls(loss, subject.Weights(params), list(batches.values()))
    by_logits = subject.logits_calls(logits, subject.Weights(params), list(batches.values()))
    estimate = estimator(Question(RECIPES, forward=True, backward=False))
    for name, *calls in zip(batches, by_loss, by_logits, strict=True):
        truth = true_kl(calls[1], keep and keep / f"{model}_{name}.npy")
        for kind, call in zip(("loss", "logits"), calls, strict=True):
            scores = causes.score_of(estimate([call], 0).forward)
            cells = [f"{spearmanr(*pair)[0]:.3f}" for pair in zip(scores, truth, strict=True)]
            if kind == "logits":
                low, middle, high = np.quantile(scores / truth, [0, 0.5, 1])
                cells.append(f"estimate / KL: {middle:.2f} ({low:.2f} to {high:.2f})")
            print(f"{model:11}{name:9}{kind:7}", *cells, flush=True)


def cost(rounds):
    logits, loss, params, batches = pretrained.distilgpt2()
    batch = batches["story"]
    runs = {"train step": functools.partial(jax.jit(jax.value_and_grad(loss)), params, *batch)}
    cases = {
        name: (name, subject.loss_calls(loss, subject.Weights(params), [batch])) for name in NAMES
    }
    cases["nvfp4, logits"] = "nvfp4", subject.logits_calls(logits, subject.Weights(params), [batch])
    for label, (name, calls) in cases.items():
        estimate = estimator(Question((fd.recipe(name),), forward=True, backward=False))
        runs[label] = functools.partial(estimate, calls, 0)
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
