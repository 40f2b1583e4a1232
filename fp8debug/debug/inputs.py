"""Arguments for a replay: seeded random ones, and those that the guard saved.

A saved call is a safetensors file of each array's bytes, with a JSON index in its metadata. It
holds no pickle, so the arguments' structure comes from an example of them.
"""

import json
import os
import uuid
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.files import stored
from fp8debug.numerics.measures import Array
from fp8debug.program.ir.tracing import is_array, leaf_paths
from fp8debug.program.processes import devices_of, from_each_process, on_host, placed

T = TypeVar("T")

FORMAT, VERSION = "fp8debug-inputs", 1
_PLAIN = bool | int | float | str


def random_inputs(like: T, seed: int = 0, integers: tuple[int, int] | None = None) -> T:
    """Draws seeded random arguments like some example ones.

    Floats have the mean and spread of their example, and its sign if it has only one. Integers lie
    between the example's least and greatest, so that indices stay valid. For a `ShapeDtypeStruct`,
    floats are standard normal, and integers are 0 or 1.

    Args:
        like: A pytree of arrays and `ShapeDtypeStruct`s. Other leaves are kept.
        seed: The same seed gives the same values.
        integers: `(low, high)` for every integer array, with `high` left out.

    Returns:
        A pytree with the structure, shapes, dtypes and shardings of `like`.

    Example:
        >>> import jax, fp8debug as fd
        >>> ids = fd.random_inputs(jax.ShapeDtypeStruct((100,), "int32"), integers=(3, 5))
        >>> sorted(set(ids.tolist()))
        [3, 4]
    """
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"seed must be a whole number from 0 up, not {seed!r}.")
    if integers is not None and integers[0] >= integers[1]:
        raise ValueError(f"integers={integers} is empty; it is (low, high), with high left out.")
    leaves, tree = jax.tree.flatten(like)
    return tree.unflatten(
        _placed(_random(leaf, np.random.default_rng([seed, i]), integers), leaf)
        if is_array(leaf)
        else leaf
        for i, leaf in enumerate(leaves)
    )


