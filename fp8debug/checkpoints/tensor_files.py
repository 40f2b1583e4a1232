"""The tensors of one file, listed from its headers and read one at a time. Nothing is unpickled."""

import contextlib
import dataclasses
import functools
import json
import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np

FORMATS = "safetensors (a file, an index or a folder), .npz, .npy, Flax's msgpack, or Orbax"
_MAX_JSON_BYTES = 2**28
SAFETENSORS_TYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    # Words of packed codes, and E8M0 scales.
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32)},
}
_PLACEHOLDERS = ("PLACEHOLDER://", "AGGREGATED://")  # in an early Orbax tree, before a store's key
_STORES_ZEROS = "store_array_data_equal_to_fill_value"
_NAMELESS = "NumPy did not save the name of its type. Save it as safetensors"


@dataclasses.dataclass(frozen=True)
class Stored:
    """One tensor of a file."""

    name: str
    dtype: str  # NumPy's name for it, or else the file's own
    shape: tuple[int, ...] = ()
    load: Callable[[], np.ndarray] | None = None  # None for a type that is never read
    obstacle: str | None = None  # why it cannot be read, although it may hold floats

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.load is not None and self.dtype.startswith(("float", "bfloat"))

    @property
    def T(self) -> "Stored":
        """With its last two axes swapped, if it has two."""
        if len(self.shape) < 2 or not (load := self.load):
            return self
        shape = *self.shape[:-2], self.shape[-1], self.shape[-2]
        return dataclasses.replace(self, shape=shape, load=lambda: load().swapaxes(-1, -2))

    def read(self) -> np.ndarray:
        """Raises `MemoryError` if the system cannot hold it."""
        assert self.load is not None
        # TensorStore ends the process when it cannot allocate. Untouched memory costs nothing.
        np.empty(min(self.size * np.dtype(self.dtype).itemsize, 2**62), np.uint8)
        return self.load()


def _stored(
    name: str, dtype: np.dtype, shape: Sequence[int], load: Callable[[], np.ndarray]
) -> Stored:
    if dtype.hasobject:
        return Stored(name, "pickled objects", obstacle="unpickling would run its code")
    if dtype.name.startswith("void"):
        obstacle = "it is a table of records. Save each field alone" if dtype.names else _NAMELESS
        return Stored(name, dtype.str, obstacle=obstacle)
    if dtype.kind == "f" and dtype.itemsize > 8:
        return Stored(name, dtype.name, obstacle="it is wider than float64. Save it as float64")
    return Stored(name, dtype.name, tuple(shape), load)


@contextlib.contextmanager
def _damaged(what: object, *others: type[Exception]) -> Iterator[None]:
    faults = ValueError, KeyError, TypeError, AttributeError, EOFError, RuntimeError
    try:
        yield
    except (*faults, zipfile.BadZipFile, zlib.error, *others) as error:
        cause = str(error).partition(" [")[0][:300]  # TensorStore appends its source locations
        raise ValueError(
            f"{what} is truncated or damaged ({cause or 'it ends early'}). Copy or save it again."
        ) from None


def read_json(path: Path) -> Any:
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise ValueError(f"{path} is larger than the limit for JSON, {_MAX_JSON_BYTES:,} bytes.")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Mend it or copy it again.") from None


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def reader_for(path: Path) -> Callable[[Path], list[Stored]] | None:
    """The kind is told from the content."""
    head = _head(path)
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        return _npz
    if head.startswith(b"\x93NUMPY"):
        return _npy
    if head[8:9] == b"{" and 0 in head[:8]:
        return _safetensors
    is_map = len(head) > 8 and (0x81 <= head[0] <= 0x8F or head[0] in (0xDE, 0xDF))
    return _msgpack if is_map and not head.startswith((b"\x89PNG", b"\x89HDF")) else None


def tensors_of(path: Path) -> list[Stored]:
    """Checks what can be checked without keeping values."""
    if reader := reader_for(path):
        return reader(path)
    head = _head(path)
    if head.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if len(head) <= 8:
        raise ValueError(f"{path} is empty or truncated: it has {len(head)} bytes.")
    raise ValueError(f"{path} is not a checkpoint of a known kind: {FORMATS}.")


