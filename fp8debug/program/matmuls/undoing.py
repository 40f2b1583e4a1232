"""Where a program takes a cast's scale out again: ahead of the matmul, in it, or after it.

What it really multiplies by is what an audit measures, so a scale that comes back with another
value or along another axis shows as error. A product that is no part of a scale is the model's.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug import compat
from fp8debug.program.casts.cast_scales import (
    SAME,
    SCALES,
    Factor,
    Power,
    is_one,
    monomial,
    size,
    sources,
    spread,
    terms,
    terms_of,
)
from fp8debug.program.casts.operands import OwnCast, laid_out
from fp8debug.program.ir.axes import overlap, rearranged, spans
from fp8debug.program.ir.expressions import Expression, Expressions
from fp8debug.program.ir.primitives import Nature, named
from fp8debug.program.matmuls.matmul import Matmul

_SUMS = named(Nature.SUM, Nature.SUM_SHARDS) | {"add"}
_REACH = 6  # How many products and sums after a matmul are searched.
Route = tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Rescaling:
    """A product that the codes go through."""

    factor: Factor
    layout: tuple[Expression, ...] | None  # from its array back to the operand or the result
    is_later: bool = False

    @functools.cached_property
    def terms(self) -> list[Power]:
        return list(terms(self.factor.scale, self.factor.power))

    @property
    def constant(self) -> float | None:
        powers, constant = monomial(self.terms)
        return None if powers else constant


class _Claim(NamedTuple):
    """What a cast takes of the steps."""

    routes: dict[Rescaling, set[Route]]
    powers: dict[int, int]  # what is then left of its scale's variables
    constant: float  # and of its constant
    shared: float  # the constants that go with its terms and with others at once


def later_steps(matmul: Matmul, expressions: Expressions) -> list[Rescaling]:
    """The products that the result goes through, in their order."""
    value, found = expressions.equations[matmul.path].outputs[0], []
    layout: tuple[Expression, ...] | None = ()
    for _ in range(_REACH):
        users = (u for u in expressions.users[value.number] if u.primitive in SCALES | _SUMS)
        if not (user := next(users, None)):
            break
        own = [x.number == value.number for x in user.inputs]
        array, chain = user.inputs[own.index(True)], []
        while array is not value and array.primitive in SAME:
            chain, array = [*chain, array], array.inputs[0]
        is_traced = array.aval.shape == value.aval.shape and size(user) == size(value)
        layout = (user, *chain, *layout) if is_traced and layout is not None else None
        if user.primitive in SCALES:
            if all(own) or (user.primitive == "div" and own[1]):
                break
            power = 1 if user.primitive == "mul" else -1
            found.append(
                Rescaling(Factor(user, user.inputs[own.index(False)], power), layout, True)
            )
        value = user
    return found


def undone(
    cast: OwnCast, other: OwnCast | None, matmul: Matmul, side: int, later: Sequence[Rescaling]
) -> OwnCast | None:
    """The cast with all that takes its scale out. None if that cannot be told."""
    assert matmul.form
    ahead, scales = _ahead(cast), matmul.form.scales
    given = [matmul.inputs[scales[side]]] if scales else []
    inside = [Rescaling(Factor(cast.after[0], scale, 1), ()) for scale in given]
    claim = _claim(cast, other, [*ahead, *inside, *later])
    if inside:
        routes = claim.routes | {step: {()} for step in (*ahead, *inside)}
        found = routes, 1.0
        if not claim.powers:
            found = _settled(cast, claim._replace(routes=routes), 1, ahead, later) or found
    else:
        rest = _claim(other, cast, [*_ahead(other), *later]).constant if other else 1
        found = _settled(cast, claim, rest, ahead, later)
    if not found:
        return None if ahead else _by_kernel(cast, matmul)
    routes, constant = found
    gains = [_in_operand(step, _without(step, routes.get(step, ()))) for step in ahead]
    parts = [_from_result(step, routes[step], matmul, side) for step in later if step in routes]
    if None in parts:
        return None
    parts += [Expression.of(lambda: jnp.float32(constant), ())] * (constant != 1)
    each = functools.partial(spread, shape=cast.shape)
    return dataclasses.replace(
        cast,
        gains=tuple(filter(None, gains)),
        inside=tuple(Expression.of(each, cast.shape, scale) for scale in given),
        later=tuple(filter(None, parts)),
    )


def _by_kernel(cast: OwnCast, matmul: Matmul) -> OwnCast | None:
    """A declared kernel that is given a tensor's one scale is trusted to take that out."""
    assert matmul.form
    others = (x for i, x in enumerate(matmul.inputs) if i not in matmul.form.operands)
    given = {term.value.number for x in others if size(x) == 1 for term in terms(x)}
    owed = monomial(terms_of(cast.factors))[0]
    if not (matmul.form.is_opaque and owed and owed.keys() <= given):
        return None
    inverses = (
        _multiplier(Rescaling(f._replace(power=-f.power), ()), f.scale, _one) for f in cast.factors
    )
    return dataclasses.replace(cast, inside=tuple(inverses))


