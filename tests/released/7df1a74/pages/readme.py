import flax.linen as nn, jax, optax, fp8debug as fd
from flax.training.train_state import TrainState

model = nn.Sequential([nn.Dense(256), nn.gelu, nn.Dense(10)])
x = jax.random.normal(jax.random.key(0), (64, 128))
params = model.init(jax.random.key(1), x)["params"]
state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(1e-4))


@jax.jit
def train_step(state, x):
    loss = lambda params: (state.apply_fn({"params": params}, x) ** 2).mean()
    return state.apply_gradients(grads=jax.grad(loss)(state.params))


watched = fd.instrument(train_step, fd.Watch(freq=100), step_from=lambda state, x: state.step)
state = watched(state, x)  # prints a table; sink=fd.RunWriter("run") stores it

narrow = jax.tree.map(lambda w: w.astype("bfloat16"), state.params)
print(fd.diagnose(train_step, state.replace(params=narrow), x))  # these weights never move
