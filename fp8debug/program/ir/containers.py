"""The one table of the primitives that hold other jaxprs.

A primitive that holds a jaxpr and is not in `CONTAINERS` is opaque, and its matmuls are listed as
skipped.
"""

import collections
import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray

from fp8debug import compat
from fp8debug.compat import Arrays, Eqn, Jaxpr
from fp8debug.numerics.rounding import straight_through

# The way to an equation: (equation, body) for each container on the way, then its own index.
Path = tuple[int, ...]
# Where a backward pass is a jaxpr of its own, its paths start with this.
BACKWARD_PASS = 2**62
# Pytrees that ride along to some equations and back. Their arrays have one more leading axis
# outside each scan or shard_map than inside.
Lanes = dict[Path, Any]
Ran = tuple[Arrays, Lanes]
RunBody = Callable[[int, Arrays, Lanes], Ran]  # runs the container's body of that number
Rebuild = Callable[[Eqn, RunBody, Arrays, Lanes], Ran]


class Control(enum.Enum):
    CALL = "runs its body once"
    CUSTOM = "runs its body once, and has a derivative of its own"
    BRANCH = "runs the body that its first input names"
    SCAN = "runs its body for each slice of the stacked inputs"
    WHILE = "runs its second body as long as its first says so"
    SHARDS = "runs its body on each shard"


@dataclasses.dataclass(frozen=True)
class InnerBody:
    """A container's jaxpr, and how its inputs and outputs bind."""

    jaxpr: Jaxpr
    inputs: Sequence[int]  # which of the container's inputs it takes
    carry: range = range(0)  # among its own inputs; the loop's first outputs feed them
    stacked: range = range(0)  # among its own inputs; a scan also stacks its other outputs
    is_test: bool = False  # its result steers a loop


@dataclasses.dataclass(frozen=True)
class Container:
    """A primitive that holds jaxprs: how they bind, and how to build it again around new ones."""

    control: Control
    bodies: Callable[[Eqn], list[InnerBody]]
    rebuild: Rebuild


def control_of(eqn: Eqn) -> Control | None:
    """None for an equation that is no container."""
    container = CONTAINERS.get(eqn.primitive.name)
    return container and container.control


def is_one_jit(eqns: Sequence[Eqn]) -> bool:
    return [eqn.primitive.name for eqn in eqns] == ["jit"]


def bodies(eqn: Eqn) -> list[Jaxpr]:
    """The jaxprs of an equation, in the order that a `Path` counts them."""
    if eqn.primitive.name not in CONTAINERS:
        return compat.inner_jaxprs(eqn)
    return [body.jaxpr for body in CONTAINERS[eqn.primitive.name].bodies(eqn)]


def equations(jaxpr: Jaxpr) -> Iterator[Eqn]:
    """Those of a jaxpr at any depth, opaque ones' included."""
    for eqn in jaxpr.eqns:
        yield eqn
        yield from inside(eqn)


def inside(eqn: Eqn) -> Iterator[Eqn]:
    return itertools.chain.from_iterable(map(equations, compat.inner_jaxprs(eqn)))


def _only_body(eqn: Eqn) -> list[InnerBody]:
    key = next(key for key in ("jaxpr", "call_jaxpr", "call", "fwd_jaxpr") if key in eqn.params)
    return [InnerBody(compat.closed(eqn.params[key]), range(len(eqn.invars)))]


def _branches(eqn: Eqn) -> list[InnerBody]:
    return [InnerBody(compat.closed(j), range(1, len(eqn.invars))) for j in eqn.params["branches"]]


def _scan_body(eqn: Eqn) -> list[InnerBody]:
    inputs = range(len(eqn.invars))
    consts, carry, _ = map(len, compat.scan_split(eqn, inputs))
    jaxpr = compat.closed(eqn.params["jaxpr"])
    return [InnerBody(jaxpr, inputs, inputs[consts : consts + carry], inputs[consts + carry :])]


