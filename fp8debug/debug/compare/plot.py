"""The error along a program, as a line of a picture."""

from collections.abc import Callable, Sequence

from fp8debug.debug.compare.tape import Value
from fp8debug.pages.pictures import Dot, Line

_POINTS = 300  # more than a page can tell apart


def dot_of(value: Value, values: Sequence[Value], error: float) -> Dot:
    maker = value.maker
    label = ", ".join(filter(None, [maker.name, maker.layer, maker.source]))
    first = next((v.index for v in values if v.operands), 0)  # JAX's arrays all come first.
    return Dot(100 * max(value.index - first, 0) / max(len(values) - 1 - first, 1), error, label)


def line_of(name: str, values: Sequence[Value], error: Callable[[Value], float]) -> Line:
    """Of each few neighbours it shows the worst."""
    shown = [v for v in values if v.is_float and v.size > 1 and not v.is_stored]
    step = -(-len(shown) // _POINTS) or 1
    worst = (max(shown[i : i + step], key=error) for i in range(0, len(shown), step))
    return Line(name, tuple(dot_of(value, values, error(value)) for value in worst))
