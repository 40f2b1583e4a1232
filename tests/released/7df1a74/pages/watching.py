import flax.linen as nn
import jax
import jax.numpy as jnp

import fp8debug as fd

model = nn.Sequential([nn.Dense(64), nn.gelu, nn.Dense(8)])
x = jax.random.normal(jax.random.key(0), (16, 32))
variables = model.init(jax.random.key(1), x)
loss = lambda variables, x: jnp.mean(model.apply(variables, x) ** 2)


@jax.jit
def train_step(variables, x):
    return jax.tree.map(lambda w, g: w - 0.01 * g, variables, jax.grad(loss)(variables, x))


config = fd.Watch(["cur_amax", "mxfp8_underflows%"], freq=100)
train_step = fd.instrument(train_step, config)
for step in range(200):
    variables = train_step(variables, x, step=step)  # prints a table at steps 0 and 100

(value, grads), snapshot = jax.jit(fd.value_and_grad(loss, config))(variables, x, step=0)
for record in snapshot.records():  # empty on a step that is not logged
    print(record.step, record.layer, record.tensor, record.stats)

def worst_error(tensor, rowwise_quantized_tensor):
    return {"worst_error": jnp.abs(rowwise_quantized_tensor - tensor).max()}


large = fd.Statistic("large", lambda tensor: (jnp.abs(tensor) > 3).sum(), merge="sum")
config = fd.Config(fd.Inspect(worst_error, merge="max"), fd.Watch([large]), recipe="nvfp4")
print(fd.collect(loss, config)(variables, x)[1].records()[0].stats)

print(fd.sites(loss, variables, x))

config = fd.Config(fd.Watch(), kernels=[fd.Kernel("my_gemm", "mk,kn->mn", operands=(0, 1))])
