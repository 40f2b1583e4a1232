"""What the config beside a checkpoint says of its quantization."""

import dataclasses
import fnmatch
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fp8debug.checkpoints.layouts import ALL
from fp8debug.checkpoints.tensor_files import read_json
from pallas_kernels.tile import Block

Section = Mapping[str, Any]  # of a JSON file
FITTED_BIASES = "fitted_biases"  # the key under which an export lists those that centering made
# Each file, and for one that holds nothing else, the method that it is about.
_FILES = {
    "config.json": None,
    "hf_quant_config.json": None,
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


@dataclasses.dataclass(frozen=True)
class Declared:
    """Of one group of layers. None is whatever the config does not say."""

    block: Block | None = None
    bits: int | None = None
    has_input_scale: bool | None = None
    has_zero_points: bool | None = None
    has_groups: bool | None = None  # an index of each column's group, as act-order needs
    dialect: str | None = None  # Only a `WeightLayout` of this `dialect` may read it.
    names: tuple[re.Pattern[str], ...] = ()  # of the modules that the group names
    is_general: bool = True  # It applies by class, which a checkpoint does not record.


@dataclasses.dataclass(frozen=True)
class Declarations:
    path: Path
    method: str
    groups: tuple[Declared, ...]
    fitted_biases: frozenset[str]

    def of(self, module: str) -> Declared:
        """Where several groups may apply, only what they agree on."""
        named = [group for group in self.groups if any(n.match(module) for n in group.names)]
        groups = named or [group for group in self.groups if group.is_general]
        if len(groups) == 1:
            return groups[0]
        stated = {
            f.name: {getattr(g, f.name) for g in groups} for f in dataclasses.fields(Declared)
        }
        is_unclear = len(stated["dialect"]) > 1
        agreed = Declared(
            **{name: found.pop() for name, found in stated.items() if len(found) == 1}
        )
        return dataclasses.replace(agreed, dialect="several schemes") if is_unclear else agreed


def read_declarations(folder: Path) -> Declarations | None:
    for name, method in _FILES.items():
        if not (path := folder / name).is_file():
            continue
        config = read_json(path)
        try:
            if section := config if method else _section(config):
                method = str(section.get("quant_method") or method or "").strip().lower()
                biases = frozenset(section.get(FITTED_BIASES) or ())
                return Declarations(path, method, tuple(_groups(method, section)), biases)
        except (AttributeError, LookupError, TypeError, ValueError, re.error) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"The quantization config in {path} is not as its writers make it ({cause}). "
                "Mend it, or move it away to go by the tensors' shapes alone."
            ) from None
    return None


def _section(config: Section) -> Section | None:
    return (
        config.get("quantization_config")
        or (config.get("text_config") or {}).get("quantization_config")
        or config.get("compression_config")  # early compressed-tensors
        or config.get("quantization")  # ModelOpt's own file
    )


def _groups(method: str, section: Section) -> Iterator[Declared]:
    if groups := section.get("config_groups"):
        # A group may be just a preset's list of targets, which says nothing that is used here.
        yield from (_compressed(group) for group in groups.values() if not isinstance(group, list))
    elif method in ("gptq", "awq"):
        yield _gptq_or_awq(method, section)
        for pattern, changes in (section.get("dynamic") or {}).items():  # GPTQModel's
            if not pattern.startswith("-:"):
                group = _gptq_or_awq(method, {**section, **changes})
                yield _only_for(group, pattern.removeprefix("+:"))
    elif method == "quark":
        order = (section.get("export") or {}).get("pack_method") or "reorder"
        by_class = (section.get("layer_type_quant_config") or {}).values()
        yield from (_quark(layer, order) for layer in (section["global_quant_config"], *by_class))
        for pattern, layer in (section.get("layer_quant_config") or {}).items():
            yield _only_for(_quark(layer, order), fnmatch.translate(pattern))
    elif method == "bitsandbytes" or "bits" in section:  # Several use GPTQ's names in other ways.
        yield Declared(dialect=method or "a method with no name")
    elif (algorithm := section.get("quant_algo")) in ("NVFP4", "FP8"):
        block = _in_a_row("group_size", section, 16) if algorithm == "NVFP4" else None
        yield Declared(block, has_input_scale=True)
    else:
        scheme = section.get("activation_scheme")
        is_static = None if scheme is None else scheme == "static"
        yield Declared(_both_sides("weight_block_size", section), has_input_scale=is_static)


