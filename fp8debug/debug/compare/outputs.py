"""Pairs the outputs of two programs, and measures how far apart two tensors are."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fp8debug.debug.compare import limits
from fp8debug.debug.rounding.limits import MASK, MASK_ERROR, MASK_GAP
from fp8debug.program.ir.dtypes import is_inexact

Axes = tuple[int, ...]
_PIECE = 1 << 18
_MOST_AXES = 5  # Beyond, there are too many orders to try.


class OutputPair(NamedTuple):
    """The places of an output among the two programs', and how to lay out the reference's."""

    name: str
    reference: int
    candidate: int
    axes: Axes

    def place(self, side: int) -> int:
        return self.candidate if side else self.reference

    def arrays(
        self, references: Sequence[np.ndarray], candidates: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        got = candidates[self.candidate]
        return got, references[self.reference].squeeze().transpose(self.axes).reshape(got.shape)


def named_leaves(result: object, name: str = "output") -> dict[str, Any]:
    """What a result holds, by path. Mappings and dataclasses are opened, pytrees or not."""
    found = {}
    for path, leaf in jax.tree.leaves_with_path(result):
        place = name + jax.tree_util.keystr(path)
        if isinstance(leaf, Mapping):
            found |= named_leaves(dict(leaf), place)
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            for field in dataclasses.fields(leaf):
                found |= named_leaves(getattr(leaf, field.name), f"{place}.{field.name}")
        else:
            found[place] = leaf
    return found


def named_arrays(result: object) -> dict[str, jax.Array]:
    """The tensors and numbers among its leaves."""
    return {name: leaf for name, leaf in named_leaves(result).items() if _holds_numbers(leaf)}


def _holds_numbers(leaf: object) -> bool:
    if isinstance(leaf, jax.Array):
        return not jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return isinstance(leaf, int | float | complex) or hasattr(leaf, "__array__")


def error_between(got: np.ndarray, want: np.ndarray) -> float:
    """The relative L2 error, or for integers the share that differs. Masks are left out.

    It goes by pieces, since logits are large. A NaN or an Inf in one alone makes it infinite.
    """
    if got.shape != want.shape:
        return math.inf
    if not (is_inexact(got) and is_inexact(want)):
        return np.count_nonzero(got != want) / (got.size or 1)
    got, want, sums = got.ravel(), want.ravel(), np.zeros(3)
    dtype = np.complex128 if np.iscomplexobj(got) or np.iscomplexobj(want) else np.float64
    for start in range(0, got.size, _PIECE):
        a, b = (x[start : start + _PIECE].astype(dtype, copy=False) for x in (got, want))
        with np.errstate(all="ignore"):
            if not np.abs(b).max() < MASK:
                is_aside = _shared_masks(a.real, b.real) | (np.isinf(b) & (a == b))
                is_aside |= np.isnan(a) & np.isnan(b)
                a, b = np.where(is_aside, 0, a), np.where(is_aside, 0, b)
            sums += [np.vdot(x, x).real for x in (a - b, b, a)]
    if not np.isfinite(sums).all():
        return math.inf
    return math.sqrt(sums[0] / (sums[1] or sums[2] or 1))


def _shared_masks(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Where both hold what stands for -inf, far below all else. Other large numbers count."""

    def is_mask(x: np.ndarray) -> np.ndarray:
        usual = (abs(x / mask - 1) < MASK_ERROR for mask in limits.MASKS)
        return np.logical_or.reduce([x < limits.MASKS[-1], *usual])

    both = is_mask(a) & is_mask(b)
    if both.all():
        return both & (b.min() == b.max())
    return both & (b < -MASK_GAP * abs(b[~both & np.isfinite(b)]).max(initial=0))


def layouts(want: np.ndarray, shape: Sequence[int]) -> Iterator[tuple[Axes, np.ndarray]]:
    """`want` in each order of its axes that may be `shape` but for joined or split axes."""
    want, cuts = want.squeeze(), lambda sizes: set(itertools.accumulate(sizes, int.__mul__)) - {1}
    for axes in itertools.permutations(range(want.ndim)):
        own, other = cuts(want.shape[axis] for axis in axes), cuts(shape)
        if want.size == math.prod(shape) and (own <= other or other <= own):
            yield axes, want.transpose(axes).reshape(shape)
        if want.ndim > _MOST_AXES:
            return


def pair_outputs(
    references: Mapping[str, np.ndarray], candidates: Mapping[str, np.ndarray]
) -> tuple[list[OutputPair], str]:
    """By their paths if both have the same paths and shapes, and otherwise by their values.

    A name that both use means the same in both. A mere place in a list need not. What the user
    should know of the pairing comes with it.
    """
    names, wanted = list(references), list(references.values())
    shapes = [{name: x.shape for name, x in side.items()} for side in (references, candidates)]
    if shapes[0] == shapes[1]:
        own = [tuple(range(x.squeeze().ndim)) for x in candidates.values()]
        pairs = enumerate(zip(candidates, own, strict=True))
        return [OutputPair(name, names.index(name), i, axes) for i, (name, axes) in pairs], ""
    shared = {x for x in names if x in candidates and not re.fullmatch(r"output(\[\d+\])*", x)}
    options = sorted(
        (error_between(got, laid_out), i != j, axes, j, i)
        for i, (name, got) in enumerate(candidates.items())
        for j, want in enumerate(wanted)
        if name == names[j] or shared.isdisjoint([name, names[j]])
        for axes, laid_out in layouts(want, got.shape)
    )
    free, paired = set(range(len(wanted))), dict[int, OutputPair]()
    for *_, axes, j, i in options:
        if j in free and i not in paired:
            paired[i] = OutputPair(list(candidates)[i], j, i, axes)
            free.remove(j)
    if free or len(paired) < len(candidates):
        left = [name for i, name in enumerate(candidates) if i not in paired]
        raise ValueError(
            "The outputs cannot be paired. Left over in the reference: "
            f"{_listed([names[j] for j in sorted(free)], references)}. In the candidate: "
            f"{_listed(left, candidates)}. Return the same tensors from both, in any layout."
        )
    said = ["The outputs were paired by their values."] * (len(paired) > 1)
    is_turned = lambda pair: pair.axes != tuple(sorted(pair.axes))
    same_shape = (p for p in paired.values() if wanted[p.reference].shape == shapes[1][p.name])
    said += [f"{p.name} was transposed to fit." for p in same_shape if is_turned(p)][:1]
    return [paired[i] for i in sorted(paired)], " ".join(said)


def _listed(names: Sequence[str], arrays: Mapping[str, np.ndarray]) -> str:
    shown = [f"{name} of shape {list(arrays[name].shape)}" for name in names[:3]]
    return "; ".join(shown + [f"and {len(names) - 3} more"] * (len(names) > 3)) or "none"
