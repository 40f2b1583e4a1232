"""Has each library pack one small weight, and decode it again. The tests need none of them.

    pip install torch==2.13.0 compressed-tensors==0.21.0 transformers==5.27.1 accelerate ml_dtypes
    pip install --no-deps auto-gptq==0.7.1 autoawq==0.2.9 bitsandbytes==0.51.0 amd-quark==0.13
    python tests/checkpoints/written/make.py

`tensors.safetensors` holds `CASE/TENSOR` for each tensor of a layer, `CASE/decoded`, and the two
originals. `configs.json` holds each case's `quantization_config`. Everything runs on a CPU.
"""

import importlib.util
import json
import sys
import types
from pathlib import Path

import ml_dtypes
import torch
import transformers
from safetensors.torch import save_file

GROUP = 32


def linear(weight, dtype=torch.float32):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=dtype)
    layer.weight.data = weight.to(dtype).clone()
    return layer


def without_init(*packages):
    """Their `__init__` imports every model that they support, with packages that are not needed."""
    for name in packages:
        module = types.ModuleType(name)
        module.__path__ = importlib.util.find_spec(name).submodule_search_locations
        sys.modules[name] = module
        if "." in name:
            parent, _, child = name.rpartition(".")
            setattr(sys.modules[parent], child, module)


def compressed(weight, format, **arguments):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import (
        QuantizationArgs,
        QuantizationConfig,
        QuantizationScheme,
        apply_quantization_config,
    )
    from compressed_tensors.quantization.utils import calculate_qparams

    model = torch.nn.ModuleDict({"up": (layer := linear(weight))})
    arguments = QuantizationArgs(type="int", **arguments)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments, format=format)
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}))
    blocks = weight.reshape(*(*layer.weight_scale.shape, 1)[:2], -1)
    scale, zero = calculate_qparams(blocks.amin(2), blocks.amax(2), arguments)
    layer.weight_scale.data = scale.reshape(layer.weight_scale.shape)
    layer.weight_zero_point.data = zero.reshape(layer.weight_scale.shape)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format)
    compressor.compress_model(model)
    tensors = {name: x.clone() for name, x in layer.state_dict().items()}
    config = compressor.quantization_config.model_dump(mode="json", exclude_none=True)
    compressor.decompress_model(model)
    return tensors, layer.weight.data, config


def gptq(weight, bits=4, group_size=GROUP, sym=True, desc_act=False):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization.gptq import GPTQ

    torch.cuda.synchronize = lambda: None  # which it calls only to time itself
    solver = GPTQ(layer := linear(weight))
    solver.quantizer.configure(bits, perchannel=True, sym=sym, mse=False)
    inputs = torch.randn(1, 512, weight.shape[1]) * (0.5 + torch.rand(weight.shape[1]))
    solver.add_batch(inputs, None)
    found = solver.fasterquant(blocksize=GROUP, group_size=group_size, actorder=desc_act)
    packed = QuantLinear(bits, group_size, *weight.shape[::-1], bias=False)
    packed.pack(layer, *found)
    config = dict(quant_method="gptq", bits=bits, group_size=group_size, sym=sym, desc_act=desc_act)
    return packed.state_dict(), packed(torch.eye(weight.shape[1])).T, config


def awq(weight):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    groups = weight.reshape(len(weight), -1, GROUP)
    scales = ((groups.amax(2) - groups.amin(2)).clamp(min=1e-5) / 15).half().float()
    zeros = (-groups.amin(2) / scales).round().clamp(0, 15)
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15)
    rounded = ((codes - zeros[..., None]) * scales[..., None]).reshape(weight.shape)
    made = WQLinear_GEMM.from_linear(linear(rounded), 4, GROUP, scales=scales.T, zeros=zeros.T)
    decoded = dequantize_gemm(made.qweight, made.qzeros, made.scales.float(), 4, GROUP).T
    config = dict(quant_method="awq", bits=4, group_size=GROUP, zero_point=True, version="gemm")
    return made.state_dict(), decoded, config


def four_bits(weight, kind, double=False, storage=torch.uint8):
    import bitsandbytes

    layer = bitsandbytes.nn.Linear4bit(*weight.shape[::-1], False, None, double, kind, storage)
    layer.load_state_dict({"weight": weight})
    layer.to("cpu")
    decoded = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=double,
        bnb_4bit_quant_storage=storage,
    )
    return layer.state_dict(), decoded, config.to_dict()


def eight_bits(weight):
    import bitsandbytes

    layer = bitsandbytes.nn.Linear8bitLt(*weight.shape[::-1], False, has_fp16_weights=False)
    layer.load_state_dict({"weight": weight})
    tensors = layer.to("cpu").state_dict()
    decoded = bitsandbytes.functional.int8_vectorwise_dequant(tensors["weight"], tensors["SCB"])
    return tensors, decoded, transformers.BitsAndBytesConfig(load_in_8bit=True).to_dict()


