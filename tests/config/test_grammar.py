import json

import jax.numpy as jnp
import pytest
from golden import MANIFEST

import fp8debug as fd

LOG = "LogTensorStats: {enabled: true, tensors: activation, stats: max}"
by_id = lambda case: case["id"]


def feature(name, keys):
    return f"{name}: {{enabled: true, {keys}}}"


def decisions(config):
    """The last rule for each operand of each GEMM."""
    return {(g, t): r for r in config.rules for g in r.gemms for t in r.tensors}


@pytest.mark.parametrize("case", MANIFEST["schedules"], ids=by_id)
def test_schedules(load_features, case):
    keys = {"enabled": True, "tensors": "weight", "stats": "max", **case["config"]}
    (rule,) = load_features(f"LogTensorStats: {json.dumps(keys)}").rules
    assert [t for t in range(case["horizon"]) if rule.schedule.is_active(t)] == case["steps"]


@pytest.mark.parametrize("case", MANIFEST["layer_matches"], ids=by_id)
@pytest.mark.parametrize("separator", "./")
def test_layer_matches(load_features, case, separator):
    (rule,) = load_features(LOG, layers=json.dumps(case["layers"])).rules
    names = [name.replace(".", separator) for name in case["names"]]
    assert [rule.selects([name]) for name in names] == case["matches"]


def test_a_scanned_index_is_a_layer_number_and_a_repeated_use_is_not(load_features):
    (rule,) = load_features(LOG, layers="{layer_numbers: 1}").rules
    assert rule.selects(["blocks/up", "blocks/up@1"])
    assert not rule.selects(["blocks/up", "blocks/up@2"])
    assert not rule.selects(["proj", "proj#1"])


def test_struct_entries_override_the_feature_and_all_apply(load_features):
    entries = "{tensor: weight, freq: 5}, {tensor: weight, stats: min}"
    keys = f"stats: max, freq: 2, tensors: output, tensors_struct: [{entries}]"
    rules = load_features(feature("LogTensorStats", keys)).rules
    assert [(r.tensors, r.stats, r.freq) for r in rules] == [
        (("weight",), ("max",), 5),
        (("weight",), ("min",), 2),
    ]


def test_a_gemm_entry_has_its_own_tensors_or_falls_back_on_the_features(load_features):
    keys = (
        "quant_format: MXFP8E5M2, tensors_struct: [{tensor: weight}], "
        "gemms_struct: [{gemm: fprop, tensors: activation, quant_format: FP8E4M3}, {gemm: dgrad}]"
    )
    found = decisions(load_features(feature("FakeQuant", keys)))
    assert {pair: rule.recipe for pair, rule in found.items()} == {
        ("fprop", "activation"): fd.recipe("fp8_current_scaling", format="e4m3"),
        ("fprop", "weight"): None,
        ("dgrad", "gradient"): None,
        ("dgrad", "weight"): fd.recipe("mxfp8", format="e5m2"),
    }


@pytest.mark.parametrize("order", [1, -1])
def test_a_modifying_feature_beats_a_disabled_gemm_in_either_order(load_features, order):
    features = [
        feature("PerTensorScaling", "gemms: fprop, tensors: weight"),
        feature("DisableQuantizationGEMM", "gemms: fprop"),
    ]
    found = decisions(load_features(*features[::order]))
    assert found["fprop", "activation"].recipe is None
    assert found["fprop", "weight"].recipe.name == "fp8_current_scaling"


def test_two_modifications_of_one_operand_are_refused(load_features):
    with pytest.raises(ValueError, match=r"yaml:6: The weight of fprop is already .*yaml:5"):
        load_features(
            feature("PerTensorScaling", "gemms: fprop, tensors: weight"),
            feature("FakeQuant", "gemms: fprop, tensors: weight, quant_format: FP8E4M3"),
        )


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("LogTensorStat", "", "Unknown feature 'LogTensorStat'. Did you mean 'LogTensorStats'"),
        ("DisableFp8Gemm", "", "Did you mean 'DisableQuantizationGEMM'"),
        ("LogTensorStats", "tensors: weight, stat: max", "key 'stat'. Did you mean 'stats'"),
        ("LogTensorStats", "tensors: weight, stats: l2norm", "Did you mean 'l2_norm'"),
        ("LogTensorStats", "tensors: weight", "needs the key 'stats'"),
        ("LogTensorStats", "stats: max", "needs the key 'tensors'"),
        ("LogTensorStats", "stats: max, tensors: []", "at least one tensor"),
        ("LogTensorStats", "stats: [], tensors: weight", "at least one statistic"),
        ("LogTensorStats", "tensors: weight, stats: mse", "Move it to LogFp8TensorStats"),
        ("LogTensorStats", "tensors: weight, stats: max, freq: 0", "freq must be .* at least 1"),
        ("LogTensorStats", "tensors: weight, stats: max, freq: 2.5", "whole number.*'2.5'"),
        ("LogTensorStats", "tensors: weight, stats: max, freq: true", "whole number"),
        ("LogTensorStats", "tensors: weight, stats: max, start_step: 5, end_step: 2", "end step"),
        ("LogTensorStats", "tensors: weight, stats: max, start_end_list: [[1]]", "pairs"),
        ("LogTensorStats", "tensors_struct: [{tensor: weight, frq: 1}]", "Did you mean 'freq'"),
        ("LogTensorStats", "tensors_struct: [{stats: max}]", "needs the key 'tensor'"),
        ("LogFp8TensorStats", "tensors: weight, stats: max", "Move it to LogTensorStats"),
        ("LogFp8TensorStats", "tensors: output, stats: mse", "'output' is never quantized"),
        ("LogFp8TensorStats", "tensors: weight, stats: fp16_mse_columnwise", "Drop _columnwise"),
        ("LogNvfp4TensorStats", "tensors: weight, stats: nvfp4_mse", "write 'mse'"),
        ("DisableQuantizationGEMM", "gemms: [fprp]", "GEMM 'fprp'. Did you mean 'fprop'"),
        ("DisableQuantizationLayer", "gemms: [fprop]", "key 'gemms'"),
        ("FakeQuant", "gemms: fprop, tensors: weight, quant_format: E4M3", "mean 'FP8E4M3'"),
        ("FakeQuant", "gemms: fprop, tensors: output, quant_format: FP8E4M3", "result of fprop"),
        ("PerTensorScaling", "gemms: fprop, tensors: weight, margin: 1", "key 'margin'"),
        ("DumpTensors", "tensors: weight, quantized_tensor: maybe", "true or false"),
    ],
)
def test_a_fault_gives_its_file_line_and_cause(load_features, name, keys, message):
    with pytest.raises(ValueError, match=rf"debug\.yaml:5: .*{message}"):
        load_features(feature(name, keys))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("{layer_type: fc1}", "Did you mean 'layer_types'"),
        ("{}", "layers needs a value"),
        ("{layer_types: []}", "layers needs a value"),
        ("fc1", "Expected indented"),
        ("{layer_numbers: 5-2}", "ranges such as"),
        ("{layer_numbers: first}", "whole number"),
        ("{layer_name_regex_pattern: '*fc1'}", "not a regular expression"),
    ],
)
def test_bad_layers(load_features, layers, message):
    with pytest.raises(ValueError, match=rf"debug\.yaml:3: .*{message}"):
        load_features(LOG, layers=layers)


