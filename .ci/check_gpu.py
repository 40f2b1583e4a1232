"""Checks the kernels on a real GPU and times them: python .ci/check_gpu.py

It needs an NVIDIA GPU (Hopper or newer), JAX with CUDA, Flax, optax and pytest, and no network.
Compiling is most of the work, so the tests are shared among processes. The benchmarks then have
the GPU to themselves. It fails if CUDA does not start, if the Mosaic kernels are not used, if a
test fails or is skipped, if a watched train step logs other records than on a CPU, or if time
runs out.
"""

import contextlib
import os
import pathlib
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter

import pytest

ROOT = pathlib.Path(__file__).resolve().parents[1]
SECONDS = 570  # The aim is 8 minutes on 16 cores. This limit is for a stage that hangs.
MOST_WORKERS = 16  # Each holds a CUDA context, and a few gigabytes of the host's memory.
TESTS = ["tests/numerics", "tests/kernel/test_shells.py", "-k", "not interpret"]
BENCHMARKS = {
    "Kernel benchmark": ["benchmarks/gpu_kernels.py"],
    "Step benchmark": ["benchmarks/step_overhead.py", "wide"],
}
ENVIRONMENT = {
    "JAX_PLATFORMS": "cuda,cpu",  # The tests compare with the CPU.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Otherwise the first worker takes 75% of the GPU.
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    "PYTHONUNBUFFERED": "1",
}


def probe():
    """Exits with the cause unless a Mosaic kernel runs here."""
    import jax

    import fp8debug as fd

    advice = 'Check that nvidia-smi sees a GPU, and pip install "jax[cuda13]".'
    try:
        device = jax.devices("cuda")[0]
    except RuntimeError as error:
        sys.exit(f"CUDA did not start. {advice}\nJAX says: {error}")
    print(f"{device.device_kind}, JAX {jax.__version__}")
    x = jax.numpy.full((256, 256), 3.0)
    compiled = jax.jit(lambda x: fd.stats(x, ["max"])["max"]).lower(x).compile()
    if "mosaic_gpu" not in compiled.as_text():
        sys.exit("The Mosaic kernels were not used. They need a GPU that is Hopper or newer.")
    if (found := compiled(x)) != 3:
        sys.exit(f"A kernel gave {found} as the largest of an array of threes.")


class Share:
    """A pytest plugin that keeps one worker's share of the tests, and lets none of them skip."""

    def __init__(self, worker, workers):
        self.part = slice(worker, None, workers)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        items[:] = items[self.part]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self):
        return self._unskipped((yield))

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self):
        return self._unskipped((yield))

    def _unskipped(self, report):
        if report.skipped:
            report.outcome = "failed"
            report.longrepr = f"Every test must run on the GPU. {report.longrepr[2]}"
        return report


def work(worker, workers, *arguments):
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", *arguments]
    sys.exit(pytest.main(options, plugins=[Share(int(worker), int(workers))]))


def run_together(commands, deadline, settings=None):
    """Runs Python commands at once. Returns whether each passed, with what it printed."""
    with contextlib.ExitStack() as stack:
        running = []
        for command, own in zip(commands, settings or [{}] * len(commands), strict=True):
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            process = subprocess.Popen(
                [sys.executable, *command],
                cwd=ROOT,
                env=os.environ | ENVIRONMENT | own,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
            stack.callback(process.kill)
            running.append((process, log))
        return [outcome(process, log, deadline) for process, log in running]


def run_alone(command, deadline):
    return run_together([command], deadline)[0]


def outcome(process, log, deadline):
    try:
        code = process.wait(max(deadline - time.monotonic(), 0))
        ending = f"\nKilled by signal {-code}." if code < 0 else ""
    except subprocess.TimeoutExpired:
        process.kill()
        code, ending = process.wait(), "\nStopped: the time ran out."
    log.seek(0)
    return code == 0, (log.read() + ending).strip()


def run_tests(tests, workers, deadline):
    commands = [[__file__, "work", str(i), str(workers), *tests] for i in range(workers)]
    outcomes = run_together(commands, deadline)
    counts = Counter()
    for _, text in outcomes:
        for count, word in re.findall(r"(\d+) (passed|failed|error)", text.rpartition("\n")[2]):
            counts[word] += int(count)
    tally = ", ".join(f"{count} {word}" for word, count in counts.items()) or "None finished"
    failures = [text for passed, text in outcomes if not passed]
    return not failures, "\n\n".join([*failures, f"{tally}, in {workers} processes."])


def run_job(deadline):
    """distilgpt2's sharded step on every GPU, with no CPU device, against one CPU device."""
    with tempfile.TemporaryDirectory() as folder:
        runs = {platform: f"{folder}/{platform}" for platform in ("cuda", "cpu")}
        jobs = [["examples/gpt2_train.py", run, "--random"] for run in runs.values()]
        outcomes = run_together(jobs, deadline, [{"JAX_PLATFORMS": name} for name in runs])
        if all(passed for passed, _ in outcomes):
            outcomes.append(run_alone(["tests/main_job.py", *runs.values()], deadline))
    return all(passed for passed, _ in outcomes), "\n\n".join(text for _, text in outcomes)


def main():
    start = time.monotonic()
    deadline, verdicts = start + SECONDS, {}
    workers = min(len(os.sched_getaffinity(0)), MOST_WORKERS)

    def stage(name, run, *arguments):
        print(f"\n== {name} (at {time.monotonic() - start:.0f} s)", flush=True)
        verdicts[name], text = run(*arguments, deadline)
        print(text, flush=True)
        return verdicts[name]

    if not stage("CUDA and the kernels", run_alone, [__file__, "probe"]):
        sys.exit("\nFAILED: nothing was checked or timed on a GPU.")
    stage("Tests", run_tests, TESTS, workers)
    stage("The main job", run_job)
    for name, command in BENCHMARKS.items():  # A failed test does not make the times useless.
        stage(name, run_alone, command)
    failed = [name for name, passed in verdicts.items() if not passed]
    verdict = f"FAILED: {', '.join(failed)}" if failed else "PASSED"
    print(f"\n{verdict} ({time.monotonic() - start:.0f} s)")
    sys.exit(bool(failed))


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            main()
        case ["probe"]:
            probe()
        case ["work", *arguments]:
            work(*arguments)
        case _:
            sys.exit(__doc__)
