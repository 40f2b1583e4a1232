"""Wording that errors and printed results share."""

import difflib
from collections.abc import Iterable, Sequence


def nearest(word: object, valid: Iterable[str]) -> str:
    """A sentence that offers the valid names closest to `word`."""
    valid = list(dict.fromkeys(valid))
    if close := difflib.get_close_matches(str(word), valid, n=3, cutoff=0.6):
        return f"Did you mean {' or '.join(map(repr, close))}?"
    shown = difflib.get_close_matches(str(word), valid, n=12, cutoff=0) if valid else []
    more = f" and {len(valid) - len(shown)} more" if len(valid) > len(shown) else ""
    return f"Valid names: {', '.join(map(repr, sorted(shown)))}{more}."


def check_name(kind: str, word: object, valid: Iterable[str]) -> None:
    """Refuses a `word` that is not one of the `valid` names of this kind."""
    valid = list(valid)
    if word not in valid:
        raise ValueError(f"Unknown {kind} {word!r}. {nearest(word, valid)}")


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def typed(dtype: object, shape: Sequence[int]) -> str:
    """An array's type, such as float32[2, 3]."""
    return f"{dtype}{list(shape)}"


def printable(text: object) -> str:
    """Users' text with its control characters spelt out, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