def test_the_line_is_that_of_the_word_at_fault(load):
    text = """\
        s:
          enabled: true
          layers: {layer_types: all}
          LogTensorStats:
            enabled: true
            tensors: [weight]
            stats:
              - max
              - maen
    """
    with pytest.raises(ValueError, match=r"yaml:9: Unknown statistic 'maen'. Did you mean 'mean'"):
        load(text)
    with pytest.raises(ValueError, match=r"yaml:2: .* needs the key 'enabled', but has 'enable'"):
        load(text.replace("enabled", "enable", 1))


@pytest.mark.parametrize("text", ["", "# nothing\n", "s: {enabled: false, nonsense: 1}"])
def test_a_file_needs_an_enabled_section(load, text):
    with pytest.raises(ValueError, match="no enabled section"):
        load(text)


def test_a_misspelt_operand_is_refused(load_features):
    keys = "gemms: fprop, tensors: [activation, weights], quant_format: FP8E4M3"
    with pytest.raises(ValueError, match=r"debug\.yaml:5: Unknown tensor 'weights'.*'weight'"):
        load_features(feature("FakeQuant", keys))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.yaml"):
        fd.load_config(tmp_path / "absent.yaml")


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("LogTensorStats", "tensors: [gradients], stats: max", "Did you mean 'gradient'"),
        ("DumpTensors", "tensors: weight", "saves nothing of 'weight'"),
        ("PerTensorScaling", "gemms: fprop, tensors: gradient", "None of the tensors"),
    ],
)
def test_what_has_no_effect_warns(load_features, name, keys, message):
    with pytest.warns(UserWarning, match=rf"debug\.yaml:5: .*{message}"):
        load_features(feature(name, keys))


@pytest.mark.parametrize(
    ("old", "new", "keys"),
    [
        ("DisableFP8GEMM", "DisableQuantizationGEMM", "gemms: wgrad"),
        ("DisableFP8Layer", "DisableQuantizationLayer", ""),
    ],
)
def test_old_names_work_and_warn_at_the_callers_line(load_features, old, new, keys):
    with pytest.warns(DeprecationWarning, match=f"{old} is deprecated. Write {new}") as caught:
        config = load_features(feature(old, keys))
    assert config == load_features(feature(new, keys))
    assert caught[0].filename.endswith("conftest.py")


def test_own_statistics_are_listed_by_name(load_features):
    median = fd.Statistic("median", jnp.median)
    text = feature("LogTensorStats", "tensors: weight, stats: [max, median]")
    for given in [median], {"median": median}:
        assert load_features(text, statistics=given).rules[0].stats == ("max", median)
    with pytest.raises(ValueError, match="already a statistic 'max'"):
        load_features(text, statistics=[fd.Statistic("max", jnp.max)])


@pytest.mark.parametrize(
    ("mine", "message"),
    [
        (lambda tensr: None, "asks for 'tensr'.*Did you mean 'tensor'"),
        (type("Empty", (), {}), "must be a function, or define inspect_tensor"),
        (type("Modifies", (), {"modify_tensor": print}), "can only inspect"),
        (
            type("Old", (), {"inspect_tensor": print, "inspect_tensor_postquantize": print}),
            "defines inspect_tensor_postquantize, .* deprecated. Define inspect_tensor",
        ),
    ],
)
def test_an_unusable_feature_is_refused_at_load(load_features, mine, message):
    with pytest.raises(TypeError, match=message):
        load_features(feature("Mine", "tensors: weight"), features={"Mine": mine})
