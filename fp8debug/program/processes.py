"""Arrays that span processes.

Whatever reads one launches a program in all of them, so each must make the same calls in the same
order, and decide only by what all of them have read.
"""

import pickle
from collections.abc import Collection
from typing import Protocol, TypeGuard, TypeVar

import jax
import numpy as np
from jax.core import Tracer
from jax.experimental import multihost_utils

T = TypeVar("T")


class Device(Protocol):
    """`jax.Device`, which is no type that a checker knows."""

    id: int
    process_index: int


def spans_processes(array: object) -> TypeGuard[jax.Array]:
    if isinstance(array, Tracer) or not isinstance(array, jax.Array):
        return False
    return not array.is_fully_addressable


def in_step(results: list[T]) -> list[T]:
    """Waits for results that span processes or CPU devices, before the next operation is launched.

    XLA's CPU runtime can deadlock when many small programs with collectives are queued.
    """
    must_wait = any(spans_processes(x) or _spans_cpus(x) for x in results)
    return jax.block_until_ready(results) if must_wait else results


def _spans_cpus(value: object) -> bool:
    if not isinstance(value, jax.Array) or isinstance(value, Tracer):
        return False
    devices = value.sharding.device_set
    return len(devices) > 1 and next(iter(devices)).platform == "cpu"


def on_host(tree: T) -> T:
    """The tree with each array whole, in NumPy, in every process."""

    def whole(array: object) -> object:
        is_split = spans_processes(array) and not array.is_fully_replicated
        return multihost_utils.process_allgather(array, tiled=True) if is_split else array

    return jax.device_get(jax.tree.map(whole, tree))


def placed(array: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    """The inverse. `device_put` would compare the processes' copies, and refuse a NaN."""
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def devices_of(tree: object) -> set[Device]:
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return set().union(*(array.sharding.device_set for array in arrays))


def from_each_process(item: T, devices: Collection[Device]) -> list[T]:
    """The `item` of every process that has one of the devices, in order. All of those call it."""
    ordered = sorted(devices, key=lambda device: (device.process_index, device.id))
    one_each = list({device.process_index: device for device in ordered}.values())
    if len(one_each) < 2:
        return [item]
    mesh = jax.sharding.Mesh(np.array(one_each), "process")

    def stacked(row: np.ndarray) -> np.ndarray:
        shape, sharding = (mesh.size, *row.shape), jax.NamedSharding(mesh, jax.P("process"))
        rows = jax.make_array_from_callback(shape, sharding, lambda _: row[None])
        return np.asarray(on_host(rows))

    data = np.frombuffer(pickle.dumps(item), np.uint8)
    with jax.set_mesh(mesh):
        longest = stacked(np.array(data.size, np.uint32)).max()
        rows = stacked(np.pad(data, (0, longest - data.size)))
    return [pickle.loads(row.tobytes()) for row in rows]
