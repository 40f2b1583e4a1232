"""Runs MaxText's own trainer with fp8debug turned on, and edits none of its code.

    python examples/maxtext_train.py path/to/base.yml run_name=... base_output_directory=...

The arguments are MaxText's. The records go to the folder `run`; `fp8debug report run` reads them.
"""

import sys

import jax
from maxtext.trainers.pre_train import train

import fp8debug as fd


def step_of(model, config, state_shardings, params_shardings, state, *batch):
    return state["optimizer"]["step"]


with fd.RunWriter("run") as writer:
    # MaxText passes the state as its fifth argument.
    train.train_step = fd.instrument(
        train.train_step, fd.Watch(freq=2), writer, params_argnum=4, step_from=step_of
    )
    train.main(sys.argv)
    jax.effects_barrier()
print(fd.write_report(fd.load_run("run"), "report.html"))
