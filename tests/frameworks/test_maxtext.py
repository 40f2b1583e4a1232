"""Tiny MaxText models, built by its own package on CPUs. `.ci/run` says what to install."""

import contextlib
import functools
import importlib.resources
import os
import pathlib
import subprocess
import sys
import types

import jax
import numpy as np
import optax
import pytest
from devices import exact_jit
from flax import nnx
from flax.core.spmd import logical_axis_rules

import fp8debug as fd

pytestmark = [pytest.mark.maxtext, pytest.mark.filterwarnings("ignore::UserWarning:maxtext")]
NO_CLOUD = {"DECOUPLE_GCLOUD": "TRUE", "NO_GCE_CHECK": "true", "HF_HUB_OFFLINE": "1"}
TINY = """skip_jax_distributed_system=true enable_checkpointing=false enable_goodput_recording=false
monitor_goodput=false monitor_step_time_deviation=false enable_gcp_goodput_metrics=false
enable_tensorboard=false enable_rolling_window_goodput=false log_config=false dataset_type=synthetic
hardware=cpu run_name=t base_emb_dim=128 base_mlp_dim=256 base_num_query_heads=4 base_num_kv_heads=2
head_dim=32 vocab_size=256 base_num_decoder_layers=2 max_target_length=64 per_device_batch_size=1
max_prefill_predict_length=16 attention=dot_product decoder_block=llama2 steps=3
ici_data_parallelism=4 ici_fsdp_parallelism=1"""
MOE = "decoder_block=mixtral num_experts=4 num_experts_per_tok=2 base_moe_mlp_dim=256"
OPERANDS = ("activation", "weight", "gradient")
WATCH = fd.Config(fd.Watch(["cur_amax", "underflows%"]), strict=True)


def arguments(options, folder):
    base = importlib.resources.files("maxtext") / "configs" / "base.yml"
    words = dict(word.split("=") for word in f"{TINY} {options}".split())
    return [str(base), f"base_output_directory={folder}", *map("=".join, words.items())]


@contextlib.contextmanager
def built(options, folder):
    from maxtext.common.train_state_nnx import TrainStateNNX
    from maxtext.configs import pyconfig
    from maxtext.trainers.pre_train import train
    from maxtext.utils import maxtext_utils, model_creation_utils

    config = pyconfig.initialize(["", *arguments(options, folder)])
    mesh = maxtext_utils.get_mesh_from_config(config)
    create, _ = model_creation_utils.create_nnx_abstract_model(config, mesh)
    shape = config.global_batch_size_to_load, config.max_target_length
    tokens, ones = np.random.default_rng(0).integers(1, 256, shape, "i4"), np.ones(shape, "i4")
    data = {"inputs": tokens, "targets": np.roll(tokens, -1, 1)}
    for name in ("inputs", "targets"):
        data |= {f"{name}_segmentation": ones, f"{name}_position": ones.cumsum(1, "i4") - 1}
    with jax.set_mesh(mesh), logical_axis_rules(config.logical_axis_rules):
        module = nnx.jit(create)()
        nnx.pop(module, nnx.Intermediate)
        graph, params, rest = nnx.split(module, nnx.Param, ...)
        optimizer = nnx.Optimizer(module, optax.adamw(1e-3), wrt=nnx.Param)
        whole, state = nnx.split(TrainStateNNX(module, optimizer))

        def loss(params, rest, data):
            model = nnx.merge(graph, params, rest, copy=True)
            return train.loss_fn(model, config, dict(data), None, None)[0]

        step = functools.partial(train.train_step, whole, config, None, None)
        yield types.SimpleNamespace(loss=loss, args=(params, rest, data), step=step, state=state)


@pytest.fixture(autouse=True)
def no_cloud(monkeypatch):
    for name, value in NO_CLOUD.items():
        monkeypatch.setenv(name, value)


def by_place(snapshot):
    return {(record.layer, record.tensor): record for record in snapshot.records()}


@pytest.mark.parametrize(
    ("options", "layers"),
    [
        ("", 15),
        (f"{MOE} hardware=gpu", 17),  # That selects megablox, whose kernels are interpreted.
        ("quantization=int8", 15),
        ("num_vocab_tiling=2", 15),
        ("shard_mode=explicit", 15),
        ("ici_data_parallelism=1 ici_fsdp_parallelism=4", 15),
    ],
    ids=["dense", "megablox", "aqt", "tiled", "explicit", "fsdp"],
)
def test_every_layer_is_watched_and_nothing_changes(options, layers, tmp_path):
    with built(options, tmp_path) as model:
        sites = fd.sites(model.loss, *model.args)
        want = exact_jit(jax.value_and_grad(model.loss))(*model.args)
        got, snapshot = fd.value_and_grad(exact_jit(model.loss), WATCH)(*model.args)
    names = [layer for site in sites for layer in site.layers]
    assert sites.coverage >= 0.99 and len(names) == layers
    assert not any("norm" in name for name in names)
    assert all("/maxtext/" in site.source for site in sites)
    records = by_place(snapshot)
    assert sorted(records) == sorted((name, tensor) for name in names for tensor in OPERANDS)
    assert all(record.stats["cur_amax"] > 0 for record in records.values())
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a, float), np.asarray(b, float)
        assert np.linalg.norm(a - b) <= 1e-5 * np.linalg.norm(b)


@pytest.mark.parametrize(
    "options", ["quantization=fp8", "quantization=fp8_full use_qwix_quantization=true"]
)
def test_gradients_are_audited_as_the_program_casts_them(options, tmp_path):
    with built(options, tmp_path) as model:
        scaled = lambda params, scale: scale * model.loss(params, *model.args[1:])
        watched = fd.value_and_grad(exact_jit(scaled), WATCH)
        (_, grads), snapshot = watched(model.args[0], np.float32(1e-6))
    records = by_place(snapshot)
    for place, record in records.items():
        if "layers" in record.layer:
            format = "e5m2" if record.tensor == "gradient" else "e4m3"
            assert (record.recipe, record.unavailable) == (f"program:{format}", ()), place
    # The last layer's gradient is lost in the records just if it is in the program.
    is_lost = not np.asarray(grads["decoder"]["layers"]["mlp"]["wo"]["kernel"][...])[:, 1].any()
    underflows = records["decoder/layers/mlp/wo@1", "gradient"].stats["underflows%"]
    assert underflows == 100 if is_lost else underflows < 1
    assert is_lost == (options == "quantization=fp8")  # Its first scale is 1; qwix's is current.


def test_its_own_train_step_gives_the_records_of_its_loss(tmp_path):
    with built("", tmp_path) as model:
        want = by_place(fd.value_and_grad(exact_jit(model.loss), WATCH)(*model.args)[1])
        got = by_place(fd.collect(exact_jit(model.step), WATCH)(model.state, model.args[2])[1])
    assert sorted(got) == sorted(want) and len(got) == 45
    for place, record in got.items():
        assert record.stats["cur_amax"] == pytest.approx(want[place].stats["cur_amax"], 1e-5)
        assert record.count == want[place].count


def test_the_example_turns_it_on_for_the_trainer(tmp_path):
    example = pathlib.Path(__file__).parents[2] / "examples" / "maxtext_train.py"
    command = [sys.executable, example, *arguments("", tmp_path / "out")]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[-3000:]
    run = fd.load_run(tmp_path / "run")
    assert {record.step for record in run} == {0, 2} and len(run) == 2 * 45
