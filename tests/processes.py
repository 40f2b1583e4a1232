"""Runs one Python program as several JAX processes on this machine, joined over the loopback."""

import contextlib
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import time


def launch(*command, processes=2, devices=1, timeout=240, cwd=None):
    """Returns what each process printed. Fails, with their errors, if one fails or time runs out.

    `command` is what would follow `python`: a script, "-m" and a module, or "-c" and code; then
    its arguments. `jax.distributed` is set up beforehand, with `devices` CPU devices for each
    process. Each hashes strings differently, as separate machines do.
    """
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    settings = {
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    with contextlib.ExitStack() as stack:
        # Files, since a process that waits on a full pipe would stall all the others.
        new_file = lambda: stack.enter_context(tempfile.TemporaryFile("w+"))
        outputs, errors = ([new_file() for _ in range(processes)] for _ in range(2))
        workers = []
        for rank in range(processes):
            arguments = map(str, [address, processes, rank, *command])
            worker = subprocess.Popen(
                [sys.executable, "-P", __file__, *arguments],
                stdout=outputs[rank],
                stderr=errors[rank],
                env=os.environ | settings | {"PYTHONHASHSEED": str(rank + 1)},
                cwd=cwd,
            )
            stack.enter_context(worker)
            stack.callback(worker.kill)
            workers.append(worker)
        codes = _wait(workers, timeout)
        if codes != [0] * processes:
            told = (f"Process {i}:\n{_read(file)[-4000:]}" for i, file in enumerate(errors))
            raise AssertionError("\n".join([f"Exit codes {codes}; None is still running.", *told]))
        return list(map(_read, outputs))


def _wait(workers, timeout):
    """Until all have ended or one has failed, which leaves the others waiting for it."""
    deadline = time.monotonic() + timeout
    while True:
        codes = [worker.poll() for worker in workers]
        if any(codes) or None not in codes or time.monotonic() > deadline:
            return codes
        time.sleep(0.1)


def _read(file):
    file.seek(0)
    return file.read()


def _work(address, processes, rank, target, *arguments):
    import jax

    jax.distributed.initialize(
        address,
        int(processes),
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    sys.argv = list(arguments) if target in ("-m", "-c") else [target, *arguments]
    if target == "-m":
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    elif target == "-c":
        exec(sys.argv[0], {"__name__": "__main__"})
    else:
        runpy.run_path(target, run_name="__main__")


if __name__ == "__main__":
    _work(*sys.argv[1:])
