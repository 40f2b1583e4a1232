"""Wording that errors and printed tables share."""

import difflib
from collections.abc import Iterable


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


def printable(text: object) -> str:
    """Users' text with its control characters spelt out, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def table(header: Iterable[str], rows: Iterable[Iterable[object]], text_columns: int = 1) -> str:
    """A plain-text table: the first `text_columns` align left, and the numbers right."""
    cell = lambda value: f"{value:.4g}" if isinstance(value, float) else printable(value)
    lines = [[cell(value) for value in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    align = [str.ljust if i < text_columns else str.rjust for i in range(len(widths))]
    return "\n".join(
        "  ".join(
            pad(text, width) for pad, text, width in zip(align, line, widths, strict=True)
        ).rstrip()
        for line in lines
    )
