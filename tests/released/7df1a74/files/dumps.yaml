
dumps:
  enabled: true
  layers: {layer_types: [head]}
  transformer_engine:
    DumpTensors:
      {enabled: true, tensors: [weight], high_precision_tensor: true, quantized_tensor: true}
