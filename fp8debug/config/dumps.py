"""Whole tensors in safetensors files: the hook behind `DumpTensors`, and its loader."""

import dataclasses
import inspect
import json
import os
import re

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.config.rules import hook_signature
from fp8debug.files import stored
from fp8debug.messages import printable
from fp8debug.numerics.host_copy import HostCopy
from fp8debug.numerics.quantized import QuantizedArray, on_host

VERSION = 1
_KEY = "fp8debug.dump"
_ORIENTATIONS = ("rowwise", "columnwise")
_COPY_ARRAYS = ("data", "scale_inv", "dequantized")


@dataclasses.dataclass(frozen=True, eq=False)
class Dump:
    """One tensor of one layer at one step. What was not saved is None."""

    layer: str
    tensor: str
    step: int | None
    high_precision: np.ndarray | None
    rowwise: QuantizedArray | None
    columnwise: QuantizedArray | None


@dataclasses.dataclass(frozen=True)
class DumpHook:
    log_dir: str
    high_precision: bool
    quantized: bool

    @property
    def __signature__(self) -> inspect.Signature:
        """Only what is saved, since whatever a hook names travels to the host."""
        copies = [f"{name}_quantized_tensor" for name in _ORIENTATIONS if self.quantized]
        return hook_signature(*["tensor"] * self.high_precision, *copies)

    def __call__(
        self,
        layer_name: str,
        tensor_name: str,
        iteration: int | None,
        tensor: np.ndarray | None = None,
        **copies: QuantizedArray | None,
    ) -> None:
        from safetensors.numpy import save

        arrays, recipes = {} if tensor is None else {"high_precision": tensor}, {}
        for name in _ORIENTATIONS:
            if (copy := copies.get(f"{name}_quantized_tensor")) is not None:
                values = copy.data, copy.scale_inv, copy.dequantize()
                arrays |= {f"{name}.{k}": v for k, v in zip(_COPY_ARRAYS, values, strict=True)}
                recipes[name] = repr(copy.recipe)
        arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        step = None if iteration is None else int(iteration)
        about = {"version": VERSION, "layer": layer_name, "tensor": tensor_name, "step": step}
        about |= {"recipes": recipes, "dtypes": {k: v.dtype.name for k, v in arrays.items()}}
        # The library's NumPy reader has no FP8 or FP4, so those are stored as bytes.
        raw = {k: v.view(np.uint8) if v.itemsize == 1 else v for k, v in arrays.items()}
        folder = stored.locate(self.log_dir) / "tensor_dumps" / f"rank_{jax.process_index()}"
        folder /= "iter_none" if step is None else f"iter_{step:06d}"
        safe_name = re.sub(r"[^A-Za-z0-9_@#+=-]", "_", layer_name)[-200:]
        content = save(raw, {_KEY: json.dumps(about)})
        try:
            # A step's later microbatches become `.1`, `.2` and so on.
            stored.write_new(folder / f"{safe_name}_{tensor_name}.safetensors", content)
        except OSError as error:
            what = f"{layer_name!r}, {tensor_name}, step {step}"
            raise OSError(f"Cannot write the dump of {what}: {error}") from error


def load_dump(path: str | os.PathLike[str]) -> Dump:
    """Reads one file that `DumpTensors` wrote.

    The file's metadata has one key, `fp8debug.dump`: JSON with `version` (1), `layer`, `tensor`,
    `step`, `recipes` and `dtypes`. Its arrays are `high_precision`, and `data`, `scale_inv` and
    `dequantized` after `rowwise.` or `columnwise.`. Codes of 8 bits or fewer take one `uint8` each.
    They are rounded to nearest, and on an unquantized layer are those of `Config.recipe`.

    Files are written whenever the records are read, and never overwritten: further ones of a step
    end in `.1.safetensors`, `.2.safetensors` and so on. A call without a step goes to `iter_none`.
    On several simulated CPU devices JAX can hang when steps that dump overlap, so call
    `jax.block_until_ready` on each step's result there.

    Args:
        path: A `.safetensors` file under `tensor_dumps`, or its URL.

    Returns:
        Its tensors, as NumPy arrays in their own dtypes.
    """
    from safetensors import SafetensorError, safe_open

    name = printable(os.fspath(path))
    if stored.locate(path).is_dir():
        raise ValueError(f"{name} is a folder. Pass one of the .safetensors files under it.")
    try:
        with stored.on_disk(path) as local, safe_open(local, "numpy") as file:
            about = json.loads((file.metadata() or {}).get(_KEY, "null"))
            if about is None:
                raise ValueError(f"{name} is a safetensors file that DumpTensors did not write.")
            stored.check_version(name, "dump", about["version"], VERSION)
            arrays = {k: file.get_tensor(k).view(jnp.dtype(v)) for k, v in about["dtypes"].items()}
    except SafetensorError as error:
        raise ValueError(f"{name} is truncated, or is not a safetensors file: {error}.") from None
    copies = {}
    for orientation, recipe in about["recipes"].items():
        data, scale_inv, values = (arrays[f"{orientation}.{k}"] for k in _COPY_ARRAYS)
        copies[orientation] = on_host(HostCopy(data, scale_inv, values=values), recipe, orientation)
    identity = about["layer"], about["tensor"], about["step"]
    return Dump(*identity, arrays.get("high_precision"), *map(copies.get, _ORIENTATIONS))
