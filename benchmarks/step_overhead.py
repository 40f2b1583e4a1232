"""What watching costs a training step: python benchmarks/step_overhead.py [PART ...]

cost: distilgpt2's shapes with random weights, batch 8x64, beside the plain jitted step.
wide: the same under the default Watch at widths of 4096, which needs a GPU.
compile: compiling the first for all devices; set JAX_NUM_CPU_DEVICES=4 for several.
growth: tracing and compiling 6 and 60 layers. host: memory over 10,000 logged steps.
"""

import functools
import pathlib
import resource
import sys
import time

import jax
import jax.numpy as jnp
import optax
from timing import race

import fp8debug as fd
from fp8debug.display import Table

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
import gpt2_model

STATS = ["cur_amax", "max_blockwise_dynamic_range", "mxfp8_underflows%", "mxfp8_mse"]
CONFIG = fd.Watch(STATS, freq=100)
WIDE = gpt2_model.GPT2(layers=2, width=4096, heads=32, vocabulary=32768, dtype=jnp.bfloat16)
OPTIMIZER = optax.adam(1e-4)


def steps(model, config=CONFIG):
    """Jitted train steps of (state, ids, step) that differ only in how they are watched."""
    loss = lambda variables, ids: gpt2_model.next_token_loss(model.apply(variables, ids), ids)
    instrumented = fd.instrument(loss, config, sink=lambda records: None)
    gradients = {
        "plain": lambda *args, step: (jax.value_and_grad(loss)(*args), None),
        "value_and_grad": fd.value_and_grad(loss, config),
        "instrument": lambda *args, step: (
            jax.value_and_grad(instrumented)(*args, step=step),
            None,
        ),
    }

    def train(gradient, state, ids, step):
        (value, grads), snapshot = gradient(state["params"], ids, step=step)
        updates, moments = OPTIMIZER.update(grads, state["opt_state"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "opt_state": moments}, value, snapshot

    found = {name: functools.partial(train, gradient) for name, gradient in gradients.items()}
    step_from = lambda state, ids, step: step
    found["whole step"] = fd.instrument(
        found["plain"], config, lambda records: None, step_from=step_from
    )
    return {name: jax.jit(step, donate_argnums=0) for name, step in found.items()}


def prepare(model, batch):
    ids = jax.random.randint(jax.random.key(0), batch, 0, model.vocabulary)
    variables = jax.jit(model.init)(jax.random.key(1), ids)
    return {"params": variables, "opt_state": OPTIMIZER.init(variables)}, ids


def timed_compile(step, *args):
    """In CPU seconds, which do not depend on how many cores the compiler finds free."""
    start = time.process_time()
    lowered = step.lower(*args)
    traced = time.process_time()
    return lowered.compile(), traced - start, time.process_time() - traced


def peak_bytes(compiled):
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes


def cost():
    compare(gpt2_model.GPT2(), (8, 64), CONFIG)


def wide():
    if fd.implementation_for("mxfp8") != "mosaic":
        sys.exit("This benchmark needs an NVIDIA GPU, Hopper or newer, and the cuda extra.")
    print("2 layers of width 4096 in bfloat16, batch 8x1024, the default Watch")
    compare(WIDE, (8, 1024), fd.Watch(freq=100))


def compare(model, batch, config):
    state, ids = prepare(model, batch)
    built = {
        name: timed_compile(step, state, ids, 0) for name, step in steps(model, config).items()
    }
    on_gpu = fd.implementation_for("mxfp8") == "mosaic"
    if on_gpu and not all("mosaic_gpu" in built[name][0].as_text() for name in list(built)[1:]):
        sys.exit("A watched step does not use the Mosaic kernels.")

    def run(name, step):
        nonlocal state
        state, value, snapshot = built[name][0](state, ids, step)
        jax.effects_barrier()
        return state, value, snapshot and snapshot.records()

    runs = [("plain", 1), *((name, step) for name in list(built)[1:] for step in (1, 0))]
    pace = (9, 0.1) if jax.default_backend() == "cpu" else (30, 0)
    times = race({key: functools.partial(run, *key) for key in runs}, *pace)
    plain, seconds = built.pop("plain"), times["plain", 1]
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    compiling, gigabytes = sum(plain[1:]), peak_bytes(plain[0]) / 1e9
    print(
        f"plain: {1000 * seconds:.1f} ms a step, {compiling:.1f} s to compile, {gigabytes:.2f} GB"
    )
    ratios = lambda name, compiled, *compile_times: (
        times[name, 1] / seconds,
        times[name, 0] / seconds,
        sum(compile_times) / sum(plain[1:]),
        peak_bytes(compiled) / peak_bytes(plain[0]),
    )
    rows = [(name, *(f"{r:.3f}x" for r in ratios(name, *parts))) for name, parts in built.items()]
    print(Table(("over plain", "not logged", "logged", "compile", "peak memory"), rows))


def small(layers):
    return gpt2_model.GPT2(layers=layers, width=64, heads=2, vocabulary=256, positions=32)


def growth():
    rows = []
    for layers in (6, 60):
        shapes = jax.eval_shape(lambda layers=layers: prepare(small(layers), (2, 32)))
        for name, step in list(steps(small(layers)).items())[:2]:
            jax.clear_caches()
            rows.append((name, layers, *timed_compile(step, *shapes, 0)[1:]))
    print(Table(("step", "layers", "trace and lower, s", "compile, s"), rows))


def compiling():
    model = gpt2_model.GPT2()
    state, ids = jax.eval_shape(lambda: prepare(model, (8, 64)))
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    ids = ids.update(sharding=jax.NamedSharding(mesh, jax.P("data")))
    seconds = {}
    for name, step in steps(model).items():
        jax.clear_caches()
        seconds[name] = timed_compile(step, state, ids, 0)[1:]
    rows = [(k, *both, f"{sum(both) / sum(seconds['plain']):.2f}x") for k, both in seconds.items()]
    print(Table((f"devices: {mesh.size}", "trace and lower, s", "compile, s", "over plain"), rows))


def host():
    model = small(1)
    (state, ids), step = prepare(model, (2, 8)), steps(model)["instrument"]
    for i in range(1, 10_001):
        state, _, _ = jax.block_until_ready(step(state, ids, jnp.int32(100 * i)))
        if i in (1000, 10_000):
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(f"peak host memory after {i} logged steps: {peak:.0f} MiB")


if __name__ == "__main__":
    parts = {"cost": cost, "wide": wide, "compile": compiling, "growth": growth, "host": host}
    for name in sys.argv[1:] or ["cost", "compile", "growth", "host"]:
        parts[name]()
