"""Runs Transformer Engine's JAX layers, with their real primitives, on a CPU.

Its compiled extension is replaced by a module of empty enumerations, and each kernel by plain JAX:
its own fallback where it has one that works. Import this before `transformer_engine`.
"""

import importlib.util
import math
import os
import sys
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import reference
from jax._src.cudnn.scaled_matmul_stablehlo import _scaled_matmul_p
from jax.interpreters import mlir

F32, E8M0 = jnp.float32, jnp.float8_e8m0fnu


class _Enumeration(type):
    """It has every member that is asked for."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        member = cls()
        member.name, member.value = name, len(vars(cls))
        setattr(cls, name, member)
        return member


class _Extension(types.ModuleType):
    capability = 100  # Blackwell. On Hopper, 90, FP8 GEMMs take transposed copies.

    def __getattr__(self, name):
        if name.startswith(("__", "get_ep_")):
            raise AttributeError(name)
        if name.endswith("workspace_sizes"):
            nothing = (0,), self.DType.kByte
            return lambda *_: nothing if "attn" in name else (nothing,)
        if name[0].islower():
            return lambda *_: 0
        setattr(self, name, _Enumeration(name, (), {"__int__": lambda member: member.value}))
        return getattr(self, name)


extension = sys.modules["transformer_engine_jax"] = _Extension("transformer_engine_jax")
vars(extension).update(
    registrations=dict,
    get_device_compute_capability=lambda _: extension.capability,
    get_fused_attn_backend=lambda *_: (extension.NVTE_Fused_Attn_Backend.NVTE_No_Backend, ""),
    nvte_get_qkv_format=lambda _: extension.NVTE_QKV_Format.NVTE_BSHD,
    get_cublasLt_version=lambda: 130100,
    get_cuda_version=lambda: 13000,
    get_cudnn_version=lambda: 91500,
)
os.environ.update(NVTE_PROJECT_BUILDING="1", NVTE_FUSED_ATTN="0")
_spec = importlib.util.find_spec("transformer_engine")
sys.modules["transformer_engine"] = importlib.util.module_from_spec(_spec)
importlib.import_module("transformer_engine.common").load_framework_extension = lambda _: None
with warnings.catch_warnings(action="ignore"):
    te = importlib.import_module("transformer_engine.jax")
recipes = importlib.import_module("transformer_engine.common.recipe")
_amax, _activation, _gemm, _norm, _quantization = (
    importlib.import_module(f"transformer_engine.jax.cpp_extensions.{name}")
    for name in ("amax", "activation", "gemm", "normalization", "quantization")
)
Mode = te.quantize.ScalingMode


def _kernel(primitive):
    """The function runs in the kernel's place. What it leaves out of the results is zero."""

    def register(fn):
        def run(*inputs, **params):
            avals, _ = primitive.abstract_eval(*map(jax.typeof, inputs), **params)
            avals = avals if primitive.multiple_results else [avals]
            pairs = zip([*fn(*inputs, **params), *[None] * len(avals)], avals, strict=False)
            results = [
                jnp.zeros(a.shape, a.dtype) if x is None else x.astype(a.dtype).reshape(a.shape)
                for x, a in pairs
            ]
            return results if primitive.multiple_results else results[0]

        primitive.def_impl(run)
        mlir.register_lowering(primitive, mlir.lower_fun(run, primitive.multiple_results), "cpu")

    return register


def _transposed(x, axis):
    return jnp.moveaxis(x, range(axis % x.ndim), range(-(axis % x.ndim), 0))


def _rotated(x):
    return (F32(x).reshape(-1, 16) @ F32(te.quantize.get_rht_matrix())).reshape(x.shape)


