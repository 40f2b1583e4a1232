"""How published checkpoints store a quantized weight. A new layout is one entry of `LAYOUTS`.

A `WeightLayout` names the tensors, and a `Packing` says how integers or floats lie in the words of
one. Every check of `fp8debug scan` follows from those. This reads `up.words` (int32, `[in / 8,
out]`), `up.scales` (`[in / 128, out]`) and `up.zeros` (int32, `[in / 128, out / 8]`, each stored
as one less than it is) as the weight `up.weight`:

    WeightLayout(
        name="Example INT4",
        weight=".weight",
        codes=".words",
        packings=(Packing("int32", "int4", values=range(-8, 8)),),
        scale=".scales",
        scale_types=WIDE,
        blocks=((1, 128),),
        zero_point=".zeros",
        zero_point_packings=(Packing("int32", "int4", values=range(-7, 9), along="out"),),
        is_stored_in_out=True,
    ),

A weight is left out if it has a tensor of scales that its layout does not name. Give a new layout
a row in docs/checkpoints.md, and a file that its own library wrote in tests/checkpoints/written.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from fp8debug.checkpoints.packing import INTERLEAVED, Packing
from fp8debug.numerics import grids
from pallas_kernels.tile import Block

ALL = grids.ROW[1]  # A block's side that spans the whole axis.
FP8_TYPES = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
E8M0 = ("uint8", "float8_e8m0fnu")
E4M3 = ("float8_e4m3fn",)
WIDE = ("float32", "bfloat16", "float16", "float64")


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
    # The (out, in) under one scale, tried in turn if no config states it. With none, it is the
    # tensor, a row, or the equal parts of a row that the scales' shape implies.
    blocks: tuple[Block, ...] = ()
    has_fixed_block: bool = False  # The block in its config is that of the model's other weights.
    tensor_scale: str | None = None
    divides: bool = False  # by the tensor scale
    zero_point: str = "_zero_point"  # One for each scale. Where the tensor is absent, they are 0.
    zero_point_packings: tuple[Packing, ...] = ()  # With none, any but 0 leave the weight out.
    needs_zero_points: bool = False
    groups: str | None = None  # the block of each column, if columns may be out of order
    shape: str | None = None  # a tensor that holds the weight's shape
    dialect: str | None = None  # what a config calls it, where other layouts have the same names
    needs_config: bool = False  # Its tensors cannot be told from those of another dialect.
    is_flat: bool = False  # Blocks run on from one row into the next.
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
_V4_FP4 = WeightLayout(
    name="DeepSeek-V4 FP4",
    packings=(Packing("int8", "float4_e2m1fn"),),
    scale="_scale_inv",
    scale_types=E8M0,
    blocks=((1, 32),),
    has_fixed_block=True,
)
_DEEPSEEK = WeightLayout(
    name="DeepSeek FP8",
    packings=FP8,
    scale="_scale_inv",  # Despite its name, it multiplies.
    scale_types=WIDE + E8M0,
    blocks=((128, 128), (ALL, ALL), (1, 32)),
    input_scales=("activation_scale", "input_scale"),
)
_INT8 = WeightLayout(
    name="compressed-tensors INT8",
    packings=(Packing("int8"),),
    scale="_scale",
    scale_types=WIDE,
    zero_point_packings=(Packing("int8"), Packing("int32")),
    groups="_g_idx",
    input_scales=("input_scale",),
)


def _compressed(bits: int) -> WeightLayout:
    codes = Packing("int32", f"int{bits}", values=range(-(2 ** (bits - 1)), 2 ** (bits - 1)))
    return dataclasses.replace(
        _INT8,
        name=f"compressed-tensors INT{bits}",
        codes="_packed",
        packings=(codes,),
        zero_point_packings=(dataclasses.replace(codes, along="out"), Packing("int8")),
        shape="_shape",
    )


def _gptq(bits: int, dialect: str) -> WeightLayout:
    """The first format stores each zero point less one, so 0 wraps round to the top."""
    points = [(stored + (dialect == "gptq")) % 2**bits for stored in range(2**bits)]
    return WeightLayout(
        name=f"GPTQ{' v2' * (dialect != 'gptq')} INT{bits}",
        weight=".weight",
        codes=".qweight",
        packings=(Packing("int32", f"uint{bits}"),),
        scale=".scales",
        scale_types=WIDE,
        zero_point=".qzeros",
        zero_point_packings=(Packing("int32", f"uint{bits}", points, along="out"),),
        needs_zero_points=True,
        groups=".g_idx",
        dialect=dialect,
        needs_config=dialect != "gptq",
        is_stored_in_out=True,
    )


def _quark(code: str, scheme: str, order: str) -> WeightLayout:
    is_turned, fields = scheme == "per_group", INTERLEAVED if order == "reorder" else ()
    codes = points = Packing(code)
    if code.endswith("4"):
        points = Packing("int32", code, along="out", order=fields)
        codes = points if is_turned else dataclasses.replace(points, along="in")
    return dataclasses.replace(
        _INT8,
        name=f"Quark {code.upper()}",
        packings=(codes,),
        zero_point_packings=(points,),
        groups=None,
        dialect=f"quark {code} {scheme} {order}",
        needs_config=True,
        is_stored_in_out=is_turned,
    )


def _flat(kind: str, values: Sequence[float]) -> WeightLayout:
    return WeightLayout(
        name=f"bitsandbytes {kind.upper()}",
        packings=(Packing("uint8", kind, values, order=(1, 0)),),
        scale=".absmax",
        scale_types=WIDE,
        is_flat=True,
    )


_AWQ_CODES = (Packing("int32", "uint4", along="out", order=INTERLEAVED),)
_QUARK = ("int4", "uint4", "int8", "uint8"), ("per_group", "per_channel"), ("reorder", "order")
_NF4 = [-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0]
_NF4 += [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1]
_FP4 = [sign * value / 12 for sign in (1, -1) for value in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
FLAT = {"nf4": _flat("nf4", _NF4), "fp4": _flat("fp4", _FP4)}  # which bitsandbytes.py pairs
LAYOUTS = (
    _DEEPSEEK,
    WeightLayout(
        name="compressed-tensors FP8",  # and ModelOpt's and Quark's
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
    WeightLayout(
        name="Quark MXFP4",
        packings=FP4,
        scale="_scale",
        scale_types=E8M0,
        blocks=((1, 32),),
    ),
    _INT8,
    dataclasses.replace(
        _INT8,
        name="compressed-tensors INT4",
        packings=(Packing("int8", "int4", is_padded=True),),
        needs_config=True,
    ),
    *map(_compressed, (4, 8, 2)),
    *itertools.starmap(_gptq, itertools.product((4, 8, 2), ("gptq", "gptq_v2"))),
    dataclasses.replace(
        _gptq(4, "gptq"),
        name="AWQ INT4",
        packings=_AWQ_CODES,
        zero_point_packings=_AWQ_CODES,
        groups=None,
        dialect="awq gemm",
    ),
    *itertools.starmap(_quark, itertools.product(*_QUARK)),
    WeightLayout(
        name="bitsandbytes INT8",
        weight=".weight",
        codes=".weight",
        packings=(Packing("int8", values=[code / 127 for code in (*range(128), *range(-128, 0))]),),
        scale=".SCB",
        dialect="bitsandbytes",
        scale_types=WIDE,
        blocks=((1, ALL),),
    ),
    _V4_FP4,
    dataclasses.replace(_V4_FP4, weight=".weight", codes=".weight", scale=".scale"),
    dataclasses.replace(
        _DEEPSEEK, name="DeepSeek-V4 FP8", weight=".weight", codes=".weight", scale=".scale"
    ),
)


def packing_of(dtype: str, packings: Sequence[Packing]) -> Packing | None:
    return next((packing for packing in packings if packing.word == dtype), None)


def scale_values(stored: np.ndarray) -> np.ndarray:
    """As float32, or float64 if so stored. Plain bytes are E8M0, in which 255 is NaN."""
    dtype = "float8_e8m0fnu" if stored.dtype.name in E8M0 else stored.dtype.name
    if dtype.startswith("float8"):  # A look-up is faster than a cast.
        return Packing(dtype).levels.take(stored.view(np.uint8)).reshape(stored.shape)
    return stored if stored.itemsize == 8 else stored.astype(np.float32)


def grid(block: Block, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of the scales. The last block along an axis may be short."""
    height, width = grids.sides(block, shape)
    return *shape[:-2], -(-shape[-2] // height), -(-shape[-1] // width)


def fits(
    scales: Sequence[int], block: Block, shape: Sequence[int], packing: Packing | None = None
) -> bool:
    """Writers add or drop last axes of size 1, and may give a whole stack one scale."""

    def trimmed(sizes: Sequence[int]) -> tuple[int, ...]:
        return trimmed(sizes[:-1]) if sizes and sizes[-1] == 1 else tuple(sizes)

    *stack, rows, columns = packing.words(grid(block, shape)) if packing else grid(block, shape)
    spellings = [(*stack, rows, columns), (*stack, rows, 1, columns)]  # The second is ModelOpt's.
    is_shared = block == (ALL, ALL) and not trimmed(scales)
    return is_shared or trimmed(scales) in map(trimmed, spellings)
