"""Writes a changed copy of a Hugging Face folder, one shard at a time, and whole or not at all."""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from fp8debug.checkpoints.source import CONFIG, INDEX, SINGLE, SourceFolder
from fp8debug.checkpoints.tensor_files import SAFETENSORS_TYPES, Stored
from fp8debug.files import stored

Tensors = dict[str, np.ndarray]
_KINDS = {np.dtype(dtype): kind for kind, dtype in SAFETENSORS_TYPES.items()}
# Tokenizers, templates, a model's own code and its licence. Weights in other formats stay behind.
_COPIED = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py", "LICENSE*", "NOTICE*")


def new_folder(path: str | os.PathLike[str], source: SourceFolder) -> Path:
    """Asked before the work, so as to refuse at once."""
    if not isinstance(folder := stored.locate(path), Path):
        raise ValueError(f"{path} is a URL. Export to a local folder, and upload that.")
    if (folder := folder.resolve()).is_relative_to(source.path.resolve()):
        raise ValueError(f"{path} is the source, or lies in it. Name a folder elsewhere.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{path} is not an empty folder. Name a new one, or remove it.")
    return folder


def write_folder(
    folder: Path,
    source: SourceFolder,
    config: Mapping[str, object],
    in_place_of: Callable[[Stored], Tensors],
) -> None:
    draft = folder.with_name(f".{uuid.uuid4().hex}.partial")
    draft.mkdir(parents=True)
    try:
        places, size, count = {}, 0, len(source.shards)
        for number, originals in enumerate(source.shards.values(), 1):
            file = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else SINGLE
            tensors = {name: x for each in originals for name, x in in_place_of(each).items()}
            size += _write_shard(draft / file, tensors)
            places |= dict.fromkeys(tensors, file)
            del tensors
        for file in (file for pattern in _COPIED for file in source.path.glob(pattern)):
            if file.is_file() and ".index." not in file.name:
                shutil.copyfile(file, draft / file.name)
        index = {"metadata": {"total_size": size}, "weight_map": places}
        for name, content in [(CONFIG, config), *[(INDEX, index)] * (count > 1)]:
            (draft / name).write_text(json.dumps(content, indent=2) + "\n")
        draft.replace(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_shard(path: Path, tensors: Tensors) -> int:
    """The library's own writer has no FP8 for NumPy. The widest go first, so all are aligned."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    ordered, end = sorted(tensors.items(), key=lambda item: -item[1].itemsize), 0
    for name, x in ordered:
        span = [end, end := end + x.nbytes]
        header[name] = {"dtype": _KINDS[x.dtype], "shape": x.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, x in ordered:
            file.write(x.tobytes())
    return end
