"""Transformer Engine's features, each read into rules that do not yet name their layers."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from fp8debug.config import entries
from fp8debug.config.document import YamlNode
from fp8debug.config.dumps import DumpHook
from fp8debug.config.entries import GEMM_KEYS, SCHEDULE_KEYS, TENSOR_KEYS, Context
from fp8debug.config.rules import GEMMS, Inspect, Quantize, Rule, Watch
from fp8debug.config.user_features import FeatureHook
from fp8debug.numerics import recipes, statistics
from fp8debug.numerics.recipes import OPERANDS, TENSORS, Recipe
from fp8debug.numerics.statistics import Statistic

RENAMED = {
    "DisableFP8GEMM": "DisableQuantizationGEMM",
    "DisableFP8Layer": "DisableQuantizationLayer",
}
QUANT_FORMATS = {
    f"{prefix}{element.upper()}": recipes.recipe(name, format=element)
    for prefix, name in (("FP8", "fp8_current_scaling"), ("MXFP8", "mxfp8"))
    for element in ("e4m3", "e5m2")
}
_RESULT_OF = {"fprop": "output", "dgrad": "dgrad", "wgrad": "wgrad"}


class Change(NamedTuple):
    """What a feature does to one GEMM: disable it, or modify its operand `tensor`."""

    node: YamlNode
    gemm: str
    tensor: str | None = None
    recipe: Recipe | None = None  # None for PerTensorScaling, which keeps the operand's format


Effects = Iterator[Rule | Change]


def _log(feature: str, node: YamlNode, context: Context) -> Effects:
    keys = ("stats", *SCHEDULE_KEYS)
    node.mapping(feature, ("enabled", *TENSOR_KEYS, *keys))
    for name, entry in entries.tensor_targets(feature, node, keys, context):
        tensor = name.text()
        listed = entries.read_statistics(entry.required(feature, "stats", "[...]"), context)
        stats = [_logged_as(feature, item, stat) for item, stat in listed]
        if feature != "LogTensorStats" and tensor not in OPERANDS:
            raise name.error(
                f"{tensor!r} is never quantized: {feature} is for {', '.join(OPERANDS)}."
            )
        only_under = "nvfp4" if feature == "LogNvfp4TensorStats" else None
        schedule = entries.read_schedule(entry.mapping(feature))
        with entry.blamed():
            rule = Watch(stats, tensors=[tensor], only_under=only_under, **schedule)
        yield rule


def _logged_as(feature: str, node: YamlNode, stat: Any) -> Any:
    if isinstance(stat, Statistic):
        return stat
    request = statistics.parse(stat)
    if request.needs_recipe == (feature == "LogTensorStats"):
        home = "LogFp8TensorStats" if request.needs_recipe else "LogTensorStats"
        raise node.error(f"{request.name!r} is not a statistic of {feature}. Move it to {home}.")
    if feature == "LogNvfp4TensorStats":
        if request.prefix:
            bare = stat.removeprefix(f"{request.prefix}_")
            raise node.error(f"{feature} takes bare names: write {bare!r} for {stat!r}.")
        return f"nvfp4_{stat}"
    if request.columnwise and request.prefix and not recipes.recipe(request.prefix).blocks[0]:
        raise node.error(
            f"{stat!r}: {request.prefix} is the same in both orientations. Drop _columnwise."
        )
    return stat


def _dump(feature: str, node: YamlNode, context: Context) -> Effects:
    parts = ("high_precision_tensor", "quantized_tensor")
    node.mapping(feature, ("enabled", *TENSOR_KEYS, *parts, *SCHEDULE_KEYS))
    for name, entry in entries.tensor_targets(feature, node, (*parts, *SCHEDULE_KEYS), context):
        keys, tensor = entry.mapping(feature), name.text()
        original, quantized = (part in keys and keys[part].flag() for part in parts)
        schedule = entries.read_schedule(keys)
        if original or (quantized and tensor in OPERANDS):
            hook = DumpHook(context.log_dir, original, quantized)
            yield Inspect(hook, tensors=[tensor], on_host=True, **schedule)
        else:
            remedy = " or ".join(parts if tensor in OPERANDS else parts[:1])
            context.warn(name, f"{feature} saves nothing of {tensor!r}. Set {remedy} to true.")


def _disable_gemms(feature: str, node: YamlNode, context: Context) -> Effects:
    node.mapping(feature, ("enabled", *GEMM_KEYS))
    for name, _ in entries.targets(feature, node, "gemm", ()):
        yield Change(name, name.name("GEMM", GEMMS))


def _disable_layer(feature: str, node: YamlNode, context: Context) -> Effects:
    node.mapping(feature, ("enabled",))
    yield from (Change(node, gemm) for gemm in GEMMS)


def _modify(keys: Sequence[str], feature: str, node: YamlNode, context: Context) -> Effects:
    node.mapping(feature, ("enabled", *GEMM_KEYS, *TENSOR_KEYS, *keys))
    modifies = False
    for gemm_name, of_gemm in entries.targets(feature, node, "gemm", (*TENSOR_KEYS, *keys)):
        gemm, recipe = gemm_name.name("GEMM", GEMMS), None
        if feature == "FakeQuant":
            yield Change(gemm_name, gemm)
        for name, entry in entries.targets(feature, of_gemm, "tensor", keys):
            tensor = name.name("tensor", TENSORS)  # Ignoring a slip would change the numerics.
            if feature == "FakeQuant":
                quant_format = entry.required(feature, "quant_format", "FP8E4M3")
                recipe = QUANT_FORMATS[quant_format.name("quant_format", QUANT_FORMATS)]
            if tensor == _RESULT_OF[gemm]:
                raise name.error(
                    f"{tensor!r} is the result of {gemm}, and is never quantized. {feature} can "
                    f"change its operands: {' and '.join(GEMMS[gemm])}."
                )
            if tensor in GEMMS[gemm]:
                modifies = True
                yield Change(name, gemm, tensor, recipe)
    if not modifies:
        context.warn(node, f"None of the tensors of {feature} is an operand of its GEMMs.")


def _users_own(feature: str, node: YamlNode, context: Context) -> Effects:
    for name, entry in entries.tensor_targets(feature, node, None, context):
        config = entry.data() | {"tensor": name.text()}
        schedule = entries.read_schedule(entry.mapping(feature))
        hook = FeatureHook(feature, context.features[feature], config | schedule)
        if hook.is_deprecated:
            message = (
                f"{feature}.inspect_tensor_postquantize is deprecated. Define inspect_tensor: that "
                "one hook gets tensor, rowwise_quantized_tensor and columnwise_quantized_tensor."
            )
            context.warn(node, message, DeprecationWarning)
        yield Inspect(
            hook, tensors=[name.text()], merge=hook.merge, on_host=hook.on_host, **schedule
        )


FEATURES: dict[str, Callable[[str, YamlNode, Context], Effects]] = {
    "LogTensorStats": _log,
    "LogFp8TensorStats": _log,
    "LogNvfp4TensorStats": _log,
    "DumpTensors": _dump,
    "DisableQuantizationGEMM": _disable_gemms,
    "DisableQuantizationLayer": _disable_layer,
    "FakeQuant": functools.partial(_modify, ["quant_format"]),
    "PerTensorScaling": functools.partial(_modify, []),
}


def read_features(features: Sequence[tuple[str, YamlNode]], context: Context) -> list[Rule]:
    """The rules of one section's features, whose names are known to be valid."""
    effects: list[Rule | Change] = []
    for name, node in features:
        if name in RENAMED:
            context.warn(node, f"{name} is deprecated. Write {RENAMED[name]}.", DeprecationWarning)
        if node.required(name, "enabled", "true").flag():
            effects += FEATURES.get(RENAMED.get(name, name), _users_own)(name, node, context)
    changes = [effect for effect in effects if isinstance(effect, Change)]
    return [*_quantize_rules(changes), *_joined([e for e in effects if isinstance(e, Rule)])]


