import jax
import jax.numpy as jnp

import fp8debug as fd


def loss(params, x):
    return jnp.mean((x @ params["proj"]) ** 2)


params = {"proj": jax.random.normal(jax.random.key(0), (64, 64)) / 8}
x = jax.random.normal(jax.random.key(1), (32, 64))
config = fd.Config(fd.Quantize("fp8_current_scaling"), fd.Watch())
step_fn = jax.jit(fd.value_and_grad(loss, config))

for name, rate in [("healthy", 1.0), ("faulty", 1.5)]:
    with fd.RunWriter(name) as writer:
        for step in range(20):
            _, snapshot = step_fn(params, x.at[:, 17].mul(rate**step), step=step)
            writer(snapshot.records())

findings = fd.write_report(fd.load_run("faulty"), "report.html")
print(findings)
assert (findings[0].kind, findings[0].layer) == ("outlier", "proj")
assert not fd.write_report(fd.load_run("healthy"), "healthy.html")

comparison = fd.diff_runs(fd.load_run("healthy"), fd.load_run("faulty"), rtol=1e-4)
print(comparison)
assert (comparison.first.step, comparison.first.tensor) == (1, "activation")

run = fd.load_run("faulty")
print(run[0].stats["cur_amax"], run.headers[0]["versions"], run.contexts[0]["config"])
frame = run.to_pandas()  # needs fp8debug[pandas]
run.to_csv("faulty.csv")

def log(metrics, step):  # or wandb.log, or mlflow.log_metrics
    print(step, metrics["proj/activation/underflows_pct"])


sinks = (
    fd.RunWriter("run"),
    fd.TensorBoardWriter("board"),
    fd.TELogWriter("te"),
    fd.MetricWriter(log),
)
with fd.Tee(*sinks) as sink:
    watched = jax.jit(fd.instrument(loss, sink=sink))
    for step in range(3):
        watched(params, x, step=step)