def _safetensors(path: Path) -> list[Stored]:
    """The library checks the header. Its reader has no FP8, and maps the file into memory."""
    from safetensors import SafetensorError, safe_open

    with _damaged(path, SafetensorError), safe_open(path, "numpy"), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()

    def listed(name: str, kind: str, shape: list[int], first: int, last: int) -> Stored:
        if kind not in SAFETENSORS_TYPES:
            obstacle = "that type is not read" if kind.startswith("F") else None
            return Stored(name, kind, tuple(shape), obstacle=obstacle)
        dtype = np.dtype(SAFETENSORS_TYPES[kind])

        def load() -> np.ndarray:
            with _damaged(path):
                raw = np.fromfile(path, np.uint8, last - first, offset=start + first)
                return raw.view(dtype).reshape(shape)

        return _stored(name, dtype, shape, load)

    header.pop("__metadata__", None)
    return [listed(name, e["dtype"], e["shape"], *e["data_offsets"]) for name, e in header.items()]


def _npy(path: Path) -> list[Stored]:
    return [_numpy_array(path.stem, path, path.stat().st_size, lambda: path.open("rb"))]


def _npz(path: Path) -> list[Stored]:
    with _damaged(path):
        archive = zipfile.ZipFile(path)  # closed when the last of its tensors is dropped
    if not all(member.endswith(".npy") for member in archive.namelist()):
        raise ValueError(
            f"{path} is a zip archive but no .npz file. If PyTorch wrote it, convert it to "
            "safetensors: reading it would run its pickled code."
        )
    return [
        _numpy_array(
            member.filename.removesuffix(".npy"),
            f"{member.filename} of {path}",
            member.file_size,
            functools.partial(archive.open, member),
        )
        for member in archive.infolist()
    ]


def _numpy_array(name: str, where: object, length: int, opened: Callable[[], IO[bytes]]) -> Stored:
    npy = np.lib.format
    with _damaged(where, SyntaxError, tokenize.TokenError), opened() as file:
        is_short = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
        try:
            shape, _, saved = read_header(file)
        except ValueError as error:
            if "not a valid dtype descriptor" not in str(error):
                raise
            return Stored(name, "(unnamed)", obstacle=_NAMELESS)  # as E5M2 is saved
        needed, held = math.prod(shape) * saved.itemsize, length - file.tell()
        if not saved.hasobject and not 0 <= needed <= held:
            raise ValueError(f"its shape {shape} needs {needed:,} bytes, and it holds {held:,}")
    # NumPy saves bfloat16 as two nameless bytes. One nameless byte could be any of the FP8 types.
    is_bfloat16 = saved == "V2"
    dtype = np.dtype(ml_dtypes.bfloat16) if is_bfloat16 else saved.newbyteorder("=")

    def load() -> np.ndarray:
        with _damaged(where), opened() as file:
            array = npy.read_array(file, allow_pickle=False)
        return array.view(dtype) if is_bfloat16 else array.astype(dtype, copy=False)

    return _stored(name, dtype, shape, load)


