"""distilgpt2's unedited train step, where people train: many processes, GPUs and TPUs."""

import json
import os
import pathlib
import re
import subprocess
import sys

import jax
import main_job
import processes
import pytest
from devices import make_mesh

import fp8debug as fd
from fp8debug import cli


@pytest.mark.network
def test_two_processes_of_two_devices_log_the_run_of_one_device(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(main_job.SCRIPT.parent)
    processes.launch(main_job.SCRIPT, tmp_path / "one", processes=1, timeout=900)
    processes.launch(main_job.SCRIPT, tmp_path / "four", processes=2, devices=2, timeout=900)
    main_job.assert_same_runs(tmp_path / "four", tmp_path / "one")
    cli.main(["report", str(tmp_path / "four"), "-o", str(tmp_path / "page.html")])
    assert "h/5/mlp/c_proj" in (tmp_path / "page.html").read_text()


def traced(devices, wrap):
    import gpt2_model
    from gpt2_train import BATCH, first_state, shardings, train_step

    shapes = jax.eval_shape(lambda: first_state(gpt2_model.GPT2())), BATCH
    split = shardings(shapes, devices)
    step = jax.jit(train_step, donate_argnums=0, out_shardings=(split[0], None))
    typed = lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
    return wrap(step).trace(*jax.tree.map(typed, shapes, split))


@pytest.mark.slow
@pytest.mark.jax_internals
def test_it_lowers_for_tpus_as_plain_xla(monkeypatch):
    monkeypatch.syspath_prepend(main_job.SCRIPT.parent)
    config = fd.Config(fd.Quantize("nvfp4", layers="h/0"), fd.Watch())
    program = traced(make_mesh((4,), ("x",)).devices, lambda step: fd.collect(step, config))
    text = program.lower(lowering_platforms=("tpu",)).as_text()
    assert not re.findall(r"custom_call @\w+|f64|stablehlo\.while", text)


@pytest.mark.offline_gpu
def test_it_compiles_for_four_h100s_with_its_kernels_on_the_shards():
    path = [pathlib.Path(main_job.__file__).parent, main_job.SCRIPT.parent]
    settings = {"XLA_FLAGS": "--xla_gpu_autotune_level=0", "JAX_PLATFORMS": "cpu"}
    environment = os.environ | settings | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    plain, logged = json.loads(subprocess.check_output([sys.executable, __file__], env=environment))
    assert (plain["kernels"], logged["kernels"]) == (0, 150)  # an amax and a summary for each
    assert logged["all-gather"] == plain["all-gather"] and logged["conditional"] == 0
    assert logged["all-reduce"] <= plain["all-reduce"] + 8  # for 75 tensors and their amaxes
    assert logged["distinct kernels"] <= 8
    assert logged["temporaries"] <= 1.15 * plain["temporaries"]  # more, if the kernels run last


def census(program):
    text = (compiled := program.lower().compile()).as_text()
    names = "all-gather", "all-reduce", "conditional"
    found = {name: len(re.findall(rf" {name}(?:-start)?\(", text)) for name in names}
    found["distinct kernels"] = len(set(re.findall(r'kernel_hash = "(.*?)", ', text)))
    found["temporaries"] = compiled.memory_analysis().temp_size_in_bytes
    return found | {"kernels": text.count('custom_call_target="mosaic_gpu')}


if __name__ == "__main__":  # The compiler keeps its first architecture for the life of a process.
    from kernel import offline

    with jax.default_device((gpus := offline.gpus(90, 4))[0]):
        print(json.dumps([census(traced(gpus, wrap)) for wrap in (lambda f: f, fd.collect)]))
