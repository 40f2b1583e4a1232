"""Watches distilgpt2's unedited train step, sharded over every device of every process.

    python examples/gpt2_train.py run && fp8debug report run

On a cluster, start it in each process with --distributed. It downloads distilbert/distilgpt2
(350 MB) from Hugging Face, which needs the `examples` extra, unless it is given --random.
"""

import argparse
import json
import pathlib

import gpt2_model
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

import fp8debug as fd

IDS = json.loads((pathlib.Path(__file__).parent / "real_models.json").read_text())["gpt2"]["ids"]
BATCH = np.resize(np.int32(IDS), (8, 32))
CONFIG = fd.Watch(freq=2)


def train_step(state, ids):
    loss = lambda params: gpt2_model.next_token_loss(state.apply_fn({"params": params}, ids), ids)
    value, grads = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=grads), value


def first_state(model, variables=None):
    params = (variables or model.init(jax.random.key(0), BATCH))["params"]
    return TrainState.create(apply_fn=model.apply, params=params, tx=optax.sgd(1e-3, momentum=0.9))


def shardings(tree, devices):
    """Fully sharded: each array along its first axis that the devices divide."""
    mesh = jax.sharding.Mesh(devices, "fsdp")

    def of(array):
        axes = [axis for axis, size in enumerate(np.shape(array)) if size % mesh.size == 0]
        return jax.NamedSharding(mesh, jax.P(*[None] * axes[0], "fsdp") if axes else jax.P())

    return jax.tree.map(of, tree)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", default="run", help="the folder for the records")
    parser.add_argument("--distributed", action="store_true", help="join the other processes")
    parser.add_argument("--random", action="store_true", help="start from random weights")
    options = parser.parse_args()
    if options.distributed:
        jax.distributed.initialize()
    jax.config.update("jax_default_matmul_precision", "highest")  # A GPU would use TF32.

    state = first_state(gpt2_model.GPT2()) if options.random else first_state(*gpt2_model.load())
    split = shardings((state, BATCH), jax.devices())
    place = lambda x, s: jax.make_array_from_callback(np.shape(x), s, np.asarray(x).__getitem__)
    state, ids = jax.tree.map(place, (state, BATCH), split)
    step = jax.jit(train_step, donate_argnums=0, out_shardings=(split[0], None))

    with fd.RunWriter(options.run) as writer:
        step = fd.instrument(step, CONFIG, writer)
        for n in range(3):
            state, loss = step(state, ids, step=n)
            print(f"step {n}: loss {float(loss):.4f}")


if __name__ == "__main__":
    main()
