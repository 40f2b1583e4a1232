"""The YAML of Transformer Engine's proposed AutoswitchGemm, and fallbacks in our own sections."""

import pytest

import fp8debug as fd
from fp8debug.config.description import describe

DEFAULTS = {"underflows%": 5, "mse": 1e-4}
BOTH = {"fprop": "activation weight", "dgrad": "weight gradient", "wgrad": "activation gradient"}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("", {gemm: (tensors, DEFAULTS) for gemm, tensors in BOTH.items()}),
        (
            "gemms: [fprop, dgrad], tensors: [gradient], underflow_threshold_pct: 3.0, "
            "mse_threshold: 1e-2, allow_fp8_model_params_dequantized_weight: True",
            {"dgrad": ("gradient", {"underflows%": 3, "mse": 0.01})},
        ),
        (
            "mse_threshold: null, gemms_struct: [{gemm: wgrad, underflow_threshold_pct: 9}]",
            {"wgrad": (BOTH["wgrad"], {"underflows%": 9})},
        ),
    ],
)
def test_its_keys_become_fallbacks(load_features, keys, expected):
    rules = load_features(f"AutoswitchGemm: {{enabled: true, {keys}}}").rules
    assert {r.gemms[0]: (" ".join(r.tensors), r.when) for r in rules} == expected
    assert {rule.recipe for rule in rules} == {None}


def test_a_frequency_is_kept_and_explained(load_features):
    with pytest.warns(UserWarning, match="debug.yaml:5.*lasts for that step"):
        config = load_features("AutoswitchGemm: {enabled: true, gemms: fprop, freq: 10}")
    assert list(describe(config))[1] == (
        "  fall back to full precision while underflows% is above 5 or mse is above 0.0001 in the "
        "activation, weight of fprop at steps 0, 10, ..."
    )


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("mse_threshold: high", "finite number"),
        ("underflow_threshold: 5", "underflow_threshold_pct"),
        ("tensors: [output]", "Unknown operand 'output'"),
    ],
)
def test_a_slip_is_refused_with_its_line(load_features, keys, words):
    with pytest.raises(ValueError, match=f"debug.yaml:5.*{words}"):
        load_features(f"AutoswitchGemm: {{enabled: true, {keys}}}")


def test_schedules_and_fallbacks_are_written_and_read_back(load):
    late = fd.Quantize(None, when={"underflows%": 2.5, "mse": 1e-7}, start_end_list=[(3, None)])
    config = fd.Config(fd.Quantize("nvfp4", end_step=90), late)
    assert load(fd.to_yaml(config)) == config
