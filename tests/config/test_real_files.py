"""Config files from NVIDIA's repositories, where a copy lies beside the checkout."""

import pathlib
import warnings

import pytest

import fp8debug as fd

ROOT = pathlib.Path(__file__).parents[3] / "shared" / "te_configs"
pytestmark = pytest.mark.skipif(not ROOT.is_dir(), reason="needs Transformer Engine's config files")

ACCEPTED = {  # with the words of their warnings
    "transformer_engine/disable_fp8_gemms": ["DisableFP8GEMM"],
    "transformer_engine/disable_fp8_layer": ["DisableFP8Layer"],
    "transformer_engine/per_tensor_scaling": ["DisableFP8GEMM"],
    "transformer_engine/tensor_manipulation_transformer_engine": ["DisableFP8GEMM"],
    "transformer_engine/fake_quantization_config": [],
    "transformer_engine/log_config": [],
    "transformer_engine/perf_config": [],
    "transformer_engine/stats_collection_test_config": [],
    "dlfw_inspect/examples/multi_tensor_stat_collection": [],
    "dlfw_inspect/tests/basic_stat_collection": [],
    "dlfw_inspect/tests/stats_collection_test_config": [],
    "further/bionemo_fp8_debugging_stats": ["'fprop' is not a tensor"],
    "further/bionemo_fp4_debugging_stats": [],
    "further/bionemo_fp8_stats_block_scaling": [],
    "further/te_docs_getting_started": ["DisableFP8GEMM"],
    "further/te_docs_overlapping_sections": ["DisableFP8GEMM", "DisableFP8Layer"],
    "further/te_docs_dump_tensors": [],
}
UNREGISTERED = {
    "transformer_engine/dummy_feature": "TestDummyFeature",
    "transformer_engine/test_switch_to_nondebug_mode": "TestDummyFeature",
    "transformer_engine/custom_feature_example_config": "PercentageGreaterThanThreshold",
}
REFUSED = UNREGISTERED | {
    "dlfw_inspect/examples/per_tensor_scaling_with_stats": "DisableFp8Gemm",
    "dlfw_inspect/examples/simple_model_train_sample": "sample_namespace",
    "dlfw_inspect/examples/stat_collection": "layer_type",
    "dlfw_inspect/examples/stat_collection_transformer_engine": "layer_type",
    "dlfw_inspect/examples/tensor_manipulation_transformer_engine": "DisableFp8Gemm",
    "dlfw_inspect/examples/transformer_engine_multiple_configs": "DisableFp8Gemm",
    "dlfw_inspect/tests/tensor_manipulation_transformer_engine": "DisableFp8Gemm",
}


def rules(name, **options):
    with warnings.catch_warnings(action="ignore"):
        return fd.load_config(ROOT / f"{name}.yaml", **options).rules


def steps(rule):
    return [step for step in range(20) if rule.schedule.is_active(step)]


def test_every_file_is_covered():
    found = {str(path.relative_to(ROOT).with_suffix("")) for path in ROOT.rglob("*.yaml")}
    assert found == {*ACCEPTED, *REFUSED}


@pytest.mark.parametrize("name", ACCEPTED)
def test_accepted_and_written_back(name, load):
    with warnings.catch_warnings(record=True, action="always") as caught:
        config = fd.load_config(ROOT / f"{name}.yaml")
    for warning, word in zip(caught, ACCEPTED[name], strict=True):
        assert word in str(warning.message)
        assert warning.category is (DeprecationWarning if "FP8" in word else UserWarning)
    text = fd.to_yaml(config)
    assert "fp8debug" not in text and "DisableFP8" not in text
    with warnings.catch_warnings(action="ignore"):
        assert load(text) == config


@pytest.mark.parametrize("name", REFUSED)
def test_refused_at_the_culprits_line(name):
    with pytest.raises(ValueError, match=f"Unknown .*'{REFUSED[name]}'") as caught:
        rules(name)
    file, line, _ = str(caught.value).split(":", 2)
    assert REFUSED[name] in pathlib.Path(file).read_text().splitlines()[int(line) - 1]


@pytest.mark.parametrize("name", UNREGISTERED)
def test_accepted_once_registered(name):
    found = rules(name, features={UNREGISTERED[name]: lambda tensor: None})
    assert isinstance(found[0], fd.Inspect)


def test_fake_quantization_pairs():
    found = rules("transformer_engine/fake_quantization_config")
    assert [(*r.gemms, *r.tensors, r.recipe.formats[0]) for r in found if r.recipe] == [
        ("fprop", "activation", "e4m3"),
        ("dgrad", "gradient", "e5m2"),
    ]


def test_steps():
    assert [steps(rule)[0] for rule in rules("transformer_engine/log_config")] == [3, 5]
    assert steps(rules("further/te_docs_getting_started")[-1]) == [2, 3, 4, 5]


def test_statistics_outside_the_namespace_and_repeated_entries_apply():
    found = rules("transformer_engine/stats_collection_test_config")
    assert [rule.stats[0] for rule in found[:2]] == ["mean", "cur_amax"]
    found = rules("further/bionemo_fp8_stats_block_scaling")
    assert len({s for rule in found if "activation" in rule.tensors for s in rule.stats}) == 5


def test_sections_divide_the_layers():
    found = rules("further/bionemo_fp4_debugging_stats")
    for number, stat in (1, "nvfp4_underflows%"), (10, "mxfp8_underflows%"):
        name = f"model.esm.encoder.layers.{number}.mlp.fc1"
        assert [rule.stats[0] for rule in found if rule.selects([name])] == [stat]


@pytest.mark.parametrize(
    ("name", "layer", "count"),
    [
        ("dlfw_inspect/tests/basic_stat_collection", "decoder.1.mlp.fc2", 2),
        ("further/te_docs_overlapping_sections", "transformer_layer.layernorm_mlp.fc1", 3),
    ],
)
def test_a_layer_in_several_sections_is_an_error(name, layer, count):
    with pytest.raises(ValueError, match=f"'{layer}' is selected by {count} sections"):
        [rule.selects([layer]) for rule in rules(name)]
