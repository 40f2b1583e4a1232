"""`fp8debug scan CHECKPOINT`: audits stored weights, one tensor in memory at a time."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from fp8debug.display import Card, Parts, Table, as_text
from fp8debug.messages import check_name, plural, typed
from fp8debug.pages.pictures import Bar, Bars

if TYPE_CHECKING:
    from fp8debug.checkpoints.audit import CheckpointAudit
    from fp8debug.checkpoints.weight_audit import Audited

JSON_VERSION = 2
RECIPES = ("fp8_current_scaling", "fp8_block_scaling", "mxfp8", "nvfp4")
_SHOWN, _DRAWN = 15, 200
_IN_WORDS = {
    "range": "values out of range",
    "missing_scale": "missing scales",
    "misshapen_scale": "misshapen scales",
    "missing_weight": "missing weights",
    "nonfinite_scale": "scales that are not finite",
    "negative_scale": "negative scales",
    "zero_scale": "scales of zero",
    "inverted_scale": "scales that look inverted",
    "implausible": "implausibly large weights",
    "dead_blocks": "dead blocks",
    "saturated_blocks": "saturated blocks",
    "shifted": "zero points that look off by one",
    "unusual_size": "weights of unusual size",
    "unlike_siblings": "weights unlike their siblings",
    "code_order": "codes in the wrong order",
    "zero_point": "wrong zero points",
    "differs": "weights that differ from the original",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", help="a file or a folder: safetensors, .npz, .npy, Flax's msgpack, or Orbax")
    add("--against", metavar="ORIGINAL", help="measure each weight's error against this checkpoint")
    add("--dtype", default="float16", help="the range to check against (default: float16)")
    add(
        "--recipes",
        nargs="*",
        metavar="NAME",
        help=f"whose error to measure (default: {' '.join(RECIPES)}; none with --against)",
    )
    add(
        "--layout",
        choices=["auto", "in-out", "out-in"],
        default="auto",
        help="the order of a matrix's axes; auto is in-out for a Flax `kernel`, else out-in",
    )
    add(
        "--axes",
        action="append",
        default=[],
        metavar="REGEX=AXES",
        help="the contracted axes of the weights whose names match, such as 'attn/out=0,1'",
    )
    add("--all", action="store_true", help=f"list every tensor, not the {_SHOWN} worst")
    add("--json", action="store_true", help="print one JSON object")
    add("-o", "--output", metavar="FILE", help="also write the result as an HTML page")


def run(arguments: argparse.Namespace) -> int:
    from fp8debug.checkpoints.audit import audit_checkpoint
    from fp8debug.checkpoints.axes import StatedAxes
    from fp8debug.checkpoints.casting import weight_dtype
    from fp8debug.checkpoints.folders import open_checkpoint
    from fp8debug.checkpoints.weight_audit import Questions
    from fp8debug.files.stored import locate_page

    if arguments.output is not None:
        locate_page(arguments.output)  # which refuses a bad path before the scan
    dtype, recipes = weight_dtype(arguments.dtype), _recipes(arguments)
    axes = [StatedAxes.parse(text) for text in arguments.axes]
    questions = Questions(dtype, recipes, arguments.layout, axes)
    try:
        checkpoint = open_checkpoint(arguments.checkpoint)
        against = None if arguments.against is None else open_checkpoint(arguments.against)
        audit = audit_checkpoint(checkpoint, questions, against)
    except MemoryError:
        raise ValueError(f"An array of {arguments.checkpoint} does not fit in memory.") from None
    if not audit.weights and not audit.findings:
        said = [
            f"{arguments.checkpoint} holds no weight that can be read.",
            *_left_out(audit),
            *_skipped(audit),
        ]
        raise ValueError("\n".join(said))
    status = 1 if audit.findings else 2 if audit.left_out else 0
    verdict, limit = _verdict(audit, str(dtype)), len(audit.weights) if arguments.all else _SHOWN
    table = _table(audit.weights, recipes, against is not None, limit)
    details = [*_left_out(audit), *_largest(audit), *table, *audit.notes, *_skipped(audit)]
    if arguments.json:
        print(json.dumps(_document(audit, str(dtype), status), indent=1, allow_nan=False))
    else:
        print(as_text([verdict, *_findings(audit), *details]))
    if arguments.output is not None:
        from fp8debug.pages.writer import write_page

        parts, is_sound = [*_cards(audit), *details], {0: True, 1: False}.get(status)
        picture = _picture(audit.weights, recipes)
        write_page(arguments.output, "scan", verdict, parts, picture, is_sound=is_sound)
    return status


def _recipes(arguments: argparse.Namespace) -> list[str]:
    from fp8debug.numerics.recipes import RECIPE_NAMES, recipe

    default = RECIPES if arguments.against is None else ()
    asked: Sequence[str] = default if arguments.recipes is None else arguments.recipes
    recipes = list[str](dict.fromkeys(asked))
    for name in recipes:
        check_name("recipe", name, RECIPE_NAMES)
        if recipe(name).is_delayed:
            raise ValueError(f"{name} needs a training history. Use fp8_current_scaling.")
    return recipes


def _document(audit: CheckpointAudit, dtype: str, status: int) -> dict[str, object]:
    """`tensors` are worst first. What does not apply is null or empty.

    A tensor's `error` has `sqnr_db`, `mse`, `max_error`, and `gain`: the multiple of the original
    that is nearest. Each of its `recipes` has `sqnr_db`, `mse` and `underflows%`. A figure that is
    not finite is a string, such as "inf".
    """
    return {
        "version": JSON_VERSION,
        "ok": status == 0,
        "dtype": dtype,
        "findings": [dict(tensor=f.tensor, kind=f.kind, cause=f.title) for f in audit.findings],
        "left_out": [item._asdict() for item in audit.left_out],
        "notes": audit.notes,
        "tensors": [_entry(audited) for audited in audit.weights],
        "skipped": [{"name": tensor.name, "dtype": tensor.dtype} for tensor in audit.skipped],
    }


def _entry(audited: Audited) -> dict[str, object]:
    def strict(figures: Mapping[str, float]) -> dict[str, float | str]:
        """JSON has no NaN and no Inf."""
        return {name: x if math.isfinite(x) else str(x) for name, x in figures.items()}

    weight = audited.weight
    fields = dict(amax="amax", saturated="clipped", flushed="flushed", nonfinite="nonfinite")
    return {
        "name": weight.name,
        "dtype": weight.stored.dtype,
        "shape": weight.shape,
        **{key: getattr(audited.counts, name, None) for key, name in fields.items()},
        "size": math.prod(weight.shape),
        "finding": "; ".join(found.title for found in audited.findings) or None,
        "recipes": {name: strict(stats) for name, stats in audited.recipes.items()},
        "contracted": audited.contracted,
        "layout": weight.layout.name if weight.layout else None,
        "scales": [scale.name for scale in weight.scales],
        "block": audited.block,
        "dead_blocks": audited.dead_blocks,
        "error": strict(audited.error._asdict()) if audited.error else None,
    }


def _verdict(audit: CheckpointAudit, dtype: str) -> str:
    count, found = len(audit.weights), len(audit.findings)
    kinds = collections.Counter(finding.kind for finding in audit.findings)
    if kinds.keys() - {"range"}:
        named = (_IN_WORDS[k] + f" ({n:,})" * (1 < n < found) for k, n in kinds.most_common())
        verdict = f"{found:,} {plural('finding', found)}: {', '.join(named)}."
    elif found:
        verdict = f"Not fit for {dtype} ({found:,})."
    elif audit.left_out:
        verdict = "No finding, but the scan is incomplete."
    else:
        verdict = f"No finding. All fit {dtype}."
        if all(audited.error for audited in audit.weights):
            verdict += " All agree with the original."
    values = sum(math.prod(audited.weight.shape) for audited in audit.weights)
    return f"{verdict} Scanned {count:,} {plural('tensor', count)} of {values:,} values."


def _findings(audit: CheckpointAudit) -> Iterator[str]:
    yield from (f"  {finding.tensor}: {finding.title}" for finding in audit.findings)
    yield from dict.fromkeys(f"Try: {finding.remedy}" for finding in audit.findings)


def _cards(audit: CheckpointAudit) -> Parts:
    """One for each kind, since a writer's fault is in every weight that it wrote."""
    for kind in dict.fromkeys(finding.kind for finding in audit.findings):
        first, *others = found = [finding for finding in audit.findings if finding.kind == kind]
        more = [f"Also in {len(others):,} more."] if others else []
        places = Table(("tensor", kind), ((f.tensor, f.title) for f in found), text_columns=2)
        paragraphs = f"{first.tensor}: {first.title}", *more, f"Try: {first.remedy}"
        yield Card(paragraphs, places if others else None)


