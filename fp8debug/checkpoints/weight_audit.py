"""The audit of one weight, which alone is in memory meanwhile, with its original if it has one."""

import dataclasses
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.checkpoints import axes, faults, layouts, original, values
from fp8debug.checkpoints.stored_weight import StoredWeight
from fp8debug.checkpoints.values import Loaded, Scaled, ZeroPointError
from fp8debug.findings import Finding
from fp8debug.numerics import recipes, rounding, statistics
from fp8debug.numerics.measures import RangeCounts, range_counts
from fp8debug.numerics.summarizer import Summarizer
from pallas_kernels.tile import Block

STATS = ("sqnr_db", "mse", "underflows%")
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
        return self.error is not None and all(found.kind != "differs" for found in self.findings)


@np.errstate(all="ignore")  # NaN and Inf are counted, and reported as findings.
def audit_weight(
    weight: StoredWeight, questions: Questions, source: StoredWeight | None
) -> Audited:
    try:
        audited = _of_values(weight, questions.dtype, source)
        _measure_recipes(audited, questions)
        return audited
    except ZeroPointError as error:
        return Audited(weight, unchecked=str(error))
    except MemoryError:
        return Audited(weight, unchecked=f"its {weight.stored.size:,} values do not fit in memory")


def _of_values(weight: StoredWeight, dtype: np.dtype, source: StoredWeight | None) -> Audited:
    loaded = values.load(weight)
    if isinstance(loaded, np.ndarray):
        counts = range_counts(loaded, dtype)
        found = [*faults.of_range(weight, counts), *faults.of_unscaled(weight, counts.amax)]
        audited = Audited(weight, found, counts)
    else:
        audited = _quantized(weight, loaded, dtype)
    if source and loaded is not None:
        _compare(audited, loaded, source)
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
    audited.counts, audited.rms = blocks.counts, () if of_values else blocks.rms
    audited.block, audited.dead_blocks = scaled.block, int(np.count_nonzero(blocks.is_dead))
    return audited


def _compare(audited: Audited, ours: Loaded, source: StoredWeight) -> None:
    try:
        theirs = values.load(source)
    except ZeroPointError:
        theirs = None
    if theirs is None:
        audited.unchecked = "its original cannot be decoded. Scan that"
        return
    weight = audited.weight
    ours, theirs = original.oriented(ours, source), original.oriented(theirs, weight)
    if ours.shape != theirs.shape:
        causes = [f"its shape is {list(weight.shape)}, and the original's is {list(source.shape)}"]
    elif result := original.compare(weight, ours, theirs):
        audited.error, causes = result
    else:
        audited.unchecked, causes = "its original is not finite", []
    audited.findings += (faults.fault(weight, "differs", cause) for cause in causes)


def _measure_recipes(audited: Audited, questions: Questions) -> None:
    weight, stored, counts = audited.weight, audited.weight.stored, audited.counts
    # The error of what is stored in codes was made before it was saved, and is not seen here.
    is_wide = not weight.layout and np.dtype(stored.dtype).itemsize > 1
    is_operand = len(weight.shape) > 1 and not _NO_OPERAND.search(weight.key)
    if not (questions.recipes and is_wide and is_operand and counts and counts.size):
        return
    if counts.nonfinite or counts.amax > np.finfo(np.float32).max.item():
        return
    view = axes.view_of(weight, questions.order, questions.axes)
    items = tuple(
        (statistics.parse(f"{name}_{stat}"), recipes.method(recipes.recipe(name), "weight"))
        for name in questions.recipes
        for stat in STATS
    )
    summarizer = Summarizer(items, view, view.shape(stored.shape))
    try:
        # It is read anew, so that no copy on the host outlives the transfer.
        x = jnp.asarray(stored.read(), np.float32 if stored.dtype == "float64" else None)
        found = summarizer.read(np.asarray(_summarize(x, summarizer)))
    except jax.errors.JaxRuntimeError as error:
        cause = str(error).partition("\n")[0]
        audited.unchecked = f"no recipe was measured ({cause})"
        return
    audited.contracted = view.columns
    for name in questions.recipes:
        audited.recipes[name] = {stat: found[f"{name}_{stat}"].value() for stat in STATS}


_summarize = jax.jit(
    lambda x, summarizer: summarizer.measure(x, rounding.settings()), static_argnums=1
)
