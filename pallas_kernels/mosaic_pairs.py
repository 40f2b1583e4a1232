"""Work on 16-bit inputs, two at a time as they lie in a register, at half the instructions."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.floats import MAGNITUDE
from pallas_kernels.mosaic_layout import Layout
from pallas_kernels.mosaic_registers import Value, from_words, in_each_thread, ptx, words
from pallas_kernels.tile import ELEMENT, Block, Kind

_CHAIN = 16  # additions in a row. Behind a longer chain, its waiting operands spill registers.


def _pair(dtype: DTypeLike) -> str:
    return "bf16x2" if dtype == jnp.bfloat16 else "f16x2"


def _constant(value: float, dtype: DTypeLike) -> Value:
    return ptx(f"mov.b32 $0, {np.full(2, value, dtype).view(np.uint32).item()};")


def _widened(word: Value, dtype: DTypeLike) -> list[Value]:
    """Both halves as float32. The compiler's own cast of a bfloat16 moves it down and up again."""
    if dtype == jnp.bfloat16:
        return [ptx("shl.b32 $0, $1, 16;", word), ptx("and.b32 $0, $1, 0xFFFF0000;", word)]
    split = ".reg .b16 low, high; mov.b32 {low, high}, $1;"
    return [ptx(f"{{ {split} cvt.f32.f16 $0, {half}; }}", word) for half in ("low", "high")]


def widen(layout: Layout, x: jax.Array) -> jax.Array:
    def emit(vectors: list[Value]) -> list[Value]:
        halves = [half for word in words(vectors) for half in _widened(word, x.dtype)]
        return from_words(halves, jnp.float32)

    return in_each_thread(emit, layout, [(x, ELEMENT)], (ELEMENT, jnp.float32))


def amax(layout: Layout, x: jax.Array, block: Block, keep_nan: bool = False) -> jax.Array:
    """The bits of each block's largest magnitude. A block lies within one thread."""
    maximum = "max.NaN" if keep_nan else "max"
    larger = functools.partial(ptx, f"{maximum}.xorsign.abs.{_pair(x.dtype)} $0, $1, $2;")
    rows, columns = layout.own[0], layout.own[1] // 2
    height, width = block[0], max(block[1] // 2, 1)

    def emit(vectors: list[Value]) -> list[Value]:
        held, found = words(vectors), []
        for top, left in itertools.product(range(0, rows, height), range(0, columns, width)):
            inside = itertools.product(range(top, top + height), range(left, left + width))
            group = [held[row * columns + column] for row, column in inside]
            largest = functools.reduce(larger, group, _constant(0, x.dtype))
            halves = [ptx("abs.f32 $0, $1;", half) for half in _widened(largest, x.dtype)]
            found += halves if block[1] == 1 else [ptx(f"{maximum}.f32 $0, $1, $2;", *halves)]
        return from_words(found, jnp.int32)

    found = in_each_thread(emit, layout, [(x, ELEMENT)], (block, jnp.int32))
    return found & MAGNITUDE if keep_nan else found  # The sign of a NaN is not promised.


def upper_halves(layout: Layout, x: jax.Array) -> jax.Array:
    """float32 to bfloat16, by dropping the low bits."""

    def emit(vectors: list[Value]) -> list[Value]:
        held = words(vectors)
        pairs = zip(held[::2], held[1::2], strict=True)
        return from_words([ptx("prmt.b32 $0, $1, $2, 0x7632;", *p) for p in pairs], jnp.bfloat16)

    return in_each_thread(emit, layout, [(x, ELEMENT)], (ELEMENT, jnp.bfloat16))


def count(layout: Layout, x: jax.Array, kind: Kind) -> jax.Array:
    """For each thread, how many of its numbers are of this kind."""

    def masks(word: Value) -> tuple[Value, Value]:
        return (_is(kind, word, x.dtype),) * 2

    return _count_both(layout, masks, [x])


def count_zeroed(layout: Layout, before: jax.Array, after: jax.Array) -> jax.Array:
    """For each thread, how many numbers are zero in `after` but were not in `before`."""

    def masks(old: Value, new: Value) -> tuple[Value, Value]:
        return _is("nonzero", old, before.dtype), _compare("eq", new, 0, after.dtype)

    return _count_both(layout, masks, [before, after])


def _compare(relation: str, word: Value, value: float, dtype: DTypeLike) -> Value:
    """Sets every bit of each half for which the relation holds."""
    return ptx(f"set.{relation}.u32.{_pair(dtype)} $0, $1, $2;", word, _constant(value, dtype))


def _is(kind: Kind, word: Value, dtype: DTypeLike) -> Value:
    if kind == "inf":
        return _compare("eq", ptx(f"abs.{_pair(dtype)} $0, $1;", word), math.inf, dtype)
    return _compare("nan" if kind == "nan" else "neu", word, 0, dtype)


def _count_both(
    layout: Layout, masks: Callable[..., tuple[Value, Value]], arrays: Sequence[jax.Array]
) -> jax.Array:
    """Where two masks hold, each has two bytes of -1, and their dot product gains 2."""

    def emit(*vectors: list[Value]) -> list[Value]:
        sums = []
        for i, held in enumerate(zip(*map(words, vectors), strict=True)):
            twice = sums.pop() if i % _CHAIN else ptx("mov.b32 $0, 0;")
            sums.append(ptx("dp4a.s32.s32 $0, $1, $2, $3;", *masks(*held), twice))
        add = functools.partial(ptx, "add.s32 $0, $1, $2;")
        return from_words([functools.reduce(add, sums)], jnp.int32)

    operands = [(array, ELEMENT) for array in arrays]
    return in_each_thread(emit, layout, operands, (layout.own, jnp.int32)) >> 1
