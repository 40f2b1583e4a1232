"""How published checkpoints store a quantized weight. A new layout is one entry of `LAYOUTS`.

A `WeightLayout` names the tensors, and a `Packing` says how integers or floats lie in the words of
one. Every check of `fp8debug scan` follows from those. This reads `up.qweight` (int32, `[in / 8,
out]`), `up.scales` (`[in / 128, out]`) and `up.qzeros` (int32, `[in / 128, out / 8]`, each stored
as one less than it is) as the weight `up.weight`:

    WeightLayout(
        name="Example INT4",
        weight=".weight",
        codes=".qweight",
        packings=(Packing("int32", "int4", values=range(-8, 8)),),
        scale=".scales",
        scale_types=WIDE,
        blocks=((1, 128),),
        zero_point=".qzeros",
        zero_point_packings=(Packing("int32", "int4", values=range(-7, 9), along="out"),),
        is_stored_in_out=True,
    ),

Plain codes need less: `Packing("uint8", "uint4")` is two to a byte, the first in the low bits, and
`Packing("uint8")` is one.

A weight is left out if it has a tensor of scales that its layout does not name. No layout can
state a permutation of the columns (`g_idx`), or scales that have a block scale of their own.
Give a new one a row in docs/scan-reference.md, and a writer in tests/checkpoints/quantizers.py.
"""

import dataclasses
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import jax
import numpy as np

from fp8debug.numerics import grids
from pallas_kernels.tile import Block

ALL = grids.ROW[1]  # A block's side that spans the whole axis.
FP8_TYPES = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
E8M0 = ("uint8", "float8_e8m0fnu")
E4M3 = ("float8_e4m3fn",)
WIDE = ("float32", "bfloat16", "float16", "float64")


@dataclasses.dataclass(frozen=True, eq=False)
class Packing:
    """How codes of 2, 4 or 8 bits lie in a tensor's words. Zero points may also be wider."""

    word: str  # the tensor's dtype, by NumPy's name
    code: str | None = None  # that of a code, such as "int4", if it is not the word's
    # What the bit patterns 0, 1, 2, ... stand for, if not what that dtype says. Codes with an
    # offset are `range(-8, 8)`, and a code book is its entries. `code` is then only a name.
    values: Sequence[float] | None = None
    along: Literal["in", "out"] = "in"  # the weight's axis along which neighbours share a word
    order: Sequence[int] = ()  # which neighbour lies in each field, from the lowest bits up

    @property
    def name(self) -> str:
        return self.code or self.word

    @cached_property
    def bits(self) -> int:
        if self.values is None:
            return jax.dtypes.itemsize_bits(self.name)
        return len(self.values).bit_length() - 1

    @cached_property
    def block(self) -> Block:
        """The rows and columns of `[out, in]` that one word holds."""
        count = 8 * np.dtype(self.word).itemsize // self.bits
        return (count, 1) if self.along == "out" else (1, count)

    @cached_property
    def _table(self) -> np.ndarray:
        """What each byte stands for, as float32 `[256, codes in a byte]`."""
        patterns = np.arange(2**self.bits, dtype=np.uint8)
        values = patterns.view(self.name) if self.values is None else np.array(self.values)
        fields = (np.arange(256)[:, None] >> np.arange(0, 8, self.bits)[None]) % patterns.size
        return values.astype(np.float32)[fields]

    @cached_property
    def extremes(self) -> tuple[float, float]:
        finite = self._table[np.isfinite(self._table)]
        return float(finite.min()), float(finite.max())

    def shape(self, words: Sequence[int]) -> tuple[int, ...]:
        return *words[:-2], words[-2] * self.block[0], words[-1] * self.block[1]

    def unpack(self, words: np.ndarray) -> np.ndarray:
        """`[..., out, in]` in float32, with one look-up for each byte."""
        if self.bits > 8:
            return words.astype(np.float32)
        codes = self._table.take(np.ascontiguousarray(words).view(np.uint8), axis=0)
        codes = codes.reshape(*words.shape, math.prod(self.block))
        codes = codes[..., np.argsort(self.order)] if self.order else codes
        codes = codes.swapaxes(-1, -2) if self.along == "out" else codes
        return codes.reshape(self.shape(words.shape))


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class WeightLayout:
    """A weight `[..., out, in]` is `(code - zero_point) * scale * tensor_scale`.

    Its tensors' names are one stem with these suffixes. Unless `weight` says otherwise, the stem
    is the name of the unquantized weight, such as `mlp.up.weight`.
    """

    name: str
    weight: str = ""
    codes: str = ""
    packings: tuple[Packing, ...]  # one for each dtype that the codes may have
    scale: str
    scale_types: tuple[str, ...]
    blocks: tuple[Block, ...]  # the (out, in) under one scale; tried in turn if no config states it
    tensor_scale: str | None = None
    divides: bool = False  # by the tensor scale
    zero_point: str = "_zero_point"  # One for each scale. Where the tensor is absent, they are 0.
    zero_point_packings: tuple[Packing, ...] = ()  # With none, any but 0 leave the weight out.
    input_scales: tuple[str, ...] = ()  # names in the weight's module, for static activations
    has_block_axis: bool = False  # The codes are `[..., blocks, words of a block]`.
    is_stored_in_out: bool = False  # Codes, scales and zero points have their last axes swapped.
    is_original_in_out: bool = False  # So has the weight in the unquantized model.


