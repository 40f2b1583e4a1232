"""Pairs each matmul of a backward pass with its site, by dataflow.

A dgrad takes the site's weight, a wgrad its activation, and the two share a gradient. Where the
evidence fits several sites, the matmul gets none.
"""

import collections
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Literal, NamedTuple

from fp8debug.program.ir.containers import Control, Path
from fp8debug.program.ir.expressions import Expression
from fp8debug.program.matmuls.forms import Convolution
from fp8debug.program.matmuls.matmul import Matmul
from fp8debug.program.matmuls.origins import Weight

Role = Literal["fprop", "dgrad", "wgrad"]


class Reading(NamedTuple):
    """One thing that a backward matmul may be. An fprop is one that is computed again."""

    site: Matmul
    role: Role
    side: int  # the operand that the forward pass had too: the activation of a wgrad, or the weight


def readings(forward: Sequence[Matmul], backward: Sequence[Matmul]) -> dict[Matmul, list[Reading]]:
    """What is left of each backward matmul's possible readings. One means that it is paired."""
    index = _Index(forward)
    again = {b: found for b in backward if (found := _nearest(b, index.recomputed(b)))}
    _settle(again)
    for matmul, found in again.items():
        if len(found) == 1:
            index.add(found[0].site, matmul, found[0].side)
    rest = [b for b in backward if b not in again]
    options = {b: _nearest(b, index.derivatives(b)) for b in rest}
    # Where a rule of the user's has changed the activation, the gradient still tells.
    by_gradient = collections.defaultdict(list)
    for matmul, found in options.items():
        for reading in (r for r in found if r.role == "dgrad"):
            by_gradient[_gradient(matmul, reading).root].append(reading.site)
    for matmul in (b for b in rest if not options[b]):
        sites = ((s, 1 - g) for g in (0, 1) for s in by_gradient[matmul.operand(g).root])
        possible = dict.fromkeys(Reading(site, "wgrad", side) for site, side in sites)
        options[matmul] = _nearest(matmul, [r for r in possible if fits(matmul, r)])
    _link(options)
    _settle(options)
    return again | options


class _Index:
    """The sites, by what their operands are."""

    def __init__(self, sites: Sequence[Matmul]) -> None:
        self.weights: dict[Hashable, list[Matmul]] = collections.defaultdict(list)
        self.activations: dict[Hashable, list[Matmul]] = collections.defaultdict(list)
        for site in sites:
            self.add(site, site, site.side)

    def add(self, site: Matmul, twin: Matmul, side: int) -> None:
        for key in _weight_keys(twin, side):
            self.weights[key].append(site)
        for key in _activation_keys(twin, 1 - side):
            self.activations[key].append(site)

    def recomputed(self, matmul: Matmul) -> list[Reading]:
        is_remat = "rematted_computation" in matmul.scope.names
        exact, loose = [], []
        for side in (0, 1):
            other = _activation_keys(matmul, 1 - side)
            by_activation = [self.activations[key] for key in other]
            sites = (site for key in _weight_keys(matmul, side) for site in self.weights[key])
            for site in dict.fromkeys(sites):
                if not fits(matmul, reading := Reading(site, "fprop", side)):
                    continue
                weight = site.operand(site.side).number == matmul.operand(side).number
                if site in by_activation[0] and weight:
                    exact.append(reading)
                elif is_remat or _contracts_alike(matmul, reading):
                    loose.append(reading)
        if exact or not loose:
            return exact
        # Where a weight is used as `w` and as `w.T`, each use's dgrad looks like the other's fprop.
        dgrads = [reading for reading in self.derivatives(matmul) if reading.role == "dgrad"]
        on_its_line = lambda found: any(
            r.site.scope.code[:1] == matmul.scope.code[:1] for r in found
        )
        return loose if not dgrads or on_its_line(loose) > on_its_line(dgrads) else []

    def derivatives(self, matmul: Matmul) -> list[Reading]:
        """The readings that the strongest evidence allows."""
        if "rematted_computation" in matmul.scope.names:
            return []
        for strength in (0, 1):
            found = []
            for side in (0, 1):
                for key in _weight_keys(matmul, side)[strength : strength + 1]:
                    found += [Reading(site, "dgrad", side) for site in self.weights[key]]
                key = _activation_keys(matmul, side)[strength]
                found += [Reading(site, "wgrad", side) for site in self.activations[key]]
            if found := [reading for reading in dict.fromkeys(found) if fits(matmul, reading)]:
                return found
        return []


def _activation_keys(matmul: Matmul, side: int) -> list[Hashable]:
    """Exactly the same numbers; or the same but for a scale or a rounding."""
    operand = matmul.operand(side)
    return [("number", operand.number), ("root", operand.root)]


def _weight_keys(matmul: Matmul, side: int) -> list[Hashable]:
    if not (weight := matmul.origins[side].weight):
        return _activation_keys(matmul, side)
    fixed = tuple(level.axis.places for level in weight.levels if not level.loop)
    return [("number", matmul.operand(side).number), (weight.names, fixed)]


