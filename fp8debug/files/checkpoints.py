"""The tensors of a checkpoint, read one at a time, with no model code and no unpickling."""

import contextlib
import dataclasses
import functools
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

_FORMATS = "safetensors (a file, an index or a folder), .npz, or an Orbax folder"
_MAX_INDEX_BYTES = 2**28
_SAFETENSORS_FLOATS = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


@dataclasses.dataclass(frozen=True)
class Stored:
    """One tensor. `read` returns its values, or else the name of a type that cannot be read."""

    name: str
    read: Callable[[], np.ndarray | str]


@contextlib.contextmanager
def open_checkpoint(path: str | os.PathLike[str]) -> Iterator[list[Stored]]:
    """Checks what can be checked without reading values. The kind is told from the content."""
    path = Path(path)
    if path.is_dir():
        yield _folder(path)
        return
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"PK\3\4") or head.startswith(b"PK\5\6"):
        with _damaged(path), zipfile.ZipFile(path) as archive:
            members = archive.namelist()
        if not all(member.endswith(".npy") for member in members):
            raise ValueError(
                f"{path} is a zip archive but no .npz file. If PyTorch wrote it, convert it to "
                "safetensors: reading it would run its pickled code."
            )
        with zipfile.ZipFile(path) as archive:
            yield [Stored(m[:-4], functools.partial(_read_npy, archive, m)) for m in members]
    elif head[8:9] == b"{" and 0 in head[:8]:
        yield _safetensors(path)
    elif path.suffix == ".json":
        yield _sharded(path)
    elif head.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    elif len(head) <= 8:
        raise ValueError(f"{path} is empty or truncated: it has {len(head)} bytes.")
    else:
        raise ValueError(f"{path} is not a checkpoint of a known kind: {_FORMATS}.")


@contextlib.contextmanager
def _damaged(what: object, *others: type[Exception]) -> Iterator[None]:
    faults = ValueError, KeyError, TypeError, AttributeError, EOFError, RecursionError
    try:
        yield
    except (*faults, zipfile.BadZipFile, zlib.error, *others) as error:
        cause = str(error).partition(" [")[0][:300]  # TensorStore appends its source locations
        raise ValueError(
            f"{what} is truncated or damaged ({cause}). Copy or save it again."
        ) from None


def _folder(folder: Path) -> list[Stored]:
    if indexes := sorted(folder.glob("*.safetensors.index*.json")):
        return _sharded(_only(folder, indexes))
    if files := sorted(folder.glob("*.safetensors")):
        prefix = lambda file: f"{file.name}:" if len(files) > 1 else ""
        return [Stored(prefix(f) + t.name, t.read) for f in files for t in _safetensors(f)]
    if (folder / "_METADATA").is_file():
        return _orbax(folder, "")
    steps = [child for child in folder.iterdir() if child.name.isdecimal() and child.is_dir()]
    if steps:
        return _folder(_only(folder, sorted(steps, key=lambda step: int(step.name))))
    if items := sorted(file.parent for file in folder.glob("*/_METADATA")):
        return [t for item in items for t in _orbax(item, f"{item.name}/" * (len(items) > 1))]
    raise ValueError(f"The folder {folder} holds no checkpoint of a known kind: {_FORMATS}.")


def _only(folder: Path, candidates: list[Path]) -> Path:
    if len(candidates) > 1:
        raise ValueError(
            f"{folder} holds {len(candidates)} checkpoints. Name one, such as {candidates[-1]}."
        )
    return candidates[0]


def _safetensors(path: Path) -> list[Stored]:
    """The library checks the header. Its reader has no FP8, and maps the file into memory."""
    from safetensors import SafetensorError, safe_open

    with _damaged(path, SafetensorError), safe_open(path, "numpy"), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()

    def read(entry: dict[str, Any]) -> np.ndarray | str:
        if entry["dtype"] not in _SAFETENSORS_FLOATS:
            return entry["dtype"]
        first, last = entry["data_offsets"]
        with _damaged(path):
            raw = np.fromfile(path, np.uint8, last - first, offset=start + first)
            return raw.view(_SAFETENSORS_FLOATS[entry["dtype"]]).reshape(entry["shape"])

    header.pop("__metadata__", None)
    return [Stored(name, functools.partial(read, entry)) for name, entry in header.items()]


def _read_json(path: Path) -> Any:
    if path.stat().st_size > _MAX_INDEX_BYTES:
        raise ValueError(
            f"{path} is larger than the limit for an index, {_MAX_INDEX_BYTES:,} bytes."
        )
    with _damaged(path):
        return json.loads(path.read_bytes())


def _sharded(index: Path) -> list[Stored]:
    content = _read_json(index)
    files = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise ValueError(f"{index} is no index of safetensors shards: it has no weight_map.")
    shards = {}
    for file in dict.fromkeys(files.values()):
        if not (index.parent / file).is_file():
            raise ValueError(f"The shard {file}, which {index} lists, is missing.")
        shards[file] = {tensor.name: tensor for tensor in _safetensors(index.parent / file)}
    for name, file in files.items():
        if name not in shards[file]:
            raise ValueError(f"{index} says that {name!r} is in {file}, but it is not.")
    return [tensor for shard in shards.values() for tensor in shard.values()]


def _read_npy(archive: zipfile.ZipFile, member: str) -> np.ndarray | str:
    with _damaged(f"{member} of {archive.filename}"), archive.open(member) as file:
        if b"'|O'" in file.peek(128).partition(b"\n")[0]:  # pyright: ignore
            return "pickled objects"
        array = np.lib.format.read_array(file, allow_pickle=False)
    # NumPy saves bfloat16 as two nameless bytes. One nameless byte could be any of the FP8 types.
    if array.dtype == "V2":
        return array.view(ml_dtypes.bfloat16)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _orbax(folder: Path, prefix: str) -> list[Stored]:
    """Through TensorStore, in which Orbax keeps its arrays: Orbax itself restores whole trees."""
    import tensorstore

    about = _read_json(folder / "_METADATA")
    files = {"driver": "file", "path": f"{folder.absolute()}/"}
    is_database = about.get("use_ocdbt", (folder / "manifest.ocdbt").exists())

    def read(key: str) -> np.ndarray:
        if is_database:
            store = {"driver": "ocdbt", "base": files, "path": key}
        else:
            store = {"driver": "file", "path": files["path"] + key}
        spec = {
            "driver": "zarr3" if about.get("use_zarr3") else "zarr",
            "kvstore": store,
            "fill_missing_data_reads": False,  # or a lost chunk would read as zeros
        }
        with _damaged(f"{key} of {folder}"):
            return tensorstore.open(spec, open=True, read=True).result().read().result()

    tensors = []
    with _damaged(folder / "_METADATA"):
        for entry in about["tree_metadata"].values():
            keys, value = [str(k["key"]) for k in entry["key_metadata"]], entry["value_metadata"]
            name, kind = prefix + "/".join(keys), value["value_type"]
            if kind in ("jax.Array", "np.ndarray", "scalar"):
                tensors.append(Stored(name, functools.partial(read, ".".join(keys))))
            elif not value.get("skip_deserialize"):  # which marks None and empty containers
                tensors.append(Stored(name, functools.partial(str, kind)))
    return tensors
