"""A job that logs 40 steps to every sink that buffers, and never closes one.

python job.py URL FOLDER SCENARIO
"""

import atexit
import multiprocessing
import os
import pathlib
import signal
import socket
import sys
import threading
import time

import jax
import numpy as np

import fp8debug as fd

url, folder, scenario = sys.argv[1], pathlib.Path(sys.argv[2]), sys.argv[3]
heard = threading.Event()


def log(metrics, step):
    with (folder / "metrics").open("a") as file:
        print(step, file=file)


def distribute():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    jax.distributed.initialize(address, 1, 0, coordinator_bind_address=address)


def preempt():
    os.kill(os.getpid(), signal.SIGTERM)


if scenario == "handler before":
    signal.signal(signal.SIGTERM, lambda *_: os._exit(3))
if scenario == "notifier before":
    distribute()
sink = fd.Tee(fd.RunWriter(url), fd.TELogWriter(url), fd.MetricWriter(log))
if scenario == "handler that closes":
    signal.signal(signal.SIGTERM, lambda *_: (sink.close(), sys.exit(3)))
if scenario == "handler that goes on":
    signal.signal(signal.SIGTERM, lambda *_: heard.set())
if scenario == "notifier after":
    distribute()

params, x = {"fc1": np.eye(256, dtype="f4")}, np.ones((256, 256), "f4")
watch = fd.Watch(["cur_amax"], tensors="activation")
watched = jax.jit(fd.instrument(lambda p, x: x @ p["fc1"], watch, sink))
watched = watched.lower(params, x, step=0).compile()
busy = jax.jit(lambda x: jax.lax.fori_loop(0, 300, lambda _, h: jax.numpy.tanh(h @ h), x))


def train(steps, x=x):
    for step in steps:
        watched(params, x, step=step)


if scenario == "exit":
    train(range(20))
    atexit.register(train, range(20, 40), busy(x))
elif scenario == "fork":
    train(range(40))
    jax.effects_barrier()
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,))
    worker.start()
    worker.terminate()
    worker.join()
    sys.exit(-worker.exitcode)
elif scenario == "handler that goes on" or scenario.startswith("notifier"):
    from jax.experimental.multihost_utils import reached_preemption_sync_point  # as Orbax asks

    train(range(30))
    jax.effects_barrier()
    preempt()
    polls = 0
    while not (
        heard.wait(0.02) or ("notifier" in scenario and reached_preemption_sync_point(polls))
    ):
        polls += 1
    train(range(30, 40))
    jax.effects_barrier()
    os.kill(os.getpid(), signal.SIGKILL)
else:
    train(range(20))
    jax.effects_barrier()
    # With no handler to run, the job can wait for steps that are still on the device.
    train(range(20, 40), busy(x) if scenario == "no handler" else x)
    if scenario == "handler after":  # at the last moment
        signal.signal(signal.SIGTERM, lambda *_: os._exit(3))
    preempt()
    time.sleep(100)
