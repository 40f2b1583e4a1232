"""How published checkpoints store a quantized weight. A new layout is one entry of `LAYOUTS`."""

import dataclasses
import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

# Rows and columns of a weight `[..., out, in]` that share a scale. ALL spans the whole axis.
BlockShape = tuple[int, int]
ALL = 0

FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
PACKED = ("uint8",)  # two E2M1 codes in a byte, the first in the low half
E8M0 = ("uint8", "float8_e8m0fnu")
_E4M3 = ("float8_e4m3fn",)
_WIDE = ("float32", "bfloat16", "float16", "float64")


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightLayout:
    """A weight is `code * scale * tensor_scale`. Its tensors are named by suffixes to its name."""

    name: str
    codes: str = ""
    code_types: tuple[str, ...]
    scale: str
    scale_types: tuple[str, ...]
    blocks: tuple[BlockShape, ...]  # tried in turn, where no config states one
    tensor_scale: str | None = None
    divides: bool = False  # by the tensor scale
    input_scales: tuple[str, ...] = ()  # names in the weight's module, for static activations
    has_block_axis: bool = False  # The codes are `[..., blocks, bytes of a block]`.
    is_transposed: bool = False  # The unquantized model keeps this weight as `[..., in, out]`.

    @property
    def bits(self) -> int:
        return 4 if self.code_types == PACKED else 8

    def weight_shape(self, stored: Sequence[int]) -> tuple[int, ...]:
        axes = 2 if self.has_block_axis else 1
        return *stored[:-axes], math.prod(stored[-axes:]) * 8 // self.bits


_GPT_OSS = WeightLayout(
    name="gpt-oss MXFP4",
    codes=".blocks",
    code_types=PACKED,
    scale=".scales",
    scale_types=E8M0,
    blocks=((1, 32),),
    has_block_axis=True,
)
LAYOUTS = (
    WeightLayout(
        name="DeepSeek FP8",
        code_types=FP8,
        scale="_scale_inv",  # Despite its name, it multiplies.
        scale_types=_WIDE + E8M0,
        blocks=((128, 128), (ALL, ALL), (1, 32)),
        input_scales=("activation_scale", "input_scale"),
    ),
    WeightLayout(
        name="compressed-tensors FP8",  # and ModelOpt's
        code_types=FP8,
        scale="_scale",
        scale_types=_WIDE,
        blocks=((ALL, ALL), (1, ALL), (128, 128), (1, 128)),
        input_scales=("input_scale",),
    ),
    WeightLayout(
        name="compressed-tensors MXFP8",
        code_types=FP8,
        scale="_scale",
        scale_types=E8M0,
        blocks=((1, 32),),
    ),
    WeightLayout(
        name="compressed-tensors NVFP4",
        codes="_packed",
        code_types=PACKED,
        scale="_scale",
        scale_types=_E4M3,
        blocks=((1, 16),),
        tensor_scale="_global_scale",
        divides=True,
        input_scales=("input_global_scale",),
    ),
    WeightLayout(
        name="compressed-tensors MXFP4",
        codes="_packed",
        code_types=PACKED,
        scale="_scale",
        scale_types=E8M0,
        blocks=((1, 32),),
    ),
    WeightLayout(
        name="ModelOpt NVFP4",
        code_types=PACKED,
        scale="_scale",
        scale_types=_E4M3,
        blocks=((1, 16),),
        tensor_scale="_scale_2",
        input_scales=("input_scale",),
    ),
    _GPT_OSS,
    dataclasses.replace(_GPT_OSS, codes="_blocks", scale="_scales", is_transposed=True),
)


def code_values(dtype: str) -> np.ndarray:
    """What each byte stands for, as float32 `[256, codes in a byte]`."""
    every = np.arange(256, dtype=np.uint8)
    if dtype in PACKED:
        halves = np.stack([every & 15, every >> 4], axis=1)
        return halves.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    return every.view(dtype).astype(np.float32)[:, None]


def scale_values(stored: np.ndarray) -> np.ndarray:
    """As float32, or float64 if so stored. Plain bytes are E8M0, in which 255 is NaN."""
    if stored.itemsize > 1:
        return stored if stored.itemsize == 8 else stored.astype(np.float32)
    dtype = "float8_e8m0fnu" if stored.dtype.name in E8M0 else stored.dtype.name
    return np.asarray(code_values(dtype)[:, 0][stored.view(np.uint8)])


def sides(block: BlockShape, shape: Sequence[int]) -> BlockShape:
    """A block's rows and columns in a weight of this shape."""
    rows, columns = shape[-2:]
    return min(block[0] or rows, rows), min(block[1] or columns, columns)


def grid(block: BlockShape, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of the scales. The last block along an axis may be short."""
    height, width = sides(block, shape)
    return *shape[:-2], -(-shape[-2] // height), -(-shape[-1] // width)


def fits(scales: Sequence[int], block: BlockShape, shape: Sequence[int]) -> bool:
    """Writers add or drop last axes of size 1, and may give a whole stack one scale."""

    def trimmed(sizes: Sequence[int]) -> tuple[int, ...]:
        return trimmed(sizes[:-1]) if sizes and sizes[-1] == 1 else tuple(sizes)

    *stack, rows, columns = grid(block, shape)
    spellings = [(*stack, rows, columns), (*stack, rows, 1, columns)]  # The second is ModelOpt's.
    is_shared = block == (ALL, ALL) and not trimmed(scales)
    return is_shared or trimmed(scales) in map(trimmed, spellings)
