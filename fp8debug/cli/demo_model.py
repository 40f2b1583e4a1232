"""The demo's model and its training loop. Only `instrument` and `step=` are fp8debug's."""

from collections.abc import Iterator

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from fp8debug.config.rules import Config, Watch
from fp8debug.watch.api import instrument
from fp8debug.watch.delivery import Sink

VOCABULARY, WIDTH, OUTLIER_CHANNEL, FINAL_GAIN = 64, 64, 7, 1e5
State = tuple[optax.Params, optax.OptState]


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, gain: float | jax.Array) -> jax.Array:
        attention = nn.MultiHeadDotProductAttention(2, name="attention")
        x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(x[..., 0]))
        hidden = nn.gelu(nn.Dense(4 * WIDTH, name="up")(nn.LayerNorm()(x)))
        down = self.param("down", nn.initializers.lecun_normal(), (4 * WIDTH, WIDTH))
        # A large activation meets a small weight: in float32, the function does not change.
        hidden = hidden.at[..., OUTLIER_CHANNEL].multiply(gain, unique_indices=True)
        return x + hidden @ down.at[OUTLIER_CHANNEL].multiply(1 / gain, unique_indices=True)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array, gain: float | jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, WIDTH)(tokens)
        x = Block(name="block_1")(Block(name="block_0")(x, 1.0), gain)
        return nn.Dense(VOCABULARY, name="head")(nn.LayerNorm()(x))


def train(steps: int, sink: Sink) -> Iterator[float]:
    """Learns to continue arithmetic progressions, yielding the loss of steps 0 to `steps`."""
    both = ["fp8_current_scaling_underflows%", "mxfp8_underflows%", "cur_amax", "sqnr_db"]
    channels = ["top_channel", "top_channel_ratio", "exponent_histogram"]
    config = Config(Watch([*both, *channels], tensors="activation", freq=steps // 10))
    model, optimizer, rng = Transformer(), optax.adam(3e-3), np.random.default_rng(0)
    apply = instrument(model.apply, config, sink)

    @jax.jit
    def train_step(state: State, tokens: jax.Array, step: jax.Array) -> tuple[State, jax.Array]:
        def loss(params: optax.Params) -> jax.Array:
            logits = apply(params, tokens[:, :-1], FINAL_GAIN ** (step / steps), step=step)
            assert isinstance(logits, jax.Array)
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

        params, moments = state
        value, grads = jax.value_and_grad(loss)(params)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), moments), value

    params = jax.jit(model.init)(jax.random.key(0), jnp.zeros((1, 32), int), 1.0)
    state = params, optimizer.init(params)
    for step in range(steps + 1):
        start, stride = rng.integers(VOCABULARY, size=(16, 1)), rng.integers(1, 4, size=(16, 1))
        tokens = (start + stride * np.arange(33)) % VOCABULARY
        state, value = train_step(state, tokens, step)
        yield float(value)
    jax.effects_barrier()
