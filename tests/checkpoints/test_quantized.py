import functools
import json
import pathlib
import re
import tracemalloc

import numpy as np
import pytest
from checkpoints import quantizers as q

MADE = pathlib.Path(__file__).parent / "compressed_tensors"
# Each layout, and the suffix of its innermost scale.
SCALE = {
    q.deepseek: "_scale_inv",
    q.deepseek_e8m0: "_scale_inv",
    q.fp8_by_row: "_scale",
    q.fp8_by_tensor: "_scale",
    q.modelopt: "_scale",
    q.compressed_nvfp4: "_scale",
    q.int8_by_row: "_scale",
    q.gpt_oss: ".scales",
    q.gpt_oss_hub: "_scales",
}
every_layout = pytest.mark.parametrize("layout", SCALE)
NAME = "layers.0.experts.{}.up.weight"


def weights(seed=0, shape=(160, 192)):
    return np.random.default_rng(seed).normal(0, 0.02, shape).astype(np.float32)


def named(name, parts):
    return {name + suffix: x for suffix, x in parts.items()}


@pytest.fixture
def experts(tmp_path):
    """Writes three experts, the middle one after `harm`, and their originals."""

    def write(layout, harm=lambda parts: None, name=NAME, beside=()):
        originals = {name.format(i): weights(i) for i in range(3)}
        tensors = dict(beside)
        for i, (key, w) in enumerate(originals.items()):
            parts, _ = layout(w)
            if i == 1:
                harm(parts)
            tensors |= named(key, parts)
        q.save(tmp_path / "original.safetensors", originals)
        return q.save(tmp_path / "model.safetensors", tensors)

    return write


@pytest.fixture
def finding(scan):
    """The kind and cause of the only finding, which must name the middle expert or layer."""

    def finding(path, *options):
        (found,) = scan(path, "--json", "--recipes", *options)["findings"]
        assert ".1." in found["tensor"]
        return f"{found['kind']}: {found['cause']}"

    return finding


def put(suffix, value, where=0):
    def harm(parts):
        parts[suffix].reshape(-1)[where] = value

    return harm


def change(suffix, function):
    def harm(parts):
        parts[suffix] = np.asarray(function(parts[suffix])).astype(parts[suffix].dtype)

    return harm


@every_layout
@pytest.mark.parametrize("shape", [(160, 192), (3, 32, 64), (288, 256)], ids=str)
def test_values_and_errors_equal_a_float64_reference(scan, tmp_path, layout, shape):
    w = weights(1, shape) * np.float32(2) ** np.random.default_rng(2).integers(-2, 2, shape[-1])
    w = w.astype(np.float32)
    parts, values = layout(w)
    path = q.save(tmp_path / "q.safetensors", named("up.weight", parts))
    original = q.save(tmp_path / "o.safetensors", {"up.weight": w})
    found = scan(path, "--json", "--against", original, status=0)
    (row,) = found["tensors"]
    assert not found["skipped"] and len(row["scales"]) == len(parts) - 1
    assert (row["size"], row["amax"]) == (w.size, pytest.approx(abs(values).max()))
    mse = np.mean((values - w) ** 2)
    assert row["error"] == pytest.approx(
        {
            "sqnr_db": 10 * np.log10(np.mean(np.float64(w) ** 2) / mse),
            "mse": mse,
            "max_error": abs(values - w).max(),
            "gain": np.sum(values * w) / np.sum(np.float64(w) ** 2),
        },
        rel=1e-4,
    )


@every_layout
@pytest.mark.parametrize("draw", ["uniform", "normal", "laplace", "standard_t"])
def test_sound_weights_of_any_distribution_give_no_finding(scan, tmp_path, layout, draw):
    arguments = {"uniform": (-1, 1), "standard_t": (3,)}.get(draw, ())
    w = np.float32(getattr(np.random.default_rng(0), draw)(*arguments, size=(160, 192)) / 65)
    path = q.save(tmp_path / "q.safetensors", named("up.weight", layout(w)[0]))
    scan(path, status=0)
    scan(path, "--against", q.save(tmp_path / "o.safetensors", {"up.weight": w}), status=0)


