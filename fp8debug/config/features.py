"""Transformer Engine's features, each read into rules that do not yet name their layers."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence

from fp8debug.config import entries
from fp8debug.config.document import YamlNode
from fp8debug.config.dumps import DumpHook
from fp8debug.config.entries import SCHEDULE_KEYS, TENSOR_KEYS, Context
from fp8debug.config.rules import GEMMS, ConfigRule, Inspect, Quantize, Watch
from fp8debug.messages import nearest
from fp8debug.numerics import recipes, statistics
from fp8debug.numerics.recipes import OPERANDS, TENSORS
from fp8debug.numerics.statistics import Statistic

RENAMED = {
    "DisableFP8GEMM": "DisableQuantizationGEMM",
    "DisableFP8Layer": "DisableQuantizationLayer",
}
QUANT_FORMATS = {
    f"{prefix}{element.upper()}": Quantize(recipes.recipe(name, format=element))
    for prefix, name in (("FP8", "fp8_current_scaling"), ("MXFP8", "mxfp8"))
    for element in ("e4m3", "e5m2")
}
_PER_TENSOR = Quantize("fp8_current_scaling", only_under="fp8_delayed_scaling", keep_format=True)
# AutoswitchGemm's keys, each with its statistic and its default.
_THRESHOLDS = {"underflow_threshold_pct": ("underflows%", 5.0), "mse_threshold": ("mse", 1e-4)}
_RESULT_OF = {"fprop": "output", "dgrad": "dgrad", "wgrad": "wgrad"}

# A rule about one tensor, and one GEMM if it quantizes, after the word that asks for it.
Effect = tuple[YamlNode, Watch | Inspect | Quantize]


def _scheduled(
    feature: str, node: YamlNode, own_keys: Sequence[str] | None, context: Context
) -> Iterator[tuple[YamlNode, YamlNode, dict[str, object]]]:
    """Each tensor's name, keys and schedule. Files in use list other names, so those only warn."""
    valid = own_keys and (*own_keys, *SCHEDULE_KEYS)
    for name, entry in entries.targets(feature, node, "tensor", valid):
        if (word := name.text()) in TENSORS:
            yield name, entry, entries.read_schedule(entry)
        else:
            advice = nearest(word, TENSORS)
            context.warn(name, f"{word!r} is not a tensor, and is ignored. {advice}")


def _log(feature: str, node: YamlNode, context: Context) -> Iterator[Effect]:
    only_under = "nvfp4" if feature == "LogNvfp4TensorStats" else None
    for name, entry, schedule in _scheduled(feature, node, ["stats"], context):
        tensor, listed = name.text(), entry.required(feature, "stats", "[...]")
        pairs = zip(listed.items(), entries.read_statistics(listed, context), strict=True)
        stats = [item.call(_logged_as, feature, stat) for item, stat in pairs]
        if feature != "LogTensorStats" and tensor not in OPERANDS:
            raise name.error(
                f"{tensor!r} is never quantized: {feature} is for {', '.join(OPERANDS)}."
            )
        yield name, entry.call(Watch, stats, tensors=tensor, only_under=only_under, **schedule)


def _logged_as(feature: str, stat: object) -> object:
    if isinstance(stat, Statistic):
        return stat
    request = statistics.parse(stat)
    if request.needs_recipe == (feature == "LogTensorStats"):
        home = "LogFp8TensorStats" if request.needs_recipe else "LogTensorStats"
        raise ValueError(f"{request.name!r} is not a statistic of {feature}. Move it to {home}.")
    if feature == "LogNvfp4TensorStats":
        if request.prefix:
            bare = request.name.removeprefix(f"{request.prefix}_")
            raise ValueError(f"{feature} takes bare names: write {bare!r} for {stat!r}.")
        return f"nvfp4_{stat}"
    if request.columnwise and request.prefix and not recipes.recipe(request.prefix).blocks[0]:
        raise ValueError(
            f"{stat!r}: {request.prefix} is the same in both orientations. Drop _columnwise."
        )
    return stat


def _dump(feature: str, node: YamlNode, context: Context) -> Iterator[Effect]:
    parts = ("high_precision_tensor", "quantized_tensor")
    for name, entry, schedule in _scheduled(feature, node, parts, context):
        keys, tensor = entry.mapping(feature), name.text()
        original, quantized = (part in keys and keys[part].flag() for part in parts)
        if original or (quantized and tensor in OPERANDS):
            hook = DumpHook(context.log_dir, original, quantized)
            yield name, entry.call(Inspect, hook, tensors=tensor, on_host=True, **schedule)
        else:
            remedy = " or ".join(parts if tensor in OPERANDS else parts[:1])
            context.warn(name, f"{feature} saves nothing of {tensor!r}. Set {remedy} to true.")


def _users_own(feature: str, node: YamlNode, context: Context) -> Iterator[Effect]:
    for name, entry, schedule in _scheduled(feature, node, None, context):
        config = {key: item.data() for key, item in entry.mapping(feature).items()}
        config = {**config, "tensor": name.text(), **schedule}
        hook = dataclasses.replace(context.features[feature], config=config)
        options = {"merge": hook.merge, "on_host": hook.on_host, **schedule}
        yield name, entry.call(Inspect, hook, tensors=name.text(), **options)


def _disabled(node: YamlNode, *gemms: str) -> Iterator[Effect]:
    return ((node, Quantize(None, gemms=[g], tensors=[t])) for g in gemms for t in GEMMS[g])


def _disable_gemms(feature: str, node: YamlNode, context: Context) -> Iterator[Effect]:
    for name, _ in entries.targets(feature, node, "gemm", ()):
        yield from _disabled(name, name.name("GEMM", GEMMS))


