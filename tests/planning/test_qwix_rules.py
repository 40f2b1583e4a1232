"""`to_qwix` gives the planned model, as qwix itself runs it, or an error."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qwix
from flax import nnx
from reference import normal

import fp8debug as fd
from fp8debug.planning import qwix_rules
from fp8debug.planning.calls import Calls
from fp8debug.planning.layers import Layer
from fp8debug.planning.plan import Plan

X = normal(0, 16, 64)
HELD = {
    "tensor": fd.recipe("fp8_current_scaling"),
    "mxfp8": fd.recipe("mxfp8"),
    "mxfp4": fd.recipe("mxfp4_serving"),
    "int8": fd.recipe("int8_per_channel"),
    "int4": fd.recipe("int4_weights", block=(1, 32)),
    "fixed": fd.recipe("fp8_per_channel", fixed_range=2),
    "spared": None,
}


def plan_of(fn, params, wanted):
    """With no search, and so no figures."""
    calls = Calls.of(
        lambda *args: sum(map(jnp.sum, jax.tree.leaves(fn(*args)))), params, {"": (X,)}
    )
    layers, definitions = [], {}
    for name, (gemm, _), (module, product) in zip(
        calls.layers.names, calls.layers.places, qwix_rules.places(calls, params), strict=True
    ):
        recipe = next((own for key, own in wanted.items() if name.endswith(key)), None)
        definitions |= {repr(recipe): recipe} if recipe else {}
        known = {"shape": gemm.tensors["weight"].shape, "product": product}
        layers.append(Layer(name, recipe and repr(recipe), 8, 1, 1, module, **known))
    return Plan(tuple(layers), definitions, 1.0, 0.1, None, None, (), ())


def linen(call):
    model = type("Model", (nn.Module,), {"__call__": nn.compact(lambda self, x: call(self, x))})()
    shapes = jax.eval_shape(model.init, jax.random.key(0), X)
    return model, jax.tree.map(lambda leaf: normal(1, *leaf.shape), shapes)


def test_each_module_rounds_as_planned_under_keys_of_the_users_own():
    model, variables = linen(lambda _, x: {k: nn.Dense(32, name=k)(x) for k in HELD})
    apply, params = lambda p, x: model.apply(p["student"], x), {"student": variables, "step": 0.0}
    plan = plan_of(apply, params, HELD)
    found = jax.jit(qwix.quantize_model(model, qwix.QtProvider(plan.to_qwix())).apply)(variables, X)
    exact, wanted = apply(params, X), jax.jit(fd.collect(apply, plan.config))(params, X)[0]
    for name in HELD:
        error = np.linalg.norm(wanted[name] - exact[name])
        # The last bit of a division decides an integer's amax, and qwix steps MXFP8 up at 464.
        assert np.linalg.norm(found[name] - wanted[name]) <= 0.4 * error + 1e-3, name
        assert np.linalg.norm(found[name] - exact[name]) == pytest.approx(error, 0.03, 1e-3), name


@pytest.mark.parametrize("is_split", [False, True])
def test_an_nnx_model_is_found_under_a_key(is_split):
    model = nnx.Sequential(nnx.Linear(64, 32, rngs=nnx.Rngs(0)))
    graph, state = nnx.split(model)
    apply = lambda p, x: (nnx.merge(graph, p["own"]) if is_split else p["own"])(x)
    plan = plan_of(apply, {"own": state if is_split else model}, {"0": HELD["mxfp8"]})
    (rule,) = plan.to_qwix()
    assert qwix.quantize_model(model, provider := qwix.QtProvider([rule]), X)
    assert provider.get_unused_rules() == []


def with_attention(module, x):
    h = jnp.einsum("md,dn->mn", x, module.param("w", nn.initializers.ones, (64, 32)))
    return jnp.einsum("mn,kn->mk", h, h)


def twice(_, x):
    dense = nn.Dense(64)
    return dense(dense(x))


DENSE = lambda _, x: nn.Dense(32)(x)
REFUSED = {
    "not jnp.dot or @": (lambda _, x: nn.Embed(32, 64).attend(x), {"": HELD["mxfp8"]}),
    "on a convolution": (lambda _, x: nn.Conv(8, (3,))(x[None]), {"": HELD["int8"]}),
    "other products": (with_attention, {"w": HELD["int8"]}),
    "several formats": (twice, {"#1": HELD["mxfp8"]}),
    "128 do not divide its 64": (DENSE, {"": fd.recipe("int4_weights")}),
    "no scale for the tensor": (DENSE, {"": fd.recipe("nvfp4_weights")}),
    "within a row": (DENSE, {"": fd.recipe("fp8_block_scaling", block=(32, 32))}),
    "narrow_range": (DENSE, {"": fd.recipe("int8_per_channel", narrow_range=True)}),
    "scale_rounding='even'": (DENSE, {"": fd.recipe("mxfp4", scale_rounding="floor")}),
}


@pytest.mark.parametrize("why", REFUSED)
def test_what_qwix_would_do_otherwise_is_refused_unless_asked_for(why):
    call, wanted = REFUSED[why]
    model, variables = linen(call)
    plan = plan_of(model.apply, variables, wanted)
    with pytest.raises(ValueError, match=why):
        plan.to_qwix()
    assert len(plan.to_qwix(approximate=True)) == (why != "several formats")


@pytest.mark.parametrize(
    ("recipe", "why"),
    [
        (fd.recipe("bf16"), "no counterpart"),
        (fd.recipe("mxfp8", block=(1, 64)), "cannot make the blocks"),
        (fd.recipe("int4_weights", asymmetric=True), "no zero points"),
    ],
)
def test_what_qwix_has_no_rule_for_is_always_refused(recipe, why):
    plan = Plan((Layer("a", "own", 8, 1, 1, "a"),), {"own": recipe}, 1.0, 0.1, None, None, (), ())
    with pytest.raises(ValueError, match=why):
        plan.to_qwix(approximate=True)


def test_an_earlier_plan_is_exported_only_where_its_weight_is_a_kernel():
    layer = Layer("up", "own", 8, 1, 1, "up")
    plan = Plan((layer,), {"own": HELD["mxfp8"]}, 1.0, 0.1, None, None, (), ())
    assert [rule.module_path for rule in plan.to_qwix()] == ["up"]
    tied = dataclasses.replace(layer, name="up/embedding")
    with pytest.raises(ValueError, match="this weight is no kernel"):
        dataclasses.replace(plan, layers=(tied,)).to_qwix()
