"""Loads and stores one tile of an array that need not be whole tiles, with no padded copy.

An access is as wide as the array's row length lets it be aligned, up to 16 bytes. So it lies wholly
inside the array or wholly outside, and one that lies outside is skipped. Addresses have 64 bits.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, scf

from pallas_kernels.compat import Value
from pallas_kernels.mosaic_layout import Layout
from pallas_kernels.mosaic_registers import Vector, in_each_thread, regrouped, scalars
from pallas_kernels.tile import Arrays, Block, blocked

Memory: TypeAlias = "ir.Value[ir.MemRefType]"
WIDEST_ACCESS = 16  # bytes


@dataclasses.dataclass(frozen=True)
class Window:
    """One tile of an array that has one number for each `block` of a tensor."""

    ref: jax.Ref
    layout: Layout
    block: Block
    place: Arrays  # the matrix, and how many tiles down and across
    left: Arrays  # how many of the tile's rows and columns lie inside the tensor
    extent: Arrays  # the array's rows and columns, where the ref's own may only stand for them

    def load(self) -> jax.Array:
        """Past the array's edges, the tile holds zeros."""

        def emit(memory: Memory, *where: list[Vector]) -> list[Vector]:
            piece = ir.VectorType.get((self._length,), memory.type.element_type)
            return [_load(piece, *access) for access in self._accesses(memory, where)]

        output = self.block, self.ref.dtype
        return in_each_thread(emit, self.layout, self._where, output, [self.ref])[0]

    def store(self, values: jax.Array) -> None:
        def emit(memory: Memory, vectors: list[Vector], *where: list[Vector]) -> None:
            pieces, accesses = regrouped(vectors, self._length), self._accesses(memory, where)
            for piece, (address, inside) in zip(pieces, accesses, strict=True):
                with contextlib.nullcontext() if inside is None else mgpu.when(inside):
                    llvm.store(piece, address)

        in_each_thread(emit, self.layout, [(values, self.block), *self._where], None, [self.ref])

    @property
    def _where(self) -> list[tuple[jax.Array, Block]]:
        return [(number, self.layout.whole) for number in (*self.place, *self.left, *self.extent)]

    @property
    def _length(self) -> int:
        """How many numbers one access moves."""
        held = self.layout.held(self.block)[1]
        return math.gcd(held, self.ref.shape[2], WIDEST_ACCESS // self.ref.dtype.itemsize)

    def _accesses(
        self, memory: Memory, where: Sequence[list[Vector]]
    ) -> Iterator[tuple[Value, Value | None]]:
        """The address of each of a thread's accesses, and whether it lies inside, if it may not."""
        matrix, down, across, *left, rows, columns = (scalars(number)[0] for number in where)
        _, height, width = blocked((1, *self.layout.whole), self.block)
        corner = [self._thread_offset(dimension) for dimension in (0, 1)]
        pitch = _wide(columns)
        offset_of = lambda row, column: arith.addi(arith.muli(row, pitch), column)
        strides = arith.muli(pitch, _wide(rows)), _times(pitch, height), mgpu.c(width, pitch.type)
        tile = map(arith.muli, map(_wide, (matrix, down, across)), strides)
        start = functools.reduce(arith.addi, tile, offset_of(*map(_wide, corner)))
        first = utils.getelementptr(utils.memref_ptr(memory), [start], memory.type.element_type)
        ragged = [d for d, side in enumerate([height, width]) if self.ref.shape[1 + d] % side]
        room = {d: arith.subi(left[d], _times(corner[d], self.block[d])) for d in ragged}
        held = self.layout.held(self.block)
        for at in itertools.product(range(held[0]), range(0, held[1], self._length)):
            offset = offset_of(*(mgpu.c(n, start.type) for n in at))
            tests = [_exceeds(room[d], at[d] * self.block[d]) for d in ragged]
            inside = functools.reduce(arith.andi, tests) if tests else None
            yield utils.getelementptr(first, [offset], memory.type.element_type), inside

    def _thread_offset(self, dimension: int) -> Value:
        """How many blocks from the tile's corner this thread's first number lies."""
        thread = mgpu.thread_idx()
        number = lambda value: mgpu.c(value, thread.type)
        offset = number(0)
        for axis, spacing in self.layout.thread_axes():
            if axis.dimension == dimension and axis.stride >= self.block[dimension]:
                index = arith.remui(arith.divui(thread, number(spacing)), number(axis.size))
                offset = arith.addi(offset, _times(index, axis.stride // self.block[dimension]))
        return offset


def _times(value: Value, factor: int) -> Value:
    return arith.muli(value, mgpu.c(factor, value.type))


def _exceeds(value: Value, limit: int) -> Value:
    return arith.cmpi(arith.CmpIPredicate.sgt, value, mgpu.c(limit, value.type))


def _wide(index: Value) -> Value:
    return arith.extui(ir.IntegerType.get_signless(64), index)


def _load(piece: ir.VectorType, address: Value, inside: Value | None) -> Vector:
    if inside is None:
        return llvm.load(piece, address)
    choice = scf.IfOp(inside, [piece], has_else=True)
    with ir.InsertionPoint(choice.then_block):
        scf.yield_([llvm.load(piece, address)])
    assert choice.else_block is not None
    with ir.InsertionPoint(choice.else_block):
        scf.yield_([mgpu.c(0, piece)])
    return choice.result
