"""bitsandbytes' 4-bit weights, whose shape and block stand in a tensor of JSON beside them.

The codes are one flat run of bytes, which may be labelled as floats. Under double quantization the
scales are codes too, of a table, with a scale for each block of them and one offset.
"""

import dataclasses
import json
import math
from collections.abc import Mapping

import numpy as np

from fp8debug.checkpoints import layouts
from fp8debug.checkpoints.declared import Declared, block_of
from fp8debug.checkpoints.stored_weight import StoredWeight
from fp8debug.checkpoints.tensor_files import Stored

_STATE = ".quant_state.bitsandbytes__"
_NESTED = ".nested_absmax", ".nested_quant_map"


def parts_of(key: str, tensors: Mapping[str, Stored]) -> list[str]:
    """The tensors that show this one to be such codes."""
    suffixes = ".absmax", ".quant_map", *_NESTED, *(_STATE + kind for kind in layouts.FLAT)
    return [key + suffix for suffix in suffixes if key + suffix in tensors]


def weight_of(key: str, tensors: Mapping[str, Stored]) -> StoredWeight:
    """Raises `ValueError`, with the reason, for one that cannot be decoded."""
    kind = next((kind for kind in layouts.FLAT if key + _STATE + kind in tensors), None)
    parts = [tensors[name] for name in parts_of(key, tensors)]
    if kind is None:
        raise ValueError("it holds bitsandbytes' codes, and their quant_state is missing")
    if not all(tensor.load for tensor in (tensors[key], *parts)):
        raise ValueError("one of its tensors has a type that bitsandbytes does not write")
    try:
        state = json.loads(tensors[key + _STATE + kind].read().tobytes())
        shape = tuple(map(int, state["shape"]))
        declared = Declared(block_of("blocksize", 1, state["blocksize"]))
        nesting = None
        if "nested_offset" in state:
            _, width = block_of("nested_blocksize", 1, state["nested_blocksize"])
            nesting = width, float(state["nested_offset"])
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"its quant_state is not as bitsandbytes writes it ({error!r})") from None

    stored, layout = tensors[key], layouts.FLAT[kind]
    count = stored.size * np.dtype(stored.dtype).itemsize
    if min(shape, default=0) < 1 or count != -(-math.prod(shape) // 2):
        raise ValueError(f"its {count:,} bytes are not the {list(shape)} codes of its quant_state")
    if table := tensors.get(key + ".quant_map"):  # Some kernels use it, and some their own.
        levels, expected = table.read().astype(np.float32), layout.packings[0].levels
        if levels.shape != expected.shape or not np.allclose(levels, expected, atol=2**-8):
            raise ValueError(f"its quant_map is not that of {layout.name}")
    as_bytes = lambda: stored.read().reshape(-1).view(np.uint8)
    weight = StoredWeight(
        key,
        Stored(stored.name, "uint8", (count,), as_bytes),
        layout,
        declared=declared,
        stated_shape=shape,
        others=tuple(parts),
    )
    scale, outer = tensors.get(key + layout.scale), None
    if scale and nesting:
        outer, table = (tensors.get(key + suffix) for suffix in _NESTED)
        scale = _decoded(scale, outer, table, *nesting)
    if scale and not scale.is_float:
        raise ValueError("its absmax holds codes, and its quant_state has no nested_offset")
    grid = layouts.grid(weight.blocks_to_try[0], weight.blocked_shape)
    if (flat := scale) and flat.size == math.prod(grid):
        scale = dataclasses.replace(flat, shape=grid, load=lambda: flat.read().reshape(grid))
    return dataclasses.replace(weight, scale=scale, scale_of_scales=outer)


def _decoded(
    codes: Stored, scales: Stored | None, table: Stored | None, width: int, offset: float
) -> Stored:
    if not (scales and table):
        raise ValueError("its absmax holds codes, and nested_absmax or nested_quant_map is missing")
    if (codes.dtype, table.size, scales.size) != ("uint8", 256, -(-codes.size // width)):
        raise ValueError("its absmax, nested_absmax and nested_quant_map do not fit one another")

    def load() -> np.ndarray:
        levels, factors = (tensor.read().astype(np.float32).ravel() for tensor in (table, scales))
        spread = factors.repeat(min(width, codes.size))[: codes.size]
        return (levels.take(codes.read().ravel()) * spread + offset).reshape(codes.shape)

    return Stored(codes.name, "float32", codes.shape, load)
