"""Pretrained models of several kinds, each as `(logits_fn, loss_fn, params, batches)`.

They need `pip install fp8debug[examples]`. Every batch is a different text, or different pictures.
"""

import importlib
import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.numpy import load_file

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.append(str(EXAMPLES))
gpt2_model = importlib.import_module("gpt2_model")
next_token_loss = gpt2_model.next_token_loss
REFERENCE = json.loads((EXAMPLES / "real_models.json").read_text())["gpt2"]
# Each text, and the first 128 tokens that each model's tokenizer makes of it.
TEXTS = json.loads((Path(__file__).parent / "texts.json").read_text())


def texts(model):
    return {name: (np.int32([text[model]]),) for name, text in TEXTS.items()}


def weights(model):
    stored = load_file(hf_hub_download(model, "model.safetensors"))
    return {name: jnp.asarray(array) for name, array in stored.items() if array.dtype.kind == "f"}


def distilgpt2():
    """A decoder, with the next token's cross-entropy."""
    model, variables = gpt2_model.load()
    loss = lambda variables, ids: next_token_loss(model.apply(variables, ids), ids)
    return model.apply, loss, variables, texts("distilgpt2")


def smollm2(name="HuggingFaceTB/SmolLM2-135M-Instruct", blocks=30, head=64, theta=1e5):
    """A Llama decoder: grouped queries, rotary positions, a gated MLP and a tied head."""

    def logits(p, ids):
        def norm(at, x):
            return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * p[at]

        def turned(x):
            pairs = x.reshape(*ids.shape, -1, 2, head // 2)
            first, second = pairs[..., 0, :], pairs[..., 1, :]
            return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

        angles = np.outer(np.arange(ids.shape[1]), theta ** -np.linspace(0, 1, head // 2, False))
        cos, sin = np.float32([np.cos(angles), np.sin(angles)])[:, None, :, None]
        x = p["embed_tokens"][ids]
        for at in (f"layers/{i}" for i in range(blocks)):
            h = norm(f"{at}/input_layernorm", x)
            q, k, v = (h @ p[f"{at}/self_attn/{n}_proj"] for n in "qkv")
            v = v.reshape(*ids.shape, -1, head)
            mixed = jax.nn.dot_product_attention(turned(q), turned(k), v, is_causal=True)
            x += mixed.reshape(x.shape) @ p[f"{at}/self_attn/o_proj"]
            h = norm(f"{at}/post_attention_layernorm", x)
            gate, up = (h @ p[f"{at}/mlp/{n}_proj"] for n in ("gate", "up"))
            x += (jax.nn.silu(gate) * up) @ p[f"{at}/mlp/down_proj"]
        return jnp.einsum("btd,vd->btv", norm("norm", x), p["embed_tokens"])

    params = {}
    with safe_open(hf_hub_download(name, "model.safetensors"), "np") as stored:
        for key in stored.keys():  # noqa: SIM118
            array = stored.get_tensor(key).astype(np.float32)
            path = key.removeprefix("model.").removesuffix(".weight").replace(".", "/")
            params[path] = jnp.asarray(array.T if path.endswith("_proj") else array)
    return logits, lambda p, ids: next_token_loss(logits(p, ids), ids), params, {}


def encoder(model):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(HUB_NAMES[model], "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from 1.0
    return lambda text: tokenizer.encode(text).ids


def documentation(model, count):
    return encoded_topics(encoder(model), count)


def encoded_topics(encode, count, length=128):
    """The first tokens of `count` topics of Python's own documentation, in a fixed random order."""
    encoded = (encode(" ".join(topics[name].split())) for name in sorted(topics))
    texts = np.unique(np.int32([ids[:length] for ids in encoded if len(ids) >= length]), axis=0)
    assert len(texts) >= count, f"This Python's documentation has only {len(texts)} such topics."
    return np.random.default_rng(0).permutation(texts)[:count]


def distilbert(name="distilbert/distilbert-base-uncased", mask=103):
    """An encoder that fills in every fourth word."""

    def logits(p, ids):
        dense = lambda at, x: x @ p[f"{at}.weight"].T + p[f"{at}.bias"]
        norm = lambda at, x: (
            jax.nn.standardize(x, epsilon=1e-12) * p[f"{at}.weight"] + p[f"{at}.bias"]
        )
        gelu = lambda x: jax.nn.gelu(x, approximate=False)
        words = p["distilbert.embeddings.word_embeddings.weight"]
        places = p["distilbert.embeddings.position_embeddings.weight"][None, : ids.shape[1]]
        x = words[jnp.asarray(ids).at[:, 2::4].set(mask)] + places
        x = norm("distilbert.embeddings.LayerNorm", x)
        for at in (f"distilbert.transformer.layer.{i}" for i in range(6)):
            heads = (dense(f"{at}.attention.{n}_lin", x).reshape(*ids.shape, 12, -1) for n in "qkv")
            mixed = jax.nn.dot_product_attention(*heads).reshape(x.shape)
            x = norm(f"{at}.sa_layer_norm", x + dense(f"{at}.attention.out_lin", mixed))
            hidden = gelu(dense(f"{at}.ffn.lin1", x))
            x = norm(f"{at}.output_layer_norm", x + dense(f"{at}.ffn.lin2", hidden))
        x = norm("vocab_layer_norm", gelu(dense("vocab_transform", x[:, 2::4])))
        return x @ words.T + p["vocab_projector.bias"][None, None]

    return (
        logits,
        lambda p, ids: masked_loss(logits(p, ids), ids),
        weights(name),
        texts("distilbert"),
    )


def masked_loss(logits, ids):
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 2::4]).mean()


def resnet18(name="timm/resnet18.a1_in1k", military_uniform=652):
    """A convolutional network, on crops of the portrait that comes with Matplotlib."""
    from matplotlib import cbook, image

    def logits(p, x):
        def conv(at, norm, x, stride=1):
            w = p[f"{at}.weight"]
            pad, layout = [(w.shape[-1] // 2,) * 2] * 2, ("NHWC", "OIHW", "NHWC")
            y = jax.lax.conv_general_dilated(x, w, (stride, stride), pad, dimension_numbers=layout)
            y = (y - p[f"{norm}.running_mean"]) * jax.lax.rsqrt(p[f"{norm}.running_var"] + 1e-5)
            return y * p[f"{norm}.weight"] + p[f"{norm}.bias"]

        x = jax.nn.relu(conv("conv1", "bn1", x))
        pad = [(0, 0), (1, 1), (1, 1), (0, 0)]
        x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), pad)
        for at in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
            stride = 2 if f"{at}.downsample.0.weight" in p else 1
            y = jax.nn.relu(conv(f"{at}.conv1", f"{at}.bn1", x, stride))
            x = conv(f"{at}.downsample.0", f"{at}.downsample.1", x, 2) if stride == 2 else x
            x = jax.nn.relu(x + conv(f"{at}.conv2", f"{at}.bn2", y))
        return x.mean((1, 2)) @ p["fc.weight"].T + p["fc.bias"]

    loss = lambda p, x: -jax.nn.log_softmax(logits(p, x))[:, military_uniform].mean()
    photo = image.imread(cbook.get_sample_data("grace_hopper.jpg"))[::3, ::3] / 255
    photo = np.float32((photo - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
    crops = [photo[top : top + 128, left : left + 128] for top in (0, 24, 48, 72) for left in (20,)]
    return logits, loss, weights(name), {"portrait": (np.stack(crops),)}


HUB_NAMES = {
    "distilgpt2": "distilbert/distilgpt2",
    "distilbert": "distilbert/distilbert-base-uncased",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
MODELS = {"distilgpt2": distilgpt2, "distilbert": distilbert, "resnet18": resnet18}
