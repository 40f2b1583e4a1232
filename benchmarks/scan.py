"""The memory and time of `fp8debug scan` on a sharded checkpoint, beside a plain read of its files.

    python benchmarks/scan.py [--gigabytes 2.1]

The checkpoint has a bfloat16 embedding, which is its largest tensor, and experts in DeepSeek's FP8
and ModelOpt's NVFP4. A second one has the same embedding and one shard of experts, to show that
memory does not follow the total. Each command runs in a process of its own, with the files in the
page cache, so its figures include starting Python and importing JAX. The files are then deleted.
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

EMBEDDING, EXPERT, EXPERTS_IN_A_SHARD = (32768, 2048), (2048, 4096), 16
PLAIN_READ = """
import json, pathlib, sys
for path in pathlib.Path(sys.argv[1]).glob("*.safetensors"):
    with path.open("rb") as file:
        for entry in json.loads(file.read(int.from_bytes(file.read(8), "little"))).values():
            file.read(entry["data_offsets"][1] - entry["data_offsets"][0])
"""


def write(folder, gigabytes):
    """Shards until the size is reached, and at least one of experts."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    import numpy as np
    from checkpoints import quantizers

    w = np.random.default_rng(0).standard_normal(EXPERT, np.float32) / 50
    layouts = {"up": quantizers.deepseek(w)[0], "down": quantizers.modelopt(w)[0]}
    shard, files, size = {"embed.weight": np.resize(w.astype(quantizers.BF16), EMBEDDING)}, {}, 0
    folder.mkdir()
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


def measure(*arguments):
    """Wall seconds, CPU seconds, and the peak resident size in MB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.1)
    print(f"The largest tensor has {2 * EMBEDDING[0] * EMBEDDING[1] / 1e6:.0f} MB.")
    for gigabytes in (0, parser.parse_args().gigabytes):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "model")
            # In another process, since a child's peak memory starts from its parent's.
            writer = multiprocessing.Process(target=write, args=(folder, gigabytes))
            writer.start()
            writer.join()
            scan = "-m", "fp8debug", "scan", folder
            runs = {"plain read": ("-c", PLAIN_READ, folder), "--recipes": (*scan, "--recipes")}
            runs["default recipes"] = scan
            if not gigabytes:
                runs["--against itself"] = (*scan, "--against", folder)
            print(f"\n{sum(file.stat().st_size for file in folder.iterdir()) / 1e9:.2f} GB")
            found = {name: measure(*arguments) for name, arguments in runs.items()}
            _, read_cpu, read_peak = found["plain read"]
            for name, (wall, cpu, peak) in found.items():
                print(
                    f"{name:18}{wall:6.1f} s{cpu:7.1f} s of CPU ({cpu / read_cpu:3.0f}x)"
                    f"{peak:7.0f} MB ({peak / read_peak:.1f}x)"
                )


if __name__ == "__main__":
    main()
