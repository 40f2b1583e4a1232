"""What `find_nonfinite` and `guard` cost on distilgpt2's train step with Adam.

    python benchmarks/nonfinite.py [--batch 1] [--rounds 5] [find | guard | memory | peers]

Weights are random, in distilgpt2's sizes. Each figure is a median over interleaved rounds, as a
ratio to a peer of the same round, after one call to warm up.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fp8debug as fd

sys.path.insert(0, str(Path(__file__).parents[1]))
from examples.gpt2_model import GPT2, next_token_loss

MODEL, OPTIMIZER = GPT2(), optax.adam(1e-4)


def train_step(params, moments, ids):
    loss, grads = jax.value_and_grad(lambda p: next_token_loss(MODEL.apply(p, ids), ids))(params)
    updates, moments = OPTIMIZER.update(grads, moments)
    return optax.apply_updates(params, updates), moments, loss


def without_loss(params, moments, ids):
    """With no early output to reach, the search must follow the NaN through the whole step."""
    return train_step(params, moments, ids)[0]


def arguments(batch: int):
    ids = jax.random.randint(jax.random.key(0), (batch, 128), 0, MODEL.vocabulary)
    rng = np.random.default_rng(0)
    draw = lambda like: jnp.asarray(0.02 * rng.standard_normal(like.shape, np.float32))
    params = jax.tree.map(draw, jax.eval_shape(MODEL.init, jax.random.key(0), ids))
    return params, OPTIMIZER.init(params), ids


def with_leaf(tree, name: str, value: float):
    fill = lambda path, x: jnp.full_like(x, value) if name in jax.tree_util.keystr(path) else x
    return jax.tree.map_with_path(fill, tree)


def compare(
    rounds: int, calls: dict[str, Callable[[], object]], pairs: list[tuple[str, str]]
) -> None:
    wall, cpu = ({name: [] for name in calls} for _ in range(2))
    for round_ in range(rounds + 1):
        for name in list(calls)[:: 1 if round_ % 2 else -1]:
            started = time.perf_counter(), time.process_time()
            jax.block_until_ready(calls[name]())
            if round_:
                wall[name].append(time.perf_counter() - started[0])
                cpu[name].append(time.process_time() - started[1])
    for name, peer in pairs:
        ratios = [np.divide(clock[name], clock[peer]) for clock in (wall, cpu)]
        print(
            f"{name} / {peer} ({statistics.median(wall[peer]):.2f} s): "
            f"{np.median(ratios[0]):.3f}x ({ratios[0].min():.2f} to {ratios[0].max():.2f}), "
            f"CPU time {np.median(ratios[1]):.3f}x",
            flush=True,
        )


def find(batch: int, rounds: int) -> None:
    params, moments, ids = arguments(batch)
    step, bare = jax.jit(train_step), jax.jit(without_loss)
    loud = with_leaf(params, "['0']['attn']['c_attn']['kernel']", 1e30)
    negative = with_leaf(moments, "nu['params']['wte']", -1)

    def eager():
        with jax.disable_jit():
            return train_step(params, moments, ids)

    def search(fn, *args, primitive):
        origin = fd.find_nonfinite(fn, *args)
        assert (origin and origin.primitive) == primitive, origin

    calls = {
        "jitted step": lambda: step(params, moments, ids),
        "step with jit disabled": eager,
        "clean": lambda: search(step, params, moments, ids, primitive=None),
        "fault in block 0": lambda: search(step, loud, moments, ids, primitive="dot_general"),
        "the same, no loss": lambda: search(bare, loud, moments, ids, primitive="dot_general"),
        "fault in Adam": lambda: search(step, params, negative, ids, primitive="sqrt"),
    }
    faults = [(name, "step with jit disabled") for name in list(calls)[3:]]
    compare(rounds, calls, [("clean", "jitted step"), *faults])


def guard(batch: int, rounds: int) -> None:
    *state, ids = arguments(batch)

    def advance(step):
        def call():
            state[:] = step(*state, ids)[:2]
            return state

        return call

    calls = {
        "jitted step": advance(jax.jit(train_step)),
        "guard": advance(fd.guard(jax.jit(train_step), None)),
        "donating step": advance(jax.jit(train_step, donate_argnums=(0, 1))),
    }
    compare(rounds, calls, [("guard", "jitted step"), ("guard", "donating step")])


def memory(batch: int, rounds: int) -> None:
    """The most bytes alive at once, sampled from inside a chain of operations on one array."""
    x, peaks = -jnp.ones(1 << 20), {}
    for length in (100, 1000):
        samples = []

        def sample(samples=samples):
            samples.append(sum(array.nbytes for array in jax.live_arrays()))

        def chain(x, length=length, sample=sample):
            for i in range(length):
                x = jnp.sin(x)
                if i % 50 == 49:
                    jax.debug.callback(sample)
            return jnp.log(x)

        assert fd.find_nonfinite(jax.jit(chain), x).primitive == "log"
        peaks[length] = max(samples) / x.nbytes
    print(f"arrays alive, by the number of operations: {peaks}")


def peers(batch: int, rounds: int) -> None:
    """The answers of jax_debug_nans and checkify on the cases of the tests."""
    from jax.experimental import checkify

    from tests.debug.test_nonfinite import CASES

    for name, (fn, args, _) in list(CASES.items())[:12]:
        args = jax.tree.map(jnp.asarray, args)
        try:
            with jax.debug_nans(True):
                debug_nans = jax.block_until_ready(jax.jit(fn)(*args)) is None or "silent"
        except FloatingPointError as error:
            debug_nans = str(error).splitlines()[0][:70]
        checked = jax.jit(checkify.checkify(fn, checkify.float_checks))(*args)[0].get()
        ours = str(fd.find_nonfinite(jax.jit(fn), *args)).splitlines()[0].split(", at ")[0]
        print(f"{name}\n  ours: {ours}\n  jax_debug_nans: {debug_nans}\n  checkify: {checked}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (find, guard, memory, peers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    parser.add_argument("--batch", type=int, default=1, help="sequences of 128 tokens")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, batch {options.batch}")
    for name in [options.part] if options.part else parts:
        parts[name](options.batch, options.rounds)
