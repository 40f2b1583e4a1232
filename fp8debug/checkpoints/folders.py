"""A checkpoint as a whole: its shards and subfolders, and whatever of it cannot be read."""

import collections
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fp8debug.checkpoints import tensor_files
from fp8debug.checkpoints.tensor_files import Stored

_READ = (".safetensors", ".npz", ".npy", ".msgpack")
_PICKLED = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".distcp")
_FOREIGN = (".gguf", ".h5", ".hdf5", ".keras", ".onnx", ".onnx_data", ".ot", ".tflite", ".nemo")
_UNFINISHED = (".incomplete", ".part", ".partial", ".crdownload", ".aria2")
_LARGER_THAN_A_TOKENIZER = 10**8  # bytes
_SHARD = re.compile(r"(?P<start>.*-)(?P<number>\d+)(?P<end>-of-(?P<count>\d+)\..+)")
_STEP = re.compile(r"(?P<prefix>.+_)?(?P<step>\d+)")


class LeftOut(NamedTuple):
    """Something that may hold weights, and was not checked."""

    name: str
    reason: str


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """The tensors of one model, by their names in its files. `Stored.name` adds which file."""

    folder: Path
    tensors: Mapping[str, Stored]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path
    models: tuple[StoredModel, ...]
    left_out: tuple[LeftOut, ...] = ()

    @property
    def is_one_shard(self) -> bool:
        """Whether it is a single file, named as one of several."""
        shard = _SHARD.fullmatch(self.path.name)
        return shard is not None and int(shard["count"]) > 1 and self.path.is_file()


class _Source(NamedTuple):
    """A file, a set of shards, or an Orbax item."""

    path: Path
    tensors: list[Stored]


def open_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Lists the tensors, and refuses a checkpoint with a shard that is missing or cut short."""
    text = os.fspath(path)
    path = Path(text).expanduser()
    if not (text and path.exists()):
        raise FileNotFoundError(
            f"There is no checkpoint at {text!r}. Give a local file or folder: one in a bucket or "
            "on a model hub must be downloaded first."
        )
    if not path.is_dir():
        tensors = _indexed(path)[0] if path.suffix == ".json" else tensor_files.tensors_of(path)
        return Checkpoint(path, (StoredModel(path.parent, _by_name(path, tensors)),))
    found = list(_walk(path, set()))
    sources = [item for item in found if isinstance(item, _Source)]
    left_out = tuple(item for item in found if isinstance(item, LeftOut))
    if not sources:
        raise ValueError(
            f"The folder {path} holds no checkpoint of a known kind: {tensor_files.FORMATS}."
            + "".join(f"\n  {name}: {reason}" for name, reason in left_out)
        )
    return Checkpoint(path, tuple(_models(sources)), left_out)


def _by_name(path: Path, tensors: Sequence[Stored], prefix: str = "") -> dict[str, Stored]:
    for name, count in collections.Counter(tensor.name for tensor in tensors).items():
        if count > 1:
            raise ValueError(f"{path} holds {name!r} {count} times. Scan its files one by one.")
    return {t.name: dataclasses.replace(t, name=prefix + t.name) for t in tensors}


def _models(sources: Sequence[_Source]) -> Iterator[StoredModel]:
    root = os.path.commonpath([source.path.absolute().parent for source in sources])
    folders = collections.defaultdict[Path, list[dict[str, Stored]]](list)
    for path, tensors in sources:
        place = path.absolute().relative_to(root).as_posix()
        if path.is_dir():
            prefix = f"{place}/"
        elif path.suffix == ".npy":  # Its one tensor bears the file's name already.
            prefix = place.removesuffix(path.name)
        else:
            prefix = f"{place}:"
        named = _by_name(path, tensors, prefix if len(sources) > 1 else "")
        folders[path if path.is_dir() else path.parent].append(named)
    for folder, files in folders.items():
        # Files that share no name are pieces of one model: a weight's scale may be in any of them.
        merged = {name: tensor for file in files for name, tensor in file.items()}
        is_one_model = len(merged) == sum(map(len, files))
        yield from (
            StoredModel(folder, tensors) for tensors in ([merged] if is_one_model else files)
        )


def _walk(folder: Path, seen: set[Path]) -> Iterator[_Source | LeftOut]:
    if folder.resolve() in seen:  # through a link
        return
    seen.add(folder.resolve())
    if ".orbax-checkpoint-tmp" in folder.name:
        yield LeftOut(str(folder), "Orbax has not finished saving it")
    elif tensor_files.is_orbax(folder):
        yield _Source(folder, tensor_files.orbax_tensors(folder))
    elif any((folder / name).exists() for name in ("manifest.ocdbt", ".zarray", "zarr.json")):
        yield LeftOut(str(folder), "it holds arrays, but not Orbax's _METADATA, which lists them")
    else:
        children = sorted(child for child in folder.iterdir() if not child.name.startswith("."))
        subfolders = [child for child in children if child.is_dir()]
        _refuse_several_steps(folder, subfolders)
        yield from _files([child for child in children if not child.is_dir()])
        for subfolder in subfolders:
            yield from _walk(subfolder, seen)


def _refuse_several_steps(folder: Path, subfolders: Sequence[Path]) -> None:
    steps = sorted(
        (int(match["step"]), path)
        for path in subfolders
        if (match := _STEP.fullmatch(path.name))
        and any([*path.glob("_*METADATA"), *path.glob("*/_METADATA")])
    )
    if len(steps) > 1:
        raise ValueError(
            f"{folder} holds {len(steps)} checkpoints. Name one, such as {steps[-1][1]}."
        )


def _files(files: Sequence[Path]) -> Iterator[_Source | LeftOut]:
    done = set[Path]()
    for index in files:
        if re.search(r"\.(safetensors|msgpack)\.index.*\.json$", index.name):
            tensors, shards = _indexed(index)
            done.update(shards)
            yield _Source(index, tensors)
    for file in files:
        if file in done:
            continue
        if file.suffix in _READ or _is_bare_checkpoint(file):
            shards = _numbered_shards(file)
            done.update(shards)
            yield _Source(
                file, [tensor for path in shards for tensor in tensor_files.tensors_of(path)]
            )
        elif reason := _why_unread(file):
            yield LeftOut(str(file), reason)


def _is_bare_checkpoint(file: Path) -> bool:
    """Such as Flax's `checkpoint_100`."""
    return not file.suffix and file.is_file() and tensor_files.reader_for(file) is not None


