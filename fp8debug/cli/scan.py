"""`fp8debug scan CHECKPOINT`: audits stored weights, one tensor in memory at a time."""

import argparse
import collections
import json
import math
import re
import sys
from collections.abc import Sequence
from typing import Any

import fp8debug as fd
from fp8debug.display import Table, as_text
from fp8debug.messages import check_name, plural, printable

JSON_VERSION = 1
RECIPES = ("fp8_current_scaling", "fp8_block_scaling", "mxfp8", "nvfp4")
_STATS = ("sqnr_db", "mse", "underflows%")
_FLUSH_FINDING = 0.01  # of a tensor. Any large one has a few values too near zero to matter.
_SHOWN = 15

Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", help="safetensors (a file, an index or a folder), .npz, or an Orbax folder")
    add("--dtype", default="float16", help="the range to check against (default: float16)")
    add(
        "--recipes",
        nargs="*",
        default=RECIPES,
        metavar="NAME",
        help=f"whose error to measure (default: {' '.join(RECIPES)})",
    )
    add(
        "--layout",
        choices=["auto", "in-out", "out-in"],
        default="auto",
        help="the order of a matrix's axes; auto is in-out for a Flax `kernel`, else out-in",
    )
    add("--all", action="store_true", help=f"list every tensor, not the {_SHOWN} worst")
    add("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.progress import track

    from fp8debug.analysis.float16.weights import weight_dtype
    from fp8debug.files.checkpoints import open_checkpoint
    from fp8debug.numerics.recipes import RECIPE_NAMES

    dtype, recipes = weight_dtype(arguments.dtype), list(dict.fromkeys(arguments.recipes))
    for name in recipes:
        check_name("recipe", name, RECIPE_NAMES)
        if fd.recipe(name).is_delayed:
            raise ValueError(f"{name} needs a training history. Use fp8_current_scaling.")
    console = Console(stderr=True)
    with open_checkpoint(arguments.checkpoint) as tensors:
        hidden = not console.is_terminal
        shown = track(tensors, "Scanning", console=console, transient=True, disable=hidden)
        rows = [_audit(t.name, t.read(), dtype, recipes, arguments.layout) for t in shown]
    skipped = [row for row in rows if "shape" not in row]
    rows = sorted((row for row in rows if "shape" in row), key=_severity, reverse=True)
    if not rows:
        raise ValueError(f"{arguments.checkpoint} holds no float tensor. {_skipped(skipped)}")
    is_fine = not any(row["finding"] for row in rows)
    if arguments.json:
        document = {"version": JSON_VERSION, "ok": is_fine, "dtype": str(dtype)}
        json.dump(document | {"tensors": rows, "skipped": skipped}, sys.stdout, indent=1)
        print()
    else:
        print(_report(rows, str(dtype), recipes, len(rows) if arguments.all else _SHOWN))
        if skipped:
            print(printable(_skipped(skipped)))
    return int(not is_fine)


def _audit(name: str, x: Any, dtype: Any, recipes: Sequence[str], layout: str) -> Row:
    import jax.numpy as jnp
    import numpy as np

    from fp8debug.analysis.float16.weights import damage_of

    if isinstance(x, str) or not jnp.issubdtype(x.dtype, jnp.floating):
        return {"name": name, "dtype": x if isinstance(x, str) else str(x.dtype)}
    row = {"name": name, "dtype": str(x.dtype), "shape": list(x.shape)}
    damage = damage_of(x, dtype)
    is_finding = damage.nonfinite or damage.saturated or damage.flushed > _FLUSH_FINDING * x.size
    row |= damage._asdict() | {"finding": str(damage) if is_finding else None, "recipes": {}}
    fits_float32 = not damage.nonfinite and damage.amax <= np.finfo(np.float32).max.item()
    # The error of what is stored in FP8 was made before it was saved, and cannot be seen here.
    if x.ndim > 1 and x.size and x.itemsize > 1 and fits_float32 and recipes:
        if layout == "in-out" or (layout == "auto" and re.search(r"kernel([./]value)?$", name)):
            x = np.swapaxes(x, -1, -2)
        x = jnp.asarray(x, np.float32 if x.itemsize == 8 else None)
        found = fd.stats(x, [f"{r}_{stat}" for r in recipes for stat in _STATS], tensor="weight")
        strict = lambda value: value if math.isfinite(value) else str(value)  # as JSON must be
        for recipe in recipes:
            row["recipes"][recipe] = {s: strict(float(found[f"{recipe}_{s}"])) for s in _STATS}
    return row


def _severity(row: Row) -> tuple[Any, ...]:
    worst = min((float(stats["sqnr_db"]) for stats in row["recipes"].values()), default=math.inf)
    return row["nonfinite"], row["saturated"], bool(row["finding"]), -worst


def _report(rows: Sequence[Row], dtype: str, recipes: Sequence[str], limit: int) -> str:
    findings = [f"  {row['name']}: {row['finding']}" for row in rows if row["finding"]]
    peak = max(rows, key=lambda row: row["amax"])
    verdict = f"Not fit for {dtype} ({len(findings)}):" if findings else f"All fit {dtype}."
    tensors = f"{len(rows):,} float {plural('tensor', len(rows))}"
    cells = [
        (
            *(row["name"], f"{row['dtype']}{row['shape']}", row["amax"], row["flushed"]),
            *(float(row["recipes"][r]["sqnr_db"]) if row["recipes"] else "-" for r in recipes),
        )
        for row in rows[:limit]
    ]
    lines = [
        f"{tensors}, {sum(row['size'] for row in rows):,} values. {verdict}",
        *findings,
        f"Largest finite magnitude: {peak['amax']:.6g}, in {peak['name']}",
        "",
        Table(("tensor", "type", "amax", "flushed", *recipes), cells, text_columns=2),
    ]
    if len(rows) > limit:
        lines.append(f"... and {len(rows) - limit:,} more; --all lists them.")
    if recipes:
        lines.append("Under each recipe: signal to quantization noise, in dB. Higher is better.")
    return as_text(lines)


def _skipped(rows: Sequence[Row]) -> str:
    kinds = collections.defaultdict(list)
    for row in rows:
        kinds[row["dtype"]].append(row["name"])
    listed = (f"{len(names)} of type {kind} (first: {names[0]})" for kind, names in kinds.items())
    return f"Not scanned: {', '.join(listed)}." if rows else ""
