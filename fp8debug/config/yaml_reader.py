"""Reads a config file: Transformer Engine's sections, and sections of fp8debug's own rules."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable, Mapping

from fp8debug.config import entries
from fp8debug.config.document import Readers, YamlNode
from fp8debug.config.entries import SCHEDULE_KEYS, Context
from fp8debug.config.features import FEATURES, RENAMED, read_features
from fp8debug.config.kernels import Kernel
from fp8debug.config.rules import GEMMS, Config, ConfigRule, Quantize, Watch
from fp8debug.config.selectors import Layers, Section, read_layers, read_pattern
from fp8debug.config.user_features import FeatureHook
from fp8debug.files import stored
from fp8debug.messages import nearest
from fp8debug.numerics import recipes
from fp8debug.numerics.recipes import OPERANDS, RECIPE_NAMES, TENSORS, Recipe
from fp8debug.numerics.statistics import Statistic, parse

TE_NAMESPACE, OWN_NAMESPACE = "transformer_engine", "fp8debug"
# Of what stands under the fp8debug namespace. In 1, serving recipes had other defaults.
VERSION = 2
SETTINGS: Readers = {
    "recipe": lambda node: _read_recipe(node),
    "kv_cache": lambda node: _read_recipe(node),
    "attention": YamlNode.flag,
    "strict": YamlNode.flag,
    "kernels": lambda node: [_read_kernel(item) for item in node.items()],
}
RULE_KEYS = {
    Watch: ("layers", "stats", "tensors", *SCHEDULE_KEYS, "only_under", "per_expert"),
    Quantize: (
        *("layers", "recipe", "gemms", "tensors", "seed", "only_under", "keep_format", "when"),
        *SCHEDULE_KEYS,
    ),
}


def load_config(
    path: str | os.PathLike[str],
    log_dir: str | os.PathLike[str] | None = None,
    features: Mapping[str, object] | None = None,
    statistics: Iterable[Statistic] | Mapping[str, Statistic] | None = None,
) -> Config:
    """Reads a YAML file in Transformer Engine's format, or one that `to_yaml` wrote.

    A feature of your own becomes an `Inspect` hook on its entry's tensors and schedule. It may name
    that hook's keywords, `config` for the entry's keys, and `tp_group` and `tp_size`, which are
    None and 1. It may have the attributes `merge` and `on_host`. A method `inspect_tensor_enabled`
    is asked at each scheduled step, and implies `on_host`.

    A file is UTF-8, or UTF-16 with a byte-order mark. `yes` and `on` are true, `1e3` and `"1000"`
    are numbers, a single value is a list of one, and anchors and `<<` work. Duplicate keys and tags
    are refused. It may hold 1 MiB, 50,000 keys and values with its aliases expanded, 32 levels, and
    256 items in a list of tensors, GEMMs or statistics.

    Where Transformer Engine raises an error or does nothing, this differs on purpose:

    - `end_step: -1` is open, every `tensors_struct` entry of a tensor applies, and a `gemms_struct`
      entry without tensors takes the feature's.
    - `layer_numbers` reads the first number of a name, leaving out `fc1` and the like, or else the
      index in a scanned stack. A name without one does not match.
    - A layer that is not in `exact_layer_names` does not match.
    - `LogTensorStats` also runs outside the `transformer_engine` namespace.
    - `LogFp8TensorStats` logs an unquantized tensor as a what-if, and `FakeQuant` takes MXFP8.
    - An unknown tensor warns where it is only to be logged or dumped, since files in use list
      `fprop` there. Any other unknown word is an error, with its line.

    Args:
        path: The file, or its URL.
        log_dir: Where dumps go. By default, the current folder.
        features: The names of your own features, each with a function, or with a class or an
            object that has `inspect_tensor`.
        statistics: Your own `Statistic`s, which the file may then list by name.

    Returns:
        The rules of the file's enabled sections.
    """
    from fp8debug.config import yaml_file

    folder = str(stored.locate(log_dir or ".").absolute())
    context = Context(folder, _features(features), _statistics(statistics))
    root = yaml_file.read(path)
    enabled = {
        name: node
        for name, node in root.mapping("the file's sections").items()
        if node.required(f"The section {name!r}", "enabled", "true").flag()
    }
    if not enabled:
        raise root.error("The file has no enabled section. Give one `enabled: true`.")
    rivals: dict[str, Layers] = {}
    parts: list[ConfigRule | Config] = []
    for name, node in enabled.items():
        if OWN_NAMESPACE in node.mapping(name):
            parts.append(_read_own_section(node, context))
        else:
            layers, rules = _read_section(name, node, context)
            rivals[f"{name!r} ({node.where})"] = layers
            section = Section(name, layers, node, rules, rivals)
            parts += [dataclasses.replace(rule, layers=section) for rule in rules]
    for message, category in context.warnings.items():
        warnings.warn(message, category, stacklevel=2)
    return Config(*parts)


def _features(given: Mapping[str, object] | None) -> dict[str, FeatureHook]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"features maps names to features, as in {{'Mine': Mine}}, not {given!r}.")
    for name in given or ():
        if name in FEATURES or name in RENAMED:
            raise ValueError(f"{name} is a built-in feature. Give yours another name.")
    return {name: FeatureHook.of(name, feature) for name, feature in (given or {}).items()}


def _statistics(given: Iterable[object] | None) -> dict[str, Statistic]:
    given = [given] if isinstance(given, Statistic) else given or ()
    pairs = given.items() if isinstance(given, Mapping) else [(None, stat) for stat in given]
    named = {}
    for name, stat in pairs:
        if not isinstance(stat, Statistic):
            raise TypeError(f"statistics holds fd.Statistic(name, compute) values, not {stat!r}.")
        name = str(name or stat.name)
        if name in named or _is_built_in(name):
            raise ValueError(f"There is already a statistic {name!r}. Give yours another name.")
        named[name] = dataclasses.replace(stat, name=name)
    return named


def _is_built_in(name: str) -> bool:
    try:
        return bool(parse(name))
    except ValueError:
        return False


def _read_section(
    name: str, node: YamlNode, context: Context
) -> tuple[Layers, tuple[ConfigRule, ...]]:
    known = [*FEATURES, *context.features]
    features: list[tuple[str, YamlNode]] = []
    for key, item in node.mapping(name).items():
        if key == TE_NAMESPACE:
            for feature, body in ({} if item.is_null else item.mapping(key)).items():
                if feature not in (*known, *RENAMED):
                    raise body.error(_unknown_feature(feature, known))
                features.append((feature, body))
        elif key == "LogTensorStats" or key in context.features:
            features.append((key, item))
        elif key in FEATURES or key in RENAMED:
            raise item.error(f"{key} belongs under `{TE_NAMESPACE}:`. Indent it there.")
        elif key not in ("enabled", "layers"):
            valid = ["enabled", "layers", TE_NAMESPACE, "LogTensorStats", OWN_NAMESPACE]
            raise item.error(f"Unknown namespace or feature {key!r}. {nearest(key, valid)}")
    layers = read_layers(node.required(f"The section {name!r}", "layers", "{layer_types: all}"))
    # A Config without rules watches the defaults, so a section with none leaves an idle one.
    return layers, tuple(read_features(features, context) or [ConfigRule()])


def _unknown_feature(name: str, known: list[str]) -> str:
    # A slip in an old name is far from the new one, which is still the better advice.
    new = {old.lower(): new for old, new in RENAMED.items()}.get(name.lower())
    advice = f"Did you mean {new!r}?" if new else nearest(name, known)
    return (
        f"Unknown feature {name!r}. {advice} "
        f"If it is your own, pass features={{{name!r}: ...}} to load_config."
    )


def _read_own_section(node: YamlNode, context: Context) -> Config:
    for key, item in node.mapping("a section").items():
        if key not in ("enabled", OWN_NAMESPACE):
            raise item.error(
                f"A section with `{OWN_NAMESPACE}:` takes no {key!r}: its rules name their own "
                "layers. Put Transformer Engine's features in another section."
            )
    body = node.mapping("a section")[OWN_NAMESPACE]
    version = body.required(OWN_NAMESPACE, "version", str(VERSION))
    if version.integer() > VERSION:
        raise version.error(
            f"These rules have format {version.integer()}, and this fp8debug reads up to "
            f"{VERSION}. Upgrade fp8debug."
        )
    make = recipes.as_first_stored if version.integer() < 2 else recipes.recipe
    own = {"recipe": lambda node: _read_recipe(node, make)}
    settings = body.fields(OWN_NAMESPACE, {**SETTINGS, **own}, others=["version", "rules"])
    rules = body.mapping(OWN_NAMESPACE).get("rules", YamlNode([])).items()
    return body.call(Config, *(_read_rule(rule, context, own) for rule in rules), **settings)


def _read_kernel(node: YamlNode) -> Kernel:
    positions = lambda n: [item.integer() for item in n.items()]
    readers = {"name": YamlNode.text, "subscripts": YamlNode.text, "operands": positions}
    fields = node.fields("a kernel", readers)
    node.required("A kernel", "name", "my_gemm")
    node.required("A kernel", "subscripts", "mk,kn->mn")
    return node.call(Kernel, **fields)


def _read_rule(node: YamlNode, context: Context, versioned: Readers) -> ConfigRule:
    kinds = {kind.__name__: kind for kind in RULE_KEYS}
    name = node.required("A rule", "rule", "Quantize").name("rule", kinds)
    kind = kinds[name]
    tensors = OPERANDS if kind is Quantize else TENSORS
    readers: Readers = {
        "layers": lambda n: read_layers(n) if isinstance(n.value, dict) else read_pattern(n),
        "stats": lambda n: entries.read_statistics(n, context),
        **versioned,
        "tensors": lambda n: [item.name("tensor", tensors) for item in n.items()],
        "gemms": lambda n: [item.name("GEMM", GEMMS) for item in n.items()],
        "seed": YamlNode.integer,
        "only_under": lambda n: n.name("recipe", RECIPE_NAMES),
        "keep_format": YamlNode.flag,
        "per_expert": YamlNode.flag,
        "when": YamlNode.data,
    }
    keys = node.mapping(name, ("rule", *RULE_KEYS[kind]))
    if kind is Quantize:
        node.required(name, "recipe", "mxfp8")
    fields = {key: readers[key](item) for key, item in keys.items() if key in readers}
    return node.call(kind, **fields, **entries.read_schedule(node))


def _read_recipe(node: YamlNode, make: Callable[..., Recipe] = recipes.recipe) -> Recipe | None:
    if not isinstance(node.value, dict):
        return None if node.is_null else make(node.name("recipe", RECIPE_NAMES))
    name = node.required("A recipe", "name", "mxfp8").name("recipe", RECIPE_NAMES)
    options = {key: item.data() for key, item in node.value.items() if key != "name"}
    for key, value in options.items():
        node.value[key].call(recipes.recipe, name, **{key: value})
    return node.call(make, name, **options)
