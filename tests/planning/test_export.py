"""A tiny Llama, ported with renamed, transposed, stacked and tied weights, and served again."""

import dataclasses
import functools
import json
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import normal
from safetensors.numpy import save_file

import fp8debug as fd
from fp8debug.checkpoints import values, writing
from fp8debug.checkpoints.folders import open_checkpoint
from fp8debug.checkpoints.pairing import contents_of
from fp8debug.cli import main
from fp8debug.planning.calibration import Calibration, Prescription
from fp8debug.planning.calls import Calls

WIDTH, HEAD, WORDS, BLOCKS = 64, 16, 64, 2
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": WORDS,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": BLOCKS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}
MODULES = {k: f"self_attn.{k}_proj" for k in "qkvo"}
MODULES |= {k: f"mlp.{k}_proj" for k in ("gate", "up", "down")}
NORMS = {"first": "input_layernorm", "second": "post_attention_layernorm"}
BATCHES = [(ids,) for ids in np.random.default_rng(0).integers(WORDS, size=(4, 4, 16))]
UNSEEN = np.random.default_rng(1).integers(WORDS, size=(4, 16))
INT4 = fd.recipe("int4_weights", block=(1, 32))


def original():
    """Its channels differ in size, so that smoothing has something to do."""
    found = {"model.embed_tokens.weight": normal(0, WORDS, WIDTH) / 4 + normal(1, 1, WIDTH) / 8}
    found["model.norm.weight"] = np.exp(normal(2, WIDTH) / 2)
    for seed, (i, name) in enumerate((i, k) for i in range(BLOCKS) for k in MODULES | NORMS):
        rows = WIDTH // 2 if name in "kv" else WIDTH
        gains = np.exp(normal(100 + seed, rows) * 0.7)
        value = gains if name in NORMS else normal(10 + seed, rows, WIDTH) * gains[:, None] / 20
        found[f"model.layers.{i}.{(MODULES | NORMS)[name]}.weight"] = value
    return found


def ported(tensors):
    def stack(module, part):
        each = [tensors.get(f"model.layers.{i}.{module}.{part}") for i in range(BLOCKS)]
        return None if each[0] is None else np.float32([x.T for x in each])

    blocks = {name: stack(module, "weight") for name, module in (MODULES | NORMS).items()}
    blocks |= {f"{name}_bias": stack(module, "bias") for name, module in MODULES.items()}
    outer = {"table": "model.embed_tokens", "last": "model.norm", "head": "lm_head"}
    outer = {
        k: np.float32(tensors[f"{v}.weight"]) for k, v in outer.items() if f"{v}.weight" in tensors
    }
    return outer | {"blocks": blocks}


@jax.jit
def logits(params, ids):
    norm = lambda x, gain: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain
    angles = np.outer(np.arange(ids.shape[1]), 1e4 ** -np.linspace(0, 1, HEAD // 2, False))
    cos, sin = np.float32([np.cos(angles), np.sin(angles)])[:, None, :, None]

    def turned(x):
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def block(x, p):
        linear = lambda x, k: x @ p[k] + (0 if p[f"{k}_bias"] is None else p[f"{k}_bias"])
        h = norm(x, p["first"])
        q, k, v = (linear(h, name).reshape(*ids.shape, -1, HEAD) for name in "qkv")
        mixed = jax.nn.dot_product_attention(turned(q), turned(k), v, is_causal=True)
        x += linear(mixed.reshape(x.shape), "o")
        h = norm(x, p["second"])
        return x + linear(jax.nn.silu(linear(h, "gate")) * linear(h, "up"), "down"), None

    x = jax.lax.scan(block, jnp.asarray(params["table"])[ids], params["blocks"])[0]
    return norm(x, params["last"]) @ params.get("head", params["table"]).T


@jax.jit
def loss(params, ids):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits(params, ids)), ids[..., None], -1).mean()


PARAMS = ported(original())


def saved(folder, tensors=None, **config):
    """In two shards, with a file of the tokenizer and weights in another format."""
    folder.mkdir()
    tensors = tensors or original()
    files = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: x for name, x in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": files})
    )
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    (folder / "merges.txt").write_text("a b")
    (folder / "pytorch_model.bin").write_text("")
    return folder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("export") / "source")


def planned(recipe, params=PARAMS, **options):
    options = {"recipes": [recipe], "max_bits": 32, "pin": {".": recipe}} | options
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The calibration set is noisy")
        return fd.plan(loss, params, batches=BATCHES, **options)


@functools.cache
def remedied(source):
    pin = {".": INT4, "blocks/(q|down)@1": None}  # A norm then feeds one that is not quantized.
    every = ["centering", "smoothing", "rotation", "scale_search", "gptq"]
    return planned(INT4, pin=pin, remedies=every, target=source)


