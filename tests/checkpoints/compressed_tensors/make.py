"""Has compressed-tensors quantize a tiny model, with a layer in each of its float schemes.

    pip install torch==2.13.0 compressed-tensors==0.21.0
    python tests/checkpoints/compressed_tensors/make.py

It writes `quantized/`, the weights before (`original.safetensors`), and what the package itself
makes of the quantized ones (`decompressed.safetensors`). The tests need neither package.
"""

from pathlib import Path

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file

SCHEMES = ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8", "NVFP4", "MXFP4")
INPUT_AMAX = torch.tensor([5.0])


def calibrate(layer):
    """Sets the scales from minima and maxima, which the package leaves to its caller."""
    scheme, weight = layer.quantization_scheme, layer.weight.data
    down, across = (*layer.weight_scale.shape, 1)[:2]
    height = (scheme.weights.block_structure or [len(weight) // down])[0]
    padded = torch.nn.functional.pad(weight, (0, 0, 0, down * height - len(weight)))
    blocks = padded.reshape(down, height, across, -1)
    outer = None
    if hasattr(layer, "weight_global_scale"):
        outer = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scale, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, outer)
    layer.weight_scale.data = scale.reshape(layer.weight_scale.shape)
    if hasattr(layer, "input_global_scale"):
        layer.input_global_scale.data = generate_gparam(-INPUT_AMAX, INPUT_AMAX)
    if hasattr(layer, "input_scale"):
        inputs = scheme.input_activations
        layer.input_scale.data = calculate_qparams(-INPUT_AMAX, INPUT_AMAX, inputs)[0]


def quantize(model, groups, folder):
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    folder.mkdir(exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    compressor.update_config(folder)
    return compressor


def main():
    here = Path(__file__).parent
    torch.manual_seed(0)
    names = [scheme.lower() for scheme in SCHEMES]
    model = torch.nn.ModuleDict({name: torch.nn.Linear(64, 12, bias=False) for name in names})
    for layer in model.values():
        torch.nn.init.normal_(layer.weight, std=0.02)
        layer.weight.data[5, :32] = 0  # to show which scale the package gives to a block of zeros
    model.to(torch.bfloat16)
    save_file(model.state_dict(), here / "original.safetensors")
    groups = {name: preset_name_to_scheme(name.upper(), [name]) for name in names}
    groups["fp8_block"].weights.block_structure = [8, 32]  # which only the config can tell
    quantize(model, groups, here / "quantized").decompress_model(model)
    weights = {f"{name}.weight": layer.weight.data for name, layer in model.items()}
    save_file(weights, here / "decompressed.safetensors")


if __name__ == "__main__":
    main()
