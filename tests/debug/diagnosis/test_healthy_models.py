"""Stock models with bfloat16 compute and float32 weights give no finding."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import dynamic_scale
from reference import normal

import fp8debug as fd
from fp8debug import testing

pytestmark = pytest.mark.slow
IDS = np.random.default_rng(0).integers(0, 64, (4, 33), np.int32)
WIDTH = 64


def cross_entropy(logits, ids):
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), ids).mean()


class Transformer(nn.Module):
    dtype: type = jnp.bfloat16
    layers: int = 1

    @nn.compact
    def __call__(self, ids):
        own = {"dtype": self.dtype}
        x = nn.Embed(64, WIDTH, **own)(ids) + nn.Embed(32, WIDTH, **own)(jnp.arange(32))
        for _ in range(self.layers):
            attend = nn.MultiHeadDotProductAttention(4, **own)
            x += attend(nn.LayerNorm(**own)(x), mask=nn.make_causal_mask(ids))
            x += nn.Dense(WIDTH, **own)(nn.relu(nn.Dense(4 * WIDTH, **own)(nn.LayerNorm(**own)(x))))
        return nn.Dense(64, **own)(nn.LayerNorm(**own)(x))


def test_linen_under_adamw_after_some_steps():
    model = Transformer()
    tx = optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-3, mu_dtype=jnp.bfloat16))

    @jax.jit
    def step(params, moments, ids):
        loss = lambda params: cross_entropy(model.apply(params, ids[:, :-1]), ids[:, 1:])
        value, grads = jax.value_and_grad(loss)(params)
        updates, moments = tx.update(grads, moments, params)
        return optax.apply_updates(params, updates), moments, value

    params = jax.jit(model.init)(jax.random.key(0), IDS[:, :-1])
    state = params, jax.jit(tx.init)(params)
    for _ in range(30):
        state = step(*state, IDS)[:2]
    testing.assert_healthy(step, *state, IDS)


class Block(nnx.Module):
    def __init__(self, rngs):
        own = {"dtype": jnp.bfloat16, "rngs": rngs}
        self.embed, self.norm = nnx.Embed(64, WIDTH, **own), nnx.LayerNorm(WIDTH, **own)
        self.attend = nnx.MultiHeadAttention(4, WIDTH, decode=False, **own)
        self.up, self.head = nnx.Linear(WIDTH, 128, **own), nnx.Linear(128, 64, **own)
        self.drop = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, ids):
        x = self.embed(ids)
        x += self.attend(self.norm(x), mask=nnx.make_causal_mask(ids))
        return self.head(self.drop(nnx.gelu(self.up(x))))


def test_nnx_under_adamw():
    @nnx.jit
    def step(model, optimizer, ids):
        loss = lambda model: cross_entropy(model(ids[:, :-1]), ids[:, 1:])
        value, grads = nnx.value_and_grad(loss)(model)
        optimizer.update(model, grads)
        return value

    model = nnx.jit(lambda: Block(nnx.Rngs(0)))()
    optimizer = nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)
    found = fd.diagnose(step, model, optimizer, IDS)
    assert not found and any("the update of args[1]" in note for note in found.notes)
    assert optimizer.step[...] == 0


def test_a_convolution_with_a_batch_norm_and_a_max_pool():
    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(2):
                x = nn.Conv(16, (3, 3), dtype=jnp.bfloat16)(x)
                x = nn.BatchNorm(use_running_average=False, dtype=jnp.bfloat16)(x)
                x = nn.max_pool(nn.relu(x), (2, 2), (2, 2))
            return nn.Dense(10, dtype=jnp.bfloat16)(x.mean((1, 2)))

    def loss(variables, x):
        logits, _ = Network().apply(variables, x, mutable="batch_stats")
        return cross_entropy(logits, np.arange(16) % 10)

    x = normal(0, 16, 16, 16, 3)
    found = fd.diagnose(loss, jax.jit(Network().init)(jax.random.key(0), x), x)
    assert not found and any("checked only for large errors" in note for note in found.notes)


def whole(x):
    scale = abs(x).max() / 7
    return (jnp.round(x / scale).astype(np.int8) * scale).astype(x.dtype)


@pytest.mark.parametrize("quantize", [whole, lambda x: fd.fake_quantize(x, "nvfp4")])
def test_ordinary_rounding_that_tips_a_quantizer(quantize):
    def model(weights, x):
        for w in weights:
            x = quantize(x @ w.astype(x.dtype))
        return x

    weights = [normal(i, 32, 32, scale=0.2) for i in range(3)]
    found = fd.diagnose(model, weights, normal(3, 64, 32).astype(jnp.bfloat16))
    assert not found and any("checked only for large errors" in note for note in found.notes)


@pytest.mark.parametrize("scale", [1024.0, 2.0**24])
def test_dynamic_loss_scaling_even_at_a_step_that_it_skips(scale):
    def step(w, scaler, x):
        loss = lambda w: ((x.astype("float16") @ w.astype("float16")).astype("float32") ** 2).mean()
        scaler, is_finite, value, grad = scaler.value_and_grad(loss)(w)
        return jnp.where(is_finite, w - 0.1 * grad, w), scaler, value

    scaler = dynamic_scale.DynamicScale(scale=scale)
    found = fd.diagnose(step, normal(0, 16, 8), scaler, normal(1, 32, 16))
    assert not found
    assert any("is skipped" in note for note in found.notes) == (scale > 1024)
