"""A Flax NNX training loop whose statistics come back as values, with no callback."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import fp8debug as fd

rngs = nnx.Rngs(0)
model = nnx.Sequential(
    nnx.Linear(32, 64, rngs=rngs),
    nnx.BatchNorm(64, rngs=rngs),
    nnx.gelu,
    nnx.Linear(64, 1, rngs=rngs),
)
optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
config = fd.Watch(["cur_amax", "mxfp8_sqnr_db"], tensors=["activation", "gradient"], freq=50)
loss_and_grads = fd.value_and_grad(lambda model, x, y: jnp.mean((model(x) - y) ** 2), config)


@nnx.jit
def train_step(model, optimizer, x, y, step):
    (loss, grads), snapshot = loss_and_grads(model, x, y, step=step)
    optimizer.update(model, grads)
    return loss, snapshot


x = jax.random.normal(jax.random.key(0), (128, 32))
for step in range(101):
    loss, snapshot = train_step(model, optimizer, x, jnp.sin(x[:, :1]), step)
    for record in snapshot.records():
        print(record)
print(f"final loss: {loss:.2g}")
