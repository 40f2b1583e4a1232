import jax
import jax.numpy as jnp
import optax

import fp8debug as fd

x = jax.random.normal(jax.random.key(0), (16, 32))
config = fd.Watch(freq=100)
records = []
sink = records.extend


def layers_seen():
    jax.effects_barrier()  # records arrive asynchronously
    names = sorted({record.layer for record in records if record.tensor == "gradient"})
    records.clear()
    return names

import flax.linen as nn
from flax.training.train_state import TrainState

model = nn.Sequential([nn.Dense(64), nn.gelu, nn.Dense(8)])
params = model.init(jax.random.key(1), x)["params"]
state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(1e-3))


@jax.jit
def train_step(state, x):
    loss = lambda params: jnp.mean(state.apply_fn({"params": params}, x) ** 2)
    return state.apply_gradients(grads=jax.grad(loss)(state.params))


train_step = fd.instrument(train_step, config, sink, step_from=lambda state, x: state.step)
state = train_step(state, x)
assert layers_seen() == ["layers_0", "layers_2"]

from flax import nnx

rngs = nnx.Rngs(0)
model = nnx.Sequential(nnx.Linear(32, 64, rngs=rngs), nnx.gelu, nnx.Linear(64, 8, rngs=rngs))
optimizer = nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)


@nnx.jit
def train_step(model, optimizer, x):
    optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(x) ** 2))(model))


train_step = fd.instrument(train_step, config, sink, step_from=lambda _, opt, x: opt.step)
train_step(model, optimizer, x)
assert layers_seen() == ["layers/0", "layers/2"]

import equinox as eqx

model = eqx.nn.MLP(32, 8, width_size=64, depth=1, key=jax.random.key(1))


@eqx.filter_jit
def train_step(model, x):
    grads = eqx.filter_grad(lambda model: jnp.mean(jax.vmap(model)(x) ** 2))(model)
    return eqx.apply_updates(model, jax.tree.map(lambda g: -0.01 * g, grads))


train_step = fd.instrument(train_step, config, sink)
model = train_step(model, x, step=0)
assert layers_seen() == ["layers/0/weight", "layers/1/weight"]

import haiku as hk

model = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([64, 8])(x)))
params = model.init(jax.random.key(1), x)


@jax.jit
def train_step(params, x):
    grads = jax.grad(lambda params: jnp.mean(model.apply(params, x) ** 2))(params)
    return jax.tree.map(lambda p, g: p - 0.01 * g, params, grads)


train_step = fd.instrument(train_step, config, sink)
params = train_step(params, x, step=0)
assert layers_seen() == ["mlp/~/linear_0/w", "mlp/~/linear_1/w"]

import os

os.environ["KERAS_BACKEND"] = "jax"
import keras

dense = keras.layers.Dense
model = keras.Sequential(
    [keras.Input((32,)), dense(64, name="up"), dense(8, name="down")], name="mlp"
)
model.compile("adamw", "mse")

own_step = model.train_step
watched = fd.instrument(
    lambda weights, rest, data: own_step((weights, *rest), data),
    config,
    sink,
    params=[weight.path for weight in model.trainable_variables],
    step_from=lambda weights, rest, data: rest[1][0],
)
model.train_step = lambda state, data: watched(state[0], state[1:], data)
model.fit(x, x[:, :8], verbose=0)
assert layers_seen() == ["mlp/down", "mlp/up"]
