import jax
import jax.numpy as jnp
import numpy as np
import optax

import fp8debug as fd

FREQUENCIES = np.float32(10000 ** (-np.arange(16) / 16))


def model(params, positions):
    phases = positions.astype(jnp.bfloat16)[:, None] * FREQUENCIES
    return jnp.sin(phases).astype(jnp.bfloat16) @ params["out"]


params = {"out": jax.random.normal(jax.random.key(0), (16, 8), jnp.bfloat16)}
findings = fd.diagnose(model, params, jnp.arange(8000, 8064))
assert (findings[0].kind, findings[0].argument) == ("rounding", "args[1]")
print(findings)

optimizer = optax.adam(1e-4)


def train_step(params, moments, positions):
    loss = lambda params: (model(params, positions).astype(jnp.float32) ** 2).mean()
    updates, moments = optimizer.update(jax.grad(loss)(params), moments)
    return optax.apply_updates(params, updates), moments


findings = fd.diagnose(train_step, params, optimizer.init(params), jnp.arange(64))
assert {f.argument for f in findings} == {"args[0]['out']", "args[1][0].nu['out']"}
findings.write("findings.html")

from fp8debug import testing

testing.assert_healthy(model, params, jnp.arange(64))
