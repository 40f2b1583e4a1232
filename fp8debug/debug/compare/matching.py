"""Finds each value of one program among those of the other, whole or row by row.

A value is *settled* if it is found, or leads to one that is: it is then only another way to compute
the same thing. The rest are suspects.
"""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np
from scipy.spatial import KDTree

from fp8debug.debug.compare import limits
from fp8debug.debug.compare.tape import Tape, Value
from fp8debug.program.ir.primitives import Nature

_APART = 10  # Wholes lie this far from rows, which are so many that one is always near.
_SPREAD = np.array([1, 2**0.5, 3**0.5])  # Along it, no two fingerprints fall together by chance.


def tolerances(tape: Tape, moved: Tape) -> list[np.ndarray]:
    """For each value's whole and rows: by how much the constants that are in doubt move them."""
    found, latest = [], np.full(3, limits.EXACT)
    for value, other in zip(tape.values, [*moved.values, *tape.values], strict=False):
        marks = _marks(value)
        if (value.maker, value.shape) != (other.maker, other.shape):  # The runs chose differently.
            found.append(latest[None])
            continue
        moves = np.maximum.accumulate(abs(marks - _marks(other)), axis=1)
        moves[:, 0] = moves[:, 1]  # One number may move little by chance, but not all of them.
        moves[1:] = np.maximum(moves[1:], np.median(moves, axis=0))
        found.append(limits.MARGIN * moves + limits.EXACT)
        if found[-1][0, 2] < limits.VAGUE:
            latest = np.maximum(latest, found[-1][0])
    return found


def _marks(value: Value) -> np.ndarray:
    return np.concatenate([value.whole[None], value.rows])


class Marks:
    """All the fingerprints of one run. Equal ones are one, and have one number."""

    def __init__(self, tape: Tape, tolerance: Sequence[np.ndarray]) -> None:
        self.tape, self.values = tape, tape.values
        each = list(map(_marks, self.values))
        fitted = (t if len(t) == len(m) else t[0] for t, m in zip(tolerance, each, strict=False))
        slack = [np.broadcast_to(next(fitted, limits.EXACT), marks.shape) for marks in each]
        every, self.starts = np.concatenate(each), np.cumsum([0, *map(len, each)])
        is_empty = np.count_nonzero(every, axis=1) == 0
        every[self.starts[:-1], 0] += _APART
        keys = np.round(every @ _SPREAD / limits.EXACT * 10)
        _, firsts, self.numbers = np.unique(keys, return_index=True, return_inverse=True)
        self.points, self.slack = every[firsts], np.zeros((len(firsts), 3))
        self.is_empty = is_empty[firsts]
        np.maximum.at(self.slack, self.numbers, np.concatenate(slack))
        self.tree = KDTree(self.points, balanced_tree=False)

    def of(self, value: Value) -> np.ndarray:
        """The numbers of its whole, and then of its rows."""
        return self.numbers[self.starts[value.index] : self.starts[value.index + 1]]

    def tolerance(self, value: Value) -> np.ndarray:
        return self.slack[self.of(value)[0]]


