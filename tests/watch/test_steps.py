"""Whole train steps: functions that differentiate inside."""

import functools
import warnings

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from devices import make_mesh
from flax import nnx
from flax.training.dynamic_scale import DynamicScale
from flax.training.train_state import TrainState
from jax import lax
from reference import TENSORS, assert_records, normal, tanh_net

import fp8debug as fd

pytestmark = pytest.mark.jax_internals
X = normal(0, 8, 8)
PARAMS = {name: {"kernel": normal(i, 8, 8, scale=0.5)} for i, name in enumerate("ab", 1)}
WEIGHTS = [layer["kernel"] for layer in PARAMS.values()]
WANT = dict(zip("ab", tanh_net(WEIGHTS, X), strict=True))
WATCH = fd.Config(fd.Watch(["cur_amax", "l1_norm"], tensors=TENSORS), strict=True)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        for name in "ab":
            x = jnp.tanh(nn.Dense(8, use_bias=False, name=name)(x))
        return x


def loss(params, x):
    return (Net().apply({"params": params}, x) ** 2).sum() / 2


def train_step(state, x):
    return state.apply_gradients(grads=jax.grad(loss)(state.params, x))


def fresh(tx=None):
    params = jax.tree.map(jnp.array, PARAMS)
    state = TrainState.create(apply_fn=None, params=params, tx=tx or optax.adam(1e-2))
    return state.replace(step=jnp.int32(0))


@pytest.mark.parametrize("tx", [optax.adam(1e-2), optax.contrib.muon(1e-2)], ids=["adam", "muon"])
def test_a_train_state_step_gives_all_six_tensors_and_the_same_state(tx):
    got, snapshot = fd.collect(jax.jit(train_step), WATCH)(fresh(tx), X)
    assert_records(snapshot.records(), WANT)
    want = jax.jit(train_step)(fresh(tx), X)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), got.params, want.params)
    assert fd.sites(train_step, fresh(tx), X).coverage == 1


def test_the_step_is_read_from_a_donated_and_sharded_state():
    mesh = make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    place = lambda x: jax.device_put(x, jax.NamedSharding(mesh, jax.P("x") if x.ndim else jax.P()))
    first, rows = jax.tree.map(place, fresh()), []
    watch = fd.Watch(["cur_amax", "l1_norm"], tensors=TENSORS, freq=2)
    jitted = jax.jit(train_step, donate_argnums=0)
    step = fd.instrument(jitted, watch, rows.extend, step_from=lambda state, x: state.step)
    state = step(step(step(first, X), X), X)
    jax.effects_barrier()
    assert {record.step for record in rows} == {0, 2}
    assert_records([record for record in rows if record.step == 0], WANT)
    assert first.params["a"]["kernel"].is_deleted()
    assert state.params["a"]["kernel"].sharding.spec == jax.P("x")
    with pytest.raises(TypeError, match="do not pass step="):
        step(state, X, step=1)


def test_an_nnx_step_updates_its_model_and_optimizer():
    class Model(nnx.Module):
        def __init__(self):
            self.a, self.b = (nnx.Param(jnp.array(w)) for w in WEIGHTS)

    @nnx.jit
    def step(model, optimizer, x):
        loss = lambda m: (jnp.tanh(jnp.tanh(x @ m.a) @ m.b) ** 2).sum() / 2
        optimizer.update(model, nnx.grad(loss)(model))

    model, rows = Model(), []
    optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
    watched = fd.instrument(step, WATCH, rows.extend, step_from=lambda m, opt, x: opt.step)
    watched(model, optimizer, X)
    jax.effects_barrier()
    assert_records(rows, WANT)
    assert optimizer.step[...] == 1 and rows[0].step == 0
    np.testing.assert_allclose(model.a[...], WEIGHTS[0] - WANT["a"]["wgrad"], atol=1e-5)


def test_an_equinox_step_returns_its_model_as_it_was_and_compiles_once():
    traces, rows = [], []

    @eqx.filter_jit
    def step(model, x):
        traces.append(1)
        net = lambda m: (m["f"](m["f"](m["drop"](x) @ m["a"]) @ m["b"]) ** 2).sum() / 2
        return eqx.apply_updates(model, eqx.filter_grad(net)(model))

    drop = eqx.nn.Dropout(0.25, inference=True)
    model = {"a": jnp.array(WEIGHTS[0]), "b": jnp.array(WEIGHTS[1]), "f": jnp.tanh, "drop": drop}
    watched = fd.instrument(step, WATCH, rows.extend)
    model = watched(watched(model, X, step=0), X, step=1)
    jax.effects_barrier()
    assert_records([record for record in rows if record.step == 0], WANT)
    assert (model["f"], len(traces)) == (jnp.tanh, 1)
    plain = fd.collect(lambda m, x: (m["drop"], x @ m["a"]))(model, X)[0][0]
    assert plain.inference is True and type(plain.p) is float


