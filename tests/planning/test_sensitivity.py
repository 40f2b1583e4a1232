import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from flax import nnx
from jax import lax

import fp8debug as fd

FP8 = "fp8_current_scaling"


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def cast(x, dtype=jnp.float8_e4m3fn):
    """Current scaling in NumPy."""
    top = np.float32(jnp.finfo(dtype).max)
    scale = top / np.abs(x).max()
    return np.clip(x * scale, -top, top).astype(dtype).astype(np.float64) / scale


PARAMS = {"stack": normal(0, 3, 32, 32) * np.float32([[[0.1]], [[0.4]], [[0.02]]])}
PARAMS["head"] = normal(1, 32, 16) / 6
X = normal(2, 256, 32)
LAYERS = ["stack@0", "stack@1", "stack@2", "head"]


def logits(p, x):
    block = jax.checkpoint(lambda x, w: (x + jnp.tanh(x @ w), None))
    return lax.scan(block, x, p["stack"])[0] @ p["head"]


def loss(p, x):
    return -jax.nn.log_softmax(logits(p, x))[:, 0].mean()


def true_log_p(quantized=None):
    def product(name, x, w):
        return cast(np.float32(x)) @ cast(w) if name == quantized else x @ w

    x = X.astype(np.float64)
    for i, w in enumerate(PARAMS["stack"]):
        x = x + np.tanh(product(f"stack@{i}", x, w))
    z = product("head", x, PARAMS["head"])
    return z - np.log(np.exp(z).sum(1, keepdims=True))


def true_kl(layer):
    log_p = true_log_p()
    return (np.exp(log_p) * (log_p - true_log_p(layer))).sum(1).mean()


@functools.cache
def estimated():
    return fd.sensitivity(loss, PARAMS, batches=[(X,)] * 8, recipes=[FP8], logits_fn=logits)


def test_the_estimate_is_the_kl_of_each_layer_of_a_scanned_stack():
    assert estimated().scores[FP8] == pytest.approx({k: true_kl(k) for k in LAYERS}, rel=0.25)
    assert estimated().ranking(FP8) == sorted(LAYERS, key=true_kl, reverse=True)


def test_it_prints_the_ranking_and_a_remedy():
    lines = repr(estimated()).splitlines()
    assert lines[0].startswith(f"{FP8} harms {estimated().ranking(FP8)[0]} most, with ")
    assert "KL" in lines[2]
    assert [line.split()[0] for line in lines[4:8]] == estimated().ranking(FP8)
    assert lines[-1].startswith("rounding: ")
    assert "and 3 more" in estimated().report(1)


