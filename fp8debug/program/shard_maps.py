"""Runs the inside of a `shard_map` one operation at a time.

Between operations each value is one global array, with a leading axis of shards for each
`shard_map` around it. Each operation is a small `shard_map` of its own, so collectives are real.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax

from fp8debug.compat import Eqn
from fp8debug.program.ir.containers import shard_axes

T = TypeVar("T")
Rearrange = Callable[[jax.Array], jax.Array]
# They change only a value's type, and here every value already varies over every axis.
RETYPES = {"pvary"}


def lift(fn: Callable[..., T], maps: Sequence[Eqn]) -> Callable[..., T]:
    """Applies `fn` to each shard's part of its arguments."""
    for eqn in reversed(maps):
        each = jax.P(shard_axes(eqn))
        fn = _map(functools.partial(_on_one_shard, fn), eqn, each, each, eqn.params["check_vma"])
    return jax.jit(fn) if maps else fn


def split(eqn: Eqn, index: int) -> Rearrange:
    """Turns an input of a `shard_map` into its stack of shards."""
    specs = eqn.params["in_specs"][index], jax.P(shard_axes(eqn))
    return jax.jit(_map(lambda part: part[None], eqn, *specs))


def assemble(eqn: Eqn, index: int) -> Rearrange:
    """Turns a stack of shards into an output of a `shard_map`."""
    specs = jax.P(shard_axes(eqn)), eqn.params["out_specs"][index]
    return jax.jit(_map(lambda part: part[0], eqn, *specs))


def _on_one_shard(fn: Callable[..., T], *parts: jax.Array) -> T:
    return jax.tree.map(lambda result: result[None], fn(*(part[0] for part in parts)))


def _map(
    fn: Callable[..., T], eqn: Eqn, inputs: jax.P, outputs: jax.P, check: bool = False
) -> Callable[..., T]:
    options = {"mesh": eqn.params["mesh"], "axis_names": eqn.params["newly_manual_axes"]}
    return jax.shard_map(fn, in_specs=inputs, out_specs=outputs, check_vma=check, **options)
