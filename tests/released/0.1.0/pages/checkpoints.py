import jax.numpy as jnp
import fp8debug as fd

params = {"up": jnp.array([1e5, 1.0]), "down": jnp.array([1e-9, 1.0]), "ids": jnp.arange(2)}
half = fd.cast_weights(params, jnp.float16)
assert half["up"].tolist() == [65504, 1]
