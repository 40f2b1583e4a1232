import warnings

import jax
import jax.numpy as jnp

import fp8debug as fd


def model(params, h):
    h = h + h @ params["up"]
    return h / jnp.sqrt((h * h).mean()) @ params["out"]


params, h = {"up": 0.75 * jnp.eye(4), "out": jnp.eye(4)}, jnp.full((1, 4), 40000.0)
with warnings.catch_warnings(action="ignore", category=fd.RangeWarning):
    found = fd.check_range(model, params, h, dtype=jnp.float16)
assert (found.first.primitive, found.first.layer, found.first.amax) == ("add", "up", 70000)
print(found)

half = fd.autocast(model, jnp.float16, keep=found)
assert jnp.allclose(jax.jit(half)(params, h), model(params, h), rtol=1e-3)

gradient = jax.grad(lambda params, h: 1e-6 * model(params, h)[0, 0])
batches = [jnp.array([[1.0, 2.0, 3.0, 4.0]]), jnp.array([[9.0, -2.0, 0.5, 1.0]])]
first, second = (fd.check_range(gradient, params, batch) for batch in batches)
low, high = first.merge(second).loss_scales
assert 1 < low < high
