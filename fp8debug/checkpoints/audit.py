"""The audit of a whole checkpoint: each weight, then what only the weights together show."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from fp8debug.checkpoints import faults, original, rescaling, siblings
from fp8debug.checkpoints.faults import fault
from fp8debug.checkpoints.folders import Checkpoint, LeftOut
from fp8debug.checkpoints.layouts import FP8_TYPES
from fp8debug.checkpoints.pairing import Contents, contents_of
from fp8debug.checkpoints.stored_weight import StoredWeight
from fp8debug.checkpoints.tensor_files import Stored
from fp8debug.checkpoints.weight_audit import Audited, Questions, audit_weight
from fp8debug.display import progress_bar
from fp8debug.findings import Finding
from fp8debug.messages import plural

_UNMATCHED = "not compared, since the original has no single readable weight of that name"
_FITTED = "not compared, since the config says that it was fitted to make up for rounding"


@dataclasses.dataclass(frozen=True)
class CheckpointAudit:
    weights: Sequence[Audited]  # worst first
    findings: Sequence[Finding]  # all of them: also of scales and tensors that have no weight
    skipped: Sequence[Stored]
    left_out: Sequence[LeftOut]
    notes: Sequence[str]


def audit_checkpoint(
    checkpoint: Checkpoint, questions: Questions, against: Checkpoint | None = None
) -> CheckpointAudit:
    models = [contents_of(model) for model in checkpoint.models]
    weights = [weight for model in models for weight in model.weights]
    for pattern, _ in questions.axes:
        if not any(pattern.search(weight.name) for weight in weights):
            raise ValueError(f"--axes {pattern.pattern!r} matches no weight. --all lists them.")
    left_out = [*checkpoint.left_out, *(item for model in models for item in model.left_out)]
    others = [found for model in models for found in _of_lone_scales(model)]
    sources = {}
    if against and weights:
        sources, lost, uncompared = _originals(checkpoint, models, against)
        others, left_out = others + lost, left_out + uncompared

    audits: dict[str, Audited] = {}
    with progress_bar("Scanning", len(weights)) as advance:
        for weight in weights:
            audits[weight.name] = audit_weight(weight, questions, sources.get(weight.name))
            advance()
    for model in models:
        for found in siblings.of_siblings(audits[weight.name] for weight in model.weights):
            audits[found.tensor].findings.append(found)
    audited = list(audits.values())
    undone = rescaling.allow_for(audited, sources)
    for audit in audited:
        is_explained = any(found.kind in original.MISREAD for found in audit.findings)
        if audit.agrees_with_its_original or is_explained:
            audit.findings = [f for f in audit.findings if f.kind not in faults.SUSPICIONS]
    audited.sort(key=_severity, reverse=True)
    return CheckpointAudit(
        weights=audited,
        findings=[*(found for audit in audited for found in audit.findings), *others],
        skipped=[tensor for model in models for tensor in model.skipped],
        left_out=left_out + [LeftOut(a.weight.name, a.unchecked) for a in audited if a.unchecked],
        notes=[
            *_notes(checkpoint, models, audited, bool(against)),
            *_if_rescaled(undone),
            *_if_swapped(audited, sources),
        ],
    )


def _of_lone_scales(model: Contents) -> Iterator[Finding]:
    for scale in model.orphans:
        yield fault(scale, "missing_weight", "it is a scale, and its weight is missing")
    for scale in model.scales:
        yield from faults.of_scale(scale, scale)


def _originals(
    checkpoint: Checkpoint, models: Sequence[Contents], against: Checkpoint
) -> tuple[dict[str, StoredWeight], list[Finding], list[LeftOut]]:
    """Each weight's original, the originals that have no weight, and what is not compared."""
    originals = [weight for model in against.models for weight in contents_of(model).weights]
    weights = [weight for model in models for weight in model.weights]
    fitted = {key for model in models if model.config for key in model.config.fitted_biases}
    sources = original.match([w for w in weights if w.key not in fitted], originals)
    if not sources:
        theirs = repr(originals[0].key) if originals else "no weight"
        raise ValueError(
            f"No weight of {checkpoint.path} has one original of its name in {against.path}: the "
            f"first has {weights[0].key!r}, and the second {theirs}. Pass the model that was "
            "quantized."
        )
    present = {w.key for w in weights} | {
        key for model in checkpoint.models for key in model.tensors
    }
    lost = [
        fault(source, "missing_weight", "it is in the original, and missing here")
        for source in originals
        if source.key not in present and not checkpoint.is_one_shard
    ]
    why = lambda weight: _FITTED if weight.key in fitted else _UNMATCHED
    return sources, lost, [LeftOut(w.name, why(w)) for w in weights if w.name not in sources]


def _severity(audit: Audited) -> tuple[float, ...]:
    counts = audit.counts
    real = -audit.error.sqnr_db if audit.error else math.inf if audit.findings else -math.inf
    noise = max((-stats["sqnr_db"] for stats in audit.recipes.values()), default=-math.inf)
    unfit = (counts.nonfinite, counts.clipped) if counts else (math.inf, math.inf)
    is_quantized = audit.weight.layout is not None
    return real, bool(audit.findings), *unfit, is_quantized, noise, counts.amax if counts else 0


def _notes(
    checkpoint: Checkpoint, models: Sequence[Contents], audits: Sequence[Audited], compared: bool
) -> Iterator[str]:
    """How the checkpoint was understood, and what a clean result does not rule out."""
    weights = [audit.weight for audit in audits]
    layouts = collections.Counter(weight.layout.name for weight in weights if weight.layout)
    if layouts:
        counted = ", ".join(f"{count:,} {name}" for name, count in layouts.items())
        configs = ", ".join(dict.fromkeys(str(m.config.path) for m in models if m.config))
        basis = f"going by {configs}" if configs else "going by shapes, with no config"
        yield f"Quantized weights, audited with their scales: {counted} ({basis})."
    if dead := sum(audit.dead_blocks or 0 for audit in audits):
        yield f"All zeros: {dead:,} {plural('block', dead)}."
    if bare := [w.name for w in weights if not w.layout and w.stored.dtype in FP8_TYPES]:
        yield f"FP8 with no scale, taken as stored: {len(bare):,} (first: {bare[0]})."
    if lone := [scale.name for model in models for scale in model.scales]:
        yield f"Scales checked alone, and applied to nothing: {len(lone):,} (first: {lone[0]})."
    if checkpoint.is_one_shard:
        yield "This file is one shard of several. What it lacks may be in another: scan the folder."
    if layouts and not compared:
        yield "A weight can look sane and still be wrong. --against ORIGINAL measures its error."


def _if_rescaled(names: Sequence[str]) -> Iterator[str]:
    if names:
        yield (
            f"Channels rescaled in ways that cancel, as by AWQ or SmoothQuant: {len(names):,} "
            f"{plural('tensor', len(names))} (first: {names[0]}). Their errors are net of that. "
            "Which layer feeds which is not checked."
        )


def _if_swapped(audits: Sequence[Audited], sources: Mapping[str, StoredWeight]) -> Iterator[str]:
    differing = (a.weight for a in audits if a.error and not a.agrees_with_its_original)
    if any(sources[weight.name].layout and not weight.layout for weight in differing):
        yield (
            "The original is quantized where this checkpoint is not. If they are the wrong way "
            "round, the order is: scan QUANTIZED --against ORIGINAL."
        )