def quark(weight, spec, order="reorder", **arguments):
    # Its C++ kernels take minutes to build. Neither packing nor decoding calls them, and only
    # the rounding to FP4 does.
    fp4 = lambda x, *_: torch.tensor(x.numpy().astype(ml_dtypes.float4_e2m1fn).astype("float32"))
    kernels = types.SimpleNamespace(fake_quantize_to_low_precision_fp=fp4)
    name = "quark.torch.kernel.hw_emulation.extensions"
    sys.modules.setdefault(name, types.SimpleNamespace(kernel_ext=kernels))
    from quark.torch.export.nn.modules.qparamslinear import QParamsLinear
    from quark.torch.export.utils import _fix_state_dict_key_on_save
    from quark.torch.quantization.config import config as configs
    from quark.torch.quantization.nn.modules.quantize_linear import QuantLinear

    stated = getattr(configs, spec)(is_dynamic=False, **arguments).to_quantization_spec()
    layer = QuantLinear.from_float(linear(weight), config := configs.QLayerConfig(weight=stated))
    layer.weight_quantizer.disable_fake_quant()
    layer.weight_quantizer(layer.weight)
    made = QParamsLinear.from_module(layer, "quark", order)
    section = {"quant_method": "quark", "global_quant_config": config.to_dict()}
    decoded = made(torch.eye(weight.shape[1])).T
    saved = {_fix_state_dict_key_on_save(name)[0]: x for name, x in made.state_dict().items()}
    return saved, decoded, section | {"export": {"pack_method": order}}


def deepseek_v4(weight, is_fp4):
    """No library writes this. The codes are rounded here, and Transformers decodes them."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    rows, columns, top = (1, 32, 6) if is_fp4 else (*weight.shape, 448)
    blocks = weight.reshape(-1, rows, weight.shape[1] // columns, columns)
    scales = 2 ** (blocks.abs().amax((1, 3), keepdim=True) / top).log2().ceil()
    scaled = (blocks / scales).reshape(weight.shape)
    if is_fp4:
        levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        codes = (scaled.abs()[..., None] - levels).abs().argmin(-1) + 8 * (scaled < 0)
        codes = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
    else:
        codes = scaled.to(torch.float8_e4m3fn)
    scales = scales[:, 0, :, 0].to(torch.float8_e8m0fnu)
    decoded = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    config = dict(quant_method="fp8", scale_fmt="ue8m0", weight_block_size=[128, 128])
    return {"weight": codes, "scale": scales}, decoded, config


def main():
    without_init("auto_gptq", "auto_gptq.nn_modules", "awq", "awq.modules.linear", "quark.torch")
    torch.manual_seed(0)
    w, odd = ((0.02 * torch.randn(shape)).bfloat16().float() for shape in ((32, 64), (12, 43)))
    groups, packed = dict(strategy="group", group_size=GROUP), "pack-quantized"
    by_group = dict(ch_axis=1, group_size=GROUP)
    cases = {
        "ct_int4": compressed(w, packed, num_bits=4, **groups),
        "ct_int4_zeros": compressed(w, packed, num_bits=4, symmetric=False, **groups),
        "ct_int4_odd": compressed(odd, packed, num_bits=4, symmetric=False, strategy="channel"),
        "ct_int4_bytes": compressed(w, "int-quantized", num_bits=4, **groups),
        "ct_int8": compressed(w, "int-quantized", num_bits=8, strategy="channel"),
        "ct_int8_tensor": compressed(w, "int-quantized", symmetric=False, strategy="tensor"),
        "ct_int8_packed": compressed(w, packed, num_bits=8, symmetric=False, **groups),
        "ct_int2": compressed(w, packed, num_bits=2, symmetric=False, **groups),
        "gptq": gptq(w),
        "gptq_act_order": gptq(w, sym=False, desc_act=True),
        "gptq_int8": gptq(w, bits=8, group_size=-1),
        "gptq_int2": gptq(w, bits=2),
        "awq": awq(w),
        "nf4": four_bits(w, "nf4"),
        "nf4_double_bf16": four_bits(w, "nf4", True, torch.bfloat16),
        "nf4_odd": four_bits(odd, "nf4"),
        "fp4": four_bits(w, "fp4"),
        "bnb_int8": eight_bits(w),
        "quark_int4": quark(w, "Int4PerGroupSpec", **by_group),
        "quark_uint4": quark(w, "Uint4PerGroupSpec", **by_group),
        "quark_uint4_in_order": quark(w, "Uint4PerGroupSpec", "order", **by_group),
        "quark_uint4_rows": quark(w, "Uint4PerChannelSpec", ch_axis=0),
        "quark_int8_rows": quark(w, "Int8PerChannelSpec", ch_axis=0),
        "quark_uint8": quark(w, "Uint8PerGroupSpec", **by_group),
        "quark_fp8": quark(w, "FP8E4M3PerTensorSpec"),
        "quark_mxfp4": quark(w, "OCP_MXFP4Spec", ch_axis=-1),
        "v4_fp8": deepseek_v4(w, is_fp4=False),
        "v4_fp4": deepseek_v4(w, is_fp4=True),
    }
    tensors = {"original": w, "odd_original": odd}
    for case, (parts, decoded, _) in cases.items():
        tensors |= {f"{case}/{name}": x for name, x in (parts | {"decoded": decoded}).items()}
    here = Path(__file__).parent
    tensors = {name: x.detach().contiguous().clone() for name, x in tensors.items()}
    save_file(tensors, here / "tensors.safetensors")
    lines = (f"{json.dumps(case)}: {json.dumps(found[2])}" for case, found in cases.items())
    (here / "configs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
