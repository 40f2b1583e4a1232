"""From an output that differs, back to the operation at which the two programs part.

A *root* is a suspect whose operands are settled. Of the earliest roots, the one to blame is that
which the reference answers with a root of its own: a like operation on the same values.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from fp8debug.debug.compare import limits
from fp8debug.debug.compare.matching import Alignment, activation_of
from fp8debug.debug.compare.tape import STORED, Value
from fp8debug.program.ir.primitives import Nature


@dataclasses.dataclass(frozen=True)
class Parting:
    """Where the programs part.

    Attributes:
        got: The candidate's first wrong value.
        want: The reference's, if it has one that can be told.
        blamed: The value whose line is to blame: `got`, or one before it.
        factor: By how much the candidate's values are larger from here on, if by a constant.
        is_answered: Whether `want` is a like operation on the same values.
        hint: What else was seen, in a sentence.
        is_plain: Whether the reference too has all that goes into it, and parts from there.
        array: The stored array that is wrong, if one is.
    """

    got: Value
    want: Value | None
    blamed: Value
    factor: float | None = None
    is_answered: bool = False
    hint: str = ""
    is_plain: bool = True
    array: Value | None = None


@dataclasses.dataclass
class Inquiry:
    reference: Alignment
    candidate: Alignment

    def partings(self, ends: Iterable[tuple[Value | None, Value | None]]) -> list[Parting]:
        """One for each stretch that no earlier one runs into. An end is the reference's first."""
        side, earliest = self.candidate, dict[Value, tuple[int, int]]()
        for value in side.own.values:
            ranks = [earliest[x] for x in value.operands if x in earliest and not x.is_forced]
            ranks += [] if value in side.settled else [(-side.heights[value], value.index)]
            if ranks and value not in side.cleared:
                earliest[value] = min(ranks)
        groups = dict[tuple[int, int], tuple[Value | None, Value]]()
        for want, got in ends:
            if got:
                groups.setdefault(earliest.get(got, (1, got.index)), (want, got))
        found, explained = [], set[Value]()
        for _, (want, got) in sorted(groups.items()):
            suspects = side.stretch(got) - side.settled
            if explained.isdisjoint(suspects):
                found.append(self._parting(want, got))
            explained |= suspects
        return found

    def _parting(self, want: Value | None, got: Value) -> Parting:
        own = self.candidate.stretch(got) - self.candidate.settled
        other = self.reference.stretch(want) - self.reference.settled if want else set[Value]()
        roots, answers = _roots(self.candidate, own), _roots(self.reference, other)
        if not roots:  # Every number is right, but not in its place.
            return Parting(got, want, got)
        if shifted := next(filter(None, (self._misplaced(x, answers) for x in roots)), None):
            return shifted
        scaled = self._first_multiple(own, other, roots[0])
        pairs = list(itertools.product(roots, answers))
        products = itertools.product(_products(roots, own), _products(answers, other))
        if not scaled and (parts := [pair for pair in products if self._is_other_extent(*pair)]):
            _presume(self.candidate, [root for root, _ in parts], own)
            _presume(self.reference, [answer for _, answer in parts], other)
            return self._parting(want, got)
        if reordered := [root for root in roots if self._is_reordered(root, other)]:
            self.candidate.found.update(reordered)
            self.candidate.clear([])
            return self._parting(want, got)
        is_unrelated = all(self._likeness(*pair) < 2 for pair in pairs)
        if is_unrelated and not scaled and (lacking := self._unnormalized(other, got)):
            return lacking
        before = self.candidate.stretch(scaled[0]) if scaled else set[Value]()

        def score(root: Value, answer: Value | None) -> float:
            is_factor = root in before and root.is_float and not root.is_rich
            evidence = self._likeness(root, answer) if answer else 0
            is_open = any(x in own and not x.is_float for x in root.operands)
            is_stream = any(x.is_rich and not x.is_stored for x in root.operands)
            return evidence + 2 * is_factor + root.is_float + (is_stream - is_open) / 2

        root, answer = max(pairs or [(root, None) for root in roots], key=lambda p: score(*p))
        if answer and all(masks := [_masks(root, own), _masks(answer, other)]):
            root, answer = max(itertools.product(*masks), key=lambda pair: score(*pair))
        tables = [x for answer in answers for x in answer.operands if x in other and x.is_stored]
        root, answer = _making_of(tables, root, own) or (root, answer)
        is_answered = answer is not None and self._likeness(root, answer) >= 3
        factor = scaled[2] if scaled and root in before else None
        if scaled and factor and not is_answered and not root.is_rich:
            answer = scaled[1]
        is_found = lambda x: any(v in self.candidate.found or v.is_forced for v in copies(x))
        is_plain = all(is_found(x) for x in root.operands if x.is_rich)
        is_plain = is_plain and answer is not None and self._likeness(root, answer) >= 2
        parting = self._narrowed(Parting(root, answer, root, factor, is_answered), other)
        return dataclasses.replace(
            parting, is_plain=is_plain or parting.blamed.is_pick or bool(parting.array)
        )

    def _likeness(self, got: Value, want: Value) -> float:
        if got.kind == want.kind == STORED:
            return 3.0 * (got.size == want.size)
        shared = self._marks(self.candidate, got.operands) & self._marks(
            self.reference, want.operands
        )
        is_rich = (self.reference.own.points[list(shared), 1] > limits.FLAT).any()
        is_rich = is_rich and any(x.is_float for x in got.operands)
        return bool(shared) + is_rich + (got.kind == want.kind) + (got.size == want.size) / 4

    def _marks(self, side: Alignment, values: Iterable[Value]) -> set[int]:
        """The reference's numbers for their fingerprints, and those of what they are copies of."""
        found, pending, seen = set[int](), list(values), set[Value]()
        while pending and len(seen) < 4 * limits.CHAIN:
            seen.add(value := pending.pop(0))
            numbers = side.own.of(value)
            numbers = numbers[side.is_telling[numbers]]
            found.update((numbers if side is self.reference else side.hits[numbers]).tolist())
            pending += [
                x for x in value.operands if (value.is_move or _is_scaling(value)) and x not in seen
            ]
        return found - {-1}

    def _is_reordered(self, root: Value, other: Collection[Value]) -> bool:
        """Whether it adds or multiplies what the reference does too, but in another order."""
        if root.maker.primitive not in ("add", "mul") or len(set(root.operands)) < 2:
            return False
        alike = [y for y in other if y.maker.primitive == root.maker.primitive]
        nearby = _earliest(self.reference, alike)[: limits.ROOTS]
        nearby = [
            y for y in nearby if self.reference.heights[y] == self.reference.heights[nearby[0]]
        ]
        users = [
            {y for y in nearby if any(self._is_alike(x, z) for z in y.operands)}
            for x in root.operands
        ]
        takes = lambda later, earlier: any(
            not set(copies(z)).isdisjoint(earlier) for z in later.operands
        )
        is_chain = any(takes(y, b) for a, b in (users, users[::-1]) for y in a)
        return is_chain and not set.intersection(*users)

    def _is_alike(self, got: Value, want: Value) -> bool:
        """Whether they hold the same numbers, or one holds rows of the other."""
        own, other = (
            {*itertools.takewhile(_is_layout, copies(x)), maker_of(x)} for x in (got, want)
        )
        hits = np.concatenate([self.candidate.hits[self.candidate.own.of(x)] for x in own])
        rows = np.concatenate([self.reference.own.of(y)[1:] for y in other])
        is_part = got.size != want.size and got.is_rich and np.isin(hits, rows).any()
        return self.is_same(got, want) or bool(is_part)

    def _is_other_extent(self, got: Value, want: Value) -> bool:
        """One token's scores, a padded batch's or a shard's sums are not rows of the whole's."""
        if not (got.kind is want.kind is Nature.PRODUCT) or got.size == want.size:
            return False
        inputs = activation_of(got), activation_of(want)
        if inputs[0] and inputs[1] and inputs[0].shape[-1:] == inputs[1].shape[-1:]:
            return False
        theirs = self._marks(self.reference, want.operands)
        return all(self._marks(self.candidate, [x]) & theirs for x in got.operands)

    def _unnormalized(self, other: Collection[Value], end: Value) -> Parting | None:
        """The reference sums up a tensor with which the candidate just goes on."""
        sums = (y for y in other if y.kind is Nature.SUM and y.operands and y.operands[0].is_rich)
        for want in _earliest(self.reference, (y for y in sums if y.operands[0] not in other))[:1]:
            reached = {x for value in self.candidate.stretch(end) for x in (value, *value.operands)}
            near = {x for value in reached for x in (value, *value.operands) if not x.is_move}
            if same := [x for x in near if self.is_same(x, want.operands[0])]:
                got = min(same, key=lambda x: x.index)
                return Parting(got, want, got, hint="The reference goes on to take its sum.")
        return None

    def _first_multiple(
        self, own: Collection[Value], other: Collection[Value], root: Value
    ) -> tuple[Value, Value, float] | None:
        """The earliest suspect that is one of the reference's times a constant."""

        def near(side: Alignment, suspects: Collection[Value]) -> list[Value]:
            """Those that are not about to be scaled."""
            scaled = {v.operands[0] for v in suspects if _is_scaling(v)}
            return [v for v in _earliest(side, suspects) if v.is_rich and v not in scaled][:64]

        theirs = near(self.reference, other)
        for got in near(self.candidate, own):
            if self.candidate.heights[got] >= self.candidate.heights[root] - 1:
                for want in theirs:
                    if factor := self._factor(got, want):
                        return got, want, factor
        return None

    def _factor(self, got: Value, want: Value) -> float | None:
        """It goes by the wholes, or else by some rows of the smaller."""
        slack = self._slack(got, want)[2]
        # A row that one number dominates, as in a softmax, is a multiple of any other such row.
        rows = [x.rows[x.rows[:, 1] > limits.VARIED * 8 * slack + limits.FLAT] for x in (got, want)]
        is_telling = got.size == want.size or abs(got.whole[0]) < 1  # One sign leaves one number.
        options = [(got.whole[None], want.whole[None], slack)] * bool(is_telling)
        if got.size != want.size and all(map(len, rows)):
            less = int(want.size < got.size)
            rows[less] = rows[less][[0, len(rows[less]) // 2, -1]]
            options.append((rows[0], rows[1], 8 * slack))
        for a, b, allowed in options:
            for sign in (1, -1):
                gaps = a[:, None] * [sign, 1, 1] - b
                matches = abs(gaps[..., :2]).max(axis=-1) <= min(allowed, 1e-4)
                scales = gaps[matches, 2]
                is_enough = matches.any(axis=int(len(a) < len(b))).all()
                if (
                    is_enough
                    and np.ptp(scales) <= 2 * allowed
                    and (sign < 0 or abs(scales[0]) > 8 * allowed)
                ):
                    return sign * math.exp(scales[0])
        return None

    def _slack(self, got: Value, want: Value) -> np.ndarray:
        return self.candidate.own.tolerance(got) + self.reference.own.tolerance(want)

    def is_same(self, got: Value, want: Value) -> bool:
        return bool((abs(got.whole - want.whole) <= self._slack(got, want)).all())

    def _misplaced(self, root: Value, answers: Sequence[Value]) -> Parting | None:
        """A step that takes a few rows of a table, such as RoPE's, may take other tokens' rows."""
        theirs = {y for answer in answers for x in answer.operands for y in copies(x)}

        def places(value: Value) -> dict[int, tuple[int, ...]]:
            """Where its rows lie in the reference, along axes of each size."""
            hits = self.candidate.hits[self.candidate.own.of(value)[1:]]
            found = {}
            for y in (y for y in theirs if y.is_rich and len(y.rows) == math.prod(y.shape[:-1])):
                rows = np.flatnonzero(np.isin(self.reference.own.of(y)[1:], hits))
                for size, along in zip(
                    y.shape, np.unravel_index(rows, y.shape[:-1] or 1), strict=False
                ):
                    found |= {size: tuple(np.unique(along))} if len(rows) else {}
            return found

        for data, table in itertools.permutations([x for x in root.operands if x.is_rich], 2):
            own, taken = places(data), places(table)
            for size in own.keys() & taken.keys() if table.size <= data.size else ():
                shifts = (
                    np.subtract(taken[size], own[size])
                    if len(taken[size]) == len(own[size])
                    else [0]
                )
                if min(shifts) == max(shifts) != 0 and (position := _position_behind(table)):
                    by = "one position" if abs(shifts[0]) == 1 else f"{abs(shifts[0])} positions"
                    hint = (
                        f"It is shifted by {by}: the token at {own[size][0]} gets what the "
                        f"reference has for {taken[size][0]}."
                    )
                    want = max(answers, key=lambda answer: self._likeness(root, answer))
                    return Parting(root, want, position, is_answered=True, hint=hint)
        return None

    def _narrowed(self, parting: Parting, suspects: Collection[Value]) -> Parting:
        """The operation may be right, and have been given the wrong thing."""
        got, want = parting.got, parting.want
        narrowed = functools.partial(dataclasses.replace, parting)
        for x in got.operands or [got]:
            array = list(copies(x))[-1]
            if x.is_stored and x not in self.candidate.settled and not array.is_paired:
                return narrowed(array=array)
            is_stack = x.maker.primitive == "concatenate" and not x.maker.source  # a scan's
            if is_stack and x.is_rich and x not in self.candidate.found and not parting.is_answered:
                return Parting(x, want, maker_of(x))  # Each step is a part of some other sum.
        if not want:
            return parting
        own = [x for x in got.operands if not any(self._is_alike(x, y) for y in want.operands)]
        other = [y for y in want.operands if not any(self._is_alike(x, y) for x in got.operands)]
        for x, y in itertools.product(own, other):
            if not (x.is_rich and y.is_rich and (x.size == y.size or x.shape[-1] == y.shape[-1])):
                continue
            if got.kind == want.kind and (factor := self._factor(x, y)):
                return Parting(x, y, maker_of(x), factor, is_answered=True)
            picks = [v for v in copies(x) if v.is_pick and v.maker.source]
            if (
                picks
                and x.is_stored == y.is_stored
                and (got.kind == want.kind or len(own) == len(got.operands))
            ):
                hint = "It takes another part than the reference does."
                return Parting(x, y, picks[0], is_answered=True, hint=hint)
            if x.argument and y.argument and got.kind == want.kind:
                return narrowed(hint=f"It uses {x.argument} where the reference uses {y.argument}.")
        near = (v for x in (got, *got.operands) for v in copies(x))
        for lookup in (v for v in near if v.maker.primitive == "gather"):
            table, index = lookup.operands[0], lookup.operands[-1]
            is_theirs = want.maker.primitive == "gather" and self.is_same(table, want.operands[0])
            is_open = table.is_stored and (index not in self.candidate.settled or is_theirs)
            if is_open and (position := _position_behind(index)):
                return narrowed(blamed=position, hint="It looks up a table at other places.")
        return self._regrouped(parting) or self._lacking(parting, own, other, suspects) or parting

    def _regrouped(self, parting: Parting) -> Parting | None:
        """A reshape may give rows of the right length that hold the wrong numbers."""

        def strange(side: Alignment, value: Value | None) -> dict[int, Value]:
            moves = (
                v for x in (value.operands if value else ()) for v in copies(x) if _is_layout(v)
            )
            is_strange = lambda v: len(v.rows) and not (side.hits[side.own.of(v)[1:]] >= 0).any()
            return {v.shape[-1]: v for v in moves if v.is_rich and is_strange(v)}

        own, other = strange(self.candidate, parting.got), strange(self.reference, parting.want)
        for length, x in own.items() if parting.is_answered else ():
            is_whole = length in other and (
                self.is_same(x, other[length]) or x.size != other[length].size
            )
            if is_whole and maker_of(x) in self.candidate.found:
                hint = "It is a permutation of the reference's: the same numbers, in other places."
                return Parting(x, other[length], x, is_answered=True, hint=hint)
        return None

    def _lacking(
        self, parting: Parting, own: list[Value], other: list[Value], suspects: Collection[Value]
    ) -> Parting | None:
        """If the reference first scales or shifts the operand, its maker should have."""
        got, want = parting.got, parting.want
        streams = [x for x in got.operands if x.is_rich and not x.is_stored and x not in own]
        if not (want and streams and want.kind in (Nature.SCALE, Nature.ADD)):
            return None
        if not all(y.is_stored for y in other) or (
            got.kind == want.kind and bool(own) == bool(other)
        ):
            return None
        maker, users = maker_of(streams[0]), (y for y in suspects if want in y.operands)
        is_next = any((y.kind, _rough(y)) == (got.kind, _rough(got)) for y in users)
        is_scale = want.kind is Nature.SCALE and (
            parting.factor or is_next or maker.kind == want.kind
        )
        is_bias = want.kind is Nature.ADD and any(y.is_rich for y in other)
        if is_bias or (is_scale and got.kind is not Nature.PRODUCT):
            hint = f"Before it, the reference has a further {want.maker.name}."
            return dataclasses.replace(parting, blamed=maker, hint=hint)
        return None


def _is_scaling(value: Value) -> bool:
    return value.kind is Nature.SCALE and len(value.operands) == 1


def _products(roots: Sequence[Value], suspects: Collection[Value]) -> list[Value]:
    """The matmuls among the roots, and those that take a root which is only a factor."""
    factors = {_rescaled(root, suspects) for root in roots if _is_scaling(root)}
    is_next = lambda v: (
        {x for x in v.operands if x in suspects} <= factors and factors & {*v.operands}
    )
    return [v for v in suspects if v.kind is Nature.PRODUCT and (v in roots or is_next(v))]


def _presume(side: Alignment, products: Sequence[Value], suspects: Collection[Value]) -> None:
    """Takes them for right, in every step of a loop over tokens or examples."""
    place = lambda value: (value.maker.source, value.kind, side.heights[value])
    places = set(map(place, products))
    side.clear([_rescaled(value, suspects) for value in suspects if place(value) in places])


def _rescaled(value: Value, suspects: Collection[Value]) -> Value:
    """The last of the copies and multiples that follow it."""
    following = (v for v in suspects if 0 < v.index - value.index < limits.CHAIN)
    for user in sorted(following, key=lambda v: v.index):
        if user.operands == (value,) and (_is_scaling(user) or _is_layout(user)):
            value = user
    return value


def _rough(value: Value) -> list[str]:
    return [f"{number:.2g}" for number in value.scalars]


def _is_layout(value: Value) -> bool:
    return value.is_move and not value.is_pick


def _earliest(side: Alignment, values: Iterable[Value]) -> list[Value]:
    """A table that is made at the start counts from where it is first used."""
    return sorted(values, key=lambda value: (-side.heights[value], value.index))


def _roots(side: Alignment, suspects: Collection[Value]) -> list[Value]:
    """The earliest. An operation counts whatever its mask, index or weight is."""

    def is_root(value: Value) -> bool:
        unsettled = [x for x in value.operands if x in suspects]
        if value.is_stored:  # Its user stands for it.
            return value in side.own.tape.ends
        return all(x.is_stored or (value.is_float and not x.is_float) for x in unsettled)

    roots = _earliest(side, filter(is_root, suspects))
    roots = [root for root in roots if side.heights[root] == side.heights[roots[0]]]
    firsts = {(root.maker.source, root.maker.name, root.shape): root for root in roots[::-1]}
    return sorted(firsts.values(), key=lambda v: (not v.is_float, v.index))[: limits.ROOTS]


def _masks(value: Value, suspects: Collection[Value]) -> Sequence[Value]:
    """The roots of the suspect masks and indices that it takes."""
    found, pending = (
        dict[Value, None](),
        [x for x in value.operands if x in suspects and not x.is_float],
    )
    while pending:
        found[value := pending.pop()] = None
        pending += [x for x in value.operands if x in suspects and x not in found]
    roots = (v for v in found if not any(x in suspects for x in v.operands))
    return sorted(roots, key=lambda v: v.index)[: limits.ROOTS]


def _making_of(
    tables: Sequence[Value], root: Value, suspects: Collection[Value]
) -> tuple[Value, Value] | None:
    """If the root starts to make from nothing what the reference has stored: the last step."""
    made, found = {root}, None
    for value in sorted(suspects, key=lambda value: value.index) if not root.operands else ():
        if value.operands and made.issuperset(value.operands):
            made.add(value)
            alike = (table for table in tables if table.size == value.size and not value.is_move)
            found = next(((value, table) for table in alike), found)
    return found


def _position_behind(table: Value) -> Value | None:
    """The integer arithmetic that picks a table's rows, if only a few operations lie between."""
    pending = [table]
    for value in itertools.islice(pending, 2 * limits.CHAIN):
        if not value.is_float and value.kind is Nature.ADD:
            return value
        is_wrap = value.maker.primitive == "select_n"  # JAX's own, for a negative index
        pending += value.operands[1:2] if is_wrap else value.operands
    return next((value for value in pending if value.is_pick), None)


def copies(value: Value) -> Iterator[Value]:
    """The value, and those that it is moved from, as far as the one that was computed."""
    yield value
    while value.is_move and value.operands:
        yield (value := value.operands[0])


def maker_of(value: Value) -> Value:
    """The latest on its way that is more than a change of layout."""
    return next((v for v in copies(value) if v.is_pick or not v.is_move), value)
