"""Compiles for a GPU that is only described, and reads the machine code.

The compiler keeps its first architecture for the life of a process, so each one gets its own:
python tests/kernel/offline.py costs 90 prints the cost of every kernel as JSON.
"""

import functools
import json
import os
import pathlib
import re
import subprocess
import sys
import sysconfig
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental import topologies

import fp8debug as fd
from fp8debug.config.rules import DEFAULT_STATS

BIG = jax.ShapeDtypeStruct((8192, 8192), jnp.bfloat16)
REPLICATED = jax.P()
RECIPES = ["fp8_current_scaling", "fp8_delayed_scaling", "fp8_block_scaling", "mxfp8", "nvfp4"]
MANY = ["min", "mean", "kurtosis", "max_blockwise_dynamic_range_block_size_32_dims_1"]
MANY += [f"{r}_{s}" for r in ("fp8_block_scaling", "mxfp8") for s in ("underflows%", "mse")]
# Minimum, maximum, compare, select, logic, permute, shift, packing cast, integer add and dot.
HALF_RATE = r"[FHV]?I?(ADD)?MNMX|[FHI]SET|F?SEL|P?LOP3|PRMT|SHF$|F2FP|IADD|VIADD|LEA|IDP"


@functools.cache
def gpus(arch, count=1):
    config = f"""platform_name: "CUDA" device_description_str: "sm_{arch}" gpu_device_info {{
      cuda_compute_capability {{ major: {arch // 10} minor: {arch % 10}
        feature_extension: ACCELERATED_FEATURES }}
      threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
      block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
      shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
      shared_memory_per_core: 233472 registers_per_core_limit: 65536
      registers_per_block_limit: 65536 core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
      memory_bandwidth: 3350000000000 l2_cache_size: 52428800 device_memory_size: 80000000000 }}"""
    layout = f"1x1x{count}"
    return topologies.get_topology_desc(
        "gpu", "cuda", target_config=config, topology=layout
    ).devices


def lower_for(devices, fn, arguments, specs=REPLICATED):
    mesh = jax.sharding.Mesh(devices, "gpu")
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
    with jax.default_device(devices[0]):
        return jax.jit(fn, in_shardings=shardings).lower(*arguments)


def compile_for(devices, fn, arguments, specs=REPLICATED):
    return lower_for(devices, fn, arguments, specs).compile()


def tool(name, *arguments):
    path = next(pathlib.Path(sysconfig.get_path("purelib")).glob(f"nvidia/*/bin/{name}"), name)
    done = subprocess.run([path, *arguments], text=True, capture_output=True, check=True)
    return done.stdout + done.stderr


def cost(ptx, opcode):
    target, cubin = re.search(r"\.target (\w+)", ptx.read_text())[1], ptx.with_suffix(".cubin")
    log = tool("ptxas", "-v", f"-arch={target}", ptx, "-o", cubin)
    sass = tool("nvdisasm", "-c", cubin)
    loops = re.findall(r"^(\.L_x_\d+):(?=(.*BRA[^\n]*`\(\1\)))", sass, re.M | re.S)
    main = max((code for _, code in loops if re.search(r"LDG?\.E", code)), key=len, default=sass)
    ops = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?(?!NOP)([A-Z]\w*)", main)
    elements = bfloat16s_moved(opcode, main)
    return {
        "target": target,
        "registers": int(re.search(r"Used (\d+) registers", log)[1]),
        "spills": sum(map(int, re.findall(r"(\d+) bytes spill", log))),
        "wide": elements > 0,
        "instructions": len(ops) / max(elements, 1),
        "half_rate": sum(bool(re.match(HALF_RATE, op)) for op in ops) / max(elements, 1),
    }


def bfloat16s_moved(opcode, code):
    """How many bfloat16 elements a thread moves in accesses of 16 bytes or more."""
    return sum(int(bits) for bits in re.findall(rf"\b{opcode}G?\.E\S*\.(128|256)", code)) / 16


