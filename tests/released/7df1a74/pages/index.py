import jax.numpy as jnp

import fp8debug as fd


def train_step(weights, grads):
    return weights - 1e-3 * grads


weights = jnp.ones(64, jnp.bfloat16)
findings = fd.diagnose(train_step, weights, jnp.ones_like(weights))
print(findings)
assert findings[0].kind == "lost_update"  # In bfloat16, 1 - 0.001 is 1.
