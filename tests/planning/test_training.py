"""Plans for training, against gradients that plain JAX and NumPy give."""

import functools
import itertools
import json
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from reference import mxfp8, normal

import fp8debug as fd
from fp8debug.config.rules import GEMMS
from fp8debug.planning import passes
from fp8debug.planning.training import trial
from fp8debug.planning.training.plan import PlannedGemm, rules_for
from fp8debug.watch.policy import Policy

PARAMS = {"quiet": normal(0, 32, 32) / 6, "loud": normal(1, 32, 32) / 6}
TEACHER = normal(2, 32, 32) / 6
batch = lambda seed: ((x := normal(10 + seed, 32, 32)), x @ TEACHER)
BATCHES = [batch(seed) for seed in range(4)]
ASKED = {"batches": BATCHES, "recipes": ["mxfp4", "mxfp8"], "training": True}
OPTIMIZER = optax.adam(1e-2)
STATE = {"params": PARAMS, "opt_state": OPTIMIZER.init(PARAMS)}


def loss(params, x, y):
    return jnp.square(0.01 * x @ params["quiet"] + x @ params["loud"] - y).sum() / 2


def train_step(state, *batch):
    value, grads = jax.value_and_grad(loss)(state["params"], *batch)
    updates, moments = OPTIMIZER.update(grads, state["opt_state"])
    state = {"params": optax.apply_updates(state["params"], updates), "opt_state": moments}
    return state, {"loss": value, "norm": optax.tree.norm(grads)}


def figures(rounded):
    """The error and the bias of a function from a batch's number to its gradient."""
    flat = lambda tree: np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)], dtype=float)
    exact = np.stack([flat(jax.grad(loss)(PARAMS, *own)) for own in BATCHES])
    errors = np.stack([flat(rounded(i)) for i in range(4)]) - exact
    shared = np.mean([a @ b for a, b in itertools.combinations(errors, 2)])
    return np.sqrt(np.array([np.square(errors).sum() / 4, max(shared, 0)]) / (exact**2).sum() * 4)


@functools.cache
def planned():
    return fd.plan(loss, PARAMS, max_bits=5, **ASKED)


def test_the_bits_go_where_the_error_comes_from():
    plan = planned()
    assert plan.bits == 5 and plan.gradient_error < 0.85 * plan.baseline_error
    assert plan.recipes["loud"]["fprop"] == {"activation": "mxfp8", "weight": "mxfp8"}
    assert plan.recipes["quiet"]["fprop"] == {"activation": "mxfp4", "weight": "mxfp4"}
    assert str(plan).startswith("At 5.00 bits the gradient's error is ")


@pytest.mark.slow
def test_the_figures_are_those_of_training_with_the_config():
    plan, train = planned(), jax.jit(fd.value_and_grad(loss, planned().config))
    found = figures(lambda i: train(PARAMS, *BATCHES[i], step=i)[0][1])
    assert (plan.gradient_error, plan.gradient_bias) == pytest.approx(found, rel=1e-3)


@pytest.mark.slow
def test_the_baseline_is_the_narrowest_recipe_throughout():
    def by_hand(i):
        (x, y), dot = BATCHES[i], lambda a, b: mxfp8(a) @ mxfp8(b.T).T
        dy = dot(0.01 * x, PARAMS["quiet"]) + dot(x, PARAMS["loud"]) - y
        return {"quiet": dot(0.01 * x.T, dy), "loud": dot(x.T, dy)}

    asked = ASKED | {"recipes": ["bf16", "mxfp8"], "pin": {"quiet": None, "loud": "int8_groups"}}
    plan = fd.plan(loss, PARAMS, max_bits=20, **asked)
    assert (plan.baseline_error, plan.baseline_bias) == pytest.approx(figures(by_hand), rel=1e-3)
    assert [gemm.recipes for gemm in plan.gemms] == [(None,) * 2] * 2 + [("int8_groups",) * 2] * 2


@pytest.mark.slow
def test_a_train_step_gets_the_plan_of_its_loss():
    plan = fd.plan(train_step, STATE, max_bits=5, **ASKED)
    assert plan.gradient_error == pytest.approx(planned().gradient_error, rel=0.05)
    assert plan.baseline_error == pytest.approx(planned().baseline_error, rel=1e-4)


@pytest.mark.slow
def test_a_budget_of_error_is_met_within_fifty_steps(monkeypatch):
    by_model, cost = passes.by_model, []

    def counted(fn):
        run, steps = by_model(fn), 3 if fn.__name__ == "one_batch" else 1
        return lambda *args: cost.append(steps) or run(*args)

    most = 1.05 * planned().gradient_error
    monkeypatch.setattr(passes, "by_model", counted)
    endless = ASKED | {"batches": map(batch, itertools.count())}
    plan = fd.plan(loss, PARAMS, max_gradient_error=most, **endless)
    assert plan.gradient_error <= most and 4 < plan.bits <= 5 and 24 <= sum(cost) <= 50


@pytest.mark.slow
def test_a_bias_is_met_with_stochastic_rounding_or_a_rotation():
    """One row of each block sets its scale, and rounding to nearest loses all the others."""
    x, dy = np.ones((256, 32), "f4"), np.full((256, 32), 0.03, "f4")
    dy[::32] = 1
    asked = ASKED | {"batches": [(x, dy)] * 4, "recipes": ["mxfp4"]}
    plan = fd.plan(lambda w, x, dy: (x @ w * dy).sum(), PARAMS["loud"], max_bits=4, **asked)
    assert plan.baseline_bias == pytest.approx(0.93 / 1.93, rel=0.01) and plan.gradient_bias < 0.05