@dataclasses.dataclass(eq=False)
class Alignment:
    """One program, as far as the other agrees with it.

    Attributes:
        hits: For each of its fingerprints, the number of the other's equal one, or -1.
        distances: For each, how far the other's nearest is.
        heights: For each value, the most matmuls on a way from it to an output.
    """

    own: Marks
    other: Marks
    settled: set[Value] = dataclasses.field(default_factory=set)
    cleared: set[Value] = dataclasses.field(default_factory=set)

    def __post_init__(self) -> None:
        points, tree = self.own.points, self.other.tree
        self.distances, nearest = tree.query(points, p=np.inf)
        allowed = self.own.slack + self.other.slack[nearest]
        is_hit = (abs(points - self.other.points[nearest]) <= allowed).all(axis=1)
        self.is_telling = ~self.own.is_empty & (self.own.slack[:, 2] < limits.VAGUE)
        self.is_sure = sure = is_hit & self.is_telling
        decoys = points[sure] + limits.DECOY * allowed[sure] * [0, 0, 1]
        chance = tree.query(decoys, p=np.inf)[0]
        self.is_sure[sure.copy()] = chance > limits.NEARER * self.distances[sure]
        is_loose = (allowed[:, 2] > limits.AGREE) & (points[:, 1] > limits.FLAT) & self.is_telling
        self.hits = np.where(is_hit & (self.is_sure | ~is_loose), nearest, -1)
        # Where all sizes are nearly the same, as in Adam's first step, a fault hardly shows.
        self.is_varied = points[:, 1] > limits.VARIED * allowed[:, 1]
        self.heights = collections.defaultdict[Value, int](int)
        live = set(self.own.tape.ends)
        for value in filter(live.__contains__, reversed(self.own.values)):
            self.heights[value] += value.kind is Nature.PRODUCT
            live.update(value.operands)
            for operand in value.operands:
                self.heights[operand] = max(self.heights[operand], self.heights[value])

    def is_whole(self, value: Value) -> bool:
        return bool(self.hits[self.own.of(value)[0]] >= 0)

    def share(self, value: Value) -> float:
        """How much of it the other program has too."""
        rows = self._rows(value)
        return (
            1.0 if self.is_whole(value) else float((self.hits[rows] >= 0).sum() / (len(rows) or 1))
        )

    def _rows(self, value: Value) -> np.ndarray:
        rows = self.own.of(value)[1:]
        return rows[self.is_telling[rows]]

    def firsts(self) -> list[Value]:
        """What the first matmuls with weights take."""
        taken = {v: x for v in self.own.values if (x := activation_of(v))}
        top = max((self.heights[v] for v in taken), default=0)
        return [x for v, x in taken.items() if self.heights[v] == top]

    def settle(self, least_share: float, wrong: Iterable[Value]) -> None:
        """Rows beyond `least_share` are padding. The `wrong` outputs prove nothing right."""
        found = {v for v in self.own.values if v.is_paired or self.share(v) >= least_share}
        self.found = found
        self.clear(v for v in found.difference(wrong) if self._is_proof(v))

    def _is_proof(self, value: Value) -> bool:
        """Whether its match shows that all was right before it."""
        if not value.is_float or value.is_stored or _is_extreme(value):
            return False
        whole, rows = self.own.of(value)[0], np.unique(self._rows(value))
        if value.is_rich and self.is_sure[whole] and self.is_varied[whole]:
            return True
        if value.is_move and any(x in self.found and x.is_rich for x in value.operands):
            return False  # Any choice of right rows is found.
        if not value.is_rich:  # A lone number, or many of one.
            is_round = abs(value.peak * 4096 - round(value.peak * 4096)) < 0.01
            return self.is_sure[whole] and self.distances[whole] < limits.EXACT and not is_round
        is_telling = self.is_varied[rows] | (value.shape[-1] == 1 and len(rows) > 1)
        return (self.is_sure[rows] & is_telling).sum() > 0.9 * (self.hits[rows] >= 0).sum()

    def clear(self, proofs: Iterable[Value]) -> None:
        """Settles these, and all that they are made from."""
        pending = list(proofs)
        while pending:
            if (value := pending.pop()) not in self.cleared:
                self.cleared.add(value)
                pending += [x for x in value.operands if not x.is_forced]
        self.settled = self.cleared | self.found
        for value in self.own.values:
            data = [x for x in value.operands if x.is_float == value.is_float]
            is_copy = value.is_move and data and (value.is_stored or not value.is_pick)
            if is_copy and all(x in self.settled or x.is_forced for x in data):
                self.settled.add(value)

    def stretch(self, end: Value) -> set[Value]:
        """All that lies between `end` and what is known to be right."""
        reached, pending = set(), [end]
        while pending:
            if (value := pending.pop()) not in reached:
                reached.add(value)
                pending += [x for x in value.operands if not (x in self.cleared or x.is_forced)]
        return reached


def _is_extreme(value: Value) -> bool:
    """A maximum vouches for one of its operand's numbers only."""
    while len(value.operands) == 1 and (value.is_move or value.kind is Nature.CLIP):
        (value,) = value.operands
    return value.kind in (Nature.EXTREME, Nature.ORDER)


def activation_of(value: Value) -> Value | None:
    """If the value is a matmul of a computed tensor with a stored one: the computed one."""
    if value.kind is Nature.PRODUCT and len(value.operands) > 1:
        a, b = value.operands[:2]
        return None if a.is_stored == b.is_stored else b if a.is_stored else a
    return None


def align(
    reference: Marks, candidate: Marks, wrong: Sequence[tuple[Value | None, Value | None]]
) -> tuple[Alignment, Alignment]:
    sides = Alignment(reference, candidate), Alignment(candidate, reference)
    firsts = [side.firsts() for side in sides]
    shares = [min(map(s.share, x), default=0.0) for s, x in zip(sides, firsts, strict=True)]
    hits = {hit for x in firsts[1] for hit in sides[1].hits[candidate.of(x)]}
    is_same_place = any(hits.intersection(reference.of(y)) for y in firsts[0])
    for i, side in enumerate(sides):
        is_padded = is_same_place and 0 < shares[i] < shares[1 - i] == 1
        side.settle(shares[i] if is_padded else 1.0, (end for pair in wrong if (end := pair[i])))
    return sides
