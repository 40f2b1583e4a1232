import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from reference import E2M1, E4M3, block_amax, cast, normal

import fp8debug as fd

X = normal(0, 24, 160) * np.exp(normal(1, 24, 1))
W = normal(2, 160, 8)


def integers(top, group):
    def rounded(x):
        step = block_amax(x, 1, group) / np.float64(top + 0.5)
        return np.float32(np.round(x / step - 1e-9).clip(max=top) * step)

    return rounded


def per_row(x):
    step = np.abs(x).max(1, keepdims=True) / np.float32(448)
    return cast(x / step, E4M3) * step


def mxfp4(x):
    step = np.exp2(np.floor(np.log2(block_amax(x, 1, 32) / np.float64(3.5))))
    return cast(x / step, E2M1) * step


# The rounding of a matrix along its rows, and the bytes of W in that format.
BOTH = {
    "nvfp4_serving": (reference.nvfp4, 640 + 80 + 4),
    "mxfp4_serving": (mxfp4, 640 + 40),
    "fp8_per_channel": (per_row, 1280 + 4 * 8),
    "int8_per_channel": (integers(127, 160), 1280 + 4 * 8),
    "int8_groups": (integers(127, 128), 1280 + 4 * 16),
    "int4_groups": (integers(7, 128), 640 + 4 * 16),
}
TWINS = {
    "nvfp4_weights": "nvfp4_serving",
    "mxfp4_weights": "mxfp4_serving",
    "fp8_weights": "fp8_per_channel",
    "int8_weights": "int8_groups",
    "int4_weights": "int4_groups",
}
QUICK = ("mxfp4_serving", "fp8_per_channel", "int4_weights")
NAMES = [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in BOTH | TWINS]


def operands(name):
    rounded = BOTH[TWINS.get(name, name)][0]
    return X if name in TWINS else rounded(X), rounded(W.T).T


def product(w, x):
    return x @ w


@pytest.mark.parametrize("name", NAMES)
def test_it_is_emulated_and_watched(name):
    x, w = operands(name)
    y, snapshot = jax.jit(fd.collect(product, fd.Config(fd.Quantize(name), fd.Watch())))(W, X)
    np.testing.assert_allclose(y, x @ w, rtol=1e-4, atol=1e-3)
    activation, weight = snapshot.records()
    assert (activation.quantized, weight.quantized) == (name not in TWINS, True)
    sqnr = 20 * np.log10(np.linalg.norm(W) / np.linalg.norm(w - W))
    assert weight.stats["sqnr_db"] == pytest.approx(sqnr, rel=1e-4)
    assert weight.stats["underflows%"] == pytest.approx(100 * np.mean(w == 0))
    found = fd.stats(X, ["mse", f"{name}_mse"], name)
    assert list(found.values()) == pytest.approx([np.mean((x - X) ** 2)] * 2, rel=1e-4)


@pytest.mark.parametrize("name", NAMES[:1] + NAMES[3:-1] + [pytest.param("int4_weights")])
def test_it_is_scored_planned_and_saved(name, tmp_path):
    (x, w), loss = operands(name), lambda w, x: jnp.mean((x @ w) ** 2)
    harm = fd.sensitivity(loss, W, X, recipes=[name])
    assert (harm.causes[name]["weight"].activation == 0) == (name in TWINS)
    plan = fd.plan(loss, W, batches=[(X,)] * 4, recipes=[name], max_bits=20, harm=harm)
    assert plan.weight_bytes == BOTH[TWINS.get(name, name)][1]
    assert plan.loss + plan.loss_increase == pytest.approx(np.mean((x @ w) ** 2), rel=1e-4)
    plan.save(tmp_path / "plan")
    assert fd.load_plan(tmp_path / "plan") == plan


def test_options_survive_yaml_and_bad_ones_are_refused(tmp_path):
    recipes = [fd.recipe("int4_weights", block=(1, 32)), fd.recipe("fp8_weights", format="e5m2")]
    assert recipes[1].formats == ("none", "e5m2", "none")
    config = fd.Config(*map(fd.Quantize, recipes))
    (tmp_path / "rules.yaml").write_text(fd.to_yaml(config))
    assert fd.load_config(tmp_path / "rules.yaml") == config
    with pytest.raises(ValueError, match="For blocks use int8_groups"):
        fd.recipe("int8_per_channel", block=(1, 32))
    with pytest.raises(ValueError, match="Unknown int4_weights format 'int4'"):
        fd.recipe("int4_weights", format={"activation": "int4"})
    with pytest.raises(ValueError, match="int8_groups has no subnormals%"):
        fd.stats(X, ["subnormals%"], "int8_groups")


def test_integers_keep_zeros_and_do_not_hide_a_nan():
    x = np.float32([[0, 0], [1, np.nan], [-7.5, 3.4]])
    found = fd.fake_quantize(x, "int4_groups")
    np.testing.assert_array_equal(found, [[0, 0], [np.nan, np.nan], [-8, 3]])


