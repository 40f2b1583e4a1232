"""What each instruction computes from its registers. A pattern must match the whole opcode.

So a modifier that is not modelled here, such as `.ftz` or `.sat`, is an error and is not ignored.
"""

import functools
import operator
import re

import ml_dtypes
import numpy as np
from kernel.ptx import numbers
from kernel.ptx.numbers import DTYPES, bits, exactly, join, read, rounded, split, width

INTEGER, FLOAT, HALF = r"([su](?:16|32|64))", "(f32|f16|bf16)", "(b?f16)"
ANY_INTEGER = r"([su](?:8|16|32|64))"
_RULES = []


class UnknownInstruction(Exception):
    pass


def rule(pattern):
    """The function gets the pattern's groups, and then the source registers."""

    def register(function):
        _RULES.append((re.compile(pattern), function))
        return function

    return register


@functools.cache
def lookup(opcode):
    for pattern, function in _RULES:
        if match := pattern.fullmatch(opcode):
            return functools.partial(function, *match.groups())
    raise UnknownInstruction(opcode)


# Moves and logic


@rule(r"mov\.(?:pred|f32|[bsu]\d+)|cvta\.(?:to\.)?global\.u64")
def _move(a):
    return a


@rule(r"selp\.(?:f32|[bsu]\d+)")
def _select(a, b, condition):
    return np.where(condition != 0, a, b)


@rule(r"(and|or|xor)\.(pred|b16|b32|b64)")
def _logic(name, kind, a, b):
    return bits(getattr(np, f"bitwise_{name}")(read(a, kind), read(b, kind)))


@rule(r"not\.(pred|b16|b32|b64)")
def _not(kind, a):
    return bits(~read(a, kind))


@rule(r"sh([lr])\.([bsu](?:16|32|64))")
def _shift(direction, kind, a, amount):
    """An amount past the width is clamped to it."""
    a, amount = read(a, kind), read(amount, "u32")
    most = np.minimum(amount, width(kind) - 1).astype(a.dtype)
    shift = np.left_shift if direction == "l" else np.right_shift
    return bits(shift(shift(a, most), (amount >= width(kind)).astype(a.dtype)))


@rule(r"shf\.([lr])\.wrap\.b32")
def _funnel_shift(direction, low, high, amount):
    both, amount = join([low, high], 32), amount & np.uint64(31)
    return (both << amount) >> np.uint64(32) if direction == "l" else both >> amount


@rule(r"bfe\.([su](?:32|64))")
def _extract_field(kind, a, start, length):
    a = read(a, kind)
    start, length = start.astype(a.dtype), length.astype(a.dtype)
    assert (length > 0).all() and (start + length <= width(kind)).all()
    return bits((a << (width(kind) - start - length)) >> (width(kind) - length))


@rule(r"bfi\.b32")
def _insert_field(field, base, start, length):
    mask = ((np.uint64(1) << length) - np.uint64(1)) << start
    return (base & ~mask) | ((field << start) & mask)


@rule(r"prmt\.b32")
def _permute(a, b, selectors):
    """Each selector picks one of eight bytes, or with its top bit, that byte's sign."""
    source, picked = join([a, b], 32), []
    for selector in split(selectors, 4, 4):
        byte = (source >> (selector % np.uint64(8) * np.uint64(8))) & np.uint64(255)
        picked.append(np.where(selector >= 8, (byte >> np.uint64(7)) * np.uint64(255), byte))
    return join(picked, 8)


# Integers

_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
}


@rule(rf"(add|sub|mul\.lo|min|max|neg|abs)\.{INTEGER}")
def _integer_arithmetic(name, kind, *operands):
    return bits(_ARITHMETIC[name](*(read(operand, kind) for operand in operands)))


