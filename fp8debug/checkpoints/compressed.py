"""A recipe in compressed-tensors' terms, and a quantized matrix as the tensors of its layout."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from fp8debug.checkpoints import layouts, limits
from fp8debug.checkpoints.layouts import WeightLayout
from fp8debug.checkpoints.packing import Packing
from fp8debug.numerics import recipes
from fp8debug.numerics.grids import INTEGERS, ROW, Grid
from fp8debug.numerics.recipes import AnyRecipe
from pallas_kernels.formats import E4M3
from pallas_kernels.scaling import SharedExponent, TwoLevel

# How its loaders find the scale of an activation's block. It has no word for another rule.
_MX_RULES = {"e2m1": ("even", SharedExponent(False, True)), "e4m3": ("up", SharedExponent(True))}


class CodedMatrix(NamedTuple):
    """`[out, in]`. It stands for `(codes - zero_points) * scales`, which hold the tensor scale."""

    codes: np.ndarray  # their values
    scales: np.ndarray
    zero_points: np.ndarray | None = None
    tensor_scale: np.ndarray | None = None


def obstacle(recipe: AnyRecipe, depth: int | None = None) -> str | None:
    """Why the format cannot hold a recipe, or a weight with rows of this length in it."""
    weight, activation = (recipes.grid(recipe, name) for name in ("weight", "activation"))
    if not (weight and weight.block and weight.block[0] == 1):
        return "it has no scales along each row of the weight. Use a serving recipe"
    for grid in filter(None, (weight, activation)):
        length = 16 if isinstance(grid.scaling, TwoLevel) else 32
        if grid.format not in (*INTEGERS, *_MX_RULES) or grid.format != weight.format:
            return f"there is no {grid.format} for it"
        if not grid.has_free_scales and grid.block != (1, length):
            return f"its blocks must be 1x{length}, as a serving recipe's are by default"
        if not grid.block or grid.block[0] != 1:
            return "a block must lie within a row"
        if depth and grid.block != ROW and depth % grid.block[1]:
            return f"blocks of {grid.block[1]} do not divide {depth} inputs. Pass another block="
    if not weight.has_free_scales and not isinstance(weight.scaling, TwoLevel | SharedExponent):
        return "FP8 has a scale for each row there. Use fp8_per_channel"
    if isinstance(weight.scaling, TwoLevel) and recipe.name == "nvfp4":
        return "its activation has no calibrated scale. Use nvfp4_serving"
    if activation and activation.narrow_range:
        return "a server rounds activations to all the integers. Drop narrow_range"
    if activation and isinstance(activation.scaling, SharedExponent):
        name, rule = _MX_RULES[activation.format]
        if activation.scaling != rule:
            return f"a server rounds the scales of activations as scale_rounding={name!r} does"
    return None


def _form(recipe: AnyRecipe) -> tuple[str, WeightLayout]:
    """Its name for the format, and the layout by which `scan` reads that."""
    grid, kind = weight_grid(recipe), "compressed-tensors"
    if isinstance(grid.scaling, TwoLevel):
        found = "nvfp4-pack-quantized", f"{kind} NVFP4", "uint8"
    elif isinstance(grid.scaling, SharedExponent) and grid.bits == 4:
        found = "mxfp4-pack-quantized", f"{kind} MXFP4", "uint8"
    elif isinstance(grid.scaling, SharedExponent):
        found = "mxfp8-quantized", f"{kind} MXFP8", "float8_e4m3fn"
    elif grid.format not in INTEGERS:
        found = "float-quantized", f"{kind} FP8", "float8_e4m3fn"
    elif grid.bits == 8 and recipes.quantizes(recipe, "activation"):
        found = "int-quantized", f"{kind} INT8", "int8"
    else:
        found = "pack-quantized", f"{kind} INT{grid.bits}", "int32"
    is_meant = lambda layout: (layout.name, layout.packings[0].word) == found[1:]
    return found[0], next(filter(is_meant, layouts.LAYOUTS))


def weight_grid(recipe: AnyRecipe) -> Grid:
    grid = recipes.grid(recipe, "weight")
    assert grid
    return grid


def scale_dtype(recipe: AnyRecipe, original: np.dtype) -> np.dtype:
    """Of free scales. In bfloat16 they would add a tenth to the error of 8-bit integers."""
    return np.dtype(np.float32) if weight_grid(recipe).format == "int8" else original


def quantization_config(
    modules: Mapping[AnyRecipe, Sequence[str]], others: Sequence[str], cache: AnyRecipe | None
) -> dict[str, object]:
    """For `config.json`. vLLM needs to be told of the `others` too, which are left as they are."""

    def group(recipe: AnyRecipe) -> dict[str, object]:
        activation = recipes.grid(recipe, "activation")
        return {
            "targets": list(modules[recipe]),
            "format": _form(recipe)[0],
            "weights": _arguments(weight_grid(recipe), is_weight=True),
            "input_activations": activation and _arguments(activation, is_weight=False),
        }

    cached = recipes.grid(cache, "activation")
    forms = {_form(recipe)[0] for recipe in modules}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "mixed-precision" if len(forms) > 1 else min(forms, default="dense"),
        "config_groups": {f"group_{i}": group(recipe) for i, recipe in enumerate(modules)},
        "ignore": list(others),
        "kv_cache_scheme": cached and _arguments(cached, is_weight=False),
    }


def _arguments(grid: Grid, is_weight: bool) -> dict[str, object]:
    assert grid.block
    found: dict[str, object] = {
        "num_bits": grid.bits,
        "type": "int" if grid.format in INTEGERS else "float",
        "symmetric": not grid.asymmetric,
        "dynamic": not is_weight,
    }
    if grid.fixed_range and not is_weight:
        return found | {"strategy": "tensor", "dynamic": False}
    if grid.block == ROW:
        return found | {"strategy": "channel" if is_weight else "token"}
    found |= {"strategy": "group", "group_size": grid.block[1]}
    if isinstance(grid.scaling, TwoLevel):
        found |= {"strategy": "tensor_group", "dynamic": not is_weight and "local"}
        return found | {"scale_dtype": "torch.float8_e4m3fn"}
    return found if grid.has_free_scales else found | {"scale_dtype": "torch.uint8"}


def weight_tensors(
    name: str, matrix: CodedMatrix, recipe: AnyRecipe, dtype: np.dtype
) -> dict[str, np.ndarray]:
    """`name` is the original weight's, and `dtype` too."""
    layout, scales, unit = _form(recipe)[1], matrix.scales, matrix.tensor_scale
    found = {name + layout.codes: _packed(matrix.codes, layout.packings[0])}
    if layout.tensor_scale:
        assert unit is not None
        found[name + layout.tensor_scale] = np.float32(1 / unit).reshape(1)
        stored = np.minimum(scales / unit, E4M3.max).astype(ml_dtypes.float8_e4m3fn)
    elif layout.scale_types == layouts.E8M0:
        stored = (scales.astype(np.float32).view(np.uint32) >> 23).astype(np.uint8)
    else:
        stored = scales.astype(scale_dtype(recipe, dtype))
    kept = layouts.scale_values(stored).astype(float) * (1 if unit is None else unit)
    if not np.linalg.norm(kept - scales) <= limits.STORED_SCALES * np.linalg.norm(kept) < np.inf:
        raise ValueError(
            f"The scales of {name} are not finite, or do not fit {stored.dtype}. Look at the "
            "weight with `fp8debug scan`, or keep that layer in full precision with pin=."
        )
    if matrix.zero_points is not None:
        packing = layout.zero_point_packings[0]
        found[name + layout.zero_point] = _packed(matrix.zero_points, packing)
    if layout.shape:
        found[name + layout.shape] = np.array(matrix.codes.shape, np.int64)
    return found | {name + layout.scale: stored}