def test_a_file_that_compressed_tensors_wrote(scan):
    assert "All fit float16" in scan(MADE / "quantized", "--all", status=0)
    against = MADE / "decompressed.safetensors"
    found = scan(MADE / "quantized", "--json", "--against", against, status=0)["tensors"]
    assert {row["name"]: (row["layout"].split()[1], row["block"]) for row in found} == {
        "fp8.weight": ("FP8", [12, 64]),
        "fp8_dynamic.weight": ("FP8", [1, 64]),
        "fp8_block.weight": ("FP8", [8, 32]),
        "mxfp8.weight": ("MXFP8", [1, 32]),
        "nvfp4.weight_packed": ("NVFP4", [1, 16]),
        "mxfp4.weight_packed": ("MXFP4", [1, 32]),
    }
    for row in found:  # The package decompresses in bfloat16.
        assert row["error"]["max_error"] <= row["amax"] * 2**-7
    against = MADE / "original.safetensors"
    found = scan(MADE / "quantized", "--json", "--against", against, status=0)["tensors"]
    errors = [row["error"]["sqnr_db"] for row in found]
    assert errors == sorted(errors) and 18 < errors[0] < errors[-1] < 33


@every_layout
def test_a_missing_scale(experts, finding, layout):
    said = finding(experts(layout, lambda parts: parts.pop(SCALE[layout])))
    assert said.startswith("missing_scale: its scale is missing")


@every_layout
def test_a_misshapen_scale(experts, finding, layout):
    harm = change(SCALE[layout], lambda scales: np.stack([scales] * 3))
    assert "has shape [3" in (said := finding(experts(layout, harm)))
    assert said.startswith("misshapen_scale")


@every_layout
def test_a_scale_whose_weight_is_missing(scan, experts, layout):
    found = scan(experts(layout, lambda parts: parts.pop(next(iter(parts)))))["findings"]
    assert {(".1." in f["tensor"], f["kind"]) for f in found} == {(True, "missing_weight")}


@pytest.mark.parametrize(
    ("layout", "harm", "cause"),
    [
        (
            q.deepseek,
            put("_scale_inv", np.nan),
            "1 of 4 places (first at [0, 0]), which spoils 16,384",
        ),
        (q.deepseek, put("_scale_inv", 0, 3), "(first at [1, 1]), which erases 2,048 weights"),
        (q.fp8_by_row, put("_scale", -1e-4), "negative in 1 of 160 places"),
        (q.fp8_by_tensor, put("_scale", np.inf), "weight_scale is Inf, which spoils 30,720"),
        (q.fp8_by_tensor, put("_scale", 1), "weight_scale is 1, as if never set"),
        (q.fp8_by_row, put("", np.nan), "1 of 30,720 are NaN"),
        (q.modelopt, put("_scale", np.nan), "which spoils 16 weights"),
        (q.modelopt, put("_scale_2", 0), "weight_scale_2 is zero, which erases 30,720"),
        (q.modelopt, lambda parts: parts.pop("_scale_2"), "missing (weight_scale_2)"),
        (q.modelopt, change("_scale_2", lambda s: [s, s]), "should be one number"),
        (q.compressed_nvfp4, put("_global_scale", np.inf), "weight_global_scale is Inf"),
        (q.gpt_oss, put(".scales", 255), "scales is NaN in 1 of 960 places"),
        (q.gpt_oss_hub, put("_scales", 0), "which erases 32 weights"),
        (q.deepseek, change("_scale_inv", np.reciprocal), "weight_scale_inv looks inverted"),
        (q.fp8_by_row, put("_scale", 5e3), "weight_scale looks inverted"),
        (q.modelopt, change("_scale_2", np.reciprocal), "weight_scale_2 looks inverted"),
        (q.compressed_nvfp4, change("_global_scale", np.reciprocal), "global_scale looks inverted"),
        (q.gpt_oss, change(".scales", lambda s: 254 - s), "scales looks inverted"),
        (q.modelopt, change("_scale_2", lambda s: 6 * s), "times larger than its sibling experts"),
        (q.modelopt, put("", 0, slice(8, 16)), "dead_blocks: dead (all zeros) under an ordinary"),
        (q.fp8_by_row, put("", 0, slice(192)), "1 of 160 blocks (first at [0, 0])"),
        (q.fp8_by_tensor, put("", 0, slice(None)), "100% of the blocks are dead"),
        (q.fp8_by_row, put("", 448, slice(100)), "saturated: 1 of 160 blocks"),
        (q.modelopt, put("", 0x7F, slice(400)), "saturated: 50 of 1,920 blocks"),
        (q.modelopt, put("", 0x7F, slice(None, None, 2)), "at ±6"),
    ],
)
def test_each_harm_is_named_by_its_cause(experts, finding, layout, harm, cause):
    assert cause in finding(experts(layout, harm), "--dtype", "bfloat16")


