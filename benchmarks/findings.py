"""How often the report's findings are right, on small training runs with and without a fault.

    python benchmarks/findings.py [--seeds 10 11] [--keep FOLDER] [--verbose]

A healthy run must get no finding, and its loss must fall. In a faulty run, the first finding must
have the kind listed in `FAULTY`, and the layer too where the fault has one. Each seed draws the
weights, the data, and when and where a fault begins. The limits were set on seeds 0 to 2.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import optax
from small_models import BATCH, MODELS, WIDTH, Knobs

import fp8debug as fd
from fp8debug.report.findings import judge
from fp8debug.report.timeline import Timeline

STEPS, LONG_STEPS, LONG_FREQ = 80, 600, 20
WARMING = ("zero init", "small init")
HEALTHY = [
    *((model, course) for model in MODELS for course in ("plain", "long", *WARMING)),
    ("float16", "scale from 1"),
]
TARGET = "the layer whose input is multiplied"
FAULTY = [  # model, fault, the right kind, the right layer
    *((model, "outlier", "outlier", TARGET) for model in ("mlp", "transformer", "experts")),
    *((model, "nan", "nonfinite", TARGET) for model in ("gated", "transformer", "float16")),
    *((model, "last step", "growth", TARGET) for model in ("gated", "transformer", "experts")),
    *((model, "early jump", "growth", TARGET) for model in ("gated", "transformer", "experts")),
    *((model, "dead", "dead", TARGET) for model in ("mlp", "gated", "float16")),
    *((model, "jump", "stale_scale", TARGET) for model in ("mlp", "flax_fp8")),
    *((model, "spike", "stale_scale", None) for model in ("mlp", "flax_fp8")),
    *((model, "one example", "underflow", None) for model in ("mlp", "transformer")),
    ("flax_fp8", "scales dropped", "stale_scale", "head"),
    ("transformer", "sharp attention", "attention", None),
    ("experts", "rate", "growth", None),
    ("gated", "dying", "vanished", None),
    ("float16", "scale stuck", "nonfinite", None),
    ("float16", "scale decays", "vanished", None),
]


def knobs_at(course, step, onset, channel):
    """The knobs at a step of a run whose fault, if it has one, begins at `onset`."""
    knobs = Knobs(np.ones(WIDTH, "f4"), np.ones(BATCH, "f4"))
    since, progress = step - onset, step / (STEPS - 1)
    match course:
        case "zero init" | "small init":
            return knobs._replace(rate=knobs.rate * progress)
        case "long":
            return knobs._replace(rate=1e-2 * min(step / 50, 1))
        case "scales dropped":
            return knobs._replace(updates_scales=False)
        case "sharp attention":
            return knobs._replace(sharpness=1 + 5 * progress)
        case "rate" if since >= 0:
            return knobs._replace(rate=knobs.rate * 1.2**since)
        case "one example" if since >= 0:  # The others count for next to nothing.
            knobs.weights[np.arange(BATCH) != BATCH - 1] = 1e-11
        case "outlier" if since >= 0:
            knobs.gain[channel] = 1.2 ** min(since, 35)
        case "nan" if since >= 0:
            knobs.gain[channel] = np.nan
        case "jump" if since >= 0:
            knobs.gain[:] = 30
        case "spike" if since == 0:
            knobs.gain[:] = 1e6
        case "last step" if step == STEPS - 1:
            knobs.gain[:] = 1e3
        case "early jump" if step >= onset // 5:
            knobs.gain[:] = 1e3
        case "dead":
            knobs.gain[:] = 0
        case "dying" if since >= 0:
            knobs.gain[:] = 0
    return knobs


def loss_scale_after(course, scale, step, is_finite, onset):
    """Dynamic loss scaling, with a short period so that a short run overflows several times."""
    if course == "scale stuck":
        return scale if step < onset else 2.0**26
    if course == "scale decays":
        return scale if step < onset else max(scale / 4, 2.0**-30)
    period = 3 if course == "scale from 1" else 12
    return scale / 2 if not is_finite else scale * 2 if step % period == period - 1 else scale


def train(name, course, seed, sink):
    """Returns the loss at each step."""
    model, rng = MODELS[name], np.random.default_rng([seed, *f"{name} {course}".encode()])
    params, onset, channel = model.init(rng), int(rng.integers(25, 45)), rng.integers(WIDTH)
    for weight in model.zeroed if course in WARMING else ():
        params[weight] *= 0 if course == "zero init" else 1e-4
    teacher = np.float32(rng.standard_normal((WIDTH, WIDTH)) / WIDTH**0.5)
    first = *model.data(rng, teacher), knobs_at(course, 0, onset, channel)
    moments, scaling = optax.scale_by_adam().init(params), None
    if name == "mlp":
        scaling = fd.init_scaling(model.loss, model.config, params, *first)
    scale = 1.0
    if model.has_loss_scale and course != "scale from 1":
        scale = 2.0**24 if course == "plain" else 2.0**15
    steps, freq = (LONG_STEPS, LONG_FREQ) if course == "long" else (STEPS, 1)
    losses = []
    for step in range(steps):
        knobs = knobs_at(course, step, onset, channel)._replace(loss_scale=scale)
        params, moments, scaling, snapshot, loss, is_finite = model.train_step(
            params, moments, scaling, step, *model.data(rng, teacher), knobs
        )
        if model.has_loss_scale:
            scale = loss_scale_after(course, scale, step, is_finite, onset)
        if step % freq == 0:
            sink(snapshot.records())
        losses.append(float(loss))
    return losses


def judged(folder, name, course, seed):
    """A run's findings and losses. It is trained unless `folder` already has it."""
    run = folder / f"{name}-{course}-{seed}".replace(" ", "_")
    if not (losses := run / "losses.json").exists():
        with fd.RunWriter(run) as writer:
            losses.write_text(json.dumps(train(name, course, seed, writer)))
    return judge(Timeline(fd.load_run(run))).findings, json.loads(losses.read_text())


def count_wrong(folder, seeds, verbose):
    """The false alarms, and the faults that did not come first."""
    alarms = misses = 0
    for seed in seeds:
        for name, course, *right in [*HEALTHY, *FAULTY]:
            findings, losses = judged(folder, name, course, seed)
            if right:
                kind, layer = right[0], MODELS[name].target if right[1] == TARGET else right[1]
                is_right = any(f.kind == kind and layer in (None, f.layer) for f in findings[:1])
                misses += not is_right
            else:
                if not np.mean(losses[-10:]) < np.mean(losses[:10]):
                    sys.exit(
                        f"{name}, {course}, seed {seed} is not healthy: its loss did not fall."
                    )
                is_right = not findings
                alarms += not is_right
            if verbose or not is_right:
                found = "; ".join(f"{f.kind} in {f.layer} {f.tensor}" for f in findings) or "none"
                print(f"{'right' if is_right else 'WRONG'}  {name}, {course}, seed {seed}: {found}")
    return alarms, misses


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11])
    parser.add_argument("--keep", type=Path, help="a folder in which runs are left and found again")
    parser.add_argument("--verbose", action="store_true", help="list the right answers too")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        alarms, misses = count_wrong(folder, arguments.seeds, arguments.verbose)
    healthy, faulty = (len(runs) * len(arguments.seeds) for runs in (HEALTHY, FAULTY))
    print(f"False alarms: {alarms} in {healthy} healthy runs")
    print(f"The right finding first: {faulty - misses} of {faulty} faulty runs")
    sys.exit(alarms > 0 or misses > faulty / 20)


if __name__ == "__main__":
    main()
