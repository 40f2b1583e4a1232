import flax.linen as nn, jax, fp8debug as fd

model = nn.Sequential([nn.Dense(256), nn.gelu, nn.Dense(10)])
x = jax.random.normal(jax.random.key(0), (64, 128))
variables = model.init(jax.random.key(1), x)

config = fd.Watch(["cur_amax", "underflows%", "nvfp4_underflows%"], freq=100)
apply = fd.instrument(model.apply, config)  # prints a table; sink=fd.RunWriter("run") stores it
train = jax.jit(jax.grad(lambda v, step: (apply(v, x, step=step) ** 2).mean()))
grads = train(variables, 0)
