"""Wording that errors and printed results share."""

import difflib
import re
from collections.abc import Iterable, Sequence

_FORMAT = re.compile(r"(mx|nv)?(fp|bf|nf|int)(4|6|8|16|32|(?![a-z]))")
_SHOWN = 20


class RangeWarning(UserWarning):
    """A value lies beyond the range of a dtype. `check_range` and `cast_weights` warn with it.

    To make it an error, use `warnings.simplefilter("error", fd.RangeWarning)`.
    """


def nearest(word: object, valid: Iterable[str]) -> str:
    """A sentence that offers the valid names closest to `word`."""
    word, valid = str(word), list(dict.fromkeys(valid))
    close = _of_same_format(word, valid)
    if close is None:
        close = difflib.get_close_matches(word, valid, n=3, cutoff=0.6)
    if 0 < len(close) <= _SHOWN:
        return f"Did you mean {' or '.join(map(repr, close))}?"
    shown = difflib.get_close_matches(word, close or valid, n=_SHOWN, cutoff=0)
    more = f" and {len(valid) - len(shown)} more" if len(valid) > len(shown) else ""
    return f"Valid names: {', '.join(map(repr, sorted(shown)))}{more}."


def _of_same_format(word: str, valid: Sequence[str]) -> list[str] | None:
    """All the names that `word` may stand for, or None unless these are names of formats.

    Spelling is no guide there: `mxfp8` looks most like `fp8`, and rounds quite differently.
    """
    word = word.lower().replace("bfloat", "bf").replace("float", "fp")
    if not (found := _FORMAT.match(word)) or not any(_FORMAT.match(n.lower()) for n in valid):
        return None
    family = [name for name in valid if name.lower().startswith(found[0])]
    family = family or [name for name in valid if found[0] in name.lower()]
    parts = lambda name: set(re.split(r"[-_ ]", name.lower())) - {"", "per"}
    alike = lambda part, name: bool(difflib.get_close_matches(part, parts(name), cutoff=0.8))
    shared = [sum(alike(part, name) for part in parts(word[found.end() :])) for name in family]
    return [name for name, count in zip(family, shared, strict=True) if count == max(shared)]


def check_name(kind: str, word: object, valid: Iterable[str]) -> None:
    """Refuses a `word` that is not one of the `valid` names of this kind."""
    valid = list(valid)
    if word not in valid:
        raise ValueError(f"Unknown {kind} {word!r}. {nearest(word, valid)}")


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def percent(fraction: float) -> str:
    if 0 < fraction < 1e-5:
        return "under 0.001%"
    return f"{100 * fraction:.0f}%" if fraction >= 0.0995 else f"{100 * fraction:.2g}%"


def at(source: str) -> str:
    """What follows an operation's name. A library's own operation may have no line."""
    return f" at {source}" if source else ""


def typed(dtype: object, shape: Sequence[int]) -> str:
    """An array's type, such as float32[2, 3]."""
    return f"{dtype}{list(shape)}"


def printable(text: object) -> str:
    """Users' text with its control characters spelt out, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
