"""From a file to a `YamlNode`, and back. Import it late: nothing else needs ruamel.yaml.

The tree is made of the nodes that the library composes, before it would give them types. So no tag
can make an object, and a scalar keeps its spelling and its line.
"""

import io
import itertools
import os
import re
from collections.abc import Iterable

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.resolver import BaseResolver, VersionedResolver

from fp8debug.config.document import YamlNode
from fp8debug.config.limits import MAX_BYTES, MAX_DEPTH, MAX_VALUES
from fp8debug.files import stored
from fp8debug.messages import printable

_TAGS = ("str", "int", "float", "bool", "null", "seq", "map")
_LOOKALIKES = {"\t": "a tab", "\xa0": "a no-break space", "\u3000": "a wide space"}
_CURLY_QUOTES = ("\u2018", "\u2019", "\u201c", "\u201d")
_TOO_DEEP = f"This is nested deeper than the limit of {MAX_DEPTH} levels."
_TOO_MANY = f"With aliases expanded, this passes the limit of {MAX_VALUES:,} values."
_NO_ANCHOR = (
    "The alias *{} has no complete anchor above it. "
    "If it is meant as text, put quotes around it; in a pattern write .* for *."
)


class _Untyped(VersionedResolver):
    """Takes no scalar for a number or a date, so none is converted, or quoted to prevent that."""

    resolve = BaseResolver.resolve


def _library() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver, yaml.max_depth, yaml.width = _Untyped, MAX_DEPTH + 1, MAX_BYTES
    yaml.composer.warn_double_anchors = False
    return yaml


def read(path: str | os.PathLike[str]) -> YamlNode:
    file = printable(os.fspath(path))
    with stored.on_disk(path) as local, local.open("rb") as stream:
        raw = stream.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise ValueError(f"{file} is larger than the limit for a config, {MAX_BYTES:,} bytes.")
    yaml = _library()
    try:
        trees = [_tree(root, file) for root in yaml.compose_all(raw)]
    except MarkedYAMLError as fault:
        line = (fault.problem_mark or fault.context_mark).line + 1
        raise ValueError(f"{file}:{line}: {_explained(fault)}") from None
    except ReaderError as fault:
        if fault.encoding == "unicode":  # It did decode, and the position counts characters.
            line = raw.decode(yaml.reader.encoding).count("\n", 0, fault.position) + 1
            problem = f"YAML does not allow the character {fault.character:#04x}."
        else:
            line = raw.count(b"\n", 0, fault.position) + 1
            problem = f"The byte {fault.character:#04x} is not {fault.encoding.upper()} text."
        raise ValueError(f"{file}:{line}: {problem} Save the file as plain UTF-8 text.") from None
    except AssertionError as fault:  # how the parser refuses a %YAML version
        raise ValueError(f"{file}:1: Not valid YAML: {fault}.") from None
    documents = [tree for tree in trees if not tree.is_null]
    if len(documents) > 1:
        raise documents[1].error("A second YAML document starts here. Delete the `---` above it.")
    return documents[0] if documents else YamlNode({}, f"{file}:1")


def _explained(fault: MarkedYAMLError) -> str:
    if isinstance(fault, MaxDepthExceededError):
        return _TOO_DEEP
    if alias := re.fullmatch(r"found undefined alias '(.*)'", str(fault.problem)):
        return _NO_ANCHOR.format(alias[1])
    start, mark = fault.context_mark, fault.problem_mark or fault.context_mark
    lines = re.split(r"\r\n?|\n", mark.buffer)[: mark.line + 1]
    hint = "Check the indentation, and put quotes around a value that holds any of :[]{}#*&%."
    for number, line in enumerate(lines, 1):  # The parser may stumble some lines after the cause.
        if lookalike := _lookalike(line.partition("#")[0]):
            hint = f"Line {number} {lookalike}"
        if line.lstrip("\ufeff ").startswith("```"):
            hint = "Delete Markdown's code fences."
    inside = f" ({fault.context} from line {start.line + 1})" if start and fault.context else ""
    return f"Not valid YAML: {printable(fault.problem)}{inside}. {hint}"


