import functools
import itertools
import json
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.special
from flax import nnx
from jax import lax
from reference import normal

import fp8debug as fd
from fp8debug.planning import limits, search
from fp8debug.planning.layers import Layer
from fp8debug.planning.plan import Plan
from fp8debug.planning.scores import Sensitivity

FP8 = "fp8_current_scaling"
CASTS = {None: lambda x: x, "bf16": lambda x: x.astype(jnp.bfloat16), FP8: reference.current}
PARAMS = {"stack": normal(0, 3, 16, 16) / 4}
GAINS = np.float32([1, 30, 0.03])
BATCHES = [(normal(seed, 64, 16),) for seed in range(1, 5)]


def loss(p, x, target):
    """Zero until something is quantized. The layers differ only in how much they count."""
    return (GAINS * ((lax.map(lambda w: x @ w, p["stack"]) - target) ** 2).mean((1, 2))).sum()


DATA = [(x, x @ PARAMS["stack"]) for (x,) in BATCHES]


def true_increase(recipes, data=DATA):
    def error(x, w, recipe):
        x_q, w_q = (np.asarray(CASTS[recipe](a), np.float64) for a in (x, w))
        return ((x_q @ w_q - x @ w) ** 2).mean()

    each = [
        [error(x, *pair) for pair in zip(PARAMS["stack"], recipes, strict=True)] for x, _ in data
    ]
    return float(np.mean(each, axis=0) @ GAINS)


def given_harm(scores):
    names = {name: fd.recipe(name) for name in scores}
    return Sensitivity("", scores, {}, {}, names)


def alone(recipe):
    return {
        f"stack@{i}": true_increase([recipe if j == i else None for j in range(3)])
        for i in range(3)
    }


HARM = given_harm({recipe: alone(recipe) for recipe in ("bf16", FP8)})
planned = functools.partial(fd.plan, loss, PARAMS, batches=DATA, recipes=["bf16", FP8], harm=HARM)


@functools.cache
def within_budget():
    return planned(max_loss_increase=0.01, validation=DATA[:1])


def test_the_plan_is_the_cheapest_within_the_budget_and_its_figures_are_true():
    plan = within_budget()
    assert plan.recipes == {"stack@0": FP8, "stack@1": "bf16", "stack@2": FP8}
    assert true_increase([FP8] * 3) > 0.01
    chosen = list(plan.recipes.values())
    assert plan.loss_increase == pytest.approx(true_increase(chosen), rel=1e-3)
    assert plan.validation_loss_increase == pytest.approx(true_increase(chosen, DATA[:1]), rel=1e-3)
    assert plan.bits == pytest.approx(32 / 3)
    assert plan.flops_share == pytest.approx({None: 0, "bf16": 1 / 3, FP8: 2 / 3})
    assert plan.weight_bytes_share == pytest.approx({None: 0, "bf16": 1 / 2, FP8: 1 / 2})
    assert (plan.curve[0].bits, plan.curve[0].loss_increase, plan.curve[-1].bits) == (32, 0, 8)
    assert "bf16: stack@1" in repr(plan)
    assert "this plan" in repr(plan)


def test_the_config_trains_at_the_measured_loss():
    plan = within_budget()
    step = jax.jit(fd.value_and_grad(loss, plan.config))
    results = [step(PARAMS, *batch)[0] for batch in DATA]
    assert np.mean([value for value, _ in results]) == pytest.approx(plan.loss_increase, rel=1e-4)
    assert all(np.abs(layer).max() > 0 for layer in results[0][1]["stack"])


def deep_logits(p, x):
    """In bfloat16, where a `jit` skips some roundings, and so changes more than the last bits."""
    for w in p:
        x = x + jnp.tanh(x @ w) * x
    return x.astype(jnp.float32)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "jitted"])
