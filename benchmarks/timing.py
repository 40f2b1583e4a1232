"""Timing that the benchmarks share: peers take turns, so that drift hits them alike."""

import statistics
import time

import jax


def race(runs, rounds=9, pause=0.1, clock=time.perf_counter):
    """The median seconds of each callable in `{name: callable}`, after one call to warm it up.

    A call can return while its temporaries are still being freed, so each waits for quiet first.
    """
    times = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            time.sleep(pause)
            start = clock()
            jax.block_until_ready(run())
            times[name].append(clock() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
