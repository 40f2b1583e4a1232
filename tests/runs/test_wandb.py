"""wandb itself, offline and with its telemetry off, in a job of its own."""

import json
import os
import struct
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

JOB = """
import os, signal, sys, time, wandb, fp8debug as fd
from fp8debug.numerics.partials import Partial

def watch(steps):
    sink([fd.Record(s, "fc1", "weight", {"max": Partial("max", (s + 0.5,))}, 1) for s in steps])

user, steps = sys.argv[1], range(12)
wandb.init(settings={"x_disable_stats": True, "x_disable_machine_info": True, "console": "off"})
sink = fd.MetricWriter(wandb.log)
for step in steps:
    if user != "is ahead":
        watch([step])
    elif step % 4 == 3:
        watch(steps[step - 3 : step + 1])
    if user != "is silent":
        wandb.log({"loss": step}, step=None if user == "is preempted" else step)
if user == "is preempted":
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(100)
"""


def history(folder):
    """The rows in wandb's file: a header, and then records behind a checksum, size and type."""
    from wandb.proto.wandb_internal_pb2 import Record

    [file] = folder.glob("wandb/offline-run-*/*.wandb")
    content, start = file.read_bytes(), 7
    while start < len(content):
        _, size, _ = struct.unpack_from("<IHB", content, start)
        record = Record.FromString(content[start + 7 : (start := start + 7 + size)])
        yield {
            x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in record.history.item
        }


@pytest.mark.parametrize("user", ["is ahead", "is silent", "is preempted"])
def test_wandb_drops_neither_our_values_nor_the_users(tmp_path, user):
    pytest.importorskip("wandb", reason="pip install wandb")
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", JOB, user],
        cwd=tmp_path,
        env=os.environ | settings,
        capture_output=True,
        timeout=90,
    )
    assert b"Traceback" not in done.stderr
    rows = list(history(tmp_path))
    ours = [
        (row["fp8debug/step"], row["fc1/weight/max"]) for row in rows if "fc1/weight/max" in row
    ]
    assert ours == [(step, step + 0.5) for step in range(12)]
    theirs = [(row["_step"], row["loss"]) for row in rows if "loss" in row]
    assert theirs == [(step, step) for step in range(12) if user != "is silent"]