def _lookalike(text: str) -> str | None:
    name = next((name for character, name in _LOOKALIKES.items() if character in text), None)
    return name and f"has {name}, and YAML needs plain spaces."


def _tree(root: Node, file: str) -> YamlNode:
    """With its aliases expanded, within the limits."""
    count = itertools.count(1)
    line_of = lambda node: f"{file}:{node.start_mark.line + 1}"

    def expanded(node: Node, parents: tuple[Node, ...]) -> YamlNode:
        where, path = line_of(node), (*parents, node)
        if node in parents:
            raise ValueError(f"{where}: {_NO_ANCHOR.format(printable(node.anchor))}")
        if (too_deep := len(parents) > MAX_DEPTH) or next(count) > MAX_VALUES:
            # The section that uses the aliases is at fault, and not the anchor that they end in.
            raise ValueError(f"{line_of(path[1])}: {_TOO_DEEP if too_deep else _TOO_MANY}")
        if (tag := str(node.tag).removeprefix("tag:yaml.org,2002:")) not in _TAGS:
            raise ValueError(f"{where}: The tag {tag!r} is not allowed: a config holds only data.")
        if isinstance(node, ScalarNode):
            if node.style or (node.ctag.handle and tag == "str"):
                return YamlNode(node.value, where, quoted=True)
            return _bare(node.value, where)
        if isinstance(node, SequenceNode):
            return YamlNode([expanded(item, path) for item in node.value], where)
        pairs = [(expanded(key, path), expanded(item, path)) for key, item in node.value]
        return YamlNode(_keyed(pairs), where)

    return expanded(root, ())


def _bare(text: str, where: str) -> YamlNode:
    """What a word processor leaves is valid YAML, but as a layer's name it matches nothing."""
    if text.startswith(_CURLY_QUOTES):
        raise ValueError(f"{where}: {text!r} has curly quotes. Use straight ones.")
    if lookalike := _lookalike(text):
        raise ValueError(f"{where}: {text[:80]!r} {lookalike}")
    return YamlNode(text, where)


def _keyed(pairs: Iterable[tuple[YamlNode, YamlNode]]) -> dict[str, YamlNode]:
    """Each value with the line of its key. The library's loader forgets that of a merged one."""
    own: dict[str, YamlNode] = {}
    merged: dict[str, YamlNode] = {}
    for key, item in pairs:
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
            own[key.value] = YamlNode(item.value, key.where, item.quoted)
    return merged | own


def write(root: YamlNode) -> str:
    """Scalars keep their spelling. A list of scalars takes one line."""
    text, count = io.StringIO(), itertools.count()

    def styled(node: YamlNode) -> Node:
        next(count)
        if isinstance(node.value, dict):
            pairs = [(styled(YamlNode.of(key)), styled(item)) for key, item in node.value.items()]
            return MappingNode(_Untyped.DEFAULT_MAPPING_TAG, pairs, flow_style=False)
        if isinstance(node.value, list):
            items = list(map(styled, node.value))
            flow = not any(isinstance(item, MappingNode) for item in items)
            return SequenceNode(_Untyped.DEFAULT_SEQUENCE_TAG, items, flow_style=flow)
        word = "null" if node.is_null else node.value
        return ScalarNode(_Untyped.DEFAULT_SCALAR_TAG, word, style="'" if node.quoted else None)

    _library().serialize(styled(root), text)
    if next(count) > MAX_VALUES or len(text.getvalue().encode()) > MAX_BYTES:
        raise ValueError(
            f"This passes the limit for a config file, {MAX_VALUES:,} values and {MAX_BYTES:,} "
            "bytes, so it could not be read back. Join rules that differ only in their layers."
        )
    return text.getvalue()
