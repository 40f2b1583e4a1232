import jax
import jax.numpy as jnp
import fp8debug as fd

keys = iter(jax.random.split(jax.random.key(0), 16))
normal = lambda *shape: jax.random.normal(next(keys), shape)
params, offset = {"up": normal(32, 64) / 30, "head": normal(64, 16) / 4}, 5 * normal(1, 32)
logits_fn = lambda params, x: jax.nn.gelu(x @ params["up"]) @ params["head"]
loss_fn = lambda params, x: -jax.nn.log_softmax(logits_fn(params, x))[:, 0].mean()
data = [(normal(128, 32) + offset,) for _ in range(8)]
options = {"batches": data, "logits_fn": logits_fn, "recipes": ["nvfp4_serving"]}

print(fd.sensitivity(loss_fn, params, remedies=["centering", "gptq"], **options))

plan = fd.plan(loss_fn, params, max_bits=4, remedies="auto", **options)
print(plan)
plan.save("plan.safetensors")
logits, _ = fd.collect(logits_fn, fd.load_plan("plan.safetensors").config)(params, *data[0])
