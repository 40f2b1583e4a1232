"""YAML as a tree of text that knows its lines.

A scalar stays text until its key says what it is: `no` can name a layer, and `"10"` can be a
frequency.
"""

import dataclasses
import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import TypeAlias, TypeVar

from fp8debug.config.limits import MAX_VALUES
from fp8debug.messages import check_name, printable

_NULLS = ("", "~", "null", "Null", "NULL", "None")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = re.compile(r"[-+]?(\d[\d_]{0,40}\.?\d{0,40}|\.\d{1,40})([eE][-+]?\d{1,3})?", re.ASCII)

T = TypeVar("T")
Data: TypeAlias = "bool | int | float | str | list[Data] | dict[str, Data] | None"
Readers = Mapping[str, Callable[["YamlNode"], object]]  # how to read the value of each key


@dataclasses.dataclass(frozen=True)
class YamlNode:
    value: "str | list[YamlNode] | dict[str, YamlNode]"
    where: str = ""  # "file:line"; in a mapping, the line of the key
    quoted: bool = False

    @classmethod
    def of(cls, value: object) -> "YamlNode":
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

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.where}: {message}")

    def call(self, function: Callable[..., T], /, *args: object, **kwargs: object) -> T:
        """Gives this line to the errors of a function that knows nothing of files."""
        try:
            return function(*args, **kwargs)
        except (ValueError, TypeError) as error:
            raise self.error(str(error)) from None

    @property
    def is_null(self) -> bool:
        return not self.quoted and self.value in _NULLS

    def _expected(self, what: str) -> ValueError:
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
                item.call(check_name, f"{what} key", key, valid)
        return self.value

    def fields(self, what: str, readers: Readers, others: Iterable[str] = ()) -> dict[str, object]:
        """The value of each key that has a reader. The `others` are left to the caller."""
        keys = self.mapping(what, [*others, *readers])
        return {key: readers[key](item) for key, item in keys.items() if key in readers}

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
        self.call(check_name, kind, self.text(f"the name of a {kind}"), valid)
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

    def data(self) -> Data:
        """Plain Python values, typed by their looks, for keys that only a user's code knows."""
        if isinstance(self.value, dict):
            return {key: item.data() for key, item in self.value.items()}
        if isinstance(self.value, list):
            return [item.data() for item in self.value]
        if self.quoted or self.is_null:
            return self.value if self.quoted else None
        word = self.value.lower()
        if re.fullmatch(r"[-+]?\.inf|\.nan", word):
            return float(word.replace(".", ""))
        if _NUMBER.fullmatch(word):
            return float(word.replace("_", "")) if set(word) & set(".e") else self.integer()
        return _FLAGS.get(word, self.value)