@pytest.mark.parametrize("placeholder", [0, 1, 2**-7, 1e-4 / 448])
def test_a_block_that_was_zero_before_is_no_fault(scan, experts, placeholder):
    def prune(parts):
        parts[""][3], parts["_scale"][3] = 0, placeholder

    assert "All zeros: 1 block." in scan(experts(q.fp8_by_row, prune), "--all", status=0)


def test_layers_may_differ_more_than_experts(scan, experts, finding):
    times = lambda factor: change("_scale", lambda scale: scale * factor)
    scan(experts(q.fp8_by_tensor, times(6), "layers.{}.up.weight"), status=0)
    said = finding(experts(q.fp8_by_tensor, times(1 / 40), "layers.{}.up.weight"))
    assert "times smaller than its sibling layers" in said


def test_an_expert_that_was_left_unquantized(scan, experts, finding):
    def keep(parts):
        parts.clear()
        parts[""] = weights(1)

    assert "it is float32 [160, 192], and its sibling" in finding(experts(q.modelopt, keep))
    scan(experts(q.modelopt, keep, "layers.{}.up.weight"), status=0)


def test_an_expert_of_a_stack(scan, tmp_path):
    w = weights(0, (4, 32, 64)) * np.float32([1, 1, 20, 1])[:, None, None]
    said = scan(q.save(tmp_path / "m.safetensors", named("up", q.gpt_oss(w)[0])), "--all")
    ratio = re.search(r"up.blocks: expert 2 is (\S+) times larger", said)[1]
    assert float(ratio) == pytest.approx(20, rel=0.1)


@pytest.mark.parametrize(
    ("value", "cause"),
    [(None, "input_scale is missing"), (0, "input_scale is zero"), (500, "looks inverted")],
)
def test_input_scales(experts, finding, value, cause):
    scales = {f"layers.0.experts.{i}.up.input_scale": s for i, s in enumerate([2e-3, value, 3e-3])}
    beside = {name: np.array(s, np.float32) for name, s in scales.items() if s is not None}
    assert cause in finding(experts(q.modelopt, beside=beside))


def test_a_scale_is_never_judged_as_a_weight(scan, experts, finding, tmp_path):
    large = {"layers.1.k_scale": np.float32([1e6]), "norm.scale": np.float32([-2, 0])}
    found = scan(experts(q.compressed_nvfp4, beside=large), status=0)
    assert [row["name"] for row in found["tensors"] if "scale" in row["name"]] == ["norm.scale"]
    zero = {"layers.1.k_scale": np.float32([0])}
    assert "k_scale is zero" in finding(experts(q.compressed_nvfp4, beside=zero))
    scan(q.save(tmp_path / "learnt.safetensors", zero), status=0)


