import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

rng = np.random.RandomState(0)
original = {
    f"{name}.weight": np.float32(rng.randn(128, 128) / 50) for name in ("up", "gate", "down")
}
save_file(original, "original.safetensors")

quantized = {}
for name, weight in original.items():
    scale = abs(weight).max(keepdims=True) / 448
    quantized[name] = (weight / scale).astype(jnp.float8_e4m3fn)
    quantized[f"{name}_scale_inv"] = 1 / scale if name == "down.weight" else scale
quantized["gate.weight"] = quantized["gate.weight"].T.copy()  # a second fault, for later
save_file(quantized, "quantized.safetensors")

import fp8debug as fd

params = {"up": jnp.array([1e5, 1.0]), "down": jnp.array([1e-9, 1.0]), "ids": jnp.arange(2)}
half = fd.cast_weights(params, jnp.float16)
assert half["up"].tolist() == [65504, 1]