def fits(matmul: Matmul, reading: Reading) -> bool:
    """Whether the shapes allow it. A rule may work in tiles, so the number of rows is free."""
    site, role, side = reading
    assert matmul.form and site.form
    if site.path > matmul.path or not site.form.views(site.side):
        return False
    shapes = lambda m, side: (
        m.operand(1 - side).aval.shape,
        m.operand(side).aval.shape,
        _result(m),
    )
    x, w, y = shapes(site, site.side)
    first, second, result = shapes(matmul, side)
    if isinstance(site.form, Convolution) or isinstance(matmul.form, Convolution):
        wanted = {"fprop": (1, x, y), "dgrad": (1, y, x), "wgrad": (0, y, w)}[role]
        return type(site.form) is type(matmul.form) and (side, first, result) == wanted
    if not (views := matmul.form.views(side)):
        return False
    tiles, n, k = site.views.second.shape(w)
    (_, rows, _), (parts, columns, depth) = views.first.shape(first), views.second.shape(second)
    # A library that quantizes in blocks may multiply each block of the contraction apart.
    widths = (k, k * tiles) if site.is_tiled else (k,)
    if role == "wgrad":
        return rows == n and columns in widths
    if role == "dgrad":
        is_turned = columns in widths and n in (depth, depth * parts)
        return is_turned and not _contracts_alike(matmul, reading)
    return (columns, depth) == (n, k)


def _result(matmul: Matmul) -> tuple[int, ...]:
    return matmul.eqn.outvars[0].aval.shape


def _contracts_alike(matmul: Matmul, reading: Reading) -> bool:
    """Whether both are known to contract the same axes of the leaf, and to keep another."""

    def axes(matmul: Matmul, side: int) -> tuple[set[int | None], set[int | None]] | None:
        weight: Weight | None = matmul.origins[side].weight
        views = matmul.form and matmul.form.views(side)
        if not weight or not views:
            return None
        kept, summed = (
            {weight.axes[i].leaf for i in g} for g in (views.second.rows, views.second.columns)
        )
        return (kept, summed) if summed and None not in summed and not kept & summed else None

    own = axes(matmul, reading.side)
    return own is not None and own == axes(reading.site, reading.site.side)


def _nearest(matmul: Matmul, found: list[Reading]) -> list[Reading]:
    """JAX gives a derivative the loops, branches, source line and scopes of its forward product."""
    traits: list[Callable[[Matmul], Hashable]] = [_nest, lambda m: m.scope.code, _scopes]
    for trait in traits:
        if len(found) > 1:
            found = [r for r in found if trait(r.site) == trait(matmul)] or found
    return found


def _nest(matmul: Matmul) -> Hashable:
    branches = tuple(frame.index for frame in matmul.scope.within(Control.BRANCH))
    return branches, tuple((loop.length, loop.mesh) for loop in matmul.loops)


def _scopes(matmul: Matmul) -> Hashable:
    return frozenset(matmul.scope.names) - {
        "jvp",
        "transpose",
        "checkpoint",
        "rematted_computation",
    }


def _gradient(matmul: Matmul, reading: Reading) -> Expression:
    return matmul.operand(1 - reading.side)


def _link(options: dict[Matmul, list[Reading]]) -> None:
    """A gradient that goes into just one dgrad and one wgrad makes them the same site's."""
    takers = collections.defaultdict(list)
    for matmul, found in options.items():
        for root in {_gradient(matmul, reading).root for reading in found}:
            takers[root].append(matmul)
    for pair in (matmuls for matmuls in takers.values() if len(matmuls) == 2):
        first, second = (options[matmul] for matmul in pair)
        matches = [(a, b) for a in first for b in second if a.site is b.site and a.role != b.role]
        for position, matmul in enumerate(pair if matches else ()):
            options[matmul] = list(dict.fromkeys(match[position] for match in matches))


def _settle(options: dict[Matmul, list[Reading]]) -> None:
    """Strikes out what is taken, and uses the order where that leaves no doubt."""
    while True:
        before = sum(map(len, options.values()))
        taken = {found[0][:2] for found in options.values() if len(found) == 1}
        for matmul, found in options.items():
            if len(found) > 1:
                options[matmul] = [r for r in found if r[:2] not in taken] or found
        if sum(map(len, options.values())) == before:
            options.update(dict(_in_order(options)))
        if sum(map(len, options.values())) == before:
            return


def _in_order(options: dict[Matmul, list[Reading]]) -> Iterator[tuple[Matmul, list[Reading]]]:
    """One line's products are computed again in their order, and differentiated in reverse."""
    groups = collections.defaultdict(list)
    for matmul, found in options.items():
        if len(found) > 1 and len({reading.role for reading in found}) == 1:
            line = matmul.scope.code[:1]  # From JAX 0.12.2, a rule's callers differ by site.
            groups[frozenset(reading[:2] for reading in found), line].append(matmul)
    for (rivals, _), matmuls in groups.items():
        role = next(iter(rivals))[1]
        sites = sorted((site for site, _ in rivals), key=lambda s: s.path, reverse=role != "fprop")
        if role == "wgrad" and len(sites) > len(matmuls):
            sites = [site for site in sites if not (site.weight and site.weight.is_frozen)]
        if len(sites) == len(matmuls):
            for matmul, site in zip(matmuls, sites, strict=True):
                yield matmul, [r for r in options[matmul] if r.site is site][:1]


def loops_of_site(matmul: Matmul, site: Matmul) -> dict[Path, int] | None:
    """For each loop that counts the site's layers, which of the matmul's own loops does."""
    kind = lambda loop: (loop.length, loop.mesh)
    if list(map(kind, matmul.loops)) == list(map(kind, site.loops)):
        return {loop.path: i for i, loop in enumerate(site.loops)}
    found = {}
    for loop in (loop for loop in site.loops if loop.path in site.stack_loops):
        own = [i for i, other in enumerate(matmul.loops) if kind(other) == kind(loop)]
        rivals = [other.path for other in site.loops if kind(other) == kind(loop)]
        if len(own) != len(rivals):
            return None
        found[loop.path] = own[rivals.index(loop.path)]
    return found