def _only_for(group: Declared, pattern: str) -> Declared:
    return dataclasses.replace(group, names=(re.compile(pattern),), is_general=False)


def _compressed(group: Section) -> Declared:
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    whole = {"tensor": (ALL, ALL), "channel": (1, ALL)}.get(weights.get("strategy", ""))
    targets = group.get("targets") or ["Linear"]
    patterns = [t[3:] if t.startswith("re:") else re.escape(t) + "$" for t in targets]
    return Declared(
        block=_both_sides("block_structure", weights) or _in_a_row("group_size", weights) or whole,
        bits=_bits("num_bits", weights),
        # NVFP4's "local" is dynamic for each block, under a stored scale for the tensor.
        has_input_scale=bool(inputs) and inputs.get("dynamic") in (None, False, "local"),
        has_zero_points=weights.get("symmetric") is False,
        has_groups=weights.get("actorder") in (True, "group"),
        names=tuple(map(re.compile, patterns)),
        is_general=any(target.isidentifier() and target[0].isupper() for target in targets),
    )


def _gptq_or_awq(method: str, section: Section) -> Declared:
    if method == "awq":
        dialect = f"awq {section.get('version') or section.get('format') or 'gemm'}"
    elif section.get("is_marlin_format"):
        dialect = "marlin"
    else:
        dialect = str(section.get("checkpoint_format") or section.get("format") or "gptq")
    block = _in_a_row("group_size", section) or _in_a_row("q_group_size", section)
    is_reordered = section.get("desc_act") is True and not section.get("static_groups")
    return Declared(
        block=block,
        bits=_bits("bits", section) or _bits("w_bit", section),
        has_groups=is_reordered and block != (1, ALL),
        dialect=dialect.strip().lower(),
    )


def _quark(layer: Section, order: str) -> Declared:
    weight, inputs = layer.get("weight") or {}, layer.get("input_tensors")
    if isinstance(weight, list):  # in stages, which only the tensors' names can tell apart
        return Declared()
    dtype, scheme = str(weight.get("dtype")), str(weight.get("qscheme"))
    whole = {"per_tensor": (ALL, ALL), "per_channel": (1, ALL)}.get(scheme)
    usual_axes = {"per_channel": ("0", "-2"), "per_group": ("1", "-1")}.get(scheme)
    dialect = None  # Its floats are stored as other libraries store them.
    if usual_axes and str(weight.get("ch_axis")) not in usual_axes:
        dialect = f"quark {scheme} along axis {weight.get('ch_axis')}"
    elif "int" in dtype:
        dialect = f"quark {dtype} {'per_group' if scheme == 'per_group' else 'per_channel'} {order}"
    bits = re.search(r"\d+", dtype)
    return Declared(
        block=whole or _both_sides("block_size", weight) or _in_a_row("group_size", weight),
        bits=int(bits[0]) if bits else None,
        has_input_scale=isinstance(inputs, dict) and inputs.get("is_dynamic") is False,
        has_zero_points="int" in dtype and weight.get("symmetric") is False,
        dialect=dialect,
    )


def _bits(field: str, section: Section) -> int | None:
    if (bits := section.get(field)) is not None and not _is_count(bits):
        raise ValueError(f"{field} is {bits!r}")
    return None if bits is None else int(float(bits))


def _in_a_row(field: str, section: Section, default: int | None = None) -> Block | None:
    if (size := section.get(field) if section.get(field) is not None else default) is None:
        return None
    return (1, ALL) if size in (-1, "-1") else block_of(field, 1, size)


def _both_sides(field: str, section: Section) -> Block | None:
    if (stated := section.get(field)) in (None, []):
        return None
    sides = stated.split("x") if isinstance(stated, str) else stated
    if not isinstance(sides, list) or len(sides) != 2:
        raise ValueError(f"{field} is {stated!r}, and should be [rows, columns]")
    return block_of(field, *sides)


def block_of(field: str, rows: float | str, columns: float | str) -> Block:
    if not (_is_count(rows) and _is_count(columns)):
        raise ValueError(f"{field} gives a block of {rows} by {columns}")
    return min(int(float(rows)), ALL), min(int(float(columns)), ALL)


def _is_count(value: object) -> bool:
    number = float(str(value)) if re.fullmatch(r"\s*\d+(\.0*)?\s*", str(value)) else 0
    return 1 <= number < math.inf
