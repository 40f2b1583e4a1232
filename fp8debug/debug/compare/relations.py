"""A second look, with the few tensors around a parting in hand: how do the two values relate?"""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np

from fp8debug.debug.compare import limits
from fp8debug.debug.compare.blame import Inquiry, Parting
from fp8debug.debug.compare.outputs import error_between, layouts
from fp8debug.debug.compare.tape import Value, fingerprint
from fp8debug.messages import percent
from fp8debug.program.ir.primitives import Nature

Kept = Mapping[int, np.ndarray]


class Closeup:
    """Run both programs again and keep the `wanted` values, then `judge`."""

    def __init__(self, blame: Inquiry, parting: Parting) -> None:
        self.blame, self.parting = blame, parting
        got, want = parting.got, parting.want
        starts = got.operands if got not in blame.candidate.settled else [got]
        self.chains = [list(self._chain(x)) for x in starts if x.is_rich]
        self.twins = {x: self._twins(x) for chain in self.chains for x in chain}
        own = [got, *got.operands, *(x for x, twins in self.twins.items() if twins)]
        other = [*([want] if want else []), *(y for twins in self.twins.values() for y in twins)]
        self.wanted = [{x.index for x in side if x.size <= limits.KEPT} for side in (other, own)]

    def _chain(self, value: Value) -> Iterator[Value]:
        """Back along the main operands. Numbers in wrong places can pass many operations unseen."""
        room = limits.KEPT // 4
        for _ in range(4 * limits.CHAIN):
            yield value
            rich = [x for x in value.operands if x.is_rich and (value.is_move or not x.is_stored)]
            if not rich or (room := room - value.size) < 0:
                return
            value = max(rich, key=lambda x: x.size)

    def _twins(self, value: Value) -> list[Value]:
        """The reference's last values with the same numbers, on axes of the same sizes."""
        sizes = lambda x: sorted(size for size in x.shape if size > 1)
        alike = (y for y in self.blame.reference.own.values if y.size == value.size)
        return [y for y in alike if sizes(y) == sizes(value) and self.blame.is_same(value, y)][-3:]

    def judge(self, other: Kept, own: Kept, noise: float) -> tuple[Parting, str]:
        """The parting, perhaps with an earlier value to blame, and the relation in words."""
        parting, got, want = self.parting, self.parting.got, self.parting.want
        is_open = parting.blamed is got and not (parting.factor or parting.array or parting.hint)
        for chain in self.chains if is_open else ():
            wrong = None
            for x in (x for x in chain if x.index in own):
                twins = [y for y in self.twins[x] if y.index in other]
                if any(_nearest(own[x.index], other[y.index])[0] <= noise for y in twins):
                    break
                wrong = (x, twins[-1]) if twins else wrong
            if wrong:
                x, y = wrong
                relation = _relation(own[x.index], other[y.index], noise)
                return dataclasses.replace(parting, got=x, want=y, blamed=x), relation
        if parting.factor:
            return parting, f"Its values are {parting.factor:.4g} times the reference's."
        if parting.hint or not want or got.index not in own or want.index not in other:
            return parting, ""
        if got.kind is want.kind is Nature.PRODUCT and self._is_transposed(own, want, noise):
            return parting, "The reference multiplies by the transpose of the square matrix."
        is_alike = got.size == want.size and (got.kind == want.kind or got.is_move)
        is_alike = is_alike or got in self.blame.candidate.settled
        return parting, _relation(own[got.index], other[want.index], noise) if is_alike else ""

    def _is_transposed(self, own: Kept, want: Value, noise: float) -> bool:
        operands = [own[x.index] for x in self.parting.got.operands if x.index in own]
        for x, w in (operands, operands[::-1]) if len(operands) == 2 else ():
            if x.ndim and w.shape == (x.shape[-1],) * 2:
                results = [fingerprint(x @ matrix)[0] for matrix in (w, w.T)]
                if min(abs(marks - want.whole).max() for marks in results) <= noise:
                    return True
        return False


def _nearest(got: np.ndarray, want: np.ndarray) -> tuple[float, np.ndarray]:
    """The error in the best layout of `want`, and `want` in it."""
    options = ((error_between(got, x), x) for _, x in layouts(want, got.shape))
    return min(options, key=lambda option: option[0], default=(np.inf, want))


def _relation(got: np.ndarray, want: np.ndarray, noise: float) -> str:
    if got.size != want.size:
        return ""
    is_close = lambda a, b: a.size > 1 and error_between(a, b) <= noise
    error, nearest = _nearest(got, want)
    if error <= noise:
        return "It is a transpose of the reference's." if got.shape == want.shape else ""
    for _, laid_out in layouts(want, got.shape):
        for axis in range(got.ndim):
            a, b = np.moveaxis(got, axis, 0), np.moveaxis(laid_out, axis, 0)
            if len(a) > 2 and (is_close(a[1:], b[:-1]) or is_close(a[:-1], b[1:])):
                return f"It is the reference's, shifted by one position along axis {axis}."
            if len(a) > 1 and is_close(a, b[::-1]):
                return f"It is the reference's, reversed along axis {axis}."
    if is_close(np.sort(got, axis=None), np.sort(want, axis=None)):
        return "It is a permutation of the reference's: the same numbers, in other places."
    if got.shape != nearest.shape or got.dtype == bool or not np.isfinite(error):
        return ""
    if got.size == 1:
        return f"It is {got.item():.6g}, and the reference's is {want.item():.6g}."
    if is_close(got, nearest + (offset := (got - nearest).mean())):
        return f"It is the reference's plus {offset:.4g}."
    return f"It is off by {percent(error)}."


def twin_in(options: list[np.ndarray], array: np.ndarray) -> tuple[int, np.ndarray | None]:
    """Which of the reference's tensors a faulty one should have been, and that in its layout."""

    def correlation(other: np.ndarray) -> float:
        a, b = (np.nan_to_num(np.real(x.ravel()), posinf=0, neginf=0) for x in (array, other))
        with np.errstate(all="ignore"):
            return float(np.nan_to_num(np.corrcoef(a, b)[0, 1]))

    laid_out = ((i, x) for i, option in enumerate(options) for _, x in layouts(option, array.shape))
    scored = ((correlation(x), i, x) for i, x in laid_out)
    score, i, best = max(scored, key=lambda option: option[0], default=(0, 0, None))
    return i, best if score >= limits.ALIKE else None
