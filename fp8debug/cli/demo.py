"""`fp8debug demo`: finds and cures a fault in one call, then finds one that grows in a run."""

import argparse
import linecache
import textwrap

from fp8debug.display import progress_bar
from fp8debug.files.stored import locate_page
from fp8debug.messages import printable

# The README's first example. It is text, since a finding never blames a file of this package.
SCRIPT = """\
import jax, jax.numpy as jnp, fp8debug as fd


def model(weights, positions):
    speeds = 1e4 ** -jnp.linspace(0, 1, 64)
    angles = jnp.outer(positions, speeds).astype(weights.dtype)
    return jnp.sin(angles) @ weights


args = jax.random.normal(jax.random.key(0), (64, 64), jnp.bfloat16), jnp.arange(4096)
findings = fd.diagnose(model, *args)
print(findings[0])
fixed = fd.fix(model, findings)
print("Findings after fd.fix:", len(fd.diagnose(fixed, *args)))
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=int, default=200, help="how long to train (default: 200)")
    add("-o", "--output", default="fp8debug-demo.html", help="the report (default: %(default)s)")


def run(arguments: argparse.Namespace) -> int:
    if arguments.steps < 10:
        raise ValueError(f"--steps must be at least 10, not {arguments.steps}.")
    locate_page(arguments.output)
    _cure_a_call()
    _watch_a_run(arguments.steps, arguments.output)
    return 0


def _cure_a_call(name: str = "model.py") -> None:
    print(f"FIND AND FIX A FAULT. This is {name}, and then what it prints.\n")
    print(textwrap.indent(SCRIPT, "    "), flush=True)
    lines: list[str] = [*SCRIPT.splitlines(keepends=True)]
    linecache.cache[name] = len(SCRIPT), None, lines, name
    exec(compile(SCRIPT, name, "exec"), {})


def _watch_a_run(steps: int, page: str) -> None:
    from fp8debug.cli import demo_model
    from fp8debug.report.writer import write_report

    print("\nWATCH A RUN. In this transformer, a channel of block_1 slowly becomes an outlier.\n")
    records, losses = [], []
    with progress_bar("Compiling and training", steps + 1) as advance:
        for loss in demo_model.train(steps, records.extend):
            losses.append(loss)
            advance()
    print(f"The loss falls from {losses[0]:.2f} to {losses[-1]:.2f}, and shows nothing. But:\n")
    print(*write_report(records, page), sep="\n\n")
    print(f"\nWrote {printable(page)}, with the charts and what was not checked.")
