"""A tiny classifier that really trains, with faults that can be switched on without compiling."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fp8debug as fd

BATCH, WIDTH, CLASSES = 64, 64, 32
OPTIMIZER = optax.adam(3e-3)


def loss_fn(params, x, y, gain, weights):
    """`gain` scales the channels of fc2's input, and `weights` each example's loss."""
    for name, kernel in params.items():
        x = (x * gain if name == "fc2" else x) @ kernel
        x = x if name == "head" else jax.nn.gelu(x)
    return jnp.mean(weights * optax.softmax_cross_entropy_with_integer_labels(x, y))


@functools.cache
def compiled(config):
    @jax.jit
    def train_step(params, state, scaling, step, *batch):
        differentiate = fd.value_and_grad(loss_fn, config)
        (_, grads), snapshot = differentiate(params, *batch, step=step, scaling=scaling)
        updates, state = OPTIMIZER.update(grads, state)
        return optax.apply_updates(params, updates), state, snapshot

    return train_step


def train(config, fault=None, *, steps=40, at=15, seed=0, depth=2):
    """The records of a run in which `fault` begins at step `at`."""
    rng = np.random.default_rng(seed)
    normal = lambda *shape: rng.standard_normal(shape, np.float32)
    params = {f"fc{i + 1}": normal(WIDTH, WIDTH) / 8 for i in range(depth)}
    params["head"] = normal(WIDTH, CLASSES) / 8
    state, teacher, scaling, records = OPTIMIZER.init(params), normal(WIDTH, CLASSES), None, []
    for step in range(steps):
        x, gain, weights = normal(BATCH, WIDTH), np.ones(WIDTH, "f4"), np.ones(BATCH, "f4")
        y = (x @ teacher).argmax(-1)
        if step >= at:
            if fault == "outlier":
                gain[17] = 1.4 ** min(step - at + 1, 30)
            elif fault == "underflow":  # All but one example count for next to nothing.
                weights[1:] = 1e-10
            elif fault == "jump":
                gain *= 30
            elif fault == "nan":
                gain[3] = np.nan
            elif fault == "unpassed":  # The scale stays 1, which these gradients do not fit.
                weights *= 1e-3
        batch = x, y, gain, weights
        if step == 0 and "delayed" in repr(config):
            scaling = fd.init_scaling(loss_fn, config, params, *batch)
        params, state, snapshot = compiled(config)(params, state, scaling, step, *batch)
        if fault != "unpassed":
            scaling = snapshot.scaling
        records += snapshot.records()
    return records
