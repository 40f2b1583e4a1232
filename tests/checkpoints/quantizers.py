"""Weights in each published layout, made with gfloat's and NumPy's arithmetic, not the library's.

Each returns the tensors by the suffix to the weight's name, and the float64 that they stand for.
"""

import json

import gfloat.formats
import ml_dtypes
import numpy as np

E4M3, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
_E2M1 = gfloat.formats.format_info_ocp_e2m1
_TYPES = {"float32": "F32", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "uint8": "U8"}
_TYPES |= {"float8_e8m0fnu": "F8_E8M0", "int32": "I32", "int8": "I8", "int64": "I64"}
_TYPES |= {"float16": "F16", "uint32": "U32"}


def save(path, tensors):
    """The library's NumPy writer has no FP8."""
    header, data = {}, bytearray()
    for name, x in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        span = [len(data), len(data) + x.nbytes]
        header[name] = {"dtype": _TYPES[x.dtype.name], "shape": x.shape, "data_offsets": span}
        data += x.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def _amax(w, rows, columns):
    """Of each block. The last may be short."""
    across = np.maximum.reduceat(abs(w), range(0, w.shape[-1], columns), axis=-1)
    return np.maximum.reduceat(across, range(0, w.shape[-2], rows), axis=-2)


def _spread(scales, rows, columns, like):
    whole = scales.astype(float).repeat(rows, -2).repeat(columns, -1)
    return whole[..., : like.shape[-2], : like.shape[-1]]


def _fp8(w, scales, rows, columns):
    steps = _spread(scales, rows, columns, w)
    codes = np.clip(w / steps, -448, 448).astype(E4M3)
    return codes, codes.astype(float) * steps


def _fp4(w, steps):
    rounded = gfloat.round_ndarray(_E2M1, w / steps, sat=True)
    codes = gfloat.encode_ndarray(_E2M1, rounded).astype(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, rounded * steps


def deepseek(w, side=128):
    scales = np.float32(_amax(w, side, side) / 448)
    codes, values = _fp8(w, scales, side, side)
    return {"": codes, "_scale_inv": scales}, values


def deepseek_e8m0(w):
    scales = 2 ** np.ceil(np.log2(_amax(w, 128, 128) / 448))
    codes, values = _fp8(w, scales, 128, 128)
    return {"": codes, "_scale_inv": scales.astype(ml_dtypes.float8_e8m0fnu)}, values


def fp8_by_row(w):
    scales = (_amax(w, 1, w.shape[-1]) / 448).astype(BF16)
    codes, values = _fp8(w, scales, 1, w.shape[-1])
    return {"": codes, "_scale": scales}, values


def fp8_by_tensor(w):
    scale = np.float32(abs(w).max() / 448)
    codes = (w / scale).astype(E4M3)
    return {"": codes, "_scale": np.array(scale)}, codes.astype(float) * scale


def modelopt(w):
    outer = np.float32(abs(w).max() / (6 * 448))
    scales = (_amax(w, 1, 16) / 6 / outer).astype(E4M3)
    codes, values = _fp4(w, _spread(scales, 1, 16, w) * outer)
    return {"": codes, "_scale": scales, "_scale_2": np.array(outer)}, values


def compressed_nvfp4(w):
    parts, values = modelopt(w)
    outer = np.float32([1 / parts["_scale_2"]])
    return {"_packed": parts[""], "_scale": parts["_scale"], "_global_scale": outer}, values


def gpt_oss(w, joint="."):
    exponents = np.floor(np.log2(_amax(w, 1, 32))) - 2  # as the MX specification has it
    codes, values = _fp4(w, _spread(2**exponents, 1, 32, w))
    blocks = codes.reshape(*exponents.shape, 16)
    return {f"{joint}blocks": blocks, f"{joint}scales": np.uint8(exponents + 127)}, values


def int4(w, width=32):
    """compressed-tensors' symmetric form, with the shape that tells it from INT8."""
    scales = np.float32(_amax(w, 1, width) / 7.5)
    codes = np.clip(np.round(w / _spread(scales, 1, width, w)), -8, 7)
    fields = np.uint8(codes + 8)
    words = np.ascontiguousarray(fields[..., ::2] | fields[..., 1::2] << 4).view(np.int32)
    parts = {"_packed": words, "_scale": scales, "_shape": np.int64(w.shape)}
    return parts, codes * _spread(scales, 1, width, w)


def int8_by_row(w):
    scales = np.float32(_amax(w, 1, w.shape[-1]) / 127.5)
    codes = np.clip(np.round(w / scales), -128, 127)
    return {"": np.int8(codes), "_scale": scales}, codes * scales.astype(float)


def gpt_oss_hub(w):
    """The unquantized model on the Hub keeps these weights as `[experts, in, out]`."""
    parts, values = gpt_oss(w.swapaxes(-1, -2), "_")
    return parts, values.swapaxes(-1, -2)
