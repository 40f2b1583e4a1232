import flax.linen as nn
import jax
import jax.numpy as jnp

import fp8debug as fd

model = nn.Sequential([nn.Dense(64), nn.gelu, nn.Dense(8)])
x = jax.random.normal(jax.random.key(0), (16, 32))
variables = model.init(jax.random.key(1), x)
loss = lambda variables, x: jnp.mean(model.apply(variables, x) ** 2)

config = fd.Config(
    fd.Quantize("nvfp4"),
    fd.Quantize("mxfp8", gemms=["wgrad"]),  # the later rule wins
    fd.Quantize(None, layers="^layers_2$"),  # None is full precision
    fd.Watch(["underflows%"]),  # a bare statistic is about the recipe in use
)
(value, grads), snapshot = jax.jit(fd.value_and_grad(loss, config))(variables, x, step=0)

config = fd.Quantize(fd.recipe("fp8_delayed_scaling", amax_history_len=16))
train = jax.jit(fd.value_and_grad(loss, config))
scaling = fd.init_scaling(loss, config, variables, x)
for step in range(3):
    (value, grads), snapshot = train(variables, x, step=step, scaling=scaling)
    scaling = snapshot.scaling
print(scaling["layers_0"]["gradient"]["scale"])

layer = nn.Dense(8, dot_general_cls=nn.Fp8DirectDotGeneralOp)
variables = layer.init(jax.random.key(0), x)
small_loss = lambda variables: 1e-6 * layer.apply(variables, x).sum()
config = fd.Watch(["underflows%", "fp8_current_scaling_underflows%"], tensors="gradient")
(record,) = fd.value_and_grad(small_loss, config)(variables)[1].records()
# Flax's delayed scale starts at 1, so the whole first gradient is lost.
assert record.stats == {"underflows%": 100, "fp8_current_scaling_underflows%": 0}