def _why_unread(file: Path) -> str | None:
    if file.suffix in _PICKLED and file.name != "training_args.bin":
        return "it may be pickled, and is not read. Convert it to safetensors"
    if file.suffix in _UNFINISHED:
        return "its download has not finished"
    is_large = file.is_file() and file.stat().st_size > _LARGER_THAN_A_TOKENIZER
    return "that kind of file is not read" if file.suffix in _FOREIGN or is_large else None


def _numbered_shards(file: Path) -> list[Path]:
    """All the files of the set that `file` begins, where no index lists them."""
    if not (shard := _SHARD.fullmatch(file.name)):
        return [file]
    count, first = int(shard["count"]), min(int(shard["number"]), 1)  # Some sets count from 0.
    shards = []
    for number in range(first, count + 1):
        path = file.with_name(f"{shard['start']}{number:0{len(shard['number'])}}{shard['end']}")
        if path.is_file():
            shards.append(path)
        elif number < first + count:
            raise ValueError(f"The shard {path}, one of {count}, is missing. Download it again.")
    return shards if file in shards else [file]


def _indexed(index: Path) -> tuple[list[Stored], list[Path]]:
    """The tensors of the shards that an index lists, and those shards."""
    content = tensor_files.read_json(index)
    files = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise ValueError(f"{index} is no index of safetensors shards: it has no weight_map.")
    shards = {file: index.parent / file for file in files.values()}
    if missing := [file for file, path in shards.items() if not path.is_file()]:
        others = f", with {len(missing) - 1} more" if missing[1:] else ""
        raise ValueError(
            f"The shard {missing[0]}, which {index} lists, is missing{others}. Download it again."
        )
    held = {file: tensor_files.tensors_of(path) for file, path in shards.items()}
    places = {(tensor.name, file) for file, tensors in held.items() for tensor in tensors}
    for name, file in files.items():
        if (name, file) not in places:
            raise ValueError(f"{index} says that {name!r} is in {file}, but it is not.")
    return [tensor for tensors in held.values() for tensor in tensors], list(shards.values())
