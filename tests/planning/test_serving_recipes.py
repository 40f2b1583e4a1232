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
        step = block_amax(x, 1, group) / np.float32(top)
        return np.round(x / step) * step

    return rounded


def per_row(x):
    step = np.abs(x).max(1, keepdims=True) / np.float32(448)
    return cast(x / step, E4M3) * step


def mxfp4(x):
    step = np.exp2(np.floor(np.log2(block_amax(x, 1, 32))) - 2)
    return cast(x / step, E2M1) * step


# The rounding of a matrix along its rows, and the bytes of W in that format.
BOTH = {
    "nvfp4_serving": (reference.nvfp4, 640 + 80 + 4),
    "mxfp4": (mxfp4, 640 + 40),
    "fp8_per_channel": (per_row, 1280 + 4 * 8),
    "int8_per_channel": (integers(127, 160), 1280 + 4 * 8),
    "int8_groups": (integers(127, 128), 1280 + 4 * 16),
    "int4_groups": (integers(7, 128), 640 + 4 * 16),
}
TWINS = {
    "nvfp4_weights": "nvfp4_serving",
    "mxfp4_weights": "mxfp4",
    "fp8_weights": "fp8_per_channel",
    "int8_weights": "int8_groups",
    "int4_weights": "int4_groups",
}
QUICK = ("mxfp4", "fp8_per_channel", "int4_weights")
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
    x = np.float32([[0, 0], [1, np.nan], [7, -3.4]])
    found = fd.fake_quantize(x, "int4_groups")
    np.testing.assert_array_equal(found, [[0, 0], [np.nan, np.nan], [7, -3]])


def test_a_plan_keeps_zero_points_and_fits_no_rounding_that_lacks_them(tmp_path):
    recipe, loss = fd.recipe("int4_weights", asymmetric=True), lambda w, x: jnp.mean((x @ w) ** 2)
    options = {"remedies": ["gptq", "scale_search"], "max_bits": 20}
    plan = fd.plan(loss, W, batches=[(X,)] * 4, recipes=[recipe], **options)
    w = fd.fake_quantize(W.T, recipe, tensor="weight").T
    assert plan.loss + plan.loss_increase == pytest.approx(float(loss(w, X)), rel=1e-4)
    plan.save(tmp_path / "plan")
    assert fd.load_plan(tmp_path / "plan") == plan
    pytest.importorskip("qwix")
    with pytest.raises(ValueError, match="no zero points"):
        plan.to_qwix()