def _one(scale: jax.Array) -> jax.Array:
    return scale.ravel()[0]


def _ahead(cast: OwnCast) -> list[Rescaling]:
    steps = []
    for i, (step, array) in enumerate(itertools.pairwise(cast.after)):
        if step.primitive in SCALES:
            scale = step.inputs[step.inputs[0] is array]
            power = 1 if step.primitive == "mul" else -1
            steps.append(Rescaling(Factor(array, scale, power), cast.after[: i + 1]))
    return steps[::-1]


def _claim(cast: OwnCast, other: OwnCast | None, steps: Sequence[Rescaling]) -> _Claim:
    """The terms that are made from what its scale is, until that has cancelled."""
    whole, taken, routes = size(cast.after[0]), terms_of(cast.factors), {}
    shared = 1.0
    scale, rival = (
        [t.value for t in terms_of(c.factors if c else ()) if not t.constant] for c in (cast, other)
    )
    exact, rivals = ({x.number for x in each} for each in (scale, rival))
    own, foreign = sources(scale, whole), sources(rival, whole)
    for step in steps:
        variables, mine = [term for term in step.terms if not term.constant], set[Route]()
        for term in variables:
            owed, number = monomial(taken)[0], term.value.number
            made_from = sources([term.value], whole) if number not in exact | rivals else set()
            if number in owed or (owed and made_from & own and not made_from & foreign):
                mine.add(term.route)
                taken.append(term)
        for term in (term for term in step.terms if term.constant and mine):
            # A constant goes with the variables that it is first multiplied with.
            prefixes = (term.route[:n] for n in reversed(range(len(term.route))))
            groups = ({t.route for t in variables if t.route[: len(p)] == p} for p in prefixes)
            if (group := next(filter(None, groups))) <= mine:
                mine.add(term.route)
                taken.append(term)
            elif group & mine:
                shared *= term.constant or 1
        routes |= {step: mine} if mine else {}
    return _Claim(routes, *monomial(taken), shared)


def _settled(
    cast: OwnCast,
    claim: _Claim,
    rest: float,
    ahead: Sequence[Rescaling],
    later: Sequence[Rescaling],
) -> tuple[dict[Rescaling, set[Route]], float] | None:
    """The claim with its constants, and any that the program merged with the other's, `rest`."""
    routes, plain = claim.routes, [step for step in (*ahead, *later) if step.constant]
    shared = claim.shared
    subsets = [c for n in range(len(plain) + 1) for c in itertools.combinations(plain, n)]
    total = lambda steps: math.prod(step.constant or 1 for step in steps)
    for steps in subsets if not claim.powers else ():
        if is_one(shared) and is_one(claim.constant * total(steps)):
            return routes | {step: {()} for step in steps}, 1
        if is_one(claim.constant * rest * shared * total(steps)):
            constant = 1 / claim.constant
            is_ahead = any(not step.is_later for step in (*steps, *routes))
            return None if is_ahead else (routes, constant)
    # It does not cancel, or not in a form that shows. What the program does is measured.
    if not routes:
        extents = {factor.scale.extent for factor in cast.factors}
        return ({ahead[0]: {()}}, 1) if ahead and ahead[0].factor.scale.extent in extents else None
    claimed = [t for s in routes for t in s.terms if _is_on(t.route, routes[s])]
    owed, constant = monomial(terms_of(cast.factors))
    used = {term.value.number for term in claimed if not term.constant}
    lacks_constant = not is_one(constant) and not any(term.constant for term in claimed)
    if used < owed.keys() or not is_one(shared) or (lacks_constant and {*plain} & {*later}):
        return None
    return routes | {step: {()} for step in ahead if step.constant}, 1


