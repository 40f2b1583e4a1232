"""The one jaxpr walker, and the one table of the primitives that hold other jaxprs.

`walk` is indifferent to what flows through it: arrays, tracers or facts about them. A primitive
that holds a jaxpr and is not in `CONTAINERS` is opaque, and its matmuls are listed as skipped.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax

from fp8debug import compat
from fp8debug.compat import Eqn, Jaxpr

T = TypeVar("T")

# The way to an equation: (equation, body) for each container on the way, then its own index.
Path = tuple[int, ...]
# Runs body number `i` of a container: (i, inputs, lanes) -> (outputs, lanes). The lanes are a
# pytree that rides along, with one more leading axis outside each loop or shard_map than inside.
RunBody = Callable[[int, list[Any], Any], tuple[list[Any], Any]]
Rebuild = Callable[[Eqn, RunBody, list[Any], Any], tuple[list[Any], Any]]


def walk(
    jaxpr: Jaxpr,
    inputs: Sequence[T],
    visit: Callable[[int, Eqn, list[T]], Sequence[T]],
    constant: Callable[[Any], T] = lambda value: value,
) -> list[T]:
    """Calls `visit(index, eqn, inputs)` on each equation, and drops values after their last use."""
    body = jaxpr.jaxpr
    values = dict(zip(body.constvars, map(constant, jaxpr.consts), strict=True))
    values.update(zip(body.invars, inputs, strict=True))
    variables = lambda atoms: [atom for atom in atoms if not isinstance(atom, compat.Literal)]
    last_use = {var: i for i, eqn in enumerate(body.eqns) for var in variables(eqn.invars)}
    last_use.update(dict.fromkeys(variables(body.outvars), len(body.eqns)))

    def read(atom: Any) -> T:
        return constant(atom.val) if isinstance(atom, compat.Literal) else values[atom]

    for index, eqn in enumerate(body.eqns):
        with compat.context_of(eqn):
            outputs = visit(index, eqn, [read(atom) for atom in eqn.invars])
        values.update(zip(eqn.outvars, outputs, strict=True))
        for var in variables([*eqn.invars, *eqn.outvars]):
            if last_use.get(var, index) == index:
                values.pop(var, None)
    return [read(atom) for atom in body.outvars]


@dataclasses.dataclass(frozen=True)
class Container:
    """A primitive that holds jaxprs: where they are, and how to build it again around new ones."""

    params: tuple[str, ...]
    rebuild: Rebuild | None = None
    why_not: str = ""  # why nothing inside it can be tapped, when it cannot be rebuilt


def bodies(eqn: Eqn) -> list[Jaxpr]:
    """The jaxprs of a container, in the order that a `Path` counts them."""
    if eqn.primitive.name not in CONTAINERS:
        return compat.inner_jaxprs(eqn)
    held = [eqn.params[name] for name in CONTAINERS[eqn.primitive.name].params]
    return [compat.closed(j) for item in held for j in (item if type(item) is tuple else [item])]


def _rebuild_jit(eqn: Eqn, run: RunBody, inputs: list[Any], lanes: Any) -> tuple[list[Any], Any]:
    def pin(values: list[Any], shardings: Sequence[Any]) -> list[Any]:
        return [
            lax.with_sharding_constraint(x, s) if isinstance(s, jax.sharding.Sharding) else x
            for x, s in zip(values, shardings, strict=True)
        ]

    outputs, lanes = run(0, pin(inputs, eqn.params["in_shardings"]), lanes)
    return pin(outputs, eqn.params["out_shardings"]), lanes


def _rebuild_call(eqn: Eqn, run: RunBody, inputs: list[Any], lanes: Any) -> tuple[list[Any], Any]:
    return run(0, inputs, lanes)


def _rebuild_remat(eqn: Eqn, run: RunBody, inputs: list[Any], lanes: Any) -> tuple[list[Any], Any]:
    options = {"policy": eqn.params["policy"], "prevent_cse": bool(eqn.params["prevent_cse"])}
    return jax.checkpoint(lambda *args: run(0, *args), **options)(inputs, lanes)


def _rebuild_scan(eqn: Eqn, run: RunBody, inputs: list[Any], lanes: Any) -> tuple[list[Any], Any]:
    consts, init, stacked = compat.scan_split(eqn, inputs)

    def iteration(carry: list[Any], sliced: tuple[list[Any], Any]) -> tuple[list[Any], Any]:
        outputs, lanes = run(0, consts + carry + sliced[0], sliced[1])
        return outputs[: len(init)], (outputs[len(init) :], lanes)

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, (outputs, lanes) = lax.scan(iteration, init, (stacked, lanes), **options)
    return carry + outputs, lanes


def _rebuild_cond(eqn: Eqn, run: RunBody, inputs: list[Any], lanes: Any) -> tuple[list[Any], Any]:
    branches = [lambda *args, i=i: run(i, *args) for i in range(len(eqn.params["branches"]))]
    if platforms := eqn.params.get("branches_platforms"):
        named = {p: b for b, names in zip(branches, platforms, strict=True) for p in names or ()}
        default = branches[platforms.index(None)] if None in platforms else None
        return lax.platform_dependent(inputs[1:], lanes, default=default, **named)
    return lax.switch(inputs[0], branches, inputs[1:], lanes)


def _rebuild_shard_map(
    eqn: Eqn, run: RunBody, inputs: list[Any], lanes: Any
) -> tuple[list[Any], Any]:
    params = eqn.params

    def shard(inputs: list[Any], lanes: Any) -> tuple[list[Any], Any]:
        outputs, lanes = run(0, inputs, jax.tree.map(lambda lane: lane[0], lanes))
        return outputs, jax.tree.map(lambda lane: lane[None], lanes)

    each = jax.P(shard_axes(eqn))
    return jax.shard_map(
        shard,
        mesh=params["mesh"],
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
        in_specs=(list(params["in_specs"]), each),
        out_specs=(list(params["out_specs"]), each),
    )(inputs, lanes)


def shard_axes(eqn: Eqn) -> tuple[str, ...]:
    """The axes that a `shard_map` makes manual, in the mesh's order."""
    return tuple(a for a in eqn.params["mesh"].axis_names if a in eqn.params["newly_manual_axes"])


IN_CUSTOM_RULE = "it is inside a function with a custom derivative, which must not be inlined"
CONTAINERS: dict[str, Container] = {
    "jit": Container(("jaxpr",), _rebuild_jit),
    "closed_call": Container(("call_jaxpr",), _rebuild_call),
    "remat2": Container(("jaxpr",), _rebuild_remat),
    "scan": Container(("jaxpr",), _rebuild_scan),
    "cond": Container(("branches",), _rebuild_cond),
    "shard_map": Container(("jaxpr",), _rebuild_shard_map),
    "while": Container(
        ("cond_jaxpr", "body_jaxpr"),
        why_not="it is inside a while loop, whose length is unknown; use lax.scan",
    ),
    "custom_jvp_call": Container(("call_jaxpr",), why_not=IN_CUSTOM_RULE),
    "custom_vjp_call": Container(("call_jaxpr",), why_not=IN_CUSTOM_RULE),
}
