"""Allows for AWQ and SmoothQuant, which enlarge a weight's columns and shrink what feeds them.

What feeds them is a norm, or the rows of another weight. Only factors that cancel in this way are
allowed for, since rows that are rescaled alone are what wrong scales look like.
"""

import collections
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fp8debug.checkpoints import limits, original, values
from fp8debug.checkpoints.pairing import split
from fp8debug.checkpoints.stored_weight import StoredWeight
from fp8debug.checkpoints.values import Loaded
from fp8debug.checkpoints.weight_audit import Audited

_LAYER = re.compile(r".*?(?<![^./])\d+[./]")
# Weights whose names differ only in one of these read the same input, unless it is cross-attention.
_SAME_INPUT = re.compile(r"(?<=self_attn\.)[qkv]_proj\..*|(?<=\.)(gate|up)(_proj)?\.[^.]*$")


@dataclasses.dataclass(frozen=True)
class _Channels:
    """A tensor over its original, along one axis. NaN stands where the two do not tell."""

    audited: Audited
    factors: np.ndarray


@np.errstate(all="ignore")
def allow_for(audits: Sequence[Audited], sources: Mapping[str, StoredWeight]) -> list[str]:
    """Measures again each tensor whose rescaling another undoes, and returns their names."""
    layers = collections.defaultdict[str, list[Audited]](list)
    for audited in audits:
        if audited.error and np.isfinite(audited.error.mse) and len(audited.weight.shape) in (1, 2):
            layer = _LAYER.match(audited.weight.name)
            layers[layer[0] if layer else ""].append(audited)
    return sorted(
        name
        for layer in layers.values()
        if any(found.kind == "differs" for audited in layer for found in audited.findings)
        for name in _allow_in(layer, sources)
    )


def _allow_in(layer: Sequence[Audited], sources: Mapping[str, StoredWeight]) -> Iterator[str]:
    feeders, waiting = list[_Channels](), dict[str, tuple[_Channels, _Channels]]()
    for audited in layer:
        ours, theirs = _pair(audited, sources)
        if len(audited.weight.shape) == 1:
            new, old = (np.asarray(x[:], float).ravel() for x in (ours, theirs))
            # Some norms multiply by one more than they store.
            feeders += [_Channels(audited, new / old), _Channels(audited, (new + 1) / (old + 1))]
        elif ours.shape == audited.weight.shape:
            rows, columns = _fitted(ours, theirs)
            waiting[audited.weight.name] = _Channels(audited, rows), _Channels(audited, columns)

    # A fit leaves open how much of a constant lies in the rows. The columns' feeder settles that,
    # so norms come first, then the weights that they feed, and last the weights that nothing feeds.
    settled, used = dict[str, original.Factors](), dict[str, _Channels]()
    known = dict[str, list[tuple[_Channels, np.ndarray]]]()
    for has_no_feeder in (False, False, True, False):
        for name, (rows, columns) in list(waiting.items()):
            source = _SAME_INPUT.sub("", name)
            matches = known[source] = known.get(source) or list(_feeding(columns, feeders))
            if matches or (has_no_feeder and _spread(rows.factors) > _spread(columns.factors)):
                wanted = 1 / matches[0][1] if matches else np.ones_like(columns.factors)
                constant = _median(columns.factors / wanted)
                feeders.append(dataclasses.replace(rows, factors=rows.factors * constant))
                wanted = np.where(np.isfinite(wanted), wanted, columns.factors / constant)
                settled[name] = np.ones_like(rows.factors), np.nan_to_num(wanted, nan=1)
                used |= {feeder.audited.weight.name: feeder for feeder, _ in matches}
                del waiting[name]

    for audited in layer:
        name = audited.weight.name
        rows = (
            np.nan_to_num(used[name].factors, nan=1, posinf=1, neginf=1) if name in used else None
        )
        if name in settled and (rows is not None or np.any(settled[name][1] != 1)):
            factors = settled[name][0] if rows is None else rows, settled[name][1]
            result = original.compare(audited.weight, *_pair(audited, sources), factors)
        elif rows is not None:  # A vector's factors are its whole difference, so no error is left.
            result = original.RealError(np.inf, 0.0, 0.0, 1.0), []
        else:
            continue
        if result:
            audited.error, others = result[0], (f for f in audited.findings if f.kind != "differs")
            audited.findings = [*others, *result[1]]
            yield name


def _pair(audited: Audited, sources: Mapping[str, StoredWeight]) -> tuple[Loaded, Loaded]:
    weight, source = audited.weight, sources[audited.weight.name]
    ours, theirs = values.load(weight), values.load(source)
    assert ours is not None and theirs is not None
    pair = original.aligned(weight, ours, source, theirs)
    assert pair is not None
    return pair


def _fitted(ours: Loaded, theirs: Loaded) -> original.Factors:
    """By least squares, for the columns and the rows in turn."""
    count, width = values.matrix_shape(ours.shape)
    rows, columns, errors = np.ones(count), np.ones(width), np.zeros(count)
    squares = np.zeros(width)
    for _ in range(3):
        products, squares = np.zeros((2, width))
        for slab in values.slabs(ours.shape):
            new, old = np.asarray(ours[slab], float), np.asarray(theirs[slab], float)
            both, square = new * old, old * old
            size = np.einsum("rc,c->r", square, columns**2)
            rows[slab] = np.einsum("rc,c->r", both, columns) / size
            known = np.nan_to_num(rows[slab])
            errors[slab] = np.einsum("rc,rc->r", new, new) - known**2 * size
            products += np.einsum("rc,r->c", both, known)
            squares += np.einsum("rc,r->c", square, known**2)
        columns = np.nan_to_num(products / squares)
    # A column that rounding has mostly erased tells nothing of its factor.
    return rows, np.where(columns**2 * squares > 2 * errors.sum() / width, columns, np.nan)


def _feeding(
    columns: _Channels, feeders: Sequence[_Channels]
) -> Iterator[tuple[_Channels, np.ndarray]]:
    """Those of the nearest module whose factors undo these, each with one for each column."""
    name, module = columns.audited.weight.name, None
    nearness = lambda feeder: len({*name.split(".")} & {*feeder.audited.weight.name.split(".")})
    for feeder in sorted(feeders, key=nearness, reverse=True):
        if module not in (None, split(feeder.audited.weight.name)[0]):
            continue
        for factors in _shared_by_heads(feeder.factors, len(columns.factors)):
            product = factors * columns.factors
            if not _spread(product) < limits.CANCELLED * _spread(factors):
                continue
            product = product[~np.isnan(product)] / _median(product)
            if np.all(abs(np.log(product)) < np.log(limits.CANCELLED_IN_A_CHANNEL)):
                module = split(feeder.audited.weight.name)[0]
                yield feeder, factors
                break


def _shared_by_heads(factors: np.ndarray, width: int) -> Iterator[np.ndarray]:
    if len(factors) == width:
        yield factors
    elif len(factors) and width % len(factors) == 0:
        sizes = (size for size in limits.HEAD_SIZES if len(factors) % size == 0)
        yield from (factors.reshape(-1, n).repeat(width // len(factors), 0).ravel() for n in sizes)


def _median(x: np.ndarray) -> float:
    return float(np.median(known)) if len(known := x[np.isfinite(x)]) else np.nan


def _spread(factors: np.ndarray) -> float:
    """The mean distance of their logarithms from the middle one."""
    logs = np.log(factors)
    known = logs[np.isfinite(logs)]
    return float(abs(known - np.median(known)).mean()) if len(known) else np.nan
