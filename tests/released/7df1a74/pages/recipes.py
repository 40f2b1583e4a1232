import jax
import jax.numpy as jnp

import fp8debug as fd

x = jax.random.normal(jax.random.key(0), (64, 128))
recipe = fd.recipe("mxfp8", format="e5m2", scale_rounding="floor")
q = fd.quantize(x, recipe, orientation="both")
print(q, q.data.dtype, q.scale_inv.shape)
y = fd.fake_quantize(x, "nvfp4")  # rounded, in x's dtype, with a straight-through gradient

class Int8PerChannel(fd.Scheme):
    def quantize(self, x):  # float32 [rows, columns]; the columns are contracted
        scale_inv = jnp.maximum(jnp.abs(x).max(1, keepdims=True), 1e-30) / 127
        return jnp.round(x / scale_inv).astype(jnp.int8), scale_inv


print(fd.stats(x, ["sqnr_db"], Int8PerChannel()))
