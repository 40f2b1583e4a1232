"""Runs the inside of a `shard_map` one operation at a time.

Between operations each value is one global array, with a leading axis of shards for each
`shard_map` around it. Each operation is a small `shard_map` of its own, so collectives are real.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from fp8debug.compat import Eqn
from fp8debug.program.ir.walker import shard_axes

Function = Callable[..., Any]
# They change only a value's type, and here every value already varies over every axis.
RETYPES = {"pvary"}


def lift(fn: Function, maps: Sequence[Eqn]) -> Function:
    """Applies `fn` to each shard's part of its arguments."""
    for eqn in reversed(maps):
        each = jax.P(shard_axes(eqn))
        fn = _map(functools.partial(_on_one_shard, fn), eqn, each, each, eqn.params["check_vma"])
    return jax.jit(fn) if maps else fn


def split(eqn: Eqn, index: int) -> Function:
    """Turns an input of a `shard_map` into its stack of shards."""
    specs = eqn.params["in_specs"][index], jax.P(shard_axes(eqn))
    return jax.jit(_map(lambda part: part[None], eqn, *specs))


def assemble(eqn: Eqn, index: int) -> Function:
    """Turns a stack of shards into an output of a `shard_map`."""
    specs = jax.P(shard_axes(eqn)), eqn.params["out_specs"][index]
    return jax.jit(_map(lambda part: part[0], eqn, *specs))


def _on_one_shard(fn: Function, *parts: Any) -> Any:
    return jax.tree.map(lambda result: result[None], fn(*(part[0] for part in parts)))


def _map(fn: Function, eqn: Eqn, inputs: Any, outputs: Any, check: bool = False) -> Function:
    options = {"mesh": eqn.params["mesh"], "axis_names": eqn.params["newly_manual_axes"]}
    return jax.shard_map(fn, in_specs=inputs, out_specs=outputs, check_vma=check, **options)