def _is_on(route: Route, routes: Collection[Route]) -> bool:
    return route in routes or () in routes


def _without(step: Rescaling, routes: Collection[Route]) -> Expression | None:
    left = {term.route for term in step.terms if not _is_on(term.route, routes)}
    return _part(step.factor.scale, left) if left else None


def _part(scale: Expression, routes: Collection[Route]) -> Expression:
    """The scale with ones in place of the terms that lie on none of the routes."""
    if () in routes:
        return scale
    if not routes:
        aval, axes = scale.aval, tuple(compat.varying_axes(scale.aval))
        ones = lambda: jax.lax.pcast(jnp.ones(aval.shape, aval.dtype), axes, to="varying")
        return Expression.of(ones, aval.shape)
    inputs = [_part(x, {r[1:] for r in routes if r[0] == i}) for i, x in enumerate(scale.inputs)]
    is_whole = all(new is old for new, old in zip(inputs, scale.inputs, strict=True))
    return scale if is_whole else dataclasses.replace(scale, inputs=tuple(inputs))


def _multiplier(step: Rescaling, scale: Expression, place: Callable[..., jax.Array]) -> Expression:
    def compute(x: jax.Array) -> jax.Array:
        x = jnp.asarray(x, jnp.float32)
        return place(x if step.factor.power == 1 else 1 / x)

    return Expression.of(compute, (), scale)


def _in_operand(step: Rescaling, scale: Expression | None) -> Expression | None:
    layout, shape = step.layout or (), step.factor.array.aval.shape
    return scale and _multiplier(
        step, scale, lambda x: laid_out(jnp.broadcast_to(x, shape), layout)
    )


def _from_result(
    step: Rescaling, routes: set[Route], matmul: Matmul, side: int
) -> Expression | None:
    """None if it differs along an axis that the operand does not have."""
    assert matmul.form
    scale, layout = _part(step.factor.scale, routes), step.layout
    if not (axes := _varying(step.factor.scale, routes)):
        return _multiplier(step, scale, _one)
    if layout is None:
        return None
    kept, result = matmul.form.kept(side), matmul.eqn.outvars[0].aval.shape
    others = {axis for axis, length in enumerate(result) if axis not in kept and length > 1}
    for move in reversed(layout):
        others = _moved(others, move)
    if axes & others:
        return None

    def place(x: jax.Array) -> jax.Array:
        x = jnp.broadcast_to(x, layout[0].aval.shape)
        for move in layout:
            if move.eqn and move.primitive == "transpose":
                x = x.transpose(np.argsort(move.eqn.params["permutation"]))
            elif move.primitive in SAME:
                x = x.reshape(move.inputs[0].aval.shape)
        x = x[tuple(slice(None) if axis in kept else 0 for axis in range(x.ndim))]
        places, rank = [kept[axis] for axis in sorted(kept)], matmul.operand(side).aval.ndim
        return jnp.expand_dims(x.transpose(np.argsort(places)), tuple({*range(rank)} - {*places}))

    return _multiplier(step, scale, place)


def _varying(scale: Expression, routes: Collection[Route]) -> set[int]:
    """The axes along which the terms on these routes may differ."""
    if scale.primitive not in SAME | SCALES or not routes:
        return {axis for axis, length in enumerate(scale.aval.shape) if length > 1 and routes}
    inner = lambda i: {route[1:] for route in routes if route[:1] in ((), (i,))}
    return _moved(set().union(*(_varying(x, inner(i)) for i, x in enumerate(scale.inputs))), scale)


def _moved(axes: set[int], step: Expression) -> set[int]:
    """The axes of a step's result that these of its operand go into."""
    if (moves := rearranged(step.eqn)) is not None:
        return {moves[axis] for axis in axes}
    if step.primitive not in ("reshape", "squeeze"):
        return axes
    before, after = spans(step.inputs[0].aval.shape), enumerate(spans(step.aval.shape))
    return {new for new, span in after if any(overlap(span, before[old]) for old in axes)}
