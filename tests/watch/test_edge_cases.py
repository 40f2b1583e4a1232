"""Programs on which a careless transform changes a result, or reports a wrong number."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from reference import current, normal

import fp8debug as fd

pytestmark = pytest.mark.jax_internals
X, W = jnp.asarray(normal(0, 4, 8)), jnp.asarray(normal(1, 8, 8))
STACK = jnp.asarray(normal(2, 4, 8, 8))
L1 = fd.Watch(["l1_norm"], tensors="weight")
scan = lambda ws, x: lax.scan(lambda h, w: (h @ w, None), x, ws)[0]


def test_a_site_that_feeds_only_aux_adds_no_nan_and_no_gradient_record():
    def fn(p):
        h = X @ p["a"]
        return h.sum(), jnp.sqrt((h - h) ** 2) @ p["b"]

    rows, params = [], {"a": W, "b": W}
    watched = fd.instrument(fn, fd.Watch(["max"], tensors="gradient"), rows.extend)
    got, want = (jax.grad(f, has_aux=True)(params)[0] for f in (watched, fn))
    jax.effects_barrier()
    jax.tree.map(np.testing.assert_array_equal, got, want)
    assert [record.layer for record in rows] == ["a"]


def test_a_gradient_penalty_is_differentiable_under_quantize():
    fn = lambda w, x: jnp.tanh(x @ w).sum()
    penalty = lambda f: jax.grad(lambda w: (jax.grad(f, 1)(w, X) ** 2).sum())(W)
    np.testing.assert_allclose(
        penalty(fd.instrument(fn, fd.Quantize("fp16"))), penalty(fn), atol=0.3
    )


def test_the_functions_own_step_is_not_swallowed():
    collect = fd.collect(lambda w, step=0: X @ w * step, L1)
    with pytest.raises(TypeError, match="parameter named step"):
        collect(W, step=2)
    np.testing.assert_allclose(collect(W, 2, step=2)[0], X @ W * 2)


def test_nnx_variables_and_tuples_of_modules():
    def fn(models, calls):
        calls[...] += 1
        return models[1](models[0](X)).sum()

    models = nnx.Linear(8, 8, rngs=nnx.Rngs(0)), nnx.BatchNorm(8, rngs=nnx.Rngs(0))
    calls = nnx.Variable(jnp.int32(0))
    (_, grads), _ = fd.value_and_grad(fn, L1)(models, calls)
    assert calls[...] == 1
    assert [sorted(state) for state in grads] == [["bias", "kernel"], ["bias", "scale"]]


def test_the_differentiated_argument_holds_the_parameters():
    _, snapshot = fd.value_and_grad(lambda x, p: (x @ p["up"]).sum(), L1, argnums=1)(X, {"up": W})
    assert [record.layer for record in snapshot.records()] == ["up"]


def test_frozen_weights_in_another_argument_are_warned_about_until_named():
    fn, args = (
        lambda lora, frozen, x: x @ frozen["base"] + x @ lora["a"],
        ({"a": W}, {"base": W}, X),
    )
    with pytest.warns(UserWarning, match="params_argnum"):
        fd.collect(fn, L1)(*args)
    assert [site.name for site in fd.sites(fn, *args, params_argnum=(0, 1))] == ["base", "a"]


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_pmap_does_not_count_a_tensor_once_for_each_device():
    collect = fd.collect(lambda w, x: x @ w, fd.Watch(["l1_norm"], tensors="activation"))
    _, snapshot = jax.pmap(lambda x: collect(W, x, step=0))(jnp.ones((2, 4, 8)))
    assert [(r.count, r.stats["l1_norm"]) for r in snapshot.records()] == [(64, 64)]


def test_different_weights_all_count():
    collect = fd.collect(lambda w: X @ w, L1)
    (ensemble,) = jax.vmap(lambda w: collect(w, step=0)[1])(STACK).records()
    assert ensemble.stats["l1_norm"] == pytest.approx(np.abs(STACK).sum())
    picked = lambda w: lax.fori_loop(0, 4, lambda i, h: h @ w[i], X)
    (record,) = fd.collect(picked, L1)(jnp.ones((4, 8, 8)))[1].records()
    assert record.stats["l1_norm"] == 256


class Attention(NamedTuple):
    value: jax.Array


def rotary(p, x):
    angles = jnp.einsum("i,j->ij", jnp.arange(4.0), jnp.arange(8.0))
    return (x @ p["attn"].value * jnp.cos(angles)) @ (x @ p["attn"].value).T


def learned_queries(p, x):
    return jnp.broadcast_to(p["w"][0], (2, 8, 8)) @ p["attn"].value


@pytest.mark.parametrize(
    ("fn", "want"),
    [
        (lambda p, x: scan(p["w"][1:], x @ p["w"][0]), ["w@0", "w@1", "w@2", "w@3"]),
        (lambda p, x: scan(p["w"][2:], scan(p["w"][:2], x)), ["w@0", "w@1", "w@2", "w@3"]),
        (lambda p, x: scan(p["w"][::-1][::2], x), ["w@3", "w@1"]),
        (lambda p, x: scan(p["w"][:2], x) @ p["w"][1], ["w@0", "w@1", "w@1#1"]),
        (rotary, ["attn/value", "attn/value#1", "attn/bmm0"]),
        (learned_queries, ["attn/value"]),
    ],
)
def test_layers_keep_their_true_names(fn, want):
    sites = fd.sites(fn, {"w": STACK, "attn": Attention(W)}, X, config=fd.Config(attention=True))
    assert [layer for site in sites for layer in site.layers] == want


@pytest.mark.parametrize("straight_through", [False, True])
def test_a_hand_written_cast_with_a_scale_for_each_channel_is_audited(straight_through):
    def fn(w):
        scale = 448 / jnp.abs(w).max(0, keepdims=True)
        q = jnp.clip(w * scale, -448, 448).astype(jnp.float8_e4m3fn).astype(jnp.float32) / scale
        return X @ (w + lax.stop_gradient(q - w) if straight_through else q)

    (record,) = fd.collect(fn, fd.Watch(["cur_amax", "mse"], tensors="weight"))(W)[1].records()
    mse = np.mean([(current(column) - column) ** 2 for column in np.asarray(W).T])
    assert record.stats == pytest.approx({"cur_amax": np.abs(W).max(), "mse": mse}, rel=1e-3)


def test_hooks_cannot_overwrite_each_other():
    config = fd.Config(fd.Inspect(lambda: {"a": 1}), fd.Inspect(lambda iteration: {"a": iteration}))
    with pytest.raises(ValueError, match="Two hooks log 'a'"):
        fd.collect(jnp.dot, config)(W, W)