def _picture(weights: Sequence[Audited], recipes: Sequence[str]) -> Bars:
    """The real errors, or the recipes' errors of a sound plain checkpoint, or else the sizes."""

    def bars(of: Callable[[Audited], Sequence[float] | None]) -> tuple[Bar, ...]:
        found = ((audited, values) for audited in weights if (values := of(audited)))
        kinds = lambda audited: ", ".join(dict.fromkeys(f.kind for f in audited.findings))
        drawn = itertools.islice(found, _DRAWN)
        return tuple(Bar(a.weight.name, tuple(v), bool(a.findings), kinds(a)) for a, v in drawn)

    relative = lambda sqnr_db: 10 ** (-sqnr_db / 20)
    caption = f"Worst first, up to {_DRAWN}."
    errors = Bars("", (), is_log=True, is_percent=True, caption=f"Relative L2 error. {caption}")
    if real := bars(lambda audited: audited.error and [relative(audited.error.sqnr_db)]):
        return dataclasses.replace(errors, title="Error against the original", bars=real)
    what_if = bars(lambda a: [relative(stats["sqnr_db"]) for stats in a.recipes.values()])
    if what_if and not any(audited.findings or audited.weight.layout for audited in weights):
        title = "Error under each recipe"
        return dataclasses.replace(errors, title=title, bars=what_if, series=tuple(recipes))
    sizes = bars(lambda audited: audited.counts and [audited.counts.amax])
    return Bars("Largest finite magnitude", sizes, is_log=True, caption=caption)


