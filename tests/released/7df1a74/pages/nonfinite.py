import jax
import jax.numpy as jnp

import fp8debug as fd


def loss(params, x):
    return jnp.linalg.norm(x @ params["proj"], axis=-1).sum()


@jax.jit
def train_step(params, x):
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(loss)(params, x))


params, x = {"proj": jnp.eye(2)}, jnp.array([[3.0, 4.0], [0.0, 0.0]])
origin = fd.find_nonfinite(train_step, params, x)
assert (origin.primitive, origin.direction, origin.layer) == ("div", "backward", "proj")
print(origin)

guarded = fd.guard(train_step, "failures")
try:
    for batch in (x + 1, x + 2, x):
        params = guarded(params, batch)
except fd.NonFiniteError as error:
    assert (error.step, error.origin.primitive) == (2, "div")
    last_good, saved = error.inputs[0], error.path

# Later, in any process. The second argument gives the structure only.
args = fd.load_inputs(saved, (params, x))
assert fd.find_nonfinite(train_step, *args).primitive == "div"

print(fd.trace_ops(train_step, params, x, ops=range(0, 6)))

accuracy = fd.check_accuracy(lambda x: (x * x).mean() - x.mean() ** 2, jnp.array([1e4, 10001.0]))
assert not accuracy.ok and accuracy.precision.first.primitive == "sub"

like = ({"proj": jax.ShapeDtypeStruct((2, 2), jnp.float32)}, x)
assert fd.find_nonfinite(train_step, *fd.random_inputs(like, seed=0)) is None
