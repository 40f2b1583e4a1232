"""A recipe that changes during a run: by a schedule, or by falling back."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import current, mxfp8, normal

import fp8debug as fd
from fp8debug.config.schedule import Phases, Schedule

X, W, DY = normal(0, 32, 64), normal(1, 64, 32), normal(2, 32, 32)
loss = lambda w, x: (x @ w * DY).sum()
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
FP8 = fd.Quantize(fd.recipe("fp8_current_scaling", format="e4m3"))
by_hand = lambda q, x: ((q(x) @ q(W.T).T * DY).sum(), q(x.T) @ q(DY.T).T)
same = lambda x: x
SPIKED = X.copy()
SPIKED[0, 0] = 3e4  # One scale for the tensor then flushes what is under 0.065.
LOST = 100 * np.mean(current(SPIKED) == 0)


def test_every_step_is_in_the_phase_of_its_schedules():
    rng = random.Random(0)
    for _ in range(50):
        window = lambda: sorted(rng.sample(range(20), 2))
        schedules = [Schedule.of(rng.choice([1, 1, 2, 3]), *window()) for _ in range(3)]
        phases = Phases(tuple(schedules))
        for step in range(22):
            assert phases.cases[phases.at(step)] == tuple(s.is_active(step) for s in schedules)


@pytest.mark.parametrize("is_traced", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_schedule_changes_the_product_and_the_records(is_traced):
    late = fd.Quantize("mxfp8", start_step=2), fd.Quantize(None, gemms="fprop", start_step=4)
    config = fd.Config(FP8, *late, fd.Watch(["mse"], tensors="weight", freq=2))
    train = fd.value_and_grad(loss if is_traced else jax.jit(loss), config)
    train = jax.jit(train) if is_traced else train
    for step, (forward, backward) in enumerate([(current,) * 2] * 2 + [(mxfp8,) * 2] * 2):
        (value, dw), snapshot = train(W, X, step=step)
        close(value, by_hand(forward, X)[0]), close(dw, by_hand(backward, X)[1])
        assert bool(snapshot.valid) == (step % 2 == 0)
        for record in snapshot.records():
            assert record.recipe == ("mxfp8:e4m3" if step else "fp8_current_scaling:e4m3")
            close(record.stats["mse"], np.mean((forward(W.T) - W.T) ** 2), atol=0)
        assert len(snapshot.records()) == 1 - step % 2
    (value, dw), _ = train(W, X, step=5)
    close(value, by_hand(same, X)[0]), close(dw, by_hand(mxfp8, X)[1])


def test_a_scheduled_recipe_needs_the_step():
    with pytest.raises(ValueError, match="needs its step"):
        fd.collect(loss, fd.Quantize("mxfp8", end_step=9))(W, X)


@pytest.mark.slow
def test_a_delayed_scale_is_updated_only_in_its_phase():
    config = fd.Quantize("fp8_delayed_scaling", start_step=1)
    train, first = jax.jit(fd.value_and_grad(loss, config)), fd.init_scaling(loss, config, W, X)
    scale = lambda step: train(W, X, step=step, scaling=first)[1].scaling["weight"]["activation"]
    assert scale(0)["scale"] == 1
    close(scale(1)["scale"], 448 / abs(X).max())


def test_a_gemm_falls_back_while_a_limit_is_passed_and_the_run_says_so():
    assert 3 < LOST < 10
    counts = lambda snapshot: {r.tensor: r.stats for r in snapshot.records()}
    config = fd.Config(FP8, fd.Quantize("mxfp8", when={"underflows%": LOST - 0.1}))
    train = jax.jit(fd.value_and_grad(loss, config))
    for x, q, fell in [(X, current, ()), (SPIKED, mxfp8, ("output", "wgrad"))]:
        found, snapshot = train(W, x, step=0)
        jax.tree.map(functools.partial(close, atol=0.02), found, by_hand(q, x))
        assert counts(snapshot) == {tensor: {"fallbacks": 1} for tensor in fell}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rules", "q"),
    [
        ([fd.Quantize(None, when={"underflows%": LOST + 0.1})], current),
        ([fd.Quantize(None, when={"underflows%": 1}, tensors="weight")], current),
        ([fd.Quantize(None, when={"underflows%": 1}, start_step=1)], current),
        ([fd.Quantize(None, when={"underflows%": 1}), FP8], current),
        ([fd.Quantize("mxfp8", when={"mse": 0}), fd.Quantize(None, when={"sqnr_db": 40})], same),
    ],
)
def test_which_fallback_applies(rules, q):
    model = jax.jit(fd.collect(lambda w, x: x @ w, fd.Config(FP8, *rules)))
    close(model(W, SPIKED, step=0)[0], q(SPIKED) @ q(W.T).T, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("margin", [-0.1, 0.1])
def test_experts_fall_back_by_their_own_rows(margin):
    sizes, w = jnp.array([10, 14]), np.stack([W, -W])
    lost = 100 * np.mean(np.concatenate([current(SPIKED[:10]), current(SPIKED[10:24])]) == 0)
    config = fd.Config(FP8, fd.Quantize(None, when={"underflows%": lost + margin}))
    model = jax.jit(fd.collect(lambda w, x: jax.lax.ragged_dot(x, w, sizes), config))
    y, snapshot = model(w, SPIKED)
    assert np.allclose(y[10:24], SPIKED[10:24] @ -W, atol=1e-3) == (margin < 0)
    assert len(snapshot.records()) == (margin < 0)


@pytest.mark.parametrize(
    ("when", "words"),
    [({}, "maps statistics"), ({"underflow": 5}, "underflows%"), ({"mse": "x"}, "finite number")],
)
def test_a_bad_limit_is_refused(when, words):
    with pytest.raises((TypeError, ValueError), match=words):
        fd.Quantize(None, when=when)


def test_a_fallback_from_nothing_is_warned_of():
    with pytest.warns(UserWarning, match="nothing can fall back"):
        fd.sites(loss, W, X, config=fd.Quantize(None, when={"mse": 1}))


@pytest.mark.slow
def test_mxfp4_with_stochastic_rounding_and_rotation_has_no_bias():
    """The activation is exact in either basis, so all the error is the gradient's."""
    options = {"stochastic_rounding": True, "random_hadamard_transform": True}
    recipe, x = fd.recipe("mxfp4", scale_rounding="up", **options), np.eye(32, 64, dtype="f4")
    train = fd.value_and_grad(loss, fd.Quantize(recipe, gemms="wgrad"))
    dws = jax.jit(lambda: jax.lax.map(lambda i: train(W, x, step=i)[0][1], jnp.arange(400)))()
    rms = lambda dw: np.sqrt(np.mean((dw[:32] - DY) ** 2))
    assert rms(dws[0]) > 0.1 and rms(dws.mean(0)) < 1.2 * rms(dws[0]) / 400**0.5
