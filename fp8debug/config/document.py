"""YAML as a tree of text that knows its lines.

The tree is built from the parser's events, so no tag can make an object. A scalar stays text until
its key says what it is: `no` can name a layer, and `"10"` can be a frequency.
"""

import contextlib
import dataclasses
import difflib
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from fp8debug.files import stored
from fp8debug.messages import check_name, printable

MAX_BYTES = 2**20
MAX_VALUES = 50_000  # with every alias expanded
MAX_DEPTH = 32

_NULLS = ("", "~", "null", "Null", "NULL", "None")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = re.compile(r"[-+]?(\d[\d_]{0,40}\.?\d{0,40}|\.\d{1,40})([eE][-+]?\d{1,3})?", re.ASCII)
_TAGS = ("str", "int", "float", "bool", "null", "seq", "map")
_LOOKALIKES = {"\t": "a tab", "\xa0": "a no-break space", "\u3000": "a wide space"}
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d"


class YamlError(ValueError):
    """A fault whose message starts with its file and line."""


@dataclasses.dataclass(frozen=True)
class YamlNode:
    value: "str | list[YamlNode] | dict[str, YamlNode]"
    where: str = ""  # "file:line"; in a mapping, the line of the key
    quoted: bool = False

    @classmethod
    def of(cls, value: Any) -> "YamlNode":
        if isinstance(value, YamlNode):
            return value
        if isinstance(value, Mapping):
            return cls({key: cls.of(item) for key, item in value.items()})
        if isinstance(value, list | tuple):
            return cls([cls.of(item) for item in value])
        if isinstance(value, str):
            bare = re.fullmatch(r"[a-zA-Z][\w%]*", value) and cls(value).data() == value
            return cls(value, quoted=not bare)
        return cls("null" if value is None else str(value).lower())

    def error(self, message: str) -> YamlError:
        return YamlError(f"{self.where}: {message}")

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Gives this line to the errors of code that knows nothing of files."""
        try:
            yield
        except YamlError:
            raise
        except (ValueError, TypeError) as error:
            raise self.error(str(error)) from None

    @property
    def is_null(self) -> bool:
        return not self.quoted and self.value in _NULLS

    def _expected(self, what: str) -> YamlError:
        if isinstance(self.value, str):
            found = "nothing" if self.is_null else repr(self.value[:80])
        else:
            found = "a list" if isinstance(self.value, list) else "keys and values"
        return self.error(f"Expected {what}, but found {found}.")

    def mapping(self, what: str, valid: Iterable[str] | None = None) -> "dict[str, YamlNode]":
        if not isinstance(self.value, dict):
            raise self._expected(f"indented `key: value` lines for {what}")
        if valid is not None:
            for key, item in self.value.items():
                with item.blamed():
                    check_name(f"{what} key", key, valid)
        return self.value

    def required(self, what: str, key: str, example: str) -> "YamlNode":
        keys = self.mapping(what)
        if key in keys:
            return keys[key]
        for slip in difflib.get_close_matches(key, keys, n=1, cutoff=0.8):
            raise keys[slip].error(f"{what} needs the key {key!r}, but has {slip!r}.")
        raise self.error(f"{what} needs the key {key!r}, as in `{key}: {example}`.")

    def items(self, limit: int = MAX_VALUES) -> "list[YamlNode]":
        """A single value is a list of one, and nothing is an empty list."""
        if isinstance(self.value, list):
            if len(self.value) > limit:
                raise self.error(f"This list has {len(self.value)} items; the limit is {limit}.")
            return self.value
        if isinstance(self.value, str) and not self.quoted and "," in self.value:
            raise self.error(f"A list needs brackets: write [{printable(self.value[:80])}].")
        return [] if self.is_null else [self]

    def text(self, what: str = "a name") -> str:
        if not isinstance(self.value, str) or not self.value or self.is_null:
            raise self._expected(what)
        return self.value

    def name(self, kind: str, valid: Iterable[str]) -> str:
        with self.blamed():
            check_name(kind, self.text(f"the name of a {kind}"), valid)
        return self.text()

    def flag(self) -> bool:
        word = self.text("true or false").strip().lower()
        if word not in (*_FLAGS, "0", "1"):
            raise self._expected("true or false")
        return _FLAGS.get(word, word == "1")

    def integer(self) -> int:
        text = self.text("a whole number").strip()
        number = Decimal(text.replace("_", "")) if _NUMBER.fullmatch(text) else None
        if number is None or number != number.to_integral_value():
            raise self._expected("a whole number")
        return int(number)

    def number(self) -> int | float:
        text = self.text("a number").strip()
        if not _NUMBER.fullmatch(text):
            raise self._expected("a number")
        return float(text.replace("_", "")) if set(text) & set(".eE") else self.integer()

    def data(self) -> Any:
        """Plain Python values, typed by their looks, for keys that only a user's code knows."""
        if isinstance(self.value, dict):
            return {key: item.data() for key, item in self.value.items()}
        if isinstance(self.value, list):
            return [item.data() for item in self.value]
        if self.quoted or self.is_null:
            return self.value if self.quoted else None
        if re.fullmatch(r"[-+]?\.inf|\.nan", self.value.lower()):
            return float(self.value.replace(".", ""))
        if _NUMBER.fullmatch(self.value):
            return self.number()
        return _FLAGS.get(self.value.lower(), self.value)


