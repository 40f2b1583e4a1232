"""`fp8debug demo`: trains a small transformer, and shows what FP8 would do to it."""

import argparse

from fp8debug.display import Table, progress_bar
from fp8debug.files.stored import locate_page
from fp8debug.messages import printable

RECIPES = {"fp8_current_scaling": "per-tensor FP8", "mxfp8": "MXFP8"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=int, default=200, help="how long to train (default: 200)")
    add("-o", "--output", default="fp8debug-demo.html", help="the report (default: %(default)s)")


def run(arguments: argparse.Namespace) -> int:
    from fp8debug.cli import demo_model
    from fp8debug.report.writer import write_report

    if arguments.steps < 10:
        raise ValueError(f"--steps must be at least 10, not {arguments.steps}.")
    locate_page(arguments.output)
    print(
        "Training a two-block transformer. One channel of block_1's MLP slowly becomes an outlier."
    )
    records, losses = [], []
    with progress_bar("Compiling and training", arguments.steps + 1) as advance:
        for loss in demo_model.train(arguments.steps, records.extend):
            losses.append(loss)
            advance()
    print(f"Loss: {losses[0]:.2f} at the start, {losses[-1]:.2f} at the end.\n")

    last = max(record.step for record in records)
    inputs = {r.layer: r.stats for r in records if (r.step, r.tensor) == (last, "activation")}
    lost = lambda layer: [inputs[layer][f"{recipe}_underflows%"] for recipe in RECIPES]
    header = (f"matmul input at step {last}", "amax", *(f"% lost, {n}" for n in RECIPES.values()))
    rows = [
        (name, stats["cur_amax"], *(f"{p:.2f}" for p in lost(name)))
        for name, stats in inputs.items()
    ]
    print(Table(header, rows))
    worst = max(inputs, key=lost)
    print(
        f"\nChannel {inputs[worst]['top_channel']:.0f} sets the scale of {worst}. With one "
        f"scale for the tensor,\n{lost(worst)[0]:.0f}% of its values round to zero. MXFP8, with a "
        f"scale for every 32 values, loses {lost(worst)[1]:.0f}%."
    )
    findings = write_report(records, arguments.output)
    print(f"\n{findings}\n\nWrote {printable(arguments.output)}")
    return 0
