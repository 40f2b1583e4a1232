"""The statistics that take a second run of the step, against that step run by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import mxfp8, normal

import fp8debug as fd

WIDTH = 128
X, Y = normal(0, 256, WIDTH), normal(1, 256, WIDTH)
PARAMS = {"a": normal(2, WIDTH, WIDTH) / 11, "b": normal(3, WIDTH, WIDTH) / 25}
WATCH = fd.Watch(["gradient_error"])


def loss(params, x=X, y=Y):
    return jnp.square(jnp.tanh(x @ params["a"]) @ params["b"] - y).sum() / 2


def gradient(rounded):
    """In NumPy, with all three GEMMs of one layer in MXFP8."""
    dot = lambda layer, p, q: mxfp8(p) @ mxfp8(q.T).T if layer == rounded else p @ q
    h = np.tanh(dot("a", X, PARAMS["a"]))
    dy = dot("b", h, PARAMS["b"]) - Y
    dh = dot("b", dy, PARAMS["b"].T) * (1 - h * h)
    return np.concatenate([dot("a", X.T, dh), dot("b", h.T, dy)])


@functools.cache
def errors():
    exact, norm = gradient(None), np.linalg.norm
    return np.array([norm(gradient(layer) - exact) / norm(exact) for layer in "ab"])


def check(records, name="gradient_error", rtol=0.15):
    """Each layer has three sums of 128 squares, so its root has a sampling error of 5%."""
    sizes, shares = (np.array([r.stats[k] for r in records]) for k in (name, f"{name}%"))
    np.testing.assert_allclose(sizes, errors(), rtol=rtol)
    np.testing.assert_allclose(shares, 100 * sizes**2 / (sizes**2).sum(), rtol=1e-4)


@pytest.mark.slow
def test_a_what_if_changes_nothing_and_costs_only_on_logged_steps():
    config = fd.Watch(["mxfp8_gradient_error%"], freq=2)
    train = fd.value_and_grad(jax.jit(loss), config)
    (_, grads), snapshot = train(PARAMS, X, Y, step=0)
    check(snapshot.records(), "mxfp8_gradient_error")
    jax.tree.map(np.testing.assert_array_equal, grads, jax.jit(jax.grad(loss))(PARAMS, X, Y))
    matmuls = lambda fn: jax.jit(fn).lower(PARAMS).as_text().count("dot_general")
    assert matmuls(functools.partial(train, step=1)) == matmuls(jax.grad(loss))


def test_the_recipe_in_use_in_a_train_step_whose_effects_happen_once():
    optimizer, calls = optax.chain(optax.clip_by_global_norm(1), optax.adam(1e-3)), []

    def train_step(state):
        value, grads = jax.value_and_grad(loss)(state["params"])
        jax.debug.callback(calls.append, value)
        updates, moments = optimizer.update(grads, state["opt_state"])
        return {"params": optax.apply_updates(state["params"], updates), "opt_state": moments}

    config = fd.Config(fd.Quantize("mxfp8", layers="b"), WATCH)
    state = {"params": PARAMS, "opt_state": optimizer.init(PARAMS)}
    a, b = jax.jit(fd.collect(train_step, config))(state, step=3)[1].records()
    assert a.stats == {"gradient_error": 0, "gradient_error%": 0}
    assert b.stats == pytest.approx({"gradient_error": errors()[1], "gradient_error%": 100}, 0.15)
    jax.effects_barrier()
    assert len(calls) == 1


def scanned(stack, x=X, y=Y):
    @jax.checkpoint
    def layer(x, each):
        w, is_last = each
        return jnp.where(is_last, z := x @ w, jnp.tanh(z)), None

    return jnp.square(jax.lax.scan(layer, x, (stack, jnp.arange(2) == 1))[0] - y).sum() / 2


def sharded(params):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    local = lambda params, x, y: jax.lax.psum(loss(params, x, y), "data")
    specs = {"in_specs": (jax.P(), jax.P("data"), jax.P("data")), "out_specs": jax.P()}
    return jax.shard_map(local, mesh=mesh, **specs)(params, X, Y)


def grouped(params):
    """Two experts with one weight, so that the whole gradient is that of `loss`."""
    dot = lambda x, w: jax.lax.ragged_dot(x, jnp.stack([w, w]), jnp.array([96, 160]))
    return jnp.square(dot(jnp.tanh(X @ params["a"]), params["b"]) - Y).sum() / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "params"),
    [(scanned, np.stack([*PARAMS.values()])), (sharded, PARAMS), (grouped, PARAMS)],
)
def test_containers_and_traced_schedules_change_no_figure(fn, params):
    watches = fd.Watch(["gradient_error"], freq=2), fd.Watch(["max"], tensors="gradient", freq=3)
    train = jax.jit(fd.value_and_grad(fn, fd.Config(fd.Quantize("mxfp8"), *watches)))
    check(train(params, step=2)[1].records())
    assert [list(r.stats) for r in train(params, step=3)[1].records()] == [["max"]] * 2


@pytest.mark.slow
def test_inside_a_pmap_it_is_of_the_summed_gradient():
    train = jax.pmap(
        fd.value_and_grad(loss, fd.Config(fd.Quantize("mxfp8"), WATCH)), in_axes=(None, 0, 0)
    )
    check(train(PARAMS, X.reshape(2, -1, WIDTH), Y.reshape(2, -1, WIDTH))[1].records())


def test_a_kernel_without_a_second_derivative_is_named():
    call = lambda x: jax.ffi.ffi_call("fused", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
    fused = jax.custom_vjp(call)
    fused.defvjp(lambda x: (call(x), None), lambda _, dy: (call(dy),))
    loss = lambda w, x: jnp.square(fused(x @ w)).sum()
    with pytest.raises(ValueError, match=r"`fused`.*plain JAX form"):
        jax.make_jaxpr(fd.value_and_grad(loss, fd.Watch(["nvfp4_gradient_error"])))(PARAMS["a"], X)


def test_without_the_whole_gradient_it_is_unavailable():
    records = []
    with pytest.warns(UserWarning, match="Cannot give gradient_error"):
        jax.jit(
            jax.grad(fd.instrument(loss, fd.Config(fd.Quantize("mxfp8"), WATCH), records.extend))
        )(PARAMS)
    jax.effects_barrier()
    assert [(r.stats, r.unavailable) for r in records] == [({}, ("gradient_error",))] * 2


@pytest.mark.parametrize(("dtype", "rate"), [(jnp.bfloat16, 3e-4), (jnp.float32, 5e-9)])
def test_the_share_of_an_update_that_is_lost(dtype, rate):
    stack = (np.stack([*PARAMS.values()]) * np.float32([1, 0.1])[:, None, None]).astype(dtype)

    def train_step(stack):
        update = rate * jnp.sign(jax.grad(scanned)(stack.astype(jnp.float32))) * abs(X[:WIDTH])
        return (stack.astype(jnp.float32) - update).astype(dtype), update

    (new, update), snapshot = jax.jit(fd.collect(train_step, fd.Watch(["lost_update%"])))(stack)
    size = np.abs(np.float64(update))
    expected = 100 * (size * (np.asarray(new) == stack)).sum((1, 2)) / size.sum((1, 2))
    assert expected[0] > 10 > expected[1]
    found = {r.layer: r.stats["lost_update%"] for r in snapshot.records()}
    assert found == pytest.approx({"weight@0": expected[0], "weight@1": expected[1]}, abs=0.05)


@pytest.mark.parametrize(
    "rule",
    [
        lambda w, u: w - u - 1e-9 * w,
        lambda w, u: -(u + 1e-9 * w) + w,
        lambda w, u: jax.lax.cond(u.sum() < 9, lambda: w - 1e-9 * w - u, lambda: w),
    ],
)
def test_a_weight_decay_hides_no_lost_update(rule):
    w, x = PARAMS["a"][:16, :16].astype(jnp.bfloat16), X[:8, :16]
    step = lambda w: rule(w, 2e-4 * jnp.sign(jax.grad(lambda w: jnp.square(x @ w).sum())(w)))
    new, snapshot = jax.jit(fd.collect(step, fd.Watch(["lost_update%"])))(w)
    (record,) = snapshot.records()
    expected = 100 * np.mean(np.asarray(new) == w)
    assert expected > 20 and record.stats["lost_update%"] == pytest.approx(expected, abs=0.1)


def test_what_a_function_cannot_have_is_refused():
    with pytest.raises(ValueError, match="nvfp4_gradient_error"):
        fd.value_and_grad(loss, WATCH)(PARAMS)
    with pytest.raises(ValueError, match="Wrap the whole train step"):
        fd.collect(jax.jit(loss), fd.Watch(["lost_update%"]))(PARAMS)