def read(path: str | os.PathLike[str]) -> YamlNode:
    from ruamel.yaml import YAML, error, events, reader

    file = printable(os.fspath(path))
    with stored.on_disk(path) as local, local.open("rb") as stream:
        raw = stream.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise YamlError(f"{file} is larger than the limit for a config, {MAX_BYTES:,} bytes.")
    text = _decode(raw, file)
    try:
        builder = _Builder(file, YAML(typ="safe", pure=True).parse(text))
        starts = (event for event in builder.events if isinstance(event, events.NodeEvent))
        documents = [node for event in starts if not (node := builder.build(event, 0)).is_null]
    except error.MarkedYAMLError as fault:
        raise _syntax_error(fault, text, file) from None
    except reader.ReaderError as fault:
        line = text.count("\n", 0, fault.position) + 1
        raise YamlError(
            f"{file}:{line}: YAML does not allow the character {fault.character:#04x}. "
            "Delete it, or check that this is a text file."
        ) from None
    except AssertionError as fault:  # how the parser refuses a %YAML version
        raise YamlError(f"{file}:1: Not valid YAML: {fault}.") from None
    if len(documents) > 1:
        raise documents[1].error("A second YAML document starts here. Delete the `---` above it.")
    return documents[0] if documents else YamlNode({}, f"{file}:1")


def _decode(raw: bytes, file: str) -> str:
    encoding = json.detect_encoding(raw)  # YAML 1.2 tells encodings apart as JSON does.
    try:
        text = raw.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as fault:
        line = raw.count(b"\n", 0, fault.start) + 1
        raise YamlError(
            f"{file}:{line}: The byte {raw[fault.start]:#04x} is not {fault.encoding.upper()} "
            "text. Save the file with the encoding UTF-8."
        ) from None
    return re.sub(r"\r+\n?", lambda m: "\n" if m[0][-1] == "\n" else "\n" * len(m[0]), text)


def _syntax_error(fault: Any, text: str, file: str) -> YamlError:
    mark = fault.problem_mark or fault.context_mark
    lines = text.split("\n")
    line = lines[min(mark.line, len(lines) - 1)]
    hint = "Check the indentation, and put quotes around a value that holds any of :[]{}#*&%."
    for character, name in _LOOKALIKES.items():
        if character in line:
            hint = f"This line has {name}, and YAML needs plain spaces."
    if line.lstrip().startswith("```"):
        hint = "Delete Markdown's code fences."
    start = fault.context_mark
    inside = f" ({fault.context} from line {start.line + 1})" if start and fault.context else ""
    problem = printable(f"{fault.problem}{inside}")
    return YamlError(f"{file}:{mark.line + 1}: Not valid YAML: {problem}. {hint}")


