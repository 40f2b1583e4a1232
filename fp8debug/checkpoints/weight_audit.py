"""The audit of one weight, which alone is in memory meanwhile, with its original if it has one."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.checkpoints import axes, faults, layouts, original, values
from fp8debug.checkpoints.faults import Fault
from fp8debug.checkpoints.pairing import StoredWeight
from fp8debug.checkpoints.tensor_files import Stored
from fp8debug.checkpoints.values import Plain, Scaled
from fp8debug.numerics import recipes, rounding, statistics
from fp8debug.numerics.measures import RangeCounts, range_counts
from fp8debug.numerics.summarizer import Summarizer
from fp8debug.numerics.view import View

STATS = ("sqnr_db", "mse", "underflows%")
_NO_OPERAND = re.compile(r"(^|[./_])(bias|scale)([./]value)?$")  # Heads and stacks give these axes.
_FLUSH_FINDING = 0.01  # of a tensor. Any large one has a few values too near zero to matter.


@dataclasses.dataclass(frozen=True)
class Questions:
    dtype: np.dtype  # whose range the weights should fit
    recipes: Sequence[str]
    order: str  # of a matrix's axes
    axes: Sequence[axes.StatedAxes]


@dataclasses.dataclass(frozen=True)
class Audited:
    weight: StoredWeight
    faults: tuple[Fault, ...] = ()
    damage: RangeCounts | None = None  # None for a weight that lacks the scales to have values
    block: layouts.BlockShape | None = None
    dead_blocks: int | None = None
    rms: Sequence[float] = ()  # of each matrix, if its scales and range are sound
    input_scale: float | None = None
    contracted: tuple[int, ...] | None = None
    recipes: Mapping[str, Mapping[str, float]] = dataclasses.field(default_factory=dict)
    error: original.RealError | None = None
    unchecked: str | None = None  # what was asked of it and could not be done

    @property
    def agrees_with_its_original(self) -> bool:
        return self.error is not None and all(fault.kind != "differs" for fault in self.faults)


@np.errstate(all="ignore")  # NaN and Inf are counted, and reported as findings.
def audit_weight(
    weight: StoredWeight, questions: Questions, source: StoredWeight | None
) -> Audited:
    try:
        return _with_recipes(_of_values(weight, questions.dtype, source), questions)
    except MemoryError:
        return Audited(weight, unchecked=f"its {weight.stored.size:,} values do not fit in memory")


def _of_values(weight: StoredWeight, dtype: np.dtype, source: StoredWeight | None) -> Audited:
    if _has_zero_points(weight):
        return Audited(weight, unchecked="it has zero points, which are not applied")
    loaded = values.load(weight)
    if isinstance(loaded, Plain):
        damage = range_counts(loaded.array, dtype)
        found = *_of_range(weight, damage), *faults.of_unscaled(weight, damage)
        audited = Audited(weight, found, damage)
    else:
        audited = _quantized(weight, loaded, dtype)
    return _compared(audited, loaded, source) if source and loaded else audited


def _has_zero_points(weight: StoredWeight) -> bool:
    """Other than 0, which some writers store for symmetric codes."""
    if (points := weight.zero_point) is None:
        return False
    return not points.is_float or bool(points.read().astype(np.float32).any())


def _of_range(weight: StoredWeight, damage: RangeCounts) -> list[Fault]:
    if damage.nonfinite or damage.clipped or damage.flushed > _FLUSH_FINDING * damage.size:
        return [Fault(weight.name, "range", str(damage))]
    return []


def _with_recipes(audited: Audited, questions: Questions) -> Audited:
    weight, damage = audited.weight, audited.damage
    # The error of what is stored in FP8 or FP4 was made before it was saved, and is not seen here.
    is_wide_matrix = len(weight.shape) > 1 and np.dtype(weight.stored.dtype).itemsize > 1
    if not (questions.recipes and is_wide_matrix and damage and damage.size):
        return audited
    if _NO_OPERAND.search(weight.key):
        return audited
    if damage.nonfinite or damage.amax > np.finfo(np.float32).max.item():
        return audited
    view = axes.view_of(weight, questions.order, questions.axes)
    try:
        errors = _recipe_errors(weight.stored, view, questions.recipes)
    except jax.errors.JaxRuntimeError as error:
        cause = str(error).partition("\n")[0]
        return dataclasses.replace(audited, unchecked=f"no recipe was measured ({cause})")
    return dataclasses.replace(audited, contracted=view.columns, recipes=errors)


def _recipe_errors(stored: Stored, view: View, names: Sequence[str]) -> dict[str, dict[str, float]]:
    items = tuple(
        (
            statistics.parse(f"{name}_{stat}", "weight"),
            recipes.method(recipes.recipe(name), "weight"),
        )
        for name in names
        for stat in STATS
    )
    summarizer = Summarizer(items, view, view.shape(stored.shape))
    # It is read anew, so that no copy on the host outlives the transfer.
    x = jnp.asarray(stored.read(), np.float32 if stored.dtype == "float64" else None)
    found = summarizer.read(np.asarray(_summarize(x, summarizer)))
    return {name: {stat: found[f"{name}_{stat}"].value() for stat in STATS} for name in names}


@functools.partial(jax.jit, static_argnums=1)
def _summarize(x: jax.Array, summarizer: Summarizer) -> jax.Array:
    return summarizer.measure(x, rounding.settings(None))


def _quantized(weight: StoredWeight, scaled: Scaled | None, dtype: np.dtype) -> Audited:
    found = list(faults.of_layout(weight))
    input_scale = None
    if weight.input_scale and weight.input_scale.size == 1:
        input_scale = layouts.scale_values(weight.input_scale.read()).item()
    if scaled is None:
        return Audited(weight, (*found, *faults.of_scales(weight, None)), input_scale=input_scale)
    blocks = faults.measure(scaled, dtype)
    of_scales = list(faults.of_scales(weight, (blocks.energy != 0) * scaled.block_sizes))
    # Only the first cause is named, since each of these would set off those after it.
    of_values = (
        of_scales
        or list(faults.of_magnitude(weight, scaled, blocks))
        or _of_range(weight, blocks.damage)
    )
    found += of_values
    found += faults.of_dead_blocks(weight, scaled, blocks)
    found += faults.of_saturated_blocks(weight, scaled, blocks)
    return Audited(
        weight,
        tuple(found),
        blocks.damage,
        block=scaled.block,
        dead_blocks=int(np.count_nonzero(blocks.energy == 0)),
        rms=() if of_values else blocks.rms,
        input_scale=input_scale,
    )


def _compared(audited: Audited, ours: Plain | Scaled, source: StoredWeight) -> Audited:
    weight = audited.weight
    theirs = None if _has_zero_points(source) else values.load(source)
    if theirs is None:
        return dataclasses.replace(audited, unchecked="its original cannot be decoded. Scan that")
    ours, theirs = original.oriented(ours, source), original.oriented(theirs, weight)
    if ours.shape != theirs.shape:
        cause = f"its shape is {list(weight.shape)}, and the original's is {list(source.shape)}"
        fault = Fault(weight.name, "differs", cause)
        return dataclasses.replace(audited, faults=(*audited.faults, fault))
    if (result := original.compare(weight, ours, theirs)) is None:
        return dataclasses.replace(audited, unchecked="its original is not finite")
    error, found = result
    return dataclasses.replace(audited, error=error, faults=(*audited.faults, *found))