def test_exact_mode_measures_the_kl_from_one_compilation(caplog, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # The bar shows in a terminal alone.
    monkeypatch.setenv("TERM", "xterm")
    with jax.log_compiles():
        harm = fd.sensitivity(loss, PARAMS, X, recipes=[FP8], logits_fn=logits, exact=True)
    assert harm.scores[FP8] == pytest.approx({k: true_kl(k) for k in LAYERS}, rel=0.01)
    assert sum("Compiling jit(run)" in message for message in caplog.messages) == 1
    assert "Measuring each layer" in capsys.readouterr().err


def test_exact_mode_without_logits_measures_the_loss():
    harm = fd.sensitivity(loss, PARAMS, X, recipes=[FP8], exact=True, progress=False)
    rises = {k: (true_log_p() - true_log_p(k))[:, 0].mean() for k in LAYERS}
    assert harm.scores[FP8] == pytest.approx(rises, abs=1e-5)


def linear(w, x, dy):
    return (x @ w * dy).sum()


def many_draws(w, x, gains):
    """The score, and the true mean square of each operand's effect, over random gradients.

    A gradient is normal noise times `gains`, so that mean is the squared error times their square.
    """
    batches = [(x, gains * normal(seed, len(x), w.shape[1])) for seed in range(10, 74)]
    harm = fd.sensitivity(linear, w, batches=batches, recipes=[FP8])
    of_x, of_w = (((gains * e) ** 2).sum(1) for e in ((cast(x) - x) @ w, x @ (cast(w) - w)))
    return harm.scores[FP8]["weight"], harm.causes[FP8]["weight"], of_x, of_w


def test_the_score_is_the_mean_square_change_of_the_loss():
    score, cause, of_x, of_w = many_draws(normal(3, 32, 64), normal(4, 128, 32), np.float32(1))
    assert score == pytest.approx(of_x.sum() + of_w.sum(), rel=0.1)
    assert cause.weight == pytest.approx(of_w.sum() / (of_x.sum() + of_w.sum()), abs=0.03)


@pytest.mark.parametrize(("rows", "heavy", "kept"), [(32, 1, 1 / 8), (32, 4, 1), (8, 1, 1)])
def test_only_a_lone_heavy_row_among_many_is_trimmed(rows, heavy, kept):
    """The weight is held exactly, and the heavy rows are alike, so they hold all the harm."""
    w, x = np.sign(normal(3, 32, 64)), normal(4, rows, 32)
    x[:heavy], gains = x[0], np.float32([[1000]] * heavy + [[1]] * (rows - heavy))
    score, _, of_x, _ = many_draws(w, x, gains)
    assert score == pytest.approx(kept * of_x.sum(), rel=0.3)


def test_the_backward_figures_follow_their_definitions():
    w, x, dy = normal(3, 32, 24), normal(4, 8, 32), normal(5, 8, 24)
    harm = fd.sensitivity(linear, w, x, dy, recipes=[FP8], training=True)
    dx, dw = dy @ w.T, x.T @ dy
    found, dy_q = harm.gradients[FP8]["weight"], cast(dy, jnp.float8_e5m2)
    for gemm, exact, rounded in [("dgrad", dx, dy_q @ cast(w).T), ("wgrad", dw, cast(x).T @ dy_q)]:
        size = np.linalg.norm(rounded - exact) / np.linalg.norm(exact)
        bias = np.vdot(rounded - exact, exact) / np.vdot(exact, exact)
        assert getattr(found, f"{gemm}_error") == pytest.approx(size, rel=1e-3)
        assert getattr(found, f"{gemm}_bias") == pytest.approx(bias, abs=1e-5)
    assert "wgrad bias" in repr(harm)


def test_batches_of_any_shape_are_averaged():
    w, batches = normal(3, 32, 8), [(normal(n, n, 32), normal(0, n, 8)) for n in (4, 6)]
    batches.append((2 * batches[0][0], batches[0][1]))
    score = lambda some: fd.sensitivity(linear, w, batches=some, recipes=FP8).scores[FP8]["weight"]
    # Doubling the activation doubles every term, and changes no rounding.
    expected = (5 * score(batches[:1]) + score(batches[1:2])) / 3
    assert score(iter(batches)) == pytest.approx(expected, rel=1e-5)


FLOOR = fd.recipe("mxfp8", scale_rounding="floor")


def planted(pattern):
    x, w, dy = normal(6, 64, 128), normal(7, 128, 32), normal(8, 64, 32)
    if pattern == "common offset":
        x += 10 * normal(9, 1, 128)
    elif pattern == "outlier channels":
        x[:, 5] *= 60
    elif pattern == "dead blocks":
        x[0], dy[0] = 1e7 * x[0], 0
    elif pattern == "clipping":
        x, w = np.float32(1.99) * np.sign(x), np.sign(w)
    return w, x, dy


@pytest.mark.parametrize(
    ("recipe", "patterns"),
    [
        ("nvfp4", ["rounding", "common offset", "outlier channels", "dead blocks"]),
        (FLOOR, ["rounding", "clipping"]),
    ],
)
def test_a_planted_pattern_is_named(recipe, patterns):
    stacks = [np.stack(arrays) for arrays in zip(*map(planted, patterns), strict=True)]
    each = lambda *arrays: lax.map(lambda one: linear(*one), arrays).sum()
    (causes,) = fd.sensitivity(each, *stacks, recipes=[recipe]).causes.values()
    assert [cause.pattern for cause in causes.values()] == patterns
    assert list(causes.values())[-1].activation > 0.95


def test_what_the_estimate_cannot_see_is_measured():
    def blind(p, x):
        return (1e5 * x @ p["large"]).mean() + lax.stop_gradient(x @ p["teacher"]).var()

    params = {"large": normal(0, 32, 4), "teacher": normal(1, 32, 4)}
    harm = fd.sensitivity(blind, params, X, recipes=["fp16"])
    assert harm.scores["fp16"]["large"] == np.inf
    assert [c.pattern for c in harm.causes["fp16"].values()] == ["overflow", "no gradient"]
    assert "no gradient reaches teacher" in harm.report(1)
    w, narrow = params["teacher"], lambda a: np.float64(a.astype(jnp.bfloat16))
    harm = fd.sensitivity(lambda w, x: lax.stop_gradient(x @ w).max(), w, X, recipes=["bf16"])
    change = (narrow(X) @ narrow(w)).max() - (np.float64(X) @ w).max()
    assert harm.scores["bf16"]["weight"] == pytest.approx(change**2, 0.01)


def test_a_shard_map_over_explicit_axes_is_scored():
    mesh = make_mesh((2,), ("i",), (jax.sharding.AxisType.Explicit,))
    plain, w = lambda w, x: jnp.tanh(x @ w).sum(), normal(0, 32, 4) / 9
    mapped = jax.shard_map(lambda *args: lax.psum(plain(*args), "i"), mesh=mesh, out_specs=jax.P())
    score = lambda fn, x: fd.sensitivity(fn, w, x, recipes=["bf16"]).scores["bf16"]
    split, wanted = jax.device_put(X, jax.NamedSharding(mesh, jax.P("i"))), score(plain, X)
    assert score(mapped, split) == pytest.approx(wanted, 1e-3)
    with jax.set_mesh(mesh):
        assert score(mapped, split) == pytest.approx(wanted, 1e-3)


@pytest.mark.parametrize("split", ["rows", "contraction"])
def test_shards_do_not_change_the_figures(split):
    mesh = make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    w, x, dy = planted("common offset")
    whole, first, second = jax.P(), jax.P("i"), jax.P(None, "i")
    if split == "rows":
        product = jax.shard_map(jnp.matmul, mesh=mesh, in_specs=(first, whole), out_specs=first)
    else:
        summed = lambda x, w: lax.psum(x @ w, "i")
        product = jax.shard_map(summed, mesh=mesh, in_specs=(second, first), out_specs=whole)
    sharded = lambda w, x, dy: (product(x, w) * dy).sum()
    found = fd.sensitivity(sharded, w, x, dy, recipes=[FP8], training=True)
    expected = unsharded()
    assert found.scores[FP8] == pytest.approx(expected.scores[FP8], rel=1e-3)
    gradients, causes = (vars(getattr(found, f)[FP8]["weight"]) for f in ("gradients", "causes"))
    assert gradients == pytest.approx(vars(expected.gradients[FP8]["weight"]), abs=1e-5)
    assert causes["patterns"] == pytest.approx(expected.causes[FP8]["weight"].patterns, abs=1e-3)


@functools.cache
def unsharded():
    return fd.sensitivity(linear, *planted("common offset"), recipes=[FP8], training=True)


def test_an_nnx_model_with_a_grouped_convolution_in_bfloat16_is_left_unchanged():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.conv = nnx.Conv(8, 8, 3, feature_group_count=2, dtype=jnp.bfloat16, rngs=rngs)
            self.norm = nnx.BatchNorm(8, rngs=rngs)

    model = Model(nnx.Rngs(0))
    loss = lambda model, x: model.norm(model.conv(x))[:, 0].var()
    harm = fd.sensitivity(loss, model, normal(0, 4, 8, 8), recipes=[FP8], training=True)
    assert 0 < harm.scores[FP8]["conv"] < 1
    assert 0.01 < harm.gradients[FP8]["conv"].dgrad_error < 0.2
    assert not model.norm.mean[...].any()


@pytest.mark.parametrize(
    ("fn", "batch", "options", "error", "message"),
    [
        (logits, [X], {}, TypeError, r"one floating-point scalar, not float32\[256, 16\]"),
        (lambda p, x: (loss(p, x), 1), [X], {}, TypeError, "drop any auxiliary"),
        (loss, [], {"batches": []}, ValueError, "batches= is empty"),
        (loss, [], {"batches": [X]}, TypeError, "is a tuple of the arguments"),
        (loss, [X], {"batches": [(X,)]}, TypeError, "not both"),
        (loss, [X], {"recipes": []}, ValueError, "at least one recipe"),
        (loss, [X], {"recipes": ["nvfp5"]}, ValueError, "Did you mean 'nvfp4'"),
        (loss, [X], {"recipes": ["fp8_delayed_scaling"]}, ValueError, "Use fp8_current_scaling"),
        (loss, [X], {"logits_fn": loss}, TypeError, "two or more classes"),
        (loss, [X], {"logits_fn": lambda p, x: x @ p["head"]}, ValueError, "only one has 'stack@0"),
        (lambda p, x: x.sum(), [X], {}, ValueError, "Found no matmul"),
    ],
)
def test_bad_input_is_refused(fn, batch, options, error, message):
    with pytest.raises(error, match=message):
        fd.sensitivity(fn, PARAMS, *batch, **options)


@pytest.mark.parametrize("exact", [False, True])
def test_a_loss_that_is_not_finite_is_refused(exact):
    batches = [(np.float32(1),), (np.float32(np.inf),)]
    scaled = lambda w, scale: (X @ w).var() * scale
    with pytest.raises(ValueError, match=r"The loss is not finite \(inf\) on batch 1"):
        fd.sensitivity(scaled, PARAMS["head"], batches=batches, recipes=["bf16"], exact=exact)


def test_the_watched_score_is_the_gradient_times_the_error_of_the_output():
    w, x, dy = planted("rounding")
    watch = fd.Watch([f"{FP8}_harm"], tensors=["gradient"])
    (record,) = jax.jit(fd.value_and_grad(linear, watch))(w, x, dy)[1].records()
    expected = ((dy * (cast(x) @ cast(w) - x @ w)) ** 2).sum()
    assert record.stats[f"{FP8}_harm"] == pytest.approx(expected, rel=1e-3)
