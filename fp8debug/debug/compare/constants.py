"""What was rounded before a program ran: its stored arrays, and its literals.

Float64 cannot undo that. So where one program holds the other's numbers in a narrower dtype, both
are given the same. Any other constant is in doubt, and runs that move it show what it may cost.
"""

import dataclasses
import functools
import itertools
import zlib
from collections.abc import Hashable, Sequence

import jax.numpy as jnp
import numpy as np

from fp8debug.debug.compare import limits
from fp8debug.debug.compare.outputs import error_between, layouts
from fp8debug.debug.compare.tape import STORED, Maker, Tape, Value, fingerprint
from fp8debug.debug.rounding.limits import MASK
from fp8debug.program.ir.dtypes import is_float, is_inexact

_FLOAT32 = np.dtype(np.float32)
_PIECE = 1 << 16


@dataclasses.dataclass(eq=False)
class StoredArray:
    array: np.ndarray
    name: str
    rounded_to: np.dtype | None = None  # the dtype in which the other program holds it
    is_paired: bool = False
    is_in_doubt: bool = True

    @functools.cached_property
    def dtype(self) -> np.dtype:
        """The narrowest that it has evidently been through."""
        if not is_float(self.array) or self.array.itemsize < 4:
            return self.array.dtype
        sample = _sample(self.array)
        if len(np.unique(sample[sample != sample.round()])) >= limits.SAMPLE // 2:
            for dtype in map(np.dtype, (jnp.bfloat16, np.float16)):
                if np.array_equal(_rounded(sample, dtype), sample):
                    return dtype
        return _FLOAT32

    @property
    def is_narrow(self) -> bool:
        return is_float(self.array) and self.dtype.itemsize < 4

    @functools.cached_property
    def blur(self) -> float:
        """A table of sines has the rounding of its angles, which grow along it."""
        is_wave = is_inexact(self.array) and self.array.ndim > 1
        is_wave = is_wave and 0.999 < abs(self.array).max(initial=0) < 1.001
        return max(self.array.shape) * 2.0**-24 if is_wave else 0.0


@dataclasses.dataclass
class Constants:
    """Those of one program. It learns them in a first run, and `reconcile` then settles them.

    Attributes:
        restored: For a literal that was cast beforehand, the other's number that rounds to it.
        seed: If it is not zero, whatever is in doubt is moved, in directions that it draws.
            An even one takes those opposite to the one before, so that one of the two tips a tie.
        is_plain: Whether all are left as they are.
    """

    arrays: dict[Hashable, StoredArray] = dataclasses.field(default_factory=dict)
    literals: dict[float, np.dtype] = dataclasses.field(default_factory=dict)
    restored: dict[float, float] = dataclasses.field(default_factory=dict)
    seed: int = 0
    is_plain: bool = False

    def stored(self, array: np.ndarray, name: str) -> StoredArray:
        """It is known by its contents, since a program may make it anew in each call."""
        key = array.shape, array.dtype, zlib.crc32(array.ravel("K").view(np.uint8).data)
        return self.arrays.setdefault(key, StoredArray(array, name))

    def record(self, stored: StoredArray, tape: Tape) -> Value:
        is_read = tape.is_on or len(tape.values) in tape.keep
        is_changed = is_read and (stored.rounded_to or (self.seed and not stored.is_paired))
        array = self.widened(stored, stored.array) if is_changed else stored.array
        value = tape.add(Maker(STORED, STORED), array, argument=stored.name)
        value.is_paired = stored.is_paired
        return value

    def widened(self, stored: StoredArray, part: np.ndarray) -> np.ndarray:
        """The array, or any part of it, in float64."""
        if not is_inexact(part):
            return part
        if stored.rounded_to and not self.is_plain:
            part = _rounded(part, stored.rounded_to)
        wide = part.astype(np.complex128 if np.iscomplexobj(part) else np.float64)
        if self.seed and stored.is_in_doubt:
            return self.moved(wide, step_of(stored.dtype), stored.blur)
        return np.multiply(wide, 1 + limits.JITTER * self.seed, out=wide) if self.seed else wide

    def literal(self, number: float, dtype: np.dtype) -> float:
        self.literals[number] = max(dtype, self.literals.get(number, dtype), key=step_of)
        if self.is_plain or dtype == np.float64:
            return number
        step = limits.FLOAT32_STEP if number in self.restored else step_of(dtype)
        return float(self.moved(np.array(self.restored.get(number, number)), step))

    def moved(self, wide: np.ndarray, step: float, blur: float = 0.0) -> np.ndarray:
        """Each number goes up or down by its own bits, so that equal ones stay equal."""
        if not self.seed:
            return wide
        if np.iscomplexobj(wide):
            real, imaginary = (self.moved(part(wide), step, blur) for part in (np.real, np.imag))
            return real + 1j * imaginary
        with np.errstate(all="ignore"):
            sizes = abs(wide)
            bits = sizes.astype(np.float32).view(np.uint32) + np.uint32(
                (self.seed + 1) // 2 * 0x632BE5AB % 2**32
            )
            for multiplier in (0x9E3779B1, 0x85EBCA6B):
                bits = (bits ^ (bits >> 15)) * np.uint32(multiplier)
            most = limits.SMALL_INTEGER if step > limits.KERNEL_STEP else 2**24
            is_exact = (sizes == sizes.round()) & (sizes <= most)
            is_exact |= (np.frexp(sizes)[0] == 0.5) | (wide <= -MASK) | ~np.isfinite(wide)
            change = np.where(bits >> 31 == self.seed % 2, 1, -1) * (step * sizes + blur)
            return np.where(is_exact, wide, wide + change)


