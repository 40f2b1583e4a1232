"""How a call's findings and notes are put together."""

from collections.abc import Iterable

from fp8debug.findings import Finding, Occurrence
from fp8debug.program.ir.graph import Node


def finding(
    kind: str,
    title: str,
    detail: str,
    remedy: str,
    *,
    source: str | None = None,
    argument: str | None = None,
    layer: str | None = None,
    stat: str,
    size: float,
    size_without: float | None = None,
    is_bound: bool = False,
    limit: float | None = None,
    others: Iterable[tuple[str, float]] = (),
) -> Finding:
    """A call's finding. `others` are further places, each with its size."""
    return Finding(
        kind=kind,
        layer=layer,
        tensor="",
        step=None,
        since="",
        title=title,
        detail=detail,
        remedy=remedy,
        is_what_if=False,
        stat=stat,
        limit=limit,
        others=tuple(Occurrence(argument=name, size=share) for name, share in others),
        source=source or None,
        argument=argument,
        size=size,
        size_without=size_without,
        is_bound=is_bound,
    )


def at(node: Node) -> str:
    """What follows an operation's name. A library's own operation may have no line."""
    return f" at {node.source}" if node.source else ""


def percent(fraction: float) -> str:
    if 0 < fraction < 1e-5:
        return "under 0.001%"
    return f"{100 * fraction:.0f}%" if fraction >= 0.0995 else f"{100 * fraction:.2g}%"
