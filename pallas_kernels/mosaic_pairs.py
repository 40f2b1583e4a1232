"""Work on 16-bit inputs, two at a time as they lie in a register, at half the instructions."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.body import Output
from pallas_kernels.compat import Value
from pallas_kernels.floats import MAGNITUDE, choose
from pallas_kernels.formats import Format
from pallas_kernels.mosaic_registers import on_words, ptx
from pallas_kernels.mosaic_tile import HARDWARE_FORMATS, CompiledTile
from pallas_kernels.tile import ELEMENT, Arrays, Block, Fold, Kind

_CHAIN = 16  # additions in a row. Behind a longer chain, its waiting operands spill registers.


class PairsTile(CompiledTile):
    """The tile of a bfloat16 or float16 input. Its counts come folded, one for each thread."""

    def _emit(self, emit: Callable[..., list[Value]], to: Output, *arrays: jax.Array) -> jax.Array:
        return on_words(emit, self.layout, [(array, ELEMENT) for array in arrays], to)

    def widen(self, x: jax.Array) -> jax.Array:
        halves = lambda words: [half for word in words for half in _widened(word, x.dtype)]
        return self._emit(halves, (ELEMENT, jnp.float32), x)

    def amax(self, x: jax.Array, block: Block, others: Sequence[Fold]) -> Arrays:
        part = min(block[0], self.own[0]), min(block[1], self.own[1])
        largest = self.fold("max", self._largest("max", x, part), part, block)
        return [largest, *self.fold_together(others, ELEMENT, block)]

    def magnitudes(self, x: jax.Array) -> jax.Array:
        return self._largest("max.NaN", x, self.own) & MAGNITUDE  # A NaN's sign is not promised.

    def _largest(self, maximum: str, x: jax.Array, block: Block) -> jax.Array:
        """The bits of each block's largest magnitude. A block lies within one thread."""
        larger = functools.partial(ptx, f"{maximum}.xorsign.abs.{_pair(x.dtype)} $0, $1, $2;")
        rows, columns = self.own[0], self.own[1] // 2
        height, width = block[0], max(block[1] // 2, 1)

        def emit(words: list[Value]) -> list[Value]:
            found = []
            for top, left in itertools.product(range(0, rows, height), range(0, columns, width)):
                inside = itertools.product(range(top, top + height), range(left, left + width))
                group = [words[row * columns + column] for row, column in inside]
                largest = functools.reduce(larger, group, _constant(0, x.dtype))
                halves = [ptx("abs.f32 $0, $1;", half) for half in _widened(largest, x.dtype)]
                found += halves if block[1] == 1 else [ptx(f"{maximum}.f32 $0, $1, $2;", *halves)]
            return found

        return self._emit(emit, (block, jnp.int32), x)

    def which(self, x: jax.Array, kind: Kind) -> jax.Array:
        return self._count_both(lambda word: [_is(kind, word, x.dtype)] * 2, x)

    def lost(self, x: jax.Array, v: jax.Array, fmt: Format, dead: jax.Array | None) -> jax.Array:
        if fmt in HARDWARE_FORMATS and dead is None:
            rounded = v.astype(fmt.dtype).astype(jnp.float16)  # as `nearest` has it on its way
        else:
            wide = self.nearest(v, fmt) if dead is None else choose(dead, 0.0, self.nearest(v, fmt))
            rounded = self._emit(_upper_halves, (ELEMENT, jnp.bfloat16), wide)

        def masks(old: Value, new: Value) -> list[Value]:
            return [_is("nonzero", old, x.dtype), _compare("eq", new, 0, rounded.dtype)]

        return self._count_both(masks, x, rounded)

    def _count_both(self, masks: Callable[..., list[Value]], *arrays: jax.Array) -> jax.Array:
        """Where two masks hold, each has two bytes of -1, and their dot product gains 2."""

        def emit(*words: list[Value]) -> list[Value]:
            sums = []
            for i, held in enumerate(zip(*words, strict=True)):
                twice = sums.pop() if i % _CHAIN else ptx("mov.b32 $0, 0;")
                sums.append(ptx("dp4a.s32.s32 $0, $1, $2, $3;", *masks(*held), twice))
            return [functools.reduce(functools.partial(ptx, "add.s32 $0, $1, $2;"), sums)]

        return self._emit(emit, (self.own, jnp.int32), *arrays) >> 1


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


def _compare(relation: str, word: Value, value: float, dtype: DTypeLike) -> Value:
    """Sets every bit of each half for which the relation holds."""
    return ptx(f"set.{relation}.u32.{_pair(dtype)} $0, $1, $2;", word, _constant(value, dtype))


def _is(kind: Kind, word: Value, dtype: DTypeLike) -> Value:
    if kind == "inf":
        return _compare("eq", ptx(f"abs.{_pair(dtype)} $0, $1;", word), math.inf, dtype)
    return _compare("nan" if kind == "nan" else "neu", word, 0, dtype)


def _upper_halves(words: list[Value]) -> list[Value]:
    """float32 to bfloat16, by dropping the low bits."""
    pairs = zip(words[::2], words[1::2], strict=True)
    return [ptx("prmt.b32 $0, $1, $2, 0x7632;", *pair) for pair in pairs]
