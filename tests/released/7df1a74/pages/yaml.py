import pathlib
import jax.numpy as jnp
import fp8debug as fd

pathlib.Path("debug.yaml").write_text("""
mlp:                              # a section; its name is yours
  enabled: true
  layers: {layer_types: [fc1]}
  transformer_engine:
    LogFp8TensorStats:
      enabled: true
      tensors: [activation, weight]
      stats: [underflows%, mse]
      freq: 10
    DumpTensors:
      enabled: true
      tensors: [activation]
      high_precision_tensor: true
      quantized_tensor: true
      start_step: 20
      end_step: 20
""")
config = fd.Config(fd.Quantize("mxfp8"), fd.load_config("debug.yaml", log_dir="logs"))

model = lambda params, x: x @ params["mlp"]["fc1"]
params, x = {"mlp": {"fc1": jnp.full((32, 8), 0.3)}}, jnp.ones((4, 32))
out, snapshot = fd.collect(model, config)(params, x, step=20)
print(snapshot.records())

dump = fd.load_dump("logs/tensor_dumps/rank_0/iter_000020/mlp_fc1_activation.safetensors")
assert (dump.layer, dump.tensor, dump.step) == ("mlp/fc1", "activation", 20)
print(dump.high_precision.shape, dump.rowwise.data.dtype, dump.rowwise.scale_inv.shape)
print(dump.columnwise.dequantize().max())

pathlib.Path("mine.yaml").write_text("""
all:
  enabled: true
  layers: {layer_types: all}
  transformer_engine:
    Above: {enabled: true, tensors: [output], threshold: 5}
    LogTensorStats: {enabled: true, tensors: [output], stats: [max, negatives]}
""")


class Above:
    def inspect_tensor(self, config, tensor):
        return {"above%": 100 * jnp.mean(tensor > config["threshold"])}


negatives = fd.Statistic("negatives", lambda tensor: jnp.sum(tensor < 0), merge="sum")
mine = fd.load_config("mine.yaml", features={"Above": Above}, statistics=[negatives])
(record,) = fd.collect(model, mine)(params, x)[1].records()
assert record.stats["above%"] == 100 and record.stats["negatives"] == 0

plan = fd.Config(
    config, fd.Quantize(fd.recipe("mxfp8", format="e5m2"), layers="fc1$", gemms="dgrad")
)
pathlib.Path("plan.yaml").write_text(fd.to_yaml(plan))
assert fd.load_config("plan.yaml", log_dir="logs") == plan
