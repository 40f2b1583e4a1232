"""How codes lie in the words of a stored tensor, and what each bit pattern stands for."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import ml_dtypes
import numpy as np

from pallas_kernels.tile import Block

INTERLEAVED = (0, 2, 4, 6, 1, 3, 5, 7)


@dataclasses.dataclass(frozen=True, eq=False)
class Packing:
    """Of codes of 2, 4 or 8 bits. Zero points may also be wider.

    `Packing("uint8", "uint4")` is two to a byte, the first in the low bits.
    """

    word: str  # the tensor's dtype, by NumPy's name
    code: str | None = None  # that of a code, such as "int4", if it is not the word's
    # What the bit patterns 0, 1, 2, ... stand for, if not what that dtype says. Codes with an
    # offset are `range(-8, 8)`, and a code book is its entries. `code` is then only a name.
    values: Sequence[float] | None = None
    along: Literal["in", "out"] = "in"  # the weight's axis along which neighbours share a word
    order: Sequence[int] = ()  # which neighbour lies in each field, from the lowest bits up
    is_padded: bool = False  # A narrow integer has a whole byte to itself.

    @property
    def name(self) -> str:
        return self.code or self.word

    @cached_property
    def bits(self) -> int:
        if self.values is not None:
            return len(self.values).bit_length() - 1
        return (ml_dtypes.iinfo if "int" in self.name else ml_dtypes.finfo)(self.name).bits

    @cached_property
    def block(self) -> Block:
        """The rows and columns of `[out, in]` that one word holds."""
        count = 1 if self.is_padded else 8 * np.dtype(self.word).itemsize // self.bits
        return (count, 1) if self.along == "out" else (1, count)

    @cached_property
    def levels(self) -> np.ndarray:
        """What each bit pattern stands for, as float32."""
        if self.values is not None:
            return np.array(self.values, np.float32)
        patterns = np.arange(256 if self.is_padded else 2**self.bits, dtype=np.uint8)
        return patterns.view(self.word if self.is_padded else self.name).astype(np.float32)

    @cached_property
    def table(self) -> np.ndarray:
        """What each byte stands for, as float32 `[256, codes in a byte]`."""
        shifts = np.arange(0, 8, 8 if self.is_padded else self.bits)
        return self.levels[(np.arange(256)[:, None] >> shifts[None]) % self.levels.size]

    @cached_property
    def extremes(self) -> tuple[float, float]:
        if self.is_padded:
            return ml_dtypes.iinfo(self.name).min, ml_dtypes.iinfo(self.name).max
        finite = self.levels[np.isfinite(self.levels)]
        return float(finite.min()), float(finite.max())

    @cached_property
    def step(self) -> float | None:
        """The distance between neighbouring codes, if they are evenly spaced as integers are."""
        steps = np.diff(np.sort(self.levels))
        return float(steps[0]) if np.allclose(steps, steps[0], rtol=1e-3) else None

    def shape(self, words: Sequence[int]) -> tuple[int, ...]:
        return *words[:-2], words[-2] * self.block[0], words[-1] * self.block[1]

    def words(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape that holds codes of this shape. The last word along an axis may be padded."""
        return *shape[:-2], -(-shape[-2] // self.block[0]), -(-shape[-1] // self.block[1])

    def patterns(self, words: np.ndarray) -> np.ndarray:
        """`[..., out, in]`, with the bits of each code in a byte of their own."""
        data, fields = np.ascontiguousarray(words).view(np.uint8), self.table.shape[1]
        planes = [(data >> shift) & (self.levels.size - 1) for shift in range(0, 8, 8 // fields)]
        *stack, rows, columns = words.shape
        found = np.empty((*stack, rows, self.block[0], columns, self.block[1]), np.uint8)
        for field, place in enumerate(self.order or range(max(self.block))):
            down, across = (place, 0) if self.along == "out" else (0, place)
            byte = planes[field % fields][..., field // fields :: words.itemsize]
            found[..., down, :, across] = byte
        return found.reshape(self.shape(words.shape))

    def unpack(self, words: np.ndarray) -> np.ndarray:
        """`[..., out, in]` in float32."""
        if self.bits > 8:
            return words.astype(np.float32)
        if self.order or self.along == "out":
            return self.levels.take(self.patterns(words))
        codes = self.table.take(np.ascontiguousarray(words).view(np.uint8), axis=0)
        return codes.reshape(self.shape(words.shape))