def test_codes_that_lost_every_scale(scan, tmp_path):
    parts, path = q.deepseek(weights())[0], tmp_path / "m.safetensors"
    assert "its scale is missing" in scan(q.save(path, {"up.weight": parts[""]}), "--all")
    widened = named("up.weight", parts | {"": parts[""].astype(q.BF16)})
    assert "widened without their scale" in scan(q.save(path, widened), "--recipes")
    cast = q.save(path, {"up.weight": weights().astype(q.E4M3)})
    assert "FP8 with no scale, taken as stored: 1" in scan(cast, "--all", status=0)


@pytest.mark.parametrize(
    "parts",
    [
        {"_packed": np.ones((8, 8), np.int32), "_scale": np.ones((8, 1), q.BF16)},
        {"": np.ones((8, 8), np.int8), "_scale": np.ones((3, 8), q.BF16)},
        {"": np.ones((8, 8), np.int8)},
        {"": np.ones((8, 8), np.uint8), "_scale": np.ones((8, 1), np.float32)},
        {"": np.ones((8, 1), np.uint8), ".absmax": np.ones(1, np.float32)},
        q.fp8_by_row(weights())[0] | {"_zero_point": np.ones((160, 1), q.E4M3)},
    ],
)
def test_an_unknown_layout_is_left_out(scan, tmp_path, parts):
    tensors = named("up.weight", parts) | {"norm": np.ones(2, np.float32)}
    found = scan(q.save(tmp_path / "m.safetensors", tensors), status=2)
    assert [item["name"] for item in found["left_out"]] == ["up.weight" + next(iter(parts))]
    assert [row["name"] for row in found["tensors"] if row["amax"]] == ["norm"]


def test_the_config_states_the_blocks_and_the_input_scales(scan, experts, tmp_path):
    path, config = experts(functools.partial(q.deepseek, side=64)), tmp_path / "config.json"
    assert "needs [2, 2] for blocks of 128x128" in scan(path, "--all")
    stated = {"quant_method": "fp8", "weight_block_size": [64, 64]}
    config.write_text(json.dumps({"quantization_config": stated}), "utf-16")
    assert {tuple(row["block"]) for row in scan(path, status=0)["tensors"]} == {(64, 64)}
    config.write_text(json.dumps({"quantization_config": stated | {"activation_scheme": "static"}}))
    assert scan(path, "--all").count("activation_scale is missing") == 3
    config.write_text(json.dumps({"quantization_config": {"weight_block_size": [0, 64]}}))
    assert "config.json is not as its writers make it" in scan(path, status=2)
    config.write_text(json.dumps({"quantization_config": {"weight_block_size": [np.inf, 64]}}))
    assert "weight_block_size gives a block of inf" in scan(path, status=2)
    config.write_text("{")
    assert "config.json is not valid JSON" in scan(path, status=2)


def test_a_scale_in_another_shard(scan, tmp_path):
    for number, item in enumerate(named("up.weight", q.deepseek(weights())[0]).items(), 1):
        q.save(tmp_path / f"model-{number}-of-2.safetensors", dict([item]))
    scan(tmp_path, status=0)
    assert "one shard of several" in scan(tmp_path / "model-1-of-2.safetensors", "--all")


@pytest.mark.parametrize(
    ("layout", "harm", "cause"),
    [
        (q.deepseek, change("_scale_inv", lambda s: 2 * s), "it is 2 times the original"),
        (q.fp8_by_row, change("_scale", lambda s: 1.06 * np.float32(s)), "1.06 times the original"),
        (q.modelopt, change("", lambda codes: codes << 4 | codes >> 4), "high nibble first, and"),
        (q.modelopt, change("_scale", lambda s: s.T.reshape(s.shape)), "% of it is wrong"),
        (q.gpt_oss, lambda parts: parts.update(q.gpt_oss(weights(2))[0]), "another tensor"),
        (q.gpt_oss, put(".scales", 122, 7), "but 0.10% of it is wrong, from [1, 32] on"),
    ],
)
def test_the_original_shows_a_weight_that_looks_sane(scan, experts, finding, layout, harm, cause):
    path = experts(layout, harm)
    scan(path, status=0)
    original = path.with_name("original.safetensors")
    assert cause in finding(path, "--against", original)
    assert ".1." in scan(path, "--json", "--against", original)["tensors"][0]["name"]