def decoded(folder):
    """By the reader of `scan`, which is held to compressed-tensors' own files."""
    (model,) = open_checkpoint(folder).models
    return {w.key: np.asarray(values.load(w)[:]) for w in contents_of(model).weights}


def off(served, plan, params=PARAMS):
    """From the plan's logits, as a share of how far those are from the original's."""
    wanted = fd.collect(logits, plan.config)(params, UNSEEN)[0]
    return np.linalg.norm(served - wanted) / np.linalg.norm(wanted - logits(params, UNSEEN))


def test_the_checkpoint_is_the_planned_model(source, tmp_path):
    remedied(source).save(tmp_path / "plan")
    plan = fd.load_plan(tmp_path / "plan")
    assert plan.remedies["blocks/o@0"] == ("centering", "smoothing", "scale_search", "gptq")
    assert plan.remedies["table"] == ("smoothing", "scale_search", "gptq")
    plan.export(PARAMS, source, folder := tmp_path / "new" / "served")
    assert off(logits(ported(decoded(folder)), UNSEEN), plan) < 1e-3

    shards = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
    files = ["config.json", "merges.txt", *shards, "model.safetensors.index.json"]
    assert sorted(path.name for path in folder.iterdir()) == files
    config = json.loads((folder / "config.json").read_text())
    assert [config[k] for k in ("attention_bias", "mlp_bias", "tie_word_embeddings")] == [1, 1, 0]
    kept = ["model.layers.1.mlp.down_proj", "model.layers.1.self_attn.q_proj"]
    assert config["quantization_config"]["ignore"] == kept
    (model,) = open_checkpoint(folder).models
    is_counted = lambda name: name.endswith(("_packed", "_scale", "_proj.weight"))
    stored = sum(t.read().nbytes for name, t in model.tensors.items() if is_counted(name))
    assert stored == plan.weight_bytes


