"""What `diagnose` costs on distilgpt2's train step, and whether it finds planted faults first.

    python benchmarks/diagnose.py [unchanged | rounding | overflow | lost_update | distilbert]

The step has bfloat16 compute, float32 weights and AdamW, on one text of 128 tokens. Each case runs
in a process of its own. Times are CPU times, as ratios to the same case's plain step. Memory is the
growth of the process's peak. The exit status is 1 if a target is missed.
"""

import argparse
import contextlib
import linecache
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pretrained

import fp8debug as fd

sys.path.insert(0, str(Path(__file__).parents[1]))
from examples.gpt2_model import MLP, load, next_token_loss

OPTIMIZER = optax.adamw(1e-5)
MOST_COMPILES, MOST_STEPS, MOST_MEMORY = 3, 10, 3  # The time allowed is the sum of the first two.
COMPILING = "/jax/core/compile/backend_compile_duration"


def rounding(call, args, kwargs, context):
    """The text stands at the end of the context, and its positions pass through bfloat16."""
    if context.module.name == "wpe" and context.method_name == "__call__":
        args = [(args[0] + 890).astype(jnp.bfloat16).astype(jnp.int32)]
    return call(*args, **kwargs)


def overflow(call, args, kwargs, context):
    """Each MLP's output is kept in FP8, with a scale of 1."""
    x = call(*args, **kwargs)
    if not isinstance(context.module, MLP):
        return x
    stored = jnp.clip(x, -448, 448).astype(jnp.float8_e4m3fn)
    return x + jax.lax.stop_gradient(stored.astype(x.dtype) - x)


def train_step(interceptor=None, stored=jnp.float32):
    model, variables = load()
    model = model.clone(dtype=jnp.bfloat16)

    def loss(variables, ids):
        with nn.intercept_methods(interceptor) if interceptor else contextlib.nullcontext():
            return next_token_loss(model.apply(variables, ids), ids)

    def step(variables, moments, ids):
        value, grads = jax.value_and_grad(loss)(variables, ids)
        updates, moments = OPTIMIZER.update(grads, moments, variables)
        return optax.apply_updates(variables, updates), moments, value

    variables = jax.tree.map(lambda weight: weight.astype(stored), variables)
    ids = next(iter(pretrained.texts("distilgpt2").values()))[0]
    return jax.jit(step), (variables, OPTIMIZER.init(variables), ids)


def distilbert():
    """Not a train step: the loss, with weights and compute in bfloat16."""
    _, loss, weights, batches = pretrained.distilbert()
    weights = jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), weights)
    return jax.jit(loss), (weights, *next(iter(batches.values())))


CASES = {
    "unchanged": train_step,
    "rounding": lambda: train_step(rounding),
    "overflow": lambda: train_step(overflow),
    "lost_update": lambda: train_step(stored=jnp.bfloat16),
    "distilbert": distilbert,
}
# Each must come first, as a finding of that kind at a line that holds this text.
PLANTED = {"rounding": "+ 890", "overflow": "float8_e4m3fn", "lost_update": "apply_updates"}


class Compilations:
    """The CPU seconds of each of XLA's compilations."""

    def __init__(self):
        self.seconds, self.started = [], 0.0
        jax.monitoring.register_scalar_listener(self.start)
        jax.monitoring.register_event_duration_secs_listener(self.stop)

    def start(self, event, *args, **kwargs):
        if event == COMPILING:
            self.started = time.process_time()

    def stop(self, event, *args, **kwargs):
        if event == COMPILING:
            self.seconds.append(time.process_time() - self.started)


def timed(call):
    started = time.process_time()
    result = jax.block_until_ready(call())
    return time.process_time() - started, result


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def is_first(name, findings):
    if not findings or findings[0].kind != name:
        return False
    file, _, line = findings[0].source.rpartition(":")
    return PLANTED[name] in linecache.getline(file, int(line))


def measure(name):
    """Returns the targets that the case misses."""
    compilations, idle = Compilations(), peak()
    fn, args = CASES[name]()
    # `diagnose` differentiates a loss.
    plain = jax.jit(jax.value_and_grad(fn)) if name == "distilbert" else jax.jit(lambda *a: fn(*a))
    compiling, plain = timed(lambda: plain.lower(*args).compile())
    step = statistics.median(timed(lambda: plain(*args))[0] for _ in range(3))
    step_memory = peak() - idle
    jax.clear_caches()
    compilations.seconds.clear()
    seconds, findings = timed(lambda: fd.diagnose(fn, *args))
    count, xla = len(compilations.seconds), sum(compilations.seconds)
    steps, memory = (seconds - xla) / step, (peak() - idle) / step_memory
    print(
        f"\n== {name}\n{findings}\n\n"
        f"The plain step: {step:.2f} s, and {compiling:.1f} s to trace and compile.\n"
        f"diagnose: {seconds:.0f} s. {count} compilations, in {xla / compiling:.1f}x the step's "
        f"time; all else in {steps:.1f} steps; {memory:.2f}x the step's peak memory."
    )
    met = {
        "the findings": is_first(name, findings) if name in PLANTED else not findings,
        "time": seconds <= MOST_COMPILES * compiling + MOST_STEPS * step,
        "memory": memory <= MOST_MEMORY,
    }
    return [target for target, is_met in met.items() if not is_met]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", choices=CASES, help="default: all")
    if case := parser.parse_args().case:
        missed = measure(case)
        sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}", flush=True)
    sys.exit(max(subprocess.run([sys.executable, __file__, name]).returncode for name in CASES))