def _largest(audit: CheckpointAudit) -> Iterator[str]:
    if peaks := [(a.counts.amax, a.weight.name) for a in audit.weights if a.counts]:
        amax, name = max(peaks, key=lambda peak: peak[0])
        yield f"Largest finite magnitude: {amax:.6g}, in {name}"


def _left_out(audit: CheckpointAudit) -> Iterator[str]:
    if audit.left_out:
        yield f"Left out ({len(audit.left_out):,}):"
    yield from (f"  {name}: {reason}." for name, reason in audit.left_out[:_SHOWN])
    if more := len(audit.left_out[_SHOWN:]):
        yield f"  ... and {more:,} more; --json lists them."


def _table(
    weights: Sequence[Audited], recipes: Sequence[str], is_compared: bool, limit: int
) -> Iterator[str | Table]:
    def cells(audited: Audited) -> Iterator[object]:
        weight, counts, error = audited.weight, audited.counts, audited.error
        yield weight.name
        yield typed(weight.packing.name, weight.shape)
        yield from (counts.amax, counts.flushed) if counts else "--"
        if is_compared:
            yield from (error.sqnr_db, error.max_error) if error else "--"
        yield from (
            audited.recipes[name]["sqnr_db"] if audited.recipes else "-" for name in measured
        )

    measured = recipes if any(audited.recipes for audited in weights[:limit]) else ()
    errors = ("sqnr_db", "max_error") if is_compared else ()
    header = "tensor", "type", "amax", "flushed", *errors, *measured
    yield from ("", Table(header, map(cells, weights[:limit]), text_columns=2))
    if len(weights) > limit:
        yield f"... and {len(weights) - limit:,} more; --all lists them."
    if is_compared:
        yield "sqnr_db: the original's signal to the real error, in dB. Higher is better."
    if measured:
        yield "Under each recipe: signal to quantization noise, in dB. Higher is better."


def _skipped(audit: CheckpointAudit) -> Iterator[str]:
    kinds = collections.defaultdict[str, list[str]](list)
    for tensor in audit.skipped:
        kinds[tensor.dtype].append(tensor.name)
    listed = (f"{len(names)} of type {kind} (first: {names[0]})" for kind, names in kinds.items())
    if kinds:
        yield f"Not scanned: {', '.join(listed)}."
