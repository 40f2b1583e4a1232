"""A Hugging Face folder that a JAX model's weights came from, and which of its tensors is which.

Names say nothing of that, so tensors are paired by their values.
"""

import dataclasses
import functools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from fp8debug.checkpoints import limits
from fp8debug.checkpoints.folders import open_checkpoint
from fp8debug.checkpoints.tensor_files import Stored, read_json, tensors_of
from fp8debug.numerics.measures import Array

CONFIG, SINGLE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
HEAD = "lm_head"
_TABLE = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|shared|\w*embeddings?)$")
_PROBES = 8  # Each is one more coincidence that a wrong pairing would need.


def sketch(matrix: Array) -> Array:
    """A few signed sums of a float32 `[out, in]` matrix. Any other order of it gives others."""
    signs = np.random.RandomState(0).choice(np.array([-1, 1], "f"), (_PROBES, sum(matrix.shape)))
    rows = len(matrix)
    return ((matrix @ signs[:, rows:].T) * signs[:, :rows].T).sum(0)


@dataclasses.dataclass(frozen=True)
class SourceFolder:
    path: Path
    config: Mapping[str, Any]
    shards: Mapping[str, Sequence[Stored]]  # by the name of their file

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        path = Path(path).expanduser()
        has = lambda name: (path / name).is_file()
        if not (has(CONFIG) and (has(SINGLE) or has(INDEX))):
            raise FileNotFoundError(
                f"{path} is not a Hugging Face folder with {CONFIG}, and {SINGLE} or its index. "
                "huggingface_hub.snapshot_download gives one for a model's name."
            )
        config, files = read_json(path / CONFIG), [SINGLE]
        if not isinstance(config, dict):
            raise ValueError(f"{path / CONFIG} is not a model's config. Copy it again.")
        if config.get("quantization_config"):
            raise ValueError(f"{path} is quantized already. Start from the model it was made of.")
        if not has(SINGLE):  # transformers too prefers the single file.
            open_checkpoint(path / INDEX)  # It refuses an index that its shards do not bear out.
            files = sorted(set(read_json(path / INDEX)["weight_map"].values()))
        shards = {file: tensors_of(path / file) for file in files}
        if odd := [t for tensors in shards.values() for t in tensors if t.load is None]:
            raise ValueError(f"{odd[0].name} of {path} is {odd[0].dtype}, which cannot be copied.")
        return cls(path, config, shards)

    @functools.cached_property
    def tensors(self) -> dict[str, Stored]:
        return {tensor.name: tensor for tensors in self.shards.values() for tensor in tensors}

    @functools.cached_property
    def matrices(self) -> dict[str, Stored]:
        """By module. A head that is tied to the embedding table has that table here."""
        found = {
            name.removesuffix(".weight"): tensor
            for name, tensor in self.tensors.items()
            if name.endswith(".weight") and tensor.is_float and len(tensor.shape) == 2
        }
        tables = [found.pop(module) for module in [*found] if _TABLE.search(module)]
        is_decoder = "ForCausalLM" in str(self.config.get("architectures"))
        words = [table for table in tables if table.shape[0] == self.config.get("vocab_size")]
        is_tied = self.config.get("tie_word_embeddings", HEAD not in found)
        return found | ({HEAD: words[0]} if is_decoder and is_tied and len(words) == 1 else {})

    @property
    def has_tied_head(self) -> bool:
        return HEAD in self.matrices and self.matrices[HEAD].name != f"{HEAD}.weight"

    @functools.cached_property
    def _sketches(self) -> dict[str, np.ndarray]:
        return {k: np.asarray(sketch(t.read().astype("f"))) for k, t in self.matrices.items()}

    def module_of(self, shape: Sequence[int], own: Sequence[float]) -> str | None:
        """The one linear layer whose weight has this shape and sketch."""
        alike = (name for name, tensor in self.matrices.items() if tensor.shape == tuple(shape))
        gaps = sorted((np.linalg.norm(self._sketches[name] - own), name) for name in alike)
        near = [pair for pair in gaps if pair[0] <= limits.SAME_MATRIX * np.linalg.norm(own)]
        is_clear = len(near) == 1 or (near and near[1][0] > limits.CLEARLY_NEARER * near[0][0])
        return near[0][1] if is_clear else None

    def missing(self, arrays: Iterable[tuple[str, np.ndarray]]) -> list[str]:
        """Those whose values it does not hold, in any order, whole or as the slices of a stack."""

        @functools.cache
        def digests(dtype: np.dtype, size: int) -> set[int]:
            alike = (t for t in self.tensors.values() if t.is_float and t.size == size)
            return {_digest(tensor.read().astype(dtype, copy=False)) for tensor in alike}

        def holds(array: np.ndarray) -> bool:
            if (known := digests(array.dtype, array.size)) and _digest(array) in known:
                return True
            axes = range(array.ndim) if array.ndim > 1 else ()
            return any(all(map(holds, np.moveaxis(array, axis, 0))) for axis in axes)

        return [name for name, array in arrays if not holds(array)]


def _digest(array: np.ndarray) -> int:
    """The same for any order of the values."""
    bits = array.ravel("K").view(f"u{array.itemsize}").astype(np.uint32) * np.uint32(0x9E3779B1)
    bits ^= bits >> 15
    return int((bits * np.uint32(0x85EBCA77)).sum(dtype=np.uint64))