def test_every_figure_is_what_the_config_gives(wrap):
    params, data = jax.tree.map(jnp.bfloat16, (list(PARAMS["stack"]), BATCHES))
    logits, loss = wrap(deep_logits), wrap(lambda p, x: deep_logits(p, x).std())
    options = {"batches": data, "validation": data[:1], "logits_fn": logits, "recipes": [FP8]}
    plan = fd.plan(loss, params, max_bits=8, **options)

    def pairs(fn):
        quantized = fd.collect(fn, plan.config)
        return [(fn(params, x), quantized(params, x)[0]) for (x,) in data]

    losses = np.float64(pairs(loss))
    increases = losses[:, 1] - losses[:, 0]
    assert (plan.loss, plan.loss_increase) == (losses[:, 0].mean(), increases.mean())
    assert plan.validation_loss_increase == increases[0]
    log_p, log_q = scipy.special.log_softmax(np.float64(pairs(logits)), -1).swapaxes(0, 1)
    kl = (np.exp(log_p) * (log_p - log_q)).sum(-1).mean(-1)
    assert (plan.kl, plan.validation_kl) == pytest.approx((kl.mean(), kl[0]), rel=1e-4)
    assert (plan.curve[-1].loss_increase, plan.curve[-1].kl) == (plan.loss_increase, plan.kl)


def test_the_budget_holds_for_a_use_that_the_search_cannot_see():
    """The search leaves the while loop alone, but the config quantizes `a` there too."""

    def loss(p, x, a, b):
        seen = ((x @ p["a"] - a) ** 2).mean() + ((x @ p["b"] - b) ** 2).mean()
        body = lambda carry: (carry[0] + 1, ((x @ p["a"] - a) ** 2).mean())
        return seen + 100 * lax.while_loop(lambda carry: carry[0] < 1, body, (0, 0.0))[1]

    params, data = dict(zip("ab", PARAMS["stack"], strict=False)), [(x, *y[:2]) for x, y in DATA]
    harm = given_harm({FP8: {"a": 2.0, "b": 1.0}})
    options = {"batches": data, "recipes": [FP8], "harm": harm, "fuse": False}
    with pytest.warns(UserWarning, match="inside a while loop") as said:
        plan = fd.plan(loss, params, max_loss_increase=0.01, **options)
    assert (plan.recipes, len(said)) == ({"a": None, "b": FP8}, 1)
    quantized = jax.jit(fd.collect(loss, plan.config))
    found = np.mean([quantized(params, *batch)[0] for batch in data])
    assert found == pytest.approx(plan.loss_increase, rel=1e-4)
    assert found < plan.bound <= 0.01
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="the pinned layers alone add"):
        fd.plan(loss, params, max_loss_increase=0.01, pin={"a": FP8}, **options)


def test_stepping_back_takes_few_confirmations():
    cost, harm = np.tile([8.0, 4], (100, 1)), np.arange(1, 101.0)[:, None] * [0, 1]
    candidates, asked = search.frontier(cost, harm), []
    confirms = lambda assignment: asked.append(assignment.sum()) or assignment.sum() <= 60
    best = search.confirmed(candidates[80], candidates, cost, lambda _: True, confirms)
    assert (asked, best.sum()) == ([80, 79, 77, 73, 65, 49], 49)