def test_microbatches_merge_and_remat_counts_once():
    def step(params, x):
        def add(total, part):
            return jax.tree.map(jnp.add, total, jax.grad(jax.checkpoint(loss))(params, part)), None

        return lax.scan(add, jax.tree.map(jnp.zeros_like, params), x.reshape(2, 4, 8))[0]

    parts = [tanh_net(WEIGHTS, part) for part in X.reshape(2, 4, 8)]
    want = {
        name: WANT[name] | {"wgrad": np.stack([part[i]["wgrad"] for part in parts])}
        for i, name in enumerate("ab")
    }
    assert_records(fd.collect(jax.jit(step), WATCH)(PARAMS, X)[1].records(), want)
    assert all(site.wgrad_partial for site in fd.sites(step, PARAMS, X))


def test_under_loss_scaling_the_gradients_are_as_the_gemms_see_them():
    step = lambda params, scale, x: scale.value_and_grad(loss)(params, x)
    _, snapshot = fd.collect(jax.jit(step), WATCH)(PARAMS, DynamicScale(scale=1024.0), X)
    factor = lambda tensor: 1024 if tensor in TENSORS[3:] else 1
    want = {name: {t: x * factor(t) for t, x in layer.items()} for name, layer in WANT.items()}
    assert_records(snapshot.records(), want)


def test_remat_rounds_again_as_it_did_the_first_time():
    config = fd.Quantize("nvfp4")  # Its gradients are rounded stochastically.
    (_, want), _ = jax.jit(fd.value_and_grad(loss, config))(PARAMS, X, step=3)
    got, _ = fd.collect(jax.jit(jax.grad(jax.checkpoint(loss))), config)(PARAMS, X, step=3)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), got, want)
    assert not np.allclose(got["a"]["kernel"], WANT["a"]["wgrad"], atol=1e-2)


@pytest.mark.parametrize("wrap", [fd.collect, fd.value_and_grad, fd.instrument])
def test_a_jitted_function_stays_jitted_with_its_static_arguments(wrap):
    traces = []

    @functools.partial(jax.jit, static_argnames="twice")
    def fn(params, x, twice):
        traces.append(twice)
        return loss(params, x) * (2 if twice else 1)

    wrapped = wrap(fn, fd.Watch(freq=100))
    for step in (1, 2, 3):
        wrapped(PARAMS, X, twice=True, step=step)
    assert traces == [True]
    assert wrapped.lower(PARAMS, X, twice=True, step=0).compile()(PARAMS, X, step=100) is not None


def test_a_failing_sink_is_heard_when_warnings_are_errors(capsys):
    with warnings.catch_warnings(action="error"):
        fd.instrument(loss, sink=lambda records: 1 / 0)(PARAMS, X, step=7)
        jax.effects_barrier()
    assert "step 7 were lost: ZeroDivisionError" in capsys.readouterr().err


def small_loss(params, x):
    return (jnp.tanh(x @ params["a"]["kernel"]) @ params["b"]["kernel"]).sum()


@pytest.mark.parametrize("donate", ["all", "all-except-first", "none"])
def test_an_equinox_step_donates_what_it_did_and_never_the_step(donate):
    step = eqx.filter_jit(lambda p, x: (jax.grad(small_loss)(p, x), 2 * x), donate=donate)

    def donated(fn, **keywords):
        arguments = jax.tree.map(jnp.array, (PARAMS, X))
        fn(*arguments, **keywords)
        return [array.is_deleted() for array in jax.tree.leaves(arguments)]

    number = jnp.int32(0)
    assert donated(fd.collect(step, WATCH), step=number) == donated(step)
    assert not number.is_deleted()


def test_a_teacher_does_not_take_its_students_names():
    teacher = jax.tree.map(lambda w: 2 * w, PARAMS)
    step = jax.grad(lambda p, q, x: small_loss(q, x) * small_loss(p, x))
    watched = fd.collect(step, fd.Watch("max", tensors="weight"), params_argnum=(0, 1))
    found = {r.layer: r.stats["max"] for r in watched(PARAMS, teacher, X)[1].records()}
    a, b = (w.max() for w in WEIGHTS)
    assert found == {"a": a, "b": b, "arg1/a": 2 * a, "arg1/b": 2 * b}
    with pytest.raises(TypeError, match="an argument's position"):
        fd.sites(step, PARAMS, teacher, X, params_argnum="params")


def test_a_wgrad_that_a_gradient_penalty_makes_in_parts_says_so():
    penalty = lambda p, x: (jax.grad(small_loss, 1)(p, x) ** 2).sum()
    assert fd.sites(jax.grad(penalty), PARAMS, X)[0].wgrad_partial
    assert not fd.sites(jax.grad(small_loss), PARAMS, X)[0].wgrad_partial


def test_watching_only_gradients_of_a_forward_pass_warns():
    with pytest.warns(UserWarning, match="Nothing is recorded"):
        fd.collect(small_loss, fd.Watch(tensors="gradient"))(PARAMS, X)
