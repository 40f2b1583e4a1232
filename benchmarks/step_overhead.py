"""What watching costs a training step: python benchmarks/step_overhead.py [PART ...]

cost: distilgpt2's shapes with random weights, batch 8x64, beside the plain jitted step.
readme: the README's step, which takes a fraction of a millisecond.
wide: 2 layers of width 4096 under the default Watch, which needs a GPU.
compile: the logged program of the first, for 1 and 4 CPU devices.
gpus: the same for 1 and 4 described H100s, which needs JAX's CUDA plugin and ptxas, but no GPU.
growth: tracing and compiling 6 and 60 layers. host: memory over 10,000 logged steps.
"""

import functools
import pathlib
import resource
import sys
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState
from timing import race

import fp8debug as fd
from fp8debug.display import Table

sys.path += [str(pathlib.Path(__file__).parents[1] / folder) for folder in ("examples", "tests")]
import gpt2_model

STATS = ["cur_amax", "max_blockwise_dynamic_range", "mxfp8_underflows%", "mxfp8_mse"]
WIDE = gpt2_model.GPT2(layers=2, width=4096, heads=32, vocabulary=32768, dtype=jnp.bfloat16)
OPTIMIZER = optax.adam(1e-4)


def discard(records):
    pass


def loss_of(model):
    return lambda variables, ids: gpt2_model.next_token_loss(model.apply(variables, ids), ids)


def updated(state, grads):
    updates, moments = OPTIMIZER.update(grads, state["opt_state"])
    return {"params": optax.apply_updates(state["params"], updates), "opt_state": moments}


def train_step(model):
    return lambda state, ids: updated(state, jax.grad(loss_of(model))(state["params"], ids))


def steps(model, config):
    """Train steps of (state, ids, step) that differ only in how they are watched."""
    jit = functools.partial(jax.jit, donate_argnums=0)
    plain, loss = jit(train_step(model)), loss_of(model)
    whole, inner = (fd.instrument(fn, config, discard) for fn in (plain, loss))

    def with_snapshot(state, ids, step):
        (_, grads), snapshot = fd.value_and_grad(loss, config)(state["params"], ids, step=step)
        return updated(state, grads), snapshot

    def read(state, snapshot):
        discard(snapshot.records())
        return state

    with_snapshot = jit(with_snapshot)
    return {
        "plain": lambda state, ids, step: plain(state, ids),
        "instrument(step)": lambda state, ids, step: whole(state, ids, step=step),
        "jit(instrument(step))": jit(lambda state, ids, step: whole(state, ids, step=step)),
        "jit(grad(instrument(loss)))": jit(
            lambda state, ids, step: updated(
                state, jax.grad(inner)(state["params"], ids, step=step)
            )
        ),
        "jit(value_and_grad(loss))": lambda *args: read(*with_snapshot(*args)),
    }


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


def cost():
    compare(gpt2_model.GPT2(), (8, 64), fd.Watch(STATS, freq=100))


def wide():
    if fd.implementation_for("mxfp8") != "mosaic":
        sys.exit("This benchmark needs an NVIDIA GPU, Hopper or newer, and the cuda extra.")
    print("2 layers of width 4096 in bfloat16, batch 8x1024, the default Watch")
    logged = jax.jit(fd.collect(train_step(WIDE)))
    shapes = jax.eval_shape(lambda: prepare(WIDE, (8, 1024)))
    if "mosaic_gpu" not in logged.lower(*shapes).as_text():
        sys.exit("A watched step does not use the Mosaic kernels.")
    compare(WIDE, (8, 1024), fd.Watch(freq=100))


def compare(model, batch, config):
    (state, ids), ways = prepare(model, batch), steps(model, config)

    def run(name, step):
        nonlocal state
        state = ways[name](state, ids, step)
        jax.effects_barrier()
        return state

    runs = [("plain", 1), *((name, step) for name in list(ways)[1:] for step in (1, 0))]
    pace = (9, 0.1) if jax.default_backend() == "cpu" else (30, 0)
    times = race({key: functools.partial(run, *key) for key in runs}, *pace)
    seconds = times["plain", 1]
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}: {1000 * seconds:.1f} ms a step")
    rows = [
        (name, *(f"{times[name, n] / seconds:.3f}x" for n in (1, 0))) for name in list(ways)[1:]
    ]
    print(Table(("over plain", "not logged", "logged"), rows))
    # A lone plain call returns before its temporaries are freed, but a callback waits for that.
    five = lambda *key: lambda: [jax.block_until_ready(run(*key)) for _ in range(5)][-1]
    plain, logged = race({0: five("plain", 1), 1: five("instrument(step)", 0)}, 5, pace[1]).values()
    print(f"instrument(step), five logged steps in a row: {logged / plain:.3f}x")


