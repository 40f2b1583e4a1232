"""Sorts a model's tensors into weights and scales, from their names, types and shapes."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fp8debug.checkpoints import bitsandbytes, layouts
from fp8debug.checkpoints.declared import Declarations, Declared, read_declarations
from fp8debug.checkpoints.folders import LeftOut, StoredModel
from fp8debug.checkpoints.layouts import E8M0, FP8_TYPES, WeightLayout
from fp8debug.checkpoints.stored_weight import StoredWeight
from fp8debug.checkpoints.tensor_files import Stored
from fp8debug.messages import typed

_WEIGHT_SCALE = re.compile(
    r"(?P<weight>.*weight)(_scale|_scale_inv|_scale_2|_global_scale|\.(nested_)?absmax)"
)
_ALWAYS_A_SCALE = re.compile(r".*(_scale_inv|kernel_scale|output_grad_scale)")
# In a model that is not quantized, a name such as these may be a learnt parameter.
_OTHER_SCALE = re.compile(
    r"(.*[._/])?(input|output|activation|pre_quant|prob|[qkv]|kv)_(global_)?scale"
)
_AUXILIARY = re.compile(r".*(zero_point|g_idx|weight_shape|qzeros|weight\.(nested_)?quant_map)")
_CONV1D = re.compile(r"(^|\.)(c_attn|q_attn|c_fc|c_proj)\.weight$")  # GPT-2's, stored `[in, out]`
_STACK = re.compile(r".*?layers[./](?!\d)")  # Scanned layers have no numbers.
_MARK_OF_QUANTIZATION = re.compile(r"scale|absmax|codebook|g_idx|scb", re.IGNORECASE)
# Names that other libraries give to codes, whatever type those are labelled with,
_ALWAYS_CODES = re.compile(r"q_?weight|weight_packed|W_q|qvalue")
# and names under which a module holds its only weight.
_ALONE = re.compile(rf"{_ALWAYS_CODES.pattern}|weight|kernel|blocks|codes|trellis|B|\w*_q?data")
_WORDS = ("int8", "uint8", "int16", "uint16", "int32", "uint32")


class Contents(NamedTuple):
    """Every tensor of a model is in one of these lists, or belongs to a weight."""

    weights: list[StoredWeight]
    scales: list[Stored]  # that are checked alone, such as those of a KV cache
    orphans: list[Stored]  # scales of a weight that is not there
    skipped: list[Stored]
    left_out: list[LeftOut]  # those of `skipped` that may be weights
    config: Declarations | None


def split(key: str) -> tuple[str, str]:
    """A name's module, with its last separator, and the rest."""
    start = max(key.rfind("."), key.rfind("/")) + 1
    return key[:start], key[start:]


def contents_of(model: StoredModel) -> Contents:
    tensors = model.tensors
    modules = collections.defaultdict[str, list[str]](list)
    for key in tensors:
        modules[split(key)[0]].append(key)
    may_be_quantized = any(
        _may_be_codes(x) or _OTHER_SCALE.fullmatch(k) for k, x in tensors.items()
    )
    config = read_declarations(model.folder) if may_be_quantized else None
    marks = {key: _marks(key, modules[split(key)[0]], tensors) for key in tensors}
    quantized, unknown = _quantized(tensors, marks, config)
    claimed = {tensor.name for weight in quantized for tensor in weight.tensors}
    rest = {key: tensor for key, tensor in tensors.items() if tensor.name not in claimed}
    unknown = {key: reason for key, reason in unknown.items() if key in rest}
    unread = {*unknown, *(mark for key in unknown for mark in marks[key])}
    is_quantized = bool(quantized or unknown or config) or any(map(_is_surely_a_scale, tensors))
    in_use = {weight.layout for weight in quantized}

    found = Contents(quantized, [], [], [], [], config)
    for key, tensor in rest.items():
        is_scale = _is_surely_a_scale(key) or (is_quantized and _OTHER_SCALE.fullmatch(key))
        if key not in unread and _is_orphan(key, tensors, in_use):
            found.orphans.append(tensor)
        elif key in unread or not tensor.is_float or _AUXILIARY.fullmatch(key):
            found.skipped.append(tensor)
        elif is_scale or tensor.dtype == "float8_e8m0fnu":
            found.scales.append(tensor)
        else:
            bias = tensors.get(re.sub(r"(kernel|weight)(?=([./]value)?$)", "bias", key))
            bias_shape = bias.shape if bias and bias is not tensor else None
            idle = tensors.get(f"{key}_scale") or tensors.get(f"{key}_scale_inv")
            found.weights.append(StoredWeight(key, tensor, bias_shape=bias_shape, idle_scale=idle))
        if key in unknown:
            found.left_out.append(LeftOut(tensor.name, unknown[key]))
        elif tensor.obstacle:
            found.left_out.append(LeftOut(tensor.name, f"{tensor.dtype}: {tensor.obstacle}"))
    return found._replace(weights=_with_arrangement(found.weights))