def _while_bodies(eqn: Eqn) -> list[InnerBody]:
    tested, consts, carry = compat.while_split(eqn, range(len(eqn.invars)))

    def body(name: str, own: list[int], is_test: bool) -> InnerBody:
        carried = range(len(own), len(own) + len(carry))
        return InnerBody(compat.closed(eqn.params[name]), own + carry, carried, is_test=is_test)

    return [body("cond_jaxpr", tested, True), body("body_jaxpr", consts, False)]


def _pinned(x: jax.Array, sharding: object) -> jax.Array:
    if isinstance(sharding, jax.NamedSharding) and sharding.mesh.are_all_axes_explicit:
        return jax.sharding.reshard(x, sharding)  # There, a constraint only asserts.
    is_given = isinstance(sharding, jax.sharding.Sharding)
    return lax.with_sharding_constraint(x, sharding) if is_given else x


def _rebuild_jit(eqn: Eqn, run: RunBody, inputs: Arrays, lanes: Lanes) -> Ran:
    def pin(values: Arrays, shardings: Sequence[object]) -> Arrays:
        return [_pinned(x, sharding) for x, sharding in zip(values, shardings, strict=True)]

    outputs, lanes = run(0, pin(inputs, eqn.params["in_shardings"]), lanes)
    return pin(outputs, eqn.params["out_shardings"]), lanes


def _rebuild_call(eqn: Eqn, run: RunBody, inputs: Arrays, lanes: Lanes) -> Ran:
    return run(0, inputs, lanes)


def _rebuild_custom(eqn: Eqn, run: RunBody, inputs: Arrays, lanes: Lanes) -> Ran:
    """The values are the new body's, and the derivative is the user's rule."""
    outputs, lanes = run(0, lax.stop_gradient(inputs), lanes)
    # The rule takes only the dtypes that it was traced in.
    own = compat.bind(eqn, list(map(_in_dtype_of, inputs, (atom.aval for atom in eqn.invars))))
    return list(map(straight_through, map(_in_dtype_of, own, outputs), outputs)), lanes


def _in_dtype_of(array: jax.Array, other: jax.Array | ShapedArray) -> jax.Array:
    is_alike = jax.typeof(array).dtype == getattr(other, "dtype", jax.typeof(array).dtype)
    return array if is_alike else lax.convert_element_type(array, other.dtype)


def _rebuild_remat(eqn: Eqn, run: RunBody, inputs: Arrays, lanes: Lanes) -> Ran:
    apart = eqn.params["prevent_cse"]
    if eqn.params["differentiated"]:  # Without a barrier, XLA would reuse the first computation.
        flags = apart if isinstance(apart, tuple) else [apart] * len(inputs)
        alike = collections.defaultdict(dict)  # A barrier makes all its values vary alike.
        for i in itertools.compress(range(len(inputs)), flags):
            alike[compat.varying_axes(jax.typeof(inputs[i]))][i] = inputs[i]
        held = collections.ChainMap(*map(lax.optimization_barrier, alike.values()))
        inputs = [held.get(i, x) for i, x in enumerate(inputs)]
    options = {"policy": eqn.params["policy"], "prevent_cse": bool(apart)}
    return jax.checkpoint(lambda *args: run(0, *args), **options)(inputs, lanes)


def _rebuild_while(eqn: Eqn, run: RunBody, inputs: Arrays, lanes: Lanes) -> Ran:
    tested, consts, init = compat.while_split(eqn, inputs)

    def goes_on(state: Ran) -> jax.Array:
        return run(0, tested + state[0], state[1])[0][0]

    def iteration(state: Ran) -> Ran:
        carry, lanes = run(1, consts + state[0], state[1])
        if not is_batched(eqn):
            return carry, lanes
        # Under vmap the loop runs until all examples are done, and the others keep their carry.
        active = goes_on(state)
        spread = lambda x: lax.broadcast_in_dim(active, x.shape, range(active.ndim))
        return [lax.select(spread(a), a, b) for a, b in zip(carry, state[0], strict=True)], lanes

    return lax.while_loop(lambda state: jnp.any(goes_on(state)), iteration, (init, lanes))


