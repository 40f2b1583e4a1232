"""A Flax Linen training loop, watched through a callback. Every 50th step prints a table."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import fp8debug as fd

model = nn.Sequential([nn.Dense(64), nn.gelu, nn.Dense(1)])
config = fd.Watch(["cur_amax", "underflows%", "nvfp4_underflows%"], freq=50)
apply = fd.instrument(model.apply, config)
optimizer = optax.adam(1e-2)


@jax.jit
def train_step(variables, state, x, y, step):
    loss, grads = jax.value_and_grad(lambda v: jnp.mean((apply(v, x, step=step) - y) ** 2))(
        variables
    )
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(variables, updates), state, loss


x = jax.random.normal(jax.random.key(0), (128, 32))
y = jnp.sin(x[:, :1])
variables = model.init(jax.random.key(1), x)
state = optimizer.init(variables)
for step in range(101):
    variables, state, loss = train_step(variables, state, x, y, step)
jax.effects_barrier()
print(f"final loss: {loss:.2g}")
