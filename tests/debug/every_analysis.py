"""Calls every analysis on arrays that are split over all the devices there are.

As a script it prints the answers as JSON: `every_analysis.py FOLDER [auto | explicit]`.
"""

import json
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from reference import normal

import fp8debug as fd
from fp8debug import testing

bf16, f32 = jnp.bfloat16, jnp.float32
PARAMS = {"up": normal(0, 32, 32) / 6, "head": normal(1, 32, 32) / 6}
BATCHES = [normal(2 + i, 16, 32) for i in range(4)]


def logits(params, x):
    return jnp.tanh(x @ params["up"]) @ params["head"]


def loss(params, x):
    return (logits(params, x) ** 2).mean()


def centred(params, x):
    h = (x + 300).astype(bf16).astype(f32)
    return (h - 300) @ params["up"]


def rooted(params, x):
    """Its last row is bad, and only the last device has that."""
    return lax.cond((x != 0).all(), lambda: jnp.sqrt(x + 9) @ params["up"], lambda: x)


def deep(stack, x):
    """So many layers that they run an operation at a time."""
    for w in stack:
        x = x + jnp.tanh(x @ w)
    return (x**2).mean()


def failure(assertion, *args, **options):
    try:
        assertion(*args, **options)
    except AssertionError as error:
        return str(error).splitlines()[0].split(":")[0]


def answers(folder, kind="auto"):
    kinds = [jax.sharding.AxisType[kind.title()]]
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ["data"], axis_types=tuple(kinds))

    def split(tree, *spec):
        sharding = jax.NamedSharding(mesh, jax.P(*spec))
        place = lambda a: jax.make_array_from_callback(a.shape, sharding, a.__getitem__)
        return jax.tree.map(place, tree)

    params = split(PARAMS, *["data"] * (kind == "auto"))
    batches = [(x,) for x in split(BATCHES, "data")]
    (x,), spiked = batches[0], BATCHES[0].copy()
    spiked[-1, 3] = -1e5
    spiked = split(spiked, "data")
    norm = jax.jit(lambda y: jnp.linalg.norm(y.astype(f32)))

    def fp8(x):
        return jnp.clip(x, -448, 448).astype(jnp.float8_e4m3fn).astype(f32)

    sharded_fp8 = jax.shard_map(fp8, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    for name, call in [
        ("rounding", (centred, params, x)),
        ("cast", (fp8, spiked)),
        ("cast in one shard", (sharded_fp8, spiked)),
        ("nonfinite", (rooted, params, spiked)),
    ]:
        yield f"diagnose {name}", [(f.kind, f.source, f.size) for f in fd.diagnose(*call)]

    origin = fd.find_nonfinite(rooted, params, spiked)
    yield "find_nonfinite", (origin.primitive, origin.index, origin.operands[0].value)
    rows = fd.trace_ops(rooted, params, spiked)
    yield "trace_ops", [(row.primitive, row.min, row.max, row.nans) for row in rows]

    key = jax.random.wrap_key_data(split(np.uint32([1, 2])))
    args = params, spiked, key
    try:
        fd.guard(lambda params, x, key: rooted(params, x), folder)(*args)
    except fd.NonFiniteError as error:
        loaded = fd.load_inputs(error.path, fd.random_inputs(args))
        is_same = [
            bool((a == b).all()) for a, b in zip(*map(jax.tree.leaves, (args, loaded)), strict=True)
        ]
        yield "guard", (error.origin.index, is_same, len([*Path(folder).glob("step-*")]))

    with warnings.catch_warnings(action="ignore", category=fd.RangeWarning):
        report = fd.check_range(jax.grad(lambda w, x: (x @ w).sum()), params["up"], spiked)
        yield "check_range", (report.first.primitive, report.first.amax, report.loss_scales)
        yield "cast_weights", float(norm(fd.cast_weights(spiked, jnp.float16)))
    yield "autocast", float(norm(fd.autocast(lambda x: logits(params, x), bf16)(x)))
    found = fd.check_accuracy(lambda x: centred(params, x), x).precision
    yield (
        "check_accuracy",
        (found.first.primitive, found.outputs[0].error, found.outputs[0].max_abs_error),
    )

    options = {"batches": batches, "recipes": ["int4_weights"]}
    yield "sensitivity", fd.sensitivity(loss, params, logits_fn=logits, **options).scores
    stack = [params["up"] / (i + 1) for i in range(17)]
    with warnings.catch_warnings(action="ignore"):
        plan = fd.plan(deep, stack, max_bits=25, remedies=["centering", "gptq"], **options)
    plan.save(Path(folder, "plan"))
    yield (
        "plan",
        (plan.recipes, plan.remedies, plan.loss, fd.load_plan(Path(folder, "plan")) == plan),
    )

    yield "assert_healthy", failure(testing.assert_healthy, fp8, spiked)
    yield "assert_finite", failure(testing.assert_finite, rooted, params, spiked)
    yield "assert_fits", failure(testing.assert_fits, jnp.abs, spiked)
    yield "assert_jit_agrees", failure(testing.assert_jit_agrees, logits, params, x)
    recorder = testing.Recorder(Path(folder, "baseline.json"))
    jax.jit(recorder.instrument(lambda w, x: x @ w, fd.Watch(["min"])))(params["up"], spiked)
    yield (
        "assert_within",
        [failure(recorder.assert_within, at_least={"min": m}) for m in (-1e4, -1e5)],
    )
    yield "assert_no_drift", [failure(recorder.assert_no_drift, update=u) for u in (True, False)]


if __name__ == "__main__":
    print(json.dumps(dict(answers(*sys.argv[1:]))))
