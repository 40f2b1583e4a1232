"""Each remedy against a NumPy derivation, and all of them at each kind of site."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.linalg
from devices import make_mesh
from jax import lax
from reference import E2M1, E4M3, cast, normal

import fp8debug as fd
from fp8debug.planning import limits

SERVED = "nvfp4_serving"
ALL = ["centering", "smoothing", "rotation", "scale_search", "gptq"]


def troubled(seed, rows=96, depth=32):
    """Correlated channels with an offset, two of which are far larger than the rest."""
    x = normal(seed, rows, depth) + 2 * normal(seed + 50, rows, 4) @ normal(99, 4, depth)
    return (x + 6 * normal(98, 1, depth)) * np.float32(
        [20 if i % 16 == 3 else 1 for i in range(depth)]
    )


W = normal(0, 32, 24)
DATA = [(troubled(seed),) for seed in range(1, 5)]
SEEN = np.concatenate([x for (x,) in DATA[:3]]).astype(np.float64)  # The fourth judges.
X = troubled(5)


def product(w, x):
    return x @ w


def planned(fn, params, data, remedies, recipe=SERVED, **options):
    loss = lambda *args: jnp.mean(fn(*args).astype(jnp.float32) ** 2)
    options = options or {"max_bits": 32, "pin": {".": recipe}}
    return fd.plan(loss, params, batches=data, recipes=[recipe], remedies=remedies, **options)


def run(fn, config, *args):
    return np.asarray(jax.jit(fd.collect(fn, config))(*args)[0], np.float64)


def remedied(remedies, recipe):
    return run(product, planned(product, W, DATA, remedies, recipe).config, W, X)


def assert_same_rounding(found, expected):
    """A value on a tie may round either way, so a few outputs may differ."""
    error = np.abs(expected - X @ W).mean()
    assert np.mean(np.abs(found - expected) > 1e-3 * error) < 0.05


def in_mxfp8(x, w):
    return reference.mxfp8(x) @ reference.mxfp8(w.T).T


def test_centering_moves_the_mean_into_a_bias():
    mean = SEEN.mean(0)
    assert_same_rounding(remedied(["centering"], "mxfp8"), in_mxfp8(X - mean, W) + mean @ W)


def test_smoothing_gives_both_operands_the_same_profile():
    of_x, of_w = (p + 1e-4 * p.mean() for p in ((SEEN**2).mean(0), (W**2).sum(1)))
    s = (of_x / of_w) ** 0.25
    assert_same_rounding(remedied(["smoothing"], "mxfp8"), in_mxfp8(X / s, W * s[:, None]))


def test_rotation_turns_both_operands():
    h = np.kron(np.eye(2), scipy.linalg.hadamard(16) / 4)
    assert_same_rounding(remedied(["rotation"], "mxfp8"), in_mxfp8(X @ h, h.T @ W))


def test_the_search_picks_each_blocks_best_scale():
    unit, power, rounded = np.abs(W).max() / (448 * 4), (SEEN**2).mean(0), np.empty_like(W)
    for rows, column in ((slice(k, k + 16), n) for k in (0, 16) for n in range(24)):
        block = W[rows, column]
        targets = np.float32([6, 4, 4.5, 5, 5.5, 6.5, 7])
        scales = cast(np.abs(block).max() / targets / unit, E4M3) * unit
        tried = [cast(block / scale, E2M1) * scale for scale in scales]
        rounded[rows, column] = min(tried, key=lambda q: power[rows] @ (q - block) ** 2)
    assert_same_rounding(remedied(["scale_search"], "nvfp4_weights"), X @ rounded)


def test_gptq_is_the_optimal_brain_surgeon_with_the_strongest_channel_first():
    hessian, w = SEEN.T @ SEEN, W.astype(np.float64)
    inverse = np.linalg.inv(hessian + 0.1 * np.diag(hessian).mean() * np.eye(32))
    step = np.abs(W).max(0) / 7.5
    for k in np.argsort(-np.diag(hessian)):
        error = w[k] - np.round(w[k] / step - 1e-6).clip(-8, 7) * step
        w -= np.outer(inverse[k], error) / inverse[k, k]
        inverse -= np.outer(inverse[k], inverse[k]) / inverse[k, k]
    assert_same_rounding(remedied(["gptq"], "int4_weights"), X @ w)


def test_a_served_activation_keeps_its_calibrated_scale():
    config = planned(product, W, DATA, None).config
    limit = 2 * max(np.abs(x).max() for (x,) in DATA)
    unit = np.float32(limit / (448 * 6))
    for x in (X, 5 * X, X / 1e4):  # as seen, saturating, and in dead blocks
        scale = cast(reference.block_amax(x, 1, 16) / 6 / unit, E4M3) * unit
        expected = cast(x / np.maximum(scale, 1e-30), E2M1) * scale @ reference.nvfp4(W.T).T
        differs = np.abs(run(product, config, W, x) - expected) > 1e-4 * np.abs(expected).max()
        assert differs.mean() < 0.05


def test_a_remedy_is_never_judged_by_a_batch_that_it_was_fitted_to():
    with pytest.warns(UserWarning, match="small calibration set"):
        plan = planned(product, W, DATA[:2], ["centering"])
    (first,), (second,) = DATA[:2]
    assert plan.loss == pytest.approx(np.mean((np.float64(second) @ W) ** 2), 1e-5)
    np.testing.assert_allclose(plan.fitted["weight"].stages[0].mean.ravel(), first.mean(0), 1e-4)
    with pytest.raises(ValueError, match="another must judge it"):
        planned(product, W, DATA[:1], ["centering"])
    with pytest.raises(ValueError, match="another must judge it"):
        fd.sensitivity(lambda w, x: (x @ w).sum(), W, X, remedies="auto")


def test_a_batch_that_is_not_finite_is_refused():
    with pytest.raises(ValueError, match="The input of 'weight' or its square is not finite"):
        planned(product, W, [(X * np.nan,), *DATA[1:]], ["centering"])


def convolution(w, x):
    layout = "NWC", "WIO", "NWC"
    return lax.conv_general_dilated(
        jnp.tile(x.reshape(4, 24, 32), 2), w, (1,), "SAME", None, None, layout, 2
    )


def sharded(split):
    def fn(w, x):
        mesh = make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
        whole, first, second = jax.P(), jax.P("i"), jax.P(None, "i")
        body, given, result = {
            "rows": (jnp.matmul, (first, whole), first),
            "outputs": (jnp.matmul, (whole, second), second),
            "contraction": (lambda x, w: lax.psum(x @ w, "i"), (second, first), whole),
        }[split]
        return jax.shard_map(body, mesh=mesh, in_specs=given, out_specs=result)(x, w)

    return fn


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


SITES = {
    "scan": (lambda w, x: lax.map(lambda w: x @ w, w), normal(1, 3, 32, 24)),
    "transposed, uneven": (lambda w, x: jnp.einsum("nk,mk->nm", w, x[:, :21]), normal(1, 9, 21)),
    "heads": (
        lambda w, x: jnp.einsum("hmk,hkn->mhn", x.reshape(2, -1, 32), w),
        normal(1, 2, 32, 8),
    ),
    "grouped convolution": (convolution, normal(1, 3, 32, 8)),
    "experts": (lambda w, x: lax.ragged_dot(x, w, np.int32([60, 30])), normal(1, 2, 32, 8)),
    "branch": (lambda w, x: lax.cond(x.any(), product, lambda w, x: x[:, :24], w, x), W),
    "bfloat16": (lambda w, x: x.astype(w.dtype) @ w, W.astype(jnp.bfloat16)),
    **{f"sharded {split}": (sharded(split), W) for split in ("rows", "outputs", "contraction")},
}


@pytest.mark.parametrize("site", [name if name == "scan" else slow(name) for name in SITES])
def test_remedies_work_at_any_site(site):
    fn, w = SITES[site]
    plan, exact = planned(fn, w, DATA, ALL), np.asarray(fn(w, X), np.float64)
    assert set(plan.remedies.values()) == {tuple(ALL)}
    plain, found = (run(fn, config, w, X) for config in (fd.Quantize(SERVED), plan.config))
    assert np.linalg.norm(found - exact) < 0.4 * np.linalg.norm(plain - exact)
    measured = np.mean(run(fn, plan.config, w, *DATA[3]) ** 2)
    assert measured == pytest.approx(plan.loss + plan.loss_increase, rel=1e-4)
    if site.startswith("sharded"):
        assert_same_rounding(found, remedied(ALL, SERVED))


@pytest.mark.slow
def test_explicit_sharding_changes_nothing():
    with jax.set_mesh(make_mesh((2,), ("i",), (jax.sharding.AxisType.Explicit,))):
        x, *data = jax.device_put([X, *DATA], jax.P("i"))
        w = jax.device_put(W, jax.P())
        found = run(product, planned(product, w, data, ALL).config, w, x)
    assert_same_rounding(found, remedied(ALL, SERVED))


PARAMS = {"stack": normal(2, 3, 32, 32) / 40, "head": normal(3, 32, 16) / 150}


def logits(p, x):
    return lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, p["stack"])[0] @ p["head"]


def loss(p, x):
    return -jax.nn.log_softmax(logits(p, x))[:, 0].mean()


def kl(config, x):
    log_p, log_q = (
        jax.nn.log_softmax(z) for z in (logits(PARAMS, x), run(logits, config, PARAMS, x))
    )
    return float((np.exp(log_p) * (log_p - log_q)).sum(1).mean())


@functools.cache
def automatic():
    options = {"recipes": [SERVED], "max_bits": 12, "pin": {"@1": None}, "remedies": "auto"}
    return fd.plan(loss, PARAMS, batches=DATA, validation=[(X,)], logits_fn=logits, **options)


@pytest.mark.slow
def test_auto_cuts_the_kl_of_unseen_data_and_reports_it_truly():
    plan = automatic()
    assert list(plan.remedies) == ["stack@0", "stack@2", "head"]
    assert plan.validation_kl == pytest.approx(kl(plan.config, X), rel=1e-2)
    assert plan.validation_kl < kl(dataclasses.replace(plan, fitted={}).config, X) / 5
    assert "a bias after it" in repr(plan)
    assert "qwix.contrib.smooth_quant" in repr(plan)


def test_auto_drops_what_does_harm():
    """NVFP4 holds these values exactly, until they are shifted, scaled or turned."""
    signs = lambda seed, *shape: 6 * np.sign(normal(seed, *shape) + 0.5)
    data = [(signs(seed, 64, 32),) for seed in range(4)]
    plan = planned(product, signs(9, 32, 8), data, "auto", "mxfp4")
    assert (plan.remedies, plan.loss_increase) == ({}, 0)


def test_the_state_survives_its_file_and_no_export_drops_it_silently(tmp_path):
    plan = automatic()
    plan.save(path := tmp_path / "plan")
    loaded = fd.load_plan(path)
    assert loaded == plan
    assert (loaded.config, hash(loaded.config)) == (plan.config, hash(plan.config))
    head = jax.tree.map(lambda array: -array, plan.fitted["head"])
    assert loaded != dataclasses.replace(plan, fitted={**plan.fitted, "head": head})
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="is not a plan"):
        fd.load_plan(path)
    with pytest.raises(ValueError, match=r"cannot hold centering, smoothing.*static_scale"):
        plan.to_yaml()
    assert SERVED in plan.to_yaml(recipes_only=True)
    with pytest.raises(ValueError, match="cannot hold centering, smoothing"):
        plan.to_qwix()
    with pytest.raises(ValueError, match="cannot hold a plan's calibration"):
        fd.to_yaml(plan.config)


def test_a_later_rule_wins_and_another_model_is_refused():
    config = automatic().config
    assert kl(fd.Config(config, fd.Quantize(None)), X) < 1e-9
    wider = PARAMS | {"head": normal(3, 32, 17)}
    with pytest.raises(ValueError, match="no calibration that fits 'head'"):
        jax.eval_shape(fd.collect(logits, config), wider, X)


@pytest.mark.parametrize("recipe", ["nvfp4_serving", "mxfp8"])
def test_watch_describes_the_operand_that_a_plan_really_rounds(recipe):
    # An identity is exact in these recipes, so the output is the activation as it was used.
    model, params = lambda p, x: x @ p["proj"], {"proj": np.eye(32, dtype="f")}
    batches = [(normal(seed, 64, 32) + normal(9, 1, 32, scale=5),) for seed in range(4)]
    first = lambda p, x: -jax.nn.log_softmax(model(p, x))[:, 0].mean()
    options = {"recipes": [recipe], "max_bits": 8, "remedies": ["centering"]}
    config = fd.plan(first, params, batches=batches, **options).config
    watch, (x,) = fd.Watch(["mse", "mean"], tensors="activation"), batches[0]
    used, snapshot = fd.collect(model, fd.Config(config, watch))(params, x)
    found = snapshot.records()[0].stats
    assert found["mse"] == pytest.approx(np.mean((np.asarray(used) - x) ** 2), rel=0.01)
    assert abs(found["mean"]) < 0.1 < abs(x.mean())


@pytest.mark.slow
def test_a_remedied_model_follows_its_weights_and_trains():
    plan = automatic()
    step = jax.jit(fd.value_and_grad(loss, plan.config))
    (value, grads), _ = step(PARAMS, X)
    assert value == pytest.approx(float(loss(PARAMS, X)) + plan.validation_loss_increase, rel=1e-3)
    exact = jax.grad(loss)(PARAMS, X)["head"]
    assert np.linalg.norm(grads["head"] - exact) < 0.4 * np.linalg.norm(exact)
    assert step(PARAMS | {"head": PARAMS["head"] - 1e-4 * exact}, X)[0][0] < value


@pytest.mark.slow
def test_compiling_in_pieces_changes_no_figure(monkeypatch):
    whole = automatic()
    monkeypatch.setattr(limits, "FEW_SITES", 0)
    pieces = automatic.__wrapped__()
    assert pieces.remedies == whole.remedies
    assert pieces.validation_kl == pytest.approx(whole.validation_kl, rel=0.05)


def test_sensitivity_advises_only_what_it_measured_to_help():
    """The first layer's input has an offset, and the second's is held exactly as it is."""
    exact = 6 * np.sign(normal(7, 96, 32))
    two = lambda p, x: jnp.concatenate([x @ p["offset"], exact @ p["exact"]], 1) / 100
    params = {"offset": W, "exact": W}
    data = [(normal(seed, 96, 32) + 9 * normal(8, 1, 32),) for seed in range(4)]
    options = {"batches": data, "recipes": ["mxfp4"], "logits_fn": two}
    harm = fd.sensitivity(
        lambda *a: two(*a).sum(), params, remedies=["centering", "rotation"], **options
    )
    gains, causes = harm.gains["mxfp4"], harm.causes["mxfp4"]
    assert gains["offset"]["centering"] > 20
    assert causes["offset"].remedy.startswith("centering was measured to divide the harm by")
    assert gains["exact"]["rotation"] < 0.8
    assert causes["exact"].remedy.startswith("no remedy that was tried")
    assert "Untried" not in repr(harm)
    assert "Untried: centering" in dataclasses.replace(causes["offset"], gains=None).remedy


@pytest.mark.slow
def test_the_estimated_gains_are_near_the_measured_ones():
    """The estimate is of first order, so this takes a recipe with small errors."""
    recipe = fd.recipe("int8_groups", narrow_range=True)
    options = {"batches": DATA, "recipes": [recipe], "logits_fn": logits, "remedies": "auto"}
    (estimated,), (measured,) = (
        fd.sensitivity(loss, PARAMS, exact=exact, progress=False, **options).gains.values()
        for exact in (False, True)
    )
    assert list(measured["head"]) == ALL
    assert estimated["head"] == pytest.approx(measured["head"], rel=0.5)


@pytest.mark.parametrize("remedies", [None, ["centering"]])
def test_a_plan_of_a_stack_reaches_the_decoding_loop_too(remedies):
    model = lambda ws, x: lax.scan(lambda x, w: (jnp.tanh(x @ w / 50), None), x, ws)[0]

    def generate(ws, x):
        body = lambda carry: (carry[0] + 1, model(ws, x))
        return model(ws, x), lax.while_loop(lambda carry: carry[0] < 1, body, (0, x))[1]

    ws = normal(0, 2, 32, 32)
    prefill, decoded = run(generate, planned(model, ws, DATA, remedies, "mxfp8").config, ws, X)
    assert np.abs(prefill - model(ws, X)).max() > 1e-3
    np.testing.assert_allclose(decoded, prefill, atol=1e-5)
