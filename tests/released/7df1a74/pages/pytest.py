import jax
import jax.numpy as jnp
import fp8debug as fd
from fp8debug import testing

loss = lambda params, x: jnp.mean(jnp.tanh(x @ params["up"]) ** 2)
params, x = {"up": jnp.full((32, 8), 0.01)}, jnp.ones((4, 32))

testing.assert_finite(jax.grad(loss), params, x)
testing.assert_fits(loss, params, x, dtype=jnp.float16, headroom=8)
testing.assert_jit_agrees(loss, params, x)

def test_mxfp8_keeps_the_signal(fp8_stats):
    config = fd.Config(fd.Watch(["underflows%", "sqnr_db"]), recipe="mxfp8")
    jax.grad(fp8_stats.instrument(loss, config))(params, x, step=0)
    fp8_stats.assert_within(at_most={"underflows%": 2}, at_least={"sqnr_db": 25})
    fp8_stats.assert_no_drift(rtol=0.01)


# What pytest does with --fp8debug-update, and then without it:
test_mxfp8_keeps_the_signal(testing.Recorder("baseline.json", update=True))
test_mxfp8_keeps_the_signal(testing.Recorder("baseline.json"))