def kernels():
    """(name, function, argument, the opcode that moves the bfloat16 side, bytes per element)."""
    variants = [(name, name, {"scale": 2.0} if "delayed" in name else {}) for name in RECIPES]
    variants += [
        ("mxfp8 e5m2", fd.recipe("mxfp8", format="e5m2"), {}),
        ("mxfp8 32x1", fd.recipe("mxfp8", block=(32, 1)), {}),
        ("fp8_block_scaling 128x1", fd.recipe("fp8_block_scaling", block=(128, 1)), {}),
        ("fp8_block_scaling 128x128", "fp8_block_scaling", {"tensor": "weight"}),
        ("nvfp4 16x16", "nvfp4", {"tensor": "weight"}),
    ]
    for label, recipe, options in variants:
        quantize = functools.partial(fd.quantize, recipe=recipe, **options)
        # A kernel that equals an earlier one is not compiled again, so delayed scaling's differ.
        x = BIG.update(shape=(16384, 4096)) if "scale" in options else BIG
        stored = jax.eval_shape(quantize, x)
        moved = 2 + stored.nbytes / BIG.size
        stats = functools.partial(fd.stats, stats=["underflows%", "mse"], recipe=recipe, **options)
        yield f"quantize {label}", quantize, x, "LD", moved
        yield f"dequantize {label}", fd.QuantizedArray.dequantize, stored, "ST", moved
        yield f"statistics {label}", stats, x, "LD", 2
    ragged = BIG.update(shape=(50257, 768))
    stats = functools.partial(fd.stats, stats=["underflows%", "mse"], recipe="mxfp8")
    yield "statistics mxfp8 50257x768", stats, ragged, "LD", 2
    yield "default statistics", functools.partial(fd.stats, stats=DEFAULT_STATS), BIG, "LD", 2
    yield "many statistics", functools.partial(fd.stats, stats=MANY), BIG, "LD", 2
    both = functools.partial(fd.quantize, recipe="mxfp8", orientation="both")
    yield "quantize mxfp8 both", both, BIG, "LD", 4.0625
    yield "fake_quantize mxfp8", functools.partial(fd.fake_quantize, recipe="mxfp8"), BIG, "LD", 4


def costs(arch, only=""):
    found = {}
    for name, fn, argument, opcode, moved in kernels():
        if not re.search(only, name):
            continue
        with tempfile.TemporaryDirectory() as folder:
            with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_TO=folder):
                compile_for(gpus(arch), fn, [argument])
            # Where there are two, one only finds the amax: a summary, and the smaller if both are.
            rank = lambda path: ("summarize" not in path.name, path.stat().st_size)
            ptx = max(pathlib.Path(folder).glob("*.ptx"), key=rank)
            found[name] = cost(ptx, opcode)
        # An H100 issues 10 instructions for each byte that it moves, 5 of them at half rate.
        used = max(found[name]["instructions"] / 10, found[name]["half_rate"] / 5)
        found[name]["budget"] = used / moved
    return found


class Float8(fd.Scheme):
    def quantize(self, x):
        return x.astype(jnp.float8_e4m3fn), jnp.ones((1, 1))


def programs(arch):
    """Facts about whole programs, from their optimized HLO."""
    mse = lambda **options: compile_for(
        gpus(arch), lambda x: fd.stats(x, ["mse"], **options), [BIG]
    ).as_text()
    step = fd.value_and_grad(lambda w, x: (x @ w).sum(), fd.Watch(["mse", "mxfp8_mse"]))
    specs = jax.P(None, "gpu"), jax.P("gpu")
    texts = [
        compile_for(
            gpus(arch, 2),
            lambda w, x: fd.stats(w, ["mse"]) | fd.stats(x, ["mxfp8_mse"]),
            [BIG, BIG],
            specs,
        ),
        compile_for(gpus(arch, 2), lambda w, x: step(w, x)[1], [BIG, BIG], (jax.P(), specs[1])),
    ]
    sharded = "".join(compiled.as_text() for compiled in texts)
    # Rounding subtracts from an anchor, which is 2^20 times the magnitude.
    return {
        "rounding survives in the XLA shell": f"constant({2**20})" in mse(implementation="xla"),
        "rounding survives in a scheme": "f8e4m3fn" in mse(recipe=Float8()),
        "kernels in a sharded step": sharded.count('custom_call_target="mosaic_gpu'),
        "all-gathers in a sharded step": sharded.count("all-gather"),
    }


if __name__ == "__main__":
    what = {"costs": costs, "programs": programs}[sys.argv[1]]
    print(json.dumps(what(int(sys.argv[2]), *sys.argv[3:])))
