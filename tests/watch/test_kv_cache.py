"""The keys and values are found however attention is spelt, and rounded a token at a time."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from reference import normal

import fp8debug as fd

RECIPE = fd.recipe("int4_groups", narrow_range=True)
X, W = normal(0, 1, 8, 16), normal(1, 3, 16, 16) / 2


def attention(mix):
    return lambda w, x: mix(*((x @ w[i]).reshape(1, 8, 2, 8) for i in range(3)))


def turned(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bshd,bthd->bhst", k, q) / 8**0.5, axis=2)
    return jnp.einsum("bhst,bshd->bthd", weights, v)


def expected():
    def rounded(x):
        step = np.abs(x).max(-1, keepdims=True) / 7
        return np.round(x / step) * step

    q, k, v = ((np.float64(X) @ w).reshape(1, 8, 2, 8) for w in W)
    weights = scipy.special.softmax(np.einsum("bthd,bshd->bhts", q, rounded(k)) / 8**0.5, -1)
    return np.einsum("bhts,bshd->bthd", weights, rounded(v))


@pytest.mark.parametrize("mix", [jax.nn.dot_product_attention, nn.dot_product_attention, turned])
def test_only_the_keys_and_values_are_rounded(mix):
    found, snapshot = fd.collect(jax.jit(attention(mix)), fd.Config(kv_cache=RECIPE))(W, X)
    np.testing.assert_allclose(found, expected(), atol=1e-4)
    assert not snapshot.records()


def test_a_plan_counts_its_cache_and_keeps_it(tmp_path):
    fn = attention(turned)
    loss = jax.jit(lambda w, x: jnp.mean(fn(w, x) ** 2))
    options = {"recipes": ["bf16"], "pin": {".": None}, "max_bits": 32, "kv_cache": RECIPE}
    plan = fd.plan(loss, W, batches=[(X,)] * 4, **options)
    assert plan.loss == pytest.approx(float(loss(W, X)), rel=1e-5)
    assert plan.loss + plan.loss_increase == pytest.approx(np.mean(expected() ** 2), rel=1e-4)
    plan.save(tmp_path / "plan")
    assert fd.load_plan(tmp_path / "plan") == plan
    (tmp_path / "plan.yaml").write_text(plan.to_yaml())
    assert fd.load_config(tmp_path / "plan.yaml").kv_cache == RECIPE
    with pytest.raises(ValueError, match="cannot hold a quantized KV cache"):
        plan.to_qwix()


def test_a_cache_that_cannot_be_rounded_is_refused():
    with pytest.raises(ValueError, match="finds no attention"):
        fd.collect(lambda w, x: x @ w[0], fd.Config(kv_cache=RECIPE))(W, X)
    with pytest.raises(ValueError, match="cannot round a KV cache"):
        fd.Config(kv_cache="int4_weights")
