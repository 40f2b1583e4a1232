import dataclasses
import pathlib
import random
import re

import jax.numpy as jnp
import pytest

import fp8debug as fd
from fp8debug.cli import main

EXAMPLE = pathlib.Path(__file__).parents[2] / "examples" / "debug.yaml"
RECIPES = [
    None,
    "nvfp4",
    fd.recipe("mxfp8", format={"gradient": "e5m2"}, block=(32, 32), scale_rounding="floor"),
    fd.recipe("fp8_block_scaling", block={"weight": (1, 64)}, amax_epsilon=1e-12),
    fd.recipe("fp8_delayed_scaling", margin=1.5, amax_history_len=16),
    fd.recipe("nvfp4", stochastic_rounding=False),
]
NAMES = [
    "h_0/mlp",
    "up@3",
    "p#1",
    "no",
    "null",
    "1e3",
    "a: b",
    "'\"",
    "a, b",
    "\n\t\x1b",
    "é\u2028",
]
STATS = ["max", "mxfp8_underflows%", {"max_blockwise_dynamic_range": {"dims": 2}}]


def random_rule(rng):
    layers = rng.choice([None, name := rng.choice(NAMES), f"^{re.escape(name)}$"])
    if rng.random() < 0.5:
        gemms = rng.sample(["fprop", "dgrad", "wgrad"], rng.randint(1, 3))
        return fd.Quantize(rng.choice(RECIPES), layers=layers, gemms=gemms, seed=rng.randrange(2))
    schedule = rng.choice([{}, {"freq": 3, "end_step": 9}, {"start_end_list": [(1, None)]}])
    return fd.Watch(rng.sample(STATS, 2), layers=layers, tensors="weight", **schedule)


@pytest.mark.parametrize("seed", range(25))
def test_a_config_comes_back_equal(load, seed):
    rng = random.Random(seed)
    parts = [random_rule(rng) for _ in range(rng.randrange(6))]
    if seed % 2:
        parts.insert(rng.randint(0, len(parts)), fd.load_config(EXAMPLE))
    config = fd.Config(*parts, recipe=rng.choice(RECIPES), attention=rng.random() < 0.5)
    again = load(fd.to_yaml(config).encode())
    assert again == config and hash(again) == hash(config)


def test_a_rule_changed_after_loading_is_written_as_changed(load):
    rule = dataclasses.replace(fd.load_config(EXAMPLE).rules[0], freq=7)
    (again,) = load(fd.to_yaml(rule)).rules
    assert (again.freq, again.stats) == (7, rule.stats)
    assert again.selects(["h_2/mlp/up"]) and not again.selects(["h_1/mlp/up"])


def test_two_files_may_overlap_when_written_as_one(load, load_features):
    log = "LogTensorStats: {enabled: true, tensors: weight, stats: max}"
    both = fd.Config(load_features(log), load_features(log.replace("max", "min")))
    assert [r.stats for r in load(fd.to_yaml(both)).rules if r.selects(["a"])] == [
        ("max",),
        ("min",),
    ]


def test_own_statistics_are_written_by_name(load):
    median = fd.Statistic("median", jnp.median)
    config = fd.Config(fd.Watch([median]))
    assert load(fd.to_yaml(config), statistics=[median]) == config


def test_code_is_refused():
    scheme = type("Mine", (fd.Scheme,), {"quantize": None})()
    for rule in fd.Inspect(print), fd.Quantize(scheme):
        with pytest.raises(ValueError, match="YAML holds no code"):
            fd.to_yaml(rule)


def test_what_could_not_be_read_back_is_refused(monkeypatch):
    monkeypatch.setattr("fp8debug.config.document.MAX_VALUES", 20)
    with pytest.raises(ValueError, match="limit for a config file"):
        fd.to_yaml(fd.Config(*[fd.Quantize(None)] * 3))


def test_a_newer_format_is_refused(load):
    with pytest.raises(ValueError, match=r"yaml:4: These rules have format 2.*Upgrade"):
        load(fd.to_yaml(fd.Watch()).replace("version: 1", "version: 2"))


def test_validate_says_what_a_file_does(capsys):
    assert main(["validate", str(EXAMPLE), "--layer", "h_1/mlp/up", "--layer", "h_1/attn/q"]) == 0
    said = capsys.readouterr().out
    assert "log mse of the weight at steps 0, 1000, ..." in said
    assert "dump the high-precision activation at step 500" in said
    assert "leave the gradient, activation of wgrad unquantized" in said
    assert "h_1/mlp/up: not selected" in said and "h_1/attn/q: Section 'attention'" in said


def test_validate_exit_status(capsys, tmp_path):
    assert main(["validate", str(EXAMPLE), "--layer", "h_0/attn/mlp"]) == 1
    assert "selected by 2 sections" in capsys.readouterr().out
    path = tmp_path / "own.yaml"
    path.write_text(EXAMPLE.read_text().replace("DumpTensors", "Mine"))
    assert main(["validate", str(path)]) == 2
    assert "own.yaml:21: Unknown feature 'Mine'" in capsys.readouterr().err
    assert main(["validate", str(path), "--feature", "Mine"]) == 0