def test_a_plan_keeps_zero_points_and_fits_its_roundings_to_them(tmp_path):
    recipe, loss = fd.recipe("int4_weights", asymmetric=True), lambda w, x: jnp.mean((x @ w) ** 2)
    options = {"remedies": ["gptq", "scale_search"], "max_bits": 20}
    plan = fd.plan(loss, W, batches=[(X,)] * 4, recipes=[recipe], **options)
    w = np.asarray(jax.jit(fd.collect(product, plan.config))(W, np.eye(160, dtype="f"))[0])
    plain = fd.fake_quantize(W.T, recipe, tensor="weight").T
    assert np.linalg.norm(X @ (w - W)) < 0.7 * np.linalg.norm(X @ (plain - W))
    assert max(len(np.unique(column[:128].round(4))) for column in w.T) == 16
    plan.save(tmp_path / "plan")
    assert fd.load_plan(tmp_path / "plan") == plan


def test_the_integers_of_earlier_files_keep_their_grid(tmp_path):
    x, names = np.float32([[-7, 3.4]]), ("int4_groups", "int8_weights", "mxfp4_weights")
    options = {"narrow_range": True}, {"narrow_range": True}, {"scale_rounding": "floor"}
    earlier = [fd.recipe(name, **own) for name, own in zip(names, options, strict=True)]
    np.testing.assert_array_equal(fd.fake_quantize(x, earlier[0]), [[-7, 3]])
    text = fd.to_yaml(fd.Config(*map(fd.Quantize, names), recipe=names[0]))
    (tmp_path / "rules.yaml").write_text(text.replace("version: 2", "version: 1"))
    config = fd.Config(*map(fd.Quantize, earlier), recipe=earlier[0])
    assert fd.load_config(tmp_path / "rules.yaml") == config

    loss = lambda w, x: jnp.mean((x @ w) ** 2)
    plan = fd.plan(loss, W, batches=[(X,)] * 4, recipes=earlier[:1], max_bits=4)
    plan.save(path := tmp_path / "plan")
    stored = json.loads(path.read_text())
    del stored["cost"], stored["definitions"][names[0]]["narrow_range"]
    path.write_text(json.dumps(stored | {"version": 2}))
    assert fd.load_plan(path) == plan


@pytest.mark.parametrize(("name", "top"), [("fp8_per_channel", 448), ("int8_per_channel", 127.5)])
def test_a_fixed_range_saturates_and_says_so(name, top, tmp_path):
    recipe, step = fd.recipe(name, fixed_range={"activation": 2}), np.float32(2 / top)
    codes = cast(X / step, E4M3) if top == 448 else np.round(X / step).clip(-128, 127)
    assert np.mean(~np.isclose(fd.fake_quantize(X, recipe), codes * step)) < 1e-3
    found = fd.stats(X, ["overflows%"], recipe)["overflows%"]
    assert found == pytest.approx(100 * np.mean(abs(X) > 2)) and found > 5
    assert fd.recipe(name, fixed_range=224).fixed_ranges == (224, 224, None)
    (tmp_path / "rules.yaml").write_text(fd.to_yaml(fd.Quantize(recipe)))
    assert fd.load_config(tmp_path / "rules.yaml").rules[0].recipe == recipe


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("fp8_weights", {"fixed_range": -1}, "largest magnitude"),
        ("fp8_weights", {"fixed_range": {"activation": 1}}, "only the weight"),
        ("int8_per_channel", {"fixed_range": 1, "asymmetric": True}, "are symmetric"),
    ],
)
def test_an_impossible_range_is_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        fd.recipe(name, **options)


def test_a_plan_for_size_counts_scales_and_each_weight_once():
    """Only one matrix has room to be in FP8, and `b` is harmed the most."""
    params = {name: jnp.bfloat16(normal(i, 128, 16)) for i, name in enumerate("abc")}
    x = jnp.bfloat16(normal(9, 8, 128))
    uses = lambda p, x: x @ p["a"] + (x + 1) @ p["a"] + 9 * (x - 1) @ p["b"] + (2 * x) @ p["c"]
    loss = lambda p, x: jnp.mean(uses(p, x).astype(jnp.float32) ** 2)
    options = {"batches": [(x,)] * 4, "recipes": ["int4_weights", "fp8_weights"], "cost": "bytes"}
    plan = fd.plan(loss, params, max_bits=5.5, **options)
    assert plan.recipes == dict.fromkeys(["a", "a#1", "c"], "int4_weights") | {"b": "fp8_weights"}
    assert plan.weight_bytes == 1024 + 1024 + 2048 + 3 * 16 * 2
    assert plan.bits == 8 * plan.weight_bytes / (3 * 128 * 16)
    assert "Weights average 5.46 bits" in repr(plan) and "this plan" in repr(plan)
    with pytest.raises(ValueError, match=r"the narrowest has 4\.125"):
        fd.plan(loss, params, max_bits=4, **options)
