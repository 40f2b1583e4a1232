"""The cost of `fp8debug report` on 1,000,000 records, against a run a tenth of the size.

    python benchmarks/report.py [--records N] [--keep FOLDER]

Each run has 500 layers, three tensors and the default statistics, with a histogram every
hundredth step and one planted fault. The command runs in a process of its own, so its time
includes starting Python and importing JAX. The peer is `json.loads` on every line of the same run.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import fp8debug as fd
from fp8debug.numerics.partials import Partial

LAYERS = [f"blocks/{i}/{name}" for i in range(125) for name in ("qkv", "out", "mlp/up", "mlp/down")]
FORMATS = {"activation": "e4m3", "weight": "e4m3", "gradient": "e5m2"}
PLANTED = ("blocks/77/mlp/down", "activation")
SIZE = 2.0**20


def steps_of(records):
    """Each step's records, with figures like those of a healthy run but for one outlier."""
    rng = np.random.default_rng(0)
    places = list(itertools.product(LAYERS, FORMATS))
    usual = rng.uniform(2, 8, len(places)) * np.tile([1, 0.02, 1e-4], len(LAYERS))
    steps = -(-records // len(places))
    for step in range(steps):
        batch = []
        for (layer, tensor), rms, (noise, lost) in zip(
            places, usual / 4.5, rng.uniform(0.9, 1.1, (len(places), 2)).tolist(), strict=True
        ):
            growth = 300 ** max(2 * step / steps - 1, 0) if (layer, tensor) == PLANTED else 1
            norm = float(rms) * SIZE**0.5 * noise
            partials = {
                "cur_amax": Partial("max", (4.5 * float(rms) * lost * growth,)),
                "nan_count": Partial("sum", (0.0,)),
                "inf_count": Partial("sum", (0.0,)),
                "underflows%": Partial("percent", (round(20 * lost * growth, 0), SIZE)),
                "overflows%": Partial("percent", (0.0, SIZE)),
                "sqnr_db": Partial("decibels", (norm, norm / 38 * (1 + (tensor == "gradient")))),
                "mxfp8_underflows%": Partial("percent", (round(5 * noise, 0), SIZE)),
            }
            if step % 100 == 0:
                edges = 2.0 ** np.arange(-128, 130) / rms
                counts = np.round(np.diff(-np.exp(-edges)) * SIZE)
                partials["exponent_histogram"] = Partial("histogram", (counts,))
            recipe = f"fp8_current_scaling:{FORMATS[tensor]}"
            batch.append(fd.Record(10 * step, layer, tensor, partials, int(SIZE), recipe, True))
        yield batch[: records - step * len(places)]


def measure(folder, records):
    run, page, writing = folder / f"run-{records}", folder / f"report-{records}.html", 0.0
    with fd.RunWriter(run) as writer:
        for batch in steps_of(records):
            start = time.process_time()
            writer(batch)
            writing += time.process_time() - start
    [file] = run.glob("*.jsonl")
    start = time.process_time()
    with file.open() as lines:
        for line in lines:
            json.loads(line)
    parsing, start = time.process_time() - start, time.perf_counter()
    command = [sys.executable, "-m", "fp8debug", "report", run, "-o", page]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        printed = child.stdout.read()
        usage = os.wait4(child.pid, 0)[2]
    if f"1. Outliers grow: {' '.join(PLANTED)}" not in printed or "\n2. " in printed:
        sys.exit(f"The report did not find just the planted fault:\n{printed}")
    cpu = usage.ru_utime + usage.ru_stime
    return {
        "run (MB)": file.stat().st_size / 1e6,
        "writing (us a record)": writing / records * 1e6,
        "report, wall (s)": time.perf_counter() - start,
        "report, CPU (s)": cpu,
        "report over json.loads": cpu / parsing,
        "peak memory (MB)": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6,
        "page (MB)": page.stat().st_size / 1e6,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the runs")
    arguments = parser.parse_args()
    sizes = arguments.records // 10, arguments.records
    with tempfile.TemporaryDirectory() as scratch:
        small, large = (measure(arguments.keep or Path(scratch), size) for size in sizes)
    print(f"{'records':24}{sizes[0]:>12,}{sizes[1]:>12,}{'ratio':>8}")
    for name in small:
        print(f"{name:24}{small[name]:12.1f}{large[name]:12.1f}{large[name] / small[name]:8.1f}")


if __name__ == "__main__":
    main()
