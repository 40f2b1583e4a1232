"""Tells a rollback from a part of a step that comes late. The sinks and the reader share the rule.

Callbacks may reorder neighbouring steps, but that only delays parts: it never adds one. So a tensor
that returns to a step which already has all its parts has gone back. Each tensor is judged by its
own steps, since functions that share a sink may count apart.
"""

from collections.abc import Collection, Iterable, Iterator

from fp8debug.numerics.record import Record

NEIGHBOURS = 2  # A step with more later ones than this is taken to be whole.
REMEMBERED = 8  # steps of each tensor; no part is later than this

Where = tuple[str, str]  # a layer and a tensor
_Parts = dict[int, int]  # how many each of a tensor's recent steps has


class Rollbacks:
    def __init__(self) -> None:
        self._bits: dict[Where, int] = {}
        self._logged: dict[int, int] = {}  # for each step, the bits of its tensors
        self._recent: dict[Where, _Parts] = {}
        self._usual: dict[Where, set[int]] = {}  # the parts to a step before the last rollback

    def begins(self, step: int, places: Collection[Where]) -> bool:
        """Takes note of a call, and says whether it is the first of a new attempt."""
        logged = self._logged.get(step, 0)
        again = (place for place in places if logged & self._bits.get(place, 0))
        if is_back := bool(logged) and any(self._is_over(place, step) for place in again):
            self._usual |= {place: self._rhythm(place) for place in self._recent}
            self._logged, self._recent, logged = {}, {}, 0
        for place in places:
            logged |= self._bits.get(place) or self._bits.setdefault(place, 1 << len(self._bits))
            recent = self._recent.setdefault(place, {})
            recent[step] = recent.get(step, 0) + 1
            if len(recent) > REMEMBERED:
                del recent[next(iter(recent))]
        self._logged[step] = logged
        return is_back

    def _is_over(self, place: Where, step: int) -> bool:
        if step not in (recent := self._recent[place]):
            return True
        if not (later := sum(other > step for other in recent)):
            return False
        if len(usual := self._rhythm(place, but=step)) == 1:
            return recent[step] >= max(usual)
        return later > NEIGHBOURS

    def _rhythm(self, place: Where, but: int | None = None) -> set[int]:
        """The numbers of parts that the tensor's whole steps had."""
        recent = self._recent[place]
        whole = sorted(recent)[: -NEIGHBOURS - 1]
        return {recent[step] for step in whole if step != but} or self._usual.get(place, set())


def calls(records: Iterable[Record]) -> Iterator[tuple[int | None, dict[Where, Record]]]:
    """The records of each call, with its step. A tensor that comes again starts another."""
    step, call = None, dict[Where, Record]()
    for record in records:
        place = record.layer, record.tensor
        if call and (record.step != step or place in call):
            yield step, call
            call = {}
        step, call[place] = record.step, record
    if call:
        yield step, call
