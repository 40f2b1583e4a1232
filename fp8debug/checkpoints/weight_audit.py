"""The audit of one weight, which alone is in memory meanwhile, with its original if it has one."""

import dataclasses
import re
from collections.abc import Sequence

import jax
import numpy as np

from fp8debug.checkpoints import axes, faults, layouts, original, values, what_if
from fp8debug.checkpoints.stored_weight import StoredWeight
from fp8debug.checkpoints.values import Loaded, Scaled, ZeroPointError
from fp8debug.findings import Finding
from fp8debug.numerics.measures import RangeCounts, range_counts
from pallas_kernels.tile import Block

_NO_OPERAND = re.compile(r"(^|[./_])(bias|scale)([./]value)?$")  # Heads and stacks give these axes.


@dataclasses.dataclass(frozen=True)
class Questions:
    dtype: np.dtype  # whose range the weights should fit
    recipes: Sequence[str]
    order: str  # of a matrix's axes
    axes: Sequence[axes.StatedAxes]


@dataclasses.dataclass
class Audited:
    """Each check fills in its part."""

    weight: StoredWeight
    findings: list[Finding] = dataclasses.field(default_factory=list)
    counts: RangeCounts | None = None  # None for a weight that lacks the scales to have values
    block: Block | None = None
    dead_blocks: int | None = None
    rms: Sequence[float] = ()  # of each matrix, if its scales and range are sound
    input_scale: float | None = None
    contracted: tuple[int, ...] | None = None
    recipes: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    error: original.RealError | None = None
    unchecked: str | None = None  # what was asked of it and could not be done

    @property
    def agrees_with_its_original(self) -> bool:
        return bool(self.error) and not any(f.kind in original.DIFFERENCES for f in self.findings)


@np.errstate(all="ignore")  # NaN and Inf are counted, and reported as findings.
def audit_weight(
    weight: StoredWeight, questions: Questions, source: StoredWeight | None
) -> Audited:
    try:
        loaded = values.load(weight)
        if isinstance(loaded, np.ndarray):
            audited = _plain(weight, loaded, questions)
        else:
            audited = _quantized(weight, loaded, questions.dtype)
        if source and loaded is not None:
            _compare(audited, loaded, source)
        return audited
    except ZeroPointError as error:
        return Audited(weight, unchecked=str(error))
    except MemoryError:
        return Audited(weight, unchecked=f"its {weight.stored.size:,} values do not fit in memory")


def _plain(weight: StoredWeight, x: np.ndarray, questions: Questions) -> Audited:
    counts = range_counts(x, questions.dtype)
    found = [*faults.of_range(weight, counts), *faults.of_unscaled(weight, counts.amax)]
    _measure_recipes(audited := Audited(weight, found, counts), x, questions)
    return audited


def _quantized(weight: StoredWeight, scaled: Scaled | None, dtype: np.dtype) -> Audited:
    audited = Audited(weight, list(faults.of_layout(weight)))
    if weight.input_scale and weight.input_scale.size == 1:
        audited.input_scale = layouts.scale_values(weight.input_scale.read()).item()
    if scaled is None:
        audited.findings += faults.of_scales(weight, None)
        return audited
    blocks = faults.Blocks(weight, scaled, dtype)
    of_values = blocks.of_values()
    audited.findings += [*of_values, *blocks.of_dead(), *blocks.of_saturated()]
    audited.findings += blocks.of_zero_points()
    audited.counts, audited.rms = blocks.counts, () if of_values else blocks.rms
    audited.block, audited.dead_blocks = scaled.block, int(np.count_nonzero(blocks.is_dead))
    return audited


def _compare(audited: Audited, ours: Loaded, source: StoredWeight) -> None:
    weight = audited.weight
    try:
        theirs = values.load(source)
    except ZeroPointError:
        theirs = None
    if theirs is None:
        audited.unchecked = "its original cannot be decoded. Scan that"
    elif not (pair := original.aligned(weight, ours, source, theirs)):
        cause = f"its shape is {list(weight.shape)}, and the original's is {list(source.shape)}"
        audited.findings.append(faults.fault(weight, "differs", cause))
    elif result := original.compare(weight, *pair):
        audited.error, found = result
        audited.findings += found
    else:
        audited.unchecked = "its original is not finite"


def _measure_recipes(audited: Audited, x: np.ndarray, questions: Questions) -> None:
    weight, counts = audited.weight, audited.counts
    # The error of what is stored in codes was made before it was saved, and is not seen here.
    is_wide = x.itemsize > 1
    is_operand = len(weight.shape) > 1 and not _NO_OPERAND.search(weight.key)
    if not (questions.recipes and is_wide and is_operand and counts and counts.size):
        return
    if counts.nonfinite or counts.amax > np.finfo(np.float32).max.item():
        return
    view = axes.view_of(weight, questions.order, questions.axes)
    try:
        audited.recipes = what_if.measure(x, view, counts.amax, questions.recipes)
        audited.contracted = view.columns
    except jax.errors.JaxRuntimeError as error:
        cause = str(error).partition("\n")[0]
        audited.unchecked = f"no recipe was measured ({cause})"
