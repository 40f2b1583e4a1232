"""The `layers` of a YAML section, as a selector for rules."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

from fp8debug.config.document import YamlNode
from fp8debug.config.rules import ConfigRule
from fp8debug.names import LayerId

KEYS = ("exact_layer_names", "layer_name_regex_pattern", "layer_types", "layer_numbers")


@dataclasses.dataclass(frozen=True, repr=False)
class Layers:
    """Selects the layers that pass every test given, by their name or with dots for its slashes."""

    exact: tuple[str, ...] = ()
    pattern: str = ""
    types: tuple[str, ...] = ()
    numbers: tuple[tuple[int, int], ...] = ()  # ranges that include both ends

    def selects(self, names: Sequence[str]) -> bool:
        return any(self._matches(n) or self._matches(n.replace("/", ".")) for n in names)

    def _matches(self, name: str) -> bool:
        if self.exact:
            return name in self.exact
        if self.pattern:
            return bool(re.search(self.pattern, name))
        if self.types and not any(part in name for part in self.types):
            return False
        # In `proj#1` the digit counts the uses of one weight: it is no layer's number.
        once = dataclasses.replace(LayerId.parse(name), use=0)
        number = re.search(r"\d+", re.sub(r"fc\d+", "", str(once)))
        inside = number and any(low <= int(number[0]) <= high for low, high in self.numbers)
        return not self.numbers or bool(inside)

    def data(self) -> Mapping[str, object]:
        numbers = [low if low == high else f"{low}-{high}" for low, high in self.numbers]
        values = list(self.exact), self.pattern, list(self.types), numbers
        given = {key: value for key, value in zip(KEYS, values, strict=True) if value}
        return given or {"layer_types": ["all"]}

    def __repr__(self) -> str:
        return " and ".join(f"{key} {value!r}" for key, value in self.data().items())


@dataclasses.dataclass(frozen=True, repr=False)
class Section:
    """The layers of one section, which no other section of its file may select."""

    name: str
    layers: Layers
    # What the file said, and the rules that came of it, so that it can be written back as it was.
    source: YamlNode = dataclasses.field(compare=False)
    rules: tuple[ConfigRule, ...] = dataclasses.field(compare=False)
    # The layers of every section of the file, this one included, by its name and line.
    rivals: Mapping[str, Layers] = dataclasses.field(compare=False)

    def selects(self, names: Sequence[str]) -> bool:
        if not self.layers.selects(names):
            return False
        owners = [section for section, layers in self.rivals.items() if layers.selects(names)]
        if len(owners) > 1:
            raise ValueError(
                f"The layer {names[-1]!r} is selected by {len(owners)} sections: "
                f"{', '.join(owners)}. A layer can be in only one. Narrow their `layers`, or join "
                "their features."
            )
        return True

    def __repr__(self) -> str:
        return f"<section {self.name!r} at {self.source.where}: {self.layers!r}>"


def read_layers(node: YamlNode) -> Layers:
    """Exact names decide alone, and failing those a pattern. Types and numbers must both hold."""
    listed = node.mapping("layers", KEYS).items()
    keys = {key: item for key, item in listed if item.value != [] and not item.is_null}
    if not keys:
        raise node.error(f"layers needs a value for one of {', '.join(KEYS)}.")
    items = lambda key: keys[key].items() if key in keys else []
    exact, types = (tuple(item.text() for item in items(key)) for key in (KEYS[0], KEYS[2]))
    pattern = read_pattern(keys[KEYS[1]]) if KEYS[1] in keys else ""
    numbers = tuple(_range(item) for item in items("layer_numbers") if item.value != "all")
    if exact or pattern:
        return Layers(exact, "" if exact else pattern)
    every_number = len(numbers) < len(items("layer_numbers"))
    return Layers(types=() if "all" in types else types, numbers=() if every_number else numbers)


def read_pattern(node: YamlNode) -> str:
    pattern = node.text("a regular expression, in quotes if it starts with [ or {")
    node.call(ConfigRule, layers=pattern)  # which checks it
    return pattern


def _range(node: YamlNode) -> tuple[int, int]:
    text = node.text("a layer number")
    if ends := re.fullmatch(r" *(\d{1,18}) *- *(\d{1,18}) *", text):
        low, high = int(ends[1]), int(ends[2])
    else:
        low = high = node.integer()
    if not 0 <= low <= high:
        raise node.error(
            f"layer_numbers holds numbers from 0, or ranges such as 2-5, not {text!r}."
        )
    return low, high
