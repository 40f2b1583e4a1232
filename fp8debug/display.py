"""How results show themselves: as text in a terminal, and as HTML in a notebook."""

import contextlib
import dataclasses
import html
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar, overload

from fp8debug.messages import printable

T = TypeVar("T")


class Table:
    """The first `text_columns` align left, and the numbers right."""

    def __init__(
        self, header: Iterable[str], rows: Iterable[Iterable[object]], text_columns: int = 1
    ) -> None:
        cell = lambda value: f"{value:.4g}" if isinstance(value, float) else printable(value)
        self.lines = [[cell(value) for value in row] for row in [header, *rows]]
        self.is_text = [i < text_columns for i in range(len(self.lines[0]))]

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.lines, strict=True)]
        pad = lambda text, width, is_text: text.ljust(width) if is_text else text.rjust(width)
        return "\n".join(
            "  ".join(map(pad, line, widths, self.is_text)).rstrip() for line in self.lines
        )

    def html(self) -> str:
        def row(tag: str, line: list[str]) -> str:
            sides = ("left" if is_text else "right" for is_text in self.is_text)
            cells = (
                f'<{tag} style="text-align:{side};padding:.2em .6em">{html.escape(text)}</{tag}>'
                for text, side in zip(line, sides, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        header, *body = self.lines
        rows = "".join(row("td", line) for line in body)
        start = '<table style="margin:.4em 0;font-variant-numeric:tabular-nums">'
        return f"{start}<thead>{row('th', header)}</thead><tbody>{rows}</tbody></table>"


@dataclasses.dataclass(frozen=True)
class Card:
    """A finding as it is shown. Its first paragraph is its headline. Only a page has `places`."""

    paragraphs: tuple[str, ...]
    places: Table | None = None
    is_mild: bool = False

    def __str__(self) -> str:
        return "\n".join(map(wrapped, self.paragraphs))

    def html(self) -> str:
        style = "margin:.3em 0;overflow-wrap:anywhere"
        headline, *rest = self.paragraphs
        lines = [html_line(headline, f"{style};font-weight:600")]
        lines += [html_line(text, style) for text in rest]
        return html_block(lines, "border-left:3px solid #c0392b;padding:.1em .8em;margin:1em 0")


# A string is one line, and may be empty.
Parts = Iterable[str | Table | Card]


def as_text(parts: Parts) -> str:
    return "\n".join(printable(part) if isinstance(part, str) else str(part) for part in parts)


def wrapped(text: str) -> str:
    return textwrap.fill(printable(text), 96, break_long_words=False, break_on_hyphens=False)


def spaced(groups: Iterable[Parts]) -> Parts:
    """The groups that are not empty, with a blank line between each and the next."""
    return [part for group in map(list, groups) if group for part in ("", *group)][1:]


def html_line(text: str, style: str) -> str:
    return f'<div style="{style}">{html.escape(printable(text))}</div>'


def html_block(children: Iterable[str], style: str = "") -> str:
    """The classes keep MathJax from reading a layer's name as a formula."""
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{"".join(children)}</div>'


class Displayed:
    """A result that states its parts once. A dataclass of this kind needs `repr=False`."""

    def _parts(self) -> Parts:
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_text(self._parts())

    def _repr_html_(self) -> str:
        line = lambda text: html_line(text, "white-space:pre-wrap;min-height:.7em")
        return html_block(line(p) if isinstance(p, str) else p.html() for p in self._parts())


class Listing(Sequence[T]):
    """A result that reads as the sequence of what it `found`."""

    found: tuple[T, ...]

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[T]: ...
    def __getitem__(self, index: int | slice) -> T | Sequence[T]:
        return self.found[index]

    def __len__(self) -> int:
        return len(self.found)


@contextlib.contextmanager
def progress_bar(title: str, total: float, is_wanted: bool = True) -> Iterator[Callable[..., None]]:
    """Yields what to call with each amount done. It shows in a terminal or a notebook alone."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    is_shown = is_wanted and (console.is_terminal or console.is_jupyter)
    bar = Progress(console=console, transient=True, redirect_stdout=False, disable=not is_shown)
    with bar:
        task = bar.add_task(title, total=total)
        yield lambda amount=1: bar.advance(task, amount)
