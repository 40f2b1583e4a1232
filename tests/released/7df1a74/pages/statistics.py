import jax.numpy as jnp

import fp8debug as fd

x = jnp.ones((2, 32)).at[1].set(1e-6)
found = fd.stats(x, ["cur_amax", "underflows%", "mxfp8_underflows%"])
assert (found["underflows%"], found["mxfp8_underflows%"]) == (50, 0)