def test_measuring_neither_donates_nor_changes_the_model():
    options = {"batches": BATCHES, "recipes": ["bf16"], "max_bits": 16}
    w = jnp.asarray(PARAMS["stack"][0, :, :1])
    with warnings.catch_warnings(action="ignore"):  # No output can take the buffer.
        fd.plan(jax.jit(lambda w, x: (x @ w).var(), donate_argnums=0), w, **options)
    assert not w.is_deleted()
    model = nnx.Sequential(nnx.Linear(16, 4, rngs=nnx.Rngs(0)), nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
    loss = lambda model, x: model(x).max()
    for fn in (loss, nnx.jit(loss)):
        with warnings.catch_warnings(action="ignore"):  # The loss is noisy.
            fd.plan(fn, model, **options)
        assert not model.layers[1].mean[...].any()


def test_a_wrong_estimate_cannot_break_the_budget():
    hopeful = {"stack@0": 1e-9, "stack@1": 1e-12, "stack@2": 0.0}
    with pytest.warns(UserWarning, match="small calibration set is noisy"):
        plan = planned(
            batches=DATA[:1], recipes=[FP8], harm=given_harm({FP8: hopeful}), max_loss_increase=0.01
        )
    assert plan.recipes["stack@1"] is None
    assert true_increase(plan.recipes.values(), DATA[:1]) <= 0.01


def test_the_margin_is_the_prediction_bound_of_the_batches():
    each = np.array([true_increase([FP8, "bf16", FP8], [batch]) for batch in DATA])
    # Student's t at 95% with 3 degrees of freedom is 2.353.
    bound = each.mean() + 2.353 * each.std(ddof=1) * np.sqrt(1 + 1 / 4)
    assert within_budget().bound == pytest.approx(bound, rel=1e-3)
    between = (each.mean() + bound) / 2
    assert planned(max_loss_increase=between).bits > within_budget().bits
    assert planned(max_loss_increase=between, confidence=0.5).bits == within_budget().bits


def attention_like(p, x):
    """`q` and `k` share an input, and `k` hardly counts."""
    return (x @ p["q"] + 0.01 * (x @ p["k"])) @ p["o"] / 8


def test_a_kl_budget_gives_one_format_to_layers_that_share_an_input():
    params = dict(zip("qko", normal(5, 3, 16, 16), strict=True)) | {"o": np.eye(16, dtype="f4")}
    mean = lambda p, x: attention_like(p, x).mean()
    options = {"batches": BATCHES, "logits_fn": attention_like, "recipes": [FP8], "max_kl": 1e-6}
    assert fd.plan(mean, params, **options).recipes == dict.fromkeys("qko")
    split = fd.plan(mean, params, fuse=False, **options)
    assert split.recipes == {"q": None, "k": FP8, "o": None}
    assert 0 < split.kl < split.bound <= 1e-6
    assert "q: a layer with the same input has another format" in repr(split)


def test_the_least_harm_at_a_cost_with_a_pin():
    plan = planned(recipes=[FP8], max_bits=19, pin={"stack": None, "@[01]": FP8, "@0": "bf16"})
    assert list(plan.recipes.values()) == ["bf16", FP8, None]
    plan = planned(recipes=[FP8], max_bits=24)
    assert list(plan.recipes.values()) == [None, None, FP8]


def test_it_estimates_by_itself_and_warns_of_a_validation_over_budget():
    def scaled(w, x):
        return (x @ w).var()

    w, x = np.eye(16, dtype=np.float32), np.sign(BATCHES[0][0])
    with pytest.warns(UserWarning, match="On the validation batches the loss rises"):
        plan = fd.plan(
            scaled,
            w,
            batches=[(x,)] * 4,
            validation=[(x * 1.006,)],  # bfloat16 rounds this up
            recipes=["bf16"],
            max_loss_increase=0,
        )
    assert (plan.recipes, plan.loss_increase) == ({"weight": "bf16"}, 0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "Give one budget"),
        ({"max_bits": 8, "max_loss_increase": 1}, TypeError, "Give one budget"),
        ({"max_kl": 1}, TypeError, "pass logits_fn= too"),
        ({"max_bits": 8, "confidence": 95}, ValueError, "confidence must be from 0.5"),
        ({"max_bits": 8, "remedies": ["smothing"]}, ValueError, "Did you mean 'smoothing'"),
        ({"max_bits": 8, "remedies": True}, TypeError, "remedies is 'auto' or a list"),
        ({"max_bits": 8, "remedies": "auto"}, TypeError, "Drop harm= or remedies="),
        ({"max_bits": "8"}, TypeError, "must be a number"),
        ({"max_loss_increase": -1}, ValueError, "must be 0 or more"),
        ({"max_loss_increase": float("nan")}, ValueError, "must be 0 or more"),
        ({"max_bits": 7}, ValueError, "the narrowest has 8"),
        ({"max_bits": 8, "validation": []}, ValueError, "validation= is empty"),
        ({"max_bits": 8, "pin": {"stak": None}}, ValueError, "matches no layer. Did you mean"),
        ({"max_bits": 8, "pin": ["stack"]}, TypeError, "pin maps patterns"),
        ({"max_bits": 8, "recipes": ["mxfp8"]}, ValueError, "no scores for mxfp8"),
        (
            {"max_loss_increase": 1e-9, "pin": {"@1": "bf16"}, "recipes": ["bf16"]},
            ValueError,
            "the pinned layers alone add",
        ),
    ],
)
def test_bad_input_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        planned(**options)


@pytest.mark.parametrize("seed", range(5))
def test_the_frontier_is_that_of_an_exhaustive_search(seed):
    rng, layers = np.random.default_rng(seed), np.arange(6)
    cost = rng.integers(1, 9, (6, 1)) * np.array([32.0, 8, 4])
    harm = np.sort(rng.lognormal(size=(6, 3)), axis=1)
    harm[0, 2] = np.inf
    totals = lambda each: (cost[layers, each].sum(), harm[layers, each].sum())
    every = sorted(totals(list(each)) for each in itertools.product(range(3), repeat=6))
    best = [p for i, p in enumerate(every) if p[1] < min([np.inf] + [q[1] for q in every[:i]])]
    assert [totals(each) for each in search.frontier(cost, harm)] == best[::-1]


