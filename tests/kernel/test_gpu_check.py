"""`.ci/check_gpu.py`, as far as a machine with no GPU can try it."""

import os
import pathlib
import runpy
import subprocess
import sys
import time

import pytest

SCRIPT = str(pathlib.Path(__file__).parents[2] / ".ci" / "check_gpu.py")
CHECK = runpy.run_path(SCRIPT)
ABSENT = ["gfloat", "qwix", "ruamel", "xdist", "safetensors", "jinja2", "pandas", "tensorboardX"]


@pytest.mark.slow
def test_it_fails_and_says_why_when_cuda_does_not_start():
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, SCRIPT], env=hidden, text=True, capture_output=True)
    assert done.returncode == 1 and "CUDA did not start" in done.stdout
    assert "nothing was checked" in done.stderr and "== Tests" not in done.stdout


@pytest.mark.slow
def test_its_tests_and_benchmarks_load_without_the_other_dependencies():
    code = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT}))
sys.path[:0] = [".", "benchmarks"]
import fp8debug as fd, gpu_kernels, step_overhead
assert all(getattr(fd, name) for name in fd.__all__)
runpy.run_path({SCRIPT!r})["work"](0, 1, "--collect-only", *{CHECK["TESTS"]})
"""
    environment = os.environ | CHECK["ENVIRONMENT"] | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=CHECK["ROOT"],
        env=environment,
        text=True,
        capture_output=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "test_case[p177" in done.stdout and "test_large_tensors_on_a_gpu" in done.stdout


SAMPLES = {
    "passing": ("@pytest.mark.parametrize('n', range(17))\ndef test(n): pass", True, "17 passed"),
    "failing": (
        "@pytest.mark.parametrize('n', range(17))\ndef test(n): assert n != 5",
        False,
        "1 failed",
    ),
    "skipping": (
        "def test(): pytest.skip('no GPU')",
        False,
        "must run on the GPU. Skipped: no GPU",
    ),
    "skipping a file": ("pytest.importorskip('not_installed')", False, "must run on the GPU"),
    "crashing": ("import os\ndef test(): os.kill(os.getpid(), 9)", False, "Killed by signal 9"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_the_workers_run_each_test_once_and_let_none_skip(name, tmp_path):
    source, should_pass, words = SAMPLES[name]
    (tmp_path / "test_sample.py").write_text(f"import pytest\n{source}\n")
    passed, text = CHECK["run_tests"]([str(tmp_path)], 2, time.monotonic() + 120)
    assert passed == should_pass and words in text


def test_a_stage_that_outlasts_the_deadline_is_stopped_and_fails():
    sleeper = ["-c", "import time; time.sleep(100)"]
    assert CHECK["run_alone"](sleeper, time.monotonic()) == (False, "Stopped: the time ran out.")
