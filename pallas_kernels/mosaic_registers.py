"""The way from a Pallas array down to one thread's registers, and back.

Pallas has no masked access, no instruction on pairs of 16-bit numbers and no exact reciprocal.
Those are written against the registers. The interpreter cannot run them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import FragmentedArray, utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_kernels import compat
from pallas_kernels.body import Output
from pallas_kernels.compat import Value
from pallas_kernels.mosaic_layout import Layout
from pallas_kernels.tile import ELEMENT, Block

Vector: TypeAlias = "ir.Value[ir.VectorType]"
Operand = tuple[jax.Array, Block]  # an array with one number for each such block


@functools.cache
def name_of(layout: Layout, block: Block) -> "compat.SomeLayout":
    """Mosaic's name for the layout of a value that has one number for each block."""
    kept = layout.axes_of(block)
    if not kept:
        return plgpu.Layout.WG_SPLAT(())
    dims = lambda owner: tuple(
        i - len(layout.axes) for i, axis in enumerate(layout.axes) if axis.owner == owner
    )
    tiling = plgpu.Tiling((layout.shape_of(ELEMENT),))
    full = plgpu.Layout.TILED(tiling, dims("warp"), dims("lane"), vector_dim=-1)
    dropped = tuple(i for i, axis in enumerate(layout.axes) if axis not in kept)
    return full.reduce(dropped) if dropped else full


def in_each_thread(
    emit: Callable[..., Sequence[Vector] | None],
    layout: Layout,
    operands: Sequence[Operand],
    result: Output | None,
    refs: Sequence[jax.Ref] = (),
) -> list[jax.Array]:
    """Calls `emit(*refs, *operands)` to write code for one thread.

    It gets each operand, and returns the result, as a list of vectors: the thread's own numbers,
    row after row. The result's vectors may be of any one length. Only code without a result may
    write to `refs`. Returns a list that holds the result, if there is one.
    """
    ref_types = [compat.ref_type(write=result is None)] * len(refs)
    types = [*ref_types, *(name_of(layout, block) for _, block in operands)]
    returned = result and plgpu.ShapeDtypeStruct(
        layout.shape_of(result[0]), np.dtype(result[1]), name_of(layout, result[0])
    )

    def call(_: object, *arguments: Value | FragmentedArray) -> FragmentedArray | None:
        vectors = emit(*(_vectors(a) if isinstance(a, FragmentedArray) else a for a in arguments))
        return _array(vectors, returned) if vectors and returned else None

    inlined = plgpu.inline_mgpu(arg_types=types, return_type=returned)(call)
    return jax.tree.leaves(inlined(*refs, *(array for array, _ in operands)))


def on_words(
    emit: Callable[..., Sequence[Value]], layout: Layout, operands: Sequence[Operand], to: Output
) -> jax.Array:
    """The same, where `emit` gets and returns the numbers' bits, 32 at a time."""

    def on_vectors(*arrays: list[Vector]) -> list[Vector]:
        found = emit(*map(_words, arrays))
        piece = ir.VectorType.get((4 // np.dtype(to[1]).itemsize,), utils.dtype_to_ir_type(to[1]))
        return [vector.bitcast(piece, _as_vector(word)) for word in found]

    return in_each_thread(on_vectors, layout, operands, to)[0]


def _vectors(array: FragmentedArray) -> list[Vector]:
    return [_as_vector(register) for register in array.registers.flat]


def _array(vectors: Sequence[Vector], like: plgpu.ShapeDtypeStruct) -> FragmentedArray:
    layout = like.layout.to_mgpu()
    registers = np.empty(layout.registers_shape(like.shape), object)
    is_tiled = isinstance(layout, mgpu.TiledLayout)
    values = regrouped(vectors, layout.vector_length) if is_tiled else scalars(vectors)
    for index, value in zip(np.ndindex(registers.shape), values, strict=True):
        registers[index] = value
    signed = {"i": True, "u": False}.get(like.dtype.kind)
    return FragmentedArray(_registers=registers, _layout=layout, _is_signed=signed)


def _as_vector(value: Value) -> Vector:
    if isinstance(value.type, ir.VectorType):
        return value
    return vector.broadcast(ir.VectorType.get((1,), value.type), value)


def regrouped(vectors: Sequence[Vector], length: int) -> list[Vector]:
    """The same numbers in vectors of another length. Both lengths are powers of two."""
    (held,) = vectors[0].type.shape
    if held < length:
        count = length // held
        return [utils.vector_concat(vectors[i : i + count]) for i in range(0, len(vectors), count)]
    parts = [slice(start, start + length) for start in range(0, held, length)]
    return [utils.vector_slice(v, part) for v in vectors for part in parts]


def scalars(vectors: Sequence[Vector]) -> list[Value]:
    return [vector.extract(v, [], [i]) for v in vectors for i in range(v.type.shape[0])]


def ptx(code: str, *operands: Value) -> Value:
    """The 32 bits that `code` leaves in $0. Operands are $1 and on, of 32 bits each."""
    word = ir.IntegerType.get_signless(32)
    return llvm.InlineAsmOp(word, operands, code, "=r" + ",r" * len(operands)).result


def _words(vectors: Sequence[Vector]) -> list[Value]:
    pieces = regrouped(vectors, 32 // mgpu.bitwidth(vectors[0].type.element_type))
    word = ir.VectorType.get((1,), ir.IntegerType.get_signless(32))
    return scalars([vector.bitcast(word, piece) for piece in pieces])