def step_of(dtype: np.dtype) -> float:
    return max(float(jnp.finfo(dtype).eps), limits.FLOAT32_STEP)


def reconcile(first: Constants, second: Constants) -> None:
    """Pairs the two programs' stored arrays, and restores their literals."""
    _pair(list(first.arrays.values()), list(second.arrays.values()), _FLOAT32)
    for own, other in ((first, second), (second, first)):
        left = [x for x in own.arrays.values() if not x.is_paired and is_float(x.array)]
        for dtype in dict.fromkeys(x.dtype for x in left if x.is_narrow):
            free = [x for x in other.arrays.values() if not x.is_paired and is_float(x.array)]
            _pair([x for x in left if x.dtype == dtype], free, dtype)
        numbers = (other.restored.get(number, number) for number in other.literals if number)
        originals = [x for number in numbers for x in (number, -number, 1 / number)]
        for number, dtype in own.literals.items():
            fits = (x for x in originals if _rounded(np.array(x), dtype) == number)
            best = (
                other.restored.get(number, number) if number in other.literals else next(fits, None)
            )
            if best is not None and np.frexp(abs(number))[0] != 0.5 and abs(number) < MASK:
                own.restored[number] = best
    _find_stale(first, second)


def _find_stale(first: Constants, second: Constants) -> None:
    """Takes two versions of one array out of doubt, if they are further apart than rounding goes.

    Unless an array that is left over may have gone into one, as an adapter or a gain does.
    """
    left = [
        {x: fingerprint(x.array)[0] for x in side.arrays.values() if _is_left(x)}
        for side in (first, second)
    ]
    versions = [
        (a, b, laid_out)
        for (a, marks), (b, others) in itertools.product(*(side.items() for side in left))
        if (a.is_narrow or b.is_narrow) and abs(marks - others).max() < limits.NEAR / 4
        for _, laid_out in layouts(b.array, a.array.shape)
        if error_between(_sample(a.array), _sample(laid_out)) < limits.NEAR
    ]
    over = {*left[0], *left[1]} - {x for a, b, _ in versions for x in (a, b)}
    axes = {size for x in over for size in x.array.shape if size > 1}
    for a, b, laid_out in versions:
        own, step = a.array.astype(np.float32), max(step_of(a.dtype), step_of(b.dtype))
        allowed = limits.STALE_STEPS * step * abs(own)
        allowed += step * own.std() * (a.dtype != b.dtype)  # for a sum that cancels
        if axes.isdisjoint(own.shape) and (abs(own - laid_out) > allowed).any():
            a.is_in_doubt = b.is_in_doubt = False


def _is_left(x: StoredArray) -> bool:
    return is_float(x.array) and not x.is_paired and not x.blur


def _sample(array: np.ndarray) -> np.ndarray:
    return array.flat[:: max(array.size // (16 * limits.SAMPLE), 1)]


def _pair(own: Sequence[StoredArray], other: Sequence[StoredArray], dtype: np.dtype) -> None:
    """Marks those that hold the same numbers in `dtype`, however they are joined or split.

    Histograms add up when arrays are joined. So they are those whose histograms take part in a sum
    that the other program's histograms can make too.
    """
    counts = {x: _histogram(x.array, dtype) for x in (*own, *other)}
    keys = {x: count.tobytes() for x, count in counts.items()}
    shared = {keys[x] for x in own} & {keys[x] for x in other}
    paired = {x for x in counts if keys[x] in shared or not counts[x].any()}
    sides = [[x for x in side if x not in paired] for side in (own, other)]
    if all(sides) and sum(map(len, sides)) < 1 << limits.BIN_BITS - 1:
        spans = [_span(np.stack([counts[x] for x in side], axis=1)) for side in sides]
        for side, (basis, recipe), (others, _) in zip(sides, spans, spans[::-1], strict=True):
            _, apart, mixes = np.linalg.svd(
                basis - others @ (others.T @ basis), full_matrices=False
            )
            parts = abs(recipe @ mixes[apart < 1e-9].T).max(axis=1, initial=0)
            paired.update(itertools.compress(side, parts > 1e-7))
    for x in paired:
        x.is_paired, x.is_in_doubt = True, False
        if is_float(x.array) and x.array.itemsize >= dtype.itemsize and x.array.dtype != dtype:
            x.rounded_to = dtype


def _span(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An orthonormal basis, and how much of each column is in each of its vectors."""
    basis, sizes, mixes = np.linalg.svd(columns / np.linalg.norm(columns, axis=0), False)
    is_kept = sizes > 1e-9
    return basis[:, is_kept], mixes[is_kept].T / sizes[is_kept]


def _histogram(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    flat, counts = array.ravel("K"), np.zeros(1 << limits.BIN_BITS, np.int64)
    flat = flat.view(np.finfo(flat.dtype).dtype) if np.iscomplexobj(flat) else flat
    for start in range(0, flat.size, _PIECE):
        bits = _rounded(flat[start : start + _PIECE], dtype).astype(np.float32).view(np.uint32)
        hashes = (bits ^ (bits >> 16)) * np.uint32(0x9E3779B1) >> 32 - limits.BIN_BITS
        counts += np.bincount(hashes, minlength=len(counts))
    counts[0] = 0  # Zeros, with which an array may be padded.
    return counts


def _rounded(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):
        return array.astype(dtype, copy=False)