def input_tensors(module: str, recipe: AnyRecipe, amax: float | None) -> dict[str, np.ndarray]:
    """The static scale of an activation, if it has one. NVFP4's is of a calibrated `amax`."""
    grid = recipes.grid(recipe, "activation")
    if grid and grid.fixed_range:
        return {f"{module}.input_scale": _fixed_scale(grid)}
    if grid and amax is not None:
        scale = grid.top * E4M3.max / amax if amax else 1
        return {f"{module}.input_global_scale": np.array([scale], np.float32)}
    return {}


def cache_tensors(module: str, recipe: AnyRecipe | None) -> dict[str, np.ndarray]:
    grid = recipes.grid(recipe, "activation")
    return {f"{module}.{name}_scale": _fixed_scale(grid) for name in "kv"} if grid else {}


def _fixed_scale(grid: Grid) -> np.ndarray:
    assert grid.fixed_range
    return np.array([grid.fixed_range / grid.top], np.float32)


def _packed(codes: np.ndarray, packing: Packing) -> np.ndarray:
    """The inverse of `Packing.unpack`, for fields that are in order."""
    if packing.along == "out":
        return _packed(codes.T, Packing(packing.word, packing.code, packing.values)).T
    if packing.values is None:
        patterns = codes.astype(packing.name).view(np.uint8)
    else:
        patterns = (codes - packing.values[0]).astype(np.uint8)
    patterns = np.pad(patterns, ((0, 0), (0, -codes.shape[1] % packing.block[1])))
    if packing.bits == 4:
        patterns = patterns[:, 0::2] | patterns[:, 1::2] << 4
    return np.ascontiguousarray(patterns).view(packing.word)
