"""Tells when the first argument, which holds the parameters by default, is a batch instead."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fp8debug.compat import Jaxpr
from fp8debug.program.ir.flow import Flow, Scope
from fp8debug.program.ir.primitives import MATMULS
from fp8debug.program.matmuls import kernels

_WEIGHT = re.compile(
    r"(?<![a-z])(w|p|kernels?|weights?|params|parameters|variables|model)(?![a-z])"
)
_BATCH = re.compile(r"(xs?|batch|inputs?|images?|features|data)\b")
_AFTER_MATMUL = -1
Sources = frozenset[int]  # the inputs that a value is made from


class Argument(NamedTuple):
    """Where an input stands in the call."""

    argnum: int
    name: str  # the argument's, then the leaf's path in it
    rank: int

    @property
    def is_called_weight(self) -> bool:
        return bool(_WEIGHT.search(self.name.lower()))


def weights_argnum(jaxpr: Jaxpr, places: Mapping[int, Argument]) -> int:
    """0, unless the first argument is multiplied with what only weights look like."""
    if any(place.is_called_weight for place in places.values() if not place.argnum):
        return 0
    products = _Products()
    products.run(jaxpr, [frozenset([i]) for i in range(len(jaxpr.in_avals))])
    in_first = lambda sources: any(i in places and not places[i].argnum for i in sources)
    met, later = set[int](), set[int]()
    for own, other in products.pairs:
        if _AFTER_MATMUL in own or in_first(own):
            continue
        matrices = {i for i in own if i in places and places[i].rank >= 2}
        if _AFTER_MATMUL in other:
            later |= matrices
        elif in_first(other):
            met |= matrices
    if any(
        _AFTER_MATMUL not in a and in_first(a) and _AFTER_MATMUL in b for a, b in products.pairs
    ):
        return 0  # It is the weight of a layer whose input another layer gave.
    is_batch = any(_BATCH.match(place.name) for place in places.values() if not place.argnum)
    named = {places[i].argnum for i in met if places[i].is_called_weight}
    if len(named := named or {places[i].argnum for i in met if is_batch}) == 1:
        return named.pop()
    if layered := {places[i].argnum for i in met} & {places[i].argnum for i in later}:
        raise ValueError(
            f"The first argument is taken for the parameters, but argument {min(layered)} holds a "
            "matrix for each layer, so the first looks like a batch. Pass "
            f"params_argnum={min(layered)}, or params_argnum=(0,) if the first does hold them."
        )
    return 0


class _Products(Flow[Sources]):
    def __init__(self) -> None:
        self.pairs: set[tuple[Sources, Sources]] = set()  # each matmul's operands, in both orders

    def constant(self, value: object) -> Sources:
        return frozenset()

    def operation(self, scope: Scope, inputs: list[Sources]) -> list[Sources]:
        sources = frozenset[int]().union(*inputs)
        form = scope.eqn.primitive.name in MATMULS and kernels.form_of(scope.eqn, ())
        if form and form.contracts:
            left, right = (inputs[i] for i in form.operands)
            if not scope.is_transposed:
                self.pairs |= {(left, right), (right, left)}
            sources = frozenset([_AFTER_MATMUL])
        return [sources] * len(scope.eqn.outvars)

    def join(self, facts: Sequence[Sources]) -> Sources:
        return frozenset().union(*facts)
