import jax
import jax.numpy as jnp

import fp8debug as fd


def loss(params, x):
    return jnp.mean((x @ params["proj"]) ** 2)


params = {"proj": jax.random.normal(jax.random.key(0), (64, 64)) / 8}
x = jax.random.normal(jax.random.key(1), (32, 64))

for folder, rate in [("healthy", 1.0), ("faulty", 1.5)]:
    with fd.RunWriter(folder) as writer:
        watched = jax.jit(fd.instrument(loss, fd.Watch(), writer))
        for step in range(20):
            watched(params, x.at[:, 17].mul(rate**step), step=step)

run = fd.load_run("faulty")
print(run[0].layer, run[0].tensor, run[0].stats["cur_amax"])
frame = run.to_pandas()  # needs fp8debug[pandas]
run.to_csv("faulty.csv")

with fd.RunWriter("memory://bucket/run") as writer:
    writer(run)
assert len(fd.load_run("memory://bucket/run")) == len(run)

with fd.RunWriter("distilled") as writer:
    student = fd.instrument(loss, sink=fd.prefixed("student", writer))
    teacher = fd.instrument(loss, sink=fd.prefixed("teacher", writer))
    student(params, x, step=0)
    teacher({"proj": 2 * params["proj"]}, x, step=0)
assert {record.layer for record in fd.load_run("distilled")} == {"student/proj", "teacher/proj"}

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