def readme():
    model, calls = nn.Sequential([nn.Dense(256), nn.gelu, nn.Dense(10)]), 500
    x = jax.random.normal(jax.random.key(0), (64, 128))
    params = model.init(jax.random.key(1), x)["params"]
    first = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(1e-4))

    @jax.jit
    def plain(state, x):
        loss = lambda params: (state.apply_fn({"params": params}, x) ** 2).mean()
        return state.apply_gradients(grads=jax.grad(loss)(state.params))

    watch = functools.partial(fd.instrument, plain, fd.Watch(freq=1000), discard)
    given, read, first = watch(), watch(step_from=lambda state, x: state.step), plain(first, x)
    ways = {
        "plain": lambda state, n: plain(state, x),
        "step=": lambda state, n: given(state, x, step=n),
        "step_from=": lambda state, n: read(state, x),
    }
    loop = lambda way: lambda: functools.reduce(way, range(1, calls), first)
    times = race({name: loop(way) for name, way in ways.items()}, rounds=25, pause=0)
    seconds = times.pop("plain")
    print(f"The README's step: {1e6 * seconds / calls:.0f} us")
    print(
        Table(("over plain", "not logged"), [(k, f"{t / seconds:.3f}x") for k, t in times.items()])
    )


def compile_for(devices):
    """Data parallel. Tracing counts, and nothing is kept from one program to the next."""
    model, rows = gpt2_model.GPT2(), []
    timed_compile(jax.jit(jnp.dot), *[jax.ShapeDtypeStruct((8, 8), jnp.float32)] * 2)  # starts XLA
    for count in (1, 4):
        mesh = jax.sharding.Mesh(devices(count), "data")
        state, ids = jax.eval_shape(lambda: prepare(model, (8, 64)))
        ids = ids.update(sharding=jax.NamedSharding(mesh, jax.P("data")))

        def compiled(step, state=state, ids=ids, mesh=mesh):
            jax.clear_caches()
            with jax.default_device(mesh.devices[0]):
                program, *seconds = timed_compile(jax.jit(step, donate_argnums=0), state, ids)
            return sum(seconds), program.memory_analysis().temp_size_in_bytes

        seconds, temporaries = compiled(train_step(model))
        for name, watch in (
            ("four statistics", fd.Watch(STATS)),
            ("the default seven", fd.Watch()),
        ):
            own = compiled(fd.collect(train_step(model), watch))
            ratios = f"{own[0] / seconds:.2f}x", f"{own[1] / temporaries:.2f}x"
            rows.append((f"{count} devices, {name}", f"{seconds:.1f}", *ratios))
    print(Table(("the logged program", "plain, s", "compiling", "temporaries"), rows))


def cpus():
    compile_for(lambda count: jax.devices("cpu")[:count])


def gpus():
    from kernel import offline

    compile_for(functools.partial(offline.gpus, 90))


def small(layers):
    return gpt2_model.GPT2(layers=layers, width=64, heads=2, vocabulary=256, positions=32)


def growth():
    rows = []
    for layers in (6, 60):
        shapes = jax.eval_shape(lambda layers=layers: prepare(small(layers), (2, 32)))
        plain = train_step(small(layers))
        for name, step in (("plain", plain), ("logged", fd.collect(plain, fd.Watch(STATS)))):
            jax.clear_caches()
            rows.append((name, layers, *timed_compile(jax.jit(step), *shapes)[1:]))
    print(Table(("step", "layers", "trace and lower, s", "compile, s"), rows))


def host():
    model = small(1)
    (state, ids), step = prepare(model, (2, 8)), steps(model, fd.Watch(STATS))["instrument(step)"]
    for i in range(1, 10_001):
        state = jax.block_until_ready(step(state, ids, i))
        if i in (1000, 10_000):
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(f"peak host memory after {i} logged steps: {peak:.0f} MiB")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    parts = {"cost": cost, "readme": readme, "compile": cpus, "growth": growth, "host": host}
    for name in sys.argv[1:] or parts:
        (parts | {"wide": wide, "gpus": gpus})[name]()
