"""What the `config.json` beside a checkpoint says of its quantization."""

import dataclasses
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fp8debug.checkpoints.layouts import ALL
from fp8debug.checkpoints.tensor_files import read_json
from pallas_kernels.tile import Block


@dataclasses.dataclass(frozen=True)
class Declared:
    """Of one group of layers. None is whatever the config does not say."""

    block: Block | None = None
    bits: int | None = None
    has_input_scale: bool | None = None
    names: tuple[re.Pattern[str], ...] = ()  # of the modules that the group names
    is_general: bool = True  # It applies by class, which a checkpoint does not record.


@dataclasses.dataclass(frozen=True)
class Declarations:
    path: Path
    groups: tuple[Declared, ...]

    def of(self, module: str) -> Declared:
        named = [group for group in self.groups if any(n.match(module) for n in group.names)]
        groups = named or [group for group in self.groups if group.is_general]
        return groups[0] if len(groups) == 1 else Declared()


def read_declarations(folder: Path) -> Declarations | None:
    for path in (folder / "config.json", folder / "hf_quant_config.json"):
        if not path.is_file():
            continue
        config = read_json(path)
        try:
            if section := _section(config):
                return Declarations(path, _groups(section))
        except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
            raise ValueError(
                f"The quantization config in {path} is not as its writers make it ({error!r}). "
                "Mend it, or move it away to go by the tensors' shapes alone."
            ) from None
    return None


def _section(config: Mapping[str, Any]) -> Mapping[str, Any] | None:
    return (
        config.get("quantization_config")
        or (config.get("text_config") or {}).get("quantization_config")
        or config.get("compression_config")  # early compressed-tensors
        or config.get("quantization")  # ModelOpt's own file
    )


def _groups(section: Mapping[str, Any]) -> tuple[Declared, ...]:
    if groups := section.get("config_groups"):
        # A group may be just a preset's list of targets, which says nothing that is used here.
        return tuple(_group(group) for group in groups.values() if not isinstance(group, list))
    if (algorithm := section.get("quant_algo")) in ("NVFP4", "FP8"):
        block = (
            _block("group_size", 1, section.get("group_size") or 16)
            if algorithm == "NVFP4"
            else None
        )
        return (Declared(block, has_input_scale=True),)
    block, scheme = section.get("weight_block_size"), section.get("activation_scheme")
    is_static = None if scheme is None else scheme == "static"
    return (
        Declared(_block("weight_block_size", *block) if block else None, has_input_scale=is_static),
    )


def _group(group: Mapping[str, Any]) -> Declared:
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    if structure := weights.get("block_structure"):
        block = _block(
            "block_structure", *(structure.split("x") if isinstance(structure, str) else structure)
        )
    elif (size := weights.get("group_size")) not in (None, -1):
        block = _block("group_size", 1, size)
    else:
        block = {"tensor": (ALL, ALL), "channel": (1, ALL)}.get(weights.get("strategy", ""))
    targets = group.get("targets") or ["Linear"]
    patterns = [t[3:] if t.startswith("re:") else re.escape(t) + "$" for t in targets]
    return Declared(
        block=block,
        bits=int(weights.get("num_bits") or 0) or None,
        # NVFP4's "local" is dynamic for each block, under a stored scale for the tensor.
        has_input_scale=bool(inputs) and inputs.get("dynamic") in (None, False, "local"),
        names=tuple(map(re.compile, patterns)),
        is_general=any(target.isidentifier() and target[0].isupper() for target in targets),
    )


def _block(field: str, rows: int | str, columns: int | str) -> Block:
    if not all(1 <= float(side) < math.inf for side in (rows, columns)):
        raise ValueError(f"{field} gives a block of {rows} by {columns}")
    return int(rows), int(columns)