def test_scan_finds_no_fault_in_an_export(source, tmp_path, capsys):
    """The tied head has the table for its original, and no original has centering's biases."""
    tensors = original() | {
        f"model.layers.{i}.{module}.bias": np.zeros(WIDTH // 2 if k in "kv" else WIDTH, "f")
        for i in range(BLOCKS)
        for k, module in [*MODULES.items()][:4]
    }
    biased = saved(tmp_path / "biased", tensors, attention_bias=True)
    cache = fd.recipe("fp8_per_channel", fixed_range=448)
    layers = tuple(dataclasses.replace(layer, recipe=None) for layer in remedied(source).layers)
    only_cache = dataclasses.replace(remedied(source), layers=layers, fitted={}, kv_cache=cache)
    for i, (plan, biases) in enumerate([(remedied(source), 13), (only_cache, 0)]):
        plan.export(PARAMS, biased, folder := tmp_path / str(i))
        main(["scan", str(folder), "--against", str(biased), "--json"])
        found = json.loads(capsys.readouterr().out)
        assert found["findings"] == []
        assert ["fitted" in item["reason"] for item in found["left_out"]] == [True] * biases


def test_int8_loses_no_digits_to_a_bfloat16_source(tmp_path):
    tensors = {name: x.astype(jnp.bfloat16) for name, x in original().items()}
    source, params = saved(tmp_path / "source", tensors), ported(tensors)
    recipe = fd.recipe("int8_weights", block=(1, 32))
    plan = planned(recipe, params, target=source, remedies=["centering", "smoothing"])
    plan.export(params, source, tmp_path / "served")
    assert off(logits(ported(decoded(tmp_path / "served")), UNSEEN), plan, params) < 0.1
    assert plan.weight_bytes == (WORDS * WIDTH + BLOCKS * 6 * WIDTH**2) * (32 + 4) // 32


def test_gptq_lets_the_errors_of_outputs_cancel():
    """The logits read 4 mixtures of the 60 outputs, so only those must stay right."""
    w, mix, x = normal(0, 64, 60), normal(1, 60, 4) / 100, normal(2, 512, 64)
    fn, data = lambda w, x: ((x @ w)[..., None] * mix[None]).sum(1), {"batch": (x,)}
    calls = Calls.of(fn, w, data, loss=Calls.of(lambda *args: fn(*args).sum(), w, data))

    def error(weighs):
        ((own,),) = Calibration(calls, weighs=weighs).fit([Prescription(INT4, [["gptq"]])])
        nudges, search = own.stages
        codes = search.codes(nudges.nudged(w[None]))[0]
        return np.linalg.norm((codes * search.scales[0].repeat(32, 0) - w) @ mix)

    assert error(weighs=True) < 0.75 * error(weighs=False)


def test_with_logits_a_token_counts_by_its_gradient():
    """Half of the rows reach no logit, so their offset is no part of the mean."""
    x, counts = normal(0, 8, 4) + np.float32([[5]] * 4 + [[-3]] * 4), np.float32([1] * 4 + [0] * 4)
    fn = lambda w, x: x @ w * counts[:, None]
    w, data = np.zeros((4, 2), "f"), {"batch": (x,)}
    calls = Calls.of(fn, w, data, loss=Calls.of(lambda *args: fn(*args).sum(), w, data))
    (seen,) = Calibration(calls, weighs=True).evidence.values()
    assert (x[:4].min(0) <= seen.mean).all() and (seen.mean <= x[:4].max(0)).all()
    assert (seen.low == x.min(0)).all()


def test_nothing_is_written_over_or_left_half_done(source, tmp_path, monkeypatch):
    plan = remedied(source)
    for folder in (source, source / "inside", source / ".." / "source"):
        with pytest.raises(ValueError, match="is the source, or lies in it"):
            plan.export(PARAMS, source, folder)
    with pytest.raises(FileExistsError, match="not an empty folder"):
        plan.export(PARAMS, source, source.parent)
    with pytest.raises(FileNotFoundError, match="not a Hugging Face folder"):
        plan.export(PARAMS, tmp_path, tmp_path / "served")

    def full_disk(*_):
        raise OSError("No space left")

    monkeypatch.setattr(writing.shutil, "copyfile", full_disk)
    with pytest.raises(OSError, match="No space"):
        plan.export(PARAMS, source, tmp_path / "served")
    assert not any(tmp_path.iterdir())


def with_stages(plan, layer, change):
    own = plan.fitted[layer]
    stages = tuple(map(change, own.stages))
    fitted = {**plan.fitted, layer: dataclasses.replace(own, stages=stages)}
    return dataclasses.replace(plan, fitted=fitted)


def test_what_would_be_another_model_is_refused(source, tmp_path):
    plan, tensors, name = remedied(source), original(), "model.layers.1.self_attn.k_proj.weight"

    def refusal(plan=plan, params=PARAMS, tensors=None, **config):
        other = saved(tmp_path / str(len([*tmp_path.iterdir()])), tensors, **config)
        with pytest.raises(ValueError) as caught:
            plan.export(params, other, tmp_path / "served")
        assert not (tmp_path / "served").exists()
        return str(caught.value)

    assert "the values of 'last'" in refusal(params=PARAMS | {"last": PARAMS["last"] * 1.001})
    turned = tensors | {name: tensors[name][::-1].copy()}
    assert "'blocks/k@1' cannot be written in int4_weights: no one" in refusal(tensors=turned)
    assert "can have no bias" in refusal(model_type="mistral")
    assert "head from the embedding table" in refusal(model_type="gemma")
    assert "a loader may rename or fuse it" in refusal(model_type="other")
    for old, new in [("model.", ""), ("mlp.up_proj", "mlp.gate"), ("mlp.", "mlp.experts.0.")]:
        renamed = {name.replace(old, new): x for name, x in tensors.items()}
        assert "a loader may rename or fuse it" in refusal(tensors=renamed)
    assert "quantized already" in refusal(quantization_config={"quant_method": "awq"})
    ramp = np.linspace(1, 2, WIDTH, dtype="f")
    tilted = lambda s: type(s)(s.factors * ramp) if s.name == "smoothing" else s
    assert "heads that share a row" in refusal(with_stages(plan, "blocks/o@0", tilted))
    assert "the same input, and other factors" in refusal(with_stages(plan, "blocks/k@0", tilted))
    cached = dataclasses.replace(plan, kv_cache=fd.recipe("fp8_per_channel", fixed_range=448))
    assert "what the KV cache rounds" in refusal(cached)
    training = dataclasses.replace(plan, definitions={INT4.name: fd.recipe("nvfp4")}, fitted={})
    assert "Use a serving recipe" in refusal(training)


def test_a_target_refuses_what_it_cannot_hold_before_any_work(source):
    with pytest.raises(ValueError, match="cannot hold fp8_current_scaling"):
        planned("fp8_current_scaling", target=source)
    with pytest.raises(ValueError, match="blocks of 128 do not divide 64 inputs"):
        planned("int4_weights", target=source)
    with pytest.raises(ValueError, match="servers have E4M3 under a fixed scale"):
        planned(INT4, target=source, kv_cache="int8_per_channel")
    with pytest.raises(ValueError, match="No layer has a weight of"):
        planned(INT4, jax.tree.map(np.negative, PARAMS), target=source)


def served(folder):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    pytest.importorskip("compressed_tensors")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report

    def widen(layer, _):  # The first call decompresses some formats to bfloat16.
        layer.weight.data = layer.weight.data.float()

    for layer in (m for m in model.modules() if isinstance(m, torch.nn.Linear)):
        layer.register_forward_pre_hook(widen)
    with torch.no_grad():
        return model(torch.from_numpy(UNSEEN)).logits.numpy()


@pytest.mark.slow
def test_transformers_loads_the_remedies(source, tmp_path):
    np.testing.assert_allclose(served(source), logits(PARAMS, UNSEEN), atol=1e-3)
    remedied(source).export(PARAMS, source, tmp_path)
    assert off(served(tmp_path), remedied(source)) < 1e-3


@pytest.mark.slow
def test_transformers_finds_the_layers_that_it_renames(source, tmp_path):
    """Gemma 3 with its vision tower. Only the names matter here, so the plan is the Llama's."""
    transformers = pytest.importorskip("transformers")
    text = {k: v for k, v in CONFIG.items() if k not in ("architectures", "model_type")}
    vision = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 16}
    config = transformers.Gemma3Config(
        text_config=text | {"head_dim": HEAD}, vision_config=vision, mm_tokens_per_image=1
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    for name, x in original().items():
        model.model.language_model.get_parameter(name.removeprefix("model.")).data.numpy()[:] = x
    model.save_pretrained(gemma := tmp_path / "gemma")
    plan = remedied(source)
    kept = (
        dataclasses.replace(k, recipe=k.recipe if "up" in k.name else None) for k in plan.layers
    )
    plan = dataclasses.replace(plan, layers=tuple(kept), fitted={})
    plan.export(PARAMS, gemma, tmp_path / "served")
    exact = served(gemma)
    assert 0 < np.linalg.norm(served(tmp_path / "served") - exact) < 0.2 * np.linalg.norm(exact)


MIXES = {
    "weights": {
        "[qk]@": fd.recipe("int8_weights", block=(1, 32), asymmetric=True),
        "v@": "fp8_weights",
        "o@": fd.recipe("int4_weights", block=(1, 32), asymmetric=True),
        "(gate|up)@": "nvfp4_weights",
        "down@": "mxfp4_weights",
    },
    "activations": {
        "q@": "fp8_per_channel",
        "k@": "int8_per_channel",
        "v@": fd.recipe("fp8_per_channel", fixed_range={"activation": 4}),
        "o@": "mxfp8",
        "(gate|up)@": "mxfp4_serving",
        "down@1": "nvfp4_serving",  # The last, since it is decompressed to bfloat16.
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("mix", MIXES)
def test_transformers_rounds_each_recipe_as_the_plan_does(mix, source, tmp_path):
    cache = fd.recipe("fp8_per_channel", fixed_range=3) if mix == "activations" else None
    plan = planned("mxfp8", pin={".": None} | MIXES[mix], kv_cache=cache)
    plan.export(PARAMS, source, tmp_path)
    # A last bit decides the code of a negative amax, and later roundings magnify that.
    assert off(served(tmp_path), plan) < (0.03 if mix == "weights" else 0.1)


@pytest.mark.slow
def test_nvfp4_takes_smoothing_into_coded_scales_under_one_tensor_scale(tmp_path):
    tensors = {name: x.astype(jnp.bfloat16) for name, x in original().items()}
    source, params = saved(tmp_path / "source", tensors), ported(tensors)
    options = {"pin": None, "cost": "bytes", "max_bits": 5.6, "remedies": ["smoothing", "gptq"]}
    plan = planned("nvfp4_weights", params, target=source, **options)
    assert plan.recipes["table"] is None and "smoothing" in plan.remedies["blocks/down@0"]
    assert plan.weight_bytes == 2 * WORDS * WIDTH + BLOCKS * (6 * WIDTH**2 * 9 // 16 + 7 * 4)
    plan.export(params, source, folder := tmp_path / "served")
    assert off(served(folder), plan, params) < 0.1  # It is decompressed to bfloat16.
    wide = saved(tmp_path / "wide", {name: np.float32(x) for name, x in tensors.items()})
    plan.export(params, wide, exact := tmp_path / "exact")
    assert off(logits(ported(decoded(exact)), UNSEEN), plan, params) < 1e-3
    tensors = open_checkpoint(folder).models[0].tensors
    name = "model.layers.0.self_attn.{}_proj.weight_global_scale"
    assert len({tensors[name.format(k)].read().item() for k in "qkv"}) == 1
    apart = dataclasses.replace(plan, fitted={})
    with pytest.raises(ValueError, match="another tensor scale than a layer with the same input"):
        apart.export(params, source, tmp_path / "apart")
