"""Writes a `Config` as YAML that `load_config` reads back."""

import dataclasses
import itertools

from fp8debug.config.document import YamlNode
from fp8debug.config.features import RENAMED
from fp8debug.config.kernels import Kernel
from fp8debug.config.rules import Config, ConfigRule, Quantize
from fp8debug.config.selectors import Layers, Section
from fp8debug.config.yaml_reader import OWN_NAMESPACE, RULE_KEYS, SETTINGS, TE_NAMESPACE, VERSION
from fp8debug.numerics.recipes import Recipe, Scheme
from fp8debug.numerics.statistics import Statistic


def to_yaml(config: Config | ConfigRule) -> str:
    """The text of a config file. Sections that came from a file keep Transformer Engine's format.

    That format has no word for a recipe, or for rules that overlap, so rules made in Python go
    under the `fp8debug` namespace. A `Statistic` is written as its name. Code cannot be written.

    Args:
        config: A `Config`, or one rule.

    Returns:
        YAML that `load_config` reads back.

    Example:
        >>> import fp8debug as fd
        >>> print(fd.to_yaml(fd.Quantize("mxfp8", layers="^up$")), end="")
        rules:
          enabled: true
          fp8debug:
            version: 2
            rules:
            - rule: Quantize
              layers: '^up$'
              recipe: mxfp8
    """
    from fp8debug.config import yaml_file

    config = Config(config)
    parts = _parts(config.rules)
    settings = {key: _plain(value) for key in SETTINGS if (value := getattr(config, key))}
    if not parts or (settings and all(isinstance(part, Section) for part in parts)):
        parts.append([])
    taken = {part.name for part in parts if isinstance(part, Section)}
    numbered = (f"rules_{n}" if n > 1 else "rules" for n in itertools.count(1))
    free_names = (name for name in numbered if name not in taken)
    sections = {}
    for part in parts:
        if isinstance(part, Section):
            sections[part.name] = _source(part)
        else:
            body = {"version": VERSION, **settings, "rules": [_rule(rule) for rule in part]}
            sections[next(free_names)], settings = {"enabled": True, OWN_NAMESPACE: body}, {}
    return yaml_file.write(YamlNode.of(sections))


def _parts(rules: tuple[ConfigRule, ...]) -> list[Section | list[ConfigRule]]:
    """In order: the untouched sections of one file, and the runs of other rules between them.

    Sections of two files may select the same layer, which in one file would be an error.
    """
    parts: list[Section | list[ConfigRule]] = []
    written: dict[str, Section] = {}
    for section, group in itertools.groupby(rules, lambda rule: rule.layers):
        group = list(group)
        if (
            isinstance(section, Section)
            and section.name not in written
            and next(iter(written.values()), section).rivals is section.rivals
            and section.rules == tuple(dataclasses.replace(rule, layers=None) for rule in group)
        ):
            written[section.name] = section
            parts.append(section)
        elif active := [rule for rule in group if type(rule) is not ConfigRule]:
            if parts and isinstance(last := parts[-1], list):
                last += active
            else:
                parts.append(active)
    return parts


def _source(section: Section) -> dict[str, YamlNode]:
    """The section as it was read, with today's names for the features that were renamed."""
    keys = section.source.mapping(section.name)
    if TE_NAMESPACE not in keys or not isinstance(features := keys[TE_NAMESPACE].value, dict):
        return keys
    renamed = {old: new for old, new in RENAMED.items() if new not in features}
    return keys | {TE_NAMESPACE: YamlNode({renamed.get(k, k): v for k, v in features.items()})}


def _rule(rule: ConfigRule) -> dict[str, object]:
    if isinstance(rule, Quantize) and type(rule) is not Quantize:
        raise ValueError("YAML cannot hold a plan's calibration. Store the plan with plan.save.")
    if type(rule) not in RULE_KEYS:
        raise ValueError(
            f"YAML holds no code, so it cannot hold {rule!r}. Add that rule after loading, or "
            "name it as a feature in the file and pass it to load_config(features=...)."
        )
    defaults = {field.name: field.default for field in dataclasses.fields(rule)}
    values = {key: getattr(rule, key) for key in RULE_KEYS[type(rule)]}
    if values["layers"] == "":
        values["layers"] = None
    given = {k: _plain(v) for k, v in values.items() if k == "stats" or v != defaults[k]}
    return {"rule": type(rule).__name__, **given}


def _plain(value: object) -> object:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Recipe):
        return {"name": value.name, **value.options} if value.options else value.name
    if isinstance(value, Kernel):
        return dataclasses.asdict(value)
    if isinstance(value, Statistic):
        return value.name
    if isinstance(value, Section | Layers):
        return (value.layers if isinstance(value, Section) else value).data()
    if isinstance(value, Scheme) or hasattr(value, "selects"):
        raise ValueError(
            f"YAML holds no code, so it cannot hold a {type(value).__name__}. Use a built-in "
            "recipe and a regular expression, or add that rule after loading."
        )
    return value
