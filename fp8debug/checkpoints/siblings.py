"""Finds an expert that is unlike the others of its layer, or a layer unlike those of its model."""

import collections
import math
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence

from fp8debug.checkpoints import limits
from fp8debug.checkpoints.faults import fault
from fp8debug.checkpoints.pairing import split
from fp8debug.checkpoints.stored_weight import StoredWeight
from fp8debug.checkpoints.weight_audit import Audited
from fp8debug.findings import Finding

_INDEX = re.compile(r"(?<![^./])\d+(?![^./])")
_EXPERT = re.compile(r"(?<=experts[./])\d+|(?<=expert[_./])\d+")


def of_siblings(members: Iterable[Audited]) -> Iterator[Finding]:
    families = collections.defaultdict[tuple[str, str], list[Audited]](list)
    for member in members:
        key = member.weight.key
        kind, index = ("experts", _EXPERT) if _EXPERT.search(key) else ("layers", _INDEX)
        families[kind, index.sub("*", key, count=1)].append(member)
        yield from _of_stack(member)
    for (kind, _), family in families.items():
        if not any(member.weight.layout for member in family):
            continue
        if kind == "experts":  # Whole layers are often kept in another format on purpose.
            yield from _of_storage([member.weight for member in family])
        yield from _of_sizes(family, kind)
        for layout in dict.fromkeys(member.weight.layout for member in family):
            yield from _of_inputs([m for m in family if m.weight.layout == layout], kind)


def _outliers(found: Sequence[float], spread: float) -> Iterator[tuple[int, float]]:
    """The index of each one that is far from the usual, and that usual. Of two, both are."""
    sound = [value for value in found if 0 < value < math.inf]
    middle = statistics.median_low(sound) if sound else math.nan
    for index, value in enumerate(found):
        usual = max(sound) if len(sound) == 2 and value == middle else middle
        if 0 < value < math.inf and not 1 / spread <= value / usual <= spread:
            yield index, usual


def _unlike(size: float, usual: float, kind: str) -> str:
    ratio = (
        f"{size / usual:.3g} times larger" if size > usual else f"{usual / size:.3g} times smaller"
    )
    return (
        f"{ratio} than its sibling {kind} (root mean square about {size:.2g}, against {usual:.2g})"
    )


def _of_stack(member: Audited) -> Iterator[Finding]:
    if outliers := list(_outliers(member.rms, limits.SPREAD["experts"])):
        (index, usual), more = outliers[0], len(outliers) - 1
        cause = f"expert {index} is {_unlike(member.rms[index], usual, 'experts')}"
        yield fault(member.weight, "unusual_size", cause + f"; {more} more too" * (more > 0))


def _of_sizes(family: Sequence[Audited], kind: str) -> Iterator[Finding]:
    sizes = [statistics.median_low(member.rms or [math.nan]) for member in family]
    for index, usual in _outliers(sizes, limits.SPREAD[kind]):
        yield fault(family[index].weight, "unusual_size", _unlike(sizes[index], usual, kind))


def _of_storage(experts: Sequence[StoredWeight]) -> Iterator[Finding]:
    # Quantized ones come first, so that they win a tie.
    experts = sorted(experts, key=lambda weight: weight.scale is None)
    forms = [f"{w.layout.name if w.layout else w.stored.dtype} {list(w.shape)}" for w in experts]
    usual = statistics.mode(forms)
    for weight, form in zip(experts, forms, strict=True):
        if form != usual:
            cause = f"it is {form}, and its sibling experts are {usual}"
            yield fault(weight, "unlike_siblings", cause)


def _of_inputs(family: Sequence[Audited], kind: str) -> Iterator[Finding]:
    present = [scale for member in family if (scale := member.weight.input_scale)]
    if not present:
        return
    name = split(present[0].name)[1]
    for member in family:
        if member.weight.input_scale is None and member.weight.declared.has_input_scale is None:
            cause = (
                f"{name} is missing, though it is there in {len(present):,} of its sibling {kind}"
            )
            yield fault(member.weight, "missing_scale", cause)
    scales = [member.input_scale or math.nan for member in family]
    for index, usual in _outliers(scales, limits.INPUT_SPREAD):
        if 1 / limits.RECIPROCAL < scales[index] * usual < limits.RECIPROCAL:
            cause = f"{name} looks inverted: it is {scales[index]:.3g}, and about {usual:.3g} in "
            yield fault(family[index].weight, "unlike_siblings", f"{cause}its sibling {kind}")