def _may_be_codes(tensor: Stored) -> bool:
    return tensor.dtype in (*_WORDS, *FP8_TYPES) or _is_one_column(tensor)


def _is_one_column(tensor: Stored) -> bool:
    """As bitsandbytes' codes are, under any type."""
    return len(tensor.shape) == 2 and tensor.shape[0] > tensor.shape[1] == 1


def _with_arrangement(weights: Sequence[StoredWeight]) -> list[StoredWeight]:
    """Notes what only several weights together show of their axes."""
    is_turned = lambda w: len(w.shape) == 2 and w.shape[:1] != w.bias_shape == w.shape[1:]
    # A square one has no order of its own, and nanoGPT has these names in the other order.
    has_conv1d = any(is_turned(w) for w in weights if _CONV1D.search(w.key))
    stacks = collections.defaultdict[str, list[tuple[int, ...]]](list)
    stack_of = lambda w: found[0] if (found := _STACK.match(w.key)) else ""
    for weight in filter(stack_of, weights):
        stacks[stack_of(weight)].append(weight.shape)
    sizes = lambda stack, axis: {shape[axis : axis + 1] for shape in stacks[stack]}
    inside = {stack for stack in stacks if len(sizes(stack, 1)) == 1 < len(sizes(stack, 0))}
    return [
        dataclasses.replace(
            w,
            is_in_out=is_turned(w) or (has_conv1d and bool(_CONV1D.search(w.key))),
            is_stacked_inside=stack_of(w) in inside and len(w.shape) > 2,
        )
        for w in weights
    ]


def _is_surely_a_scale(key: str) -> bool:
    return bool(_WEIGHT_SCALE.fullmatch(key) or _ALWAYS_A_SCALE.fullmatch(key))


def _is_orphan(
    key: str, tensors: Mapping[str, Stored], in_use: Iterable[WeightLayout | None]
) -> bool:
    tensor = tensors[key]
    if scale := _WEIGHT_SCALE.fullmatch(key):
        weight = scale["weight"]
        names = [weight, weight.removesuffix("_weight"), weight + "_packed"]
    else:  # Such a name may also be a learnt parameter's, and so needs more evidence.
        names = [
            key.removesuffix(layout.scale) + layout.codes
            for layout in (layouts.LAYOUTS if tensor.dtype in E8M0 else in_use)
            if layout and layout.codes and layout.scale != "_scale"
            if key.endswith(layout.scale) and tensor.dtype in layout.scale_types
            if len(tensor.shape) > 1 or layout.scale != ".scale"
        ]
    return bool(names) and not any(name in tensors for name in names)


def _marks(key: str, neighbours: Sequence[str], tensors: Mapping[str, Stored]) -> list[str]:
    """For a tensor that may hold codes, the tensors beside it that must be its scales."""
    if parts := bitsandbytes.parts_of(key, tensors):
        return parts
    module, leaf = split(key)
    tensor = tensors[key]
    is_narrow = not tensor.is_float or tensor.dtype.startswith(("float8", "float6", "float4"))
    is_other = _MARK_OF_QUANTIZATION.search(leaf) or re.search("zero|bias", leaf)
    if not (is_narrow or _ALWAYS_CODES.fullmatch(leaf)) or is_other or len(tensor.shape) < 2:
        return []
    # A module holds one `weight`, or else several that each lend their name to their scales.
    start = module if _ALONE.fullmatch(leaf) else re.sub(r"_(blocks|packed)$", "", key) + "_"
    return [
        other
        for other in neighbours
        if other.startswith(start)
        and _MARK_OF_QUANTIZATION.search(split(other)[1])
        and not _OTHER_SCALE.fullmatch(other)
    ]


def _quantized(
    tensors: Mapping[str, Stored], marks: Mapping[str, list[str]], config: Declarations | None
) -> tuple[list[StoredWeight], dict[str, str]]:
    """The weights that are stored as codes, and why each other tensor of codes is not read."""
    flat = {key for key in tensors if bitsandbytes.parts_of(key, tensors)}
    readings = {key: _readings(key, tensors, marks[key], config) for key in tensors.keys() - flat}
    in_use = {w.layout for found in readings.values() for w in found if w.is_well_formed}
    has_flat = bool(flat) or (config is not None and config.method == "bitsandbytes")
    weights, unknown = [], {}
    for key, tensor in tensors.items():
        leaf = split(key)[1]
        if key in flat:
            try:
                weights.append(bitsandbytes.weight_of(key, tensors))
            except ValueError as error:
                unknown[key] = str(error)
        elif has_flat and leaf == "weight" and _is_one_column(tensor):
            unknown[key] = "it has the shape of bitsandbytes' codes, and no absmax or quant_state"
        elif weight := _likeliest(readings[key], in_use, config is not None):
            weights.append(weight)
        elif marks[key] or _is_named_as_codes(leaf, tensor):
            declared = config.of(split(key)[0][:-1]) if config else None
            unknown[key] = _why_unknown(tensor, [tensors[mark] for mark in marks[key]], declared)
    return weights, unknown