def _quantize_rules(changes: Sequence[Change]) -> list[Rule]:
    """One decision for each operand: a modification, or else that its GEMM is disabled."""
    modified: dict[tuple[str, str | None], Change] = {}
    for change in (change for change in changes if change.tensor):
        first = modified.setdefault((change.gemm, change.tensor), change)
        if first.recipe != change.recipe:
            raise change.node.error(
                f"The {change.tensor} of {change.gemm} is already modified at {first.node.where}. "
                "An operand takes one FakeQuant format or PerTensorScaling, not two."
            )
    disabled = {change.gemm for change in changes if not change.tensor}
    per_tensor = {"only_under": "fp8_delayed_scaling", "keep_format": True}
    rules: list[Quantize] = []
    for gemm, operands in GEMMS.items():
        for tensor in operands:
            operand: dict[str, Any] = {"gemms": [gemm], "tensors": [tensor]}
            change = modified.get((gemm, tensor))
            if change and change.recipe is None:
                rules.append(Quantize("fp8_current_scaling", **operand, **per_tensor))
            elif change or gemm in disabled:
                rules.append(Quantize(change.recipe if change else None, **operand))
    # PerTensorScaling goes first, while the layer is still under the recipe that it asks for.
    return _joined(sorted(rules, key=lambda rule: not rule.only_under))


def _joined(rules: Sequence[Any]) -> list[Rule]:
    """Neighbours that differ only in their tensors become one rule."""
    joined: list[Any] = []
    for rule in rules:
        if joined and vars(joined[-1]) | {"tensors": rule.tensors} == vars(rule):
            joined[-1] = dataclasses.replace(rule, tensors=[*joined[-1].tensors, *rule.tensors])
        else:
            joined.append(rule)
    return joined
