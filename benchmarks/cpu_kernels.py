"""Statistics and quantization on the CPU, beside their peers: python benchmarks/cpu_kernels.py

qwix and torchao are compared where they are installed.
"""

import functools
import importlib.util
import time

import jax
import jax.numpy as jnp
import numpy as np
from timing import race

import fp8debug as fd
from fp8debug.display import Table

STATS = ["cur_amax", "mean", "std", "max_blockwise_dynamic_range_block_size_32_dims_1"]
STATS += [
    f"{r}_{s}" for r in ("fp8_current_scaling", "mxfp8", "nvfp4") for s in ("underflows%", "mse")
]
ours = jax.jit(functools.partial(fd.stats, stats=STATS))
read = jax.jit(jnp.max)


@jax.jit
def obvious(x):
    """The same ten statistics, as one would first write them."""
    cast = lambda v, dtype, top: jnp.clip(v, -top, top).astype(dtype).astype(jnp.float32)
    e4m3 = functools.partial(cast, dtype=jnp.float8_e4m3fn, top=448)
    amax, by32, by16 = jnp.abs(x).max(), x.reshape(-1, 32), x.reshape(-1, 16)
    largest = jnp.abs(by32).max(1, keepdims=True)
    smallest = jnp.where(by32 != 0, jnp.abs(by32), jnp.inf).min(1, keepdims=True)
    mx = jnp.exp2(jnp.ceil(jnp.log2(largest / 448)))
    nv = e4m3(jnp.abs(by16).max(1, keepdims=True) * (448 / amax)) * (amax / 2688)
    results = [amax, x.mean(), x.std(ddof=1), jnp.log2(largest / smallest).max()]
    for before, after in (
        (x, e4m3(x * (448 / amax)) * (amax / 448)),
        (by32, e4m3(by32 / mx) * mx),
        (by16, cast(by16 / nv, jnp.float4_e2m1fn, 6) * nv),
    ):
        results += [100 * jnp.mean((before != 0) & (after == 0)), jnp.mean((after - before) ** 2)]
    return dict(zip(STATS, results, strict=True))


def normal(rows):
    return jnp.asarray(np.random.default_rng(0).standard_normal((rows, 4096), np.float32))


def temporaries(fn, x):
    return fn.lower(x).compile().memory_analysis().temp_size_in_bytes


def statistics(x):
    for name, value in obvious(x).items():
        np.testing.assert_allclose(ours(x)[name], value, rtol=0.02, atol=1e-6, err_msg=name)
    print("Ten statistics. CPU time sums the cores, and depends less on the machine's load.")
    runs = {"ours": lambda: ours(x), "obvious": lambda: obvious(x), "read": lambda: read(x)}
    rows = []
    for label, pause, clock in (
        ("back to back", 0, time.perf_counter),
        ("with a pause", 0.1, time.perf_counter),
        ("back to back, CPU time", 0, time.process_time),
    ):
        own, plain, reading = race(runs, 15, pause, clock).values()
        rows.append((label, round(1000 * own), f"{plain / own:.1f}x", f"{own / reading:.1f}x"))
    print(Table(("calls", "ms", "plain jnp's time", "over a plain read (jnp.max)"), rows))
    used, plain = (temporaries(fn, x) / x.nbytes for fn in (ours, obvious))
    print(f"  temporaries: {used:.3f}x the input; plain jnp {plain:.1f}x")
    large = normal(10 * len(x))
    times = race({"small": lambda: ours(x), "large": lambda: ours(large)}, rounds=5)
    longer, more = times["large"] / times["small"], temporaries(ours, large) / temporaries(ours, x)
    print(f"  ten times the elements: {longer:.1f}x the time, {more:.1f}x the temporaries")


def first_calls():
    """As users call it, outside any jit. JAX and the first shape's programs are already there."""
    runs = {"ours": functools.partial(fd.stats, stats=STATS), "obvious": obvious}
    rows = []
    for shape in ((512, 512), (96, 64), (1000, 768), (3072, 1024), (4000, 4128)):
        x, seconds = jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32)), {}
        for name, run in runs.items():
            start = time.perf_counter()
            jax.block_until_ready(run(x))
            seconds[name] = time.perf_counter() - start
        own, plain = seconds.values()
        rows.append((f"{shape[0]}x{shape[1]}", round(1000 * own), f"{own / plain:.2f}x"))
    print(Table(("first call for a shape", "ms", "over plain jnp's"), rows))


def qwix_peers(x):
    import qwix

    def peer(qtype, **how):
        return functools.partial(jax.jit(lambda x: qwix.quantize(x, qtype, **how)), x)

    tiled = lambda qtype, size: peer(qtype, channelwise_axes=[0], tiled_axes={1: size})
    return {
        "fp8_current_scaling": peer(jnp.float8_e4m3fn),
        "fp8_delayed_scaling": peer(jnp.float8_e4m3fn, calibration_method="fixed,-7,7"),
        "fp8_block_scaling": tiled(jnp.float8_e4m3fn, 128),
        "mxfp8": tiled("mxfp8", 32),
        "nvfp4": tiled("nvfp4", 16),
    }


def torchao_peers(x):
    import torch
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

    tensor = torch.from_numpy(np.array(x))
    scale = lambda: nvfp4_tensor.per_tensor_amax_to_scale(tensor.abs().max())
    return {
        "mxfp8": lambda: mx_tensor.to_mx(tensor, torch.float8_e4m3fn, 32),
        "nvfp4": lambda: nvfp4_tensor.nvfp4_quantize(tensor, 16, scale()),
    }


def quantization(x):
    makers = {"qwix": qwix_peers, "torchao": torchao_peers}
    peers = {name: make(x) for name, make in makers.items() if importlib.util.find_spec(name)}
    rows = []
    for recipe in (
        "fp8_current_scaling",
        "fp8_delayed_scaling",
        "fp8_block_scaling",
        "mxfp8",
        "nvfp4",
    ):
        scale = 64.0 if "delayed" in recipe else None
        run = jax.jit(functools.partial(fd.quantize, recipe=recipe, scale=scale))
        runs = {name: found[recipe] for name, found in peers.items() if recipe in found}
        times = race({"ours": functools.partial(run, x), **runs})
        ratios = [f"{times[name] / times['ours']:.1f}x" if name in times else "" for name in peers]
        rows.append((recipe, round(1000 * times["ours"]), *ratios))
    print(Table(("quantize", "ms", *(f"{name}'s time" for name in peers)), rows))


if __name__ == "__main__":
    with jax.default_device(jax.devices("cpu")[0]):
        print(f"4096x4096 float32, JAX {jax.__version__}")
        first_calls()
        statistics(normal(4096))
        quantization(normal(4096))
