"""Follows each NaN and Inf of a replay, element by element, from where it is made.

No primitive needs a rule. To learn which bad results come from which bad operands, the operation
runs again with those operands replaced: by ones to see what it makes by itself, and by NaN to see
what depends on them.
"""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.debug import arrays
from fp8debug.debug.nonfinite.origin import NonFiniteOrigin, in_argument, in_operation
from fp8debug.numerics.measures import Array, namespace
from fp8debug.program.call import Call
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.primitives import EXACT, PICKS, SAME_NUMBERS, Nature, named
from fp8debug.program.rewrite import Rule
from fp8debug.program.stepping import HostStep

# What made a value: ("argument", index), or an operation's (number, output, whether it is NaN).
Key = tuple[str | int, ...]
_MASK, _CONSTANT = 1 << 29, 1 << 30  # ranks from which births are weaker suspects
_NOBODY = np.int32(np.iinfo(np.int32).max)
# They never make a NaN or an Inf. A gather does, for an index that is out of range.
_MOVES = EXACT - {"gather"}
# What is done to a mask on its way to a softmax.
_MASKING = _MOVES | named(Nature.ADD, Nature.SCALE, Nature.CAST)


@dataclasses.dataclass(eq=False)
class Birth:
    """Where some bad values began. The lowest rank is the first suspect."""

    rank: int
    key: Key
    account: NonFiniteOrigin | None = None
    is_nan: bool = True
    met_another: bool = False  # so it may only have been carried along by that one

    @property
    def is_mask(self) -> bool:
        """Whether it is taken as deliberate: to blame only if nothing else is."""
        return self.rank >= _MASK

    def is_rivalled_by(self, other: "Birth") -> bool:
        return self.rank < other.rank < _MASK and self.key[:2] != other.key[:2]


@dataclasses.dataclass(frozen=True)
class Tainted:
    array: jax.Array
    births: tuple[Birth, ...] = ()  # of its bad elements, by rank; none when it is finite
    ranks: Array | None = None  # with several births: that of each element

    @functools.cached_property
    def is_spoilt(self) -> bool:
        """Whether every element is bad."""
        return bool(self.births) and arrays.none_finite(self.array)

    def elements(self, birth: Birth) -> Array:
        return arrays.nonfinite(self.array) if self.ranks is None else self.ranks == birth.rank

    def has_inf_from(self, birth: Birth) -> bool:
        return birth in self.births and bool(
            (self.elements(birth) & ~arrays.nans(self.array)).any()
        )

    def tracing(self, birth: Birth | None, as_nan: bool) -> jax.Array:
        """Bad where `birth` made it so, and finite elsewhere."""
        healed = _fill(self.array, arrays.nonfinite(self.array), 1) if self.births else self.array
        if birth is None or birth not in self.births:
            return healed
        elements = self.elements(birth)
        if as_nan:
            return _fill(healed, elements, np.nan)
        return jnp.where(elements, self.array, healed)


