"""Compiles a deep, unrolled model in pieces.

As one program, each of its hundreds of sites would be compiled anew, which takes minutes and
gigabytes. Run an equation at a time, sites of one shape share one compilation.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax

from fp8debug import compat
from fp8debug.planning.sensitivity.subject import Traced
from fp8debug.program.ir.containers import Control
from fp8debug.program.ir.walker import walk
from fp8debug.program.matmuls.gemm import Gemm
from fp8debug.program.processes import in_step
from fp8debug.watch.stages import GemmCall

T = TypeVar("T")
FEW_SITES = 16  # compile sooner as a whole


def by_site(fn: Callable[..., T]) -> Callable[..., T]:
    """`fn(call, *arrays)` under a `jit` that sites of one kind share."""
    jitted = jax.jit(lambda kind, inputs, *rest: fn(GemmCall(kind.gemm, inputs), *rest), **_FIRST)

    def shared(call: GemmCall, *arrays: Any) -> T:
        gemm, eqn = call.gemm, call.gemm.matmul.eqn
        key = eqn.primitive, repr(eqn.params), gemm.side, *gemm.tensors.values()
        return jitted(_SiteKind(key, gemm), list(call.inputs), *arrays)

    return shared


def by_model(fn: Callable[..., T]) -> Callable[..., T]:
    """`fn(traced, *arrays)`, compiled. For one `traced`, the arrays must keep their types."""
    whole, programs = jax.jit(fn, **_FIRST), {}

    def run(traced: Traced, *arrays: Any) -> T:
        is_mapped = any(site.gemm.site.scope.within(Control.SHARDS) for site in traced.sites)
        if len(traced.sites) <= FEW_SITES or is_mapped:
            return whole(traced, *arrays)
        if traced not in programs:
            jaxpr, shapes = compat.traced(functools.partial(fn, traced), *arrays)
            programs[traced] = _needed(jaxpr), jax.tree.structure(shapes)
        jaxpr, tree = programs[traced]
        apply = lambda _, eqn, inputs: in_step(compat.bind(eqn, inputs))
        return tree.unflatten(walk(jaxpr, jax.tree.leaves(arrays), apply))

    return run


_FIRST: Any = {"static_argnums": 0}


@dataclasses.dataclass(frozen=True)
class _SiteKind:
    key: Hashable
    gemm: Gemm = dataclasses.field(compare=False)


def _needed(jaxpr: compat.Jaxpr) -> compat.Jaxpr:
    """Without the equations that no output depends on."""
    live, kept = set(map(id, jaxpr.jaxpr.outvars)), []
    for eqn in reversed(jaxpr.jaxpr.eqns):
        if eqn.effects or live.intersection(map(id, eqn.outvars)):
            live.update(map(id, eqn.invars))
            kept.append(eqn)
    return compat.closed(jaxpr.jaxpr.replace(eqns=kept[::-1]), jaxpr.consts)
