"""A T5 encoder in plain JAX, for the float16 example. It knows nothing of fp8debug.

    encode, params = load("google/flan-t5-small")
    hidden = encode(params, ids)

It computes in the dtype of `params`, but for the norms' statistics and the softmax, which are in
float32 as they are in the original. Downloading needs `pip install fp8debug[examples]`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util


def rms_norm(params: Any, x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    normed = wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)
    return normed.astype(x.dtype) * params["scale"]


def position_bias(table: jax.Array, time: int, farthest: int = 128) -> jax.Array:
    """`[heads, time, time]`: near distances have a bucket each, and far ones share theirs."""
    offset = np.arange(time) - np.arange(time)[:, None]
    half, distance = len(table) // 2, abs(offset)
    near = half // 2
    far = near + np.log(np.maximum(distance, 1) / near) / np.log(farthest / near) * (half - near)
    bucket = np.where(distance < near, distance, np.minimum((far + 1e-6).astype(int), half - 1))
    return table[bucket + half * (offset > 0)].transpose(2, 0, 1)


def attention(params: Any, x: jax.Array, bias: jax.Array) -> jax.Array:
    q, k, v = ((x @ params[n]["kernel"]).reshape(*x.shape[:2], len(bias), -1) for n in "qkv")
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) + bias
    weights = jax.nn.softmax(scores.astype(jnp.float32)).astype(x.dtype)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, v)
    return mixed.reshape(*x.shape[:2], -1) @ params["o"]["kernel"]


def feed_forward(params: Any, x: jax.Array) -> jax.Array:
    if "wi" in params:
        hidden = jax.nn.relu(x @ params["wi"]["kernel"])
    else:
        hidden = jax.nn.gelu(x @ params["wi_0"]["kernel"]) * (x @ params["wi_1"]["kernel"])
    return hidden @ params["wo"]["kernel"]


def encode(params: Any, ids: jax.Array) -> jax.Array:
    """Token ids `[batch, time]` to hidden states `[batch, time, width]`."""
    blocks = params["encoder"]["block"]
    table = blocks["0"]["layer"]["0"]["SelfAttention"]["relative_attention_bias"]["embedding"]
    x, bias = params["shared"]["embedding"][ids], position_bias(table, ids.shape[1])
    for i in range(len(blocks)):
        first, second = (blocks[str(i)]["layer"][half] for half in "01")
        x = x + attention(first["SelfAttention"], rms_norm(first["layer_norm"], x), bias)
        x = x + feed_forward(second["DenseReluDense"], rms_norm(second["layer_norm"], x))
    return rms_norm(params["encoder"]["final_layer_norm"], x)


def load(name: str = "google/flan-t5-small") -> tuple[Callable[..., jax.Array], dict[str, Any]]:
    """`encode` and a pretrained encoder's parameters, from the Hugging Face hub."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    params = {}
    with safe_open(hf_hub_download(name, "model.safetensors"), "numpy") as file:
        for key in filter(lambda key: key.startswith(("encoder", "shared")), file.keys()):
            *folders, _ = key.split(".")
            array = jnp.asarray(file.get_tensor(key))
            if folders[-1] in ("shared", "relative_attention_bias"):
                params[(*folders, "embedding")] = array
            else:
                params[(*folders, "scale" if array.ndim == 1 else "kernel")] = array.T
    return encode, traverse_util.unflatten_dict(params)