class Blame(Rule[Tainted, HostStep]):
    """`masks` are births to take as deliberate. With `alone`, every other birth is made finite."""

    def __init__(
        self,
        call: Call,
        whole_outputs: Mapping[tuple[Path, int], int],
        masks: Collection[Key] = (),
        alone: Key | None = None,
    ) -> None:
        self.call, self.whole_outputs = call, whole_outputs
        self.masks, self.alone = masks, alone
        self.order = itertools.count()
        self.living = weakref.WeakSet[Birth]()
        self.promotions: dict[int, Birth] = {}  # by rank
        self.reached: tuple[Birth, int] | None = None  # the first suspect yet seen in an output
        self.unplaced = Birth(_CONSTANT, ("constant",))  # until an operation uses the constant

    def birth(self, key: Key, account: NonFiniteOrigin, is_nan: bool, is_mask: bool) -> Birth:
        is_mask = is_mask or key in self.masks
        birth = Birth(next(self.order) + is_mask * _MASK, key, account, is_nan)
        self.living.add(birth)
        return birth

    def constant(self, array: jax.Array) -> Tainted:
        return Tainted(array, () if arrays.all_finite(array) else (self.unplaced,))

    def argument(self, index: int, array: jax.Array) -> Tainted:
        if arrays.all_finite(array):
            return Tainted(array)
        key, bad = ("argument", index), arrays.nonfinite(array)
        if self.alone not in (None, key):
            return Tainted(_fill(array, bad, 1))
        is_mask = self.alone is None and bool((bad == (arrays.wide(array) == -np.inf)).all())
        account = in_argument(self.call.arguments[index], array, bad)
        return Tainted(array, (self.birth(key, account, bool(arrays.nans(array).any()), is_mask),))

    def decide(self, predicate: Tainted) -> int | None:
        return Rule().decide(predicate.array)

    def move(self, rearrange: Callable[..., jax.Array], parts: list[Tainted]) -> Tainted:
        array = rearrange(*(part.array for part in parts))
        births = _births(parts)
        if not births or arrays.all_finite(array):
            return Tainted(array)
        if len(births) == 1:
            return Tainted(array, births)
        ranks = arrays.local(rearrange(*map(_ranks, parts)))
        return Tainted(array, tuple(b for b in births if (ranks == b.rank).any()), ranks)

    def apply(self, step: HostStep, inputs: list[Tainted]) -> list[Tainted]:
        # On a CPU these may drop a NaN, so it cannot trace what they depend on.
        as_nan = step.node.name not in PICKS
        run = functools.cache(lambda birth: step.run([x.tracing(birth, as_nan) for x in inputs]))
        outputs = []
        for i, array in enumerate(step.run([x.array for x in inputs])):
            output = Tainted(array)
            if not arrays.all_finite(array):
                output = self.attribute(step, i, inputs, array, lambda b, i=i: run(b)[i])
                if (index := self.whole_outputs.get((step.path, i))) is not None:
                    self.note_output(output, index)
            outputs.append(output)
        return outputs

    @property
    def is_settled(self) -> bool:
        """Whether the rest of the program cannot matter, since what it makes is later still."""
        # Which births are alive depends on the garbage collector, on which processes may disagree.
        if not self.reached or self.reached[0].is_mask or jax.process_count() > 1:
            return False
        rivals = (b for b in self.living if not b.is_mask or b.key[0] == "argument")
        return self.reached[0].rank <= min(birth.rank % _MASK for birth in rivals)

    def note_output(self, output: Tainted, index: int) -> None:
        if output.births and (not self.reached or output.births[0].rank < self.reached[0].rank):
            self.reached = output.births[0], index

    def attribute(
        self,
        step: HostStep,
        index: int,
        inputs: list[Tainted],
        array: jax.Array,
        probe: Callable[[Birth | None], jax.Array],
    ) -> Tainted:
        """Shares out the bad elements of one result among older births and new ones."""
        name, suspects = step.node.name, _births(inputs)
        passed = Tainted(array, suspects)
        if len(suspects) == 1 and self.only_passes_on(name, inputs, passed):
            return passed
        shares: list[tuple[Birth, Array]] = []
        left, operands = arrays.nonfinite(array), [x.array for x in inputs]
        if suspects:
            is_innocent = arrays.all_finite(probe(None))
            for birth in suspects:
                if not left.any():
                    break
                if len(suspects) == 1 and is_innocent:
                    share = left
                elif name in PICKS:  # They make nothing, so the last suspect takes what is left.
                    share = left if birth is suspects[-1] else left & arrays.nonfinite(probe(birth))
                else:
                    share = left & arrays.nans(probe(birth)) & ~arrays.nans(probe(None))
                if birth.is_mask and not _is_bad_argument(birth, name, array):
                    share = share & ~arrays.nans(array)  # A NaN made from masks is new.
                elif birth.is_mask:
                    birth = self.promoted(birth)
                if birth is self.unplaced and share.any():
                    account = in_operation(step, operands, array, share)
                    birth = self.birth((step.number, index, False), account, False, is_mask=True)
                if share.any():
                    if any(map(birth.is_rivalled_by, suspects)):  # A NaN needs no help to spread.
                        birth.met_another |= any(x.has_inf_from(birth) for x in inputs)
                    shares.append((birth, share))
                    left = left & ~share
        for is_nan in (True, False) if left.any() else ():
            key, share = (step.number, index, is_nan), left & (arrays.nans(array) == is_nan)
            if not share.any():
                continue
            if self.alone not in (None, key):
                array = _fill(array, share, 1)
                continue
            account = in_operation(step, operands, array, share)
            shares.append((self.birth(key, account, is_nan, is_mask=False), share))
        return _tainted(array, shares)

    def only_passes_on(self, name: str, inputs: list[Tainted], output: Tainted) -> bool:
        """The common cases with one suspect, which need no second run."""
        if (birth := output.births[0]) is self.unplaced:
            has_nan = lambda value: bool(arrays.nans(value.array).any())
            return name in SAME_NUMBERS and has_nan(output) == has_nan(inputs[0])
        if name in _MOVES:
            return True
        return not birth.is_mask and any(x.is_spoilt for x in inputs) and output.is_spoilt

    def promoted(self, mask: Birth) -> Birth:
        """An argument's -Inf, once it is used as no mask would be."""
        rank = mask.rank - _MASK
        birth = self.promotions.setdefault(rank, dataclasses.replace(mask, rank=rank))
        self.living.add(birth)
        return birth


def _is_bad_argument(mask: Birth, name: str, result: jax.Array) -> bool:
    if mask.key[0] != "argument":
        return False
    return name not in _MASKING or (name != "sub" and bool(arrays.nans(result).any()))


def _births(parts: Sequence[Tainted]) -> tuple[Birth, ...]:
    return tuple(sorted({b for part in parts for b in part.births}, key=lambda birth: birth.rank))


def _ranks(value: Tainted) -> jax.Array:
    ranks = value.ranks
    if ranks is None and value.births:
        bad = value.elements(value.births[0])
        ranks = namespace(bad).where(bad, np.int32(value.births[0].rank), _NOBODY)
    # Made like the array, so that it is sharded like the array.
    return jnp.zeros_like(value.array, jnp.int32) + (_NOBODY if ranks is None else ranks)


def _tainted(array: jax.Array, shares: list[tuple[Birth, Array]]) -> Tainted:
    births = tuple(sorted({birth for birth, _ in shares}, key=lambda birth: birth.rank))
    if len(births) < 2:
        return Tainted(array, births)
    ranks, xp = np.asarray(_NOBODY), namespace(arrays.local(array))
    for birth, share in shares:
        ranks = xp.where(share, np.int32(birth.rank), ranks)
    return Tainted(array, births, ranks)


def _fill(array: jax.Array, where: Array, value: float) -> jax.Array:
    return jnp.where(where, np.asarray(value, array.dtype), array)