@rule(r"(div|rem)\.([su]32)")
def _divide_integers(name, kind, a, b):
    """Towards zero, as C does."""
    a, b = read(a, kind), read(b, kind)
    remainder = np.fmod(a, b)
    return bits(remainder if name == "rem" else (a - remainder) // b)


@rule(r"(min|max)\.relu\.s32")
def _extreme_or_zero(name, a, b):
    return bits(np.maximum(_ARITHMETIC[name](read(a, "s32"), read(b, "s32")), 0))


@rule(r"(?:mul|mad)\.(lo|hi|wide)\.([su](?:16|32))")
@rule(r"mad\.(lo)\.([su]64)")
def _multiply_add(part, kind, a, b, addend=0):
    a, b = (read(operand, kind).astype(DTYPES[f"{kind[0]}64"]) for operand in (a, b))
    return bits(a * b >> width(kind) if part == "hi" else a * b) + addend


@rule(r"mul\.hi\.u64")
def _high_word(a, b):
    return (a.astype(object) * b.astype(object) >> 64).astype(np.uint64)


@rule(r"dp4a\.s32\.s32")
def _dot_of_bytes(a, b, addend):
    pairs = zip(split(a, 8, 4), split(b, 8, 4), strict=True)
    return bits(sum(read(p, "s8").astype(np.int64) * read(q, "s8") for p, q in pairs)) + addend


# Comparisons

_RELATION = "(eq|ne|lt|le|gt|ge)"


@rule(rf"setp\.{_RELATION}\.([bsu](?:16|32|64))")
def _compare_integers(relation, kind, a, b):
    return bits(getattr(operator, relation)(read(a, kind), read(b, kind)))


@rule(rf"setp\.{_RELATION}(u?)\.{FLOAT}")
def _compare_floats(relation, true_for_nan, kind, a, b):
    a, b = exactly(a, kind), exactly(b, kind)
    unordered = np.isnan(a) | np.isnan(b)
    return bits(np.where(unordered, bool(true_for_nan), getattr(operator, relation)(a, b)))


@rule(rf"setp\.(nan|num)\.{FLOAT}")
def _test_for_nan(test, kind, a, b):
    return bits((np.isnan(exactly(a, kind)) | np.isnan(exactly(b, kind))) == (test == "nan"))


@rule(r"setp\.([a-z]+)\.(and|or|xor)\.(\w+)")
def _compare_and_combine(relation, name, kind, a, b, other):
    return _logic(name, "pred", lookup(f"setp.{relation}.{kind}")(a, b), other)


@rule(rf"set\.([a-z]+)\.u32\.{HALF}x2")
def _compare_pairs(relation, kind, a, b):
    compare = lookup(f"setp.{relation}.{kind}")
    pairs = zip(split(a, 16, 2), split(b, 16, 2), strict=True)
    return join([compare(*pair) * np.uint64(0xFFFF) for pair in pairs], 16)


# Floats. None of these flushes a subnormal.


@rule(r"(abs|neg)\.f32")
def _change_sign(name, a):
    """The ISA leaves a NaN's payload open."""
    return rounded(_ARITHMETIC[name](exactly(a, "f32")), "f32")


@rule(rf"abs\.{HALF}x2")
def _magnitudes(kind, a):
    return join([rounded(np.abs(exactly(half, kind)), kind) for half in split(a, 16, 2)], 16)


@rule(r"(add|sub)(?:\.rn)?\.f32")
def _add(name, a, b):
    return add_exact(name, exactly(a, "f32"), exactly(b, "f32"))


def add_exact(name, a, b):
    """Either operand may be a product that was never rounded."""
    return rounded(numbers.sum_to_round(a, b if name == "add" else -b), "f32")


def product(a, b):
    return exactly(a, "f32") * exactly(b, "f32")  # float64 holds all 48 bits


@rule(r"mul(?:\.rn)?\.f32")
def _multiply(a, b):
    return rounded(product(a, b), "f32")


@rule(r"fma\.rn\.f32")
def _fused(a, b, addend):
    return add_exact("add", product(a, b), exactly(addend, "f32"))


@rule(r"rcp\.(rn|approx)\.f32")
def _reciprocal(how, a):
    exact = 1 / exactly(a, "f32")
    return rounded(exact, "f32") if how == "rn" else numbers.approximately(exact, ulps=1)


@rule(r"div\.(rn|full)\.f32")
def _divide(how, a, b):
    exact = exactly(a, "f32") / exactly(b, "f32")
    return rounded(exact, "f32") if how == "rn" else numbers.approximately(exact, ulps=2)


@rule(rf"(min|max)(\.NaN)?\.{FLOAT}")
def _extreme(name, keeps_nan, kind, a, b):
    """-0 is less than +0. Without `.NaN`, the result is NaN only if both operands are."""
    a, b = exactly(a, kind), exactly(b, kind)
    extreme = getattr(np, f"{name}imum" if keeps_nan else f"f{name}")(a, b)
    tie = np.where(np.signbit(a) == (name == "min"), a, b)
    return rounded(np.where(a == b, tie, extreme), kind)


@rule(rf"max(\.NaN)?\.xorsign\.abs\.{HALF}x2")
def _larger_magnitudes(keeps_nan, kind, a, b):
    halves, maximum = [], np.maximum if keeps_nan else np.fmax
    for p, q in zip(split(a, 16, 2), split(b, 16, 2), strict=True):
        larger = maximum(np.abs(exactly(p, kind)), np.abs(exactly(q, kind)))
        halves.append(rounded(np.where((p ^ q) >> np.uint64(15), -larger, larger), kind))
    return join(halves, 16)


# Conversions


@rule(rf"cvt\.{ANY_INTEGER}\.{ANY_INTEGER}")
def _integer_to_integer(to, source, a):
    return bits(read(a, source).astype(DTYPES[to]))


@rule(r"cvt\.rn\.f32\.([su](?:8|16|32))")
def _integer_to_float(source, a):
    return rounded(read(a, source).astype(np.float64), "f32")


@rule(r"cvt\.rzi\.([su]32)\.f32")
def _float_to_integer(to, a):
    """Saturates, and turns NaN into 0."""
    limits, whole = np.iinfo(DTYPES[to]), np.nan_to_num(np.trunc(exactly(a, "f32")))
    return bits(np.clip(whole, limits.min, limits.max).astype(DTYPES[to]))


@rule(rf"cvt\.(f32)\.{HALF}")
@rule(rf"cvt\.rn\.{HALF}\.(f32)")
def _float_to_float(to, source, a):
    return rounded(exactly(a, source), to)


@rule(rf"cvt\.rn\.{HALF}x2\.f32")
def _to_halves(to, high, low):
    return join([rounded(exactly(a, "f32"), to) for a in (low, high)], 16)


@rule(r"cvt\.rn\.satfinite\.(e4m3|e5m2)x2\.f32")
def _to_float8(to, high, low):
    top = float(ml_dtypes.finfo(DTYPES[to]).max)
    return join([rounded(np.clip(exactly(a, "f32"), -top, top), to) for a in (low, high)], 8)


@rule(r"cvt\.rn\.f16x2\.(e4m3|e5m2)x2")
def _from_float8(source, a):
    return join([rounded(exactly(code, source), "f16") for code in split(a, 8, 2)], 16)
