"""Trains one small model in BF16, FP8, MXFP8 and NVFP4, then finds the GEMM behind NVFP4's gap.

Writes recipes.png; needs the `examples` extra.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax

import fp8debug as fd

STEPS = 400
model = nn.Sequential([nn.Dense(128), nn.gelu, nn.Dense(128), nn.gelu, nn.Dense(16)])
teacher = jax.random.normal(jax.random.key(0), (32, 16)) / 32**0.5


def loss(variables, x):
    return jnp.mean((model.apply(variables, x) - jnp.tanh(x @ teacher)) ** 2)


def train(*rules):
    """The loss of the unquantized model at each step, so that all runs are judged alike."""
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, STEPS))
    gradient = fd.value_and_grad(
        lambda v, x, y: jnp.mean((model.apply(v, x) - y) ** 2), fd.Config(*rules)
    )

    def train_step(carry, step):
        variables, state = carry
        x = jax.random.normal(jax.random.fold_in(jax.random.key(1), step), (128, 32))
        (_, grads), _ = gradient(variables, x, jnp.tanh(x @ teacher), step=step)
        updates, state = optimizer.update(grads, state)
        return (optax.apply_updates(variables, updates), state), loss(variables, x)

    variables = model.init(jax.random.key(2), jnp.ones((1, 32)))
    return jax.lax.scan(train_step, (variables, optimizer.init(variables)), jnp.arange(STEPS))[1]


runs = {
    name: train(fd.Quantize(name)) for name in ("bf16", "fp8_current_scaling", "mxfp8", "nvfp4")
}
for gemm in ("fprop", "dgrad", "wgrad"):
    runs[f"nvfp4, {gemm} in bf16"] = train(fd.Quantize("nvfp4"), fd.Quantize("bf16", gemms=[gemm]))

final = {name: float(losses[-20:].mean()) for name, losses in runs.items()}
for name, losses in runs.items():
    print(
        f"{name:24} final loss {final[name]:.5f}, {final[name] / final['bf16']:.2f}x that of bf16"
    )
    plt.semilogy(losses, label=name, linestyle=":" if "," in name else "-")
print("Closest to bf16 again:", min((name for name in runs if "," in name), key=final.get))
plt.gca().set(xlabel="step", ylabel="loss, evaluated in float32")
plt.legend()
plt.savefig("recipes.png", dpi=120)
