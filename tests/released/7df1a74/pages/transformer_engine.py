import pathlib
import jax
import jax.numpy as jnp
import fp8debug as fd

pathlib.Path("debug.yaml").write_text("""
first_layers:
  enabled: True
  layers:
    layer_name_regex_pattern: decoder\\.0\\.
  transformer_engine:
    DisableQuantizationGEMM: {enabled: True, gemms: [wgrad]}
    LogFp8TensorStats: {enabled: True, tensors: [gradient], stats: [underflows%], freq: 10}
""")
loss = lambda params, x: jnp.mean((x @ params["decoder"][0]["fc1"]) ** 2)
params, x = {"decoder": [{"fc1": jnp.ones((32, 32))}]}, jnp.ones((32, 32))

config = fd.Config(fd.Quantize("mxfp8"), fd.load_config("debug.yaml"))
(value, grads), snapshot = jax.jit(fd.value_and_grad(loss, config))(params, x, step=10)
print(snapshot.records())
