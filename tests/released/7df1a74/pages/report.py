import jax
import jax.numpy as jnp

import fp8debug as fd


def loss(params, x):
    return jnp.mean((x @ params["proj"]) ** 2)


params = {"proj": jax.random.normal(jax.random.key(0), (64, 64)) / 8}
x = jax.random.normal(jax.random.key(1), (32, 64))
config = fd.Config(fd.Quantize("fp8_current_scaling"), fd.Watch())

with fd.RunWriter("run") as writer:
    gradient = jax.jit(jax.grad(fd.instrument(loss, config, writer)))
    for step in range(20):
        gradient(params, x.at[:, 17].mul(1.5**step), step=step)

findings = fd.write_report(fd.load_run("run"), "report.html")
assert (findings[0].kind, findings[0].layer) == ("outlier", "proj")