def _is_named_as_codes(leaf: str, tensor: Stored) -> bool:
    names = _ALONE if tensor.dtype in _WORDS else _ALWAYS_CODES
    return len(tensor.shape) > 1 and bool(names.fullmatch(leaf))


def _why_unknown(tensor: Stored, marks: Sequence[Stored], declared: Declared | None) -> str:
    beside = ", ".join(f"{split(mark.name)[1]} {mark.dtype}" for mark in marks) or "no scale"
    reason = f"{typed(tensor.dtype, tensor.shape)} with {beside} is no known layout"
    if declared is None:
        return f"{reason}, or one that needs its config.json"
    stated = filter(None, [declared.dialect, f"{declared.bits} bits" if declared.bits else ""])
    return f"{reason} (its config says {said})" if (said := ", ".join(stated)) else reason


def _likeliest(
    readings: Sequence[StoredWeight], in_use: set[WeightLayout | None], has_config: bool
) -> StoredWeight | None:
    """None if no reading has evidence, or if two with different shapes have as much."""
    doubts = lambda w: (
        not w.scale,
        not w.tensor_scale,
        not w.is_well_formed,
        w.layout not in in_use,
    )
    best = min(readings, key=doubts, default=None)
    if best is None or any(doubts(w) == doubts(best) and w.shape != best.shape for w in readings):
        return None
    assert best.layout is not None
    layout, is_expected = best.layout, has_config or best.layout in in_use
    if best.scale:  # Many libraries give integers the same names, in other arrangements.
        return best if best.is_well_formed or is_expected or layout.blocks else None
    # It lacks its scale. But FP8 may also be a plain cast, and bytes may be anything.
    if best.tensor_scale or best.input_scale:
        return best
    if layout.has_block_axis:
        return best if best.shape[-1] == best.stored.shape[-2] * layout.blocks[0][1] else None
    is_matrix = best.stored.dtype in FP8_TYPES or best.key.endswith("weight")
    return best if is_matrix and (is_expected or layout.codes != layout.weight) else None


def _readings(
    key: str, tensors: Mapping[str, Stored], marks: Sequence[str], config: Declarations | None
) -> list[StoredWeight]:
    """The tensor as the codes of each layout that would account for all of its scales."""
    stored = tensors[key]
    if _MARK_OF_QUANTIZATION.search(split(key)[1]) or _AUXILIARY.fullmatch(key) or not stored.size:
        return []
    readings = (
        _reading(key, tensors, marks, config, layout)
        for layout in layouts.LAYOUTS
        if key.endswith(layout.codes) and layouts.packing_of(stored.dtype, layout.packings)
        if len(stored.shape) >= 2 + layout.has_block_axis
    )
    return [weight for weight in readings if weight]


def _reading(
    key: str,
    tensors: Mapping[str, Stored],
    marks: Sequence[str],
    config: Declarations | None,
    layout: WeightLayout,
) -> StoredWeight | None:
    stem, codes = key.removesuffix(layout.codes), tensors[key]
    suffixes = layout.scale, layout.tensor_scale, layout.zero_point, layout.groups, layout.shape
    own = [suffix and stem + suffix for suffix in suffixes]
    if not set(marks) <= set(own):
        return None
    parts = [tensors.get(k) if k else None for k in own]
    scale, tensor_scale, zero_point, groups, shape = parts
    if layout.is_stored_in_out:
        codes, scale, zero_point = codes.T, scale and scale.T, zero_point and zero_point.T
    module, leaf = split(name := stem + layout.weight)
    declared = config.of(module[:-1]) if config else Declared()
    if not (
        (layout.dialect == declared.dialect or not (declared.dialect or layout.needs_config))
        and (scale is None or scale.dtype in layout.scale_types)
        and (tensor_scale is None or tensor_scale.is_float)
        and all(part is None or part.load for part in parts)
    ):
        return None
    start = module if leaf == "weight" else name + "_"
    inputs = (tensors.get(start + k) for k in layout.input_scales)
    input_scale = next((found for found in inputs if found and found.is_float), None)
    weight = StoredWeight(
        name, codes, layout, scale, tensor_scale, input_scale, zero_point, declared, groups
    )
    if declared.bits != weight.packing.bits and (declared.bits or layout.needs_config):
        return None
    if shape is None:
        return weight
    stated = tuple(shape.read().astype("int64").ravel().tolist())
    if len(stated) < 2 or weight.packing.words(stated) != codes.shape:
        return None
    return dataclasses.replace(weight, stated_shape=stated, others=(shape,))