class _Builder:
    """Builds nodes from events. Aliases share a node, and count as all that it holds."""

    def __init__(self, file: str, events: Iterator[Any]):
        self.file, self.events = file, events
        self.anchors: dict[str, tuple[YamlNode, int, int]] = {}  # with the node's size and height
        self.count = self.deepest = 0

    def build(self, event: Any, depth: int) -> YamlNode:
        here = YamlNode("", f"{self.file}:{event.start_mark.line + 1}")
        kind, before, outer = type(event).__name__, self.count, self.deepest
        if kind == "AliasEvent":
            if event.anchor not in self.anchors:
                raise here.error(
                    f"The alias *{printable(event.anchor)} has no complete anchor above it. "
                    "If it is meant as text, put quotes around it; in a pattern write .* for *."
                )
            node, size, height = self.anchors[event.anchor]
            self._spend(here, size, depth + height)
            return node
        self.deepest = depth
        self._spend(here, 1, depth)
        tag = event.tag and str(event.tag).removeprefix("tag:yaml.org,2002:")
        if tag and tag not in _TAGS:
            raise here.error(f"The tag {tag!r} is not allowed: a config holds only plain data.")
        if kind == "ScalarEvent":
            node = YamlNode(event.value, here.where, quoted=bool(event.style) or tag == "str")
            self._check_typography(node)
        else:
            children = []
            while not type(child := next(self.events)).__name__.endswith("EndEvent"):
                children.append(self.build(child, depth + 1))
            node = YamlNode(
                children if kind == "SequenceStartEvent" else _pairs(children), here.where
            )
        if event.anchor:
            self.anchors[event.anchor] = node, self.count - before, self.deepest - depth
        self.deepest = max(self.deepest, outer)
        return node

    def _spend(self, here: YamlNode, size: int, depth: int) -> None:
        self.count, self.deepest = self.count + size, max(self.deepest, depth)
        if self.count > MAX_VALUES:
            raise here.error(
                f"With aliases expanded, this passes the limit of {MAX_VALUES:,} values."
            )
        if depth > MAX_DEPTH:
            raise here.error(f"This is nested deeper than the limit of {MAX_DEPTH} levels.")

    @staticmethod
    def _check_typography(node: YamlNode) -> None:
        """What a word processor leaves is valid YAML, but as a layer's name it matches nothing."""
        if node.quoted or not isinstance(node.value, str) or not node.value:
            return
        if node.value[0] in _CURLY_QUOTES:
            raise node.error(f"{node.value!r} has curly quotes. Use straight ones.")
        for character, name in _LOOKALIKES.items():
            if character in node.value:
                raise node.error(f"{node.value[:80]!r} has {name}, and YAML needs plain spaces.")


def _pairs(children: list[YamlNode]) -> dict[str, YamlNode]:
    own: dict[str, YamlNode] = {}
    merged: dict[str, YamlNode] = {}
    for key, item in zip(children[::2], children[1::2], strict=True):
        if not isinstance(key.value, str):
            raise key.error("A key must be a name, not a list or a mapping.")
        if key.value == "<<" and not key.quoted:
            for source in item.items():
                merged |= {k: v for k, v in source.mapping("`<<`").items() if k not in merged}
        elif key.value in own:
            raise key.error(
                f"The key {key.value!r} is a duplicate of the one at {own[key.value].where}. "
                "Rename or join them."
            )
        else:
            own[key.value] = dataclasses.replace(item, where=key.where)
    return merged | own


def write(root: YamlNode) -> str:
    """Scalars keep their spelling. A list of scalars takes one line."""
    from ruamel.yaml import YAML, events

    def walk(node: YamlNode) -> Iterator[Any]:
        if isinstance(node.value, str):
            text = "null" if node.is_null else node.value
            style = "'" if node.quoted else None
            yield events.ScalarEvent(None, None, (True, True, True), text, style=style)
        elif isinstance(node.value, list):
            flow = not any(isinstance(item.value, dict) for item in node.value)
            yield events.SequenceStartEvent(None, None, True, flow_style=flow)
            for item in node.value:
                yield from walk(item)
            yield events.SequenceEndEvent()
        else:
            yield events.MappingStartEvent(None, None, True, flow_style=False)
            for key, item in node.value.items():
                yield from walk(YamlNode.of(key))
                yield from walk(item)
            yield events.MappingEndEvent()

    body = list(walk(root))
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.width = MAX_BYTES
    start = events.StreamStartEvent(), events.DocumentStartEvent()
    yaml.emit([*start, *body, events.DocumentEndEvent(), events.StreamEndEvent()], text)
    count = sum(isinstance(event, events.NodeEvent) for event in body)
    if count > MAX_VALUES or len(text.getvalue().encode()) > MAX_BYTES:
        raise ValueError(
            f"This passes the limit for a config file, {MAX_VALUES:,} values and {MAX_BYTES:,} "
            "bytes, so it could not be read back. Join rules that differ only in their layers."
        )
    return text.getvalue()