def _disable_layer(feature: str, node: YamlNode, context: Context) -> Iterator[Effect]:
    node.mapping(feature, ["enabled"])
    return _disabled(node, *GEMMS)


def _modify(feature: str, node: YamlNode, context: Context) -> Iterator[Effect]:
    is_fake, rule, modifies = feature == "FakeQuant", _PER_TENSOR, False
    keys = ["quant_format"] if is_fake else []
    for gemm_name, of_gemm in entries.targets(feature, node, "gemm", (*TENSOR_KEYS, *keys)):
        gemm = gemm_name.name("GEMM", GEMMS)
        if is_fake:
            yield from _disabled(gemm_name, gemm)
        for name, entry in entries.targets(feature, of_gemm, "tensor", keys):
            tensor = name.name("tensor", TENSORS)  # Ignoring a slip would change the numerics.
            if is_fake:
                quant_format = entry.required(feature, "quant_format", "FP8E4M3")
                rule = QUANT_FORMATS[quant_format.name("quant_format", QUANT_FORMATS)]
            if tensor == _RESULT_OF[gemm]:
                raise name.error(
                    f"{tensor!r} is the result of {gemm}, and is never quantized. {feature} can "
                    f"change its operands: {' and '.join(GEMMS[gemm])}."
                )
            if tensor in GEMMS[gemm]:
                modifies = True
                yield name, dataclasses.replace(rule, gemms=[gemm], tensors=[tensor])
    if not modifies:
        context.warn(node, f"None of the tensors of {feature} is an operand of its GEMMs.")


def _autoswitch(feature: str, node: YamlNode, context: Context) -> Iterator[Effect]:
    """The flag about FP8 parameters changes nothing: emulation always has the wide weight."""
    keys = (*_THRESHOLDS, *SCHEDULE_KEYS, "allow_fp8_model_params_dequantized_weight")

    def listing(node: YamlNode, key: str, default: Iterable[str]) -> YamlNode:
        return YamlNode({key: YamlNode.of([*default])} | node.mapping(feature), node.where)

    gemms = entries.targets(feature, listing(node, "gemms", GEMMS), "gemm", (*TENSOR_KEYS, *keys))
    for gemm_name, of_gemm in gemms:
        gemm = gemm_name.name("GEMM", GEMMS)
        operands = entries.targets(feature, listing(of_gemm, "tensors", OPERANDS), "tensor", keys)
        for name, entry in operands:
            given, schedule = entry.mapping(feature), entries.read_schedule(entry)
            when = {}
            for key, (stat, default) in _THRESHOLDS.items():
                if (limit := given[key].data() if key in given else default) is not None:
                    when[stat] = limit
                    given.get(key, entry).call(Quantize, None, when=when)  # which checks it
            if schedule.get("freq", 1) != 1:
                context.warn(
                    given["freq"],
                    f"{feature} can switch only on the steps that freq divides, and a switch lasts "
                    "for that step. To check every step, set freq to 1.",
                )
            if (tensor := name.name("operand", OPERANDS)) in GEMMS[gemm] and when:
                where = {"gemms": gemm, "tensors": tensor}
                yield name, entry.call(Quantize, None, when=when, **where, **schedule)


FEATURES: dict[str, Callable[[str, YamlNode, Context], Iterator[Effect]]] = {
    "LogTensorStats": _log,
    "LogFp8TensorStats": _log,
    "LogNvfp4TensorStats": _log,
    "DumpTensors": _dump,
    "DisableQuantizationGEMM": _disable_gemms,
    "DisableQuantizationLayer": _disable_layer,
    "FakeQuant": _modify,
    "PerTensorScaling": _modify,
    "AutoswitchGemm": _autoswitch,
}


def read_features(features: Iterable[tuple[str, YamlNode]], context: Context) -> list[ConfigRule]:
    """The rules of one section's features, whose names are known to be valid."""
    effects: list[Effect] = []
    for name, node in features:
        if name in RENAMED:
            context.warn(node, f"{name} is deprecated. Write {RENAMED[name]}.", DeprecationWarning)
        if node.required(name, "enabled", "true").flag():
            effects += FEATURES.get(RENAMED.get(name, name), _users_own)(name, node, context)
    changes = [
        (node, rule) for node, rule in effects if isinstance(rule, Quantize) and not rule.when
    ]
    others = [rule for _, rule in effects if not isinstance(rule, Quantize) or rule.when]
    return _joined([*_decided(changes), *others])


def _decided(changes: Iterable[tuple[YamlNode, Quantize]]) -> list[Quantize]:
    """One decision for each operand: a modification, or else that its GEMM is disabled."""
    decisions: dict[tuple[str, str], tuple[YamlNode, Quantize]] = {}
    for node, rule in sorted(changes, key=lambda change: change[1].recipe is None):
        gemm, tensor = rule.gemms[0], rule.tensors[0]
        first_node, first = decisions.setdefault((gemm, tensor), (node, rule))
        if rule.recipe and rule != first:
            raise node.error(
                f"The {tensor} of {gemm} is already modified at {first_node.where}. "
                "An operand takes one FakeQuant format or PerTensorScaling, not two."
            )
    rules = [decisions[g, t][1] for g in GEMMS for t in GEMMS[g] if (g, t) in decisions]
    # PerTensorScaling goes first, while the layer is still under the recipe that it asks for.
    return sorted(rules, key=lambda rule: not rule.only_under)


def _joined(rules: Iterable[Watch | Inspect | Quantize]) -> list[ConfigRule]:
    """Neighbours that differ only in their tensors become one rule."""
    joined = []
    for rule in rules:
        if joined and vars(joined[-1]) | {"tensors": rule.tensors} == vars(rule):
            joined[-1] = dataclasses.replace(rule, tensors=[*joined[-1].tensors, *rule.tensors])
        else:
            joined.append(rule)
    return joined