def _msgpack(path: Path) -> list[Stored]:
    """Flax restores whole trees, so it is handed the bytes of one leaf at a time."""
    import msgpack
    from flax.serialization import msgpack_restore

    def restore(start: int, end: int) -> object:
        with path.open("rb") as file:
            file.seek(start)
            return msgpack_restore(file.read(end - start))

    def load(start: int, end: int) -> np.ndarray:
        with _damaged(path):
            return np.asarray(restore(start, end))

    def count(read_header: Callable[[], int]) -> int | None:
        with contextlib.suppress(ValueError):  # Something else comes next, and is left unread.
            return read_header()

    def leaves(stream: msgpack.Unpacker, keys: tuple[str, ...]) -> Iterator[Stored]:
        start = stream.tell()
        if (items := count(stream.read_array_header)) is not None:
            for index in range(items):
                yield from leaves(stream, (*keys, str(index)))
            return
        if (items := count(stream.read_map_header)) is None:
            stream.skip()
        else:
            for _ in range(items):
                if (key := stream.unpack()) == "__msgpack_chunked_array__":  # one leaf, over 1 GiB
                    for _ in range(2 * items - 1):
                        stream.skip()
                    break
                yield from leaves(stream, (*keys, str(key)))
            else:
                return
        span, name = (start, stream.tell()), "/".join(keys)
        if isinstance(leaf := restore(*span), np.ndarray | np.generic | float):
            array = np.asarray(leaf)
            yield _stored(name, array.dtype, array.shape, functools.partial(load, *span))
        elif leaf is not None:
            is_placeholder = isinstance(leaf, str) and leaf.startswith(_PLACEHOLDERS)
            yield Stored(name, str(leaf) if is_placeholder else type(leaf).__name__)

    with _damaged(path, msgpack.UnpackException), path.open("rb") as file:
        stream = msgpack.Unpacker(file, max_buffer_size=0)  # 0 is the format's own limit
        tensors = list(leaves(stream, ()))
        if stream.tell() != path.stat().st_size:
            raise ValueError("other data follows its msgpack tree")
    return tensors


def is_orbax(folder: Path) -> bool:
    """Early releases wrote no _METADATA, but a msgpack tree with the keys of the large arrays."""
    if (folder / "_METADATA").is_file():
        return True
    tree = folder / "checkpoint"
    if not (tree.is_file() and reader_for(tree) is _msgpack):
        return False
    return any(leaf.dtype.startswith(_PLACEHOLDERS) for leaf in _msgpack(tree))


def orbax_tensors(folder: Path) -> list[Stored]:
    """Through TensorStore, in which Orbax keeps its arrays: Orbax itself restores whole trees."""
    import tensorstore

    has_metadata = (folder / "_METADATA").is_file()
    about = read_json(folder / "_METADATA") if has_metadata else {}
    # Early releases could also keep small arrays in that tree.
    tree = functools.cache(lambda: {leaf.name: leaf for leaf in _msgpack(folder / "checkpoint")})
    files = {"driver": "file", "path": f"{folder.absolute()}/"}

    def listed(name: str, key: str) -> Stored:
        if about.get("use_ocdbt", (folder / "manifest.ocdbt").exists()):
            store = {"driver": "ocdbt", "base": files, "path": key}
        else:
            store = {"driver": "file", "path": files["path"] + key}
        is_sparse = about.get("use_zarr3") and not about.get(_STORES_ZEROS)
        spec = {
            "driver": "zarr3" if about.get("use_zarr3") else "zarr",
            "kvstore": store,
            # Orbax once stored no chunk that was all zeros. Where it stores all, one may be lost.
            "fill_missing_data_reads": bool(is_sparse),
        }
        array = tensorstore.open(spec, open=True, read=True).result()

        def load() -> np.ndarray:
            with _damaged(f"{key} of {folder}"):
                return array.read().result()

        return _stored(name, array.dtype.numpy_dtype, array.shape, load)

    def from_tree(leaf: Stored) -> Stored:
        is_elsewhere = leaf.dtype.startswith(_PLACEHOLDERS)
        return listed(leaf.name, leaf.dtype.partition("://")[2]) if is_elsewhere else leaf

    tensors = []
    with _damaged(folder):
        if not has_metadata:
            return list(map(from_tree, tree().values()))
        for entry in about["tree_metadata"].values():
            keys, value = [str(k["key"]) for k in entry["key_metadata"]], entry["value_metadata"]
            name, is_in_tree = "/".join(keys), value.get("skip_deserialize")
            if value["value_type"] in ("jax.Array", "np.ndarray", "scalar"):
                tensors.append(tree()[name] if is_in_tree else listed(name, ".".join(keys)))
            elif not is_in_tree:  # which also marks None and empty containers
                tensors.append(Stored(name, value["value_type"]))
    return tensors