@pytest.mark.parametrize("layout", [q.int4, q.modelopt, q.fp8_by_row])
def test_weights_that_gptq_moved_may_have_a_few_wild_blocks(scan, tmp_path, layout):
    def passes(w):
        path = q.save(tmp_path / "q.safetensors", named("up.weight", layout(w)[0]))
        return scan(path, "--json", "--against", original, status=None)["ok"]

    original = q.save(tmp_path / "o.safetensors", {"up.weight": (w := weights())})
    wild, wilder, many = (np.zeros_like(w) for _ in range(3))
    wild[7, :32], wilder[7, :32], many[:24, :32] = 0.04, 0.4, 0.04
    moved = w + weights(1) * (0.03 if layout is q.fp8_by_row else 0.1)
    assert passes(moved + wild) and not passes(w + wild)
    assert not passes(moved + wilder) and not passes(moved + many)


def test_the_original_clears_a_weight_that_only_looks_wrong(scan, tmp_path):
    w = np.sign(weights())
    path = q.save(tmp_path / "q.safetensors", named("up.weight", q.deepseek(w)[0]))
    assert "saturated" in scan(path, "--all")
    original = q.save(tmp_path / "o.safetensors", {"up.weight": w})
    assert "All agree with the original" in scan(path, "--against", original, status=0)


def test_an_original_that_is_itself_quantized(scan, tmp_path):
    parts, values = q.deepseek(weights())
    again, twice = q.modelopt(values)
    original = q.save(tmp_path / "fp8.safetensors", named("up.weight", parts))
    path = q.save(tmp_path / "fp4.safetensors", named("up.weight", again))
    (row,) = scan(path, "--json", "--against", original, status=0)["tensors"]
    assert row["error"]["mse"] == pytest.approx(np.mean((twice - values) ** 2), rel=1e-4)


def test_tensors_that_cannot_be_compared(scan, tmp_path):
    x = np.float32([1, 2])
    ours = {"same": x, "new": x, "longer": x, "nan": x, "changed": x, "empty": x[:0]}
    theirs = {"same": x, "lost": x, "longer": x[:1], "nan": x * np.nan, "changed": x + 1}
    path = q.save(tmp_path / "q.safetensors", ours)
    original = q.save(tmp_path / "o.safetensors", theirs | {"empty": x[:0]})
    found = scan(path, "--json", "--against", original)
    kinds = {item["tensor"]: item["kind"] for item in found["findings"]}
    assert kinds == {"longer": "differs", "changed": "differs", "lost": "missing_weight"}
    assert {item["name"] for item in found["left_out"]} == {"new", "nan"}
    assert "No weight of" in scan(path, "--against", q.save(original, {"other": x}), status=2)


def test_a_quantized_weight_is_never_widened_whole(scan, tmp_path):
    parts = {"": np.ones((2048, 2048), q.E4M3), "_scale_inv": np.ones((16, 16), np.float32)}
    path = q.save(tmp_path / "m.safetensors", named("a.weight", parts) | named("b.weight", parts))
    scan(path, status=0)
    tracemalloc.start()
    scan(path, "--against", path, status=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 2 * parts[""].nbytes <= peak < 3.5 * parts[""].nbytes


def test_the_two_checkpoints_the_wrong_way_round(scan):
    quantized, original = MADE / "quantized", MADE / "original.safetensors"
    assert "wrong way round" in scan(original, "--against", quantized)
    assert "wrong way round" not in scan(quantized, "--against", original, status=0)