def is_batched(loop: Eqn) -> bool:
    """Whether `vmap` gave a while loop one test for each example."""
    return bool(loop.params["cond_jaxpr"].out_avals[0].shape)


def _rebuild_scan(eqn: Eqn, run: RunBody, inputs: Arrays, lanes: Lanes) -> Ran:
    consts, init, stacked = compat.scan_split(eqn, inputs)

    def iteration(carry: Arrays, sliced: Ran) -> tuple[Arrays, Ran]:
        outputs, lanes = run(0, consts + carry + sliced[0], sliced[1])
        return outputs[: len(init)], (outputs[len(init) :], lanes)

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, (outputs, lanes) = lax.scan(iteration, init, (stacked, lanes), **options)
    return carry + outputs, lanes


def _rebuild_cond(eqn: Eqn, run: RunBody, inputs: Arrays, lanes: Lanes) -> Ran:
    branches = [lambda *args, i=i: run(i, *args) for i in range(len(eqn.params["branches"]))]
    if platforms := eqn.params.get("branches_platforms"):
        named = {p: b for b, names in zip(branches, platforms, strict=True) for p in names or ()}
        default = branches[platforms.index(None)] if None in platforms else None
        return lax.platform_dependent(inputs[1:], lanes, default=default, **named)
    return lax.switch(inputs[0], branches, inputs[1:], lanes)


def _rebuild_shard_map(eqn: Eqn, run: RunBody, inputs: Arrays, lanes: Lanes) -> Ran:
    params = eqn.params

    def shard(inputs: Arrays, lanes: Lanes) -> Ran:
        outputs, lanes = run(0, inputs, jax.tree.map(lambda lane: lane[0], lanes))
        return outputs, jax.tree.map(lambda lane: lane[None], lanes)

    each, mesh = jax.P(shard_axes(eqn)), params["mesh"]
    if explicit := tuple(axis for axis in shard_axes(eqn) if axis in mesh.explicit_axes):
        # `in_specs` does not split along such axes, but checks that it has been done.
        lanes = jax.sharding.reshard(lanes, jax.NamedSharding(mesh, jax.P(explicit)))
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


def split_axes(eqn: Eqn, spec: jax.P) -> list[tuple[int, str]]:
    """(an array's axis, a mesh axis) for each split that one of a `shard_map`'s specs makes."""
    pairs = ((axis, name) for axis, entry in enumerate(spec) for name in jax.tree.leaves(entry))
    return [(axis, name) for axis, name in pairs if name in shard_axes(eqn)]


CONTAINERS: dict[str, Container] = {
    "jit": Container(Control.CALL, _only_body, _rebuild_jit),
    "closed_call": Container(Control.CALL, _only_body, _rebuild_call),
    "eval_jaxpr": Container(Control.CALL, _only_body, _rebuild_call),
    "custom_vmap_call": Container(Control.CALL, _only_body, _rebuild_call),
    "remat_opt": Container(Control.CALL, _only_body, _rebuild_call),  # a custom VJP's forward rule
    "remat2": Container(Control.CALL, _only_body, _rebuild_remat),
    "custom_jvp_call": Container(Control.CUSTOM, _only_body, _rebuild_custom),
    "custom_vjp_call": Container(Control.CUSTOM, _only_body, _rebuild_custom),
    "cond": Container(Control.BRANCH, _branches, _rebuild_cond),
    "scan": Container(Control.SCAN, _scan_body, _rebuild_scan),
    "while": Container(Control.WHILE, _while_bodies, _rebuild_while),
    "shard_map": Container(Control.SHARDS, _only_body, _rebuild_shard_map),
}