@pytest.mark.slow
def test_a_trial_spends_its_steps_and_keeps_the_lowest_loss():
    data, jitted = [batch(seed) for seed in range(20)], jax.jit(train_step, donate_argnums=0)
    state = jax.tree.map(jnp.array, STATE)
    plan = fd.plan(jitted, state, max_bits=5, trial_steps=40, **ASKED | {"batches": data})
    assert len(plan.trials) > 1 and sum(run.steps for run in plan.trials) in (39, 40)
    train, losses = fd.collect(jitted, plan.config), []
    for step in range(plan.trials[0].steps):
        (state, metrics), _ = train(state, *data[step], step=step)
        losses.append(metrics["loss"])
    best = min(run.loss for run in plan.trials)
    assert best == plan.trials[0].loss == pytest.approx(np.mean(losses[len(losses) // 2 :]))


def test_a_trial_never_runs_with_an_optimizer_that_stands_still():
    def apart(params, moments, *batch):
        state, metrics = train_step({"params": params, "opt_state": moments}, *batch)
        return state["params"], state["opt_state"], metrics

    asked = ASKED | {"batches": [(STATE["opt_state"], *own) for own in BATCHES]}
    with pytest.raises(TypeError, match=r"updates args\[1\].*\(params, opt_state\)"):
        fd.plan(apart, PARAMS, max_bits=5, trial_steps=8, **asked)


def test_a_trial_advances_a_copy_of_an_nnx_optimizer():
    model = nnx.Linear(32, 32, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(optax.linear_schedule(0, 0.1, 4)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x, y):
        value, grads = nnx.value_and_grad(lambda m: jnp.square(m(x) - y).mean())(model)
        optimizer.update(model, grads)
        return value

    batches = [(optimizer, *own) for own in BATCHES]
    trial.check(step, model, batches[0])
    found = trial.late_loss(step, model, batches, fd.Config(fd.Quantize(None)), 0)
    assert found == pytest.approx(np.mean([step(model, *own) for own in batches][2:]))


def test_a_config_gives_each_operand_its_recipe_and_no_other():
    rng, definitions = random.Random(0), {k: fd.recipe(k) for k in ("mxfp4", "mxfp8")}
    layers = ["up", "up#1", "up.x", "upper", "stack@1", "stack@11", "stack@1#1"]
    for _ in range(20):
        pick = lambda: tuple(rng.choices([*definitions, None], [3, 1, 1], k=2))
        gemms = [PlannedGemm(k, role, pick(), 4, 1) for k in layers for role in GEMMS]
        config = rules_for(gemms, definitions, "mxfp4")
        for gemm in gemms:
            names = gemm.layer.split("#")[0].split("@")[0], gemm.layer
            used = Policy.of([r for r in config.rules if r.selects(names)], fd.Config(), "").used
            found = [used[gemm.role, tensor] for tensor in GEMMS[gemm.role]]
            assert found == [definitions.get(name) for name in gemm.recipes]


def test_its_page_sets_the_plan_against_the_baseline(tmp_path):
    (plan := planned()).write(tmp_path / "plan.html")
    page = (tmp_path / "plan.html").read_text()
    figures = plan.gradient_error, plan.gradient_bias, plan.baseline_error, plan.baseline_bias
    drawn = re.findall(r"<span>([\d.]+)%</span>\s*</div>", page)
    assert list(map(float, drawn)) == pytest.approx([100 * x for x in figures], rel=0.01)


def test_a_plan_is_stored_whole(tmp_path):
    plan, path = planned(), tmp_path / "plan.json"
    plan.save(path)
    assert fd.load_plan(path) == plan
    (tmp_path / "plan.yaml").write_text(plan.to_yaml())
    assert fd.load_config(tmp_path / "plan.yaml") == plan.config
    plan.write(tmp_path / "plan.html")
    assert "mxfp4 throughout" in (tmp_path / "plan.html").read_text()
    for change, words in [({"version": 2}, "pgrade"), ({"baseline": "x"}, "damaged")]:
        plan.save(path)
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
        with pytest.raises(ValueError, match=words):
            fd.load_plan(path)


@pytest.mark.parametrize(
    ("fn", "keywords", "words"),
    [
        (loss, {"max_bits": 3}, "the narrowest has 4"),
        (loss, {"max_bits": None}, "max_gradient_error"),
        (loss, {"remedies": "auto"}, "remedies= is for inference"),
        (loss, {"pin": {"lod": None}}, "Did you mean 'loud'"),
        (loss, {"batches": [BATCHES[0], (TEACHER[:8],) * 2]}, "batch 1 differs"),
        (loss, {"trial_steps": 8}, "needs a train step"),
        (loss, {"trial_steps": 100}, "may take 50 batches"),
        (loss, {"training": False, "trial_steps": 8}, "Pass training=True"),
        (lambda p, x, y: x @ p["loud"], {}, "a loss, which returns one"),
        (lambda p, x, y: 0 * loss(p, x, y), {}, "norm is 0"),
    ],
)
def test_what_cannot_be_planned_is_refused(fn, keywords, words):
    with pytest.raises((TypeError, ValueError), match=words):
        fd.plan(fn, PARAMS, **ASKED | {"max_bits": 5} | keywords)
