import jax
import jax.numpy as jnp
import fp8debug as fd

keys = iter(jax.random.split(jax.random.key(0), 16))
normal = lambda *shape: jax.random.normal(next(keys), shape)
params = {"blocks": normal(3, 32, 32) / 6, "head": normal(32, 16) / 3}


def logits_fn(params, x, labels):
    block = lambda x, w: (x + jnp.tanh(x @ w), None)
    return jax.lax.scan(block, x, params["blocks"])[0] @ params["head"]


def loss_fn(params, x, labels):
    log_p = jax.nn.log_softmax(logits_fn(params, x, labels))
    return -jnp.take_along_axis(log_p, labels[:, None], axis=1).mean()


inputs = [normal(256, 32) for _ in range(6)]
data = [(x, logits_fn(params, x, None).argmax(1)) for x in inputs]

harm = fd.sensitivity(loss_fn, params, batches=data[:4], logits_fn=logits_fn)
print(harm)
worst = harm.ranking("nvfp4")[0]
print(harm.scores["nvfp4"][worst], harm.causes["nvfp4"][worst].remedy)

plan = fd.plan(
    loss_fn, params, batches=data[:4], validation=data[4:], logits_fn=logits_fn, max_kl=0.05
)
print(plan)
(loss, grads), _ = jax.jit(fd.value_and_grad(loss_fn, plan.config))(params, *data[0])

from pathlib import Path

plan.save("plan.json")  # with a format version
assert fd.load_plan("plan.json") == plan
Path("plan.yaml").write_text(plan.to_yaml())
assert fd.load_config("plan.yaml") == plan.config
