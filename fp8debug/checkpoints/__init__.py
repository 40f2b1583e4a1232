"""What `fp8debug scan` asks of stored weights, quantized or not."""
