"""GPT-2 in Flax Linen, for the examples and benchmarks. It knows nothing of fp8debug.

    model, variables = load("distilbert/distilgpt2")
    loss = next_token_loss(model.apply(variables, ids), ids)

The default sizes are distilgpt2's. Downloading needs `pip install fp8debug[examples]`.
"""

import json
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util


class Attention(nn.Module):
    heads: int
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, time, width = x.shape
        qkv = nn.Dense(3 * width, dtype=self.dtype, name="c_attn")(x)
        q, k, v = (part.reshape(batch, time, self.heads, -1) for part in jnp.split(qkv, 3, -1))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) * q.shape[-1] ** -0.5
        weights = jax.nn.softmax(jnp.where(jnp.tri(time, dtype=bool), scores, -jnp.inf))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)
        return nn.Dense(width, dtype=self.dtype, name="c_proj")(mixed.reshape(x.shape))


class MLP(nn.Module):
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = nn.gelu(nn.Dense(4 * x.shape[-1], dtype=self.dtype, name="c_fc")(x))
        return nn.Dense(x.shape[-1], dtype=self.dtype, name="c_proj")(hidden)


class Block(nn.Module):
    heads: int
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        norm = lambda name: nn.LayerNorm(1e-5, dtype=self.dtype, name=name)
        x = x + Attention(self.heads, self.dtype, name="attn")(norm("ln_1")(x))
        return x + MLP(self.dtype, name="mlp")(norm("ln_2")(x))


class Stack(nn.Module):
    layers: int
    heads: int
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for i in range(self.layers):
            x = Block(self.heads, self.dtype, name=str(i))(x)
        return x


class GPT2(nn.Module):
    """Token ids `[batch, time]` to logits `[batch, time, vocabulary]`, with a tied head."""

    layers: int = 6
    width: int = 768
    heads: int = 12
    vocabulary: int = 50257
    positions: int = 1024
    dtype: Any = jnp.float32  # of the computation; parameters stay in float32

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        tokens = nn.Embed(self.vocabulary, self.width, dtype=self.dtype, name="wte")
        places = nn.Embed(self.positions, self.width, dtype=self.dtype, name="wpe")
        x = tokens(ids) + places(jnp.arange(ids.shape[1]))
        x = Stack(self.layers, self.heads, self.dtype, name="h")(x)
        return tokens.attend(nn.LayerNorm(1e-5, dtype=self.dtype, name="ln_f")(x))


def next_token_loss(logits: jax.Array, ids: jax.Array) -> jax.Array:
    """The mean cross-entropy of each token given those before it."""
    log_p = jax.nn.log_softmax(logits[:, :-1].astype(jnp.float32))
    return -jnp.take_along_axis(log_p, ids[:, 1:, None], axis=-1).mean()


def load(name: str = "distilbert/distilgpt2") -> tuple[GPT2, dict[str, Any]]:
    """A pretrained model and its variables, from the Hugging Face hub."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
    sizes = ("n_layer", "n_embd", "n_head", "vocab_size", "n_positions")
    params = {}
    for key, array in load_file(hf_hub_download(name, "model.safetensors")).items():
        *folders, leaf = key.removeprefix("transformer.").split(".")
        if folders[-1] in ("attn", "lm_head"):  # stored masks, and a copy of the tied head
            continue
        if leaf == "weight":
            leaf = {"w": "embedding", "l": "scale", "c": "kernel"}[folders[-1][0]]
        params[(*folders, leaf)] = jnp.asarray(array)
    return GPT2(*(config[size] for size in sizes)), {"params": traverse_util.unflatten_dict(params)}