FP8 = tuple(Packing(dtype) for dtype in FP8_TYPES)
FP4 = (Packing("uint8", "float4_e2m1fn"),)
_GPT_OSS = WeightLayout(
    name="gpt-oss MXFP4",
    codes=".blocks",
    packings=FP4,
    scale=".scales",
    scale_types=E8M0,
    blocks=((1, 32),),
    has_block_axis=True,
)
LAYOUTS = (
    WeightLayout(
        name="DeepSeek FP8",
        packings=FP8,
        scale="_scale_inv",  # Despite its name, it multiplies.
        scale_types=WIDE + E8M0,
        blocks=((128, 128), (ALL, ALL), (1, 32)),
        input_scales=("activation_scale", "input_scale"),
    ),
    WeightLayout(
        name="compressed-tensors FP8",  # and ModelOpt's
        packings=FP8,
        scale="_scale",
        scale_types=WIDE,
        blocks=((ALL, ALL), (1, ALL), (128, 128), (1, 128)),
        input_scales=("input_scale",),
    ),
    WeightLayout(
        name="compressed-tensors MXFP8",
        packings=FP8,
        scale="_scale",
        scale_types=E8M0,
        blocks=((1, 32),),
    ),
    WeightLayout(
        name="compressed-tensors NVFP4",
        codes="_packed",
        packings=FP4,
        scale="_scale",
        scale_types=E4M3,
        blocks=((1, 16),),
        tensor_scale="_global_scale",
        divides=True,
        input_scales=("input_global_scale",),
    ),
    WeightLayout(
        name="compressed-tensors MXFP4",
        codes="_packed",
        packings=FP4,
        scale="_scale",
        scale_types=E8M0,
        blocks=((1, 32),),
    ),
    WeightLayout(
        name="ModelOpt NVFP4",
        packings=FP4,
        scale="_scale",
        scale_types=E4M3,
        blocks=((1, 16),),
        tensor_scale="_scale_2",
        input_scales=("input_scale",),
    ),
    _GPT_OSS,
    dataclasses.replace(_GPT_OSS, codes="_blocks", scale="_scales", is_original_in_out=True),
)


def packing_of(dtype: str, packings: Sequence[Packing]) -> Packing | None:
    return next((packing for packing in packings if packing.word == dtype), None)


def scale_values(stored: np.ndarray) -> np.ndarray:
    """As float32, or float64 if so stored. Plain bytes are E8M0, in which 255 is NaN."""
    dtype = "float8_e8m0fnu" if stored.dtype.name in E8M0 else stored.dtype.name
    if dtype.startswith("float8"):  # A look-up is faster than a cast.
        return Packing(dtype).unpack(stored.reshape(1, -1)).reshape(stored.shape)
    return stored if stored.itemsize == 8 else stored.astype(np.float32)


def grid(block: Block, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of the scales. The last block along an axis may be short."""
    height, width = grids.sides(block, shape)
    return *shape[:-2], -(-shape[-2] // height), -(-shape[-1] // width)


def fits(scales: Sequence[int], block: Block, shape: Sequence[int]) -> bool:
    """Writers add or drop last axes of size 1, and may give a whole stack one scale."""

    def trimmed(sizes: Sequence[int]) -> tuple[int, ...]:
        return trimmed(sizes[:-1]) if sizes and sizes[-1] == 1 else tuple(sizes)

    *stack, rows, columns = grid(block, shape)
    spellings = [(*stack, rows, columns), (*stack, rows, 1, columns)]  # The second is ModelOpt's.
    is_shared = block == (ALL, ALL) and not trimmed(scales)
    return is_shared or trimmed(scales) in map(trimmed, spellings)