def _random(like: Any, rng: np.random.Generator, integers: tuple[int, int] | None) -> Array:
    shape, dtype = like.shape, like.dtype
    if _is_key(like):
        data = jax.eval_shape(jax.random.key_data, like)
        bits = rng.integers(1 << 32, size=data.shape, dtype=np.uint32)
        return jax.random.wrap_key_data(bits, dtype=dtype)
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    is_type = isinstance(like, jax.ShapeDtypeStruct)
    example = np.empty(0, dtype) if is_type else np.asarray(on_host(like))
    if dtype == np.bool_:
        return rng.random(shape) < (example.mean() if example.size else 0.5)
    if dtype == np.uint32 and shape == (2,):  # as `jax.random.PRNGKey` makes
        return rng.integers(1 << 32, size=shape, dtype=np.uint32)
    if jnp.issubdtype(dtype, jnp.integer):
        seen = (int(example.min()), int(example.max()) + 1) if example.size else (0, 2)
        low, high = integers or seen
        if low < jnp.iinfo(dtype).min or high - 1 > jnp.iinfo(dtype).max:
            raise ValueError(f"integers={integers} does not fit an argument of dtype {dtype}.")
        return rng.integers(low, high, shape).astype(dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return (rng.standard_normal(shape) + 1j * rng.standard_normal(shape)).astype(dtype)
    return _random_floats(example.astype(np.float64), rng.standard_normal(shape), dtype)


def _random_floats(example: np.ndarray, noise: np.ndarray, dtype: np.dtype) -> np.ndarray:
    example, info = example[np.isfinite(example)], jnp.finfo(dtype)
    low, high = float(info.min), float(info.max)
    # A constant example, such as ones or zeros, tells its sign but not its spread.
    if example.size and example.std() > 0:
        noise = example.mean() + example.std() * noise
    if low > 0 or (example.size and example.min() >= 0):
        noise = abs(noise)
    elif example.size and example.max() <= 0:
        noise = -abs(noise)
    return np.asarray(np.clip(noise, low, high)).astype(dtype)


def _is_key(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _placed(array: Any, like: object) -> jax.Array:
    """On the example's mesh, if it has one and the shapes allow."""
    sharding = getattr(like, "sharding", None)
    if isinstance(sharding, jax.NamedSharding) and np.shape(array) == getattr(like, "shape", None):
        if _is_key(array):
            data = placed(np.asarray(jax.random.key_data(array)), sharding)
            return jax.random.wrap_key_data(data, dtype=array.dtype)
        return placed(np.asarray(array), sharding)
    return jnp.asarray(array)


def save_inputs(
    args: Sequence[object], folder: str | os.PathLike[str], stem: str
) -> stored.Location:
    """Writes a call's arguments to a new file in `folder`, whole or not at all.

    Of the processes that share the arrays, the first writes, and all learn how that went.
    """
    from safetensors.numpy import save

    index, tensors = [], {}
    args, devices = tuple(args), devices_of(args)
    is_writer = all(device.process_index >= jax.process_index() for device in devices)
    for path, leaf in zip(leaf_paths(args, "args"), jax.tree.leaves(args), strict=True):
        entry: dict[str, object] = {"path": path}
        if is_array(leaf):
            if _is_key(leaf):
                entry["key"], leaf = str(jax.random.key_impl(leaf)), jax.random.key_data(leaf)
            array = np.asarray(on_host(leaf))
            weak = getattr(leaf, "weak_type", False)
            entry |= {"dtype": array.dtype.name, "shape": array.shape, "weak": weak}
            if is_writer:
                tensors[str(len(index))] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        elif isinstance(leaf, _PLAIN):
            entry["value"] = leaf
        index.append(entry)
    metadata = {"format": FORMAT, "version": str(VERSION), "index": json.dumps(index)}
    name, problem = f"{stem}-{uuid.uuid4().hex[:8]}.safetensors", None
    if is_writer:
        try:
            name = stored.write_new(stored.locate(folder) / name, save(tensors, metadata)).name
        except Exception as error:  # The others are waiting, whatever it was.
            problem = str(error) or repr(error)
    name, problem = from_each_process((name, problem), devices)[0]
    if problem:
        raise OSError(problem)
    return stored.locate(folder) / name


def load_inputs(path: str | os.PathLike[str], like: Sequence[object]) -> tuple[Any, ...]:
    """Reads the arguments that `guard` saved, in any process.

    Args:
        path: The file, which is the `path` of the `NonFiniteError`.
        like: Example arguments, which give the structure and the shardings. Leaves that a file
            cannot hold, such as functions, come from here too.

    Returns:
        The failing call's arguments, bit for bit.

    Raises:
        ValueError: If the file is damaged, or its arguments have another structure.
    """
    from safetensors import SafetensorError, safe_open

    like = tuple(like)
    leaves, tree = jax.tree.flatten(like)
    try:
        with stored.on_disk(path) as local, safe_open(local, "numpy") as file:
            index = _index(path, file.metadata() or {})
            _check_paths(path, [e["path"] for e in index], leaf_paths(like, "args"))
            return tree.unflatten(
                _array(file.get_tensor(str(i)), entry, leaf)
                if "dtype" in entry
                else entry.get("value", leaf)
                for i, (entry, leaf) in enumerate(zip(index, leaves, strict=True))
            )
    except (SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged, or was not saved by fd.guard: {error}") from None


def _index(path: object, metadata: dict[str, str]) -> list[dict[str, Any]]:
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} is a safetensors file, but not one that fd.guard saved.")
    stored.check_version(path, "inputs", metadata["version"], VERSION)
    return json.loads(metadata["index"])


def _check_paths(path: object, saved: list[str], wanted: list[str]) -> None:
    if saved != wanted:
        lacks = [f"the file lacks {p}" for p in wanted if p not in saved]
        lacks += [f"the example lacks {p}" for p in saved if p not in wanted]
        how = "; ".join(lacks[:3]) or "their order differs"
        raise ValueError(
            f"{path} does not fit the example arguments: {how}. "
            "Give arguments with the structure of the guarded call's."
        )


def _array(data: np.ndarray, entry: dict[str, Any], like: object) -> jax.Array:
    array = data.view(jnp.dtype(entry["dtype"])).reshape(entry["shape"])
    if "key" in entry:
        return _placed(jax.random.wrap_key_data(jnp.asarray(array), impl=entry["key"]), like)
    if entry["weak"] and not array.ndim:
        return jnp.asarray(array.item())
    return _placed(array, like)
