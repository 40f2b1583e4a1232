# A config in Transformer Engine's format. `fp8debug validate examples/debug.yaml` explains it.
#   config = fd.Config(fd.Quantize("mxfp8"), fd.load_config("examples/debug.yaml", log_dir="logs"))
mlp:
  enabled: true
  layers:
    layer_types: [mlp]
    layer_numbers: [0, 2-5]
  transformer_engine:
    LogTensorStats:
      enabled: true
      tensors: [activation, gradient]
      stats:
        - cur_amax
        - max_blockwise_dynamic_range: {block_size: 32, dims: 1}
      freq: 10
    LogFp8TensorStats:
      enabled: true
      tensors_struct:
        - {tensor: gradient, stats: [underflows%, nvfp4_underflows%], freq: 10}
        - {tensor: weight, stats: [mse], freq: 1000}
    DumpTensors:
      enabled: true
      tensors: [activation]
      high_precision_tensor: true
      start_step: 500
      end_step: 500

attention:
  enabled: true
  layers:
    layer_name_regex_pattern: attn|attention
  transformer_engine:
    DisableQuantizationGEMM:
      enabled: true
      gemms: [wgrad]