def test_a_long_frontier_is_thinned_but_keeps_its_ends():
    rng = np.random.default_rng(0)
    cost, harm = rng.uniform(1, 2, (150, 1)) * [32, 8, 4], rng.uniform(1, 2, (150, 1)) * [0, 1, 9]
    found = search.frontier(cost, harm)
    assert len(found) <= limits.RESOLUTION
    assert (set(found[0]), set(found[-1])) == ({0}, {2})


def made(recipes, **definitions):
    bits = {None: 32, "nvfp4": 4}
    layers = [Layer(k, v, bits.get(v, 8), 1, 1, k.split("@")[0]) for k, v in recipes.items()]
    names = {name: fd.recipe(name) for name in recipes.values() if name} | definitions
    return Plan(tuple(layers), names, 1.0, 0.1, None, None, (), ())


@pytest.mark.parametrize("name", ["layers/{}/mlp/{}", "layers_{}/{}", "layers/{1}@{0}"])
def test_many_layers_print_as_a_grid(name):
    kinds = {"up": "nvfp4", "down": "mxfp8"}
    recipes = {name.format(i, k): recipe for i in range(30) for k, recipe in kinds.items()}
    text = repr(made(recipes | {name.format(7, "up"): None, "head": None}))
    lines = [line.split() for line in text.splitlines()]
    first = lines.index(["layers", "up", "down"])
    assert lines[first + 7 : first + 9] == [["6", "nvfp4", "mxfp8"], ["7", "full", "mxfp8"]]
    assert lines[first + 31] == ["full", "precision:", "head"]
    assert "16x16 weight blocks of training" in text
    assert "16x16" not in repr(made({"a": "nvfp4_serving"}))


def test_each_use_of_a_weight_gets_its_own_recipe():
    wanted = {"a.b#1": None, "a.b": "nvfp4", "axb": "mxfp8"}
    params = {name: jax.ShapeDtypeStruct((32, 32), jnp.float32) for name in ("a.b", "axb")}
    twice = lambda p, x: x @ p["a.b"] @ p["a.b"] @ p["axb"]
    names = [site.name for site in fd.sites(twice, params, params["axb"])]
    rules = made(wanted).config.rules
    last = lambda name: [r.recipe for r in rules if r.selects([name.split("#")[0], name])][-1]
    assert {name: last(name) and last(name).name for name in names} == wanted


def test_a_plan_survives_its_file_and_yaml(tmp_path):
    custom = fd.recipe("mxfp8", format={"gradient": "e5m2"}, block=(1, 16))
    for plan in (within_budget(), made({"a": "mxfp8", "b'\n": None}, mxfp8=custom)):
        plan.save(tmp_path / "plan.json")
        assert fd.load_plan(tmp_path / "plan.json") == plan
        (tmp_path / "plan.yaml").write_text(plan.to_yaml())
        assert fd.load_config(tmp_path / "plan.yaml") == plan.config


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: "a: b", "is not a plan"),
        (lambda data: "[]", "is not a plan"),
        (lambda data: json.dumps(data | {"version": 4}), "has plan format 4.*Upgrade"),
        (lambda data: json.dumps(data | {"definitions": {}}), "damaged"),
        (lambda data: json.dumps(data | {"layers": []}), "damaged"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, damage, message):
    made({"a": "mxfp8"}).save(path := tmp_path / "plan.json")
    path.write_text(damage(json.loads(path.read_text())))
    with pytest.raises(ValueError, match=message):
        fd.load_plan(path)


def test_a_plan_that_makes_the_loss_infinite_is_refused():
    """The logarithm's argument is tiny, and rounding makes it zero."""
    loss = lambda w, x: jnp.log((x @ w).sum() - 1)
    w, data = np.float32([[1.001], [0]]), [(np.float32([[1, 0]]),)] * 4
    with pytest.raises(ValueError, match="makes the loss or a logit NaN or Inf"):
        fd.plan(loss, w, batches=data, recipes=["bf16"], max_bits=16)