def _nvfp4(x, amax, axis, rows):
    """Its own fallback turns the largest block's scale into NaN."""
    matrix = F32(x).reshape(math.prod(x.shape[:axis]) // rows, rows, -1, 16)
    blocks = abs(matrix).max((1, 3), keepdims=True).repeat(rows, 1)
    whole = 2688 / amax
    scales = jnp.minimum(blocks * (whole * (1 / 6)), 448).astype(jnp.float8_e4m3fn)
    scaled = jnp.nan_to_num(matrix * (1 / (F32(scales) * (1 / whole))))
    return scaled.clip(-6, 6).astype(jnp.float4_e2m1fn), scales


def _copies(x, scale, mode, dtype, layout, axis=-1, amax=None, rotated_amax=None):
    """Both copies, their inverse scales, and the amax."""
    mode, largest = Mode(mode), abs(F32(x)).max()
    if mode == Mode.NO_SCALING:
        return x, None, None, None, largest.astype(dtype)
    if mode.is_tensor_scaling():
        top = float(jnp.finfo(dtype).max)
        codes = (F32(x) * scale).clip(-top, top).astype(dtype)
        rows, columns = (codes, 1 / scale), (_transposed(codes, axis), 1 / scale)
    elif mode.is_nvfp4_scaling:
        height, turned = 16 if mode == Mode.NVFP4_2D_SCALING else 1, _transposed(x, axis)
        rows, largest = _nvfp4(x, amax, axis, height), amax
        if rotated_amax is not None:
            turned, amax = _rotated(turned), rotated_amax
        columns = _nvfp4(turned, amax, -axis % x.ndim, height)
    else:
        both = te.quantize.BlockScaleQuantizer(dtype).quantize(x, flatten_axis=axis)
        rows, columns = ((t.data, t.scale_inv) for t in (both.rowwise_tensor, both.colwise_tensor))
    columns = columns if layout.has_colwise else (None, None)
    return rows[0] if layout.has_rowwise else None, columns[0], rows[1], columns[1], largest


def _fused(x, scale, p, axis=-1):
    return _copies(x, scale, p["scaling_mode"], p["out_dtype"], p["quantize_layout"], axis)


def _dbias(x, axis, p):
    return F32(x).sum(range(axis % x.ndim)) if p["is_dbias"] else None


@_kernel(_quantization.BaseDBiasQuantizePrimitive.outer_primitive)
def _(x, scale, amax, _, rotated_amax, __, *, flatten_axis, **p):
    how = p["scaling_mode"], p["out_dtype"], p["q_layout"], flatten_axis
    copies = _copies(x, scale, *how, amax, rotated_amax if p["use_rht"] else None)
    return *copies, _dbias(x, flatten_axis, p)


@_kernel(_amax.RHTAmaxCalculationPrimitive.outer_primitive)
def _(x, *, flatten_axis, **_):
    return abs(x).max(), abs(_rotated(_transposed(x, flatten_axis))).max()


def _normalized(x, gamma, beta, p):
    if p["norm_type"].name == "LayerNorm":
        y, *moments = _norm._jax_layernorm(x, gamma, beta, p["zero_centered_gamma"], p["epsilon"])
        return y.data, *moments
    y, rsigma = _norm._jax_rmsnorm(x, gamma, p["zero_centered_gamma"], p["epsilon"])
    return y.data, None, rsigma


@_kernel(_norm.NormFwdPrimitive.outer_primitive)
def _(x, scale, _, gamma, beta, **p):
    y, *moments = _normalized(F32(x), gamma, beta, p)
    return *_fused(y, scale, p), *moments


@_kernel(_norm.NormBwdPrimitive.outer_primitive)
def _(dz, x, _, __, gamma, **p):
    norm = lambda *args: _normalized(*args, p | {"epsilon": 1e-6})[0]
    dx, dgamma, dbeta = jax.vjp(norm, F32(x), gamma, gamma)[1](F32(dz))
    return dx, dgamma, dbeta if p["norm_type"].name == "LayerNorm" else None


def _activate(x, p):
    own = lambda member: p["act_enum"] in (member, member.value)
    (names,) = (names for names, member in _activation.ActivationEnum.items() if own(member))
    return _activation._jax_act_lu(x, names, act_params=p["act_params"]).data


@_kernel(_activation.ActLuPrimitive.outer_primitive)
def _(x, scale, _, **p):
    return _fused(_activate(F32(x), p), scale, p)


@_kernel(_activation.BaseDActLuDBiasQuantizePrimitive.outer_primitive)
def _(dz, x, scale, _, **p):
    (dx,) = jax.vjp(lambda x: _activate(x, p), F32(x))[1](F32(dz))
    return *_fused(dx, scale, p, -2), _dbias(dx, -2, p)


def _restored(codes, scales):
    if scales.size <= 1:
        return F32(codes) * (F32(scales).sum() if scales.size else 1)
    sizes = zip(scales.shape, codes.shape, strict=True)
    return F32(codes) * jnp.kron(F32(scales), jnp.ones([n // blocks for blocks, n in sizes]))


@_kernel(_gemm.GemmPrimitive.outer_primitive)
def _(a, a_scales, b, b_scales, bias, alpha, _, *, contracting_dims, **__):
    y = jnp.tensordot(_restored(a, a_scales), _restored(b, b_scales), contracting_dims) * alpha[0]
    return [y + bias if bias.size else y]


@_kernel(_scaled_matmul_p)
def _(a, b, a_scales, b_scales, **_):
    return [jnp.einsum("bmk,bnk->bmn", _restored(a, a_scales), _restored(b, b_scales))]


# The grouped kernels' layouts depend on the groups' sizes, so they run on the host.


def _on_host(primitive):
    def register(fn):
        def run(*inputs, **params):
            avals, _ = primitive.abstract_eval(*map(jax.typeof, inputs), **params)

            def padded(*arrays):
                results = zip(fn(*map(np.asarray, arrays), **params), avals, strict=True)
                flat = ((np.concatenate(parts, None), a) for parts, a in results)
                # What a kernel does not write may hold anything.
                return [
                    np.r_[x, np.full(a.size, 2.0)][: a.size].astype(a.dtype).reshape(a.shape)
                    for x, a in flat
                ]

            return jax.pure_callback(padded, avals, *inputs)

        _kernel(primitive)(run)

    return register


def _tiles(rows, depth):
    """Where each of a matrix's MXFP8 scales is kept, and how many are, with the padding."""
    shape = -(-rows // 128) * 128, -(-depth // 128) * 4
    order = np.arange(math.prod(shape)).reshape(-1, 4, 32, shape[1] // 4, 4)
    places = np.argsort(order.transpose(0, 3, 2, 1, 4), None).reshape(shape)
    return places[:rows, : depth // 32], places.size


def _mxfp8(matrix, dtype):
    amax = np.maximum(reference.block_amax(matrix, 1, 32), 2.0**-110)
    scales = np.exp2(np.ceil(np.log2(amax / float(jnp.finfo(dtype).max))))
    places, count = _tiles(*matrix.shape)
    kept = np.ones(count)
    kept[places] = scales[:, ::32]
    return reference.cast(matrix / scales, dtype), kept


@_on_host(_quantization.GroupedQuantizePrimitive.outer_primitive)
def _(x, scale, sizes, *, out_dtype, scaling_mode, **_):
    x, results = np.float64(x), []
    for e, part in enumerate(x if x.ndim == 3 else np.split(x, np.cumsum(sizes))[:-1]):
        amax = abs(part).max(initial=0)
        if Mode(scaling_mode).is_tensor_scaling():
            codes = reference.cast(part * scale[e], out_dtype)
            results.append((codes, codes.T, 1 / scale[e], 1 / scale[e], amax))
        elif part.size:
            (rows, along), (columns, down) = _mxfp8(part, out_dtype), _mxfp8(part.T, out_dtype)
            results.append((rows, columns.T, along, down, amax))
    return zip(*results, strict=True)


def _matrices(flat, scales, shapes, is_turned):
    """Each expert's, as [free, contracted]. `is_turned` ones are kept the other way."""
    flat, is_blocked, scales = np.float64(flat).ravel(), scales.dtype == E8M0, np.float64(scales)
    for rows, depth in shapes:
        codes, flat = np.split(flat, [rows * depth])
        codes = codes.reshape(depth, rows).T if is_turned else codes.reshape(rows, depth)
        if is_blocked and codes.size:
            places, count = _tiles(rows, depth)
            codes, scales = codes * scales[places].repeat(32, 1), scales[count:]
        elif scales.size and not is_blocked:
            codes, scales = codes * scales[0], scales[1:]
        yield codes


@_on_host(_gemm.GroupedGemmPrimitive.outer_primitive)
def _(a, a_scales, b, b_scales, _, sizes, *__, out_shape, lhs_is_trans, rhs_is_trans, **___):
    if len(out_shape) == 3:
        left, right = ([(n, m) for m in sizes] for n in out_shape[1:])
    else:
        depth = a.size // out_shape[0]
        left, right = [(m, depth) for m in sizes], [(out_shape[1], depth)] * len(sizes)
    left = _matrices(a, a_scales, left, lhs_is_trans)
    right = _matrices(b, b_scales, right, not rhs_is_trans)
    return [[x @ w.T for x, w in zip(left, right, strict=True)]]
