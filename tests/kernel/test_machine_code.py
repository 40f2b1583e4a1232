"""What the GPU compiler makes of the kernels: instruction budgets, spills, casts and shards."""

import json
import os
import pathlib
import re
import subprocess
import sys

import pytest
from kernel import offline

pytestmark = [pytest.mark.jax_internals, pytest.mark.offline_gpu]


# The share of an H100's instruction budget that a kernel may use. The first match counts.
BUDGETS = {
    "many statistics": 1.9,
    "default statistics": 1.2,
    "statistics nvfp4": 0.8,
    r"statistics .* (32x1|128x1)$": 0.67,
    r"statistics .* (128x128|50257x768)$": 0.58,
    "statistics": 0.55,
    "quantize nvfp4": 0.6,
    "dequantize nvfp4": 0.43,
    "": 0.31,
}


def budget_of(name):
    return next(share for pattern, share in BUDGETS.items() if re.match(pattern, name))


def in_its_own_process(*arguments):
    command = [sys.executable, pathlib.Path(offline.__file__), *arguments]
    done = subprocess.run(
        command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("arch", [90, 100])
def test_machine_code_has_wide_accesses_no_spills_and_fits_the_budgets(arch):
    for name, cost in in_its_own_process("costs", str(arch)).items():
        assert (cost["target"], cost["spills"], cost["wide"]) == (f"sm_{arch}a", 0, True), name
        if arch == 90:
            assert cost["budget"] <= budget_of(name), name


def test_what_the_gpu_compiler_does_to_round_trips_and_to_shards():
    found = in_its_own_process("programs", "90")
    assert found["rounding survives in the XLA shell"] and found["rounding survives in a scheme"]
    assert found["kernels in a sharded step"] > 0 and found["all-gathers in a sharded step"] == 0
