"""Tells a rollback from a part of a step that comes late. The sinks and the reader share the rule.

A rise of `Record.rollbacks` leaves no doubt. Where the host never saw the step, the parts must
tell. Callbacks may reorder neighbouring steps, but that only delays parts: it never adds one. So a
tensor that returns to a step which already has all its parts has gone back.

Functions that share a sink count apart, so only layers that are logged together go back together.
"""

import dataclasses
from collections.abc import Collection, Iterable, Iterator

from fp8debug.numerics.record import Record, Where
from fp8debug.runs import limits


class Rollbacks:
    def __init__(self) -> None:
        self.count = 0
        self._first = _Course(0, 0, {})
        self._attempts: dict[str, _Course] = {}  # of each layer
        self._bits: dict[Where, int] = {}

    def attempt(self, step: int, places: Collection[Where], rollbacks: int) -> int:
        """Takes note of a call, and gives the number of its attempt. A new one raises `count`."""
        layers = {layer for layer, _ in places}
        known = {self._attempts.get(layer, self._first) for layer in layers}
        attempt = max(known, key=lambda attempt: attempt.number)
        logged = attempt.logged.get(step, 0)
        again = (place for place in places if logged & self._bits.get(place, 0))
        if rollbacks > attempt.rollbacks or any(attempt.is_over(place, step) for place in again):
            self.count += 1
            usual = attempt.usual | {place: attempt.rhythm(place) for place in attempt.recent}
            attempt, logged = _Course(self.count, rollbacks, usual), 0
        self._attempts.update(dict.fromkeys(layers, attempt))
        for place in places:
            logged |= self._bits.get(place) or self._bits.setdefault(place, 1 << len(self._bits))
            recent = attempt.recent.setdefault(place, {})
            recent[step] = recent.get(step, 0) + 1
            if len(recent) > limits.REMEMBERED:
                del recent[next(iter(recent))]
        attempt.logged[step] = logged
        return attempt.number


@dataclasses.dataclass(eq=False)
class _Course:
    """What one attempt has logged."""

    number: int
    rollbacks: int  # of its first call
    usual: dict[Where, set[int]]  # the parts to a step before it began
    logged: dict[int, int] = dataclasses.field(default_factory=dict)  # each step's tensors, as bits
    # For each tensor, how many parts each of its recent steps has.
    recent: dict[Where, dict[int, int]] = dataclasses.field(default_factory=dict)

    def is_over(self, place: Where, step: int) -> bool:
        if step not in (recent := self.recent[place]):
            return True
        if not (later := sum(other > step for other in recent)):
            return False
        if len(usual := self.rhythm(place, but=step)) == 1:
            return recent[step] >= max(usual)
        return later > limits.NEIGHBOURS

    def rhythm(self, place: Where, but: int | None = None) -> set[int]:
        """The numbers of parts that the tensor's whole steps had."""
        recent = self.recent[place]
        whole = sorted(recent)[: -limits.NEIGHBOURS - 1]
        return {recent[step] for step in whole if step != but} or self.usual.get(place, set())


def calls(records: Iterable[Record]) -> Iterator[tuple[Record, dict[Where, Record]]]:
    """Each call's first record, and all of them. A tensor that comes again starts another."""
    origin = lambda record: (record.step, record.rollbacks, record.context)
    first, call = None, dict[Where, Record]()
    for record in records:
        place = record.layer, record.tensor
        if first and (origin(record) != origin(first) or place in call):
            yield first, call
            first, call = None, {}
        first, call[place] = first or record, record
    if first:
        yield first, call
