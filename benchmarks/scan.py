"""The time and memory of `fp8debug scan`, beside a plain read of the same tensors.

    python benchmarks/scan.py [--gigabytes 2.1] [--layouts]

The checkpoint has a bfloat16 embedding, which is its largest tensor, and experts in DeepSeek's FP8
and ModelOpt's NVFP4. A second one has one shard of experts, to show that memory does not follow the
total. Each command runs in a process of its own, so its figures include starting Python and
importing JAX. It runs twice: with the files dropped from the page cache, which needs Linux, and
with them in it. `--layouts` also times a quarter of a gigabyte in each of several layouts.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TESTS = Path(__file__).parents[1] / "tests"
EMBEDDING, EXPERT, EXPERTS_IN_A_SHARD = (32768, 2048), (2048, 4096), 16
LAYOUTS = ("bfloat16", "ct_int8", "ct_int4", "nf4", "gptq", "gptq_act_order", "awq")
PLAIN_READ = """
import json, pathlib, sys
for path in pathlib.Path(sys.argv[1]).glob("*.safetensors"):
    with path.open("rb") as file:
        for entry in json.loads(file.read(int.from_bytes(file.read(8), "little"))).values():
            file.read(entry["data_offsets"][1] - entry["data_offsets"][0])
"""
SCAN = "-m", "fp8debug", "scan"


def imported():
    """Only a child imports these, since a process's peak memory starts from its parent's."""
    sys.path.insert(0, str(TESTS))
    import numpy as np
    from checkpoints import quantizers

    return np, quantizers, np.random.default_rng(0).standard_normal(EXPERT, np.float32) / 50


def write_experts(folder, gigabytes):
    """Shards until the size is reached, and at least one of experts."""
    np, quantizers, w = imported()
    layouts = {"up": quantizers.deepseek(w)[0], "down": quantizers.modelopt(w)[0]}
    shard, files, size = {"embed.weight": np.resize(w.astype(quantizers.BF16), EMBEDDING)}, {}, 0
    for layer in itertools.count():
        path = quantizers.save(folder / f"part-{layer}.safetensors", shard)
        files |= dict.fromkeys(shard, path.name)
        if (size := size + path.stat().st_size) >= gigabytes * 1e9 and layer:
            break
        shard = {
            f"layers.{layer}.experts.{expert}.{name}.weight{suffix}": x
            for expert in range(EXPERTS_IN_A_SHARD)
            for name, parts in layouts.items()
            for suffix, x in parts.items()
        }
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def write_shapes(folder, are_equal):
    _, quantizers, w = imported()
    shapes = [(528, 528) if are_equal else (336 + 8 * i, 720 - 8 * i) for i in range(48)]
    tensors = {f"{i}.weight": w[:rows, :columns] for i, (rows, columns) in enumerate(shapes)}
    quantizers.save(folder / "model.safetensors", tensors)


def write_layout(folder, layout):
    """The codes of symmetric INT4 serve for all: each library would only arrange them otherwise."""
    np, quantizers, w = imported()
    int4 = quantizers.int4(w, 128)[0]
    words, scales, (rows, columns) = int4["_packed"], np.float16(int4["_scale"].T), EXPERT
    zeros = lambda byte: np.full((columns // 128, rows // 2), byte, np.uint8).view(np.int32)
    groups = np.arange(columns, dtype=np.int32) // 128
    gptq = {"qweight": words.T, "scales": scales, "qzeros": zeros(0x77), "g_idx": groups}
    state = json.dumps({"shape": EXPERT, "blocksize": 64}).encode()
    parts = {
        "bfloat16": {"weight": w.astype(quantizers.BF16)},
        "ct_int8": {f"weight{key}": x for key, x in quantizers.int8_by_row(w)[0].items()},
        "ct_int4": {f"weight{key}": x for key, x in int4.items()},
        "nf4": {
            "weight": words.view(np.uint8).reshape(-1, 1),
            "weight.absmax": abs(w).reshape(-1, 64).max(1),
            "weight.quant_state.bitsandbytes__nf4": np.frombuffer(state, np.uint8),
        },
        "gptq": gptq,
        "gptq_act_order": gptq | {"g_idx": np.random.default_rng(0).permutation(groups)},
        "awq": {"qweight": words.reshape(columns, -1), "scales": scales, "qzeros": zeros(0x88)},
    }[layout]
    for i in range(int(0.25e9 / sum(x.nbytes for x in parts.values()))):
        tensors = {f"layers.{i}.{key}": x for key, x in parts.items()}
        quantizers.save(folder / f"{i}.safetensors", tensors)


def written(write, option):
    scratch = tempfile.TemporaryDirectory()
    writer = multiprocessing.Process(target=write, args=(Path(scratch.name), option))
    writer.start()
    writer.join()
    return scratch


def measure(*arguments, evicted=None):
    """Wall seconds, CPU seconds, and the peak resident size in MB."""
    for path in Path(evicted).iterdir() if evicted else ():
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 976.6


def gigabytes_in(folder):
    return sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e9


def show(title, found):
    print(f"\n{title}")
    first_wall, first_cpu, _ = next(iter(found.values()))
    for name, (wall, cpu, peak) in found.items():
        times = f"{wall:5.1f} s ({wall / first_wall:4.1f}x){cpu:6.1f} s of CPU"
        print(f"{name:18}{times} ({cpu / first_cpu:4.1f}x){peak:6.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.1)
    parser.add_argument("--layouts", action="store_true")
    arguments = parser.parse_args()
    start = measure("-c", "import fp8debug.checkpoints.audit")[1]
    print(f"The largest tensor has {2 * EMBEDDING[0] * EMBEDDING[1] / 1e6:.0f} MB.")
    print(f"Python and the imports take {start:.1f} s of CPU.")
    for gigabytes in (0, arguments.gigabytes):
        with written(write_experts, gigabytes) as folder:
            size = f"{gigabytes_in(folder):.2f} GB"
            runs = {"plain read": ("-c", PLAIN_READ, folder)}
            runs["--recipes"] = *SCAN, folder, "--recipes"
            show(
                f"{size}, from the disk", {k: measure(*v, evicted=folder) for k, v in runs.items()}
            )
            runs["default recipes"] = *SCAN, folder
            if not gigabytes:
                runs["--against itself"] = *SCAN, folder, "--against", folder
            show(f"{size}, in the page cache", {k: measure(*v) for k, v in runs.items()})
    with written(write_shapes, True) as one, written(write_shapes, False) as many:
        runs = {"one shape": measure(*SCAN, one), "48 shapes": measure(*SCAN, many)}
        show("48 matrices, with the default recipes", runs)
    for layout in LAYOUTS if arguments.layouts else ():
        with written(write_layout, layout) as folder:
            cpu = measure(*SCAN, folder, "--recipes")[1] - start
            print(f"{layout:18}{cpu / gigabytes_in(folder):5.1f} s of CPU a GB, after the imports")


if __name__ == "__main__":
    main()
