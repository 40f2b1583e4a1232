import dataclasses
import pathlib
import random
import re

import jax.numpy as jnp
import pytest

import fp8debug as fd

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


def test_a_files_scalars_keep_their_spelling(load_features):
    log = "LogTensorStats: {enabled: True, tensors: weight, stats: max, freq: 1e3}"
    text = fd.to_yaml(load_features(log, layers="{exact_layer_names: [010, 'no', 2020-01-01]}"))
    for line in "exact_layer_names: [010, 'no', 2020-01-01]", "enabled: True", "freq: 1e3":
        assert f" {line}\n" in text


def test_code_is_refused():
    scheme = type("Mine", (fd.Scheme,), {"quantize": None})()
    for rule in fd.Inspect(print), fd.Quantize(scheme):
        with pytest.raises(ValueError, match="YAML holds no code"):
            fd.to_yaml(rule)


def test_what_could_not_be_read_back_is_refused(monkeypatch):
    monkeypatch.setattr("fp8debug.config.yaml_file.MAX_VALUES", 20)
    with pytest.raises(ValueError, match="limit for a config file"):
        fd.to_yaml(fd.Config(*[fd.Quantize(None)] * 3))


def test_a_newer_format_is_refused(load):
    with pytest.raises(ValueError, match=r"yaml:4: These rules have format 3.*Upgrade"):
        load(fd.to_yaml(fd.Watch()).replace("version: 2", "version: 3"))
