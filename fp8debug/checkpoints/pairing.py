"""Sorts a model's tensors into weights and scales, from their names, types and shapes alone."""

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from fp8debug.checkpoints import layouts
from fp8debug.checkpoints.declared import Declarations, Declared, read_declarations
from fp8debug.checkpoints.folders import LeftOut, StoredModel
from fp8debug.checkpoints.layouts import ALL, FP8_TYPES, Packing, WeightLayout
from fp8debug.checkpoints.tensor_files import Stored
from fp8debug.messages import typed
from pallas_kernels.tile import Block

_WEIGHT_SCALE = re.compile(r"(?P<weight>.*weight)_(scale|scale_inv|scale_2|global_scale)")
_ALWAYS_A_SCALE = re.compile(r".*(_scale_inv|kernel_scale|output_grad_scale)")
# In a model that is not quantized, a name such as these may be a learnt parameter.
_OTHER_SCALE = re.compile(
    r"(.*[._/])?(input|output|activation|pre_quant|prob|[qkv]|kv)_(global_)?scale"
)
_AUXILIARY = re.compile(r".*(zero_point|g_idx|weight_shape)")
_CONV1D = re.compile(r"(^|\.)(c_attn|q_attn|c_fc|c_proj)\.weight$")  # GPT-2's, stored `[in, out]`
_STACK = re.compile(r".*?layers[./](?!\d)")  # Scanned layers have no numbers.
_MARK_OF_QUANTIZATION = re.compile(r"scale|absmax|codebook|g_idx|scb", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class StoredWeight:
    """A tensor to audit. One with a `layout` is quantized, though its scales may be missing."""

    key: str  # its name in the unquantized model
    stored: Stored
    layout: WeightLayout | None = None
    scale: Stored | None = None
    tensor_scale: Stored | None = None
    input_scale: Stored | None = None
    zero_point: Stored | None = None
    declared: Declared = dataclasses.field(default_factory=Declared)
    bias_shape: tuple[int, ...] | None = None
    is_in_out: bool = False  # though its name does not say so
    is_stacked_inside: bool = False  # its layers lie along axis 1
    idle_scale: Stored | None = None  # beside a weight that is not stored as codes

    @property
    def name(self) -> str:
        return self.stored.name

    @cached_property
    def packing(self) -> Packing:
        """Without a layout, each word is a value."""
        found = self.layout and layouts.packing_of(self.stored.dtype, self.layout.packings)
        return found or Packing(self.stored.dtype)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        shape = self.stored.shape
        if self.layout and self.layout.has_block_axis:
            shape = *shape[:-2], shape[-2] * shape[-1]
        return self.packing.shape(shape) if self.layout else shape

    @property
    def blocks_to_try(self) -> tuple[Block, ...]:
        assert self.layout is not None
        return (self.declared.block,) if self.declared.block else self.layout.blocks

    @property
    def block(self) -> Block | None:
        """None if the scales are missing, or fit no block."""
        fits = lambda block: self.scale and layouts.fits(self.scale.shape, block, self.shape)
        return next(filter(fits, self.blocks_to_try), None)

    @property
    def has_its_tensor_scale(self) -> bool:
        if self.tensor_scale is None:
            return not (self.layout and self.layout.tensor_scale)
        return layouts.fits(self.tensor_scale.shape, (ALL, ALL), self.shape)

    @property
    def scales(self) -> list[Stored]:
        return [scale for scale in (self.scale, self.tensor_scale, self.input_scale) if scale]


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
    words = {packing.word for layout in layouts.LAYOUTS for packing in layout.packings}
    has_codes = any(tensor.dtype in words for tensor in tensors.values())
    config = read_declarations(model.folder) if has_codes else None
    modules = collections.defaultdict[str, list[str]](list)
    for key in tensors:
        modules[split(key)[0]].append(key)
    marks = {key: _marks(key, modules[split(key)[0]], tensors) for key in tensors}
    quantized = _quantized(tensors, marks, config)
    claimed = {t.name for w in quantized for t in (w.stored, w.zero_point, *w.scales) if t}
    rest = {key: tensor for key, tensor in tensors.items() if tensor.name not in claimed}
    unknown = {key: marks[key] for key in rest if marks[key]}
    unread = {*unknown, *(mark for found in unknown.values() for mark in found)}
    is_quantized = bool(quantized or unknown) or any(map(_is_surely_a_scale, tensors))

    found = Contents(quantized, [], [], [], [], config)
    for key, tensor in rest.items():
        is_scale = _is_surely_a_scale(key) or (is_quantized and _OTHER_SCALE.fullmatch(key))
        if key not in unread and _is_orphan(key, tensors):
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
            beside = ", ".join(f"{split(k)[1]} {tensors[k].dtype}" for k in unknown[key])
            reason = f"{typed(tensor.dtype, tensor.shape)} with {beside} is no known layout"
            found.left_out.append(LeftOut(tensor.name, reason))
        elif tensor.obstacle:
            found.left_out.append(LeftOut(tensor.name, f"{tensor.dtype}: {tensor.obstacle}"))
    return found._replace(weights=_with_arrangement(found.weights))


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


def _is_orphan(key: str, tensors: Mapping[str, Stored]) -> bool:
    if scale := _WEIGHT_SCALE.fullmatch(key):
        weight = scale["weight"]
        names = [weight, weight.removesuffix("_weight"), weight + "_packed"]
    else:  # A name that ends in "_scale" may also be a learnt parameter's.
        names = [
            key.removesuffix(layout.scale) + layout.codes
            for layout in layouts.LAYOUTS
            if layout.codes and layout.scale != "_scale"
            if key.endswith(layout.scale) and tensors[key].dtype in layout.scale_types
        ]
    return bool(names) and not any(name in tensors for name in names)


def _marks(key: str, neighbours: Sequence[str], tensors: Mapping[str, Stored]) -> list[str]:
    """For a tensor that may hold codes, the tensors beside it that must be its scales."""
    module, leaf = split(key)
    tensor = tensors[key]
    is_narrow = not tensor.is_float or tensor.dtype.startswith(("float8", "float6", "float4"))
    is_other = _MARK_OF_QUANTIZATION.search(leaf) or re.search("zero|bias", leaf)
    if not is_narrow or is_other or len(tensor.shape) < 2:
        return []
    # A module holds one `weight`, or else several that each lend their name to their scales.
    is_alone = re.fullmatch(r"q?weight(_packed)?|kernel|qvalue|blocks", leaf)
    start = module if is_alone else re.sub(r"_(blocks|packed)$", "", key) + "_"
    return [
        other
        for other in [*neighbours, f"{key}.absmax"]  # The last is bitsandbytes's.
        if other in tensors
        and other.startswith(start)
        and _MARK_OF_QUANTIZATION.search(split(other)[1])
        and not _OTHER_SCALE.fullmatch(other)
    ]


def _quantized(
    tensors: Mapping[str, Stored], marks: Mapping[str, list[str]], config: Declarations | None
) -> list[StoredWeight]:
    readings = {key: _readings(key, tensors, marks[key], config) for key in tensors}
    in_use = {w.layout for found in readings.values() for w in found if w.scale}

    def lacks_its_scale(weight: StoredWeight) -> bool:
        """FP8 may also be a plain cast, and bytes may be anything."""
        assert weight.layout is not None
        if weight.tensor_scale or weight.input_scale:
            return True
        if weight.layout.has_block_axis:
            return weight.stored.shape[-1] * weight.packing.block[1] == weight.layout.blocks[0][1]
        is_matrix = weight.stored.dtype in FP8_TYPES or weight.key.endswith("weight")
        return is_matrix and bool(weight.layout.codes or config or weight.layout in in_use)

    weights = []
    for found in readings.values():
        found.sort(key=lambda w: (not w.scale, not w.tensor_scale, w.layout not in in_use))
        if found and (found[0].scale or lacks_its_scale(found[0])):
            weights.append(found[0])
    return weights


def _readings(
    key: str, tensors: Mapping[str, Stored], marks: Sequence[str], config: Declarations | None
) -> list[StoredWeight]:
    """The tensor as the codes of each layout that would account for all of its scales."""
    stored, readings = tensors[key], []
    if _MARK_OF_QUANTIZATION.search(split(key)[1]) or _AUXILIARY.fullmatch(key) or not stored.size:
        return []
    for layout in layouts.LAYOUTS:
        packing = layouts.packing_of(stored.dtype, layout.packings)
        has_axes = len(stored.shape) >= 2 + layout.has_block_axis
        if not (packing and has_axes and key.endswith(layout.codes)):
            continue
        stem = key.removesuffix(layout.codes)
        module, leaf = split(name := stem + layout.weight)
        suffixes = layout.scale, layout.tensor_scale, layout.zero_point
        own = [suffix and stem + suffix for suffix in suffixes]
        scale, tensor_scale, zero_point = (tensors.get(k) if k else None for k in own)
        codes = stored
        if layout.is_stored_in_out:
            codes, scale, zero_point = stored.T, scale and scale.T, zero_point and zero_point.T
        declared = config.of(module[:-1]) if config else Declared()
        if (
            set(marks) <= set(own)
            and (scale is None or scale.dtype in layout.scale_types)
            and (tensor_scale is None or tensor_scale.is_float)
            and declared.bits in (None, packing.bits)
        ):
            start = module if leaf == "weight" else name + "_"
            inputs = (tensors.get(start + k) for k in layout.input_scales)
            input_scale = next((found for found in inputs if found and found.is_float), None)
            readings.append(
                StoredWeight(
                    name, codes, layout, scale, tensor_scale, input_scale, zero_point, declared
                )
            )
    return readings
